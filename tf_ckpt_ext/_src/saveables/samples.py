"""A few elements of a weight, which show a change at a cost that does not grow with its size."""

from __future__ import annotations

import functools
import math

import numpy as np
import tensorflow as tf

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.saveables import capture, variables

ELEMENTS = 16


def local_variable(obj: object) -> tf.Variable | None:
    """Returns the first local copy of a floating variable with elements. None for anything else."""
    variable = variables.first_copy(obj)
    is_plain = type(variable) in variables.PLAIN and variable.dtype.is_floating
    if is_plain and variable.shape.num_elements():
        return variable
    return None


def sample_variable(variable: tf.Variable) -> np.ndarray:
    capture.avoid_copy_on_read(variable)
    return sample_tensor(tf.raw_ops.ReadVariableOp(resource=variable.handle, dtype=variable.dtype))


def sample_tensor(tensor: tf.Tensor) -> np.ndarray:
    indices = _indices(math.prod(compat.shape_tuple(tensor)))
    if tensor.device == capture.host_of(tensor.device) and "localhost" in tensor.device:
        return np.ravel(compat.numpy_view(tensor))[indices].astype(np.float64)
    with tf.device(tensor.device):  # Only the sample leaves the device.
        return tf.gather(tf.reshape(tensor, [-1]), indices).numpy().astype(np.float64)


@functools.lru_cache(maxsize=256)
def _indices(size: int) -> np.ndarray:
    return np.linspace(0, size - 1, ELEMENTS).round().astype(np.int64)
