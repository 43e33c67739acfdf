"""CheckpointManager: retention, falling back, background saves and preemption."""

import datetime
import os
import random
import signal
import unittest
from unittest import mock

import numpy as np
import tensorflow as tf

import tf_ckpt_ext as tce
from tests import util

DISK_FULL = tf.errors.ResourceExhaustedError(None, None, "No space left on device")


class ManagerCase(util.TestCase):
    def manager(self, max_to_keep=3, **options):
        """A new program's manager. Its one variable, `self.step`, is the step counter too."""
        self.step = tf.Variable(0)
        checkpoint = tce.Checkpoint(step=self.step)
        return tce.CheckpointManager(
            checkpoint, self.dir, max_to_keep, step_counter=self.step, **options
        )

    def train(self, manager, steps=1, **options):
        for _ in range(steps):
            self.step.assign_add(1)
            path = manager.save(**options)
        return path

    def on_disk(self):
        return sorted(name[5:-6] for name in self.names() if name.endswith(".index"))


class DropInTest(ManagerCase):
    def test_options_that_are_out_of_range(self):
        for name, value in [
            ("best_mode", "high"),
            ("keep_best", 0),
            ("keep_unevaluated", 1.5),
            ("keep_every_n_steps", 0),
            ("keep_every_n_steps", 1.5),
            ("save_every_seconds", 0),
        ]:
            with self.assertRaisesRegex(ValueError, f"{name} must be"):
                tce.CheckpointManager(tce.Checkpoint(), self.dir, 1, **{name: value})

    @util.parameterized.parameters(range(4))
    def test_random_programs_match_stock(self, seed):
        logs = []
        for cls in (tf.train.CheckpointManager, tce.CheckpointManager):
            rng, log, clock = random.Random(seed), [], [1e9]
            folder = self.dir / cls.__module__
            with mock.patch("time.time", lambda clock=clock: clock[0]):
                for _ in range(4):
                    step = tf.Variable(0)
                    manager = cls(
                        tf.train.Checkpoint(step=step),
                        str(folder),
                        rng.choice([1, 3, None]),
                        rng.choice([None, 2]),
                        step_counter=step,
                        checkpoint_interval=rng.choice([None, 2]),
                        init_fn=lambda step=step: step.assign(10),
                    )
                    paths = [manager.restore_or_initialize()]
                    for _ in range(8):
                        clock[0] += rng.randrange(1, 4000)
                        step.assign_add(rng.randrange(3))
                        paths.append(
                            manager.save(rng.choice([None, None, step, 3]), rng.random() < 0.8)
                        )
                        paths += [manager.latest_checkpoint, *manager.checkpoints]
                    log += [path and os.path.basename(path) for path in paths]
                    log += [self.names(folder), (folder / "checkpoint").read_text(), step.numpy()]
            logs.append(log)
        self.assertEqual(*logs)

    def test_stocks_manager_takes_our_checkpoint(self):
        manager = tf.train.CheckpointManager(tce.Checkpoint(step=tf.Variable(5)), self.dir, 1)
        manager.save(), manager.save()
        self.assertEqual(self.on_disk(), ["2"])
        self.manager().restore_or_initialize()
        self.assertEqual(self.step.numpy(), 5)

    def test_a_stock_checkpoint_that_leaves_variables_out(self):
        def make():
            layer = tf.keras.layers.RNN([tf.keras.layers.GRUCell(2)])
            layer(tf.ones([1, 1, 2]))
            return layer, tce.CheckpointManager(tf.train.Checkpoint(rnn=layer), self.dir, 1)

        (first, saving), (second, restoring) = make(), make()
        with self.assertSilent():
            saving.save(), saving.save()
        restoring.restore_or_initialize()
        self.assertSameValues(first.variables, second.variables)

    def test_graph_mode(self):
        for expected in (1, 2):
            with self.graph_session() as session:
                manager = self.manager(best_metric="loss", checkpoint_interval=1, async_save=True)
                session.run(self.step.initializer)
                manager.restore_or_initialize()
                self.assertEqual(session.run(self.step.assign_add(1)), expected)
                self.assertEqual(
                    manager.save(metrics={"loss": expected}), f"{self.prefix}-{expected}"
                )
                self.assertEqual(manager.best_checkpoint, f"{self.prefix}-1")


