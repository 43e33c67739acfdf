"""One eager restore into objects, from its checks to its last deferred value."""

from __future__ import annotations

import collections
import functools
import weakref
from collections.abc import Mapping, Sequence

import tensorflow as tf
from absl import logging

from tf_ckpt_ext._src import collect, compat
from tf_ckpt_ext._src.restore import deferred, doubts, match_names, match_objects
from tf_ckpt_ext._src.restore import plan as plan_lib
from tf_ckpt_ext._src.restore.assignment import Assignment
from tf_ckpt_ext._src.restore.match_objects import Live, Match
from tf_ckpt_ext._src.restore.pending import PendingValues
from tf_ckpt_ext._src.restore.plan import Plan, Problem
from tf_ckpt_ext._src.restore.saved_graph import SavedGraph
from tf_ckpt_ext._src.runtime import garbage, text
from tf_ckpt_ext._src.state import children, identity, object_graph, seeds, variables, vocabularies
from tf_ckpt_ext._src.state.moving_averages import MovingAverages
from tf_ckpt_ext._src.state.options import RestoreOptions
from tf_ckpt_ext._src.state.saveables import Action
from tf_ckpt_ext._src.storage import records
from tf_ckpt_ext._src.storage.bundle import Bundle, TensorRequest

_SPARE_BYTES = 16 << 20  # Less is not worth holding a checkpoint's files open.

# The restores that have left values unassigned. The objects that wait for those keep them alive.
unfinished: weakref.WeakSet[ObjectRestore] = weakref.WeakSet()


