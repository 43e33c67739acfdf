"""A loop's resume compares the steps that it does again with those of the run that was stopped."""

import contextlib
import io
import itertools
import shutil
import threading
from unittest import mock

import numpy as np
import tensorflow as tf

import tf_ckpt_ext as tce
from tests import util
from tf_ckpt_ext._src.manager import resume_check

keras = tf.keras
IDENTICAL = "The 3 steps that were done again are identical.\n"
X = np.random.default_rng(0).normal(size=(12, 8, 4)).astype("float32")


class Loop:
    """Saves after steps 1, 6, 11 and so on. `edit` changes a batch."""

    def __init__(self, directory, edit=lambda x: x, built=True, jit=None, seed=1, **options):
        keras.utils.set_random_seed(seed)
        layers = [keras.layers.Dense(5), keras.layers.BatchNormalization(), keras.layers.Dense(1)]
        self.model = keras.Sequential([keras.Input([4])] * built + layers)
        self.optimizer = options.pop("optimizer", None) or keras.optimizers.Adam(0.01)
        self.step, self.edit = tf.Variable(0), edit
        self.update = self.update if jit is None else tf.function(self.update, jit_compile=jit)
        options = {"step_counter": self.step, "checkpoint_interval": 5, **options}
        checkpoint = tce.Checkpoint(model=self.model, optimizer=self.optimizer, step=self.step)
        self.manager = tce.CheckpointManager(checkpoint, directory, 9, check_resume=True, **options)
        self.manager.restore_or_initialize()
        self.first = int(self.step)

    def update(self, x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((self.model(self.edit(x), training=True) - x[:, :1]) ** 2)
        weights = self.model.trainable_weights
        self.optimizer.apply(tape.gradient(loss, weights), weights)

    def run(self, until):
        """Returns what was printed."""
        with contextlib.redirect_stdout(io.StringIO()) as output:
            while self.step < until:
                self.update(tf.constant(X[int(self.step) % len(X)]))
                self.step.assign_add(1)
                self.manager.save(self.step)
        self.manager.sync()
        self.manager._check._file._writer.submit(int).result()  # As the process's exit would.
        return output.getvalue()


class ResumeCheckTest(util.TestCase):
    def resume(self, first=6, until=10, **options):
        loop = Loop(self.dir, **options)
        self.assertEqual(loop.first, first)
        return loop.run(until)

    @util.parameterized.parameters(
        {}, {"built": False}, {"async_save": True}, {"incremental": True}
    )
    def test_an_unchanged_program_is_identical_each_time(self, **options):
        with self.assertSilent():
            self.assertEqual(Loop(self.dir, **options).run(10), "")
            self.assertEqual([self.resume(**options), self.resume(**options)], [IDENTICAL] * 2)

    def test_only_the_steps_that_were_done_are_compared(self):
        Loop(self.dir).run(6)
        with self.assertSilent():
            self.assertEqual(self.resume(until=7), "")
            self.assertEqual(self.resume(), "The step that was done again is identical.\n")

    def test_without_a_step_counter_each_change_is_a_step(self):
        options = {"step_counter": None, "checkpoint_interval": None, "save_every_seconds": 3600}
        loop = Loop(self.dir, **options)
        loop.run(6), loop.manager.save(6, check_interval=False), loop.manager.save(), loop.run(10)
        with self.assertSilent():
            self.assertEqual(self.resume(**options), IDENTICAL)

    def test_state_that_no_checkpoint_has(self):
        def counter():
            counts = itertools.count()
            return lambda x: x**2 * 0.05 * next(counts) + x

        def closure():
            weight = tf.Variable(0.0)
            return lambda x: x + x**2 * weight.assign_add(0.05)

        def random_op():
            return tf.function(lambda x: x + tf.random.normal(x.shape, stddev=0.3))

        for make in (counter, closure, random_op):
            shutil.rmtree(self.dir)
            Loop(self.dir, make()).run(10)
            pattern = r"ckpt-6 differs.*first at step 7.*most.*/kernel.* \(0\.\d+\).*usual causes"
            with self.assertWarnsOnce(pattern):
                self.assertEqual(self.resume(edit=make(), until=12), "")
            self.assertEndsWith(tce.latest_checkpoint(self.dir), "ckpt-11")

    def test_it_says_once_if_every_call_saves(self):
        with self.assertSilent():
            Loop(self.dir / "each step", checkpoint_interval=1).run(4)
        with self.assertWarnsOnce("check_resume can compare nothing"):
            Loop(self.dir, step_counter=None, checkpoint_interval=None).run(4)

    def test_only_steps_that_move_a_weight_count(self):
        def loop(**options):
            accumulating = keras.optimizers.SGD(gradient_accumulation_steps=5)
            return Loop(self.dir, optimizer=accumulating, checkpoint_interval=20, **options)

        loop().run(12)
        with self.assertSilent():
            self.assertEqual(loop().run(12), "The 2 steps that were done again are identical.\n")
        with self.assertWarnsOnce("first at step 5"):
            loop(edit=lambda x: x**2).run(12)

    def test_the_restore_of_a_teacher_does_not_end_it(self):
        Loop(self.dir).run(10)
        loop, teacher = Loop(self.dir), tce.Checkpoint(weight=tf.Variable(1.0))
        teacher.read(teacher.write(self.dir / "teacher/weights"))
        self.assertEqual(loop.run(10), IDENTICAL)

    def test_a_difference_in_the_third_step(self):
        Loop(self.dir).run(10)
        with self.assertWarnsOnce("first at step 9"):
            self.resume(edit=lambda x: -x if np.array_equal(x, X[8]) else x)

    @util.slow
    def test_rounding_is_no_warning(self):
        """The bias in front of BatchNormalization has only noise for a gradient."""
        Loop(self.dir, jit=False).run(10)
        with self.assertSilent():
            self.assertRegex(self.resume(jit=True), "^The 3 steps .* the same but for rounding")

    def test_a_missing_or_damaged_file_skips_the_check(self):
        Loop(self.dir).run(8)
        path = self.dir / resume_check.FILE
        later = path.read_bytes().replace(b'"version": 1', b'"version": 2')
        with self.assertSilent():
            for content in [later, b"", b"[]", *util.mutations(path.read_bytes(), 12)]:
                path.write_bytes(content)
                self.assertRegex(self.resume(until=8), "^$|identical")
            path.unlink()
            self.assertEqual(self.resume(edit=tf.negative), "")

    def test_the_notes_of_another_branch_are_not_used(self):
        Loop(self.dir).run(10)
        Loop(other := self.dir / "other", seed=2).run(10)
        shutil.copy(other / resume_check.FILE, self.dir)
        with self.assertSilent():
            self.assertEqual(self.resume(), "")
            loop = Loop(self.dir, tf.negative)
            loop.manager.rollback(loop.manager.checkpoints[-1])  # To go on in another way.
            self.assertEqual(loop.run(10), "")

    def test_steps_after_a_restore_by_hand_are_not_noted(self):
        loop = Loop(self.dir)
        loop.run(7)
        tce.Checkpoint(model=loop.model).restore(loop.manager.checkpoints[0]).expect_partial()
        loop.run(10)
        with self.assertSilent():
            self.assertEqual(self.resume(), "The step that was done again is identical.\n")

    def test_a_failed_write_never_stops_training(self):
        (self.dir / resume_check.FILE).mkdir()
        with self.assertSilent():
            Loop(self.dir).run(10)
            self.assertEqual(self.resume(), "")

    def test_a_slow_directory_does_not_hold_up_training(self):
        released, write, waited = threading.Event(), resume_check._Notes._write, []

        def held(notes, record):
            waited.append(released.wait(60))
            write(notes, record)

        loop = Loop(self.dir, lambda x: (loop.step == 9 and released.set(), x)[1])
        with mock.patch.object(resume_check._Notes, "_write", held):
            loop.run(10)
        self.assertEqual(set(waited), {True})
        self.assertEqual(self.resume(), IDENTICAL)

    def test_the_file_does_not_grow_with_the_model(self):
        sizes = []
        for count, size in [(40, 20), (400, 2000)]:
            weights = {f"w{n:03}": tf.Variable(tf.zeros([size])) for n in range(count)}
            manager = tce.CheckpointManager(
                tce.Checkpoint(**weights), self.dir, 1, save_every_seconds=99, check_resume=True
            )
            manager.save(1, check_interval=False)
            [weight.assign(weight + 1) for weight in weights.values()]
            manager.save()
            manager._check._file._writer.shutdown()
            sizes.append((self.dir / resume_check.FILE).stat().st_size)
        self.assertEqual(sizes[0], sizes[1])

    def test_a_graph_is_refused(self):
        with tf.Graph().as_default(), self.assertRaisesRegex(ValueError, "needs eager"):
            tce.CheckpointManager(tce.Checkpoint(), self.dir, 1, check_resume=True)


if __name__ == "__main__":
    tf.test.main()
