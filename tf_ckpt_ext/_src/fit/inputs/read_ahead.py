"""Loads the next batch while a step runs, where that cannot change what the run computes."""

from __future__ import annotations

import concurrent.futures
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.values import generators

_States = dict[object, Any]  # By generator.
_WORTH_A_THREAD = 0.001  # Seconds.
_MOST_DOUBTS = 5  # A step draws seeds while it is traced, so one doubt is not final.


class ReadAhead:
    """It first watches a step, and the first load of each epoch.

    Neither may draw a random number, and the load may run no op, as one does that reads the model.
    """

    def __init__(self, drawn_from: Sequence[object]) -> None:
        self._generators = drawn_from
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "tf-ckpt-read-ahead")
        self._loading: concurrent.futures.Future[object] | None = None
        self._before: _States | None = None  # The generators' states before the watched load.
        self._after: _States = {}  # What a load ahead has left, if it has drawn after all.
        self._is_slow = False
        self._is_step_pure = False
        self._doubts = 0

    def take(self, load: Callable[[], object]) -> object:
        loading = self._loading
        self._loading = None
        if loading:
            self._set_states(self._after)
            self._after = {}
            return loading.result()
        self._before = None
        if not self._is_slow or self._doubts >= _MOST_DOUBTS:
            start = time.perf_counter()
            batch = load()
            self._is_slow = time.perf_counter() - start > _WORTH_A_THREAD
            return batch
        before = self._states()
        count = _tensor_count()
        batch = load()
        if _tensor_count() == count + 1 and _are_equal(self._states(), before):
            self._before = before
        else:
            self._doubts += 1
        return batch

    def start(self, load: Callable[[], object]) -> None:
        """Before a step. `take` must be given the same `load`."""
        if self._before is not None and self._is_step_pure:
            self._loading = self._thread.submit(load)

    def settle(self) -> None:
        """After the step, and so before any save, which must not see a draw for the next batch."""
        if self._before is None:
            return
        self._wait()
        states = self._states()
        self._is_step_pure = _are_equal(states, self._before)
        if not self._is_step_pure:
            if self._loading:
                self._set_states(self._before)
                self._after = states
            self._before = None
            self._doubts += 1

    def close(self) -> None:
        self._wait()
        self._loading = None
        self._before = None

    def _wait(self) -> None:
        if self._loading:
            concurrent.futures.wait([self._loading])

    def _states(self) -> _States:
        return {generator: generators.state_of(generator) for generator in self._generators}

    def _set_states(self, states: _States) -> None:
        for generator, state in states.items():
            generators.set_state(generator, state)


def _tensor_count() -> int:
    """Of the eager tensors that have been made so far, with one for this."""
    return compat.creation_order(tf.constant(np.int32(0)))


def _are_equal(first: Any, second: Any) -> bool:
    if isinstance(first, dict):
        return all(_are_equal(first[key], second[key]) for key in first)
    if isinstance(first, np.ndarray):
        return np.array_equal(first, second)
    return first == second
