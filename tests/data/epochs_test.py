"""What a restore reads, stages that write to disk, changed files and Ctrl-C."""

import contextlib
import faulthandler
import os
import random
import signal
import time
import traceback
import unittest
from unittest import mock

import numpy as np
import tensorflow as tf

import tf_ckpt_ext as tce
from tests import pipelines, util
from tests.data.resumable_test import DataCase, advanced
from tests.pipelines import D, epochs, generated, shuffled
from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.data.inspection import bindings, description, graphs

KILLED = """
    import os
    folder, stop = sys.argv[1], int(sys.argv[2])
    numbers = tf.data.Dataset.range(8)
    dataset = tf.data.Dataset.zip(numbers.snapshot(folder + "/s"), numbers.cache(folder + "/c"))
    data = tce.ResumableDataset(dataset)
    manager = tce.CheckpointManager(tce.Checkpoint(data=data), folder + "/run", 1)
    manager.restore_or_initialize()
    for epoch in range(data.epoch, 2):
        for first, second in data:
            print(int(first), int(second), flush=True)
            if data.position == stop - 2:
                manager.save()
            if data.position == stop:
                os._exit(0)
"""


class EpochsTest(DataCase):
    def test_keras_layers_go_on_from_the_epochs_start(self):
        saved, live = (advanced(pipelines.keras_layer_then_shuffles(), n) for n in (3 * 9 + 1, 0))
        with mock.patch.object(
            compat, "append_next_tensors", wraps=compat.append_next_tensors
        ) as read:
            self.resume(saved, live)
        self.assertEqual((live.epoch, live.position, read.call_count), (9, 1, 1))
        self.assertEqual(epochs(live, 2), epochs(saved, 2))

    @util.parameterized.parameters(False, True)
    def test_a_function_reads_no_earlier_epoch(self, takes_start):
        def make(reads):
            def from_start(epoch, start):
                return generated(lambda: (reads.append((epoch, n)) or n for n in range(start, 20)))

            return from_start if takes_start else lambda epoch: from_start(epoch, 0)

        reads = []
        live = self.resume(advanced(make([]), 55), advanced(make(reads), 0))
        self.assertEqual((live.epoch, live.position, reads[0]), (2, 15, (2, 12 * takes_start)))
        self.assertEqual(list(map(int, live)), [15, 16, 17, 18, 19])

    def test_a_function_is_not_asked_for_an_epoch_that_is_not_read(self):
        sizes = [2, 3]
        saved, live = (tce.ResumableDataset(lambda epoch: D.range(sizes[epoch])) for _ in "ab")
        epochs(saved, 2)
        self.assertEqual(self.resume(saved, live).epoch, 2)

    def test_only_the_resumed_epoch_is_compared(self):
        saved = advanced(lambda epoch: D.range(3 + epoch), 5)
        self.assertEqual(self.resume(saved, advanced(lambda epoch: D.range(4), 0)).position, 2)
        for make, pattern in [
            (lambda epoch: D.range(9), "stop was 4, is 9"),
            (lambda epoch, start: D.range(4).map(tf.negative), "the stages were"),
        ]:
            live = advanced(make, 1)
            self.assertRaisesRegex(
                tce.errors.PipelineChangedError, pattern, self.resume, saved, live
            )
            self.assertEqual((live.epoch, live.position), (0, 1))
        self.assertEqual(self.resume(saved, live, on_pipeline_change="restart").position, 0)

    def test_a_start_that_is_ignored_fails_its_digest(self):
        saved, live = (advanced(lambda epoch, start: D.range(9), n) for n in (6, 0))
        self.assertRaisesRegex(tce.errors.PipelineChangedError, "digest", self.resume, saved, live)

    def test_a_run_can_change_to_a_function(self):
        saved = advanced(generated(lambda: range(5)), 7)
        live = self.resume(saved, advanced(lambda epoch: generated(lambda: range(5)), 0))
        self.assertEqual((live.epoch, list(map(int, live))), (1, [2, 3, 4]))

    def test_a_distributed_function_with_start(self):
        strategy = tf.distribute.MirroredStrategy(["/cpu:0", "/cpu:1"])

        def make(epoch, start):
            return strategy.experimental_distribute_dataset(D.range(2 * start, 20).batch(2))

        batch = next(iter(self.resume(advanced(make, 17), advanced(make, 0))))
        self.assertAllEqual(batch.values, [[14], [15]])

    def test_a_replay_from_epoch_0_is_announced(self):
        with self.assertWarnsOnce("from epoch 0.*lambda epoch"):
            epochs(tce.ResumableDataset(generated(lambda: range(3))), 2)
        with self.assertSilent():
            tce.ResumableDataset(pipelines.with_keras_layer())
            epochs(tce.ResumableDataset(lambda epoch: generated(lambda: range(3))), 2)
        self.assertRaisesRegex(TypeError, r"takes \(\)", tce.ResumableDataset, lambda: D.range(1))

    @unittest.skipUnless(hasattr(signal, "setitimer"), "It sets a timer.")
    def test_ctrl_c_while_waiting_for_data(self):
        def make():
            def slow(x):
                time.sleep(0.1)
                return x

            return advanced(D.range(9).map(lambda x: tf.numpy_function(slow, [x], tf.int64)), 0)

        data, seen = make(), []
        self.addCleanup(signal.signal, signal.SIGALRM, signal.getsignal(signal.SIGALRM))
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        with self.assertRaises(KeyboardInterrupt):
            for element in data:
                seen.append(int(element))
                if len(seen) == 2:
                    signal.setitimer(signal.ITIMER_REAL, 0.05)
        resumed = self.resume(data, make())
        self.assertEqual([seen + list(map(int, d)) for d in (data, resumed)], [list(range(9))] * 2)

    @unittest.skipUnless(hasattr(signal, "setitimer"), "It sets a timer.")
    @util.parameterized.parameters(False, True)
    def test_ctrl_c_at_any_moment_keeps_the_position_true(self, is_distributed):
        strategy, rng = tf.distribute.MirroredStrategy(["/cpu:0"]), random.Random(0)

        def make():
            dataset = D.range(6).shuffle(6, 1).batch(1)
            distribute = strategy.experimental_distribute_dataset
            return tce.ResumableDataset(distribute(dataset) if is_distributed else dataset)

        def interrupt(number, frame):
            callers = (caller.f_globals for caller, _ in traceback.walk_stack(frame))
            if any(names.get("__name__", "").startswith("tf_ckpt_ext._src") for names in callers):
                interrupts.append(number)
                raise KeyboardInterrupt

        whole, data, interrupts = make(), make(), []
        expected = [[int(x[0]) for x in whole] for _ in range(12)]
        self.addCleanup(signal.signal, signal.SIGALRM, signal.signal(signal.SIGALRM, interrupt))
        self.addCleanup(signal.setitimer, signal.ITIMER_REAL, 0)
        while data.epoch < len(expected) - 1:  # A new loop at an epoch's end reads the next.
            elements, element = iter(data), None
            signal.setitimer(signal.ITIMER_REAL, 10 ** rng.uniform(-5, -2))
            with contextlib.suppress(KeyboardInterrupt):
                element = next(elements, None)
            signal.setitimer(signal.ITIMER_REAL, 0)
            if element is not None:
                self.assertEqual(element[0], expected[data.epoch][data.position - 1])
        self.assertGreater(len(interrupts), 5)

    @unittest.skipUnless(hasattr(faulthandler, "register"), "Windows lacks it.")
    def test_native_signal_handlers_stay(self):
        self.addCleanup(signal.signal, signal.SIGALRM, signal.signal(signal.SIGALRM, lambda *_: 0))
        with open(self.dir / "log", "w") as log:
            faulthandler.register(signal.SIGALRM, log, chain=True)
            self.addCleanup(faulthandler.unregister, signal.SIGALRM)
            list(tce.ResumableDataset(D.range(3)))
            signal.raise_signal(signal.SIGALRM)
        self.assertIn("test_native_signal_handlers_stay", (self.dir / "log").read_text())

    def test_large_data_is_described_without_being_serialized(self):
        rows = D.from_tensor_slices(({"a": np.arange(90.0).reshape(30, 3)}, list("abc") * 10))
        scale = tf.Variable(2.0, dtype=tf.float64)
        for dataset in [
            rows.shuffle(9, 1).batch(2, True).prefetch(1).repeat(2).skip(1).take(5).cache(),
            D.zip(rows, rows.shuffle(3, 2, False)).map(lambda a, b: a[0]["a"] * scale, 2),
            rows.map(lambda a, b: b).with_options(tf.data.Options()),
            rows.filter(lambda a, b: b != "a").shard(2, 0).batch(4, False, 2).rebatch(2).unbatch(),
            rows.concatenate(rows).interleave(lambda a, b: D.range(2)).flat_map(D.from_tensors),
            D.zip(D.from_tensors(np.arange(90.0)).repeat(), D.range(3)).map(tf.gather),
        ]:
            whole = description.describe(bindings.inspect_eager(dataset)[0])
            with mock.patch.object(bindings, "_WORTH_LEAVING_OUT", 0):
                light, _ = bindings.inspect_eager(dataset)
                self.assertEqual(epochs(tce.ResumableDataset(dataset), 1), epochs(dataset, 1))
            self.assertNotEmpty(light.left_out)
            self.assertEqual(description.describe(light), whole)


