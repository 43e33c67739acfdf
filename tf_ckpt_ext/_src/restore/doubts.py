"""Finds values that fit their targets, but that belong to something else."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

import tensorflow as tf

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.restore.match_objects import Live, Match
from tf_ckpt_ext._src.restore.saved_graph import SavedGraph
from tf_ckpt_ext._src.runtime import text
from tf_ckpt_ext._src.state import identity, seeds, variables, vocabularies
from tf_ckpt_ext._src.storage import index


def find(
    found: Match, graph: SavedGraph, bound: Mapping[int, Live], entries: Mapping[str, index.Entry]
) -> list[str]:
    """`bound` has the pairs of this match and of earlier ones."""
    doubts: list[str] = []
    for number, obj in found.composites:
        if number in graph.identity.optimizers and identity.is_optimizer(obj):
            doubts += of_optimizer(graph, number, obj, bound)
        elif number in graph.identity.vocabularies and vocabularies.can_have(obj):
            doubts += _of_vocabulary(graph.identity.vocabularies[number], obj)
    if graph.identity.layers:
        for number, live in found.children:
            doubts += _of_order(graph, number, live)
    if not doubts:  # Either would be a consequence of those above.
        doubts += _of_ties(found, graph, entries)
        doubts += [
            f"{graph.describe(number)} was one object and is now two, or weights are in another "
            "order (inconsistent references)."
            for number, obj in found.conflicts
            if not seeds.is_seed(obj)
        ]
    return doubts


def of_optimizer(
    graph: SavedGraph, number: int, optimizer: Live, bound: Mapping[int, Live]
) -> Iterator[str]:
    saved, live = graph.identity.optimizers[number], identity.of_optimizer(optimizer)
    if not saved.is_like(live):
        yield (
            f"It was saved with {saved.class_name}, and the program has another optimizer, "
            f"{live.class_name}."
        )
        return
    known = {place: node for place, node in enumerate(saved.weights) if node in bound}
    weights = [bound[node] for node in known.values()]  # type: ignore[index]
    places = compat.slot_positions(optimizer, weights)
    if places is None:
        return
    # Slots beyond the live optimizer's last are those of weights that it no longer trains.
    count = compat.slot_count(optimizer)
    moved = [
        variables.name_of(weight) or graph.path(known[was])  # type: ignore[arg-type]
        for was, now, weight in zip(known, places, weights, strict=True)
        if was != now and (now is not None or was < count)
    ]
    if moved:
        yield (
            f"The slots of {text.some(moved)} would go to other weights: {live.class_name} now "
            "trains other weights, as after freezing a layer, or has them in another order."
        )


def _of_vocabulary(saved: identity.VocabularyDigest, layer: tf.keras.layers.Layer) -> Iterator[str]:
    live = vocabularies.of(layer) if tf.executing_eagerly() else None
    if live is not None and live.digest != saved.digest:
        other = "other bin boundaries" if live.kind != "vocabulary" else "another vocabulary"
        order = ", or the same words in another order" * (live.kind == "vocabulary")
        yield f"The layer {layer.name} was saved with {other}{order}."


def _of_order(graph: SavedGraph, parent: int, live_children: Mapping[str, Live]) -> Iterator[str]:
    """Named layers that have changed places among the children of one object."""
    layers = graph.identity.layers
    live = {
        edge: identity.of_layer(child)
        for edge, child in live_children.items()
        if isinstance(child, compat.LAYERS) and edge != "cell"
    }
    if not any(layer.is_named_by_user for layer in live.values()):
        return
    edges = {edge: number for edge, number in graph.edges(parent).items() if number in layers}
    saved = {edge: layers[number] for edge, number in edges.items() if edge != "cell"}
    if _is_renumbered(saved, live):
        return
    saved_names, live_names = (
        {layer.name for layer in side.values() if layer.is_named_by_user} for side in (saved, live)
    )
    for edge in saved.keys() & live.keys():
        was, now = saved[edge], live[edge]
        if was.name != now.name and (was.name in live_names or now.name in saved_names):
            # Inputs that change places take the layers behind them along, named or not.
            are_inputs = was.class_name == now.class_name == "InputLayer"
            has_weights = not all(map(graph.is_incidental, graph.below([edges[edge]])))
            if has_weights or are_inputs:
                yield f"The layer {now.name} is where {was.name} was, and would get its weights."


def _is_renumbered(saved: Mapping[str, identity.Layer], live: Mapping[str, identity.Layer]) -> bool:
    """Whether the names come from a counter that has started elsewhere: block_2 for block_1."""

    def pattern(layers: Mapping[str, identity.Layer]) -> dict[str, tuple[str, int]]:
        parts = {
            edge: re.fullmatch(r"(.*?)(?:_?(\d+))?", layer.name, re.DOTALL).groups("0")  # type: ignore[union-attr]
            for edge, layer in layers.items()
            if layer.is_named_by_user
        }
        first: dict[str, int] = {}
        for stem, count in parts.values():
            first[stem] = min(int(count), first.get(stem, int(count)))
        return {edge: (stem, int(count) - first[stem]) for edge, (stem, count) in parts.items()}

    return pattern(saved) == pattern(live)


def _of_ties(found: Match, graph: SavedGraph, entries: Mapping[str, index.Entry]) -> Iterator[str]:
    def content(number: int) -> object:
        entry = entries.get(graph.keys(number)[0])
        return (entry.shape, entry.checksum) if entry and entry.checksum is not None else number

    for number, obj in found.tied:
        first = found.served[id(variables.unwrapped(obj))]
        if content(first) != content(number) and not graph.is_incidental(number):
            yield (
                f"{graph.describe(first)} and {graph.describe(number)} were saved with different "
                "values, and are now one tied variable."
            )
