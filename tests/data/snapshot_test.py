"""Snapshots are validated at load, never end short in silence, and are replaced atomically."""

import contextlib
import itertools
import os
import shutil
import threading
import uuid

import tensorflow as tf

import tf_ckpt_ext as tce
from tests import util
from tests.pipelines import plain
from tf_ckpt_ext.errors import SnapshotError

D = tf.data.Dataset
RECORD_BYTES = 30  # Of an int64 scalar, uncompressed.


def stock_save(dataset, path, **options):
    dataset.save(str(path), **options)


SAVERS = (stock_save, tce.save_dataset)


def numbers(dataset):
    return [int(x) for x in dataset]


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
