"""One call of `tce.fit`.

The model's own `fit` runs the train steps, and sees them as one endless epoch. Between two steps
this file does the rest: it ends and begins epochs, validates, calls the callbacks and saves. So a
run can start at any step of any epoch.
"""

from __future__ import annotations

import contextlib
import dataclasses
import numbers
import sys
import threading
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from absl import logging

from tf_ckpt_ext._src import collect, compat, errors
from tf_ckpt_ext._src.data.cursor import END
from tf_ckpt_ext._src.fit import batches, feed, running, tracing
from tf_ckpt_ext._src.fit import callbacks as callbacks_lib
from tf_ckpt_ext._src.fit.batches import Batch, Source
from tf_ckpt_ext._src.fit.validation import Validation
from tf_ckpt_ext._src.manager.manager import CheckpointManager
from tf_ckpt_ext._src.restore import assignment
from tf_ckpt_ext._src.runtime import cluster
from tf_ckpt_ext._src.state import object_graph
from tf_ckpt_ext._src.state.positions import Change
from tf_ckpt_ext._src.storage import records

_PROGRESS = records.Kind(
    {
        **dict.fromkeys(["epoch", "batch", "step"], numbers.Integral),
        **dict.fromkeys(["is_in_epoch", "has_pass_ended"], bool),
        "stopped_among": records.Optional([str]),
        "logs": dict,
        "batch_spec": bytes,
        "source_kind": str,
        "source": dict,
        "callbacks": {str: {"built_in": dict, "own": dict, "file": bytes | None}},
        "running_values": [np.ndarray],
    }
)


@dataclasses.dataclass(frozen=True)
class Limits:
    """Where a run begins, and where it, an epoch and the stretch between two saves end."""

    epochs: int
    initial_epoch: int
    steps_per_epoch: int | None
    save_steps: int | None


@dataclasses.dataclass
class Progress:
    """How far a run has got. Each checkpoint stores it."""

    epoch: int
    is_in_epoch: bool = False
    batch: int = 0  # Of this epoch.
    step: int = 0  # Of the run.
    has_pass_ended: bool = False  # Whether the source has given its END in this epoch.
    stopped_among: list[str] | None = None  # The callbacks, if one of them has stopped the run.
    logs: dict[str, Any] = dataclasses.field(default_factory=dict)  # Of the last step or epoch.
    # Filled in at a save:
    batch_spec: bytes = b""
    source_kind: str = ""
    source: dict[str, Any] = dataclasses.field(default_factory=dict)
    callbacks: callbacks_lib.CallbackStates = dataclasses.field(default_factory=dict)
    running_values: list[np.ndarray] = dataclasses.field(default_factory=list)


class _NothingToTrain(Exception):
    """Leaves `model.fit` before its first step."""


class _Hooks(tf.keras.callbacks.CallbackList):
    """All that `model.fit` is given as callbacks. It adds none of its own to a CallbackList."""

    def __init__(self, run: Run) -> None:
        super().__init__()
        self._training = run

    def on_train_begin(self, logs: object = None) -> None:
        pass

    def on_epoch_begin(self, epoch: int, logs: object = None) -> None:
        self._training.begin()  # Not sooner, since Keras has just reset the metrics.

    def on_train_batch_begin(self, batch: int, logs: object = None) -> None:
        self._training.before_step()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._training.after_step(logs)

    def on_epoch_end(self, epoch: int, logs: object = None) -> None:
        if not self._training.is_finished:  # Keras took an error for the end of the data.
            raise RuntimeError(
                "A callback or the train step raised StopIteration or OutOfRangeError."
            )

    def on_train_end(self, logs: object = None) -> None:
        pass


