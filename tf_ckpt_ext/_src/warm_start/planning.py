"""Works out what each weight of a warm start's target gets, and all that stands in the way."""

from __future__ import annotations

import collections
import functools
from collections.abc import Mapping, Sequence

import tensorflow as tf

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.restore import identity_checks
from tf_ckpt_ext._src.restore.plan import Item, requests_of
from tf_ckpt_ext._src.restore.saved_graph import SavedGraph
from tf_ckpt_ext._src.runtime import text
from tf_ckpt_ext._src.storage.bundle import Bundle
from tf_ckpt_ext._src.warm_start import (
    activations,
    axes,
    configs,
    conversions,
    embeddings,
    graph_trees,
    list_trees,
    lookups,
    pairing,
    tf1,
)
from tf_ckpt_ext._src.warm_start.conversions import Shape, item_for, skipping
from tf_ckpt_ext._src.warm_start.keras_files import KerasFile
from tf_ckpt_ext._src.warm_start.pairing import NoSuchName, Pairing, Rename
from tf_ckpt_ext._src.warm_start.target import Skip, Target
from tf_ckpt_ext._src.warm_start.trees import Unit, Weight, leaf


class Planner:
    def __init__(self, bundle: Bundle, skip: Sequence[Skip], *, cast: bool, resize: bool) -> None:
        self.bundle = bundle
        self._skip = skip
        self._allowed = {"cast": cast, "resize": resize}
        self.graph = SavedGraph.read(bundle)
        self.items: list[Item] = []
        self.axes: dict[int, axes.Axes] = {}  # By the id of a live variable.
        self.problems: list[str] = []
        self.saved_weights: dict[Weight, str] = {}  # Of the file's model, with their names.
        self.sources: list[tuple[Weight, Item]] = []  # Each item, with its weight in the file.
        self.has_kept_order = False  # Whether the layers are listed as in the file.
        self.other_activations: list[str] = []  # A sentence for each.
        self._targets: list[Target] = []
        self._name_counts: collections.Counter[str] = collections.Counter()
        self._asked_for: list[str] = []  # The user's names for things in the file.

    @property
    def _has_tree(self) -> bool:
        return self.graph is not None or isinstance(self.bundle, KerasFile)

    @functools.cached_property
    def _configs(self) -> configs.Configs:
        assert isinstance(self.bundle, KerasFile)
        return configs.Configs(self.bundle)

    @functools.cached_property
    def _scopes(self) -> Mapping[str, tf1.Members]:
        return tf1.members_by_scope(self.bundle.entries)

    @functools.cached_property
    def _file_tree(self) -> Unit:
        """One serves all the targets, which must be known by now."""
        if isinstance(self.bundle, KerasFile):
            return list_trees.build_keras_tree(self.bundle)
        assert self.graph is not None
        if {compat.EXPORTED_VARIABLES, "variables"} <= self.graph.edges(0).keys():
            return list_trees.build_export_tree(self.graph, self.bundle.entries)
        wanted = set("/".join(self._asked_for).split("/"))
        for target in self._targets:
            for named in target.root.below():
                wanted.update(named.labels)
            wanted.update(leaf(weight.variable_name) for weight in target.weights)
        return graph_trees.SavedBuilder(self.graph, self.bundle.entries, wanted).unit(0)

    def _target(self, obj: object, *, is_entry: bool) -> Target:
        self._targets.append(Target(obj, self._skip, self._name_counts, is_entry=is_entry))
        return self._targets[-1]

    def add_model(self, obj: object, source: str | None, rename: Rename) -> None:
        """Plans for a layer, a module, a Checkpoint or a list."""
        self._asked_for = [source or "", *rename]
        self._add_from_tree(self._target(obj, is_entry=False), source, rename)

    def add_entries(self, objects: Mapping[str, object]) -> None:
        """Plans for a dict from saved names or scopes to variables or layers."""
        self._asked_for = list(objects)
        targets = {name: self._target(obj, is_entry=True) for name, obj in objects.items()}
        for name, target in targets.items():
            self._add_entry(name, target)

    def _add_from_tree(self, target: Target, source: str | None, rename: Rename) -> None:
        if not self._has_tree:
            return self.problems.append(
                "It is a name-based checkpoint, so pass a dict from its names or scopes to "
                f"variables or layers. It has {text.some(self.bundle.entries, 8)}."
            )
        is_checkpoint = isinstance(target.obj, tf.train.Checkpoint)
        if is_checkpoint and self.graph is None:
            return self.problems.append("A Keras file holds one model, so pass the model itself.")
        root = self._file_tree
        try:
            model = pairing.find(root, source, "the file") if source else root
            if source is None and not is_checkpoint:
                model = pairing.choose_source(root, lambda unit: Pairing(unit, target, rename))
        except NoSuchName as error:
            return self.problems.append(str(error))
        if isinstance(model, Weight):
            self.saved_weights[model] = model.name_under(root)
            return self._add_key(target, model.key, model.name_under(root))
        self.saved_weights.update({weight: weight.name_under(root) for weight in model.all_weights})
        pairs = Pairing(model, target, rename)
        first_item = len(self.items)
        self._add_pairs(target, pairs, model)
        self._compare_configs(target, pairs, model, self.items[first_item:])

    def _compare_configs(
        self, target: Target, pairs: Pairing, model: Unit, items: Sequence[Item]
    ) -> None:
        """Follows the file's vocabularies, and notes other activations."""
        if self.graph:
            saved = lookups.find_in_graph(self.graph, model.node_id, self.bundle.text)
        else:
            assert isinstance(self.bundle, KerasFile)
            whole = target.obj if model is self._file_tree else None
            loaded = {w: source for w, source in pairs.sources.items() if w not in target.skipped}
            with self.bundle.explaining():
                saved = lookups.find_in_keras_file(self.bundle, self._configs, model.group)
                self.other_activations += activations.differences(
                    self._configs, self.bundle.keras_version, whole, loaded
                )
        follower = embeddings.VocabularyFollower(saved, target, items, self.bundle)
        follower.follow()
        self.axes.update({table: axes.Axes(rows) for table, rows in follower.rows.items()})
        self.problems += follower.problems

    def _add_pairs(self, target: Target, pairs: Pairing, source_root: Unit) -> None:
        self.problems += pairs.problems
        self.has_kept_order = pairs.has_kept_order
        lacking = {}
        for weight, name in target.to_load.items():
            if source := pairs.sources.get(weight):
                self.items.append(self._item(name, weight, source))
                self.sources.append((source, self.items[-1]))
            elif weight not in pairs.undecided:
                lacking[name] = weight.shape
        taken = set(pairs.sources.values())
        spare = {}
        for weight in source_root.all_weights:
            if weight not in taken:
                spare[weight.name_under(source_root)] = weight.shape
        self._refuse_lacking(lacking, spare)

    def _refuse_lacking(self, lacking: Mapping[str, Shape], spare: Mapping[str, Shape]) -> None:
        """`lacking` has the live weights without a value, and `spare` the file's unused ones."""
        more = f", or rename= one of {text.some(spare, 4)} to it" if spare else ""
        for name in lacking:
            self.problems.append(f"{name} has no value in the file. Pass {skipping(name)}{more}.")
        if lacking and list(lacking.values()) == list(spare.values()):
            self.problems.append(
                "The file's unused weights have those shapes, in that order. If they are the same, "
                f"pass rename={text.literal(dict(zip(spare, lacking, strict=True)))}"
            )

    def _item(self, name: str, weight: Weight, source: Weight) -> Item:
        """LoRA's adapters are merged into their weight, unless the live layer has its own."""
        keys = [source.key, *(adapter.key for adapter in source.adapters)]
        plain = item_for(name, weight.obj, self.saved_weights[source], keys[:1])
        if len(keys) != 3:
            return plain
        if self.graph:
            scale = self.graph.identity.adapter_scales.get(source.parent.node_id)
        else:
            with self.bundle.explaining():
                scale = self._configs.adapter_scale(source.key)
        if weight.adapters:
            self.problems += identity_checks.check_adapters(scale, weight.parent.obj)
            return plain
        if not self.bundle.entries[source.key].dtype.is_floating:
            self.problems.append(f"{name} is quantized and has adapters. Call enable_lora on it.")
        elif scale is None:
            self.problems.append(
                f"{name} has LoRA adapters, and the file does not record their lora_alpha, so they "
                "cannot be merged. Call enable_lora on its layer first, as it was for the save."
            )
        merge = conversions.merging(source.shape, scale or 1.0)
        return item_for(name, weight.obj, self.saved_weights[source], keys, merge)

    def _add_entry(self, name: str, target: Target) -> None:
        entries = self.bundle.entries
        if self._has_tree and name not in entries:
            return self._add_from_tree(target, name, {})
        if key := tf1.stored_key(name, entries):
            return self._add_key(target, key, key)
        members = self._scopes.get(name.rstrip("/"))
        if not members:
            self.problems.append(f"The file has no {name}. It has {text.some(entries, 8)}.")
            return
        try:
            converted = tf1.conversions(target.obj, name, members, entries)
        except tf1.NoEquivalent as error:
            self.problems.append(str(error))
            return
        for weight, weight_name in target.to_load.items():
            variable = weight.obj
            if id(variable) in converted:
                keys, conversion = converted[id(variable)]
                self.items.append(
                    item_for(weight_name, variable, ", ".join(keys), keys, conversion)
                )
            elif key := tf1.key_for(weight.names_under(target.root), members):
                self.items.append(item_for(weight_name, variable, key, [key]))
            else:
                self.problems.append(
                    f"{weight_name} has no value under {name}, which has {text.some(members, 6)}. "
                    f"{tf1.advice(weight_name)}, or pass {skipping(weight_name)}."
                )

    def _add_key(self, target: Target, key: str, source: str) -> None:
        """Plans for a target that gets one stored tensor."""
        if len(target.to_load) > 1:
            names = text.some(target.to_load.values())
            self.problems.append(
                f"{source} is one tensor, and its target has several weights: {names}."
            )
            return
        for weight, name in target.to_load.items():
            refusal = None
            if not self._has_tree:
                refusal = tf1.why_not_directly(key, weight.obj, self.bundle.entries, self._scopes)
            if refusal:
                self.problems.append(refusal)
            else:
                self.items.append(item_for(name, weight.obj, source, [key]))

    def finish(self) -> None:
        """Adds the casts and the resizes, and the problems that only the whole shows."""
        names: list[str] = []
        matched: set[int] = set()
        for target in self._targets:
            names += target.names.values()
            matched |= target.matched
        for position, pattern in enumerate(self._skip):
            if position not in matched:
                self.problems.append(f"skip: {pattern!r} matches none of {text.some(names, 12)}.")
        sources: dict[int, str] = {}
        for item in self.items:
            if (first := sources.setdefault(id(item.owner), item.source)) != item.source:
                self.problems.append(f"Both {first} and {item.source} go to {item.target.name}.")
        resized = {
            id(item.owner)
            for item in self.items
            if conversions.stored_shape(item, self.bundle) != tuple(item.target.op.shape)
        }
        for target in self._targets:
            for variable, weight_axes in axes.describe_resized(target.objects, resized):
                known = self.axes.get(variable, weight_axes)
                self.axes[variable] = known._replace(gates=max(known.gates, weight_axes.gates))
        self.items = list(map(self.adapted, self.items))

    def adapted(self, item: Item) -> Item:
        weight_axes = self.axes.get(id(item.owner), axes.Axes())
        item, problems = conversions.adapted(item, self.bundle, weight_axes, **self._allowed)
        self.problems += problems
        return item

    def skipped(self) -> list[str]:
        names = []
        for target in self._targets:
            names += [name for weight, name in target.names.items() if weight in target.skipped]
        return names

    def used_keys(self) -> set[str]:
        return {request.key for request in requests_of(self.items)}

    def unused(self) -> list[str]:
        used = self.used_keys()
        if not self._has_tree:
            return [key for key in self.bundle.entries if key not in used]
        return [name for weight, name in self.saved_weights.items() if weight.key not in used]
