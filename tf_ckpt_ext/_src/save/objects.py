"""The one save of a Checkpoint's objects: collect, capture, write, commit."""

from __future__ import annotations

import dataclasses
import functools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from tf_ckpt_ext import errors
from tf_ckpt_ext._src import collect, compat, stock_ops
from tf_ckpt_ext._src.runtime import background, cluster, garbage, text
from tf_ckpt_ext._src.save import carry
from tf_ckpt_ext._src.state import (
    capture,
    finiteness,
    identity,
    object_graph,
    omissions,
    variables,
)
from tf_ckpt_ext._src.storage import commit, files, writing
from tf_ckpt_ext._src.storage.view import DirectoryView

_PYTHON_ERRORS = (ValueError, TypeError, NotImplementedError)
# Attributes that we give a Checkpoint, ours or TensorFlow's.
_JOB, _COUNT_OP = "_tf_ckpt_job", "_tf_ckpt_count_op"

Records = Mapping[str, str | bytes]
Weights = Sequence[tuple[str, str, tf.Tensor]]  # Each trainable variable's name, path and value.


@dataclasses.dataclass(frozen=True)
class Extras:
    """What a manager adds to a save."""

    async_save: bool = False  # Holds where the call has no CheckpointOptions.
    update: Callable[[str, DirectoryView], commit.Update] | None = None
    records: Records = dataclasses.field(default_factory=dict)  # More entries, by key.
    write: Callable[[str, Sequence[writing.Value], str | None], None] = writing.write_values
    require_finite: bool = False
    last_good: str | None = None  # For the error, if a weight is not finite.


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
        write, weights = _by_stock_ops(checkpoint, nodes, carriers, options, extras)
    else:
        async_save = async_save and not compat.in_preemption_save()
        write, weights = _capture(nodes, carriers, options, extras, detach=async_save)
    callbacks = list(options.experimental_write_callbacks or ())

    def work() -> None:
        _require_finite(weights, prefix, extras.last_good)
        size = commit.commit(prefix, write, extras.update)[1]
        compat.record_write(compat.CHECKPOINT_LABEL, started, size)
        compat.run_write_callbacks(callbacks, prefix)

    run = cluster.by_chief(f"save/{files.split(prefix)[1]}", work)
    if async_save:
        job = vars(checkpoint)[_JOB] = background.Job(prefix, run)
        job.start()
    else:
        run()
    return prefix


@garbage.paused()
def collect_nodes(
    checkpoint: tf.train.Checkpoint,
) -> tuple[list[object_graph.Node], list[carry.Carrier]]:
    """The live objects, with the values of earlier restores that still wait for theirs."""
    nodes, carriers = carry.walk(object_graph.View.of(checkpoint))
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


def _is_trainable(obj: object) -> bool:
    return variables.is_variable(obj) and obj.trainable  # type: ignore[attr-defined]


def _require_finite(weights: Weights, prefix: str, last_good: str | None) -> None:
    if found := finiteness.non_finite([tensor for _, _, tensor in weights]) if weights else []:
        names = (object_graph.describe(*weights[position][:2]) for position in found)
        way_out = (
            f"The last good checkpoint is {last_good}." if last_good else "None was saved yet."
        )
        raise errors.NonFiniteError(
            f"{prefix} was not saved, because these weights hold NaN or infinity: "
            f"{text.some(names, 10)}. {way_out}"
        )


def _weight(node: object_graph.Node, tensor: tf.Tensor) -> tuple[str, str, tf.Tensor]:
    return variables.name_of(node.obj), node.path, tensor


