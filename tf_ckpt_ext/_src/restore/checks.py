"""Checks a match against the program: that its values fit and belong, and none is missing."""

from __future__ import annotations

import collections
from collections.abc import Sequence

from absl import logging

from tf_ckpt_ext._src import collect, compat
from tf_ckpt_ext._src.restore import doubts
from tf_ckpt_ext._src.restore import plan as plan_lib
from tf_ckpt_ext._src.restore.coordinator import Coordinator
from tf_ckpt_ext._src.restore.match_objects import Live, Match, can_grow
from tf_ckpt_ext._src.restore.plan import Plan, Problem
from tf_ckpt_ext._src.runtime import text, warn
from tf_ckpt_ext._src.state import children, identity, object_graph, seeds, variables, vocabularies


def required_nodes(restore: Coordinator, obj: Live, path: str = "") -> list[object_graph.Node]:
    """What must get a value under `obj`, which is at `path`. Nothing must, unless it is strict."""
    if not restore.restore_options.strict:
        return []
    nodes = object_graph.walk(obj, restore.graph_view.children_of)
    if restore.options.experimental_skip_slot_variables:
        nodes = [node for node in nodes if object_graph.SLOT not in node.path]
    if path:
        for node in nodes:
            node.path = f"{path}/{node.path}".rstrip("/")
    return nodes


def check_root(restore: Coordinator, found: Match, plan: Plan) -> list[object_graph.Node]:
    """Checks the plan for the root, before anything is assigned. Returns the required nodes."""
    required = required_nodes(restore, restore.graph_view.root)
    _require_some_match(restore, found, plan)
    check(restore, found, plan, required, plan_lib.NOTHING_RESTORED_MESSAGE)
    return required


def check(
    restore: Coordinator,
    found: Match,
    plan: Plan,
    required: Sequence[object_graph.Node],
    outcome: str = plan_lib.PARTLY_RESTORED_MESSAGE,
) -> None:
    for node in required:
        obj = node.obj
        if id(variables.unwrapped(obj)) in found.served or not collect.has_state(obj):
            continue
        is_set = compat.last_restore(obj) >= restore.restore_uid
        if is_set or node.path == object_graph.SAVE_COUNTER:
            continue
        if children.is_appended(node.path) and not restore.graph.has_appended:
            plan.never_saved.append(node.path)
        elif not seeds.is_seed(obj, node.parent):
            name = object_graph.describe(variables.name_of(obj), node.path or "The root")
            cause = ": another optimizer was saved" * identity.is_optimizer(required[0].obj)
            message = f"{name} has no value in the checkpoint{cause}."
            plan.problems.append(Problem(message, (AssertionError,)))
        elif warn.is_new(restore, ("absent seed", id(obj))):
            plan.absent_seeds.append(node.path)
    if plan.never_saved and not warn.is_new(restore, "never saved"):
        plan.never_saved.clear()
    bound = collections.ChainMap(found.valued, restore.object_by_proto_id)
    report(restore, doubts.find(found, restore.graph, bound, restore.values.entries), plan, outcome)


def check_slots(restore: Coordinator, number: int) -> None:
    """Checks whose slots a Keras 2 optimizer is making, in the middle of its build."""
    graph, bound = restore.graph, restore.object_by_proto_id
    optimizer = bound.get(number)
    if number not in restore.checked_optimizers and compat.slot_count(optimizer):
        report(restore, list(doubts.of_optimizer(graph, number, optimizer, bound)), Plan())
        restore.checked_optimizers.add(number)


def report(
    restore: Coordinator,
    found_doubts: Sequence[str],
    plan: Plan,
    outcome: str = plan_lib.PARTLY_RESTORED_MESSAGE,
) -> None:
    """Raises for what is wrong with `plan`. Doubts are errors if strict, and else one warning."""
    if restore.restore_options.strict:
        plan.problems[:0] = [Problem(doubt, (AssertionError,)) for doubt in found_doubts]
    plan_lib.check(plan, restore.values.entries, restore.values.prefix, outcome)
    if found_doubts:
        warn.once(
            restore,
            "%s does not match the program, and is restored by position all the same. %s",
            restore.values.prefix,
            text.some(found_doubts, 10, " "),
        )


def _require_some_match(restore: Coordinator, found: Match, plan: Plan) -> None:
    graph, view, strict = restore.graph, restore.graph_view, restore.restore_options.strict
    if any(graph.path(number) != object_graph.SAVE_COUNTER for number in found.valued):
        return
    is_awaited = any(can_grow(waiting.owner) for waiting in found.waiting)
    if is_awaited and (compat.LEGACY_KERAS or graph.origin is None):
        return
    live = view.children_of(view.root)
    # An empty Checkpoint is how a program restores the objects that it attaches later.
    is_deferring = not strict and not live.keys() - {object_graph.SAVE_COUNTER}
    if is_deferring or all(map(graph.is_incidental, graph.below([0]))):
        return
    saved_names, live_names = text.some(graph.edges(0), 8), text.some(live, 8) or "nothing"
    message = f"Nothing matches: it has {saved_names}, and the program has {live_names}."
    message = f"{message} {graph.origin or ''}".rstrip()
    if strict:
        plan.problems.insert(0, Problem(message, (AssertionError,)))
    else:
        plan_lib.warn_of_no_match(restore.values.prefix, message)


def warn_of_untaken_weights(restore: Coordinator, found: Match) -> None:
    graph = restore.graph
    numbers = [
        waiting.number
        for waiting in found.waiting
        if isinstance(waiting.owner, compat.LAYERS)
        and not can_grow(waiting.owner)
        and not vocabularies.can_have(waiting.owner)
        and waiting.name != "optimizer"  # A later `compile` takes that.
    ]
    untaken = [
        number
        for number in graph.below(numbers, restore.matched_proto_ids if numbers else ())
        if not graph.is_incidental(number) and warn.is_new(restore, ("untaken", number))
    ]
    if untaken:
        logging.warning(
            "%s has weights that their built layer does not take, so the model is not the one "
            "that was saved: %s.",
            restore.values.prefix,
            text.some(map(graph.describe, untaken), 6),
        )
