"""Reads a dataset into scratch files, in a way that goes on after any number of stops."""

from __future__ import annotations

import uuid
from collections.abc import Mapping
from typing import Any

import tensorflow as tf
from absl import logging

from tf_ckpt_ext._src import compat, errors
from tf_ckpt_ext._src.data.resumable import ResumableDataset
from tf_ckpt_ext._src.data.source import Source
from tf_ckpt_ext._src.saveables import positions
from tf_ckpt_ext._src.storage import deletion, files, records

_RECORD = records.Kind({"token": str, "files": int, "elements": int, "compression": str})


def spool(
    dataset: tf.data.Dataset, folder: str, compression: str, checkpoint_args: Mapping[str, Any]
) -> tf.data.Dataset:
    """Reads `dataset` to its end, with checkpoints, and returns its elements from `folder`."""
    checkpoint = tf.train.Checkpoint()
    manager = tf.train.CheckpointManager(checkpoint, **checkpoint_args)
    checkpoint.data = ResumableDataset(lambda epoch: dataset, mode=_mode_for(dataset))
    checkpoint.spool = _Spool(folder, compression)
    if not _resume(checkpoint, manager.latest_checkpoint, folder):
        deletion.delete(folder)
        files.make_directory(folder)
        checkpoint.spool = _Spool(folder, compression)
    step_counter = checkpoint_args.get("step_counter")
    try:
        for element in checkpoint.data:
            checkpoint.spool.append(compat.to_tensor_list(dataset.element_spec, element))
            if step_counter is not None:
                step_counter.assign_add(1)
            manager.save()
    finally:
        checkpoint.spool.end_file()
    return checkpoint.spool.as_dataset(dataset.element_spec)


def _mode_for(dataset: tf.data.Dataset) -> str:
    """With a stored state, a save that goes on need not read its data again."""
    if Source(dataset).can_store_state:
        return "state"
    return "replay"


def _resume(checkpoint: tf.train.Checkpoint, prefix: str | None, folder: str) -> bool:
    """Restores a stopped save, if `prefix` is of the one whose files are in `folder`."""
    if prefix is None or not files.is_directory(folder):
        return False
    try:
        tf.train.Checkpoint(spool=checkpoint.spool).read(prefix).expect_partial()
        if checkpoint.spool.has_files():
            checkpoint.restore(prefix)
            return True
        cause = f"{prefix} is of another save."
    except (errors.CheckpointError, tf.errors.OpError) as error:
        cause = positions.reason_for(error)
    logging.warning("The stopped save to %s starts over: %s", files.split(folder)[0], cause)
    return False


class _Spool(tf.train.experimental.PythonState):
    """Files with a record for each tensor of each element. A checkpoint ends the current file."""

    def __init__(self, folder: str, compression: str) -> None:
        self._folder = folder
        self._token = uuid.uuid4().hex  # Tells these files from those of another save.
        self._compression = "GZIP" if compression else ""
        self._file_count = 0
        self._element_count = 0
        self._writer: tf.io.TFRecordWriter | None = None

    def _path(self, number: int) -> str:
        return files.join(self._folder, f"{self._token}-{number}")

    def has_files(self) -> bool:
        return files.is_file(self._path(self._file_count - 1))

    def append(self, tensors: list[tf.Tensor]) -> None:
        if self._writer is None:  # It replaces what a stopped save wrote after its checkpoint.
            options = tf.io.TFRecordOptions(self._compression, compression_level=1)
            self._writer = tf.io.TFRecordWriter(self._path(self._file_count), options)
        for tensor in tensors:
            self._writer.write(tf.io.serialize_tensor(tensor).numpy())
        self._element_count += 1

    def end_file(self) -> None:
        if self._writer is None:
            return
        self._writer.close()
        self._writer = None
        files.sync(self._path(self._file_count))
        files.sync(self._folder)
        self._file_count += 1

    def serialize(self) -> str:
        self.end_file()
        return _RECORD.encode(
            token=self._token,
            files=self._file_count,
            elements=self._element_count,
            compression=self._compression,
        )

    def deserialize(self, string_value: str | bytes) -> None:
        record = _RECORD.decode(string_value, "The progress of save_dataset")
        self._token = record["token"]
        self._file_count = record["files"]
        self._element_count = record["elements"]
        self._compression = record["compression"]

    def as_dataset(self, spec: object) -> tf.data.Dataset:
        dtypes = [component.dtype for component in compat.flat_structure(spec)]

        @tf.autograph.experimental.do_not_convert
        def parse(row: tf.Tensor) -> object:
            tensors = [tf.io.parse_tensor(row[n], dtype) for n, dtype in enumerate(dtypes)]
            return compat.from_tensor_list(spec, tensors)

        paths = tf.constant([self._path(n) for n in range(self._file_count)], tf.string)
        rows = tf.data.TFRecordDataset(paths, self._compression).batch(len(dtypes))
        rows = rows.apply(tf.data.experimental.assert_cardinality(self._element_count))
        return compat.VariantDataset(compat.variant(rows.map(parse)), spec)
