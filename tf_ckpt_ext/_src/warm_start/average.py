"""The mean of each floating weight over several files, which are read one at a time."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from tf_ckpt_ext._src.restore.plan import Conversion, Item


class Average:
    def __init__(self, count: int) -> None:
        self._count = count
        self._sums: dict[int, np.ndarray] = {}  # By the id of the live weight.

    def add(self, values: Mapping[int, tf.Tensor]) -> None:
        """In double precision, in which the mean of a weight that never changed is that weight."""
        for weight, value in values.items():
            if value.dtype.is_floating:
                total = self._sums.setdefault(weight, np.zeros(value.shape, np.float64))
                total += np.asarray(value, np.float64)

    def ending_in(self, item: Item) -> Item:
        """Makes an item of the last file give the mean."""
        if (total := self._sums.get(id(item.owner))) is None:
            return item

        def mean(last: tf.Tensor) -> tf.Tensor:
            return tf.cast((total + np.asarray(last, np.float64)) / self._count, last.dtype)

        step = Conversion(mean, total.shape, f"the mean of {self._count} files")
        return item._replace(conversions=[*item.conversions, step])
