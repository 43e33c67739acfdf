"""Loads dataset snapshots, and never ends one short in silence."""

from __future__ import annotations

import time
from collections.abc import Callable

import tensorflow as tf
from absl import logging

from tf_ckpt_ext._src import compat, errors
from tf_ckpt_ext._src.snapshots import contents
from tf_ckpt_ext._src.snapshots.contents import SPEC, Snapshot
from tf_ckpt_ext._src.snapshots.reading import Reader
from tf_ckpt_ext._src.storage import files

_POLL_SECONDS = 0.5


def load_dataset(
    path: files.Path,
    element_spec: object = None,
    compression: str | None = None,
    reader_func: Callable[[tf.data.Dataset], tf.data.Dataset] | None = None,
    wait: bool = False,
    *,
    timeout: float | None = None,
) -> tf.data.Dataset:
    """Loads what `save_dataset`, `Dataset.save` or the tf.data service saved, or says why not.

    >>> tf.data.Dataset.range(3).save("runs/loaded", compression="GZIP")
    >>> [int(x) for x in tce.load_dataset("runs/loaded")]
    [0, 1, 2]

    Args:
        path: The snapshot's directory.
        element_spec: Found in the snapshot. If given, it must be the stored one.
        compression: Found in the snapshot too. If given, it must be the stored one.
        reader_func: Makes one dataset from the dataset of shards. By default they take turns.
        wait: Whether to wait for a snapshot that is missing or unfinished.
        timeout: The most seconds to wait.

    Returns:
        The dataset.

    Raises:
        SnapshotError: Here where the files show the cause, and else at the end of a pass that
            came up short.
    """
    snapshot = inspect(files.user_path(path), wait, timeout)
    spec = _agreed_spec(snapshot, element_spec)
    is_given = compression not in (None, "AUTO")
    if is_given and compression_name(compression) != snapshot.compression and snapshot.parts:
        raise contents.failure(
            snapshot.path,
            f"User specified compression {compression}, but the actual compression is "
            f"{snapshot.compression or None}.",
        )
    if snapshot.elements is None:
        logging.warning(
            "%s records no number of elements, since Dataset.save wrote it with checkpoint_args. "
            "A lost or a doubled element cannot be found. tce.save_dataset counts them.",
            snapshot.path,
        )
    if reader_func is not None:
        read_through(snapshot, spec)  # A reader may drop elements, so its count proves nothing.
        return reader_func(Reader(snapshot, spec).parts())
    elements = Reader(snapshot, spec).elements()
    if not tf.executing_eagerly():
        return elements
    return _Loaded(elements, snapshot)


def inspect(path: str, wait: bool = False, timeout: float | None = None) -> Snapshot:
    deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
    while True:
        try:
            return contents.inspect(path)
        except contents.Unfinished as unfinished:
            cause = str(unfinished)
        if not wait or time.monotonic() >= deadline:
            if wait:
                advice = f"The timeout of {timeout} seconds has passed."
            else:
                advice = "Pass wait=True to wait for it."
            error = contents.failure(path, f"{cause} {advice}")
            raise error._with_tf_types(tf.errors.NotFoundError)
        time.sleep(min(_POLL_SECONDS, max(0, deadline - time.monotonic())))


def compression_name(compression: str | None) -> str:
    if compression in (None, "NONE"):
        return ""
    return str(compression)


def _agreed_spec(snapshot: Snapshot, given: object) -> object:
    """Returns the element spec to read with. If both are there, the two must be the same."""
    stored = snapshot.element_spec
    spec = stored if given is None else given
    if spec is None:
        raise contents.failure(snapshot.path, f"{SPEC} is missing: pass element_spec.")
    dtypes = [part.dtype for part in compat.flat_structure(spec)]
    has_other_dtypes = snapshot.parts and snapshot.dtypes not in (None, dtypes)
    are_both_there = given is not None and stored is not None
    if has_other_dtypes or (are_both_there and given != stored):
        actual = stored if are_both_there else snapshot.dtypes
        raise contents.failure(
            snapshot.path,
            f"User specified element_spec {spec}, but the actual element_spec is {actual}.",
        )
    return spec


class _Loaded(compat.VariantDataset):
    """Names the snapshot when it is looped over directly. Later stages see TensorFlow's error."""

    def __init__(self, dataset: tf.data.Dataset, snapshot: Snapshot) -> None:
        super().__init__(compat.variant(dataset), dataset.element_spec)
        self._snapshot = snapshot

    def __iter__(self) -> tf.data.Iterator:
        if tf.executing_eagerly():
            return _LoadedIterator(self, self._snapshot)
        return super().__iter__()


class _LoadedIterator(compat.OwnedIterator):
    def __init__(self, dataset: _Loaded, snapshot: Snapshot) -> None:
        super().__init__(dataset)
        self._snapshot = snapshot

    def _next_internal(self) -> object:
        try:
            return super()._next_internal()
        except _DAMAGE as error:
            raise _damage(self._snapshot, error) from None


_DAMAGE = (
    tf.errors.DataLossError,
    tf.errors.FailedPreconditionError,
    tf.errors.InternalError,
    tf.errors.NotFoundError,
)


def _damage(snapshot: Snapshot, error: tf.errors.OpError) -> errors.SnapshotError:
    cause = "A shard is missing, cut short or damaged."
    if snapshot.is_split:
        cause = (
            "It does not hold the elements that it records. Dataset.save wrote it with "
            "checkpoint_args, which doubles or cuts some after a stop. Use tce.save_dataset."
        )
    failure = contents.failure(snapshot.path, cause)
    return failure._with_tf_types(type(error), phrase=error.message)


def read_through(snapshot: Snapshot, spec: object) -> None:
    """Reads every record, which checks their checksums and their number."""
    try:
        with compat.eager_mode():
            count(Reader(snapshot, spec).elements())
    except _DAMAGE as error:
        raise _damage(snapshot, error) from None


def count(dataset: tf.data.Dataset) -> int:
    """Reads a dataset to its end, and returns the number of its elements."""
    add_one = tf.autograph.experimental.do_not_convert(lambda total, _: total + 1)
    return int(dataset.reduce(tf.constant(0, tf.int64), add_one))


def verify(path: str) -> list[str]:
    try:
        snapshot = inspect(path)
        read_through(snapshot, _agreed_spec(snapshot, None))
    except errors.CheckpointError as error:
        return [str(error)]
    return []
