"""The loop of one call of `tce.fit`: start, then train, validate and save in each epoch."""

from __future__ import annotations

import contextlib
import datetime
import functools
import math
import numbers
import signal
import threading
import time
from collections.abc import Mapping

import tensorflow as tf
from absl import logging

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.fit import feed, running, tracing
from tf_ckpt_ext._src.fit.call import Call
from tf_ckpt_ext._src.fit.callback_state import plain
from tf_ckpt_ext._src.fit.inputs.batches import Batch
from tf_ckpt_ext._src.fit.start import Start
from tf_ckpt_ext._src.random.noise import noise
from tf_ckpt_ext._src.storage.view import DirectoryView


class Run:
    def __init__(self, call: Call) -> None:
        self._call = call
        self._model = call.model
        self._feed = feed.make_feed(call.model, call.source)
        self._start = Start(call, self._feed)
        self._progress = self._start.progress
        self._traced: object = None  # The train function for which `progress.trainable` holds.
        self._has_source_begun = self._progress.is_in_epoch

    def train(self) -> tf.keras.callbacks.History:
        call = self._call
        noise.follow_new_seed()
        with contextlib.ExitStack() as stack:
            stack.callback(self._start.remember_call)
            stack.callback(call.source.close)
            stack.callback(call.logs.flush)
            stack.callback(self._feed.close)
            stack.enter_context(compat.around_training(self._model))
            if self._start.resume:
                self._start.from_checkpoint(self._start.resume)
            else:
                self._start.afresh(self._first_batch)
            with self._until_told_to_stop():
                self._train_epochs()
                self._finish()
        return self._model.history

    def _train_epochs(self) -> None:
        call = self._call
        progress = self._progress
        while not call.is_over(progress):
            if not progress.is_in_epoch:
                self._model.reset_metrics()
                call.callbacks.hooks.on_epoch_begin(progress.epoch)
                progress.is_in_epoch = True
            while progress.stopped_among is None and self._read():
                self._take_steps()
            if progress.stopped_among is not None:
                break
            if not progress.batch:
                return self._end_without_data()
            self._save(self._end_epoch())
        if progress.is_in_epoch and progress.stopped_among is not None:
            self._end_epoch()  # As Keras does. It is not saved, so that the run can go on in it.

    def _read(self) -> bool:
        """Reads the next group of batches. Returns False at the end of the epoch."""
        progress = self._progress
        limit = self._call.step_limit
        if not self._has_source_begun:
            self._has_source_begun = True
            self._call.source.begin_epoch()
        size = self._feed.next_group_size(limit - progress.batch)
        if not progress.has_pass_ended:
            progress.has_pass_ended = not self._feed.fill(size)
            # With steps_per_epoch, a pass may have ended with the last epoch.
            if limit < math.inf and not (progress.batch or self._feed.count):
                progress.has_pass_ended = not self._feed.fill(size)
        return bool(self._feed.count)

    def _first_batch(self) -> Batch:
        if not self._read():
            self._end_without_data()
        return self._feed.last_batch

    def _take_steps(self) -> None:
        """Takes one, or as many as `steps_per_execution` says."""
        call = self._call
        progress = self._progress
        count = self._feed.count
        if not progress.step:
            self._start.build_new_model()
        call.callbacks.hooks.on_train_batch_begin(progress.batch)
        is_last = progress.batch + count >= call.step_limit
        if call.may_read_ahead and not (is_last or progress.has_pass_ended):
            call.source.start_next(count)
        progress.logs = self._feed.train()
        call.source.settle()
        progress.batch += count
        progress.step += count
        call.store.check.after_step(progress.step)
        call.callbacks.end_step(progress.batch - 1, progress.logs)
        if self._model.stop_training:
            progress.stopped_among = call.callbacks.possible_stoppers
        is_due = call.save_steps is not None and progress.step % call.save_steps < count
        if progress.stopped_among is not None or call.store.manager.should_save() or is_due:
            self._save()

    def _end_without_data(self) -> None:
        if not self._progress.step:
            raise ValueError("The training data is empty.")
        logging.warning(
            "The data ran out before epoch %d, so training ends.", self._progress.epoch + 1
        )

    def _end_epoch(self) -> Mapping[str, numbers.Real] | None:
        """Validates and calls the callbacks. Returns the numbers to rank its checkpoint by."""
        call = self._call
        progress = self._progress
        model = self._model
        epoch = progress.epoch
        results = model.get_metrics_result()
        logs = dict(results if results.keys() == progress.logs.keys() else progress.logs)
        call.source.end_epoch()
        self._has_source_begun = False
        logs.update(call.validation.run(model, epoch, call.callbacks.hooks, self._feed.last_batch))
        note_row = functools.partial(call.logs.before_epoch_end, epoch, logs.get("loss"))
        progress.logs = call.callbacks.end_epoch(epoch, logs, note_row)
        progress.epoch = epoch + 1
        progress.batch = 0
        progress.is_in_epoch = False
        progress.has_pass_ended = False
        if model.stop_training:
            progress.stopped_among = call.callbacks.possible_stoppers
        values = plain(progress.logs).items()
        metrics = {name: value for name, value in values if isinstance(value, numbers.Real)}
        is_unranked = call.validation.is_skipped(epoch) and not call.store.is_ranked_by(metrics)
        if is_unranked:
            return None
        return metrics

    def _save(self, metrics: Mapping[str, numbers.Real] | None = None) -> None:
        call = self._call
        progress = self._progress
        model = self._model
        if call.callbacks.has_met_nan:
            return
        if self._feed.last_batch is not None:
            progress.batch_spec = tracing.encode_spec(
                self._feed.last_batch, model.distribute_strategy
            )
        if model.run_eagerly or model.train_function is not self._traced:
            self._traced = model.train_function
            progress.trainable = self._start.trainable_flags()
        progress.logs = plain(progress.logs)
        progress.source_kind = call.source.kind
        progress.source = call.source.save()
        progress.callbacks = call.callbacks.save()
        call.logs.add_to(progress)
        progress.running_values = running.values(model, progress.is_in_epoch)
        try:
            call.store.save(progress, metrics)
        except (SystemExit, KeyboardInterrupt):  # It may have saved first.
            if DirectoryView(call.store.manager.directory).state:
                self._start.after_save()
            raise
        self._start.after_save()
        call.logs.after_save()

    def _finish(self) -> None:
        call = self._call
        model = self._model
        if self._progress.step and isinstance(model.optimizer, tf.keras.optimizers.Optimizer):
            model.optimizer.finalize_variable_values(model.trainable_weights)  # Copies an EMA.
        model.stop_training = self._progress.stopped_among is not None
        call.callbacks.hooks.on_train_end(self._progress.logs or None)
        call.store.sync()
        call.store.save_final_model()

    def _until_told_to_stop(self) -> contextlib.AbstractContextManager[None]:
        signals = [signal.SIGTERM]
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # Else it is the user's.
            signals.append(signal.SIGINT)
        left = self._call.deadline - time.monotonic()
        return self._call.store.manager.save_on_preemption(
            signals=signals if threading.current_thread() is threading.main_thread() else [],
            time_limit=None if left == math.inf else datetime.timedelta(seconds=left),
        )
