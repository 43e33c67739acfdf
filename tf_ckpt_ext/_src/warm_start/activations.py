"""Finds the layers whose activations are not those that a Keras file records."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import tensorflow as tf

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.warm_start.configs import Configs, LayerConfig
from tf_ckpt_ext._src.warm_start.trees import Weight

_ALIASES = {"swish": "silu", "hard_swish": "hard_silu"}


def differences(
    saved: Configs, keras_version: str, model: object, sources: Mapping[Weight, Weight]
) -> list[str]:
    """Returns a sentence for each other activation. `sources` has each loaded weight's source."""
    if saved.root is None:
        return []
    pairs = {id(layer): (config, layer) for config, layer in _weightless_pairs(saved.root, model)}
    for weight, source in sources.items():
        if config := saved.holder_of(source.key):
            pairs[id(weight.parent.obj)] = (config, weight.parent.obj)
    is_keras_2 = keras_version.startswith(("1.", "2."))
    sentences: list[str] = []
    for config, layer in pairs.values():
        sentences += _compare(config, layer, is_keras_2=is_keras_2)
    return sentences


def _weightless_pairs(
    saved: LayerConfig, model: object
) -> Iterator[tuple[LayerConfig, tf.keras.layers.Layer]]:
    """Pairs the Activation layers of two models, for as long as their layers have one order."""
    old = [layer for layer in saved.listed() if layer.class_name != "InputLayer"]
    new = [layer for layer in getattr(model, "layers", ()) if type(layer).__name__ != "InputLayer"]
    for config, layer in zip(old, new, strict=False):
        if config.class_name != type(layer).__name__:
            return
        if config.class_name == "Activation":
            yield config, layer
        yield from _weightless_pairs(config, layer)


def _compare(
    saved: LayerConfig, layer: tf.keras.layers.Layer, *, is_keras_2: bool
) -> Iterator[str]:
    for setting in ("activation", "recurrent_activation"):
        was = saved.innermost().settings.get(setting)
        function = getattr(getattr(layer, "cell", layer), setting, None)
        now = getattr(function, "__name__", None)
        if not (isinstance(was, str) and now and compat.is_from_keras(function)):
            continue  # A function of the user's own cannot be compared.
        if _ALIASES.get(was, was) != _ALIASES.get(now, now):
            yield f"{layer.name} was saved with {setting}={was!r}, and has {now!r}."
        elif was == "hard_sigmoid" and is_keras_2 != compat.is_legacy_layer(layer):
            yield (
                f"{layer.name} has {setting}='hard_sigmoid', whose slope is 1/5 in Keras 2 and 1/6 "
                "in Keras 3, and was saved by the other."
            )
