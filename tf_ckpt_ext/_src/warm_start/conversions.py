"""The item that fills one weight, and what is done to its stored value on the way."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tf_ckpt_ext._src import collect, compat, errors
from tf_ckpt_ext._src.restore import plan as plan_lib
from tf_ckpt_ext._src.restore.plan import Conversion, Item, Problem
from tf_ckpt_ext._src.runtime import text
from tf_ckpt_ext._src.saveables import saveables, variables
from tf_ckpt_ext._src.storage import index
from tf_ckpt_ext._src.storage.bundle import Bundle, TensorRequest
from tf_ckpt_ext._src.warm_start.axes import Axes

Shape = tuple[int, ...]
STEP = "optimizer/iterations"  # Its integer type differs between releases of Keras.


class _WholeWeight(saveables.SaveableObject):
    """A weight under the name that the user knows. If it is sharded, each part gets its slice."""

    def restore(
        self, restored_tensors: Sequence[tf.Tensor], restored_shapes: saveables.Shapes
    ) -> None:
        (value,) = restored_tensors
        for part in collect.variable_saveables(self.op, self.name):
            slice_spec = part.specs[0].slice_spec
            part.restore([value[index.parse_slice(slice_spec)[1]] if slice_spec else value], None)


def item_for(
    name: str, variable: compat.Trackable, source: str, keys: Sequence[str], *first: Conversion
) -> Item:
    requests = [TensorRequest(key) for key in keys]
    return Item(_WholeWeight(variable, [], name), requests, variable, first, source)


def mismatch(opening: str, problems: Sequence[str]) -> errors.MismatchError:
    return plan_lib.mismatch(
        list(map(Problem, problems)), opening, types=(ValueError, AssertionError)
    )


def stored_shape(item: Item, bundle: Bundle) -> tuple[int, ...]:
    steps = item.conversions
    if steps:
        return steps[-1].shape
    return bundle.entries[item.requests[0].key].shape


def merging(shape: tuple[int, ...], scale: float) -> Conversion:
    """Adds the product of LoRA's two adapters to their weight."""

    def merge(weight: tf.Tensor, first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
        return weight + tf.cast(scale * tf.matmul(first, second), weight.dtype)

    return Conversion(merge, shape, f"merged with its LoRA adapters, at a scale of {scale:g}")


def skipping(name: str) -> str:
    return f"skip={text.literal([name])}"


def adapted(
    item: Item, bundle: Bundle, axes: Axes, *, cast: bool, resize: bool
) -> tuple[Item, list[str]]:
    """The item with the conversions that its weight needs, and a problem for each not allowed."""
    name = item.target.name
    variable = item.target.op
    stored = bundle.entries[item.requests[0].key].dtype
    dtype = tf.as_dtype(variable.dtype).base_dtype
    shape = stored_shape(item, bundle)
    wanted = tuple(variable.shape)
    steps = list(item.conversions)
    problems = []
    if stored != dtype:
        can_cast = stored.is_floating and dtype.is_floating
        apply = functools.partial(_cast, name, bundle.prefix, dtype)
        steps.append(Conversion(apply, shape, f"cast from {stored.name} to {dtype.name}"))
        if not (cast and can_cast) and name != STEP:
            problems.append(
                f"{name} is {stored.name} in the file and {dtype.name} in the program. "
                f"Pass {'cast=True or ' if can_cast else ''}{skipping(name)}."
            )
    if shape != wanted or axes.rows is not None:
        apply = functools.partial(_resize, variable, axes)
        steps.append(Conversion(apply, wanted, _resize_note(shape, wanted, axes)))
        problems += _resize_problems(name, shape, wanted, axes, resize=resize)
    return item._replace(conversions=steps), problems


def _resize_note(shape: Shape, wanted: Shape, axes: Axes) -> str:
    notes = []
    if shape != wanted:
        manner = ", gate by gate" if axes.gates > 1 else ""
        notes.append(f"resized from {shape} to {wanted}{manner}")
    if axes.rows is not None:
        notes.append(f"{len(axes.rows[0]):,} rows follow their words")
    return "; ".join(notes)


def _resize_problems(
    name: str, shape: Shape, wanted: Shape, axes: Axes, *, resize: bool
) -> list[str]:
    shapes = f"{name} has shape {shape} in the file and {wanted} in the program."
    if len(shape) != len(wanted) or shape[-1] % axes.gates:
        return [f"{shapes} Pass {skipping(name)}."]
    if axes.joined_by and shape[-2:][0] != wanted[-2:][0]:
        cause = f"Its rows come from {axes.joined_by}, so they change their meaning."
        return [f"{shapes} {cause} Pass {skipping(name)}."]
    if resize:
        return []
    if shape != wanted:
        return [f"{shapes} Pass resize=True or {skipping(name)}."]
    return [
        f"{name} was saved with another vocabulary. Pass resize=True, so that its rows follow "
        f"their words, or {skipping(name)}."
    ]


def _cast(name: str, prefix: str, dtype: tf.DType, stored: tf.Tensor) -> tf.Tensor:
    value = tf.cast(stored, dtype)
    if dtype.is_floating:
        before = tf.cast(stored, tf.float64)
        after = tf.cast(value, tf.float64)
        if tf.reduce_any(tf.math.is_finite(before) & tf.math.is_inf(after)):
            problem = f"{name} has values that overflow {dtype.name}."
            raise mismatch(f"{prefix} cannot be cast. Nothing was loaded.", [problem])
    return value


def _resize(variable: compat.Trackable, axes: Axes, stored: tf.Tensor) -> tf.Tensor:
    result = np.array(tf.convert_to_tensor(variables.unwrapped(variable)))
    new_gates = np.split(result, axes.gates, -1)  # These are views.
    old_gates = np.split(stored.numpy(), axes.gates, -1)
    for new, old in zip(new_gates, old_gates, strict=True):
        overlap = [slice(min(sizes)) for sizes in zip(old.shape, new.shape, strict=True)]
        live_rows, stored_rows = axes.rows or (overlap[0], overlap[0])
        new[(live_rows, *overlap[1:])] = old[(stored_rows, *overlap[1:])]
    return tf.constant(result)
