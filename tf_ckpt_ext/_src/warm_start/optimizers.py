"""Brings an optimizer's step, and the slots of the weights that are loaded."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import tensorflow as tf
from absl import logging

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.objects import children, identity, object_graph
from tf_ckpt_ext._src.restore.plan import Item
from tf_ckpt_ext._src.restore.saved_graph import SavedGraph
from tf_ckpt_ext._src.runtime import walk
from tf_ckpt_ext._src.saveables import naming
from tf_ckpt_ext._src.warm_start import conversions, graph_trees, list_trees, trees
from tf_ckpt_ext._src.warm_start.keras_files import KerasFile
from tf_ckpt_ext._src.warm_start.planning import Planner

# The slots of Keras 2's first optimizers, by what the later ones call their lists.
_KINDS = {
    **dict.fromkeys(["m", "momentum"], "momentums"),
    **dict.fromkeys(["v", "rms"], "velocities"),
    "vhat": "velocity_hats",
    "mg": "average_gradients",
    "accumulator": "accumulators",
}
_SCALARS = {"iter": "iterations", "iterations": "iterations", "u_product": "u_product"}
Slots = dict[int, dict[str, int]]  # By the weight's node and the slot's kind: the slot's node.


class CannotBring(Exception):
    """The file's optimizer cannot be loaded into the program's."""


class _Wanted(NamedTuple):
    """A variable of the live optimizer."""

    variable: compat.Trackable
    kind: str
    weight: trees.Weight | None  # In the file. None for the step, which has no weight.
    name: str


def items(
    planner: Planner, target: object, optimizer: tf.keras.optimizers.Optimizer, *, dry_run: bool
) -> list[Item]:
    """Returns the step and the slots. It builds the optimizer, unless that would be for nothing."""
    saved: _InGraph | _InList
    if isinstance(planner.bundle, KerasFile):
        saved = _InList(planner, list_trees.optimizer_variables(planner.bundle))
    elif planner.graph is not None:
        saved = _InGraph(planner.graph, [weight.node_id for weight in planner.saved_weights])
    else:
        return []
    live = identity.identify_optimizer(_without_wrapper(optimizer))
    if saved.identity and not saved.identity.is_like(live):
        raise CannotBring(
            f"The file's optimizer is {saved.identity.class_name}, and the program's is "
            f"{live.class_name}. Leave out optimizer= to start it afresh."
        )
    if planner.problems:
        return []

    if not compat.slot_count(optimizer):
        if dry_run:
            optimizer = type(optimizer).from_config(optimizer.get_config())
        compat.build_optimizer(optimizer, _trainable_variables(target))
    wanted = _wanted(planner, target, optimizer)
    keys = saved.keys_for(wanted, _without_wrapper(optimizer))
    slot_items = []
    for (variable, _, _, name), key in zip(wanted, keys, strict=True):
        if key:
            source = naming.path_of(key)
            slot_items.append(conversions.item_for(f"optimizer/{name}", variable, source, [key]))
    return slot_items


def _without_wrapper(optimizer: tf.keras.optimizers.Optimizer) -> tf.keras.optimizers.Optimizer:
    return getattr(optimizer, "inner_optimizer", optimizer)


def _trainable_variables(target: compat.Trackable) -> list[tf.Variable]:
    parts = target if isinstance(target, list | tuple) else [target]
    if not all(hasattr(part, "trainable_variables") for part in parts):
        raise ValueError("Build the optimizer first: a Checkpoint does not say what it trains.")
    return [variable for part in parts for variable in part.trainable_variables]


def _wanted(planner: Planner, target: object, optimizer: compat.Trackable) -> list[_Wanted]:
    """Returns the live optimizer's variables. A slot is resized like the weight of its shape."""
    live, objects = graph_trees.live_graph(target, optimizer)
    node_id = _inner(live, live.edges(0)["1"])
    nodes = {id(obj): node for node, obj in enumerate(objects)}
    slots = _slots(live, node_id, [nodes[id(item.owner)] for _, item in planner.sources])
    wanted = []
    for source, item in planner.sources:
        for kind, node in slots.get(nodes[id(item.owner)], {}).items():
            wanted.append(_Wanted(objects[node], kind, source, f"{item.target.name}/{kind}"))
            axes = planner.axes.get(id(item.owner))
            if axes and objects[node].shape == item.target.op.shape:
                planner.axes[id(objects[node])] = axes._replace(joined_by="")
    scalars = _scalars(live, node_id).items()
    return wanted + [_Wanted(objects[node], kind, None, kind) for kind, node in scalars]


