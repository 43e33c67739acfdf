"""Traces a model's train step without running it: to build what it needs, and to look into it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

import tensorflow as tf

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.fit import feed
from tf_ckpt_ext._src.fit.inputs.batches import Batch
from tf_ckpt_ext._src.function import function


def encode_spec(batch: Batch, strategy: tf.distribute.Strategy) -> bytes:
    return compat.encode_spec(
        feed.spec_of(_first_replica_share(batch, strategy))
    ).SerializeToString()


def _first_replica_share(batch: Batch, strategy: tf.distribute.Strategy) -> Batch:
    return tf.nest.map_structure(lambda part: strategy.experimental_local_results(part)[0], batch)


def zeros(encoded_spec: bytes) -> Batch:
    """Returns a batch like the one that `encode_spec` was given."""
    return tf.nest.map_structure(_zeros, compat.parse_element_spec(encoded_spec))


def _zeros(spec: tf.TypeSpec | None) -> object:
    if not isinstance(spec, tf.TensorSpec | tf.RaggedTensorSpec | tf.SparseTensorSpec):
        return spec
    dense = tf.zeros([1 if size is None else size for size in spec.shape], spec.dtype)
    if isinstance(spec, tf.RaggedTensorSpec):
        return tf.RaggedTensor.from_tensor(
            dense, ragged_rank=spec.ragged_rank, row_splits_dtype=spec.row_splits_dtype
        )
    if not isinstance(spec, tf.SparseTensorSpec):
        return dense
    return tf.sparse.from_dense(dense)


def train_step(model: tf.keras.Model) -> Callable[[Batch], object]:
    return lambda batch: model.distribute_strategy.run(model.train_step, args=(batch,))


def build_without_a_step(model: tf.keras.Model, batch: Batch) -> None:
    """Makes the variables of the model, its metrics and its optimizer, where that is possible."""
    if not model.run_eagerly:
        _trace(model, "train_step", batch)
        return
    is_stock = model.train_step.__module__.startswith("keras.")  # Another may train a subset.
    is_unbuilt = isinstance(model.optimizer, compat.KerasOptimizer) and not model.optimizer.built
    if is_stock and model.built and is_unbuilt:
        compat.build_optimizer(model.optimizer, model.trainable_variables)


def build_symbolically(model: tf.keras.Model, batch: Batch) -> None:
    compat.build_symbolically(model, _first_replica_share(batch, model.distribute_strategy))


def look_into_test_step(model: tf.keras.Model, batch: Batch) -> None:
    if not model.run_eagerly:
        with contextlib.suppress(Exception):  # It may take batches of another form.
            _trace(model, "test_step", batch)


def _trace(model: tf.keras.Model, method: str, batch: Batch) -> None:
    """The trace names any random op that cannot resume."""
    untraced = [getattr(model, method)]

    @tf.autograph.experimental.do_not_convert
    def step(batch: Batch) -> None:
        if untraced:  # TensorFlow traces again if this has made variables, for a graph to run.
            model.distribute_strategy.run(untraced.pop(), args=(batch,))

    step.__qualname__ = f"The {method} of {model.name}"
    function(step).get_concrete_function(batch)
