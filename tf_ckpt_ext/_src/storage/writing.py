"""Writes tensors as a V2 checkpoint, with TensorFlow's kernels."""

from __future__ import annotations

import contextlib
import math
import operator
import os
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

import tensorflow as tf

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.runtime import threads, walk
from tf_ckpt_ext._src.storage import files, layout

# Several shards per core let one shard's fsync overlap the next one's write.
_SHARD_BYTES = 32 << 20
_MAX_SHARDS = 16
_SYNC_SECONDS = 0.02


class Value(NamedTuple):
    """A tensor to write."""

    key: str
    slice_spec: str
    tensor: tf.Tensor
    host: str  # The CPU of the task that holds it.


Shard = Sequence[Value]
Write = Callable[[str, Sequence[Value], str | None], None]  # As `write_values` is.


def shards_of(values: Sequence[Value]) -> list[Shard]:
    """Returns one shard for each task, or several where it holds much."""
    shards: list[Shard] = []
    for group in walk.grouped(values, operator.attrgetter("host")).values():
        sizes = [size_of(value.tensor) for value in group]
        parts = min(_MAX_SHARDS, max(1, sum(sizes) // _SHARD_BYTES))
        shards += threads.balance(group, sizes, parts)
    return shards


def size_of(tensor: tf.Tensor) -> int:
    return math.prod(compat.shape_tuple(tensor)) * (tensor.dtype.size or 1)


def write_values(prefix: str, values: Sequence[Value], io_device: str | None = None) -> None:
    write(prefix, shards_of(values), io_device)


def write_one_file(prefix: str, values: Sequence[Value], io_device: str | None = None) -> None:
    """A large file is synced while it grows, so that the disk does not wait for its end."""
    folder = files.split(prefix)[0]
    is_written = threading.Event()

    def write_all() -> None:
        try:
            write(prefix, [values], io_device)
        finally:
            is_written.set()

    def sync() -> None:
        while not is_written.wait(_SYNC_SECONDS):
            for name in files.listing(folder):
                with contextlib.suppress(FileNotFoundError):  # TensorFlow has renamed it.
                    files.sync(files.join(folder, name))

    # Windows would not rename a file that is being synced.
    can_sync = files.on_disk(folder) and os.name == "posix"
    is_large = can_sync and sum(size_of(v.tensor) for v in values) > _SHARD_BYTES
    threads.side_by_side([write_all, sync] if is_large else [write_all])


def write(prefix: str, shards: Sequence[Shard], io_device: str | None = None) -> None:
    """Writes one data file for each shard, and their index."""
    if len(shards) == 1:
        return write_parts([prefix], shards, io_device)
    parts = [part_prefix(prefix, number) for number in range(len(shards))]
    write_parts(parts, shards, io_device)
    merge(parts, prefix, io_device)


def part_prefix(prefix: str, number: int) -> str:
    return f"{prefix}.part{number}"


def write_parts(parts: Sequence[str], shards: Sequence[Shard], io_device: str | None) -> None:
    """Writes each shard as a checkpoint of its own."""
    # Half the threads write while the others sync. Left alone, all would do each at the same time.
    turns = {shard[0].host: threading.Semaphore(threads.cores()) for shard in shards}

    def write_shard(number: int) -> None:
        keys, slices, tensors, (host, *_) = zip(*shards[number], strict=True)
        with turns[host], compat.eagerly_on(io_device or host):
            tf.raw_ops.SaveV2(
                prefix=tf.constant(parts[number]),
                tensor_names=tf.constant(keys),
                shape_and_slices=tf.constant(slices),
                tensors=list(tensors),
            )
            compat.wait_for_ops(io_device or host)
        if len(shards) > 1:
            files.sync(layout.data_file(parts[number], 0, 1))

    threads.each(write_shard, range(len(shards)), 2 * threads.cores())


def merge(parts: Sequence[str], prefix: str, io_device: str | None) -> None:
    """Makes one checkpoint of `parts`. Their data files are renamed, in this order."""
    with compat.eagerly_on(io_device or "CPU:0"):
        tf.raw_ops.MergeV2Checkpoints(
            checkpoint_prefixes=parts, destination_prefix=prefix, delete_old_dirs=False
        )
        compat.wait_for_ops(io_device or "")
