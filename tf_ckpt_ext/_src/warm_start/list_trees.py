"""The trees of the files that keep weights in lists: Keras's own, and those of `model.export`."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterable, Mapping

from tf_ckpt_ext._src import compat, errors
from tf_ckpt_ext._src.restore.saved_graph import SavedGraph
from tf_ckpt_ext._src.runtime import text
from tf_ckpt_ext._src.storage import diagnosis, index
from tf_ckpt_ext._src.warm_start.keras_files import KerasFile
from tf_ckpt_ext._src.warm_start.trees import Layout, Unit, Weight, leaf, stem, unique

_Listed = tuple[int, str, str]  # A weight's number, its key and its variable's name.
_Entries = Mapping[str, index.Entry]
_WEIGHTLESS_GROUPS = {"optimizer", "metrics", *compat.TRACKING_ATTRIBUTES}


def build_export_tree(graph: SavedGraph, entries: _Entries) -> Unit:
    """Returns the tree of what `model.export` has written, which is one list of variables."""
    listed = []
    for node_id in graph.edges(graph.edges(0)["variables"]).values():
        if not graph.is_incidental(node_id):
            listed.append((node_id, graph.keys(node_id)[0], graph.variable_name(node_id)))
    root = Unit(0, None, [], is_layer=True, layout=Layout.EXPORTED)
    _add_by_scope(root, listed, entries)
    return root


def _add_by_scope(unit: Unit, listed: Iterable[_Listed], entries: _Entries) -> None:
    """Makes a layer of the weights of each scope. A name that comes again starts another."""
    by_scope: dict[str, Unit] = {}
    for node_id, key, name in listed:
        scope, _, own = name.rpartition("/")
        layer = by_scope.get(scope)
        if layer is None or any(own in weight.labels for weight in layer.weights):
            labels = unique([scope or str(len(unit.parts)), *scope.split("/")[1:]])
            layer = Unit(node_id, unit, labels, is_layer=True, layout=unit.layout)
            by_scope[scope] = layer
            layer.name = scope.rpartition("/")[2]
            unit.parts.append(layer)
        shape = entries[key].shape if key in entries else ()
        layer.weights.append(Weight(node_id, layer, [own], key, name, unique([leaf(name)]), shape))


def build_keras_tree(file: KerasFile) -> Unit:
    """Returns a Keras file's tree. Its weights are numbered in the order of their writing."""
    if "model_weights" in file.lists:
        root = _build_h5_tree(file, "model_weights")
    elif "" in file.lists:
        root = _build_h5_tree(file, "")
    else:
        root = _ByClass(file).root()
    if not root.all_weights:
        raise errors.CorruptCheckpointError(f"{file.prefix} has no weights of a Keras model.")
    return root


def optimizer_variables(file: KerasFile) -> dict[str, str]:
    """Returns the names of the saved optimizer's variables by their keys, in its order."""
    for group in ("optimizer/inner_optimizer/vars", "optimizer/vars"):
        if keys := [key for key in file.entries if key.startswith(f"{group}/")]:
            return dict.fromkeys(sorted(keys, key=text.in_order), f"{file.groups.get(group, '')}/")
    return _listed_in(file, "optimizer_weights")


def _listed_in(file: KerasFile, group: str) -> dict[str, str]:
    """In the older format: the name of each of a group's variables by its key, in their order."""
    names = {f"{group}/{name}": name.partition(":")[0] for name in file.lists.get(group, ())}
    if absent := [key for key in names if key not in file.entries]:
        raise diagnosis.error([f"{file.prefix} is a damaged Keras file: it lacks {absent[0]}."])
    return names


def _build_h5_tree(file: KerasFile, top: str) -> Unit:
    """Returns the tree of a .h5 file, which has one list for each layer of the model itself."""
    numbers = itertools.count()

    def unit_for(name: str, parent: Unit | None) -> Unit:
        unit = Unit(0, parent, [name], name=name, is_layer=True, layout=Layout.TRAINABLE_FIRST)
        names = _listed_in(file, f"{top}/{name}".lstrip("/"))
        _add_by_scope(unit, [(next(numbers), *pair) for pair in names.items()], file.entries)
        if len(unit.parts) == 1:
            unit.weights = unit.parts.pop().weights
            for weight in unit.weights:
                weight.parent = unit
        return unit

    root = unit_for("top_level_model_weights", None)
    root.name = ""
    root.layout = Layout.LAYERS
    root.layer_count = len(file.lists[top])
    for name in file.lists[top]:
        layer = unit_for(name, root)
        if layer.weights or layer.parts:
            root.parts.append(layer)
    return root


class _ByClass:
    """The format of .weights.h5 and .keras files: a group for each object, with its `vars`."""

    def __init__(self, file: KerasFile) -> None:
        self._file = file
        self._numbers = itertools.count()
        self._members: dict[str, list[str]] = collections.defaultdict(list)
        for path in sorted({*file.groups, *file.entries}, key=text.in_order):
            while path:  # A name with backslashes has no groups above it.
                parent, _, name = path.rpartition("/")
                if name in self._members[parent][-1:]:
                    break
                self._members[parent].append(name)
                path = parent

    def root(self) -> Unit:
        return self._fill(Unit(0, None, [], layout=Layout.CLASSES), "")

    def _fill(self, unit: Unit, path: str) -> Unit:
        unit.group = path
        members = {name: f"{path}/{name}".lstrip("/") for name in self._members[path]}
        if own := members.pop("vars", None):
            unit.is_layer = True
            unit.name = self._file.groups.get(own, "")
            for name in self._members[own]:
                if entry := self._file.entries.get(key := f"{own}/{name}"):
                    weight = Weight(next(self._numbers), unit, [name], key, "", [], entry.shape)
                    unit.weights.append(weight)
        for name, inner in members.items():
            if unit.is_layer and name in compat.SAVED_LAYER_LISTS:
                unit.layer_count = len(self._members[inner])
                for member in self._members[inner]:
                    self._add_part(unit, member, f"{inner}/{member}", is_attribute=False)
            elif name not in _WEIGHTLESS_GROUPS:
                self._add_part(unit, name, inner, is_attribute=unit.is_layer)
        return unit

    def _add_part(self, unit: Unit, name: str, path: str, *, is_attribute: bool) -> None:
        part = self._fill(Unit(0, unit, [], layout=Layout.CLASSES), path)
        if is_attribute:
            part.attribute = name.strip("_")
        else:
            part.class_name = stem(name)
            part.is_named_by_user = stem(part.name) not in ("", part.class_name)
        # The group's name is left out where it could be taken for another layer's.
        part.labels = unique([part.attribute, part.name]) or [name]
        if part.all_weights:
            unit.parts.append(part)
