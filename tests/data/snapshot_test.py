"""Snapshots are validated at load, never end short in silence, and are replaced atomically."""

import contextlib
import functools
import gc
import itertools
import os
import random
import shutil
import threading
import uuid
from unittest import mock

import tensorflow as tf

import tf_ckpt_ext as tce
from tests import pipelines, util
from tests.pipelines import plain
from tf_ckpt_ext._src.snapshots import loading
from tf_ckpt_ext.errors import SnapshotError

D = tf.data.Dataset
RECORD_BYTES = 30  # Of an int64 scalar, uncompressed.


def stock_save(dataset, path, **options):
    dataset.save(str(path), **options)


SAVERS = (stock_save, tce.save_dataset)


def numbers(dataset):
    return [int(x) for x in dataset]


class Steps:
    """A step counter that presses Ctrl-C."""

    def __init__(self, stop=None):
        self.count, self.stop = 0, stop

    def numpy(self):
        return self.count

    def assign_add(self, delta):
        self.count += delta
        if self.count == self.stop:
            raise KeyboardInterrupt


class SnapshotTest(util.TestCase):
    def setUp(self):
        super().setUp()
        self.path = self.dir / "snapshot"

    def sharded(self, save):
        save(D.range(100), self.path, shard_func=lambda x: x % 4)
        return sorted(self.path.glob("*/*.shard/*"))

    @util.parameterized.parameters(itertools.product(SAVERS, [None, "GZIP", "SNAPPY", "ZLIB"]))
    def test_round_trip(self, save, compression):
        def element(x):
            return {
                "n": x,
                "parts": (tf.ragged.range([x, 2]), tf.sparse.eye(2), tf.strings.as_string(x)),
            }

        dataset = D.range(20).map(element)
        save(dataset, self.path, compression=compression, shard_func=lambda e: e["n"] % 5)
        loaded = tce.load_dataset(self.path)
        self.assertEqual((loaded.element_spec, len(loaded)), (dataset.element_spec, 20))
        self.assertEqual(list(map(plain, loaded)), list(map(plain, dataset)))
        self.assertLen(list(D.load(str(self.path), compression=compression)), 20)
        self.assertTrue(tce.verify(self.path).ok)
        self.assertEqual(util.command("show", self.path, "--json").json["compression"], compression)

    @util.parameterized.parameters(*SAVERS)
    def test_empty(self, save):
        save(D.range(0), self.path)
        self.assertEqual(numbers(tce.load_dataset(self.path)), [])

    def test_literal_and_remote_paths(self):
        tce.save_dataset(D.range(2), self.dir / "a1")
        for path in (
            self.dir / "a[1]",
            os.fsencode(self.dir / "ü *"),
            f"ram://{uuid.uuid4().hex}/s",
        ):
            tce.save_dataset(D.range(9), path), tce.save_dataset(D.range(3), path)
            self.assertEqual(numbers(tce.load_dataset(path)), [0, 1, 2])

    def test_graph_mode(self):
        self.sharded(tce.save_dataset)
        with self.graph_session() as session:
            self.assertEqual(
                session.run(tce.load_dataset(self.path).reduce(0, lambda n, _: n + 1)), 100
            )

    @util.parameterized.parameters(*SAVERS)
    def test_arguments_must_agree(self, save):
        save(D.range(3), self.path, compression="GZIP")
        self.assertLen(list(tce.load_dataset(self.path, tf.TensorSpec([], tf.int64), "GZIP")), 3)
        with self.assertRaisesRegex(SnapshotError, "element_spec .*float32.* actual .*int64"):
            tce.load_dataset(self.path, tf.TensorSpec([], tf.float32))
        with self.assertRaisesRegex(SnapshotError, "compression SNAPPY, but .* GZIP"):
            tce.load_dataset(self.path, compression="SNAPPY")

    @util.parameterized.product(
        save=SAVERS, damage=["deleted", "emptied", "cut", "torn", "flipped"]
    )
    def test_never_short_in_silence(self, save, damage):
        file = self.sharded(save)[1]
        data = file.read_bytes()
        if damage == "deleted":
            shutil.rmtree(file.parent)
        elif damage == "flipped":
            util.flip(file, 50)
        else:
            file.write_bytes(data[: {"emptied": 0, "cut": 5 * RECORD_BYTES, "torn": 70}[damage]])
        files_show_it = damage == "emptied" or (save is tce.save_dataset and damage != "flipped")
        with self.assertRaisesRegex(SnapshotError, str(self.path)):
            loaded = tce.load_dataset(self.path)
            self.assertFalse(files_show_it)
            numbers(loaded)
        with self.assertRaises(
            (SnapshotError, tf.errors.FailedPreconditionError, tf.errors.DataLossError)
        ):
            list(tce.load_dataset(self.path).batch(8).prefetch(1))
        with self.assertRaises(SnapshotError):
            tce.load_dataset(self.path, reader_func=lambda shards: shards.flat_map(lambda x: x))
        self.assertEqual(util.command("verify", self.path).code, 1)

    def test_reader_func(self):
        self.sharded(stock_save)
        loaded = tce.load_dataset(
            self.path, reader_func=lambda s: s.shard(4, 1).flat_map(lambda x: x)
        )
        self.assertEqual(numbers(loaded), list(range(1, 100, 4)))

    def test_missing_and_unfinished(self):
        with self.assertRaisesRegex(SnapshotError, "does not exist") as caught:
            tce.load_dataset(self.path)
        self.assertIsInstance(caught.exception, tf.errors.NotFoundError)
        with self.assertRaisesRegex(SnapshotError, "timeout of 0.1 seconds"):
            tce.load_dataset(self.path, wait=True, timeout=0.1)
        writer = threading.Timer(0.2, tce.save_dataset, [D.range(3), self.path])
        writer.start()
        self.assertLen(list(tce.load_dataset(self.path, wait=True, timeout=60)), 3)
        writer.join()
        metadata = self.path / "snapshot.metadata"
        metadata.write_bytes(metadata.read_bytes()[:-3])  # Without the field that says finalized.
        self.assertRaisesRegex(SnapshotError, "has not finished", tce.load_dataset, self.path)

    @util.parameterized.parameters("snapshot.metadata", "dataset_spec.pb", "*/*.json")
    def test_mutated_files(self, pattern):
        (tce.save_dataset if "json" in pattern else stock_save)(D.range(3), self.path)
        (file,) = self.path.glob(pattern)
        for data in util.mutations(file.read_bytes(), 100):
            file.write_bytes(data)
            with contextlib.suppress(tce.errors.CheckpointError):
                self.assertEqual(numbers(tce.load_dataset(self.path)), [0, 1, 2], data)

    @util.parameterized.parameters(*SAVERS)
    def test_saves_over_what_it_reads(self, save):
        self.sharded(save)
        tce.save_dataset(tce.load_dataset(self.path).concatenate(D.range(2)), self.path)
        self.assertEqual(numbers(tce.load_dataset(self.path)), [*range(100), 0, 1])
        self.assertLen(self.names(self.path), 3)

    def test_a_failure_keeps_the_previous_snapshot(self):
        tce.save_dataset(D.range(3), self.path)
        before = self.names(self.path)
        with self.assertRaisesRegex(tf.errors.InvalidArgumentError, "division by zero"):
            tce.save_dataset(D.range(9).map(lambda x: 1 // (x - 5)), self.path)
        for dataset, pattern in (
            (D.range(4).window(2), "nested"),
            (D.range(1).repeat(), "infinite"),
        ):
            self.assertRaisesRegex(SnapshotError, pattern, tce.save_dataset, dataset, self.path)
        self.assertRaisesRegex(
            SnapshotError, "compression", tce.save_dataset, D.range(1), self.path, "7z"
        )
        self.assertEqual(
            (numbers(tce.load_dataset(self.path)), self.names(self.path)), ([0, 1, 2], before)
        )

    def checkpoint_args(self, steps, interval=5):
        arguments = {"directory": str(self.dir / "progress"), "max_to_keep": 1}
        return {**arguments, "step_counter": steps, "checkpoint_interval": interval}

    def save_until(self, stop, dataset, interval=5, **options):
        """Returns how many elements it has read."""
        steps = Steps(stop)
        arguments = self.checkpoint_args(steps, interval)
        with contextlib.suppress(KeyboardInterrupt):
            tce.save_dataset(dataset, self.path, checkpoint_args=arguments, **options)
        return steps.count

    @util.parameterized.parameters(util.table(pipelines.DATASETS, fast_step=12))
    def test_every_pipeline(self, name):
        pipelines.make_files(self.dir)
        make = functools.partial(pipelines.DATASETS[name], self.dir)
        expected = list(map(plain, make()))
        tce.save_dataset(make(), self.path)
        loaded = tce.load_dataset(self.path)
        self.assertEqual((len(loaded), list(map(plain, loaded))), (len(expected), expected))
        if name in pipelines.IN_ANOTHER_ORDER:  # A ResumableDataset has its own draws.
            expected = list(map(plain, tce.ResumableDataset(make())))
        with self.assertSilent():
            self.save_until(2, make(), interval=1)
            rest = self.save_until(None, make(), interval=99)
        self.assertEqual(rest, max(0, len(expected) - 1))
        self.assertEqual(list(map(plain, tce.load_dataset(self.path))), expected)

    def test_a_lost_element_is_found_at_the_save(self):
        count = loading.count

        def count_and_lose_one(dataset):
            result = count(dataset)
            for file in self.path.glob("tf-ckpt-staging-*/*/*.shard/*"):
                file.write_bytes(file.read_bytes()[:-RECORD_BYTES])
            return result

        with (
            mock.patch.object(loading, "count", count_and_lose_one),
            self.assertRaisesRegex(SnapshotError, "cut short"),
        ):
            tce.save_dataset(D.range(9).filter(lambda x: x > 2), self.path)

    @util.parameterized.parameters(range(3))
    def test_any_number_of_stops(self, seed):
        rng = random.Random(seed)
        options = {"compression": [None, "ZLIB", "SNAPPY"][seed], "shard_func": lambda x: x % 3}
        make = lambda: D.range(70).filter(lambda x: x >= 10)  # noqa: E731
        saved = 0
        for stop in (rng.randint(2, 14) for _ in range(4)):
            self.save_until(stop, make(), **options)
            saved += 1 + (stop - 2) // 5 * 5
        self.assertEqual(self.save_until(None, make(), **options), 60 - saved)
        self.assertCountEqual(numbers(tce.load_dataset(self.path)), range(10, 70))
        self.assertLen(self.names(self.path), 3)

    def test_a_stopped_save_of_other_data_starts_over(self):
        self.save_until(8, D.range(20))
        with self.assertWarnsOnce("starts over.*stop was 20, is 12"):
            self.assertEqual(self.save_until(None, D.range(12)), 12)
        self.save_until(1, D.range(12))  # It stops before its first checkpoint.
        with self.assertWarnsOnce("starts over.*of another save"):
            self.assertEqual(self.save_until(None, D.range(12)), 12)
        self.assertEqual(numbers(tce.load_dataset(self.path)), list(range(12)))

    def test_damage_in_a_stopped_save(self):
        self.save_until(8, D.range(20))
        util.flip(next(self.path.glob("*-snapshot/*-0")), 14)
        self.assertRaisesRegex(SnapshotError, "Save .* again", self.save_until, None, D.range(20))
        self.assertEqual(self.save_until(None, D.range(20)), 20)

    @util.parameterized.parameters(*SAVERS)
    def test_snappy_pictures(self, save):
        sides = D.from_tensor_slices([2, 2, 300, 2])
        pictures = sides.map(lambda n: tf.random.stateless_uniform([n, n, 3], [n, 0]))
        save(pictures, self.path, compression="SNAPPY")
        self.assertSameValues(list(tce.load_dataset(self.path)), list(pictures))
        self.assertTrue(tce.verify(self.path).ok)

    @util.parameterized.parameters(None, "GZIP")
    def test_what_tensorflow_saved_with_checkpoints(self, compression):
        options = {"compression": compression, "shard_func": lambda x: x % 3}
        arguments = self.checkpoint_args(Steps())
        stock_save(D.range(12), self.path, checkpoint_args=arguments, **options)
        with self.assertSilent():
            self.assertEqual(numbers(tce.load_dataset(self.path)), list(range(12)))
        self.assertTrue(tce.verify(self.path).ok)

    def test_tensorflows_checkpoints_record_no_unknown_length(self):
        odd = D.range(12).filter(lambda x: x % 2 == 1)
        stock_save(odd, self.path, checkpoint_args=self.checkpoint_args(Steps()))
        with self.assertWarnsOnce("records no number of elements"):
            self.assertEqual(numbers(tce.load_dataset(self.path)), numbers(odd))

    def test_tensorflow_doubles_elements_after_a_stop(self):
        for steps in (Steps(9), Steps()):
            with contextlib.suppress(KeyboardInterrupt):
                stock_save(D.range(20), self.path, checkpoint_args=self.checkpoint_args(steps))
            gc.collect()  # The stopped writer flushes its file.
        with self.assertRaisesRegex(SnapshotError, "checkpoint_args, which doubles"):
            numbers(tce.load_dataset(self.path))

    @util.parameterized.product(wrap=[iter, tce.ResumableDataset], compression=[None, "SNAPPY"])
    def test_a_position_knows_it_by_its_content(self, wrap, compression):
        def save(first):
            tce.save_dataset(D.range(first, 12), self.path, compression, lambda x: x % 2)

        def resume(path):
            live = wrap(tce.load_dataset(path))
            tce.Checkpoint(data=live).read(self.prefix)
            return numbers(live)

        save(0)
        saved = wrap(tce.load_dataset(self.path))
        list(itertools.islice(saved, 5))
        tce.Checkpoint(data=saved).write(self.prefix)
        moved = self.path.rename(self.dir / "moved")
        with self.assertSilent():
            self.assertEqual(resume(moved), list(range(5, 12)))
            save(0)
            self.assertEqual(resume(self.path), list(range(5, 12)))
        save(2)
        self.assertRaisesRegex(tce.errors.PipelineChangedError, "a snapshot", resume, self.path)

    def test_the_service(self):
        source = """
            import os, time
            from tensorflow.core.protobuf.service_config_pb2 import WorkerConfig
            service, folder = tf.data.experimental.service, sys.argv[1]
            config = service.DispatcherConfig(work_dir=folder + "/work", fault_tolerant_mode=True)
            dispatcher = service.DispatchServer(config)
            address = dispatcher.target.split("://")[1]

            def save(dataset, name):
                tf.data.experimental.distributed_save(dataset, f"{folder}/{name}", address)

            def report(name, **options):
                try:
                    print(len(list(tce.load_dataset(f"{folder}/{name}", **options))))
                except tce.errors.SnapshotError as error:
                    print(str(error).replace("\\n", " "))

            save(tf.data.Dataset.range(500), "good")
            report("good")
            worker = service.WorkerServer(WorkerConfig(
                dispatcher_address=address, worker_address="localhost:%port%", protocol="grpc",
                snapshot_max_chunk_size_bytes=1000, heartbeat_interval_ms=100))
            report("good", wait=True, timeout=120)
            save(tf.data.Dataset.range(9).map(lambda x: 1 // (x - 5)), "bad")
            report("bad", wait=True, timeout=120)
            sys.stdout.flush()
            os._exit(0)
        """
        unfinished, good, bad = util.script(
            source, self.dir, before=self.isolated()
        ).stdout.splitlines()
        self.assertIn("has not finished", unfinished)
        self.assertEqual(good, "500")
        self.assertRegex(bad, "save job failed.*division by zero")
        path = self.dir / "good"
        self.assertCountEqual(numbers(tce.load_dataset(path)), range(500))
        saved, live = (iter(tce.load_dataset(path)) for _ in range(2))
        list(itertools.islice(saved, 123))
        tce.Checkpoint(it=live).read(tce.Checkpoint(it=saved).write(self.prefix))
        self.assertEqual(numbers(live), numbers(saved))
        chunks = list((path / "chunks").iterdir())
        self.assertGreater(len(chunks), 2)
        for chunk in chunks:
            chunk.rename(self.dir / "aside")
            self.assertRaisesRegex(SnapshotError, "is missing", tce.load_dataset, path)
            (self.dir / "aside").rename(chunk)
        chunks[0].write_bytes(chunks[0].read_bytes()[:-20])
        self.assertFalse(tce.verify(path).ok)


if __name__ == "__main__":
    tf.test.main()
