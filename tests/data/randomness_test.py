"""A rewritten pipeline is as random as it was, and no held-out row moves."""

import itertools
import os
import unittest

import numpy as np
import tensorflow as tf

import tf_ckpt_ext as tce
from tests import pipelines, util
from tests.data.resumable_test import DataCase, advanced
from tests.pipelines import AUTO, D, epochs, noise, plain

keras = tf.keras
# Each gives the epochs of a dataset.
WRAPPERS = {"resumable": tce.ResumableDataset, "reproducible": tce.reproducible}


def values(data):
    return np.array([np.asarray(element) for element in data])


@util.parameterized.named_parameters(WRAPPERS.items())
class StaysRandomTest(util.TestCase):
    def test_epochs_passes_elements_ops_and_runs_differ(self, wrap):
        def make():
            layer, generator = keras.layers.GaussianNoise(1.0), tf.random.get_global_generator()

            def draw(_):
                looped = tf.map_fn(noise, tf.zeros([2]))
                by_layer = [layer(tf.zeros([]), training=True) for _ in range(2)]
                by_generator = [generator.normal([]) for _ in range(2)]
                return tf.stack([noise(), noise(), *tf.unstack(looped), *by_layer, *by_generator])

            inner = D.range(2).flat_map(lambda _: D.range(2).map(draw))
            return wrap(inner.concatenate(D.range(2).map(draw, AUTO)).repeat(2))

        data = make()
        drawn = np.stack([values(data), values(data)])
        self.assertLen(np.unique(drawn), 2 * 12 * 8)
        self.assertEmpty(np.intersect1d(values(make())[:, :6], drawn))

    def test_distributions(self, wrap):
        dataset = D.range(2000).map(pipelines.every_op, AUTO).batch(2000)
        for ours, stock in zip(*(next(iter(d)) for d in (wrap(dataset), dataset)), strict=True):
            ours, stock = (np.asarray(x, float) for x in (ours, stock))
            self.assertEqual(ours.shape, stock.shape)
            scale = stock.std(0).max()
            self.assertAllClose(ours.mean(0), stock.mean(0), atol=0.2 * scale)
            self.assertAllClose(ours.std(0), stock.std(0), atol=0.25 * scale)

    def test_a_shuffle_is_uniform(self, wrap):
        orders = values(wrap(D.range(3).shuffle(3).batch(3).repeat(600)))
        counts = np.unique(orders, axis=0, return_counts=True)[1]
        self.assertAllInRange(counts, 55, 150)
        self.assertLen(counts, 6)

    def test_a_seeded_shuffle_keeps_its_order(self, wrap):
        for name in ("shuffle_batch_repeat", "two_shuffles", "shuffle_cache_shuffle", "resample"):
            make = pipelines.SEEDED[name]
            self.assertEqual(epochs(wrap(make(None)), 3), epochs(make(None), 3), name)

    def test_a_seed_of_its_own_holds_in_every_run_and_keeps_a_mask_aligned(self, wrap):
        def make():
            def augmented(rows):
                layer = keras.layers.GaussianNoise(1.0, seed=3)
                cropped = rows.map(lambda x: tf.image.random_crop(x, [2], seed=1), AUTO)
                return cropped.map(lambda x: layer(x, training=True), AUTO)

            rows = D.from_tensors(tf.range(50.0)).repeat(8)
            return wrap(D.zip(augmented(rows), augmented(rows)))

        data = make()
        first, second = values(data), values(data)
        self.assertAllEqual(first[:, 0], first[:, 1])
        self.assertAllEqual(values(make()), first)
        self.assertLen(np.unique([first, second]), 2 * 8 * 2)

    def test_the_global_seed(self, wrap):
        dataset, runs = D.range(30).shuffle(30), []
        for seed in (1, 1, 2):
            tf.random.set_seed(seed)
            runs.append((values(wrap(dataset)).tolist(), float(noise())))
        self.assertEqual(runs[0], runs[1])
        self.assertNotEqual(runs[0][0], runs[2][0])
        tf.random.set_seed(1)
        self.assertEqual(float(noise()), runs[0][1])

    def test_a_cache_is_filled_once(self, wrap):
        count = tf.Variable(0)
        rows = D.range(5).map(lambda _: noise() + 0 * float(count.assign_add(1))).cache()
        data = wrap(rows.repeat(2))
        first = values(data)
        self.assertEqual((count.numpy(), list(first[:5])), (5, list(first[5:])))
        self.assertAllEqual(values(data), first)
        self.assertEqual(count.numpy(), 5 if wrap is tce.ResumableDataset else 10)

    def test_an_empty_endless_repeat_does_not_hang(self, wrap):
        rows = D.range(3).shuffle(3).filter(lambda x: x > 5)
        self.assertEmpty(list(wrap(rows.repeat().take_while(lambda x: True))))

    def test_tables_and_variables_stay_live(self, wrap):
        table, scale = tf.lookup.experimental.MutableHashTable("int64", "int64", 0), tf.Variable(1)
        data = wrap(D.range(1).shuffle(2).map(lambda x: (table.lookup(x), scale * 1, noise())))
        list(data), table.insert(np.int64(0), np.int64(7)), scale.assign(2)
        self.assertEqual(plain(next(iter(data)))[:2], [7, 2])

    def test_a_split_of_a_cached_shuffle(self, wrap):
        rows = D.range(40).shuffle(40, seed=1).cache()
        data = wrap(rows.take(25).shuffle(9))
        trained = {int(x) for _ in range(3) for x in data}
        self.assertCountEqual([*trained, *map(int, rows.skip(25))], range(40))


