"""The object graph of a checkpoint, with what we recorded about its nodes."""

from __future__ import annotations

import functools
from collections.abc import Container, Iterable

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.objects import identity, legacy, object_graph, seeds, vocabularies
from tf_ckpt_ext._src.runtime import walk
from tf_ckpt_ext._src.saveables import naming
from tf_ckpt_ext._src.storage.bundle import Bundle


def variable_names(bundle: Bundle) -> dict[str, str]:
    """Returns the names that the variables of an object-based checkpoint had, by key."""
    graph = compat.TrackableObjectGraph.FromString(bundle.text(object_graph.KEY) or b"")
    names = {}
    for node in graph.nodes:
        for attribute in node.attributes:
            names[attribute.checkpoint_key] = attribute.full_name
    return names


class SavedGraph:
    def __init__(self, proto: compat.TrackableObjectGraph, recorded: identity.Identity) -> None:
        self.proto = proto
        self.nodes = proto.nodes
        self.identity = recorded

    @classmethod
    def read(cls, bundle: Bundle) -> SavedGraph | None:
        """Returns None for a name-based checkpoint."""
        serialized = bundle.text(object_graph.KEY)
        if serialized is None:
            return None
        return cls(compat.TrackableObjectGraph.FromString(serialized), identity.read(bundle))

    def edges(self, node_id: int) -> dict[str, int]:
        """Returns the ids of a node's children, by name."""
        stored = {edge.local_name: edge.node_id for edge in self.nodes[node_id].children}
        return legacy.without_register(stored)

    def keys(self, node_id: int) -> list[str]:
        return [attribute.checkpoint_key for attribute in self.nodes[node_id].attributes]

    def variable_name(self, node_id: int) -> str:
        """Returns the name that a node's variable had in the program that saved it."""
        return self.nodes[node_id].attributes[0].full_name

    def vocabulary_key(self, node_id: int) -> str:
        """Returns where a layer's words are stored. Empty if it had none."""
        vocabulary = self.identity.vocabularies.get(node_id)
        if not vocabulary:
            return ""
        return vocabularies.key_of(vocabulary.digest)

    def has_values(self, node_id: int) -> bool:
        """Returns whether there is a value at or below a node."""
        node = self.nodes[node_id]
        if node.HasField("has_checkpoint_values"):
            return node.has_checkpoint_values.value
        return bool(node.children or node.attributes or node.slot_variables)

    def has_slots(self, node_id: int) -> bool:
        """Returns whether an optimizer had been built when it was saved."""
        return bool(self.identity.optimizers[node_id].weights or self.nodes[node_id].slot_variables)

    def below(self, node_ids: Iterable[int], without: Iterable[int] = ()) -> list[int]:
        """Returns the nodes with values at or below `node_ids`, short of the nodes in `without`."""
        reached = walk.reachable(node_ids, self.owned_by, without=without)
        return [node_id for node_id in reached if self.nodes[node_id].attributes]

    def has_weights(self, node_id: int) -> bool:
        """Returns whether there is a value at or below a node that somebody would miss."""
        return not all(self.is_incidental(below) for below in self.below([node_id]))

    def keys_of_all(self, node_ids: Iterable[int]) -> set[str]:
        keys: set[str] = set()
        for node_id in node_ids:
            keys.update(self.keys(node_id))
        return keys

    def keys_below(self, node_ids: Iterable[int]) -> set[str]:
        return self.keys_of_all(self.below(node_ids))

    def owned_by(self, node_id: int) -> list[int]:
        """An optimizer owns its slots, and not the weights of its model."""
        node = self.nodes[node_id]
        owned = {edge.local_name: edge.node_id for edge in node.children}
        if node_id in self.identity.optimizers or not compat.OPTIMIZER_EDGES.isdisjoint(owned):
            owned.pop(object_graph.BORROWED, None)
        return [*owned.values()] + [slot.slot_variable_node_id for slot in node.slot_variables]

    def path(self, node_id: int) -> str:
        """Of a node with values."""
        return naming.path_of(self.keys(node_id)[0])

    def describe(self, node_id: int) -> str:
        """Returns a node with values, as the user knows it and as the file does."""
        return naming.describe(self.variable_name(node_id), self.path(node_id))

    def is_incidental(self, node_id: int) -> bool:
        """A seed or the save counter, which nobody misses where nothing takes it."""
        first = self.nodes[node_id].attributes[0]
        is_seed = seeds.is_seed_key(first.checkpoint_key) or seeds.is_seed_key(first.full_name)
        return is_seed or self.path(node_id) == naming.SAVE_COUNTER

    def keys_outside(self, matched: Container[int]) -> list[str]:
        """Returns the keys of the values that somebody would miss, of the nodes not `matched`."""
        keys = []
        for node_id, node in enumerate(self.nodes):
            if node_id not in matched and node.attributes and not self.is_incidental(node_id):
                keys += self.keys(node_id)
        return keys

    @functools.cached_property
    def edge_names(self) -> set[str]:
        return {edge.local_name for node in self.nodes for edge in node.children}

    @property
    def has_registered_saver(self) -> bool:
        return any(node.HasField("registered_saver") for node in self.nodes)

    @property
    def origin(self) -> str | None:
        """What wrote the file, if a Keras 3 model cannot match it."""
        names = self.edge_names
        if compat.EXPORTED_VARIABLES in names:
            return "It is from Keras's model.export(), which keeps the weights in one flat list."
        if f"{compat.LEGACY_LAYER_EDGE}0" in names:
            return "It was written by Keras 2, whose models have another layout."
        return None
