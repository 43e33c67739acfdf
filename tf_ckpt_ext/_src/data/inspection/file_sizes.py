"""The sizes of the files that a pipeline names. Times are no evidence: copying changes them."""

from __future__ import annotations

import base64
import math
import zlib
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tf_ckpt_ext._src.runtime import threads
from tf_ckpt_ext._src.storage import files

# Of more files than this, evenly spaced ones are looked at. A remote one takes a request.
_MOST_LOCAL = 100_000
_MOST_REMOTE = 1_000
_REMOTE_THREADS = 32
_ABSENT = -1
_MOST_NAMED = 20


def sample(names: Sequence[bytes]) -> list[str]:
    """Returns the names to keep track of, among some strings that may be a pipeline's files."""
    paths = sorted({name.decode(errors="replace") for name in names})
    most = _MOST_LOCAL if all(map(files.on_disk, paths)) else _MOST_REMOTE
    stride = max(1, math.ceil(len(paths) / most))
    return paths[::stride]


def _measure(paths: Sequence[str]) -> np.ndarray:
    workers = 1 if all(map(files.on_disk, paths)) else _REMOTE_THREADS
    return np.asarray(threads.each(_size_of, paths, workers), "<i8")


def _size_of(path: str) -> int:
    try:
        size = files.size(path)
    except tf.errors.OpError:
        return _ABSENT
    return _ABSENT if size is None else size


def record(paths: Sequence[str]) -> str:
    return base64.b64encode(zlib.compress(_measure(paths).tobytes())).decode()


def compare(recorded: str, paths: Sequence[str]) -> tuple[list[str], list[str]]:
    """Describes the files that have shrunk or gone, and those that have grown."""
    try:
        before = np.frombuffer(zlib.decompress(base64.b64decode(recorded)), "<i8")
    except (ValueError, zlib.error):
        return ["the record of its files' sizes has been altered"], []
    if len(before) != len(paths):
        return [], []
    now = _measure(paths)

    def change(number: int) -> str:
        present = "is gone" if now[number] == _ABSENT else f"has {now[number]:,}"
        return f"{paths[number]} had {before[number]:,} bytes, and {present}"

    def changes(is_changed: np.ndarray) -> list[str]:
        return [change(index) for index in np.flatnonzero(is_changed)[:_MOST_NAMED]]

    return changes(now < before), changes((now > before) & (before != _ABSENT))
