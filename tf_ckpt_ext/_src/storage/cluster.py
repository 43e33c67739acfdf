"""Several workers that run one program: the chief touches the files, and tells the others."""

from __future__ import annotations

import atexit
import collections
import contextlib
import json
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_ckpt_ext import errors
from tf_ckpt_ext._src import compat

_FAREWELL_MS = 10_000
_calls: collections.Counter[str] = collections.Counter()
_last_announced: list[str] = []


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


def is_chief() -> bool:
    tasks, this = _tasks()
    return this == tasks[0]


def by_chief(topic: str, work: Callable[[], Any]) -> Callable[[], Any]:
    """Returns what runs `work` on the chief, and gives all workers its JSON result or its error.

    Every worker must ask for a topic equally often. Any thread may run the result.
    """
    if workers() == 1:
        return work
    _calls[topic] += 1
    key = f"tf_ckpt_ext/{topic}/{_calls[topic]}"
    context = compat.context()

    def lead() -> Any:
        outcome: dict[str, Any] = {}
        try:
            outcome["result"] = work()
            return outcome["result"]
        except BaseException as error:
            outcome["error"] = f"{type(error).__name__}: {error}"
            raise
        finally:
            context.set_config_key_value(key, json.dumps(outcome))
            _last_announced[:] = [key]

    def follow() -> Any:
        outcome = json.loads(context.get_config_key_value(key))
        context.set_config_key_value(f"{key}-heard-{_tasks()[1][1]}", "")
        if "error" in outcome:
            raise errors.CheckpointError(f"The chief failed. {outcome['error']}")
        return outcome["result"]

    return lead if is_chief() else follow


@atexit.register
def _wait_until_heard() -> None:
    """The announcements are kept in the chief's process, so it must outlive the last one."""
    for key in _last_announced:
        for _, task in _tasks()[0][1:]:
            with contextlib.suppress(tf.errors.OpError):
                compat.context().get_config_key_value(f"{key}-heard-{task}", _FAREWELL_MS)
