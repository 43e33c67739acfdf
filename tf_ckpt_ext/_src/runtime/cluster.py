"""Several workers that run one program: the chief touches the files, and tells the others."""

from __future__ import annotations

import atexit
import collections
import contextlib
import functools
import json
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

import tensorflow as tf
from absl import logging

from tf_ckpt_ext._src import compat, errors
from tf_ckpt_ext._src.runtime import interrupts

_Result = TypeVar("_Result")
_PATIENCE_MS = 10_000  # How long the chief waits for a worker to hear one announcement.
_MOST_UNHEARD = 100
_POLL_MS = 1000  # A wait inside TensorFlow cannot be interrupted.
_REPORT_SECONDS = 10.0
_calls: collections.Counter[str] = collections.Counter()
_unheard: collections.deque[str] = collections.deque()  # The keys of announcements, oldest first.


def _tasks() -> tuple[list[tuple[str, int]], tuple[str, int]]:
    """All workers, chief first, and this one. MultiWorkerMirroredStrategy sets this up."""
    server = compat.collective_server(compat.context())
    if server is None:
        return [("", 0)], ("", 0)
    jobs = [job for job in server.cluster.job if job.name in ("chief", "worker")]
    tasks = sorted((job.name, task) for job in jobs for task in job.tasks)
    this = (server.job_name, server.task_index)
    return tasks if this in tasks else [this], this


def workers() -> int:
    return len(_tasks()[0])


def rank() -> int:
    tasks, this = _tasks()
    return tasks.index(this)


def is_chief() -> bool:
    return rank() == 0


class Decision:
    """A block in which the chief works. At its end all workers have its `result`, or its error.

    The result must fit in JSON. Every worker must make a decision on a topic equally often. Any
    thread may enter the block.
    """

    def __init__(self, topic: str) -> None:
        self.result: Any = None
        self.is_ours, self._is_shared = is_chief(), workers() > 1
        if self._is_shared:
            _calls[topic] += 1
        self._topic, self._key = topic, f"tf_ckpt_ext/{topic}/{_calls[topic]}"

    def __enter__(self) -> Decision:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: object) -> None:
        if not self.is_ours:
            self._hear()
        elif self._is_shared:
            outcome = (
                {"kind": kind.__name__, "error": str(error)} if kind else {"result": self.result}
            )
            compat.context().set_config_key_value(self._key, json.dumps(outcome))
            _unheard.append(self._key)
            _wait_until_heard(all_but=_MOST_UNHEARD)

    def _hear(self) -> None:
        outcome = json.loads(_await(self._key, self._topic))
        compat.context().set_config_key_value(f"{self._key}/heard-{_tasks()[1][1]}", "")
        if "error" in outcome:
            is_shared = outcome["kind"] == "NonFiniteError"  # All workers must roll back together.
            kind = errors.NonFiniteError if is_shared else errors.CheckpointError
            raise kind(f"The chief failed. {outcome['kind']}: {outcome['error']}")
        self.result = outcome.get("result")

    def make(self, work: Callable[[], _Result]) -> _Result:
        """The whole block, for work that is one call."""
        with self:
            if self.is_ours:
                self.result = work()
        return self.result


def _await(key: str, topic: str) -> str:
    """Waits for an announcement. A background save gives up once the program has ended."""
    start, poll = (
        time.monotonic(),
        functools.partial(compat.context().get_config_key_value, key, _POLL_MS),
    )
    next_report = _REPORT_SECONDS
    while threading.main_thread().is_alive() or time.monotonic() - start < _REPORT_SECONDS:
        # Ctrl-C while TensorFlow makes its timeout error would come out as a RuntimeError.
        with contextlib.suppress(tf.errors.DeadlineExceededError):
            return interrupts.finish_once(poll)
        if (waited := time.monotonic() - start) > next_report:
            next_report = 2 * waited
            logging.warning(
                "Waiting for the chief's %s for %.0f seconds now. Every worker must make the same "
                "calls, and save under the same name.",
                topic,
                waited,
            )
    return "{}"


@atexit.register
def _wait_until_heard(all_but: int = 0) -> None:
    """Deletes announcements as the workers hear them, and gives up if one is not heard.

    They are kept in the chief's process, which must neither fill up with them nor end before a
    worker that is behind has caught up.
    """
    try:
        while len(_unheard) > all_but:
            key = _unheard.popleft()
            for _, task in _tasks()[0][1:]:
                compat.context().get_config_key_value(f"{key}/heard-{task}", _PATIENCE_MS)
            compat.context().delete_config_key_value(key)  # With the keys below it.
    except (tf.errors.OpError, IndexError):  # The latter if another thread has just given up.
        logging.warning("A worker has ended, or does not make the same saves as the chief.")
        _unheard.clear()
