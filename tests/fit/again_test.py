"""A second call of tce.fit says what it does, and notices what has changed since the first."""

import contextlib
import functools
import re
import shutil
import time
from unittest import mock

import numpy as np
import tensorflow as tf

import tf_ckpt_ext as tce
from tests import util
from tests.fit.common import ARRAYS, KERAS_3_ONLY, FitCase, small, values
from tests.fit.programs import INPUTS, LEGACY, VALIDATION, X, Y, make_model, rows

keras, layers, callbacks, optimizers = (
    tf.keras,
    tf.keras.layers,
    tf.keras.callbacks,
    tf.keras.optimizers,
)


def rate_of(model):
    return float(model.optimizer.learning_rate)


class SayingTest(FitCase):
    def test_a_start_a_resume_and_a_finished_run(self):
        with self.assertSilent():
            self.assertRegex(self.go_on((0, 0), small()), r"^Starting a new run in .*run\.\n")
            self.stop_at((1, 4), small(), epochs=2)
            output = self.go_on((1, 0), small(), epochs=2)
        self.assertRegex(output, r"^Resuming at epoch 2, step 6, from .*ckpt-6\.\n")
        self.assertIn("The 3 steps that were done again are identical.", output)
        with self.assertSilent():
            output = self.go_on(None, model := small(), epochs=2)
        self.assertRegex(output, "^Restored .*ckpt-12, at step 12. The run has done 2 epochs")
        with self.assertWarnsOnce("trained nothing.*done 2 epochs.*`epochs`.*another directory"):
            self.assertEqual(self.go_on(None, model, epochs=2, verbose=0), "")

    def test_finished_phases_in_one_directory_are_passed_quietly(self):
        for _ in range(2):
            with self.assertSilent():
                self.fit(model := small(), epochs=1)
                self.fit(model, epochs=2)

    def test_a_stopped_run_names_the_callback_and_goes_on_with_more_patience(self):
        def hooks(patience):
            return {"epochs": 4, "callbacks": [callbacks.EarlyStopping("loss", 9, patience)]}

        self.fit(model := small(), **hooks(1))
        with self.assertWarnsOnce("stopped by EarlyStopping in epoch 2.*edit or remove"):
            self.go_on(None, model, **hooks(1))
        with self.assertSilent():
            output = self.go_on((2, 0), model := small(), **hooks(5))
        self.assertIn("EarlyStopping: patience was 1, is 5", output)
        self.assertEqual(model.history.epoch, [0, 1, 2, 3])

    def test_the_bar_times_only_the_steps_of_this_call(self):
        self.stop_at((0, 5), small(), save_freq=5)
        with self.warnings():
            slow = callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: time.sleep(1))
            output = self.go_on((0, 5), small(), callbacks=[slow], verbose=1)
        self.assertRegex(re.findall(r"\S+/step", output)[-1], r"^\d+s/step")


class CheckTest(FitCase):
    @util.slow
    def test_what_no_list_of_state_has(self):
        def closure():
            weight = tf.Variable(0.0, trainable=False)
            raising = callbacks.LambdaCallback(on_epoch_end=lambda *_: weight.assign_add(0.5))
            model = small(loss=lambda y, p: (tf.cast(y, p.dtype) - p) ** 2 + weight * p**2)
            return {"model": model, "callbacks": [raising]}

        def attribute():
            model = small(middle=lambda: [layers.Dropout(0.6, seed=1)], run_eagerly=True)
            lower = callbacks.LambdaCallback(
                on_epoch_end=lambda *_: setattr(model.layers[1], "rate", 0.1)
            )
            return {"model": model, "callbacks": [lower]}

        for make in (closure, attribute):
            self.stop_at((1, 3), directory=make.__name__, epochs=2, **make())
            with self.assertWarnsOnce("first at step 7.*usual causes"):
                self.go_on((1, 0), directory=make.__name__, epochs=2, **make())

    def test_a_known_edit_is_named_as_the_cause(self):
        self.stop_at((1, 3), small(), epochs=2)
        with self.assertWarnsOnce("likely cause: SGD: learning_rate was 0.05, is 0.01"):
            self.go_on((1, 0), small(optimizers.SGD(0.01)), epochs=2)


