"""What a warm start loads into: its tree, its skipped weights, and how a file would list it."""

from __future__ import annotations

import collections
import dataclasses
import fnmatch
import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import TypeAlias

import tensorflow as tf

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.runtime import text, walk
from tf_ckpt_ext._src.saveables import variables
from tf_ckpt_ext._src.warm_start import conversions, graph_trees
from tf_ckpt_ext._src.warm_start.trees import Layout, Unit, Weight

# A glob, or the object itself.
Skip: TypeAlias = str | tf.Module | tf.keras.layers.Layer | tf.Variable


class Target:
    """A live layer, module, variable or list of those."""

    def __init__(
        self,
        obj: compat.Trackable,
        skip: Sequence[Skip],
        name_counts: collections.Counter[str],
        *,
        is_entry: bool,
    ) -> None:
        """Numbers those of its weights' names that `name_counts` has already.

        An entry of a dict has its own name in front of the names of its weights.
        """
        self.obj = obj
        self.graph, self.objects = graph_trees.live_graph(obj)
        if not self.graph.edges(0):
            raise TypeError(
                "warm_start takes a layer, a module, a Checkpoint, a list of layers or a dict, "
                f"not {type(obj).__name__}."
            )
        self._require_built()
        builder = graph_trees.LiveBuilder(self.graph, self.objects)
        self.root = builder.unit(1)
        if variables.is_variable(obj):  # On its own, it is loaded even if it is a counter.
            self._add_weight(obj)
        self._add_missed_weights(obj, builder.left_out)
        self.weights = [named for named in self.root.below() if isinstance(named, Weight)]
        if not self.weights:
            raise _not_built(getattr(obj, "name", "The target"))
        self._named = {id(named.obj): named for named in (self.root, *self.root.below())}
        stem = ""
        if is_entry and isinstance(obj, compat.AnyLayer):
            stem = f"{obj.name}/"
        self.names = {
            w: _numbered(stem + w.name_under(self.root), name_counts) for w in self.weights
        }
        self.skipped: set[Weight] = set()
        self.matched: set[int] = set()  # The positions in `skip` of what has matched.
        for position, pattern in enumerate(skip):
            if weights := self._matching(pattern):
                self.skipped.update(weights)
                self.matched.add(position)
        self.to_load = {w: name for w, name in self.names.items() if w not in self.skipped}

    def _add_missed_weights(self, obj: compat.Trackable, left_out: list[int]) -> None:
        """No weight is passed over in silence: one that the walk has missed gets no value."""
        known = [*(w.node_id for w in self.root.below()), *self.graph.below(left_out)]
        accounted: set[int] = set()
        for node_id in known:
            accounted.update(id(part) for part in _parts_of(self.objects[node_id]))
        for variable in _declared_weights(obj):
            if id(variables.unwrapped(variable)) not in accounted:
                self._add_weight(variable)

    def _add_weight(self, variable: compat.Trackable) -> None:
        name = variables.name_of(variable)
        shape = tuple(variable.shape)
        self.root.weights.append(Weight(0, self.root, [name], "", "", [], shape, obj=variable))

    def _require_built(self) -> None:
        """A built layer may hold others that it never uses, so it is not looked into."""
        layers = {n: obj for n, obj in enumerate(self.objects) if isinstance(obj, compat.AnyLayer)}
        built = [node_id for node_id, layer in layers.items() if layer.built]
        for node_id in walk.reachable([1], lambda n: self.graph.edges(n).values(), without=built):
            layer = layers.get(node_id)
            if layer is None or layer.weights:
                continue
            if not compat.is_default_method(layer.build):
                raise _not_built(layer.name)

    def _matching(self, pattern: Skip) -> list[Weight]:
        """A pattern may stand for a weight, or for a layer with all of its weights."""
        if not isinstance(pattern, str):
            return self._weights_of(pattern)
        name = pattern.rstrip("/")
        if name in self._by_scope:  # Before any glob, since a name may have brackets.
            return self._by_scope[name]
        matching = []
        for scope, weights in self._by_scope.items():
            if fnmatch.fnmatchcase(scope, name):
                matching += weights
        return matching

    @functools.cached_property
    def _by_scope(self) -> dict[str, list[Weight]]:
        """The weights under each spelling of their names, and of the scopes that hold them."""
        by_scope = collections.defaultdict(list)
        for weight in self.weights:
            for name in self._spellings(weight):
                for scope in itertools.accumulate(name.split("/"), "{}/{}".format):
                    by_scope[scope].append(weight)
        return by_scope

    def _spellings(self, weight: Weight) -> list[str]:
        paths = weight.names_under(self.root)
        if isinstance(self.root.obj, tf.train.Checkpoint):
            paths += [path.partition("/")[2] for path in paths]
        return [*paths, weight.variable_name, self.names[weight]]

    def named(self, obj: object) -> Unit | Weight | None:
        return self._named.get(id(obj))

    def _weights_of(self, obj: compat.Trackable) -> list[Weight]:
        """Returns the weights that a variable, a layer or a container of those stands for."""
        if isinstance(obj, walk.CONTAINERS):
            weights = []
            for member in walk.members(obj):
                weights += self._weights_of(member)
            return weights
        objects = [obj, *_declared_weights(obj)]
        if isinstance(unit := self.named(obj), Unit):
            objects += [weight.obj for weight in unit.all_weights]
        return self._as_weights(objects)

    def _as_weights(self, objects: Iterable[object]) -> list[Weight]:
        known = dict.fromkeys(map(self.named, objects))
        return [named for named in known if isinstance(named, Weight)]

    def as_in(self, saved: Unit, live: Unit) -> Unit:
        """Returns `live` with the weights and the parts that `saved` would list, in its order."""
        if saved.layout is Layout.OBJECTS:
            return live
        if saved.layout in (Layout.EXPORTED, Layout.TRAINABLE_FIRST):
            return self._as_flat_list(saved, live)
        stored = compat.stored_variables(live.obj) if saved.weights else {}
        own = self._as_weights(stored[name] for name in sorted(stored, key=text.in_order))
        return dataclasses.replace(live, weights=own, parts=self._stored_parts(saved, live))

    def _as_flat_list(self, saved: Unit, live: Unit) -> Unit:
        obj = live.obj
        weights = live.all_weights
        if saved.layout is Layout.TRAINABLE_FIRST and isinstance(obj, compat.AnyLayer):
            ordered = self._as_weights([*obj.trainable_weights, *obj.non_trainable_weights])
            known = set(weights)
            weights = [weight for weight in ordered if weight in known]
        if not saved.parts:
            return dataclasses.replace(live, weights=weights, parts=[])
        owned = collections.defaultdict(list)
        for weight in weights:
            owned[_innermost_holder(weight.parent, weight.obj)].append(weight)
        parts = [
            dataclasses.replace(owner, attribute=None, weights=own, parts=[])
            for owner, own in owned.items()
        ]
        return dataclasses.replace(live, weights=[], parts=parts, wiring=())

    def _stored_parts(self, saved: Unit, live: Unit) -> list[Unit]:
        """Returns the parts that a Keras file has groups for: attributes, and then the rest."""
        obj = live.obj
        attributes = {
            name.strip("_"): value for name, value in getattr(obj, "__dict__", {}).items()
        }
        parts = []
        taken: set[Weight] = set()
        for part in saved.parts:
            if part.attribute:
                parts.append(self._part(attributes.get(part.attribute), live, part.attribute))
                taken.update(parts[-1].weights)
        if isinstance(obj, walk.CONTAINERS):
            members = obj
        else:
            members = getattr(obj, "layers", ())
        for member in walk.members(members):
            part = self._part(member, live, None)
            if not taken.issuperset(part.weights):
                parts.append(part)
        return [part for part in parts if part.weights]

    def _part(self, obj: compat.Trackable, parent: Unit, attribute: str | None) -> Unit:
        """Returns a unit with all the weights below `obj`, for `as_in` to take apart later."""
        known = self.named(obj)
        if not isinstance(known, Unit):
            known = Unit(0, parent, [attribute or ""], obj=obj)
        if isinstance(obj, walk.CONTAINERS):  # So Keras calls a list inside a list.
            known = dataclasses.replace(known, class_name="container")
        weights = self._weights_of(obj)
        return dataclasses.replace(known, attribute=attribute, weights=weights, parts=[])


