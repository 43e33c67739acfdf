"""Finds values that fit their targets, but that belong to something else."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import tensorflow as tf

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.objects import identity, seeds, vocabularies
from tf_ckpt_ext._src.restore.match_objects import Live, Match
from tf_ckpt_ext._src.restore.saved_graph import SavedGraph
from tf_ckpt_ext._src.runtime import text
from tf_ckpt_ext._src.saveables import variables
from tf_ckpt_ext._src.storage import index

_NUMBERED_NAME = re.compile(r"(.*?)(?:_?(\d+))?", re.DOTALL)


class Mismatches(NamedTuple):
    """Sentences on values that fit their targets."""

    certain: list[str]  # The checkpoint's own record shows that the load would be wrong.
    suspected: list[str]  # TensorFlow would load these, and the program may mean that.


def find(
    match: Match,
    graph: SavedGraph,
    bound: Mapping[int, Live],
    entries: Mapping[str, index.Entry],
    *,
    strict: bool,
) -> Mismatches:
    """`bound` has the pairs of this match and of earlier ones."""
    mismatches = Mismatches([], [])
    recorded = graph.identity
    for node_id, obj in match.composites:
        if node_id in recorded.optimizers and identity.is_optimizer(obj):
            _add_optimizer(mismatches, graph, node_id, obj, bound, strict=strict)
        if node_id in recorded.vocabularies and vocabularies.can_have(obj):
            mismatches.certain.extend(_check_vocabulary(recorded.vocabularies[node_id], obj))
        if node_id in recorded.layers and isinstance(obj, compat.KerasLayer):
            mismatches.certain.extend(check_adapters(recorded.adapter_scales.get(node_id), obj))
    if recorded.layers:
        for node_id, live in match.children:
            mismatches.certain.extend(_check_children(graph, node_id, live))
    if not any(mismatches):  # Either would be a consequence of those above.
        mismatches.suspected.extend(_check_ties(match, graph, entries))
        for node_id, obj in match.conflicts:
            if not seeds.is_seed(obj):
                mismatches.suspected.append(
                    f"{graph.describe(node_id)} was one object and is now two, or weights are in "
                    "another order (inconsistent references)."
                )
    return mismatches


def _add_optimizer(
    mismatches: Mismatches,
    graph: SavedGraph,
    node_id: int,
    optimizer: Live,
    bound: Mapping[int, Live],
    *,
    strict: bool,
) -> None:
    """An optimizer that is not built may never be, as in a script that only evaluates."""
    sentences = list(check_optimizer(graph, node_id, optimizer, bound))
    if compat.has_positional_slots(optimizer):
        has_slots = compat.slot_count(optimizer)
        if not (has_slots or strict):
            return  # Its build is checked.
    else:
        has_slots = optimizer.get_slot_names()
    if has_slots and graph.has_slots(node_id):
        mismatches.certain.extend(sentences)
    else:
        mismatches.suspected.extend(sentences)


def check_optimizer_class(saved: identity.Optimizer, optimizer: Live) -> Iterator[str]:
    live = identity.identify_optimizer(optimizer)
    if not saved.is_like(live):
        yield (
            f"It was saved with {saved.class_name}, and the program has another optimizer, "
            f"{live.class_name}."
        )


def check_optimizer(
    graph: SavedGraph, node_id: int, optimizer: Live, bound: Mapping[int, Live]
) -> Iterator[str]:
    saved = graph.identity.optimizers[node_id]
    if other_class := list(check_optimizer_class(saved, optimizer)):
        yield from other_class
        return
    known = {}
    for slot_index, weight_id in enumerate(saved.weights):
        if weight_id is not None and weight_id in bound:
            known[slot_index] = weight_id
    weights = [bound[node] for node in known.values()]
    slot_indices = compat.slot_positions(optimizer, weights)
    if slot_indices is None:
        return
    # Slots beyond the live optimizer's last are those of weights that it no longer trains.
    count = compat.slot_count(optimizer)
    moved = []
    for was, now, weight in zip(known, slot_indices, weights, strict=True):
        if was != now and (now is not None or was < count):
            moved.append(variables.name_of(weight) or graph.path(known[was]))
    if moved:
        yield (
            f"The slots of {text.some(moved)} would go to other weights: "
            f"{type(optimizer).__name__} now trains other weights, as after freezing a layer, or "
            "has them in another order."
        )


def check_adapters(saved_scale: float | None, layer: tf.keras.layers.Layer) -> Iterator[str]:
    if saved_scale is None or not layer.built:
        return
    scale = identity.adapter_scale(layer)
    if scale is None:
        yield (
            f"The layer {layer.name} was saved with LoRA adapters, and has none. Call enable_lora "
            "first, or merge them with a warm start."
        )
    elif not math.isclose(scale, saved_scale):
        yield (
            f"The layer {layer.name} was saved with lora_alpha / rank = {saved_scale:g}, and has "
            f"{scale:g}."
        )


def _check_vocabulary(
    saved: identity.VocabularyDigest, layer: tf.keras.layers.Layer
) -> Iterator[str]:
    live = vocabularies.read(layer) if tf.executing_eagerly() else None
    if live is not None and live.digest != saved.digest:
        other = "another vocabulary, or the same words in another order"
        if live.kind != "vocabulary":
            other = "other bin boundaries"
        yield f"The layer {layer.name} was saved with {other}."


def _check_children(
    graph: SavedGraph, parent: int, live_children: Mapping[str, Live]
) -> Iterator[str]:
    live = {
        edge: identity.identify_layer(child)
        for edge, child in live_children.items()
        if isinstance(child, compat.AnyLayer)
    }
    if any(layer.is_named_by_user for layer in live.values()):
        layers = graph.identity.layers
        edges = graph.edges(parent)
        saved = {edge: layers[node_id] for edge, node_id in edges.items() if node_id in layers}
        yield from check_layer_order(saved, live, lambda edge: graph.has_weights(edges[edge]))


def check_layer_order(
    saved: Mapping[str, identity.Layer],
    live: Mapping[str, identity.Layer],
    has_weights: Callable[[str], bool],
) -> Iterator[str]:
    """Named layers that have changed places among the children of one object. All go by edge."""
    saved = {edge: layer for edge, layer in saved.items() if edge != "cell"}
    live = {edge: layer for edge, layer in live.items() if edge != "cell"}
    if _is_renumbered(saved, live):
        return
    saved_names = _given_names(saved)
    live_names = _given_names(live)
    for edge in sorted(saved.keys() & live.keys()):
        was = saved[edge]
        now = live[edge]
        has_moved = was.name != now.name and (was.name in live_names or now.name in saved_names)
        # Inputs that change places take the layers behind them along, named or not.
        if has_moved and (was.class_name == now.class_name == "InputLayer" or has_weights(edge)):
            yield f"The layer {now.name} is where {was.name} was, and would get its weights."


def _given_names(layers: Mapping[str, identity.Layer]) -> set[str]:
    return {layer.name for layer in layers.values() if layer.is_named_by_user}


def _is_renumbered(saved: Mapping[str, identity.Layer], live: Mapping[str, identity.Layer]) -> bool:
    """Whether the names come from a counter that has started elsewhere: block_2 for block_1."""
    return _counted_from_zero(saved) == _counted_from_zero(live)


def _counted_from_zero(layers: Mapping[str, identity.Layer]) -> dict[str, tuple[str, int]]:
    """Returns each given name as a stem and a number, with 0 for the lowest of that stem."""
    names = {}
    lowest: dict[str, int] = {}
    for edge, layer in layers.items():
        if layer.is_named_by_user:
            match = _NUMBERED_NAME.fullmatch(layer.name)
            assert match is not None
            stem, digits = match.groups("0")
            names[edge] = stem, int(digits)
            lowest[stem] = min(int(digits), lowest.get(stem, int(digits)))
    return {edge: (stem, number - lowest[stem]) for edge, (stem, number) in names.items()}


def _check_ties(
    match: Match, graph: SavedGraph, entries: Mapping[str, index.Entry]
) -> Iterator[str]:
    def content(node_id: int) -> object:
        entry = entries.get(graph.keys(node_id)[0])
        if entry and entry.checksum is not None:
            return (entry.shape, entry.checksum)
        return node_id

    for node_id, obj in match.tied:
        first = match.fully_restored[id(variables.unwrapped(obj))]
        if content(first) != content(node_id) and not graph.is_incidental(node_id):
            yield (
                f"{graph.describe(first)} and {graph.describe(node_id)} were saved with different "
                "values, and are now one tied variable."
            )
