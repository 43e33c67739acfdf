"""Turns a signal or a deadline into a request that the training loop answers at its next save."""

from __future__ import annotations

import contextlib
import datetime
import itertools
import math
import os
import signal
import time
from collections.abc import Callable, Collection, Iterator
from types import FrameType
from typing import NoReturn

from absl import logging

from tf_ckpt_ext._src.runtime import cluster

_Handler = Callable[[int, FrameType | None], object] | int
# For each open block, oldest first: the handlers that ours have replaced, by signal.
_displaced: dict[int, dict[int, _Handler]] = {}
_block_numbers = itertools.count(1)
_NOTICE_SECONDS = 2.0  # TensorFlow looks once a second whether its own handler has been called.


class Preemption:
    def __init__(self) -> None:
        self.block = 0  # The number of the block that it is listening in, if any.
        self.agreed = 0  # The signal for which all workers stop at the next save.
        self._received: list[int] = []
        self._deadline = math.inf
        self._has_trained = False
        self._notice_deadline: float | None = None  # Until then an earlier SIGTERM may show up.

    def pending_signal(self) -> int:
        """Returns the signal that asked this process to stop, or 0. A deadline is a SIGTERM."""
        self._look_for_earlier_sigterm()
        if self._received:
            return self._received[0]
        if self._has_trained and time.monotonic() >= self._deadline:
            return signal.SIGTERM
        return 0

    def _look_for_earlier_sigterm(self) -> None:
        if self._notice_deadline is None:
            return
        if time.monotonic() > self._notice_deadline:
            self._notice_deadline = None
        if cluster.take_preemption_notice():
            self._receive(signal.SIGTERM, None)

    def end_round(self) -> None:
        """A loop may save before its first step, so the deadline waits for its second round."""
        self._has_trained = True

    @contextlib.contextmanager
    def listening(
        self, signals: Collection[int], seconds: float, sync: Callable[[], None]
    ) -> Iterator[None]:
        outer_block = self.block
        outer_deadline = self._deadline
        self._deadline = min(outer_deadline, time.monotonic() + seconds)
        if not outer_block:
            self._has_trained = False
        if signal.SIGTERM in signals:
            self._notice_deadline = time.monotonic() + _NOTICE_SECONDS
        block = next(_block_numbers)
        self.block = block
        _displaced[block] = {}
        try:
            for number in set(signals):
                _displaced[block][number] = signal.signal(number, self._receive) or signal.SIG_DFL
            yield
        except Exception:
            if self._received:  # The signal may end the process before Python prints this.
                logging.exception("An error came before the save that a signal had asked for.")
            raise
        finally:
            _put_back(block)
            self.block = outer_block
            self._deadline = outer_deadline
            self._notice_deadline = None
            self._pass_on_unanswered(sync)

    def _pass_on_unanswered(self, sync: Callable[[], None]) -> None:
        """A signal after which no save came must not be lost."""
        unanswered = self._received
        self._received = []
        self.agreed = 0
        if unanswered:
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

    def exit(self) -> NoReturn:
        number = self.agreed
        self.agreed = 0
        self._received = []
        if number == signal.SIGINT:
            raise KeyboardInterrupt
        raise SystemExit(128 + number)


def seconds_of(time_limit: datetime.timedelta | None) -> float:
    if time_limit is None:
        return math.inf
    if not isinstance(time_limit, datetime.timedelta):
        raise ValueError(f"time_limit must be a datetime.timedelta, not {time_limit!r}.")
    return time_limit.total_seconds()


def _put_back(block: int) -> None:
    for number, handler in _displaced.pop(block, {}).items():
        signal.signal(number, handler)


def _put_all_back() -> None:
    for block in reversed(list(_displaced)):
        _put_back(block)


if hasattr(os, "register_at_fork"):
    # A forked worker makes no saves, and must still end when it is told to.
    os.register_at_fork(after_in_child=_put_all_back)
