"""Traces a model's train step without running it: to build what it needs, and to look into it."""

from __future__ import annotations

from collections.abc import Callable

import tensorflow as tf
from absl import logging

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.data import exactness
from tf_ckpt_ext._src.fit import feed
from tf_ckpt_ext._src.fit.batches import Batch


def encode_spec(batch: Batch, strategy: tf.distribute.Strategy) -> bytes:
    def local(value: object) -> object:
        return strategy.experimental_local_results(value)[0]

    return compat.encode_spec(feed.spec_of(tf.nest.map_structure(local, batch))).SerializeToString()


def zeros(encoded_spec: bytes) -> Batch:
    """A batch like the one that `encode_spec` was given. Ragged and sparse parts stay specs."""
    return tf.nest.map_structure(
        lambda spec: tf.zeros(spec.shape, spec.dtype) if isinstance(spec, tf.TensorSpec) else spec,
        compat.parse_element_spec(encoded_spec),
    )


def train_step(model: tf.keras.Model) -> Callable[[Batch], object]:
    return lambda batch: model.distribute_strategy.run(model.train_step, args=(batch,))


def build(model: tf.keras.Model, batch: Batch) -> None:
    """Makes the variables of the model, its metrics and its optimizer, as a first step would."""
    step = tf.function(tf.autograph.experimental.do_not_convert(train_step(model)))
    graph = step.get_concrete_function(batch).graph.as_graph_def()
    nodes = [
        *graph.node,
        *(node for function in graph.library.function for node in function.node_def),
    ]
    if ops := sorted({node.op for node in nodes if exactness.is_stateful_random(node)}):
        logging.warning(
            "This model cannot resume exactly: its train step calls %s, whose counter no "
            "checkpoint can hold. Draw from a keras.random.SeedGenerator or a tf.random.Generator. "
            "Under legacy Keras, call tf.keras.backend.experimental.enable_tf_random_generator().",
            ", ".join(ops),
        )
