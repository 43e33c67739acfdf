"""Locks that die with their process and are not passed on to a forked child."""

from __future__ import annotations

import contextlib
import functools
import os
import pathlib
import platform
import threading
from collections.abc import Iterator

from absl import logging

from tf_ckpt_ext._src.runtime import digests, interrupts
from tf_ckpt_ext._src.storage import files

try:
    import fcntl
except ImportError:  # Windows
    fcntl = None  # type: ignore[assignment]

_PATIENCE_SECONDS = 3.0
_thread_locks: dict[str, threading.RLock] = {}
_locked_directories: set[str] = set()
_descriptors: set[int] = set()


@contextlib.contextmanager
def directory_lock(directory: str, *, shared: bool = False) -> Iterator[bool]:
    """Locks a directory, and yields whether this host's other processes are kept out too."""
    key = files.canonical(directory)
    with _thread_locks.setdefault(key, threading.RLock()):
        if key in _locked_directories:  # This thread has it already.
            yield True
            return
        with file_lock(key, shared=shared) as is_locked:
            try:
                if is_locked:
                    _locked_directories.add(key)
                yield is_locked
            finally:
                _locked_directories.discard(key)


@contextlib.contextmanager
def file_lock(path: str, *, shared: bool = False, wait: bool = True) -> Iterator[bool]:
    """Locks a file or a directory against other descriptors, and yields whether that worked."""
    local = files.on_disk(path)
    descriptor = None
    owner = os.getpid()
    is_locked = False
    try:
        if fcntl is not None and local is not None:
            with contextlib.suppress(OSError):
                # NFS gives an exclusive lock on a file only to a descriptor that may write.
                descriptor = os.open(local, os.O_RDONLY if os.path.isdir(local) else os.O_RDWR)
                _descriptors.add(descriptor)  # Before the wait, in which another thread may fork.
                _lock(descriptor, fcntl.LOCK_SH if shared else fcntl.LOCK_EX, path, wait=wait)
                is_locked = True
        yield is_locked
    finally:
        if descriptor is not None and owner == os.getpid():
            _descriptors.discard(descriptor)
            with contextlib.suppress(OSError):  # Closing would leave it with a child's copy.
                fcntl.flock(descriptor, fcntl.LOCK_UN)
            os.close(descriptor)


def _lock(descriptor: int, mode: int, path: str, *, wait: bool) -> None:
    try:
        return fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        if not wait:
            raise
    message = (
        "Waiting for the lock on %s. Another process holds it: one that is saving there, one that "
        "was suspended in a save, or a `flock` command."
    )
    notice = threading.Timer(_PATIENCE_SECONDS, logging.warning, [message, path])
    notice.daemon = True
    try:
        interrupts.start_thread(notice)
        fcntl.flock(descriptor, mode)
    finally:
        notice.cancel()


@functools.cache
def boot_id() -> str:
    """Names the running kernel, on Linux. Its locks hold among all of its containers."""
    with contextlib.suppress(OSError):
        return pathlib.Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return ""


@functools.cache
def host_id() -> str:
    """Equal for processes that share their locks and their process numbers.

    A host name alone proves neither: containers on different machines often have the same one.
    """
    namespace = ""
    with contextlib.suppress(OSError):
        namespace = os.readlink("/proc/self/ns/pid")
    return digests.short(f"{platform.node()}/{boot_id()}/{namespace}", 8)


def _forget_locks() -> None:
    _thread_locks.clear()
    _locked_directories.clear()
    while _descriptors:
        os.close(_descriptors.pop())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_locks)
