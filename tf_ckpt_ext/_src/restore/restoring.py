"""The one restore into the objects under a Checkpoint: match, plan, check, read, assign."""

from __future__ import annotations

import functools
import time
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import tensorflow as tf

from tf_ckpt_ext._src import compat, stock_ops
from tf_ckpt_ext._src.objects import object_graph, seeds
from tf_ckpt_ext._src.restore import assignment, by_name, checks, deferred, fresh_slots, ops
from tf_ckpt_ext._src.restore.coordinator import Coordinator
from tf_ckpt_ext._src.restore.match_objects import Match
from tf_ckpt_ext._src.restore.saved_graph import SavedGraph
from tf_ckpt_ext._src.retention import ledger
from tf_ckpt_ext._src.retention.sparing import UntakenKeys
from tf_ckpt_ext._src.saveables.options import RestoreOptions
from tf_ckpt_ext._src.storage import last_read
from tf_ckpt_ext._src.storage.bundle import Bundle


class Listener(Protocol):
    def _on_restore(
        self, checkpoint: tf.train.Checkpoint, bundle: Bundle, untaken: UntakenKeys
    ) -> None: ...


listeners: weakref.WeakSet[Listener] = weakref.WeakSet()  # Told of every restore.


class PreparedRestore(NamedTuple):
    """A restore that has been checked and read, and has changed nothing yet."""

    checkpoint: tf.train.Checkpoint
    bundle: Bundle
    graph: SavedGraph | None  # None for a name-based checkpoint.
    started: float
    assign_values: Callable[[], compat.LoadStatus]

    def assign(self) -> compat.LoadStatus:
        status = self.assign_values()
        compat.record_read(compat.CHECKPOINT_LABEL, self.started)
        note_restored(self.bundle)
        untaken: UntakenKeys = list
        if self.graph:  # Without the coordinator itself, which holds the values.
            matched = compat.coordinator_of(status).matched_proto_ids
            untaken = functools.partial(self.graph.keys_outside, matched)
        for listener in list(listeners):
            listener._on_restore(self.checkpoint, self.bundle, untaken)
        return status


def prepare(
    checkpoint: tf.train.Checkpoint, options: RestoreOptions, bundle: Bundle
) -> PreparedRestore:
    """Does all of a restore but the assignment, so it can be tried again or on another file."""
    started = time.time()
    graph = SavedGraph.read(bundle)
    if graph is None:
        assign = by_name.prepare(checkpoint, bundle, options)
        return PreparedRestore(checkpoint, bundle, graph, started, assign)

    view = object_graph.View.for_checkpoint(checkpoint)
    coordinator = Coordinator(view, bundle, graph, options)
    match = coordinator.match(0, view.root)
    if stock_ops.is_needed(match.matched.values()) or graph.has_registered_saver:
        assign = ops.prepare(checkpoint, coordinator, match, bundle)
        return PreparedRestore(checkpoint, bundle, graph, started, assign)

    plan = coordinator.plan(match)
    fresh_slots.add_to(plan, match, graph)
    required = checks.check_root(coordinator, match, plan)
    coordinator.read(match, plan)
    values = assignment.prepare(plan, coordinator.values)
    assign = functools.partial(_assign_eagerly, checkpoint, coordinator, values, match, required)
    return PreparedRestore(checkpoint, bundle, graph, started, assign)


def _assign_eagerly(
    checkpoint: tf.train.Checkpoint,
    coordinator: Coordinator,
    values: assignment.Assignment,
    match: Match,
    required: Sequence[object_graph.Node],
) -> compat.LoadStatus:
    values.run(functools.partial(_wait_for_the_rest, coordinator, match, required))
    view = seeds.SeedlessView.for_checkpoint(checkpoint)
    return compat.CheckpointLoadStatus(coordinator, None, view, coordinator.options)


def _wait_for_the_rest(
    coordinator: Coordinator, match: Match, required: Sequence[object_graph.Node]
) -> None:
    deferred.wait_for_the_rest(coordinator, match, required)
    coordinator.expect_partial = False


def note_restored(bundle: Bundle) -> None:
    last_read.note_read(bundle.prefix, bundle.digest)
    ledger.warn_if_not_finite(bundle)


def make_save_counter(checkpoint: tf.train.Checkpoint, status: compat.LoadStatus) -> None:
    """What `restore` does beyond `read`. The counter takes its value as it is made."""
    counter = checkpoint.save_counter
    if isinstance(status, compat.NameBasedSaverStatus):
        status.add_to_optionally_restored(counter)
