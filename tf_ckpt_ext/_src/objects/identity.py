"""Records what the objects in a checkpoint are, which TensorFlow's object graph does not say."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import tensorflow as tf

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.objects import object_graph, vocabularies, wiring
from tf_ckpt_ext._src.storage import records
from tf_ckpt_ext._src.storage.bundle import Bundle

KEY = records.PREFIX + "identity"
_RECORD = records.Kind(
    {
        "layers": [(int, str, str, bool)],
        "optimizers": [(int, str, [str], [int | None])],
        "vocabularies": [(int, str, int, str)],
        "wirings": records.Optional([(int, [(str, str, [int])])]),
        "adapter_scales": records.Optional([(int, float)]),
        "unbuilt": records.Optional([int]),
    }
)
_ABSTRACT_OPTIMIZER = re.compile(
    r"(?!LossScaleOptimizer$)_?(Base|TF|Backend)?(LossScale)?Optimizer(V\d)?"
)
_FRAMEWORK_MODULES = ("keras.", "tf_keras.", "tensorflow.")


class Layer(NamedTuple):
    class_name: str
    name: str
    is_named_by_user: bool


class Optimizer(NamedTuple):
    class_name: str
    lineage: Sequence[str]  # The framework's own algorithms among its classes.
    weights: Sequence[int | None]  # The node of the weight that each position's slots belong to.

    def is_like(self, other: Optimizer) -> bool:
        """A subclass is, and so is any pair of the user's own classes: they may be one, renamed."""
        return bool(set(self.lineage) & set(other.lineage)) or not (self.lineage or other.lineage)


class VocabularyDigest(NamedTuple):
    """Stands for a vocabulary, whose words have a key of their own."""

    kind: str
    first_index: int
    digest: str


@dataclasses.dataclass
class Identity:
    """By node of the object graph. All are empty for a file without the record."""

    layers: dict[int, Layer] = dataclasses.field(default_factory=dict)
    optimizers: dict[int, Optimizer] = dataclasses.field(default_factory=dict)
    vocabularies: dict[int, VocabularyDigest] = dataclasses.field(default_factory=dict)
    wirings: dict[int, wiring.Wiring] = dataclasses.field(default_factory=dict)
    adapter_scales: dict[int, float] = dataclasses.field(default_factory=dict)  # Of LoRA.
    unbuilt: set[int] = dataclasses.field(default_factory=set)  # The run had yet to build these.
    words: dict[str, bytes] = dataclasses.field(default_factory=dict)  # To write, by key.

    def copy_layer(self, other: Identity, node_id: int, new_id: int) -> None:
        """Takes over what another record says of a layer, which is the node `new_id` here."""
        for field in ("layers", "wirings", "adapter_scales"):
            if node_id in getattr(other, field):
                getattr(self, field)[new_id] = getattr(other, field)[node_id]

    def records(self) -> dict[str, str | bytes]:
        """Returns the entries to add to a checkpoint, by key."""
        if not self.layers and not self.optimizers:
            return {}
        record = _RECORD.encode(
            layers=_as_rows(self.layers),
            optimizers=_as_rows(self.optimizers),
            vocabularies=_as_rows(self.vocabularies),
            wirings=list(self.wirings.items()),
            adapter_scales=list(self.adapter_scales.items()),
            unbuilt=sorted(self.unbuilt),
        )
        return {KEY: record, **self.words}


def _as_rows(by_node: Mapping[int, tuple]) -> list[tuple]:
    return [(node_id, *fields) for node_id, fields in by_node.items()]


def read(bundle: Bundle) -> Identity:
    rows = bundle.record(KEY, _RECORD)
    if rows is None:
        return Identity()
    wirings: dict[int, wiring.Wiring] = {}
    for node_id, calls in rows.get("wirings") or ():
        wirings[node_id] = [wiring.LayerCall(*call) for call in calls]
    return Identity(
        {node_id: Layer(*row) for node_id, *row in rows["layers"]},
        {node_id: Optimizer(*row) for node_id, *row in rows["optimizers"]},
        {node_id: VocabularyDigest(*row) for node_id, *row in rows["vocabularies"]},
        wirings,
        dict(rows.get("adapter_scales") or ()),
        set(rows.get("unbuilt") or ()),
    )


def identify_objects(objects: Sequence[object]) -> Identity:
    """Returns the identity of live objects, which are listed in the order of their nodes."""
    recorded = Identity()
    for node_id, obj in enumerate(objects):
        if type(obj) in object_graph.LEAVES:
            continue
        if isinstance(obj, compat.AnyLayer):
            recorded.layers[node_id] = identify_layer(obj)
            if not obj.built:
                recorded.unbuilt.add(node_id)
            if calls := wiring.inspect_wiring(obj):
                recorded.wirings[node_id] = calls
            if scale := adapter_scale(obj):
                recorded.adapter_scales[node_id] = scale
            if vocabularies.can_have(obj) and tf.executing_eagerly():
                _add_vocabulary(recorded, node_id, obj)
        elif is_optimizer(obj):
            weights = weights_by_slot(obj, objects)
            recorded.optimizers[node_id] = identify_optimizer(obj)._replace(weights=weights)
    return recorded


def weights_by_slot(optimizer: object, objects: Sequence[object]) -> list[int | None]:
    """For each position of an optimizer's slots, returns where its weight is in `objects`."""
    by_slot = {}
    for index, slot_index in enumerate(compat.slot_positions(optimizer, objects) or ()):
        if slot_index is not None:
            by_slot[slot_index] = index
    return [by_slot.get(slot_index) for slot_index in range(max(by_slot, default=-1) + 1)]


def _add_vocabulary(recorded: Identity, node_id: int, layer: tf.keras.layers.Layer) -> None:
    if vocabulary := vocabularies.read(layer):
        kind, first_index, digest, data = vocabulary
        recorded.vocabularies[node_id] = VocabularyDigest(kind, first_index, digest)
        recorded.words[vocabularies.key_of(digest)] = data


def adapter_scale(layer: object) -> float | None:
    """Returns the factor of a layer's LoRA adapters, or None if it has none."""
    if not (isinstance(layer, compat.KerasLayer) and vars(layer).get("lora_enabled")):
        return None
    # A layer of the user's own may have adapters without Keras's two attributes.
    alpha = vars(layer).get("lora_alpha")
    rank = vars(layer).get("lora_rank")
    if alpha and rank:
        return float(alpha / rank)
    return 1.0


def identify_layer(layer: tf.keras.layers.Layer) -> Layer:
    return _layer(layer.__class__, layer.name)


@functools.lru_cache(maxsize=1 << 16)
def _layer(cls: type, name: str) -> Layer:
    """Keras names a layer after its class and a number, and Bidirectional adds a direction."""
    stem = re.sub(r"^(forward_|backward_)|_\d+$", "", name).replace("_", "")
    defaults = {"model", *(base.__name__.lower().replace("_", "") for base in cls.__mro__)}
    return Layer(cls.__name__, name, stem not in defaults)


def is_optimizer(obj: object) -> bool:
    return compat.is_keras_optimizer(obj) or isinstance(obj, tf.compat.v1.train.Optimizer)


def identify_optimizer(optimizer: object) -> Optimizer:
    lineage = []
    for cls in type(optimizer).__mro__:
        is_stock = hasattr(cls, "apply_gradients") and cls.__module__.startswith(_FRAMEWORK_MODULES)
        if is_stock and not _ABSTRACT_OPTIMIZER.fullmatch(cls.__name__):
            lineage.append(cls.__name__)
    return Optimizer(type(optimizer).__name__, lineage, [])
