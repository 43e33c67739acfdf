"""Traces a model's train step without running it: to build what it needs, and to look into it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

import tensorflow as tf
from absl import logging

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.data import exactness, graphs
from tf_ckpt_ext._src.fit import feed
from tf_ckpt_ext._src.fit.batches import Batch
from tf_ckpt_ext._src.runtime import warn


def encode_spec(batch: Batch, strategy: tf.distribute.Strategy) -> bytes:
    def local(value: object) -> object:
        return strategy.experimental_local_results(value)[0]

    return compat.encode_spec(feed.spec_of(tf.nest.map_structure(local, batch))).SerializeToString()


def zeros(encoded_spec: bytes) -> Batch:
    """A batch like the one that `encode_spec` was given."""
    return tf.nest.map_structure(_zeros, compat.parse_element_spec(encoded_spec))


def _zeros(spec: tf.TypeSpec | None) -> object:
    if not isinstance(spec, tf.TensorSpec | tf.RaggedTensorSpec | tf.SparseTensorSpec):
        return spec
    dense = tf.zeros([1 if size is None else size for size in spec.shape], spec.dtype)
    if isinstance(spec, tf.RaggedTensorSpec):
        return tf.RaggedTensor.from_tensor(
            dense, ragged_rank=spec.ragged_rank, row_splits_dtype=spec.row_splits_dtype
        )
    return tf.sparse.from_dense(dense) if isinstance(spec, tf.SparseTensorSpec) else dense


def train_step(model: tf.keras.Model) -> Callable[[Batch], object]:
    return lambda batch: model.distribute_strategy.run(model.train_step, args=(batch,))


def build_without_a_step(model: tf.keras.Model, batch: Batch) -> None:
    """Makes the variables of the model, its metrics and its optimizer, where that is possible."""
    if not model.run_eagerly:
        _trace(model, model.train_step, batch)
        return
    is_stock = model.train_step.__module__.startswith("keras.")  # Another may train a subset.
    is_unbuilt = isinstance(model.optimizer, compat.KerasOptimizer) and not model.optimizer.built
    if is_stock and model.built and is_unbuilt:
        compat.build_optimizer(model.optimizer, model.trainable_variables)


def look_into_test_step(model: tf.keras.Model, batch: Batch) -> None:
    if not model.run_eagerly:
        with contextlib.suppress(Exception):  # It may take batches of another form.
            _trace(model, model.test_step, batch)


def _trace(model: tf.keras.Model, step: Callable[[Batch], object], batch: Batch) -> None:
    @tf.autograph.experimental.do_not_convert
    def run(batch: Batch) -> object:
        return model.distribute_strategy.run(step, args=(batch,))

    graph = tf.function(run).get_concrete_function(batch).graph.as_graph_def()
    ops = sorted({n.op for n in graphs.all_nodes(graph) if exactness.is_stateful_random(n)})
    if new := [op for op in ops if warn.is_new(model.history, op)]:  # Each call has a History.
        logging.warning(
            "This model cannot resume exactly: its %s calls %s, whose counter no checkpoint can "
            "hold. Draw from a keras.random.SeedGenerator or a tf.random.Generator. Under legacy "
            "Keras, call tf.keras.backend.experimental.enable_tf_random_generator().",
            "train step" if step == model.train_step else "test step",
            ", ".join(new),
        )
