"""Saves dataset snapshots atomically."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf
from google.protobuf.message import DecodeError

from tf_ckpt_ext._src import compat, errors
from tf_ckpt_ext._src.runtime import digests, threads
from tf_ckpt_ext._src.snapshots import loading, spool
from tf_ckpt_ext._src.snapshots.contents import MANIFEST, MANIFEST_RECORD, METADATA, SPEC
from tf_ckpt_ext._src.storage import deletion, files, journal, layout, staging

_COMPRESSIONS = ("", "GZIP", "SNAPPY", "ZLIB")
_BYTES_PER_READ = 8 << 20


def save_dataset(
    dataset: tf.data.Dataset,
    path: files.Path,
    compression: str | None = None,
    shard_func: Callable[..., tf.Tensor] | None = None,
    checkpoint_args: Mapping[str, Any] | None = None,
) -> tf.Operation | None:
    """Saves a dataset as `tf.data.Dataset.save` does, but replaces an earlier one at one stroke.

    If the pipeline raises, so does this, and the earlier snapshot stays. `dataset` may read from
    the snapshot that it replaces. In a graph or a `tf.function` this is `Dataset.save`, with no
    more than its guarantees.

    >>> tce.save_dataset(tf.data.Dataset.range(3), "runs/saved")
    >>> [int(x) for x in tce.load_dataset("runs/saved")]
    [0, 1, 2]

    Args:
        dataset: A finite dataset.
        path: The snapshot's directory.
        compression: None, "GZIP", "SNAPPY" or "ZLIB".
        shard_func: Gives each element the number of its shard.
        checkpoint_args: The arguments of a `tf.train.CheckpointManager`, without `checkpoint`.
            The writing is checkpointed with it, so that a save which was stopped goes on.

    Returns:
        In a graph, the op to run. Otherwise None.

    Raises:
        SnapshotError: The dataset is infinite, or has elements that could not be loaded again.
        ValueError: `checkpoint_args` has `checkpoint`.
    """
    compression = loading.compression_name(compression)
    _require_loadable(dataset, compression)
    if not tf.executing_eagerly():
        if not tf.is_tensor(path):
            path = files.user_path(path)
        operation = dataset.save(path, compression, shard_func)
        if tf.inside_function():
            return None
        return operation
    if checkpoint_args and "checkpoint" in checkpoint_args:
        raise ValueError("`checkpoint_args` are not allowed to include 'checkpoint'.")
    directory = files.user_path(path)
    spool_folder = files.join(directory, layout.UNFINISHED_SNAPSHOT)
    with staging.writing_in(directory) as folder:
        try:
            if checkpoint_args:
                spooled = spool.spool(dataset, spool_folder, compression, checkpoint_args)
                _write_spooled(spooled, spool_folder, folder, compression, shard_func)
            else:
                _write(dataset, folder, compression, shard_func)
            _install(folder, directory)
        finally:
            journal.discard(folder)
        deletion.delete(spool_folder)
    return None


def _write(
    dataset: tf.data.Dataset,
    folder: str,
    compression: str,
    shard_func: Callable[..., tf.Tensor] | None,
) -> None:
    """Writes a snapshot, with the number of elements that went in. The op records only a guess."""
    count = loading.count(compat.SaveDataset(dataset, folder, shard_func, compression))
    metadata = _metadata(folder)
    metadata.num_elements = count
    deletion.delete(files.join(folder, METADATA))  # In TensorFlow 2.18, ram:// would append.
    files.write(files.join(folder, METADATA), metadata.SerializeToString())


def _write_spooled(
    spooled: tf.data.Dataset,
    spool_folder: str,
    folder: str,
    compression: str,
    shard_func: Callable[..., tf.Tensor] | None,
) -> None:
    try:
        _write(spooled, folder, compression, shard_func)
    except (
        tf.errors.DataLossError,
        tf.errors.FailedPreconditionError,
        tf.errors.NotFoundError,
    ) as error:
        deletion.delete(spool_folder)
        raise errors.SnapshotError(
            f"What the stopped save had left in {spool_folder} was damaged, and is deleted. Save "
            "the dataset again."
        )._with_tf_types(type(error), phrase=error.message) from None


def _require_loadable(dataset: tf.data.Dataset, compression: str) -> None:
    if not isinstance(dataset, tf.data.Dataset):
        raise TypeError(f"save_dataset takes a tf.data.Dataset, not {type(dataset).__name__}.")
    reason = None
    if compression not in _COMPRESSIONS:
        reason = f"compression must be None or one of {_COMPRESSIONS[1:]}, not {compression!r}"
    elif tf.executing_eagerly() and dataset.cardinality() == tf.data.INFINITE_CARDINALITY:
        reason = "it is infinite. Use take()"
    for spec in tf.nest.flatten(dataset.element_spec):
        if isinstance(spec, tf.data.DatasetSpec):
            reason = "it has nested datasets, which could not be loaded. Batch or flatten them"
        elif isinstance(spec, tf.TensorSpec) and spec.dtype == tf.resource:
            reason = "it has resource handles, which mean nothing to another process"
    if reason:
        raise errors.SnapshotError(f"Cannot save this dataset: {reason}.")


def _install(source: str, directory: str) -> None:
    """Each save has a folder of its own, so replacing the metadata switches to it at once."""
    staged = loading.inspect(source)
    loading.read_through(staged, staged.element_spec)  # The writer does not report every failure.
    recorded = files.read_or_empty(files.join(source, METADATA))
    spec = files.read_or_empty(files.join(source, SPEC))
    run = _metadata(source).run_id
    previous = _metadata(directory).run_id
    folder = files.join(directory, run)
    sizes = {}
    for file in staged.data_files:
        shard, name = files.split(file)
        sizes[f"{files.split(shard)[1]}/{name}"] = files.size(file)
    digest = digests.short(b"".join(threads.each(_digest, staged.data_files, threads.cores())))
    manifest = MANIFEST_RECORD.encode(element_spec=spec.hex(), sizes=sizes, digest=digest)
    files.make_directory(folder)
    files.write(files.join(folder, MANIFEST), manifest.encode())
    for name, file in zip(sizes, staged.data_files, strict=True):
        target = files.join(folder, name)
        files.make_directory(files.split(target)[0])
        files.sync(file)
        files.rename(file, target)
        files.sync(files.split(target)[0])
    files.sync(folder)
    files.replace(files.join(directory, SPEC), spec, source)
    files.replace(files.join(directory, METADATA), recorded, source)
    deletion.delete(files.join(directory, layout.SNAPSHOT_ERROR))
    for name in files.listing(directory):  # The run before, and any of ours that a kill left.
        is_ours = files.is_file(files.join(directory, name, MANIFEST))
        if name != run and name.isdigit() and (name == previous or is_ours):
            deletion.delete(files.join(directory, name))


def _digest(path: str) -> bytes:
    digest = hashlib.sha256()
    for offset in range(0, files.size_or_zero(path), _BYTES_PER_READ):
        digest.update(files.read_or_empty(path, offset, _BYTES_PER_READ))
    return digest.digest()


def _metadata(path: str) -> compat.SnapshotMetadataRecord:
    """Returns a snapshot's metadata, which is blank if it cannot be read."""
    recorded = files.read_or_empty(files.join(path, METADATA))
    try:
        return compat.SnapshotMetadataRecord.FromString(recorded)
    except DecodeError:
        return compat.SnapshotMetadataRecord()
