"""A dataset whose iterators carry their own randomness, so TensorFlow's own ops save all of it."""

from __future__ import annotations

from collections.abc import Callable

import tensorflow as tf
from absl import logging

from tf_ckpt_ext._src import compat, errors
from tf_ckpt_ext._src.data.inspection import bindings, description, wrapping
from tf_ckpt_ext._src.data.rewriting import emit, rewrite, splits
from tf_ckpt_ext._src.data.rewriting.plan import Plan
from tf_ckpt_ext._src.random import stateless
from tf_ckpt_ext._src.runtime import cluster

_plain = tf.autograph.experimental.do_not_convert
_COUNTER_SEED = 1
_MOST_ITERATORS = 1 << 20


def reproducible(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Returns a dataset that is as random as `dataset`, and whose saved iterators resume exactly.

    Its shuffles, random ops and Keras layers follow from a seed in the iterator's own state. It
    works eagerly and in a graph. Apply it last, to the whole pipeline.

    >>> def make():
    ...     return iter(tce.reproducible(tf.data.Dataset.range(9).shuffle(9).repeat(3)))
    >>> iterator, resumed = make(), make()
    >>> _ = next(iterator)
    >>> _ = tce.Checkpoint(it=resumed).read(tce.Checkpoint(it=iterator).write("runs/random"))
    >>> list(resumed) == list(iterator)
    True

    Args:
        dataset: A `tf.data.Dataset`.

    Returns:
        An ordinary dataset with the same element spec. `dataset` itself, if it is not random.

    Raises:
        TypeError: `dataset` is not a dataset.
        ValueError: It is a part of a split that another process would make otherwise.
    """
    if not isinstance(dataset, tf.data.Dataset):
        raise TypeError(f"reproducible takes a tf.data.Dataset, not {type(dataset).__name__}.")
    wrapped = wrapping.unwrap(dataset)
    plan = None if wrapped.local is None else _plan_for(wrapped.local)
    obstacle: str | None = "TensorFlow gives no graph of it"
    if plan is not None:
        obstacle = plan.find_obstacle()
    if plan is None or obstacle:
        logging.warning("tce.reproducible leaves this dataset as it is, since %s.", obstacle)
        return dataset
    _settle_splits(plan)
    if not plan.changed:
        return dataset
    local = wrapped.described
    result = _with_seeds(plan, local.element_spec)
    if tf.executing_eagerly() and local.cardinality() != tf.data.UNKNOWN_CARDINALITY:
        result = result.apply(tf.data.experimental.assert_cardinality(local.cardinality()))
    result = wrapped.wrap(result.with_options(compat.dataset_options(local)))
    vars(result)["_tf_ckpt_original"] = dataset  # That keeps its Python functions alive.
    if isinstance(dataset, tf.compat.v1.data.Dataset):
        return compat.DatasetV1Adapter(result)
    return result


def _plan_for(dataset: tf.data.Dataset) -> Plan | None:
    if not tf.executing_eagerly():
        return Plan(*bindings.inspect_symbolic(dataset))
    graph, live_objects = bindings.inspect_eager(dataset)
    if graph is None:
        return None
    return Plan(graph, live_objects)


def _settle_splits(plan: Plan) -> None:
    for base in plan.split_bases:
        if splits.lacks_seed(base, plan.graph):
            message = f"This dataset cannot be made reproducible: {splits.ADVICE}."
            raise errors.CheckpointError(message)._with_tf_types(ValueError)
        plan.settle_split(base)


def _with_seeds(plan: Plan, spec: object) -> tf.data.Dataset:
    """Returns the pipeline as a function of one element, which holds its seeds."""
    count = len(plan.generator_seeds)

    def build(values: tf.Tensor, stamp: tf.Tensor) -> tf.data.Dataset:
        shared_seed, own_seed, *rest = tf.unstack(values)
        # Each iterator has its own caches of random data: a restore may bring other seeds.
        caches: dict[str, tf.Tensor] = {}
        parameters = rewrite.Parameters(shared_seed, own_seed, rest[:count], rest[count:], caches)
        for node, _ in plan.caches:
            inputs = rewrite.input_of_cache(plan, parameters, node, 0)
            structure = {name: node.attr[name] for name in ("output_types", "output_shapes")}
            caches[node.name] = emit.create_op("CacheDataset", inputs, structure).outputs[0]
        rewriter = rewrite.Rewriter(plan, parameters, _iterator_number(stamp))
        return compat.VariantDataset(rewriter.tensor(plan.graph.output.name), spec)

    return tf.data.Dataset.zip(_seeds(plan), _stamps()).flat_map(_plain(build))


def _seeds(plan: Plan) -> tf.data.Dataset:
    """Returns one vector. A restore puts it back in its cache, for later iterators too."""
    seed = tf.compat.v1.get_default_graph().seed
    if tf.compat.v1.executing_eagerly_outside_functions():
        seed = compat.global_seed(compat.context())
    shared_seed = None
    if seed is None and cluster.workers() > 1:
        shared_seed = cluster.common_seed()

    def vector(halves: tf.Tensor) -> tf.Tensor:
        own = stateless.mix(halves[0], halves[1])
        if shared_seed is None:
            shared = own
        else:
            shared = description.undescribed(shared_seed, tf.int64)
        fixed = description.undescribed([*plan.generator_seeds, *plan.cycle_lengths], tf.int64)
        return tf.concat([[shared, own], fixed], 0)

    if seed is None:  # With two zeros, TensorFlow draws its own.
        drawn = _random(tf.raw_ops.RandomDataset, seed=0, seed2=0)
    else:
        drawn = _random(tf.raw_ops.RandomDataset, seed=seed, seed2=1)
    seeds = drawn.batch(2, drop_remainder=True).take(1).map(_plain(vector)).cache()
    if tf.executing_eagerly():
        list(seeds)  # So that an iterator has them in its state before it is read.
    return seeds


def _stamps() -> tf.data.Dataset:
    """Returns a number that tells how many iterators were opened before. A restore sets that."""
    if not tf.executing_eagerly():  # Each initializer makes the dataset anew.
        return tf.data.Dataset.from_tensors(stateless.as_int64(-1))
    return _random(
        tf.raw_ops.RandomDatasetV2,
        seed=_COUNTER_SEED,
        seed2=_COUNTER_SEED,
        seed_generator=tf.raw_ops.DummySeedGenerator(),
        rerandomize_each_iteration=True,
    )


def _iterator_number(stamp: tf.Tensor) -> tf.Tensor:
    """Finds the opening of `_stamps` whose first number is `stamp`."""

    def is_other(opening: tf.Tensor) -> tf.Tensor:
        seed, seed2 = rewrite.seeds_of_pass(_COUNTER_SEED, _COUNTER_SEED, opening)
        first, _ = rewrite.seeds_of_pass(seed, seed2, stateless.as_int64(0))
        return (stamp >= 0) & tf.not_equal(first, stamp)

    (number,) = tf.while_loop(
        is_other, lambda n: [n + 1], [stateless.as_int64(0)], maximum_iterations=_MOST_ITERATORS
    )
    return number


def _random(op: Callable[..., tf.Tensor], **arguments: object) -> tf.data.Dataset:
    """Unlike `Dataset.random`, this takes no seed from the global one's stream."""
    variant = op(**arguments, output_types=[tf.int64], output_shapes=[[]])
    return compat.VariantDataset(variant, tf.TensorSpec([], tf.int64))
