"""Restores a checkpoint into the objects under a Checkpoint, from the match to the assignment."""

from __future__ import annotations

import functools
import time
import weakref
from typing import Protocol

import tensorflow as tf

from tf_ckpt_ext._src import compat, stock_ops
from tf_ckpt_ext._src.objects import object_graph, seeds
from tf_ckpt_ext._src.restore import checks, deferred, fresh_slots
from tf_ckpt_ext._src.restore.assignment import Assignment
from tf_ckpt_ext._src.restore.by_name import NameRestore
from tf_ckpt_ext._src.restore.coordinator import Coordinator
from tf_ckpt_ext._src.restore.match_objects import Match
from tf_ckpt_ext._src.restore.ops import StockRestore
from tf_ckpt_ext._src.restore.plan import Plan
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


class Restore:
    """Making one matches, checks and reads. That changes nothing, so it can be tried again."""

    def __init__(
        self, checkpoint: tf.train.Checkpoint, options: RestoreOptions, bundle: Bundle
    ) -> None:
        self._started, self._checkpoint, self.bundle = time.time(), checkpoint, bundle
        self._executor: NameRestore | StockRestore | _EagerRestore
        graph = self._graph = SavedGraph.read(bundle)
        if graph is None:
            self._executor = NameRestore(checkpoint, bundle, options)
            return
        coordinator = Coordinator(
            object_graph.View.for_checkpoint(checkpoint), bundle, graph, options
        )
        if tf.executing_eagerly() and not any(n.HasField("registered_saver") for n in graph.nodes):
            match, plan = coordinator.plan(0, coordinator.graph_view.root)
            if not stock_ops.is_needed(match.matched.values()):
                self._executor = _EagerRestore(checkpoint, coordinator, match, plan)
                return
        self._executor = StockRestore(checkpoint, coordinator, bundle)

    def assign(self) -> compat.LoadStatus:
        status = self._executor.run()
        compat.record_read(compat.CHECKPOINT_LABEL, self._started)
        note_restored(self.bundle)
        untaken: UntakenKeys = list
        if self._graph:  # Without the coordinator itself, which holds the values.
            matched = compat.coordinator_of(status).matched_proto_ids
            untaken = functools.partial(self._graph.keys_outside, matched)
        for listener in list(listeners):
            listener._on_restore(self._checkpoint, self.bundle, untaken)
        return status


def note_restored(bundle: Bundle) -> None:
    last_read.note_read(bundle.prefix, bundle.digest)
    ledger.warn_if_not_finite(bundle)


class _EagerRestore:
    def __init__(
        self, checkpoint: tf.train.Checkpoint, coordinator: Coordinator, match: Match, plan: Plan
    ) -> None:
        self._checkpoint, self._coordinator, self._match = checkpoint, coordinator, match
        fresh_slots.add_to(plan, match, coordinator.graph)
        self._required = checks.check_root(coordinator, match, plan)
        coordinator.read(match, plan)
        self._assignment = Assignment(plan, coordinator.values, coordinator.restore_options)

    def run(self) -> compat.LoadStatus:
        self._assignment.run(self._wait_for_the_rest)
        view = seeds.SeedlessView.for_checkpoint(self._checkpoint)
        return compat.CheckpointLoadStatus(self._coordinator, None, view, self._coordinator.options)

    def _wait_for_the_rest(self) -> None:
        deferred.wait_for_the_rest(self._coordinator, self._match, self._required)
        self._coordinator.expect_partial = False


def make_save_counter(checkpoint: tf.train.Checkpoint, status: compat.LoadStatus) -> None:
    """What `restore` does beyond `read`. The counter takes its value as it is made."""
    counter = checkpoint.save_counter
    if isinstance(status, compat.NameBasedSaverStatus):
        status.add_to_optionally_restored(counter)
