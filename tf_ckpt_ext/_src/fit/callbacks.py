"""The user's callbacks, under names that last from one process to the next."""

from __future__ import annotations

import collections
import contextlib
import copy
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import tensorflow as tf

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.fit.callback_state import CallbackState
from tf_ckpt_ext._src.objects.settings import Key
from tf_ckpt_ext._src.runtime.interrupts import Action
from tf_ckpt_ext._src.storage import records

_keras = tf.keras.callbacks
_BATCH_HOOKS = ("on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end")
_Observer = Callable[[tf.keras.callbacks.Callback], object]


class _LastLogs(_keras.Callback):  # type: ignore[name-defined]
    """Sees an epoch's logs with what the callbacks before it have added."""

    logs: dict[str, Any]

    def on_epoch_end(self, epoch: int, logs: Mapping[str, Any]) -> None:
        self.logs = dict(logs)


class _Turns(list[tf.keras.callbacks.Callback]):
    """The list that Keras loops over for each hook, so it sees each callback's turn."""

    def __init__(
        self, callbacks: Iterable[tf.keras.callbacks.Callback], model: tf.keras.Model
    ) -> None:
        super().__init__(callbacks)
        self._model = model
        self.before_each: _Observer = _ignore
        self.stopper: tf.keras.callbacks.Callback | None = None

    def __iter__(self) -> Iterator[tf.keras.callbacks.Callback]:
        for callback in super().__iter__():
            self.before_each(callback)
            was_stopped = self._is_stopped()
            yield callback
            if not was_stopped and self._is_stopped():
                self.stopper = callback

    def _is_stopped(self) -> bool:
        return getattr(self._model, "stop_training", False)  # Keras 3's first `fit` makes it.


def _ignore(callback: tf.keras.callbacks.Callback) -> None:
    pass


class Callbacks:
    def __init__(
        self, model: tf.keras.Model, given: Any, verbose: int, epochs: int, steps: int | None
    ) -> None:
        if isinstance(given, _keras.CallbackList):
            given = given.callbacks
        callbacks = tf.nest.flatten(given or [])
        if any(isinstance(callback, _keras.BackupAndRestore) for callback in callbacks):
            raise ValueError(
                "Remove BackupAndRestore from the callbacks. tce.fit does its job, and it would "
                "overwrite the resumed weights with its own, from another step."
            )
        self._last_logs = _LastLogs()
        self.hooks = _keras.CallbackList(
            [*callbacks, self._last_logs],
            add_history=True,
            add_progbar=verbose != 0,
            model=model,
            verbose=verbose,
            epochs=epochs,
            steps=steps,
        )
        self._turns = _Turns(self.hooks.callbacks, model)
        self.hooks.callbacks = self._turns
        to_name = self._turns.copy()
        to_name.remove(self._last_logs)
        self.named = _by_name(to_name)
        self._states = {name: CallbackState(name, c, model) for name, c in self.named.items()}
        self._undirected: list[tf.keras.callbacks.Callback] = []

    def find_by_class(self, cls: type) -> dict[str, Any]:
        return {name: c for name, c in self.named.items() if isinstance(c, cls)}

    @property
    def possible_stoppers(self) -> list[str]:
        """The one that set `stop_training`, or all if something else did."""
        for name, callback in self.named.items():
            if callback is self._turns.stopper:
                return [name]
        return list(self.named)

    @property
    def act_on_batches(self) -> bool:
        """Whether code of the user's runs between two steps."""
        for callback in self.named.values():
            if not all(compat.is_from_keras(getattr(callback, hook)) for hook in _BATCH_HOOKS):
                return True
        return False

    @property
    def has_met_nan(self) -> bool:
        return isinstance(self._turns.stopper, _keras.TerminateOnNaN)

    def begin_training(self, names: Collection[str]) -> None:
        """Calls `on_train_begin` of those named. What they change after that is their state."""
        with self._only(names):
            self.hooks.on_train_begin()
        for name in names:
            self._states[name].watch()

    def begin_epoch(self, epoch: int, names: Collection[str]) -> None:
        with self._only(names):
            self.hooks.on_epoch_begin(epoch)

    @contextlib.contextmanager
    def _only(self, names: Collection[str]) -> Iterator[None]:
        everyone = self._turns.copy()
        self._turns[:] = [callback for name, callback in self.named.items() if name in names]
        yield
        self._turns[:] = everyone

    def leave_out_of_timing(self, steps: int) -> None:
        for logger in self.find_by_class(_keras.ProgbarLogger).values():
            if logger.progbar is not None:
                logger.progbar = compat.ResumedProgbar(logger.progbar, steps)

    def end_step(self, batch: int, logs: Mapping[str, Any]) -> None:
        while self._undirected:  # Only now are the metrics sure to exist.
            compat.set_monitor_op(self._undirected.pop())
        self.hooks.on_train_batch_end(batch, logs)

    def end_epoch(
        self, epoch: int, logs: Mapping[str, Any], before_each: _Observer
    ) -> dict[str, Any]:
        """Returns the logs with what the callbacks have added."""
        self._turns.before_each = before_each
        self.hooks.on_epoch_end(epoch, logs)
        self._turns.before_each = _ignore
        return self._last_logs.logs

    def save(self) -> dict[str, records.Record]:
        return {name: state.save() for name, state in self._states.items()}

    def restore(self, saved: Mapping[str, records.Record], edits: Collection[Key] = ()) -> None:
        """A callback that is new starts afresh, and the state of one that is gone is dropped."""
        for name in self._states.keys() & saved.keys():
            edited = [key.name for key in edits if key.owner == name]
            self._states[name].restore(saved[name], edited)
            if self._states[name].lacks_direction():
                self._undirected.append(self.named[name])

    def undo_from_here(self) -> Action:
        undo = contextlib.ExitStack()
        undo.callback(self.restore, copy.deepcopy(self.save()))
        for state in self._states.values():
            undo.callback(state.undo_attributes_from_here())
        return undo.close

    def forget_validation_scores(self) -> None:
        for state in self._states.values():
            state.forget_validation_scores()


def _by_name(
    callbacks: Iterable[tf.keras.callbacks.Callback],
) -> dict[str, tf.keras.callbacks.Callback]:
    """A name stays when another callback is added or removed, or the run's folder is moved."""
    counts: collections.Counter[str] = collections.Counter()
    named = {}
    for callback in callbacks:
        name = type(callback).__name__
        for setting in ("monitor", "filepath", "filename"):
            if isinstance(value := vars(callback).get(setting), str):
                name += f"/{os.path.basename(value)}"
        counts[name] += 1
        named[f"{name}/{counts[name]}"] = callback
    return named
