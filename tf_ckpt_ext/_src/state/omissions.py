"""Speaks up about what a save would otherwise leave out in silence."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf
from absl import logging

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.runtime import text, walk, warn
from tf_ckpt_ext._src.state import children, generators, object_graph, variables
from tf_ckpt_ext._src.state.moving_averages import MovingAverages

_GENERATORS = (*generators.KINDS, np.random.BitGenerator)
_CALLBACKS = (compat.KerasCallback, tf.keras.callbacks.Callback)
_STATEFUL = (compat.Trackable, *children.HOLDERS, *children.DISTRIBUTED)
_LOSSES = (compat.KerasLoss, tf.keras.losses.Loss)
_LISTS_VARIABLES = (*compat.LAYERS, *compat.OPTIMIZERS)
_USE_STATE = "Keep it in a tce.State, as in tce.State(step=0, rng=rng)"
_USE_FIT = "tce.fit saves callbacks. In a loop of your own, keep what they count in a tce.State"


def report(nodes: Sequence[object_graph.Node]) -> None:
    """Raises for what cannot be saved, and warns once of state that is not."""
    for node in nodes:
        obj = node.obj
        if type(obj) in object_graph.LEAVES:
            continue
        if isinstance(obj, children.StandIn):
            if obj.refusal:
                raise object_graph.refusal(node, f"it {obj.refusal}.")
            obj = obj.original
        for name, omission in _omissions(node, obj):
            if warn.is_new(obj, name):
                path = "/".join(filter(None, [node.path, name])) or "The root"
                logging.warning("%s %s.", path, omission)
    _report_unreached_variables(nodes)


def _report_unreached_variables(nodes: Sequence[object_graph.Node]) -> None:
    """Every variable that a layer, an optimizer or a loss lists must be among the nodes.

    A metric's node is made from its list, so it lacks none.
    """
    reached: set[int] = set()
    for node in nodes:
        owner = node.obj
        if type(owner) in object_graph.LEAVES or not isinstance(owner, _LISTS_VARIABLES):
            continue
        if not warn.is_new(owner, ("structure", len(nodes))):
            continue
        reached = reached or {id(variables.unwrapped(node.obj)) for node in nodes}
        unreached = [
            variables.name_of(variable)
            for variable in _listed_variables(owner)
            if id(variables.unwrapped(variable)) not in reached
            and warn.is_new(nodes[0].obj, ("unreached", id(variable)))
        ]
        if unreached:
            logging.warning(
                "%s has variables that no attribute leads to, so they are not saved: %s. Assign "
                "them to an attribute of it, or add them to the checkpoint.",
                node.path or "The root",
                text.some(unreached, 6),
            )


def _listed_variables(owner: object) -> list[compat.Trackable]:
    """Its own, and those of the losses that it holds, which are no part of the object graph."""
    attributes = [item for _, item in _own_attributes(owner)]
    losses = [loss for _, loss in walk.find(attributes, _LOSSES, "")]
    listed = [getattr(obj, "variables", None) for obj in (owner, *losses)]
    listed += [list(vars(loss).values()) for loss in losses]
    listed += compat.legacy_rnn_states(owner)
    return [variable for _, variable in walk.find(listed, variables.KINDS, "")]


def _omissions(node: object_graph.Node, obj: object) -> Iterator[tuple[str, str]]:
    if isinstance(obj, tf.data.Dataset | compat.DistributedDataset):
        yield (
            "",
            "is a Dataset, which holds no position, so a restored run would start its data over. "
            "Save the iterator, or loop over a ResumableDataset and save that",
        )
    elif isinstance(obj, MovingAverages) and obj.count > len(node.slots or ()):
        yield "", "has averages that are not saved, because their variables are not. Add those"
    elif isinstance(obj, tf.train.Checkpoint):
        for name, value in _own_attributes(obj):
            is_container = isinstance(value, walk.CONTAINERS) and not isinstance(value, tf.Module)
            if is_container and value and not any(walk.find(value, _STATEFUL, name)):
                is_callbacks = any(walk.find(value, _CALLBACKS, name))
                advice = _USE_FIT if is_callbacks else _USE_STATE
                yield name, f"holds nothing that a checkpoint can save. {advice}"
            else:
                yield from _unsaved(name, value)
    elif isinstance(obj, (tf.Module, *compat.LAYERS)):
        for name, value in _own_attributes(obj):
            if name != "history":  # Keras leaves its History there.
                yield from _unsaved(name, value)


def _own_attributes(obj: object) -> list[tuple[str, object]]:
    return [
        (name, value)
        for name, value in vars(obj).items()
        if _may_matter(value.__class__) and not compat.is_bookkeeping(name)
    ]


@functools.cache
def _may_matter(cls: type) -> bool:
    return issubclass(cls, (*_GENERATORS, *_CALLBACKS, *_LOSSES, *walk.CONTAINERS))


def _unsaved(name: str, value: object) -> Iterator[tuple[str, str]]:
    for path, found in walk.find(value, (*_GENERATORS, *_CALLBACKS), name):
        if isinstance(found, _GENERATORS):
            yield path, f"is a random generator, whose state is not saved. {_USE_STATE}"
        else:
            yield path, f"is a callback, whose state is not saved. {_USE_FIT}"
