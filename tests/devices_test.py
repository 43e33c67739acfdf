"""State on a device that is not the host: a GPU if there is one, and else XLA_CPU.

XLA_CPU has no kernels that save. Under hard placement, a missing copy to the host is an error.
"""

import os
import unittest

import numpy as np
import tensorflow as tf

import tf_ckpt_ext as tce
from tests import util
from tests.fit.common import FitCase, small, values

keras, layers = tf.keras, tf.keras.layers
FLAG = "--tf_xla_enable_xla_devices"
DEVICES = [d.name for kind in ("GPU", "XLA_CPU") for d in tf.config.list_logical_devices(kind)]


class StandInTest(util.TestCase):
    @unittest.skipIf(DEVICES, "The tests run in this process.")
    def test_in_a_process_that_has_the_device(self):
        self.assertNotIn(FLAG, os.environ.get("TF_XLA_FLAGS", ""))
        done = util.python("-m", "tests.devices_test", "DeviceTest", TF_XLA_FLAGS=FLAG)
        self.assertRegex(done.stderr, r"Ran 1\d tests .*\n\nOK \(skipped=2\)")


@unittest.skipUnless(DEVICES, "StandInTest runs these.")
class DeviceTest(FitCase):
    def setUp(self):
        super().setUp()
        self.addCleanup(tf.config.set_soft_device_placement, tf.config.get_soft_device_placement())
        tf.config.set_soft_device_placement("GPU" in DEVICES[0])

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

    def test_a_background_save_holds_no_memory_on_the_device(self):
        if "GPU" not in DEVICES[0]:
            self.skipTest("XLA_CPU has no statistics of its memory.")
        variable = self.variable(np.zeros(16 << 20, "f"))
        before = tf.config.experimental.get_memory_info("GPU:0")["current"]
        checkpoint = tce.Checkpoint(v=variable)
        with util.writes_held():
            checkpoint.save(self.prefix, tf.train.CheckpointOptions(enable_async=True))
            variable.assign_add(tf.ones_like(variable))
            tf.test.experimental.sync_devices()
            now = tf.config.experimental.get_memory_info("GPU:0")["current"]
            self.assertLess(now - before, 8 << 20)
        checkpoint.sync()


if __name__ == "__main__":
    tf.test.main()
