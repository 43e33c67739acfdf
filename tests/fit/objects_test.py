"""The state in a user's callbacks, datasets and logs, as people write them."""

import collections
import csv
import io
import logging
import os
import types
import unittest

import numpy as np
import tensorflow as tf

import tf_ckpt_ext as tce
from tests import util
from tests.fit.common import FitCase, Stopped, small, values
from tests.fit.programs import X, Y

keras, callbacks = tf.keras, tf.keras.callbacks
START = np.ones(2)


class Schedule:
    def __init__(self):
        self.steps = 0


class Warmup(callbacks.Callback):
    def __init__(self, losses, peak=0.05):
        super().__init__()
        self.peak, self.losses, self.schedules = peak, losses, [Schedule()]
        self.position, self.seen = START, collections.defaultdict(lambda: 1)
        self.logger = logging.getLogger("warmup")

    def on_train_begin(self, logs=None):
        self.epochs, self.rng = 0, np.random.default_rng(0)

    def on_epoch_begin(self, epoch, logs=None):
        self.epochs += 1

    def on_train_batch_begin(self, batch, logs=None):
        self.logger.debug("A logger has state that is nobody's business.")
        self.schedules[0].steps += 1
        self.position = self.position * 1.01 if batch else START
        self.seen[batch] += 1
        scale = self.position[0] * self.rng.random() / self.epochs / self.seen[batch]
        self.model.optimizer.learning_rate = self.peak * scale * min(1, self.schedules[0].steps / 9)

    def on_epoch_end(self, epoch, logs=None):
        self.losses.append(logs["loss"])
        self.best = min(self.losses)


class Average:
    def __init__(self):
        self.shadows, self.state = [tf.Variable(0.0)], tce.State(steps=0)
        self.noise = tf.random.Generator.from_seed(1)


class Hoard(callbacks.Callback):
    """Each step changes one value in each of its attributes, and that is hard to find."""

    def __init__(self):
        super().__init__()
        self.long, self.large, self.deep = [0] * 5000, np.zeros(1 << 21, "int8"), [[[{"a": [0]}]]]
        self.ids, self.ring = set(range(3000)), [0]
        self.ring.append(self.ring)
        self.many, self.nested = [Schedule() for _ in range(99)], {"val": [Schedule()]}
        self.average, self.options = Average(), types.SimpleNamespace(steps=0, owner=self)

    def on_train_batch_end(self, batch, logs=None):
        self.options.steps += 1
        self.long[7] += 1
        self.large[7] += 1
        self.deep[0][0][0]["a"][0] += 1
        self.ids ^= {self.options.steps, -self.options.steps}
        self.many[7].steps += 1
        self.nested["val"][0].steps += 1
        self.average.shadows[0].assign_add(self.average.noise.normal([]))
        self.average.state.steps += 1

    def contents(self):
        helpers = [self.options, self.many[7], self.nested["val"][0], self.average.state]
        plain = [self.long[7], self.large[7], self.deep, self.ids, float(self.average.shadows[0])]
        return plain + [helper.steps for helper in helpers]


