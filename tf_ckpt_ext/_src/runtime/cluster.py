"""Several workers that run one program: the chief touches the files, and tells the others."""

from __future__ import annotations

import atexit
import collections
import contextlib
import itertools
import json
import math
import secrets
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
_BATCH = 25  # Frequent announcements are confirmed and deleted this many at a time.
_POLL_MS = 1000  # A wait inside TensorFlow cannot be interrupted.
_REPORT_SECONDS = 10.0
_CHIEFS_REPORT_SECONDS = 4.0  # It waits only for the others to arrive, and they wait for its work.
_OUTCOME = "_tf_ckpt_outcome"  # The attribute of an error that another worker has sent.
_PREEMPTION_NOTICE = "TF_DEFAULT_PREEMPTION_NOTICE_KEY"
_SAME_CALLS = "Every worker must make the same calls, and save under the same name."
_CHIEF_ALONE = (
    f"{_SAME_CALLS} A likely cause is `if is_chief: manager.save()`: call save on all workers, "
    "and only the chief will write."
)
# Every worker raises these as what they are, so that all take the same `except` branch.
_SHARED_ERRORS = (*errors.CheckpointError.__subclasses__(), ValueError)
_calls: collections.Counter[str] = collections.Counter()
_unheard: collections.deque[str] = collections.deque()  # The keys of announcements, oldest first.


def _tasks() -> tuple[list[tuple[str, int]], tuple[str, int]]:
    """Returns all workers, chief first, and this one. MultiWorkerMirroredStrategy sets this up."""
    server = compat.collective_server(compat.context())
    if server is None:
        return [("", 0)], ("", 0)
    tasks = []
    for job in server.cluster.job:
        if job.name in ("chief", "worker"):
            tasks += [(job.name, task) for task in job.tasks]
    this = (server.job_name, server.task_index)
    if this not in tasks:  # An evaluator, say, which works on its own.
        return [this], this
    return sorted(tasks), this


def workers() -> int:
    return len(_tasks()[0])


def rank() -> int:
    tasks, this = _tasks()
    return tasks.index(this)


def is_chief() -> bool:
    return rank() == 0


def is_worker() -> bool:
    """Returns False for a process on its own, such as an evaluator."""
    return _tasks()[1][0] in ("chief", "worker")


class Decision:
    """A block in which the chief works. At its end all workers have its `result`, or its error.

    The result must fit in JSON. Every worker must make a decision on a topic equally often. Any
    thread may enter the block.
    """

    def __init__(self, topic: str, *, is_frequent: bool = False) -> None:
        self.result: Any = None
        self._rank = rank()
        self.count = workers()
        self.is_ours = self._rank == 0
        if self.count > 1:
            _calls[topic] += 1
        self._topic = topic
        self._number = _calls[topic]
        self._is_frequent = is_frequent
        self._key = self._key_of(self._number)

    def _key_of(self, number: int) -> str:
        if self._is_frequent:
            return f"tf_ckpt_ext/{self._topic}/batch-{number // _BATCH}/{number}"
        return f"tf_ckpt_ext/{self._topic}/{number}"

    def overrule(self, result: object) -> None:
        """Lets any worker settle the first of the topic's decisions that the chief has not made."""
        if self.is_ours:
            return
        for number in itertools.count(self._number):
            with contextlib.suppress(tf.errors.AlreadyExistsError):
                return _put(self._key_of(number), {"result": result, "is_overruled": True})
            if "is_overruled" in _get(self._key_of(number)):
                return

    def __enter__(self) -> Decision:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: object) -> None:
        if not self.is_ours:
            outcome = self._quick_look() or _await(self._key, f"the chief's {self._topic}") or {}
            _put(f"{self._key}/heard-{self._rank}", {})
            self.result = _result_of(outcome)
        elif self.count > 1:
            try:
                _put(self._key, _outcome(self.result, error))
            except tf.errors.AlreadyExistsError:  # A worker has overruled it.
                self.result = _result_of(_get(self._key))
            _unheard.append(self._key)
            _wait_until_heard(all_but=_MOST_UNHEARD)

    def _quick_look(self) -> dict[str, Any] | None:
        """Spares a frequent decision the thread that a long wait needs."""
        if self._is_frequent:
            with contextlib.suppress(tf.errors.DeadlineExceededError):
                return _get(self._key, _POLL_MS)
        return None

    def make(self, work: Callable[[], _Result]) -> _Result:
        """The whole block, for work that is one call."""
        with self:
            if self.is_ours:
                self.result = work()
        return self.result

    def make_from_all(
        self,
        work: Callable[[], Any],
        conclude: Callable[[list[Any]], _Result],
        patience: float = math.inf,
    ) -> _Result:
        """Every worker works, and the chief concludes from their results. Any error is all's.

        So it is if the chief has waited for a worker for `patience` seconds.
        """
        if not self.is_ours:
            key = f"{self._key}/from-{self._rank}"
            with self:  # Its end raises what the chief announces, with this error as the context.
                try:
                    _put(key, _outcome(work(), None))
                except Exception as error:
                    _put(key, _outcome(None, error))
                    raise
            return self.result
        with self:
            results = [work()]
            for number in range(1, self.count):
                whose = f"worker {number}'s {self._topic}"
                if (outcome := _await(f"{self._key}/from-{number}", whose, patience)) is None:
                    raise errors.CheckpointError(f"Gave up waiting for {whose}. {_CHIEF_ALONE}")
                compat.context().delete_config_key_value(f"{self._key}/from-{number}")
                results.append(_result_of(outcome))
            self.result = conclude(results)
        return self.result


