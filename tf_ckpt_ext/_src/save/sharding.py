"""Lets a user's ShardingCallback divide the values among the data files."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import tensorflow as tf

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.runtime import walk
from tf_ckpt_ext._src.storage import writing


def shards_by_callback(
    values: Sequence[writing.Value],
    owners: Mapping[str, compat.Trackable],
    callback: tf.train.experimental.ShardingCallback,
) -> list[writing.Shard]:
    """`owners` has the live object for each key."""
    shards: list[writing.Shard] = []
    for host, on_host in walk.grouped(values, lambda value: value.host).items():
        shardable = [_shardable(value, owners.get(value.key)) for value in on_host]
        for slices_by_key in callback(shardable):
            shards.append(_flattened(slices_by_key, host))

    dropped = {value.key for value in values}
    for shard in shards:
        dropped -= {value.key for value in shard}
    if dropped:
        raise ValueError(f"The sharding callback left out {sorted(dropped)}. Nothing was saved.")
    return shards


def _shardable(value: writing.Value, owner: object) -> tf.train.experimental.ShardableTensor:
    key, slice_spec, tensor, host = value
    return tf.train.experimental.ShardableTensor(
        compat.SaveSpec(tensor, slice_spec, key),
        tensor=tensor,
        dtype=tensor.dtype,
        device=tf.DeviceSpec.from_string(host),
        name=key,
        shape=tensor.shape,
        slice_spec=slice_spec,
        checkpoint_key=key,
        trackable=owner,
    )


def _flattened(slices_by_key: Mapping[str, Mapping[str, tf.Tensor]], host: str) -> writing.Shard:
    shard = []
    for key, slices in slices_by_key.items():
        for slice_spec, tensor in slices.items():
            shard.append(writing.Value(key, slice_spec, tensor, host))
    return shard
