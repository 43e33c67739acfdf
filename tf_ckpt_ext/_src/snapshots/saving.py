"""Saves dataset snapshots atomically."""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf
from absl import logging
from google.protobuf.message import DecodeError

from tf_ckpt_ext._src import compat, errors
from tf_ckpt_ext._src.data import traits
from tf_ckpt_ext._src.snapshots import loading
from tf_ckpt_ext._src.snapshots.contents import MANIFEST, MANIFEST_RECORD, METADATA, SPEC
from tf_ckpt_ext._src.storage import deletion, files, journal, layout, records, staging

_COMPRESSIONS = ("", "GZIP", "SNAPPY", "ZLIB")
_PIPELINE_FILE = "tf-ckpt-pipeline.json"
_PIPELINE_RECORD = records.Kind({"pipeline": str})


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
        ValueError: `checkpoint_args` has `checkpoint`, or comes with "ZLIB".
    """
    compression = loading.compression_name(compression)
    _require_loadable(dataset, compression)
    if not tf.executing_eagerly():
        path = path if tf.is_tensor(path) else os.fsdecode(path)
        operation = dataset.save(path, compression, shard_func)
        return None if tf.inside_function() else operation
    if checkpoint_args and "checkpoint" in checkpoint_args:
        raise ValueError("`checkpoint_args` are not allowed to include 'checkpoint'.")
    if checkpoint_args and compression == "ZLIB":  # Its streams cannot be joined.
        raise ValueError('With `checkpoint_args`, compression must be None, "GZIP" or "SNAPPY".')
    directory = os.fsdecode(path)

    def writer(folder: str) -> tf.data.Dataset:
        return compat.SaveDataset(dataset, folder, shard_func, compression)

    with staging.writing_in(directory) as folder:
        try:
            if checkpoint_args:
                pipeline = json.dumps([compression, traits.of(dataset).description], sort_keys=True)
                _save_with_checkpoints(writer, folder, directory, pipeline, checkpoint_args)
            else:
                loading.drain(writer(folder))
                _install(folder, directory)
        finally:
            journal.discard(folder)
    return None


def _save_with_checkpoints(
    writer: Callable[[str], tf.data.Dataset],
    staged: str,
    directory: str,
    pipeline: str,
    checkpoint_args: Mapping[str, Any],
) -> None:
    folder = files.join(directory, layout.UNFINISHED_SNAPSHOT)
    record = _PIPELINE_RECORD.encode(pipeline=pipeline).encode()
    if files.read(files.join(folder, _PIPELINE_FILE)) == record:
        try:
            _write_from(writer(folder), folder, checkpoint_args, resume=True)
            _install(_joined(folder, staged), directory)
            return deletion.delete(folder)
        except (errors.SnapshotError, tf.errors.OpError) as error:
            logging.warning("The stopped save to %s starts over: %s", directory, error)
    deletion.delete(folder)
    files.make_directory(folder)
    files.write(files.join(folder, _PIPELINE_FILE), record)
    _write_from(writer(folder), folder, checkpoint_args, resume=False)
    _install(_joined(folder, staged), directory)
    deletion.delete(folder)


def _joined(source: str, target: str) -> str:
    """Copies a snapshot with each shard in one file, as TensorFlow cannot read on into a second."""
    run = _run_of(source)
    for shard in files.listing(files.join(source, run)):
        old, new = (files.join(folder, run, shard) for folder in (source, target))
        names = sorted(files.listing(old))
        files.make_directory(new)
        with tf.io.gfile.GFile(files.join(new, f"{0:08}.snapshot"), "wb") as whole:
            for name in names:
                with tf.io.gfile.GFile(files.join(old, name), "rb") as part:
                    shutil.copyfileobj(part, whole)
    for name in (METADATA, SPEC):
        files.write(files.join(target, name), files.read(files.join(source, name)) or b"")
    return target


def _write_from(
    writer: tf.data.Dataset, folder: str, checkpoint_args: Mapping[str, Any], *, resume: bool
) -> None:
    iterator = iter(writer)
    checkpoint = tf.train.Checkpoint(iterator=iterator)
    manager = tf.train.CheckpointManager(checkpoint, **checkpoint_args)
    if resume:
        checkpoint.restore(manager.latest_checkpoint)
        # Each checkpoint starts a new file in every shard. TensorFlow would append to those that
        # were written after the last one.
        run = files.join(folder, _run_of(folder))
        for shard in (files.join(run, name) for name in files.listing(run)):
            for name in files.listing(shard):
                if name.endswith(".snapshot") and int(name[:8]) >= int(checkpoint.save_counter):
                    deletion.delete(files.join(shard, name))
    for _ in iterator:
        if checkpoint_args.get("step_counter") is not None:
            checkpoint_args["step_counter"].assign_add(1)
        manager.save()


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
    recorded, spec = (files.read(files.join(source, name)) or b"" for name in (METADATA, SPEC))
    run, previous = _run_of(source), _run_of(directory)
    folder = files.join(directory, run)
    sizes = {
        "/".join([files.split(files.split(file)[0])[1], files.split(file)[1]]): files.size(file)
        for file in staged.data_files
    }
    manifest = MANIFEST_RECORD.encode(element_spec=spec.hex(), sizes=sizes)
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
        is_ours = files.size(files.join(directory, name, MANIFEST)) is not None
        if name != run and name.isdigit() and (name == previous or is_ours):
            deletion.delete(files.join(directory, name))


def _run_of(path: str) -> str:
    recorded = files.read(files.join(path, METADATA)) or b""
    try:
        return compat.SnapshotMetadataRecord.FromString(recorded).run_id
    except DecodeError:
        return ""
