"""An object's children in a checkpoint: TensorFlow's, and those that it overlooks.

Keras 3 hides layers in lists and dicts, seed generators, metrics and unnamed weights from
TensorFlow. They get stand-in nodes here, so the user's objects stay as they are.
"""

from __future__ import annotations

import collections
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.objects import moving_averages, untracked
from tf_ckpt_ext._src.runtime import text, walk
from tf_ckpt_ext._src.values import generators

_KERAS = (compat.KerasLayer, compat.KerasOptimizer, compat.KerasMetric)
HOLDERS = (compat.KerasMetric, compat.SeedGenerator, tf.train.ExponentialMovingAverage)
DISTRIBUTED = (compat.DistributedIterator, compat.DistributedDataset)
# TensorFlow wraps a plain list, tuple or dict itself, unless its owner has opted out.
_OVERLOOKED = (
    set,
    frozenset,
    collections.deque,
    collections.defaultdict,
    *HOLDERS,
    *DISTRIBUTED,
    *generators.KINDS,
)
# An address, an automatic name, or the value behind `variable.ref()`.
_UNSTABLE_KEY = re.compile(r" at 0x|name=|<Reference ")
_STATELESS = {int, float, str, bytes, bool, type(None)}
# Keras's own registers of what an object holds, by the edge for what no attribute reaches.
UNNAMED_VARIABLES = "_unnamed_variables"
UNNAMED_LAYERS = "_unnamed_layers"
# The edge to what an optimizer has put in a list after assigning it, or to a tf_keras RNN's states.
APPENDED = "_appended"
_REGISTERS = {
    UNNAMED_VARIABLES: compat.VARIABLE_REGISTERS,
    UNNAMED_LAYERS: compat.LAYER_REGISTERS,
    "_unnamed_seeds": compat.SEED_REGISTERS,
}

Children = dict[str, compat.Trackable]


class StoredValue(NamedTuple):
    """An attribute of an earlier checkpoint, on its way into the next one."""

    name: str
    full_name: str
    tensors: Mapping[str, tf.Tensor]  # By what follows the attribute's key.
    pipeline_record: bytes | None


class StandIn(compat.Trackable):
    """A node for something that TensorFlow does not track, or that does not exist yet."""

    _update_uid = math.inf  # Made anew for each walk, it counts as restored by every restore.

    def __init__(
        self,
        children: Children,
        original: object = None,
        refusal: str = "",
        stored: Sequence[StoredValue] = (),
    ) -> None:
        self.children = children
        self.original = original
        self.refusal = refusal  # Why it cannot be saved, if it cannot.
        self.stored = stored

    def _trackable_children(self, *args: object, **kwargs: object) -> Children:
        return self.children


def original_of(node: compat.Trackable) -> Any:
    """Returns the user's object for a node, which may be a stand-in for it."""
    if type(node) is StandIn:
        return node.original
    return node


def is_container(obj: object) -> bool:
    return isinstance(obj, StandIn | compat.TrackableDataStructure | tuple | dict)


def children(obj: compat.Trackable) -> Children:
    if type(obj) is StandIn:
        return obj.children
    if (cell := wrapped_cell(obj)) is not None:
        return obj._children_over(children(cell) if isinstance(cell, compat.Trackable) else {})
    compat.initialize_tracking(obj)
    if isinstance(obj, compat.AnyOptimizer):
        compat.forget_stale_children(obj)
    by_name = {}
    for name, child in compat.tracked_children(obj).items():
        if isinstance(child, compat.Trackable):
            by_name[name] = child
        else:
            by_name[name] = compat.convert_to_trackable(child, parent=obj)
    if isinstance(obj, _KERAS):
        _complete_keras(obj, by_name)
    elif isinstance(obj, compat.TrackableDataStructure | tuple):
        if len(by_name) < len(obj):
            _complete(obj, _items(obj), by_name, _OVERLOOKED)
    elif isinstance(obj, tf.Module | tf.train.Checkpoint):
        _complete(obj, vars(obj).items(), by_name, _OVERLOOKED)
        if isinstance(obj, compat.AnyLayer):
            by_name.update(compat.legacy_random_children(obj))
            if compat.legacy_rnn_states(obj) and tf.executing_eagerly():
                by_name[APPENDED] = untracked.RnnStates.standing_for(obj)
    return by_name


def wrapped_cell(obj: compat.Trackable) -> Any:
    """If `obj` is one of our RNN wrappers, which take their cell's place in the graph: the cell."""
    if not hasattr(type(obj), "_children_over"):
        return None
    return obj.cell


def is_unbuilt(obj: compat.Trackable) -> bool:
    return isinstance(obj, compat.AnyLayer) and not obj.built