class Keyed(layers.Layer):
    def __init__(self, **arguments):
        super().__init__()
        self.arguments = lambda: arguments

    def get_config(self):
        return {**super().get_config(), **self.arguments()}

    def call(self, x):
        return x


def rows_of(labels):
    return tf.data.Dataset.from_tensor_slices((X, labels)).batch(4)


def with_new_option(self, get_config):
    return {**get_config(self), "new_option": None}


def varied():
    """Lambdas, addresses, automatic names and drawn seeds, all new in each call."""
    inputs = keras.Input([4])
    hidden = layers.Dense(3, lambda x: x * 2, kernel_regularizer=keras.regularizers.L2())(inputs)
    hidden = layers.Lambda(lambda x: x + 1)(layers.Dropout(0.1)(hidden)) + hidden
    inner = keras.Sequential([layers.Reshape([3, 1]), layers.Bidirectional(layers.SimpleRNN(1))])
    model = keras.Model(inputs, [layers.Dense(1)(inner(hidden)), layers.Dense(1)(hidden)])
    losses = [functools.partial(keras.losses.huber, delta=2.0), lambda y, p: p**2]
    schedule = optimizers.schedules.CosineDecay(0.01, 20)
    model.compile(optimizers.SGD(schedule), dict(zip(model.output_names, losses, strict=True)))
    hooks = [
        callbacks.LambdaCallback(on_epoch_end=lambda *_: None),
        callbacks.EarlyStopping(patience=9),
    ]
    data = tf.data.Dataset.from_tensor_slices((X, (Y, Y))).batch(4).map(lambda *batch: batch)
    return {"model": model, "callbacks": hooks, "x": data, "validation_data": data}


