"""Describes how a program has set up its model and its callbacks."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.objects import changes, children, identity, object_graph, settings
from tf_ckpt_ext._src.objects.settings import (
    CALLBACK,
    LAYER,
    LOSS,
    OPTIMIZER,
    VALIDATION,
    Key,
    Scalar,
    Settings,
)
from tf_ckpt_ext._src.runtime import digests
from tf_ckpt_ext._src.saveables import variables

Keyer = Callable[[str, str, Mapping[str, object], Collection[str]], Settings]


def nodes_under(root: compat.Trackable) -> list[object_graph.Node]:
    """With paths that a build leaves as they are. Legacy Keras renames layers that get weights."""

    def lasting(obj: compat.Trackable) -> dict[str, compat.Trackable]:
        edges = children.children(obj).items()
        return {name: c for name, c in edges if not name.startswith(compat.LEGACY_LAYER_EDGE)}

    return object_graph.walk(root, lasting)


def parts_of(model: tf.keras.Model) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns its layers, parents first, and its optimizers, by path."""
    layers = {}
    optimizers = {}
    for node in nodes_under(model):
        obj = node.obj
        if isinstance(obj, tf.keras.layers.InputLayer | tf.keras.metrics.Metric):
            continue
        if isinstance(obj, compat.AnyLayer):
            layers[node.path] = obj
        elif identity.is_optimizer(obj):
            optimizers[node.path] = obj
    return layers, optimizers


def describe_model(model: tf.keras.Model, keyer: Keyer | None = None) -> Settings:
    keyer = keyer or settings.keyed
    layers, optimizers = parts_of(model)
    automatic = {
        layer.name
        for layer in layers.values()
        if not identity.identify_layer(layer).is_named_by_user
    }
    described: Settings = {}
    for path, layer in layers.items():
        described.update(keyer(LAYER, path, _layer_config(layer), automatic))
    for path, optimizer in optimizers.items():
        described.update(keyer(OPTIMIZER, path, settings.optimizer_config(optimizer), ()))
    given = compat.compile_arguments(model)
    loss = tf.nest.map_structure(_loss, given.get("loss"))
    described.update(
        keyer(LOSS, "", {"loss": loss, "loss_weights": given.get("loss_weights")}, automatic)
    )
    for name, value in vars(model).items():  # A model with its own train step holds its own.
        is_own = name != "loss" and not compat.is_bookkeeping(model, name)
        if is_own and isinstance(value, tf.keras.losses.Loss):
            described[Key(LOSS, "", name)] = _loss(value)
    return described


def describe_callbacks(callbacks: Mapping[str, tf.keras.callbacks.Callback]) -> Settings:
    """Strings are left out, since they are mostly paths, which may hold a time."""
    described: Settings = {}
    for name, callback in callbacks.items():
        values = {
            argument: abs(value) if argument == "min_delta" else value  # Keras flips its sign.
            for argument, value in _arguments(callback).items()
            if argument != "verbose" and (argument == "mode" or not isinstance(value, str))
        }
        if isinstance(callback, tf.keras.callbacks.LambdaCallback):
            values["hooks"] = sorted(hook for hook in vars(callback) if hook.startswith("on_"))
        described.update(settings.keyed(CALLBACK, name, values))
    return described


def assign(model: tf.keras.Model, values: Settings) -> None:
    if values:
        settings.assign_to(parts_of(model)[1], values)


def _layer_config(layer: tf.keras.layers.Layer) -> dict[str, object]:
    config = settings.config_of(layer)
    for name, kind in [("function", "function_type"), ("output_shape", "output_shape_type")]:
        if config.get(kind) == "lambda":  # Legacy Keras gives its code, with its file's name.
            del config[name]
    values = {"class": type(layer).__name__, **settings.without_left_out(config)}
    values.update(dtype=layer.dtype_policy.name, built=layer.built, trainable=layer.trainable)
    if layer.built and layer.trainable:
        own = [name for name, value in vars(layer).items() if variables.is_variable(value)]
        frozen = [name.lstrip("_") for name in own if not vars(layer)[name].trainable]
        values["frozen weights"] = sorted(frozen)
    return values


def _parameters(cls: type) -> dict[str, inspect.Parameter]:
    constructors = [vars(base).get("__init__") for base in reversed(cls.__mro__)]
    signatures = map(inspect.signature, filter(inspect.isfunction, constructors))
    return {name: p for signature in signatures for name, p in signature.parameters.items()}


def _arguments(obj: object) -> dict[str, Any]:
    """Returns the plain attributes that are named after the constructor's arguments."""
    attributes = getattr(obj, "__dict__", {})
    names = [name for name in _parameters(type(obj)) if name in attributes]
    return {n: attributes[n] for n in names if isinstance(attributes[n], Scalar | np.number)}


def _loss(loss: Any) -> str | None:
    """Returns one text for "mse", "mean_squared_error" and MeanSquaredError()."""
    if loss is None:
        return None
    if isinstance(loss, str):
        with contextlib.suppress(ValueError):
            loss = tf.keras.losses.get(loss)
    if isinstance(loss, functools.partial):
        return settings.as_call(_loss(loss.func), loss.keywords.items())
    if isinstance(loss, str) or hasattr(loss, "__name__"):
        return getattr(loss, "__name__", loss)
    defaults = {name: p.default for name, p in _parameters(type(loss)).items()}
    defaults["reduction"] = defaults.get("reduction") or "sum_over_batch_size"
    given = []
    options = settings.without_left_out({**_arguments(loss), **settings.config_of(loss)})
    for name, value in options.items():
        is_default = settings.as_scalar(value) == settings.as_scalar(defaults.get(name))
        if name not in ("fn", "dtype") and not is_default:
            given.append((name, value))
    return settings.as_call(
        getattr(getattr(loss, "fn", None), "__name__", type(loss).__name__), given
    )


def decides_weights(key: Key) -> bool:
    return key.kind not in (CALLBACK, VALIDATION)


def digest(settings: Settings) -> str:
    """Leaves out what is None or False, as an option that Keras adds is by default."""
    kept: Settings = {
        key: value
        for key, value in settings.items()
        if decides_weights(key) and value is not None and value is not False
    }
    return digests.short(changes.encode(kept))