class AttributesTest(FitCase):
    def test_a_change_is_found_wherever_it_is(self):
        with self.assertSilent():
            self.fit(small(), "whole", callbacks=[whole := Hoard()])
            self.stop_at((0, 4), small(), callbacks=[Hoard()], save_freq=2)
            self.go_on((0, 4), small(), callbacks=[resumed := Hoard()])
        self.assertEqual(resumed.contents(), whole.contents())

    def test_a_schedule_that_counts(self):
        class Restarts(Schedule):
            def __call__(self, epoch, rate):
                self.steps += 1
                return 0.1 / self.steps

        with self.assertSilent():
            for epoch in range(3):
                hooks = [callbacks.LearningRateScheduler(Restarts())]
                self.go_on((epoch, 0), model := small(), epochs=epoch + 1, callbacks=hooks)
        self.assertAllClose(model.optimizer.learning_rate, 0.1 / 3)

    def test_tensors_that_are_replaced_in_a_list_are_named(self):
        class Summing(callbacks.Callback):
            def on_train_begin(self, logs=None):
                self.constants, self.sums = [tf.ones([])], [tf.zeros([])]

            def on_train_batch_end(self, batch, logs=None):
                self.sums[0] += self.constants[0]

        with self.assertWarnsOnce(r"cannot be saved: sums\."):
            self.fit(small(), callbacks=[Summing()])

    def test_a_variable_of_another_shape_is_named(self):
        class Counting(callbacks.Callback):
            def __init__(self, shape):
                super().__init__()
                self.counts = tf.Variable(tf.zeros(shape))

        self.fit(small(), callbacks=[Counting([2])])
        with self.assertWarnsOnce("variables of the callback Counting are not restored.*counts"):
            self.go_on((1, 0), small(), epochs=2, callbacks=[Counting([3])])

    def test_one_value_of_a_large_state_that_was_set_between_two_calls(self):
        model, state = small(), tce.State(weights=[1.0] * 5000)
        self.fit(model, state={"mining": state})
        state.weights[7] = 2.0
        with self.assertRaisesRegex(tce.errors.MismatchError, "has changed mining"):
            self.fit(model, epochs=2, state={"mining": state})

    @util.parameterized.product(stop=[(0, 3), (1, 1), (2, 5)], is_same_process=[False, True])
    def test_what_has_changed_resumes(self, stop, is_same_process):
        save_freq = "epoch" if is_same_process else 2
        expected = (stop[0], 0 if is_same_process else stop[1] - 1)
        with self.assertSilent():
            self.fit(whole := small(), "whole", epochs=3, callbacks=[first := Warmup([])])
            model, hook = small(), Warmup(losses := [])
            self.stop_at(stop, model, epochs=3, callbacks=[hook], save_freq=save_freq)
            if not is_same_process:
                model, hook = small(), Warmup(losses := [])
            self.go_on(expected, model, epochs=3, callbacks=[hook])
        self.assertEqual(values(model), values(whole))
        self.assertEqual([losses, hook.best, START.tolist()], [first.losses, first.best, [1, 1]])

    def test_an_edited_argument_takes_effect_though_training_changes_it(self):
        class Decay(callbacks.Callback):
            def __init__(self, rate):
                super().__init__()
                self.rate = rate

            def on_epoch_end(self, epoch, logs=None):
                self.rate /= 2

        for epochs, rate, expected in [(1, 8.0, 4.0), (2, 8.0, 2.0), (3, 100.0, 50.0)]:
            self.fit(small(), epochs=epochs, callbacks=[hook := Decay(rate)])
            self.assertEqual(hook.rate, expected)

    def test_a_flag_is_not_restored_without_its_file(self):
        class Lazy(callbacks.Callback):
            is_open = False

            def on_epoch_end(self, epoch, logs=None):
                if not self.is_open:
                    self.is_open, self.file = True, io.StringIO()
                self.file.write("a line")

        for epochs in (1, 2):
            with self.assertWarnsOnce("Lazy changes attributes that cannot be saved: file"):
                self.go_on((epochs - 1, 0), small(), epochs=epochs, callbacks=[Lazy()])

    @util.parameterized.parameters(False, True)
    def test_a_py_datasets_attributes_are_named_unless_its_hooks_bring_them_back(self, is_mined):
        class Ordered(keras.utils.Sequence):
            def __init__(self):
                super().__init__()
                self.secret, self.scores = X * 1234.5, np.zeros(len(X))

            def __len__(self):
                return 5

            def __getitem__(self, index):
                rows = np.argsort(self.scores)[4 * index :][:4]
                return X[rows], Y[rows]

            def on_epoch_end(self):
                self.scores += model(X).numpy()[:, 0] if is_mined else np.random.rand(len(X))

        self.fit(model := small(), x=Ordered(), epochs=2)
        with (
            self.assertWarnsOnce("not brought them back: scores")
            if is_mined
            else self.assertSilent()
        ):
            self.go_on((2, 0), model := small(), x=Ordered(), epochs=3)
        stored = util.data_file(tce.latest_checkpoint(self.dir / "run")).read_bytes()
        self.assertNotIn((X * 1234.5).tobytes()[:16], stored)


class ValidationTest(FitCase):
    def test_a_split_of_a_cached_shuffle_keeps_its_held_out_rows(self):
        trained, validated, loads = set(), set(), []

        def noting(seen):
            def load(ids):
                seen.update(ids.tolist()), loads.append(seen)
                return X[ids]

            return lambda i: (
                tf.reshape(tf.numpy_function(load, [i], "float32"), [-1, 4]),
                tf.gather(Y, i),
            )

        ids = tf.data.Dataset.range(22).shuffle(22, seed=1)
        next(iter(ids))
        ids = ids.cache()
        held = ids.skip(16).batch(3).map(noting(validated)).cache()
        self.fit(
            small(), x=ids.take(16).batch(4).map(noting(trained)), validation_data=held, epochs=3
        )
        self.assertEqual([len(trained), len(validated), trained & validated], [16, 6, set()])
        self.assertEqual(sum(seen is validated for seen in loads), 2)


