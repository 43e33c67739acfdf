"""Saves and restores through stock's ops, on our completed object graph.

That serves a session, a `tf.function`, and objects that have a registered saver.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.data import iterator_ops
from tf_ckpt_ext._src.data.iterator_saveable import IteratorSaveable
from tf_ckpt_ext._src.state import object_graph


def is_needed(nodes: Sequence[object_graph.Node]) -> bool:
    objects = (node.obj for node in nodes if type(node.obj) not in object_graph.LEAVES)
    return not tf.executing_eagerly() or any(map(compat.registered_saver_name, objects))


def iterator_saveable(obj: Any, stem: str) -> IteratorSaveable | None:
    if not isinstance(obj, iterator_ops.KINDS):
        return None
    return IteratorSaveable(obj, stem + (compat.legacy_saveable_name(obj) or ""))


class _Saver(compat.TrackableSaver):
    """Stock's saver, which also writes our notes."""

    def __init__(self, view: object_graph.View) -> None:
        super().__init__(view)
        self.notes: dict[str, str] = {}
        self._note_feeds: dict[str, tf.Tensor] = {}

    def _gather_serialized_tensors(self, object_graph_tensor: Any = None) -> Any:
        tensors, feeds, *rest = super()._gather_serialized_tensors(object_graph_tensor)
        if object_graph_tensor is None:
            tensors[None].update({key: tf.constant(note) for key, note in self.notes.items()})
            return tensors, feeds, *rest
        for key in self.notes.keys() - self._note_feeds.keys():
            with tf.device("CPU:0"):
                self._note_feeds[key] = tf.constant("")
            self._last_save_object_graph = None  # The cached save op lacks it.
        tensors[None].update(self._note_feeds)
        feeds.update({self._note_feeds[key]: note for key, note in self.notes.items()})
        return tensors, feeds, *rest


@contextlib.contextmanager
def _saver(checkpoint: tf.train.Checkpoint) -> Iterator[_Saver]:
    attributes = vars(checkpoint)  # Kept, since in a graph it holds the ops that it has made.
    if "_tf_ckpt_saver" not in attributes:
        attributes["_tf_ckpt_saver"] = _Saver(object_graph.View.of(checkpoint))
    try:
        yield attributes["_tf_ckpt_saver"]
    finally:
        attributes["_tf_ckpt_saver"]._graph_view.forget()


def write(checkpoint: tf.train.Checkpoint, prefix: Any, options: Any, notes: dict[str, str]) -> Any:
    with _saver(checkpoint) as saver, iterator_ops.pointing_to_replay("an iterator"):
        saver.notes = notes
        return saver.save(prefix, options=options)


def restore(
    checkpoint: tf.train.Checkpoint,
    prefix: Any,
    options: Any,
    pairs: Sequence[tuple[int, Any]] = (),
    skipped: Sequence[Any] = (),
) -> Any:
    """Stock's restore, then that of the `pairs` of node and object which it does not reach."""
    for obj in skipped:  # Stock passes over what a later restore has set.
        compat.initialize_tracking(obj)
        obj._update_uid = math.inf
    with _saver(checkpoint) as saver:
        try:
            status = saver.restore(prefix, options)
        finally:
            for obj in skipped:
                obj._update_uid = compat.uid()
    for number, obj in pairs:
        if number not in status._checkpoint.object_by_proto_id:
            compat.CheckpointPosition(status._checkpoint, number).restore(obj)
    return status
