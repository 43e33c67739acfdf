"""Saves dataset snapshots atomically."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from google.protobuf.message import DecodeError

from tf_ckpt_ext import errors
from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.data.snapshots import loading
from tf_ckpt_ext._src.data.snapshots.contents import MANIFEST, METADATA, SPEC
from tf_ckpt_ext._src.storage import deletion, files, journal, layout, metadata
from tf_ckpt_ext._src.storage import staging as staging_lib

_COMPRESSIONS = ("", "GZIP", "SNAPPY", "ZLIB")


def save_dataset(
    dataset: tf.data.Dataset,
    path: files.Path,
    compression: str | None = None,
    shard_func: Callable[..., Any] | None = None,
) -> None:
    """Saves a dataset as `Dataset.save` does, but replaces an earlier snapshot at one stroke.

    If the pipeline raises, so does this, and the earlier snapshot stays. `dataset` may read from
    the snapshot that it replaces.
    """
    path, compression = os.fsdecode(path), loading.compression_name(compression)
    _require_loadable(dataset, compression)
    with staging_lib.writing_in(path) as staging:
        try:
            loading.drain(compat.SaveDataset(dataset, staging, shard_func, compression))
            _install(staging, path)
        finally:
            journal.discard(staging)


def _require_loadable(dataset: Any, compression: str) -> None:
    if not isinstance(dataset, tf.data.Dataset):
        raise TypeError(f"save_dataset takes a tf.data.Dataset, not {type(dataset).__name__}.")
    if not tf.executing_eagerly():
        raise RuntimeError("save_dataset checks what it writes, so it needs eager execution.")
    reason = None
    if compression not in _COMPRESSIONS:
        reason = f"compression must be None or one of {_COMPRESSIONS[1:]}, not {compression!r}"
    elif dataset.cardinality() == tf.data.INFINITE_CARDINALITY:
        reason = "it is infinite. Use take()"
    for spec in tf.nest.flatten(dataset.element_spec):
        if isinstance(spec, tf.data.DatasetSpec):
            reason = "it has nested datasets, which could not be loaded. Batch or flatten them"
        elif isinstance(spec, tf.TensorSpec) and spec.dtype == tf.resource:
            reason = "it has resource handles, which mean nothing to another process"
    if reason:
        raise errors.SnapshotError(f"Cannot save this dataset: {reason}.")


def _install(staging: str, path: str) -> None:
    """Each save has a folder of its own, so replacing the metadata switches to it at once."""
    staged = loading.inspect(staging)
    loading.read_through(
        staged, staged.element_spec
    )  # The writer's threads do not report every failure.
    recorded, spec = (files.read(files.join(staging, name)) or b"" for name in (METADATA, SPEC))
    run, previous = _run_of(staging), _run_of(path)
    folder = files.join(path, run)
    sizes = {
        "/".join([files.split(files.split(file)[0])[1], files.split(file)[1]]): files.size(file)
        for file in staged.data_files
    }
    manifest = metadata.encode(element_spec=spec.hex(), sizes=sizes)
    files.make_directory(folder)
    files.write(files.join(folder, MANIFEST), manifest.encode())
    for name, source in zip(sizes, staged.data_files, strict=True):
        target = files.join(folder, name)
        files.make_directory(files.split(target)[0])
        files.sync(source)
        files.rename(source, target)
        files.sync(files.split(target)[0])
    files.sync(folder)
    files.replace(files.join(path, SPEC), spec, staging)
    files.replace(files.join(path, METADATA), recorded, staging)
    deletion.delete(files.join(path, layout.SNAPSHOT_ERROR))
    for name in files.listing(path):  # The run before, and any of ours that a kill left.
        is_ours = files.size(files.join(path, name, MANIFEST)) is not None
        if name != run and (name == previous or is_ours):
            deletion.delete(files.join(path, name))


def _run_of(path: str) -> str:
    try:
        return compat.SnapshotMetadataRecord.FromString(
            files.read(files.join(path, METADATA)) or b""
        ).run_id
    except DecodeError:
        return ""
