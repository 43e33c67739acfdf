"""The loop of one call of `tce.fit`.

Keras's `fit` runs the train steps, and sees them as one endless epoch. Between two steps this file
does the rest: it ends and begins epochs, validates, calls the callbacks and saves. So a run can
start at any step of any epoch.
"""

from __future__ import annotations

import contextlib
import datetime
import math
import numbers
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import tensorflow as tf
from absl import logging

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.data.cursor import END
from tf_ckpt_ext._src.fit import callbacks as callbacks_lib
from tf_ckpt_ext._src.fit import feed, overriding, running, tracing
from tf_ckpt_ext._src.fit.batches import Batch
from tf_ckpt_ext._src.fit.call import Call
from tf_ckpt_ext._src.fit.progress import Progress
from tf_ckpt_ext._src.fit.resume import Start
from tf_ckpt_ext._src.storage.view import DirectoryView


class _NothingToTrain(Exception):
    """Leaves `model.fit` before its first step."""


class _Hooks(tf.keras.callbacks.CallbackList):
    """All that `model.fit` is given as callbacks. It adds none of its own to a CallbackList."""

    def __init__(self, run: Run) -> None:
        super().__init__()
        self._training = run
        self._error: Exception | None = None

    def on_train_begin(self, logs: object = None) -> None:
        pass

    def on_epoch_begin(self, epoch: int, logs: object = None) -> None:
        self._training.begin()  # Not sooner, since Keras has just reset the metrics.

    def on_train_batch_begin(self, batch: int, logs: object = None) -> None:
        self._keeping_errors(self._training.before_step)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._keeping_errors(lambda: self._training.after_step(logs))

    def _keeping_errors(self, work: Callable[[], None]) -> None:
        """Keras takes these for the end of the data, and ends its epoch."""
        try:
            work()
        except (StopIteration, tf.errors.OutOfRangeError) as error:
            self._error = error
            raise

    def on_epoch_end(self, epoch: int, logs: object = None) -> None:
        if not self._training.is_finished:
            raise self._error or RuntimeError(
                "The train step raised StopIteration or OutOfRangeError."
            )

    def on_train_end(self, logs: object = None) -> None:
        pass


