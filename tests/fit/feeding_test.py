"""Groups of steps in one graph, and reading ahead, change nothing that a run computes."""

import threading
import time

import numpy as np
import tensorflow as tf

import tf_ckpt_ext as tce
from tests.fit.common import KERAS_3_ONLY, FitCase, Stopped, small, values
from tests.fit.programs import X, Y

keras = tf.keras


class Slow(keras.utils.Sequence):
    """It draws noise in the loads from `draws_from` on, and fails in the load `fails_at`."""

    def __init__(self, draws_from=99, fails_at=None, read=lambda: None):
        super().__init__()
        self.draws_from, self.fails_at, self.read, self.on_main = draws_from, fails_at, read, []

    def __len__(self):
        return 10

    def __getitem__(self, index):
        if index == self.fails_at:
            raise Stopped
        time.sleep(0.002), self.read()
        self.on_main.append(threading.current_thread() is threading.main_thread())
        noise = np.random.rand() if index >= self.draws_from else 0
        return X[2 * index :][:2] + np.float32(noise), Y[2 * index :][:2]


@KERAS_3_ONLY
class FeedingTest(FitCase):
    def test_groups_of_unlike_batches_train_as_in_keras(self):
        def data():
            rows = tf.data.Dataset.from_tensor_slices((X[:22], Y[:22]))
            return rows.batch(3).concatenate(rows.batch(5))

        (theirs := small(steps_per_execution=5)).fit(data(), epochs=2, verbose=0, shuffle=False)
        self.stop_at((1, 10), small(steps_per_execution=5), x=data(), epochs=2, save_freq=1)
        self.go_on((1, 10), ours := small(steps_per_execution=5), x=data(), epochs=2)
        self.assertEqual(values(ours), values(theirs))

    def check_a_stop_in_the_load(self, wrap, draws_from):
        options = {"shuffle": False, "save_freq": 1, "steps_per_epoch": 10}
        self.fit(whole := small(), "whole", x=wrap(data := Slow(draws_from)), **options)
        self.assertIn(False, data.on_main)
        self.assertLen(data.on_main, 10 + (wrap(data) is data))
        with self.assertRaises(Stopped):
            self.fit(small(), x=wrap(Slow(draws_from, fails_at=8)), **options)
        self.go_on((0, 8), resumed := small(), x=wrap(Slow(draws_from)), **options)
        self.assertEqual(values(resumed), values(whole))

    def test_a_py_dataset_is_read_ahead(self):
        self.check_a_stop_in_the_load(lambda data: data, 99)

    def test_a_generator_that_begins_to_draw_while_it_is_read_ahead(self):
        self.check_a_stop_in_the_load(lambda data: (data[n] for n in range(10)), 7)

    def test_a_save_does_not_see_a_draw_for_the_next_batch(self):
        options = {"shuffle": False, "save_freq": 1, "manager_options": {"max_to_keep": None}}
        self.fit(whole := small(), x=Slow(7), **options)
        manager = tce.CheckpointManager(tce.Checkpoint(), self.dir / "run", None, strict=False)
        manager.rollback(self.dir / "run" / "ckpt-7")
        self.go_on((0, 7), resumed := small(), x=Slow(7), **options)
        self.assertEqual(values(resumed), values(whole))

    def test_what_a_load_could_get_ahead_of(self):
        model, hook = (
            small(),
            keras.callbacks.LambdaCallback(on_train_batch_end=lambda n, logs: None),
        )
        for name, data, options in [
            ("the model", Slow(read=lambda: model.weights[0].numpy()), {}),
            ("random numbers", Slow(draws_from=0), {}),
            ("a callback", Slow(), {"callbacks": [hook]}),
            ("state", Slow(), {"state": {"own": tce.State(count=0)}}),
        ]:
            self.fit(model, name, x=data, **options)
            self.assertNotIn(False, data.on_main, name)


if __name__ == "__main__":
    tf.test.main()
