"""Programs that work with model.fit give the same result with tce.fit, also after a stop."""

import importlib.util
import inspect
import logging
import unittest
from unittest import mock

import numpy as np
import tensorflow as tf

import tf_ckpt_ext as tce
from tests import util
from tests.fit.common import ARRAYS, KERAS_3_ONLY, FitCase, Trip, small, values
from tests.fit.programs import LEGACY, VALIDATION, X, Y, rows
from tf_ckpt_ext._src.data.inspection import exactness
from tf_ckpt_ext._src.retention import modes

keras, layers, Dataset = tf.keras, tf.keras.layers, tf.data.Dataset


class Task(keras.Sequential):
    """Prepares its input in `fit` and `evaluate`, each for itself."""

    def prepared(self, x, y, batch_size):
        if not isinstance(x, Dataset):
            x = Dataset.from_tensor_slices((x, y)).batch(batch_size or 32)
        return x.map(lambda x, y: (x / 2, y))

    def fit(self, x, y=None, batch_size=None, **options):
        return super().fit(self.prepared(x, y, batch_size), **options)

    def evaluate(self, x, y=None, batch_size=None, **options):
        options.pop("_use_cached_eval_dataset", None)
        return super().evaluate(self.prepared(x, y, batch_size), **options)


class CachingTask(keras.Sequential):
    """As KerasHub's tasks do, it counts on Keras to validate on what `fit` has prepared."""

    prepared = Task.prepared

    def fit(self, x, y=None, batch_size=None, validation_data=None, **options):
        options["validation_data"] = self.prepared(*validation_data, batch_size)
        return super().fit(self.prepared(x, y, batch_size), **options)

    def evaluate(self, x, y=None, batch_size=None, **options):
        logs = super().evaluate(self.prepared(x, y, batch_size), **options)
        return {**logs, "doubled": 2 * logs["loss"]}


class NamingItsBase(keras.Sequential):
    def fit(self, *arguments, **options):
        return keras.Sequential.fit(self, *arguments, **options)


class Summing(keras.Model):
    def __init__(self):
        super().__init__()
        self.dense = layers.Dense(1)

    def call(self, x):
        if isinstance(x, dict):
            return self.dense(x["a"] if x["b"] is None else x["a"] + x["b"])
        dense = tf.sparse.to_dense(x) if isinstance(x, tf.SparseTensor) else x
        return self.dense(tf.reduce_sum(dense, 1)[:, None])


def compiled(make, **options):
    keras.utils.set_random_seed(1)
    (model := make()).compile("sgd", "mse", jit_compile=False, **options)
    return model


def task(cls=Task):
    return compiled(lambda: cls([keras.Input([4]), layers.Dense(1)]))


class Rotating(keras.utils.Sequence):
    turn = 0

    def __len__(self):
        return 6

    def __getitem__(self, index):
        places = (np.arange(4) + 4 * index + self.turn) % len(X)
        return X[places], Y[places].astype(bool)

    def on_epoch_end(self):
        self.turn += 1


class Batches:
    def __len__(self):
        return 6

    def __iter__(self):
        return ((X[n : n + 4], Y[n : n + 4]) for n in range(0, len(X), 4))


def with_optional():
    empty = tf.experimental.Optional.empty
    return {"x": rows().batch(4).map(lambda x, y: ({"a": x, "b": empty(None)}, y))}


def eager():
    return compiled(Summing, run_eagerly=True)


RAGGED = [[1.0] * (1 + n % 3) for n in range(len(X))]
CASES = {
    "own_fit_on_arrays": (task, lambda: {**ARRAYS, "validation_data": VALIDATION}),
    "own_fit_that_prepares_the_validation": (
        lambda: task(CachingTask),
        lambda: {**ARRAYS, "validation_data": VALIDATION},
    ),
    "own_fit_on_a_dataset": (
        task,
        lambda: {"x": rows().batch(4), "validation_data": rows().batch(9)},
    ),
}
if not LEGACY:
    CASES |= {
        "ragged": (eager, lambda: {**ARRAYS, "x": tf.ragged.constant(RAGGED)}),
        "sparse": (eager, lambda: {**ARRAYS, "x": tf.sparse.from_dense(X)}),
        "optional": (lambda: compiled(Summing), with_optional),
        "hooks_and_boolean_labels": (
            small,
            lambda: {"x": Rotating(), "class_weight": {0: 1.0, 1: 3.0}},
        ),
    }


