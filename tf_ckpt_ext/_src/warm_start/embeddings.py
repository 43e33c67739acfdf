"""Makes the rows of an embedding follow their words into another vocabulary."""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from absl import logging

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.objects import vocabularies
from tf_ckpt_ext._src.restore.plan import Item
from tf_ckpt_ext._src.runtime import text, walk
from tf_ckpt_ext._src.storage.bundle import Bundle
from tf_ckpt_ext._src.warm_start import axes, conversions, lookups
from tf_ckpt_ext._src.warm_start.axes import RowMapping
from tf_ckpt_ext._src.warm_start.lookups import Lookup
from tf_ckpt_ext._src.warm_start.target import Target


class _Embedding(NamedTuple):
    layer: tf.keras.layers.Embedding
    lookups: list[Lookup]  # Those whose indices it may read.
    is_guess: bool = False  # Whether all that speaks for them is that it has rows to spare.


class VocabularyFollower:
    """Compares the vocabularies of a file and a target, and sees to the weights that read them."""

    def __init__(
        self, saved: Sequence[Lookup], target: Target, items: Sequence[Item], bundle: Bundle
    ) -> None:
        self.rows: dict[int, RowMapping] = {}  # By the id of an embedding's table.
        self.problems: list[str] = []
        self._saved = saved
        self._target = target
        self._items = {id(item.owner): item for item in items}
        self._bundle = bundle

    def follow(self) -> None:
        if not self._saved:
            return
        self._warn_of_empty()
        live = lookups.find_in_graph(self._target.graph, 1, self._target.graph.identity.words.get)
        sources = _pair(self._saved, live)
        changed = []
        for lookup, source in sources.items():
            candidates = [source] if source else self._saved
            if not any(lookup.is_same(candidate) for candidate in candidates):
                changed.append(lookup)
        if not changed:
            return
        followed = self._follow_embeddings(sources, changed)
        for lookup in changed:
            if sources[lookup]:
                self._refuse_other_readers(lookup, is_followed=lookup in followed)

    def _warn_of_empty(self) -> None:
        empty = []
        for obj in self._target.objects:
            if vocabularies.can_have(obj) and not vocabularies.read(obj):
                empty.append(obj.name)
        if empty:
            logging.warning(
                "A warm start loads no vocabulary, and these layers have none: %s. Adapt them "
                "before the warm start, or load all of %s.",
                text.some(empty),
                self._bundle.prefix,
            )

    def _follow_embeddings(
        self, sources: Mapping[Lookup, Lookup | None], changed: Sequence[Lookup]
    ) -> set[Lookup]:
        """Returns the lookups that some embedding reads."""
        layers = {each: self._target.objects[each.node] for each in sources if not each.is_bins}
        embeddings = list(_find_embeddings(self._target.objects, layers))
        users: collections.Counter[Lookup] = collections.Counter()
        for embedding in embeddings:
            users.update(embedding.lookups)
        changed_lookups = set(changed)
        for layer, candidates, is_guess in embeddings:
            item = self._items.get(id(layer.weights[0]))
            if item is None or changed_lookups.isdisjoint(candidates):
                continue
            lookup, *others = candidates
            source = sources[lookup]
            # Of several tables that are large enough, one may well be of positions.
            if others or source is None or (is_guess and users[lookup] > 1):
                self.problems.append(
                    f"A vocabulary has changed, and it is not known whether {item.target.name} "
                    f"belongs to it. Pass {conversions.skipping(item.target.name)}. If it does "
                    "not, load it in a second call, with its layer as the target."
                )
            else:
                stored_rows = self._bundle.entries[item.requests[0].key].shape[0]
                self.rows[id(item.owner)] = _rows(lookup, source, layer.input_dim, stored_rows)
        return set(users)

    @functools.cached_property
    def _weighted_readers(self) -> dict[int, list[tf.keras.layers.Layer]]:
        """The layers with weights that take a layer's features unmixed, by that one's id."""
        readers = collections.defaultdict(list)
        for reader in self._target.objects:
            if isinstance(reader, compat.AnyLayer) and reader.weights:
                for feeder in _ids_within(axes.feeders(reader)):
                    readers[feeder].append(reader)
        return readers

    def _refuse_other_readers(self, lookup: Lookup, *, is_followed: bool) -> None:
        """Such as a Dense behind a multi-hot encoding, whose rows we cannot move."""
        layer = self._target.objects[lookup.node]
        other = "other bin boundaries" if lookup.is_bins else "another vocabulary"
        opening = f"{layer.name if '/' in lookup.label else lookup.label} was saved with {other}"
        readers = self._weighted_readers[id(layer)]
        names = []
        for reader in readers:
            table = id(reader.weights[0])
            if table in self._items and table not in self.rows:
                names.append(self._items[table].target.name)
        if names:
            self.problems.append(
                f"{opening}, so the rows of {text.some(names)} change their meaning. Give it the "
                f"saved one, or pass skip={text.literal(names)}."
            )
        elif not (readers or is_followed or self._target.skipped):
            self.problems.append(
                f"{opening}. Give it the saved one, or pass the weights that depend on it in skip=."
            )


