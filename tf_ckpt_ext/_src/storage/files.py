"""File operations on literal paths.

They go through `tf.io.gfile`, so every file system that TensorFlow knows works and fails as in
stock. Syncs, links and locks are added where the file system has them.
"""

from __future__ import annotations

import contextlib
import errno
import os
import re
import threading
from collections.abc import Iterator

import tensorflow as tf

try:
    import fcntl
except ImportError:  # Windows
    fcntl = None  # type: ignore[assignment]

Path = str | bytes | os.PathLike

_UNSUPPORTED = {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EBADF, errno.ENOLCK}


def is_local(path: str) -> bool:
    return not re.match(r"[A-Za-z][\w+.-]+://", path)


def join(directory: str, *names: str) -> str:
    if is_local(directory):
        return os.path.join(directory, *names)
    return "/".join([directory.removesuffix("/"), *names])


def split(path: str) -> tuple[str, str]:
    if is_local(path):
        return os.path.split(path)
    directory, _, name = path.rpartition("/")
    return directory + "/" * directory.endswith(":/"), name


def canonical(path: str) -> str:
    """One spelling for all the paths that name the same file."""
    return os.path.realpath(path) if is_local(path) else path.rstrip("/")


def is_inside(path: str, directory: str) -> bool:
    return canonical(split(path)[0]) == canonical(directory)


def listing(directory: str) -> list[str]:
    """The sorted names in a directory; none if it does not exist."""
    try:
        if is_local(directory):  # gfile would take a denied directory for a missing one.
            return sorted(os.listdir(directory or "."))
        names = tf.io.gfile.listdir(directory)
    except (FileNotFoundError, NotADirectoryError, tf.errors.NotFoundError):
        return []
    except PermissionError as error:
        raise tf.errors.PermissionDeniedError(None, None, str(error)) from error
    return sorted({name.strip("/").split("/")[0] for name in names} - {""})


def is_directory(path: str) -> bool:
    if not tf.io.gfile.isdir(path or "."):
        return False
    # ram:// takes the start of any file's name for a directory.
    parent, name = split(path.rstrip("/"))
    return not path.startswith("ram://") or not parent or name in listing(parent)


def size(path: str) -> int | None:
    """The size of a file, or None if there is no such file."""
    try:
        stat = tf.io.gfile.stat(path)
    except (tf.errors.NotFoundError, tf.errors.FailedPreconditionError):
        return None
    return None if stat.is_directory else stat.length


def modified(path: str) -> float:
    return tf.io.gfile.stat(path).mtime_nsec / 1e9


def read(path: str, start: int = 0, length: int = -1) -> bytes | None:
    """The bytes of a file, or None if there is no such file."""
    if size(path) is None:
        return None
    try:
        if is_local(path):  # One descriptor, so a file replaced meanwhile is still read whole.
            with open(path, "rb") as local:
                local.seek(start)
                return local.read(length)
        with tf.io.gfile.GFile(path, "rb") as remote:
            if start:
                remote.seek(start)
            return remote.read(length)
    except (FileNotFoundError, tf.errors.NotFoundError):
        return None
    except PermissionError as error:
        raise tf.errors.PermissionDeniedError(None, None, str(error)) from error


def write(path: str, data: bytes) -> None:
    """Writes a file through to the disk."""
    with tf.io.gfile.GFile(path, "wb") as file:
        file.write(data)
    sync(path)


def replace(path: str, data: bytes, scratch: str) -> None:
    """Replaces a file at one stroke and durably, by way of the path `scratch`."""
    remove(scratch)
    write(scratch, data)
    tf.io.gfile.rename(scratch, path, overwrite=True)
    sync(split(path)[0])


def place(source: str, target: str, scratch: str) -> None:
    """Makes `target` the same as `source` at one stroke, and keeps `source`."""
    remove(scratch)
    try:
        os.link(source, scratch)
    except (OSError, AttributeError, NotImplementedError):  # No links here.
        tf.io.gfile.copy(source, scratch, overwrite=True)
        sync(scratch)
    tf.io.gfile.rename(scratch, target, overwrite=True)


def remove(path: str) -> None:
    with contextlib.suppress(tf.errors.NotFoundError):
        tf.io.gfile.remove(path)


def remove_tree(directory: str) -> None:
    for name in listing(directory):
        path = join(directory, name)
        (remove_tree if is_directory(path) and not os.path.islink(path) else remove)(path)
    with contextlib.suppress(tf.errors.NotFoundError):
        tf.io.gfile.rmtree(directory)


def make_directory(directory: str) -> None:
    """Makes a directory and its parents, durably."""
    if is_directory(directory):
        return
    parent = split(directory)[0]
    if is_local(directory) and parent != directory:
        make_directory(parent)
    tf.io.gfile.makedirs(directory)
    sync(parent)


def sync(path: str) -> None:
    """Flushes a file or directory to the disk, where that can be done."""
    windows = os.name == "nt"  # It syncs only files, and only those open for writing.
    if not is_local(path) or (windows and is_directory(path)):
        return
    descriptor = os.open(path or ".", os.O_RDWR if windows else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise OSError(error.errno, error.strerror, path) from error
    finally:
        os.close(descriptor)


_thread_locks: dict[str, threading.RLock] = {}
_lock_descriptors: dict[str, int] = {}


@contextlib.contextmanager
def lock(directory: str, *, shared: bool = False) -> Iterator[bool]:
    """Locks a directory, and yields whether other processes are kept out as well as threads."""
    key = canonical(directory)
    with _thread_locks.setdefault(key, threading.RLock()):
        if key in _lock_descriptors:  # This thread has it already.
            yield True
            return
        descriptor = _flock(key, shared)
        if descriptor is None:
            yield False
            return
        _lock_descriptors[key] = descriptor
        try:
            yield True
        finally:
            os.close(_lock_descriptors.pop(key))


def _flock(directory: str, shared: bool) -> int | None:
    if fcntl is None or not is_local(directory):
        return None
    with contextlib.ExitStack() as on_failure, contextlib.suppress(OSError):
        descriptor = os.open(directory, os.O_RDONLY)
        on_failure.callback(os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_SH if shared else fcntl.LOCK_EX)
        on_failure.pop_all()
        return descriptor
    return None


def _forget_locks() -> None:
    """A forked child would otherwise hold the lock for as long as it lives."""
    _thread_locks.clear()
    while _lock_descriptors:
        os.close(_lock_descriptors.popitem()[1])


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_locks)
