"""Measurements of what a run pays between its saves when its steps are small."""

from __future__ import annotations

import collections
import functools
import itertools
import pathlib
import pickle
import time
from collections.abc import Callable, Iterator
from statistics import median
from typing import Any

import numpy as np
import tensorflow as tf

import tf_ckpt_ext as tce
from benchmarks.measures import Samples, peak_kib, shuffled, timed

keras, Dataset = tf.keras, tf.data.Dataset
_WAIT_SECONDS = 0.005
_ROWS = np.random.default_rng(0).random((8 * 4000, 4), "float32")


class _Waiting(keras.layers.Layer):
    """As for an accelerator, during which the host is idle."""

    def call(self, x: tf.Tensor) -> tf.Tensor:
        with tf.control_dependencies(
            [tf.numpy_function(time.sleep, [np.float64(_WAIT_SECONDS)], [])]
        ):
            return tf.identity(x)


class _SlowBatches(keras.utils.PyDataset):
    def __len__(self) -> int:
        return 200

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        time.sleep(_WAIT_SECONDS)
        return _ROWS[8 * index :][:8], _ROWS[8 * index :][:8, :1]


def _slow_generator() -> Iterator[object]:
    return map(_SlowBatches().__getitem__, itertools.cycle(range(200)))


_INPUTS: dict[str, Callable[[], dict[str, Any]]] = {
    "arrays": lambda: {"x": _ROWS, "y": _ROWS[:, :1], "batch_size": 8},
    "dataset": lambda: {"x": Dataset.from_tensor_slices((_ROWS, _ROWS[:, :1])).batch(8)},
    "PyDataset": lambda: {"x": _SlowBatches()},
    "generator": lambda: {"x": (batch for batch in _slow_generator()), "steps_per_epoch": 200},
}


def epochs(folder: pathlib.Path, rounds: str, kind: str, steps_per_execution: str) -> Samples:
    """From one epoch's start to the next, so with our save. The first of each call is left out."""
    samples = collections.defaultdict(list)
    for number in range(int(rounds)):
        ours = functools.partial(tce.fit, directory=folder / str(number))
        for label, fit in shuffled({"ours": ours, "peer": keras.Model.fit}, number):
            waits = [_Waiting()] if kind in ("PyDataset", "generator") else []
            model = keras.Sequential([keras.Input([4]), *waits, keras.layers.Dense(1)])
            model.compile("sgd", "mse", steps_per_execution=int(steps_per_execution))
            starts: list[float] = []
            clock = _Clock(starts)
            fit(model, **_INPUTS[kind](), epochs=4, verbose=0, callbacks=[clock])
            samples[label].append(1000 * median(np.diff(starts[1:])))
    return samples


class _Clock(keras.callbacks.Callback):
    def __init__(self, starts: list[float]) -> None:
        super().__init__()
        self._note = starts.append

    def on_epoch_begin(self, epoch: int, logs: object = None) -> None:
        self._note(time.perf_counter())


def _in_turns(rounds: str, **works: Callable[[], object]) -> Samples:
    samples = collections.defaultdict(list)
    for number in range(int(rounds) + 1):
        for label, work in shuffled(works, number):
            samples[label].append(timed(work, 0))
    return {label: times[1:] for label, times in samples.items()}


def iterating(folder: pathlib.Path, rounds: str) -> Samples:
    dataset = Dataset.range(20_000)
    ours, peer = (
        functools.partial(collections.deque, data, 0)
        for data in (tce.ResumableDataset(dataset), dataset)
    )
    return _in_turns(rounds, ours=ours, peer=peer)


def noisy_steps(folder: pathlib.Path, rounds: str, rows: str) -> Samples:
    """A step that draws twice. It takes many turns and four traces, which differ in speed."""
    model = keras.Sequential(
        [keras.Input([64]), *(keras.layers.Dense(192, "relu") for _ in range(3))]
    )
    optimizer, x = keras.optimizers.SGD(1e-6), tf.ones([int(rows), 64])

    def step() -> None:
        with tf.GradientTape() as tape:
            outputs = tf.nn.dropout(model(x + tf.random.normal(x.shape)), 0.1)
            loss = tf.reduce_mean(outputs**2)
        optimizer.apply(tape.gradient(loss, model.weights), model.weights)

    def repeat(compile_step: Callable[..., Callable[[], object]]) -> Callable[[], object]:
        traces = [compile_step(step) for _ in range(4)]
        return lambda: [trace() for trace in traces for _ in range(25)]

    return _in_turns(str(10 * int(rounds)), ours=repeat(tce.function), peer=repeat(tf.function))


def _transitions(count: int) -> collections.deque[tuple[object, ...]]:
    """Of 240 bytes each."""
    rng = np.random.default_rng(0)
    frames = (rng.random(27, "float32") for _ in itertools.count())
    rows = ((next(frames), n % 4, rng.random(), next(frames), n % 9 == 0) for n in range(count))
    return collections.deque(rows, count)


def replay_buffer(folder: pathlib.Path, rounds: str) -> Samples:
    """A durable save, and a restore into an empty buffer as in a new process."""
    buffer = _transitions(20_000)

    def ours() -> None:
        path = tce.Checkpoint(state=tce.State(buffer=buffer)).write(folder / "m")
        state = tce.State(buffer=collections.deque(maxlen=len(buffer)))
        tce.Checkpoint(state=state).read(path)
        assert np.array_equal(state.buffer[-1][3], buffer[-1][3])

    return _in_turns(rounds, ours=ours, peer=lambda: pickle.loads(pickle.dumps(buffer)))


def replay_memory(folder: pathlib.Path) -> Samples:
    """The extra peak of a save, as a multiple of the transitions' size."""
    tce.Checkpoint(state=tce.State(buffer=_transitions(100))).write(folder / "m")
    checkpoint = tce.Checkpoint(state=tce.State(buffer=_transitions(100_000)))
    return {"peak": [1024 * peak_kib(lambda: checkpoint.write(folder / "m")) / 24e6]}
