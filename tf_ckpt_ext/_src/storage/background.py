"""Saves on a worker thread: one at a time for each owner, and no failure goes unreported."""

from __future__ import annotations

import atexit
import os
import sys
import threading
import traceback
from collections.abc import Callable

from absl import logging

_THREAD_NAME = "tf-ckpt-save"
_unreported: list[Job] = []


class Job:
    """A save in flight."""

    def __init__(self, prefix: str, work: Callable[[], object]) -> None:
        self.prefix = prefix
        self._work: Callable[[], object] | None = work
        self._error: BaseException | None = None
        self._done = threading.Event()
        _unreported.append(self)
        try:
            threading.Thread(target=self._run, name=_THREAD_NAME, daemon=False).start()
        except RuntimeError:  # The interpreter is exiting.
            self._run()

    def _run(self) -> None:
        try:
            assert self._work
            self._work()
            _unreported.remove(self)
        except BaseException as error:
            logging.error("The background save of %s failed: %s", self.prefix, error)
            traceback.clear_frames(error.__traceback__)  # They hold the whole snapshot.
            self._error = error
        finally:
            self._work = None
            self._done.set()

    def __deepcopy__(self, memo: object) -> None:
        """The copy of an owner has no save in flight."""

    @property
    def done(self) -> bool:
        return self._done.is_set()

    def wait(self) -> None:
        self._done.wait()

    def finish(self) -> None:
        """Waits, and raises the save's error the first time."""
        self.wait()
        error, self._error = self._error, None
        if error:
            _unreported.remove(self)
            raise error


def wait_for_all() -> None:
    """Lets a reader see every save that was called before. Errors are left to their owners."""
    if threading.current_thread().name != _THREAD_NAME:  # A write callback may read.
        for job in list(_unreported):
            job.wait()


@atexit.register
def _report_at_exit() -> None:
    wait_for_all()
    for job in _unreported:
        print(f"tf_ckpt_ext: the background save of {job.prefix} FAILED:", file=sys.stderr)
        traceback.print_exception(job._error)
    if _unreported:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)  # An exit handler has no other way to fail the process.


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unreported.clear)  # Their threads stay with the parent.
