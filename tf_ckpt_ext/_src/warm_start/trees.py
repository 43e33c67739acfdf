"""A model as its user thinks of it: layers with weights. Files and live models both become one."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Iterator, Sequence

import tensorflow as tf

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.restore.saved_graph import SavedGraph
from tf_ckpt_ext._src.state import children, identity, object_graph, variables

# Edges to a list whose members count as their model's own.
_SPLICED = (
    compat.FUNCTIONAL,
    compat.OPERATIONS,
    children.UNNAMED_LAYERS,
    children.UNNAMED_VARIABLES,
)
_METRIC_VARIABLES = re.compile(r"total|count|(true|false)_(positives|negatives)")
# What Keras 2 called the weights that Keras 3 has renamed.
_OLD_NAMES = {"kernel": "depthwise_kernel", "adapt_mean": "mean", "adapt_variance": "variance"}


@dataclasses.dataclass(eq=False)
class Named:
    number: int  # Its node in the object graph.
    parent: Unit | None
    labels: list[str]  # What the user may call it. The first is shown.

    def names_under(self, root: Unit) -> list[str]:
        """Every spelling of its path."""
        if self is root or self.parent is None:
            return [""]
        stems = self.parent.names_under(root)
        return [f"{stem}/{label}".lstrip("/") for stem in stems for label in self.labels]


@dataclasses.dataclass(eq=False)
class Weight(Named):
    key: str
    variable_name: str
    attributes: list[str]


@dataclasses.dataclass(eq=False)
class Unit(Named):
    """A layer, a module, or a list or dict of those. It has weights at or below it."""

    attribute: str | None = None  # None if it is known only by its position.
    given_name: str | None = None
    is_layer: bool = False
    weights: list[Weight] = dataclasses.field(default_factory=list)
    parts: list[Unit] = dataclasses.field(default_factory=list)

    def below(self) -> Iterator[Unit | Weight]:
        yield from self.weights
        for part in self.parts:
            yield part
            yield from part.below()

    @functools.cached_property
    def all_weights(self) -> list[Weight]:
        return [named for named in self.below() if isinstance(named, Weight)]

    @functools.cached_property
    def scopes(self) -> list[str]:
        """What the names of all its variables have in their paths, which includes its own name."""
        first, *rest = (weight.variable_name.split("/")[:-1] for weight in self.all_weights)
        return [scope for scope in first if all(scope in other for other in rest)]

    def weight_like(self, other: Weight) -> Weight | None:
        """Its weight under the same attribute as `other`, or else of the same name."""
        old = [_OLD_NAMES[name] for name in other.attributes if name in _OLD_NAMES]
        for names in (other.attributes, old):
            if found := [weight for weight in self.weights if set(weight.attributes) & set(names)]:
                return found[0]
        found = [w for w in self.weights if _leaf(w.variable_name) == _leaf(other.variable_name)]
        is_named = _leaf(other.variable_name) not in ("", "Variable")
        return found[0] if len(found) == 1 and is_named else None


def _leaf(variable_name: str) -> str:
    return variable_name.rpartition("/")[2]


def live_graph(*roots: object) -> tuple[SavedGraph, list[compat.Trackable]]:
    """The graph that a save would write, without reading a value, and its objects by node.

    The roots are the children "0", "1" and so on of node 0.
    """
    top = {str(n): root for n, root in enumerate(map(children.node_for, roots)) if root is not None}
    nodes = object_graph.walk(children.StandIn(top))
    for node in nodes:
        if variables.is_variable(node.obj) or isinstance(node.obj, compat.ShardedVariable):
            key = node.path + object_graph.VARIABLE_SUFFIX
            node.attributes = [(object_graph.VARIABLE_VALUE, key, variables.name_of(node.obj))]
    objects = [node.obj for node in nodes]
    proto = compat.TrackableObjectGraph.FromString(object_graph.serialize(nodes))
    return SavedGraph(proto, identity.of(objects)), objects


def is_optimizer(graph: SavedGraph, number: int) -> bool:
    has_slots = bool(graph.nodes[number].slot_variables)
    return (
        number in graph.identity.optimizers
        or has_slots
        or bool(compat.OPTIMIZER_EDGES & graph.edges(number).keys())
    )


def is_variable(graph: SavedGraph, number: int) -> bool:
    attributes = graph.nodes[number].attributes
    return len(attributes) == 1 and attributes[0].name == object_graph.VARIABLE_VALUE


def build(graph: SavedGraph, root: int, objects: Sequence[compat.Trackable] = ()) -> Unit:
    """The tree under a node. A live graph comes with its `objects`."""
    return _Builder(graph, objects).unit(root, None, None)


class _Builder:
    def __init__(self, graph: SavedGraph, objects: Sequence[compat.Trackable]) -> None:
        self._graph, self._objects = graph, objects
        self._seen: set[int] = set()

    def unit(self, number: int, parent: Unit | None, edge: str | None) -> Unit:
        graph, layer = self._graph, self._graph.identity.layers.get(number)
        self._seen.add(number)
        is_position = edge is None or edge.isdigit() or edge.startswith(compat.LEGACY_LAYER_EDGE)
        attribute = None if is_position else (edge or "").strip("_")
        unit = Unit(number, parent, [], attribute, is_layer=layer is not None)
        unit.given_name = layer.name if layer and layer.is_named_by_user else None
        edges = list(self._edges(number, unit))
        for name, child in edges:
            if (
                is_variable(graph, child)
                and child not in self._seen
                and self._is_weight(child, unit)
            ):
                self._seen.add(child)
                attributes = [other.strip("_") for other, node in edges if node == child]
                key, variable_name = (
                    graph.keys(child)[0],
                    graph.nodes[child].attributes[0].full_name,
                )
                own_name = (
                    [] if _leaf(variable_name) in ("", "Variable") else [_leaf(variable_name)]
                )
                labels = (
                    [*own_name, *attributes]
                    if name.isdigit() or layer
                    else [*attributes, *own_name]
                )
                unit.weights.append(
                    Weight(child, unit, _unique(labels), key, variable_name, attributes)
                )
        for name, child in edges:
            if (
                child not in self._seen
                and not is_variable(graph, child)
                and self._may_be_part(child)
            ):
                part = self.unit(child, unit, name)
                unit.parts += [part] if part.all_weights and not self._is_metric(part) else []
        _absorb_cell(unit)
        for part in unit.parts:
            _add_name_from_variables(part, unit)
        names = [unit.given_name, attribute, layer and layer.name, edge]
        unit.labels = _unique([name for name in names if name])
        return unit

    def _edges(self, number: int, unit: Unit) -> Iterator[tuple[str, int]]:
        """A model's layers in their order, and then its attributes."""
        edges = self._graph.edges(number)
        layers = [name for name in edges if name.startswith(compat.LEGACY_LAYER_EDGE)]
        layers.sort(key=lambda name: int(name.removeprefix(compat.LEGACY_LAYER_EDGE)))
        yield from ((name, edges[name]) for name in layers)
        unit.is_layer |= bool(layers) or compat.OPERATIONS in edges
        for name in _SPLICED[:2]:
            if name in edges:
                yield from self._edges(edges[name], unit)
        for name, child in edges.items():
            is_repeat = compat.is_bookkeeping(name) or (
                name.startswith("cell-") and "cells" in edges
            )
            if not (
                name in layers or name in _SPLICED or is_repeat or self._is_passed_over(name, child)
            ):
                yield name, child
        for name in _SPLICED[2:]:
            if name in edges:
                yield from self._edges(edges[name], unit)

    def _is_passed_over(self, name: str, child: int) -> bool:
        """A user may have a layer or a weight under one of those names."""
        is_own = child in self._graph.identity.layers and name != "root"
        return bool(compat.WEIGHTLESS_EDGES.fullmatch(name)) and (
            name == compat.LOOKUP_EDGE or not is_own
        )

    def _may_be_part(self, number: int) -> bool:
        graph = self._graph
        return (
            graph.has_values(number)
            and not is_optimizer(graph, number)
            and number not in graph.identity.vocabularies
        )

    def _is_weight(self, number: int, unit: Unit) -> bool:
        if self._graph.is_incidental(number):
            return False
        variable = self._objects[number] if self._objects else None
        is_counter = (
            variable is not None
            and tf.as_dtype(variable.dtype).is_integer
            and not len(variable.shape)
        )
        return unit.is_layer or not is_counter

    def _is_metric(self, unit: Unit) -> bool:
        obj = self._objects[unit.number] if self._objects else None
        kinds = (compat.KerasMetric, tf.keras.metrics.Metric)
        return isinstance(obj.original if type(obj) is children.StandIn else obj, kinds) or all(
            _METRIC_VARIABLES.fullmatch(_leaf(weight.variable_name)) for weight in unit.all_weights
        )


