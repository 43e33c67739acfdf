"""Pipelines of all kinds, and Grain's test of resumption: save everywhere, compare the rest.

`python -m tests.pipelines` compares them with `tf.train`, as docs/data.md reports.
"""

import functools
import gzip
import itertools
import multiprocessing
import pathlib
import tempfile
import zlib

import numpy as np
import tensorflow as tf

import tf_ckpt_ext as tce

D = tf.data.Dataset
AUTO = tf.data.AUTOTUNE
EPOCHS = 4


def make_files(folder):
    for part in range(2):
        for compression in ("", "GZIP", "ZLIB"):
            with tf.io.TFRecordWriter(f"{folder}/{part}.rec{compression}", compression) as writer:
                for n in range(3):
                    writer.write(b"%d-%d" % (part, n))
        (folder / f"{part}.csv").write_text("".join(f"{part},{n}\n" for n in range(3)))
        # With a header, a footer, quotes and gaps. Each line has 12 bytes.
        rows = "".join(f'{part}{n};"a,";{"N/A" if n else 7.5}\n' for n in range(3))
        table = f"id;text;val\n{rows}".encode()
        for name, data in (
            ("", table),
            ("GZIP", gzip.compress(table)),
            ("ZLIB", zlib.compress(table)),
        ):
            (folder / f"{part}.table{name}").write_bytes(data)
    tce.save_dataset(D.range(6), folder / "ours", "GZIP", lambda x: x % 2)
    D.range(6).save(str(folder / "stock"))


def numbers(stop=6):
    return D.range(stop)


def shuffled(stop=6, seed=1, **options):
    return D.range(stop).shuffle(4, seed=seed, **options)


def floats():
    return shuffled().map(lambda x: tf.fill([4], tf.cast(x + 1, tf.float32)))


def ragged():
    return shuffled().map(lambda x: tf.range(x + 1))


def records(folder, compression="", **options):
    return tf.data.TFRecordDataset(
        [f"{folder}/{n}.rec{compression}" for n in range(2)], compression, **options
    )


def tables(folder, compression=""):
    return [f"{folder}/{n}.table{compression}" for n in range(2)]


def csv(folder, compression="", defaults=(0, "", -1.0), **options):
    options = {"header": True, "field_delim": ";", "na_value": "N/A", **options}
    paths = tables(folder, compression)
    return tf.data.experimental.CsvDataset(paths, list(defaults), compression, **options)


def made_csv(folder, **options):
    options = {"field_delim": ";", "na_value": "N/A", "shuffle_seed": 1, **options}
    return tf.data.experimental.make_csv_dataset(tables(folder), 2, num_epochs=1, **options)


def lines(folder, compression="", **options):
    return tf.data.TextLineDataset(tables(folder, compression), compression, **options)


def fixed(folder, compression="", **options):
    return tf.data.FixedLengthRecordDataset(
        tables(folder, compression), 12, 12, 12, compression_type=compression, **options
    )


def generated(make):
    return D.from_generator(make, output_signature=tf.TensorSpec([], tf.int64))


def stateful_generator():
    rng = np.random.default_rng(1)
    return generated(lambda: iter(rng.integers(0, 999, 5)))


def with_generator():
    generator = tf.random.Generator.from_seed(1)
    return numbers().map(lambda _: generator.normal([])).prefetch(3)


def in_turn(*datasets):
    return lambda epoch: datasets[epoch % len(datasets)]


def with_table():
    pairs = tf.lookup.KeyValueTensorInitializer(tf.range(6, dtype=tf.int64), list("abcdef"))
    return shuffled().map(tf.lookup.StaticHashTable(pairs, "?").lookup)


def with_variable():
    scale = tf.Variable(3, dtype=tf.int64)
    return shuffled().map(lambda x: x * scale)


def with_keras_layer():
    layer = tf.keras.layers.Dropout(0.5, seed=1)
    return floats().map(lambda x: layer(x, training=True)).prefetch(2)


def captured():
    inner = shuffled(3)
    return numbers(2).flat_map(lambda _: inner)


def keras_layer_then_shuffles():
    layer = tf.keras.layers.Dropout(0.5, seed=1)
    return floats().map(lambda x: layer(x, training=True)).shuffle(3, seed=2).batch(2).prefetch(2)


