"""Restores a checkpoint into the objects under a Checkpoint, by the route that suits it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_ckpt_ext._src import collect, compat, stock_ops
from tf_ckpt_ext._src.restore.by_name import NameRestoration
from tf_ckpt_ext._src.restore.coordinator import Restoration
from tf_ckpt_ext._src.state import object_graph
from tf_ckpt_ext._src.storage import metadata
from tf_ckpt_ext._src.storage.bundle import Bundle


def prepare(
    checkpoint: tf.train.Checkpoint, bundle: Bundle, options: Any, strict: bool, on_change: str
) -> Callable[[], Any]:
    """Reads and checks, and changes nothing. Returns what assigns, and gives the status."""
    options = options or tf.train.CheckpointOptions()
    view = object_graph.View.of(checkpoint)
    serialized = bundle.text(object_graph.KEY)
    if serialized is None:
        return _by_name(checkpoint, view, bundle, options, strict, on_change)
    graph = compat.TrackableObjectGraph.FromString(serialized)
    restoration = Restoration(view, bundle, graph, options, strict, on_change)
    if not tf.executing_eagerly() or any(node.HasField("registered_saver") for node in graph.nodes):
        return _by_stock(checkpoint, restoration, bundle, options)
    apply = restoration.begin(bundle)

    def finish() -> Any:
        apply()
        return compat.CheckpointLoadStatus(restoration, None, _Seedless.of(checkpoint), options)

    return finish


def finish_restore(checkpoint: tf.train.Checkpoint, status: Any) -> Any:
    """What `restore` does beyond `read`: it makes the save counter, which takes its value."""
    counter = checkpoint.save_counter
    if isinstance(status, compat.NameBasedSaverStatus):
        status.add_to_optionally_restored(counter)
    return status


class _Seedless(object_graph.View):
    """For assertions: they pass on stock's files, which have no seeds, as they do in stock."""

    def children_of(self, obj: Any) -> dict[str, Any]:
        found = super().children_of(obj).items()
        return {name: child for name, child in found if not _is_keras_seed(child)}


def _is_keras_seed(obj: Any) -> bool:
    return collect.is_variable(obj) and collect.is_seed(obj) and "StateVar" not in obj.name


def _by_name(
    checkpoint: Any,
    view: object_graph.View,
    bundle: Bundle,
    options: Any,
    strict: bool,
    on_change: str,
) -> Callable[[], Any]:
    nodes = object_graph.walk(view.root, view.children_of)
    restoration = NameRestoration(bundle, strict, on_change)
    if not tf.executing_eagerly():
        restoration.check(nodes)
        _require_intact(bundle)
        return lambda: _keeping(
            bundle, stock_ops.restore(checkpoint, bundle.kernel_prefix, options)
        )
    apply = restoration.begin(bundle, nodes, options.experimental_io_device)

    def finish() -> Any:
        apply()
        return compat.NameBasedSaverStatus(restoration, _Seedless.of(checkpoint))

    return finish


def _by_stock(
    checkpoint: Any, restoration: Restoration, bundle: Bundle, options: Any
) -> Callable[[], Any]:
    """Makes our checks, then leaves the assigning to stock's ops."""
    session = compat.default_session()
    restarting = []

    def checked_saveables(obj: Any, stem: str) -> Any:
        iterator = stock_ops.iterator_saveable(obj, stem)
        if iterator and (session or tf.executing_eagerly()):
            note = metadata.read(bundle, iterator._note_key)
            if not iterator._applies(note, restoration.on_change, session):
                restarting.append((obj, iterator))
        is_plain = type(collect.unwrapped(obj)) in object_graph.LEAVES
        return collect.of_object(obj, stem) if is_plain else ([], [])  # The rest would add ops.

    plan, _ = restoration.plan_all(checked_saveables)
    _require_intact(bundle)

    def finish() -> Any:
        pairs, skipped = list(plan.match.valued.items()), [obj for obj, _ in restarting]
        status = stock_ops.restore(checkpoint, bundle.kernel_prefix, options, pairs, skipped)
        for _, iterator in restarting:
            if tf.executing_eagerly():
                iterator._restart()
            elif iterator._graph_ops()[1] is not None:
                status._checkpoint.restore_ops.append(iterator._graph_ops()[1])
        _keeping(bundle, status._checkpoint)
        return status

    return finish


def _require_intact(bundle: Bundle) -> None:
    bundle.require_intact()


def _keeping(bundle: Bundle, holder: Any) -> Any:
    holder._tf_ckpt_bundle = bundle  # Stock reads later, through the bundle's alias if it has one.
    return holder
