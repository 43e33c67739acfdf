"""What the rows and the columns of a weight stand for, which a resize has to respect."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.runtime import walk
from tf_ckpt_ext._src.saveables import variables

RowMapping = tuple[np.ndarray, np.ndarray]  # Rows of the live weight, and the stored row for each.


class Axes(NamedTuple):
    rows: RowMapping | None = None  # If they follow their words.
    gates: int = 1  # How many blocks its last axis has.
    joined_by: str = ""  # The layer that has put its inputs together from several axes or tensors.


def describe_resized(
    objects: Sequence[object], resized: Collection[int]
) -> Iterator[tuple[int, Axes]]:
    """For the weights of the layers among `objects`. Both go by the ids of the weights."""
    for layer in objects:
        if not isinstance(layer, compat.AnyLayer) or not _has_any(layer, resized):
            continue
        cell = getattr(layer, "cell", layer)
        recurrent: Any = getattr(cell, "recurrent_kernel", None)
        if variables.is_variable(recurrent):
            gates = recurrent.shape[-1] // recurrent.shape[-2]
        else:
            gates = 1
        if compat.inbound_nodes(layer):
            joiner = _joiner_before(layer, resized)
        else:
            joiner = _possible_flatten(layer, objects, resized)
        if joiner or gates > 1:
            for weight in layer.weights:
                reads_input = weight is not recurrent and (
                    len(weight.shape) > 1 or not _mixes_features(layer)
                )
                yield id(weight), Axes(None, gates, joiner if reads_input else "")


def _has_any(layer: tf.keras.layers.Layer, weights: Collection[int]) -> bool:
    return any(id(weight) in weights for weight in getattr(layer, "weights", ()))


def _mixes_features(layer: tf.keras.layers.Layer) -> bool:
    return any(len(weight.shape) > 1 for weight in getattr(layer, "weights", ()))


def _joiner_before(layer: tf.keras.layers.Layer, resized: Collection[int]) -> str:
    """Looks back through the layers that leave each feature in its place."""
    for call in _sources(p for own in compat.inbound_nodes(layer) for p in own.parent_nodes):
        operation = compat.operation_of(call)
        kind = type(operation).__name__
        if kind == "Concatenate":  # Its last operand may grow.
            earlier = map(compat.operation_of, _sources(call.parent_nodes[:-1]))
            has_moved = any(_has_any(other, resized) for other in earlier)
        elif kind in ("Flatten", "Reshape"):
            has_moved = _long_axes(call.input_tensors) > _long_axes(call.output_tensors)
        else:
            has_moved = getattr(operation, "merge_mode", None) == "concat"
        if has_moved:
            return operation.name
    return ""


def _possible_flatten(layer: Any, objects: Sequence[Any], resized: Collection[int]) -> str:
    """In a subclass, a Dense may follow any Flatten, unless it fits a layer that grows with it."""
    flattens = [obj for obj in objects if isinstance(obj, compat.keras_class("layers.Flatten"))]
    if not flattens or not isinstance(layer, compat.keras_class("layers.Dense")):
        return ""
    others = []
    for obj in objects:
        if isinstance(obj, compat.keras_class("layers.Dense")) and obj is not layer:
            others.append(obj)
    widths = {other.units for other in others if _has_any(other, resized)}
    if layer.weights[0].shape[0] in widths:
        return ""
    return flattens[0].name


def feeders(layer: tf.keras.layers.Layer) -> list[tf.keras.layers.Layer]:
    """Returns the layers whose features reach `layer` unmixed, in a functional model."""
    parents = (parent for call in compat.inbound_nodes(layer) for parent in call.parent_nodes)
    return list(map(compat.operation_of, _sources(parents)))


def _sources(calls: Iterable[Any]) -> Iterator[Any]:
    return walk.reachable(
        calls, lambda call: () if _mixes_features(compat.operation_of(call)) else call.parent_nodes
    )


def _long_axes(tensors: object) -> int:
    return sum(size != 1 for size in tf.nest.flatten(tensors)[0].shape[1:])
