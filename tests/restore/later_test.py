"""A later restore replaces what an earlier one left waiting, unless they are of different parts."""

import functools
import gc
import os
import unittest

import tensorflow as tf

import tf_ckpt_ext as tce
from tests import util
from tests.restore.carry_test import LazyModule
from tests.restore.identity_test import Lazy, X, built, stack
from tests.restore.sweep_test import Training

optimizers = tf.keras.optimizers


class LaterTest(util.TestCase):
    @util.parameterized.product(
        cls=[optimizers.Adam, optimizers.LossScaleOptimizer], by_manager=[True, False]
    )
    def test_an_unbuilt_optimizer_forgets_the_abandoned_run(self, cls, by_manager):
        def job():
            run = Training(cls)
            return run, tce.CheckpointManager(tce.Checkpoint(**run.objects), self.dir, 9)

        first, manager = job()
        start = manager.save()
        first.step()
        expected = [tf.identity(v) for v in first.model.weights + first.optimizer.variables]
        first.step(), first.step(), manager.save()
        run, manager = job()
        with self.assertSilent():
            self.assertEndsWith(manager.restore_or_initialize(), "ckpt-2")
            (manager.rollback if by_manager else manager.checkpoint.restore)(start)
            self.assertEqual(util.keys(manager.save(7)), util.keys(start))
            run.step()
        self.assertSameValues(run.model.weights + run.optimizer.variables, expected)
        self.assertNotIn("build", vars(run.optimizer))

    def test_a_module_forgets_it_after_a_rollback(self):
        saved, live = LazyModule(), LazyModule()
        manager = tce.CheckpointManager(tce.Checkpoint(m=saved), self.dir, 9)
        start = manager.save()
        saved.build(7.0), manager.save()
        manager = tce.CheckpointManager(tce.Checkpoint(m=live), self.dir, 9)
        manager.restore_or_initialize(), manager.rollback(start)
        live.build(0.0)
        self.assertEqual([live.weight[0], live.parts[0]], [0, 1])

    def test_parts_from_different_files(self):
        class Whole(tf.keras.layers.Layer):
            def build(self, shape):
                self.encoder, self.decoder = Lazy("a"), Lazy("b")

            def call(self, x):
                return self.decoder(self.encoder(x))

        parts, live = {"encoder": built(Lazy("a")), "decoder": built(Lazy("b"))}, Whole()
        checkpoint = tce.Checkpoint(model=live)
        for number, (name, part) in enumerate(parts.items()):
            saved = tce.Checkpoint(
                model=tce.Checkpoint(**{name: part}), **{name: tf.Variable(number + 1)}
            )
            checkpoint.read(saved.write(f"{self.prefix}-{number}"))
        self.assertAllEqual(live(X), parts["decoder"](parts["encoder"](X)))
        checkpoint.encoder, checkpoint.decoder = tf.Variable(0), tf.Variable(0)
        self.assertEqual([checkpoint.encoder, checkpoint.decoder], [1, 2])

    @util.parameterized.named_parameters(
        ("one_checkpoint", 2000, "same"),
        ("a_new_one_each_time", 150, "new"),
        ("by_name", 150, "saver"),
    )
    @unittest.skipUnless(os.path.isdir("/proc/self/fd"), "It reads /proc.")
    @util.slow
    def test_an_evaluator_holds_no_more_after_many_restores(self, rounds, how):
        weight, slots = tf.Variable(1.0, name="w"), tf.Variable(tf.zeros([5 << 20]), name="s")
        module = tf.Module()
        module.weight, module.slots = weight, slots
        if how == "saver":
            path = tce.Saver([weight, slots]).save(None, self.prefix)
        else:
            path = tce.Checkpoint(m=module, other=slots).write(self.prefix)
        del module.slots
        evaluator = tce.Checkpoint(m=module)

        def after(count):
            for _ in range(count):
                (tce.Checkpoint(m=module) if how == "new" else evaluator).restore(
                    path
                ).expect_partial()
            return len(os.listdir("/proc/self/fd"))

        (
            gc.collect(),
            gc.disable(),
            self.addCleanup(gc.enable),
        )  # Nothing may wait for the collector.
        descriptors = after(20)
        self.assertLessEqual(after(rounds), descriptors)
        self.assertLen(
            [obj for obj in gc.get_objects() if type(obj).__name__ == "PendingValues"], 1
        )
        self.assertTrue(tce.verify(evaluator.write(self.dir / "evaluator")).ok)