class Run:
    def __init__(self, call: Call) -> None:
        self._call, self._model, self._start = call, call.model, Start(call)
        steps = self._model.steps_per_execution  # Under legacy Keras, a variable.
        self._steps_per_execution = int(
            compat.host_value(steps) if tf.is_tensor(steps) else steps or 1
        )
        self._feed = feed.Feed(self._model, self._sample, call.source.element_spec)
        self._group: list[Batch] = []  # The batches of the next call of the train function.
        self._last_batch: Batch = None
        self._traced: object = None  # The train function for which `progress.trainable` holds.
        self._uncapped = contextlib.ExitStack()
        self._has_source_begun = self.is_finished = False

    @property
    def _progress(self) -> Progress:
        return self._start.progress

    def train(self, fit_arguments: Mapping[str, Any]) -> tf.keras.callbacks.History:
        call, model = self._call, self._model
        arguments = {**fit_arguments, "callbacks": _Hooks(self), "verbose": 0, "shuffle": False}
        arguments["steps_per_epoch"] = sys.maxsize if compat.LEGACY_KERAS else None
        with self._start.lasting(), self._uncapped, contextlib.ExitStack() as stack:
            stack.callback(call.source.close)
            stack.callback(call.logs.flush)
            if compat.LEGACY_KERAS and self._steps_per_execution > 1:  # The feed changes it.
                stack.callback(setattr, model, "steps_per_execution", self._steps_per_execution)
            self._start.restore()
            self._has_source_begun = self._progress.is_in_epoch
            was_over = call.is_over(self._progress)
            stack.enter_context(self._until_told_to_stop())
            self._uncapped.enter_context(_without_max_steps())
            try:
                overriding.keras_fit(model)(self._feed, **arguments)
            except _NothingToTrain:  # Keras must still finish: it copies the EMA into the weights.
                with _without_max_steps():
                    overriding.keras_fit(model)(self._feed, initial_epoch=1, **arguments)
            if was_over:
                self._warn_of_no_training()
            model.stop_training = self._progress.stopped_among is not None
            call.callbacks.hooks.on_train_end(self._progress.logs or None)
            call.store.sync()
            call.store.save_final_model()
        return model.history

    def _until_told_to_stop(self) -> contextlib.AbstractContextManager[None]:
        signals = [signal.SIGTERM]
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # Else it is the user's.
            signals.append(signal.SIGINT)
        left = self._call.deadline - time.monotonic()
        return self._call.store.manager.save_on_preemption(
            signals=signals if threading.current_thread() is threading.main_thread() else [],
            time_limit=None if left == math.inf else datetime.timedelta(seconds=left),
        )

    def _warn_of_no_training(self) -> None:
        progress, directory = self._progress, self._call.store.manager.directory
        why = f"has done {progress.epoch} epochs, and `epochs` is {self._call.epochs}"
        advice = "Raise `epochs`"
        if progress.stopped_among is not None:
            why = f"was stopped by {progress.stopper} in epoch {progress.epoch}"
            advice = "To go on, edit or remove that callback"
        logging.warning(
            "tce.fit has trained nothing: the run in %s %s. %s, or use another directory for a "
            "new run.",
            directory,
            why,
            advice,
        )

    def _sample(self) -> Batch:
        if self._progress.batch_spec:
            return tracing.zeros(self._progress.batch_spec)
        self._pull()
        return self._last_batch

    def begin(self) -> None:
        self._uncapped.close()
        if self._start.prefix is None:
            self._start.begin(lambda: self._group[0] if self._advance() else None)
        else:
            self._start.begin(lambda: self._distribute(self._sample()))
            self._advance()
        if self.is_finished:
            raise _NothingToTrain

    def before_step(self) -> None:
        call, progress = self._call, self._progress
        call.callbacks.hooks.on_train_batch_begin(progress.batch)
        self._feed.offer(self._group)
        is_last = progress.batch + len(self._group) >= (call.steps_per_epoch or math.inf)
        if call.may_read_ahead and not (is_last or progress.has_pass_ended):
            call.source.start_next()

    def after_step(self, logs: dict[str, Any]) -> None:
        call, progress, count = self._call, self._progress, len(self._group)
        call.source.settle()
        self._group, progress.logs = [], logs
        progress.batch, progress.step = progress.batch + count, progress.step + count
        if call.store.check:
            call.store.check.after_step(progress.step)
        call.callbacks.end_step(progress.batch - 1, logs)
        is_due = call.save_steps is not None and progress.step % call.save_steps < count
        if self._model.stop_training:
            progress.stopped_among = call.callbacks.possible_stoppers
        if progress.stopped_among is not None or call.store.manager.should_save() or is_due:
            self._save()
        if not self._advance():
            self._model.stop_training = True

    def _advance(self) -> bool:
        """Ends and begins epochs until there is a step to take. Returns False if there is none."""
        progress = self._progress
        if progress.is_in_epoch and progress.stopped_among is not None:
            self._end_epoch()  # As Keras does. It is not saved, so that the run can go on in it.
        while not self._call.is_over(progress):
            if not progress.is_in_epoch:
                self._model.reset_metrics()
                self._call.callbacks.hooks.on_epoch_begin(progress.epoch)
                progress.is_in_epoch = True
            if self._pull():
                return True
            if not progress.batch:
                if not progress.step:
                    raise ValueError("The training data is empty.")
                logging.warning(
                    "The data ran out before epoch %d, so training ends.", progress.epoch + 1
                )
                break
            self._save(self._end_epoch())
        self.is_finished = True
        return False

    def _pull(self) -> bool:
        """Reads the next group of batches. Returns False at the end of the epoch."""
        progress, limit, source = self._progress, self._call.steps_per_epoch, self._call.source
        if not self._has_source_begun:
            self._has_source_begun = True
            source.begin_epoch()
        size = self._steps_per_execution
        if limit is not None and (compat.LEGACY_KERAS or progress.batch >= limit):
            size = min(size, limit - progress.batch)  # Keras 3 fills its last group past the limit.
        may_start_over = limit is not None and not progress.batch
        while len(self._group) < size and not progress.has_pass_ended:
            batch = source.next()
            if batch is END:  # With steps_per_epoch, a pass may have ended with the last epoch.
                progress.has_pass_ended = not may_start_over
            else:
                self._last_batch = source.with_class_weights(batch)
                self._group.append(self._distribute(self._last_batch))
            may_start_over = False
        return bool(self._group)

    def _distribute(self, batch: Batch) -> Batch:
        return feed.distribute(batch, self._model.distribute_strategy, self._call.source)

    def _end_epoch(self) -> Mapping[str, numbers.Real] | None:
        """Returns the numbers to rank its checkpoint by."""
        call, progress, model, epoch = self._call, self._progress, self._model, self._progress.epoch
        results = model.get_metrics_result()
        logs = dict(results if results.keys() == progress.logs.keys() else progress.logs)
        call.source.end_epoch()
        self._has_source_begun = False
        logs.update(call.validation.run(model, epoch, call.callbacks.hooks, self._last_batch))
        progress.logs = call.callbacks.end_epoch(
            epoch, logs, lambda callback: call.logs.before_row(callback, epoch)
        )
        progress.epoch, progress.batch = epoch + 1, 0
        progress.is_in_epoch = progress.has_pass_ended = False
        if model.stop_training:
            progress.stopped_among = call.callbacks.possible_stoppers
        plain = {name: callbacks_lib.plain(value) for name, value in progress.logs.items()}
        metrics = {name: value for name, value in plain.items() if isinstance(value, numbers.Real)}
        is_unranked = call.validation.is_skipped(epoch) and not call.store.is_ranked_by(metrics)
        return None if is_unranked else metrics

    def _save(self, metrics: Mapping[str, numbers.Real] | None = None) -> None:
        call, progress, model = self._call, self._progress, self._model
        if call.callbacks.has_met_nan:
            return
        if self._last_batch is not None:
            progress.batch_spec = tracing.encode_spec(self._last_batch, model.distribute_strategy)
        if model.run_eagerly or model.train_function is not self._traced:
            self._traced, progress.trainable = model.train_function, self._start.trainable_flags()
        progress.logs = tf.nest.map_structure(callbacks_lib.plain, dict(progress.logs))
        progress.source_kind, progress.source = call.source.kind, call.source.save()
        progress.log_marks, progress.callbacks = call.logs.marks(), call.callbacks.save()
        for name, content in call.logs.tables().items():
            progress.callbacks[name]["file"] = content
        progress.running_values = running.values(model, progress.is_in_epoch)
        try:
            call.store.save(progress, metrics)
        except (SystemExit, KeyboardInterrupt):  # It may have saved first.
            if DirectoryView(call.store.manager.directory).state:
                call.earlier.undo = None
            raise
        call.earlier.undo = None
        call.logs.after_save()


@contextlib.contextmanager
def _without_max_steps() -> Iterator[None]:
    """Keras's cap is for the run's epochs, and would cut short the one endless epoch."""
    with contextlib.ExitStack() as stack:
        if not compat.LEGACY_KERAS and (cap := tf.keras.config.max_steps_per_epoch()):
            stack.callback(tf.keras.config.set_max_steps_per_epoch, cap)
            tf.keras.config.set_max_steps_per_epoch(None)
        yield
