"""The one eager capture: reads live objects now, and leaves all that can wait to the writing."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import ParamSpec

import tensorflow as tf

from tf_ckpt_ext._src import collect, compat, errors
from tf_ckpt_ext._src.objects import identity, object_graph
from tf_ckpt_ext._src.runtime import cluster, garbage
from tf_ckpt_ext._src.save import carry
from tf_ckpt_ext._src.save.exchange import Exchange
from tf_ckpt_ext._src.save.saving import Captured, Extras
from tf_ckpt_ext._src.saveables import capture, naming, variables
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
def capture_saveables(saveables: collect.Saveables, extras: Extras) -> Captured:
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
def capture_objects(
    nodes: list[object_graph.Node],
    carriers: Sequence[carry.Carrier],
    options: tf.train.CheckpointOptions,
    extras: Extras,
    *,
    detach: bool,
) -> Captured:
    """For a Checkpoint. A plain variable's key can wait too, which shortens a background save."""
    recorded = identity.identify_objects([node.obj for node in nodes])
    for carrier in carriers:
        carrier.complete(nodes, recorded)
        carrier.warn_of_dropped(is_carrying=True)
    read = _NodeValues(nodes, detach=detach, with_weights=extras.require_finite)
    exchange = read.exchange
    own_records = capture.strings(extras.own_records(nodes))
    exchange.add([], own_records)

    def all_values() -> list[writing.Value]:
        values = read.values()  # It gives the nodes their attributes.
        graph = {object_graph.KEY: object_graph.serialize(nodes)}
        records = capture.strings({**extras.records, **recorded.records(), **graph})
        return [*values, *records, *own_records]

    device = options.experimental_io_device
    if callback := options.experimental_sharding_callback:
        shards = _user_shards(all_values(), read.owners(), callback)

        def write(prefix: str) -> None:
            writing.write(prefix, [*shards, *filter(None, [exchange.added])], device)

        return Captured(write, read.weights, exchange)
    for node in nodes:  # A background save must not keep the model alive.
        node.obj = node.parent = None
    return _writing(all_values, extras, device, exchange)._replace(weights=read.weights)


class _NodeValues:
    """The values of an object graph, as they are when this is made."""

    def __init__(self, nodes: list[object_graph.Node], *, detach: bool, with_weights: bool) -> None:
        self.exchange = Exchange()
        self.weights: list[tuple[str, str, tf.Tensor]] = []  # Name, path and value, if trainable.
        self._plain: list[object_graph.Node] = []  # Those of plain variables.
        self._others: list[tuple[object_graph.Node, writing.Value]] = []
        live = []
        for node in nodes:
            variable = variables.unwrapped(node.obj)
            if type(variable) in variables.PLAIN:
                self._plain.append(node)
                live.append(variable)
            else:
                values = _capture_node(node, detach, self.exchange)
                self._others += [(node, value) for value in values]
        self._tensors = capture.read_variables(live)
        self._names = list(map(variables.name_of, live))
        if cluster.workers() > 1:
            self.exchange.own.update(zip(self._plain_keys(), self._tensors, strict=True))
        if with_weights:
            self._note_weights()

    def _note_weights(self) -> None:
        for node, value in self._others:
            if variables.is_trainable(node.obj):
                self.weights.append((variables.name_of(node.obj), node.path, value.tensor))
        for node, name, tensor in zip(self._plain, self._names, self._tensors, strict=True):
            if node.obj.trainable:
                self.weights.append((name, node.path, tensor))

    def _plain_keys(self) -> list[str]:
        return [node.path + naming.VARIABLE_SUFFIX for node in self._plain]

    def values(self) -> list[writing.Value]:
        keys = self._plain_keys()
        for node, key, name in zip(self._plain, keys, self._names, strict=True):
            node.attributes = [(naming.VARIABLE_VALUE, key, name)]
        return capture.variable_values(keys, self._tensors) + [value for _, value in self._others]

    def owners(self) -> dict[str, compat.Trackable]:
        """Returns the live object for each key."""
        owners = {value.key: node.obj for node, value in self._others}
        owners.update(zip(self._plain_keys(), [node.obj for node in self._plain], strict=True))
        return owners


def _capture_node(node: object_graph.Node, detach: bool, exchange: Exchange) -> list[writing.Value]:
    try:
        found, node.attributes = collect.object_saveables(node.obj, node.path + naming.ATTRIBUTES)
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