class Run:
    def __init__(
        self,
        model: tf.keras.Model,
        source: Source,
        validation: Validation,
        callbacks: callbacks_lib.Callbacks,
        limits: Limits,
        manager: CheckpointManager,
        best_metric: str | None,
    ) -> None:
        self._model, self._source, self._validation = model, source, validation
        self._callbacks, self._limits = callbacks, limits
        self._manager, self._best_metric = manager, best_metric
        steps = model.steps_per_execution  # Under legacy Keras, a variable.
        self._steps_per_execution = int(
            compat.host_value(steps) if tf.is_tensor(steps) else steps or 1
        )
        self._feed = feed.Feed(model, self._sample)
        self._progress = Progress(limits.initial_epoch)
        self._group: list[Batch] = []  # The batches of the next call of the train function.
        self._last_batch: Batch = None
        self._has_source_begun = False
        self.is_finished = False

    def train(self, fit_arguments: Mapping[str, Any]) -> tf.keras.callbacks.History:
        can_listen = (
            threading.current_thread() is threading.main_thread() and cluster.workers() == 1
        )
        arguments = {**fit_arguments, "callbacks": _Hooks(self), "verbose": 0, "shuffle": False}
        arguments["steps_per_epoch"] = sys.maxsize if compat.LEGACY_KERAS else None
        with contextlib.ExitStack() as stack:
            stack.callback(self._source.close)
            if compat.LEGACY_KERAS and self._steps_per_execution > 1:  # The feed changes it.
                stack.callback(
                    setattr, self._model, "steps_per_execution", self._steps_per_execution
                )
            self._restore()
            if can_listen:
                stack.enter_context(self._manager.save_on_preemption())
            try:
                self._model.fit(self._feed, **arguments)
            except _NothingToTrain:  # Keras must still finish: it copies the EMA into the weights.
                self._model.fit(self._feed, initial_epoch=1, **arguments)
            self._callbacks.hooks.on_train_end(self._progress.logs or None)
            self._manager.sync()
        return self._model.history

    def _restore(self) -> None:
        try:
            prefix = self._manager.restore_or_initialize()
        except errors.PipelineChangedError as error:
            raise type(error)(f"{error}\n{batches.NEW_DATA_ADVICE}") from None
        saved = self._manager.checkpoint.fit.progress
        if saved is None:
            return
        what = f"The progress of tce.fit in {prefix}"
        with records.interpreting(what):
            progress = self._progress = Progress(**_PROGRESS.check(saved, what))
        if progress.source_kind != self._source.kind:
            raise batches.data_changed(
                Change([f"it was {progress.source_kind}, is {self._source.kind}"])
            )
        records.require_fields(progress.source, self._source.fields, what)
        move = self._source.prepare(progress.source)
        if change := move.change or move.go():
            raise batches.data_changed(change)
        self._has_source_begun = progress.is_in_epoch
        if not set(progress.stopped_among or ()).issubset(self._callbacks.names):
            progress.stopped_among = None  # The one that stopped it may have been removed.

    def _sample(self) -> Batch:
        if self._progress.batch_spec:
            return tracing.zeros(self._progress.batch_spec)
        self._pull()
        return self._last_batch

    def begin(self) -> None:
        is_resumed = bool(self._progress.step)
        if is_resumed:
            self._resume()
        else:
            self._callbacks.begin_training({})
        if not self._advance():
            raise _NothingToTrain
        if not is_resumed and not self._model.run_eagerly:
            tracing.build(self._model, self._group[0])

    def _resume(self) -> None:
        """Calls the hooks that the callbacks expect, and then takes back what those have done."""
        progress, model, random = self._progress, self._model, self._manager.checkpoint.random
        random_state = random.serialize()
        undo = assignment.undo_for(_saveables_of(self._manager.checkpoint))
        self._callbacks.begin_training(progress.callbacks)
        if progress.is_in_epoch:
            self._callbacks.hooks.on_epoch_begin(progress.epoch)
        undo()
        batch = self._distribute(self._sample())
        if not model.run_eagerly:
            tracing.build(model, batch)
        elif progress.is_in_epoch or not model.built:  # Only a real step can build its metrics.
            tracing.train_step(model)(batch)
            self._manager.restore_or_initialize()
        elif isinstance(model.optimizer, compat.KerasOptimizer) and not model.optimizer.built:
            model.optimizer.build(model.trainable_variables)
        random.deserialize(random_state)
        self._callbacks.restore(progress.callbacks)
        is_whole = running.restore(model, progress.is_in_epoch, progress.running_values)
        if progress.is_in_epoch and not is_whole:
            logging.warning(
                "The metrics or the replicas have changed, so the logs of epoch %d cover only the "
                "steps from here on.",
                progress.epoch + 1,
            )

    def before_step(self) -> None:
        self._callbacks.hooks.on_train_batch_begin(self._progress.batch)
        self._feed.offer(self._group)

    def after_step(self, logs: dict[str, Any]) -> None:
        progress, count = self._progress, len(self._group)
        self._group = []
        progress.batch, progress.step, progress.logs = (
            progress.batch + count,
            progress.step + count,
            logs,
        )
        self._callbacks.hooks.on_train_batch_end(progress.batch - 1, logs)
        every = self._limits.save_steps
        is_due = every is not None and progress.step % every < count
        # Without a first checkpoint, a restart could not cut a log back to where this run began.
        is_due |= progress.step == count and self._callbacks.appends_to_a_file
        if not self._model.stop_training and (self._manager.should_save() or is_due):
            self._save({})
        self._model.stop_training = not self._advance()

    def _advance(self) -> bool:
        """Ends and begins epochs until there is a step to take. Returns False if there is none."""
        progress = self._progress
        while progress.stopped_among is None and progress.epoch < self._limits.epochs:
            if not progress.is_in_epoch:
                self._model.reset_metrics()
                self._callbacks.hooks.on_epoch_begin(progress.epoch)
                progress.is_in_epoch = True
            if not (progress.batch and self._model.stop_training) and self._pull():
                return True
            if not progress.batch:
                if not progress.step:
                    raise ValueError("The training data is empty.")
                logging.warning(
                    "The data ran out before epoch %d, so training ends.", progress.epoch + 1
                )
                break
            self._end_epoch()
        self.is_finished = True
        return False

    def _pull(self) -> bool:
        """Reads the next group of batches. Returns False at the end of the epoch."""
        progress, limit = self._progress, self._limits.steps_per_epoch
        if not self._has_source_begun:
            self._has_source_begun = True
            self._source.begin_epoch()
        size = self._steps_per_execution
        if limit is not None and (compat.LEGACY_KERAS or progress.batch >= limit):
            size = min(size, limit - progress.batch)  # Keras 3 fills its last group past the limit.
        may_start_over = limit is not None and not progress.batch
        while len(self._group) < size and not progress.has_pass_ended:
            batch = self._source.next()
            if batch is END:  # With steps_per_epoch, a pass may have ended with the last epoch.
                progress.has_pass_ended = not may_start_over
            else:
                self._last_batch = self._source.with_class_weights(batch)
                self._group.append(self._distribute(self._last_batch))
            may_start_over = False
        return bool(self._group)

    def _distribute(self, batch: Batch) -> Batch:
        return feed.distribute(batch, self._model.distribute_strategy, self._source)

    def _end_epoch(self) -> None:
        progress, model, epoch = self._progress, self._model, self._progress.epoch
        results = model.get_metrics_result()
        logs = dict(results if results.keys() == progress.logs.keys() else progress.logs)
        self._source.end_epoch()
        self._has_source_begun = False
        logs.update(self._validation.run(model, epoch, self._callbacks.hooks))
        progress.logs = self._callbacks.end_epoch(epoch, logs)
        progress.epoch, progress.batch = epoch + 1, 0
        progress.is_in_epoch = progress.has_pass_ended = False
        progress.stopped_among = self._callbacks.names if model.stop_training else None
        plain = {name: callbacks_lib.plain(value) for name, value in progress.logs.items()}
        metrics = {name: value for name, value in plain.items() if isinstance(value, numbers.Real)}
        is_unranked = self._validation.is_skipped(epoch) and self._best_metric not in (
            None,
            *metrics,
        )
        self._save({} if is_unranked else metrics)

    def _save(self, metrics: Mapping[str, numbers.Real]) -> None:
        progress = self._progress
        if self._last_batch is not None:
            progress.batch_spec = tracing.encode_spec(
                self._last_batch, self._model.distribute_strategy
            )
        progress.logs = tf.nest.map_structure(callbacks_lib.plain, dict(progress.logs))
        progress.source_kind, progress.source = self._source.kind, self._source.save()
        progress.callbacks = self._callbacks.save()
        progress.running_values = running.values(self._model, progress.is_in_epoch)
        self._manager.checkpoint.fit.progress = {**vars(progress), "version": _PROGRESS.version}
        self._manager.save(progress.step, check_interval=False, metrics=metrics)


def _saveables_of(checkpoint: tf.train.Checkpoint) -> collect.Saveables:
    """Those of all that a callback could change, which leaves out the progress and the data."""
    objects = [node.obj for node in object_graph.walk(checkpoint) if node.obj is not checkpoint.fit]
    others = [obj for obj in objects if not isinstance(obj, collect.POSITIONS)]
    return [saveable for obj in others for saveable in collect.of_object(obj, "")[0]]
