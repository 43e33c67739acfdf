"""Takes an optimizer back to a checkpoint from before its build, which has no slots."""

from __future__ import annotations

import contextlib

import tensorflow as tf

from tf_ckpt_ext._src import collect, compat
from tf_ckpt_ext._src.objects import identity
from tf_ckpt_ext._src.restore.match_objects import Live, Match
from tf_ckpt_ext._src.restore.plan import Conversion, Item, Plan
from tf_ckpt_ext._src.restore.saved_graph import SavedGraph
from tf_ckpt_ext._src.saveables import variables


def add_to(plan: Plan, match: Match, graph: SavedGraph) -> None:
    """Has the plan give such an optimizer's slots the values that its build gave them."""
    for node_id, optimizer in match.composites:
        saved = graph.identity.optimizers.get(node_id)
        if not (saved and compat.has_positional_slots(optimizer)) or graph.has_slots(node_id):
            continue
        if not saved.is_like(identity.identify_optimizer(optimizer)):
            continue
        targets = [variables.unwrapped(variable) for variable in optimizer.variables]
        if match.fully_restored.keys() >= set(map(id, targets)):
            continue
        for target, value in zip(targets, _initial_values(optimizer, match), strict=False):
            if id(target) not in match.fully_restored:
                match.fully_restored[id(target)] = node_id
                plan.items.append(_item_for(target, value))


def _initial_values(optimizer: Live, match: Match) -> list[tf.Tensor]:
    """Returns an optimizer's variables as a twin's build makes them. Empty if none can be built."""
    live = list(match.matched.values())
    indices = identity.weights_by_slot(optimizer, live)
    weights = [live[index] for index in indices if index is not None]
    if not weights or len(weights) != compat.slot_count(optimizer):
        return []
    with contextlib.suppress(TypeError, ValueError, NotImplementedError):  # It has no config.
        with compat.strategy_scope_of(weights[0]):
            twin = type(optimizer).from_config(optimizer.get_config())
        compat.build_optimizer(twin, weights)
        if [v.shape for v in twin.variables] == [v.shape for v in optimizer.variables]:
            return [tf.convert_to_tensor(variables.unwrapped(v)) for v in twin.variables]
    return []


def _item_for(variable: Live, value: tf.Tensor) -> Item:
    (saveable,) = collect.variable_saveables(variable, "slot")
    return Item(saveable, [], variable, [Conversion(lambda: value, tuple(value.shape), "")])
