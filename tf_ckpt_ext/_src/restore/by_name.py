"""Restores a Checkpoint's objects from a Saver's file, by the names of their variables."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import tensorflow as tf

from tf_ckpt_ext._src import collect, compat, stock_ops
from tf_ckpt_ext._src.objects import children, layer_state, object_graph, seeds
from tf_ckpt_ext._src.restore import assignment
from tf_ckpt_ext._src.restore import plan as plan_lib
from tf_ckpt_ext._src.restore.pending import PendingValues
from tf_ckpt_ext._src.restore.plan import Plan, Problem
from tf_ckpt_ext._src.saveables import naming, variables
from tf_ckpt_ext._src.saveables.options import RestoreOptions
from tf_ckpt_ext._src.storage.bundle import Bundle


def prepare(
    checkpoint: tf.train.Checkpoint, bundle: Bundle, options: RestoreOptions
) -> Callable[[], compat.LoadStatus]:
    """Checks and reads everything, and returns what assigns it."""
    nodes = object_graph.View.for_checkpoint(checkpoint).nodes()
    coordinator = _NameCoordinator(bundle, options)
    plan = coordinator.plan(nodes)
    if not plan.items:
        message = "No variable's name matches. It is a name-based checkpoint, from a Saver."
        if options.strict:
            plan.problems.append(Problem(message, (AssertionError,)))
        elif any(collect.has_state(node.obj) for node in nodes):
            plan_lib.warn_of_no_match(bundle.prefix, message)
    plan_lib.check(plan, bundle.entries, bundle.prefix)

    if not tf.executing_eagerly():
        bundle.require_intact()
        return functools.partial(stock_ops.restore, checkpoint, bundle, options.tensorflow)
    coordinator.values.prefetch([], bundle.entries)
    values = assignment.prepare(plan, coordinator.values)
    return functools.partial(_assign, checkpoint, coordinator, values, nodes)


def _assign(
    checkpoint: tf.train.Checkpoint,
    coordinator: _NameCoordinator,
    values: assignment.Assignment,
    nodes: Sequence[object_graph.Node],
) -> compat.LoadStatus:
    values.run(functools.partial(coordinator.wait_for_later_objects, nodes))
    return compat.NameBasedSaverStatus(coordinator, seeds.SeedlessView.for_checkpoint(checkpoint))


class _NameCoordinator(compat.NameBasedCoordinator):
    """TensorFlow hands it every object that is added later."""

    def __init__(self, bundle: Bundle, options: RestoreOptions) -> None:
        super().__init__(bundle.prefix)
        # In eager mode several variables can have one name.
        self.values = PendingValues(bundle, options, reusable=True)

    def wait_for_later_objects(self, nodes: Sequence[object_graph.Node]) -> None:
        supersedes = functools.cache(self._supersedes)
        for node in nodes:
            if type(node.obj) is children.StandIn:  # It lasts for one walk, and gets no children.
                continue
            compat.set_last_restore(node.obj, self.restore_uid)
            waiting = compat.name_based_restores(node.obj)
            waiting -= set(filter(supersedes, waiting))
            waiting.add(self)

    def _supersedes(self, earlier: compat.NameBasedCoordinator) -> bool:
        is_ours = isinstance(earlier, _NameCoordinator)
        return is_ours and earlier.values.entries.keys() <= self.values.entries.keys()

    def eager_restore(self, trackable: compat.Trackable) -> None:
        plan = self.plan([object_graph.Node(trackable, "")])
        plan_lib.check(plan, self.values.entries, self.save_path)
        assignment.prepare(plan, self.values).run()

    def plan(self, nodes: Sequence[object_graph.Node]) -> Plan:
        """Also notes the objects that have no value, for the status's assertions."""
        plan = Plan(layers=layer_state.layers_among(nodes))
        entries = self.values.entries
        strict = self.values.options.strict
        for node in nodes:
            for saveable in self._saveables(node.obj):
                item = plan_lib.item_for(saveable, entries, node.obj)
                if all(request.key in entries for request in item.requests):
                    plan.items.append(item)
                elif seeds.is_seed(node.obj, node.parent):
                    if strict:
                        plan.absent_seeds.append(node.path)
                else:
                    self.unused_attributes.setdefault(node.obj, []).append(saveable.name)
                    if strict and saveable.name != naming.SAVE_COUNTER:
                        plan.items.append(item)  # The check reports its missing key.
        return plan

    def _saveables(self, obj: compat.Trackable) -> Sequence[compat.SaveableObject]:
        if collect.is_whole_variable(obj):  # Named as our Saver names it.
            return collect.variable_saveables(obj, variables.name_of(obj))
        return list(self.globally_named_object_attributes(obj))
