"""Evaluates saveables, each spec once, on the caller's thread."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf
from absl import logging

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.state import saveables as saveables_lib
from tf_ckpt_ext._src.storage.writing import Value


@functools.cache
def host_of(device: str) -> str:
    """The CPU of the task that has `device`."""
    return compat.host_of(device) if device else ""


def capture(saveables: Sequence[Any], *, detach: bool = False) -> list[Value]:
    """The values to write, in host memory, with the notes that describe pipelines.

    With `detach`, no later change to the live objects can reach them.
    """
    values = []
    for saveable in saveables:
        is_variable = type(saveable) is saveables_lib.VariableSaveable
        for spec in saveable.specs:
            tensor = spec._tensor() if is_variable else evaluate(spec)
            if tensor is None:
                logging.warning("%s has no value yet, and is not saved.", spec.name)
                continue
            device = tensor.device
            host = host_of(device)
            if device != host:  # An accelerator's memory would double as training moved on.
                with tf.device(host):
                    tensor = tf.identity(tensor)
            if detach and not is_variable and tensor.dtype != tf.variant:
                with tf.device(host):  # A DenseHashTable exports the buffers that it goes on using.
                    tensor = tf.raw_ops.DeepCopy(x=tensor)
            values.append(Value(as_text(spec.name), as_text(spec.slice_spec), tensor, host))
        if not is_variable:
            values += strings(pipeline_notes([saveable]))
    return values


def evaluate(spec: Any) -> tf.Tensor | None:
    """Calls a spec's callable, if it has one."""
    value = spec.tensor
    if value is None:
        return None
    dtype = tf.as_dtype(spec.dtype).base_dtype
    tensor = tf.convert_to_tensor(value, dtype_hint=dtype)
    if tensor.dtype.base_dtype != dtype:
        raise TypeError(
            f"The SaveSpec {spec.name!r} declares dtype {dtype.name} and gave "
            f"{tensor.dtype.name}, so it could not be restored."
        )
    return tensor


def as_text(value: Any) -> str:
    """A loaded SavedModel's saveables give their names as tensors."""
    return value if isinstance(value, str) else tf.compat.as_str(tf.get_static_value(value))


def pipeline_notes(saveables: Sequence[Any], session: Any = None) -> dict[str, str]:
    positions = [s for s in saveables if isinstance(s, saveables_lib.DataPosition)]
    return {p._note_key: note for p in positions if (note := p._note(session))}


def strings(texts: Mapping[str, str | bytes]) -> list[Value]:
    with compat.eager_mode(), tf.device("CPU:0"):
        tensors = {key: tf.identity(tf.constant(text)) for key, text in texts.items()}
    return [Value(key, "", tensor, tensor.device) for key, tensor in tensors.items()]
