"""Walks the objects under a checkpoint's root, and writes their graph in TensorFlow's format.

The walk is redone at every save. It costs little next to reading the variables, and nothing
remembered can go stale.
"""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Iterable, Sequence

import tensorflow as tf

from tf_ckpt_ext._src import compat, errors
from tf_ckpt_ext._src.objects import children as children_lib
from tf_ckpt_ext._src.runtime import garbage
from tf_ckpt_ext._src.runtime.walk import reachable
from tf_ckpt_ext._src.saveables import naming, variables

KEY = "_CHECKPOINTABLE_OBJECT_GRAPH"
BORROWED = compat.OPTIMIZED_WEIGHTS  # An optimizer's edge to the weights of its model.
LEAVES = {*variables.PLAIN, compat.KerasVariable}

Attribute = tuple[str, str, str]  # Its name, its key and its variable's name.
ChildrenOf = Callable[[compat.Trackable], children_lib.Children]


class View(compat.ObjectGraphView):
    """TensorFlow's view of a root and what is attached to it, with the completed children."""

    def __init__(self, *args: object) -> None:
        super().__init__(*args)
        self.forget()

    @classmethod
    def for_checkpoint(cls, checkpoint: tf.train.Checkpoint) -> View:
        stock = compat.graph_view(checkpoint)
        return cls(compat.root_reference(stock), stock.attached_dependencies)

    def children_of(self, obj: compat.Trackable) -> children_lib.Children:
        by_name = children_lib.children(obj)
        if self.attached_dependencies and obj is self.root:
            by_name.update(self.attached_dependencies)
        return by_name

    def nodes(self) -> list[Node]:
        return walk(self.root, self.children_of)

    def composites(self) -> list[Node]:
        """Returns the nodes that are not plain variables, without the cost of the others."""
        return walk(self.root, self._composite_children)

    def _composite_children(self, obj: compat.Trackable) -> children_lib.Children:
        edges = self.children_of(obj).items()
        return {name: child for name, child in edges if type(child) not in LEAVES}

    def list_children(
        self, obj: compat.Trackable, *args: object, **kwargs: object
    ) -> list[compat.TrackableReference]:
        """For TensorFlow's code, which asks more than once and expects the same stand-ins."""
        known = self._listed
        if id(obj) not in known:
            edges = self.children_of(obj).items()
            known[id(obj)] = obj, [compat.TrackableReference(*child) for child in edges]
        return known[id(obj)][1]

    def breadth_first_traversal(self) -> tuple[list[compat.Trackable], object]:
        self.forget()
        return super().breadth_first_traversal()

    def forget(self) -> None:
        self._listed: dict[int, tuple[compat.Trackable, list[compat.TrackableReference]]] = {}


class Node:
    __slots__ = ("attributes", "children", "obj", "parent", "path", "slots")

    def __init__(
        self, obj: compat.Trackable, path: str, parent: compat.Trackable | None = None
    ) -> None:
        self.obj = obj
        self.parent = parent
        self.path = path  # What its keys start with.
        self.children: Sequence[tuple[str, int]] = ()
        self.slots: list[tuple[str, int, int]] | None = None  # Name, variable's node, own node.
        self.attributes: Sequence[Attribute] = ()


def walk(root: compat.Trackable, children: ChildrenOf = children_lib.children) -> list[Node]:
    """Lists the objects under `root`, each under its shortest path as in TensorFlow."""
    nodes = [Node(root, "")]
    ids = {id(root): 0}
    queue = collections.deque(nodes)
    postponed: collections.deque[Node] = collections.deque()
    while queue or postponed:
        node = (queue or postponed).popleft()
        if type(node.obj) in LEAVES:
            continue
        try:
            by_name = children(node.obj)
        except ValueError as error:  # A tracked list or dict that cannot be saved.
            raise refusal(node, str(error)) from error
        stem = node.path + "/" if node is not nodes[0] else ""
        edges: list[tuple[str, int]] = []
        node.children = edges
        for name, child in by_name.items():
            if id(child) not in ids:
                ids[id(child)] = len(nodes)
                nodes.append(Node(child, stem + compat.escape(name), node.obj))
                # A model's keys must not depend on whether its optimizer is saved beside it.
                if name == BORROWED:
                    postponed.append(nodes[-1])
                elif type(child) not in LEAVES:
                    queue.append(nodes[-1])
            edges.append((name, ids[id(child)]))
    _add_slots(nodes, ids)
    return nodes


