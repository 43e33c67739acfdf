"""The user's callbacks, and their state."""

from __future__ import annotations

import collections
import contextlib
import copy
import math
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from absl import logging

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.fit import holders
from tf_ckpt_ext._src.fit.attributes import Attributes
from tf_ckpt_ext._src.objects.settings import Key
from tf_ckpt_ext._src.runtime import cluster, text, warn
from tf_ckpt_ext._src.runtime.interrupts import Action
from tf_ckpt_ext._src.storage import records
from tf_ckpt_ext._src.values import plain_state

_keras = tf.keras.callbacks
CallbackStates = dict[str, dict[str, Any]]  # By the callback's name, and then by its attribute.


class _LastLogs(_keras.Callback):  # type: ignore[name-defined]
    """Sees an epoch's logs with what the callbacks before it have added."""

    logs: dict[str, Any]

    def on_epoch_end(self, epoch: int, logs: Mapping[str, Any] | None = None) -> None:
        self.logs = dict(logs or {})


class _Turns(list[tf.keras.callbacks.Callback]):
    """The list that Keras loops over for each hook, so it sees each callback's turn."""

    def __init__(
        self, callbacks: Iterable[tf.keras.callbacks.Callback], model: tf.keras.Model
    ) -> None:
        super().__init__(callbacks)
        self._model = model
        self.left_out: Collection[int] = ()  # By id.
        self.before_each: Callable[[tf.keras.callbacks.Callback], object] | None = None
        self.stopper: tf.keras.callbacks.Callback | None = None

    def __iter__(self) -> Iterator[tf.keras.callbacks.Callback]:
        for callback in super().__iter__():
            if id(callback) not in self.left_out:
                if self.before_each:
                    self.before_each(callback)
                was_stopped = self._is_stopped()
                yield callback
                if not was_stopped and self._is_stopped():
                    self.stopper = callback

    def _is_stopped(self) -> bool:
        return getattr(self._model, "stop_training", False)  # Keras 3's first `fit` makes it.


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
        self._model = model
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
        self.named = dict(_with_names(c for c in self.hooks.callbacks if c is not self._last_logs))
        self.hooks.callbacks = _Turns(self.hooks.callbacks, model)
        self._turns = self.hooks.callbacks
        self._attributes: dict[str, Attributes] = {}
        self._undirected: list[tf.keras.callbacks.Callback] = []

    def find_by_class(self, cls: type) -> dict[str, Any]:
        return {name: c for name, c in self.named.items() if isinstance(c, cls)}

    @property
    def possible_stoppers(self) -> list[str]:
        """The one that set `stop_training`, or all if something else did."""
        known = [name for name, callback in self.named.items() if callback is self._turns.stopper]
        return known or list(self.named)

    @property
    def act_on_batches(self) -> bool:
        """Whether code of the user's runs between two steps."""
        names = [f"on_{kind}batch_{end}" for kind in ("", "train_") for end in ("begin", "end")]
        hooks = [getattr(callback, name) for callback in self.named.values() for name in names]
        return not all(map(compat.is_from_keras, hooks))

    @property
    def has_met_nan(self) -> bool:
        return isinstance(self._turns.stopper, _keras.TerminateOnNaN)

    def begin_training(self, names: Collection[str]) -> None:
        """Calls `on_train_begin` of those named. What they change after that is their state."""
        with self._only(names):
            self.hooks.on_train_begin()
        self._attributes.update(self._watch(names))

    def begin_epoch(self, epoch: int, names: Collection[str]) -> None:
        with self._only(names):
            self.hooks.on_epoch_begin(epoch)

    @contextlib.contextmanager
    def _only(self, names: Collection[str]) -> Iterator[None]:
        self._turns.left_out = {id(c) for name, c in self.named.items() if name not in names}
        yield
        self._turns.left_out = ()

    def _watch(self, names: Iterable[str]) -> dict[str, Attributes]:
        """Keras's own callbacks have their state in known attributes."""
        own = [name for name in names if not compat.is_from_keras(type(self.named[name]))]
        return {
            n: Attributes(self.named[n], compat.callback_attributes(self.named[n])) for n in own
        }

    def leave_out_of_timing(self, steps: int) -> None:
        for logger in self.find_by_class(_keras.ProgbarLogger).values():
            if logger.progbar is not None:
                logger.progbar = compat.ResumedProgbar(logger.progbar, steps)

    def end_step(self, batch: int, logs: Mapping[str, Any]) -> None:
        while self._undirected:  # Only now are the metrics sure to exist.
            compat.set_monitor_op(self._undirected.pop())
        self.hooks.on_train_batch_end(batch, logs)

    def end_epoch(
        self,
        epoch: int,
        logs: Mapping[str, Any],
        before_each: Callable[[tf.keras.callbacks.Callback], object],
    ) -> dict[str, Any]:
        self._turns.before_each = before_each
        self.hooks.on_epoch_end(epoch, logs)
        self._turns.before_each = None
        return self._last_logs.logs

    def save(self) -> CallbackStates:
        saved: CallbackStates = {}
        for name, callback in self.named.items():
            attributes = vars(callback)
            built_in = {
                n: attributes[n] for n in compat.callback_state(callback) if n in attributes
            }
            held = self._holders(callback)
            saved[name] = {
                "built_in": tf.nest.map_structure(plain, built_in),
                "own": {path: holders.read(holder) for path, holder in held.items()},
                "rebound": {
                    path: plain_state.rebound_fields(holder)
                    for path, holder in held.items()
                    if isinstance(holder, plain_state.State)
                },
                "attributes": self._plain_state(name),
            }
        return saved

    def _plain_state(self, name: str) -> records.Record | None:
        if name not in self._attributes:
            return None
        record, refused = self._attributes[name].save()
        if refused:
            warn.once(
                self.named[name],
                "The callback %s changes attributes that cannot be saved: %s. So a resumed run "
                "starts all its plain attributes over. Make those objects in on_train_begin.",
                name.partition("/")[0],
                text.some(refused),
            )
        return record

    def undo_from_here(self) -> Action:
        saved = copy.deepcopy(self.save())
        actions = [attributes.undo_from_here() for attributes in self._watch(self.named).values()]

        def undo() -> None:
            for action in actions:
                action()
            self.restore(saved)

        return undo

    def restore(self, saved: CallbackStates, edits: Collection[Key] = ()) -> None:
        """A callback that is new starts afresh, and the state of one that is gone is dropped."""
        for name in self.named.keys() & saved.keys():
            callback = self.named[name]
            built_in = saved[name]["built_in"]
            _warn_of_lost_best(callback, built_in)
            for attribute, value in built_in.items():
                setattr(callback, attribute, value)
            self._restore_holders(name, saved[name])
            self._restore_attributes(name, saved[name], edits)
            # Keras sets this at an epoch's end, and a save by steps may now come before one.
            saves_by_steps = isinstance(getattr(callback, "save_freq", None), int)
            lacks_direction = vars(callback).get("monitor_op", 1) is None
            if saves_by_steps and lacks_direction and built_in.get("best") is not None:
                self._undirected.append(callback)

    def forget_validation_scores(self) -> None:
        """For new validation data, on which the scores so far say nothing."""
        for callback in self.named.values():
            state = compat.callback_state(callback)
            if "best" in state and callback.monitor.startswith("val_"):
                fresh = {"best": _worst_score(callback), "best_weights": None, "wait": 0}
                vars(callback).update({name: fresh[name] for name in fresh if name in state})

    def _restore_attributes(self, name: str, saved: records.Record, edits: Collection[Key]) -> None:
        if not (saved.get("attributes") and name in self._attributes):
            return
        edited = [key.name for key in edits if key.owner == name]
        if lost := self._attributes[name].restore(saved["attributes"], edited):
            logging.warning(
                "The plain attributes of the callback %s start over, since it has no place for %s.",
                name.partition("/")[0],
                text.some(lost),
            )

    def _restore_holders(self, name: str, state: records.Record) -> None:
        saved = state["own"]
        live = self._holders(self.named[name])
        misfits = []
        for path, holder in live.items():
            if isinstance(holder, plain_state.State):
                rebound = state.get("rebound", {}).get(path, ())
                plain_state.prepare(
                    holder, saved.get(path, {}), f"{name}/{path}", rebound=rebound
                )()
            elif path in saved and holder.numpy().shape == np.shape(saved[path]):
                holder.assign(saved[path])
            else:
                misfits.append(path)
        own = _own_attributes(self.named[name])
        misfits += [path for path in saved if path not in live and own.get(path) is None]
        if misfits:
            logging.warning(
                "Some variables of the callback %s are not restored, since the checkpoint or the "
                "callback lacks them: %s. Make them in its constructor or in on_train_begin.",
                name.partition("/")[0],
                text.some(misfits),
            )

    def _holders(self, callback: tf.keras.callbacks.Callback) -> dict[str, Any]:
        model = self._model
        attributes = {n: v for n, v in _own_attributes(callback).items() if v is not model}
        if not (by_path := holders.find(attributes)):
            return {}
        in_model = holders.find({"model": [model, model.optimizer]})
        saved_with_model = set(map(id, in_model.values()))
        return {path: held for path, held in by_path.items() if id(held) not in saved_with_model}


