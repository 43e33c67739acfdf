"""What a Keras layer computes with and keeps outside its variables."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.objects import object_graph, vocabularies
from tf_ckpt_ext._src.saveables import variables

_Normalization = compat.keras_class("layers.Normalization")
_STEPS = {
    "train_function": "make_train_function",
    "test_function": "make_test_function",
    "predict_function": "make_predict_function",
}


class RestoredLayer(NamedTuple):
    layer: tf.keras.layers.Layer
    has_values: bool  # In the file, even if the layer is not built and has not taken them yet.
    vocabulary_key: str = ""  # Where its words are stored, if they are.


def layers_among(nodes: Iterable[object_graph.Node]) -> list[RestoredLayer]:
    layers = (node.obj for node in nodes if isinstance(node.obj, compat.AnyLayer))
    return [RestoredLayer(layer, layer.built) for layer in layers]


def owners_of(restored: Iterable[compat.Trackable]) -> list[RestoredLayer]:
    """The Normalization layers of variables that were restored on their own, as from a list.

    A variable does not know its layer, so only a search of the live objects can find that.
    """
    ids = set()
    for variable in restored:
        if variables.name_of(variable).rpartition("/")[2] in ("mean", "variance"):
            ids.add(id(variables.unwrapped(variable)))
    if not ids:
        return []
    owners = []
    for layer in _live_instances(_Normalization):
        if any(id(variables.unwrapped(weight)) in ids for weight in layer.weights):
            owners.append(RestoredLayer(layer, True))
    return owners


def refresh(restored: Sequence[RestoredLayer], read: Callable[[str], bytes | None]) -> None:
    """Brings layers up to date, once their variables have been assigned."""
    changed = set()
    for layer, _, vocabulary_key in restored:
        if not (isinstance(layer, _Normalization) or vocabularies.can_have(layer)):
            continue
        before = _constants(layer)
        if isinstance(layer, _Normalization):
            layer.finalize_state()  # It computes with copies of its variables.
        elif vocabulary_key and vocabularies.read(layer) is None and (data := read(vocabulary_key)):
            vocabularies.give(layer, data)
        if "idf_weights" in vars(layer):
            layer.idf_weights_const = layer.idf_weights.value()
        if not all(map(np.array_equal, before, _constants(layer))):
            changed.add(id(layer))
    _finish_feature_spaces(restored)
    if changed:
        _trace_anew(changed)


def _constants(layer: tf.keras.layers.Layer) -> list[np.ndarray]:
    """Returns what a trace of the layer holds in place of its variables."""
    values = map(vars(layer).get, ("mean", "variance", "idf_weights_const"))
    return [value.numpy() for value in values if isinstance(value, compat.EagerTensor)]


def _trace_anew(layers: set[int]) -> None:
    """Has each model with one of `layers`, by id, drop its traces. It may not be in the restore."""
    for model in _live_instances(compat.AnyModel):
        makers = [maker for step, maker in _STEPS.items() if vars(model).get(step)]
        if makers and any(id(layer) in layers for layer in compat.layers_within(model)):
            for maker in makers:
                getattr(model, maker)(force=True)


def _live_instances(kind: type) -> list[Any]:
    objects = gc.get_objects()
    classes = {cls for cls in set(map(type, objects)) if issubclass(cls, kind)}
    return [obj for obj in objects if type(obj) in classes]


def _finish_feature_spaces(restored: Sequence[RestoredLayer]) -> None:
    with_values = {id(layer) for layer, has_values, _ in restored if has_values}
    for layer, *_ in restored:
        if isinstance(layer, compat.KerasFeatureSpace) and not compat.is_adapted(layer):
            parts = [layer.preprocessors[name] for name in compat.adaptable_features(layer)]
            if parts and all(_is_adapted(part, with_values) for part in parts):
                compat.set_adapted(layer, True)
                layer.get_encoded_features()  # With this, `adapt` ends by building the rest.
                layer.built = True


def _is_adapted(preprocessor: tf.keras.layers.Layer, with_values: set[int]) -> bool:
    parts = [node.obj for node in object_graph.walk(preprocessor)]
    lookups = list(filter(vocabularies.can_have, parts))
    if lookups:
        return all(map(vocabularies.read, lookups))
    return id(preprocessor) in with_values
