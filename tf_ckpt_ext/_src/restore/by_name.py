"""Restores a Checkpoint's objects from a Saver's file, by the names of their variables."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import tensorflow as tf

from tf_ckpt_ext._src import collect, compat, stock_ops
from tf_ckpt_ext._src.objects import layer_state, object_graph, seeds
from tf_ckpt_ext._src.restore import plan as plan_lib
from tf_ckpt_ext._src.restore.assignment import Assignment
from tf_ckpt_ext._src.restore.pending import PendingValues
from tf_ckpt_ext._src.restore.plan import Plan, Problem
from tf_ckpt_ext._src.saveables import naming, variables
from tf_ckpt_ext._src.saveables.options import RestoreOptions
from tf_ckpt_ext._src.storage.bundle import Bundle


class NameRestore:
    """Making one checks and reads everything, and changes nothing."""

    def __init__(
        self, checkpoint: tf.train.Checkpoint, bundle: Bundle, options: RestoreOptions
    ) -> None:
        self._checkpoint, self._bundle, self._options = checkpoint, bundle, options
        self._nodes = object_graph.View.for_checkpoint(checkpoint).nodes()
        self._coordinator = coordinator = _NameCoordinator(bundle, options)
        plan = coordinator.plan(self._nodes)
        if not plan.items:
            message = "No variable's name matches. It is a name-based checkpoint, from a Saver."
            if options.strict:
                plan.problems.append(Problem(message, (AssertionError,)))
            elif any(collect.has_state(node.obj) for node in self._nodes):
                plan_lib.warn_of_no_match(bundle.prefix, message)
        plan_lib.check(plan, bundle.entries, bundle.prefix)
        if tf.executing_eagerly():
            coordinator.values.prefetch([], bundle.entries)
            self._assignment = Assignment(plan, coordinator.values, options)
        else:
            bundle.require_intact()

    def run(self) -> compat.LoadStatus:
        if not tf.executing_eagerly():
            return stock_ops.restore(self._checkpoint, self._bundle, self._options.tensorflow)
        self._assignment.run(self._wait_for_later_objects)
        return compat.NameBasedSaverStatus(
            self._coordinator, seeds.SeedlessView.for_checkpoint(self._checkpoint)
        )

    def _wait_for_later_objects(self) -> None:
        @functools.cache
        def is_replaced(earlier: compat.NameBasedCoordinator) -> bool:
            is_ours = isinstance(earlier, _NameCoordinator)
            return is_ours and earlier.values.entries.keys() <= self._bundle.entries.keys()

        for node in self._nodes:
            compat.set_last_restore(node.obj, self._coordinator.restore_uid)
            waiting = compat.name_based_restores(node.obj)
            waiting -= set(filter(is_replaced, waiting))
            waiting.add(self._coordinator)


class _NameCoordinator(compat.NameBasedCoordinator):
    """TensorFlow hands it every object that is added later."""

    def __init__(self, bundle: Bundle, options: RestoreOptions) -> None:
        super().__init__(bundle.prefix)
        # In eager mode several variables can have one name.
        self.values = PendingValues(bundle, options, reusable=True)
        self._options = options

    def eager_restore(self, trackable: compat.Trackable) -> None:
        plan = self.plan([object_graph.Node(trackable, "")])
        plan_lib.check(plan, self.values.entries, self.save_path)
        Assignment(plan, self.values, self._options).run()

    def plan(self, nodes: Sequence[object_graph.Node]) -> Plan:
        """Also notes the objects that have no value, for the status's assertions."""
        plan, entries = Plan(layers=layer_state.layers_among(nodes)), self.values.entries
        strict = self._options.strict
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
