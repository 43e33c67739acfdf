"""The vocabulary or bin boundaries of a Keras preprocessing layer, which are not variables."""

from __future__ import annotations

import weakref
import zlib
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.runtime import digests
from tf_ckpt_ext._src.storage import records


class Vocabulary(NamedTuple):
    """The words in the order of their indices, or the boundaries."""

    kind: str  # "vocabulary" or "bin boundaries"
    first_index: int  # Lower indices are those of the mask and of unknown words.
    digest: str
    data: bytes  # A compressed, serialized tensor.


# A table never changes once it is made, so a million words are exported and compressed only once.
_by_table: weakref.WeakKeyDictionary[object, Vocabulary] = weakref.WeakKeyDictionary()


def can_have(layer: object) -> bool:
    if not isinstance(layer, compat.VocabularyLayer):
        return False
    return _is_lookup(layer) or "bin_boundaries" in vars(layer)


def _is_lookup(layer: object) -> bool:
    return "lookup_table" in vars(layer)


def key_of(digest: str) -> str:
    return f"{records.PREFIX}vocabulary/{digest}"


def read(layer: tf.keras.layers.Layer) -> Vocabulary | None:
    """Returns None if the layer has none yet."""
    if not _is_lookup(layer):
        if layer.bin_boundaries is None or not len(layer.bin_boundaries):
            return None
        return _encode("bin boundaries", 0, np.asarray(layer.bin_boundaries, np.float64))
    table = layer.lookup_table
    if table not in _by_table:
        if not table.size():
            return None
        indices, words = table.export() if layer.invert else table.export()[::-1]
        ordered = tf.gather(words, np.argsort(indices.numpy()))
        _by_table[table] = _encode("vocabulary", compat.first_word_index(layer), ordered)
    return _by_table[table]


def _encode(kind: str, first_index: int, values: tf.Tensor | np.ndarray) -> Vocabulary:
    serialized = tf.io.serialize_tensor(values).numpy()
    digest = digests.short(b"%d/%s" % (first_index, serialized), 16)
    return Vocabulary(kind, first_index, digest, zlib.compress(serialized))


def values(data: bytes) -> np.ndarray:
    serialized = zlib.decompress(data)
    dtype = compat.TensorProto.FromString(serialized).dtype
    return tf.io.parse_tensor(serialized, dtype).numpy()


def give(layer: tf.keras.layers.Layer, data: bytes) -> None:
    """Sets the vocabulary or the boundaries of a layer that has none."""
    stored = values(data)
    if not _is_lookup(layer):
        layer.bin_boundaries = stored.tolist()
    elif layer.output_mode == "tf_idf":
        # This overwrites restored weights. If there are none yet, the restore waits to fill them.
        restored = None
        if "idf_weights" in vars(layer):
            restored = layer.idf_weights.numpy()
        layer.set_vocabulary(stored, idf_weights=np.ones(len(stored), np.float32))
        if restored is not None:
            layer.idf_weights.assign(restored)
    else:
        layer.set_vocabulary(stored)