class ReachTest(util.TestCase):
    def test_a_variable_that_is_listed_and_not_reached(self):
        class Hiding(tf.keras.layers.Layer):
            def __init__(self):
                super().__init__()
                hidden = tf.Variable(1.0, name="hidden")
                self.get = lambda: hidden

            @property
            def variables(self):
                return [self.get()]

        class Weighted(tf.keras.losses.Loss):
            def __init__(self):
                super().__init__()
                self.weight = tf.Variable(1.0, name="loss_weight")

        model = stack("a")
        model.compile("sgd", loss := Weighted())
        for obj, variable in [(layer := Hiding(), layer.get()), (model, loss.weight)]:
            with self.assertSilent():
                tce.Checkpoint(m=obj, v=variable).write(self.prefix)
            checkpoint = tce.Checkpoint(m=obj)
            with self.assertWarnsOnce(f"^m has variables .* not saved: {variable.name[:-2]}"):
                checkpoint.write(self.prefix), checkpoint.write(self.prefix)

    @unittest.skipUnless(hasattr(optimizers, "MultiOptimizer"), "This Keras lacks it.")
    def test_inner_optimizers_that_an_older_writer_left_out(self):
        saved, built, unbuilt = (Training(optimizers.MultiOptimizer) for _ in range(3))
        saved.step(), saved.step(), built.step()
        path = tf.train.Checkpoint(**saved.objects).write(self.prefix)
        for run in (built, unbuilt):
            with self.assertWarnsOnce("did not save optimizer/.*starts afresh"):
                tce.Checkpoint(**run.objects).read(path, strict=True)
                run.step()
            self.assertEqual(int(run.optimizer.iterations), 3)
        path = tce.Saver(saved.objects).save(None, self.dir / "saver")
        old = {
            key: tf.Variable(tf.train.load_variable(path, key))
            for key in util.keys(path)
            if "_appended" not in key
        }
        with self.assertWarnsOnce("did not save optimizer/"):
            tce.Saver(built.objects).restore(None, tce.Saver(old).save(None, self.dir / "old"))
        self.assertEqual(int(built.optimizer.iterations), 2)

    def test_a_saver_of_loose_variables_refreshes_a_normalization(self):
        saved, live = (tf.keras.layers.Normalization(name="scale") for _ in "ab")
        saved.adapt(X), live.build(X.shape)
        path = tce.Saver(dict(zip("abc", saved.weights, strict=True))).save(None, self.prefix)
        tce.Saver(dict(zip("abc", live.weights, strict=True))).restore(None, path)
        self.assertAllEqual(live(X), saved(X))

    def test_a_saver_stores_vocabularies(self):
        saved, fresh, other = (tf.keras.layers.StringLookup() for _ in range(3))
        saved.adapt(["b", "a", "b"]), other.adapt(["c"])
        path = tce.Saver({"words": saved}).save(None, self.prefix)
        tce.Saver({"words": fresh}).restore(None, path)
        self.assertEqual(fresh.get_vocabulary(), saved.get_vocabulary())
        with self.assertRaisesRegex(tce.errors.MismatchError, "words was saved with another vocab"):
            tce.Saver({"words": other}).restore(None, path)

    def test_a_warm_start_names_a_layer_that_has_no_vocabulary(self):
        def make(words):
            lookup = tf.keras.layers.StringLookup(vocabulary=words, name="words")
            return tce.Checkpoint(lookup=lookup, model=stack("a"))

        path = make(["a"]).write(self.prefix)
        with self.assertSilent():
            tce.warm_start(make(["a"]), path)
        with self.assertWarnsOnce("no vocabulary.*: words"):
            tce.warm_start(make(None), path)


class TwoPhases(tf.keras.Model):
    def __init__(self):
        super().__init__()
        self.body, self.head = tf.keras.layers.Dense(2), tf.keras.layers.Dense(2)

    def call(self, x, is_late=False):
        return self.head(self.body(x)) if is_late else self.body(x)


class BuiltAfterTheSaveTest(util.TestCase):
    def start(self, seed=1):
        tf.random.set_seed(None) if seed is None else tf.keras.utils.set_random_seed(seed)
        self.manager = tce.CheckpointManager(tce.Checkpoint(model=TwoPhases()), self.dir, 1)
        self.manager.restore_or_initialize()
        return functools.partial(self.manager.checkpoint.model, tf.ones([1, 2]))

    @util.parameterized.product(early_steps=[0, 1], idle_starts=[0, 1])
    def test_it_is_built_as_it_would_have_been(self, early_steps, idle_starts):
        step = self.start()
        for _ in range(early_steps):
            step()
            self.manager.checkpoint.model.body.bias.assign([1, 2])
        self.manager.save()
        expected = step(is_late=True)
        with self.assertSilent():
            for _ in range(idle_starts):
                self.start(), self.manager.save()
            self.assertAllEqual(self.start()(is_late=True), expected)

    def test_without_a_seed_that_is_said(self):
        self.start(None)(), self.manager.save()
        step = self.start(None)
        with self.assertSilent():
            step()
        with self.assertWarnsOnce("saved before model/head was built"):
            step(is_late=True)

    def test_no_other_restore_passes_over_it(self):
        step = self.start()
        path = self.manager.save()
        step()
        self.assertRaisesRegex(tce.errors.MismatchError, "no value", self.manager.rollback, path)
        tce.Checkpoint(model=(model := TwoPhases())).restore(path, strict=True)
        self.assertRaisesRegex(tce.errors.MismatchError, "no value", model, tf.ones([1, 2]))

    def test_a_layer_with_carried_values_still_needs_all(self):
        step = self.start()
        self.manager.checkpoint.model.body.use_bias = False
        step(), self.manager.save()
        self.start(), self.manager.save()
        self.assertRaisesRegex(tce.errors.MismatchError, "body/bias has no value", self.start())


if __name__ == "__main__":
    tf.test.main()
