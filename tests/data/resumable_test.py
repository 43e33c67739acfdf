"""ResumableDataset resumes any deterministic pipeline exactly."""

import functools
import itertools
import pickle
import random
import time
from unittest import mock

import numpy as np
import tensorflow as tf

import tf_ckpt_ext as tce
from tests import pipelines, util
from tests.pipelines import PIPELINES, D, epochs, shuffled
from tf_ckpt_ext._src.data import reader

STAGES = [
    lambda d, n: d.shuffle(n + 1, seed=n),
    lambda d, n: d.shuffle(n + 2, seed=n, reshuffle_each_iteration=n > 1),
    lambda d, n: d.batch(n).map(tf.reduce_sum),
    lambda d, n: d.prefetch(n),
    lambda d, n: d.map(lambda x: x * 3 + n, num_parallel_calls=n),
    lambda d, n: d.filter(lambda x: x % 4 != n),
    lambda d, n: d.repeat(2).take(7),
    lambda d, n: d.skip(1),
    lambda d, n: d.cache(),
    lambda d, n: D.sample_from_datasets([d, D.range(n)], seed=n),
    lambda d, n: d.concatenate(shuffled(2, n)),
    lambda d, n: D.zip(d, shuffled(9, n)).map(tf.add),
    lambda d, n: d.interleave(lambda x: D.range(x, x + 2), n).take(7),
    lambda d, n: d.map(lambda x: x + tf.random.uniform([], 0, 99, tf.int64, seed=n)),
    lambda d, n: d.map(lambda x: x + tf.random.uniform([], 0, 99, tf.int64), n),
    lambda d, n: d.shuffle(n + 1),
    lambda d, n: d.shard(2, 0).repeat(n),
]


def can_store_state(dataset):
    try:
        next(iter(tce.ResumableDataset(dataset, mode="state")), None)
    except ValueError:
        return False
    return True


class EverywhereTest(util.TestCase):
    @util.parameterized.named_parameters(
        util.table(
            ((f"{name}_{mode}", name, mode) for name in PIPELINES for mode in ("auto", "state")),
            fast_step=19,
        )
    )
    def test_every_position(self, name, mode):
        pipelines.make_files(self.dir)
        make = functools.partial(PIPELINES[name], self.dir)
        if mode == "state" and not can_store_state(make()):
            self.skipTest("TensorFlow cannot serialize this pipeline.")
        keeps_order = name in pipelines.SEEDED and name not in pipelines.IN_ANOTHER_ORDER
        with self.warnings() as warnings:
            saves = pipelines.check_everywhere(make, mode, self.dir, has_stock_order=keeps_order)
        self.assertGreaterEqual(saves, 3)
        self.assertEqual([text for text in warnings if "will replay its data from" not in text], [])

    @util.parameterized.parameters(util.table(range(16), fast_step=8))
    def test_random_pipelines(self, seed):
        rng = random.Random(seed)
        stages = [(rng.choice(STAGES), rng.randint(1, 3)) for _ in range(rng.randint(2, 5))]

        def make():
            return functools.reduce(lambda d, stage: stage[0](d, stage[1]), stages, D.range(5))

        mode = rng.choice(["auto", "auto", "state"])
        self.assertGreaterEqual(pipelines.check_everywhere(make, mode, self.dir), 3)

    @util.slow
    def test_in_a_new_process(self):
        pipelines.make_files(self.dir)
        cases = {}
        for name, make in PIPELINES.items():
            expected, saves = pipelines.save_everywhere(
                functools.partial(make, self.dir), "auto", self.dir / name
            )
            cases[name] = expected, *saves[max(-2, -len(saves))]
        (self.dir / "cases").write_bytes(pickle.dumps(cases))
        source = """
            import pathlib, pickle
            from tests import pipelines
            folder = pathlib.Path(sys.argv[1])
            for name, case in reversed(pickle.loads((folder / "cases").read_bytes()).items()):
                print(name)
                data = tce.ResumableDataset(pipelines.PIPELINES[name](folder))
                pipelines.assert_resumes(data, *case)
        """
        self.assertLen(util.script(source, self.dir).stdout.split(), len(PIPELINES))

    @util.parameterized.product(
        name=[
            "range",
            "shuffle_batch_prefetch",
            "concatenate",
            "shuffle_cache",
            "table",
            "keras_layer",
            "generator",
            "keras_layer_then_shuffles",
            "curriculum",
            "shuffles_in_turn",
            "generators_in_turn",
            "from_start",
            "written_variable",
            "no_seed_cache",
            "no_seed_keras",
            "no_seed_uneven_passes",
        ],
        mode=["auto", "state"],
    )
    @util.slow
    def test_back_and_forth_in_one_object(self, name, mode):
        make = functools.partial(PIPELINES[name], None)
        if mode == "state" and not can_store_state(make()):
            self.skipTest("TensorFlow cannot serialize this pipeline.")
        expected, saves = pipelines.save_everywhere(make, mode, self.dir)
        data = tce.ResumableDataset(make(), mode=mode)
        for save in random.Random(0).sample(saves, 8):
            pipelines.assert_resumes(data, expected, *save)
        pipelines.assert_resumes(data, expected, *saves[1])  # A save after going back resumes too.
        prefix = tce.Checkpoint(data=data).write(self.prefix)
        pipelines.assert_resumes(tce.ResumableDataset(make(), mode=mode), expected, 2, 0, prefix)


