"""The one eager capture: reads live objects now, and leaves all that can wait to the writing."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import tensorflow as tf

from tf_ckpt_ext._src import collect, errors
from tf_ckpt_ext._src.objects import identity, object_graph
from tf_ckpt_ext._src.runtime import cluster, garbage
from tf_ckpt_ext._src.save import carry, sharding
from tf_ckpt_ext._src.save.exchange import Exchange
from tf_ckpt_ext._src.save.saving import Captured, Extras, TrainableWeight
from tf_ckpt_ext._src.saveables import capture, naming, variables
from tf_ckpt_ext._src.storage import writing

_PYTHON_ERRORS = (ValueError, TypeError, NotImplementedError)


@garbage.paused()
def capture_saveables(saveables: collect.Saveables, extras: Extras) -> Captured:
    """Captures for a Saver, whose saveables have their keys."""
    try:
        values = capture.capture(saveables)
        exchange = Exchange()
        exchange.add(saveables, values)
        return _CapturedValues(values + capture.strings(extras.records), extras.write, exchange)
    except Exception as error:
        return _failed(error)


@garbage.paused()
def capture_objects(
    nodes: list[object_graph.Node],
    carriers: Sequence[carry.Carrier],
    options: tf.train.CheckpointOptions,
    extras: Extras,
    *,
    detach: bool,
) -> Captured:
    """Captures for a Checkpoint. With `detach`, no later change to an object reaches the values."""
    try:
        recorded = identity.identify_objects([node.obj for node in nodes])
        for carrier in carriers:
            carrier.complete(nodes, recorded)
            carrier.warn_of_dropped(is_carrying=True)
        captured = _CapturedObjects(nodes, recorded, extras, options.experimental_io_device)
        captured.read(detach=detach)
        if options.experimental_sharding_callback:
            captured.shard_by(options.experimental_sharding_callback)
        captured.release_objects()
        return captured
    except Exception as error:
        return _failed(error)


def _failed(error: Exception) -> Captured:
    """On several workers, the error of one waits for the exchange, where all raise it."""
    if cluster.workers() == 1:
        raise error
    return _CapturedValues([], writing.write_values, Exchange(error=error))


@dataclasses.dataclass
class _CapturedValues(Captured):
    values: list[writing.Value]
    write_values: writing.Write
    exchange: Exchange

    @garbage.paused()
    def write(self, prefix: str) -> None:
        self.write_values(prefix, self.values + self.exchange.added, "CPU:0")


class _CapturedObjects(Captured):
    """A plain variable's key is worked out only at the write, which shortens a background save."""

    exchange: Exchange

    def __init__(
        self,
        nodes: list[object_graph.Node],
        recorded: identity.Identity,
        extras: Extras,
        io_device: str | None,
    ) -> None:
        self.exchange = Exchange()
        self._nodes = nodes
        self._recorded = recorded
        self._extras = extras
        self._io_device = io_device
        self._plain: list[object_graph.Node] = []  # Those of plain variables,
        self._names: list[str] = []  # with their names
        self._tensors: list[tf.Tensor] = []  # and their values.
        self._others: list[tuple[object_graph.Node, writing.Value]] = []
        self._own_records: list[writing.Value] = []
        self._shards: list[writing.Shard] | None = None  # If the user has chosen them.

    def read(self, *, detach: bool) -> None:
        live = []
        for node in self._nodes:
            variable = variables.unwrapped(node.obj)
            if type(variable) in variables.PLAIN:
                self._plain.append(node)
                live.append(variable)
            else:
                for value in _capture_node(node, detach, self.exchange):
                    self._others.append((node, value))
        self._tensors = capture.read_variables(live)
        self._names = list(map(variables.name_of, live))
        self._own_records = capture.strings(self._extras.own_records(self._nodes))

        self.exchange.add([], self._own_records)
        if cluster.workers() > 1:
            self.exchange.own.update(zip(self._plain_keys(), self._tensors, strict=True))
        if self._extras.require_finite:
            self.weights = self._trainable_weights()

    def shard_by(self, callback: tf.train.experimental.ShardingCallback) -> None:
        owners = {value.key: node.obj for node, value in self._others}
        owners.update(zip(self._plain_keys(), [node.obj for node in self._plain], strict=True))
        self._shards = sharding.shards_by_callback(self._all_values(), owners, callback)

    def release_objects(self) -> None:
        """A background save must not keep the model alive."""
        for node in self._nodes:
            node.obj = None
            node.parent = None

    @garbage.paused()
    def write(self, prefix: str) -> None:
        added = self.exchange.added
        if self._shards is None:
            self._extras.write(prefix, self._all_values() + added, self._io_device)
        else:
            shards = [shard for shard in [*self._shards, added] if shard]
            writing.write(prefix, shards, self._io_device)

    def _trainable_weights(self) -> list[TrainableWeight]:
        weights = []
        for node, value in self._others:
            if variables.is_trainable(node.obj):
                weights.append(
                    TrainableWeight(variables.name_of(node.obj), node.path, value.tensor)
                )
        for node, name, tensor in zip(self._plain, self._names, self._tensors, strict=True):
            if node.obj.trainable:
                weights.append(TrainableWeight(name, node.path, tensor))
        return weights

    def _plain_keys(self) -> list[str]:
        return [node.path + naming.VARIABLE_SUFFIX for node in self._plain]

    def _all_values(self) -> list[writing.Value]:
        keys = self._plain_keys()
        for node, key, name in zip(self._plain, keys, self._names, strict=True):
            node.attributes = [(naming.VARIABLE_VALUE, key, name)]
        records = {
            **self._extras.records,
            **self._recorded.records(),
            object_graph.KEY: object_graph.serialize(self._nodes),
        }
        return [
            *capture.variable_values(keys, self._tensors),
            *(value for _, value in self._others),
            *capture.strings(records),
            *self._own_records,
        ]


def _capture_node(node: object_graph.Node, detach: bool, exchange: Exchange) -> list[writing.Value]:
    try:
        saveables, node.attributes = collect.object_saveables(
            node.obj, node.path + naming.ATTRIBUTES
        )
        values = capture.capture(saveables, detach=detach) if saveables else []
        exchange.add(saveables, values)
        return values
    except (errors.CheckpointError, tf.errors.OpError, *_PYTHON_ERRORS) as error:
        message = f"Cannot save {node.path or 'the root'}: {error}"
        if isinstance(error, errors.CheckpointError):
            raise type(error)(message) from error
        if type(error) in _PYTHON_ERRORS or type(error).__base__ is tf.errors.OpError:
            raise errors.CheckpointError(message)._with_tf_types(type(error)) from error
        raise
