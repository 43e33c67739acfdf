"""Finds the local pipeline inside a distributed dataset, or before a copy to a device."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.data.inspection import graphs
from tf_ckpt_ext._src.runtime import cluster


class Wrapping(NamedTuple):
    described: tf.data.Dataset  # The pipeline as its author wrote it.
    # What this process reads, after any rebatching and sharding. None if it cannot be replaced.
    local: tf.data.Dataset | None
    wrap: Callable[[tf.data.Dataset], tf.data.Dataset] = lambda local: local
    stride: int = 1  # How many of the local elements make one of the whole.


def unwrap(dataset: tf.data.Dataset) -> Wrapping:
    if isinstance(dataset, compat.DistributedDataset):
        return _unwrap_distributed(dataset)
    if not isinstance(dataset, tf.data.Dataset):
        raise TypeError(
            "Expected a dataset, or for a ResumableDataset a function that returns one, not "
            f"{type(dataset).__name__}."
        )
    for depth, stage in enumerate(graphs.python_stages(dataset)):
        if isinstance(stage, compat.CopyToDeviceDataset):  # It has no graph, but its input has.
            (source,) = compat.dataset_inputs(stage)
            wrap = compat.copier_like(dataset) if depth <= 1 else None
            if wrap is None:
                return Wrapping(source, None)
            return Wrapping(source, source, wrap)
    return Wrapping(dataset, dataset)


def _unwrap_distributed(dataset: tf.distribute.DistributedDataset) -> Wrapping:
    described = compat.local_dataset(dataset)
    if described is None:
        raise ValueError("ResumableDataset cannot count what a ClusterCoordinator reads.")
    local, *others = compat.worker_datasets(dataset)
    if others:
        return Wrapping(described, None)
    if cluster.workers() == 1:  # Its sharding changes nothing, and hides the stages before it.
        local = compat.without_auto_shard(local)
    replicas = len(compat.dataset_strategy(dataset).extended.worker_devices)
    return Wrapping(described, local, functools.partial(compat.distributed_like, dataset), replicas)
