"""Works out what each weight of a warm start's target gets, and all that stands in the way."""

from __future__ import annotations

import fnmatch
from collections.abc import Mapping, Sequence

import tensorflow as tf

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.restore.plan import Item
from tf_ckpt_ext._src.restore.saved_graph import SavedGraph
from tf_ckpt_ext._src.runtime import text, walk
from tf_ckpt_ext._src.state import variables
from tf_ckpt_ext._src.storage.bundle import Bundle
from tf_ckpt_ext._src.warm_start import conversions, embeddings, pairing, tf1, trees
from tf_ckpt_ext._src.warm_start.conversions import Rows, item_for
from tf_ckpt_ext._src.warm_start.pairing import NoSuchName, Pairing, name_of
from tf_ckpt_ext._src.warm_start.trees import Unit, Weight


class Target:
    """A live layer, module or variable, as a tree."""

    def __init__(self, obj: object, skip: Sequence[str], *, is_entry: bool) -> None:
        """An entry of a dict has its own name in front of the names of its weights."""
        self.graph, self.objects = trees.live_graph(obj)
        if not self.graph.edges(0):
            raise TypeError(
                "warm_start takes a layer, a module, a Checkpoint or a dict, "
                f"not {type(obj).__name__}."
            )
        self._require_built()
        self.root = trees.build(self.graph, 0 if variables.is_variable(obj) else 1, self.objects)
        self.root.weights = self.root.weights or _as_weight(self.graph, self.root, obj)
        self.weights = self.root.all_weights
        stem = f"{obj.name}/" if is_entry and isinstance(obj, compat.LAYERS) else ""
        self.names = {weight: stem + name_of(weight, self.root) for weight in self.weights}
        self.skipped: dict[Weight, list[str]] = {}  # With the patterns that match.
        if skip:
            self._mark_skipped(obj, skip)

    def _mark_skipped(self, obj: object, skip: Sequence[str]) -> None:
        for weight in self.weights:
            names = [*weight.names_under(self.root), weight.variable_name, self.names[weight]]
            if isinstance(obj, tf.train.Checkpoint):
                names += [name.partition("/")[2] for name in weight.names_under(self.root)]
            if patterns := [pattern for pattern in skip if _matches(names, pattern)]:
                self.skipped[weight] = patterns

    def _require_built(self) -> None:
        """A built layer may hold others that it never uses, so it is not looked into."""
        layers = {n: obj for n, obj in enumerate(self.objects) if isinstance(obj, compat.LAYERS)}
        built = [number for number, layer in layers.items() if layer.built]
        for number in walk.reachable([1], lambda n: self.graph.edges(n).values(), without=built):
            layer = layers.get(number)
            if (
                layer is not None
                and not layer.weights
                and not compat.is_default_method(layer.build)
            ):
                raise not_built(layer.name)


def _as_weight(graph: SavedGraph, root: Unit, obj: object) -> list[Weight]:
    """A variable that is named on its own is loaded even if it is a counter."""
    if not variables.is_variable(obj):
        return []
    name = graph.nodes[1].attributes[0].full_name
    return [Weight(1, root, [name], graph.keys(1)[0], name, [])]


def not_built(name: str) -> Exception:
    message = f"{name} is not built, so it has no weights to load. Build it or call it first."
    return conversions.mismatch(message, [])


def _matches(names: Sequence[str], pattern: str) -> bool:
    """A pattern may stand for a weight, or for a layer with all of its weights."""
    forms = pattern, f"{pattern.rstrip('/')}/*"
    return any(fnmatch.fnmatchcase(name, form) for name in names for form in forms)