class ReproducibleTest(util.TestCase):
    @util.parameterized.named_parameters(
        util.table(
            ((name, name) for name in pipelines.PIPELINES if name in pipelines.FOR_REPRODUCIBLE),
            fast_step=12,
        )
    )
    def test_every_pipeline(self, name):
        pipelines.make_files(self.dir)
        saved, live = (tce.reproducible(pipelines.PIPELINES[name](self.dir)) for _ in range(2))
        for position in (0, 2, 99):
            iterator, resumed = iter(saved), iter(live)
            list(itertools.islice(iterator, position))
            with self.assertSilent():
                tce.Checkpoint(it=resumed).read(tce.Checkpoint(it=iterator).write(self.prefix))
            self.assertEqual(epochs(resumed, 1), epochs(iterator, 1))

    def test_a_restore_holds_for_later_iterators_too(self):
        def make():
            return tce.reproducible(D.range(500).shuffle(9, seed=1).map(lambda x: (x, noise())))

        saved, live = make(), make()
        list(saved)
        next(iterator := iter(saved))
        tce.Checkpoint(it=iter(live)).read(tce.Checkpoint(it=iterator).write(self.prefix))
        self.assertEqual(epochs(live, 2), epochs(saved, 2))

    def test_it_is_an_ordinary_dataset(self):
        plain_one, dataset = D.range(3), pipelines.augmented()
        self.assertIs(tce.reproducible(plain_one), plain_one)
        result = tce.reproducible(dataset)
        self.assertEqual((len(result), result.element_spec), (3, dataset.element_spec))
        self.assertEqual(tce.reproducible(dataset.repeat()).cardinality(), -1)
        count = tf.function(lambda: tce.reproducible(D.range(5).shuffle(5)).reduce(0, _add_one))
        self.assertEqual(count(), 5)
        self.assertRaisesRegex(TypeError, "takes a tf.data.Dataset", tce.reproducible, [1])

    @util.parameterized.product(one_shot=[False, True], control_flow_v2=[False, True])
    def test_in_a_session(self, one_shot, control_flow_v2):
        v1, results = tf.compat.v1, []
        self.addCleanup(v1.enable_control_flow_v2)
        (v1.enable_control_flow_v2 if control_flow_v2 else v1.disable_control_flow_v2)()
        for read in (0, 5, None, None):
            with self.graph_session() as session, self.assertSilent():
                stop = 6 if one_shot else v1.placeholder_with_default(np.int64(6), [])
                rows = v1.data.Dataset.range(stop).shuffle(6).map(pipelines.control_flow).cache()
                dataset = tce.reproducible(rows.shuffle(6).repeat().map(lambda x: x + noise(), 2))
                make = "make_one_shot_iterator" if one_shot else "make_initializable_iterator"
                iterator = getattr(dataset, make)()
                v1.add_to_collection(v1.GraphKeys.SAVEABLE_OBJECTS, tce.IteratorSaveable(iterator))
                element, saver = iterator.get_next(), tce.Saver()
                if not one_shot:
                    session.run(iterator.initializer)
                if read is None:
                    saver.restore(session, f"{self.prefix}-{(0, 5)[len(results) - 2]}")
                else:
                    [session.run(element) for _ in range(read)]
                    saver.save(session, self.prefix, read)
                results.append([session.run(element) for _ in range(15)])
        self.assertEqual(results[:2], results[2:])
        self.assertLen(np.unique(results), 30)

    def test_a_changed_pipeline(self):
        saved, live = (iter(tce.reproducible(D.range(9).shuffle(n))) for n in (3, 4))
        path = tce.Checkpoint(it=saved).write(self.prefix)
        with self.assertRaises(tce.errors.PipelineChangedError):
            tce.Checkpoint(it=live).read(path, on_pipeline_change="ignore")

    def test_a_split_without_a_seed_is_refused(self):
        rows = D.range(9).shuffle(9, reshuffle_each_iteration=False).skip(3)
        self.assertRaisesRegex(ValueError, "pass seed= to that shuffle", tce.reproducible, rows)

    @util.parameterized.parameters(iter, lambda dataset: iter(tce.reproducible(dataset)))
    def test_a_sampler_never_hangs(self, begin):
        for other, is_refused in (D.range(10, 40), True), (D.range(10, 40).repeat(), False):
            saved, live = (begin(D.sample_from_datasets([D.range(2), other], seed=1)) for _ in "ab")
            list(itertools.islice(saved, 15))
            with self.assertWarnsOnce("will be refused") if is_refused else self.assertSilent():
                path = tce.Checkpoint(it=saved).write(self.prefix)
            if is_refused:
                with self.assertRaisesRegex(tce.errors.PipelineChangedError, "had run out"):
                    tce.Checkpoint(it=live).read(path)
            else:
                tce.Checkpoint(it=live).read(path)
                self.assertEqual(next(live), next(saved))


