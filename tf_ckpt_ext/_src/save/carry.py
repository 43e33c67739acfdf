"""Takes the values that a restore still holds for unbuilt objects into the next checkpoint."""

from __future__ import annotations

from typing import Any

from absl import logging

from tf_ckpt_ext._src import compat, errors
from tf_ckpt_ext._src.objects import children, identity, object_graph, vocabularies
from tf_ckpt_ext._src.restore import coordinator, match_objects
from tf_ckpt_ext._src.runtime import text, warn
from tf_ckpt_ext._src.saveables import saveables
from tf_ckpt_ext._src.storage.bundle import TensorRequest


class Carrier:
    """Adds one restore's waiting nodes to a walk of the live objects."""

    def __init__(self, restore: coordinator.Coordinator) -> None:
        self._restore = restore
        self._graph = restore.graph
        self._objects = dict(restore.object_by_proto_id)  # By node, with those that stand in.
        self._node_ids = {id(obj): node_id for node_id, obj in self._objects.items()}
        self._can_grow: dict[int, bool] = {}  # By id: what a container inherits from its owner.
        self._left_behind: list[int] = []
        self._unbuilt_optimizers: set[int] = set()

    def with_waiting(self, obj: object, by_name: children.Children) -> children.Children:
        """Returns the children of `obj`, with those that this restore holds for it."""
        node_id = self._node_ids.get(id(obj))
        if node_id is None:
            return by_name
        if children.is_container(obj):
            can_grow = self._can_grow.get(id(obj), False)
        else:
            can_grow = match_objects.can_grow(obj)
        if can_grow and identity.is_optimizer(obj):
            self._unbuilt_optimizers.add(node_id)
        by_name = dict(by_name)
        for name, child_id in self._graph.edges(node_id).items():
            if name not in by_name and self._is_held(child_id):
                if can_grow:
                    by_name[name] = self._object_for(child_id)
                elif not vocabularies.can_have(obj):
                    self._left_behind.append(child_id)
            if name in by_name:
                self._node_ids.setdefault(id(by_name[name]), child_id)
                self._objects.setdefault(child_id, by_name[name])
                self._can_grow.setdefault(id(by_name[name]), can_grow)
        return by_name

    def _is_held(self, node_id: int) -> bool:
        replaced = self._restore.replaced
        is_obsolete = replaced and replaced.issuperset(self._graph.below([node_id]))
        return self._graph.has_values(node_id) and not is_obsolete

    def _object_for(self, node_id: int) -> compat.Trackable:
        if node_id not in self._objects:
            restore = self._restore
            is_pending = (
                node_id not in restore.matched_proto_ids and node_id not in restore.replaced
            )
            if is_pending:
                self._objects[node_id] = self._carried(node_id)
            else:
                self._objects[node_id] = children.StandIn({})
        return self._objects[node_id]

    def _carried(self, node_id: int) -> children.StandIn:
        values = self._restore.values
        stored = []
        try:
            for attribute in self._graph.nodes[node_id].attributes:
                key = attribute.checkpoint_key
                record = values.text(saveables.pipeline_record_key(key))
                # Some saveables, such as a table, store several keys under one attribute.
                keys = [key] if key in values.entries else self._keys_from(key)
                tensors = {k[len(key) :]: values.get(TensorRequest(k)) for k in keys}
                stored.append(
                    children.StoredValue(attribute.name, attribute.full_name, tensors, record)
                )
        except errors.CheckpointError as error:
            logging.warning("This save lacks %s. %s", self._graph.describe(node_id), error)
            return children.StandIn({})
        return children.StandIn({}, stored=stored)

    def _keys_from(self, start: str) -> list[str]:
        return [key for key in self._restore.values.entries if key.startswith(start)]

    def complete(self, nodes: list[object_graph.Node], recorded: identity.Identity) -> None:
        """Adds the slots that wait with their variables, and what was recorded of carried nodes."""
        new_ids = {id(node.obj): new_id for new_id, node in enumerate(nodes)}
        moved = {n: new_ids[id(obj)] for n, obj in self._objects.items() if id(obj) in new_ids}
        self._add_slots(nodes, moved)
        self._add_identity(nodes, moved, recorded)

    def _add_slots(self, nodes: list[object_graph.Node], moved: dict[int, int]) -> None:
        """`moved` has the new node for each saved one."""
        for node_id, new_id in moved.items():
            for slot in self._graph.nodes[node_id].slot_variables:
                original = moved.get(slot.original_variable_node_id)
                is_new = slot.slot_variable_node_id not in self._objects
                if original is not None and is_new:
                    value = self._object_for(slot.slot_variable_node_id)
                    object_graph.add_slot(nodes, nodes[new_id], slot.slot_name, original, value)

    def _add_identity(
        self, nodes: list[object_graph.Node], moved: dict[Any, int], recorded: identity.Identity
    ) -> None:
        saved = self._graph.identity
        for node_id, new_id in moved.items():
            is_carried = isinstance(nodes[new_id].obj, children.StandIn)
            if is_carried:
                recorded.copy_layer(saved, node_id, new_id)
            if node_id in saved.unbuilt and is_carried:
                recorded.unbuilt.add(new_id)
            elif node_id not in saved.unbuilt:  # The run has built it, if only in another process.
                recorded.unbuilt.discard(new_id)
            if node_id in saved.optimizers and (is_carried or node_id in self._unbuilt_optimizers):
                weights = [moved.get(weight) for weight in saved.optimizers[node_id].weights]
                recorded.optimizers[new_id] = saved.optimizers[node_id]._replace(weights=weights)
            if is_carried and node_id in saved.vocabularies:
                key = self._graph.vocabulary_key(node_id)
                recorded.vocabularies[new_id] = saved.vocabularies[node_id]
                recorded.words[key] = self._restore.values.text(key) or b""

    def warn_of_dropped(self, *, is_carrying: bool) -> None:
        """Names what the save leaves behind, unless the program said that it expects that."""
        restore = self._restore
        graph = self._graph
        carried = [n for n, obj in self._objects.items() if getattr(obj, "stored", None)]
        left = [] if restore.expect_partial else self._left_behind
        node_ids = graph.below(left, {*restore.matched_proto_ids, *restore.replaced, *carried})
        if not is_carrying:
            node_ids += carried
        dropped = [graph.describe(n) for n in node_ids if not graph.is_incidental(n)]
        if carried and not dropped:  # TensorFlow would say at exit that they were never restored.
            compat.RestoreCoordinator.expect_partial.fset(restore, True)
        if dropped:
            warn.once(
                restore,
                "This save leaves out values of %s that nothing has taken: %s. If that is meant, "
                "call expect_partial() on the status of the restore.",
                restore.values.prefix,
                text.some(dropped, 6),
            )


def walk(view: object_graph.View) -> tuple[list[object_graph.Node], list[Carrier]]:
    """Walks the live objects and what waits for them. A later restore's values come first."""
    restores = sorted(coordinator.unfinished, key=lambda restore: -restore.restore_uid)
    carriers = [Carrier(restore) for restore in restores if not restore.is_finished()]

    def children_of(obj: compat.Trackable) -> children.Children:
        by_name = view.children_of(obj)
        for carrier in carriers:
            by_name = carrier.with_waiting(obj, by_name)
        return by_name

    return object_graph.walk(view.root, children_of), carriers