def advanced(dataset, count, **options):
    data = tce.ResumableDataset(dataset, **options)
    stream = itertools.chain.from_iterable(itertools.repeat(data))
    for _ in range(count):
        next(stream)
    return data


class DataCase(util.TestCase):
    def resume(self, saved, live, **options):
        tce.Checkpoint(data=live).read(tce.Checkpoint(data=saved).write(self.prefix), **options)
        return live


class ResumableTest(DataCase):
    def test_a_loop_left_by_break_goes_on(self):
        data = advanced(D.range(5), 7)
        self.assertEqual((data.epoch, data.position, list(map(int, data))), (1, 2, [2, 3, 4]))
        self.assertEqual((data.epoch, data.position), (2, 0))

    def test_saver_and_stock_checkpoint(self):
        for mode in ("state", "replay"):
            saved = advanced(shuffled(), 8, mode=mode)
            first, second = (tce.ResumableDataset(shuffled(), mode=mode) for _ in range(2))
            tce.Saver([first]).restore(None, tce.Saver([saved]).save(None, self.prefix))
            tf.train.Checkpoint(d=second).read(tf.train.Checkpoint(d=saved).write(self.prefix))
            self.assertEqual([epochs(first, 2), epochs(second, 2)], [epochs(saved, 2)] * 2)

    def test_replay_stores_little(self):
        rows = D.range(2000).map(lambda n: tf.random.stateless_normal([1000], [n, 0]))
        sizes = {}
        for mode in ("state", "replay"):
            tce.Checkpoint(d=advanced(rows.shuffle(1000, seed=1), 1, mode=mode)).write(self.prefix)
            sizes[mode] = util.data_file(self.prefix).stat().st_size
        self.assertLess(sizes["replay"], 2000)
        self.assertGreater(sizes["state"], 3_000_000)

    def test_earlier_epochs_are_replayed_only_where_they_must_be(self):
        def make(stateful, calls):
            def count(x):
                calls.append(x)
                return x

            return shuffled().map(lambda x: tf.numpy_function(count, [x], tf.int64, stateful))

        for stateful, reads in ((False, range(2, 7)), (True, range(20, 25))):
            calls = []
            saved = advanced(make(stateful, []), 20, mode="replay")
            self.resume(saved, advanced(make(stateful, calls), 0, mode="replay"))
            self.assertIn(len(calls), reads)

    def test_an_endless_pipeline_replays_only_from_its_last_whole_state(self):
        def make():
            sampled = D.sample_from_datasets([D.range(1), shuffled(5)])
            return sampled.repeat()

        saved = advanced(make(), 300, mode="state")
        checkpoint = tce.Checkpoint(data=saved)
        for _ in range(30):
            next(iter(saved))
            checkpoint.write(self.prefix)
        state = saved._reader.position(for_save=False).state
        self.assertTrue(state is None or state.place.position > 300)
        live = self.resume(saved, tce.ResumableDataset(make(), mode="state"))
        self.assertEqual(
            *(list(map(pipelines.plain, itertools.islice(d, 9))) for d in (saved, live))
        )

    def test_a_long_replay_reports_progress(self):
        def make():
            return pipelines.generated(lambda: (time.sleep(0.05) or n for n in range(9)))

        saved, live = advanced(make(), 5), advanced(make(), 0)
        with mock.patch.object(reader, "_PROGRESS_SECONDS", 0.1), self.warnings() as warnings:
            self.resume(saved, live)
        self.assertRegex(warnings[0], "up to element 5 of epoch 0")

    def test_other_elements_in_a_replay(self):
        def make(start):
            return pipelines.generated(lambda: range(start, 9))

        variable = tf.Variable(1)
        path = tce.Checkpoint(d=advanced(make(0), 5), v=variable).write(self.prefix)
        variable.assign(2)
        for start, pattern in ((1, "differ from the digest"), (7, "has fewer")):
            live = advanced(make(start), 1)
            checkpoint = tce.Checkpoint(d=live, v=variable)
            with self.assertRaisesRegex(tce.errors.PipelineChangedError, pattern):
                checkpoint.read(path)
            self.assertEqual(
                (variable.numpy(), live.position, int(next(iter(live)))), (2, 1, start + 1)
            )
        for policy, rest in (("ignore", [6, 7, 8]), ("restart", list(range(1, 9)))):
            live = advanced(make(1), 0)
            tce.Checkpoint(d=live, v=variable).read(path, on_pipeline_change=policy)
            self.assertEqual((variable.numpy(), list(map(int, live))), (1, rest))

    def test_variables_that_the_pipeline_shares_with_the_checkpoint(self):
        def make(scale):
            layer, factor = (
                tf.keras.layers.Dropout(0.5),
                tf.Variable(scale),
            )  # A new seed each time.
            dataset = pipelines.floats().map(lambda x: factor * layer(x, training=True)).prefetch(3)
            return tce.Checkpoint(data=tce.ResumableDataset(dataset), layer=layer, factor=factor)

        saved, live = make(2.0), make(1.0)
        epochs(saved.data, 1), next(iter(saved.data))
        live.read(saved.write(self.prefix), strict=True)
        self.assertEqual(epochs(live.data, 2), epochs(saved.data, 2))

    def test_a_file_cache(self):
        def make():
            return shuffled().cache(str(self.dir / "cache")).shuffle(3, seed=2)

        saved = advanced(make(), 8)
        self.assertEqual(epochs(self.resume(saved, advanced(make(), 0)), 2), epochs(saved, 2))

    def test_tuning_may_change(self):
        def make(calls):
            return (
                shuffled()
                .map(lambda x: x + 1, calls)
                .batch(2, num_parallel_calls=calls)
                .prefetch(calls or 1)
            )

        saved = advanced(make(None), 4)
        self.assertEqual(epochs(self.resume(saved, advanced(make(2), 0)), 2), epochs(saved, 2))

    def test_modes_and_the_external_state_policy(self):
        noisy = D.range(5).map(lambda x: tf.numpy_function(abs, [x], tf.int64))
        with self.assertRaisesRegex(ValueError, "cannot serialize"):
            tce.ResumableDataset(noisy, mode="state")
        options = tf.data.Options()
        options.experimental_external_state_policy = tf.data.experimental.ExternalStatePolicy.IGNORE
        saved, live = (advanced(noisy.with_options(options), n, mode="state") for n in (3, 0))
        self.assertLen(list(self.resume(saved, live)), 2)
        self.assertRaisesRegex(ValueError, "mode must be", tce.ResumableDataset, noisy, mode="x")
        self.assertRaisesRegex(TypeError, "Expected a dataset", tce.ResumableDataset, iter(noisy))
        with self.assertRaisesRegex(RuntimeError, "tf.function"):
            tf.function(lambda: iter(live), autograph=False)()

    @util.parameterized.parameters(
        (
            lambda: D.range(5).map(tf.negative, 2, deterministic=False),
            "map runs with deterministic=False",
        ),
        (
            lambda: D.range(5).map(
                lambda x: tf.random.uniform_candidate_sampler([[x]], 1, 1, True, 9)[0]
            ),
            "randomness of map cannot be saved, since UniformCandidateSampler has no stateless",
        ),
    )
    def test_one_warning_for_what_cannot_be_exact(self, make, pattern):
        with self.assertWarnsOnce(pattern):
            data = tce.ResumableDataset(make())
            epochs(data, 2)
            tce.Checkpoint(data=data).write(self.prefix)

    def test_a_pipeline_that_draws_from_a_global_generator(self):
        def make():
            np.random.seed(1)
            return pipelines.generated(lambda: np.random.randint(99, size=9))

        saved, live = advanced(make(), 3), advanced(make(), 0)
        with self.assertWarnsOnce("global generator"):
            self.resume(saved, live)


if __name__ == "__main__":
    tf.test.main()