class SettingsTest(FitCase):
    @util.slow
    def test_the_same_program_has_no_difference(self):
        if LEGACY:
            keras.backend.experimental.enable_tf_random_generator()
        with self.assertSilent():
            self.stop_at((1, 3), epochs=2, **varied())
            self.assertNotIn("Edited", self.go_on((1, 0), epochs=2, **varied()))
            self.go_on(None, epochs=2, **varied())

    def test_an_edited_rate_takes_effect_and_an_unedited_one_keeps_its_saved_value(self):
        halve = callbacks.LambdaCallback(
            on_epoch_end=lambda epoch, _: epoch or model.optimizer.learning_rate.assign(0.025)
        )
        with self.assertSilent():
            self.fit(model := small(), callbacks=[halve])
            self.assertNotIn("Edited", self.go_on((1, 0), model := small(), epochs=2))
            self.assertAllClose(rate_of(model), 0.025)
            output = self.go_on((2, 0), model := small(optimizers.SGD(1e-5)), epochs=3)
            self.assertIn("now in effect: SGD: learning_rate was 0.05, is 1e-05.", output)
            self.assertEqual(rate_of(model), np.float32(1e-5))

    def test_a_rate_that_a_new_callback_sets_stays(self):
        self.fit(small())
        model = small()
        setter = callbacks.LambdaCallback(
            on_train_begin=lambda logs: model.optimizer.learning_rate.assign(0.5)
        )
        with self.assertSilent():
            self.go_on((1, 0), model, epochs=2, callbacks=[setter])
        self.assertEqual(rate_of(model), 0.5)

    def test_other_differences_are_one_warning_and_are_recorded(self):
        def make(rate, loss):
            return small(loss=loss, middle=lambda: [layers.Dropout(rate)])

        self.fit(make(0.1, "mse"))
        pattern = "Dropout at .*rate was 0.1, is 0.2; loss was mean_squared.* is mean_absolute"
        with self.assertWarnsOnce(pattern):
            self.go_on((1, 0), make(0.2, "mae"), epochs=2)
        with self.assertSilent():
            self.go_on((2, 0), make(0.2, keras.losses.MeanAbsoluteError()), epochs=3)

    def test_class_weights_steps_and_long_lists_are_settings_too(self):
        def run(epochs, weight=2.0, steps=5, scale=1.0):
            model = small(middle=lambda: [Keyed(scales=[scale] + [1.0] * 99)])
            labels = (Y > 0).astype("float32")
            options = {"class_weight": {0: 1.0, 1: weight}, "steps_per_epoch": steps}
            self.fit(model, x=rows_of(labels).repeat(), epochs=epochs, **options)

        with self.assertSilent():
            run(1), run(2)
        with self.assertWarnsOnce("scales was 100 values.*class_weight was .*epoch was 5, is 4"):
            run(3, 9.0, 4, 2.0)

    def test_the_arguments_of_a_loss_and_a_layer_at_the_end(self):
        self.fit(small(loss=keras.losses.BinaryCrossentropy()))
        (model := small()).add(keras.layers.Activation("relu"))
        model.compile(model.optimizer, keras.losses.BinaryCrossentropy(True), jit_compile=False)
        pattern = r"is binary_crossentropy\(from_logits=True\).*absent, is Activation"
        with self.assertWarnsOnce(pattern):
            self.go_on((1, 0), model, epochs=2)

    def test_a_layers_strings_are_compared_and_not_stored(self):
        self.fit(small(middle=lambda: [Keyed(token="hunter2", extra={"key": ["hunter3"]})]))
        self.assertNotIn(b"hunter", b"".join(p.read_bytes() for p in (self.dir / "run").iterdir()))
        with self.assertWarnsOnce(r"the Keyed at \S+ token has changed\.$"):
            self.fit(small(middle=lambda: [Keyed(token="x", extra={"key": ["hunter3"]})]), epochs=2)

    def test_an_option_that_keras_adds_is_no_edit(self):
        def phases():
            for epochs, rate in [(1, 0.05), (2, 0.01)]:
                self.fit(
                    small(optimizers.SGD(optimizers.schedules.CosineDecay(rate, 9))), epochs=epochs
                )

        phases()
        with contextlib.ExitStack() as stack, self.assertSilent():
            for cls in (
                keras.initializers.GlorotUniform,
                optimizers.schedules.CosineDecay,
                layers.Dense,
            ):
                upgraded = functools.partialmethod(with_new_option, cls.get_config)
                stack.enter_context(mock.patch.object(cls, "get_config", upgraded))
            phases()

    def test_scores_on_new_validation_data_are_not_ranked_against_the_old(self):
        def run(epochs, scale):
            hooks = [
                callbacks.EarlyStopping(patience=1, restore_best_weights=True),
                callbacks.ReduceLROnPlateau(patience=1),
                callbacks.ModelCheckpoint(str(best), save_best_only=True, save_weights_only=True),
            ]
            options = {"best_metric": "val_loss", "max_to_keep": 1}
            data = (X, Y * scale)
            self.fit(
                model := small(),
                epochs=epochs,
                validation_data=data,
                callbacks=hooks,
                manager_options=options,
            )
            return model

        best = self.dir / "best.weights.h5"
        run(2, 1)
        with self.assertWarnsOnce("validation_data was"):
            run(3, 9)
        with self.assertSilent():
            model = run(4, 9)
        losses = model.history.history["val_loss"]
        self.assertTrue(losses[1] < losses[3] < losses[2], losses)
        self.assertAllClose(rate_of(model), 0.05)
        self.assertEndsWith(tce.best_checkpoint(self.dir / "run"), "ckpt-24")
        self.assertIn("ckpt-12.index", self.names(self.dir / "run"))
        (loaded := small()).load_weights(str(best))
        self.assertSameValues(loaded.weights, model.weights)

    def test_another_trial_is_refused_and_stays_as_it_was(self):
        self.fit(small(optimizers.Adam(0.01)))
        names = self.names(self.dir / "run")
        frozen = small(optimizers.Adam(0.01))
        frozen.layers[0].trainable = False
        for trial, pattern in [
            (small(optimizers.Adam(0.02)), "learning_rate was 0.01, is 0.02"),
            (small(optimizers.Adam(0.01, 0.5)), "beta_1 was 0.9, is 0.5"),
            (small(optimizers.Adam(0.01), "mae"), "loss was"),
            (frozen, "trainable was True, is False"),
        ]:
            before, numpy_state = values(trial), np.random.get_state()[1].tobytes()
            self.assertRaisesRegex(tce.errors.MismatchError, pattern, self.fit, trial)
            self.assertEqual(
                (values(trial), np.random.get_state()[1].tobytes()), (before, numpy_state)
            )
        self.assertEqual(self.names(self.dir / "run"), names)
        self.fit(trial := small(optimizers.Adam(0.02)), "own")
        self.assertRaises(
            tce.errors.MismatchError, self.fit, refused := small(optimizers.Adam(0.02))
        )
        self.fit(refused, "after a refusal")
        self.assertEqual(values(refused), values(trial))

    @util.slow
    def test_a_refused_unfreezing_leaves_the_optimizer_usable(self):
        def make(trainable, rate):
            model = small()
            model.layers[0].trainable = trainable
            model.compile(optimizers.Adam(rate), "mse")
            return model

        self.fit(make(False, 0.01))
        self.fit(expected := make(True, 0.001), "own")
        with self.assertRaisesRegex(tce.errors.MismatchError, "warm_start"):
            self.fit(refused := make(True, 0.001), epochs=2)
        self.fit(refused, "after a refusal")
        self.assertEqual(values(refused), values(expected))

    @KERAS_3_ONLY
    def test_a_schedule_for_a_constant_rate_is_refused_and_named(self):
        self.fit(small(optimizers.Adam(0.01)))
        refused = small(optimizers.Adam(optimizers.schedules.CosineDecay(0.01, 20)))
        before = [weight.tobytes() for weight in refused.get_weights()]
        pattern = "(?s)Nothing was restored.*Edited .*learning_rate was 0.01, is CosineDecay"
        self.assertRaisesRegex(tce.errors.MismatchError, pattern, self.fit, refused, epochs=2)
        self.assertEqual([weight.tobytes() for weight in refused.get_weights()], before)
        self.assertEqual(int(refused.optimizer.iterations), 0)

    @util.slow
    def test_a_layer_that_a_callback_unfroze(self):
        def arguments():
            model = small(optimizers.Adam(0.01))
            model.optimizer.build(model.trainable_variables)
            model.layers[0].trainable = False

            def unfreeze(epoch, logs):
                if epoch == 1:
                    model.layers[0].trainable = True
                    model.make_train_function(force=True)

            hooks = [callbacks.LambdaCallback(on_epoch_begin=unfreeze)]
            return {"model": model, "callbacks": hooks, "epochs": 3}

        with self.assertSilent():
            self.fit(directory="whole", **(whole := arguments()))
            self.stop_at((2, 3), **arguments())
            self.go_on((2, 0), **(resumed := arguments()))
        self.assertEqual(values(resumed["model"]), values(whole["model"]))

    def test_freezing_a_layer_that_the_build_makes(self):
        class Late(keras.Model):
            def build(self, shape):
                self.body, self.head = layers.Dense(3), layers.Dense(1)

            def call(self, x):
                return self.head(self.body(x))

        def make():
            (model := Late()).compile("sgd", "mse", jit_compile=False)
            return model

        with self.assertSilent():
            self.fit(make())
            self.go_on((1, 0), earlier := make(), epochs=2)
        (model := make())(X)
        model.optimizer.build(model.trainable_variables)
        model.body.trainable = False
        with self.assertWarnsOnce("at body: trainable was True, is False"):
            self.go_on((2, 0), model, epochs=3)
        self.assertAllEqual(model.body.kernel.numpy(), earlier.body.kernel.numpy())

    @KERAS_3_ONLY
    @util.slow
    def test_another_accumulation_in_the_middle_of_a_window(self):
        self.fit(small(optimizers.SGD(gradient_accumulation_steps=4)))
        with self.assertWarnsOnce("gradient_accumulation_steps was 4, is 3, so one update mixes"):
            self.go_on((1, 0), small(optimizers.SGD(gradient_accumulation_steps=3)), epochs=2)

    @util.slow
    def test_new_validation_data_and_a_best_file_that_is_gone(self):
        best = self.dir / "best.weights.h5"

        def hooks():
            return [
                callbacks.ModelCheckpoint(str(best), save_best_only=True, save_weights_only=True)
            ]

        self.fit(small(), validation_data=VALIDATION, callbacks=hooks())
        with self.assertWarnsOnce("validation_data was 7 rows.*is 22 rows"):
            self.go_on((1, 0), small(), epochs=2, validation_data=(X, Y), callbacks=hooks())
        best.unlink()
        with self.assertWarnsOnce("best.weights.h5 is gone"):
            self.go_on((2, 0), small(), epochs=3, validation_data=(X, Y), callbacks=hooks())

    @util.slow
    def test_a_second_phase_notices_a_longer_first(self):
        def script(first, second):
            model = keras.Sequential([keras.Input([4]), layers.Dense(1)])  # With new first weights.
            for directory, epochs, rate in [("1", first, 0.05), ("2", second, 0.001)]:
                model.compile(optimizers.SGD(rate), "mse")
                self.fit(model, directory, epochs=epochs)

        script(1, 1)
        with self.assertSilent():
            script(1, 2)
        self.assertRaisesRegex(
            tce.errors.MismatchError, "weights that it started from", script, 2, 2
        )


