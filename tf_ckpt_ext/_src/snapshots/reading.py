"""The dataset that reads a snapshot's files."""

from __future__ import annotations

import tensorflow as tf

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.data.inspection import description
from tf_ckpt_ext._src.snapshots.contents import FIRST_FILE, Snapshot
from tf_ckpt_ext._src.storage import files, index

_MAX_OPEN_PARTS = 64  # Not the number of cores, as in TensorFlow: that would decide the order.
_SNAPPY_BUFFER_BYTES = 256 << 10  # Of the reader behind Dataset.load.


class Reader:
    """Opens a snapshot's parts by literal paths. TensorFlow globs, and finds nothing in `a[1]`."""

    def __init__(self, snapshot: Snapshot, spec: object) -> None:
        self._snapshot = snapshot
        self._spec = spec

    def parts(self) -> tf.data.Dataset:
        """Returns a dataset of datasets, one for each shard or chunk."""
        return self._names().map(self._open)

    def elements(self) -> tf.data.Dataset:
        """Returns all elements. A pass raises at its end if their number is not the saved one."""
        elements = self._names().interleave(
            self._open,
            cycle_length=max(1, min(len(self._snapshot.parts), _MAX_OPEN_PARTS)),
            num_parallel_calls=tf.data.AUTOTUNE,
            deterministic=True,
        )
        if self._snapshot.elements is None:
            return elements
        return elements.apply(tf.data.experimental.assert_cardinality(self._snapshot.elements))

    def _names(self) -> tf.data.Dataset:
        """Returns what a saved position knows the parts by: a digest, or else their paths."""
        snapshot = self._snapshot
        if snapshot.digest:
            digest = tf.data.Dataset.from_tensors(f"a snapshot with digest {snapshot.digest}")
            return tf.data.Dataset.zip(tf.data.Dataset.range(len(snapshot.parts)), digest.repeat())
        if snapshot.is_split:
            return tf.data.Dataset.from_tensor_slices(tf.ragged.constant(snapshot.files_by_part))
        return tf.data.Dataset.from_tensor_slices(tf.constant(snapshot.parts, tf.string))

    @tf.autograph.experimental.do_not_convert
    def _open(self, name: tf.Tensor, digest: tf.Tensor | None = None) -> tf.data.Dataset:
        snapshot = self._snapshot
        if snapshot.distributed:
            return self._open_file(name)
        if snapshot.is_split:  # The shard reader cannot go on into a second file.
            return tf.data.Dataset.from_tensor_slices(name).flat_map(self._open_file)
        folder = name
        if snapshot.digest:
            folder = tf.gather(description.undescribed(snapshot.parts, tf.string), name)
        if self._may_have_large_snappy_blocks():
            return self._open_file(folder + f"/{FIRST_FILE}")
        return self._open_shard(folder)

    @tf.autograph.experimental.do_not_convert
    def _open_file(self, path: tf.Tensor) -> tf.data.Dataset:
        """The service's reader takes any one file, and has a buffer of 512 MiB."""
        return compat.ChunkDataset(path, self._spec, self._snapshot.compression)

    def _open_shard(self, folder: tf.Tensor) -> tf.data.Dataset:
        components = compat.flat_structure(self._spec)
        variant = tf.raw_ops.SnapshotDatasetReader(
            shard_dir=folder,
            start_index=0,
            output_types=[component.dtype for component in components],
            output_shapes=[component.shape for component in components],
            version=2,
            compression=self._snapshot.compression,
        )
        return compat.VariantDataset(variant, self._spec)

    def _may_have_large_snappy_blocks(self) -> bool:
        if self._snapshot.compression != "SNAPPY":
            return False
        if self._snapshot.digest:
            return True
        # Stored positions in such a snapshot need the shard reader, so that stays where it works.
        return any(_has_large_block(path) for path in self._snapshot.data_files)


def _has_large_block(path: str) -> bool:
    """Each SNAPPY block starts with its length in the file, and then its length once unpacked."""
    offset = 0
    while header := files.read(path, offset, 9):
        unpacked_bytes, _ = index.varint(header[4:] + b"\0", 0)
        if unpacked_bytes > _SNAPPY_BUFFER_BYTES:
            return True
        offset += 4 + int.from_bytes(header[:4], "big")
    return False
