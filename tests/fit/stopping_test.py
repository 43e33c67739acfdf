"""Ctrl-C and a time limit save first."""

import datetime
import os
import signal
import unittest

import tensorflow as tf

from tests import util
from tests.fit.common import KERAS_3_ONLY, FitCase, Trip, small, values

keras = tf.keras


def pressing(*batches):
    def press(batch, logs):
        for _ in range(batches.count(batch)):
            signal.raise_signal(signal.SIGINT)

    return keras.callbacks.LambdaCallback(on_train_batch_begin=press)


class StoppingTest(FitCase):
    def setUp(self):
        super().setUp()
        earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
        self.addCleanup(signal.signal, signal.SIGINT, earlier)

    def test_ctrl_c_finishes_the_step(self):
        self.fit(whole := small(), "whole")
        with self.assertWarnsOnce("saved .*ckpt-3, and exiting"):
            self.assertRaises(
                KeyboardInterrupt, self.fit, model := small(), callbacks=[pressing(2)]
            )
            self.assertIs(signal.getsignal(signal.SIGINT), signal.default_int_handler)
            self.go_on((0, 3), model)
        self.assertEqual(values(model), values(whole))

    def test_a_second_stops_at_once(self):
        self.assertRaises(KeyboardInterrupt, self.fit, model := small(), callbacks=[pressing(2, 2)])
        self.assertEqual(int(model.optimizer.iterations), 2)
        self.go_on((0, 0), small())

    def test_a_handler_of_the_users_stays(self):
        heard = []
        signal.signal(signal.SIGINT, lambda *_: heard.append(True))
        self.assertEqual([self.fit(small(), callbacks=[pressing(2)]).epoch, heard], [[0], [True]])

    @util.slow
    def test_jobs_with_no_time_at_all_finish_the_run(self):
        self.fit(whole := small(), "whole")
        statuses, trip = [], Trip()
        for _ in range(5):
            try:
                self.fit(model := small(), callbacks=[trip], time_limit=datetime.timedelta(0))
                break
            except SystemExit as stop:
                statuses.append(stop.code)
        self.assertEqual([statuses, trip.steps.taken], [[143] * 3, [(0, n) for n in range(6)]])
        self.assertEqual(values(model), values(whole))
        self.assertRaisesRegex(ValueError, "timedelta", self.fit, small(), time_limit=3600)

    @KERAS_3_ONLY
    @unittest.skipUnless(os.name == "posix", "It signals a process group.")
    def test_ctrl_c_at_a_terminal_reaches_the_datas_processes_too(self):
        source = """
        import os, signal, keras
        os.setpgid(0, 0), signal.signal(signal.SIGINT, signal.default_int_handler)
        class Data(keras.utils.PyDataset):
            __len__ = lambda self: 9
            __getitem__ = lambda self, n: (np.ones([2, 1]), np.ones([2, 1]))
        model = keras.Sequential([keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        press = lambda batch, logs: batch == 3 and os.killpg(0, signal.SIGINT)
        data, hooks = Data(2, True), [keras.callbacks.LambdaCallback(on_train_batch_end=press)]
        try:
            tce.fit(model, data, directory=sys.argv[1], callbacks=hooks, verbose=0)
        except KeyboardInterrupt:
            print(tce.latest_checkpoint(sys.argv[1]))
        """
        done = util.script(source, self.dir)
        self.assertEndsWith(done.stdout.strip(), "ckpt-4")
        self.assertNotIn("Traceback", done.stderr)


if __name__ == "__main__":
    tf.test.main()