class ObjectRestore(compat.RestoreCoordinator):
    """Subclasses TensorFlow's coordinator, so that its status object and deferral work with it."""

    def __init__(
        self, view: object_graph.View, bundle: Bundle, graph: SavedGraph, options: RestoreOptions
    ) -> None:
        self.graph, self.restore_options = graph, options
        self.values = PendingValues(bundle, options)
        super().__init__(
            graph.proto, bundle.prefix, None, self.values, {}, view, options.tensorflow, None
        )
        self.expect_partial = True  # Until it is applied, there is nothing to warn of.
        self._has_reported_doubts = False
        self._open_slots = [
            (variable, slot) for variable, slots in self.slot_restorations.items() for slot in slots
        ]
        self.slot_restorations.clear()
        self._valued: set[int] = set()  # The nodes with values, once they are asked for.
        self._reported_seeds: set[int] = set()  # By id.
        self._reported_untaken: set[int] = set()  # By node.
        self._checked_optimizers: set[int] = set()  # By node.

    @property
    def expect_partial(self) -> bool:
        return self.expect_partial_attr

    @expect_partial.setter
    def expect_partial(self, value: bool) -> None:
        compat.RestoreCoordinator.expect_partial.fset(self, value)
        if value and self in unfinished:
            self.values.keep_only(self._awaited_keys(self.object_by_proto_id))

    def _awaited_keys(self, bound: Mapping[int, Live]) -> set[str]:
        """The keys of the values that an unbuilt layer, optimizer or module is waiting for."""
        graph = self.graph

        def is_unbuilt(number: int, obj: Live) -> bool:
            if children.is_unbuilt(obj) or identity.is_optimizer(obj):
                return True
            return deferred.can_grow(obj) and not any(n in bound for n in graph.below([number]))

        owners = [
            number
            for number, obj in bound.items()
            if not (variables.is_variable(obj) or children.is_container(obj))
            and is_unbuilt(number, obj)
        ]
        return {key for number in graph.below(owners) for key in graph.keys(number)}

    def is_finished(self) -> bool:
        """Whether every value has been taken."""
        self._valued = self._valued or set(self.graph.below([0]))
        return self._valued <= self.matched_proto_ids

    def prepare(self, found: Match, plan: Plan) -> Action:
        """Checks and reads everything. Returns a function that assigns the values."""
        live = self.check_whole(found, plan)
        later = self.values.entries.keys() - {object_graph.KEY, identity.KEY}
        spare = self._spare_keys(later - {request.key for request in plan.requests}, found)
        self.values.prefetch(plan.requests, later - spare, spare)
        assignment = Assignment(plan, self.values, self.restore_options)
        finish = functools.partial(self._finish, found, live)
        return lambda: assignment.run(finish, lambda: setattr(self, "expect_partial", False))

    def _spare_keys(self, unused: set[str], found: Match) -> set[str]:
        """Those that nothing waits for, if they are large. A strict restore checks them all.

        To read and drop them would not do: with oneDNN, TensorFlow never gives that memory back.
        """

        def is_large(keys: set[str]) -> bool:
            return self.values.size_of(map(TensorRequest, keys)) > _SPARE_BYTES

        if self.restore_options.strict or not is_large(unused):
            return set()
        unawaited = unused - self._awaited_keys(dict(_bindings(found)))
        spare = {key for key in unawaited if not key.startswith(records.PREFIX)}
        return spare if is_large(spare) else set()

    def check_whole(self, found: Match, plan: Plan) -> list[object_graph.Node]:
        """Checks the plan for the root. Returns the live nodes, if the restore is strict."""
        live = self._live_nodes(self.graph_view.root, "")
        self._require_some_match(found, plan)
        self._check(found, plan, live, plan_lib.NOTHING_RESTORED_MESSAGE)
        return live

    def resume(self, number: int | None, obj: Live, path: str | None = None) -> None:
        """Restores an object that has just appeared or, given its `path`, just been built."""
        with tf.init_scope():
            found, plan = (Match(), Plan()) if number is None else self.plan(number, obj)
            live = self._live_nodes(obj, path or "")
            outcome = plan_lib.PARTLY_RESTORED_MESSAGE
            self._check(found, plan, live if path is not None else [], outcome)
            assignment = Assignment(plan, self.values, self.restore_options)
            assignment.run(functools.partial(self._finish, found, live))

    def check_slot(self, optimizer_number: int, number: int, slots: Live) -> None:
        """Checks whose slots a Keras optimizer is making, in the middle of its build."""
        graph, bound = self.graph, self.object_by_proto_id
        optimizer, saved = bound.get(optimizer_number), graph.identity.optimizers[optimizer_number]
        if optimizer is None or optimizer_number in self._checked_optimizers:
            return
        found: list[str] = []
        if compat.slot_count(optimizer):
            found += doubts.of_optimizer(graph, optimizer_number, optimizer, bound)
            self._checked_optimizers.update([] if found else [optimizer_number])
        elif isinstance(slots, list):
            numbers = graph.edges(number).values()
            for slot_number, slot, weight in zip(numbers, slots, saved.weights, strict=False):
                if weight in bound:
                    found += doubts.of_early_slot(graph, slot_number, slot, bound[weight])
        self.report(found[:1], Plan(), plan_lib.PARTLY_RESTORED_MESSAGE)

    def plan(
        self, number: int, obj: Live, saveables_of: match_objects.SaveablesOf = collect.of_object
    ) -> tuple[Match, Plan]:
        """Pairs what is under `obj` with what is under a node."""
        graph = self.graph
        found = match_objects.match(graph, number, obj, self.graph_view, self.object_by_proto_id)
        if self.options.experimental_skip_slot_variables:
            for slot in (slot for node in graph.nodes for slot in node.slot_variables):
                found.valued.pop(slot.slot_variable_node_id, None)
        entries = self.values.entries
        return found, match_objects.plan(found, graph, entries, self.restore_uid, saveables_of)

    def _live_nodes(self, obj: Live, path: str) -> list[object_graph.Node]:
        """What a strict restore must give a value to."""
        if not self.restore_options.strict:
            return []
        nodes = object_graph.walk(obj, self.graph_view.children_of)
        if self.options.experimental_skip_slot_variables:
            nodes = [node for node in nodes if object_graph.SLOT not in node.path]
        for node in nodes if path else ():
            node.path = f"{path}/{node.path}".rstrip("/")
        return nodes

    def _check(
        self, found: Match, plan: Plan, live: Sequence[object_graph.Node], outcome: str
    ) -> None:
        """Raises unless the values fit and belong, and everything in `live` has one."""
        for node in live:
            obj = node.obj
            if id(variables.unwrapped(obj)) in found.served or not collect.has_state(obj):
                continue
            is_set = compat.last_restore(obj) >= self.restore_uid
            if is_set or node.path == object_graph.SAVE_COUNTER:
                continue
            if not seeds.is_seed(obj, node.parent):
                name = object_graph.describe(variables.name_of(obj), node.path or "The root")
                message = f"{name} has no value in the checkpoint."
                plan.problems.append(Problem(message, (AssertionError,)))
            elif id(obj) not in self._reported_seeds:
                self._reported_seeds.add(id(obj))
                plan.absent_seeds.append(node.path)
        bound = collections.ChainMap(found.valued, self.object_by_proto_id)
        self.report(doubts.find(found, self.graph, bound, self.values.entries), plan, outcome)

    def report(self, found_doubts: Sequence[str], plan: Plan, outcome: str) -> None:
        """Raises for what is wrong with `plan`. Doubts are errors if strict, or one warning."""
        strict = self.restore_options.strict
        if strict:
            plan.problems[:0] = [Problem(doubt, (AssertionError,)) for doubt in found_doubts]
        plan_lib.check(plan, self.values.entries, self.values.prefix, outcome)
        if found_doubts and not strict and not self._has_reported_doubts:
            self._has_reported_doubts = True
            logging.warning(
                "%s does not match the program, and is restored by position all the same. %s",
                self.values.prefix,
                text.some(found_doubts, 10, " "),
            )

    def _require_some_match(self, found: Match, plan: Plan) -> None:
        graph, root = self.graph, self.graph_view.root
        if any(graph.path(number) != object_graph.SAVE_COUNTER for number in found.valued):
            return
        is_awaited = any(deferred.can_grow(waiting.owner) for waiting in found.waiting)
        if is_awaited and (compat.LEGACY_KERAS or graph.origin is None):
            return
        # An empty Checkpoint is how a program restores the objects that it attaches later.
        is_empty = not self.graph_view.children_of(root).keys() - {object_graph.SAVE_COUNTER}
        is_deferring = is_empty and not self.restore_options.strict
        if is_deferring or all(map(graph.is_incidental, graph.below([0]))):
            return
        saved = text.some(graph.edges(0), 8)
        live = text.some(self.graph_view.children_of(root), 8) or "nothing"
        message = f"Nothing matches: it has {saved}, and the program has {live}."
        message = f"{message} {graph.origin or ''}".rstrip()
        if self.restore_options.strict:
            plan.problems.insert(0, Problem(message, (AssertionError,)))
        else:
            plan_lib.warn_of_no_match(self.values.prefix, message)

    @garbage.paused()
    def _finish(self, found: Match, live: Sequence[object_graph.Node]) -> None:
        """Notes what has been restored, and waits for the rest."""
        self.unused_attributes.update(found.unused)
        for number, obj in _bindings(found):
            self._bind(number, obj)
        deferred.wait(self, found, live)
        self.complete_layers(found)
        slots, self._open_slots = self._open_slots, []  # Restoring a slot comes back here.
        self._open_slots = [pair for pair in slots if not self._offer_slot(*pair)]
        if found.waiting or self._open_slots:
            unfinished.add(self)
        if self.restore_options.strict:
            self._warn_of_untaken_weights(found)

    def _bind(self, number: int, obj: Live) -> None:
        self.object_by_proto_id.setdefault(number, obj)
        self.matched_proto_ids.add(number)
        if compat.last_restore(obj) < self.restore_uid:
            compat.set_last_restore(obj, self.restore_uid)

    def complete_layers(self, found: Match) -> None:
        """Brings up to date what preprocessing layers keep outside their variables."""
        for number, obj in found.composites:
            if isinstance(obj, compat.KerasNormalization):
                obj.finalize_state()  # It computes with copies of its variables.
            elif number in self.graph.identity.vocabularies and vocabularies.can_have(obj):
                self._give_vocabulary(number, obj)

    def _give_vocabulary(self, number: int, layer: tf.keras.layers.Layer) -> None:
        if vocabularies.of(layer) is None:
            key = vocabularies.key_of(self.graph.identity.vocabularies[number].digest)
            if data := self.values.text(key):
                vocabularies.give(layer, data)

    def _warn_of_untaken_weights(self, found: Match) -> None:
        graph = self.graph
        numbers = [
            waiting.number
            for waiting in found.waiting
            if isinstance(waiting.owner, compat.LAYERS)
            and not deferred.can_grow(waiting.owner)
            and not vocabularies.can_have(waiting.owner)
            and waiting.name != "optimizer"  # A later `compile` takes that.
        ]
        taken = self.matched_proto_ids | self._reported_untaken if numbers else ()
        if untaken := [n for n in graph.below(numbers, taken) if not graph.is_incidental(n)]:
            self._reported_untaken.update(untaken)
            logging.warning(
                "%s has weights that their built layer does not take, so the model is not the one "
                "that was saved: %s.",
                self.values.prefix,
                text.some(map(graph.describe, untaken), 6),
            )

    def _offer_slot(self, original: int, slot: compat.SlotRestoration) -> bool:
        """Has an owner that keeps slots by variable make one, or wait for it, once it can."""
        bound = self.object_by_proto_id
        variable, owner = bound.get(original), bound.get(slot.optimizer_id)
        if variable is None or owner is None:
            return False
        if slot.slot_variable_id in bound:
            return True
        position, made = deferred.DeferredNode(self, slot.slot_variable_id), None
        if isinstance(owner, MovingAverages):
            if not isinstance(variables.unwrapped(variable), tf.Variable):
                return False  # It gets its value when Keras's symbolic call ends.
            made = owner.make_slot(variables.unwrapped(variable))
        elif compat.makes_slots(owner):
            made = compat.create_slot(
                owner, slot_variable_position=position, variable=variable, slot_name=slot.slot_name
            )
        if made is not None:
            position.restore(made)
        return True


