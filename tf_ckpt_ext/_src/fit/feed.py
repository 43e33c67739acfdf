"""Hands batches to `model.fit` one group at a time, so that nothing is read ahead of training."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Sequence

import tensorflow as tf

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.fit.batches import Batch, Source


class _Iterator:
    """Apart from the feed, which legacy Keras would otherwise take for a generator too."""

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
        self._spec, self._parts = spec, tf.nest.flatten(spec)
        with tf.device("CPU:0"):
            self._queue = tf.queue.FIFOQueue(-1, [part.dtype for part in self._parts])

    def put(self, group: Sequence[Batch]) -> None:
        """An op costs about as much as a small step, so a run of like batches takes only a few."""
        rows = [tf.nest.flatten(batch) for batch in group]
        with tf.device("CPU:0"):
            for _, alike in itertools.groupby(rows, lambda row: list(map(compat.shape_tuple, row))):
                stacked = [tf.raw_ops.Pack(values=column) for column in zip(*alike, strict=True)]
                tf.raw_ops.QueueEnqueueManyV2(handle=self._queue.queue_ref, components=stacked)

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


class Feed(compat.ShardedDataset):
    """To Keras this is a distributed dataset, which it neither rebatches nor prefetches."""

    cardinality = tf.data.INFINITE_CARDINALITY

    def __init__(self, model: tf.keras.Model, sample: Callable[[], Batch], spec: object) -> None:
        """`sample` gives a batch for Keras to build the model on. `spec` fits all, or is None."""
        self._model, self._sample = model, sample
        self._group: collections.deque[Batch] | None = None
        self._spec: object = None  # What legacy Keras's train function has been traced for.
        self._iterator = _Iterator(self._next)
        is_grouped = not compat.LEGACY_KERAS and model.steps_per_execution > 1
        is_plain = not model.run_eagerly and model.distribute_strategy.num_replicas_in_sync == 1
        if spec is not None and is_grouped and is_plain:
            self._iterator = _Queue(self._next, spec)

    def offer(self, group: Sequence[Batch]) -> None:
        """Sets the batches of the next call of the train function."""
        self._group = collections.deque(group)
        if compat.LEGACY_KERAS:
            self._fit_legacy_function(group)
        elif isinstance(self._iterator, _Queue):
            self._iterator.put(group)

    def _fit_legacy_function(self, group: Sequence[Batch]) -> None:
        if self._model.steps_per_execution.numpy() != len(group):
            self._model.steps_per_execution = len(group)
        traced = self._spec
        for spec in map(spec_of, group):
            self._spec = (
                spec if self._spec is None else tf.nest.map_structure(_common, self._spec, spec)
            )
        if traced is not None and traced != self._spec:
            self._model.make_train_function(force=True)

    @property
    def element_spec(self) -> object:
        return self._spec

    def __iter__(self) -> _Iterator:
        return self._iterator

    def _next(self) -> Batch:
        if self._group is None:
            return self._sample()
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


def distribute(batch: Batch, strategy: tf.distribute.Strategy, source: Source) -> Batch:
    """Shares a batch among the replicas, as `experimental_distribute_dataset` would."""
    replicas = strategy.num_replicas_in_sync
    leaves = [leaf for leaf in tf.nest.flatten(batch) if leaf is not None] if replicas > 1 else []
    if not leaves or isinstance(leaves[0], tf.distribute.DistributedValues):
        return batch
    share, extra = divmod(source.replica_rows(leaves[0].shape[0], replicas), replicas)
    bounds = list(itertools.accumulate((share + (n < extra) for n in range(replicas)), initial=0))

    def rows_for(context: tf.distribute.experimental.ValueContext) -> Batch:
        start, stop = bounds[context.replica_id_in_sync_group :][:2]
        return tf.nest.map_structure(lambda x: None if x is None else x[start:stop], batch)

    return strategy.experimental_distribute_values_from_function(rows_for)
