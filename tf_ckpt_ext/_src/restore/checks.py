"""Checks a match against the program: that its values fit and belong, and none is missing."""

from __future__ import annotations

import collections
from collections.abc import Sequence

from absl import logging

from tf_ckpt_ext._src import collect, compat
from tf_ckpt_ext._src.objects import children, identity, legacy, object_graph, seeds, vocabularies
from tf_ckpt_ext._src.restore import identity_checks
from tf_ckpt_ext._src.restore import plan as plan_lib
from tf_ckpt_ext._src.restore.coordinator import Coordinator
from tf_ckpt_ext._src.restore.match_objects import Live, Match, can_grow
from tf_ckpt_ext._src.restore.plan import Plan, Problem
from tf_ckpt_ext._src.restore.saved_graph import SavedGraph
from tf_ckpt_ext._src.runtime import text, warn
from tf_ckpt_ext._src.saveables import naming, variables


def required_nodes(restore: Coordinator, obj: Live, path: str = "") -> list[object_graph.Node]:
    """Returns what must get a value under `obj`, which is at `path`.

    Nothing must, unless it is strict.
    """
    if not restore.restore_options.strict:
        return []

    def required_children(parent: Live) -> children.Children:
        if id(parent) in restore.new_layers:
            return {}
        return restore.graph_view.children_of(parent)

    nodes = object_graph.walk(obj, required_children)
    if restore.options.experimental_skip_slot_variables:
        nodes = [node for node in nodes if naming.SLOT not in node.path]
    if path:
        for node in nodes:
            node.path = f"{path}/{node.path}".rstrip("/")
    return nodes


def check_root(restore: Coordinator, match: Match, plan: Plan) -> list[object_graph.Node]:
    """Checks the plan for the root, before anything is assigned. Returns the required nodes."""
    required = required_nodes(restore, restore.graph_view.root)
    if reason := _why_nothing_matches(restore, match):
        _refuse_or_warn(restore, plan, "No value of %s was restored.", reason)
    elif reason := _why_weights_are_missed(restore.graph, match):
        _refuse_or_warn(restore, plan, "Weights of %s were not restored.", reason)
    check(restore, match, plan, required, plan_lib.NOTHING_RESTORED_MESSAGE)
    return required


def check(
    restore: Coordinator,
    match: Match,
    plan: Plan,
    required: Sequence[object_graph.Node],
    outcome: str = plan_lib.PARTLY_RESTORED_MESSAGE,
) -> None:
    for node in required:
        obj = node.obj
        if id(variables.unwrapped(obj)) in match.fully_restored or not collect.has_state(obj):
            continue
        is_set = compat.last_restore(obj) >= restore.restore_uid
        if is_set or node.path == naming.SAVE_COUNTER:
            continue
        if _was_never_saved(node, restore.graph):
            plan.never_saved.append(node.path)
        elif not seeds.is_seed(obj, node.parent):
            name = naming.describe(variables.name_of(obj), node.path or "The root")
            message = f"{name} has no value in the checkpoint"
            if identity.is_optimizer(required[0].obj):
                message += ": another optimizer was saved"
            plan.problems.append(Problem(f"{message}.", (AssertionError,)))
        elif warn.is_new(restore, ("absent seed", id(obj))):
            plan.absent_seeds.append(node.path)
    if plan.never_saved and not warn.is_new(restore, "never saved"):
        plan.never_saved.clear()
    bound = collections.ChainMap(match.matched, restore.object_by_proto_id)
    strict = restore.restore_options.strict
    mismatches = identity_checks.find(
        match, restore.graph, bound, restore.values.entries, strict=strict
    )
    report(restore, mismatches, plan, outcome)


def _was_never_saved(node: object_graph.Node, graph: SavedGraph) -> bool:
    is_untracked = isinstance(node.parent, children.StandIn)
    return legacy.was_never_saved(node.path, graph.edge_names, is_untracked=is_untracked)


