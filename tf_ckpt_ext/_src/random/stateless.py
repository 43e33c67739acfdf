"""The stateless twin of each stateful random op, and the arithmetic of their seeds."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import tensorflow as tf

from tf_ckpt_ext._src import compat

Attributes: TypeAlias = Callable[[str], Any]  # Gives an op's attribute by its name.
Integer: TypeAlias = int | tf.Tensor  # A scalar int64.

_LIMIT = 1 << 61  # A few numbers below this can be added without overflow.


def salt(*parts: object) -> int:
    """Returns a number that depends on nothing but `parts`, in any process."""
    digest = hashlib.sha256(repr(parts).encode()).digest()
    return int.from_bytes(digest[:8], "little") % _LIMIT


def as_int64(value: Integer) -> tf.Tensor:
    return tf.convert_to_tensor(value, tf.int64)


def pair(first: Integer, second: Integer) -> tf.Tensor:
    """Returns the seed of a stateless op. The ops scramble it, so near seeds are unrelated."""
    return tf.stack([as_int64(first), as_int64(second)])


def mix(first: Integer, second: Integer) -> tf.Tensor:
    """Returns a hash of two numbers."""
    return tf.raw_ops.StatelessRandomUniformInt(
        shape=tf.constant([], tf.int64),
        seed=pair(first, second),
        minval=as_int64(0),
        maxval=as_int64(_LIMIT),
    )


def has_twin(op_type: str) -> bool:
    return op_type in _TWINS


def draw(
    op_type: str, seed: tf.Tensor, attributes: Attributes, inputs: Sequence[tf.Tensor]
) -> list[tf.Tensor]:
    """Returns the outputs of an op's twin, which have the distribution of the op's own."""
    return tf.nest.flatten(_TWINS[op_type](seed, attributes, *inputs))


def _uniform(seed: tf.Tensor, attributes: Attributes, shape: tf.Tensor) -> tf.Tensor:
    return tf.raw_ops.StatelessRandomUniform(shape=shape, seed=seed, dtype=attributes("dtype"))


def _normal(seed: tf.Tensor, attributes: Attributes, shape: tf.Tensor) -> tf.Tensor:
    return tf.raw_ops.StatelessRandomNormal(shape=shape, seed=seed, dtype=attributes("dtype"))


def _truncated_normal(seed: tf.Tensor, attributes: Attributes, shape: tf.Tensor) -> tf.Tensor:
    return tf.raw_ops.StatelessTruncatedNormal(shape=shape, seed=seed, dtype=attributes("dtype"))


def _integer(
    seed: tf.Tensor, attributes: Attributes, shape: tf.Tensor, low: tf.Tensor, high: tf.Tensor
) -> tf.Tensor:
    return tf.raw_ops.StatelessRandomUniformInt(shape=shape, seed=seed, minval=low, maxval=high)


def _categorical(
    seed: tf.Tensor, attributes: Attributes, logits: tf.Tensor, count: tf.Tensor
) -> tf.Tensor:
    return tf.raw_ops.StatelessMultinomial(
        logits=logits, num_samples=count, seed=seed, output_dtype=attributes("output_dtype")
    )


def _shuffle(seed: tf.Tensor, attributes: Attributes, value: tf.Tensor) -> tf.Tensor:
    if not compat.in_xla_context(tf.compat.v1.get_default_graph()):
        return tf.random.experimental.stateless_shuffle(value, seed, "philox")
    # XLA has no kernel for that.
    keys = tf.raw_ops.StatelessRandomUniformFullInt(
        shape=tf.shape(value)[:1], seed=seed, dtype=tf.int64
    )
    return tf.stop_gradient(tf.gather(value, tf.argsort(tf.cast(keys, tf.float64))))


def _gamma(
    seed: tf.Tensor, attributes: Attributes, shape: tf.Tensor, alpha: tf.Tensor
) -> tf.Tensor:
    return tf.raw_ops.StatelessRandomGammaV2(shape=_for_each(shape, alpha), seed=seed, alpha=alpha)


def _poisson(
    seed: tf.Tensor, attributes: Attributes, shape: tf.Tensor, rate: tf.Tensor
) -> tf.Tensor:
    return tf.raw_ops.StatelessRandomPoisson(
        shape=_for_each(shape, rate), seed=seed, lam=rate, dtype=attributes("dtype")
    )


def _for_each(shape: tf.Tensor, parameter: tf.Tensor) -> tf.Tensor:
    """The stateful ops draw `shape` for each element of their parameter."""
    return tf.concat([shape, tf.shape(parameter, shape.dtype)], 0)


def _bounding_box(
    seed: tf.Tensor, attributes: Attributes, size: tf.Tensor, boxes: tf.Tensor, covered: tf.Tensor
) -> Sequence[tf.Tensor]:
    return tf.raw_ops.StatelessSampleDistortedBoundingBox(
        image_size=size,
        bounding_boxes=boxes,
        min_object_covered=covered,
        seed=seed,
        aspect_ratio_range=attributes("aspect_ratio_range"),
        area_range=attributes("area_range"),
        max_attempts=attributes("max_attempts"),
        use_image_if_no_bounding_boxes=attributes("use_image_if_no_bounding_boxes"),
    )


_TWINS: dict[str, Callable[..., object]] = {
    "Multinomial": _categorical,
    "RandomGamma": _gamma,
    "RandomPoissonV2": _poisson,
    "RandomShuffle": _shuffle,
    "RandomStandardNormal": _normal,
    "RandomUniform": _uniform,
    "RandomUniformInt": _integer,
    "SampleDistortedBoundingBoxV2": _bounding_box,
    "TruncatedNormal": _truncated_normal,
}
