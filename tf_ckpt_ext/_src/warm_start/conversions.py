"""The item that fills one weight, and how its stored value is cast and resized on the way."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tf_ckpt_ext._src import collect, compat, errors
from tf_ckpt_ext._src.restore import plan as plan_lib
from tf_ckpt_ext._src.restore.plan import Conversion, Item, Problem
from tf_ckpt_ext._src.state import saveables, variables
from tf_ckpt_ext._src.storage import index
from tf_ckpt_ext._src.storage.bundle import Bundle, TensorRequest

Rows = tuple[np.ndarray, np.ndarray]  # Rows of the live weight, and the stored row for each.
STEP = "optimizer/iterations"  # Its integer type differs between releases of Keras.


class _WholeWeight(saveables.SaveableObject):
    """A weight under the name that the user knows. If it is sharded, each part gets its slice."""

    def restore(
        self, restored_tensors: Sequence[tf.Tensor], restored_shapes: saveables.Shapes
    ) -> None:
        (value,) = restored_tensors
        for part in collect.of_named(self.op, self.name):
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


def adapted(
    item: Item, bundle: Bundle, rows: Rows | None, *, cast: bool, resize: bool
) -> tuple[Item, list[str]]:
    """The item with the conversions that its weight needs, and a problem for each not allowed."""
    name, variable, entry = item.target.name, item.target.op, bundle.entries[item.requests[0].key]
    steps, problems, skip = list(item.conversions), [], f'skip=["{name}"]'
    shape = steps[-1].shape if steps else entry.shape
    wanted, dtype = tuple(variable.shape), tf.as_dtype(variable.dtype).base_dtype
    if entry.dtype != dtype:
        can_cast = entry.dtype.is_floating and dtype.is_floating
        apply = functools.partial(_cast, name, bundle.prefix, dtype)
        steps.append(Conversion(apply, shape, f"cast from {entry.dtype.name} to {dtype.name}"))
        if not (cast and can_cast) and name != STEP:
            problems.append(
                f"{name} is {entry.dtype.name} in the file and {dtype.name} in the program. "
                f"Pass {'cast=True or ' * can_cast}{skip}."
            )
    notes = []
    if shape != wanted:
        can_resize = len(shape) == len(wanted)
        notes.append(f"resized from {shape} to {wanted}")
        if not (resize and can_resize):
            problems.append(
                f"{name} has shape {shape} in the file and {wanted} in the program. "
                f"Pass {'resize=True or ' * can_resize}{skip}."
            )
    elif rows is not None and not resize:
        problems.append(
            f"{name} was saved with another vocabulary. Pass resize=True, so that its rows "
            f"follow their words, or {skip}."
        )
    if rows is not None:
        notes.append(f"{len(rows[0]):,} rows follow their words")
    if notes:
        steps.append(
            Conversion(functools.partial(_resize, variable, rows), wanted, "; ".join(notes))
        )
    return item._replace(conversions=steps), problems


def _cast(name: str, prefix: str, dtype: tf.DType, stored: tf.Tensor) -> tf.Tensor:
    value = tf.cast(stored, dtype)
    if dtype.is_floating:
        before, after = tf.cast(stored, tf.float64), tf.cast(value, tf.float64)
        if tf.reduce_any(tf.math.is_finite(before) & tf.math.is_inf(after)):
            problem = f"{name} has values that overflow {dtype.name}."
            raise mismatch(f"{prefix} cannot be cast. Nothing was loaded.", [problem])
    return value


def _resize(variable: compat.Trackable, rows: Rows | None, stored: tf.Tensor) -> tf.Tensor:
    result = np.array(tf.convert_to_tensor(variables.unwrapped(variable)))
    overlap = [slice(min(sizes)) for sizes in zip(stored.shape, result.shape, strict=True)]
    live_rows, stored_rows = rows or (overlap[0], overlap[0])
    result[(live_rows, *overlap[1:])] = stored.numpy()[(stored_rows, *overlap[1:])]
    return tf.constant(result)