def check_slots(restore: Coordinator, node_id: int) -> None:
    """Checks whose slots a Keras 2 optimizer is making, in the middle of its build."""
    graph = restore.graph
    bound = restore.object_by_proto_id
    optimizer = bound.get(node_id)
    if node_id not in restore.checked_optimizers and compat.slot_count(optimizer):
        certain = list(identity_checks.check_optimizer(graph, node_id, optimizer, bound))
        report(restore, identity_checks.Mismatches(certain, []), Plan())
        restore.checked_optimizers.add(node_id)


def report(
    restore: Coordinator,
    mismatches: identity_checks.Mismatches,
    plan: Plan,
    outcome: str = plan_lib.PARTLY_RESTORED_MESSAGE,
) -> None:
    """Raises for what is wrong with `plan`. A suspicion is an error only if strict."""
    refused = mismatches.certain
    if restore.restore_options.strict:
        refused = refused + mismatches.suspected
    plan.problems[:0] = [Problem(sentence, (AssertionError,)) for sentence in refused]
    plan_lib.check(plan, restore.values.entries, restore.values.prefix, outcome)
    if mismatches.suspected:
        warn.once(
            restore,
            "%s does not match the program, and is restored by position all the same. %s",
            restore.values.prefix,
            text.some(mismatches.suspected, 10, " "),
        )


def _refuse_or_warn(restore: Coordinator, plan: Plan, opening: str, reason: str) -> None:
    if restore.restore_options.strict:
        plan.problems.insert(0, Problem(reason, (AssertionError,)))
    else:
        prefix = restore.values.prefix
        logging.warning("%s %s %s", opening % prefix, reason, plan_lib.advice(prefix))


def _why_nothing_matches(restore: Coordinator, match: Match) -> str | None:
    graph = restore.graph
    if any(graph.path(node_id) != naming.SAVE_COUNTER for node_id in match.matched):
        return None
    is_awaited = any(can_grow(waiting.owner) for waiting in match.waiting)
    is_legacy = any(compat.is_legacy_layer(obj) for _, obj in match.composites)
    if is_awaited and (compat.LEGACY_KERAS or is_legacy or graph.origin is None):
        return None
    live = restore.graph_view.children_of(restore.graph_view.root)
    # An empty Checkpoint is how a program restores the objects that it attaches later.
    is_empty = not live.keys() - {naming.SAVE_COUNTER}
    if is_empty and not restore.restore_options.strict:
        return None
    if not graph.has_weights(0):
        return None
    saved_names = text.some(graph.edges(0), 8)
    live_names = text.some(live, 8) or "nothing"
    message = f"Nothing matches: it has {saved_names}, and the program has {live_names}."
    return f"{message} {graph.origin or ''}".rstrip()


def _why_weights_are_missed(graph: SavedGraph, match: Match) -> str | None:
    """Keras 3 keeps a model's layers in a list, and a layer's `kernel` behind a property."""
    for owner, parent, name, _ in match.waiting:
        if owner is parent and isinstance(owner, compat.KerasLayer):
            is_hidden = isinstance(getattr(type(owner), name, None), property)
            is_weight = name in ("kernel", "embeddings") and f"_{name}" not in graph.edge_names
            if name.startswith(compat.LEGACY_LAYER_EDGE) or (is_hidden and is_weight):
                return f"It was written by Keras 2, where {owner.name} has another layout."
    return None


def warn_of_untaken_weights(restore: Coordinator, match: Match) -> None:
    graph = restore.graph
    node_ids = []
    for owner, _, name, node_id in match.waiting:
        is_built = isinstance(owner, compat.AnyLayer) and not can_grow(owner)
        # A later `compile` takes an optimizer.
        if is_built and not vocabularies.can_have(owner) and name != "optimizer":
            node_ids.append(node_id)
    if not node_ids:
        return
    untaken = []
    for node_id in graph.below(node_ids, restore.matched_proto_ids):
        if not graph.is_incidental(node_id) and warn.is_new(restore, ("untaken", node_id)):
            untaken.append(graph.describe(node_id))
    if untaken:
        logging.warning(
            "%s has weights that their built layer does not take, so the model is not the one "
            "that was saved: %s.",
            restore.values.prefix,
            text.some(untaken, 6),
        )
