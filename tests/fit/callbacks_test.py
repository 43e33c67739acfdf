"""Callbacks under tce.fit: their state, their ways to stop a run, and their files."""

import importlib.util
import inspect
import types
import unittest

import numpy as np
import tensorflow as tf

import tf_ckpt_ext as tce
from tests import util
from tests.fit.common import ARRAYS, KERAS_3_ONLY, FitCase, Stopped, small, stop, values
from tests.fit.programs import VALIDATION, Watcher
from tf_ckpt_ext._src import compat

keras, callbacks = tf.keras, tf.keras.callbacks


class Averaging(callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.parts = {"shadow": small(), "noise": keras.layers.GaussianNoise(0.1, seed=1)}
        self.parts["noise"].build([])

    def on_train_batch_end(self, batch, logs=None):
        for mean, weight in zip(self.parts["shadow"].weights, self.model.weights, strict=True):
            mean.assign(0.9 * mean + self.parts["noise"](0.1 * weight, training=True))


class Annealed(keras.losses.Loss):
    def __init__(self):
        super().__init__()
        self.weight = tf.Variable(0.0, trainable=False)
        self.helper = types.SimpleNamespace(shift=tf.Variable(0.0, trainable=False))

    def call(self, y, p):
        p += self.helper.shift.assign_add(0.01)
        return (tf.cast(y, p.dtype) - p) ** 2 + self.weight.assign_add(0.1) * p**2


class StateTest(FitCase):
    def test_what_a_callback_or_a_loss_holds_resumes(self):
        self.fit(
            whole := small(loss=Annealed()), "whole", epochs=2, callbacks=[first := Averaging()]
        )
        with self.assertSilent():
            self.stop_at((1, 3), small(loss=Annealed()), epochs=2, callbacks=[Averaging()])
            self.go_on(
                (1, 0), model := small(loss=Annealed()), epochs=2, callbacks=[last := Averaging()]
            )
        self.assertEqual(values(model), values(whole))
        self.assertSameValues(last.parts["shadow"].weights, first.parts["shadow"].weights)

    @util.parameterized.parameters({}, {"jit_compile": True}, {"steps_per_execution": 4})
    def test_random_ops_in_the_steps(self, **options):
        class Noisy(keras.Sequential):
            def train_step(self, data):
                seeded = tf.random.uniform([], seed=3)
                return super().train_step((data[0] + tf.random.normal([]) + seeded, data[1]))

            def test_step(self, data):
                return super().test_step((data[0] + tf.random.normal([]), data[1]))

        def make():
            keras.utils.set_random_seed(1)
            model = Noisy([keras.Input([4]), keras.layers.Dense(1)])
            model.compile("sgd", "mse", **{"jit_compile": False, **options})
            return model

        arguments = {"epochs": 3, "validation_data": VALIDATION}
        with self.assertSilent():
            self.fit(whole := make(), "whole", **arguments)
            self.stop_at((1, 4), make(), **arguments)
            resumed = make()
            resumed.fit(*VALIDATION, verbose=0)  # Its trace has TensorFlow's own ops.
            self.go_on((1, 0), resumed, **arguments)
        self.assertEqual(values(resumed), values(whole))
        self.assertEqual(resumed.history.history, whole.history.history)

    def test_every_built_in_callback_is_handled(self):
        """A new one must be added to the tables in compat, and then here."""
        stateless = "LambdaCallback LearningRateScheduler RemoteMonitor TerminateOnNaN CallbackList"
        for name, cls in inspect.getmembers(callbacks, inspect.isclass):
            is_listed = compat.callback_attributes(object.__new__(cls)) not in ([], ["params"])
            is_known = name in [*stateless.split(), "Callback", "BackupAndRestore"]
            self.assertTrue(is_listed or is_known, name)

    @util.slow
    def test_the_best_of_saves_by_steps(self):
        def hooks(name):
            path = str(self.dir / f"{name}.weights.h5")
            options = {"save_best_only": True, "save_weights_only": True, "save_freq": 4}
            return {"callbacks": [callbacks.ModelCheckpoint(path, "loss", **options)], "epochs": 3}

        self.fit(small(), "whole", **(whole := hooks("whole")))
        self.stop_at((1, 1), small(), **hooks("run"))
        self.go_on((1, 0), small(), **(resumed := hooks("run")))
        self.assertEqual(resumed["callbacks"][0].best, whole["callbacks"][0].best)

    @KERAS_3_ONLY
    @unittest.skipUnless(importlib.util.find_spec("orbax"), "It needs orbax-checkpoint.")
    def test_orbax_keeps_its_best(self):
        def run(name, kill=None):
            saving = callbacks.OrbaxCheckpoint(str(self.dir / f"{name}-orbax"), save_best_only=True)
            hooks = [saving, Watcher(kill, stop)]
            self.fit(small(), name, epochs=4, validation_data=VALIDATION, callbacks=hooks)
            return saving.best, self.names(saving.directory)

        for kill in [("epoch_end", 0), ("epoch_end", 2)]:
            self.assertRaises(Stopped, run, "stopped", kill)
        self.assertEqual(run("stopped"), run("whole"))


class StoppingTest(FitCase):
    def test_a_stop_in_the_middle_of_an_epoch_loses_no_step(self):
        self.fit(whole := small(), "whole", epochs=2)
        self.assertFalse(whole.stop_training)
        model = small()
        limit = callbacks.LambdaCallback(
            on_train_batch_end=lambda batch, logs: setattr(model, "stop_training", batch == 3)
        )
        self.assertEqual(self.fit(model, epochs=2, callbacks=[limit]).epoch, [0])
        self.assertTrue(model.stop_training)
        with self.assertSilent():
            self.go_on((0, 4), model := small(), epochs=2)
        self.assertEqual(values(model), values(whole))
        self.assertEqual(model.history.history, whole.history.history)

    @util.parameterized.parameters("epoch", 1)
    def test_terminate_on_nan_ends_the_run_as_in_keras(self, save_freq):
        def arguments():
            hooks = [
                callbacks.LearningRateScheduler(lambda epoch, rate: 1e30 if epoch else rate),
                callbacks.TerminateOnNaN(),
                callbacks.EarlyStopping("loss", patience=9, restore_best_weights=True),
            ]
            return {**ARRAYS, "epochs": 3, "shuffle": False, "verbose": 0, "callbacks": hooks}

        expected = (plain := small()).fit(**arguments())
        history = self.fit(model := small(), save_freq=save_freq, **arguments())
        np.testing.assert_equal(history.history, expected.history)
        np.testing.assert_equal(model.get_weights(), plain.get_weights())
        tce.warm_start(saved := small(), self.dir / "run")
        self.assertTrue(all(np.isfinite(weight).all() for weight in saved.get_weights()))


class LogTest(FitCase):
    def stage(self, directory, log, kill=None, epochs=2):
        hooks = [callbacks.CSVLogger(log, append=True), Watcher(kill, stop)]
        self.fit(small(), directory, epochs=epochs, callbacks=hooks)

    @util.slow
    def test_only_the_rows_since_the_last_save_are_cut(self):
        log = self.dir / "log.csv"
        self.assertRaises(Stopped, self.stage, "first", log, ("epoch_end", 1))
        self.stage("second", log, epochs=3)
        header, *rows = log.read_text().splitlines()
        self.stage("first", log)
        self.assertEqual(log.read_text().splitlines(), [header, rows[0], *rows[2:], rows[1]])
        before = log.read_bytes()
        self.stage("first", log), self.stage("second", log, epochs=3)
        self.assertEqual(log.read_bytes(), before)

    def test_another_log_of_the_same_name_is_left_alone(self):
        self.stage("run", self.dir / "log.csv", epochs=1)
        (other := self.dir / "other" / "log.csv").parent.mkdir()
        other.write_text("epoch,loss\n0,7\n1,8\n")
        self.stage("run", other)
        self.assertRegex(other.read_text(), r"^epoch,loss\n0,7\n1,8\n1,[^\n]*\n$")


if __name__ == "__main__":
    tf.test.main()
