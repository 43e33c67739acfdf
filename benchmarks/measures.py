"""Measurements of saves and restores."""

from __future__ import annotations

import collections
import functools
import gc
import math
import mmap
import os
import pathlib
import random
import re
import time
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

import tf_ckpt_ext as tce
from benchmarks import peers
from tf_ckpt_ext._src.runtime import garbage

Samples = dict[str, list[float]]
_Peer = TypeVar("_Peer")
# How many variables, and how many float32 in each.
STATES = {
    "large": (64, 2 << 20),
    "many": (5_000, 256),
    "large x10": (640, 2 << 20),
    "many x10": (50_000, 256),
    "small": (100, 256),
    "huge": (1, 550 << 20),
}


def values(state: str, number: int) -> tf.Tensor:
    return tf.random.stateless_uniform([STATES[state][1]], [number, 0])


def make_variables(state: str) -> list[tf.Variable]:
    return [tf.Variable(values(state, n)) for n in range(STATES[state][0])]


def size_of(variables: Any) -> int:
    return sum(math.prod(v.shape) * tf.as_dtype(v.dtype).size for v in variables)


def timed(work: Callable[[], Any], size: int) -> float:
    """Milliseconds for `work`, which handles `size` bytes."""
    gc.collect()
    # Else whichever peer finds the tensors that the last one freed is spared its page faults.
    garbage.return_free_memory()
    os.sync()  # So that no peer pays for the writes that another left in the page cache.
    # A virtual machine may hand free memory to its host. Whichever peer next touches it then takes
    # several times as long, so it is fetched back first.
    np.empty(size + min(size, 1 << 30) + (256 << 20), np.uint8)[:: mmap.PAGESIZE] = 1
    start = time.perf_counter()
    work()
    return 1000 * (time.perf_counter() - start)


def timed_save(work: Callable[[], Any], size: int) -> float:
    """A virtual disk may slow down after a burst of writes, so it gets a rest first."""
    os.sync()
    time.sleep(min(2, size / (256 << 20)))
    return timed(work, size)


def checked_restore(peer: peers.Peer, digest: list[int]) -> float:
    for variable in peer.variables:
        variable.assign(tf.zeros_like(variable))
    elapsed = timed(peer.restore, size_of(peer.variables))
    assert digest_of(peer.variables) == digest, f"{type(peer).__name__} restored wrong values."
    return elapsed


def digest_of(variables: Any) -> list[int]:
    return [
        int(tf.convert_to_tensor(v)._numpy().view(np.uint32).sum(dtype=np.uint64))
        for v in variables
    ]


def repeated(folder: pathlib.Path, state: str, rounds: str, *labels: str) -> Samples:
    variables = make_variables(state)
    return in_turns({label: peers.make(label, variables, folder) for label in labels}, int(rounds))


