"""What one weight is to get, and how stored values are cast and resized on the way."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import tensorflow as tf

from tf_ckpt_ext._src import collect, compat
from tf_ckpt_ext._src.restore import plan as plan_lib
from tf_ckpt_ext._src.restore.plan import Item, Problem
from tf_ckpt_ext._src.state import variables
from tf_ckpt_ext._src.storage import index
from tf_ckpt_ext._src.storage.bundle import TensorRequest

Rows = tuple[np.ndarray, np.ndarray]  # Rows of the live weight, and the stored row for each.


@dataclasses.dataclass
class Load:
    name: str  # As the user knows the weight.
    variable: compat.Trackable
    source: str  # As the user knows what it comes from.
    keys: Sequence[str]
    # If the value is not just the first key's: how it is made, and its shape.
    combine: Callable[..., tf.Tensor] | None = None
    shape: tuple[int, ...] | None = None
    rows: Rows | None = None  # If the rows follow the words of a vocabulary.
    is_step: bool = False  # An optimizer's, whose integer type differs between releases.
    notes: list[str] = dataclasses.field(default_factory=list)


def problem(message: str) -> Problem:
    return Problem(message, (ValueError, AssertionError))


def check(load: Load, entries: Mapping[str, index.Entry], *, cast: bool, resize: bool) -> list[str]:
    """Says what keeps a value from its weight, and notes what will be done to it."""
    stored = entries[load.keys[0]]
    shape, wanted = load.shape or stored.shape, tuple(load.variable.shape)
    dtype, found = tf.as_dtype(load.variable.dtype).base_dtype, []
    skip = f'skip=["{load.name}"]'
    if stored.dtype != dtype:
        can_cast = stored.dtype.is_floating and dtype.is_floating
        load.notes.append(f"cast from {stored.dtype.name} to {dtype.name}")
        if not (cast and can_cast) and not load.is_step:
            found.append(
                f"{load.name} is {stored.dtype.name} in the file and {dtype.name} in the program. "
                f"Pass {'cast=True or ' * can_cast}{skip}."
            )
    if shape != wanted:
        can_resize = len(shape) == len(wanted)
        load.notes.append(f"resized from {shape} to {wanted}")
        if not (resize and can_resize):
            found.append(
                f"{load.name} has shape {shape} in the file and {wanted} in the program. "
                f"Pass {'resize=True or ' * can_resize}{skip}."
            )
    elif load.rows is not None and not resize:
        found.append(
            f"{load.name} was saved with another vocabulary. Pass resize=True, so that its rows "
            f"follow their words, or {skip}."
        )
    if load.rows is not None:
        load.notes.append(f"{len(load.rows[0]):,} rows follow their words")
    return found


def items(load: Load, prefix: str) -> list[Item]:
    """One item for each saveable of the weight: a sharded variable has several."""
    requests = [TensorRequest(key) for key in load.keys]
    found = []
    for saveable in collect.of_named(load.variable, load.keys[0]):
        part = saveable.specs[0].slice_spec
        is_as_stored = not (load.notes or load.combine or part)
        convert = None if is_as_stored else functools.partial(_convert, load, prefix, part)
        found.append(Item(saveable, requests, load.variable, convert))
    return found


def _convert(
    load: Load, prefix: str, slice_spec: str, tensors: Sequence[tf.Tensor]
) -> list[tf.Tensor]:
    stored = load.combine(*tensors) if load.combine else tensors[0]
    value = tf.cast(stored, tf.as_dtype(load.variable.dtype).base_dtype)
    if value.dtype != stored.dtype and value.dtype.is_floating:
        overflows = tf.math.is_inf(tf.cast(value, tf.float64)) & tf.math.is_finite(
            tf.cast(stored, tf.float64)
        )
        if tf.reduce_any(overflows):
            message = f"{load.name} has values that overflow {value.dtype.name}."
            raise plan_lib.mismatch(
                [problem(message)], f"{prefix} cannot be cast. Nothing was loaded."
            )
    if load.rows is not None or tuple(value.shape) != tuple(load.variable.shape):
        result = np.array(tf.convert_to_tensor(variables.unwrapped(load.variable)))
        overlap = [slice(min(sizes)) for sizes in zip(value.shape, result.shape, strict=True)]
        live_rows, stored_rows = load.rows or (overlap[0], overlap[0])
        result[(live_rows, *overlap[1:])] = value.numpy()[(stored_rows, *overlap[1:])]
        value = tf.constant(result)
    return [value[index.parse_slice(slice_spec)[1]] if slice_spec else value]
