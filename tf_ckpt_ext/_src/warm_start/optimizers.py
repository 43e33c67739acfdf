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
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    bundle = planner.bundle
    graph = planner.graph
    weights = [weight.node_id for weight in planner.saved_weights]
    if isinstance(bundle, KerasFile):
        listed = list_trees.optimizer_variables(bundle)
        saved = _class_from_names(listed.values())
        if not listed:
            raise CannotBring("The file has no optimizer. Leave out optimizer=.")
    elif graph is not None:
        node_id = _choose(graph, weights)
        names = (graph.nodes[node].attributes[0].full_name for node in graph.below([node_id]))
        saved = graph.identity.optimizers.get(node_id) or _class_from_names(names)
    else:
        return []
    if saved and not saved.is_like(live := identity.identify_optimizer(inner)):
        raise CannotBring(
            f"The file's optimizer is {saved.class_name}, and the program's is {live.class_name}. "
            "Leave out optimizer= to start it afresh."
        )
    if planner.problems:
        return []
    if not compat.slot_count(optimizer):
        if dry_run:
            optimizer = type(optimizer).from_config(optimizer.get_config())
        compat.build_optimizer(optimizer, _trainable_variables(target))
    wanted = _wanted(planner, target, optimizer)
    if graph is None:
        keys = _in_list(planner, listed, getattr(optimizer, "inner_optimizer", optimizer), wanted)
    else:
        keys = _in_graph(graph, node_id, weights, wanted)
    slot_items = []
    for each, key in zip(wanted, keys, strict=True):
        if key:
            slot_items.append(
                conversions.item_for(
                    f"optimizer/{each.name}", each.variable, naming.path_of(key), [key]
                )
            )
    return slot_items


def _trainable_variables(target: compat.Trackable) -> list[tf.Variable]:
    parts = target if isinstance(target, list | tuple) else [target]
    if not all(hasattr(part, "trainable_variables") for part in parts):
        raise ValueError("Build the optimizer first: a Checkpoint does not say what it trains.")
    return [variable for part in parts for variable in part.trainable_variables]


def _wanted(planner: Planner, target: object, optimizer: compat.Trackable) -> list[_Wanted]:
    """A slot that has its weight's shape is resized as that is."""
    live, objects = graph_trees.live_graph(target, optimizer)
    node_id = _inner(live, live.edges(0)["1"])
    nodes = {id(obj): node for node, obj in enumerate(objects)}
    slots = _slots(live, node_id, [nodes[id(item.owner)] for _, item in planner.sources])
    wanted = []
    for source, item in planner.sources:
        for kind, node in slots.get(nodes[id(item.owner)], {}).items():
            wanted.append(_Wanted(objects[node], kind, source, f"{item.target.name}/{kind}"))
            if id(item.owner) in planner.axes and objects[node].shape == item.target.op.shape:
                planner.axes[id(objects[node])] = planner.axes[id(item.owner)]._replace(
                    joined_by=""
                )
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


def _in_graph(
    graph: SavedGraph, node_id: int, weights: Sequence[int], wanted: Sequence[_Wanted]
) -> list[str | None]:
    def keys(nodes: Mapping[str, int]) -> dict[str, str]:
        return {kind: graph.keys(node)[0] for kind, node in nodes.items()}

    slots = {weight: keys(nodes) for weight, nodes in _slots(graph, node_id, weights).items()}
    return _by_kind(slots, keys(_scalars(graph, node_id)), wanted)


def _in_list(
    planner: Planner,
    listed: Mapping[str, str],
    optimizer: compat.Trackable,
    wanted: Sequence[_Wanted],
) -> list[str | None]:
    """Keras 2's first optimizers name a slot after its weight. The others have only an order."""
    keys = list(listed)
    owners = {w.variable_name: w.node_id for w in planner.saved_weights if w.variable_name}
    slots: dict[int, dict[str, str]] = {}
    for key, name in listed.items():
        *scopes, kind = name.split("/")
        for owner in filter(owners.__contains__, trees.endings(scopes)):
            slots.setdefault(owners[owner], {})[_KINDS.get(kind, kind)] = key
    if slots:
        return _by_kind(slots, {"iterations": keys[0]}, wanted)
    return _by_order(planner, keys, optimizer, wanted)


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
        shapes = tuple(each.variable.shape), each.weight and each.weight.shape
        return id(each.variable) in by_variable and (
            entries[by_variable[id(each.variable)]].shape in shapes
        )

    is_ordered = planner.has_kept_order and compat.slot_count(optimizer)
    if not (is_ordered and len(keys) == len(live) and all(map(fits, wanted))):
        raise CannotBring(
            "The file has its optimizer's slots only in their order, and the program's optimizer "
            "has others, or has them in another order. Leave out optimizer=."
        )
    return [by_variable[id(each.variable)] for each in wanted]


def _choose(graph: SavedGraph, weights: Sequence[int]) -> int:
    """Returns the node of the saved optimizer that trained `weights`."""
    node_ids = range(len(graph.nodes))
    candidates = [
        n for n in node_ids if graph_trees.is_optimizer(graph, n) and _inner(graph, n) == n
    ]
    if len(candidates) > 1:
        candidates = [
            n for n in candidates if _slots(graph, n, weights).keys() & set(weights)
        ] or candidates
    if len(candidates) != 1:
        count = "several optimizers for these weights" if candidates else "no optimizer"
        raise CannotBring(f"The file has {count}. Leave out optimizer=.")
    return candidates[0]


def _inner(graph: SavedGraph, node_id: int) -> int:
    edges = graph.edges(node_id)
    return next((edges[name] for name in compat.INNER_OPTIMIZER_EDGES if name in edges), node_id)


def _class_from_names(names: Iterable[str]) -> identity.Optimizer | None:
    """A file without our record has the class in its variables' names, such as Adam/m/kernel."""
    classes = {name.lower(): name for name in dir(tf.keras.optimizers) if name[0].isupper()}
    scopes = (trees.stem(scope) for name in names for scope in name.split("/")[:-1])
    class_name = next(filter(None, map(classes.get, scopes)), None)
    if not class_name:
        return None
    return identity.Optimizer(class_name, [class_name], [])


def _slots(graph: SavedGraph, node_id: int, weights: Sequence[int]) -> Slots:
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
    by_name: dict[str, list[int]] = {}
    for weight in weights:
        by_name.setdefault(graph.nodes[weight].attributes[0].full_name, []).append(weight)
    owners = {}
    for edge, slot in slots.items():
        endings = trees.endings(graph.nodes[slot].attributes[0].full_name.split("/"))
        if candidates := next(filter(None, map(by_name.get, endings)), None):
            owners[edge] = candidates.pop(0)
    return owners
