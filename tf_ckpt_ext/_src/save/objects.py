"""Saves the objects under a Checkpoint."""

from __future__ import annotations

import dataclasses
import functools
import time
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from tf_ckpt_ext._src import compat, errors, stock_ops
from tf_ckpt_ext._src.data.iterators.iterator_saveable import IteratorSaveable
from tf_ckpt_ext._src.objects import identity, object_graph, omissions
from tf_ckpt_ext._src.runtime import background, garbage
from tf_ckpt_ext._src.save import carry, eager, saving
from tf_ckpt_ext._src.save.saving import Captured, Extras, TrainableWeight
from tf_ckpt_ext._src.saveables import capture, naming, variables

# Attributes that we give a Checkpoint, ours or TensorFlow's.
_JOB = "_tf_ckpt_job"
_COUNT_OP = "_tf_ckpt_count_op"


def save(
    checkpoint: tf.train.Checkpoint,
    prefix: str,
    options: tf.train.CheckpointOptions | None,
    extras: Extras,
) -> str:
    """Captures the state now, and writes it now or in the background."""
    started = time.time()
    sync(checkpoint)
    async_save = extras.async_save
    if options is None:
        options = tf.train.CheckpointOptions()
    else:
        async_save = options.enable_async or options.experimental_enable_async_checkpoint

    nodes, carriers = collect_nodes(checkpoint)
    if stock_ops.is_needed(node.obj for node in nodes):
        async_save = False
        captured = _capture_for_stock_ops(checkpoint, nodes, carriers, options, extras)
    else:
        async_save = async_save and not compat.in_preemption_save()
        captured = eager.capture_objects(nodes, carriers, options, extras, detach=async_save)

    callbacks = list(options.experimental_write_callbacks or ())
    rest = saving.Save(prefix, captured, extras, compat.CHECKPOINT_LABEL, started, callbacks)
    if not async_save:
        return rest.run()
    job = background.Job(prefix, functools.partial(_run_as_promised, rest, prefix))
    vars(checkpoint)[_JOB] = job
    job.start()
    return prefix


def _run_as_promised(rest: saving.Save, promised: str) -> None:
    written = rest.run()
    if written != promised:
        raise errors.CheckpointError(
            f"The background save is in {written}, and not in {promised} as `save` had said: "
            "another writer has gone on in that directory. Stop one of the two."
        )


@garbage.paused()
def collect_nodes(
    checkpoint: tf.train.Checkpoint,
) -> tuple[list[object_graph.Node], list[carry.Carrier]]:
    """Returns the live objects, with the values of earlier restores that still wait for theirs."""
    nodes, carriers = carry.walk(object_graph.View.for_checkpoint(checkpoint))
    omissions.report(nodes)
    return nodes, carriers


def in_flight(checkpoint: tf.train.Checkpoint) -> background.Job | None:
    return vars(checkpoint).get(_JOB)


def sync(checkpoint: tf.train.Checkpoint) -> None:
    if job := in_flight(checkpoint):
        job.finish()


def session_or_raise() -> tf.compat.v1.Session:
    session = compat.default_session()
    if session is None:
        raise RuntimeError(
            "Unable to save checkpoint in graph mode without a default session. Please use "
            "`with tf.Session():` to create a session."
        )
    return session


def evaluate(value: int | tf.Tensor | tf.Variable) -> Any:
    """Returns a number as it is, or the present value of a tensor or a variable."""
    if tf.is_tensor(value) and not tf.executing_eagerly():
        return session_or_raise().run(value)
    if hasattr(value, "numpy"):
        return value.numpy()
    return value


def refuse_in_function(method: str) -> None:
    """Raises if a save that is Python code is being traced."""
    if tf.inside_function():
        raise RuntimeError(
            f"{method} cannot be called from a function that tf.function traces: it would run "
            "once, while tracing. Call it from the Python loop around that function."
        )


def count_save(checkpoint: tf.train.Checkpoint) -> int:
    """Advances `save_counter`, and returns its new value."""
    if tf.executing_eagerly():
        checkpoint.save_counter.assign_add(1)
        return int(checkpoint.save_counter.numpy())
    session = session_or_raise()
    if compat.existing_save_counter(checkpoint) is None:
        session.run(checkpoint.save_counter.initializer)
    if _COUNT_OP not in vars(checkpoint):
        vars(checkpoint)[_COUNT_OP] = checkpoint.save_counter.assign_add(1)
    return int(session.run(vars(checkpoint)[_COUNT_OP]))


def _capture_for_stock_ops(
    checkpoint: tf.train.Checkpoint,
    nodes: Sequence[object_graph.Node],
    carriers: Sequence[carry.Carrier],
    options: tf.train.CheckpointOptions,
    extras: Extras,
) -> Captured:
    """TensorFlow's ops read the values as they write them, so this gathers only our records."""
    for carrier in carriers:
        carrier.warn_of_dropped(is_carrying=False)
    session = None
    if not tf.executing_eagerly():
        session = session_or_raise()
    iterators = []
    for node in nodes:
        if iterator := stock_ops.iterator_saveable(node.obj, node.path + naming.ATTRIBUTES):
            iterators.append(iterator)

    in_stock_order, _ = object_graph.View.for_checkpoint(checkpoint).breadth_first_traversal()
    records = {
        **extras.records,
        **extras.own_records(nodes),
        **capture.pipeline_records(iterators, session),
        **identity.identify_objects(in_stock_order).records(),
    }
    captured = _CapturedForStockOps(checkpoint, options, records, iterators)
    if extras.require_finite:
        captured.weights = _trainable_weights(nodes, session)
    return captured


def _trainable_weights(
    nodes: Sequence[object_graph.Node], session: tf.compat.v1.Session | None
) -> list[TrainableWeight]:
    trainable = [node for node in nodes if variables.is_trainable(node.obj)]
    live = [variables.unwrapped(node.obj) for node in trainable]
    values = session.run(live) if session else map(compat.host_value, live)
    weights = []
    with compat.eager_mode():
        for node, value in zip(trainable, values, strict=True):
            name = variables.name_of(node.obj)
            weights.append(TrainableWeight(name, node.path, tf.constant(value)))
    return weights


@dataclasses.dataclass
class _CapturedForStockOps(Captured):
    checkpoint: tf.train.Checkpoint
    options: tf.train.CheckpointOptions
    records: Mapping[str, str | bytes]
    iterators: Sequence[IteratorSaveable]

    def write(self, prefix: str) -> None:
        stock_ops.write(self.checkpoint, prefix, self.options, self.records, self.iterators)
