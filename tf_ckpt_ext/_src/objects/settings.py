"""Describes how a program has set up its run, in values that are the same in every process."""

from __future__ import annotations

import contextlib
import functools
import inspect
import re
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.objects import children, identity, object_graph
from tf_ckpt_ext._src.runtime import digests
from tf_ckpt_ext._src.saveables import variables

Scalar = bool | int | float | str | None
LAYER, LOSS, OPTIMIZER = "layer", "loss", "optimizer"
CALLBACK, VALIDATION, TRAINING = "callback", "validation", "training"
HIDDEN = "digest "  # What stands for a layer's string starts with this.

# Automatic names, unseeded or adapted values, and what is described in its own place.
_LEFT_OUT = re.compile(
    r"name|seed|value|vocabulary.*|idf_weights|(input_|output_)?layers|.*optimizer.*|trainable"
    r"|(build|compile)_config|batch_(input_)?shape|(function_|output_shape_)?module"
)
_LONGEST_LIST = 16
_DESCRIPTIONS = ("class", "dtype", "frozen weights")  # We add these to a layer's arguments.


class Key(NamedTuple):
    kind: str
    owner: str  # A path in the model, or a callback's name.
    name: str


Settings = dict[Key, Scalar]
Keyer = Callable[[str, str, Mapping[str, object], Collection[str]], Settings]


def nodes_under(root: compat.Trackable) -> list[object_graph.Node]:
    """With paths that a build leaves as they are. Legacy Keras renames layers that get weights."""

    def lasting(obj: compat.Trackable) -> dict[str, compat.Trackable]:
        edges = children.children(obj).items()
        return {name: c for name, c in edges if not name.startswith(compat.LEGACY_LAYER_EDGE)}

    return object_graph.walk(root, lasting)


def parts_of(model: tf.keras.Model) -> tuple[dict[str, Any], dict[str, Any]]:
    """Its layers, parents first, and its optimizers, by path."""
    layers, optimizers = {}, {}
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
    keyer = keyer or keyed
    layers, optimizers = parts_of(model)
    automatic = {
        layer.name
        for layer in layers.values()
        if not identity.identify_layer(layer).is_named_by_user
    }
    found: Settings = {}
    for path, layer in layers.items():
        found.update(keyer(LAYER, path, _layer_config(layer), automatic))
    for path, optimizer in optimizers.items():
        found.update(keyer(OPTIMIZER, path, _optimizer_config(optimizer), ()))
    given = compat.compile_arguments(model)
    loss = tf.nest.map_structure(_loss, given.get("loss"))
    found.update(
        keyer(LOSS, "", {"loss": loss, "loss_weights": given.get("loss_weights")}, automatic)
    )
    for name, value in vars(model).items():  # A model with its own train step holds its own.
        is_own = name != "loss" and not compat.is_bookkeeping(model, name)
        if is_own and isinstance(value, tf.keras.losses.Loss):
            found[Key(LOSS, "", name)] = _loss(value)
    return found


def describe_optimizer(optimizer: object) -> dict[str, Scalar]:
    return {
        key.name: value for key, value in keyed(OPTIMIZER, "", _optimizer_config(optimizer)).items()
    }


def _optimizer_config(optimizer: object) -> dict[str, object]:
    return {"class": type(optimizer).__name__, **_without_left_out(_config(optimizer))}


def describe_callbacks(callbacks: Mapping[str, tf.keras.callbacks.Callback]) -> Settings:
    """Strings are left out, since they are mostly paths, which may hold a time."""
    found: Settings = {}
    for name, callback in callbacks.items():
        values = {
            argument: abs(value) if argument == "min_delta" else value  # Keras flips its sign.
            for argument, value in _arguments(callback).items()
            if argument != "verbose" and (argument == "mode" or not isinstance(value, str))
        }
        if isinstance(callback, tf.keras.callbacks.LambdaCallback):
            values["hooks"] = sorted(hook for hook in vars(callback) if hook.startswith("on_"))
        found.update(keyed(CALLBACK, name, values))
    return found


def assign(model: tf.keras.Model, values: Settings) -> None:
    if values:
        assign_to(parts_of(model)[1], values)


def assign_to(optimizers: Mapping[str, object], values: Settings) -> None:
    """Sets optimizers' numbers again, for those that are variables and have been overwritten."""
    for (kind, path, name), value in values.items():
        is_number = kind == OPTIMIZER and isinstance(value, float)
        holder: Any = getattr(optimizers.get(path), name, None) if is_number else None
        if variables.is_variable(holder):
            holder.assign(value)


def keyed(
    kind: str, owner: str, values: Mapping[str, object], names: Collection[str] = ()
) -> Settings:
    """Gives each option of a nested object a key of its own, so that a new one is no edit."""
    found = {}
    for name, value in values.items():
        for path, leaf, is_argument in _leaves(str(name), value):
            described = _plain(leaf, names)
            if kind == LAYER and is_argument and path not in _DESCRIPTIONS and _has_text(leaf):
                described = HIDDEN + digests.short(str(described))  # It may be a secret.
            found[Key(kind, owner, path)] = described
    return found


def keyed_as_in_version_1(
    kind: str, owner: str, values: Mapping[str, object], names: Collection[str]
) -> Settings:
    """That record has one text for each option, and only the length of a long list."""
    found = {Key(kind, owner, str(name)): _plain(value, names) for name, value in values.items()}
    for key, value in found.items():
        if isinstance(value, str):
            found[key] = re.sub(r"(?<=\d values) with digest \w+", "", value)
    return found