def _add_one(count, _):
    return count + 1


class SplitTest(DataCase):
    @util.parameterized.parameters(
        lambda seed: D.range(40).shuffle(40, seed, False).skip(15),
        lambda seed: D.range(40).shuffle(40, seed).batch(2).cache().take(9).shuffle(5),
        lambda seed: D.range(40).shuffle(40, seed, False).enumerate().filter(lambda n, _: n > 9),
    )
    def test_without_a_seed_it_is_said_at_once_and_refused(self, make):
        with self.assertWarnsOnce("split.*pass seed= to that shuffle"):
            data = tce.ResumableDataset(make(None))
        epochs(data, 1)
        self.resume(data, data)
        for policy in ("error", "ignore"):
            with self.assertRaisesRegex(tce.errors.PipelineChangedError, "holds out other rows"):
                self.resume(data, tce.ResumableDataset(make(None)), on_pipeline_change=policy)
        with self.assertSilent():
            data = advanced(make(1), 3)
            self.assertEqual(epochs(self.resume(data, advanced(make(1), 0)), 2), epochs(data, 2))

    def test_it_keeps_the_live_order(self):
        rows = D.range(40).shuffle(40, reshuffle_each_iteration=False)
        trained = list(map(int, tce.ResumableDataset(rows.skip(15).shuffle(9))))
        self.assertCountEqual(trained + list(map(int, rows.take(15))), range(40))

    def test_a_look_that_has_moved_a_cached_shuffle(self):
        saved, live = (D.range(40).shuffle(40, seed=1).cache().skip(15) for _ in range(2))
        next(iter(D.zip(live, D.range(1)).take(0).concatenate(D.zip(live, D.range(1)))))
        with self.assertRaisesRegex(tce.errors.PipelineChangedError, "has another order"):
            self.resume(advanced(saved, 25), advanced(live, 0))


