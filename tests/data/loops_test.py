"""A ResumableDataset behaves as its dataset does, holds no data, and reads little to resume."""

import functools
import gc
import itertools
import threading
from unittest import mock

import numpy as np
import tensorflow as tf

import tf_ckpt_ext as tce
from tests import pipelines, util
from tests.data.resumable_test import DataCase, advanced
from tests.pipelines import AUTO, D, epochs, plain

KINDS = {"known": lambda: D.range(4), "unknown": lambda: D.range(4).filter(lambda x: x >= 0)}


class BehaviourTest(DataCase):
    def test_length_and_spec(self):
        dataset = D.range(8).shuffle(8).batch(2)
        for data in (tce.ResumableDataset(dataset), tce.ResumableDataset(lambda epoch: dataset)):
            next(iter(data))
            self.assertEqual((len(data), data.cardinality()), (4, 4))
            self.assertEqual(data.element_spec, dataset.element_spec)
            self.assertEqual(iter(data).element_spec, dataset.element_spec)
        endless = tce.ResumableDataset(dataset.repeat())
        self.assertTrue(endless and endless.cardinality() == tf.data.INFINITE_CARDINALITY)
        self.assertRaisesRegex(TypeError, "infinite", len, endless)

    def test_next_in_a_function(self):
        @tf.function
        def two(iterator):
            return [next(iterator), iterator.get_next()]

        rows = D.range(6).shuffle(6).map(lambda n: {"n": n, "row": tf.ragged.range([n + 1])})
        data, twin = tce.ResumableDataset(rows), tce.ResumableDataset(rows)
        self.resume(data, twin)
        for epoch in range(2):
            iterator = iter(data)
            found = [plain(element) for _ in range(3) for element in two(iterator)]
            self.assertEqual((data.epoch, data.position), (epoch, 6))
            self.assertEqual([found], epochs(twin, 1))
            self.assertRaises(tf.errors.OutOfRangeError, two, iterator)
        self.assertEqual(two.experimental_get_tracing_count(), 1)
        with self.assertRaisesRegex(RuntimeError, "cannot be looped over"):
            tf.function(lambda it: list(it), autograph=False)(iter(data))

    def test_next_in_a_function_on_replicas(self):
        strategy = tf.distribute.MirroredStrategy(["/cpu:0", "/cpu:1"])
        iterator = iter(
            tce.ResumableDataset(strategy.experimental_distribute_dataset(D.range(8).batch(4)))
        )
        step = tf.function(lambda: strategy.run(tf.reduce_sum, [next(iterator)]).values)
        self.assertAllEqual([step(), step()], [[1, 5], [9, 13]])

    def test_the_end_of_an_epoch_says_nothing_of_a_programs_options(self):
        options = tf.data.Options()
        options.autotune.enabled = True
        options.experimental_optimization.apply_default_optimizations = True
        data = tce.ResumableDataset(D.range(3).prefetch(1).with_options(options))
        before = set(threading.enumerate())
        with self.assertSilent():
            self.assertLen(list(data), 3)
            for thread in set(threading.enumerate()) - before:
                if not thread.daemon:
                    thread.join()

    def test_next_in_a_function_with_one_thread(self):
        source = """
            import faulthandler
            faulthandler.dump_traceback_later(100, exit=True)
            tf.config.threading.set_inter_op_parallelism_threads(1)
            rows = tf.data.Dataset.range(9).map(lambda x: x + tf.random.uniform([], 0, 1, "int64"))
            iterator = iter(tce.ResumableDataset(rows.map(lambda x: 2 * x, 2)))
            step = tf.function(lambda: next(iterator) + next(iterator))
            print(int(step()), int(step()))
        """
        self.assertEqual(util.script(source).stdout, "2 10\n")

    @util.parameterized.product(kind=list(KINDS), mode=["auto", "state"])
    def test_a_zip_and_a_break_give_whole_epochs(self, kind, mode):
        a, b, c = (tce.ResumableDataset(KINDS[kind](), mode=mode) for _ in range(3))
        with self.assertSilent():
            for epoch in range(3):
                self.assertLen(list(zip(a, b, strict=False)), 4)
                self.assertLen(list(itertools.islice(c, 4)), 4)
                if epoch:  # Both with and without a look in between.
                    self.assertEqual([data.epoch for data in (a, b, c)], [epoch + 1] * 3)
            live = self.resume(b, tce.ResumableDataset(KINDS[kind](), mode=mode))
            self.assertEqual((live.epoch, len(list(live))), (3, 4))

    @util.parameterized.product(kind=list(KINDS), asks=[False, True])
    def test_a_save_at_the_last_batch(self, kind, asks):
        saved = tce.ResumableDataset(KINDS[kind]())
        for x in saved:
            if x == 3:
                live = self.resume(saved, tce.ResumableDataset(KINDS[kind]()))
        with self.assertSilent() if asks else self.assertWarnsOnce("range\\(data.epoch, n\\)"):
            lengths = [len(list(live)) for _ in range(live.epoch if asks else 1, 3)]
        self.assertEqual(lengths, [0, 4, 4] if asks else [4, 4])

    @util.parameterized.parameters(tce.Checkpoint, tf.train.Checkpoint)
    def test_its_iterator_is_saved(self, cls):
        saved, live = (iter(tce.ResumableDataset(D.range(9).shuffle(9))) for _ in range(2))
        next(saved), list(live)
        with self.assertSilent():
            cls(it=live).read(cls(it=saved).write(self.prefix)).assert_consumed()
        self.assertEqual(epochs(live, 1), epochs(saved, 1))

    @util.slow
    def test_a_very_deep_pipeline(self):
        def make():
            return functools.reduce(D.concatenate, [pipelines.shuffled(2)] * 400)

        with self.assertWarnsOnce("from epoch 0, since it is more than 150 stages deep"):
            saved = advanced(make(), 803)
        self.assertEqual(epochs(self.resume(saved, advanced(make(), 0)), 1), epochs(saved, 1))

    def test_an_exhausted_generator_ends_an_endless_repeat(self):
        once = iter(range(3))
        data = tce.ResumableDataset(pipelines.generated(lambda: once).shuffle(3).repeat())
        self.assertCountEqual(map(int, data), range(3))


