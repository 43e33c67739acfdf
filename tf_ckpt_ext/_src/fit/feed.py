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

    def __init__(self, model: tf.keras.Model, source: Source) -> None:
        self._model = model
        self._source = source
        self._group: collections.deque[Batch] = collections.deque()
        self._spec: object = None  # What legacy Keras's train function has been traced for.
        self._iterator = _Iterator(self._next)
        self.count = 0
        self.last_batch: Batch = None  # As the source gave it.
        steps = model.steps_per_execution  # Under legacy Keras, a variable.
        self.group_size = int(compat.host_value(steps) if tf.is_tensor(steps) else steps or 1)
        is_grouped = not compat.LEGACY_KERAS and self.group_size > 1
        is_plain = not model.run_eagerly and model.distribute_strategy.num_replicas_in_sync == 1
        if source.element_spec is not None and is_grouped and is_plain:
            self._iterator = _Queue(self._next, source.element_spec)

    def fill(self, size: int) -> bool:
        """Reads until it holds `size` batches. Returns False if the source's pass ends first."""
        if isinstance(self._iterator, _Queue) and size and not self.count:
            stacked = self._source.next_stacked(size)
            if stacked is not None:
                self._iterator.put_stacked(tf.nest.flatten(stacked))
                self.count = size
                if self.last_batch is None:
                    self.last_batch = tf.nest.map_structure(lambda part: part[0], stacked)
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
        if compat.LEGACY_KERAS:
            self._fit_legacy_function(self._group)
        elif isinstance(self._iterator, _Queue):
            self._iterator.put(self._group)
            self._group.clear()
        self.count = 0
        with swapping.stateless_draws("train_step"):  # Any call may trace.
            return self._model.train_function(self._iterator)

    def close(self) -> None:
        if compat.LEGACY_KERAS and self.group_size > 1:
            self._model.steps_per_execution = self.group_size

    def distributed(self, batch: Batch) -> Batch:
        return _distribute(batch, self._model.distribute_strategy, self._source)

    def _fit_legacy_function(self, group: Sequence[Batch]) -> None:
        if self._model.steps_per_execution.numpy() != len(group):
            self._model.steps_per_execution = len(group)
        traced = self._spec
        for spec in map(spec_of, group):
            if self._spec is None:
                self._spec = spec
            else:
                self._spec = tf.nest.map_structure(_common, self._spec, spec)
        if traced is not None and traced != self._spec:
            self._model.make_train_function(force=True)

    def _next(self) -> Batch:
        if not tf.executing_eagerly():  # Legacy Keras reads its input inside the train function.
            return self._next_in_graph()
        if not self._group:
            raise StopIteration
        return self._group.popleft()

    @tf.autograph.experimental.do_not_convert
    def _next_in_graph(self) -> Batch:
        def components(batch: Batch) -> list[tf.Tensor]:
            return [part for part in tf.nest.flatten(batch, True) if part is not None]

        specs = components(self._spec)
        tensors = tf.py_function(
            lambda: components(self._next()), [], [spec.dtype for spec in specs]
        )
        shaped = (tf.ensure_shape(t, spec.shape) for t, spec in zip(tensors, specs, strict=True))
        flat = [
            None if spec is None else next(shaped) for spec in tf.nest.flatten(self._spec, True)
        ]
        return tf.nest.pack_sequence_as(self._spec, flat, True)


def spec_of(batch: Batch) -> object:
    return tf.nest.map_structure(lambda x: None if x is None else tf.type_spec_from_value(x), batch)


def _common(first: tf.TypeSpec | None, second: tf.TypeSpec | None) -> tf.TypeSpec | None:
    return first if first == second else first.most_specific_common_supertype([second])  # type: ignore[union-attr]


def _distribute(batch: Batch, strategy: tf.distribute.Strategy, source: Source) -> Batch:
    """Shares a batch among the replicas, as `experimental_distribute_dataset` would."""
    replicas = strategy.num_replicas_in_sync
    leaves = []
    if replicas > 1:
        leaves = [leaf for leaf in tf.nest.flatten(batch) if leaf is not None]
    if not leaves or isinstance(leaves[0], tf.distribute.DistributedValues):
        return batch
    share, extra = divmod(source.replica_rows(leaves[0].shape[0], replicas), replicas)
    sizes = [share + 1] * extra + [share] * (replicas - extra)
    bounds = list(itertools.accumulate(sizes, initial=0))

    def rows_for(context: tf.distribute.experimental.ValueContext) -> Batch:
        start, stop = bounds[context.replica_id_in_sync_group :][:2]
        return tf.nest.map_structure(lambda x: None if x is None else x[start:stop], batch)

    return strategy.experimental_distribute_values_from_function(rows_for)