def per_epoch_with_shared_state():
    layer, rows = tf.keras.layers.Dropout(0.5, seed=1), floats()
    return lambda epoch: rows.map(lambda x: layer(x, training=True)).prefetch(2)


def per_epoch_with_one_shuffle():
    dataset = shuffled().batch(2)
    return lambda epoch: dataset


def from_start(epoch, start):
    return D.from_tensor_slices(np.random.default_rng(epoch).permutation(7)[start:])


def parallel_augmentation(epoch):
    seeds = D.random(seed=epoch).batch(2)
    noisy = D.zip(numbers(4), seeds).map(lambda _, s: tf.random.stateless_normal([], s), AUTO)
    return noisy.batch(2)


def global_shuffle(dataset):
    from tensorflow.python.data.experimental.ops import global_shuffle_op

    return global_shuffle_op._global_shuffle(dataset)


def noise(_=None):
    return tf.random.uniform([])


def unseeded():
    return D.range(6).shuffle(6)


def augmented():
    def augment(image):
        image = tf.image.random_flip_left_right(tf.image.random_crop(image, [3, 3, 3]))
        image = tf.image.random_hue(tf.image.random_brightness(image, 0.2), 0.1)
        box = tf.image.sample_distorted_bounding_box([9, 9, 3], [[[0.0, 0.0, 1.0, 1.0]]])
        return tf.reduce_sum(image, [0, 2]), box.size

    images = np.random.default_rng(0).random((5, 4, 4, 3), "float32")
    return D.from_tensor_slices(images).shuffle(5).map(augment, AUTO).batch(2).prefetch(AUTO)


def every_op(x):
    return (
        tf.random.truncated_normal([]),
        tf.random.uniform([], 0, 99, tf.int32),
        tf.random.categorical([[0.0, 0.0, 0.0]], 4),
        tf.random.shuffle(tf.range(5)),
        tf.random.gamma([1], [1.0, 2.0]),
        tf.random.poisson([2], [9.0]),
    )


def control_flow(x):
    total = tf.cond(noise() > 0.3, noise, lambda: 0.0)
    total += tf.switch_case(tf.cast(x % 2, tf.int32), [noise, tf.function(noise)])
    return tf.while_loop(lambda n, _: n < 2, lambda n, s: (n + 1, s + noise()), (0, total))[1]


def keras_augmentation():
    layers = tf.keras.layers
    augment = tf.keras.Sequential([layers.RandomRotation(0.2), layers.GaussianNoise(1.0)])
    images = D.from_tensor_slices(tf.reshape(tf.range(45.0), [5, 3, 3, 1])).batch(2)
    return images.map(lambda x: augment(x, training=True)[:, 0, 0], AUTO)


def any_generator():
    generator = tf.random.Generator.from_non_deterministic_state()
    return numbers().map(lambda _: generator.normal([]), AUTO)


def captured_without_seed():
    inner = D.range(3).shuffle(3)
    return numbers(2).flat_map(lambda _: inner)


def shared_without_seed():
    layer, rows = tf.keras.layers.GaussianNoise(1.0), unseeded().cache().shuffle(6)
    return lambda epoch: rows.map(lambda x: layer(tf.cast([x], "float32"), training=True), AUTO)


def counting_in_a_variable():
    count = tf.Variable(0, dtype=tf.int64)
    return shuffled().map(lambda x: x + count.assign_add(10))


