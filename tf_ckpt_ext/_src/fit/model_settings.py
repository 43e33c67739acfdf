"""Describes how a program has set up its model and its callbacks."""

from __future__ import annotations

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


def weights_by_path(model: tf.keras.Model, root: compat.Trackable) -> dict[str, compat.Trackable]:
    """Returns the model's weights, under the paths that they have in a checkpoint of `root`."""
    weights = set(map(id, model.weights if model.built else ()))
    return {node.path: node.obj for node in object_graph.walk(root) if id(node.obj) in weights}


def own_attributes(model: tf.keras.Model) -> dict[str, object]:
    attributes = vars(model).items()
    return {name: value for name, value in attributes if not compat.is_bookkeeping(model, name)}


def describe_model(model: tf.keras.Model, keyer: Keyer = settings.keyed) -> Settings:
    layers, optimizers = parts_of(model)
    automatic_names = set()
    for layer in layers.values():
        if not identity.identify_layer(layer).is_named_by_user:
            automatic_names.add(layer.name)

    described: Settings = {}
    for path, layer in layers.items():
        described.update(keyer(LAYER, path, _layer_config(layer), automatic_names))
    for path, optimizer in optimizers.items():
        described.update(keyer(OPTIMIZER, path, settings.optimizer_config(optimizer), ()))
    compiled = compat.compile_arguments(model)
    losses = {
        "loss": tf.nest.map_structure(_describe_loss, compiled.get("loss")),
        "loss_weights": compiled.get("loss_weights"),
    }
    described.update(keyer(LOSS, "", losses, automatic_names))
    for name, value in own_attributes(model).items():  # Its own train step may use these.
        if name != "loss" and isinstance(value, tf.keras.losses.Loss):
            described[Key(LOSS, "", name)] = _describe_loss(value)
    return described


def describe_callbacks(callbacks: Mapping[str, tf.keras.callbacks.Callback]) -> Settings:
    described: Settings = {}
    for name, callback in callbacks.items():
        described.update(settings.keyed(CALLBACK, name, _callback_config(callback)))
    return described


def _callback_config(callback: tf.keras.callbacks.Callback) -> dict[str, object]:
    """Strings are left out, since they are mostly paths, which may hold a time."""
    config = {}
    for name, value in _arguments(callback).items():
        if name == "min_delta":  # Keras flips its sign.
            config[name] = abs(value)
        elif name == "mode" or not isinstance(value, str):
            config[name] = value
    config.pop("verbose", None)
    if isinstance(callback, tf.keras.callbacks.LambdaCallback):
        config["hooks"] = sorted(hook for hook in vars(callback) if hook.startswith("on_"))
    return config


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
        frozen = []
        for name, value in vars(layer).items():
            if variables.is_variable(value) and not value.trainable:
                frozen.append(name.lstrip("_"))
        values["frozen weights"] = sorted(frozen)
    return values


def _parameters(cls: type) -> dict[str, inspect.Parameter]:
    """Returns those of a class's constructor, and of the constructors of its bases."""
    parameters: dict[str, inspect.Parameter] = {}
    for base in reversed(cls.__mro__):
        constructor = vars(base).get("__init__")
        if inspect.isfunction(constructor):
            parameters.update(inspect.signature(constructor).parameters)
    return parameters


def _arguments(obj: object) -> dict[str, Any]:
    """Returns the plain attributes that are named after the constructor's arguments."""
    parameters = _parameters(type(obj))
    arguments = {}
    for name, value in getattr(obj, "__dict__", {}).items():
        if name in parameters and isinstance(value, Scalar | np.number):
            arguments[name] = value
    return arguments


def _describe_loss(loss: Any) -> str | None:
    """Returns one text for "mse", "mean_squared_error" and MeanSquaredError()."""
    if loss is None:
        return None
    if isinstance(loss, str):
        try:
            loss = tf.keras.losses.get(loss)
        except ValueError:
            return loss
    if isinstance(loss, functools.partial):
        return settings.as_call(_describe_loss(loss.func), loss.keywords.items())
    if hasattr(loss, "__name__"):
        return loss.__name__
    defaults = {name: parameter.default for name, parameter in _parameters(type(loss)).items()}
    defaults["reduction"] = defaults.get("reduction") or "sum_over_batch_size"
    given = []
    options = settings.without_left_out({**_arguments(loss), **settings.config_of(loss)})
    for name, value in options.items():
        is_default = settings.as_scalar(value) == settings.as_scalar(defaults.get(name))
        if name not in ("fn", "dtype") and not is_default:
            given.append((name, value))
    function = getattr(loss, "fn", None)
    return settings.as_call(getattr(function, "__name__", type(loss).__name__), given)


def decides_weights(key: Key) -> bool:
    return key.kind not in (CALLBACK, VALIDATION)


def digest(values: Settings) -> str:
    """Leaves out what is None or False, as an option that Keras adds is by default."""
    kept: Settings = {}
    for key, value in values.items():
        if decides_weights(key) and value is not None and value is not False:
            kept[key] = value
    return digests.short(changes.encode(kept))
