"""The user's callbacks, and their state."""

from __future__ import annotations

import collections
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.runtime import walk, warn
from tf_ckpt_ext._src.state import generators, plain_state, random_state, variables
from tf_ckpt_ext._src.storage import files

_keras = tf.keras.callbacks
CallbackStates = dict[str, dict[str, Any]]  # By the callback's name, and then by its attribute.


class _LastLogs(_keras.Callback):  # type: ignore[name-defined]
    """Sees an epoch's logs with what the callbacks before it have added."""

    logs: dict[str, Any]

    def on_epoch_end(self, epoch: int, logs: Mapping[str, Any] | None = None) -> None:
        self.logs = dict(logs or {})


class Callbacks:
    def __init__(
        self, model: tf.keras.Model, given: Any, verbose: int | str, epochs: int, steps: int | None
    ) -> None:
        given = given.callbacks if isinstance(given, _keras.CallbackList) else given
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
            verbose=1 if verbose == "auto" else verbose,
            epochs=epochs,
            steps=steps,
        )
        self._named = dict(_with_names(c for c in self.hooks.callbacks if c is not self._last_logs))
        self._first_seen: dict[str, dict[str, object]] = {}

    @property
    def names(self) -> list[str]:
        return list(self._named)

    @property
    def appends_to_a_file(self) -> bool:
        return any(logger.append for _, logger in self._csv_loggers())

    def _csv_loggers(self) -> list[tuple[str, tf.keras.callbacks.CSVLogger]]:
        return [(name, c) for name, c in self._named.items() if isinstance(c, _keras.CSVLogger)]

    def begin_training(self, saved: CallbackStates) -> None:
        """Calls `on_train_begin`. A CSVLogger's file is first cut back to what had been saved."""
        appends = {}
        for name, logger in self._csv_loggers():
            if (content := saved.get(name, {}).get("file")) is not None:
                files.write(logger.filename, content)
                appends[logger], logger.append = logger.append, True
        self.hooks.on_train_begin()
        for logger, append in appends.items():
            logger.append = append
        self._first_seen = {name: _fingerprints(c) for name, c in self._named.items()}

    def end_epoch(self, epoch: int, logs: Mapping[str, Any]) -> dict[str, Any]:
        self.hooks.on_epoch_end(epoch, logs)
        return self._last_logs.logs

    def save(self) -> CallbackStates:
        saved: CallbackStates = {}
        for name, callback in self._named.items():
            attributes = vars(callback)
            built_in = {
                n: attributes[n] for n in compat.callback_state(callback) if n in attributes
            }
            saved[name] = {
                "built_in": tf.nest.map_structure(plain, built_in),
                "own": {path: _read(holder) for path, holder in _holders(callback)},
            }
            self._warn_of_changes(name, callback)
        for name, logger in self._csv_loggers():
            saved[name]["file"] = files.read(logger.filename)
        return saved

    def restore(self, saved: CallbackStates) -> None:
        """A callback that is new starts afresh, and the state of one that is gone is dropped."""
        for name in self._named.keys() & saved.keys():
            callback, own = self._named[name], saved[name]["own"]
            for attribute, value in saved[name]["built_in"].items():
                setattr(callback, attribute, value)
            for path, holder in _holders(callback):
                if isinstance(holder, plain_state.State):
                    plain_state.prepare(holder, own.get(path, {}), f"{name}/{path}")()
                elif path in own:
                    holder.assign(own[path])

    def _warn_of_changes(self, name: str, callback: tf.keras.callbacks.Callback) -> None:
        before, now = self._first_seen.get(name, {}), _fingerprints(callback)
        if changed := [attribute for attribute in now if now[attribute] != before.get(attribute)]:
            warn.once(
                callback,
                "The callback %s changes its plain attributes during training, and a resumed run "
                "would start them over: %s. Keep them in a tce.State attribute.",
                type(callback).__name__,
                ", ".join(changed),
            )


def plain(value: object) -> object:
    """A value from Keras's logs, as a State can hold it."""
    return value.numpy() if hasattr(value, "numpy") else value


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


def _holders(callback: tf.keras.callbacks.Callback) -> Iterator[tuple[str, Any]]:
    """A callback's States and variables, each with its path."""
    for name, value in _own_attributes(callback).items():
        if not isinstance(value, set | frozenset):  # Its members have no paths that last.
            yield from walk.find(value, (plain_state.State, *variables.KINDS), name)


def _read(holder: Any) -> object:
    return (
        plain_state.fields_of(holder) if isinstance(holder, plain_state.State) else holder.numpy()
    )


def _own_attributes(callback: tf.keras.callbacks.Callback) -> dict[str, Any]:
    known = compat.callback_attributes(callback)
    return {name: value for name, value in vars(callback).items() if name not in known}


def _fingerprints(callback: tf.keras.callbacks.Callback) -> dict[str, object]:
    return {name: _fingerprint(value) for name, value in _own_attributes(callback).items()}


def _fingerprint(value: Any, depth: int = 0) -> object:
    """Changes when a plain value does. Other objects, such as an open file, are passed over."""
    if isinstance(value, int | float | complex | str | bytes | np.generic):
        return repr(value)
    if isinstance(value, np.ndarray):
        return value.shape, hash(value.flat[:: max(1, value.size // 4096)].tobytes())
    if isinstance(value, generators.KINDS):
        return random_state.states_of([value])
    if isinstance(value, walk.CONTAINERS):
        items = list(walk.members(value))
        return len(items), [_fingerprint(item, depth + 1) for item in items[-64:] if depth < 2]
    return id(value) if isinstance(value, tf.Tensor) else None
