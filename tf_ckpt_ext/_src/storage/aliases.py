"""Gives a checkpoint's files other names in the temporary directory, for a kernel to read."""

from __future__ import annotations

import contextlib
import os
import tempfile
import uuid
import weakref
from collections.abc import Mapping

import tensorflow as tf

from tf_ckpt_ext._src.storage import deletion, files, layout

_DESCRIPTORS = "/dev/fd"


def can_hold_open(path: str) -> bool:
    return files.on_disk(path) is not None and os.path.isdir(_DESCRIPTORS)


def make(owner: object, paths: Mapping[str, str], *, lasting: bool) -> str:
    """Returns a prefix that has the files in `paths`, by suffix, for as long as `owner` lives.

    With `lasting`, they stay readable even if the originals are replaced or deleted.
    """
    name = f"{layout.STAGING}alias-{os.getpid()}-{uuid.uuid4().hex}"
    folder = os.path.join(tempfile.gettempdir(), name)
    descriptors: list[int] = []
    os.mkdir(folder, 0o700)
    weakref.finalize(owner, _release, folder, descriptors, os.getpid())
    prefix = os.path.join(folder, "ckpt")
    for suffix, path in paths.items():
        if not _link(path, prefix + suffix, descriptors if lasting else None):
            tf.io.gfile.copy(path, prefix + suffix)
    return prefix


def _link(path: str, alias: str, descriptors: list[int] | None) -> bool:
    local = files.on_disk(path)
    if local is None:
        return False
    with contextlib.suppress(OSError, AttributeError, NotImplementedError):
        if descriptors is None:
            os.symlink(os.path.abspath(local), alias)
        elif can_hold_open(path):
            descriptors.append(os.open(local, os.O_RDONLY))
            os.symlink(f"{_DESCRIPTORS}/{descriptors[-1]}", alias)
    return os.path.exists(alias) or files.link(local, alias)


def _release(folder: str, descriptors: list[int], process: int) -> None:
    for descriptor in descriptors:
        os.close(descriptor)
    if process == os.getpid():  # A forked child leaves the folder to its parent.
        with contextlib.suppress(tf.errors.OpError):
            deletion.delete(folder)
