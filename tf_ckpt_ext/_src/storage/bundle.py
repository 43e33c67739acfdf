"""An open checkpoint: checks its files, then reads tensors with TensorFlow's kernels."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import re
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import tensorflow as tf

from tf_ckpt_ext import errors
from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.storage import diagnosis, files, index, journal, layout, threads

_BYTES_PER_THREAD = 16 << 20
_BYTES_PER_LOOKUP = 16 << 10  # Finding a tensor takes about as long as reading this much.
# TensorFlow compiles an op anew for each list of dtypes, at a cost that grows with the list.
_TENSORS_PER_OP = 256
_GLOB = re.compile(r"[*?\[]" if os.name == "nt" else r"[*?\[\\]")
# How the kernels fail on bad bytes. Any other error is the file system's, and not damage.
_SYMPTOMS = (
    tf.errors.AbortedError,
    tf.errors.DataLossError,
    tf.errors.InternalError,
    tf.errors.InvalidArgumentError,
    tf.errors.NotFoundError,
    tf.errors.OutOfRangeError,
)


class Request(NamedTuple):
    """A tensor to read."""

    key: str
    slice_spec: str = ""
    host: str = ""  # The CPU of the task that needs it; empty for this process.


class Bundle:
    """A checkpoint whose index is sound and whose files are long enough for it."""

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        self._source = journal.source(prefix)
        self._index_bytes = files.read(self._source + ".index")
        self.is_v1 = self._index_bytes is None
        self._index = index.Index({}, [], 0)
        if self._index_bytes is None:
            self._open_v1()
        else:
            with _parsing(self._source + ".index"):
                self._index = index.parse(self._index_bytes)
            self._check_sizes()
        self.entries = self._index.entries

    def _open_v1(self) -> None:
        present = layout.paths(self._source)
        if not present:
            message = f"There is no checkpoint at {self.prefix}."
            raise errors.CheckpointNotFoundError(message)._with_tf_types(
                tf.errors.NotFoundError, ValueError
            )
        is_v2 = layout.v2_prefix(present[0]) == self._source
        for path in [self._source + ".index"] if is_v2 else layout.v1_files(self._source):
            data = files.read(path)
            if data is None:
                problem = diagnosis.problem(path, "is missing")
                raise diagnosis.error([problem], missing=True)._with_tf_types(ValueError)
            with _parsing(path):
                for key, entry in index.parse_v1(data).items():
                    known = self._index.entries.get(key, entry._replace(size=0, slices=()))
                    self._index.entries[key] = entry._replace(
                        size=known.size + entry.size, slices=known.slices + entry.slices
                    )

    def _check_sizes(self) -> None:
        problems, missing = [], False
        for shard, needed in self._needed.items():
            path = self._data_file(shard)
            found = files.size(path)
            if found is None or found < needed:
                # Any other content under the file's name has none of its tensors.
                whole = -1 if found is None or diagnosis.other_kind(path) else found
                lost = [e.key for e in self._index.extents if e.shard == shard and e.end > whole]
                problems.append(diagnosis.problem(path, diagnosis.of_data(path, needed), lost))
                missing |= found is None
        if problems:
            raise diagnosis.error(problems, missing=missing)

    @functools.cached_property
    def _needed(self) -> dict[int, int]:
        needed: dict[int, int] = {}
        for _, shard, end in self._index.extents:
            if end > needed.get(shard, -1):
                needed[shard] = end
        return dict(sorted(needed.items()))

    def _data_file(self, shard: int) -> str:
        return layout.data_file(self._source, shard, self._index.shards)

    def unchanged(self) -> bool:
        """Whether all that was read since opening came from one save."""
        return self.is_v1 or files.read(self._source + ".index") == self._index_bytes

    @functools.cached_property
    def kernel_prefix(self) -> str:
        """The prefix to give to a kernel. Valid while this bundle lives.

        RestoreV2 globs its prefix and knows no escape, so a path with `[ ] * ?` gets an alias.
        """
        name = files.split(self._source)[1]
        v1_pattern = re.search(r"-\?{5}-of-\d{5}$", name) if self.is_v1 else None
        stem = self._source.removesuffix(v1_pattern[0]) if v1_pattern else self._source
        if not _GLOB.search(stem):
            return self._source
        folder = tempfile.mkdtemp(prefix="tf-ckpt-alias-")
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        alias = os.path.join(folder, "ckpt")
        for path in layout.paths(self._source):
            suffix = files.split(path)[1][len(files.split(stem)[1]) :]
            _alias(path, alias + suffix)
        return alias + self._source[len(stem) :]

    def text(self, key: str) -> bytes | None:
        """A string entry, if there is one. Starts no eager context in a graph program."""
        entry = self.entries.get(key)
        if entry is None or entry.dtype != tf.string or entry.shape:
            return None
        if tf.executing_eagerly():
            return self.read([Request(key)])[0].numpy()
        with self.explaining():
            return tf.compat.v1.train.NewCheckpointReader(self.kernel_prefix).get_tensor(key)

    def read(self, requests: Sequence[Request], io_device: str | None = None) -> list[tf.Tensor]:
        """Reads and checksums tensors, in threads where that pays."""
        by_host: dict[str, list[int]] = {}
        for position, request in enumerate(requests):
            by_host.setdefault(io_device or request.host, []).append(position)
        batches = []
        for host, positions in by_host.items():
            sizes = [self.entries[requests[n].key].size + _BYTES_PER_LOOKUP for n in positions]
            parts = min(threads.cores(), max(1, sum(sizes) // _BYTES_PER_THREAD))
            batches += [(host, run) for run in threads.balance(positions, sizes, parts)]
        tensors = [None] * len(requests)

        def read_batch(batch: tuple[str, list[int]]) -> None:
            host, positions = batch
            positions.sort(key=lambda n: self.entries[requests[n].key].dtype.as_datatype_enum)
            for start in range(0, len(positions), _TENSORS_PER_OP):
                some = positions[start : start + _TENSORS_PER_OP]
                found = self._restore(prefix, [requests[position] for position in some], host)
                for position, tensor in zip(some, found, strict=True):
                    tensors[position] = tensor

        with self.explaining():
            prefix = self.kernel_prefix
            threads.each(read_batch, batches, len(batches))
        return tensors

    def _restore(self, prefix: str, requests: Sequence[Request], host: str = "") -> list[tf.Tensor]:
        with compat.eager_mode(), tf.device(host or "CPU:0"):
            tensors = tf.raw_ops.RestoreV2(
                prefix=tf.constant(prefix),
                tensor_names=tf.constant([request.key for request in requests]),
                shape_and_slices=tf.constant([request.slice_spec for request in requests]),
                dtypes=[self.entries[request.key].dtype for request in requests],
            )
            compat.wait_for_ops(host)
        return tensors

    def is_whole(self, key: str) -> bool:
        """False for a partitioned tensor of which only some slices were saved."""
        entry = self.entries[key]
        return not entry.slices or sum(map(index.elements, entry.slices)) >= math.prod(entry.shape)

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        """Turns a kernel's failure to read this checkpoint into the damage that caused it."""
        try:
            yield
        except _SYMPTOMS as symptom:
            if not isinstance(symptom, errors.CheckpointError):
                self._check_sizes()
                problems = self.checksum_problems()
                if not self.unchanged():  # Last, since a writer may finish while we look.
                    problems = [f"{self.prefix} changed while it was read."]
                if problems:
                    raise diagnosis.error(problems) from None
            raise

    def checksum_problems(self, progress: Callable[[int], None] | None = None) -> list[str]:
        """Reads every tensor, one at a time. `progress` is told each one's size."""
        failed = set()
        for key, entry in self.entries.items():
            try:
                for slice_spec in entry.slices or [""]:
                    self._restore(self.kernel_prefix, [Request(key, slice_spec)])
            except _SYMPTOMS:
                failed.add(key)
            if progress:
                progress(entry.size)
        if self.is_v1 and failed:
            return [diagnosis.problem(self._source, "has unreadable values", sorted(failed))]
        problems = []
        for shard, needed in self._needed.items():
            keys = list(dict.fromkeys(e.key for e in self._index.extents if e.shard == shard))
            if lost := [key for key in keys if key in failed]:
                path = self._data_file(shard)
                cause = diagnosis.of_data(path, needed, all_failed=2 * len(lost) >= len(keys))
                problems.append(diagnosis.problem(path, cause, lost))
        return problems


@contextlib.contextmanager
def _parsing(path: str) -> Iterator[None]:
    try:
        yield
    except index.Malformed as symptom:
        cause = diagnosis.of_index(path, str(symptom))
        raise diagnosis.error([diagnosis.problem(path, cause)]) from None


def _alias(path: str, alias: str) -> None:
    if files.is_local(path):
        for link in ("symlink", "link"):
            with contextlib.suppress(OSError, AttributeError, NotImplementedError):
                return getattr(os, link)(os.path.abspath(path), alias)
    tf.io.gfile.copy(path, alias)
