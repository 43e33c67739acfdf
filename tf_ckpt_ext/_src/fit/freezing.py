"""Which layers are trainable. A callback may change that, and no variable holds it."""

from __future__ import annotations

from collections.abc import Mapping

import tensorflow as tf

from tf_ckpt_ext._src.state import settings
from tf_ckpt_ext._src.state.positions import Action

Flags = dict[str, bool]  # By the layer's path.


def of_model(model: tf.keras.Model) -> Flags:
    return {path: layer.trainable for path, layer in settings.parts_of(model)[0].items()}


def among(values: settings.Settings) -> Flags:
    keys = [key for key in values if (key.kind, key.name) == (settings.LAYER, "trainable")]
    return {key.owner: bool(values[key]) for key in keys}


def assign(model: tf.keras.Model, flags: Mapping[str, bool]) -> None:
    layers = settings.parts_of(model)[0]
    # All are read first, since setting a layer's flag sets its children's.
    wanted = [(layer, flags.get(path, layer.trainable)) for path, layer in layers.items()]
    if any(layer.trainable != flag for layer, flag in wanted):
        for layer, flag in wanted:
            if layer.trainable != flag:
                layer.trainable = flag
        model.make_train_function(force=True)


def undo_from_here(model: tf.keras.Model) -> Action:
    flags = of_model(model)
    return lambda: assign(model, flags)
