"""tce.fit equals model.fit, and a stop makes no difference. Legacy Keras runs this file too."""

import contextlib
import datetime
import io
import json
import os
import signal
import threading
import unittest

import numpy as np
import tensorflow as tf

import tf_ckpt_ext as tce
from tests import util
from tests.fit import programs
from tests.fit.common import ARRAYS, KERAS_3_ONLY, FitCase, Stopped, small, stop, values
from tests.fit.programs import INPUTS, LEGACY, VALIDATION, Watcher, X, Y, make_model, rows

keras, callbacks = tf.keras, tf.keras.callbacks


class TwoOutputs(keras.Model):
    def __init__(self):
        super().__init__()
        self.heads = [keras.layers.Dense(1), keras.layers.Dense(1)]

    def call(self, inputs):
        return self.heads[0](inputs["a"]), self.heads[1](inputs["b"])

    def train_step(self, data):
        return {**super().train_step(data), "constant": 1.0}


def two_outputs():
    keras.utils.set_random_seed(1)
    model = TwoOutputs()
    model.compile("rmsprop", ["mse", "mae"])
    return model


def mirrored():
    with tf.distribute.MirroredStrategy(["/cpu:0", "/cpu:1"]).scope():
        keras.utils.set_random_seed(1)
        model = keras.Sequential(
            [keras.Input([4]), keras.layers.BatchNormalization(), keras.layers.Dense(1)]
        )
        model.compile("adam", "mse", metrics=["mae"])
    return model


class Fixed(keras.utils.Sequence):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return X[4 * index : 4 * index + 4], Y[4 * index : 4 * index + 4]


CASES = {
    "split": (make_model, lambda: {**ARRAYS, "validation_split": 0.2, "validation_freq": 2}),
    "weights": (make_model, lambda: {**ARRAYS, "sample_weight": X[:, 0] ** 2, "initial_epoch": 1}),
    "class_weight": (make_model, lambda: {"x": rows().batch(4), "class_weight": {0: 1.0, 1: 3.0}}),
    "groups": (lambda: make_model(steps_per_execution=4), lambda: ARRAYS),
    "groups_past_the_limit": (
        lambda: make_model(steps_per_execution=2),
        lambda: {"x": rows().repeat().batch(4), "steps_per_epoch": 5},
    ),
    "jit": (
        lambda: make_model(jit_compile=True),
        lambda: {**ARRAYS, "validation_data": rows().batch(9)},
    ),
    "eager": (lambda: make_model(run_eagerly=True), lambda: ARRAYS),
    "py_dataset": (make_model, lambda: {"x": Fixed(), "validation_data": Fixed()}),
    "two_outputs": (two_outputs, lambda: {"x": {"a": X, "b": X * 2}, "y": (Y, Y), "batch_size": 4}),
    "mirrored": (
        mirrored,
        lambda: {"x": tf.data.Dataset.from_tensor_slices((X[:20], X[:20, :1])).batch(4)},
    ),
}
if not LEGACY:
    CASES["accumulation"] = (
        lambda: make_model(lambda: keras.optimizers.Adam(gradient_accumulation_steps=4)),
        lambda: ARRAYS,
    )
    CASES["mixed_precision"] = (
        lambda: make_model(
            lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam(), 4.0, 3),
            "mixed_float16",
        ),
        lambda: ARRAYS,
    )


class EqualityTest(FitCase):
    @util.parameterized.named_parameters(
        util.table(((name, *case) for name, case in CASES.items()), fast_step=9)
    )
    def test_a_stopped_run_equals_model_fit(self, make, arguments):
        options = {"epochs": 3, "shuffle": False, "verbose": 0}
        plain = make()
        expected = plain.fit(**arguments(), **options)
        with self.assertSilent():
            with self.assertRaises(Stopped):
                self.fit(make(), **arguments(), **options, save_freq=1, callbacks=[StopAfter(2, 1)])
            model, watcher = make(), Watcher()
            history = self.fit(model, **arguments(), **options, callbacks=[watcher])
        self.assertGreater(watcher.steps.taken[0][1], 0)
        self.assertEqual((history.epoch, history.history), (expected.epoch, expected.history))
        self.assertEqual(values(model), values(plain))


