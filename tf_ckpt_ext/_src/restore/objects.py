"""Restores a checkpoint into the objects under a Checkpoint."""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable
from typing import Protocol

import tensorflow as tf

from tf_ckpt_ext._src import compat, stock_ops
from tf_ckpt_ext._src.restore import ops
from tf_ckpt_ext._src.restore.coordinator import NameRestore, ObjectRestore
from tf_ckpt_ext._src.restore.saved_graph import SavedGraph
from tf_ckpt_ext._src.state import object_graph, seeds
from tf_ckpt_ext._src.state.options import RestoreOptions
from tf_ckpt_ext._src.storage.bundle import Bundle


class Listener(Protocol):
    def _on_restore(self) -> None: ...


listeners: weakref.WeakSet[Listener] = weakref.WeakSet()  # Told of every restore.


def prepare(
    checkpoint: tf.train.Checkpoint, bundle: Bundle, options: RestoreOptions
) -> Callable[[], compat.LoadStatus]:
    """Reads and checks. Returns a function that assigns the values and gives the status."""
    started, view, graph = time.time(), object_graph.View.of(checkpoint), SavedGraph.read(bundle)
    if graph is None:
        assign = _prepare_by_name(checkpoint, view, bundle, options)
    else:
        assign = _prepare_by_graph(checkpoint, ObjectRestore(view, bundle, graph, options), bundle)

    def finish() -> compat.LoadStatus:
        status = assign()
        compat.record_read(compat.CHECKPOINT_LABEL, started)
        for listener in list(listeners):
            listener._on_restore()
        return status

    return finish


def make_save_counter(checkpoint: tf.train.Checkpoint, status: compat.LoadStatus) -> None:
    """What `restore` does beyond `read`. The counter takes its value as it is made."""
    counter = checkpoint.save_counter
    if isinstance(status, compat.NameBasedSaverStatus):
        status.add_to_optionally_restored(counter)


def _prepare_by_graph(
    checkpoint: tf.train.Checkpoint, restore: ObjectRestore, bundle: Bundle
) -> Callable[[], compat.LoadStatus]:
    has_savers = any(node.HasField("registered_saver") for node in restore.graph.nodes)
    if has_savers or not tf.executing_eagerly():
        return ops.prepare_objects(checkpoint, restore, bundle)
    found, plan = restore.plan(0, restore.graph_view.root)
    if stock_ops.is_needed(found.valued.values()):
        return ops.prepare_objects(checkpoint, restore, bundle)
    assign = restore.prepare(found, plan)

    def finish() -> compat.LoadStatus:
        assign()
        return compat.CheckpointLoadStatus(restore, None, _Seedless.of(checkpoint), restore.options)

    return finish


def _prepare_by_name(
    checkpoint: tf.train.Checkpoint,
    view: object_graph.View,
    bundle: Bundle,
    options: RestoreOptions,
) -> Callable[[], compat.LoadStatus]:
    nodes, restore = object_graph.walk(view.root, view.children_of), NameRestore(bundle, options)
    if not tf.executing_eagerly():
        restore.checked_plan(nodes)
        bundle.require_intact()
        return lambda: stock_ops.restore(checkpoint, bundle, options.tensorflow)
    assign = restore.prepare(nodes)

    def finish() -> compat.LoadStatus:
        assign()
        return compat.NameBasedSaverStatus(restore, _Seedless.of(checkpoint))

    return finish


class _Seedless(object_graph.View):
    """For the status's assertions, which must pass on TensorFlow's files as they do there."""

    def children_of(self, obj: object) -> dict[str, compat.Trackable]:
        found = super().children_of(obj)
        if isinstance(obj, tf.random.Generator):  # TensorFlow does save these.
            return found
        return {
            name: child
            for name, child in found.items()
            if not (seeds.is_seed(child) and hasattr(child, "assign"))
        }
