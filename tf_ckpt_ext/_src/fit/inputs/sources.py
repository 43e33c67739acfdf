"""The kinds of input that `fit` takes."""

from __future__ import annotations

import concurrent.futures
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any

import tensorflow as tf
from absl import logging

from tf_ckpt_ext._src import compat, errors
from tf_ckpt_ext._src.data.cursor import END
from tf_ckpt_ext._src.data.resumable import ResumableDataset, reader_of
from tf_ckpt_ext._src.fit.inputs import arrays, batches, py_dataset
from tf_ckpt_ext._src.fit.inputs.batches import Batch, Reading, Source
from tf_ckpt_ext._src.fit.inputs.read_ahead import ReadAhead
from tf_ckpt_ext._src.runtime import digests
from tf_ckpt_ext._src.runtime.interrupts import Action
from tf_ckpt_ext._src.saveables.positions import PipelineDiff, SeekPlan
from tf_ckpt_ext._src.values import generators, random_state

LEGACY_ARGUMENTS = ("workers", "use_multiprocessing", "max_queue_size")


def make_source(x: Any, y: object, sample_weight: object, reading: Reading) -> Source:
    if x is not None and compat.are_arrays((x, y, sample_weight)):
        return arrays.ArraySource(x, y, sample_weight, reading)
    source_class = _source_class(x, y)
    if y is not None or sample_weight is not None:
        raise ValueError(
            f"A {type(x).__name__} gives its own targets and sample weights: leave out `y` and "
            "`sample_weight`."
        )
    return source_class(x, reading)


def _source_class(x: object, y: object) -> Callable[[Any, Reading], Source]:
    if py_dataset.is_py_dataset(x):
        return py_dataset.PyDatasetSource
    if isinstance(x, ResumableDataset | tf.data.Dataset | compat.DistributedDataset):
        return _Dataset
    if isinstance(x, Iterator):
        return _Generator
    if isinstance(x, Iterable) and not isinstance(x, str | bytes | list | tuple | Mapping):
        return _Iterable
    if callable(x):
        return _Dataset
    raise ValueError(
        "tce.fit takes arrays, a dataset, a ResumableDataset, a function of the epoch, a "
        f"PyDataset or an iterable of batches. It got {type(x).__name__} and "
        f"y={type(y).__name__}."
    )


class _Dataset(Source):
    kind = "a dataset"
    is_in_checkpoint = True

    def __init__(self, data: Any, reading: Reading) -> None:
        super().__init__(reading.class_weight)
        self._is_ours = not isinstance(data, ResumableDataset)
        self._data = ResumableDataset(data) if self._is_ours else data
        self._reader = reader_of(self._data)
        self._restarts = self._reader.restarts
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "tf-ckpt-read-ahead")
        self._looking: concurrent.futures.Future[None] | None = None
        if self._reader.place == (0, 0):
            self._reader.takes_one_stream = True
            self.start_at(reading.initial_epoch)
        self._dataset: tf.data.Dataset | None = None
        self._is_dense = False
        if isinstance(data, tf.data.Dataset):
            self._inspect(data, reading)

    def _inspect(self, dataset: tf.data.Dataset, reading: Reading) -> None:
        """Notes what a plain dataset tells of its batches before they are read."""
        self._dataset = dataset
        if (count := int(dataset.cardinality())) > 0:
            self.length = count
        specs = tf.nest.flatten(dataset.element_spec)
        self._is_dense = all(type(spec) is tf.TensorSpec for spec in specs)
        if self._is_dense and not reading.class_weight:
            self.element_spec = dataset.element_spec

    def attach(self, checkpoint: tf.train.Checkpoint) -> None:
        checkpoint.data = self._data

    @property
    def has_restarted(self) -> bool:  # type: ignore[override]
        return self._reader.restarts > self._restarts

    def start_at(self, epoch: int) -> None:
        self._reader.start_at(epoch)

    def undo_from_here(self) -> Action:
        if self._is_ours:  # The next call has a ResumableDataset of its own.
            return functools.partial(self._reader.epochs.reset_variables, with_generators=True)
        return self._reader.undo_from_here()

    def start_next(self, count: int) -> None:
        if count > 1 and self._is_dense:  # For one batch, a thread costs more than it gains.
            self._looking = self._thread.submit(self._reader.look_ahead, count)

    def settle(self) -> None:
        looking = self._looking
        self._looking = None
        if looking:
            looking.result()

    def close(self) -> None:
        self._thread.shutdown()

    def next(self) -> Batch:
        batch = self._reader.next()
        if self._is_dense:
            return batch
        return tf.nest.map_structure(_none_if_optional, batch)

    @functools.cached_property
    def _batch_size(self) -> int:
        if self._dataset is None:
            return -1
        return int(compat.batch_size_of(self._dataset))

    def replica_rows(self, rows: int, replicas: int) -> int:
        if self._batch_size >= rows:
            return self._batch_size
        return super().replica_rows(rows, replicas)