class SameProcessTest(FitCase):
    """As in a notebook: the second call gets the objects that the first one has used."""

    @util.parameterized.product(
        name=util.table(["arrays", "dataset", "resumable", "function"], fast_step=4), epoch=[0, 1]
    )
    def test_a_call_after_ctrl_c(self, name, epoch):
        def arguments():
            hooks = [callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.9)]
            return {"model": make_model(), "callbacks": hooks, "epochs": 2, **INPUTS[name]()}

        self.fit(directory="whole", **(whole := arguments()))
        with self.assertSilent():
            self.stop_at((epoch, 3), error=KeyboardInterrupt, **(same := arguments()))
            self.go_on((epoch, 0), **same)
        self.assertEqual(values(same["model"]), values(whole["model"]))
        self.assertEqual(same["model"].history.history, whole["model"].history.history)

    @util.parameterized.parameters("weight", "State", "variable")
    def test_values_that_were_set_between_two_calls(self, what):
        model, state = small(), {"own": tce.State(round=0), "count": tf.Variable(0)}
        with self.assertSilent():
            self.fit(model, state=state)
            model.evaluate(X, Y, verbose=0)
            self.go_on((1, 0), model, epochs=2, state=state)
        if what == "weight":
            model.weights[0].assign(model.weights[0].numpy() * np.eye(4, 3, dtype="float32"))
        state["own"].round += what == "State"
        state["count"].assign_add(int(what == "variable"))
        before = values(model)
        for _ in range(2):
            with self.assertRaisesRegex(
                tce.errors.MismatchError, "(?s)has changed .* directory of its own"
            ):
                self.fit(model, epochs=3, state=state)
        self.assertEqual(values(model), before)
        self.go_on((0, 0), model, "next", state=state)
        self.go_on(
            (2, 0), small(), epochs=3, state={"own": tce.State(round=0), "count": tf.Variable(0)}
        )

    def test_a_retry_after_a_refused_first_save(self):
        self.fit(expected := small(), "whole")
        model = small(optimizers.SGD(1e30))
        self.assertRaises(tce.errors.NonFiniteError, self.fit, model)
        model.optimizer.learning_rate = 0.05
        with self.assertSilent():
            self.go_on((0, 0), model)
        self.assertEqual(values(model), values(expected))

    @util.parameterized.parameters("replayed", "function", "py_dataset")
    def test_more_epochs_on_the_same_data(self, name):
        def arguments():
            model, shuffled = small(), rows().shuffle(22, 1).batch(4)
            noise = layers.GaussianNoise(0.1, seed=1)
            data = {
                "replayed": shuffled.map(lambda x, y: (noise(x, training=True), y)),
                "function": lambda epoch: shuffled.take(4 + epoch),
                "py_dataset": INPUTS["py_dataset"]()["x"],
            }
            return {"model": model, "x": data[name]}

        self.fit(directory="whole", epochs=4, **(whole := arguments()))
        with self.assertSilent():
            self.fit(epochs=2, **(same := arguments()))
            self.go_on((2, 0), epochs=4, **same)
        self.assertEqual(values(same["model"]), values(whole["model"]))


