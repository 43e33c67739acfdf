"""Saves on a worker thread: one at a time for each owner, and no failure goes unreported."""

from __future__ import annotations

import atexit
import gc
import multiprocessing
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable

from absl import logging

from tf_ckpt_ext._src.runtime import interrupts

_POLL_SECONDS = 0.1
_unreported: list[Job] = []
_this_thread = threading.local()


class Job:
    """A save in flight. Its owner stores it before `start`, so that Ctrl-C cannot orphan it."""

    def __init__(self, prefix: str, work: Callable[[], object]) -> None:
        self.prefix = prefix
        self.error: BaseException | None = None
        self._work = [work]  # Whoever takes it out runs it.
        self._has_thread = False
        self._done = threading.Event()
        self._process = os.getpid()

    def start(self) -> None:
        _unreported.append(self)
        thread = threading.Thread(target=self._run_and_stay, name="tf-ckpt-save", daemon=False)
        self._has_thread = interrupts.start_thread(thread)
        if not self._has_thread:
            self._run()

    def _run(self) -> None:
        try:
            work = self._work.pop()
        except IndexError:
            return
        try:
            _this_thread.is_saving = True
            work()
            self._forget()
        except BaseException as error:
            logging.error("The background save of %s failed: %s", self.prefix, error)
            traceback.clear_frames(error.__traceback__)  # They hold the whole snapshot.
            self.error = error
        finally:
            del work
            _this_thread.is_saving = False
            self._done.set()

    def _run_and_stay(self) -> None:
        """A child that multiprocessing has forked runs no exit handlers, but waits for threads."""
        self._run()
        is_child = multiprocessing.parent_process() is not None
        if is_child and multiprocessing.get_start_method(allow_none=True) != "spawn":
            while self.error and threading.main_thread().is_alive():
                time.sleep(_POLL_SECONDS)
            if self.error and _report_failures():
                os._exit(1)

    def _forget(self) -> None:
        if self in _unreported:
            _unreported.remove(self)

    def __deepcopy__(self, memo: object) -> None:
        """The copy of an owner has no save in flight."""

    @property
    def done(self) -> bool:
        return self._process != os.getpid() or self._done.is_set()

    def wait(self) -> None:
        if self._process != os.getpid():  # Its thread has stayed with the parent.
            return
        if not self._has_thread:  # `start` was interrupted.
            self._run()
        while not self._done.wait(_POLL_SECONDS):  # On Windows an endless wait ignores Ctrl-C.
            pass

    def finish(self) -> None:
        """Waits, and raises the save's error the first time."""
        self.wait()
        error = self.error
        self.error = None
        if error and self._process == os.getpid():
            self._forget()
            raise error


def wait_for_all() -> None:
    """Lets a reader see every save that was called before. Errors are left to their owners."""
    if not getattr(_this_thread, "is_saving", False):  # A write callback may read.
        for job in list(_unreported):
            job.wait()


def _report_failures() -> bool:
    wait_for_all()
    for job in _unreported:
        print(f"tf_ckpt_ext: the background save of {job.prefix} FAILED:", file=sys.stderr)
        traceback.print_exception(job.error)
    sys.stdout.flush()
    sys.stderr.flush()
    return bool(_unreported)


class _FailingExit:
    """Ends the process with status 1 when Python clears the `sys` module, its last but one.

    An exit handler cannot set the status. Leaving from one would skip the program's own handlers,
    and lose what its open files have buffered.
    """

    def __init__(self) -> None:
        self._collect = gc.collect  # The modules will be gone.
        self._leave = os._exit

    def __del__(self) -> None:
        self._collect()
        self._leave(1)


@atexit.register
def _fail_at_exit() -> None:
    if _unreported and _report_failures():
        vars(sys)["tf_ckpt_ext_exit"] = _FailingExit()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unreported.clear)  # Their threads stay with the parent.