def _scalars(graph: SavedGraph, node_id: int) -> dict[str, int]:
    scalars = {}
    for edge, node in graph.edges(node_id).items():
        if edge.strip("_") in _SCALARS and graph_trees.is_variable(graph, node):
            scalars[_SCALARS[edge.strip("_")]] = node
    return scalars


def _by_kind(
    slots: Mapping[int, Mapping[str, str]], scalars: Mapping[str, str], wanted: Sequence[_Wanted]
) -> list[str | None]:
    """Returns the key for each of `wanted`.

    A weight that was frozen has no slots, and starts without.
    """
    if not slots and any(each.weight for each in wanted):
        logging.warning("The file does not say which slots are whose, so only the step is loaded.")
    keys = []
    for each in wanted:
        stored = slots.get(each.weight.node_id, {}) if each.weight else scalars
        if each.weight and stored and each.kind not in stored:
            raise CannotBring(f"The file's optimizer has no {each.kind}. Leave out optimizer=.")
        keys.append(stored.get(each.kind))
    return keys


class _InGraph:
    """An optimizer in a checkpoint's object graph: the one that trained `weights`."""

    def __init__(self, graph: SavedGraph, weights: Sequence[int]) -> None:
        self._graph = graph
        self._weights = weights
        self._node_id = _choose(graph, weights)
        names = (graph.variable_name(node_id) for node_id in graph.below([self._node_id]))
        self.identity = graph.identity.optimizers.get(self._node_id) or _class_from_names(names)

    def keys_for(self, wanted: Sequence[_Wanted], optimizer: compat.Trackable) -> list[str | None]:
        slots = {}
        for weight, by_kind in _slots(self._graph, self._node_id, self._weights).items():
            slots[weight] = self._keys(by_kind)
        return _by_kind(slots, self._keys(_scalars(self._graph, self._node_id)), wanted)

    def _keys(self, by_kind: Mapping[str, int]) -> dict[str, str]:
        return {kind: self._graph.keys(node_id)[0] for kind, node_id in by_kind.items()}


class _InList:
    """The optimizer in a Keras file. `names` has its variables' names by key, in its order."""

    def __init__(self, planner: Planner, names: Mapping[str, str]) -> None:
        if not names:
            raise CannotBring("The file has no optimizer. Leave out optimizer=.")
        self._planner = planner
        self._names = names
        self.identity = _class_from_names(names.values())

    def keys_for(self, wanted: Sequence[_Wanted], optimizer: compat.Trackable) -> list[str | None]:
        """Keras 2's first optimizers name a slot after its weight. Others have only an order."""
        keys = list(self._names)
        owners = {weight.variable_name: weight.node_id for weight in self._planner.saved_weights}
        owners.pop("", None)
        slots: dict[int, dict[str, str]] = {}
        for key, name in self._names.items():
            *scopes, kind = name.split("/")
            for owner in owners.keys() & trees.endings(scopes):
                slots.setdefault(owners[owner], {})[_KINDS.get(kind, kind)] = key
        if slots:
            return _by_kind(slots, {"iterations": keys[0]}, wanted)
        return _by_order(self._planner, keys, optimizer, wanted)


