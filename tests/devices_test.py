"""State on a device that is not the host: a GPU if there is one, and else two stand-ins.

XLA_CPU has no kernels that save. Under hard placement, a missing copy to the host is an error.
The device of fake_device.cc is the default one, and has statistics of its memory.
"""

import gc
import os
import shutil
import sys
import unittest

import numpy as np
import tensorflow as tf

import tf_ckpt_ext as tce
from tests import util
from tests.fit.common import FitCase, small, values

keras, layers = tf.keras, tf.keras.layers
FLAG = "--tf_xla_enable_xla_devices"
KINDS = ("GPU", "FAKE", "XLA_CPU")
DEVICES = [d.name for kind in KINDS for d in tf.config.list_logical_devices(kind)]
MIB = 1 << 20


@unittest.skipIf(DEVICES, "The tests run in this process.")
class StandInTest(util.TestCase):
    def test_on_xla_cpu(self):
        self.assertNotIn(FLAG, os.environ.get("TF_XLA_FLAGS", ""))
        done = util.python("-m", "tests.devices_test", "DeviceTest", TF_XLA_FLAGS=FLAG)
        self.assertRegex(done.stderr, r"Ran 1\d tests .*\n\nOK \(skipped=1\)")

    @unittest.skipUnless(shutil.which("g++") and sys.platform == "linux", "Needs g++ and Linux.")
    def test_on_a_pluggable_device(self):
        done = util.python("-m", "tests.fake_device", self.dir)
        self.assertRegex(done.stderr, r"Ran 2\d tests .*\n\nOK \(skipped=2\)")