def _unique(labels: list[str]) -> list[str]:
    return list(dict.fromkeys(labels))


def _absorb_cell(unit: Unit) -> None:
    """An RNN layer or a wrapper stands for its cell, so adding a wrapper changes nothing."""
    if not unit.weights and [part.attribute for part in unit.parts] == ["cell"]:
        (cell,) = unit.parts
        unit.weights, unit.parts = cell.weights, cell.parts
        for member in (*unit.weights, *unit.parts):
            member.parent = unit
            member.labels += [
                f"{outer}/{label}" for outer in cell.labels for label in member.labels[:1]
            ]


def _add_name_from_variables(part: Unit, parent: Unit) -> None:
    """A file without our record has a layer's name only in the names of its variables."""
    if part.attribute is None and len(part.labels) == 1:
        shared = parent.scopes if len(parent.parts) > 1 else part.scopes[:-1]
        part.labels[:0] = [scope for scope in part.scopes if scope not in shared][:1]


def from_flat_list(graph: SavedGraph, variables: int) -> Unit:
    """For `model.export`, which keeps only a list. Neighbours with one scope are one layer."""
    root, last_scope = Unit(0, None, [], is_layer=True), None
    for number in graph.edges(variables).values():
        name = graph.nodes[number].attributes[0].full_name
        scope, _, leaf = name.rpartition("/")
        if graph.is_incidental(number):
            continue
        if scope != last_scope or any(leaf in weight.labels for weight in root.parts[-1].weights):
            root.parts.append(Unit(number, root, [scope or str(len(root.parts))], is_layer=True))
            last_scope = scope
        layer = root.parts[-1]
        layer.labels = _unique([*layer.labels, *scope.split("/")[1:]])
        layer.weights.append(Weight(number, layer, [leaf], graph.keys(number)[0], name, []))
    return root


def flattened(root: Unit) -> Unit:
    """The layers of a live tree in one list, to pair with `from_flat_list`."""
    units = [root, *(named for named in root.below() if isinstance(named, Unit))]
    parts = [dataclasses.replace(u, attribute=None, parts=[]) for u in units if u.weights]
    return Unit(root.number, None, [], is_layer=True, parts=parts)
