"""What a manager saves unasked: the global generators, and how the optimizers were set up."""

import contextlib
import io
import random

import keras
import numpy as np
import tensorflow as tf

import tf_ckpt_ext as tce
from tests import util

KEY = "_TF_CKPT_EXT/generators"


def draw():
    return [random.random(), np.random.rand(), float(keras.random.normal(()))]


class Nested(keras.layers.Layer):
    """Its build draws seeds, and makes a layer whose own build draws later."""

    def __init__(self, depth):
        super().__init__()
        self.depth = depth

    def build(self, shape):
        self.scale = self.add_weight(shape=(), initializer="random_normal")
        self.shift = self.add_weight(shape=(), initializer=lambda *_, **__: tf.random.normal([]))
        self.inner = Nested(self.depth - 1) if self.depth else keras.layers.Dense(2)

    def call(self, x):
        return self.inner(x * self.scale + self.shift)


class GeneratorsTest(util.TestCase):
    def manager(self, directory=None, **objects):
        checkpoint = tce.Checkpoint(**objects, step=tf.Variable(0))
        return tce.CheckpointManager(checkpoint, directory or self.dir, None)

    @util.parameterized.parameters("restore_or_initialize", "restore", "rollback")
    def test_they_resume(self, how):
        draw()
        path, expected = self.manager().save(), [draw(), draw()]
        manager = self.manager()
        with self.assertSilent():
            if how == "restore":
                manager.checkpoint.restore(path).assert_consumed()
            else:
                getattr(manager, how)(*[path][: how == "rollback"])
        self.assertEqual([draw(), draw()], expected)
        tf.train.Checkpoint(step=tf.Variable(0)).restore(path).assert_consumed()

    def test_eager_ops_resume_under_a_seed_and_none_is_set(self):
        manager = self.manager()
        manager.save(), manager.restore_or_initialize()
        self.assertEqual(tf.compat.v1.get_seed(None), (None, None))
        tf.random.set_seed(1)
        manager.save()
        expected = tf.random.normal([3])
        manager.restore_or_initialize()
        self.assertAllEqual(tf.random.normal([3]), expected)

    def test_no_other_restore_sets_them(self):
        manager, other = self.manager(self.dir / "a"), self.manager(self.dir / "b")
        own, foreign = manager.save(), other.save()
        expected = draw()
        manager.checkpoint.restore(foreign)
        self.assertNotEqual(draw(), expected)
        tce.Checkpoint(step=tf.Variable(0)).restore(own)
        self.assertNotEqual(draw(), expected)

    @util.parameterized.product(saved_step=[0, 1], is_compiled=[False, True], stops=[1, 2])
    def test_a_build_shifts_them_only_if_it_did_so_before(self, saved_step, is_compiled, stops):
        def start():
            keras.utils.set_random_seed(0)
            model = keras.Sequential([Nested(2), keras.layers.Dropout(0.1)])
            call = tce.function(model) if is_compiled else model

            def step():
                call(tf.ones([1, 2]))
                return random.random(), float(tf.random.normal([]))

            return self.manager(model=model), step

        manager, step = start()
        for _ in range(saved_step):
            step()
        manager.save()
        expected = [step(), step()]
        for stop in range(stops):
            manager, step = start()
            manager.restore_or_initialize()
            if stop < stops - 1:
                manager.save()  # Before anything is built.
        self.assertEqual([step(), step()], expected)

    def test_a_record_that_cannot_be_used_does_not_stop_the_restore(self):
        path = self.manager().save()
        for text in ['{"version": 9}', '{"version": 1, "states": "x", "unbuilt": []}']:
            util.rewrite(path, KEY, text)
            with self.assertWarnsOnce("restored without its global random generators"):
                self.assertEqual(self.manager().restore_or_initialize(), path)

    def test_in_a_session(self):
        with self.graph_session() as session:
            manager = self.manager()
            session.run(manager.checkpoint.step.initializer)
            manager.save()
            expected = np.random.rand()
            manager.restore_or_initialize()
        self.assertEqual(np.random.rand(), expected)


class OptimizerEditsTest(util.TestCase):
    def setUp(self):
        super().setUp()
        self.weight = keras.Variable([1.0])

    def start(self, optimizer, *, by_hand=False):
        """Returns the manager, and what its restore has printed."""
        self.optimizer = optimizer
        checkpoint = tce.Checkpoint(weight=self.weight, optimizer=optimizer)
        manager = tce.CheckpointManager(checkpoint, self.dir, None)
        with contextlib.redirect_stdout(io.StringIO()) as out, self.assertSilent():
            if by_hand:
                checkpoint.restore(manager.latest_checkpoint)
            else:
                manager.restore_or_initialize()
        return manager, out.getvalue()

    def step(self):
        self.optimizer.apply([tf.ones([1])], [self.weight])
        return float(getattr(self.optimizer, "inner_optimizer", self.optimizer).learning_rate)

    @util.parameterized.product(by_hand=[False, True], is_wrapped=[False, True])
    def test_an_edited_rate_takes_effect_and_another_keeps_its_value(self, by_hand, is_wrapped):
        def job(rate):
            optimizer = keras.optimizers.Adam(rate)
            wrapped = keras.optimizers.LossScaleOptimizer(optimizer) if is_wrapped else optimizer
            manager, said = self.start(wrapped, by_hand=by_hand)
            used = self.step()
            optimizer.learning_rate = used / 2  # The loop's own decay.
            manager.save()
            return used, said

        self.assertEqual(job(0.5), (0.5, ""))
        self.assertEqual(job(0.5), (0.25, ""))
        used, said = job(2.0)
        self.assertEqual(used, 2.0)
        self.assertRegex(said, r"^Edited .* now in effect: .*learning_rate was 0.5, is 2.0.\n$")
        self.assertEqual(job(2.0), (1.0, ""))

    def test_another_edit_is_named(self):
        manager, _ = self.start(keras.optimizers.AdamW(weight_decay=0.01))
        self.step(), manager.save()
        _, said = self.start(keras.optimizers.AdamW(weight_decay=0.5))
        self.assertIn("AdamW: weight_decay was 0.01, is 0.5", said)

    def test_only_the_first_restore_looks_and_never_a_rollback(self):
        manager, _ = self.start(keras.optimizers.SGD(0.5))
        self.step()
        first = manager.save()
        manager, _ = self.start(keras.optimizers.SGD(0.25))
        self.assertEqual(self.step(), 0.25)
        manager.checkpoint.restore(first)
        self.assertEqual(self.step(), 0.5)

        self.optimizer = keras.optimizers.SGD(0.125)
        checkpoint = tce.Checkpoint(weight=self.weight, optimizer=self.optimizer)
        manager = tce.CheckpointManager(checkpoint, self.dir, None)
        manager.rollback(first)
        self.assertEqual(self.step(), 0.5)
        manager.save()
        self.assertIn("was 0.5, is 0.125", self.start(keras.optimizers.SGD(0.125))[1])

    def test_a_rate_that_training_has_left_is_no_edit(self):
        manager, _ = self.start(optimizer := keras.optimizers.SGD(0.5))
        self.step(), manager.save()
        optimizer.learning_rate = 0.125
        self.assertEqual(self.start(optimizer)[1], "")
        self.assertEqual(self.step(), 0.5)


if __name__ == "__main__":
    tf.test.main()
