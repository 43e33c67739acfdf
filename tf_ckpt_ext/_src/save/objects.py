"""Saves the objects under a Checkpoint."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_ckpt_ext._src import compat, errors, stock_ops
from tf_ckpt_ext._src.objects import identity, object_graph, omissions
from tf_ckpt_ext._src.runtime import background, garbage
from tf_ckpt_ext._src.save import carry, eager, saving
from tf_ckpt_ext._src.save.saving import Captured, Extras
from tf_ckpt_ext._src.saveables import capture, naming, variables
from tf_ckpt_ext._src.storage import files

# Attributes that we give a Checkpoint, ours or TensorFlow's.
_JOB, _COUNT_OP = "_tf_ckpt_job", "_tf_ckpt_count_op"


def save(
    checkpoint: tf.train.Checkpoint,
    prefix: str,
    options: tf.train.CheckpointOptions | None,
    extras: Extras,
) -> str:
    """Captures the state now, and writes it now or in the background."""
    started, async_save = time.time(), extras.async_save
    sync(checkpoint)
    if options is not None:
        async_save = options.enable_async or options.experimental_enable_async_checkpoint
    options = options or tf.train.CheckpointOptions()
    nodes, carriers = collect_nodes(checkpoint)
    if stock_ops.is_needed(node.obj for node in nodes):
        async_save = False
        captured = _by_stock_ops(checkpoint, nodes, carriers, options, extras)
    else:
        async_save = async_save and not compat.in_preemption_save()
        captured = eager.capture_objects(nodes, carriers, options, extras, detach=async_save)
    callbacks = list(options.experimental_write_callbacks or ())
    run = saving.writer(prefix, captured, extras, compat.CHECKPOINT_LABEL, started, callbacks)
    if not async_save:
        # A manager may give it another name. Each worker keeps its own spelling of the directory.
        return prefix.removesuffix(files.split(prefix)[1]) + files.split(run())[1]
    job = vars(checkpoint)[_JOB] = background.Job(prefix, lambda: _require_name(prefix, run()))
    job.start()
    return prefix


def _require_name(promised: str, written: str) -> None:
    if files.split(promised)[1] != files.split(written)[1]:
        raise errors.CheckpointError(
            f"The background save is in {written}, and not in {promised} as `save` had said: "
            "another writer has gone on in that directory. Stop one of the two."
        )


@garbage.paused()
def collect_nodes(
    checkpoint: tf.train.Checkpoint,
) -> tuple[list[object_graph.Node], list[carry.Carrier]]:
    """The live objects, with the values of earlier restores that still wait for theirs."""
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
    """A number as it is, or the present value of a tensor or a variable."""
    if tf.is_tensor(value) and not tf.executing_eagerly():
        return session_or_raise().run(value)
    return value.numpy() if hasattr(value, "numpy") else value


def refuse_in_function(method: str) -> None:
    """Raises if a save that is Python code is being traced."""
    if tf.inside_function():
        raise RuntimeError(
            f"{method} cannot be called from a function that tf.function traces: it would run "
            "once, while tracing. Call it from the Python loop around that function."
        )


def count_save(checkpoint: tf.train.Checkpoint, amount: int = 1) -> int:
    """Advances `save_counter`, and returns its new value."""
    if tf.executing_eagerly():
        checkpoint.save_counter.assign_add(amount)
        return int(checkpoint.save_counter.numpy())
    session = session_or_raise()
    if compat.existing_save_counter(checkpoint) is None:
        session.run(checkpoint.save_counter.initializer)
    if _COUNT_OP not in vars(checkpoint):
        vars(checkpoint)[_COUNT_OP] = checkpoint.save_counter.assign_add(1)
    return int([session.run(vars(checkpoint)[_COUNT_OP]) for _ in range(amount)][-1])


def _by_stock_ops(
    checkpoint: tf.train.Checkpoint,
    nodes: Sequence[object_graph.Node],
    carriers: Sequence[carry.Carrier],
    options: tf.train.CheckpointOptions,
    extras: Extras,
) -> Captured:
    for carrier in carriers:
        carrier.warn_of_dropped(is_carrying=False)
    session = None if tf.executing_eagerly() else session_or_raise()
    found = (stock_ops.iterator_saveable(n.obj, n.path + naming.ATTRIBUTES) for n in nodes)
    iterators = [saveable for saveable in found if saveable is not None]
    numbered = object_graph.View.for_checkpoint(checkpoint).breadth_first_traversal()[
        0
    ]  # In its own order.
    records = {
        **extras.records,
        **extras.own_records(nodes),
        **capture.pipeline_records(iterators, session),
        **identity.identify_objects(numbered).records(),
    }
    trained = [node for node in nodes if extras.require_finite and variables.is_trainable(node.obj)]
    live = [variables.unwrapped(node.obj) for node in trained]
    values = session.run(live) if session else map(compat.host_value, live)
    with compat.eager_mode():
        weights = [
            (variables.name_of(n.obj), n.path, tf.constant(v))
            for n, v in zip(trained, values, strict=True)
        ]

    def write(staged: str) -> None:
        stock_ops.write(checkpoint, staged, options, records, iterators)

    return Captured(write, weights)