def _by_order(
    planner: Planner, keys: list[str], optimizer: compat.Trackable, wanted: Sequence[_Wanted]
) -> list[str | None]:
    entries = planner.bundle.entries
    if callable(optimizer.variables):
        variables = optimizer.variables()
    else:
        variables = optimizer.variables
    live = [variable for variable in variables if variable is not optimizer.learning_rate]
    if len(keys) == len(live) + 1 and not entries[keys[1]].shape:
        del keys[1]  # Keras 3 stores the learning rate here.
    by_variable = dict(zip(map(id, live), keys, strict=False))

    def fits(each: _Wanted) -> bool:
        if id(each.variable) not in by_variable:
            return False
        stored_shape = entries[by_variable[id(each.variable)]].shape
        return stored_shape in (tuple(each.variable.shape), each.weight and each.weight.shape)

    is_ordered = planner.has_kept_order and compat.slot_count(optimizer)
    if not (is_ordered and len(keys) == len(live) and all(map(fits, wanted))):
        raise CannotBring(
            "The file has its optimizer's slots only in their order, and the program's optimizer "
            "has others, or has them in another order. Leave out optimizer=."
        )
    return [by_variable[id(each.variable)] for each in wanted]


def _choose(graph: SavedGraph, weights: Sequence[int]) -> int:
    """Returns the node of the saved optimizer that trained `weights`."""
    candidates = []
    for node_id in range(len(graph.nodes)):
        if graph_trees.is_optimizer(graph, node_id) and _inner(graph, node_id) == node_id:
            candidates.append(node_id)
    if not candidates:
        raise CannotBring("The file has no optimizer. Leave out optimizer=.")
    if len(candidates) > 1:
        candidates = [n for n in candidates if _slots(graph, n, weights).keys() & set(weights)]
    if len(candidates) != 1:
        raise CannotBring(
            "The file has several optimizers for these weights. Leave out optimizer=."
        )
    return candidates[0]


def _inner(graph: SavedGraph, node_id: int) -> int:
    """Returns the node of the optimizer inside a wrapper, or `node_id` if it is no wrapper."""
    edges = graph.edges(node_id)
    for name in compat.INNER_OPTIMIZER_EDGES:
        if name in edges:
            return edges[name]
    return node_id


def _class_from_names(names: Iterable[str]) -> identity.Optimizer | None:
    """A file without our record has the class in its variables' names, such as Adam/m/kernel."""
    classes = {name.lower(): name for name in dir(tf.keras.optimizers) if name[0].isupper()}
    for name in names:
        for scope in name.split("/")[:-1]:
            if class_name := classes.get(trees.stem(scope)):
                return identity.Optimizer(class_name, [class_name], [])
    return None


def _slots(graph: SavedGraph, node_id: int, weights: Sequence[int]) -> Slots:
    """Returns an optimizer's slots, whether it keeps them by variable or in lists."""
    by_weight: Slots = {}
    for slot in graph.nodes[node_id].slot_variables:
        kinds = by_weight.setdefault(slot.original_variable_node_id, {})
        kinds[_KINDS.get(slot.slot_name, slot.slot_name)] = slot.slot_variable_node_id
    edges = graph.edges(node_id)
    owners = None
    if object_graph.BORROWED in edges:
        owners = graph.edges(edges[object_graph.BORROWED])
    appended = {}
    if children.APPENDED in edges:
        appended = graph.edges(edges[children.APPENDED])
    for name, child in [*edges.items(), *appended.items()]:
        if name in (object_graph.BORROWED, compat.OPTIMIZER_VARIABLES):
            continue
        members = graph.edges(child).items()
        slots = {edge: node for edge, node in members if graph_trees.is_variable(graph, node)}
        if owners is None:
            by_edge = _owners_by_name(graph, slots, weights)
        else:
            by_edge = owners
        for edge in slots.keys() & by_edge.keys():
            by_weight.setdefault(by_edge[edge], {})[name.strip("_")] = slots[edge]
    return by_weight


def _owners_by_name(
    graph: SavedGraph, slots: Mapping[str, int], weights: Sequence[int]
) -> dict[str, int]:
    """Keras 2's later optimizers do not store their weights, but name each slot after its own."""
    by_name = walk.grouped(weights, graph.variable_name)
    owners = {}
    for edge, slot in slots.items():
        for ending in trees.endings(graph.variable_name(slot).split("/")):
            if by_name.get(ending):
                owners[edge] = by_name[ending].pop(0)
                break
    return owners
