"""Describes the configuration of Keras's objects, in values that are the same in every process."""

from __future__ import annotations

import contextlib
import re
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from tf_ckpt_ext._src.runtime import digests
from tf_ckpt_ext._src.saveables import variables

Scalar = bool | int | float | str | None
LAYER = "layer"
LOSS = "loss"
OPTIMIZER = "optimizer"
CALLBACK = "callback"
VALIDATION = "validation"
TRAINING = "training"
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


def describe_optimizer(optimizer: object) -> dict[str, Scalar]:
    described = keyed(OPTIMIZER, "", optimizer_config(optimizer))
    return {key.name: value for key, value in described.items()}


def optimizer_config(optimizer: object) -> dict[str, object]:
    return {"class": type(optimizer).__name__, **without_left_out(config_of(optimizer))}


def assign_to(optimizers: Mapping[str, object], values: Settings) -> None:
    """Sets optimizers' numbers again, for those that are variables and have been overwritten."""
    for (kind, path, name), value in values.items():
        if kind == OPTIMIZER and isinstance(value, float):
            holder: Any = getattr(optimizers.get(path), name, None)
            if variables.is_variable(holder):
                holder.assign(value)


def keyed(
    kind: str, owner: str, values: Mapping[str, object], names: Collection[str] = ()
) -> Settings:
    """Gives each option of a nested object a key of its own, so that a new one is no edit."""
    keyed_values = {}
    for name, value in values.items():
        for path, leaf, is_argument in _leaves(str(name), value):
            described = as_scalar(leaf, names)
            if kind == LAYER and is_argument and path not in _DESCRIPTIONS and _has_text(leaf):
                described = HIDDEN + digests.short(str(described))  # It may be a secret.
            keyed_values[Key(kind, owner, path)] = described
    return keyed_values


def _leaves(path: str, value: Any) -> Iterator[tuple[str, object, bool]]:
    """Yields paths with their values, and whether those are arguments and not classes' names."""
    if _is_object(value):
        yield path, value["class_name"], False
        for name, inner in without_left_out(value["config"]).items():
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


def config_of(obj: Any) -> dict[str, object]:
    with contextlib.suppress(Exception), warnings.catch_warnings():  # Many classes have none.
        warnings.simplefilter("ignore")
        return dict(obj.get_config())
    return {}


def without_left_out(config: Mapping[Any, object]) -> dict[str, object]:
    return {name: value for name, value in config.items() if not _LEFT_OUT.fullmatch(str(name))}


def as_call(
    name: object, arguments: Iterable[tuple[object, object]], names: Collection[str] = ()
) -> str:
    listed = sorted(
        f"{as_scalar(key, names)}={as_scalar(value, names)}" for key, value in arguments
    )
    if not listed:
        return str(name)
    return f"{name}({', '.join(listed)})"


def as_scalar(value: Any, automatic_names: Collection[str] = ()) -> Scalar:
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
        kind = value.get("class_name", "")
        config = value.get("config", value)
        if str(kind).startswith("__") and kind != "__tuple__":  # A lambda's code, or an array.
            return str(kind).strip("_")
        if not isinstance(config, Mapping):
            return as_scalar(config, automatic_names)
        shown = config if kind == "__tuple__" else without_left_out(config)
        return as_call(kind, shown.items(), automatic_names)
    if isinstance(value, list | tuple):
        items = ", ".join(str(as_scalar(item, automatic_names)) for item in value)
        if len(value) > _LONGEST_LIST:
            return f"{len(value)} values with digest {digests.short(items)}"
        return f"[{items}]"
    return getattr(value, "__name__", type(value).__name__)
