"""Walks the objects under a checkpoint's root, and writes their graph in TensorFlow's format.

The walk is redone at every save. It costs little next to reading the variables, and nothing
remembered can go stale.
"""

from __future__ import annotations

import collections
import contextlib
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from absl import logging

from tf_ckpt_ext import errors
from tf_ckpt_ext._src import compat, garbage
from tf_ckpt_ext._src.state import children as children_lib
from tf_ckpt_ext._src.state import saveables

KEY = "_CHECKPOINTABLE_OBJECT_GRAPH"
ATTRIBUTES = "/.ATTRIBUTES/"
BORROWED = "_trainable_variables"  # An optimizer's edge to the weights of its model.
LEAVES = {*saveables.PLAIN_VARIABLES, compat.KerasVariable}
_reported: weakref.WeakSet[Any] = weakref.WeakSet()


class View(compat.ObjectGraphView):
    """Stock's view of a root and what is attached to it, with the completed children."""

    @classmethod
    def of(cls, checkpoint: tf.train.Checkpoint) -> View:
        stock = checkpoint._saver._graph_view
        return cls(stock._root_ref, stock.attached_dependencies)

    def children_of(self, obj: Any) -> dict[str, Any]:
        found = children_lib.children(obj)
        if self.attached_dependencies and obj is self.root:
            found.update(self.attached_dependencies)
        return found

    def list_children(self, obj: Any, *args: Any, **kwargs: Any) -> list[Any]:
        """For stock's code, which asks more than once and expects the same stand-ins."""
        known = self.__dict__.setdefault("_listed", {})
        if id(obj) not in known:
            found = self.children_of(obj).items()
            known[id(obj)] = obj, [compat.TrackableReference(*child) for child in found]
        return known[id(obj)][1]

    def breadth_first_traversal(self) -> tuple[list[Any], Any]:
        self.forget()
        return super().breadth_first_traversal()

    def forget(self) -> None:
        self.__dict__.pop("_listed", None)


class Node:
    __slots__ = ("attributes", "children", "obj", "path", "slots")

    def __init__(self, obj: Any, path: str) -> None:
        self.obj = obj
        self.path = path  # What its keys start with.
        self.children: Sequence[tuple[str, int]] = ()
        self.slots: Sequence[tuple[str, int, int]] = ()  # Name, variable's node, slot's node.
        self.attributes: Sequence[tuple[str, str, str]] = ()  # Name, key, variable's name.


def walk(
    root: Any, children: Callable[[Any], dict[str, Any]] = children_lib.children
) -> list[Node]:
    """Lists the objects under `root`, each under its shortest path as in stock."""
    nodes = [Node(root, "")]
    ids = {id(root): 0}
    queue = collections.deque(nodes)
    postponed: collections.deque[Node] = collections.deque()
    escape = compat.escape
    while queue or postponed:
        node = (queue or postponed).popleft()
        if type(node.obj) in LEAVES:
            continue
        try:
            found = children(node.obj)
        except ValueError as error:  # A tracked list or dict that cannot be saved.
            raise refusal(node, str(error)) from error
        stem = node.path + "/" if node is not nodes[0] else ""
        edges = node.children = []
        for name, child in found.items():
            if id(child) not in ids:
                ids[id(child)] = len(nodes)
                nodes.append(Node(child, stem + escape(name)))
                # A model's keys must not depend on whether its optimizer is saved beside it.
                borrowed = name == BORROWED
                if type(child) not in LEAVES:
                    (postponed if borrowed else queue).append(nodes[-1])
            edges.append((name, ids[id(child)]))
    _add_slots(nodes, ids)
    return nodes


def _add_slots(nodes: list[Node], ids: dict[int, int]) -> None:
    """Optimizers from before Keras 3 keep their state beside the graph, by variable."""
    optimizers = [node for node in nodes if hasattr(type(node.obj), "get_slot_names")]
    if not optimizers:
        return
    variables = [(n, node) for n, node in enumerate(nodes) if isinstance(node.obj, tf.Variable)]
    for optimizer in optimizers:
        slots = optimizer.slots = []
        for name in optimizer.obj.get_slot_names():
            for number, variable in variables:
                slot = get_slot(optimizer.obj, variable.obj, name)
                if slot is None:
                    continue
                if id(slot) not in ids:
                    ids[id(slot)] = len(nodes)
                    place = f"{optimizer.path}/{compat.escape(name)}"
                    nodes.append(Node(slot, f"{variable.path}/.OPTIMIZER_SLOT/{place}"))
                slots.append((name, number, ids[id(slot)]))


def get_slot(optimizer: Any, variable: Any, name: str) -> Any:
    with contextlib.suppress(AttributeError, KeyError):
        return optimizer.get_slot(variable, name)
    return None


def refusal(node: Node, reason: str) -> errors.CheckpointError:
    where = node.path or "the checkpoint's root"
    return errors.CheckpointError(f"Cannot save {where}: {reason}")._with_tf_types(ValueError)


def require_saveable(nodes: Sequence[Node]) -> None:
    """Speaks up about what stock would leave out in silence."""
    for node in nodes:
        obj = node.obj
        if type(obj) in LEAVES:
            continue
        if type(obj) is children_lib.StandIn:
            if obj.refusal:
                raise refusal(node, f"it {obj.refusal}.")
            obj = obj.original
        if (gap := _gap(obj)) and obj not in _reported:
            _reported.add(obj)
            logging.warning("%s %s.", node.path or "The root", gap)


def _gap(obj: Any) -> str | None:
    """What a run depends on in `obj`, and no checkpoint holds."""
    if isinstance(obj, tf.data.Dataset | compat.DistributedDataset):
        return (
            "is a Dataset, which holds no position, so a restored run would start its data over. "
            "Save the iterator, or loop over a ResumableDataset and save that"
        )
    if hasattr(type(obj), "adapt"):  # Keras keeps these outside its variables.
        made = vars(obj)
        words = "lookup_table" in made and made.get("_has_input_vocabulary") is False
        bins = made.get("num_bins") and isinstance(made.get("summary"), np.ndarray)
        if words or bins:
            argument = "vocabulary" if words else "bin_boundaries"
            return (
                f"gets its {argument} from adapt(), and a checkpoint does not hold that. Pass "
                f"{argument}= to the layer, or adapt to the same data in every run"
            )
    return None


@garbage.paused()
def serialize(nodes: Sequence[Node]) -> bytes:
    """The graph as TensorFlow stores it. Touches no live object, so any thread may call it."""
    parents = collections.defaultdict(list)
    for number, node in enumerate(nodes):
        for _, child in node.children:
            parents[child].append(number)
    todo = [n for n, node in enumerate(nodes) if node.attributes or node.slots]
    valued = set(todo)
    while todo:
        above = [parent for parent in parents[todo.pop()] if parent not in valued]
        valued.update(above)
        todo += above
    graph = compat.TrackableObjectGraph()
    for number, node in enumerate(nodes):
        proto = graph.nodes.add()
        proto.has_checkpoint_values.value = number in valued
        for name, child in node.children:
            proto.children.add(local_name=name, node_id=child)
        for name, key, full_name in node.attributes:
            proto.attributes.add(name=name, checkpoint_key=key, full_name=full_name)
        for name, variable, slot in node.slots:
            proto.slot_variables.add(
                slot_name=name, original_variable_node_id=variable, slot_variable_node_id=slot
            )
    return graph.SerializeToString()
