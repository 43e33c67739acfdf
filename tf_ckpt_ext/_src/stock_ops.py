"""Saves and restores through TensorFlow's own ops, on our completed object graph.

That serves a session, a `tf.function`, DTensors, and objects that have a registered saver.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

import tensorflow as tf

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.data.iterators import iterator_checks, iterator_ops
from tf_ckpt_ext._src.data.iterators.iterator_saveable import IteratorSaveable
from tf_ckpt_ext._src.objects import object_graph, untracked
from tf_ckpt_ext._src.saveables import variables
from tf_ckpt_ext._src.storage.bundle import Bundle


def is_needed(objects: Iterable[object]) -> bool:
    others = [obj for obj in objects if type(obj) not in variables.PLAIN]
    return not tf.executing_eagerly() or any(
        compat.is_dtensor(variables.unwrapped(obj))
        or (type(obj) not in object_graph.LEAVES and compat.registered_saver_name(obj))
        for obj in others
    )


def iterator_saveable(obj: object, stem: str) -> IteratorSaveable | None:
    if not isinstance(obj, iterator_ops.KINDS):
        return None
    return IteratorSaveable(obj, stem + (compat.legacy_saveable_name(obj) or ""))


class _RecordingSaver(compat.TrackableSaver):
    """TensorFlow's saver, which also writes our records."""

    def __init__(self, view: object_graph.View) -> None:
        super().__init__(view)
        self.records: Mapping[str, str | bytes] = {}
        self._record_feeds: dict[str, tf.Tensor] = {}

    def forget_children(self) -> None:
        self._graph_view.forget()

    def _gather_serialized_tensors(
        self, object_graph_tensor: tf.Tensor | None = None
    ) -> tuple[object, ...]:
        tensors, feeds, *rest = super()._gather_serialized_tensors(object_graph_tensor)
        if object_graph_tensor is None:
            tensors[None].update({key: tf.constant(record) for key, record in self.records.items()})
            return tensors, feeds, *rest
        for key in self.records.keys() - self._record_feeds.keys():
            with tf.device("CPU:0"):
                self._record_feeds[key] = tf.constant("")
            self._last_save_object_graph = None  # The cached save op lacks it.
        tensors[None].update(self._record_feeds)
        feeds.update({self._record_feeds[key]: record for key, record in self.records.items()})
        return tensors, feeds, *rest


@contextlib.contextmanager
def _saver(checkpoint: tf.train.Checkpoint) -> Iterator[_RecordingSaver]:
    attributes = vars(checkpoint)  # Kept, since in a graph it holds the ops that it has made.
    if "_tf_ckpt_saver" not in attributes:
        attributes["_tf_ckpt_saver"] = _RecordingSaver(object_graph.View.for_checkpoint(checkpoint))
    try:
        yield attributes["_tf_ckpt_saver"]
    finally:
        attributes["_tf_ckpt_saver"].forget_children()


def write(
    checkpoint: tf.train.Checkpoint,
    prefix: str | tf.Tensor,
    options: tf.train.CheckpointOptions | None,
    records: Mapping[str, str | bytes],
    iterators: Sequence[IteratorSaveable] = (),
) -> str | tf.Tensor:
    with _saver(checkpoint) as saver, iterator_checks.explaining_failed_save(iterators):
        saver.records = records
        written = saver.save(prefix, options=options)
    _wait()
    return written


def _wait() -> None:
    """The ops of a DTensor, or of another task, may still be under way."""
    if tf.executing_eagerly():
        compat.context().sync_executors()


def restore(
    checkpoint: tf.train.Checkpoint,
    bundle: Bundle | None,
    options: tf.train.CheckpointOptions | None,
    pairs: Sequence[tuple[int, compat.Trackable]] = (),
    skipped: Sequence[compat.Trackable] = (),
) -> compat.LoadStatus:
    """TensorFlow's restore, then that of the `pairs` of node and object which it does not reach."""
    for obj in skipped:  # It passes over what a later restore has set.
        compat.set_last_restore(obj, math.inf)
    with _saver(checkpoint) as saver:
        try:
            status = saver.restore(bundle and bundle.kernel_prefix, options)
        finally:
            for obj in skipped:
                compat.set_last_restore(obj, compat.uid())
    if bundle is None:
        return status
    coordinator = compat.coordinator_of(status)
    vars(coordinator)["tf_ckpt_ext_bundle"] = bundle  # It reads later, perhaps through an alias.
    vars(coordinator)["tf_ckpt_ext_nodes"] = [o for _, o in pairs if isinstance(o, untracked.Node)]
    for node_id, obj in pairs:
        if node_id not in coordinator.object_by_proto_id:
            compat.CheckpointPosition(coordinator, node_id).restore(obj)
    _wait()
    return status