def _leaves(path: str, value: Any) -> Iterator[tuple[str, object, bool]]:
    """Yields paths with their values, and whether those are arguments and not classes' names."""
    if _is_object(value):
        yield path, value["class_name"], False
        for name, inner in _without_left_out(value["config"]).items():
            yield from _leaves(f"{path}.{name}", inner)
    elif isinstance(value, list | tuple) and any(map(_is_object, value)):
        yield path, f"{len(value)} values", False
        for position, inner in enumerate(value):
            yield from _leaves(f"{path}[{position}]", inner)
    else:
        yield path, value, True


def _is_object(value: object) -> bool:
    """Whether a value is what Keras makes of an object with a config, such as an initializer."""
    if not (isinstance(value, Mapping) and isinstance(value.get("config"), Mapping)):
        return False
    return not str(value.get("class_name", "__")).startswith("__")


def _has_text(value: object) -> bool:
    if isinstance(value, Mapping):
        return bool(value)
    if isinstance(value, list | tuple):
        return any(map(_has_text, value))
    return isinstance(value, str)


def _layer_config(layer: tf.keras.layers.Layer) -> dict[str, object]:
    config = _config(layer)
    for name, kind in [("function", "function_type"), ("output_shape", "output_shape_type")]:
        if config.get(kind) == "lambda":  # Legacy Keras gives its code, with its file's name.
            del config[name]
    values = {"class": type(layer).__name__, **_without_left_out(config)}
    values.update(dtype=layer.dtype_policy.name, built=layer.built, trainable=layer.trainable)
    if layer.built and layer.trainable:
        own = [name for name, value in vars(layer).items() if variables.is_variable(value)]
        frozen = [name.lstrip("_") for name in own if not vars(layer)[name].trainable]
        values["frozen weights"] = sorted(frozen)
    return values


def _config(obj: Any) -> dict[str, object]:
    with contextlib.suppress(Exception), warnings.catch_warnings():  # Many classes have none.
        warnings.simplefilter("ignore")
        return dict(obj.get_config())
    return {}


def _without_left_out(config: Mapping[Any, object]) -> dict[str, object]:
    return {name: value for name, value in config.items() if not _LEFT_OUT.fullmatch(str(name))}


def _parameters(cls: type) -> dict[str, inspect.Parameter]:
    constructors = [vars(base).get("__init__") for base in reversed(cls.__mro__)]
    signatures = map(inspect.signature, filter(inspect.isfunction, constructors))
    return {name: p for signature in signatures for name, p in signature.parameters.items()}


def _arguments(obj: object) -> dict[str, Any]:
    """The plain attributes that are named after the constructor's arguments."""
    attributes = getattr(obj, "__dict__", {})
    names = [name for name in _parameters(type(obj)) if name in attributes]
    return {n: attributes[n] for n in names if isinstance(attributes[n], Scalar | np.number)}


def _loss(loss: Any) -> str | None:
    """One text for "mse", "mean_squared_error" and MeanSquaredError()."""
    if loss is None:
        return None
    if isinstance(loss, str):
        with contextlib.suppress(ValueError):
            loss = tf.keras.losses.get(loss)
    if isinstance(loss, functools.partial):
        return _call(_loss(loss.func), loss.keywords.items())
    if isinstance(loss, str) or hasattr(loss, "__name__"):
        return getattr(loss, "__name__", loss)
    defaults = {name: p.default for name, p in _parameters(type(loss)).items()}
    defaults["reduction"] = defaults.get("reduction") or "sum_over_batch_size"
    given = [
        (name, value)
        for name, value in _without_left_out({**_arguments(loss), **_config(loss)}).items()
        if name not in ("fn", "dtype") and _plain(value) != _plain(defaults.get(name))
    ]
    return _call(getattr(getattr(loss, "fn", None), "__name__", type(loss).__name__), given)


def _call(
    name: object, arguments: Iterable[tuple[object, object]], names: Collection[str] = ()
) -> str:
    listed = sorted(f"{_plain(key, names)}={_plain(value, names)}" for key, value in arguments)
    return f"{name}({', '.join(listed)})" if listed else str(name)


def _plain(value: Any, automatic_names: Collection[str] = ()) -> Scalar:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float):
        return float(str(np.float32(value)))  # As a variable would hold it.
    if isinstance(value, str):
        name = re.sub(r"_\d+$", "", value) if value in automatic_names else value
        return re.sub(r" at 0x[0-9a-fA-F]+", "", name)
    if isinstance(value, Scalar):
        return value
    if isinstance(value, Mapping):
        kind, config = value.get("class_name", ""), value.get("config", value)
        if str(kind).startswith("__") and kind != "__tuple__":  # A lambda's code, or an array.
            return str(kind).strip("_")
        if not isinstance(config, Mapping):
            return _plain(config, automatic_names)
        shown = config if kind == "__tuple__" else _without_left_out(config)
        return _call(kind, shown.items(), automatic_names)
    if isinstance(value, list | tuple):
        items = ", ".join(str(_plain(item, automatic_names)) for item in value)
        if len(value) > _LONGEST_LIST:
            return f"{len(value)} values with digest {digests.short(items)}"
        return f"[{items}]"
    return getattr(value, "__name__", type(value).__name__)
