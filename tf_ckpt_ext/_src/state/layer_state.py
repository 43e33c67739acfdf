"""What a Keras layer computes with and keeps outside its variables."""

from __future__ import annotations

import tensorflow as tf

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.state import vocabularies

_NORMALIZATIONS = (compat.KerasNormalization, tf.keras.layers.Normalization)


def refresh(layer: tf.keras.layers.Layer, stored_vocabulary: bytes | None) -> None:
    """Brings a layer up to date, once its variables have been assigned."""
    if isinstance(layer, _NORMALIZATIONS):
        layer.finalize_state()  # It computes with copies of its variables.
    elif stored_vocabulary and vocabularies.can_have(layer) and vocabularies.of(layer) is None:
        vocabularies.give(layer, stored_vocabulary)
