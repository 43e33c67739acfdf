"""Measurements of pipelines that are rewritten as a function of a seed and an epoch."""

from __future__ import annotations

import collections
import functools
import itertools
import pathlib
from collections.abc import Callable, Iterable

import numpy as np
import tensorflow as tf

import tf_ckpt_ext as tce
from benchmarks.measures import Samples, peak_kib, shuffled, timed

Dataset, AUTOTUNE = tf.data.Dataset, tf.data.AUTOTUNE
_BATCH, _ROWS, _PICTURES = 32, 64_000, 3_200


def _rows(count: int = _ROWS, columns: int = 16) -> Dataset:
    rows = np.random.default_rng(0).random((count, columns), "float32")
    return Dataset.from_tensor_slices((rows, rows[:, 0]))


def _table(folder: pathlib.Path) -> Callable[[], Dataset]:
    return lambda: _rows().shuffle(10_000).batch(_BATCH).prefetch(AUTOTUNE)


def _noisy_table(folder: pathlib.Path) -> Callable[[], Dataset]:
    def add_noise(x: tf.Tensor, y: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return x + tf.random.normal([16], stddev=0.1), y

    return lambda: _rows().shuffle(10_000).map(add_noise, AUTOTUNE).batch(_BATCH).prefetch(AUTOTUNE)


def _records(folder: pathlib.Path) -> Callable[[], Dataset]:
    """Endless, and of a length that only reading tells."""
    path = str(folder / "records")
    with tf.io.TFRecordWriter(path) as writer:
        for row in np.random.default_rng(0).random((_ROWS, 16)):
            example = tf.train.Example()
            example.features.feature["x"].float_list.value.extend(row)
            writer.write(example.SerializeToString())

    def parse(record: tf.Tensor) -> tf.Tensor:
        return tf.io.parse_single_example(record, {"x": tf.io.FixedLenFeature([16], "float32")})[
            "x"
        ]

    def make() -> Dataset:
        records = tf.data.TFRecordDataset(path).shuffle(10_000).repeat()
        return records.map(parse, AUTOTUNE).batch(_BATCH).prefetch(AUTOTUNE)

    return make


def _pictures(folder: pathlib.Path) -> Callable[[], Dataset]:
    for number in range(_PICTURES):
        small = tf.random.uniform([16, 16, 3], 0, 256)
        pixels = tf.cast(tf.image.resize(small, [160, 160]), tf.uint8)
        tf.io.write_file(f"{folder}/{number}.jpg", tf.io.encode_jpeg(pixels))

    def load(path: tf.Tensor) -> tf.Tensor:
        picture = tf.cast(tf.io.decode_jpeg(tf.io.read_file(path), 3), tf.float32) / 255
        picture = tf.image.random_flip_left_right(tf.image.random_crop(picture, [128, 128, 3]))
        return tf.image.random_contrast(tf.image.random_brightness(picture, 0.1), 0.8, 1.2)

    pattern = f"{folder}/*.jpg"
    return lambda: Dataset.list_files(pattern).map(load, AUTOTUNE).batch(_BATCH).prefetch(AUTOTUNE)


def _prepared(folder: pathlib.Path, kind: str) -> tuple[Callable[[], Dataset], int]:
    """Returns the pipeline's maker, and the batches in one pass."""
    folder.mkdir(parents=True, exist_ok=True)
    rows = _PICTURES if kind == "pictures" else _ROWS
    return globals()[f"_{kind}"](folder), rows // _BATCH


def _read(data: Iterable[object], count: int) -> None:
    collections.deque(itertools.islice(data, count), 0)


def passes(folder: pathlib.Path, rounds: str, kind: str) -> Samples:
    """One pass over the source, by a ResumableDataset and by the dataset itself."""
    make, count = _prepared(folder, kind)
    samples = collections.defaultdict(list)
    peers = {"ours": tce.ResumableDataset(make()), "peer": make()}
    for number in range(int(rounds) + 1):
        for label, data in shuffled(peers, number):
            samples[label].append(timed(functools.partial(_read, data, count + 1), 0))
    return {label: times[1:] for label, times in samples.items()}


def late_resume(folder: pathlib.Path, rounds: str, kind: str) -> Samples:
    """A restore at nine tenths of the third pass and its next batch, against one pass."""
    make, count = _prepared(folder, kind)
    data, samples = tce.ResumableDataset(make()), collections.defaultdict(list)
    stream = itertools.chain.from_iterable(itertools.repeat(data))
    _read(stream, 2 * count + count * 9 // 10)
    path, expected = tce.Checkpoint(data=data).write(folder / "ckpt"), next(stream)

    def resume(dataset: Dataset) -> None:
        live = tce.ResumableDataset(dataset)
        tce.Checkpoint(data=live).read(path)
        tf.nest.map_structure(np.testing.assert_array_equal, next(iter(live)), expected)

    for _ in range(int(rounds)):
        samples["ours"].append(timed(functools.partial(resume, make()), 0))
        samples["peer"].append(timed(functools.partial(_read, make(), count), 0))
    return samples


def first_batch(folder: pathlib.Path, rounds: str, kind: str) -> Samples:
    """From the dataset to its first batch."""
    make, _ = _prepared(folder, kind)
    samples = collections.defaultdict(list)

    def begin(wrap: Callable[[Dataset], Iterable[object]], dataset: Dataset) -> None:
        next(iter(wrap(dataset)))

    for number in range(int(rounds)):
        for label, wrap in shuffled({"ours": tce.ResumableDataset, "peer": iter}, number):
            samples[label].append(timed(functools.partial(begin, wrap, make()), 0))
    return samples


def setup_memory(folder: pathlib.Path, label: str) -> Samples:
    """The extra peak until the first batch, in percent of 512 MiB of arrays."""

    def begin(rows: Dataset) -> Callable[[], object]:
        dataset = rows.shuffle(100).map(lambda x, y: x + tf.random.normal([])).batch(_BATCH)
        return lambda: next(iter(tce.ResumableDataset(dataset) if label == "ours" else dataset))

    begin(_rows(100, 1024))()
    return {"peak": [100 * peak_kib(begin(_rows(1 << 17, 1024))) / (512 << 10)]}
