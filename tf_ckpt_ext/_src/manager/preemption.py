"""Turns SIGTERM into a request that the training loop answers at its next save."""

from __future__ import annotations

import contextlib
import signal
from collections.abc import Callable, Iterator

from tf_ckpt_ext._src.storage import cluster

EXIT_CODE = 128 + signal.SIGTERM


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
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_DFL if earlier is None else earlier)
            unanswered, self.requested = self.requested, False
        if unanswered:  # No save came after it, and the signal must not be lost.
            sync()
            signal.raise_signal(signal.SIGTERM)

    def exit(self) -> None:
        self.requested = False
        raise SystemExit(EXIT_CODE)
