"""What the rows and the columns of a weight stand for, which a resize has to respect."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.runtime import walk
from tf_ckpt_ext._src.saveables import variables

_Dense = compat.keras_class("layers.Dense")
_Flatten = compat.keras_class("layers.Flatten")
RowMapping = tuple[np.ndarray, np.ndarray]  # Rows of the live weight, and the stored row for each.


class Axes(NamedTuple):
    rows: RowMapping | None = None  # If they follow their words.
    gates: int = 1  # How many blocks its last axis has.
    joined_by: str = ""  # The layer that has put its inputs together from several axes or tensors.


def describe_resized(
    objects: Sequence[object], resized: Collection[int]
) -> Iterator[tuple[int, Axes]]:
    """Yields the axes of each weight in a layer that is resized. Weights go by their ids."""
    for layer in objects:
        if isinstance(layer, compat.AnyLayer) and _has_any(layer, resized):
            yield from _describe_layer(layer, objects, resized)


def _describe_layer(
    layer: tf.keras.layers.Layer, objects: Sequence[object], resized: Collection[int]
) -> Iterator[tuple[int, Axes]]:
    recurrent: Any = getattr(getattr(layer, "cell", layer), "recurrent_kernel", None)
    gates = 1
    if variables.is_variable(recurrent):
        gates = recurrent.shape[-1] // recurrent.shape[-2]
    if compat.inbound_nodes(layer):
        joiner = _joiner_before(layer, resized)
    else:
        joiner = _possible_flatten(layer, objects, resized)
    if not joiner and gates <= 1:
        return
    for weight in layer.weights:
        is_bias = len(weight.shape) <= 1 and _mixes_features(layer)
        if is_bias or weight is recurrent:  # Its rows are not the layer's inputs.
            yield id(weight), Axes(gates=gates)
        else:
            yield id(weight), Axes(gates=gates, joined_by=joiner)


def _has_any(layer: tf.keras.layers.Layer, weights: Collection[int]) -> bool:
    return any(id(weight) in weights for weight in getattr(layer, "weights", ()))


def _mixes_features(layer: tf.keras.layers.Layer) -> bool:
    return any(len(weight.shape) > 1 for weight in getattr(layer, "weights", ()))


def _joiner_before(layer: tf.keras.layers.Layer, resized: Collection[int]) -> str:
    """Looks back through the layers that leave each feature in its place."""
    for call in _unmixed_sources(calls_before(layer)):
        operation = compat.operation_of(call)
        kind = type(operation).__name__
        if kind == "Concatenate":  # Its last operand may grow.
            earlier = _unmixed_sources(call.parent_nodes[:-1])
            has_moved = any(_has_any(compat.operation_of(other), resized) for other in earlier)
        elif kind in ("Flatten", "Reshape"):
            has_moved = _long_axes(call.input_tensors) > _long_axes(call.output_tensors)
        else:
            has_moved = getattr(operation, "merge_mode", None) == "concat"
        if has_moved:
            return operation.name
    return ""


def _possible_flatten(layer: Any, objects: Sequence[Any], resized: Collection[int]) -> str:
    """In a subclass, a Dense may follow any Flatten, unless it fits a layer that grows with it."""
    flattens = [obj for obj in objects if isinstance(obj, _Flatten)]
    if not flattens or not isinstance(layer, _Dense):
        return ""
    for other in objects:
        is_resized = isinstance(other, _Dense) and _has_any(other, resized)
        if is_resized and other is not layer and other.units == layer.weights[0].shape[0]:
            return ""
    return flattens[0].name


def calls_before(layer: tf.keras.layers.Layer) -> list[Any]:
    """Returns the calls whose outputs a layer takes, in a functional model."""
    calls = []
    for own_call in compat.inbound_nodes(layer):
        calls += own_call.parent_nodes
    return calls


def feeders(layer: tf.keras.layers.Layer) -> list[tf.keras.layers.Layer]:
    """Returns the layers whose features reach `layer` unmixed, in a functional model."""
    return [compat.operation_of(call) for call in _unmixed_sources(calls_before(layer))]


def _unmixed_sources(calls: Iterable[Any]) -> Iterator[Any]:
    """Yields `calls` and those before them, back to the first that mixes its features."""

    def operands(call: Any) -> Sequence[Any]:
        if _mixes_features(compat.operation_of(call)):
            return ()
        return call.parent_nodes

    return walk.reachable(calls, operands)


def _long_axes(tensors: object) -> int:
    return sum(size != 1 for size in tf.nest.flatten(tensors)[0].shape[1:])
