"""Evaluates saveables and variables, each once, on the caller's thread."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence

import tensorflow as tf
from absl import logging

from tf_ckpt_ext._src import compat, errors
from tf_ckpt_ext._src.saveables import saveables as saveables_lib
from tf_ckpt_ext._src.storage.writing import Value

# TensorFlow compiles an op anew for each number of inputs, so only full batches are read at once.
_VARIABLES_PER_OP = 128
_COPY_WORTH_AVOIDING = 1 << 16  # Elements.


@functools.cache
def host_of(device: str) -> str:
    """Returns the CPU of the task that has `device`."""
    if not device:
        return ""
    return compat.host_of(device)


def capture(saveables: Sequence[compat.SaveableObject], *, detach: bool = False) -> list[Value]:
    """Returns the values to write, in host memory, with the records that describe pipelines.

    With `detach`, no later change to the live objects can reach them.
    """
    plain = [s for s in saveables if type(s) is saveables_lib.VariableSaveable]
    values = variable_values([s.name for s in plain], read_variables([s.op for s in plain]))
    for saveable in saveables:
        if type(saveable) is saveables_lib.VariableSaveable:
            continue
        for spec in saveable.specs:
            tensor = evaluate(spec)
            if tensor is None:
                logging.warning("%s has no value yet, and is not saved.", spec.name)
                continue
            tensor = on_host(tensor)
            if detach and tensor.dtype != tf.variant:
                with tf.device(tensor.device):  # A DenseHashTable exports the buffers that it uses.
                    tensor = tf.raw_ops.DeepCopy(x=tensor)
            values.append(
                Value(as_text(spec.name), as_text(spec.slice_spec), tensor, tensor.device)
            )
        values += strings(pipeline_records([saveable]))
    return values


def read_variables(variables: Sequence[tf.Variable]) -> list[tf.Tensor]:
    """Reads without a copy: each value shares its buffer, and the next update copies first."""
    handles = list(map(compat.handle, variables))
    groups: dict[tuple[str, int], list[int]] = {}
    for position, variable in enumerate(variables):
        groups.setdefault((handles[position].device, id(variable.dtype)), []).append(position)
        avoid_copy_on_read(variable)
    tensors: list[tf.Tensor] = [None] * len(variables)
    for (device, _), positions in groups.items():
        dtype = variables[positions[0]].dtype
        is_on_host = device == host_of(device)
        for start in range(0, len(positions), _VARIABLES_PER_OP):
            batch = positions[start : start + _VARIABLES_PER_OP]
            if is_on_host and len(batch) == _VARIABLES_PER_OP:
                values = compat.read_variables([handles[position] for position in batch], dtype)
            else:
                values = [
                    on_host(tf.raw_ops.ReadVariableOp(resource=handles[n], dtype=dtype))
                    for n in batch
                ]
            for position, value in zip(batch, values, strict=True):
                tensors[position] = value
    return tensors


def avoid_copy_on_read(variable: tf.Variable) -> None:
    """Sparse updates make each read a copy."""
    dims = compat.dims(variable.shape)
    if dims is None or None in dims or math.prod(dims) >= _COPY_WORTH_AVOIDING:
        tf.raw_ops.DisableCopyOnRead(resource=compat.handle(variable))


def variable_values(keys: Sequence[str], tensors: Sequence[tf.Tensor]) -> list[Value]:
    return [Value(key, "", t, t.device) for key, t in zip(keys, tensors, strict=True)]


def on_host(tensor: tf.Tensor) -> tf.Tensor:
    """Left on an accelerator, the values would double its memory as training moved on."""
    host = host_of(tensor.device)
    if tensor.device == host:
        return tensor
    with tf.device(host):
        return tf.identity(tensor)


def evaluate(spec: compat.SaveSpec) -> tf.Tensor | None:
    """Calls a spec's callable, if it has one."""
    with errors.never_as_end_of_data():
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


def as_text(value: str | tf.Tensor) -> str:
    """A loaded SavedModel's saveables give their names as tensors."""
    if isinstance(value, str):
        return value
    return tf.compat.as_str(tf.get_static_value(value))


def pipeline_records(
    saveables: Sequence[object], session: tf.compat.v1.Session | None = None
) -> dict[str, str]:
    checked = [s for s in saveables if isinstance(s, saveables_lib.CheckedSaveable)]
    return {key: record for s in checked for key, record in s._records(session).items()}


def strings(texts: Mapping[str, str | bytes]) -> list[Value]:
    with compat.eagerly_on():
        tensors = {key: tf.identity(tf.constant(text)) for key, text in texts.items()}
    return [Value(key, "", tensor, tensor.device) for key, tensor in tensors.items()]
