"""The rarer arguments and inputs of `model.fit` work as they do there, and resume."""

import concurrent.futures
import datetime
import itertools

import numpy as np
import tensorflow as tf

import tf_ckpt_ext as tce
from tests import util
from tests.fit.common import ARRAYS, KERAS_3_ONLY, FitCase, small, values
from tests.fit.programs import VALIDATION, X, Y, rows

keras = tf.keras


def batches(count=None, shift=0):
    for step in itertools.islice(itertools.count(), count):
        part = slice(4 * (step % 5), 4 * (step % 5) + 4)
        yield X[part] + shift, Y[part]


class Endless(keras.utils.Sequence):
    num_batches = None

    def __getitem__(self, index):
        return X[index % 5 :][:4], Y[index % 5 :][:4]


class Finite(Endless):
    num_batches = 6


class Unsized:
    def __iter__(self):
        return batches(5)


def on_replicas(**options):
    # Without collective ops, whose keys would clash with those of another test's strategy.
    reduction = tf.distribute.ReductionToOneDevice()
    with tf.distribute.MirroredStrategy(["/cpu:0", "/cpu:1"], reduction).scope():
        return small(**options)


def even_rows():
    return tf.data.Dataset.from_tensor_slices((X[:20], X[:20, :1])).batch(4)


# Each has the arguments of `compile` and of `fit`.
CASES = {
    "validation_in_some_epochs": (
        {},
        lambda: {
            **ARRAYS,
            "validation_data": VALIDATION,
            "validation_freq": [2],
            "validation_batch_size": 3,
        },
    ),
    "validation_data_before_a_split": (
        {},
        lambda: {**ARRAYS, "validation_data": VALIDATION, "validation_split": 0.5},
    ),
    "validation_of_unknown_length": (
        {},
        lambda: {**ARRAYS, "validation_data": rows().filter(lambda x, y: y > 0).batch(4)},
    ),
    "endless_py_dataset": ({}, lambda: {"x": Endless(), "steps_per_epoch": 6}),
    "py_dataset_on_threads": ({}, lambda: {"x": Finite(workers=2)}),
    "eager_groups": ({"steps_per_execution": 2, "run_eagerly": True}, lambda: ARRAYS),
    "groups_of_a_py_dataset": ({"steps_per_execution": 4}, lambda: {"x": Finite()}),
}