class StopAfter(callbacks.Callback):
    """Stops before a call of the train function in an epoch, counted from 0."""

    def __init__(self, epoch, call):
        super().__init__()
        self.target, self.state = (epoch, call), tce.State(epoch=0, calls=0)

    def on_epoch_begin(self, epoch, logs=None):
        self.state.epoch, self.state.calls = epoch, 0

    def on_train_batch_begin(self, batch, logs=None):
        if (self.state.epoch, self.state.calls) == self.target:
            stop()
        self.state.calls += 1


class KillTest(FitCase):
    @unittest.skipUnless(hasattr(os, "fork"), "It forks.")
    @util.parameterized.named_parameters(
        (name, name) for name in (["arrays"] if LEGACY else INPUTS)
    )
    def test_killed_at_every_kind_of_moment(self, name):
        self.assertIn(
            "resumed exactly", util.forked("-m", "tests.fit.programs", self.dir, name).stdout
        )


class BehaviourTest(FitCase):
    @util.slow
    def test_a_finished_run_and_more_epochs(self):
        expected = self.fit(whole := make_model(), "whole", epochs=4).history
        self.fit(finished := make_model(), epochs=2)
        watcher = Watcher()
        self.assertEqual(
            self.fit(again := make_model(), epochs=2, callbacks=[watcher]).epoch, [0, 1]
        )
        self.assertEqual((values(again), watcher.steps.taken), (values(finished), []))
        self.assertEqual(self.fit(longer := make_model(), epochs=4).history, expected)
        self.assertEqual(values(longer), values(whole))
        self.assertLen(list(self.dir.glob("run/ckpt-*.index")), 3)

    @KERAS_3_ONLY
    def test_a_new_run_traces_its_step_as_often_as_model_fit(self):
        class Counting(keras.Sequential):
            def train_step(self, data):
                traced.append(self.name)
                return super().train_step(data)

        def make(name):
            model = Counting([keras.layers.Dense(1)], name=name)
            model.compile("adam", "mse")
            return model

        traced, data = [], {"x": X[:8], "y": Y[:8], "batch_size": 4, "verbose": 0}
        make("stock").fit(**data)
        self.fit(make("ours"), **data)
        self.assertEqual(traced, ["stock", "stock", "ours", "ours"])

    def test_arrays_get_a_new_order_each_epoch(self):
        class Recording(keras.Model):
            def train_step(self, data):
                seen.extend(data[0].numpy())
                return {"loss": 0.0}

        seen, model = [], Recording()
        model.compile(run_eagerly=True)
        self.fit(model, x=np.arange(9), y=np.arange(9), batch_size=4, epochs=2)
        self.assertEqual([sorted(seen[:9]), sorted(seen[9:])], [list(range(9))] * 2)
        self.assertNotEqual(seen[:9], seen[9:])

    @util.slow
    def test_the_best_is_kept_and_extra_state_resumes(self):
        state = tce.State(notes=[])
        note = callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: state.notes.append(epoch))
        options = {
            "best_metric": "val_loss",
            "max_to_keep": 1,
            "incremental": True,
            "async_save": True,
        }
        for epochs in (3, 6):
            state.notes = []
            history = self.fit(
                epochs=epochs,
                validation_data=VALIDATION,
                validation_freq=2,
                manager_options=options,
                state={"extra": state},
                callbacks=[note],
                save_freq=datetime.timedelta(microseconds=1),
            )
        best = 12 * (1 + np.argmin(history.history["val_loss"]))
        self.assertEqual(
            {path.stem for path in self.dir.glob("run/*.index")},
            {f"ckpt-{best}", "ckpt-36", "ckpt.fit-result"},
        )
        self.assertEqual(state.notes, list(range(6)))

    @unittest.skipUnless(os.name == "posix", "It sends SIGTERM.")
    def test_sigterm_saves_and_the_progress_bar_goes_on(self):
        with self.assertRaises(SystemExit) as caught:
            self.fit(
                callbacks=[Watcher(("batch", 0, 3), lambda: signal.raise_signal(signal.SIGTERM))]
            )
        with contextlib.redirect_stdout(io.StringIO()) as output:
            self.fit(verbose=1)
        self.assertEqual(caught.exception.code, 143)
        self.assertRegex(
            output.getvalue(), r"^Resuming at epoch 1, step 4, from .*ckpt-4\.\n[^/]*5/6"
        )

    @KERAS_3_ONLY
    @util.slow
    def test_swapped_averages_and_saves_by_batch(self):
        def run(directory, kill=None):
            model, path = make_model(), self.dir / directory / "{epoch}-{batch}.weights.h5"
            saving = callbacks.ModelCheckpoint(path, save_weights_only=True, save_freq=5)
            hooks = [callbacks.SwapEMAWeights(True), saving, Watcher(kill, stop)]
            shuffled = rows().shuffle(22, 1).batch(5)
            history = self.fit(
                model, directory, epochs=3, validation_data=shuffled, callbacks=hooks, save_freq=3
            )
            return history.history, values(model), sorted(p.name for p in path.parent.glob("*.h5"))

        for kill in [("batch", 1, 1), ("batch", 1, 4)]:
            self.assertRaises(Stopped, run, "stopped", kill)
        self.assertEqual(run("stopped"), run("whole"))

    @util.slow
    def test_tensorboard_steps(self):
        def run(directory, kill=None):
            logs = self.dir / f"{directory}-logs"
            board = callbacks.TensorBoard(str(logs), write_graph=False, update_freq=1)
            hooks = [board, Watcher(kill, stop)]
            self.fit(
                None, directory, epochs=3, validation_data=VALIDATION, callbacks=hooks, save_freq=2
            )
            return sorted(  # A step that is there twice would make a curve double back.
                (path.parent.name, value.tag, event.step, value.tensor.tensor_content)
                for path in logs.rglob("events.*")
                for event in tf.compat.v1.train.summary_iterator(str(path))
                for value in event.summary.value
            )

        self.assertRaises(Stopped, run, "stopped", ("batch", 1, 3))
        self.assertGreater(len(expected := run("whole")), 18)
        self.assertEqual(run("stopped"), expected)

    @util.slow
    def test_a_log_that_is_appended_to(self):
        log = self.dir / "log.csv"
        log.write_text("earlier\n")
        with self.assertRaises(Stopped):
            self.fit(
                callbacks=[callbacks.CSVLogger(log, append=True), Watcher(("epoch_end", 0), stop)]
            )
        self.fit(callbacks=[callbacks.CSVLogger(log, append=True)], epochs=2)
        self.assertEqual([line[0] for line in log.read_text().splitlines()], list("e01"))

    @util.slow
    def test_a_diverged_run_keeps_its_checkpoint(self):
        self.fit()
        with self.assertRaisesRegex(tce.errors.NonFiniteError, "ckpt-6"):
            self.fit(epochs=2, callbacks=[callbacks.LearningRateScheduler(lambda *_: np.inf)])

    def test_other_data_is_refused(self):
        self.fit()
        for change, pattern in [
            ({"batch_size": 5}, "batch_size was 4, is 5"),
            ({"x": X + 1, "y": Y, "batch_size": 4}, "digest"),
            ({"x": programs.generator(), "steps_per_epoch": 6}, "was arrays, is a generator"),
        ]:
            self.assertRaisesRegex(
                tce.errors.PipelineChangedError, pattern, self.fit, epochs=2, **change
            )

    @util.slow
    def test_what_cannot_be_exact_gets_one_warning(self):
        class Counting(callbacks.EarlyStopping):
            count = 0

            def on_train_batch_end(self, batch, logs=None):
                self.count += 1
                self.lock = threading.Lock()

        def sampled(x):
            return x + tf.random.uniform_candidate_sampler([[0]], 1, 1, True, 9)[1]

        noisy = keras.Sequential([keras.layers.Dense(1), keras.layers.Lambda(sampled, (1,))])
        noisy.compile("sgd", "mse")
        for number, (arguments, pattern) in enumerate(
            [
                ({"callbacks": [Counting("loss", patience=9)]}, "Counting .* be saved: lock. So"),
                ({"model": noisy}, "UniformCandidateSampler"),
                (
                    {"validation_data": programs.generator(), "validation_steps": 1},
                    "is a generator",
                ),
            ]
        ):
            with self.assertWarnsOnce(pattern):
                self.fit(directory=str(number), epochs=2, **arguments)

    def test_the_advice_on_a_slow_restore_can_be_followed(self):
        def dataset():
            return rows().repeat().shuffle(9).batch(4)

        options = {"steps_per_epoch": 4, "save_freq": 2}
        with self.assertWarnsOnce(r'use tce\.ResumableDataset\(dataset, mode="state"\)'):
            self.fit(small(), "plain", x=dataset(), **options)
        with self.assertSilent():
            self.stop_at(
                (0, 3), small(), x=tce.ResumableDataset(dataset(), mode="state"), **options
            )
            self.go_on((0, 2), small(), x=tce.ResumableDataset(dataset(), mode="state"), **options)

    def test_a_field_of_the_progress_with_a_wrong_type(self):
        self.fit(model := make_model())
        prefix, key = tce.latest_checkpoint(self.dir / "run"), "fit/.ATTRIBUTES/py_state"
        record = json.loads(tf.train.load_variable(prefix, key))
        names, stored = progress = record["fields"]["progress"]["dict"]
        self.assertContainsSubset(["epoch", "source", "version"], names)
        for place, name in enumerate(names):
            progress[1] = [*stored[:place], 0.5, *stored[place + 1 :]]
            util.rewrite(prefix, key, json.dumps(record))
            cause = "not written by" if name == "version" else f"its {name} is not valid"
            self.assertRaisesRegex(tce.errors.CheckpointError, cause, self.fit, model)

    def test_what_a_built_in_callback_changes_is_not_blamed_on_its_subclass(self):
        arguments = {
            "CSVLogger": [str(self.dir / "log.csv")],
            "EarlyStopping": ["val_accuracy", 0.01, 9],
            "LearningRateScheduler": [lambda epoch, rate: rate / 2],
            "ModelCheckpoint": [str(self.dir / "{epoch}.keras")],
            "ReduceLROnPlateau": ["loss", 0.5, 0],
            "TensorBoard": [str(self.dir / "logs"), 1],
            **dict.fromkeys(["History", "LambdaCallback", "ProgbarLogger", "TerminateOnNaN"], []),
        }
        given = [type(n, (getattr(callbacks, n),), {})(*args) for n, args in arguments.items()]
        with self.assertSilent(), contextlib.redirect_stdout(io.StringIO()):
            history = self.fit(epochs=2, validation_data=VALIDATION, callbacks=given, verbose=1)
        self.assertEqual(history.epoch, [0, 1])

    def test_bad_arguments(self):
        for arguments, pattern in [
            ({"callbacks": [callbacks.BackupAndRestore(self.prefix)]}, "Remove BackupAndRestore"),
            ({"save_freq": 0}, "save_freq must be"),
            ({"state": {"model": tce.State()}}, "name 'model'"),
            ({"manager_options": {"checkpoint_interval": 3}}, "Pass save_freq"),
            ({"x": rows(), "y": Y}, "leave out `y`"),
            ({"x": "data.csv"}, "takes arrays"),
            ({"x": rows().take(0).batch(4)}, "is empty"),
        ]:
            self.assertRaisesRegex(ValueError, pattern, self.fit, **arguments)

    @KERAS_3_ONLY
    def test_plain_fit_points_here(self):
        data = tce.ResumableDataset(rows().batch(4))
        self.assertRaisesRegex(ValueError, "tce.fit", make_model().fit, data)
        self.assertRaisesRegex(ValueError, "tce.fit", make_model().fit, iter(data))
        with self.assertWarnsOnce("reads ahead.*tce.fit"):
            make_model().fit((batch for batch in data), verbose=0)


if __name__ == "__main__":
    tf.test.main()