class LoaderTest(DataCase):
    def setUp(self):
        super().setUp()
        for n in range(12):
            pixels = tf.io.encode_png(tf.fill([2, 2, 3], tf.cast(n, tf.uint8)))
            tf.io.write_file(f"{self.dir}/images/{n % 2}/{n:02}.png", pixels)
            tf.io.write_file(f"{self.dir}/texts/{n % 2}/{n:02}.txt", f"private text {n}")

    def load(self, kind, **options):
        options = {"batch_size": 2, "shuffle": True, **options}
        if kind == "windows":
            rows = np.arange(12.0)
            return keras.utils.timeseries_dataset_from_array(rows, rows, 1, **options)
        if kind == "texts":
            return keras.utils.text_dataset_from_directory(
                self.dir / kind, verbose=False, **options
            )
        options = {"image_size": (2, 2), "label_mode": "categorical", "verbose": False, **options}
        return keras.utils.image_dataset_from_directory(self.dir / kind, **options)

    @util.parameterized.product(kind=["images", "texts", "windows"], count=[6, 8])
    def test_it_resumes_without_a_seed(self, kind, count):
        with self.assertSilent():
            saved = advanced(self.load(kind), count)
            live = self.resume(saved, advanced(self.load(kind), 0))
            again = self.resume(live, advanced(self.load(kind), 0))
            self.assertEqual([epochs(live, 2), epochs(again, 2)], [epochs(saved, 2)] * 2)
        stored = util.data_file(self.prefix).read_bytes()
        self.assertNotRegex(stored, b"private|" + os.fsencode(self.dir.name))

    def test_a_function_of_the_epoch(self):
        def make(is_shared):
            shared = self.load("texts")
            return lambda epoch: shared if is_shared else self.load("texts", seed=epoch + 1)

        for is_shared, count in itertools.product([False, True], [6, 8]):
            saved = advanced(make(is_shared), count)
            expected = epochs(self.resume(saved, advanced(make(is_shared), 0)), 3)
            self.assertEqual(epochs(saved, 3), expected)
            self.assertNotEqual(expected[1], expected[2])

    def test_another_file_is_another_pipeline(self):
        saved = advanced(self.load("texts"), 2)
        (self.dir / "texts/0/00.txt").rename(self.dir / "texts/0/99.txt")
        with self.assertRaisesRegex(tce.errors.PipelineChangedError, "components was"):
            self.resume(saved, advanced(self.load("texts"), 0))

    def test_a_split_is_told_the_seed_that_it_needs(self):
        saved = advanced(self.load("texts").take(4), 5)
        with self.assertRaises(tce.errors.PipelineChangedError) as caught:
            self.resume(saved, advanced(self.load("texts").take(4), 0))
        seed = int(str(caught.exception).split("loader seed=")[1].split(",")[0])
        live = self.resume(saved, advanced(self.load("texts", seed=seed).take(4), 0))
        self.assertEqual(epochs(live, 2), epochs(saved, 2))

    def test_fit_validates_alike_in_every_process(self):
        def run(directory):
            model = keras.Sequential(
                [keras.layers.Flatten(), keras.layers.Dense(2, None, False, "ones")]
            )
            model.compile(keras.optimizers.SGD(0.0), "mse")
            data = {"x": self.load("images"), "validation_data": self.load("images")}
            history = tce.fit(model, **data, validation_steps=2, verbose=0, directory=directory)
            return history.history["val_loss"]

        with self.assertSilent():
            self.assertEqual(run(self.dir / "a"), run(self.dir / "b"))


class MachineTest(util.TestCase):
    @unittest.skipUnless(
        hasattr(os, "sched_getaffinity") and len(os.sched_getaffinity(0)) > 1, "It needs two cores."
    )
    def test_another_number_of_cores(self):
        source = """
import itertools, os, sys
if sys.argv[2] == "resume":
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
import tensorflow as tf, tf_ckpt_ext as tce
D = tf.data.Dataset
def make():
    inner = D.range(2).flat_map(lambda n: D.range(3).interleave(lambda m: D.range(n, m + 4)))
    return inner.interleave(lambda n: D.range(10 * n, 10 * n + 2))
both = tce.Checkpoint(data=tce.ResumableDataset(make()), it=iter(tce.reproducible(make())))
if sys.argv[2] == "resume":
    both.read(sys.argv[1])
else:
    [list(itertools.islice(stream, 5)) for stream in (both.data, both.it)]
    both.write(sys.argv[1])
print([[int(x) for x in stream] for stream in (both.data, both.data, both.it)])
"""
        first, second = (util.python("-c", source, self.prefix, w) for w in ("save", "resume"))
        self.assertEqual(first.stdout, second.stdout)


if __name__ == "__main__":
    tf.test.main()
