"""What the config in a Keras file says of its layers. It is read as data, and may be anything."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.warm_start.keras_files import KerasFile


class LayerConfig(NamedTuple):
    class_name: str
    settings: Mapping[str, Any]
    group: str  # Its path in a .keras file.

    @property
    def name(self) -> str:
        return str(self.settings.get("name"))

    def listed(self) -> Iterator[LayerConfig]:
        """Yields the layers of a functional or Sequential model. Keras numbers them by class."""
        counts: collections.Counter[str] = collections.Counter()
        entries = self.settings.get("layers")
        if not isinstance(entries, list):
            return
        for entry in entries:
            layer = parse(entry)
            if layer is None:
                continue
            stem = compat.to_snake_case(layer.class_name)
            name = f"{stem}_{counts[stem]}" if counts[stem] else stem
            counts[stem] += 1
            yield layer._replace(group=f"{self.group}/layers/{name}".lstrip("/"))

    def walk(self) -> Iterator[LayerConfig]:
        yield self
        for layer in self.listed():
            yield from layer.walk()

    def innermost(self) -> LayerConfig:
        """Returns the layer that a wrapper holds, or the cell of an RNN."""
        inner = parse(self.settings.get("layer")) or parse(self.settings.get("cell"))
        if not inner:
            return self
        return inner.innermost()


def parse(entry: object) -> LayerConfig | None:
    if not isinstance(entry, dict):
        return None
    settings = entry.get("config")
    if isinstance(settings, list):  # A Sequential model, before Keras 2.2.3.
        settings = {"layers": settings}
    if not isinstance(settings, dict):
        return None
    return LayerConfig(str(entry.get("class_name")), settings, "")


class Configs:
    """The layers that a file's config lists."""

    def __init__(self, file: KerasFile) -> None:
        self.root = parse(file.config)
        layers = list(self.root.walk()) if self.root else []
        self.by_group = {layer.group: layer for layer in layers}  # Each model before its layers.
        self._by_name = {layer.name: layer for layer in layers}
        self._goes_by_names = bool(file.lists)  # As the older format does.

    def holder_of(self, key: str) -> LayerConfig | None:
        """Returns the innermost layer that holds a stored weight."""
        scopes = key.split("/")[:-1]
        layers = self._by_name
        if not self._goes_by_names:
            scopes = ["", *itertools.accumulate(scopes, "{}/{}".format)]
            layers = self.by_group
        for scope in reversed(scopes):
            if scope in layers:
                return layers[scope]
        return None

    def adapter_scale(self, key: str) -> float | None:
        """Returns lora_alpha / rank for a stored weight. Before there was an alpha, that was 1."""
        holder = self.holder_of(key)
        settings = holder.innermost().settings if holder else {}
        rank = settings.get("lora_rank")
        if not rank:
            return None
        return (settings.get("lora_alpha") or rank) / rank