def composites(nodes: Iterable[Node]) -> list[Node]:
    """Returns the nodes that are not plain variables, which in most graphs are few."""
    return [node for node in nodes if type(node.obj) not in LEAVES]


def _add_slots(nodes: list[Node], ids: dict[int, int]) -> None:
    """Optimizers from before Keras 3 keep their state beside the graph, by variable."""
    optimizers = [node for node in composites(nodes) if hasattr(type(node.obj), "get_slot_names")]
    if not optimizers:
        return
    weights = [(n, node.obj) for n, node in enumerate(nodes) if variables.is_variable(node.obj)]
    for optimizer in optimizers:
        optimizer.slots = []
        for name in optimizer.obj.get_slot_names():
            for node_id, variable in weights:
                slot = get_slot(optimizer.obj, variable, name)
                if slot is not None:
                    ids[id(slot)] = add_slot(
                        nodes, optimizer, name, node_id, slot, ids.get(id(slot))
                    )


def add_slot(
    nodes: list[Node],
    optimizer: Node,
    name: str,
    variable: int,
    slot: compat.Trackable,
    node_id: int | None = None,
) -> int:
    """Gives `optimizer` a slot, and returns its node: a new one, unless `node_id` is given."""
    if node_id is None:
        node_id = len(nodes)
        nodes.append(
            Node(slot, f"{nodes[variable].path}{naming.SLOT}{optimizer.path}/{compat.escape(name)}")
        )
    optimizer.slots = optimizer.slots or []
    optimizer.slots.append((name, variable, node_id))
    return node_id


def get_slot(
    optimizer: compat.Trackable, variable: compat.Trackable, name: str
) -> tf.Variable | None:
    with contextlib.suppress(AttributeError, KeyError):
        return optimizer.get_slot(variables.unwrapped(variable), name)
    return None


def refusal(node: Node, reason: str) -> errors.CheckpointError:
    where = node.path or "the checkpoint's root"
    return errors.CheckpointError(f"Cannot save {where}: {reason}")._with_tf_types(ValueError)


_last_serialized: tuple[list[object], bytes] = ([], b"")


@garbage.paused()
def serialize(nodes: Sequence[Node]) -> bytes:
    """Returns the graph as TensorFlow stores it.

    Touches no live object, so any thread may call it.
    """
    global _last_serialized  # Comparing with the last graph costs a tenth of writing it again.
    structure: list[object] = [(node.children, node.attributes, node.slots) for node in nodes]
    last = _last_serialized
    if structure != last[0]:
        last = structure, _serialize(nodes)
        _last_serialized = last
    return last[1]


def _serialize(nodes: Sequence[Node]) -> bytes:
    parents = collections.defaultdict(list)
    for node_id, node in enumerate(nodes):
        for _, child in node.children:
            parents[child].append(node_id)
    leaves = (n for n, node in enumerate(nodes) if node.attributes or node.slots)
    valued = set(reachable(leaves, parents.__getitem__))
    graph = compat.TrackableObjectGraph()
    for node_id, node in enumerate(nodes):
        proto = graph.nodes.add()
        proto.has_checkpoint_values.value = node_id in valued
        for name, child in node.children:
            proto.children.add(local_name=name, node_id=child)
        for name, key, full_name in node.attributes:
            proto.attributes.add(name=name, checkpoint_key=key, full_name=full_name)
        for name, variable, slot in node.slots or ():
            proto.slot_variables.add(
                slot_name=name, original_variable_node_id=variable, slot_variable_node_id=slot
            )
    return graph.SerializeToString()
