"""Makes the rows of an embedding follow their words into another vocabulary."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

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
        followed: set[Lookup] = set()
        for layer in self._target.objects:
            if not (isinstance(layer, compat.keras_class("layers.Embedding")) and layer.weights):
                continue
            readers = _feeding(layer, layers)
            followed.update(readers)
            item = self._items.get(id(layer.weights[0]))
            if item is None or set(changed).isdisjoint(readers):
                continue
            source = sources[readers[0]]
            if len(readers) == 1 and source:
                stored_rows = self._bundle.entries[item.requests[0].key].shape[0]
                self.rows[id(item.owner)] = _rows(readers[0], source, layer.input_dim, stored_rows)
            else:
                self.problems.append(
                    f"A vocabulary has changed, and it is not known which one {item.target.name} "
                    f"belongs to. Pass {conversions.skipping(item.target.name)}, and load it from "
                    "a file with that vocabulary alone."
                )
        return followed

    def _refuse_other_readers(self, lookup: Lookup, *, is_followed: bool) -> None:
        """Such as a Dense behind a multi-hot encoding, whose rows we cannot move."""
        layer = self._target.objects[lookup.node]
        other = "other bin boundaries" if lookup.is_bins else "another vocabulary"
        opening = f"{layer.name if '/' in lookup.label else lookup.label} was saved with {other}"
        readers = _weighted_readers(layer, self._target.objects)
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


def _weighted_readers(
    layer: tf.keras.layers.Layer, objects: Sequence[compat.Trackable]
) -> list[tf.keras.layers.Layer]:
    """Returns the layers with weights that take the features of `layer` unmixed."""
    readers = []
    for reader in objects:
        has_weights = isinstance(reader, compat.AnyLayer) and reader.weights
        if has_weights and _holds(axes.feeders(reader), layer):
            readers.append(reader)
    return readers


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


def _feeding(
    embedding: tf.keras.layers.Embedding, layers: Mapping[Lookup, compat.Trackable]
) -> list[Lookup]:
    """The lookups whose indices an embedding may read, by a functional model's graph or size."""
    if upstream := _layers_before(embedding):
        return [lookup for lookup, layer in layers.items() if _holds(upstream, layer)]
    sizes = {}
    for lookup, layer in layers.items():
        if layer.output_mode == "int":
            sizes[lookup] = layer.vocabulary_size()
    exact = [lookup for lookup, size in sizes.items() if size == embedding.input_dim]
    return exact or [lookup for lookup, size in sizes.items() if size <= embedding.input_dim]


def _holds(outers: Sequence[tf.keras.layers.Layer], layer: tf.keras.layers.Layer) -> bool:
    """Returns whether `layer` is one of `outers`, or is inside one, as in a TextVectorization."""
    for outer in outers:
        if any(layer is inner for inner in (outer, *vars(outer).values())):
            return True
    return False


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
