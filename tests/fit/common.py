"""What the tests of tce.fit share."""

import contextlib
import io
import unittest

import numpy as np
import tensorflow as tf

import tf_ckpt_ext as tce
from tests import util
from tests.fit.programs import LEGACY, Steps, X, Y, make_model

keras = tf.keras
ARRAYS = {"x": X, "y": Y, "batch_size": 4}  # Six steps to an epoch.
KERAS_3_ONLY = unittest.skipIf(LEGACY, "Legacy Keras lacks it.")


class Stopped(Exception):
    pass


def stop():
    raise Stopped


def values(model):
    return [np.asarray(v.numpy()).tobytes() for v in [*model.variables, *model.optimizer.variables]]


def small(optimizer=None, loss="mse", middle=tuple, **options):
    """A model that is quick to trace. `middle` gives layers to put between its two."""
    if LEGACY:
        keras.backend.experimental.enable_tf_random_generator()
    keras.utils.set_random_seed(1)
    layers = [keras.layers.Dense(3, "tanh"), *middle(), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input([4]), *layers])
    model.compile(
        optimizer or keras.optimizers.SGD(0.05), loss, **{"jit_compile": False, **options}
    )
    return model


class Trip(keras.callbacks.Callback):
    """Records the steps of this call as (epoch, batch), and raises before one of them."""

    def __init__(self, where=None, error=Stopped):
        super().__init__()
        self.steps, self.fault = Steps(), (where, error)

    def on_epoch_begin(self, epoch, logs=None):
        self.steps.epoch = epoch

    def on_train_batch_begin(self, batch, logs=None):
        if (self.steps.epoch, batch) == self.fault[0]:
            raise self.fault[1]
        self.steps.taken.append((self.steps.epoch, batch))


class FitCase(util.TestCase):
    def setUp(self):
        super().setUp()
        if LEGACY:
            self.addCleanup(keras.backend.experimental.disable_tf_random_generator)

    def fit(self, model=None, directory="run", **arguments):
        data = {} if "x" in arguments else ARRAYS
        arguments = {"verbose": 0, **data, **arguments}
        return tce.fit(model or make_model(), directory=self.dir / directory, **arguments)

    def stop_at(self, where, model, directory="run", callbacks=(), error=Stopped, **arguments):
        """A call that is cut off before the step (epoch, batch)."""
        with self.assertRaises(error):
            self.fit(model, directory, callbacks=[*callbacks, Trip(where, error)], **arguments)

    def go_on(self, where, model, directory="run", callbacks=(), **arguments):
        """A call whose first step must be (epoch, batch). Returns what it prints."""
        arguments = {"callbacks": [*callbacks, trip := Trip()], "verbose": 2, **arguments}
        with contextlib.redirect_stdout(io.StringIO()) as output:
            self.fit(model, directory, **arguments)
        self.assertEqual(trip.steps.taken[:1], [where] if where else [])
        return output.getvalue()