class FallbackTest(ManagerCase):
    def test_falls_back_and_keeps_the_evidence(self):
        self.train(self.manager(), 3)
        util.flip(util.data_file(f"{self.prefix}-3"))
        util.data_file(f"{self.prefix}-2").write_bytes(b"")
        manager = self.manager(2)
        with self.warnings() as warnings:
            self.assertEqual(manager.restore_or_initialize(), f"{self.prefix}-1")
        self.assertRegex("".join(warnings), "(?s)fails a checksum.*is empty")
        self.train(manager)
        self.assertEqual(self.on_disk(), ["1", "2", "2.damaged", "3.damaged"])
        manager = self.manager(2)
        self.assertEqual(manager.restore_or_initialize(), f"{self.prefix}-2")
        self.train(manager)
        self.assertEqual(self.on_disk(), ["2", "2.damaged", "3", "3.damaged"])

    def test_only_damage_is_no_fresh_start(self):
        self.train(self.manager())
        util.data_file(f"{self.prefix}-1").unlink()
        manager = self.manager(init_fn=self.fail)
        self.assertRaises(tce.errors.CorruptCheckpointError, manager.restore_or_initialize)
        with self.assertRaises(tce.errors.CorruptCheckpointError):
            manager.checkpoint.restore(manager.latest_checkpoint)

    def test_other_failures_do_not_fall_back(self):
        manager = self.manager()
        self.train(manager)
        manager.checkpoint.step = tf.Variable([1, 2])
        manager.save()
        self.assertRaises(tce.errors.MismatchError, self.manager().restore_or_initialize)
        for kind in (tf.errors.PermissionDeniedError, tf.errors.UnknownError):
            with mock.patch.object(tf.raw_ops, "RestoreV2", side_effect=kind(None, None, "")):
                self.assertRaises(kind, self.manager().restore_or_initialize)

    @util.parameterized.product(length=[None, 0, 10, 32, 70, 160], restores=[False, True])
    def test_a_damaged_state_file(self, length, restores):
        self.train(self.manager(), 2)
        state = self.dir / "checkpoint"
        text = state.read_bytes()
        state.unlink()
        if length is not None:
            state.write_bytes(text[:length])
        manager = self.manager(1)
        self.assertEqual(manager.latest_checkpoint, f"{self.prefix}-2")
        if restores:
            manager.restore_or_initialize()
        self.train(manager, 4)
        self.assertEqual(self.on_disk(), ["1", "2", "6"] if restores else ["2", "4"])

    def test_two_managers_in_one_directory(self):
        first, second = self.manager(2), self.manager(2)
        for manager in (first, second, second, second, first):
            manager.save()
            self.assertTrue(tce.verify(self.dir).ok)

    def test_a_reader_sees_saves_since_its_start(self):
        reader, step = self.manager(), self.step
        self.train(self.manager(1), 3)
        reader.restore_or_initialize()
        self.assertEqual(step.numpy(), 3)


class BestTest(ManagerCase):
    @util.parameterized.product(mode=["min", "max"], async_save=[False, True])
    def test_the_best_are_kept_across_restarts(self, mode, async_save):
        rng, scores = np.random.default_rng(0), {}
        for _ in range(3):
            manager = self.manager(
                2, best_metric="m", best_mode=mode, keep_best=2, async_save=async_save
            )
            manager.restore_or_initialize()
            for _ in range(6):
                value = rng.choice([np.nan, rng.normal(), rng.normal()])
                self.train(manager, metrics={"m": tf.constant(value)})
                scores[str(self.step.numpy())] = value * (1 if mode == "min" else -1)
            best = sorted((step for step in scores if not np.isnan(scores[step])), key=scores.get)[
                :2
            ]
            self.assertEqual(manager.best_checkpoint, f"{self.prefix}-{best[0]}")
            self.assertEqual(self.on_disk(), sorted({*best, *list(scores)[-2:]}))

    def test_a_new_best_beats_the_interval(self):
        manager = self.manager(checkpoint_interval=100, best_metric="loss", async_save=True)
        losses = [np.nan, np.nan, 5, 6, 5, 4]
        saved = [bool(self.train(manager, metrics={"loss": loss})) for loss in losses]
        self.assertEqual(saved, [True, False, True, False, False, True])
        with self.assertRaisesRegex(ValueError, "and not 'loss'"):
            manager.save(metrics={"los": 1})
        manager.sync()


