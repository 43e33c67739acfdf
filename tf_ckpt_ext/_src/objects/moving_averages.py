"""A `tf.train.ExponentialMovingAverage` in the object graph, which does not track one."""

from __future__ import annotations

import weakref

import tensorflow as tf

from tf_ckpt_ext._src import compat

_SLOT = "average"


class MovingAverages(compat.Trackable):
    """Presents the averages as an optimizer's slots, so that each is stored with its variable."""

    def __init__(self, owner: tf.train.ExponentialMovingAverage) -> None:
        self._owner = weakref.ref(owner)

    @property
    def count(self) -> int:
        return len(compat.moving_averages(self._owner()))

    def get_slot_names(self) -> list[str]:
        return [_SLOT]

    def get_slot(self, variable: tf.Variable, name: str) -> tf.Variable | None:
        return compat.moving_averages(self._owner()).get(variable.ref())

    def make_slot(self, variable: tf.Variable) -> tf.Variable | None:
        """A first `apply` makes the average, and the restore then assigns it."""
        owner = self._owner()
        if owner is not None and self.get_slot(variable, _SLOT) is None:
            owner.apply([variable])
        return self.get_slot(variable, _SLOT)


_nodes: weakref.WeakKeyDictionary[object, MovingAverages] = weakref.WeakKeyDictionary()


def node_for(owner: tf.train.ExponentialMovingAverage) -> MovingAverages:
    """Returns the same node at every walk: a restore remembers it."""
    if owner not in _nodes:
        _nodes[owner] = MovingAverages(owner)
    return _nodes[owner]
