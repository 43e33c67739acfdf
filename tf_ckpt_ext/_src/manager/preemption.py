"""Turns a signal or a deadline into a request that the training loop answers at its next save."""

from __future__ import annotations

import contextlib
import datetime
import itertools
import math
import os
import signal
import time
from collections.abc import Callable, Iterable, Iterator
from types import FrameType

from absl import logging

_Handler = Callable[[int, FrameType | None], object] | int
_displaced: list[tuple[int, _Handler]] = []  # The handlers that ours have replaced, oldest first.
_block_numbers = itertools.count(1)


class Preemption:
    def __init__(self) -> None:
        self.block = 0  # The number of the block that it is listening in, if any.
        self.agreed = 0  # The signal for which all workers stop at the next save.
        self._received: list[int] = []
        self._deadline = math.inf
        self._has_progress = False

    @property
    def requested(self) -> int:
        """The signal that this process has had, or 0. A deadline counts as SIGTERM."""
        is_over = self._has_progress and time.monotonic() >= self._deadline
        return self._received[0] if self._received else signal.SIGTERM * is_over

    def end_round(self) -> None:
        """A loop may save before its first step, so the deadline waits for its second round."""
        self._has_progress = True

    @contextlib.contextmanager
    def listening(
        self, signals: Iterable[int], seconds: float, sync: Callable[[], None]
    ) -> Iterator[None]:
        outer, depth = (self.block, self._deadline), len(_displaced)
        self._deadline = min(self._deadline, time.monotonic() + seconds)
        self._has_progress &= bool(self.block)
        self.block = next(_block_numbers)
        try:
            for number in set(signals):
                earlier = signal.signal(number, self._receive)
                _displaced.append((number, signal.SIG_DFL if earlier is None else earlier))
            yield
        except Exception:
            if self._received:  # The signal may end the process before Python prints this.
                logging.exception("An error came before the save that a signal had asked for.")
            raise
        finally:
            _put_back(depth)
            self.block, self._deadline = outer
            unanswered, self._received, self.agreed = self._received, [], 0
            if unanswered:  # No save came after it, and the signal must not be lost.
                with contextlib.ExitStack() as passing_on:
                    for number in reversed(unanswered):
                        passing_on.callback(signal.raise_signal, number)
                    sync()

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if number not in self._received:
            self._received.append(number)
            if number == signal.SIGINT:  # Python's streams may be in the middle of a write.
                with contextlib.suppress(OSError):
                    os.write(2, b"\nSaving after this step. Press Ctrl-C again to stop at once.\n")
        elif number == signal.SIGINT:
            self._received.remove(number)
            raise KeyboardInterrupt

    def exit(self) -> None:
        number, self.agreed, self._received = self.agreed, 0, []
        raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)


def seconds_of(time_limit: datetime.timedelta | None) -> float:
    if not isinstance(time_limit, datetime.timedelta | None):
        raise ValueError(f"time_limit must be a datetime.timedelta, not {time_limit!r}.")
    return math.inf if time_limit is None else time_limit.total_seconds()


def _put_back(depth: int = 0) -> None:
    while len(_displaced) > depth:
        signal.signal(*_displaced.pop())


if hasattr(os, "register_at_fork"):
    # A forked worker makes no saves, and must still end when it is told to.
    os.register_at_fork(after_in_child=_put_back)
