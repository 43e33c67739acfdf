"""The tree of an object graph, whether that is a checkpoint's or a live model's."""

from __future__ import annotations

import collections
import re
from collections.abc import Collection, Iterator, Mapping, Sequence

import tensorflow as tf

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.objects import children, identity, object_graph, vocabularies
from tf_ckpt_ext._src.restore.saved_graph import SavedGraph
from tf_ckpt_ext._src.runtime import walk
from tf_ckpt_ext._src.saveables import naming, variables
from tf_ckpt_ext._src.storage import index
from tf_ckpt_ext._src.warm_start.trees import Unit, Weight, leaf, unique

# Edges to a list whose members count as their model's own.
_MODEL_LAYERS = (compat.FUNCTIONAL, compat.OPERATIONS)
_UNNAMED = (children.UNNAMED_LAYERS, children.UNNAMED_VARIABLES)
_METRIC_VARIABLES = re.compile(r"total|count|(true|false)_(positives|negatives)")
_WEIGHTLESS = (compat.keras_class("metrics.Metric"), compat.SeedGenerator, tf.random.Generator)


def live_graph(*roots: object) -> tuple[SavedGraph, list[compat.Trackable]]:
    """Returns the graph that a save would write, without reading a value, and its objects by node.

    The roots are the children "0", "1" and so on of node 0.
    """
    top = {}
    for position, root in enumerate(roots):
        if (root_node := children.node_for(root)) is not None:
            top[str(position)] = root_node
    nodes = object_graph.walk(children.StandIn(top))
    for node in nodes:
        if variables.is_variable(node.obj) or isinstance(node.obj, compat.ShardedVariable):
            key = node.path + naming.VARIABLE_SUFFIX
            node.attributes = [(naming.VARIABLE_VALUE, key, variables.name_of(node.obj))]
    objects = [node.obj for node in nodes]
    proto = compat.TrackableObjectGraph.FromString(object_graph.serialize(nodes))
    originals = [children.original_of(obj) for obj in objects]
    return SavedGraph(proto, identity.identify_objects(objects)), originals


def is_optimizer(graph: SavedGraph, node_id: int) -> bool:
    if node_id in graph.identity.optimizers or graph.nodes[node_id].slot_variables:
        return True
    has_edges = bool(compat.OPTIMIZER_EDGES & graph.edges(node_id).keys())
    return has_edges and not graph.identity.optimizers and node_id not in graph.identity.layers


def is_variable(graph: SavedGraph, node_id: int) -> bool:
    attributes = graph.nodes[node_id].attributes
    return len(attributes) == 1 and attributes[0].name == naming.VARIABLE_VALUE


def is_weightless(obj: object) -> bool:
    """Returns whether a live object's variables are other state than weights."""
    return isinstance(obj, _WEIGHTLESS) or vocabularies.can_have(obj) or identity.is_optimizer(obj)


