"""Parses a checkpoint's index, a sorted table in LevelDB's format.

TensorFlow's reader neither says where tensors lie nor survives every damaged index, so each index
passes through here before a kernel opens it.
"""

from __future__ import annotations

import contextlib
import functools
import math
import uuid
from collections.abc import Iterator
from typing import NamedTuple

import tensorflow as tf
from google.protobuf.message import DecodeError, Message

from tf_ckpt_ext._src import compat

MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")
MAX_BYTES = 1 << 30  # An index takes about 60 bytes for each tensor.
_FOOTER = 48
_TRAILER = 5  # After each block: a byte for the compression, and the checksum.


class Malformed(Exception):
    """The bytes are no valid index. The message completes "the file ..."."""


class NoFooter(Malformed):
    """The bytes do not end as a table does."""


class Entry(NamedTuple):
    """A stored tensor."""

    dtype: tf.DType
    shape: tuple[int, ...]
    size: int
    slices: tuple[str, ...] = ()  # If it was saved in parts, their slice specs.
    shard: int = 0
    offset: int = 0
    checksum: int | None = None  # The masked CRC32C of a tensor that was saved whole.

    @property
    def is_text(self) -> bool:
        return self.dtype == tf.string and not self.shape

    @property
    def has_all_slices(self) -> bool:
        """False for a partitioned tensor of which only some slices were saved."""
        return not self.slices or sum(map(elements, self.slices)) >= math.prod(self.shape)


class Extent(NamedTuple):
    """The bytes of a tensor, or of one slice."""

    shard: int
    start: int
    end: int
    key: str


class Index(NamedTuple):
    entries: dict[str, Entry]
    extents: list[Extent]
    shards: int

    def shard_sizes(self) -> dict[int, int]:
        """Returns how many bytes each data file must have."""
        needed: dict[int, int] = {}
        for shard, _, end, _ in self.extents:
            if end > needed.get(shard, -1):
                needed[shard] = end
        return dict(sorted(needed.items()))


def parse(data: bytes) -> Index:
    """Parses a V2 index file."""
    rows = _rows(data)
    shards = _shard_count(rows)
    entries = {}
    extents = []
    slice_sizes: dict[str, int] = {}
    slice_elements: dict[str, int] = {}
    previous = b""
    for key, value in rows:
        if key <= previous:
            raise Malformed("has keys that are out of order")
        previous = key
        proto = _message(compat.BundleEntryProto, value)
        shape = tuple(dim.size for dim in proto.shape.dim)
        is_slice = key.startswith(b"\0")  # Then: the tensor's name, \0\1, and the slice's bounds.
        name = (key[1:].split(b"\0\1")[0] if is_slice else key).decode(errors="replace")
        dtype, width = _dtype(proto.dtype)
        size = proto.size
        count = math.prod(shape)
        if shape and min(shape) < 0:
            raise Malformed(f"gives {name} the impossible shape {list(shape)}")
        if proto.slices:  # Slices sort first, so all have been seen.
            specs = _listed_slices(name, shape, proto, slice_elements.get(name, 0))
            entries[name] = Entry(dtype, shape, slice_sizes.get(name, 0), specs)
            continue
        fits = count * width == size if width else count <= size
        shard = proto.shard_id
        offset = proto.offset
        if not fits or offset < 0 or not 0 <= shard < shards:
            raise Malformed(f"gives {name} a size or place that cannot be: {size:,} bytes")
        extents.append(Extent(shard, offset, offset + size, name))
        if is_slice:
            slice_sizes[name] = slice_sizes.get(name, 0) + size
            slice_elements[name] = slice_elements.get(name, 0) + count
        else:
            entries[name] = Entry(dtype, shape, size, (), shard, offset, proto.crc32c)
    return Index(entries, extents, shards)


def _shard_count(rows: Iterator[tuple[bytes, bytes]]) -> int:
    """Reads the header, which is the first row."""
    key, value = next(rows, (None, b""))
    shards = _message(compat.BundleHeaderProto, value).num_shards
    if key != b"" or not 0 < shards < 10**6:
        raise Malformed("has no valid header")
    return shards


def _listed_slices(
    name: str, shape: tuple[int, ...], proto: compat.BundleEntryProto, held_elements: int
) -> tuple[str, ...]:
    specs = tuple(_slice_spec(shape, part) for part in proto.slices)
    if sum(map(elements, specs)) != held_elements:
        raise Malformed(f"lists slices of {name} that it does not hold")
    return specs


def parse_v1(data: bytes) -> dict[str, Entry]:
    """Parses one file of a V1 checkpoint, which holds the values too."""
    rows = list(_rows(data))
    if not rows or rows[0][0] != b"":
        raise Malformed("has no valid header")
    entries = {}
    for meta in _message(compat.SavedTensorSlices, rows[0][1]).meta.tensor:
        dtype, width = _dtype(meta.type)
        shape = tuple(dim.size for dim in meta.shape.dim)
        specs = tuple(_slice_spec(shape, part) for part in meta.slice)
        count = sum(map(elements, specs))
        if min(shape, default=0) < 0 or count > len(data):
            raise Malformed(f"gives {meta.name} the impossible shape {list(shape)}")
        size = count * (width or 1)
        entries[meta.name] = Entry(dtype, shape, size, () if count == math.prod(shape) else specs)
    return entries


