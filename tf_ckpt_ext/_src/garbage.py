"""Keeps Python's garbage collector out of the bookkeeping for thousands of variables."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Making a few small objects for each variable would set off a full collection.

    With TensorFlow loaded that takes as long as the whole save, and finds nothing of ours.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
