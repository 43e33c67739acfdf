"""Takes an optimizer back to a checkpoint from before its build, which has no slots."""

from __future__ import annotations

import contextlib

import tensorflow as tf

from tf_ckpt_ext._src import collect, compat
from tf_ckpt_ext._src.restore.match_objects import Live, Match
from tf_ckpt_ext._src.restore.plan import Conversion, Item, Plan
from tf_ckpt_ext._src.restore.saved_graph import SavedGraph
from tf_ckpt_ext._src.state import identity, variables


def add_to(plan: Plan, found: Match, graph: SavedGraph) -> None:
    """Has the plan give such an optimizer's slots the values that its build gave them."""
    for number, optimizer in found.composites:
        saved = graph.identity.optimizers.get(number)
        if not (saved and compat.has_positional_slots(optimizer)) or graph.has_slots(number):
            continue
        if not saved.is_like(identity.of_optimizer(optimizer)):
            continue
        targets = [variables.unwrapped(variable) for variable in optimizer.variables]
        if found.served.keys() >= set(map(id, targets)):
            continue
        for target, value in zip(targets, _initial_values(optimizer, found), strict=False):
            if id(target) not in found.served:
                found.served[id(target)] = number
                plan.items.append(_item_for(target, value))


def _initial_values(optimizer: Live, found: Match) -> list[tf.Tensor]:
    """Only a build knows them, so a twin is built. Empty if none can be."""
    live = list(found.valued.values())
    places = compat.slot_positions(optimizer, live) or []
    by_place = {place: w for place, w in zip(places, live, strict=False) if place is not None}
    if by_place and len(by_place) == compat.slot_count(optimizer):
        weights = [by_place[place] for place in sorted(by_place)]
        with contextlib.suppress(TypeError, ValueError, NotImplementedError):  # It has no config.
            with compat.strategy_scope_of(weights[0]):
                twin = type(optimizer).from_config(optimizer.get_config())
            compat.build_optimizer(twin, weights)
            if [v.shape for v in twin.variables] == [v.shape for v in optimizer.variables]:
                return [tf.convert_to_tensor(variables.unwrapped(v)) for v in twin.variables]
    return []


def _item_for(variable: Live, value: tf.Tensor) -> Item:
    (saveable,) = collect.of_named(variable, "slot")
    return Item(saveable, [], variable, [Conversion(lambda: value, tuple(value.shape), "")])