UNSEEDED = {
    "no_seed": lambda f: unseeded().batch(2),
    "no_seed_fixed": lambda f: D.range(6).shuffle(6, reshuffle_each_iteration=False),
    "no_seed_twice": lambda f: D.zip(*[unseeded()] * 2),
    "no_seed_endless": lambda f: unseeded().repeat().map(noise, AUTO).batch(4).take(4),
    "no_seed_records": lambda f: records(f).shuffle(4).repeat().batch(4).take(5),
    "no_seed_uneven_passes": lambda f: (
        unseeded().filter(lambda _: noise() < 0.6).repeat().batch(2).take(7)
    ),
    "no_seed_repeat_shuffle": lambda f: numbers(3).repeat(2).shuffle(4),
    "no_seed_list_files": lambda f: D.list_files(f"{f}/*.csv").interleave(
        tf.data.TextLineDataset, num_parallel_calls=AUTO
    ),
    "no_seed_csv": lambda f: made_csv(f, shuffle_seed=None),
    "no_seed_sample": lambda f: D.sample_from_datasets([unseeded().take(2), numbers(3)]),
    "no_seed_augmented": lambda f: augmented(),
    "no_seed_every_op": lambda f: numbers(3).map(every_op, 2),
    "no_seed_control_flow": lambda f: numbers(4).map(control_flow, AUTO),
    "no_seed_keras": lambda f: keras_augmentation(),
    "no_seed_generator": lambda f: any_generator(),
    "no_seed_cache": lambda f: unseeded().map(noise).cache().shuffle(3).repeat(2).batch(3),
    "no_seed_scan": lambda f: numbers(4).scan(0.0, lambda s, _: (s + noise(), s)),
    "no_seed_inner": lambda f: numbers(2).interleave(
        lambda n: D.range(2 + n).shuffle(3).map(noise).repeat(2)
    ),
    "no_seed_captured": lambda f: captured_without_seed(),
    "no_seed_python": lambda f: unseeded().map(
        lambda x: (tf.py_function(tf.negative, [x], tf.int64), noise()), AUTO
    ),
    "no_seed_global_shuffle": lambda f: numbers().map(noise).apply(global_shuffle),
    "no_seed_on_a_device": lambda f: unseeded().apply(
        tf.data.experimental.prefetch_to_device("/cpu:0")
    ),
    "no_seed_function": lambda f: shared_without_seed(),
}
GROUPS = {
    "Sources and files": {
        "range": lambda f: numbers(),
        "slices": lambda f: D.from_tensor_slices({"a": [1, 2, 3], "b": ["x", "y", "z"]}),
        "tfrecord": records,
        "tfrecord_gzip": lambda f: records(f, "GZIP").shuffle(3, seed=1),
        "tfrecord_zlib": lambda f: records(f, "ZLIB").batch(4),
        "text": lambda f: tf.data.TextLineDataset([f"{f}/0.csv", f"{f}/1.csv"]),
        "csv": lambda f: tf.data.experimental.CsvDataset([f"{f}/0.csv", f"{f}/1.csv"], [0, 0]),
        "fixed_length": lambda f: tf.data.FixedLengthRecordDataset(f"{f}/0.csv", 4),
        "list_files": lambda f: D.list_files(f"{f}/*.csv", seed=1).flat_map(
            tf.data.TextLineDataset
        ),
        "our_snapshot": lambda f: tce.load_dataset(f / "ours").shuffle(3, seed=1),
        "stock_snapshot": lambda f: tce.load_dataset(f / "stock"),
        "empty": lambda f: numbers(0),
    },
    "Readers' options, and files longer than their buffers": {
        "tfrecord_buffer": lambda f: records(f, buffer_size=8),
        "tfrecord_parallel": lambda f: records(f, "GZIP", buffer_size=8, num_parallel_reads=2),
        "text_buffer": lambda f: lines(f, buffer_size=5),
        "text_gzip": lambda f: lines(f, "GZIP", buffer_size=5),
        "text_zlib_parallel": lambda f: lines(f, "ZLIB", buffer_size=5, num_parallel_reads=2),
        "fixed_length_buffer": lambda f: fixed(f, buffer_size=5),
        "fixed_length_gzip": lambda f: fixed(f, "GZIP", buffer_size=5),
        "fixed_length_zlib_parallel": lambda f: fixed(f, "ZLIB", num_parallel_reads=2),
        "csv_header": csv,
        "csv_header_buffer": lambda f: csv(f, buffer_size=16),
        "csv_header_gzip": lambda f: csv(f, "GZIP", [0], buffer_size=7, select_cols=[0]),
        "csv_buffer": lambda f: csv(f, "", [""] * 3, header=False, buffer_size=7),
        "csv_zlib_no_quotes": lambda f: csv(
            f, "ZLIB", [""], header=False, buffer_size=7, use_quote_delim=False, select_cols=[1]
        ),
        "make_csv_dataset": lambda f: made_csv(f, label_name="val"),
        "make_csv_dataset_parallel": lambda f: made_csv(f, shuffle=False, num_parallel_reads=2),
    },
    "Batching, structure and selection": {
        "batch": lambda f: numbers(7).batch(2, drop_remainder=True),
        "padded_batch": lambda f: ragged().padded_batch(4),
        "ragged_batch": lambda f: ragged().ragged_batch(2).prefetch(1),
        "sparse": lambda f: ragged().map(tf.sparse.from_dense).prefetch(1),
        "sparse_batch": lambda f: ragged().sparse_batch(2, [6]),
        "bucketing": lambda f: ragged().bucket_by_sequence_length(tf.size, [3], [2, 2]),
        "group_by_window": lambda f: numbers().group_by_window(
            lambda x: x % 2, lambda _, d: d.batch(2), 2
        ),
        "window": lambda f: shuffled().window(3, 2).flat_map(lambda w: w.batch(3)),
        "window_shuffle": lambda f: numbers().window(2).shuffle(2, seed=1).flat_map(lambda w: w),
        "unbatch": lambda f: shuffled().batch(4).unbatch(),
        "rebatch": lambda f: shuffled().batch(4).rebatch(3),
        "filter": lambda f: shuffled().filter(lambda x: x % 3 != 0),
        "shard_skip_take": lambda f: shuffled(14).shard(2, 1).skip(1).take(4),
        "take_while": lambda f: shuffled().take_while(lambda x: x != 5),
        "scan": lambda f: shuffled().scan(np.int64(0), lambda s, x: (s + x, s)),
        "enumerate": lambda f: shuffled().enumerate(),
        "unique": lambda f: shuffled().map(lambda x: x // 2).unique(),
        "table": lambda f: with_table(),
    },
    "Shuffles and repeats": {
        "shuffle_in_an_element": lambda f: D.from_tensors(shuffled(4)).flat_map(lambda d: d),
        "shuffle": lambda f: shuffled(),
        "fixed_shuffle": lambda f: shuffled(reshuffle_each_iteration=False),
        "shuffle_batch": lambda f: shuffled(7).batch(3),
        "shuffle_batch_prefetch": lambda f: shuffled(9).batch(2).prefetch(3),
        "two_shuffles": lambda f: shuffled().batch(2).shuffle(3, seed=2),
        "shuffle_repeat": lambda f: shuffled(3).repeat(2),
        "shuffle_batch_repeat": lambda f: shuffled(5).batch(2).prefetch(1).repeat(2),
        "endless": lambda f: shuffled(5).batch(2).repeat().take(7),
        "concatenate": lambda f: shuffled(3).concatenate(shuffled(4, seed=2)),
        "zip": lambda f: D.zip(shuffled(), shuffled(seed=2)).batch(4),
        "inner_shuffle": lambda f: shuffled(2).flat_map(lambda _: shuffled(3)).prefetch(1),
        "captured_shuffle": lambda f: captured(),
    },
    "Caches": {
        "cache_shuffle": lambda f: numbers().cache().shuffle(4, seed=1),
        "file_cache": lambda f: numbers().cache(f"{f}/cache").shuffle(4, seed=1),
        "snapshot": lambda f: numbers().snapshot(f"{f}/snapshot", shard_func=lambda x: x * 0),
        "shuffle_cache": lambda f: shuffled().cache(),
        "shuffle_cache_shuffle": lambda f: shuffled().cache().shuffle(3, seed=2).batch(4),
    },
    "Parallel stages and sampling": {
        "parallel_map": lambda f: shuffled().map(lambda x: x * 2, AUTO),
        "parallel_batch": lambda f: (
            shuffled().map(lambda x: x + 1, 2).batch(4, num_parallel_calls=2)
        ),
        "interleave": lambda f: shuffled(3).interleave(lambda x: D.range(x + 1)),
        "parallel_interleave": lambda f: shuffled(3).interleave(
            lambda x: D.range(x + 1), 2, 1, AUTO
        ),
        "sample": lambda f: D.sample_from_datasets([shuffled(3), numbers(3)], seed=1),
        "resample": lambda f: D.sample_from_datasets(
            [numbers(3), D.range(7, 10)], seed=1, rerandomize_each_iteration=True
        ),
        "sample_uneven": lambda f: D.sample_from_datasets([numbers(1), numbers(5)], seed=1),
        "choose": lambda f: D.choose_from_datasets([shuffled(3), numbers(3)], numbers(2).repeat(3)),
        "stateless_random": lambda f: (
            D.random(1, True)
            .batch(2)
            .take(4)
            .map(lambda s: tf.random.stateless_normal([], s), AUTO)
        ),
    },
    "Python code, stateful ops and devices": {
        "generator": lambda f: generated(lambda: range(5)).shuffle(3, seed=1),
        "stateful_generator": lambda f: stateful_generator().prefetch(2),
        "py_function": lambda f: shuffled().map(
            lambda x: tf.py_function(lambda y: y * 2, [x], tf.int64)
        ),
        "numpy_function": lambda f: shuffled().map(
            lambda x: tf.numpy_function(np.square, [x], tf.int64, False)
        ),
        "seeded_map": lambda f: shuffled().map(lambda _: tf.random.uniform([], seed=1)).prefetch(2),
        "tf_generator": lambda f: with_generator(),
        "keras_layer": lambda f: with_keras_layer(),
        "keras_layer_then_shuffles": lambda f: keras_layer_then_shuffles(),
        "variable": lambda f: with_variable(),
        "written_variable": lambda f: counting_in_a_variable(),
        "prefetch_to_device": lambda f: shuffled().apply(
            tf.data.experimental.prefetch_to_device("/cpu:0")
        ),
    },
    "A function of the epoch": {
        "curriculum": lambda f: lambda epoch: shuffled(3 + epoch, seed=epoch + 1).batch(2),
        "growing_files": lambda f: lambda epoch: records(f).take(2 + epoch),
        "generator_per_epoch": lambda f: lambda epoch: generated(lambda: range(epoch, 5)),
        "shared_state": lambda f: per_epoch_with_shared_state(),
        "shared_shuffle": lambda f: per_epoch_with_one_shuffle(),
        "shuffles_in_turn": lambda f: in_turn(shuffled(3), shuffled(4, 2).batch(2)),
        "generators_in_turn": lambda f: in_turn(
            with_generator().take(6), shuffled(3), D.random(1, True).take(2)
        ),
        "from_start": lambda f: from_start,
        "parallel_augmentation": lambda f: parallel_augmentation,
    },
}
SEEDED = {name: make for group in GROUPS.values() for name, make in group.items()}
DATASETS = {k: v for k, v in SEEDED.items() if k not in GROUPS["A function of the epoch"]}
GROUPS["No seed"] = UNSEEDED
PIPELINES = {**SEEDED, **UNSEEDED}
NOT_FOR_BARE_ITERATORS = {
    *GROUPS["Python code, stateful ops and devices"],
    *("csv_header", "csv_header_buffer", "csv_header_gzip", "make_csv_dataset"),
    *("make_csv_dataset_parallel", "snapshot", "shuffle_batch_repeat", "endless"),
    *("sample", "resample", "sample_uneven", "choose", "inner_shuffle"),
}
FOR_REPRODUCIBLE = {*DATASETS, *UNSEEDED} - {
    *(NOT_FOR_BARE_ITERATORS - {"shuffle_batch_repeat", "endless", "inner_shuffle"}),
    *("no_seed_csv", "no_seed_sample", "no_seed_python", "no_seed_global_shuffle"),
    *("no_seed_on_a_device", "no_seed_function", "file_cache"),
} | {"seeded_map", "tf_generator", "keras_layer"}
WITH_RANDOM_FUNCTIONS = {"seeded_map", "tf_generator", "keras_layer", "keras_layer_then_shuffles"}
# TensorFlow's order depends on how often it has opened a shuffle, which no seed and epoch tell.
IN_ANOTHER_ORDER = {
    *WITH_RANDOM_FUNCTIONS,
    *("endless", "captured_shuffle", "shared_state", "shuffles_in_turn", "generators_in_turn"),
}


def plain(element):
    return [
        part.numpy().tolist() if part.shape.rank else part.numpy()
        for part in tf.nest.flatten(element, expand_composites=True)
    ]


def of_epoch(data, epoch):
    if data is from_start:
        return data(epoch, 0)
    return data(epoch) if callable(data) else data


def epochs(data, count):
    return [list(map(plain, of_epoch(data, epoch))) for epoch in range(count)]


def save_everywhere(make, mode, folder):
    """Returns the epochs, and the epoch, position and prefix of each save in the first three."""
    data, undisturbed = (tce.ResumableDataset(make(), mode=mode) for _ in range(2))
    checkpoint, saves, seen = tce.Checkpoint(data=data), [], []
    tce.Checkpoint(data=undisturbed).read(checkpoint.write(f"{folder}/seeds"))
    expected = epochs(undisturbed, EPOCHS)

    def save():
        saves.append((data.epoch, data.position, checkpoint.write(f"{folder}/save-{len(saves)}")))

    for _ in range(EPOCHS - 1):
        save()
        seen.append([])
        for element in data:
            seen[-1].append(plain(element))
            save()
    assert [*seen, *epochs(data, 1)] == expected, "Saving changed the stream."
    return expected, saves


def assert_resumes(data, expected, epoch, position, prefix):
    tce.Checkpoint(data=data).read(prefix, strict=True).assert_consumed()
    assert (data.epoch, data.position) == (epoch, position)
    found, wanted = epochs(data, 2), [expected[epoch][position:], expected[epoch + 1]]
    assert found == wanted, f"From {position} in epoch {epoch}: {found} is not {wanted}."


def check_everywhere(make, mode, folder, *, has_stock_order=False):
    expected, saves = save_everywhere(make, mode, folder)
    if has_stock_order:
        assert expected == epochs(make(), EPOCHS), "TensorFlow has another order."
    for save in saves:
        assert_resumes(tce.ResumableDataset(make(), mode=mode), expected, *save)
    for epoch, position, prefix in saves[1::4]:
        # The resumed run saves again, is stopped some steps later, and is resumed once more.
        data = tce.ResumableDataset(make(), mode=mode)
        checkpoint = tce.Checkpoint(data=data)
        checkpoint.read(prefix)
        assert data.epoch == epoch
        steps = len(list(itertools.islice(data, 1)))
        again = data.epoch, data.position, checkpoint.write(f"{folder}/again")
        is_in_epoch = position + steps < len(expected[epoch])
        assert again[:2] == ((epoch, position + 1) if is_in_epoch else (epoch + 1, 0))
        list(itertools.islice(data, 2))
        del data, checkpoint
        if again[0] < EPOCHS - 1:
            assert_resumes(tce.ResumableDataset(make(), mode=mode), expected, *again)
    return len(saves)


def stock_outcome(name, folder):
    """In a process of its own, since stock can hang inside a kernel."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tensorflow", "tf_ckpt_ext"])
    with context.Pool(1) as pool:
        try:
            return pool.apply_async(try_stock, (name, folder)).get(timeout=60)
        except multiprocessing.TimeoutError:
            return "hangs"


def try_stock(name, folder):
    """The same test of `tf.train.Checkpoint` and an iterator for each epoch."""
    make = functools.partial(PIPELINES[name], folder)
    expected, dataset = epochs(make(), EPOCHS), make()
    for epoch in range(EPOCHS - 1):
        iterator = iter(of_epoch(dataset, epoch))
        for position in itertools.count():
            try:
                prefix = tf.train.Checkpoint(it=iterator).write(f"{folder}/stock-save")
                restored = iter(of_epoch(fresh := make(), epoch))
                tf.train.Checkpoint(it=restored).read(prefix)
                rest = [list(map(plain, part)) for part in (restored, of_epoch(fresh, epoch + 1))]
            except tf.errors.OpError:
                return "raises"
            if rest != [expected[epoch][position:], expected[epoch + 1]]:
                return "wrong"
            if next(iterator, None) is None:
                break
    return "exact"


def main(folder):
    make_files(folder)
    kinds = ("exact", "raises", "wrong", "hangs")
    print("| Pipelines | Number | Saves | Ours: exact | `tf.train`:", " | ".join(kinds), "|")
    print("|---" * 8 + "|")
    for title, group in GROUPS.items():
        makers = [functools.partial(make, folder) for make in group.values()]
        saves = sum(check_everywhere(make, "auto", folder) for make in makers)
        stock = [stock_outcome(name, folder) for name in group]
        counts = " | ".join(str(stock.count(kind)) for kind in kinds)
        print(f"| {title} | {len(makers)} | {saves} | {len(makers)} | {counts} |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(pathlib.Path(temporary))
