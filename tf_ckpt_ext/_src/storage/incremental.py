"""Writes only the tensors that have changed, and links the files of the others.

Tensors that were the same in two saves in a row get data files of their own. A later save links
such a file if all of its tensors are still the same, and merges its index with the new parts.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.runtime import digests, threads, warn
from tf_ckpt_ext._src.storage import files, journal, layout, writing
from tf_ckpt_ext._src.storage.writing import Value

_WORTH_HASHING = 4 << 10  # Bytes. Writing a smaller tensor costs less.
_LARGE = 256 << 10  # Bytes. A small tensor that changes should not take large ones with it.
_MOST_LINKS = 64

_Name = tuple[str, str]  # A key and a slice.
_Content = tuple[tf.DType, tuple[int, ...], bytes]


class _Part(NamedTuple):
    """A data file of the last checkpoint."""

    contents: dict[_Name, _Content]
    path: str
    status: files.Status | None  # When we wrote it.
    index_bytes: bytes


class Writer:
    def __init__(self) -> None:
        self._contents: dict[_Name, _Content] = {}  # At the last save.
        self._parts: list[_Part] = []
        self._last_index: tuple[str, str | None] = ("", None)  # Its path and its fingerprint.

    def write(self, prefix: str, values: Sequence[Value], io_device: str | None) -> None:
        """Writes a checkpoint at `prefix`, which is in a staging folder of its directory."""
        if not _can_link(files.split(prefix)[0]):
            warn.once(
                self,
                "%s has no hard links, so incremental=True has no effect: every save writes "
                "everything.",
                files.split(files.split(prefix)[0])[0],
            )
            return writing.write_values(prefix, values, io_device)
        contents = _contents(values)
        linked = self._link_unchanged_parts(prefix, contents)
        lasting, changing = self._shards_to_write(values, contents, linked)
        shards = [*lasting, *changing]
        count = len(linked) + len(shards)
        parts = [writing.part_prefix(prefix, number) for number in range(count)]
        writing.write_parts(parts[len(linked) :], shards, io_device)
        for shard, part_prefix in zip(lasting, parts[len(linked) :], strict=False):
            status = files.status(layout.data_file(part_prefix, 0, 1))
            held = {value[:2]: contents[value[:2]] for value in shard}
            linked.append(_Part(held, "", status, files.read_or_empty(part_prefix + ".index")))
        writing.merge(parts, prefix, io_device)
        staging, name = files.split(prefix)
        final = files.join(files.split(staging)[0], name)
        self._parts = [
            p._replace(path=layout.data_file(final, n, count)) for n, p in enumerate(linked)
        ]
        self._contents = contents
        self._last_index = final + ".index", journal.fingerprint(prefix + ".index")

    def _link_unchanged_parts(self, prefix: str, contents: dict[_Name, _Content]) -> list[_Part]:
        linked: list[_Part] = []
        for part in self._committed_parts()[:_MOST_LINKS]:
            target = writing.part_prefix(prefix, len(linked))
            if part.contents.items() <= contents.items() and _link(part, target):
                linked.append(part)
        return linked

    def _shards_to_write(
        self, values: Sequence[Value], contents: dict[_Name, _Content], linked: Sequence[_Part]
    ) -> tuple[list[writing.Shard], list[writing.Shard]]:
        """Returns those of the values that are as at the last save, and those of the others."""
        done: set[_Name] = set()
        for part in linked:
            done.update(part.contents)
        same = {name for name, content in contents.items() if self._contents.get(name) == content}
        large = []
        small = []
        changed = []
        for value in values:
            if value[:2] in done:
                continue
            if value[:2] not in same:
                changed.append(value)
            elif writing.size_of(value.tensor) >= _LARGE:
                large.append(value)
            else:
                small.append(value)
        lasting = [*writing.shards_of(large), *writing.shards_of(small)]
        return lasting, writing.shards_of(changed)

    def _committed_parts(self) -> list[_Part]:
        """If the last commit failed, its files' names may be those of an older save's files."""
        path, fingerprint = self._last_index
        if self._parts and journal.fingerprint(path) == fingerprint:
            return self._parts
        return []


def _can_link(staging: str) -> bool:
    """Tries it in a folder of the staging folder, which a commit leaves behind."""
    if files.on_disk(staging) is None:
        return False
    probe = files.join(staging, "link-probe", "file")
    tf.io.gfile.makedirs(files.split(probe)[0])
    with tf.io.gfile.GFile(probe, "wb") as file:
        file.write(b"")
    return files.can_link(probe)


def _link(part: _Part, part_prefix: str) -> bool:
    """A file whose size or time has changed since we wrote it is not passed on."""
    target = layout.data_file(part_prefix, 0, 1)
    if files.status(part.path) != part.status or not files.link(part.path, target):
        return False
    with tf.io.gfile.GFile(part_prefix + ".index", "wb") as file:
        file.write(part.index_bytes)
    return True


def _contents(values: Sequence[Value]) -> dict[_Name, _Content]:
    """Identifies tensors by their bytes. `trainable=False` would prove nothing."""

    def fingerprint(value: Value) -> _Content:
        tensor = value.tensor
        with compat.eagerly_on(value.host):
            return tensor.dtype, compat.shape_tuple(tensor), digests.fingerprint(tensor)

    hashed = []
    for value in values:
        is_numeric = value.tensor.dtype not in (tf.string, tf.variant)
        if is_numeric and writing.size_of(value.tensor) >= _WORTH_HASHING:
            hashed.append(value)
    contents = threads.each(fingerprint, hashed, threads.cores())
    return {value[:2]: content for value, content in zip(hashed, contents, strict=True)}
