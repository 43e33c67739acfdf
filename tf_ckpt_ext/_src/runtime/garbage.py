"""Keeps Python's garbage collector out of the bookkeeping for thousands of variables."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import gc
import platform
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Making a few small objects for each variable would set off a full collection.

    With TensorFlow loaded that takes as long as the whole save, and finds nothing of ours.
    """
    # The switch is the whole process's: another thread would undo what the program does with it.
    should_pause = gc.isenabled() and threading.current_thread() is threading.main_thread()
    try:
        if should_pause:
            gc.disable()
        yield
    finally:
        if should_pause:
            gc.enable()


def return_free_memory() -> None:
    """glibc keeps freed tensors for itself, and then cannot fit aligned ones of that size there."""
    if glibc := _glibc():
        glibc.malloc_trim(0)


@functools.cache
def _glibc() -> ctypes.CDLL | None:
    if platform.libc_ver()[0] != "glibc":
        return None
    return ctypes.CDLL(None)