def plain(value: object) -> object:
    """Returns a value from Keras's logs, as a State can hold it."""
    if hasattr(value, "numpy"):
        return value.numpy()
    return value


def _warn_of_lost_best(callback: tf.keras.callbacks.Callback, saved: Mapping[str, Any]) -> None:
    if not (isinstance(callback, _keras.ModelCheckpoint) and callback.save_best_only):
        return
    pattern = re.sub(r"\{.*?\}|[][]", "*", callback.filepath)
    has_improved = saved.get("best") not in (None, callback.best)
    if has_improved and cluster.is_chief() and not tf.io.gfile.glob(f"{pattern}*"):
        logging.warning(
            "ModelCheckpoint remembers a best %s of %.6g, and its file %s is gone. It writes no "
            "other until that value is beaten, so copy the file here.",
            callback.monitor,
            saved["best"],
            callback.filepath,
        )


def _with_names(
    callbacks: Iterable[tf.keras.callbacks.Callback],
) -> Iterator[tuple[str, tf.keras.callbacks.Callback]]:
    """Names that stay when another callback is added or removed, or the run's folder is moved."""
    counts: collections.Counter[str] = collections.Counter()
    for callback in callbacks:
        settings = [vars(callback).get(name) for name in ("monitor", "filepath", "filename")]
        details = [os.path.basename(value) for value in settings if isinstance(value, str)]
        name = "/".join([type(callback).__name__, *details])
        counts[name] += 1
        yield f"{name}/{counts[name]}", callback


def _own_attributes(callback: tf.keras.callbacks.Callback) -> dict[str, Any]:
    known = compat.callback_attributes(callback)
    return {name: value for name, value in vars(callback).items() if name not in known}


def _worst_score(callback: tf.keras.callbacks.Callback) -> float | None:
    """Keras 3 chooses a direction only at the first score."""
    if callback.monitor_op is None:
        return None
    if callback.monitor_op(0.0, 1e30):
        return math.inf
    return -math.inf