@KERAS_3_ONLY
class ArgumentsTest(FitCase):
    @util.parameterized.named_parameters((name, *case) for name, case in CASES.items())
    def test_a_stopped_run_equals_model_fit(self, compiled, arguments):
        options = {"epochs": 2, "shuffle": False}
        expected = (plain := small(**compiled)).fit(**arguments(), **options, verbose=0)
        with self.assertSilent():
            self.stop_at((1, 4), small(**compiled), **arguments(), **options, save_freq=1)
            self.go_on((1, 4), model := small(**compiled), **arguments(), **options)
        self.assertEqual((model.history.history, values(model)), (expected.history, values(plain)))

    def test_groups_of_a_dataset_that_is_read_ahead(self):
        def fit(model, directory, **options):
            data = rows().shuffle(22, 1).batch(3)
            return self.fit(model, directory, x=data, epochs=2, **options)

        fit(whole := small(steps_per_execution=3), "whole")
        model, steps = small(steps_per_execution=3), []
        for _ in range(2):
            self.assertRaises(SystemExit, fit, model, "run", time_limit=datetime.timedelta(0))
            steps.append(int(model.optimizer.iterations))
        fit(model := small(steps_per_execution=3), "run")
        self.assertEqual((steps, values(model)), ([6, 8], values(whole)))

    @util.parameterized.named_parameters(
        (
            "distributed",
            1,
            lambda m: m.distribute_strategy.experimental_distribute_dataset(even_rows()),
        ),
        ("function", 1, lambda m: lambda epoch: even_rows()),
        ("groups", 2, lambda m: even_rows()),
    )
    def test_replicas(self, group, data):
        (plain := on_replicas()).fit(even_rows(), epochs=2, verbose=0)
        model = on_replicas(steps_per_execution=group)
        self.stop_at((1, 2), model, x=data(model), epochs=2, save_freq=1)
        model = on_replicas(steps_per_execution=group)
        self.go_on((1, 2), model, x=data(model), epochs=2)
        self.assertEqual(values(model), values(plain))

    def test_a_shuffle_of_batches_keeps_their_rows(self):
        class Recording(keras.Model):
            def train_step(self, data):
                seen.append(sorted(data[0].numpy()))
                return {"loss": 0.0}

        seen, model = [], Recording()
        model.compile(run_eagerly=True)
        self.fit(model, x=np.arange(8), y=np.arange(8), batch_size=3, shuffle="batch")
        self.assertEqual(seen, [[0, 1, 2], [3, 4, 5], [6, 7]])

    def test_a_generator_that_runs_out(self):
        options = {"epochs": 3, "steps_per_epoch": 4}
        with self.assertWarnsOnce("ran out before epoch 3"):
            self.fit(whole := small(), "whole", x=batches(7), **options)
        self.stop_at((1, 2), small(), x=batches(7), save_freq=1, **options)
        self.go_on((1, 2), model := small(), x=batches(7), **options)
        self.assertEqual((int(model.optimizer.iterations), values(model)), (7, values(whole)))

    def test_another_generator(self):
        options = {"epochs": 2, "steps_per_epoch": 3}
        self.stop_at((1, 1), small(), x=batches(), save_freq=1, **options)
        before = values(model := small())
        for policy, pattern in [("error", "batch 4 is another"), ("restart", "cannot go back")]:
            with self.assertRaisesRegex(tce.errors.PipelineChangedError, pattern):
                self.fit(model, x=batches(shift=1), on_pipeline_change=policy, **options)
            self.assertEqual(values(model), before)
        self.go_on((1, 1), model, x=batches(shift=1), on_pipeline_change="ignore", **options)

    def test_an_iterable_without_a_length(self):
        self.fit(
            whole := small(), "whole", x=X[:20], y=Y[:20], batch_size=4, epochs=2, shuffle=False
        )
        self.stop_at((1, 2), small(), x=Unsized(), epochs=2, save_freq=1)
        self.go_on((1, 2), model := small(), x=Unsized(), epochs=2)
        self.assertEqual(values(model), values(whole))

    def test_a_damaged_newest_checkpoint(self):
        self.fit(whole := small(), epochs=2)
        util.flip(util.data_file(self.dir / "run" / "ckpt-12"))
        with self.warnings() as warnings:
            self.go_on((1, 0), model := small(), epochs=2)
        self.assertRegex(warnings[0], "Passing over .*ckpt-12 for .*ckpt-6")
        self.assertEqual(values(model), values(whole))

    def test_no_epochs_on_a_thread_with_a_list_of_callbacks(self):
        hooks = keras.callbacks.CallbackList([keras.callbacks.History()])
        with concurrent.futures.ThreadPoolExecutor() as pool:
            for epochs, expected in [(0, []), (1, [0])]:
                call = pool.submit(
                    self.fit, small(), epochs=epochs, steps_per_epoch=-1, callbacks=hooks
                )
                self.assertEqual(call.result().epoch, expected)

    def test_bad_arguments(self):
        for arguments, error, pattern in [
            ({"validation_freq": 0}, ValueError, "validation_freq must be"),
            ({"validation_freq": 1.5}, ValueError, "validation_freq must be"),
            ({"save_freq": True}, ValueError, "save_freq must be"),
            ({"save_freq": "batch"}, ValueError, "save_freq must be"),
            ({"save_freq": datetime.timedelta(0)}, ValueError, "save_freq must be"),
            ({"x": rows(), "sample_weight": Y}, ValueError, "leave out `y` and `sample_weight`"),
            ({"x": None}, ValueError, "It got NoneType"),
            ({"x": batches(0)}, ValueError, "is empty"),
            ({"epoch": 2}, TypeError, "unexpected keyword argument 'epoch'"),
        ]:
            self.assertRaisesRegex(error, pattern, self.fit, small(), **arguments)


if __name__ == "__main__":
    tf.test.main()
