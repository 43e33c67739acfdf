"""Makes Ctrl-C wait for work that must not be cut in two. No signal handler is replaced."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

from tf_ckpt_ext._src import compat

Action = Callable[[], object]
_Result = TypeVar("_Result")
_MOST_INTERRUPTS = 20  # So that work which hangs, or raises one itself, can still be stopped.


def finish(
    actions: Sequence[Callable[[], object]],
    kinds: tuple[type[BaseException], ...] = (KeyboardInterrupt, SystemExit),
) -> None:
    """Runs actions that are safe to repeat to their end, and only then passes on an interrupt."""
    interrupts: list[BaseException] = []
    done = 0
    while done < len(actions):
        try:
            for action in actions[done:]:
                action()
                done += 1
        except kinds as interrupt:
            interrupts.append(interrupt)
            if len(interrupts) > _MOST_INTERRUPTS:
                raise
    if interrupts:
        raise interrupts[0]


def finish_once(work: Callable[[], _Result]) -> _Result:
    """For work that cannot be repeated: it runs on a thread, where no signal handler does."""
    if threading.current_thread() is not threading.main_thread():
        return work()
    todo = [work]
    busy = threading.Lock()
    results: list[_Result] = []
    failures: list[BaseException] = []

    def run() -> None:
        try:
            work = todo.pop()
        except IndexError:  # An interrupt has made `start` run twice.
            return
        try:
            with compat.eager_mode():
                results.append(work())
        except BaseException as failure:
            failures.append(failure)
        finally:
            busy.release()

    def start() -> None:
        if not start_thread(threading.Thread(target=run, daemon=True)):
            run()

    busy.acquire()
    finish([start, lambda: wait_for(busy)], kinds=(BaseException,))
    if failures:
        raise failures[0]
    return results[0]


def start_thread(thread: threading.Thread) -> bool:
    """Returns False if there are no new threads, as when the interpreter is exiting."""
    being_handled = sys.exc_info()[1]
    try:
        thread.start()
    except RuntimeError as error:
        # Ctrl-C inside `start` can come out as an error of the lock on which that waits.
        if error.__context__ and error.__context__ is not being_handled:
            raise error.__context__ from None
        return False
    return True


def wait_for(busy: threading.Lock) -> None:
    """A lock stands in for `join`, which Ctrl-C can leave believing that its thread has ended."""
    with busy:
        pass