class LikeKerasTest(FitCase):
    def test_a_fit_that_names_its_base_class_is_refused(self):
        self.assertRaisesRegex(ValueError, "Call super", self.fit, task(NamingItsBase))

    def check(self, make, arguments, where=(1, 2), **options):
        options = {"epochs": 2, "shuffle": False, **options}
        expected = (plain := make()).fit(**arguments(), **options, verbose=0)
        with self.assertSilent():
            self.stop_at(where, make(), **arguments(), **options, save_freq=1)
            self.go_on(where, model := make(), **arguments(), **options)
        self.assertEqual((model.history.history, values(model)), (expected.history, values(plain)))

    @util.parameterized.named_parameters(
        util.table(((name, *case) for name, case in CASES.items()), fast_step=4)
    )
    def test_a_stopped_run_equals_model_fit(self, make, arguments):
        self.check(make, arguments)

    @util.slow
    def test_an_iterable(self):
        self.fit(expected := small(), "arrays", epochs=2, shuffle=False)
        with self.assertSilent():
            self.stop_at((1, 3), small(), x=Batches(), epochs=2, save_freq=2)
            self.go_on((1, 2), model := small(), x=Batches(), epochs=2)
        self.assertEqual(values(model), values(expected))

    @KERAS_3_ONLY
    @unittest.skipUnless(importlib.util.find_spec("grain"), "It needs grain.")
    def test_grain(self):
        source = importlib.import_module("grain").MapDataset.source(list(zip(X, Y, strict=True)))
        self.check(small, lambda: {"x": source.shuffle(1).batch(4).to_iter_dataset()})

    @KERAS_3_ONLY
    @util.parameterized.parameters("arrays", "dataset")
    def test_keras_hub(self, kind):
        try:
            hub = importlib.import_module("keras_hub")
        except ImportError as error:  # It uses private names, so it needs a Keras of its time.
            self.skipTest(f"It needs keras-hub: {error}")

        def make():
            keras.utils.set_random_seed(1)
            backbone = hub.models.ResNetBackbone([64], [3], [64], [1], [1], "basic_block")
            converter = hub.layers.ResNetImageConverter(image_size=(8, 8), scale=0.5)
            preprocessor = hub.models.ResNetImageClassifierPreprocessor(converter)
            return hub.models.ResNetImageClassifier(backbone, 2, preprocessor)

        images = np.random.default_rng(0).random((len(X), 6, 6, 3), "float32")
        data = Dataset.from_tensor_slices((images, Y)).batch(4)
        inputs = {
            "arrays": {**ARRAYS, "x": images, "validation_data": (images, Y)},
            "dataset": {"x": data, "validation_data": data},
        }
        # Grain warns of the buffer that KerasHub gives it, under model.fit too.
        others = [lambda record: "prefetch_buffer_size" not in record.getMessage()]
        with mock.patch.object(logging.getLogger("absl"), "filters", others):
            self.check(make, inputs[kind].copy)

    def test_arguments_by_position(self):
        ours, theirs = (list(inspect.signature(f).parameters) for f in (tce.fit, keras.Model.fit))
        self.assertEqual(ours[1:17], theirs[1:17])
        self.assertEqual(tce.fit(small(), X, Y, 4, 2, 0, directory=self.dir).params["steps"], 6)

    @KERAS_3_ONLY
    def test_the_limits_in_keras_config(self):
        for limit, value in [
            (keras.config.set_max_epochs, 2),
            (keras.config.set_max_steps_per_epoch, 3),
        ]:
            self.addCleanup(limit, None)
            limit(value)
        self.check(small, lambda: ARRAYS, epochs=5)
        self.assertEqual(keras.config.max_steps_per_epoch(), 3)

    def test_an_error_keeps_its_own_words(self):
        error = tf.errors.OutOfRangeError(None, None, "File too large")
        with self.assertRaisesRegex(tf.errors.OutOfRangeError, "File too large"):
            self.fit(small(), callbacks=[Trip((0, 1), error)])

    def test_another_backend(self):
        model = small()
        with mock.patch.object(keras.backend, "backend", lambda: "jax"):
            self.assertRaisesRegex(ValueError, "TensorFlow backend.*jax", self.fit, model)

    def test_runs_without_a_seed_have_their_own_orders_and_keep_them(self):
        class Recording(keras.Model):
            def train_step(self, data):
                seen.append(data[0].numpy().tolist())
                return {"loss": 0.0}

        def make():
            (model := Recording()).compile(run_eagerly=True)
            return {"model": model, "x": np.arange(40), "y": np.arange(40), "batch_size": 20}

        seen = []
        self.fit(directory="other", **make())
        self.stop_at((1, 1), epochs=2, **make())
        self.go_on((1, 0), epochs=2, **make())
        self.assertNotEqual(seen[0], seen[2])
        self.assertEqual(seen[4], seen[-2])

    def test_a_cudnn_cell_draws_only_for_its_dropout(self):
        for dropout in (0.0, 0.5):
            with tf.Graph().as_default():
                zeros = dict.fromkeys(["input", "input_h", "input_c"], tf.zeros([1, 1, 1]))
                zeros["params"] = tf.zeros([1])
                op = tf.raw_ops.CudnnRNNV3(**zeros, sequence_lengths=[1], dropout=dropout)[0].op
            self.assertEqual(exactness.is_stateful_random(op.node_def), bool(dropout))


