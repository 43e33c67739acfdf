"""Turns SIGTERM into a request that the training loop answers at its next save."""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Callable, Iterator
from types import FrameType

from tf_ckpt_ext._src.runtime import cluster

EXIT_CODE = 128 + signal.SIGTERM
_Handler = Callable[[int, FrameType | None], object] | int
_displaced: list[_Handler] = []  # The handlers that ours have replaced, outermost first.


class Preemption:
    def __init__(self) -> None:
        self.requested = False

    @contextlib.contextmanager
    def listening(self, sync: Callable[[], None]) -> Iterator[None]:
        if cluster.workers() > 1:
            raise RuntimeError(
                "save_on_preemption cannot make several workers stop at one step. Give this "
                "manager to tf.distribute.experimental.PreemptionCheckpointHandler, which can."
            )
        earlier = signal.signal(signal.SIGTERM, lambda *_: setattr(self, "requested", True))
        _displaced.append(signal.SIG_DFL if earlier is None else earlier)
        try:
            yield
        finally:
            if _displaced:
                signal.signal(signal.SIGTERM, _displaced.pop())
            unanswered, self.requested = self.requested, False
        if unanswered:  # No save came after it, and the signal must not be lost.
            sync()
            signal.raise_signal(signal.SIGTERM)

    def exit(self) -> None:
        self.requested = False
        raise SystemExit(EXIT_CODE)


def _stop_listening() -> None:
    """A forked worker makes no saves, and must still end when it is told to."""
    if _displaced:
        signal.signal(signal.SIGTERM, _displaced[0])
        _displaced.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stop_listening)
