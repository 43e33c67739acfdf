"""Makes a plan by following equal edges through the saved and the live object graph."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import tensorflow as tf

from tf_ckpt_ext._src import collect, compat
from tf_ckpt_ext._src.restore import plan as plan_lib
from tf_ckpt_ext._src.restore.plan import Plan
from tf_ckpt_ext._src.restore.saved_graph import SavedGraph
from tf_ckpt_ext._src.state import (
    children,
    identity,
    object_graph,
    plain_state,
    saveables,
    variables,
)
from tf_ckpt_ext._src.state.layer_state import RestoredLayer
from tf_ckpt_ext._src.storage import index

Live: TypeAlias = compat.Trackable
SaveablesOf = Callable[
    [Live, str], tuple[Sequence[compat.SaveableObject], Sequence[object_graph.Attribute]]
]


class Waiting(NamedTuple):
    """A saved child that the live parent does not have, or not yet."""

    owner: Live  # The nearest object above it that is not a list or a dict.
    parent: Live
    name: str
    number: int


@dataclasses.dataclass
class Match:
    """Saved nodes, by number, with their live objects."""

    valued: dict[int, Live] = dataclasses.field(default_factory=dict)
    others: list[tuple[int, Live]] = dataclasses.field(default_factory=list)
    children: list[tuple[int, Mapping[str, Live]]] = dataclasses.field(default_factory=list)
    waiting: list[Waiting] = dataclasses.field(default_factory=list)
    # Live objects that were reached by a node which another one has taken.
    conflicts: list[tuple[int, Live]] = dataclasses.field(default_factory=list)
    # Filled in with the plan: the objects that get all their values, by id, each with its node;
    served: dict[int, int] = dataclasses.field(default_factory=dict)
    # further nodes that lead to one of those; and the attributes of a node that nothing takes.
    tied: list[tuple[int, Live]] = dataclasses.field(default_factory=list)
    unused: dict[int, list[str]] = dataclasses.field(default_factory=dict)

    @property
    def composites(self) -> list[tuple[int, Live]]:
        valued = [pair for pair in self.valued.items() if type(pair[1]) not in object_graph.LEAVES]
        return [pair for pair in self.others if type(pair[1]) not in object_graph.LEAVES] + valued

    @property
    def bindings(self) -> list[tuple[int, Live]]:
        """The live objects that count as restored, once the plan has been carried out."""
        structure = [(n, obj) for n, obj in self.others if not collect.has_state(obj)]
        pairs = [*self.valued.items(), *structure]
        return [pair for pair in pairs if type(pair[1]) is not children.StandIn]


def can_grow(owner: Live) -> bool:
    """Whether an object may yet make the children that it lacks. Of a module nobody can tell."""
    if isinstance(owner, compat.AnyLayer):
        return not owner.built
    if identity.is_optimizer(owner):
        return not compat.slot_count(owner)
    return not isinstance(owner, tf.train.Checkpoint)


def match(
    graph: SavedGraph, number: int, obj: Live, view: object_graph.View, bound: Mapping[int, Live]
) -> Match:
    """Pairs what is under `obj` with what is under a node. `bound` has the earlier pairs."""
    found = Match()
    queue = collections.deque([(number, obj, obj)])
    postponed: collections.deque[tuple[int, Live, Live]] = collections.deque()
    seen: dict[tuple[int, int], Live] = {}
    while queue or postponed:
        number, obj, owner = (queue or postponed).popleft()
        if (number, id(obj)) in seen:
            continue
        seen[number, id(obj)] = obj  # Held, so that no other stand-in gets its id.
        if graph.nodes[number].attributes:
            _add_valued(found, number, obj, bound)
        else:
            found.others.append((number, obj))
        if type(obj) in object_graph.LEAVES:
            continue
        if not children.is_container(obj):
            owner = obj
        for name, node_id, child in _pair_children(found, graph, number, obj, owner, view):
            is_borrowed = name == object_graph.BORROWED
            (postponed if is_borrowed else queue).append((node_id, child, owner))
    _add_slots(found, graph, bound)
    return found


def _add_valued(found: Match, number: int, obj: Live, bound: Mapping[int, Live]) -> None:
    first_match = found.valued.get(number, bound.get(number) if bound else None)
    if first_match is None:
        found.valued[number] = obj
    elif variables.unwrapped(first_match) is not variables.unwrapped(obj):
        found.conflicts.append((number, obj))


def _pair_children(
    found: Match, graph: SavedGraph, number: int, obj: Live, owner: Live, view: object_graph.View
) -> Iterator[tuple[str, int, Live]]:
    """Yields each edge with its saved node and its live object, and notes those that lack one."""
    live = view.children_of(obj)
    found.children.append((number, live))
    for name, child_number in graph.edges(number).items():
        child = live.get(name)
        if child is None:
            child = _made_on_demand(obj, name, live)
        if child is not None:
            yield name, child_number, child
            continue
        if name == "cell" and hasattr(type(obj), "call") and _is_cell(obj):
            yield name, child_number, obj  # Saved with a wrapper that is gone.
        if graph.has_values(child_number):
            found.waiting.append(Waiting(owner, obj, name, child_number))
    cell = children.wrapped_cell(obj)
    if isinstance(cell, compat.Trackable) and not collect.has_state(cell):
        yield "cell", number, cell  # So that the cell's own build finds its values.


def _made_on_demand(obj: Live, name: str, live: Mapping[str, Live]) -> Live | None:
    """Some objects make a child only when a restore asks for it."""
    if children.is_container(obj) or children.wrapped_cell(obj) is not None:
        return None
    return compat.lookup_dependency(obj, name, live)


def _is_cell(obj: Live) -> bool:
    return hasattr(type(obj), "state_size") or "state_size" in vars(obj)


def _add_slots(found: Match, graph: SavedGraph, bound: Mapping[int, Live]) -> None:
    """Pairs the slots that are kept by variable, and that have been made already."""
    for number, optimizer in found.composites:
        if hasattr(type(optimizer), "get_slot"):
            for slot in graph.nodes[number].slot_variables:
                original = slot.original_variable_node_id
                variable = found.valued.get(original, bound.get(original))
                if variable is not None and slot.slot_variable_node_id not in bound:
                    live = object_graph.get_slot(optimizer, variable, slot.slot_name)
                    if live is not None:
                        found.valued[slot.slot_variable_node_id] = live


def plan(
    found: Match,
    graph: SavedGraph,
    entries: Mapping[str, index.Entry],
    restore_number: int,
    saveables_of: SaveablesOf = collect.of_object,
) -> Plan:
    """The plan for the objects in `found` that no later restore has set."""
    layers = [(n, obj) for n, obj in found.composites if isinstance(obj, compat.AnyLayer)]
    result = Plan(
        layers=[
            RestoredLayer(layer, graph.has_values(n), graph.vocabulary_key(n))
            for n, layer in layers
        ]
    )
    for number, obj in found.valued.items():
        target = variables.unwrapped(obj)
        if id(target) in found.served:
            found.tied.append((number, obj))
            continue
        if compat.last_restore(obj) >= restore_number:
            continue
        attributes = graph.nodes[number].attributes
        first = attributes[0].checkpoint_key
        is_variable = type(target) in variables.PLAIN and len(attributes) == 1
        if is_variable and first.endswith(object_graph.VARIABLE_VALUE):
            present, is_served = [saveables.VariableSaveable(target, first)], True
        elif isinstance(obj, plain_state.State) and saveables_of is collect.of_object:
            present, is_served = [plain_state.StateSaveable(obj, first)], True
        else:
            stem = object_graph.path_of(first) + object_graph.ATTRIBUTES
            present, is_served = _present(found, graph, number, *saveables_of(obj, stem))
        result.items += [plan_lib.item_for(saveable, entries, obj) for saveable in present]
        if is_served:
            found.served[id(target)] = number
    return result


def _present(
    found: Match,
    graph: SavedGraph,
    number: int,
    own_saveables: Sequence[compat.SaveableObject],
    own_attributes: Sequence[object_graph.Attribute],
) -> tuple[list[compat.SaveableObject], bool]:
    """The saveables that a node has values for, and whether those are all."""
    keys = graph.keys(number)
    present = [
        saveable
        for saveable in own_saveables
        if any(key.startswith(saveable.name) or saveable.name.startswith(key) for key in keys)
    ]
    taken = tuple(key for _, key, _ in own_attributes)
    attributes = graph.nodes[number].attributes
    if unused := [a.name for a in attributes if not a.checkpoint_key.startswith(taken)]:
        found.unused[number] = unused
    return present, len(present) == len(own_saveables)