def _none_if_optional(part: object) -> object:
    """That is how a dataset gives Keras an input that is left out."""
    if isinstance(part, tf.experimental.Optional):
        return None
    return part


class _Generator(Source):
    """Resumes by running the generator up to where it was."""

    kind = "a generator"
    finds_changes_late = True
    fields = {"count": int, "digest": str, "states": list}

    def __init__(self, generator: Iterator[object], reading: Reading) -> None:
        super().__init__(reading.class_weight)
        self._generator = generator
        self._count = 0
        self.past = reading.past  # True once it has been read.
        self._last: Batch = None
        self._first_states: list[Any] = []  # Of the global generators, which it may draw from.
        self._ahead = ReadAhead(generators.GLOBAL)
        self._has_ended = False

    def _load(self) -> object:
        return next(self._generator, None)

    def start_next(self, count: int) -> None:
        self._ahead.start(self._load)

    def settle(self) -> None:
        self._ahead.settle()

    def next(self) -> Batch:
        if not self._count:
            self._first_states = random_state.states_of(generators.GLOBAL)
        batch = self._ahead.take(self._load)
        self._has_ended = batch is END
        if batch is None:
            return END
        self._count += 1
        if batch is not END:
            batch = batches.to_tensors(batch)
            self._last = batch
        return batch

    def begin_run(self) -> None:
        if self.past:
            logging.warning(
                "An earlier call has read from this generator, so a new process would not get the "
                "same batches. Make the generator anew for each call."
            )

    def close(self) -> None:
        self._ahead.close()
        if self._count:
            self.past = True

    def save(self) -> dict[str, Any]:
        return {
            "count": self._count,
            "digest": digests.digest_tensors(self._last),
            "states": self._first_states,
        }

    def prepare(self, saved: Mapping[str, Any]) -> SeekPlan:
        return SeekPlan(lambda: self._replay(saved), restart=self._restart)

    def _replay(self, saved: Mapping[str, Any]) -> PipelineDiff | None:
        self._count = saved["count"]
        self._first_states = saved["states"]
        last = None
        with random_state.preserving(generators.GLOBAL):
            random_state.set_states(generators.GLOBAL, self._first_states)
            for batch in itertools.islice(self._generator, self._count):
                if batch is not END:
                    last = batch
                self._has_ended = batch is END
        self._last = None if last is None else batches.to_tensors(last)
        reason = (
            f"its batch {self._count:,} is another one. A generator must be new, and it or an "
            "iterable must give the same batches in each run"
        )
        is_same = digests.digest_tensors(self._last) == saved["digest"]
        if is_same:
            return None
        return PipelineDiff([reason], can_ignore=True)

    def _restart(self) -> None:
        raise errors.PipelineChangedError(
            "The generator has changed, and cannot go back to its start once that has shown. Pass "
            'on_pipeline_change="ignore" to go on from the same number of batches.'
        )


class _Iterable(_Generator):
    """Such as a Grain dataset. Its passes, each with its END, are read as one generator."""

    kind = "an iterable"

    def __init__(self, data: Iterable[object], reading: Reading) -> None:
        self._data = data
        self.length = len(data) if isinstance(data, Sized) else None
        # Grain gives each pass in one order, so a resume need not read the earlier ones.
        self._repeats = type(data).__module__.startswith("grain.")
        super().__init__(self._passes(), reading)

    def begin_run(self) -> None:
        """Each call starts a pass of its own."""

    def _passes(self) -> Iterator[object]:
        while True:
            yield from self._data
            yield END

    def next(self) -> Batch:
        if self._has_ended and self._repeats:
            self._count = 0
        return super().next()

    def _restart(self) -> None:
        self._generator = self._passes()
        self._count = 0
        self._has_ended = False
        self.has_restarted = True
