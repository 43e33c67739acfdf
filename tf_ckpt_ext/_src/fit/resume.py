"""How a call of `fit` takes up what its directory holds, and says what it has done."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

import tensorflow as tf
from absl import logging

from tf_ckpt_ext._src import compat, errors
from tf_ckpt_ext._src.fit import freezing, running, tracing
from tf_ckpt_ext._src.fit.batches import Batch
from tf_ckpt_ext._src.fit.call import Call
from tf_ckpt_ext._src.fit.progress import Progress
from tf_ckpt_ext._src.fit.store import Store
from tf_ckpt_ext._src.restore import plan
from tf_ckpt_ext._src.runtime import text
from tf_ckpt_ext._src.state import changes, settings, variables
from tf_ckpt_ext._src.state.positions import Change, Move
from tf_ckpt_ext._src.state.settings import CALLBACK, VALIDATION
from tf_ckpt_ext._src.storage import records


class Start:
    """`restore` comes before Keras's `fit`, and `begin` inside it, before the first step."""

    def __init__(self, call: Call) -> None:
        self._call, self._given = call, call.settings()
        self._meant = self.in_force = call.earlier.as_meant(self._given)
        self.progress = Progress(call.initial_epoch, inherited=call.earlier.inherited_weights())
        self.prefix: str | None = None
        self._changes: list[changes.Edit] = []
        self._other_causes: list[str] = []
        self._has_restarted = False  # Whether changed data is read from the start of its epoch.
        self._refusal = contextlib.ExitStack()  # Undoes the restore, until training begins.
        self._has_begun = self._has_record = False

    @contextlib.contextmanager
    def lasting(self) -> Iterator[None]:
        """Around the whole call."""
        try:
            with self._refusal:
                yield
        except errors.MismatchError as error:
            if self._has_begun or plan.PARTLY_RESTORED_MESSAGE not in str(error):
                raise
            # A build found the mismatch after the rest had been restored, which is now undone.
            outcome = plan.NOTHING_RESTORED_MESSAGE
            if edits := [change.description for change in self._changes]:
                outcome += f" Edited since the last start: {changes.listed(edits)}."
            raise type(error)(str(error).replace(plan.PARTLY_RESTORED_MESSAGE, outcome)) from None
        finally:
            if self._has_begun:
                left, has_trained = self._call.settings(), bool(self.progress.step)
                self._call.earlier.end(self._given, self.in_force, left, has_trained)

    def restore(self) -> None:
        call, store = self._call, self._call.store
        if store.manager.latest_checkpoint:
            self._refusal.callback(store.undo_from_here())
            self._refusal.callback(store.abandon_restore)
            self._refusal.callback(call.source.undo_from_here())
            self._refusal.callback(freezing.undo_from_here(call.model))
        try:
            prefix = store.manager.restore_or_initialize(
                on_pipeline_change=call.options.on_pipeline_change
            )
            if store.checkpoint.fit.progress is None:
                call.source.attach(store.checkpoint)
                call.source.begin_run()
            else:
                self._take_up(str(prefix))
        except errors.PipelineChangedError as error:
            advice = "To train the weights anew, load them with tce.warm_start in a new directory."
            raise type(error)(f"{error}\n{advice}") from None
        if not call.is_over(self.progress):
            self.progress.settings = changes.encode(self.in_force)
            self.progress.epochs = int(call.epochs)
            self.progress.phases = list(dict.fromkeys([*self.progress.phases, self._phase]))
        self._announce()

    @property
    def _phase(self) -> tuple[int, str]:
        return int(self._call.epochs), changes.digest(self._given)

    def _take_up(self, prefix: str) -> None:
        call, what = self._call, f"The progress of tce.fit in {prefix}"
        inherited, self.prefix = self.progress.inherited, prefix
        progress = self.progress = Progress.decode(call.store.checkpoint.fit.progress, what)
        recorded = changes.decode(progress.settings, what)
        self._has_record = bool(recorded)
        self._changes = changes.between(recorded, self._meant)
        if any(progress.inherited.get(path, d) != d for path, d in inherited.items()):
            self._other_causes.append(
                "the weights that it started from, which an earlier tce.fit left, have changed"
            )
        self._lift_stop()
        if call.is_over(progress):
            self.in_force = {**self._meant, **recorded}
            self._refuse_another_run()
        self._move_data(what)
        self._set_trainable(unfreeze_only=True)  # Under a strategy, Keras builds before `begin`.

    def _lift_stop(self) -> None:
        """A run goes on once the callback that stopped it has been removed or edited."""
        named, edited = self._call.callbacks.named, self._edited_callbacks
        for name in self.progress.stopped_among or ():
            saved = self.progress.callbacks.get(name, {}).get("built_in", {})
            is_patient = isinstance(named.get(name), tf.keras.callbacks.EarlyStopping)
            still_holds = is_patient and saved.get("wait", 0) >= named[name].patience
            if name not in named or (name in edited and not still_holds):
                self.progress.stopped_among = None
                if is_patient:
                    saved["stopped_epoch"] = 0

    @property
    def _edited_callbacks(self) -> set[str]:
        return {change.key.owner for change in self._changes if change.key.kind == CALLBACK}

    def _refuse_another_run(self) -> None:
        if self._phase in self.progress.phases[:-1]:  # A script is passing its earlier phases.
            self._changes, self._other_causes = [], []
        found = [c.description for c in self._changes if changes.decides_weights(c.key)]
        if found := found + self._other_causes:
            raise errors.MismatchError(
                f"{self.prefix} is of a finished run with other settings: {changes.listed(found)}. "
                "Nothing was restored.\nGive each trial or phase a directory of its own. To train "
                "this run further with the new settings, raise `epochs`."
            )

    def _move_data(self, what: str) -> None:
        source, progress = self._call.source, self.progress
        is_same_kind = progress.source_kind == source.kind
        if is_same_kind:
            records.require_fields(progress.source, source.fields, what)
            move = source.prepare(progress.source)
        else:
            change = Change([f"it was {progress.source_kind}, is {source.kind}"])
            move = Move(lambda: None, change, lambda: source.start_at(progress.epoch))
        move.checked("the training data", self._call.options).seek()
        source.attach(self._call.store.checkpoint)
        self._has_restarted = source.has_restarted or not is_same_kind
        if self._has_restarted:
            progress.batch, progress.has_pass_ended = 0, False

    def _announce(self) -> None:
        call, progress = self._call, self.progress
        if self.prefix is None:
            call.say(f"Starting a new run in {call.store.manager.directory}.")
        elif call.is_over(progress):
            call.say(f"Restored {self.prefix}, at step {progress.step}.")
        else:
            call.say(
                f"Resuming at epoch {progress.epoch + 1}, step {progress.step}, from {self.prefix}."
            )

    def _report_changes(self) -> None:
        edits = [change.description for change in self._changes if change.is_hyperparameter]
        others = [change.description for change in self._changes if not change.is_hyperparameter]
        if edits and not self._call.is_over(self.progress):
            self._call.say(changes.in_effect(edits))
        for change in self._changes:
            if change.key.name == "gradient_accumulation_steps" and self._is_in_window(change):
                others.append(f"{change.description}, so one update mixes two windows")
        if others := others + self._other_causes:
            is_new_data = any(change.key.kind == VALIDATION for change in self._changes)
            has_best = any(
                "best" in state["built_in"] for state in self.progress.callbacks.values()
            )
            logging.warning(
                "The run in %s goes on, but not as it was set up: %s.%s",
                self.prefix,
                changes.listed(others),
                " Callbacks still compare with the best value on the old data."
                * (is_new_data and has_best),
            )

    def _is_in_window(self, change: changes.Edit) -> bool:
        optimizer = settings.parts_of(self._call.model)[1][change.key.owner]
        steps = int(optimizer.variables[0])  # `iterations` counts whole windows.
        return any(steps % int(size or 1) for size in (change.old, change.new))

    def begin(self, first_batch: Callable[[], Batch | None]) -> None:
        """`first_batch` gives a batch to build on, or None if a new run has nothing to train."""
        call = self._call
        with call.logs.opening(self.progress, will_train=not call.is_over(self.progress)):
            if self.prefix is None:
                self._begin_afresh(first_batch)
            else:
                self._resume(self.prefix, first_batch)
        call.callbacks.watch_attributes()

    def _begin_afresh(self, first_batch: Callable[[], Batch | None]) -> None:
        call, model = self._call, self._call.model
        self._has_begun = True
        call.store.attach_losses()
        undo = [call.store.undo_from_here(), call.callbacks.undo_from_here()]
        undo += [call.source.undo_from_here(), freezing.undo_from_here(model)]
        known = _variables_of(call.store)

        def rewind() -> None:
            for action in reversed(undo):  # The earliest values win.
                action()
            if late := _variables_of(call.store).keys() - known.keys():
                logging.warning(
                    "The last call ended before its first save, and what it did to %d variables "
                    "cannot be taken back, since its first step made them. Make the model anew.",
                    len(late),
                )

        call.earlier.undo = rewind
        call.callbacks.begin_training()
        if (batch := first_batch()) is not None:
            tracing.build_without_a_step(model, batch)
            self._record_new_layers()
            call.store.attach_losses()
            if len(made := _variables_of(call.store)) > len(known):
                undo.append(call.store.undo_from_here())
                known = made

    def _resume(self, prefix: str, first_batch: Callable[[], Batch | None]) -> None:
        """Calls the hooks that the callbacks expect, and takes back what they had done before."""
        call, progress, model = self._call, self.progress, self._call.model
        callbacks, store = call.callbacks, call.store
        new = (callbacks.named.keys() - progress.callbacks.keys()) | self._edited_callbacks
        new -= callbacks.of_class(tf.keras.callbacks.ProgbarLogger).keys()
        epoch = progress.epoch if progress.is_in_epoch else None
        undo = store.undo_from_here()
        callbacks.begin_training(new, epoch)
        self._set_trainable(unfreeze_only=True)  # The optimizer had slots for those frozen later.
        batch = first_batch()
        if model.run_eagerly and (progress.is_in_epoch or not model.built):
            tracing.train_step(model)(batch)  # Only a real step can build its metrics.
            store.read_again(prefix)
        else:
            tracing.build_without_a_step(model, batch)
        undo()
        self._record_new_layers()
        if (held := store.attach_losses()) and not self._has_record:
            logging.warning("%s is of release 0.2, which did not save %s.", prefix, text.some(held))
        self._refusal.pop_all()
        self._has_begun = True
        self._set_trainable(unfreeze_only=False)
        settings.assign(model, {change.key: change.new for change in self._changes})
        self._begin_new_callbacks([c for name, c in callbacks.named.items() if name in new], epoch)
        callbacks.restore(progress.callbacks)
        callbacks.leave_out_of_timing(progress.batch)
        self._restore_running_values()
        self._report_changes()
        if store.check and self._has_restarted:
            store.check.forget()
        elif store.check:
            causes = [change.description for change in self._changes] + self._other_causes
            store.check.after_restore(prefix, progress.step, causes)

    def _record_new_layers(self) -> None:
        """Whether those that the build has made are trainable, to tell a later edit from that."""
        now = settings.of_model(self._call.model)
        flags = {key: value for key, value in now.items() if key.name == "trainable"}
        self.in_force = {**flags, **self.in_force}
        if not self._call.is_over(self.progress):
            self.progress.settings = changes.encode(self.in_force)

    def _begin_new_callbacks(
        self, new: list[tf.keras.callbacks.Callback], epoch: int | None
    ) -> None:
        """What they do in `on_train_begin` stays, since the saved run has not seen it."""
        for callback in new:
            callback.on_train_begin({})
        if new and epoch is not None:
            undo = self._call.store.undo_from_here()
            for callback in new:
                callback.on_epoch_begin(epoch, {})
            undo()

    def _restore_running_values(self) -> None:
        model, progress = self._call.model, self.progress
        is_whole = running.restore(model, progress.is_in_epoch, progress.running_values)
        if self._has_restarted:
            model.reset_metrics()
        elif progress.is_in_epoch and not is_whole:
            logging.warning(
                "The metrics or the replicas have changed, so the logs of epoch %d cover only the "
                "steps from here on.",
                progress.epoch + 1,
            )

    def trainable_flags(self) -> freezing.Flags:
        """Those of the layers that the run itself has frozen or unfrozen."""
        return dict(
            freezing.of_model(self._call.model).items() - freezing.among(self.in_force).items()
        )

    def _set_trainable(self, *, unfreeze_only: bool) -> None:
        edited = freezing.among({change.key: change.new for change in self._changes})
        flags = {**freezing.among(self._meant), **self.progress.trainable, **edited}
        freezing.assign(
            self._call.model, {p: f for p, f in flags.items() if f or not unfreeze_only}
        )


def _variables_of(store: Store) -> dict[int, compat.Trackable]:
    return {id(node.obj): node.obj for node in store.nodes() if variables.is_variable(node.obj)}