class ChangedDataTest(FitCase):
    @util.parameterized.parameters(
        (lambda: ARRAYS, lambda: {**ARRAYS, "batch_size": 8}),
        (lambda: {"x": rows().batch(4)}, lambda: {"x": rows().batch(8)}),
        (lambda: {"x": lambda _: rows().batch(4)}, lambda: {"x": lambda _: rows().batch(8)}),
        (lambda: ARRAYS, lambda: {"x": rows().batch(8)}),
    )
    def test_restart_epoch(self, old, new):
        self.stop_at((1, 3), small(), epochs=3, save_freq=2, **old())
        with self.assertRaisesRegex(tce.errors.PipelineChangedError, '"restart_epoch"'):
            self.fit(small(), epochs=3, **new())
        with self.assertWarnsOnce("its epoch starts afresh"):
            self.go_on(
                (1, 0), model := small(), epochs=3, on_pipeline_change="restart_epoch", **new()
            )
        self.assertEqual((model.history.epoch, int(model.optimizer.iterations)), ([0, 1, 2], 8 + 6))
        with self.assertSilent():
            self.go_on((3, 0), small(), epochs=4, **new())

    def test_any_changed_element_of_an_array_is_found(self):
        x, y = np.ones((400_000, 4), "float32"), np.zeros(400_000, "float32")
        self.fit(model := small(), x=x, y=y, batch_size=len(x))
        for array, row in zip(
            (x, y) * 3, np.random.default_rng(0).integers(len(x), size=6), strict=True
        ):
            array[row] += 1
            with self.assertRaisesRegex(tce.errors.PipelineChangedError, "digest"):
                self.fit(model, x=x, y=y, batch_size=len(x), epochs=2)
            array[row] -= 1
        self.go_on((1, 0), model, x=np.asfortranarray(x), y=y, batch_size=len(x), epochs=2)

    @util.slow
    def test_another_vocabulary_in_the_data(self):
        def data(words):
            lookup = layers.IntegerLookup(vocabulary=words)
            return rows().batch(4).map(lambda x, y: (x, lookup(tf.cast(y, tf.int64) + 5)))

        self.fit(small(), x=data([5, 6]))
        with self.assertRaisesRegex(tce.errors.PipelineChangedError, "vocabulary"):
            self.fit(small(), x=data([6, 5]), epochs=2)

    @util.slow
    def test_a_loader_that_drew_its_seed(self):
        def load():
            return keras.utils.timeseries_dataset_from_array(X[:, 0], X[:, 1], 4, shuffle=True)

        whole, resumed = small(), small()
        np.random.seed(1)
        self.fit(small(), x=load())
        shutil.copytree(self.dir / "run", self.dir / "copy")
        with self.assertSilent():
            for seed, model, directory in (1, whole, "run"), (2, resumed, "copy"):
                np.random.seed(seed)
                self.go_on((1, 0), model, x=load(), epochs=2, directory=directory)
        self.assertSameValues(whole.weights, resumed.weights)


if __name__ == "__main__":
    tf.test.main()
