"""Compares a call of `fit` with the run in its directory, and says what differs."""

from __future__ import annotations

import tensorflow as tf
from absl import logging

from tf_ckpt_ext._src import errors
from tf_ckpt_ext._src.fit import last_call, legacy, model_settings
from tf_ckpt_ext._src.fit.call import Call
from tf_ckpt_ext._src.fit.progress import Progress
from tf_ckpt_ext._src.objects import changes
from tf_ckpt_ext._src.objects.settings import CALLBACK, Settings
from tf_ckpt_ext._src.runtime import text
from tf_ckpt_ext._src.saveables.positions import PipelineDiff, SeekPlan
from tf_ckpt_ext._src.storage import records


class Resume:
    """Making one changes nothing but `progress`."""

    def __init__(
        self, call: Call, prefix: str, progress: Progress, user_settings: Settings
    ) -> None:
        """`user_settings` are the call's settings as the user has meant them."""
        self._call = call
        self.prefix = prefix
        self.progress = progress
        self._what = f"The progress of tce.fit in {prefix}"
        self.recorded = changes.decode(progress.settings, self._what)
        if legacy.has_flat_settings(progress.settings):
            flat = call.last.without_leftovers(call.settings(legacy.flat_keyed))
            user_settings = legacy.with_numbers(flat, user_settings)
        self.edits = changes.between(self.recorded, user_settings)
        self._other_causes = []
        inherited = last_call.inherited_weights(call.directory, call.model)
        if any(progress.inherited.get(path, d) != d for path, d in inherited.items()):
            self._other_causes.append(
                "the weights that it started from, which an earlier tce.fit left, have changed"
            )
        self.edited_callbacks = {e.key.owner for e in self.edits if e.key.kind == CALLBACK}
        self._lift_stop()

    @property
    def causes(self) -> list[str]:
        """Returns all that may make this run differ from the saved one."""
        return [edit.description for edit in self.edits] + self._other_causes

    @property
    def edited_settings(self) -> Settings:
        return {edit.key: edit.new for edit in self.edits}

    def advice_on(self, error: errors.CheckpointError) -> str:
        """Returns what fit knows about a refused restore, and the restore does not."""
        if isinstance(error, errors.PipelineChangedError):
            return "To train the weights anew, load them with tce.warm_start in a new directory."
        if isinstance(error, errors.MismatchError) and self.causes:
            return f"Edited since the last start: {changes.listed(self.causes)}."
        return ""

    def _lift_stop(self) -> None:
        """A run goes on once the callback that stopped it has been removed or edited."""
        named = self._call.callbacks.named
        for name in self.progress.stopped_among or ():
            saved = self.progress.callbacks.get(name, {}).get("built_in", {})
            is_patient = isinstance(named.get(name), tf.keras.callbacks.EarlyStopping)
            still_holds = is_patient and saved.get("wait", 0) >= named[name].patience
            if name not in named or (name in self.edited_callbacks and not still_holds):
                self.progress.stopped_among = None
                if is_patient:
                    saved["stopped_epoch"] = 0

    def refuse_another_run(self, at_call: Settings) -> None:
        """For a finished run, whose result a call with other settings must not take for its own."""
        call = self._call
        this_phase = {
            (call.epochs, model_settings.digest(at_call)),
            (call.epochs, legacy.phase_digest(call.model)),
        }
        if this_phase.intersection(self.progress.phases[:-1]):
            self.edits = []  # A script is passing its earlier phases.
            self._other_causes = []
        causes = [
            edit.description for edit in self.edits if model_settings.decides_weights(edit.key)
        ]
        causes += self._other_causes
        if causes:
            raise errors.MismatchError(
                f"{self.prefix} is of a finished run with other settings: "
                f"{changes.listed(causes)}. Nothing was restored.\n"
                "Give each trial or phase a directory of its own. To train this run further with "
                "the new settings, raise `epochs`."
            )

    def refuse_to_drop_values(self) -> None:
        """For a run that goes on, in a process where this model has trained in it before."""
        call = self._call
        if call.last.model() and (paths := last_call.set_since(call.model, call.state)):
            raise errors.MismatchError(
                f"The program has changed {text.some(paths)} since its last call of tce.fit, and "
                f"to resume from {self.prefix} would drop that. Nothing was restored.\nTo train "
                "from the new values, give this call a directory of its own. To resume, make the "
                "model anew."
            )

    def data_move(self) -> SeekPlan:
        """Returns the way to the saved position. A dataset of the same kind needs none."""
        source = self._call.source
        progress = self.progress
        if progress.source_kind == source.kind:
            records.require_fields(progress.source, source.fields, self._what)
            move = source.prepare(progress.source)
        else:
            change = PipelineDiff([f"it was {progress.source_kind}, is {source.kind}"])
            move = SeekPlan(lambda: None, change, lambda: source.start_at(progress.epoch))
        return move.checked("the training data", self._call.options)

    def announce(self) -> None:
        call = self._call
        progress = self.progress
        if not call.is_over(progress):
            where = f"epoch {progress.epoch + 1}, step {progress.step}"
            call.say(f"Resuming at {where}, from {self.prefix}.")
            return
        why = f"has done {progress.epoch} epochs, and `epochs` is {call.epochs}"
        advice = "Raise `epochs`"
        if progress.stopped_among is not None:
            why = f"was stopped by {progress.stopper} in epoch {progress.epoch}"
            advice = "To go on, edit or remove that callback"
        call.say(f"Restored {self.prefix}, at step {progress.step}. The run {why}.")
        # A new process passes its finished phases on purpose.
        if call.epochs <= call.last.finished_epochs:
            logging.warning(
                "tce.fit has trained nothing: the run in %s %s. %s, or use another directory for "
                "a new run.",
                call.store.manager.directory,
                why,
                advice,
            )

    def report_edits(self) -> None:
        taken_up = []
        others = []
        for edit in self.edits:
            if edit.is_hyperparameter:
                taken_up.append(edit.description)
            else:
                others.append(edit.description)
            if edit.key.name == "gradient_accumulation_steps" and self._is_in_window(edit):
                others.append(f"{edit.description}, so one update mixes two windows")
        if taken_up and not self._call.is_over(self.progress):
            self._call.say(changes.in_effect(taken_up))
        others += self._other_causes
        if others:
            logging.warning(
                "The run in %s goes on, but not as it was set up: %s.",
                self.prefix,
                changes.listed(others),
            )

    def _is_in_window(self, edit: changes.Edit) -> bool:
        optimizer = model_settings.parts_of(self._call.model)[1][edit.key.owner]
        steps = int(optimizer.variables[0])  # `iterations` counts whole windows.
        return any(steps % int(size or 1) for size in (edit.old, edit.new))
