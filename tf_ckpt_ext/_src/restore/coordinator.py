"""One eager restore of an object-based checkpoint, from its checks to its last deferred value."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf
from absl import logging

from tf_ckpt_ext._src import collect, compat, garbage, text
from tf_ckpt_ext._src.restore import deferred, match_objects
from tf_ckpt_ext._src.restore.pending import PendingValues
from tf_ckpt_ext._src.state import assignment, checks, children, object_graph
from tf_ckpt_ext._src.storage.bundle import Bundle


class Plan(NamedTuple):
    match: match_objects.Match
    targets: list[tuple[Any, list[checks.TensorRequest]]]  # Saveables, and what each needs.
    served: dict[int, Any]  # By id: the objects that get their values.
    unused: dict[int, list[str]]  # By node: attributes that nothing takes.

    @property
    def wanted(self) -> list[checks.TensorRequest]:
        return list(itertools.chain.from_iterable(wants for _, wants in self.targets))


class Restoration(compat.RestoreCoordinator):
    """Subclasses stock's coordinator, so that stock's status object and deferral work with it."""

    def __init__(
        self,
        view: object_graph.View,
        bundle: Bundle,
        graph: Any,
        options: Any,
        strict: bool,
        on_change: str,
    ) -> None:
        self.held = PendingValues(bundle)
        super().__init__(graph, bundle.prefix, None, self.held, {}, view, options, None)
        self.expect_partial = True  # Until it is applied, there is nothing to warn of.
        self.strict, self.on_change = strict, on_change
        self._open_slots = [
            (variable, slot) for variable, slots in self.slot_restorations.items() for slot in slots
        ]
        self.slot_restorations.clear()
        self._absent_seeds: set[int] = set()  # By id: those that have been warned of.

    def plan(self, number: int, obj: Any, saveables_of: Any = collect.of_object) -> Plan:
        """Pairs what is under `obj` with what is under a node. Changes nothing."""
        nodes = self.object_graph_proto.nodes
        found = match_objects.match(
            self.object_graph_proto, number, obj, self.graph_view, self.object_by_proto_id
        )
        if self.options.experimental_skip_slot_variables:
            for slot in (slot for node in nodes for slot in node.slot_variables):
                found.valued.pop(slot.slot_variable_node_id, None)
        plan = Plan(found, [], {}, {})
        for number, obj in found.valued.items():
            if id(obj) in plan.served or getattr(obj, "_self_update_uid", -1) >= self.restore_uid:
                continue
            attributes = nodes[number].attributes
            first = attributes[0].checkpoint_key
            stem = first[: first.find(object_graph.ATTRIBUTES) + len(object_graph.ATTRIBUTES)]
            saveables, own = saveables_of(obj, stem)
            if len(own) == len(attributes) == 1 and own[0][1] == first:
                present = saveables
            else:
                keys = [attribute.checkpoint_key for attribute in attributes]
                present = [
                    s
                    for s in saveables
                    if any(k.startswith(s.name) or s.name.startswith(k) for k in keys)
                ]
                taken = tuple(key for _, key, _ in own)
                if unused := [a.name for a in attributes if not a.checkpoint_key.startswith(taken)]:
                    plan.unused[number] = unused
            plan.targets.extend([(saveable, checks.wants(saveable)) for saveable in present])
            if len(present) == len(saveables):
                plan.served[id(obj)] = obj
        return plan

    def check(
        self, plan: Plan, live: Sequence[object_graph.Node], outcome: str = "Nothing was restored."
    ) -> None:
        """Raises unless the values fit and, if strict, everything in `live` has one."""
        problems = checks.problems(plan.wanted, self.held.entries)
        for number, obj in plan.match.conflicts:
            key = self.object_graph_proto.nodes[number].attributes[0].checkpoint_key
            message = f"{key} was one object and is now two, or weights are in another order."
            if self.strict and not collect.is_seed(obj):
                problems.append(checks.Problem(message, (AssertionError,)))
            else:
                logging.warning("Inconsistent references when loading the checkpoint: %s", message)
        seeds = []
        served = {id(collect.unwrapped(obj)) for obj in plan.served.values()} if live else ()
        for node in live:
            obj = node.obj
            restored = id(collect.unwrapped(obj)) in served or self._has_set(obj)
            if restored or node.path == "save_counter" or not collect.has_state(obj):
                continue
            if collect.is_seed(obj):
                seeds += [node.path] * (id(obj) not in self._absent_seeds)
                self._absent_seeds.add(id(obj))
            else:
                message = f"{node.path or 'The root'} has no value in the checkpoint."
                problems.append(checks.Problem(message, (AssertionError,)))
        checks.require_none(problems, self.held.prefix, outcome)
        checks.warn_of_absent_seeds(seeds, self.held.prefix)

    def _has_set(self, obj: Any) -> bool:
        if type(obj) not in object_graph.LEAVES:
            compat.initialize_tracking(obj)
        return getattr(obj, "_update_uid", -1) >= self.restore_uid

    def begin(self, bundle: Bundle) -> Callable[[], None]:
        """Checks and reads everything. Returns what assigns it."""
        plan, live = self.plan_all()
        later = self.held.entries.keys() - {object_graph.KEY}
        self.held.fill(bundle, plan.wanted, later, self.options.experimental_io_device)
        steps = self._steps(plan)

        def apply() -> None:
            self._apply(plan, steps, live)
            self.expect_partial = False

        return apply

    def plan_all(
        self, saveables_of: Any = collect.of_object
    ) -> tuple[Plan, list[object_graph.Node]]:
        """The checked plan for the whole graph, and if strict the live nodes."""
        view = self.graph_view
        plan = self.plan(0, view.root, saveables_of)
        live = self._live(view.root, "")
        self.check(plan, live)
        if self.strict:
            self._require_some_match(plan.match)
        return plan, live

    def _live(self, obj: Any, path: str) -> list[object_graph.Node]:
        nodes = object_graph.walk(obj, self.graph_view.children_of) if self.strict else []
        if self.options.experimental_skip_slot_variables:
            nodes = [node for node in nodes if "/.OPTIMIZER_SLOT/" not in node.path]
        for node in nodes if path else ():
            node.path = f"{path}/{node.path}".rstrip("/")
        return nodes

    def _require_some_match(self, found: match_objects.Match) -> None:
        nodes = self.object_graph_proto.nodes
        counter = {edge.node_id for edge in nodes[0].children if edge.local_name == "save_counter"}
        waiting = {
            n for parent, _, n in found.waiting if not isinstance(parent, tf.train.Checkpoint)
        }
        if (found.valued.keys() | waiting) - counter:
            return
        if any(node.attributes for number, node in enumerate(nodes) if number not in counter):
            saved = text.some((edge.local_name for edge in nodes[0].children), 8)
            live = text.some(self.graph_view.children_of(self.graph_view.root), 8) or "nothing"
            message = f"Nothing matches: it has {saved}, and the program has {live}."
            checks.require_none([checks.Problem(message, (AssertionError,))], self.held.prefix)

    def resume(self, number: int | None, obj: Any, path: str | None = None) -> None:
        """Restores an object that has just appeared or, given its `path`, just been built."""
        with tf.init_scope():
            plan = (
                Plan(match_objects.Match(), [], {}, {})
                if number is None
                else self.plan(number, obj)
            )
            live = self._live(obj, path or "")
            self.check(plan, live if path is not None else [], deferred.PARTLY_RESTORED_MESSAGE)
            self._apply(plan, self._steps(plan), live)

    def _steps(self, plan: Plan) -> list[assignment.Step]:
        return [self.held.step(saveable, wants, self.on_change) for saveable, wants in plan.targets]

    def _apply(
        self, plan: Plan, steps: list[assignment.Step], live: Sequence[object_graph.Node]
    ) -> None:
        assignment.run(steps)
        steps.clear()
        self._record(plan, live)

    @garbage.paused()
    def _record(self, plan: Plan, live: Sequence[object_graph.Node]) -> None:
        """Notes what has been restored, and waits for the rest."""
        self.held.release(plan.wanted)
        self.unused_attributes.update(plan.unused)
        found = plan.match
        structure = [(n, obj) for n, obj in found.others if not collect.has_state(obj)]
        for number, obj in [*found.valued.items(), *structure]:
            if type(obj) is not children.StandIn:
                self._bind(number, obj)
            if isinstance(obj, compat.KerasNormalization):
                obj.finalize_state()  # It computes with copies of its variables.
        for parent, name, number in found.waiting:
            deferred.wait_for_child(self, parent, name, number)
        deferred.wait_for_builds(self, [*found.others, *found.valued.items()], live)
        slots, self._open_slots = self._open_slots, []  # Restoring a slot comes back here.
        self._open_slots = [pair for pair in slots if not self._offer_slot(*pair)]

    def _bind(self, number: int, obj: Any) -> None:
        self.object_by_proto_id.setdefault(number, obj)
        self.matched_proto_ids.add(number)
        compat.initialize_tracking(obj)
        if obj._update_uid < self.restore_uid:
            obj._update_uid = self.restore_uid

    def _offer_slot(self, original: int, slot: Any) -> bool:
        """Has an optimizer from before Keras 3 make a slot, or wait for it, once it can."""
        bound = self.object_by_proto_id
        variable, optimizer = bound.get(original), bound.get(slot.optimizer_id)
        if variable is None or optimizer is None:
            return False
        if slot.slot_variable_id not in bound and hasattr(
            optimizer, "_create_or_restore_slot_variable"
        ):
            position = deferred.DeferredNode(self, slot.slot_variable_id)
            made = optimizer._create_or_restore_slot_variable(
                slot_variable_position=position, variable=variable, slot_name=slot.slot_name
            )
            if made is not None:
                position.restore(made)
        return True