class ChangedDataTest(DataCase):
    def write_lines(self, lines, name="rows"):
        (self.dir / name).write_text("".join(f"{line}\n" for line in lines))
        return str(self.dir / name)

    @util.parameterized.product(kind=["pairs", "file", "keras"], wrap=[iter, tce.ResumableDataset])
    def test_another_vocabulary(self, kind, wrap):
        def make(words):
            if kind == "keras":
                return wrap(D.from_tensor_slices(["a"]).map(layers.StringLookup(vocabulary=words)))
            contents = tf.lookup.KeyValueTensorInitializer(words, [0, 1, 2])
            if kind == "file":
                contents = tf.lookup.TextFileInitializer(
                    self.write_lines(words, "".join(words)), tf.string, -2, tf.int64, -1
                )
            return wrap(
                D.from_tensor_slices(["a"]).map(tf.lookup.StaticHashTable(contents, -1).lookup)
            )

        layers = tf.keras.layers
        saved = make(["a", "b", "c"])
        self.resume(saved, make(["a", "b", "c"]))
        with self.assertRaisesRegex(tce.errors.PipelineChangedError, "table, or the vocabulary"):
            self.resume(saved, make(["c", "a", "b"]))

    @util.parameterized.parameters(lambda rows: ["head", *rows], lambda rows: rows[::-1])
    def test_an_edited_file(self, edit):
        rows = [f"row {n:02}" for n in range(20)]
        saved = advanced(tf.data.TextLineDataset(self.write_lines(rows)), 5)
        live = advanced(tf.data.TextLineDataset(self.write_lines(edit(rows))), 0)
        self.assertRaisesRegex(tce.errors.PipelineChangedError, "digest", self.resume, saved, live)

    @util.parameterized.parameters("restart", "restart_epoch")
    def test_a_restart_never_reads_the_old_file_cache(self, policy):
        def make(factor, batch=1):
            return advanced(
                D.range(3).map(lambda x: x * factor).cache(self.prefix + "c").batch(batch), 0
            )

        saved = make(1)
        list(saved)
        live = self.resume(saved, make(1, batch=3), on_pipeline_change=policy)
        self.assertEqual(epochs(live, 1), [[[[0, 1, 2]]]])
        with self.assertRaisesRegex(tce.errors.PipelineChangedError, "delete its files"):
            self.resume(saved, make(10), on_pipeline_change=policy)
        for path in self.dir.glob("ckptc*"):
            path.unlink()
        live = self.resume(saved, make(10), on_pipeline_change=policy)
        self.assertEqual(epochs(live, 1), [[[[0]], [[10]], [[20]]]])

    def test_a_checkpoint_holds_no_data_unless_it_is_asked_to(self):
        path = self.write_lines([f"private {n}" for n in range(30)], "secret")
        suffix = tf.constant("private suffix")
        rows = D.from_tensors("private row").concatenate(tf.data.TextLineDataset(path))
        dataset = rows.map(lambda row: row + suffix).cache().shuffle(9).repeat()
        for mode, is_stored in ("auto", False), ("state", True):
            tce.Checkpoint(data=advanced(dataset, 35, mode=mode)).write(self.prefix)
            stored = util.data_file(self.prefix).read_bytes()
            self.assertEqual(b"private" in stored, is_stored)
            self.assertNotIn(b"secret", stored)