class _Builder:
    def __init__(self, graph: SavedGraph) -> None:
        self._graph = graph
        self._seen: set[int] = set()

    def unit(self, node_id: int, parent: Unit | None = None, edge: str | None = None) -> Unit:
        graph = self._graph
        layer = self._graph.identity.layers.get(node_id)
        self._seen.add(node_id)
        is_position = edge is None or edge.isdigit() or edge.startswith(compat.LEGACY_LAYER_EDGE)
        unit = Unit(node_id, parent, [], None if is_position else edge)
        unit.obj = self._object(node_id)
        unit.wiring = graph.identity.wirings.get(node_id, ())
        if layer:
            unit.class_name = layer.class_name
            unit.name = layer.name
            unit.is_named_by_user = layer.is_named_by_user
            unit.is_layer = True
        edges = [pair for pair in self._edges(node_id, unit) if not self._is_left_out(unit, *pair)]
        plain = _without_underscores(edges)
        self._add_weights(unit, edges, plain, is_recorded_layer=bool(layer))
        for name, child in edges:
            if child not in self._seen and graph.has_values(child):
                part = self.unit(child, unit, plain[name])
                if self._is_part(part):
                    unit.parts.append(part)
        _absorb_cell(unit)
        for part in unit.parts:
            _add_name_from_variables(part, unit)
        given = unit.name if unit.is_named_by_user else ""
        unit.labels = unique([given, unit.attribute, unit.name, edge])
        return unit

    def _add_weights(
        self,
        unit: Unit,
        edges: Sequence[tuple[str, int]],
        plain: Mapping[str, str],
        *,
        is_recorded_layer: bool,
    ) -> None:
        """`plain` has each edge's name as a user would write it."""
        edges_to = walk.grouped(edges, lambda edge: edge[1])
        for name, child in edges:
            if not is_variable(self._graph, child) or child in self._seen:
                continue
            self._seen.add(child)
            attributes = [plain[other] for other, _ in edges_to[child]]
            stored = self._graph.nodes[child].attributes[0]
            key = stored.checkpoint_key
            labels = [*attributes, leaf(stored.full_name)]
            if name.isdigit() or is_recorded_layer:
                labels = [leaf(stored.full_name), *attributes]
            shape = self._shape(child, key)
            weight = Weight(child, unit, unique(labels), key, stored.full_name, attributes, shape)
            weight.obj = self._object(child)
            unit.weights.append(weight)
        _prefer_unique_labels(unit.weights)

    def _edges(self, node_id: int, unit: Unit) -> Iterator[tuple[str, int]]:
        """Yields a model's layers in their order, and then its attributes."""
        edges = self._graph.edges(node_id)
        layers = [name for name in edges if name.startswith(compat.LEGACY_LAYER_EDGE)]
        layers.sort(key=lambda name: int(name.removeprefix(compat.LEGACY_LAYER_EDGE)))
        for name in layers:
            yield name, edges[name]
        unit.is_layer |= bool(layers) or compat.OPERATIONS in edges
        all_layers = list(filter(compat.LEGACY_ANY_LAYER_EDGE.fullmatch, edges))
        unit.layer_count += len(all_layers)
        if compat.OPERATIONS in edges:
            unit.layer_count += len(self._graph.edges(edges[compat.OPERATIONS]))
        yield from self._edges_through(_MODEL_LAYERS, edges, unit)
        yield from self._attribute_edges(edges, unit, {*layers, *all_layers})

    def _edges_through(
        self, names: Sequence[str], edges: Mapping[str, int], unit: Unit
    ) -> Iterator[tuple[str, int]]:
        """Yields the edges of the named children, as if they were their parent's own."""
        for name in names:
            if name in edges:
                yield from self._edges(edges[name], unit)

    def _attribute_edges(
        self, edges: Mapping[str, int], unit: Unit, layers: Collection[str]
    ) -> Iterator[tuple[str, int]]:
        # On a Keras object, these repeat other edges. On a module they are the user's own.
        last = {name: child for name, child in edges.items() if name in compat.MODEL_BOOKS}
        passed_over = {*layers, *last, *_MODEL_LAYERS, *_UNNAMED, *compat.TRACKING_ATTRIBUTES}
        for name, child in edges.items():
            is_cell_again = name.startswith("cell-") and "cells" in edges
            if not (name in passed_over or is_cell_again):
                yield name, child
        yield from self._edges_through(_UNNAMED, edges, unit)
        yield from last.items()

    def _object(self, node_id: int) -> compat.Trackable:
        return None

    def _shape(self, node_id: int, key: str) -> tuple[int, ...]:
        raise NotImplementedError

    def _is_left_out(self, unit: Unit, edge: str, child: int) -> bool:
        raise NotImplementedError

    def _is_part(self, unit: Unit) -> bool:
        return bool(unit.all_weights)


