"""Makes a plan by following equal edges through the saved and the live object graph."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import tensorflow as tf

from tf_ckpt_ext._src import collect, compat
from tf_ckpt_ext._src.objects import children, identity, object_graph
from tf_ckpt_ext._src.objects.layer_state import RestoredLayer
from tf_ckpt_ext._src.restore import plan as plan_lib
from tf_ckpt_ext._src.restore.plan import Plan
from tf_ckpt_ext._src.restore.saved_graph import SavedGraph
from tf_ckpt_ext._src.saveables import naming, python_state, saveables, variables
from tf_ckpt_ext._src.storage import index
from tf_ckpt_ext._src.values import plain_state

Live: TypeAlias = compat.Trackable
SaveablesOf = Callable[
    [Live, str], tuple[Sequence[compat.SaveableObject], Sequence[object_graph.Attribute]]
]


class Waiting(NamedTuple):
    """A saved child that the live parent does not have, or not yet."""

    owner: Live  # The nearest object above it that is not a list or a dict.
    parent: Live
    name: str
    node_id: int


@dataclasses.dataclass
class Match:
    """Saved nodes, by id, with their live objects."""

    matched: dict[int, Live] = dataclasses.field(default_factory=dict)
    others: list[tuple[int, Live]] = dataclasses.field(default_factory=list)
    children: list[tuple[int, Mapping[str, Live]]] = dataclasses.field(default_factory=list)
    waiting: list[Waiting] = dataclasses.field(default_factory=list)
    # Live objects that were reached by a node which another one has taken.
    conflicts: list[tuple[int, Live]] = dataclasses.field(default_factory=list)
    # Filled in with the plan: the objects that get all their values, by id, each with its node;
    fully_restored: dict[int, int] = dataclasses.field(default_factory=dict)
    # further nodes that lead to one of those; and the attributes of a node that nothing takes.
    tied: list[tuple[int, Live]] = dataclasses.field(default_factory=list)
    unused: dict[int, list[str]] = dataclasses.field(default_factory=dict)

    @property
    def composites(self) -> list[tuple[int, Live]]:
        """The pairs whose objects are not plain variables."""
        pairs = [*self.others, *self.matched.items()]
        return [pair for pair in pairs if type(pair[1]) not in object_graph.LEAVES]

    @property
    def bindings(self) -> list[tuple[int, Live]]:
        """The live objects that count as restored, once the plan has been carried out."""
        structure = [(n, obj) for n, obj in self.others if not collect.has_state(obj)]
        pairs = [*self.matched.items(), *structure]
        return [pair for pair in pairs if type(pair[1]) is not children.StandIn]


def can_grow(owner: Live) -> bool:
    """Returns whether an object may yet make the children that it lacks.

    Of a module nobody can tell.
    """
    if isinstance(owner, compat.AnyLayer):
        return not owner.built
    if identity.is_optimizer(owner):
        return not compat.slot_count(owner)
    return not isinstance(owner, tf.train.Checkpoint)


def match_graph(
    graph: SavedGraph, node_id: int, obj: Live, view: object_graph.View, bound: Mapping[int, Live]
) -> Match:
    """Pairs what is under `obj` with what is under a node. `bound` has the earlier pairs."""
    match = Match()
    queue = collections.deque([(node_id, obj, obj)])
    postponed: collections.deque[tuple[int, Live, Live]] = collections.deque()
    seen: dict[tuple[int, int], Live] = {}
    while queue or postponed:
        node_id, obj, owner = (queue or postponed).popleft()
        if (node_id, id(obj)) in seen:
            continue
        seen[node_id, id(obj)] = obj  # Held, so that no other stand-in gets its id.
        if graph.nodes[node_id].attributes:
            _add_matched(match, node_id, obj, bound)
        else:
            match.others.append((node_id, obj))
        if type(obj) in object_graph.LEAVES:
            continue
        if not children.is_container(obj):
            owner = obj
        for name, child_id, child in _pair_children(match, graph, node_id, obj, owner, view):
            if name == object_graph.BORROWED:
                postponed.append((child_id, child, owner))
            else:
                queue.append((child_id, child, owner))
    _add_slots(match, graph, bound)
    return match


def _add_matched(match: Match, node_id: int, obj: Live, bound: Mapping[int, Live]) -> None:
    first_match = match.matched.get(node_id, bound.get(node_id) if bound else None)
    if first_match is None:
        match.matched[node_id] = obj
    elif variables.unwrapped(first_match) is not variables.unwrapped(obj):
        match.conflicts.append((node_id, obj))


def _pair_children(
    match: Match, graph: SavedGraph, node_id: int, obj: Live, owner: Live, view: object_graph.View
) -> Iterator[tuple[str, int, Live]]:
    """Yields each edge with its saved node and its live object, and notes those that lack one."""
    live = view.children_of(obj)
    match.children.append((node_id, live))
    for name, child_id in graph.edges(node_id).items():
        child = live.get(name)
        if child is None:
            child = _made_on_demand(obj, name, live)
        if child is not None:
            yield name, child_id, child
            continue
        if name == "cell" and hasattr(type(obj), "call") and _is_cell(obj):
            yield name, child_id, obj  # Saved with a wrapper that is gone.
        if graph.has_values(child_id):
            match.waiting.append(Waiting(owner, obj, name, child_id))
    cell = children.wrapped_cell(obj)
    if isinstance(cell, compat.Trackable) and not collect.has_state(cell):
        yield "cell", node_id, cell  # So that the cell's own build finds its values.


def _made_on_demand(obj: Live, name: str, live: Mapping[str, Live]) -> Live | None:
    """Some objects make a child only when a restore asks for it."""
    if children.is_container(obj) or children.wrapped_cell(obj) is not None:
        return None
    return compat.lookup_dependency(obj, name, live)


def _is_cell(obj: Live) -> bool:
    return hasattr(type(obj), "state_size") or "state_size" in vars(obj)


def _add_slots(match: Match, graph: SavedGraph, bound: Mapping[int, Live]) -> None:
    """Pairs the slots that are kept by variable, and that have been made already."""
    for node_id, optimizer in match.composites:
        if hasattr(type(optimizer), "get_slot"):
            for slot in graph.nodes[node_id].slot_variables:
                original = slot.original_variable_node_id
                variable = match.matched.get(original, bound.get(original))
                if variable is not None and slot.slot_variable_node_id not in bound:
                    live = object_graph.get_slot(optimizer, variable, slot.slot_name)
                    if live is not None:
                        match.matched[slot.slot_variable_node_id] = live


def make_plan(
    match: Match,
    graph: SavedGraph,
    entries: Mapping[str, index.Entry],
    restore_uid: int,
    saveables_of: SaveablesOf = collect.object_saveables,
) -> Plan:
    """Returns the plan for the objects in `match` that no later restore has set."""
    result = Plan()
    for node_id, obj in match.composites:
        if isinstance(obj, compat.AnyLayer):
            has_values = graph.has_values(node_id)
            result.layers.append(RestoredLayer(obj, has_values, graph.vocabulary_key(node_id)))

    for node_id, obj in match.matched.items():
        target = variables.unwrapped(obj)
        if id(target) in match.fully_restored:
            match.tied.append((node_id, obj))
            continue
        if compat.last_restore(obj) >= restore_uid:
            continue
        attributes = graph.nodes[node_id].attributes
        first = attributes[0].checkpoint_key
        is_variable = type(target) in variables.PLAIN and len(attributes) == 1
        if is_variable and first.endswith(naming.VARIABLE_VALUE):
            present = [saveables.VariableSaveable(target, first)]
            gets_all_values = True
        elif isinstance(obj, plain_state.State) and saveables_of is collect.object_saveables:
            present = [python_state.StateSaveable(obj, first)]
            gets_all_values = True
        else:
            stem = naming.path_of(first) + naming.ATTRIBUTES
            present, gets_all_values = _present(match, graph, node_id, *saveables_of(obj, stem))
        result.items += [plan_lib.item_for(saveable, entries, obj) for saveable in present]
        if gets_all_values:
            match.fully_restored[id(target)] = node_id
    return result


def _present(
    match: Match,
    graph: SavedGraph,
    node_id: int,
    own_saveables: Sequence[compat.SaveableObject],
    own_attributes: Sequence[object_graph.Attribute],
) -> tuple[list[compat.SaveableObject], bool]:
    """Returns the saveables that a node has values for, and whether those are all."""
    keys = graph.keys(node_id)
    present = []
    for saveable in own_saveables:
        if any(key.startswith(saveable.name) or saveable.name.startswith(key) for key in keys):
            present.append(saveable)
    taken = tuple(key for _, key, _ in own_attributes)
    attributes = graph.nodes[node_id].attributes
    if unused := [a.name for a in attributes if not a.checkpoint_key.startswith(taken)]:
        match.unused[node_id] = unused
    return present, len(present) == len(own_saveables)