def _pair(saved: Sequence[Lookup], live: Sequence[Lookup]) -> dict[Lookup, Lookup | None]:
    """Returns each live lookup's source: by their labels, by their words, or by their order."""
    by_label = {lookup.label: lookup for lookup in saved}
    sources = {lookup: by_label.get(lookup.label) for lookup in live}
    unpaired = [lookup for lookup in live if sources[lookup] is None]
    spare = []
    for source in saved:
        if source in sources.values():
            continue
        twins = [lookup for lookup in unpaired if lookup.is_same(source)]
        if twins and not source.is_in_order:
            sources[twins[0]] = source
            unpaired.remove(twins[0])
        else:
            spare.append(source)
    if len(spare) == len(unpaired):
        sources.update(zip(unpaired, spare, strict=True))
    return sources


def _rows(live: Lookup, saved: Lookup, live_count: int, saved_count: int) -> RowMapping:
    """Pairs the rows of two tables of these sizes: the special ones, and those of each word."""
    saved_rows = {word: row for row, word in enumerate(saved.words, saved.first_index)}
    pairs = [(row, row) for row in range(min(live.first_index, saved.first_index))]
    for row, word in enumerate(live.words, live.first_index):
        if word in saved_rows:
            pairs.append((row, saved_rows[word]))
    new, old = np.array(pairs, int).reshape(-1, 2).T
    is_in_tables = (new < live_count) & (old < saved_count)
    return new[is_in_tables], old[is_in_tables]


def _find_embeddings(
    objects: Sequence[compat.Trackable], layers: Mapping[Lookup, compat.Trackable]
) -> Iterator[_Embedding]:
    """Finds their lookups by a functional model's graph, or else by their sizes."""
    by_layer = {id(layer): lookup for lookup, layer in layers.items()}
    indexing = [lookup for lookup, layer in layers.items() if layer.output_mode == "int"]
    by_size = walk.grouped(indexing, lambda lookup: layers[lookup].vocabulary_size())
    for layer in objects:
        if not (isinstance(layer, compat.keras_class("layers.Embedding")) and layer.weights):
            continue
        if upstream := _ids_within(_layers_before(layer)):
            yield _Embedding(layer, [by_layer[key] for key in by_layer.keys() & upstream])
        elif layer.input_dim in by_size:
            yield _Embedding(layer, by_size[layer.input_dim])
        else:
            smaller = [group for size, group in by_size.items() if size < layer.input_dim]
            yield _Embedding(layer, list(itertools.chain(*smaller)), is_guess=True)


def _ids_within(layers: Sequence[tf.keras.layers.Layer]) -> set[int]:
    """Returns those of some layers and of their attributes, as of a TextVectorization's lookup."""
    ids: set[int] = set()
    for layer in layers:
        ids.update(map(id, [layer, *vars(layer).values()]))
    return ids


def _layers_before(layer: tf.keras.layers.Layer) -> list[tf.keras.layers.Layer]:
    """Returns the layers that a layer's input comes through in a functional model.

    Empty outside one.
    """
    earlier = walk.reachable(
        axes.calls_before(layer),
        lambda call: call.parent_nodes,
        without=compat.inbound_nodes(layer),
    )
    return list(map(compat.operation_of, earlier))