class LiveBuilder(_Builder):
    """Judges objects by what they are, whatever their names."""

    def __init__(self, graph: SavedGraph, objects: Sequence[compat.Trackable]) -> None:
        super().__init__(graph)
        self._objects = objects
        self.left_out: list[int] = []

    def _object(self, node_id: int) -> compat.Trackable:
        return self._objects[node_id]

    def _shape(self, node_id: int, key: str) -> tuple[int, ...]:
        return tuple(self._objects[node_id].shape)

    def _is_left_out(self, unit: Unit, edge: str, child: int) -> bool:
        obj = self._objects[child]
        is_other_state = isinstance(unit.obj, compat.keras_class("layers.RNN")) and edge == "states"
        if is_variable(self._graph, child):
            is_counter = tf.as_dtype(obj.dtype).is_integer and not len(obj.shape)
            is_other_state |= self._graph.is_incidental(child) or (is_counter and not unit.is_layer)
        if is_other_state or is_weightless(obj):
            self.left_out.append(child)
            return True
        return False


class SavedBuilder(_Builder):
    """A file has only names to judge by, so it keeps whatever has a name in `wanted`."""

    def __init__(
        self, graph: SavedGraph, entries: Mapping[str, index.Entry], wanted: Collection[str]
    ) -> None:
        super().__init__(graph)
        self._entries = entries
        self._wanted = wanted

    def _shape(self, node_id: int, key: str) -> tuple[int, ...]:
        if key not in self._entries:
            return ()
        return self._entries[key].shape

    def _is_left_out(self, unit: Unit, edge: str, child: int) -> bool:
        graph = self._graph
        is_own = child in graph.identity.layers or edge.strip("_") in self._wanted
        if edge == compat.LOOKUP_EDGE or (edge == "states" and "cell" in graph.edges(unit.node_id)):
            return True
        if compat.WEIGHTLESS_EDGES.fullmatch(edge) and not is_own:
            return True
        if is_variable(graph, child):
            return graph.is_incidental(child)
        if child in graph.identity.vocabularies:
            return True
        is_known = child in graph.identity.optimizers or graph.nodes[child].slot_variables
        holds_own = any(name.strip("_") in self._wanted for name in graph.edges(child))
        return is_optimizer(graph, child) and not is_own and (is_known or not holds_own)

    def _is_part(self, unit: Unit) -> bool:
        """A file does not mark its metrics, which only the names of their variables give away."""
        names = {leaf(weight.variable_name) for weight in unit.all_weights}
        is_metric = all(_METRIC_VARIABLES.fullmatch(name) for name in names)
        return not is_metric or (bool(names) and names.issubset(self._wanted))


def _without_underscores(edges: Sequence[tuple[str, int]]) -> dict[str, str]:
    """So `_kernel` is `kernel`, unless the object has both. Returns the new names by the old."""
    children_by_name = collections.defaultdict(set)
    for name, child in edges:
        children_by_name[name.strip("_")].add(child)
    plain = {}
    for name, _ in edges:
        is_ambiguous = len(children_by_name[name.strip("_")]) > 1
        plain[name] = name if is_ambiguous else name.strip("_")
    return plain


def _prefer_unique_labels(weights: Sequence[Weight]) -> None:
    """In a flat list of variables, many are called "kernel", and only their places differ."""
    if len({weight.labels[0] for weight in weights}) < len(weights):
        for weight in weights:
            weight.labels = unique([*weight.attributes, *weight.labels])


def _absorb_cell(unit: Unit) -> None:
    """An RNN layer or a wrapper stands for its cell, so adding a wrapper changes nothing."""
    if not unit.weights and [part.attribute for part in unit.parts] == ["cell"]:
        (cell,) = unit.parts
        unit.weights = cell.weights
        unit.parts = cell.parts
        for member in (*unit.weights, *unit.parts):
            member.parent = unit
            member.labels += [f"{outer}/{member.labels[0]}" for outer in cell.labels]


def _add_name_from_variables(part: Unit, parent: Unit) -> None:
    """A file without our record has a layer's name only in the names of its variables."""
    if part.attribute is None and len(part.labels) == 1:
        shared = parent.scopes if len(parent.parts) > 1 else part.scopes[:-1]
        part.name = next((scope for scope in part.scopes if scope not in shared), "")
        part.labels = unique([part.name, *part.labels])
