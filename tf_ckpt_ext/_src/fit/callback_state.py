"""Saves and restores one callback: Keras's own attributes, variables, States and plain values."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from absl import logging

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.fit import holders
from tf_ckpt_ext._src.fit.attributes import Attributes, values_by_path
from tf_ckpt_ext._src.runtime import cluster, text, warn
from tf_ckpt_ext._src.runtime.interrupts import Action
from tf_ckpt_ext._src.storage import records
from tf_ckpt_ext._src.values import plain_state


class CallbackState:
    def __init__(
        self, name: str, callback: tf.keras.callbacks.Callback, model: tf.keras.Model
    ) -> None:
        self._name = name
        self._class_name = type(callback).__name__
        self._callback = callback
        self._model = model
        self._attributes: Attributes | None = None
        # The attributes of Keras's own are all known, but a schedule may be an object that counts.
        is_scheduler = isinstance(callback, tf.keras.callbacks.LearningRateScheduler)
        self._has_users_state = is_scheduler or not compat.is_from_keras(type(callback))

    def watch(self) -> None:
        """From here on, a plain attribute that changes is state."""
        if self._has_users_state:
            self._attributes = Attributes(self._callback)

    def save(self) -> records.Record:
        own = {}
        rebound = {}
        for path, holder in self._holders().items():
            if isinstance(holder, plain_state.State):
                own[path] = plain_state.fields_of(holder)
                rebound[path] = plain_state.rebound_fields(holder)
            else:
                own[path] = holder.numpy()
        known = compat.callback_state(self._callback)
        built_in = {name: value for name, value in vars(self._callback).items() if name in known}
        return {
            "built_in": plain(built_in),
            "own": own,
            "rebound": rebound,
            "attributes": self._save_attributes(),
        }

    def _save_attributes(self) -> records.Record | None:
        if self._attributes is None:
            return None
        record, refused = self._attributes.save()
        if refused:
            warn.once(
                self._callback,
                "The callback %s changes attributes that cannot be saved: %s. So a resumed run "
                "starts all its plain attributes over. Make those objects in on_train_begin.",
                self._class_name,
                text.some(refused),
            )
        return record

    def undo_attributes_from_here(self) -> Action:
        if not self._has_users_state:
            return lambda: None
        return Attributes(self._callback).undo_from_here()

    def restore(self, saved: records.Record, edited: Collection[str]) -> None:
        """Sets all but the `edited` attributes."""
        _warn_of_lost_best(self._callback, saved["built_in"])
        vars(self._callback).update(saved["built_in"])
        self._restore_holders(saved)
        if not (saved.get("attributes") and self._attributes):
            return
        if lost := self._attributes.restore(saved["attributes"], edited):
            logging.warning(
                "The plain attributes of the callback %s start over, since it has no place for %s.",
                self._class_name,
                text.some(lost),
            )

    def _restore_holders(self, saved: records.Record) -> None:
        values = saved["own"]
        live = self._holders()
        misfits = []
        for path, holder in live.items():
            if isinstance(holder, plain_state.State):
                assign = plain_state.prepare(
                    holder,
                    values.get(path, {}),
                    f"{self._name}/{path}",
                    rebound=saved.get("rebound", {}).get(path, ()),
                )
                assign()
            elif path in values and holder.numpy().shape == np.shape(values[path]):
                holder.assign(values[path])
            else:
                misfits.append(path)
        attributes = values_by_path(self._callback)
        for path in sorted(values.keys() - live.keys()):
            if attributes.get(path) is None:
                misfits.append(path)
        if misfits:
            logging.warning(
                "Some variables of the callback %s are not restored, since the checkpoint or the "
                "callback lacks them: %s. Make them in its constructor or in on_train_begin.",
                self._class_name,
                text.some(misfits),
            )

    def _holders(self) -> dict[str, Any]:
        """Returns the variables and States of the callback and its helpers, but not the model's."""
        attributes = values_by_path(self._callback).items()
        by_path = holders.find({n: value for n, value in attributes if value is not self._model})
        if not by_path:
            return {}
        in_model = holders.find({"model": [self._model, self._model.optimizer]})
        saved_with_model = set(map(id, in_model.values()))
        return {path: held for path, held in by_path.items() if id(held) not in saved_with_model}

    def lacks_direction(self) -> bool:
        """Keras chooses one at an epoch's end, and a save by steps may now come before that."""
        attributes = vars(self._callback)
        saves_by_steps = isinstance(attributes.get("save_freq"), int)
        has_best = attributes.get("best") is not None
        return saves_by_steps and has_best and attributes.get("monitor_op", 1) is None

    def forget_validation_scores(self) -> None:
        """For new validation data, on which the scores so far say nothing."""
        callback = self._callback
        known = compat.callback_state(callback)
        if "best" in known and callback.monitor.startswith("val_"):
            fresh = {"best": _worst_score(callback), "best_weights": None, "wait": 0}
            for name in fresh.keys() & known:
                setattr(callback, name, fresh[name])


def plain(logs: Mapping[str, Any]) -> dict[str, Any]:
    """Returns Keras's logs with NumPy's values for their tensors, as a State can hold them."""

    def convert(value: Any) -> object:
        return value.numpy() if hasattr(value, "numpy") else value

    return tf.nest.map_structure(convert, dict(logs))


def _warn_of_lost_best(callback: tf.keras.callbacks.Callback, saved: Mapping[str, Any]) -> None:
    if not (isinstance(callback, tf.keras.callbacks.ModelCheckpoint) and callback.save_best_only):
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


def _worst_score(callback: tf.keras.callbacks.Callback) -> float | None:
    """Keras 3 chooses a direction only at the first score."""
    if callback.monitor_op is None:
        return None
    if callback.monitor_op(0.0, 1e30):
        return math.inf
    return -math.inf