class Planner:
    def __init__(self, bundle: Bundle, skip: Sequence[str]) -> None:
        self.bundle, self._skip = bundle, skip
        self.graph = SavedGraph.read(bundle)
        self.items: list[Item] = []
        self.rows: dict[int, Rows] = {}  # By the id of each weight whose rows follow their words.
        self.problems: list[str] = []
        self.skipped: list[str] = []
        self.saved_weights: dict[Weight, str] = {}  # Of the file's model, with their names.
        self.sources: list[tuple[int, Item]] = []  # Each item, with its weight's node in the file.
        self._used_patterns: set[str] = set()
        self._all_names: list[str] = []

    def _file_tree(self, graph: SavedGraph) -> Unit:
        edges = graph.edges(0)
        if compat.EXPORTED_VARIABLES in edges and "variables" in edges:
            return trees.from_flat_list(graph, edges["variables"])
        return trees.build(graph, 0)

    def _target(self, obj: object, *, is_entry: bool) -> Target:
        target = Target(obj, self._skip, is_entry=is_entry)
        if not target.weights:
            raise not_built(getattr(obj, "name", "The target"))
        self.skipped += [target.names[weight] for weight in target.skipped]
        self._used_patterns.update(p for patterns in target.skipped.values() for p in patterns)
        self._all_names += target.names.values()
        return target

    def add_model(
        self, obj: object, source: str | None, rename: Mapping[str, str], *, is_entry: bool = False
    ) -> None:
        """Plans for a layer, a module or a Checkpoint, from an object-based file."""
        target = self._target(obj, is_entry=is_entry)
        if self.graph is None:
            self.problems.append(
                "It is a name-based checkpoint, so pass a dict from its names or scopes to "
                f"variables or layers. It has {text.some(self.bundle.entries, 8)}."
            )
            return
        root, is_flat = (
            self._file_tree(self.graph),
            compat.EXPORTED_VARIABLES in self.graph.edges(0),
        )

        def shape_of(weight: Weight) -> tuple[int, ...]:
            if weight in target.names:
                return tuple(target.objects[weight.number].shape)
            return (
                self.bundle.entries[weight.key].shape if weight.key in self.bundle.entries else ()
            )

        def pair_with(unit: Unit) -> Pairing:
            live = trees.flattened(target.root) if is_flat and unit is root else target.root
            return Pairing(shape_of, target.skipped).pair(unit, live, rename)

        try:
            found = pairing.find(root, source, "the file") if source else root
            if source is None and not isinstance(obj, tf.train.Checkpoint):
                found = pairing.choose_source(root, pair_with)
        except NoSuchName as error:
            self.problems.append(str(error))
            return
        if isinstance(found, Weight):
            self.saved_weights[found] = name_of(found, root)
            return self._add_key(target, found.key, name_of(found, root))
        self.saved_weights.update({weight: name_of(weight, root) for weight in found.all_weights})
        self._add_pairs(target, pair_with(found), found)
        saved, live = (self.graph, found.number), (target.graph, 1)
        rows, problems = embeddings.follow_words(
            self.items, self.bundle, saved, live, target.objects
        )
        self.rows.update(rows)
        self.problems += problems

    def _add_pairs(self, target: Target, pairs: Pairing, source_root: Unit) -> None:
        self.problems += pairs.problems
        taken = set(pairs.sources.values())
        spare = [name_of(w, source_root) for w in source_root.all_weights if w not in taken]
        for weight, name in target.names.items():
            source = pairs.sources.get(weight)
            if source is not None and weight not in target.skipped:
                item = item_for(
                    name, target.objects[weight.number], self.saved_weights[source], [source.key]
                )
                self.items.append(item)
                self.sources.append((source.number, item))
            elif weight not in target.skipped and weight not in pairs.undecided:
                more = f", or rename= one of {text.some(spare, 4)} to it" if spare else ""
                self.problems.append(
                    f'{name} has no value in the file. Pass skip=["{name}"]{more}.'
                )

    def add_entry(self, name: str, obj: object) -> None:
        """Plans for one entry of a dict from saved names or scopes to variables or layers."""
        entries = self.bundle.entries
        if self.graph is not None and name not in entries:
            return self.add_model(obj, name, {}, is_entry=True)
        target, found = self._target(obj, is_entry=True), tf1.members(name, entries)
        if name in entries:
            return self._add_key(target, name, name)
        if not found:
            self.problems.append(f"The file has no {name}. It has {text.some(entries, 8)}.")
            return
        try:
            converted = tf1.conversions(obj, name, found, entries)
        except tf1.NoEquivalent as error:
            self.problems.append(str(error))
            return
        for weight in (weight for weight in target.weights if weight not in target.skipped):
            variable, weight_name = target.objects[weight.number], target.names[weight]
            spellings = [spelling.lower() for spelling in weight.names_under(target.root)]
            if id(variable) in converted:
                keys, conversion = converted[id(variable)]
                self.items.append(
                    item_for(weight_name, variable, ", ".join(keys), keys, conversion)
                )
            elif key := next(filter(None, map(found.get, spellings)), None):
                self.items.append(item_for(weight_name, variable, key, [key]))
            else:
                self.problems.append(
                    f"{weight_name} has no value under {name}, which has {text.some(found, 6)}. "
                    f'Give the variable an entry of its own, or pass skip=["{weight_name}"].'
                )

    def _add_key(self, target: Target, key: str, source: str) -> None:
        weights = [weight for weight in target.weights if weight not in target.skipped]
        if len(weights) > 1:
            names = text.some(target.names[weight] for weight in weights)
            self.problems.append(
                f"{source} is one tensor, and its target has several weights: {names}."
            )
        elif weights:
            (weight,) = weights
            self.items.append(
                item_for(target.names[weight], target.objects[weight.number], source, [key])
            )

    def finish(self) -> None:
        """Adds the problems that only the whole shows."""
        for pattern in self._skip:
            if pattern not in self._used_patterns:
                self.problems.append(
                    f"skip: {pattern!r} matches none of {text.some(self._all_names, 12)}."
                )
        sources: dict[int, str] = {}
        for item in self.items:
            if (first := sources.setdefault(id(item.owner), item.source)) != item.source:
                self.problems.append(f"Both {first} and {item.source} go to {item.target.name}.")

    def unused(self) -> list[str]:
        used = {request.key for item in self.items for request in item.requests}
        if self.graph is None:
            return [key for key in self.bundle.entries if key not in used]
        return [name for weight, name in self.saved_weights.items() if weight.key not in used]