class BackgroundTest(ManagerCase):
    def test_captures_at_the_call(self):
        manager = self.manager(async_save=True)
        self.train(manager)
        manager.sync()
        manager.checkpoint.added = tf.Variable(1.0)
        with util.writes_held():
            path = self.train(manager)
            self.step.assign(99), manager.checkpoint.added.assign(99)
            self.assertEqual(self.on_disk(), ["1"])
        manager.checkpoint.restore(path)
        self.assertEqual([self.step.numpy(), manager.checkpoint.added.numpy()], [2, 1])

    @util.slow
    def test_a_run_stopped_after_every_step_ends_the_same(self):
        def run(folder, stop):
            tf.keras.utils.set_random_seed(1)
            layers = tf.keras.layers
            cells = [layers.GRUCell(2, dropout=0.5), layers.GRUCell(2)]
            model, optimizer = (
                tf.keras.Sequential([layers.Dropout(0.5), layers.RNN(cells)]),
                tf.keras.optimizers.Adam(0.1),
            )
            rows = tf.data.Dataset.from_tensor_slices(
                np.arange(20, dtype="f").reshape(5, 2, 2) / 20
            )
            data = tce.ResumableDataset(rows.shuffle(5, seed=1).batch(2).prefetch(2))
            checkpoint = tce.Checkpoint(m=model, o=optimizer, d=data, r=tce.GlobalRandomState())
            manager = tce.CheckpointManager(checkpoint, self.dir / folder, 1, async_save=True)
            manager.restore_or_initialize()
            starts.append((int(optimizer.iterations), data.epoch * 3 + data.position))
            for _ in range(data.epoch, 3):
                for x in data:
                    with tf.GradientTape() as tape:
                        loss = tf.reduce_sum(model(x * np.random.rand(), training=True))
                    optimizer.apply(
                        tape.gradient(loss, model.trainable_weights), model.trainable_weights
                    )
                    manager.save()
                    if int(optimizer.iterations) == stop:
                        return model.variables
            return model.variables

        starts = []
        expected = run("whole", 9)
        for stop in range(1, 10):
            resumed = run("stopped", stop)
        self.assertEqual(starts[1:], [(step, step) for step in range(9)])
        self.assertSameValues(expected, resumed)

    def test_options_win(self):
        self.train(self.manager(async_save=True), options=tf.train.CheckpointOptions())
        self.assertEqual(self.on_disk(), ["1"])
        manager = self.manager()
        with util.writes_held():
            manager.save(2, options=tf.train.CheckpointOptions(enable_async=True))
            self.assertEqual(self.on_disk(), ["1"])
        self.assertEqual(tce.latest_checkpoint(self.dir), f"{self.prefix}-2")

    @util.parameterized.parameters("sync", "save")
    def test_a_write_error_is_raised_once(self, method):
        manager = self.manager(1, async_save=True, checkpoint_interval=1)
        self.train(manager), manager.sync()
        with mock.patch.object(tf.raw_ops, "SaveV2", side_effect=DISK_FULL):
            self.train(manager)
            self.assertEqual(manager.latest_checkpoint, f"{self.prefix}-1")
        self.assertRaises(tf.errors.ResourceExhaustedError, getattr(manager, method))
        self.assertEqual(manager.save(), f"{self.prefix}-3")
        manager.sync()
        self.assertLen(self.names(), 3)

    @util.parameterized.parameters(0, 1)
    def test_exit_waits(self, fails):
        source = """
            import time
            write = tf.raw_ops.SaveV2
            tf.raw_ops.SaveV2 = lambda **k: time.sleep(1) or 1 / int(sys.argv[2]) and write(**k)
            large = [tf.Variable(tf.zeros([10 << 20])) for _ in range(2)]
            tce.CheckpointManager(tce.Checkpoint(v=large), sys.argv[1], 1, async_save=True).save()
        """
        done = util.script(source, self.dir, 1 - fails, code=fails)
        self.assertEqual(
            ("FAILED" in done.stderr, self.on_disk()), (True, []) if fails else (False, ["1"])
        )


