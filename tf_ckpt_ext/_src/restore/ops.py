"""Carries out a plan by running TensorFlow's own restore ops."""

from __future__ import annotations

from collections.abc import Iterable

import tensorflow as tf
from absl import logging

from tf_ckpt_ext._src import collect, compat, stock_ops
from tf_ckpt_ext._src.data.iterator_saveable import IteratorSaveable
from tf_ckpt_ext._src.objects import layer_state, object_graph
from tf_ckpt_ext._src.restore import checks
from tf_ckpt_ext._src.restore.coordinator import Coordinator
from tf_ckpt_ext._src.runtime import text
from tf_ckpt_ext._src.saveables import naming, positions, variables
from tf_ckpt_ext._src.saveables.options import RestoreOptions
from tf_ckpt_ext._src.storage.bundle import Bundle, TensorRequest


class StockRestore:
    """A restore into objects that we check, and that TensorFlow carries out."""

    def __init__(
        self, checkpoint: tf.train.Checkpoint, coordinator: Coordinator, bundle: Bundle
    ) -> None:
        self._checkpoint, self._coordinator, self._bundle = checkpoint, coordinator, bundle
        self._match, self._plan = coordinator.plan(
            0, coordinator.graph_view.root, _variable_saveables_only
        )
        self._restarting: dict[compat.Trackable, IteratorSaveable] = {}
        session, options = compat.default_session(), coordinator.restore_options
        if session or tf.executing_eagerly():  # Else there is no telling what a pipeline is.
            for node_id, obj in self._match.matched.items():
                stem = coordinator.graph.path(node_id) + naming.ATTRIBUTES
                iterator = stock_ops.iterator_saveable(obj, stem)
                if iterator and not should_restore_position(iterator, bundle, options, session):
                    self._restarting[obj] = iterator
        checks.check_root(coordinator, self._match, self._plan)
        bundle.require_intact()

    def run(self) -> compat.LoadStatus:
        pairs, options = list(self._match.matched.items()), self._coordinator.options
        status = stock_ops.restore(
            self._checkpoint, self._bundle, options, pairs, [*self._restarting]
        )
        if tf.executing_eagerly():
            for iterator in self._restarting.values():
                iterator._restart()
            layer_state.refresh(self._plan.layers, self._coordinator.values.text)
            self._warn_of_unbuilt()
        else:
            compat.coordinator_of(status).restore_ops += restart_ops(self._restarting.values())
        return status

    def _warn_of_unbuilt(self) -> None:
        owners = (waiting.owner for waiting in self._match.waiting)
        kinds = (compat.KerasLayer, compat.KerasOptimizer)
        unbuilt = {owner.name for owner in owners if isinstance(owner, kinds) and not owner.built}
        if unbuilt:
            logging.warning(
                "Because of a DTensor or a registered saver, %s is restored by TensorFlow's ops. "
                "Those can miss what Keras builds later, and these are not built: %s. Build them "
                "before the restore.",
                self._bundle.prefix,
                text.some(sorted(unbuilt)),
            )


def _variable_saveables_only(
    obj: compat.Trackable, stem: str
) -> tuple[collect.Saveables, list[object_graph.Attribute]]:
    """Making the saveables of any other object would add ops to the graph."""
    is_plain = type(variables.unwrapped(obj)) in object_graph.LEAVES
    return collect.object_saveables(obj, stem) if is_plain else ([], [])


def should_restore_position(
    iterator: IteratorSaveable,
    bundle: Bundle,
    options: RestoreOptions,
    session: tf.compat.v1.Session | None,
) -> bool:
    def read_state() -> tf.Tensor:
        return bundle.read([TensorRequest(iterator.specs[0].name)])[0]

    change = iterator._change(bundle.record, read_state, options, session)
    return positions.applies(change, iterator.name, options)


def restart_ops(iterators: Iterable[IteratorSaveable]) -> list[tf.Operation]:
    restarts = (iterator._graph_ops()[1] for iterator in iterators)
    return [op for op in restarts if op is not None]
