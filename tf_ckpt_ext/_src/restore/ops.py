"""Carries out a plan by running TensorFlow's own restore ops."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping

import tensorflow as tf
from absl import logging

from tf_ckpt_ext._src import collect, compat, stock_ops
from tf_ckpt_ext._src.data.iterators.iterator_saveable import IteratorSaveable
from tf_ckpt_ext._src.objects import layer_state, object_graph
from tf_ckpt_ext._src.restore import checks
from tf_ckpt_ext._src.restore.coordinator import Coordinator
from tf_ckpt_ext._src.restore.match_objects import Match
from tf_ckpt_ext._src.restore.plan import Plan
from tf_ckpt_ext._src.runtime import text
from tf_ckpt_ext._src.saveables import naming, positions, variables
from tf_ckpt_ext._src.saveables.options import RestoreOptions
from tf_ckpt_ext._src.storage.bundle import Bundle, TensorRequest


def prepare(
    checkpoint: tf.train.Checkpoint, coordinator: Coordinator, match: Match, bundle: Bundle
) -> Callable[[], compat.LoadStatus]:
    """Checks everything, and returns what has TensorFlow assign it."""
    plan = coordinator.plan(match, _variable_saveables_only)
    restarting = _restarting_iterators(coordinator, match, bundle)
    checks.check_root(coordinator, match, plan)
    bundle.require_intact()
    return functools.partial(_assign, checkpoint, coordinator, match, plan, bundle, restarting)


def _restarting_iterators(
    coordinator: Coordinator, match: Match, bundle: Bundle
) -> dict[compat.Trackable, IteratorSaveable]:
    """Returns those that start afresh because their pipeline has changed, with their saveables."""
    session = compat.default_session()
    if not (session or tf.executing_eagerly()):  # There is no telling what a pipeline is.
        return {}
    options = coordinator.restore_options
    restarting = {}
    for node_id, obj in match.matched.items():
        stem = coordinator.graph.path(node_id) + naming.ATTRIBUTES
        iterator = stock_ops.iterator_saveable(obj, stem)
        if iterator and not should_restore_position(iterator, bundle, options, session):
            restarting[obj] = iterator
    return restarting


def _assign(
    checkpoint: tf.train.Checkpoint,
    coordinator: Coordinator,
    match: Match,
    plan: Plan,
    bundle: Bundle,
    restarting: Mapping[compat.Trackable, IteratorSaveable],
) -> compat.LoadStatus:
    pairs = list(match.matched.items())
    status = stock_ops.restore(checkpoint, bundle, coordinator.options, pairs, list(restarting))
    if not tf.executing_eagerly():
        compat.coordinator_of(status).restore_ops += restart_ops(restarting.values())
        return status
    for iterator in restarting.values():
        iterator._restart()
    layer_state.refresh(plan.layers, coordinator.values.text)
    _warn_of_unbuilt(match, bundle.prefix)
    return status


def _warn_of_unbuilt(match: Match, prefix: str) -> None:
    owners = (waiting.owner for waiting in match.waiting)
    kinds = (compat.KerasLayer, compat.KerasOptimizer)
    unbuilt = {owner.name for owner in owners if isinstance(owner, kinds) and not owner.built}
    if unbuilt:
        logging.warning(
            "Because of a DTensor or a registered saver, %s is restored by TensorFlow's ops. Those "
            "can miss what Keras builds later, and these are not built: %s. Build them before the "
            "restore.",
            prefix,
            text.some(sorted(unbuilt)),
        )


def _variable_saveables_only(
    obj: compat.Trackable, stem: str
) -> tuple[collect.Saveables, list[object_graph.Attribute]]:
    """Making the saveables of any other object would add ops to the graph."""
    is_plain = type(variables.unwrapped(obj)) in object_graph.LEAVES
    if not is_plain:
        return ([], [])
    return collect.object_saveables(obj, stem)


def should_restore_position(
    iterator: IteratorSaveable,
    bundle: Bundle,
    options: RestoreOptions,
    session: tf.compat.v1.Session | None,
) -> bool:
    def read_state() -> tf.Tensor:
        return bundle.read([TensorRequest(iterator.specs[0].name)])[0]

    change = iterator._change(bundle.record, read_state, options, session)
    return positions.applies(change, iterator.name, options)


def restart_ops(iterators: Iterable[IteratorSaveable]) -> list[tf.Operation]:
    restarts = (iterator._graph_ops()[1] for iterator in iterators)
    return [op for op in restarts if op is not None]
