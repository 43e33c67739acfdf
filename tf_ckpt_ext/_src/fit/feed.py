"""Hands batches to Keras's train function a group at a time, and reads none ahead of that."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.data.cursor import END
from tf_ckpt_ext._src.fit.inputs.batches import Batch, Source
from tf_ckpt_ext._src.random import swapping


class _Iterator:
    def __init__(self, get_next: Callable[[], Batch]) -> None:
        self._get_next = get_next

    def __iter__(self) -> _Iterator:
        return self

    def __next__(self) -> Batch:
        return self._get_next()


class _Queue(_Iterator, tf.distribute.DistributedIterator):
    """Keras runs a group of steps in one graph only if it can read their batches there."""

    def __init__(self, get_next: Callable[[], Batch], spec: object) -> None:
        super().__init__(get_next)
        self._spec = spec
        self._parts = tf.nest.flatten(spec)
        with tf.device("CPU:0"):
            self._queue = tf.queue.FIFOQueue(-1, [part.dtype for part in self._parts])

    def put(self, group: Sequence[Batch]) -> None:
        """An op costs about as much as a small step, so a run of like batches takes only a few."""
        rows = [tf.nest.flatten(batch) for batch in group]
        with tf.device("CPU:0"):
            for _, alike in itertools.groupby(rows, lambda row: list(map(compat.shape_tuple, row))):
                self.put_stacked([tf.raw_ops.Pack(values=c) for c in zip(*alike, strict=True)])

    def put_stacked(self, parts: Sequence[tf.Tensor]) -> None:
        with tf.device("CPU:0"):
            tf.raw_ops.QueueEnqueueManyV2(handle=self._queue.queue_ref, components=parts)

    def get_next_as_optional(self) -> tf.experimental.Optional:
        def take() -> tf.experimental.Optional:
            tensors = tf.nest.flatten(self._queue.dequeue())
            shaped = [
                tf.ensure_shape(t, part.shape) for t, part in zip(tensors, self._parts, strict=True)
            ]
            return tf.experimental.Optional.from_value(tf.nest.pack_sequence_as(self._spec, shaped))

        with tf.device("CPU:0"):
            return tf.cond(
                self._queue.size() > 0, take, lambda: tf.experimental.Optional.empty(self._spec)
            )


class Feed:
    """Holds the batches of the next call of the train function."""

    def __init__(self, model: tf.keras.Model, source: Source, group_size: int) -> None:
        self._model = model
        self._source = source
        self._group_size = group_size
        self._group: collections.deque[Batch] = collections.deque()
        self._iterator = _Iterator(self._next)
        self.count = 0
        self.last_batch: Batch = None  # As the source gave it.

    def next_group_size(self, steps_left: float) -> int:
        """Keras 3 fills its last group past `steps_per_epoch`."""
        return self._group_size if steps_left > 0 else 0

    def fill(self, size: int) -> bool:
        """Reads until it holds `size` batches. Returns False if the source's pass ends first."""
        while self.count < size:
            batch = self._source.next()
            if batch is END:
                return False
            self.last_batch = self._source.with_class_weights(batch)
            self._group.append(self.distributed(self.last_batch))
            self.count += 1
        return True

    def train(self) -> dict[str, Any]:
        """Takes a step on each batch that it holds, and returns the logs."""
        self.count = 0
        with swapping.stateless_draws("train_step"):  # Any call may trace.
            return self._model.train_function(self._iterator)

    def close(self) -> None:
        """Leaves the model as it was compiled."""

    def distributed(self, batch: Batch) -> Batch:
        return _distribute(batch, self._model.distribute_strategy, self._source)

    def _next(self) -> Batch:
        if not self._group:
            raise StopIteration
        return self._group.popleft()


