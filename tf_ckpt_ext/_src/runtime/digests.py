"""Digests that tell whether two things are the same. Files store them, so none may change."""

from __future__ import annotations

import hashlib

import numpy as np
import tensorflow as tf


def short(data: str | bytes, length: int = 12) -> str:
    return hashlib.sha256(tf.compat.as_bytes(data)).hexdigest()[:length]


def digest_array(value: np.ndarray | bytes) -> str:
    value = np.asarray(value, object if isinstance(value, bytes) else None)
    digest = hashlib.sha256(str(value.shape).encode())
    if value.dtype == object:
        for item in value.ravel().tolist():
            digest.update(len(item).to_bytes(8, "little") + item)
    else:
        digest.update(value.ravel().view(np.uint8).data)
    return digest.hexdigest()[:12]


def digest_tensors(nest: object) -> str:
    parts = tf.nest.flatten(nest, expand_composites=True)
    tensors = [part for part in parts if tf.is_tensor(part) and part.dtype.is_numpy_compatible]
    return short("".join(digest_array(tensor.numpy()) for tensor in tensors))


def fingerprint(tensor: tf.Tensor) -> bytes:
    """Eight bytes from the elements alone, at about the speed of memory."""
    return tf.fingerprint(tf.reshape(tensor, [1, -1])).numpy().tobytes()
