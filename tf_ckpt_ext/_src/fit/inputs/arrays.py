"""Arrays as a source of batches, and their digest."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.fit import legacy
from tf_ckpt_ext._src.fit.inputs.batches import Batch, IndexedSource, Reading
from tf_ckpt_ext._src.runtime import digests

_CHUNK_BYTES = 4 << 20


class Rows:
    """Nested arrays, converted as `model.fit` converts them."""

    def __init__(self, arrays: object, count: int) -> None:
        self.count = count
        self._structure = compat.lists_to_tuples(arrays)
        self._gathers = list(map(compat.row_gatherer, tf.nest.flatten(self._structure)))

    def gather(self, rows: np.ndarray) -> Batch:
        indices = tf.constant(rows)
        return tf.nest.pack_sequence_as(self._structure, [g(indices) for g in self._gathers])

    def digest(self) -> str:
        """Of every row, a few at a time."""
        digest = hashlib.sha256()
        with tf.device("CPU:0"):
            first = self._parts(0, min(1, self.count))
            row_bytes = sum(np.asarray(part).nbytes for part in first)
            size = max(1, _CHUNK_BYTES // max(1, row_bytes))
            for start in range(0, self.count, size):
                for part in self._parts(start, min(start + size, self.count)):
                    digest.update(digests.fingerprint(part))
        return digest.hexdigest()[:12]

    def _parts(self, start: int, stop: int) -> list[tf.Tensor]:
        parts = tf.nest.flatten(self.gather(np.arange(start, stop)), expand_composites=True)
        return [part for part in parts if part is not None and part.shape.num_elements()]


class ArraySource(IndexedSource):
    kind = "arrays"
    length: int

    def __init__(self, x: object, y: object, sample_weight: object, reading: Reading) -> None:
        arrays, count, self._batch_size = compat.standardize_arrays(
            x, y, sample_weight, reading.batch_size, reading.steps_per_epoch, reading.class_weight
        )
        self._rows = Rows(arrays, count)
        self.length = -(-count // self._batch_size)
        self._shuffle = reading.shuffle
        identity = {
            "the number of rows": count,
            "batch_size": self._batch_size,
            "the digest of all rows": self._rows.digest(),
        }
        first = self._rows.gather(np.arange(min(1, count)))
        if all(isinstance(part, tf.Tensor) for part in tf.nest.flatten(first)):
            rows = None if count % self._batch_size else self._batch_size
            self.element_spec = tf.nest.map_structure(
                lambda part: tf.TensorSpec([rows, *part.shape[1:]], part.dtype), first
            )
        # The class weights are in the arrays already.
        super().__init__(dataclasses.replace(reading, class_weight=None), identity)

    def _comparable_identity(self, saved: Mapping[str, object]) -> Mapping[str, object]:
        return {
            **self._identity,
            **legacy.array_identity(saved, self._rows.count, self._rows.gather),
        }

    def _next_batch(self) -> Batch:
        return self._rows.gather(self._take(1))

    def next_stacked(self, count: int) -> Batch | None:
        if (self._position + count) * self._batch_size > self._rows.count:
            return None
        return self._rows.gather(self._take(count).reshape(count, -1))

    def _take(self, count: int) -> np.ndarray:
        """Returns the rows of the next `count` batches."""
        if self._order is None:
            rows = self._rows.count
            order = self._permutation(rows) if self._shuffle else np.arange(rows)
            if self._shuffle == "batch":  # Each batch keeps its rows.
                order = order[np.argsort(order // self._batch_size, kind="stable")]
            self._order = order
        start = self._position * self._batch_size
        self._position += count
        return self._order[start : start + count * self._batch_size]
