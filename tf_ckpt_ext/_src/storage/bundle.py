"""An open checkpoint: checks its files, then reads tensors with TensorFlow's kernels."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import os
import re
import threading
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tf_ckpt_ext._src import compat, errors
from tf_ckpt_ext._src.runtime import digests, threads, walk
from tf_ckpt_ext._src.storage import aliases, diagnosis, files, index, layout, records
from tf_ckpt_ext._src.storage.view import DirectoryView

_BYTES_PER_THREAD = 8 << 20
_BYTES_PER_LOOKUP = 16 << 10  # Finding a tensor takes about as long as reading this much.
# TensorFlow compiles an op anew for each list of dtypes, at a cost that grows with the list.
_TENSORS_PER_OP = 256
_GLOB = re.compile(r"[*?\[]" if os.name == "nt" else r"[*?\[\\]")
_CROWDED = 200  # Files. To list more takes longer than to make an alias.
_BYTES_PER_CHECK = 64 << 20
_BYTES_PER_PIECE = 1 << 20
# How the kernels fail on bad bytes. Any other error may be the file system's, and is not damage.
_EVIDENCE = (tf.errors.DataLossError, tf.errors.OutOfRangeError)
# How they also fail on a file that is missing, is short or changes under them.
_SYMPTOMS = (
    *_EVIDENCE,
    tf.errors.AbortedError,
    tf.errors.InternalError,
    tf.errors.InvalidArgumentError,
    tf.errors.NotFoundError,
)


class TensorRequest(NamedTuple):
    """A tensor to read, and what the program needs it to be."""

    key: str
    slice_spec: str = ""
    dtype: tf.DType | None = None  # None accepts any.
    shape: tf.TensorShape | None = None  # None accepts any.
    reshape: bool = False  # If so, only the number of elements has to agree.
    host: str = ""  # The CPU of the task that needs it; empty for this process.


class Bundle:
    """A checkpoint whose index is sound and whose files are long enough for it."""

    def __init__(self, prefix: str, view: DirectoryView | None = None) -> None:
        view = view or DirectoryView.around(prefix)
        self.prefix = prefix
        self.view = view.parent_view(prefix)  # Its directory, when it was opened.
        self._source = view.source(prefix)
        self._pinned_prefix: str | None = None
        self._is_settled = False
        self._index_bytes = self._read_index()
        self.is_v1 = self._index_bytes is None
        self._index = index.Index({}, [], 0)
        if self._index_bytes is None:
            self._open_v1(view.paths(self._source))
        else:
            with _parsing(self._source + ".index"):
                self._index = index.parse(self._index_bytes)
            self._check_sizes()
        self.entries = self._index.entries

    def _read_index(self) -> bytes | None:
        path = self._source + ".index"
        if (size := files.size_or_zero(path)) > index.MAX_BYTES:
            cause = (
                f"is too large for an index: {size:,} bytes, against at most {index.MAX_BYTES:,}"
            )
            raise diagnosis.error([diagnosis.problem(path, cause)])
        return files.read(path)

    def _open_v1(self, present: Sequence[str]) -> None:
        if not present:
            message = f"There is no checkpoint at {self.prefix}."
            raise errors.CheckpointNotFoundError(message)._with_tf_types(
                tf.errors.NotFoundError, ValueError
            )
        is_v2 = layout.v2_prefix(present[0]) == self._source
        for path in [self._source + ".index"] if is_v2 else layout.v1_files(self._source):
            # Of a file that is no table, the first bytes are enough to say so.
            data = files.read(path, 0, -1 if layout.is_table(path) else 16)
            if data is None:
                problem = diagnosis.problem(path, diagnosis.explain_missing(path))
                raise diagnosis.error([problem], missing=True)._with_tf_types(ValueError)
            with _parsing(path):
                for key, entry in index.parse_v1(data).items():
                    known = self._index.entries.get(key, entry._replace(size=0, slices=()))
                    self._index.entries[key] = entry._replace(
                        size=known.size + entry.size, slices=known.slices + entry.slices
                    )

    def _check_sizes(self) -> None:
        problems = []
        missing = False
        for shard, needed in self._needed.items():
            path = self._data_file(shard)
            actual = files.size(path)
            if actual is None or actual < needed:
                # Any other content under the file's name has none of its tensors.
                whole = -1 if actual is None or diagnosis.other_kind(path) else actual
                lost = [e.key for e in self._index.extents if e.shard == shard and e.end > whole]
                problems.append(
                    diagnosis.problem(path, diagnosis.explain_data_file(path, needed), lost)
                )
                missing |= actual is None
        if problems:
            raise diagnosis.error(problems, missing=missing)

    @functools.cached_property
    def _needed(self) -> dict[int, int]:
        return self._index.shard_sizes()

    def _data_file(self, shard: int) -> str:
        path = layout.data_file(self._source, shard, self._index.shards)
        if self._source != self.prefix and not files.is_file(path):  # It has been moved already.
            return layout.data_file(self.prefix, shard, self._index.shards)
        return path

    @property
    def digest(self) -> str:
        """Tells it from any other checkpoint, since its index has the checksum of each tensor."""
        if self._index_bytes is None:
            return digest_of(repr(list(map(files.status, self._files().values()))).encode())
        return digest_of(self._index_bytes)

    def unchanged(self) -> bool:
        """Returns whether all that was read since opening came from one save."""
        if self._is_settled and self._pinned_prefix and not self.is_v1:
            # A file that is held open can still be written over in place, as `cp` does.
            return files.read(self._pinned_prefix + ".index") == self._index_bytes
        return self.is_v1 or self._is_settled or self._read_index() == self._index_bytes

    def require_unchanged(self) -> None:
        if not self.unchanged():
            raise diagnosis.ChangedWhileRead(f"{self.prefix} changed while it was read.")

    def pin(self, *, copy: bool) -> None:
        """Keeps this checkpoint readable in this process, whatever a writer does to its files.

        Files that cannot be held open are copied to the temporary directory if `copy` is set, and
        are otherwise only checked a last time.
        """
        if copy or aliases.can_hold_open(self._source):
            with self.explaining():
                self._pinned_prefix = self._alias(lasting=True)
        self.settle()

    def hold_open(self) -> bool:
        """Pins the files if that takes no copy, and returns whether it has."""
        if aliases.can_hold_open(self._source):
            with contextlib.suppress(OSError):  # There may be no temporary directory.
                self.pin(copy=False)
        return self._pinned_prefix is not None

    def leave_crowded_directory(self) -> None:
        """For reads by this process alone. A kernel lists the whole directory for each."""
        if len(self.view.names) > _CROWDED:
            self.hold_open()

    def settle(self) -> None:
        """Checks for the last time that no writer has interfered, before anything is assigned."""
        self.require_unchanged()
        self._is_settled = True

    @property
    def kernel_prefix(self) -> str:
        """The prefix to give to a kernel. Valid while this bundle lives."""
        return self._pinned_prefix or self._plain_prefix

    @functools.cached_property
    def _plain_prefix(self) -> str:
        """RestoreV2 globs its prefix and has no escape, so a path with `[ ] * ?` gets an alias."""
        is_together = all(path.startswith(self._stem) for path in self._files().values())
        is_literal = not _GLOB.search(self._stem)
        if is_literal and is_together:
            return self._source
        return self._alias(lasting=False)

    @property
    def _stem(self) -> str:
        """What the names of all the files start with."""
        if self.is_v1:
            return layout.stem(self._source)
        return self._source

    def _files(self) -> dict[str, str]:
        """Returns the files, by what follows the stem in their names."""
        if self.is_v1:
            return {path[len(self._stem) :]: path for path in layout.v1_files(self._source)}
        shards = self._index.shards
        data = {layout.data_file("", n, shards): self._data_file(n) for n in self._needed}
        return {**data, ".index": self._source + ".index"}

    def _alias(self, *, lasting: bool) -> str:
        return aliases.make(self, self._files(), lasting=lasting) + self._source[len(self._stem) :]

    def text(self, key: str, *, directly: bool = False) -> bytes | None:
        """Returns a scalar string entry, if there is one.

        A kernel lists the whole directory for each read, which `directly` avoids. So does a graph
        program, in which a kernel would start an eager context.
        """
        entry = self.entries.get(key)
        if entry is None or not entry.is_text:
            return None
        directly = directly or not tf.executing_eagerly()
        if directly and entry.checksum is not None and not self._pinned_prefix:
            stored = files.read_or_empty(self._data_file(entry.shard), entry.offset, entry.size)
            if (value := index.scalar_string(stored, entry)) is not None:
                return value
        with compat.eager_mode():
            return self.read([TensorRequest(key)])[0].numpy()

    def elements(self, keys: Container[str]) -> Iterator[tuple[str, np.ndarray]]:
        """Yields the elements of numeric tensors, unchecked and in flat pieces, each with its key.

        It runs no kernel, so a graph program can use it.
        """
        if self.is_v1:
            reader = tf.train.load_checkpoint(self.kernel_prefix)
            for key in self.entries:
                if key in keys:
                    yield key, np.ravel(reader.get_tensor(key))
            return
        wanted = sorted(extent for extent in self._index.extents if extent.key in keys)
        for shard, extents in itertools.groupby(wanted, lambda extent: extent.shard):
            with files.open_to_read(self._data_file(shard)) as file:
                for _, start, end, key in extents:
                    file.seek(start)
                    for position in range(start, end, _BYTES_PER_PIECE):
                        data = file.read(min(_BYTES_PER_PIECE, end - position))
                        yield key, np.frombuffer(data, self.entries[key].dtype.as_numpy_dtype)

    def record(self, key: str, kind: records.Kind) -> records.Record | None:
        data = self.text(key, directly=True)
        if not data:
            return None
        return kind.decode(data, f"{key} in {self.prefix}")

    def read(
        self, requests: Sequence[TensorRequest], io_device: str | None = None
    ) -> list[tf.Tensor]:
        """Reads and checksums tensors, in threads where that pays."""
        with self.explaining():
            return self._read(requests, io_device)

    def _read(
        self, requests: Sequence[TensorRequest], io_device: str | None = None
    ) -> list[tf.Tensor]:
        entries = [self.entries[request.key] for request in requests]

        def host_of(position: int) -> str:
            if self._pinned_prefix:  # Only this process can open it.
                return ""
            return io_device or requests[position].host

        batches = []
        for host, positions in walk.grouped(range(len(requests)), host_of).items():
            sizes = [entries[n].size + _BYTES_PER_LOOKUP for n in positions]
            parts = min(threads.cores(), max(1, sum(sizes) // _BYTES_PER_THREAD))
            batches += [(host, run) for run in threads.balance(positions, sizes, parts)]
        tensors = [None] * len(requests)
        prefix = self.kernel_prefix

        def read_batch(batch: tuple[str, list[int]]) -> None:
            host, positions = batch
            positions.sort(key=lambda n: id(entries[n].dtype))
            for start in range(0, len(positions), _TENSORS_PER_OP):
                some = positions[start : start + _TENSORS_PER_OP]
                with compat.eagerly_on(host or "CPU:0"):
                    outputs = tf.raw_ops.RestoreV2(
                        prefix=tf.constant(prefix),
                        tensor_names=tf.constant([requests[n].key for n in some]),
                        shape_and_slices=tf.constant([requests[n].slice_spec for n in some]),
                        dtypes=[entries[n].dtype for n in some],
                    )
                    compat.wait_for_ops(host)
                for position, tensor in zip(some, outputs, strict=True):
                    tensors[position] = tensor

        threads.each(read_batch, batches, len(batches))
        return tensors

    def size_of(self, requests: Iterable[TensorRequest]) -> int:
        """Returns about how many bytes reading `requests` takes."""
        total = 0
        for request in requests:
            entry = self.entries[request.key]
            if request.slice_spec:
                elements = index.elements(request.slice_spec)
                total += entry.size * elements // max(1, math.prod(entry.shape))
            else:
                total += entry.size
        return total

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        """Turns a kernel's failure to read this checkpoint into the damage that caused it."""
        try:
            yield
        except _SYMPTOMS as symptom:
            if not isinstance(symptom, errors.CheckpointError):
                self.require_intact()
            raise

    def require_intact(
        self, batch_bytes: int = _BYTES_PER_CHECK, progress: Callable[[int], None] | None = None
    ) -> None:
        """Reads every tensor, and raises for any damage. `progress` is told the bytes read."""
        try:
            problems = self.find_damage(batch_bytes, progress)
        except _SYMPTOMS:
            self.require_unchanged()
            if not self._pinned_prefix:
                Bundle(self.prefix)  # Raises if a file is missing or short.
            raise
        self.require_unchanged()  # Last, since a writer may finish while we look.
        if problems:
            self._check_sizes()
            raise diagnosis.error(problems) from None

    def find_damage(
        self, batch_bytes: int = _BYTES_PER_CHECK, progress: Callable[[int], None] | None = None
    ) -> list[str]:
        """Reads every tensor, `batch_bytes` at a time, and describes the files that fail."""
        requests = []
        for key, entry in self.entries.items():
            for slice_spec in entry.slices or [""]:
                requests.append(TensorRequest(key, slice_spec))
        sizes = [self.size_of([request]) for request in requests]
        failed: set[str] = set()
        reporting = threading.Lock()

        def check(batch: Sequence[TensorRequest]) -> None:
            keys = self._unreadable(batch)
            with reporting:
                failed.update(keys)
                if progress:
                    progress(self.size_of(batch))

        # If the tensors allow, each thread has batches of its own, and none waits for another.
        workers = min(threads.cores(), batch_bytes // max([_BYTES_PER_THREAD, *sizes])) or 1
        threads.each(check, threads.batches(requests, sizes, batch_bytes // workers), workers)
        if not failed:
            return []
        if self.is_v1:
            return [diagnosis.problem(self._source, "has unreadable values", sorted(failed))]
        problems = []
        for shard, needed in self._needed.items():
            keys = list(dict.fromkeys(e.key for e in self._index.extents if e.shard == shard))
            if lost := [key for key in keys if key in failed]:
                path = self._data_file(shard)
                cause = diagnosis.explain_data_file(
                    path, needed, all_failed=2 * len(lost) >= len(keys)
                )
                problems.append(diagnosis.problem(path, cause, lost))
        return problems

    def _unreadable(self, requests: Sequence[TensorRequest]) -> list[str]:
        try:
            self._read(requests)
        except _EVIDENCE:
            if len(requests) == 1:
                return [requests[0].key]
            middle = len(requests) // 2
            return self._unreadable(requests[:middle]) + self._unreadable(requests[middle:])
        return []


def is_intact(prefix: str, view: DirectoryView | None = None) -> bool:
    """Returns whether a checkpoint is there, and passes all its checksums."""
    with contextlib.suppress(errors.CorruptCheckpointError, errors.CheckpointNotFoundError):
        return not Bundle(prefix, view).find_damage()
    return False


def digest_of(index_bytes: bytes) -> str:
    return digests.short(index_bytes, 16)


@contextlib.contextmanager
def _parsing(path: str) -> Iterator[None]:
    try:
        yield
    except index.Malformed as symptom:
        cause = diagnosis.explain_index(path, symptom)
        raise diagnosis.error([diagnosis.problem(path, cause)]) from None
