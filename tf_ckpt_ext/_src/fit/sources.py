"""The kinds of input that `fit` takes."""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.data import cursor, readers
from tf_ckpt_ext._src.data.cursor import END
from tf_ckpt_ext._src.data.resumable import ResumableDataset, reader_of
from tf_ckpt_ext._src.fit import batches, py_dataset
from tf_ckpt_ext._src.fit.batches import Batch, IndexedSource, Reading, Source
from tf_ckpt_ext._src.state import generators, random_state
from tf_ckpt_ext._src.state.positions import Change, Move

LEGACY_ARGUMENTS = ("workers", "use_multiprocessing", "max_queue_size")
_DIGESTED_ROWS = 1024


def of(x: Any, y: object, sample_weight: object, reading: Reading) -> Source:
    if x is not None and compat.are_arrays((x, y, sample_weight)):
        return _Arrays(x, y, sample_weight, reading)
    is_dataset = isinstance(x, ResumableDataset | tf.data.Dataset | compat.DistributedDataset)
    is_iterator = isinstance(x, Iterator)
    if not (is_dataset or is_iterator or callable(x) or py_dataset.is_py_dataset(x)):
        raise ValueError(
            "tce.fit takes arrays, a dataset, a ResumableDataset, a function of the epoch, a "
            f"PyDataset or a generator. It got {type(x).__name__} and y={type(y).__name__}."
        )
    if y is not None or sample_weight is not None:
        raise ValueError(
            f"A {type(x).__name__} gives its own targets and sample weights: leave out `y` and "
            "`sample_weight`."
        )
    if py_dataset.is_py_dataset(x):
        return py_dataset.PyDatasetSource(x, reading)
    return _Generator(x, reading) if is_iterator else _Dataset(x, reading)


class _Dataset(Source):
    kind = "a dataset"

    def __init__(self, data: Any, reading: Reading) -> None:
        super().__init__(reading.class_weight)
        self._data = data if isinstance(data, ResumableDataset) else ResumableDataset(data)
        self._reader = reader_of(self._data)
        if isinstance(self._reader, readers.DatasetPerEpoch) and self._reader.place == (0, 0):
            self._reader.start_at(reading.initial_epoch)
        self._dataset = data if isinstance(data, tf.data.Dataset) else None
        if self._dataset is not None and (count := int(self._dataset.cardinality())) > 0:
            self.length = count

    @property
    def objects(self) -> dict[str, object]:
        return {"data": self._data}

    def next(self) -> Batch:
        return self._reader.next()

    @functools.cached_property
    def _batch_size(self) -> int:
        return -1 if self._dataset is None else int(compat.batch_size_of(self._dataset))

    def replica_rows(self, rows: int, replicas: int) -> int:
        return (
            self._batch_size if self._batch_size >= rows else super().replica_rows(rows, replicas)
        )


class _Arrays(IndexedSource):
    kind = "arrays"
    length: int

    def __init__(self, x: object, y: object, sample_weight: object, reading: Reading) -> None:
        arrays, self._rows, self._batch_size = compat.standardize_arrays(
            x, y, sample_weight, reading.batch_size, reading.steps_per_epoch, reading.class_weight
        )
        self._structure = compat.lists_to_tuples(arrays)
        self._gathers: list[Callable[[tf.Tensor], object]] = [
            compat.row_gatherer(array) for array in tf.nest.flatten(self._structure)
        ]
        self.length, self._shuffle = -(-self._rows // self._batch_size), reading.shuffle
        self._order: np.ndarray | None = None
        sample = self._gather(np.arange(0, self._rows, max(1, self._rows // _DIGESTED_ROWS)))
        identity = {
            "the number of rows": self._rows,
            "batch_size": self._batch_size,
            "the digest of the arrays": cursor.digest(sample),
        }
        # The class weights are in the arrays already.
        super().__init__(dataclasses.replace(reading, class_weight=None), identity)

    def _gather(self, rows: np.ndarray) -> Batch:
        indices = tf.constant(rows)
        return tf.nest.pack_sequence_as(
            self._structure, [gather(indices) for gather in self._gathers]
        )

    def next(self) -> Batch:
        if self._position >= self.length:
            self._pass, self._position, self._order = self._pass + 1, 0, None
            return END
        if self._order is None:
            order = self._permutation(self._rows) if self._shuffle else np.arange(self._rows)
            if self._shuffle == "batch":  # Each batch keeps its rows.
                order = order[np.argsort(order // self._batch_size, kind="stable")]
            self._order = order
        start = self._position * self._batch_size
        batch = self._gather(self._order[start : start + self._batch_size])
        self._position += 1
        return batch


class _Generator(Source):
    """Resumes by running the generator up to where it was."""

    kind = "a generator"
    fields = {"count": int, "digest": str, "states": list}

    def __init__(self, generator: Iterator[object], reading: Reading) -> None:
        super().__init__(reading.class_weight)
        self._generator, self._count = generator, 0
        self._last: Batch = None
        self._first_states: list[Any] = []  # Of the global generators, which it may draw from.

    def next(self) -> Batch:
        if not self._count:
            self._first_states = random_state.states_of(generators.GLOBAL)
        batch = next(self._generator, END)
        if batch is not END:
            batch = self._last = batches.to_tensors(batch)
            self._count += 1
        return batch

    def save(self) -> dict[str, Any]:
        return {
            "count": self._count,
            "digest": cursor.digest(self._last),
            "states": self._first_states,
        }

    def prepare(self, saved: Mapping[str, Any]) -> Move:
        return Move(lambda: self._replay(saved))

    def _replay(self, saved: Mapping[str, Any]) -> Change | None:
        self._count, self._first_states = saved["count"], saved["states"]
        with random_state.preserving(generators.GLOBAL):
            random_state.set_states(generators.GLOBAL, self._first_states)
            last = collections.deque(itertools.islice(self._generator, self._count), 1)
        self._last = batches.to_tensors(last[0]) if last else None
        reason = (
            f"the generator's batch {self._count:,} is another one. A generator must be new, and "
            "give the same batches in each run"
        )
        return None if cursor.digest(self._last) == saved["digest"] else Change([reason])
