"""The one eager capture: reads live objects now, and leaves all that can wait to the writing."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import ParamSpec

import tensorflow as tf

from tf_ckpt_ext._src import collect, compat, errors
from tf_ckpt_ext._src.runtime import cluster, garbage
from tf_ckpt_ext._src.save import carry
from tf_ckpt_ext._src.save.exchange import Exchange
from tf_ckpt_ext._src.save.saving import Captured, Extras
from tf_ckpt_ext._src.state import capture, identity, object_graph, variables
from tf_ckpt_ext._src.storage import writing

_Arguments = ParamSpec("_Arguments")
_PYTHON_ERRORS = (ValueError, TypeError, NotImplementedError)


def _failing_on_all(read: Callable[_Arguments, Captured]) -> Callable[_Arguments, Captured]:
    """On several workers, the error of one must wait until the others can raise it too."""

    def wrapped(*arguments: _Arguments.args, **options: _Arguments.kwargs) -> Captured:
        try:
            return read(*arguments, **options)
        except Exception as error:
            if cluster.workers() == 1:
                raise
            return Captured(lambda prefix: None, exchange=Exchange(error=error))

    return wrapped


@_failing_on_all
@garbage.paused()
def of_saveables(saveables: collect.Saveables, extras: Extras) -> Captured:
    """For a Saver, whose saveables have their keys."""
    values, exchange = capture.capture(saveables), Exchange()
    exchange.add(saveables, values)
    values += capture.strings(extras.records)
    return _writing(lambda: values, extras, "CPU:0", exchange)


def _writing(
    values: Callable[[], list[writing.Value]],
    extras: Extras,
    device: str | None,
    exchange: Exchange,
) -> Captured:
    @garbage.paused()
    def write(prefix: str) -> None:
        extras.write(prefix, values() + exchange.added, device)

    return Captured(write, exchange=exchange)


@_failing_on_all
@garbage.paused()
def of_nodes(
    nodes: list[object_graph.Node],
    carriers: Sequence[carry.Carrier],
    options: tf.train.CheckpointOptions,
    extras: Extras,
    *,
    detach: bool,
) -> Captured:
    """For a Checkpoint. A plain variable's key can wait too, which shortens a background save."""
    recorded = identity.of([node.obj for node in nodes])
    for carrier in carriers:
        carrier.complete(nodes, recorded)
        carrier.warn_of_dropped(is_carrying=True)
    plain, live, values, weights, owners = [], [], [], [], {}
    exchange = Exchange()
    for node in nodes:
        variable = variables.unwrapped(node.obj)
        if type(variable) in variables.PLAIN:
            plain.append(node)
            live.append(variable)
        elif captured := _capture_node(node, detach, exchange):
            values += captured
            owners.update(dict.fromkeys([value.key for value in captured], node.obj))
            if extras.require_finite and variables.is_trainable(node.obj):
                weights += [
                    (variables.name_of(node.obj), node.path, value.tensor) for value in captured
                ]
    tensors, names = capture.read_variables(live), list(map(variables.name_of, live))
    own_records = capture.strings(extras.own_records(nodes))
    exchange.add([], own_records)
    if cluster.workers() > 1:
        keys = (node.path + object_graph.VARIABLE_SUFFIX for node in plain)
        exchange.own.update(zip(keys, tensors, strict=True))
    if extras.require_finite:
        rows = zip(names, plain, tensors, strict=True)
        weights += [(name, node.path, tensor) for name, node, tensor in rows if node.obj.trainable]

    def all_values() -> list[writing.Value]:
        keys = [node.path + object_graph.VARIABLE_SUFFIX for node in plain]
        for node, key, name in zip(plain, keys, names, strict=True):
            node.attributes = [(object_graph.VARIABLE_VALUE, key, name)]
        graph = {object_graph.KEY: object_graph.serialize(nodes)}
        records = capture.strings({**extras.records, **recorded.records(), **graph})
        return [*capture.variable_values(keys, tensors), *values, *records, *own_records]

    device = options.experimental_io_device
    if callback := options.experimental_sharding_callback:
        everything = all_values()
        owners.update({node.attributes[0][1]: node.obj for node in plain})
        shards = _user_shards(everything, owners, callback)

        def write(prefix: str) -> None:
            writing.write(prefix, [*shards, *filter(None, [exchange.added])], device)

        return Captured(write, weights, exchange)
    for node in nodes:  # A background save must not keep the model alive.
        node.obj = node.parent = None
    return _writing(all_values, extras, device, exchange)._replace(weights=weights)


def _capture_node(node: object_graph.Node, detach: bool, exchange: Exchange) -> list[writing.Value]:
    try:
        found, node.attributes = collect.of_object(node.obj, node.path + object_graph.ATTRIBUTES)
        values = capture.capture(found, detach=detach) if found else []
        exchange.add(found, values)
        return values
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
                compat.SaveSpec(tensor, slice_spec, key),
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
