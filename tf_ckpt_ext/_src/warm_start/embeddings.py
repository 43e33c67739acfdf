"""Makes the rows of an embedding follow their words into another vocabulary."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import tensorflow as tf
from absl import logging

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.restore.plan import Item
from tf_ckpt_ext._src.restore.saved_graph import SavedGraph
from tf_ckpt_ext._src.runtime import text, walk
from tf_ckpt_ext._src.state import vocabularies
from tf_ckpt_ext._src.storage.bundle import Bundle
from tf_ckpt_ext._src.warm_start.axes import RowMapping


def follow_words(
    items: Sequence[Item],
    bundle: Bundle,
    saved: tuple[SavedGraph, int],
    live: tuple[SavedGraph, int],
    objects: Sequence[compat.Trackable],
) -> tuple[dict[int, RowMapping], list[str]]:
    """The rows of each embedding whose vocabulary has changed, by its id, and the problems.

    `saved` and `live` are each a graph and the node of the model in it.
    """
    old, new = _lookups(*saved), _lookups(*live)
    lookups = [obj for obj in objects if vocabularies.can_have(obj)]
    empty = [layer.name for layer in lookups if not vocabularies.of(layer)]
    if empty and saved[0].identity.vocabularies:
        logging.warning(
            "A warm start loads no vocabulary, and these layers have none: %s. Adapt them before "
            "the warm start, or restore %s with a Checkpoint.",
            text.some(empty),
            bundle.prefix,
        )
    if not old or not new:
        return {}, []
    pairs = {number: old.get(name) for name, number in new.items()}
    if None in pairs.values() and len(old) == len(new):
        pairs = dict(zip(new.values(), old.values(), strict=True))
    was, now = saved[0].identity.vocabularies, live[0].identity.vocabularies
    digests = {was[number].digest for number in old.values()}
    changed = {
        n
        for n, s in pairs.items()
        if (now[n].digest != was[s].digest if s else now[n].digest not in digests)
    }
    if not changed:
        return {}, []
    by_variable, found, problems = {id(item.owner): item for item in items}, {}, []
    for layer in objects:
        is_embedding = isinstance(layer, tf.keras.layers.Embedding) and layer.weights
        item = by_variable.get(id(layer.weights[0])) if is_embedding else None
        readers = _feeding(layer, {number: objects[number] for number in pairs}) if item else []
        if item is None or not changed.intersection(readers):
            continue
        name, variable = item.target.name, item.target.op
        source = pairs[readers[0]]
        if len(readers) > 1 or source is None:
            problems.append(
                f"A vocabulary has changed, and it is not known which one {name} belongs to. "
                f'Pass skip=["{name}"], and load it from a file with that vocabulary alone.'
            )
            continue
        words = bundle.text(vocabularies.key_of(was[source].digest)) or b""
        old_words = _indices(words, was[source].first_index)
        new_words = _indices(
            live[0].identity.words[vocabularies.key_of(now[readers[0]].digest)],
            now[readers[0]].first_index,
        )
        special = range(min(was[source].first_index, now[readers[0]].first_index))
        rows = [
            *zip(special, special, strict=True),
            *((new_words[w], old_words[w]) for w in new_words if w in old_words),
        ]
        limits = variable.shape[0], bundle.entries[item.requests[0].key].shape[0]
        kept = np.array(
            [row for row in rows if row[0] < limits[0] and row[1] < limits[1]], int
        ).reshape(-1, 2)
        found[id(variable)] = kept[:, 0], kept[:, 1]
    return found, problems


def _indices(data: bytes, first: int) -> dict[object, int]:
    return {word: index for index, word in enumerate(vocabularies.values(data).tolist(), first)}


def _lookups(graph: SavedGraph, root: int) -> dict[str, int]:
    """The nodes with a vocabulary under `root`, by their given name or else their path."""
    found, paths = {}, {root: ""}
    for number in walk.reachable([root], graph.owned_by):
        layer, path = graph.identity.layers.get(number), paths.get(number, "")
        path = layer.name if layer and layer.is_named_by_user and number != root else path
        vocabulary = graph.identity.vocabularies.get(number)
        if vocabulary and vocabulary.kind == "vocabulary":
            found[path] = number
        for name, child in graph.edges(number).items():
            paths.setdefault(child, f"{path}/{name}")
    return found


def _feeding(
    embedding: tf.keras.layers.Embedding, lookups: dict[int, compat.Trackable]
) -> list[int]:
    """The lookups whose indices an embedding may read, by a functional model's graph or size."""
    upstream = _layers_before(embedding)
    if upstream:
        inner = {id(layer) for outer in upstream for layer in (outer, *vars(outer).values())}
        return [number for number, lookup in lookups.items() if id(lookup) in inner]
    fitting = [
        n for n, lookup in lookups.items() if lookup.vocabulary_size() <= embedding.input_dim
    ]
    exact = [n for n in fitting if lookups[n].vocabulary_size() == embedding.input_dim]
    return exact or fitting


def _layers_before(layer: tf.keras.layers.Layer) -> list[tf.keras.layers.Layer]:
    """The layers that a layer's input comes through in a functional model. Empty outside one."""
    calls = compat.inbound_nodes(layer)
    parents = [parent for call in calls for parent in call.parent_nodes]
    earlier = walk.reachable(parents, lambda call: call.parent_nodes, without=calls)
    return list(map(compat.operation_of, earlier))
