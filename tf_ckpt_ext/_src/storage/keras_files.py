"""Reads the arrays and the names in a file of Keras. Its config is never looked at."""

from __future__ import annotations

import contextlib
import io
import itertools
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import BinaryIO, TypeVar

import h5py
import numpy as np
import tensorflow as tf

from tf_ckpt_ext._src import compat, errors
from tf_ckpt_ext._src.storage import diagnosis, files, index, layout, locate
from tf_ckpt_ext._src.storage.bundle import Bundle, TensorRequest

_Result = TypeVar("_Result")
_ARCHIVED_WEIGHTS = "model.weights.h5"
# h5py gives the errors of its C library as any of Python's own.
_SYMPTOMS = (OSError, LookupError, RuntimeError, TypeError, ValueError, OverflowError, EOFError)


def read(path: files.Path, use: Callable[[Bundle], _Result]) -> _Result:
    """As `locate.read`, but `path` may be a Keras file too."""
    path = files.user_path(path)
    if not _is_keras_file(path):
        return locate.read(path, use)
    # Given a name, HDF5 would lock the file, and clash with any other use of it in this process.
    local = files.on_disk(path)
    with (
        open(local, "rb") if local else io.BytesIO(files.read(path) or b"") as stream,
        contextlib.closing(KerasFile(path, stream)) as file,
    ):
        result = use(file)
        file.require_unchanged()
        return result


def _is_keras_file(path: str) -> bool:
    """By its content, or by its name if the content is nothing that we know."""
    if files.size(path) is None or files.size(path + ".index") or layout.is_table(path):
        return False
    if diagnosis.other_kind(path, diagnosis.KERAS_FILES):
        return True
    if path.endswith(".keras") and files.read(path, 0, 2) == b"PK":  # It was packed again.
        return True
    return path.endswith((".h5", ".hdf5", ".keras")) and not diagnosis.other_kind(path)


class KerasFile(Bundle):
    """Stands in for a checkpoint where only whole tensors are read. Their keys are their paths."""

    def __init__(self, path: str, stream: BinaryIO) -> None:
        self.prefix, self.entries = path, {}
        self.groups: dict[str, str] = {}  # By path: its layer's name, if Keras has recorded that.
        self.lists: dict[str, list[str]] = {}  # In the older format: names in order, by group.
        self._arrays: dict[str, h5py.Dataset] = {}
        self._status = files.status(path)
        with self.explaining():
            self._file = h5py.File(_WithCheckedHeaps(self._content(stream)), "r")
            self._add_group("", self._file, {self._file.id})

    def _content(self, stream: BinaryIO) -> BinaryIO:
        if stream.read(2) != b"PK":
            return stream
        with zipfile.ZipFile(stream) as archive:
            if _ARCHIVED_WEIGHTS not in archive.namelist():
                raise errors.CorruptCheckpointError(
                    f"{self.prefix} has no {_ARCHIVED_WEIGHTS}. If its weights are in shards, load "
                    "it with Keras, and save them as one file."
                )
            return io.BytesIO(archive.read(_ARCHIVED_WEIGHTS))  # Whole, to check its checksum.

    def _add_group(self, path: str, group: h5py.Group, seen: set[object]) -> None:
        self.groups[path] = _text(group.attrs.get("name", ""))
        for title in ("layer_names", "weight_names"):
            pieces = (f"{title}{number}" for number in itertools.count())  # Of a long list.
            stored = [title] if title in group.attrs else pieces
            for piece in itertools.takewhile(group.attrs.__contains__, stored):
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
        is_bfloat16 = array.dtype.kind == "V" and array.dtype.itemsize == 2  # HDF5 lacks the type.
        if is_bfloat16 or array.dtype.kind in "biufc":
            dtype = tf.bfloat16 if is_bfloat16 else tf.as_dtype(array.dtype.newbyteorder("="))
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
        array, dtype = np.asarray(self._arrays[key][()]), self.entries[key].dtype.as_numpy_dtype
        return tf.constant(array.view(dtype) if array.dtype.kind == "V" else array.astype(dtype))

    def unchanged(self) -> bool:
        return files.status(self.prefix) == self._status

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except (*_SYMPTOMS, zipfile.BadZipFile, zlib.error, struct.error) as symptom:
            if isinstance(symptom, PermissionError | errors.CheckpointError):
                raise
            raise diagnosis.error([f"{self.prefix} is a damaged Keras file: {symptom}."]) from None

    def close(self) -> None:
        self._file.close()


class _WithCheckedHeaps:
    """HDF5 loops for ever in a heap of strings whose free space has no size, as after zeroing."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream, self.seek, self.tell = stream, stream.seek, stream.tell

    def read(self, size: int) -> bytes:
        start, data = self.tell(), self._stream.read(size)
        if data.startswith(b"GCOL\x01"):
            place, end = start + 16, start + int.from_bytes(data[8:16], "little")
            while place + 16 <= end:
                self.seek(place)
                number, length = struct.unpack("<H6xQ", self._stream.read(16))
                step = 16 + (length + 7) // 8 * 8 if number else length
                if not 0 < step <= end - place:
                    raise ValueError("its names cannot be read")
                place += step
            self.seek(start + len(data))
        return data.ljust(size, b"\0")  # As HDF5's own reader does. It checks the length itself.


def _text(name: str | bytes) -> str:
    """Keras 2 on Windows has joined the names of groups with backslashes."""
    return tf.compat.as_str_any(name).replace("\\", "/")
