"""Moves a shuffle from one pass's order to another's, without reading it."""

from __future__ import annotations

import re
import weakref
from collections.abc import Iterable

import tensorflow as tf

from tf_ckpt_ext._src import compat, errors
from tf_ckpt_ext._src.data import graphs, iterator_ops

# In an iterator's state, the counter of the passes' seeds and that of this pass's draws.
_COUNTER = re.compile(rb"(epoch_)?(num_random_samples)")
# TensorFlow prepares a dataset once, at its first iterator.
_prepared: weakref.WeakKeyDictionary[tf.data.Dataset, tf.Tensor] = weakref.WeakKeyDictionary()


def _open(shuffle: tf.data.Dataset) -> tf.data.Iterator:
    if shuffle not in _prepared:
        options = tf.data.Options()
        options.autotune.enabled = options.experimental_warm_start = False
        options.experimental_optimization.apply_default_optimizations = False
        _prepared[shuffle] = compat.variant(shuffle.with_options(options))
    return iter(compat.VariantDataset(_prepared[shuffle], shuffle.element_spec))


def advance(shuffles: Iterable[tf.data.Dataset]) -> None:
    """Opening a shuffle moves it on to its next order."""
    for shuffle in shuffles:
        _open(shuffle)


def rewind(shuffle: tf.data.Dataset) -> None:
    """Takes a shuffle or a random source back to its first order.

    Restoring an iterator sets its dataset's counter of seeds. That is never 0 in a saved state, but
    the other counter of a blank dataset is, so the two swap names.
    """
    is_source = isinstance(shuffle, compat.RandomDataset)
    blank = _open(
        tf.data.Dataset.random(1) if is_source else tf.data.Dataset.range(0).shuffle(1, 1)
    )
    if not is_source:
        next(blank, None)  # At its end, a shuffle's state says nothing of its input.
    state = tf.io.serialize_tensor(iterator_ops.state(blank, graphs.Policy.IGNORE)).numpy()
    swapped, count = _COUNTER.subn(lambda name: name[2] if name[1] else b"epoch_" + name[2], state)
    if count != 2:
        raise cannot_rewind()
    try:
        iterator_ops.restore(_open(shuffle), tf.io.parse_tensor(swapped, tf.variant))
    except tf.errors.OpError:
        raise cannot_rewind() from None


def cannot_rewind() -> errors.CheckpointError:
    return errors.CheckpointError(
        "This ResumableDataset has been read from, and its shuffles cannot be wound back. Build "
        "the dataset again, and restore into that."
    )
