"""Which layers are trainable. A callback may change that, and no variable holds it."""

from __future__ import annotations

from collections.abc import Mapping

import tensorflow as tf

from tf_ckpt_ext._src.fit import model_settings
from tf_ckpt_ext._src.objects import settings
from tf_ckpt_ext._src.runtime.interrupts import Action

Flags = dict[str, bool]  # By the layer's path.


def read_flags(model: tf.keras.Model) -> Flags:
    return {path: layer.trainable for path, layer in model_settings.parts_of(model)[0].items()}


def as_settings(flags: Flags) -> settings.Settings:
    return {settings.Key(settings.LAYER, path, "trainable"): flag for path, flag in flags.items()}


def flags_in(values: settings.Settings) -> Flags:
    flags = {}
    for (kind, path, name), value in values.items():
        if (kind, name) == (settings.LAYER, "trainable"):
            flags[path] = bool(value)
    return flags


def assign(model: tf.keras.Model, flags: Mapping[str, bool]) -> None:
    before = read_flags(model)  # Setting a layer's flag sets its children's too.
    for path, layer in model_settings.parts_of(model)[0].items():
        flag = flags.get(path, before[path])
        if layer.trainable != flag:
            layer.trainable = flag
    if read_flags(model) != before:
        model.make_train_function(force=True)


def unfreeze(model: tf.keras.Model, flags: Mapping[str, bool]) -> None:
    """Assigns those of the flags that are set."""
    assign(model, {path: flag for path, flag in flags.items() if flag})


def undo_from_here(model: tf.keras.Model) -> Action:
    flags = read_flags(model)
    return lambda: assign(model, flags)
