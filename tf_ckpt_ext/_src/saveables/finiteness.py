"""Finds the captured weights that hold NaN or infinity."""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tf_ckpt_ext._src import compat

_SMALL = 1 << 14  # Elements. Smaller tensors are checked together.


def non_finite(tensors: Sequence[tf.Tensor]) -> list[int]:
    """Returns the positions of the tensors that are not finite throughout."""
    small: dict[np.dtype, dict[int, np.ndarray]] = collections.defaultdict(dict)
    suspects: dict[int, np.ndarray] = {}
    with compat.eagerly_on():
        for position, tensor in enumerate(tensors):
            if not is_inexact(tensor.dtype):
                continue
            if math.prod(compat.shape_tuple(tensor)) < _SMALL:
                array = np.asarray(compat.numpy_view(tensor))
                small[array.dtype][position] = array
            elif not _has_finite_sum(tensor):
                suspects[position] = compat.numpy_view(tensor)
    for arrays in small.values():
        if not np.isfinite(np.concatenate([*arrays.values()], None)).all():
            suspects.update(arrays)
    return sorted(position for position, array in suspects.items() if not np.isfinite(array).all())


def _has_finite_sum(tensor: tf.Tensor) -> bool:
    """One fast pass, where the tensor is. The sum can also overflow, and float8 has none."""
    if tensor.dtype.size < 2:
        return False
    with tf.device(tensor.device):
        return bool(np.isfinite(tf.reduce_sum(tensor).numpy()))


@functools.cache
def is_inexact(dtype: tf.DType) -> bool:
    return dtype.is_floating or dtype.is_complex