def _numbered(name: str, counts: collections.Counter[str]) -> str:
    """Counts a use of `name`, and returns it with its number if that is not the first."""
    counts[name] += 1
    if counts[name] == 1:
        return name
    return f"{name}#{counts[name]}"


def _parts_of(obj: compat.Trackable) -> list[compat.Trackable]:
    if isinstance(obj, compat.ShardedVariable):
        return [obj, *obj.variables]
    return [variables.unwrapped(obj)]


def _declared_weights(obj: compat.Trackable) -> list[compat.Trackable]:
    """Returns the weights that a layer or a module says it has.

    Legacy Keras counts its metrics' among them.
    """
    if not isinstance(obj, compat.AnyLayer):
        if not isinstance(obj, tf.Module):
            return []
        return list(tf.Module.variables.fget(obj))
    of_metrics = {id(variable) for metric in obj.metrics for variable in metric.variables}
    return [w for w in obj.weights if variables.is_variable(w) and id(w) not in of_metrics]


def _innermost_holder(unit: Unit, variable: object) -> Unit:
    """A wrapper may have its layer's weight as an attribute too."""
    for part in unit.parts:
        if any(weight is variable for weight in _declared_weights(part.obj)):
            return _innermost_holder(part, variable)
    return unit


def _not_built(name: str) -> Exception:
    message = f"{name} is not built, so it has no weights to load. Build it or call it first."
    return conversions.mismatch(message, [])
