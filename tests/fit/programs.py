"""Training programs, and a harness that kills them for real.

    python -m tests.fit.programs DIR NAME ...

Each process is forked from this one, which has imported TensorFlow and never run it.
"""

import gc
import logging
import os
import pathlib
import pickle
import signal
import sys

import numpy as np
import tensorflow as tf

import tf_ckpt_ext as tce
from tests import killing

keras, layers, callbacks = tf.keras, tf.keras.layers, tf.keras.callbacks
LEGACY = not hasattr(keras, "ops")
X = np.random.default_rng(0).normal(size=(22, 4)).astype("float32")
Y = (X.sum(axis=1) > 0).astype("int32")
VALIDATION = X[:7], 1 - Y[:7]  # It gets worse as training gets better, so that callbacks act.
STEPS, EPOCHS = 6, 4


class Shuffling(keras.utils.Sequence):
    def __init__(self, **options):
        super().__init__(**options)
        self.order, self.noise = np.arange(len(X)), np.random.default_rng(1)
        self.is_noisy = not options

    def __len__(self):
        return STEPS

    def __getitem__(self, index):
        rows = self.order[4 * index : 4 * index + 4]
        noise = self.noise.normal() + np.random.normal() if self.is_noisy else 0
        return X[rows] + np.float32(noise / 9), Y[rows]

    def on_epoch_end(self):
        np.random.shuffle(self.order)


def generator():
    while True:
        rows = np.random.permutation(len(X))[:4]
        yield X[rows], Y[rows]


def rows():
    return tf.data.Dataset.from_tensor_slices((X, Y))


def augmented():
    noise = layers.GaussianNoise(0.1, seed=1)
    return rows().shuffle(9, 1).batch(4).map(lambda x, y: (noise(x, training=True), y)).prefetch(2)


INPUTS = {
    "arrays": lambda: {"x": X, "y": Y, "batch_size": 4, "class_weight": {0: 2.0}},
    "dataset": lambda: {"x": rows().shuffle(9, 1).batch(4).prefetch(2), "class_weight": {1: 2.0}},
    "repeated": lambda: {"x": rows().shuffle(9, 1).repeat().batch(4), "steps_per_epoch": STEPS},
    "resumable": lambda: {"x": tce.ResumableDataset(augmented())},
    "function": lambda: {"x": lambda epoch: rows().shuffle(9, epoch + 1).batch(4)},
    "py_dataset": lambda: {"x": Shuffling()},
    "workers": lambda: {"x": Shuffling(workers=2, use_multiprocessing=True)},
    "generator": lambda: {"x": generator(), "steps_per_epoch": STEPS},
}


class Watcher(callbacks.Callback):
    """Records the steps of this process, counts those of the run, and kills at one event."""

    def __init__(self, kill=None, stop=None):
        super().__init__()
        self.state, self.begun = tce.State(epoch=0, steps=0), tf.Variable(0)
        self.kill = kill
        self.steps = Steps()
        self.stop = stop

    def event(self, name, *batch):
        if (name, self.state.epoch, *batch) == self.kill:
            self.stop()

    def on_epoch_begin(self, epoch, logs=None):
        self.state.epoch = epoch
        self.begun.assign_add(1)
        self.event("epoch_begin")

    def on_train_batch_begin(self, batch, logs=None):
        self.steps.taken.append((self.state.epoch, batch))

    def on_train_batch_end(self, batch, logs=None):
        self.state.steps += 1
        self.event("batch", batch)

    def on_test_batch_end(self, batch, logs=None):
        self.event("validation")

    def on_epoch_end(self, epoch, logs=None):
        self.event("epoch_end")

    def on_train_end(self, logs=None):
        self.event("train_end")


class Steps:
    """With no `__dict__`, it is not saved with its callback."""

    __slots__ = ("epoch", "taken")

    def __init__(self):
        self.taken = []


def make_model(optimizer=None, dtype=None, **options):
    if LEGACY:
        keras.backend.experimental.enable_tf_random_generator()
    keras.utils.set_random_seed(1)
    hidden = [
        layers.Dense(5, "relu", dtype=dtype),
        layers.BatchNormalization(),
        layers.Dropout(0.3),
    ]
    model = keras.Sequential([*hidden, layers.Dense(1, "sigmoid")])
    optimizer = optimizer() if optimizer else keras.optimizers.Adam(0.05, use_ema=True)
    model.compile(
        optimizer,
        "binary_crossentropy",
        metrics=["accuracy", keras.metrics.AUC(name="auc")],
        **options,
    )
    return model


def train(folder, model, watcher, **arguments):
    """Returns all that must not depend on a stop."""
    folder.mkdir(exist_ok=True)
    stopping = callbacks.EarlyStopping(patience=2, restore_best_weights=True, min_delta=1e-4)
    all_callbacks = [
        callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.9),
        callbacks.ReduceLROnPlateau(patience=1, factor=0.5),
        stopping,
        callbacks.CSVLogger(folder / "log.csv"),
        callbacks.ModelCheckpoint(
            str(folder / "best.weights.h5"), save_best_only=True, save_weights_only=True
        ),
        watcher,
    ]
    defaults = {"epochs": EPOCHS, "validation_data": VALIDATION, "save_freq": 2, "verbose": 0}
    history = tce.fit(
        model, directory=folder / "run", callbacks=all_callbacks, **{**defaults, **arguments}
    )
    slots = model.optimizer.variables
    return {
        "weights": [np.asarray(v.numpy()).tobytes() for v in [*model.variables, *slots]],
        "history": (history.epoch, history.history),
        "files": [(folder / name).read_bytes() for name in ("log.csv", "best.weights.h5")],
        "callbacks": (stopping.stopped_epoch, watcher.state.steps, int(watcher.begun)),
    }


def run(name, folder, kill):
    os.setsid()
    watcher = Watcher(kill)
    watcher.stop = lambda: report(folder, watcher) or os.killpg(0, signal.SIGKILL)
    alarm = logging.Handler(logging.WARNING)  # The check of the resume is on.
    alarm.emit = lambda record: "trained nothing" in record.msg or sys.exit(record.getMessage())
    logging.getLogger("absl").addHandler(alarm)
    report(folder, watcher, train(folder, make_model(), watcher, **INPUTS[name]()))


def report(folder, watcher, result=None):
    (folder / "report").write_bytes(pickle.dumps((watcher.steps.taken[:1], result)))


def outcome(name, folder, kill=None):
    code = killing.wait(killing.start(run, name, folder, kill))
    assert code == (-signal.SIGKILL if kill else 0), (name, kill, code)
    return pickle.loads((folder / "report").read_bytes())


def check(name, folder):
    _, expected = outcome(name, folder / f"{name}-whole")
    last = expected["history"][0][-1]
    assert last >= 2
    # Each kill, with the step that the run must have started from.
    for kill, first in [
        (("batch", 0, 2), [(0, 0)]),
        (("batch", 0, STEPS - 1), [(0, 2)]),
        (("validation", 0), [(0, 4)]),
        (("epoch_begin", 1), []),
        (("epoch_end", 1), [(1, 0)]),
        (("train_end", last), [(2, 0)]),
        (None, []),
    ]:
        taken, result = outcome(name, folder / name, kill)
        assert taken == first, (name, kill, taken)
    assert result == expected, (name, [key for key in result if result[key] != expected[key]])
    print(name, "resumed exactly")


if __name__ == "__main__":
    assert tce.fit  # Imports the rest of the package here, and not in each child.
    gc.freeze()
    for input_name in sys.argv[2:]:
        check(input_name, pathlib.Path(sys.argv[1]))