def _by_stock_ops(
    checkpoint: tf.train.Checkpoint,
    nodes: Sequence[object_graph.Node],
    carriers: Sequence[carry.Carrier],
    options: tf.train.CheckpointOptions,
    extras: Extras,
) -> tuple[Callable[[str], None], Weights]:
    for carrier in carriers:
        carrier.warn_of_dropped(is_carrying=False)
    session = None if tf.executing_eagerly() else session_or_raise()
    iterators = [
        stock_ops.iterator_saveable(n.obj, n.path + object_graph.ATTRIBUTES) for n in nodes
    ]
    numbered = object_graph.View.of(checkpoint).breadth_first_traversal()[0]  # In its own order.
    records = {
        **extras.records,
        **capture.pipeline_records(iterators, session),
        **identity.of(numbered).records(),
    }
    trained = [node for node in nodes if extras.require_finite and _is_trainable(node.obj)]
    live = [variables.unwrapped(node.obj) for node in trained]
    values = session.run(live) if session else map(compat.host_value, live)
    with compat.eager_mode():
        weights = [_weight(n, tf.constant(v)) for n, v in zip(trained, values, strict=True)]

    def write(staged: str) -> None:
        stock_ops.write(checkpoint, staged, options, records)

    return write, weights


@garbage.paused()
def _capture(
    nodes: list[object_graph.Node],
    carriers: Sequence[carry.Carrier],
    options: tf.train.CheckpointOptions,
    extras: Extras,
    *,
    detach: bool,
) -> tuple[Callable[[str], None], Weights]:
    """Reads the live objects. All that can wait is left to the function that writes."""
    recorded = identity.of([node.obj for node in nodes])
    for carrier in carriers:
        carrier.complete(nodes, recorded)
        carrier.warn_of_dropped(is_carrying=True)
    plain, live, values, weights, owners = [], [], [], [], {}
    for node in nodes:
        variable = variables.unwrapped(node.obj)
        if type(variable) in variables.PLAIN:
            plain.append(node)
            live.append(variable)
        elif captured := _capture_node(node, detach):
            values += captured
            owners.update(dict.fromkeys([value.key for value in captured], node.obj))
            if extras.require_finite and _is_trainable(node.obj):
                weights += [_weight(node, value.tensor) for value in captured]
    tensors, names = capture.read_variables(live), list(map(variables.name_of, live))
    if extras.require_finite:
        rows = zip(names, plain, tensors, strict=True)
        weights += [(name, node.path, tensor) for name, node, tensor in rows if node.obj.trainable]

    def all_values() -> list[writing.Value]:
        keys = [node.path + object_graph.VARIABLE_SUFFIX for node in plain]
        for node, key, name in zip(plain, keys, names, strict=True):
            node.attributes = [(object_graph.VARIABLE_VALUE, key, name)]
        graph = {object_graph.KEY: object_graph.serialize(nodes)}
        records = capture.strings({**extras.records, **recorded.records(), **graph})
        return [*capture.variable_values(keys, tensors), *values, *records]

    device = options.experimental_io_device
    if callback := options.experimental_sharding_callback:
        everything = all_values()
        owners.update({node.attributes[0][1]: node.obj for node in plain})
        shards = _user_shards(everything, owners, callback)
        return functools.partial(writing.write, shards=shards, io_device=device), weights
    for node in nodes:  # A background save must not keep the model alive.
        node.obj = node.parent = None
    return garbage.paused()(lambda prefix: extras.write(prefix, all_values(), device)), weights


def _capture_node(node: object_graph.Node, detach: bool) -> list[writing.Value]:
    try:
        found, node.attributes = collect.of_object(node.obj, node.path + object_graph.ATTRIBUTES)
        return capture.capture(found, detach=detach) if found else []
    except (errors.CheckpointError, tf.errors.OpError, *_PYTHON_ERRORS) as error:
        message = f"Cannot save {node.path or 'the root'}: {error}"
        if isinstance(error, errors.CheckpointError):
            raise type(error)(message) from error
        if type(error) in _PYTHON_ERRORS or type(error).__base__ is tf.errors.OpError:
            raise errors.CheckpointError(message)._with_tf_types(type(error)) from error
        raise


def _user_shards(
    values: Sequence[writing.Value],
    owners: Mapping[str, compat.Trackable],
    callback: tf.train.experimental.ShardingCallback,
) -> list[writing.Shard]:
    by_host: dict[str, list[tf.train.experimental.ShardableTensor]] = {}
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