@unittest.skipUnless(DEVICES, "StandInTest runs these.")
class DeviceTest(FitCase):
    def setUp(self):
        super().setUp()
        self.addCleanup(tf.config.set_soft_device_placement, tf.config.get_soft_device_placement())
        tf.config.set_soft_device_placement("XLA_CPU" not in DEVICES[0])

    def variable(self, value):
        with tf.device(DEVICES[0]):
            return tf.Variable(value)

    def assertHolds(self, variable, value):
        self.assertEndsWith(variable.device, DEVICES[0])
        self.assertAllEqual(variable.numpy(), value)

    def test_a_spec_is_evaluated_once(self):
        variable, calls = self.variable(1.5), []

        def doubled():
            with tf.device(DEVICES[0]):
                return calls.append(1) or 2 * variable

        spec = tce.SaveSpec(doubled, "", "doubled", tf.float32)
        path = tce.Saver([tce.SaveableObject(variable, [spec], "doubled")]).save(None, self.prefix)
        self.assertEqual([tf.train.load_variable(path, "doubled"), len(calls)], [3, 1])

    def test_an_eager_saver(self):
        path = tce.Saver({"v": self.variable([1.0, 2.0])}).save(None, self.prefix)
        tce.Saver({"v": (live := self.variable([0.0, 0.0]))}).restore(None, path)
        self.assertHolds(live, [1, 2])

    def test_a_saver_in_a_graph(self):
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            variable = self.variable([1.0, 2.0])
            saver = tce.Saver({"v": variable}, sharded=True)
            session.run(variable.initializer)
            path = saver.save(session, self.prefix)
            session.run(variable.assign([0.0, 0.0]))
            saver.restore(session, path)
            self.assertAllEqual(session.run(variable), [1, 2])

    def test_iterators(self):
        def make():
            numbers = tf.data.Dataset.range(9)
            objects = {"it": iter(numbers), "data": tce.ResumableDataset(numbers)}
            return tce.Checkpoint(v=self.variable(0.0), **objects)

        saved, live = make(), make()
        saved.v.assign(float(next(saved.it) + next(iter(saved.data)) + 5))
        live.read(saved.write(self.prefix), strict=True)
        self.assertEqual([int(next(live.it)), int(next(iter(live.data)))], [1, 1])
        self.assertHolds(live.v, 5)

    def test_rnn_wrappers(self):
        def make():
            with tf.device(DEVICES[0]):
                cell = tce.rnn.DropoutWrapper(tce.rnn.ResidualWrapper(layers.GRUCell(2)), 0.5)
                layer = layers.RNN(tce.rnn.MultiRNNCell([cell]))
                layer.build([1, 1, 2])
            return layer

        saved, live = make(), make()
        tce.Checkpoint(rnn=live).read(tce.Checkpoint(rnn=saved).write(self.prefix), strict=True)
        self.assertSameValues(saved.variables, live.variables)
        self.assertEndsWith(live.weights[0].value.device, DEVICES[0])

    def test_background_and_incremental_saves(self):
        frozen, moving = self.variable(np.ones(1 << 12, "f")), self.variable(0.0)
        checkpoint = tce.Checkpoint(frozen=frozen, moving=moving)
        manager = tce.CheckpointManager(checkpoint, self.dir, 3, async_save=True, incremental=True)
        for _ in range(3):
            with util.writes_held():
                path = manager.save()
                moving.assign_add(1.0)
            manager.sync()
        checkpoint.restore(path, strict=True)
        self.assertHolds(moving, 2)
        self.assertIn(2, [file.stat().st_nlink for file in self.dir.glob("ckpt-3.data*")])

    def test_require_finite(self):
        weight = self.variable(np.ones(1 << 15, "f"))
        manager = tce.CheckpointManager(tce.Checkpoint(w=weight), self.dir, 1, require_finite=True)
        good = manager.save()
        weight.assign(np.full(1 << 15, np.nan, "f"))
        self.assertRaises(tce.errors.NonFiniteError, manager.save)
        manager.rollback(good)
        self.assertHolds(weight, np.ones(1 << 15))

    def test_memory_limit(self):
        saved, live = ([self.variable(np.full(99, k * n, "f")) for n in range(3)] for k in (1, 0))
        tce.Checkpoint(v=live).read(tce.Checkpoint(v=saved).write(self.prefix), memory_limit=500)
        self.assertHolds(live[2], [2] * 99)

    def test_a_deferred_restore_and_a_warm_start(self):
        with tf.device(DEVICES[0]):
            saved, late, wider = layers.Dense(2), layers.Dense(2), layers.Dense(3)
            saved.build([1, 2]), wider.build([1, 2])
        path = tce.Checkpoint(layer=saved).write(self.prefix)
        tce.Checkpoint(layer=late).read(path, strict=True)
        with tf.device(DEVICES[0]):
            late.build([1, 2])
        self.assertHolds(late.kernel.value, saved.kernel.numpy())
        tce.warm_start(wider, [path, path], resize=True)
        self.assertAllEqual(wider.kernel.numpy()[:, :2], saved.kernel.numpy())

    def test_fit_and_its_check(self):
        with tf.device(DEVICES[0]):
            self.fit(whole := small(), "whole", epochs=2)
            self.stop_at((1, 4), small(), epochs=2)
            printed = self.go_on((1, 0), resumed := small(), epochs=2)
        self.assertRegex(printed, "3 steps that were done again are (identical|the same)")
        self.assertEndsWith(resumed.weights[0].value.device, DEVICES[0])
        self.assertEqual(values(resumed), values(whole))

    def test_a_mirrored_strategy(self):
        def make(value):
            with tf.distribute.MirroredStrategy([DEVICES[0], "/cpu:0"]).scope():
                return tce.Checkpoint(v=tf.Variable(value, trainable=False))

        saved, live = make(1.0), make(0.0)
        saved.v.values[1].assign(2.0)
        live.read(saved.write(self.prefix))
        self.assertEqual([copy.numpy() for copy in live.v.values], [1, 2])


def wide(optimizer="adam"):
    """Sixteen matrices of 1 MiB."""
    model = keras.Sequential([keras.Input([512]), *(layers.Dense(512) for _ in range(16))])
    model.compile(optimizer, "mse", jit_compile=False)
    return model


