"""Runs file work side by side: the kernels and fsync release the GIL."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def each(work: Callable[[_Item], _Result], items: Sequence[_Item], workers: int) -> list[_Result]:
    """Maps `work` over `items`. All threads have ended when it returns or raises.

    These are plain threads because executors refuse work once the interpreter starts to exit,
    which is when a last background save may run.
    """
    results: list[Any] = [None] * len(items)
    failures: list[BaseException] = []
    todo = iter(list(enumerate(items)))

    def run() -> None:
        try:
            for position, item in todo:
                if not failures:
                    results[position] = work(item)
        except BaseException as failure:
            failures.append(failure)

    helpers = []
    try:
        for _ in range(min(workers, len(items)) - 1):
            helper = threading.Thread(target=run, name="tf-ckpt-io")
            helper.start()
            helpers.append(helper)
    except RuntimeError:  # No new threads: this one does the rest.
        pass
    run()
    for helper in helpers:
        helper.join()
    if failures:
        raise failures[0]
    return results


def balance(items: Sequence[_Item], sizes: Sequence[int], parts: int) -> list[list[_Item]]:
    """Cuts `items`, in order, into at most `parts` runs of about equal size."""
    share = max(1, sum(sizes)) / parts
    runs: dict[int, list[_Item]] = {}
    done = 0
    for item, size in zip(items, sizes, strict=True):
        runs.setdefault(min(parts - 1, int((done + size / 2) / share)), []).append(item)
        done += size
    return list(runs.values())
