"""Reads a file of Keras as data: arrays, names, config and words. Nothing is built from it."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import struct
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import BinaryIO, TypeVar

import h5py
import numpy as np
import tensorflow as tf

from tf_ckpt_ext._src import compat, errors
from tf_ckpt_ext._src.runtime import text
from tf_ckpt_ext._src.storage import diagnosis, files, index, layout, locate
from tf_ckpt_ext._src.storage.bundle import Bundle, TensorRequest

_Result = TypeVar("_Result")
_SHARD_INDEX = ".weights.json"
_ARCHIVED_WEIGHTS = "model.weights.h5"
_ARCHIVED_INDEX = "model" + _SHARD_INDEX
_VOCABULARY = re.compile(r"assets/(.*)/vocabulary\.txt")
_MOST_TEXT_BYTES = 256 << 20
# What is large must not unpack to many times its size. Trained weights hardly compress at all.
_SMALL_BYTES = 64 << 20
_MOST_EXPANSION = 100
_LOCAL_HEADER = struct.Struct("<26xHH")  # Of a zip's member: the lengths of two fields that follow.
# h5py gives the errors of its C library as any of Python's own.
_SYMPTOMS = (OSError, LookupError, RuntimeError, TypeError, ValueError, OverflowError, EOFError)
_ARCHIVE_SYMPTOMS = (zipfile.BadZipFile, zlib.error, struct.error)


def read(path: files.Path, use: Callable[[Bundle], _Result]) -> _Result:
    """As `locate.read`, but `path` may be a Keras file too."""
    path = files.user_path(path)
    if not _is_keras_file(path):
        return locate.read(path, use)
    with contextlib.ExitStack() as open_files:
        file = KerasFile(path, open_files)
        result = use(file)
        file.require_unchanged()
        return result


def _is_keras_file(path: str) -> bool:
    """By its content, or by its name if the content is nothing that we know."""
    if not files.is_file(path) or files.size(path + ".index") or layout.is_table(path):
        return False
    if diagnosis.other_kind(path, diagnosis.KERAS_FILES):
        return True
    if path.endswith(".keras") and files.read(path, 0, 2) == b"PK":  # It was packed again.
        return True
    has_keras_name = path.endswith((".h5", ".hdf5", ".keras", _SHARD_INDEX))
    return has_keras_name and not diagnosis.other_kind(path)


class KerasFile(Bundle):
    """Stands in for a checkpoint where only whole tensors are read. Their keys are their paths."""

    def __init__(self, path: str, open_files: contextlib.ExitStack) -> None:
        self.prefix = path
        self.entries = {}
        self.groups: dict[str, str] = {}  # By path: its layer's name, if Keras has recorded that.
        self.lists: dict[str, list[str]] = {}  # In the older format: names in order, by group.
        self.config: object = None  # The model's, as JSON, if the file has it.
        self.keras_version = ""
        self.vocabularies: dict[str, str] = {}  # By a layer's path: its words, one to a line.
        self._arrays: dict[str, h5py.Dataset] = {}
        self._statuses: dict[str, files.Status | None] = {}
        self._open_files = open_files
        with self.explaining():
            stream = self._open(path)
            if stream.read(2) == b"PK":
                self._add_archive(stream)
            elif path.endswith(_SHARD_INDEX):
                for name in _shard_names(files.read_or_empty(path, 0, _MOST_TEXT_BYTES)):
                    self._add_hdf5(self._open(files.join(files.split(path)[0], name)))
            else:
                attributes = self._add_hdf5(stream).attrs
                self.config = json.loads(attributes.get("model_config", "null"))
                self.keras_version = _text(attributes.get("keras_version", ""))
        self._require_plausible(sum(entry.size for entry in self.entries.values()))

    def _open(self, path: str) -> BinaryIO:
        """Given a name, HDF5 would lock the file, and clash with any other use of it."""
        self._statuses[path] = files.status(path)
        if self._statuses[path] is None:
            raise diagnosis.error([f"{path}, a shard of {self.prefix}, is missing."], missing=True)
        return self._open_files.enter_context(files.open_to_read(path))

    def _require_plausible(self, claimed: int) -> None:
        size = sum(status.size for status in self._statuses.values() if status)
        if claimed > max(_SMALL_BYTES, _MOST_EXPANSION * size):
            raise errors.CorruptCheckpointError(
                f"{self.prefix} has {size:,} bytes and claims to hold {claimed:,}, over "
                f"{_MOST_EXPANSION} times as many. If it is sound, store it without compression."
            )

    def _add_archive(self, stream: BinaryIO) -> None:
        archive = self._open_files.enter_context(zipfile.ZipFile(stream))
        self._require_plausible(sum(member.file_size for member in archive.infolist()))

        def text_of(name: str) -> bytes:
            if archive.getinfo(name).file_size > _MOST_TEXT_BYTES:
                raise ValueError(f"its {name} has over {_MOST_TEXT_BYTES:,} bytes")
            return archive.read(name)

        names = archive.namelist()
        shards = [_ARCHIVED_WEIGHTS]
        if _ARCHIVED_INDEX in names:
            shards = _shard_names(text_of(_ARCHIVED_INDEX))
        for shard in shards:
            if shard not in names:
                raise errors.CorruptCheckpointError(
                    f"{self.prefix} has no {text.printable(shard)}."
                )
            self._add_archived_hdf5(stream, archive, archive.getinfo(shard))
        if {"config.json", "metadata.json"} <= set(names):
            self.config = json.loads(text_of("config.json"))
            self.keras_version = str(json.loads(text_of("metadata.json"))["keras_version"])
        for name in names:
            if match := _VOCABULARY.fullmatch(name):
                words = text_of(name).decode(errors="replace")
                self.vocabularies[match[1]] = words.replace("\r\n", "\n")

    def _add_archived_hdf5(
        self, stream: BinaryIO, archive: zipfile.ZipFile, member: zipfile.ZipInfo
    ) -> None:
        """Keras does not compress its weights, so they are read where they lie."""
        with archive.open(member) as content:
            if member.compress_type != zipfile.ZIP_STORED:
                unpacked = self._open_files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
                shutil.copyfileobj(content, unpacked)
                self._add_hdf5(unpacked)
                return
            while content.read(1 << 20):  # The last read checks the checksum.
                pass
        stream.seek(member.header_offset)
        skipped = sum(_LOCAL_HEADER.unpack(stream.read(_LOCAL_HEADER.size)))
        self._add_hdf5(stream, start=stream.tell() + skipped)

    def _add_hdf5(self, stream: BinaryIO, start: int = 0) -> h5py.File:
        file = self._open_files.enter_context(h5py.File(_Hdf5Stream(stream, start), "r"))
        self._add_group("", file, {file.id})
        return file

    def _add_group(self, path: str, group: h5py.Group, seen: set[object]) -> None:
        # Of the shards that have a group, only one has its name.
        self.groups[path] = self.groups.get(path) or _text(group.attrs.get("name", ""))
        for title in ("layer_names", "weight_names"):
            for piece in _pieces_of_list(group, title):
                self.lists.setdefault(path, []).extend(map(_text, group.attrs[piece]))
        for name in group:
            key = f"{path}/{_text(name)}".lstrip("/")
            if not isinstance(group.get(name, getlink=True), h5py.HardLink):
                raise self._leads_elsewhere(key)
            member = group[name]
            if isinstance(member, h5py.Dataset):
                self._add_array(key, member)
            elif isinstance(member, h5py.Group) and member.id not in seen:
                seen.add(member.id)
                self._add_group(key, member, seen)

    def _add_array(self, key: str, array: h5py.Dataset) -> None:
        if array.external or array.is_virtual:
            raise self._leads_elsewhere(key)
        if array.size and not array.id.get_storage_size():
            raise ValueError(f"{key} was never written")
        if array.dtype.kind == "V" and array.dtype.itemsize == 2:  # HDF5 lacks this type.
            dtype = tf.bfloat16
        elif array.dtype.kind in "biufc":
            dtype = tf.as_dtype(array.dtype.newbyteorder("="))
        else:
            return
        self.entries[key] = index.Entry(dtype, tuple(array.shape), int(array.nbytes))
        self._arrays[key] = array

    def _leads_elsewhere(self, key: str) -> errors.CheckpointError:
        return errors.CheckpointError(
            f"{key} in {self.prefix} is a link. Keras writes none, and none is followed."
        )

    def read(
        self, requests: Sequence[TensorRequest], io_device: str | None = None
    ) -> list[tf.Tensor]:
        with self.explaining(), compat.eagerly_on():
            return [self._tensor(request.key) for request in requests]

    def _tensor(self, key: str) -> tf.Tensor:
        array = np.asarray(self._arrays[key][()])
        dtype = self.entries[key].dtype.as_numpy_dtype
        if array.dtype.kind == "V":
            return tf.constant(array.view(dtype))
        return tf.constant(array.astype(dtype, copy=False))

    def unchanged(self) -> bool:
        return all(files.status(path) == status for path, status in self._statuses.items())

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except (*_SYMPTOMS, *_ARCHIVE_SYMPTOMS, tf.errors.OutOfRangeError) as symptom:
            if isinstance(symptom, PermissionError | errors.CheckpointError):
                raise
            raise diagnosis.error([f"{self.prefix} is a damaged Keras file: {symptom}."]) from None


def _pieces_of_list(group: h5py.Group, title: str) -> list[str]:
    """Returns the attributes that hold a list of names. Keras cuts a long one into pieces."""
    if title in group.attrs:
        return [title]
    pieces: list[str] = []
    while f"{title}{len(pieces)}" in group.attrs:
        pieces.append(f"{title}{len(pieces)}")
    return pieces


def _shard_names(index_text: bytes) -> list[str]:
    """Returns the files that an index of shards lists. They must lie beside it."""
    listed = tf.nest.flatten(json.loads(index_text)["weight_map"])
    if elsewhere := [name for name in listed if re.search(r"[/\\:]", name)]:
        raise ValueError(f"its shard {elsewhere[0]!r} is in another directory")
    return sorted(set(listed))


class _Hdf5Stream:
    """The part of a file from `start` on, as h5py reads one. It seeks before each read."""

    def __init__(self, stream: BinaryIO, start: int) -> None:
        self._stream = stream
        self._start = start

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> None:
        if whence == os.SEEK_SET:
            offset += self._start
        self._stream.seek(offset, whence)

    def tell(self) -> int:
        return self._stream.tell() - self._start

    def read(self, size: int) -> bytes:
        start = self.tell()
        data = self._stream.read(size)
        if data.startswith(b"GCOL\x01"):
            self._check_heap(start + 16, start + int.from_bytes(data[8:16], "little"))
            self.seek(start + len(data))
        return data.ljust(size, b"\0")  # As HDF5's own reader does. It checks the length itself.

    def _check_heap(self, position: int, end: int) -> None:
        """HDF5 loops for ever in a heap of strings whose free space has no size."""
        while position + 16 <= end:
            self.seek(position)
            number, length = struct.unpack("<H6xQ", self._stream.read(16))
            if number:  # Else it is the free space, whose length includes its header.
                length = 16 + (length + 7) // 8 * 8
            if not 0 < length <= end - position:
                raise ValueError("its names cannot be read")
            position += length


def _text(name: str | bytes) -> str:
    """Keras 2 on Windows has joined the names of groups with backslashes."""
    return tf.compat.as_str_any(name).replace("\\", "/")
