"""Holds back Python's signal handlers across a step that must not be cut in two."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType

# Those whose handlers commonly raise: Ctrl-C, a request to stop, and a timeout.
_SIGNALS = [getattr(signal, n) for n in ("SIGINT", "SIGTERM", "SIGALRM") if hasattr(signal, n)]


@contextlib.contextmanager
def deferred() -> Iterator[list[int]]:
    """Yields the signals that have come so far. Their handlers run when the block ends.

    A signal that comes twice is handled at once, so that a step which hangs can still be stopped.
    """
    received: list[int] = []
    is_main = threading.current_thread() is threading.main_thread()  # Handlers run only there.
    handlers = {n: h for n in _SIGNALS if is_main and callable(h := signal.getsignal(n))}

    def hold(number: int, frame: FrameType | None) -> None:
        if number in received:
            handlers[number](number, frame)
        received.append(number)

    try:
        for number in handlers:
            signal.signal(number, hold)
        yield received
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number in dict.fromkeys(received):
            handlers[number](number, None)