class DiskTest(DataCase):
    @unittest.skipUnless(os.name == "posix", "It needs file locks.")
    def test_a_snapshot_and_a_cache_survive_kills(self):
        runs = [util.script(KILLED, self.dir, stop).stdout.split() for stop in (4, 6, 99)]
        expected = [range(4), range(2, 6), [4, 5, 6, 7, *range(8)]]
        self.assertEqual(runs, [[str(n) for n in run for _ in "ab"] for run in expected])
        self.assertEqual(list(map(int, D.range(8).snapshot(str(self.dir / "s")))), list(range(8)))

    def test_a_live_lock_is_not_taken(self):
        for number, wrap in enumerate([tce.ResumableDataset, iter]):
            running = wrap(D.range(8).cache(f"{self.prefix}{number}"))
            next(iter(running))
            with self.assertRaises(tf.errors.AlreadyExistsError):
                advanced(D.range(8).cache(f"{self.prefix}{number}"), 1)

    def test_a_bare_iterator_that_writes_a_snapshot(self):
        dataset = D.range(8).snapshot(str(self.dir / "s"))
        iterator = iter(dataset)
        next(iterator)
        with self.assertWarnsOnce("snapshot stage.*ResumableDataset"):
            path = tce.Checkpoint(it=iterator).write(self.prefix)
        with self.assertRaisesRegex(tce.errors.PipelineChangedError, "wrote a snapshot"):
            tce.Checkpoint(it=iter(dataset)).read(path)

    @util.parameterized.parameters(tce.ResumableDataset, iter)
    def test_changed_files(self, wrap):
        paths = [self.dir / name for name in ("a.txt", "b.txt")]
        for path in paths:
            path.write_text("1\n2\n3\n")

        def make():
            return wrap(tf.data.TextLineDataset(list(map(str, paths))))

        saved = make()
        next(iter(saved))
        os.utime(paths[0], (1, 1))
        with self.assertSilent():
            self.resume(saved, make())
        paths[1].write_text("1\n2\n3\n4\n")
        with self.assertWarnsOnce("grown.*b.txt had 6 bytes, and has 8"):
            self.assertLen(list(self.resume(saved, make())), 6)
        paths[1].write_text("1\n")
        with self.assertRaisesRegex(
            tce.errors.PipelineChangedError, "b.txt had 6 bytes, and has 2"
        ):
            self.resume(saved, make())
        self.assertLen(list(self.resume(saved, make(), on_pipeline_change="ignore")), 3)

    def test_save_dataset_in_a_graph_and_a_function(self):
        tf.function(lambda: tce.save_dataset(D.range(3), self.dir / "a"))()
        with self.graph_session() as session:
            session.run(tce.save_dataset(shuffled(3), self.dir / "b"))
        for name in "ab":
            self.assertCountEqual(map(int, tce.load_dataset(self.dir / name)), range(3))

    @util.parameterized.parameters(None, "GZIP", "SNAPPY", "ZLIB")
    def test_save_dataset_with_checkpoints_goes_on_where_it_stopped(self, compression):
        limit, reads = [7], []

        def checked(x):
            assert x < limit[0]
            reads.append(int(x))
            return x

        def save():
            dataset = D.range(12).map(lambda x: tf.numpy_function(checked, [x], tf.int64, False))
            options = tf.data.Options()
            options.autotune.enabled = False  # It would read ahead.
            options.experimental_external_state_policy = graphs.Policy.IGNORE
            arguments = {
                "directory": str(self.dir / "c"),
                "max_to_keep": 1,
                "checkpoint_interval": 4,
            }
            arguments["step_counter"] = tf.Variable(0)
            tce.save_dataset(
                dataset.with_options(options),
                self.dir / "s",
                compression,
                checkpoint_args=arguments,
            )

        self.assertRaises(tf.errors.OpError, save)
        for first in (5, 0):  # The second save is a new one.
            limit[0], reads[:] = 99, []
            save()
            self.assertEqual(reads, list(range(first, 12)))
            self.assertEqual(
                list(map(int, tce.load_dataset(self.dir / "s", None, compression))), list(range(12))
            )
        self.assertLen(self.names(self.dir / "s"), 3)


if __name__ == "__main__":
    tf.test.main()