class Matrix(callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        logs["confusion"] = np.full([2, 30], 100 + epoch)  # NumPy wraps its rows.


class LogTest(FitCase):
    def train(self, name="run", log="log.csv", fails_after=None, epochs=4, append=False):
        def fail(epoch, logs):
            if epoch == fails_after:
                raise Stopped

        logger = callbacks.CSVLogger(str(self.dir / log), append=append)
        hooks = [Matrix(), logger, callbacks.LambdaCallback(on_epoch_end=fail)]
        self.fit(small(), name, epochs=epochs, callbacks=hooks)

    def rows(self, log="log.csv"):
        with open(self.dir / log, newline="", encoding="utf-8-sig") as file:
            return list(csv.reader(file))

    @util.parameterized.product(
        encoding=["utf-8", "utf-8-sig"], end=["\r\n", "\n"], digits=[None, 15, 6]
    )
    def test_a_log_that_was_saved_by_a_spreadsheet(self, encoding, end, digits):
        self.assertRaises(Stopped, self.train, fails_after=2)
        header, *rows = self.rows()
        for row in rows if digits else ():
            row[header.index("loss")] = f"{float(row[header.index('loss')]):.{digits}g}"
        text = io.StringIO()
        csv.writer(text, lineterminator=end).writerows([header, *rows])
        (self.dir / "log.csv").write_bytes(text.getvalue().rstrip().encode(encoding))
        self.train()
        found = [(row[0], len(row)) for row in self.rows()[1:]]
        self.assertEqual(found, [(epoch, len(header)) for epoch in "0123"])

    def test_a_shared_log(self):
        (self.dir / "log.csv").write_text("epoch,confusion,loss\n1,another run,0.5\n")
        self.assertRaises(Stopped, self.train, fails_after=1, append=True)
        with open(self.dir / "log.csv", "a") as file:
            file.write("1,a third run,0.25\n")
        self.train(append=True, epochs=2)
        self.assertEqual([row[0] for row in self.rows()[1:]], ["1", "0", "1", "1"])
        self.assertEqual([self.rows()[n][1] for n in (1, 3)], ["another run", "a third run"])
        (self.dir / "log.csv").unlink()
        self.train(append=True, epochs=3)
        self.assertEqual([row[0] for row in self.rows()], ["epoch", "0", "1", "2"])
        stored = b"".join(path.read_bytes() for path in (self.dir / "run").iterdir())
        self.assertNotIn(b"another run", stored)

    @unittest.skipUnless(os.name == "posix", "Windows has no such modes.")
    def test_a_private_log_stays_private(self):
        self.assertRaises(Stopped, self.train, fails_after=1)
        (self.dir / "log.csv").chmod(0o600)
        self.train()
        self.assertEqual(
            [(self.dir / "log.csv").stat().st_mode & 0o777, len(self.rows())], [0o600, 5]
        )


PROGRAM = """
import os, shutil, keras
folder, name = sys.argv[1:]
layers = keras.layers

class Denoiser(keras.Sequential):
    def train_step(self, data):
        noisy = data[0] + tf.random.normal(tf.shape(data[0]), stddev=0.1)
        return super().train_step((noisy, data[1]))

class Warmup(keras.callbacks.Callback):
    steps = 0
    def on_train_batch_begin(self, batch, logs=None):
        self.steps += 1
        self.model.optimizer.learning_rate = 0.001 * self.steps
        if self.steps == 7 and name == "run":  # A kill at this moment would leave this copy.
            shutil.copytree(f"{folder}/run", f"{folder}/copy")

load = keras.utils.image_dataset_from_directory
pictures = load(f"{folder}/pictures", batch_size=4, image_size=(8, 8))
turn = layers.RandomRotation(0.2)
def augment(x, y):
    return turn(tf.image.random_brightness(x / 255, 0.2), training=True), y
data = pictures.map(augment, num_parallel_calls=tf.data.AUTOTUNE).prefetch(2)
model = Denoiser([layers.Conv2D(2, 3), layers.Dropout(0.2), layers.Flatten(), layers.Dense(1)])
model.compile("adam", "mse", jit_compile=False)
options = {"directory": f"{folder}/{name}", "save_freq": 5}
tce.fit(model, data, epochs=3, callbacks=[Warmup()], verbose=2, **options)
print(b"".join(w.tobytes() for w in model.get_weights()).hex())
"""


class ProgramTest(util.TestCase):
    def test_unseeded_pictures_augmentation_and_a_noisy_step(self):
        for number in range(16):
            pixels = np.random.default_rng(number).integers(255, size=[9, 9, 3], dtype="uint8")
            tf.io.write_file(
                f"{self.dir}/pictures/{number % 2}/{number}.png", tf.io.encode_png(pixels)
            )
        whole, resumed = (util.script(PROGRAM, self.dir, name) for name in ("run", "copy"))
        self.assertIn("Resuming at epoch 2, step 5", resumed.stdout)
        self.assertEqual(*(done.stdout.split()[-1] for done in (whole, resumed)))
        self.assertNotIn("WARNING:absl", whole.stderr + resumed.stderr)


if __name__ == "__main__":
    tf.test.main()