def scalar_string(data: bytes, entry: Entry) -> bytes | None:
    """The value of a scalar string entry whose stored bytes are `data`, if its checksum holds."""
    try:
        length, start = varint(data, 0)
    except IndexError:
        return None
    # The length is summed as four bytes. Its own checksum follows it, and then the string.
    summed = (length % 2**32).to_bytes(4, "little") + data[start:]
    is_sound = int.from_bytes(checksum(summed), "little") == entry.checksum
    if not is_sound:
        return None
    return data[start + 4 :]


def parse_slice(spec: str) -> tuple[tuple[int, ...], tuple[slice, ...]]:
    """Returns the full shape and the bounds in a spec such as "4 6 0,2:-"."""
    *dims, parts = spec.split() or [""]
    shape = tuple(map(int, dims))
    bounds = []
    for dim, part in zip(shape, parts.split(":"), strict=False):
        start, length = (0, dim) if part == "-" else map(int, part.split(","))
        bounds.append(slice(start, start + length))
    return shape, tuple(bounds)


def elements(spec: str) -> int:
    return math.prod(part.stop - part.start for part in parse_slice(spec)[1])


def _slice_spec(shape: tuple[int, ...], proto: compat.TensorSliceProto) -> str:
    parts = [f"{e.start},{e.length}" if e.HasField("length") else "-" for e in proto.extent]
    return " ".join([*map(str, shape), ":".join(parts or ["-"] * len(shape))])


@functools.cache
def _dtype(number: int) -> tuple[tf.DType, int]:
    """Returns a dtype, and the bytes of one element: 0 where that varies."""
    try:
        dtype = tf.as_dtype(number)
    except (TypeError, ValueError):
        raise Malformed(f"names a dtype, {number}, that this TensorFlow does not know") from None
    return dtype, 0 if dtype in (tf.string, tf.variant, tf.resource) else dtype.size


def _message(cls: type[Message], data: bytes) -> Message:
    try:
        return cls.FromString(data)
    except DecodeError:
        raise Malformed("has an entry that cannot be decoded") from None


def _rows(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    if len(data) < _FOOTER or not data.endswith(MAGIC):
        raise NoFooter(
            f"is likely truncated: its {len(data):,} bytes lack the footer that ends every index"
        )
    try:
        footer = data[-_FOOTER:]
        after_unused_handle = varint(footer, varint(footer, 0)[1])[1]
        done = 0
        for _, handle in _block_rows(_block(data, footer[after_unused_handle:])):
            start, at = varint(handle, 0)
            if start < done:  # Else a small file could claim any number of rows.
                raise Malformed("has blocks that overlap")
            done = start + varint(handle, at)[0]
            yield from _block_rows(_block(data, handle))
    except IndexError:
        raise Malformed("has a block that ends too early") from None


def _block(data: bytes, handle: bytes) -> bytes:
    start, at = varint(handle, 0)
    end = start + varint(handle, at)[0]
    if end + _TRAILER > len(data) - _FOOTER:
        raise Malformed(f"points to byte {end:,}, beyond its {len(data):,} bytes")
    if checksum(data[start : end + 1]) != data[end + 1 : end + _TRAILER]:
        raise Malformed(f"fails its checksum in bytes {start:,} to {end:,}")
    if data[end]:
        return _unsnappy(data[start:end])
    return data[start:end]


def _unsnappy(data: bytes) -> bytes:
    """Some TensorFlow builds compress their index. Snappy is literals and back references."""
    length, at = varint(data, 0)
    out = bytearray()
    while at < len(data):
        kind = data[at] & 3
        count = data[at] >> 2
        width = (0, 1, 2, 4)[kind] or max(0, count - 59)
        operand = int.from_bytes(data[at + 1 : at + 1 + width], "little")
        at += 1 + width
        if kind == 0:
            count = (operand if width else count) + 1
            out += data[at : at + count]
            at += count
            continue
        if kind == 1:
            back = (count >> 3) << 8 | operand
            count = count % 8 + 4
        else:
            back = operand
            count += 1
        if not 0 < back <= len(out):
            raise IndexError
        for _ in range(count):  # The source may overlap what is being written.
            out.append(out[-back])
    if len(out) != length:
        raise IndexError
    return bytes(out)


def _block_rows(block: bytes) -> Iterator[tuple[bytes, bytes]]:
    end = len(block) - 4 * (int.from_bytes(block[-4:], "little") + 1)  # Restart points follow.
    if end < 0:
        raise IndexError
    at = 0
    key = b""
    while at < end:
        shared = block[at]
        fresh = block[at + 1]
        length = block[at + 2]
        if shared | fresh | length < 128:
            at += 3
        else:
            shared, at = varint(block, at)
            fresh, at = varint(block, at)
            length, at = varint(block, at)
        if shared > len(key) or at + fresh + length > end:
            raise IndexError
        key = key[:shared] + block[at : at + fresh]
        at += fresh + length
        yield key, block[at - length : at]


def varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        value |= (data[at] & 127) << shift
        at += 1
        if data[at - 1] < 128:
            return value, at
    raise IndexError


def checksum(data: bytes) -> bytes:
    """Masked CRC32C. Python has none, but a TFRecord ends in the same sum of its payload."""
    path = f"ram://tf-ckpt-checksum-{uuid.uuid4().hex}"
    try:
        with tf.io.TFRecordWriter(path) as writer:
            writer.write(data)
        with tf.io.gfile.GFile(path, "rb") as file:
            file.seek(12 + len(data))
            return file.read(4)
    finally:
        # Ctrl-C may have come before it was made.
        with contextlib.suppress(tf.errors.NotFoundError):
            tf.io.gfile.remove(path)
