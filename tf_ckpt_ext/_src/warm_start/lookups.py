"""The vocabularies and bin boundaries of a file or a model, in a form that can be compared."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.objects import vocabularies
from tf_ckpt_ext._src.restore.saved_graph import SavedGraph
from tf_ckpt_ext._src.warm_start.configs import Configs, LayerConfig
from tf_ckpt_ext._src.warm_start.keras_files import KerasFile

_SPECIAL_WORDS = {"", "[UNK]", "-1"}  # Keras's defaults for the mask and for unknown words.


@dataclasses.dataclass(frozen=True, eq=False)
class Lookup:
    label: str  # Its given name, or else its path.
    first_index: int  # Lower indices are those of the mask and of unknown words.
    words: Sequence[str]
    is_bins: bool = False
    is_in_order: bool = True  # Whether its place among the others is that in its model.
    node: int = 0

    def is_same(self, other: Lookup) -> bool:
        """By the joined words, since a Keras file cannot tell a line break from a word's end."""
        return self.first_index == other.first_index and (
            "\n".join(self.words) == "\n".join(other.words)
        )


def find_in_graph(
    graph: SavedGraph, root: int, read: Callable[[str], bytes | None]
) -> list[Lookup]:
    """Returns the lookups under a node, depth first. `read` gives the stored words for a key."""
    lookups = []
    seen = set()
    stack = [(root, "")]
    while stack:
        node_id, path = stack.pop()
        if node_id in seen:
            continue
        seen.add(node_id)
        layer = graph.identity.layers.get(node_id)
        if layer and layer.is_named_by_user and node_id != root:
            path = layer.name
        if vocabulary := graph.identity.vocabularies.get(node_id):
            values = vocabularies.values(read(graph.vocabulary_key(node_id)) or b"")
            is_bins = vocabulary.kind != "vocabulary"
            label = path.removesuffix(f"/{compat.LOOKUP_EDGE}")
            lookups.append(
                Lookup(label, vocabulary.first_index, _as_words(values), is_bins, node=node_id)
            )
        stack += [(child, f"{path}/{name}") for name, child in graph.edges(node_id).items()][::-1]
    return lookups


def find_in_keras_file(file: KerasFile, saved: Configs, group: str) -> list[Lookup]:
    """Returns the lookups under a group. Given words are in the config, adapted ones in assets."""
    layers = saved.by_group
    assets = {}
    for path, words in file.vocabularies.items():
        if not path.endswith(compat.LOOKUP_EDGE):
            assets[path] = words
    lookups: list[Lookup] = []
    for path in dict.fromkeys([*layers, *assets]):
        if not f"{path}/".startswith(f"{group}/".lstrip("/")):
            continue
        if path in layers:
            lookups += _find_in_layer(layers[path], assets.get(path))
        else:
            label = "/" + path.removeprefix(group).lstrip("/")
            lookups.append(_without_config(label, assets[path].split("\n")))
    return lookups


def _without_config(label: str, words: list[str]) -> Lookup:
    """Returns a lookup of a subclassed model, whose config lists no layers."""
    specials = _SPECIAL_WORDS
    if words[1:2] == ["-1"]:  # An IntegerLookup with a mask.
        specials = specials | {"0"}
    count = _count_special(words, specials)
    return Lookup(label, count, words[count:], is_in_order=False)


def _find_in_layer(layer: LayerConfig, asset: str | None) -> Iterator[Lookup]:
    settings = layer.settings
    if bins := _as_list(settings.get("bin_boundaries")):
        yield Lookup(layer.name, 0, _as_words(np.asarray(bins, np.float64)), is_bins=True)
    if asset:
        words = asset.split("\n")
    else:
        words = list(map(str, _as_list(settings.get("vocabulary"))))
    if words and layer.class_name.endswith(("Lookup", "TextVectorization")):
        mask = settings.get("mask_token", "")
        specials = [str(settings.get("oov_token", "[UNK]"))] * settings.get("num_oov_indices", 1)
        if mask is not None and settings.get("output_mode") == "int":
            specials.insert(0, str(mask))
        yield Lookup(layer.name, len(specials), words[_count_special(words, set(specials)) :])


def _as_list(value: object) -> list[object]:
    """Keras wraps an array or a tuple. A string is the path of a file, which is not opened."""
    if isinstance(value, dict):
        config = value.get("config")
        if isinstance(config, dict):
            value = config.get("value")
        else:
            value = value.get("items", config)
    if not isinstance(value, list):
        return []
    return value


def _count_special(words: Sequence[str], specials: set[str]) -> int:
    return len(list(itertools.takewhile(specials.__contains__, words)))


def _as_words(values: np.ndarray) -> list[str]:
    if values.dtype == object:
        return [value.decode(errors="replace") for value in values.tolist()]
    return [str(value) for value in values.tolist()]
