"""Pairs the nodes of a saved object graph with live objects. Changes nothing."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Mapping
from typing import Any

from tf_ckpt_ext._src import collect, compat
from tf_ckpt_ext._src.state import children, object_graph


@dataclasses.dataclass
class Match:
    valued: dict[int, Any] = dataclasses.field(default_factory=dict)  # Nodes with values.
    others: list[tuple[int, Any]] = dataclasses.field(default_factory=list)
    # Saved children that the live parent does not have yet: parent, edge and node.
    waiting: list[tuple[Any, str, int]] = dataclasses.field(default_factory=list)
    # Live objects that were reached by a node which another one has taken.
    conflicts: list[tuple[int, Any]] = dataclasses.field(default_factory=list)


def match(
    graph: Any, number: int, obj: Any, view: object_graph.View, bound: Mapping[int, Any]
) -> Match:
    """Follows equal edges down from node `number` and `obj`. `bound` has the earlier pairs."""
    found = Match()
    nodes = graph.nodes
    queue = collections.deque([(number, obj)])
    postponed: collections.deque[tuple[int, Any]] = collections.deque()
    seen: dict[tuple[int, int], Any] = {}
    while queue or postponed:
        number, obj = (queue or postponed).popleft()
        if (number, id(obj)) in seen:
            continue
        seen[number, id(obj)] = obj  # PendingValues, so that no other stand-in gets its id.
        node = nodes[number]
        if node.attributes:
            owner = found.valued.get(number) if number in found.valued else bound.get(number)
            if owner is None:
                found.valued[number] = obj
            elif collect.unwrapped(owner) is not collect.unwrapped(obj):
                found.conflicts.append((number, obj))
        else:
            found.others.append((number, obj))
        if type(obj) in object_graph.LEAVES:
            continue
        live = view.children_of(obj)
        for edge in node.children:
            name = edge.local_name
            child = live.get(name)
            if child is not None:
                (postponed if name == object_graph.BORROWED else queue).append(
                    (edge.node_id, child)
                )
                continue
            if name == "cell" and hasattr(type(obj), "call") and _is_cell(obj):
                queue.append((edge.node_id, obj))  # Saved with a wrapper that is gone.
            if _has_values(nodes[edge.node_id]):
                found.waiting.append((obj, name, edge.node_id))
        cell = children.wrapped_cell(obj)
        if isinstance(cell, compat.Trackable) and not collect.has_state(cell):
            queue.append((number, cell))  # So that the cell's own build finds its values.
    _add_slots(found, graph, bound)
    return found


def _is_cell(obj: Any) -> bool:
    return hasattr(type(obj), "state_size") or "state_size" in vars(obj)


def _has_values(node: Any) -> bool:
    if node.HasField("has_checkpoint_values"):
        return node.has_checkpoint_values.value
    return bool(node.children or node.attributes or node.slot_variables)


def _add_slots(found: Match, graph: Any, bound: Mapping[int, Any]) -> None:
    """Pairs the slots that optimizers from before Keras 3 have made already."""
    for number, optimizer in [*found.others, *found.valued.items()]:
        if hasattr(type(optimizer), "get_slot"):
            for slot in graph.nodes[number].slot_variables:
                original = slot.original_variable_node_id
                variable = found.valued.get(original, bound.get(original))
                if variable is not None and slot.slot_variable_node_id not in bound:
                    live = object_graph.get_slot(optimizer, variable, slot.slot_name)
                    if live is not None:
                        found.valued[slot.slot_variable_node_id] = live