@unittest.skipUnless(os.name == "posix", "It sends SIGTERM.")
class PreemptionTest(ManagerCase):
    def setUp(self):
        super().setUp()
        self.heard = []
        earlier = signal.signal(signal.SIGTERM, lambda *_: self.heard.append(True))
        self.addCleanup(signal.signal, signal.SIGTERM, earlier)

    def test_saves_and_exits(self):
        manager = self.manager(async_save=True, checkpoint_interval=100)
        with self.assertRaises(SystemExit) as caught, manager.save_on_preemption():
            self.train(manager, 3)
            os.kill(os.getpid(), signal.SIGTERM)
            self.train(manager, 3)
        self.assertEqual((caught.exception.code, self.on_disk(), self.heard), (143, ["1", "2"], []))
        self.manager().restore_or_initialize()
        self.assertEqual(self.step.numpy(), 4)
        signal.raise_signal(signal.SIGTERM)
        self.assertEqual(self.heard, [True])

    def test_an_unanswered_signal_is_passed_on(self):
        with self.manager().save_on_preemption():
            signal.raise_signal(signal.SIGTERM)
            self.assertEqual(self.heard, [])
        self.assertEqual(self.heard, [True])
        with self.assertRaises(KeyError), self.manager().save_on_preemption():
            signal.raise_signal(signal.SIGTERM)
            raise KeyError
        self.assertEqual(self.heard, [True] * 2)

    @unittest.skipUnless(os.name == "posix", "Windows lacks these signals.")
    def test_any_of_the_given_signals(self):
        numbers = [signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT]
        before = list(map(signal.getsignal, numbers))
        for number in numbers:
            manager = self.manager(checkpoint_interval=100)
            kind = KeyboardInterrupt if number == signal.SIGINT else SystemExit
            with self.assertRaises(kind) as caught, manager.save_on_preemption(signals=numbers):
                self.train(manager, number)
                signal.raise_signal(number)
                self.train(manager, 3)
            self.assertEqual(getattr(caught.exception, "code", 130), 128 + number)
            self.manager().restore_or_initialize()
            self.assertEqual(self.step.numpy(), number + 1)
        with self.assertRaises(OSError), manager.save_on_preemption(signals=[*numbers, 9]):
            pass
        self.assertEqual(list(map(signal.getsignal, numbers)), before)

    def test_a_second_ctrl_c_stops_at_once(self):
        manager = self.manager()
        with self.assertRaises(KeyboardInterrupt), manager.save_on_preemption(signals=[2]):
            signal.raise_signal(signal.SIGINT), self.step.assign(1)
            signal.raise_signal(signal.SIGINT), self.step.assign(2)
        self.assertEqual([self.step.numpy(), self.on_disk()], [1, []])

    def test_the_time_limit(self):
        manager, limit = self.manager(checkpoint_interval=100), datetime.timedelta(minutes=7)
        with (
            mock.patch("time.monotonic", lambda: 60.0 * int(self.step)),
            self.assertRaises(SystemExit) as caught,
            manager.save_on_preemption(time_limit=limit),
        ):
            self.train(manager, 20)
        self.manager().restore_or_initialize()
        self.assertEqual([caught.exception.code, self.step.numpy(), self.heard], [143, 7, []])
        self.assertRaisesRegex(ValueError, "timedelta", manager.save_on_preemption, time_limit=60)

    def test_each_job_makes_progress_even_if_it_saves_before_its_step(self):
        for job in range(3):
            (manager := self.manager()).restore_or_initialize()
            self.assertEqual(self.step.numpy(), job)
            stopping = manager.save_on_preemption(time_limit=datetime.timedelta(0))
            with self.assertRaises(SystemExit), stopping:
                while True:
                    manager.should_save() and manager.save()
                    self.step.assign_add(1)


if __name__ == "__main__":
    tf.test.main()
