"""The layers inside the objects that a Saver saves whole, and their vocabularies."""

from __future__ import annotations

from collections.abc import Mapping

import tensorflow as tf

from tf_ckpt_ext._src import collect, compat
from tf_ckpt_ext._src.restore.plan import Plan, Problem
from tf_ckpt_ext._src.state import vocabularies
from tf_ckpt_ext._src.state.layer_state import RestoredLayer
from tf_ckpt_ext._src.storage import records
from tf_ckpt_ext._src.storage.bundle import Bundle

_KEY = records.PREFIX + "vocabularies"
_RECORD = records.Kind({"digests": {str: str}})  # By the layer's path.

Wholes = Mapping[str, compat.Trackable]


def _by_path(wholes: Wholes) -> dict[str, tf.keras.layers.Layer]:
    return {
        f"{name}/{node.path}".rstrip("/"): node.obj
        for name, whole in wholes.items()
        for node in collect.walk_whole(whole)
        if isinstance(node.obj, compat.LAYERS)
    }


def records_of(wholes: Wholes) -> dict[str, str | bytes]:
    """The entries to add to a checkpoint, by key."""
    digests: dict[str, str] = {}
    words: dict[str, str | bytes] = {}
    for path, layer in _by_path(wholes).items():
        if vocabularies.can_have(layer) and (vocabulary := vocabularies.of(layer)):
            digests[path] = vocabulary.digest
            words[vocabularies.key_of(vocabulary.digest)] = vocabulary.data
    return {_KEY: _RECORD.encode(digests=digests), **words} if digests else {}


def add_to(plan: Plan, wholes: Wholes, bundle: Bundle) -> None:
    """Has a plan refresh the layers, and refuse one whose vocabulary is not the saved one."""
    record = bundle.record(_KEY, _RECORD)
    for path, layer in _by_path(wholes).items():
        digest = record and record["digests"].get(path)
        key = vocabularies.key_of(digest) if digest else ""
        plan.layers.append(RestoredLayer(layer, layer.built, key))
        if digest and vocabularies.can_have(layer):
            live = vocabularies.of(layer)
            if live and live.digest != digest:
                message = f"{path} was saved with another vocabulary, or other bin boundaries."
                plan.problems.append(Problem(message, (ValueError,)))
