"""Brings a call of `fit` to its first step: afresh, or by one restore into a built model."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator

import tensorflow as tf
from absl import logging

from tf_ckpt_ext._src import compat, errors
from tf_ckpt_ext._src.fit import freezing, last_call, legacy, model_settings, running, tracing
from tf_ckpt_ext._src.fit.call import Call
from tf_ckpt_ext._src.fit.feed import Feed
from tf_ckpt_ext._src.fit.inputs.batches import Batch
from tf_ckpt_ext._src.fit.progress import Progress
from tf_ckpt_ext._src.fit.resume import Resume
from tf_ckpt_ext._src.objects import changes
from tf_ckpt_ext._src.objects.settings import VALIDATION


class Start:
    def __init__(self, call: Call, feed: Feed) -> None:
        """Reads the run's progress, and refuses what that shows to be wrong. Nothing changes."""
        self._call = call
        self._feed = feed
        self._at_call = call.settings()
        self._user_settings = call.last.without_leftovers(self._at_call)
        self._effective = self._user_settings
        self._undo = contextlib.ExitStack()  # For a new run, until it has saved.
        self._undone_variables: set[int] = set()
        self.has_begun = False
        self.resume: Resume | None = None
        if saved := call.store.newest_progress():
            self.resume = Resume(call, *saved, self._user_settings)
            self.progress = self.resume.progress
            if call.is_over(self.progress):
                self._effective = {**self._user_settings, **self.resume.recorded}
                self.resume.refuse_another_run(self._at_call)
            else:
                self.resume.refuse_to_drop_values()
        else:
            inherited = last_call.inherited_weights(call.directory, call.model)
            self.progress = Progress(call.initial_epoch, inherited=inherited)
        self._was_over = call.is_over(self.progress)

    def afresh(self, first_batch: Callable[[], Batch]) -> None:
        call = self._call
        call.store.manager.restore_or_initialize()  # It raises if all checkpoints are damaged.
        call.source.attach(call.store.checkpoint)
        call.source.begin_run()
        call.say(f"Starting a new run in {call.store.manager.directory}.")
        self.has_begun = True
        self._undo.callback(call.callbacks.undo_from_here())
        self._undo.callback(call.source.undo_from_here())
        self._undo.callback(freezing.undo_from_here(call.model))
        self._note_first_values()
        last_call.set_undo(call.model, self._rewind)
        if compat.builds_symbolically(call.model) and not call.is_over(self.progress):
            tracing.build_symbolically(call.model, first_batch())
        self._begin_training(set(call.callbacks.named))

    def build_new_model(self) -> None:
        """Before the first step of a new run, once the callbacks have begun its epoch."""
        tracing.build_without_a_step(
            self._call.model, self._feed.distributed(self._feed.last_batch)
        )
        self._record_settings()
        self._note_first_values()

    def _note_first_values(self) -> None:
        store = self._call.store
        store.attach_losses()
        variable_ids = store.variable_ids()
        if not variable_ids <= self._undone_variables:
            self._undo.callback(store.undo_from_here())
            self._undone_variables = variable_ids

    def _rewind(self) -> None:
        self._undo.close()  # The earliest values are assigned last.
        if late := self._call.store.variable_ids() - self._undone_variables:
            logging.warning(
                "The last call ended before its first save, and what it did to %d variables "
                "cannot be taken back, since its first step made them. Make the model anew.",
                len(late),
            )

    def after_save(self) -> None:
        self._undo.pop_all()
        last_call.set_undo(self._call.model, None)

    def from_checkpoint(self, resume: Resume) -> None:
        """Lets the callbacks set up what they did in the saved run, builds, and restores."""
        call = self._call
        progress = self.progress
        new = (call.callbacks.named.keys() - progress.callbacks.keys()) | resume.edited_callbacks
        new -= call.callbacks.find_by_class(tf.keras.callbacks.ProgbarLogger).keys()
        known = call.callbacks.named.keys() - new
        sample = tracing.zeros(progress.batch_spec)
        trainable = {
            **freezing.flags_in(self._user_settings),
            **progress.trainable,
            **freezing.flags_in(resume.edited_settings),
        }
        with self._refusable(resume):
            move = resume.data_move()
            if call.source.finds_changes_late:
                move.seek()
            freezing.unfreeze(call.model, trainable)
            if compat.builds_symbolically(call.model):
                tracing.build_symbolically(call.model, sample)
            self._begin_training(known)
            if progress.is_in_epoch:
                call.callbacks.begin_epoch(progress.epoch, known)
            freezing.unfreeze(call.model, trainable)  # Those frozen later have slots.
            tracing.build_without_a_step(call.model, self._feed.distributed(sample))
            self._restore(resume, sample)
            if not call.source.finds_changes_late:
                move.seek()
        self.has_begun = True
        resume.announce()
        self._record_settings()
        freezing.assign(call.model, trainable)
        model_settings.assign(call.model, resume.edited_settings)
        self._restore_callbacks(resume, new)
        self._restore_epoch(resume)

    @contextlib.contextmanager
    def _refusable(self, resume: Resume) -> Iterator[None]:
        """Takes back what was set up for a restore that is then refused, and says more."""
        call = self._call
        undo_reading = call.source.undo_from_here()
        undo_freezing = freezing.undo_from_here(call.model)
        try:
            yield
        except errors.CheckpointError as error:
            undo_reading()
            undo_freezing()
            model_settings.assign(call.model, self._at_call)
            if advice := resume.advice_on(error):
                raise type(error)(f"{error}\n{advice}") from None
            raise

    def _begin_training(self, callbacks: set[str]) -> None:
        call = self._call
        call.model.stop_training = False
        # An earlier trace may be `model.fit`'s, with random ops that do not resume.
        traced = call.model.train_function
        if traced is None or id(traced) != call.last.train_function:
            call.model.make_train_function(force=True)
            call.model.test_function = None
        call.logs.cut_back(self.progress, will_train=not call.is_over(self.progress))
        with call.logs.appending(self.progress):
            call.callbacks.begin_training(callbacks)

    def _restore(self, resume: Resume, sample: Batch) -> None:
        call = self._call
        store = call.store
        is_same_kind = self.progress.source_kind == call.source.kind
        if is_same_kind:
            call.source.attach(store.checkpoint)
        store.manager.restore_or_initialize(on_pipeline_change=call.options.on_pipeline_change)
        call.source.attach(store.checkpoint)
        if call.model.run_eagerly and (self.progress.is_in_epoch or not call.model.built):
            undo = store.undo_from_here()
            tracing.train_step(call.model)(self._feed.distributed(sample))  # It builds the metrics.
            store.read_again(resume.prefix)
            undo()
        if (held := store.attach_losses()) and not resume.recorded:
            legacy.warn_of_unsaved_losses(held, resume.prefix)

    def _restore_callbacks(self, resume: Resume, new: set[str]) -> None:
        """What a new one does in `on_train_begin` stays, since the saved run has not seen it."""
        call = self._call
        progress = self.progress
        with call.logs.appending(progress):
            call.callbacks.begin_training(new)
        if new and progress.is_in_epoch:
            undo = call.store.undo_from_here()
            call.callbacks.begin_epoch(progress.epoch, new)
            undo()
        call.callbacks.restore(progress.callbacks, resume.edited_settings)
        if any(edit.key.kind == VALIDATION for edit in resume.edits) and not call.is_over(progress):
            call.callbacks.forget_validation_scores()
            progress.validated_since = progress.step + 1

    def _restore_epoch(self, resume: Resume) -> None:
        call = self._call
        progress = self.progress
        has_metrics = running.restore(call.model, progress.is_in_epoch, progress.running_values)
        if call.source.has_restarted or progress.source_kind != call.source.kind:
            progress.batch = 0
            progress.has_pass_ended = False
            call.model.reset_metrics()
            call.store.check.forget()
        else:
            if progress.is_in_epoch and not has_metrics:
                logging.warning(
                    "The metrics or the replicas have changed, so the logs of epoch %d cover only "
                    "the steps from here on.",
                    progress.epoch + 1,
                )
            call.store.check.after_restore(resume.prefix, progress.step, resume.causes)
        call.callbacks.leave_out_of_timing(progress.batch)
        resume.report_edits()

    def _record_settings(self) -> None:
        """With whether the layers that the build has made are trainable, to tell an edit later."""
        call = self._call
        progress = self.progress
        flags = freezing.as_settings(freezing.read_flags(call.model))
        self._effective = {**flags, **self._effective}
        if not call.is_over(progress):
            progress.settings = changes.encode(self._effective)
            progress.epochs = int(call.epochs)
            phase = (progress.epochs, model_settings.digest(self._at_call))
            progress.phases = list(dict.fromkeys([*progress.phases, phase]))

    def trainable_flags(self) -> freezing.Flags:
        """Returns those of the layers that the run itself has frozen or unfrozen."""
        now = freezing.read_flags(self._call.model)
        return dict(now.items() - freezing.flags_in(self._effective).items())

    def remember_call(self) -> None:
        call = self._call
        if self.has_begun:
            call.last.note_settings(self._at_call, self._effective, call.settings())
            call.last.train_function = id(call.model.train_function)
            call.last.finished_epochs = -1
            if call.is_over(self.progress):
                call.last.finished_epochs = call.epochs if self._was_over else math.inf
            has_trained = bool(self.progress.step)
            last_call.remember(
                call.directory, call.last, call.model, call.state, has_trained=has_trained
            )