class _QueueFeed(Feed):
    """For groups of steps that run in one graph."""

    def __init__(self, model: tf.keras.Model, source: Source, group_size: int) -> None:
        super().__init__(model, source, group_size)
        self._queue = _Queue(self._next, source.element_spec)
        self._iterator = self._queue

    def fill(self, size: int) -> bool:
        if size and not self.count and (stacked := self._source.next_stacked(size)) is not None:
            self._queue.put_stacked(tf.nest.flatten(stacked))
            self.count = size
            if self.last_batch is None:
                self.last_batch = tf.nest.map_structure(lambda part: part[0], stacked)
        return super().fill(size)

    def train(self) -> dict[str, Any]:
        self._queue.put(self._group)
        self._group.clear()
        return super().train()


class _LegacyFeed(Feed):
    """Legacy Keras reads its input inside the train function, as often as a variable says."""

    def __init__(self, model: tf.keras.Model, source: Source) -> None:
        steps = model.steps_per_execution  # None until the model is compiled.
        super().__init__(model, source, 1 if steps is None else int(compat.host_value(steps)))
        self._spec: object = None  # What the train function has been traced for.

    def next_group_size(self, steps_left: float) -> int:
        return int(min(self._group_size, steps_left))

    def train(self) -> dict[str, Any]:
        if self._model.steps_per_execution.numpy() != len(self._group):
            self._model.steps_per_execution = len(self._group)
        traced = self._spec
        for batch in self._group:
            if self._spec is None:
                self._spec = spec_of(batch)
            else:
                self._spec = tf.nest.map_structure(_common_spec, self._spec, spec_of(batch))
        if traced is not None and traced != self._spec:
            self._model.make_train_function(force=True)
        return super().train()

    def close(self) -> None:
        if self._group_size > 1:
            self._model.steps_per_execution = self._group_size

    @tf.autograph.experimental.do_not_convert
    def _next(self) -> Batch:
        if tf.executing_eagerly():
            return super()._next()
        dtypes = [spec.dtype for spec in _components(self._spec)]
        tensors = iter(tf.py_function(lambda: _components(self._next()), [], dtypes))

        def next_tensor(spec: tf.TensorSpec | None) -> tf.Tensor | None:
            return None if spec is None else tf.ensure_shape(next(tensors), spec.shape)

        return tf.nest.map_structure(next_tensor, self._spec, expand_composites=True)


def make_feed(model: tf.keras.Model, source: Source) -> Feed:
    if compat.LEGACY_KERAS:
        return _LegacyFeed(model, source)
    group_size = int(model.steps_per_execution)
    is_one_graph = not model.run_eagerly and model.distribute_strategy.num_replicas_in_sync == 1
    if group_size > 1 and is_one_graph and source.element_spec is not None:
        return _QueueFeed(model, source, group_size)
    return Feed(model, source, group_size)


def _components(batch: Batch) -> list[Any]:
    """Returns the tensors of a batch, or their specs if it is a batch's spec."""
    return [part for part in tf.nest.flatten(batch, expand_composites=True) if part is not None]


def spec_of(batch: Batch) -> object:
    return tf.nest.map_structure(lambda x: None if x is None else tf.type_spec_from_value(x), batch)


def _common_spec(first: Any, second: Any) -> tf.TypeSpec | None:
    if first == second:
        return first
    return first.most_specific_common_supertype([second])


def _distribute(batch: Batch, strategy: tf.distribute.Strategy, source: Source) -> Batch:
    """Shares a batch among the replicas, as `experimental_distribute_dataset` would."""
    replicas = strategy.num_replicas_in_sync
    if replicas == 1:
        return batch
    first_part = next(part for part in tf.nest.flatten(batch) if part is not None)
    if isinstance(first_part, tf.distribute.DistributedValues):
        return batch
    share, extra = divmod(source.replica_rows(first_part.shape[0], replicas), replicas)
    sizes = [share + 1] * extra + [share] * (replicas - extra)
    bounds = list(itertools.accumulate(sizes, initial=0))

    def rows_for(context: tf.distribute.experimental.ValueContext) -> Batch:
        start, stop = bounds[context.replica_id_in_sync_group :][:2]
        return tf.nest.map_structure(lambda x: None if x is None else x[start:stop], batch)

    return strategy.experimental_distribute_values_from_function(rows_for)
