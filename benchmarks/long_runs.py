"""Measurements of costs that must not grow with a run, and of what our records and `fit` add."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import pathlib
import shutil
import time
from unittest import mock

import numpy as np
import tensorflow as tf

import tf_ckpt_ext as tce
from benchmarks.measures import Samples, make_variables, shuffled, timed
from tf_ckpt_ext._src.cli import runs
from tf_ckpt_ext._src.fit.inputs import arrays
from tf_ckpt_ext._src.manager import resume_check
from tf_ckpt_ext._src.objects import identity

layers, Dataset = tf.keras.layers, tf.data.Dataset


def _random_layer() -> tce.ResumableDataset:
    noise = layers.GaussianNoise(1.0, seed=1)
    images = Dataset.from_tensors(tf.zeros([64, 64])).repeat(200)
    return tce.ResumableDataset(images.map(lambda image: noise(image, training=True)))


def _function_of_the_epoch() -> tce.ResumableDataset:
    spec = tf.TensorSpec([], tf.int64)
    return tce.ResumableDataset(
        lambda epoch: Dataset.from_generator(
            lambda: range(epoch, epoch + 200), output_signature=spec
        )
    )


def _function_of_the_start() -> tce.ResumableDataset:
    return tce.ResumableDataset(lambda epoch, start: Dataset.range(start, 2_000_000))


def resuming(folder: pathlib.Path, rounds: str, form: str) -> Samples:
    """A restore and the first element after it, early in a run and late."""
    make = globals()[f"_{form}"]
    data, count = make(), 0
    stream = itertools.chain.from_iterable(itertools.repeat(data))
    places = [100, 1_000_000] if make is _function_of_the_start else [300, 10_100]
    expected, samples = {}, collections.defaultdict(list)
    for when, place in zip(("early", "late"), places, strict=True):
        collections.deque(itertools.islice(stream, place - count), 0)
        tce.Checkpoint(data=data).write(folder / when)
        expected[when], count = next(stream), place + 1

    def resume(live: tce.ResumableDataset, when: str) -> None:
        tce.Checkpoint(data=live).read(folder / when)
        assert np.array_equal(next(iter(live)), expected[when])

    for _, when in itertools.product(range(int(rounds)), expected):
        samples[when].append(timed(functools.partial(resume, make(), when), 0))
    return samples


def directories(folder: pathlib.Path, rounds: str) -> Samples:
    """Opening a manager with `best_metric`, and `tf-ckpt ls`, by the number of checkpoints."""
    checkpoint, samples = tce.Checkpoint(v=tf.Variable(1.0)), collections.defaultdict(list)
    tce.CheckpointManager(checkpoint, folder, 1, best_metric="loss").save(metrics={"loss": 1})

    def open_manager(run: pathlib.Path) -> None:
        assert tce.CheckpointManager(checkpoint, run, None, best_metric="loss").best_checkpoint

    for count in (1_000, 10_000):
        (run := folder / str(count)).mkdir()
        for file, number in itertools.product(folder.glob("ckpt-1.*"), range(count)):
            shutil.copy(file, run / f"ckpt-{number}{file.suffix}")
        listed = (f'all_model_checkpoint_paths: "ckpt-{number}"\n' for number in range(count))
        latest = f'model_checkpoint_path: "ckpt-{count - 1}"\n'
        (run / "checkpoint").write_text(latest + "".join(listed))
    for _, count in itertools.product(range(int(rounds)), (1_000, 10_000)):
        for name, work in [("open", open_manager), ("ls", runs.checkpoints)]:
            run = str(folder / str(count))
            samples[f"{name}/{count}"].append(timed(functools.partial(work, run), 0))
    return samples


def recording(folder: pathlib.Path, rounds: str, kind: str) -> Samples:
    """Repeated saves, with the record of identity and with an empty one."""
    if kind == "variables":
        objects = {"variables": make_variables("many")}
    else:
        words = layers.StringLookup(vocabulary=[f"word{n}" for n in range(1_000_000)])
        objects = {"model": tf.keras.Sequential([words, layers.Embedding(1_000_001, 32)])}
        objects["model"](tf.constant(["word1"]))
    empty, samples = identity.identify_objects([]), collections.defaultdict(list)
    managers = {
        label: tce.CheckpointManager(tce.Checkpoint(**objects), folder / label, 1)
        for label in ("with", "without")
    }
    for number in range(int(rounds) + 1):
        for label, manager in shuffled(managers, number):
            no_record = mock.patch.object(identity, "identify_objects", lambda *_, **__: empty)
            with no_record if label == "without" else contextlib.nullcontext():
                samples[label].append(timed(manager.save, 128 << 20))
    return {label: times[1:] for label, times in samples.items()}


def checking(folder: pathlib.Path, rounds: str, count: str, latency: str) -> Samples:
    """100 steps of 20 ms and their one save, with the check of a resume and without.

    Each write of the check's file is held up by `latency` seconds, as in a remote directory.
    """
    weights = [tf.Variable(tf.zeros([256])) for _ in range(int(count))]
    step, samples = tf.Variable(0), collections.defaultdict(list)
    write = tf.io.gfile.GFile.write

    def slow_write(file: tf.io.gfile.GFile, content: str) -> None:
        time.sleep(float(latency) * file.name.endswith(resume_check.FILE))
        write(file, content)

    @tf.function  # Eagerly, 250 updates can take longer than the whole step is to last.
    def update() -> None:
        for weight in weights[::20]:
            weight.assign_add(tf.ones([256]))
        step.assign_add(1)

    def train(manager: tce.CheckpointManager) -> None:
        for _ in range(100):
            end = time.perf_counter() + 0.02
            update()
            time.sleep(max(0, end - time.perf_counter()))
            manager.save()

    checkpoint, options = tce.Checkpoint(weights=weights), {"step_counter": step}
    with mock.patch.object(tf.io.gfile.GFile, "write", slow_write):
        for number in range(int(rounds)):
            for label, is_on in shuffled({"with": True, "without": False}, number):
                manager = tce.CheckpointManager(
                    checkpoint,
                    folder / label,
                    1,
                    **options,
                    checkpoint_interval=100,
                    check_resume=is_on,
                )
                train(manager)
                samples[label].append(timed(functools.partial(train, manager), 0))
    return samples


def digesting(folder: pathlib.Path, rounds: str) -> Samples:
    """The digest of 512 MiB of arrays, and an epoch on them of the cheapest model."""
    x = np.random.default_rng(0).random((1 << 17, 1024), "float32")
    model, samples = tf.keras.Sequential([layers.Dense(1)]), collections.defaultdict(list)
    model.compile("sgd", "mse")
    rows = arrays.Rows((x, x[:, 0]), len(x))
    epoch = functools.partial(model.fit, x, x[:, 0], batch_size=1024, verbose=0)
    for number in range(int(rounds) + 1):
        for label, work in shuffled({"digest": rows.digest, "epoch": epoch}, number):
            samples[label].append(timed(work, 0))
    return {label: times[1:] for label, times in samples.items()}
