"""Brings an optimizer's step, and the slots of the weights that are loaded."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

import tensorflow as tf
from absl import logging

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.restore.plan import Item
from tf_ckpt_ext._src.restore.saved_graph import SavedGraph
from tf_ckpt_ext._src.state import children, identity, object_graph
from tf_ckpt_ext._src.warm_start import conversions, trees

# The slots of Keras 2's first optimizers, by what the later ones call their lists.
_KINDS = {
    **dict.fromkeys(["m", "momentum"], "momentums"),
    **dict.fromkeys(["v", "rms"], "velocities"),
    "vhat": "velocity_hats",
    "mg": "average_gradients",
    "accumulator": "accumulators",
}
Slots = dict[int, dict[str, int]]  # By the weight's node and the slot's kind: the slot's node.


class CannotBring(Exception):
    """The file's optimizer cannot be loaded into the program's."""


def choose(graph: SavedGraph, weights: Sequence[int], optimizer: compat.Trackable) -> int:
    """The node of the saved optimizer that trained `weights`. Raises unless it is of this class."""
    found = [
        n for n in range(len(graph.nodes)) if trees.is_optimizer(graph, n) and _inner(graph, n) == n
    ]
    if len(found) > 1:
        found = [n for n in found if _slots(graph, n, weights).keys() & set(weights)] or found
    if len(found) != 1:
        count = "several optimizers for these weights" if found else "no optimizer"
        raise CannotBring(f"The file has {count}. Leave out optimizer=.")
    live = identity.of_optimizer(getattr(optimizer, "inner_optimizer", optimizer))
    saved = graph.identity.optimizers.get(found[0]) or _class_from_names(graph, found[0]) or live
    if not saved.is_like(live):
        raise CannotBring(
            f"The file's optimizer is {saved.class_name}, and the program's is {live.class_name}. "
            "Leave out optimizer= to start it afresh."
        )
    return found[0]


def _inner(graph: SavedGraph, number: int) -> int:
    edges = graph.edges(number)
    return next((edges[name] for name in compat.INNER_OPTIMIZER_EDGES if name in edges), number)


def _class_from_names(graph: SavedGraph, number: int) -> identity.Optimizer | None:
    """A file without our record has the class in its variables' names, such as Adam/m/kernel."""
    classes = {name.lower(): name for name in dir(tf.keras.optimizers) if name[0].isupper()}
    for node in graph.below([number]):
        for scope in graph.nodes[node].attributes[0].full_name.split("/")[:-1]:
            if name := classes.get(re.sub(r"_\d+$|_", "", scope).lower()):
                return identity.Optimizer(name, [name], [])
    return None


def _slots(graph: SavedGraph, number: int, weights: Sequence[int]) -> Slots:
    found: Slots = {}
    for slot in graph.nodes[number].slot_variables:
        kinds = found.setdefault(slot.original_variable_node_id, {})
        kinds[_KINDS.get(slot.slot_name, slot.slot_name)] = slot.slot_variable_node_id
    edges = graph.edges(number)
    owners = graph.edges(edges[object_graph.BORROWED]) if object_graph.BORROWED in edges else None
    appended = graph.edges(edges[children.APPENDED]) if children.APPENDED in edges else {}
    for name, child in [*edges.items(), *appended.items()]:
        slots = (
            graph.edges(child)
            if name not in (object_graph.BORROWED, compat.OPTIMIZER_VARIABLES)
            else {}
        )
        slots = {place: node for place, node in slots.items() if trees.is_variable(graph, node)}
        by_place = _owners_by_name(graph, slots, weights) if owners is None else owners
        for place in slots.keys() & by_place.keys():
            found.setdefault(by_place[place], {})[name.strip("_")] = slots[place]
    return found


def _owners_by_name(
    graph: SavedGraph, slots: Mapping[str, int], weights: Sequence[int]
) -> dict[str, int]:
    """Keras 2's later optimizers do not store their weights, but name each slot after its own."""
    by_name: dict[str, list[int]] = {}
    for weight in weights:
        by_name.setdefault(graph.nodes[weight].attributes[0].full_name, []).append(weight)
    owners = {}
    for place, slot in slots.items():
        scopes = graph.nodes[slot].attributes[0].full_name.split("/")
        endings = ("/".join(scopes[start:]) for start in range(len(scopes)))
        if candidates := next(filter(None, map(by_name.get, endings)), None):
            owners[place] = candidates.pop(0)
    return owners


def items_for(
    saved: tuple[SavedGraph, int, Sequence[int]],
    target: object,
    optimizer: compat.Trackable,
    loaded: Sequence[tuple[int, Item]],
    rows: dict[int, conversions.Rows],
) -> list[Item]:
    """The step and the slots.

    Args:
        saved: The file's graph, its optimizer's node, and the nodes of its model's weights.
        target: The live model.
        optimizer: The live optimizer, built.
        loaded: Each weight's node in the file, and its item.
        rows: How the rows of weights move, by id. Those of their slots are added.
    """
    graph, number, saved_weights = saved
    live, objects = trees.live_graph(target, optimizer)
    live_number = _inner(live, live.edges(0)["1"])
    nodes = {id(obj): node for node, obj in enumerate(objects)}
    old = _slots(graph, number, saved_weights)
    new = _slots(live, live_number, [nodes[id(item.owner)] for _, item in loaded])
    if new and not old:
        logging.warning("The file does not say which slots are whose, so only the step is loaded.")
    found = []

    def add(name: str, slot: int, stored: int) -> None:
        source, keys = graph.path(stored), graph.keys(stored)
        found.append(conversions.item_for(f"optimizer/{name}", objects[slot], source, keys))

    for node, item in loaded:
        if node not in old:  # A weight that was frozen has no slots, and starts without.
            continue
        for kind, slot in new.get(nodes[id(item.owner)], {}).items():
            if kind not in old[node]:
                raise CannotBring(f"The file's optimizer has no {kind}. Leave out optimizer=.")
            add(f"{item.target.name}/{kind}", slot, old[node][kind])
            if id(item.owner) in rows and objects[slot].shape[:1] == item.target.op.shape[:1]:
                rows[id(objects[slot])] = rows[id(item.owner)]
    scalars = {_scalar_name(name): node for name, node in graph.edges(number).items()}
    for edge, node in live.edges(live_number).items():
        name = _scalar_name(edge)
        if (
            name in ("iterations", "u_product")
            and name in scalars
            and trees.is_variable(live, node)
        ):
            add(name, node, scalars[name])
    return found


def _scalar_name(edge: str) -> str:
    return "iterations" if edge == "iter" else edge.strip("_")