@unittest.skipUnless(DEVICES and "XLA_CPU" not in DEVICES[0], "Needs statistics of the memory.")
class MemoryTest(util.TestCase):
    X = np.ones((4, 512), "f")

    def in_use(self):
        tf.test.experimental.sync_devices()
        return tf.config.experimental.get_memory_info(DEVICES[0])["current"]

    def peak(self, work, model=None):
        """Of the device's memory while `work` runs on a new model, that model included."""
        gc.collect()
        others = self.in_use()
        if model is None:
            model = wide()
            model.optimizer.build(model.trainable_variables)
        tf.config.experimental.reset_memory_stats(DEVICES[0])
        work(model)
        return tf.config.experimental.get_memory_info(DEVICES[0])["peak"] - others

    def assertNearStock(self, ours, stock):
        most = self.peak(stock)
        self.assertGreater(most, 48 * MIB)
        self.assertLess(self.peak(ours), 1.1 * most)

    def stock_save(self, model):
        return tf.train.Checkpoint(model=model).write(self.prefix)

    def stock_restore(self, model):
        tf.train.Checkpoint(model=model).read(self.prefix).expect_partial()

    def manager(self, model, **options):
        return tce.CheckpointManager(tce.Checkpoint(model=model), self.dir / "run", 1, **options)

    @util.parameterized.parameters(False, True)
    def test_saves_and_checks(self, async_save):
        def save(model):
            checks = {"require_finite": True, "check_resume": True, "save_every_seconds": 99}
            manager = self.manager(model, async_save=async_save, incremental=True, **checks)
            for _ in range(3):
                manager.save(check_interval=False)
                for weight in model.variables:
                    weight.assign_add(np.ones(weight.shape, "f"))
                manager.save()
            manager.sync()

        self.assertNearStock(save, self.stock_save)

    def test_a_background_save_holds_nothing_on_the_device(self):
        variable = tf.Variable(np.zeros(16 * MIB, "f"))
        before = self.in_use()
        checkpoint = tce.Checkpoint(v=variable)
        with util.writes_held():
            checkpoint.save(self.prefix, tf.train.CheckpointOptions(enable_async=True))
            variable.assign_add(np.ones(16 * MIB, "f"))
            self.assertLess(self.in_use() - before, 8 * MIB)
        checkpoint.sync()

    def test_a_saver(self):
        def save_and_restore(cls):
            def work(model):
                variables = [*model.variables, *model.optimizer.variables]
                saver = cls({str(n): variable.value for n, variable in enumerate(variables)})
                saver.restore(None, saver.save(None, self.prefix))

            return work

        self.assertNearStock(*map(save_and_restore, (tce.Saver, tf.compat.v1.train.Saver)))

    def test_a_restore_and_a_rollback(self):
        def restore(model):
            manager = self.manager(model, check_resume=True)
            manager.rollback(manager.restore_or_initialize())

        self.peak(self.stock_save)
        self.peak(lambda model: self.manager(model).save())
        self.assertNearStock(restore, self.stock_restore)

    def test_a_restore_that_waits_for_the_build(self):
        def restore(model):
            model = keras.Sequential([layers.Dense(512) for _ in range(16)])
            tce.Checkpoint(model=model).read(self.prefix).expect_partial()
            model.build([1, 512])

        self.peak(self.stock_save)
        self.assertLess(self.peak(restore, model="none"), 1.1 * 17 * MIB)

    @util.parameterized.parameters("one", "average", "keras", "optimizer")
    def test_a_warm_start(self, kind):
        def start(model):
            source = {"average": [self.prefix] * 3, "keras": f"{self.dir}/m.weights.h5"}
            optimizer = model.optimizer if kind == "optimizer" else None
            tce.warm_start(model, source.get(kind, self.prefix), optimizer=optimizer)

        self.peak(self.stock_save)
        self.peak(lambda model: model.save_weights(self.dir / "m.weights.h5"))
        self.assertNearStock(start, self.stock_restore)

    def test_fit_and_its_resume(self):
        """Between the steps: within one, the peak depends on the order in which its ops run."""

        def most_between_steps(fit, **options):
            gc.collect()
            others, seen = self.in_use(), []
            look = keras.callbacks.LambdaCallback(
                on_train_batch_end=lambda batch, logs: seen.append(self.in_use())
            )
            fit(wide(), self.X, self.X, batch_size=1, verbose=0, callbacks=[look], **options)
            return max(seen) - others

        stock = most_between_steps(keras.Model.fit)
        self.assertGreater(stock, 48 * MIB)
        for epochs in (1, 2):
            ours = most_between_steps(tce.fit, directory=self.dir, epochs=epochs, save_freq=2)
            self.assertLess(ours, 1.1 * stock)


if __name__ == "__main__":
    tf.test.main()
