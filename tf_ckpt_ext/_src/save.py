"""Saves the objects under a Checkpoint: captures them now, and writes now or in the background."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_ckpt_ext import errors
from tf_ckpt_ext._src import collect, compat, garbage, stock_ops
from tf_ckpt_ext._src.state import capture, object_graph
from tf_ckpt_ext._src.storage import background, cluster, commit, files, writing

_PYTHON_ERRORS = (ValueError, TypeError, NotImplementedError)
_JOB = "_tf_ckpt_job"  # The attribute of a Checkpoint, ours or stock's, for its save in flight.


def save(
    checkpoint: tf.train.Checkpoint,
    prefix: str,
    options: tf.train.CheckpointOptions | None,
    *,
    async_save: bool = False,
    update: Callable[[str], commit.Update] | None = None,
    notes: dict[str, str] | None = None,
) -> str:
    """`async_save` holds where there are no `options`. `notes` are extra entries, by key."""
    sync(checkpoint)
    if options is not None:
        async_save = options.enable_async or options.experimental_enable_async_checkpoint
    options = options or tf.train.CheckpointOptions()
    nodes = walk(checkpoint)
    if stock_ops.is_needed(nodes):
        async_save, session = False, None if tf.executing_eagerly() else session_or_raise()
        iterators = [
            stock_ops.iterator_saveable(n.obj, n.path + object_graph.ATTRIBUTES) for n in nodes
        ]
        notes = {**(notes or {}), **capture.pipeline_notes(iterators, session)}

        def write(staged: str) -> None:
            stock_ops.write(checkpoint, staged, options, notes)

    else:
        async_save = async_save and not compat.in_preemption_save()
        write = _capture(nodes, options, notes or {}, detach=async_save)  # type: ignore[assignment]
    callbacks = list(options.experimental_write_callbacks or ())

    def work() -> None:
        commit.commit(prefix, write, update)
        compat.run_write_callbacks(callbacks, prefix)

    job = cluster.by_chief(f"save/{files.split(prefix)[1]}", work)
    if async_save:
        vars(checkpoint)[_JOB] = started = background.Job(prefix, job)
        started.start()
    else:
        job()
    return prefix


@garbage.paused()
def walk(checkpoint: tf.train.Checkpoint) -> list[object_graph.Node]:
    view = object_graph.View.of(checkpoint)
    nodes = object_graph.walk(view.root, view.children_of)
    object_graph.require_saveable(nodes)
    return nodes


def in_flight(checkpoint: tf.train.Checkpoint) -> background.Job | None:
    return vars(checkpoint).get(_JOB)


def sync(checkpoint: tf.train.Checkpoint) -> None:
    if job := in_flight(checkpoint):
        job.finish()


def session_or_raise() -> Any:
    session = compat.default_session()
    if session is None:
        raise RuntimeError(
            "Unable to save checkpoint in graph mode without a default session. Please use "
            "`with tf.Session():` to create a session."
        )
    return session


def count_save(checkpoint: tf.train.Checkpoint, amount: int = 1) -> int:
    """Advances `save_counter`, and returns its new value."""
    if tf.executing_eagerly():
        checkpoint.save_counter.assign_add(amount)
        return int(checkpoint.save_counter.numpy())
    session = session_or_raise()
    if checkpoint._save_counter is None:
        session.run(checkpoint.save_counter.initializer)
    if checkpoint._save_assign_op is None:
        vars(checkpoint)["_save_assign_op"] = checkpoint.save_counter.assign_add(1)
    return int([session.run(checkpoint._save_assign_op) for _ in range(amount)][-1])


@garbage.paused()
def _capture(
    nodes: Sequence[object_graph.Node], options: Any, notes: dict[str, str], *, detach: bool
) -> Callable[[str], None]:
    values, owners = [], {}
    for node in nodes:
        try:
            saveables, node.attributes = collect.of_object(
                node.obj, node.path + object_graph.ATTRIBUTES
            )
            if saveables:
                captured = capture.capture(saveables, detach=detach)
                values += captured
                if options.experimental_sharding_callback:
                    owners.update({value.key: node.obj for value in captured})
        except (errors.CheckpointError, tf.errors.OpError, *_PYTHON_ERRORS) as error:
            raise _with_path(node, error) from error
        node.obj = None  # A background save must not keep the model alive.

    def extras() -> list[writing.Value]:
        return capture.strings({**notes, object_graph.KEY: object_graph.serialize(nodes)})

    write = functools.partial(writing.write, io_device=options.experimental_io_device)
    if options.experimental_sharding_callback:
        shards = _user_shards(values + extras(), owners, options.experimental_sharding_callback)
        return lambda prefix: write(prefix, shards)
    return lambda prefix: write(prefix, writing.shards_of(values + extras()))


def _with_path(node: object_graph.Node, error: Exception) -> Exception:
    message = f"Cannot save {node.path or 'the root'}: {error}"
    if isinstance(error, errors.CheckpointError):
        return type(error)(message)
    is_stock = type(error) in _PYTHON_ERRORS or type(error).__base__ is tf.errors.OpError
    return errors.CheckpointError(message)._with_tf_types(type(error)) if is_stock else error


def _user_shards(
    values: Sequence[writing.Value], owners: dict[str, Any], callback: Any
) -> list[writing.Shard]:
    by_host: dict[str, list[Any]] = {}
    for key, slice_spec, tensor, host in values:
        by_host.setdefault(host, []).append(
            tf.train.experimental.ShardableTensor(
                _tensor_save_spec=compat.SaveSpec(tensor, slice_spec, key),
                tensor=tensor,
                dtype=tensor.dtype,
                device=tf.DeviceSpec.from_string(host),
                name=key,
                shape=tensor.shape,
                slice_spec=slice_spec,
                checkpoint_key=key,
                trackable=owners.get(key),
            )
        )
    shards = [
        [
            writing.Value(key, spec, tensor, host)
            for key in shard
            for spec, tensor in shard[key].items()
        ]
        for host, tensors in by_host.items()
        for shard in callback(tensors)
    ]
    dropped = {value.key for value in values} - {value.key for shard in shards for value in shard}
    if dropped:
        raise ValueError(f"The sharding callback left out {sorted(dropped)}. Nothing was saved.")
    return [shard for shard in shards if shard]