def _complete(
    owner: object,
    items: Iterable[tuple[object, object]],
    by_name: Children,
    kinds: tuple[type, ...],
) -> None:
    for name, value in items:
        is_overlooked = isinstance(value, kinds) and str(name) not in by_name
        if is_overlooked and not compat.is_bookkeeping(owner, str(name)):
            node = node_for(value)
            if node is not None:
                by_name[str(name)] = node


def _complete_keras(obj: compat.Trackable, by_name: Children) -> None:
    _complete(obj, vars(obj).items(), by_name, (*walk.CONTAINERS, *_OVERLOOKED))
    if isinstance(obj, compat.KerasSequential):
        if compat.functional_model(obj) is None:
            # The path that its layers will have once it is built.
            layers = {str(n): layer for n, layer in enumerate(obj.layers, start=1)}
            by_name[compat.FUNCTIONAL] = StandIn({compat.OPERATIONS: StandIn(layers)})
        else:
            by_name[compat.FUNCTIONAL] = compat.functional_model(obj)
    if isinstance(obj, compat.KerasOptimizer) and (appended := _appended(obj, by_name)):
        by_name[APPENDED] = StandIn(appended)
    reached = set(_reached(by_name.values()))
    for edge, registers in _REGISTERS.items():
        if edge == UNNAMED_LAYERS and compat.FUNCTIONAL in by_name:
            continue
        held = compat.registered(obj, registers)
        if node := node_for([member for member in held if id(member) not in reached]):
            by_name[edge] = node


def _appended(optimizer: compat.KerasOptimizer, tracked: Children) -> Children:
    """Keras copies a list that is assigned to an optimizer, and TensorFlow tracks the original."""
    appended = {}
    for name, original in tracked.items():
        live = vars(optimizer).get(name)
        if live is original or type(original) is StandIn or not isinstance(live, walk.CONTAINERS):
            continue
        known = set(map(id, walk.members(original)))
        if isinstance(live, dict):  # Its keys may be addresses, and these are reached anyway.
            known.update(map(id, optimizer.variables))
        if node := node_for({key: item for key, item in walk.items(live) if id(item) not in known}):
            appended[name] = node
    return appended


def _reached(nodes: Iterable[compat.Trackable]) -> Iterator[int]:
    for node in nodes:
        yield id(original_of(node))
        if type(node) is StandIn or isinstance(node, compat.TrackableDataStructure):
            yield from _reached(children(node).values())


def node_for(value: Any, parents: tuple[int, ...] = ()) -> compat.Trackable | None:
    """Returns the node for a value, or None if it has no state."""
    if isinstance(value, compat.Trackable):
        return value
    if isinstance(value, compat.DistributedIterator):
        refusal = (
            "is a distributed iterator, whose position TensorFlow cannot save. Save a "
            "ResumableDataset of the distributed dataset, and loop over that"
        )
        return StandIn({}, value, refusal)
    if isinstance(value, compat.DistributedDataset):
        return StandIn({}, value)
    if untracked.Generator.can_hold(value):
        return StandIn({untracked.SEED_NAME: untracked.Generator.standing_for(value)}, value)
    if isinstance(value, tf.train.ExponentialMovingAverage):
        return moving_averages.node_for(value)
    if isinstance(value, walk.CONTAINERS) and _STATELESS.issuperset(map(type, walk.members(value))):
        return None  # At once, for a vocabulary of a million words.
    if id(value) in parents or not isinstance(value, (*walk.CONTAINERS, *HOLDERS)):
        return None
    nodes = {}
    for name, item in _items(value):
        if not isinstance(item, int | float | str | None):
            node = node_for(item, (*parents, id(value)))
            if node is not None:
                nodes[name] = node
    if not nodes:
        return None
    return _stand_in_for(value, nodes)


def _stand_in_for(value: object, nodes: dict[object, compat.Trackable]) -> StandIn:
    """Names the members of a container, or refuses it if their names would not last."""
    if isinstance(value, set | frozenset):
        # A set's order changes from run to run. The order of its members' names does not.
        by_name = {text.natural(str(getattr(node, "name", ""))): node for node in nodes.values()}
        if len(by_name) < len(nodes):
            return StandIn({}, value, "is a set, whose members have no order. Use a list or a dict")
        nodes = dict(enumerate(by_name[name] for name in sorted(by_name)))
    named = {str(name): node for name, node in nodes.items()}
    object_keys = [str(name) for name in nodes if not isinstance(name, str)]
    if len(named) < len(nodes) or any(map(_UNSTABLE_KEY.search, object_keys)):
        return StandIn({}, value, "is a dict whose keys change from run to run. Use strings")
    return StandIn(named, value)


def _items(value: Any) -> Iterable[tuple[object, object]]:
    if isinstance(value, compat.SeedGenerator):
        return [("state", value.state)]
    if isinstance(value, compat.KerasMetric):
        return enumerate(value.variables)
    if not isinstance(value, Iterable):
        return ()
    return walk.items(value)