class ResumeCostTest(DataCase):
    def counted(self, dataset, log, kind):
        def note(x):
            log.append((kind, int(x)))
            return x

        return dataset.map(lambda x: tf.reshape(tf.numpy_function(note, [x], x.dtype, False), []))

    @util.parameterized.product(
        is_known=[False, True], is_distributed=[False, True], batch_first=[False, True]
    )
    def test_at_most_one_pass_is_read_and_little_is_decoded(
        self, is_known, is_distributed, batch_first
    ):
        strategy = tf.distribute.MirroredStrategy(["/cpu:0", "/cpu:1"])

        def make(log):
            rows = D.range(200) if is_known else D.range(200).filter(lambda x: x >= 0)
            rows = self.counted(rows, log, "read").shuffle(10)
            if batch_first:
                dataset = self.counted(rows, log, "decode").batch(4, drop_remainder=True).repeat()
            else:
                dataset = self.counted(rows.repeat(), log, "decode").batch(4)
            return strategy.experimental_distribute_dataset(dataset) if is_distributed else dataset

        gc.collect()  # An earlier test's iterator may take a minute to end, and stall this replay.
        log, following = [], []
        with self.assertSilent():
            saved = advanced(make([]), 50 * 4 + 30)
            live = self.resume(saved, advanced(make(log), 0))
        for _ in range(2):  # Past the pass's end, and a save from there.
            following += map(plain, itertools.islice(live, 30))
            self.assertEqual(following[-30:], list(map(plain, itertools.islice(saved, 30))))
            live = self.resume(live, advanced(make([]), 0))
        # A strategy prefetches without a bound, so only what precedes the next row counts.
        before = [kind for kind, _ in log[: log.index(("decode", following[0][0][0]))]]
        self.assertBetween(before.count("read"), 120, 199)
        self.assertLess(before.count("decode"), 60)

    @util.parameterized.parameters(
        (lambda: D.range(5).repeat().shuffle(3), "shuffle"),
        (lambda: D.sample_from_datasets([D.range(3).repeat()] * 2), "sample_from_datasets"),
    )
    def test_a_pipeline_that_cannot_be_entered_names_the_other_mode(self, make, stage):
        with self.assertWarnsOnce(f'{stage} comes after repeat.*mode="state"'):
            tce.ResumableDataset(make())
        with self.assertSilent():
            saved, live = advanced(make(), 99, mode="state"), advanced(make(), 0, mode="state")
            with mock.patch.object(tce._src.data.cursor.Cursor, "next") as read:
                self.resume(saved, live)
        self.assertEqual((read.call_count, next(iter(live))), (0, next(iter(saved))))

    def test_an_order_that_varies_is_said_once_and_then_accepted(self):
        def make():
            return D.range(8).interleave(lambda n: D.range(99 * n), 4, 1, AUTO, False)

        with self.assertWarnsOnce('deterministic=False.*mode="state"'):
            saved = advanced(make(), 500)
        self.assertEqual(self.resume(saved, advanced(make(), 0)).position, 500)

    def test_python_code_that_draws_is_named_at_the_first_element(self):
        data = tce.ResumableDataset(lambda _: pipelines.generated(lambda: np.random.permutation(9)))
        with self.assertWarnsOnce("global generator"):
            next(iter(data)), epochs(data, 2)


if __name__ == "__main__":
    tf.test.main()
