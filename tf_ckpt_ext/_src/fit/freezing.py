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


def flags_in(values: settings.Settings) -> Flags:
    keys = [key for key in values if (key.kind, key.name) == (settings.LAYER, "trainable")]
    return {key.owner: bool(values[key]) for key in keys}


def assign(model: tf.keras.Model, flags: Mapping[str, bool]) -> None:
    layers = model_settings.parts_of(model)[0]
    # All are read first, since setting a layer's flag sets its children's.
    wanted = [(layer, flags.get(path, layer.trainable)) for path, layer in layers.items()]
    if any(layer.trainable != flag for layer, flag in wanted):
        for layer, flag in wanted:
            if layer.trainable != flag:
                layer.trainable = flag
        model.make_train_function(force=True)


def undo_from_here(model: tf.keras.Model) -> Action:
    flags = read_flags(model)
    return lambda: assign(model, flags)
