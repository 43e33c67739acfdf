"""Finds the captured weights that hold NaN or infinity."""

from __future__ import annotations

import collections
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tf_ckpt_ext._src import compat

_SMALL = 1 << 14  # Elements. Smaller tensors are checked together.


def non_finite(tensors: Sequence[tf.Tensor]) -> list[int]:
    """The positions of the tensors that are not finite throughout."""
    small: dict[np.dtype, dict[int, np.ndarray]] = collections.defaultdict(dict)
    suspects: dict[int, np.ndarray] = {}
    with compat.eagerly_on():
        for position, tensor in enumerate(tensors):
            array = np.asarray(compat.numpy_view(tensor))
            if array.size < _SMALL:
                small[array.dtype][position] = array
            elif _is_inexact(array.dtype) and not np.isfinite(tf.reduce_sum(tensor).numpy()):
                suspects[position] = array  # A sum is one fast pass, but it can also overflow.
    for dtype, arrays in small.items():
        if _is_inexact(dtype) and not np.isfinite(np.concatenate([*arrays.values()], None)).all():
            suspects.update(arrays)
    return sorted(position for position, array in suspects.items() if not np.isfinite(array).all())


def _is_inexact(dtype: np.dtype) -> bool:
    return tf.as_dtype(dtype).is_floating or tf.as_dtype(dtype).is_complex
