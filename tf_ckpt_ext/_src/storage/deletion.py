"""The one way in which this package deletes anything.

Names reach it from state files, journals and snapshot metadata, which anyone may have edited. So
it decides for itself what is ours, and it never follows a link.
"""

from __future__ import annotations

import contextlib
import os
import re

import tensorflow as tf
from google.protobuf.message import DecodeError

from tf_ckpt_ext._src.storage import files, layout

_SNAPSHOT_RUN = re.compile(r"\d+")
_IN_SNAPSHOT_RUN = re.compile(rf"\d+\.shard|\d+\.snapshot|{re.escape(layout.SNAPSHOT_MANIFEST)}")
_CACHE_LOCK = re.compile(r".*_\d+\.lockfile", re.DOTALL)


def delete(path: str) -> None:
    """Deletes `path` if it is a file of a checkpoint or a snapshot, or a staging folder of ours."""
    directory, name = files.split(path)
    if _is_staged(path):
        _remove(path, None)
    elif _is_folder(path):
        if _SNAPSHOT_RUN.fullmatch(name) and _is_snapshot(directory):
            _remove(path, _IN_SNAPSHOT_RUN)
    elif _is_checkpoint_file(path):
        _remove(path, None)


def _is_staged(path: str) -> bool:
    """Returns whether `path` is a staging folder, or lies in one with no link on the way down."""
    directory, name = files.split(path)
    if layout.is_staging_name(name) and _is_folder(path):
        return True
    return layout.STAGING in directory and not files.is_link(directory) and _is_staged(directory)


def _is_folder(path: str) -> bool:
    return not files.is_link(path) and files.is_directory(path)


def _is_snapshot(directory: str) -> bool:
    return files.is_file(files.join(directory, layout.SNAPSHOT_METADATA))


def _is_checkpoint_file(path: str) -> bool:
    directory, name = files.split(path)
    if layout.v2_prefix(name) is not None or name.endswith(".meta") or _CACHE_LOCK.fullmatch(name):
        return True
    if layout.REPORT.fullmatch(name):
        return True
    if name == layout.SNAPSHOT_ERROR:
        return _is_snapshot(directory)
    return not files.is_link(path) and (layout.is_table(path) or _is_meta_graph(path))


def _is_meta_graph(path: str) -> bool:
    """A Saver may give its meta graphs any suffix."""
    try:
        return tf.compat.v1.MetaGraphDef.FromString(files.read_or_empty(path)).HasField("saver_def")
    except DecodeError:
        return False


def _remove(path: str, contents: re.Pattern[str] | None) -> None:
    """Removes a file, a link or a folder. A folder stays if it has other than `contents`."""
    is_folder = _is_folder(path)
    if is_folder:
        for name in files.listing(path):
            if contents is None or contents.fullmatch(name):
                _remove(files.join(path, name), contents)
        if contents is not None and files.listing(path):
            return
    local = files.on_disk(path)
    with contextlib.suppress(tf.errors.NotFoundError):
        if local is not None:
            files.call_os(os.rmdir if is_folder else os.remove, local)
        elif is_folder:
            tf.io.gfile.rmtree(path)
        else:
            tf.io.gfile.remove(path)