def common_seed() -> int:
    """Returns a random number. On several workers it is one for the job, and nobody waits."""
    seed = secrets.randbits(60)
    if workers() == 1:
        return seed
    with contextlib.suppress(tf.errors.AlreadyExistsError):
        _put("tf_ckpt_ext/common seed", {"seed": seed})
    return _get("tf_ckpt_ext/common seed")["seed"]


def take_preemption_notice() -> bool:
    """On the chief: whether TensorFlow's coordination service has swallowed a worker's SIGTERM."""
    if workers() == 1 or not is_chief():
        return False
    try:
        compat.context().get_config_key_value(_PREEMPTION_NOTICE, 5)
    except tf.errors.DeadlineExceededError:
        return False
    compat.context().delete_config_key_value(_PREEMPTION_NOTICE)
    return True


def gather(topic: str, work: Callable[[], _Result]) -> list[_Result]:
    """Gives every worker the results of all. If `work` raises on one, it does on all."""
    return Decision(topic).make_from_all(work, list)


def on_all(topic: str, work: Callable[[], _Result]) -> _Result:
    """As `gather`, but each worker keeps its result, which may be anything."""
    results: list[_Result] = []
    gather(topic, lambda: results.append(work()))
    return results[0]


def _put(key: str, message: dict[str, Any]) -> None:
    compat.context().set_config_key_value(key, json.dumps(message))


def _get(key: str, milliseconds: int = 0) -> dict[str, Any]:
    """Waits for the message. With 0, for as long as that takes."""
    return json.loads(compat.context().get_config_key_value(key, milliseconds))


def _outcome(result: object, error: BaseException | None) -> dict[str, Any]:
    """Returns the message that tells the other workers of a result, or of an error."""
    if error is None:
        return {"result": result}
    if hasattr(error, _OUTCOME):  # It is another worker's, and is passed on as it came.
        return getattr(error, _OUTCOME)
    kinds = [kind.__name__ for kind in _SHARED_ERRORS if isinstance(error, kind)]
    who = "The chief"
    if not is_chief():
        who = f"Worker {rank()}"
    if kinds and isinstance(error, errors.CheckpointError):
        return {"kinds": kinds, "error": f"{who} failed. {error}"}
    return {"kinds": kinds, "error": f"{who} failed. {type(error).__name__}: {error}"}


def _result_of(outcome: dict[str, Any]) -> Any:
    if "error" not in outcome:
        return outcome.get("result")
    kinds = [kind for kind in _SHARED_ERRORS if kind.__name__ in outcome["kinds"]]
    ours = next((k for k in kinds if issubclass(k, errors.CheckpointError)), errors.CheckpointError)
    error = ours(outcome["error"])._with_tf_types(*kinds)
    setattr(error, _OUTCOME, outcome)
    raise error


def _await(key: str, what: str, patience: float = math.inf) -> dict[str, Any] | None:
    """Waits for a message. A background save gives up once the program has ended."""
    start = time.monotonic()
    waited = 0.0
    next_report = _REPORT_SECONDS
    advice = _SAME_CALLS
    if is_chief():
        next_report = _CHIEFS_REPORT_SECONDS
        advice = _CHIEF_ALONE
    while waited < (patience if threading.main_thread().is_alive() else _REPORT_SECONDS):
        # Ctrl-C while TensorFlow makes its timeout error would come out as a RuntimeError.
        with contextlib.suppress(tf.errors.DeadlineExceededError):
            return interrupts.finish_once(lambda: _get(key, _POLL_MS))
        if (waited := time.monotonic() - start) > next_report:
            next_report = 2 * waited
            logging.warning("Waiting for %s for %.0f seconds now. %s", what, waited, advice)
    return None


@atexit.register
def _wait_until_heard(all_but: int = 0) -> None:
    """Deletes announcements as the workers hear them, and gives up if one is not heard.

    They are kept in the chief's process, which must neither fill up with them nor end before a
    worker that is behind has caught up.
    """
    try:
        while len(_unheard) > all_but:
            key = _unheard.popleft()
            batch, _, number = key.rpartition("/")
            is_batched = bool(all_but) and batch.rpartition("/")[2].startswith("batch-")
            if is_batched and (int(number) + 1) % _BATCH:
                continue
            for worker in range(1, workers()):
                _get(f"{key}/heard-{worker}", _PATIENCE_MS)
            compat.context().delete_config_key_value(batch if is_batched else key)  # And all below.
    except IndexError:  # Another thread has taken the last.
        pass
    except tf.errors.OpError:
        logging.warning("A worker has ended, or does not make the same saves as the chief.")
        _unheard.clear()