class BestTest(FitCase):
    def test_the_mode_is_the_metrics_own(self):
        model = small(metrics=[keras.metrics.BinaryAccuracy("hits")] if not LEGACY else ["acc"])
        name = "val_acc" if LEGACY else "val_hits"
        score = keras.callbacks.LambdaCallback(
            on_epoch_end=lambda epoch, logs: logs.update({name: [0.5, 0.9, 0.1, 0.4][epoch]})
        )
        options = {"best_metric": name, "max_to_keep": 1}
        self.fit(
            model, epochs=4, callbacks=[score], validation_data=(X, Y), manager_options=options
        )
        self.assertEqual({p.stem for p in self.dir.glob("run/*.index")}, {"ckpt-12", "ckpt-24"})

    @util.slow
    def test_a_metric_that_is_mistyped_or_has_no_direction_costs_no_checkpoint(self):
        score = keras.callbacks.LambdaCallback(on_epoch_end=lambda _, logs: logs.update(bleu=1))
        for name, pattern in [("val_los", "logs have .*'loss'"), ("bleu", "Pass best_mode")]:
            with self.assertRaisesRegex(ValueError, pattern):
                self.fit(small(), name, callbacks=[score], manager_options={"best_metric": name})
            self.assertEndsWith(tce.latest_checkpoint(self.dir / name), "ckpt-6")

    @KERAS_3_ONLY
    def test_names_agree_with_the_directions_of_keras(self):
        directions = {}
        for _, cls in inspect.getmembers(keras.metrics, inspect.isclass):
            required = [
                p for p in inspect.signature(cls).parameters.values() if p.default is p.empty
            ]
            given = {"num_classes": 2, "target_class_ids": [0], "fn": max}
            metric = cls(**{p.name: given.get(p.name, 0.5) for p in required if p.name != "kwargs"})
            if direction := getattr(metric, "_direction", None):
                directions[metric.name] = {"up": "max", "down": "min"}[direction]
        self.assertGreater(len(directions), 25)
        self.assertEqual({name: modes.by_name(f"val_{name}") for name in directions}, directions)

    def test_a_manager_keeps_the_highest_accuracy(self):
        def manager(**options):
            return tce.CheckpointManager(tce.Checkpoint(), self.dir, 1, **options)

        with self.assertSilent():
            automatic = manager(best_metric="val_accuracy")
        paths = [automatic.save(metrics={"val_accuracy": value}) for value in (0.1, 0.9, 0.5)]
        self.assertEqual(automatic.best_checkpoint, paths[1])
        self.assertRaisesRegex(
            ValueError, "Pass best_mode", manager, best_metric="x", best_mode="auto"
        )


if __name__ == "__main__":
    tf.test.main()
