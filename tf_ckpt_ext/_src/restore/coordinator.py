"""What one restore by the object graph knows: the file's values, and which objects have them."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Mapping

from tf_ckpt_ext._src import collect, compat
from tf_ckpt_ext._src.objects import children, identity, object_graph, untracked
from tf_ckpt_ext._src.restore import match_objects
from tf_ckpt_ext._src.restore.match_objects import Live, Match
from tf_ckpt_ext._src.restore.pending import PendingValues
from tf_ckpt_ext._src.restore.plan import Plan
from tf_ckpt_ext._src.restore.saved_graph import SavedGraph
from tf_ckpt_ext._src.saveables import shares, variables
from tf_ckpt_ext._src.saveables.options import RestoreOptions
from tf_ckpt_ext._src.storage import records
from tf_ckpt_ext._src.storage.bundle import Bundle, TensorRequest

_SPARE_BYTES = 16 << 20  # Less is not worth holding a checkpoint's files open.

# The restores that wait for objects. Those objects, or their parents, keep them alive.
unfinished: weakref.WeakSet[Coordinator] = weakref.WeakSet()


@dataclasses.dataclass
class Wait:
    """What a restore is waiting for one layer, optimizer, module or Checkpoint to make."""

    owner: weakref.ref[Live]  # Weak, since it is what keeps the restore alive.
    node_ids: list[int] = dataclasses.field(default_factory=list)  # The nodes held for it.
    # Where TensorFlow keeps those: the owner or one of its containers, and a child's name.
    parents: list[tuple[weakref.ref[Live], str]] = dataclasses.field(default_factory=list)


class Coordinator(compat.RestoreCoordinator):
    """Subclasses TensorFlow's, so that its status object and its deferral work with ours."""

    def __init__(
        self, view: object_graph.View, bundle: Bundle, graph: SavedGraph, options: RestoreOptions
    ) -> None:
        self.graph = graph
        self.restore_options = options
        self.values = PendingValues(bundle, options)
        super().__init__(
            graph.proto, bundle.prefix, None, self.values, {}, view, options.tensorflow, None
        )
        self.expect_partial = True  # Until it is applied, there is nothing to warn of.
        # The slots that lack their variable or their owner yet, each with the variable's node.
        self.open_slots = []
        for variable_id, slots in self.slot_restorations.items():
            self.open_slots += [(variable_id, slot) for slot in slots]
        self.slot_restorations.clear()
        self.checked_optimizers: set[int] = set()  # By node: those whose slots have been checked.
        self.replaced: set[int] = set()  # The nodes whose values a later restore has made obsolete.
        self.waits: dict[int, Wait] = {}  # By the owner's id.
        # By id: the layers that the resumed run had yet to build. They need no values.
        self.new_layers: weakref.WeakValueDictionary[int, Live] = weakref.WeakValueDictionary()
        self._held: list[untracked.Node] = []  # The base class refers to objects weakly.
        self._valued: set[int] = set()  # The nodes with values, once they are asked for.

    @property
    def expect_partial(self) -> bool:
        return self.expect_partial_attr

    @expect_partial.setter
    def expect_partial(self, value: bool) -> None:
        compat.RestoreCoordinator.expect_partial.fset(self, value)
        if value and self in unfinished:
            self.values.keep_only(self._awaited_keys(self.object_by_proto_id))

    def is_finished(self) -> bool:
        """Returns whether every value has been taken."""
        self._valued = self._valued or set(self.graph.below([0]))
        return self._valued <= self.matched_proto_ids

    def match(self, node_id: int, obj: Live) -> Match:
        """Pairs what is under `obj` with what is under a node."""
        bound = self.object_by_proto_id
        match = match_objects.match_graph(self.graph, node_id, obj, self.graph_view, bound)
        if self.options.experimental_skip_slot_variables:
            for node in self.graph.nodes:
                for slot in node.slot_variables:
                    match.matched.pop(slot.slot_variable_node_id, None)
        return match

    def plan(
        self, match: Match, saveables_of: match_objects.SaveablesOf = collect.object_saveables
    ) -> Plan:
        entries = self.values.entries
        return match_objects.make_plan(match, self.graph, entries, self.restore_uid, saveables_of)

    def read(self, match: Match, plan: Plan) -> None:
        """Reads the values of the root's plan, and those that later objects may want."""
        later = self.values.entries.keys() - {object_graph.KEY, identity.KEY}
        if self.values.workers:
            later = {key for key in later if not key.startswith(shares.PREFIX)}
        spare = self._spare_keys(later - {request.key for request in plan.requests}, match)
        self.values.prefetch(plan.requests, later - spare, spare)

    def bind(self, match: Match) -> None:
        """Notes that the objects of a match have been restored."""
        self.unused_attributes.update(match.unused)
        for node_id, obj in match.bindings:
            self.object_by_proto_id.setdefault(node_id, obj)
            self.matched_proto_ids.add(node_id)
            if isinstance(obj, untracked.Node):
                self._held.append(obj)
            if compat.last_restore(obj) < self.restore_uid:
                compat.set_last_restore(obj, self.restore_uid)

    def wait_on(self, owner: Live) -> Wait:
        unfinished.add(self)
        if id(owner) not in self.waits or self.waits[id(owner)].owner() is not owner:
            self.waits[id(owner)] = Wait(weakref.ref(owner))
        return self.waits[id(owner)]

    def _spare_keys(self, unused: set[str], match: Match) -> set[str]:
        """Those that nothing waits for, if they are large. A strict restore checks them all.

        To read and drop them would not do: with oneDNN, TensorFlow never gives that memory back.
        """

        def is_large(keys: set[str]) -> bool:
            return self.values.size_of(map(TensorRequest, keys)) > _SPARE_BYTES

        if self.restore_options.strict or not is_large(unused):
            return set()
        unawaited = unused - self._awaited_keys(dict(match.bindings))
        spare = {key for key in unawaited if not key.startswith(records.PREFIX)}
        if is_large(spare):
            return spare
        return set()

    def _awaited_keys(self, bound: Mapping[int, Live]) -> set[str]:
        """Returns the keys of the values that an unbuilt layer, optimizer or module waits for."""
        owners = [node_id for node_id in bound if self._may_take_more(node_id, bound)]
        return self.graph.keys_below(owners)

    def _may_take_more(self, node_id: int, bound: Mapping[int, Live]) -> bool:
        obj = bound[node_id]
        if variables.is_variable(obj) or children.is_container(obj):
            return False
        if children.is_unbuilt(obj) or identity.is_optimizer(obj):
            return True
        if not match_objects.can_grow(obj):
            return False
        return not any(below in bound for below in self.graph.below([node_id]))