def scaled(folder: pathlib.Path, state: str, rounds: str, label: str) -> Samples:
    """A state and a tenth of it, in one process: a machine's speed drifts."""
    variables = make_variables(state)
    parts = {"whole": variables, "tenth": variables[: len(variables) // 10]}
    contenders = {name: peers.make(label, part, folder / name) for name, part in parts.items()}
    return in_turns(contenders, int(rounds))


def shuffled(contenders: dict[str, _Peer], seed: int) -> list[tuple[str, _Peer]]:
    """So that no peer always runs in the wake of the same other one."""
    return random.Random(seed).sample(list(contenders.items()), len(contenders))


def in_turns(contenders: dict[str, peers.Peer], rounds: int) -> Samples:
    """Saves and restores by all peers in turn. The first round only warms up."""
    samples = collections.defaultdict(list)
    digests = {label: digest_of(peer.variables) for label, peer in contenders.items()}
    for number in range(rounds + 1):
        for label, peer in shuffled(contenders, number):
            samples[f"save/{label}"].append(timed_save(peer.save, size_of(peer.variables)))
            peer.wait()
            if not (isinstance(peer, peers.Floor) or peer.fsync or peer.background):
                samples[f"restore/{label}"].append(checked_restore(peer, digests[label]))
            if label == "our Checkpoint":
                verify = functools.partial(tce.verify, peer.folder)
                samples["verify"].append(timed(verify, size_of(peer.variables)))
    return {key: times[1:] for key, times in samples.items()}


def incremental(folder: pathlib.Path, rounds: str, changed: str) -> Samples:
    """Saves from the third on, with `changed` variables updated before each."""
    variables, samples = make_variables("large"), collections.defaultdict(list)
    labels = ("our Checkpoint", "our Checkpoint, incremental")
    contenders = {label: peers.make(label, variables, folder) for label in labels}
    for number in range(int(rounds) + 2):
        for variable in variables[: int(changed)]:
            variable.assign_add(tf.ones_like(variable))
        for label, peer in shuffled(contenders, number):
            before = _counter("io", "wchar")
            samples[label].append(timed_save(peer.save, size_of(variables)))
            samples[f"bytes/{label}"].append(_counter("io", "wchar") - before)
    return {key: values[2:] for key, values in samples.items()}


def first(folder: pathlib.Path, state: str, label: str, action: str) -> Samples:
    """One save or restore, the first in this process. A restore needs an earlier save's files."""
    variables = make_variables(state)
    peer = peers.make(label, variables, folder)
    if action == "save":
        elapsed = timed_save(peer.save, size_of(variables))
        peer.wait()
    else:
        peer.count = 1
        elapsed = checked_restore(peer, digest_of(variables))
    return {f"{action}/{label}": [elapsed]}


def _counter(file: str, field: str) -> int:
    return int(re.findall(rf"{field}:\s+(\d+)", pathlib.Path("/proc/self", file).read_text())[0])


_memory = functools.partial(_counter, "status")


def memory(folder: pathlib.Path, action: str) -> Samples:
    """Peak resident memory above the level before, in percent of the state."""
    variables = make_variables("large")
    state_kib = size_of(variables) / 1024
    is_background = action == "background save"
    is_restore = action.startswith("restore")
    options = ", background" * is_background + ", memory_limit" * ("memory_limit" in action)
    peer = peers.make("our Checkpoint" + options, variables, folder)
    if is_restore:
        peer.save()

    def work() -> None:
        peer.restore() if is_restore else peer.save()
        for variable in variables if is_background else ():  # Training goes on, so each is copied.
            variable.scatter_add(tf.IndexedSlices([1.0], [0]))
        peer.wait()

    return {action: [100 * peak_kib(work) / state_kib]}


def peak_kib(work: Callable[[], object]) -> int:
    garbage.return_free_memory()  # What is free already would hide what the work needs.
    before = _memory("VmRSS")
    pathlib.Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    work()
    return _memory("VmHWM") - before


def growth(folder: pathlib.Path) -> Samples:
    """Resident memory in MiB, after 100 background saves and after 1,000 more."""
    peer, levels = peers.make("our Checkpoint, background", make_variables("small"), folder), []
    for saves in (100, 1000):
        for _ in range(saves):
            peer.save()
        peer.wait()
        gc.collect()
        levels.append(_memory("VmRSS") / 1024)
    return {"levels": levels}


def training(folder: pathlib.Path, rounds: str, *labels: str) -> Samples:
    """Wall time that a checkpoint adds to three training steps and the wait for its end."""
    layers = tf.keras.layers
    tokens = tf.keras.Input([16], dtype="int32")
    x = layers.Embedding(6000, 512)(tokens)
    for _ in range(6):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(8, 64, dropout=0.1)(x, x))
        x = layers.LayerNormalization()(x + layers.Dense(512)(layers.Dense(2048, "relu")(x)))
    model, optimizer = tf.keras.Model(tokens, layers.Dense(6000)(x)), tf.keras.optimizers.Adam()
    iterator = iter(tf.data.Dataset.range(6000).shuffle(1000, seed=1).repeat().batch(16).batch(1))

    @tf.function
    def step(batch: tf.Tensor) -> None:
        with tf.GradientTape() as tape:
            loss = tf.nn.sparse_softmax_cross_entropy_with_logits(
                batch, model(batch, training=True)
            )
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)

    def loop(peer: peers.Peer | None) -> None:
        if peer:
            peer.save()
        for _ in range(3):
            step(next(iterator))
        if peer:
            peer.wait()

    loop(None)
    objects = {"model": model, "optimizer": optimizer, "iterator": iterator}
    variables = model.variables + optimizer.variables
    contenders = {label: peers.make(label, variables, folder, objects) for label in labels}
    size = size_of(variables)
    samples: Samples = {label: [] for label in labels}
    for number in range(int(rounds) + 1):
        for label, peer in shuffled(contenders, number):
            try:
                samples[label].append(
                    timed_save(lambda peer=peer: loop(peer), size) - timed(lambda: loop(None), size)
                )
            except (ValueError, AttributeError, TypeError, NotImplementedError):
                assert label.startswith("stock"), label  # Its background save fails on Keras 3.
                samples[label] = []
                del contenders[label]
    return {
        "parameters": [model.count_params()],
        **{label: times[1:] for label, times in samples.items()},
    }


def snapshot(folder: pathlib.Path, rounds: str) -> Samples:
    """One pass over 100,000 elements of 1 KiB in four shards."""
    dataset = tf.data.Dataset.range(100_000).map(lambda n: tf.fill([128], n))
    dataset.save(str(folder), shard_func=lambda row: row[0] % 4)
    samples = collections.defaultdict(list)
    for _ in range(int(rounds)):
        for label, load in (("ours", tce.load_dataset), ("stock", tf.data.Dataset.load)):

            def read(load: Any = load) -> None:
                assert sum(len(batch) for batch in load(str(folder)).batch(1000)) == 100_000

            samples[label].append(timed(read, 100_000 << 10))
    return samples
