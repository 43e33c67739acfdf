"""Runs file work side by side: the kernels and fsync release the GIL."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

from tf_ckpt_ext._src.runtime import interrupts

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def each(work: Callable[[_Item], _Result], items: Sequence[_Item], workers: int) -> list[_Result]:
    """Maps `work` over `items`. All work has ended when it returns or raises.

    These are plain threads because executors refuse work once the interpreter starts to exit,
    which is when a last background save may run.
    """
    results: dict[int, _Result] = {}
    failures: list[BaseException] = []
    todo = iter(list(enumerate(items)))

    def run(busy: threading.Lock) -> None:
        with busy:
            try:
                for position, item in todo:
                    if not failures:
                        results[position] = work(item)
            except BaseException as failure:
                failures.append(failure)

    helpers = [threading.Lock() for _ in range(min(workers, len(items)) - 1)]
    try:
        for busy in helpers:  # This thread does the work of any that cannot start.
            interrupts.start_thread(threading.Thread(target=run, args=[busy], name="tf-ckpt-io"))
    except KeyboardInterrupt as interrupt:
        failures.append(interrupt)
    run(threading.Lock())
    interrupts.finish([functools.partial(interrupts.wait_for, busy) for busy in helpers])
    if failures:
        raise failures[0]
    return [results[position] for position in range(len(items))]


def side_by_side(jobs: Sequence[Callable[[], object]]) -> None:
    """Runs each job on a thread of its own."""
    each(lambda job: job(), jobs, len(jobs))


def batches(items: Sequence[_Item], sizes: Sequence[int], limit: int) -> list[list[_Item]]:
    """Cuts `items`, in order, into runs of at most `limit`. A larger item is a run of its own."""
    runs: list[list[_Item]] = []
    room = 0
    for item, size in zip(items, sizes, strict=True):
        if not runs or size > room:
            runs.append([])
            room = limit
        runs[-1].append(item)
        room -= size
    return runs


def balance(items: Sequence[_Item], sizes: Sequence[int], parts: int) -> list[list[_Item]]:
    """Cuts `items`, in order, into at most `parts` runs of about equal size."""
    share = max(1, sum(sizes)) / parts
    runs: dict[int, list[_Item]] = {}
    done = 0
    for item, size in zip(items, sizes, strict=True):
        runs.setdefault(min(parts - 1, int((done + size / 2) / share)), []).append(item)
        done += size
    return list(runs.values())