def _bindings(found: Match) -> list[tuple[int, Live]]:
    """The live objects that have been matched, with their nodes."""
    structure = [(n, obj) for n, obj in found.others if not collect.has_state(obj)]
    pairs = [*found.valued.items(), *structure]
    return [pair for pair in pairs if type(pair[1]) is not children.StandIn]


class NameRestore(compat.NameBasedCoordinator):
    """The same for a name-based file. TensorFlow hands it every object that is added later."""

    def __init__(self, bundle: Bundle, options: RestoreOptions) -> None:
        super().__init__(bundle.prefix)
        # In eager mode several variables can have one name.
        self._values = PendingValues(bundle, options, reusable=True)
        self._options = options

    def checked_plan(self, nodes: Sequence[object_graph.Node], *, is_whole: bool = True) -> Plan:
        entries, strict = self._values.entries, self._options.strict
        plan = match_names.for_objects(nodes, entries, self, strict=strict)
        if is_whole and not plan.items:
            message = "No variable's name matches. It is a name-based checkpoint, from a Saver."
            if strict:
                plan.problems.append(Problem(message, (AssertionError,)))
            elif any(collect.has_state(node.obj) for node in nodes):
                plan_lib.warn_of_no_match(self.save_path, message)
        plan_lib.check(plan, entries, self.save_path)
        return plan

    def prepare(self, nodes: Sequence[object_graph.Node]) -> Action:
        """Checks and reads everything. Returns a function that assigns the values."""
        plan = self.checked_plan(nodes)
        self._values.prefetch([], self._values.entries)
        assignment = Assignment(plan, self._values, self._options)

        def wait_for_later_objects() -> None:
            for node in nodes:
                compat.set_last_restore(node.obj, self.restore_uid)
                compat.name_based_restores(node.obj).add(self)

        return lambda: assignment.run(wait_for_later_objects)

    def eager_restore(self, trackable: Live) -> None:
        plan = self.checked_plan([object_graph.Node(trackable, "")], is_whole=False)
        Assignment(plan, self._values, self._options).run()
