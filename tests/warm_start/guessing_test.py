"""A warm start uses what a file records, refuses what it cannot know, and its advice works."""

import ast
import json
import re
import shutil

import keras
import numpy as np
import tensorflow as tf
import tf_keras

import tf_ckpt_ext as tce
from tests import util
from tests.restore.invariant_test import WORDS, X, randomized

L, v1 = keras.layers, tf.compat.v1
Mismatch, Corrupt = tce.errors.MismatchError, tce.errors.CorruptCheckpointError


def stack(*layers, shape=(3,), seed=0):
    return randomized(keras.Sequential([keras.Input(shape), *layers]), seed)


class Case(util.TestCase):
    def advice(self, argument, *arguments, **options):
        """Returns the values of an argument in the error, as Python reads them."""
        with self.assertRaises(Mismatch) as raised:
            tce.warm_start(*arguments, **options)
        found = re.findall(rf'{argument}=(\[".*"\]|{{.*}})', str(raised.exception))
        return list(map(ast.literal_eval, found))


class VocabularyTest(Case):
    def model(self, library, words, kind):
        layers = library.layers
        if kind == "text":
            lookup = layers.TextVectorization()
            lookup.adapt([" ".join(words[:n]) for n in (1, 2, 3)])
        elif kind == "given text":
            lookup = layers.TextVectorization(vocabulary=["", "[UNK]", *words])
        else:
            lookup = layers.StringLookup(
                vocabulary=np.array(words) if library is keras else words,
                mask_token="",
                num_oov_indices=2,
            )
        return library.Sequential(
            [library.Input([1], dtype="string"), lookup, layers.Embedding(6, 2)]
        )

    @util.parameterized.product(library=[keras, tf_keras], kind=["text", "given text", "lookup"])
    def test_a_keras_file_has_its_words(self, library, kind):
        path, words = self.dir / "m.keras", ["cat", "dog", "emu"]
        (old := self.model(library, words, kind)).save(str(path))
        with self.assertSilent():
            tce.warm_start(self.model(keras, words, kind), path)
        new = self.model(keras, words[::-1], kind)
        self.assertRaisesRegex(Mismatch, "another vocabulary", tce.warm_start, new, path)
        tce.warm_start(new, path, resize=True)
        self.assertAllEqual(new(WORDS), old(WORDS))

    def with_positions(self, words, spare_rows, length):
        class Tokens(L.Layer):
            def __init__(self):
                super().__init__()
                self.words, self.places = L.Embedding(4 + spare_rows, 2), L.Embedding(length, 2)

            def call(self, x):
                return self.words(x) + self.places(tf.range(3))

        lookup = L.StringLookup(vocabulary=list(words))
        return keras.Sequential([keras.Input([3], dtype="string"), lookup, Tokens()])

    @util.parameterized.parameters(0, 5)
    def test_a_table_in_a_subclass_follows_its_words(self, spare_rows):
        old, new = (self.with_positions(words, spare_rows, 3) for words in ("abc", "cab"))
        tce.warm_start(new, tce.Checkpoint(old).write(self.prefix), resize=True)
        self.assertAllEqual(*(model(tf.constant([list("bax")])) for model in (old, new)))

    def test_a_table_of_positions_is_not_taken_for_one_of_words(self):
        old, new = (self.with_positions(words, 0, 20) for words in ("abc", "cab"))
        path = tce.Checkpoint(old).write(self.prefix)
        (skip,) = self.advice("skip", new, path, resize=True)
        tce.warm_start(new, path, resize=True, skip=skip)
        tce.warm_start(new.layers[1].places, path, source="places")
        self.assertAllEqual(*(model(tf.constant([list("bax")])) for model in (old, new)))

        old, new = (self.with_positions(words, 5, 20) for words in ("abc", "cab"))
        with self.assertRaisesRegex(Mismatch, "not known whether .*places"):
            tce.warm_start(new, tce.Checkpoint(old).write(self.prefix), skip=new.layers[1].words)

    def test_in_a_subclass(self):
        class Tagger(keras.Model):
            def __init__(self, words=(1, 1, 2)):
                super().__init__()
                self.tags, self.codes = L.IntegerLookup(output_mode="multi_hot"), L.IntegerLookup()
                self.tags.adapt(list(words)), self.codes.adapt([7, 8, 8, 9, 9, 9])
                self.head = L.Dense(2)
                self(tf.constant([[1]]))

            def call(self, x):
                return self.head(self.tags(x)) + tf.cast(self.codes(x), "float32")

        Tagger().save(path := self.dir / "m.keras")
        tce.warm_start(Tagger(), path)
        with self.assertRaisesRegex(Mismatch, "saved with another vocabulary.* in skip="):
            tce.warm_start(Tagger([2, 2, 1]), path, resize=True)
        tce.warm_start(Tagger([2, 2, 1]), path, skip="head/kernel")

    def test_other_bin_boundaries(self):
        def model(*bins):
            return stack(L.Discretization(list(bins)), L.Embedding(3, 2, name="table"))

        model(0.0, 0.1).save(self.dir / "m.keras")
        for path in (self.dir / "m.keras", tce.Checkpoint(m=model(0.0, 0.1)).write(self.prefix)):
            tce.warm_start(model(0.0, 0.1), path)
            self.assertEqual(
                self.advice("skip", model(0.0, 0.2), path, resize=True), [["table/embeddings"]]
            )


class ActivationTest(Case):
    def model(self, library, gate="sigmoid", last="swish"):
        layers = library.layers
        lstm = layers.Bidirectional(layers.LSTM(2, recurrent_activation=gate))
        inner = library.Sequential([library.Input([4]), layers.Dense(2, "relu")])
        return library.Sequential([library.Input([5, 3]), lstm, inner, layers.Activation(last)])

    @util.parameterized.parameters((keras, "m.keras"), (tf_keras, "m.keras"), (tf_keras, "m.h5"))
    def test_another_is_named(self, library, name):
        path = str(self.dir / name)
        self.model(library).save(path)
        with self.assertSilent():
            tce.warm_start(self.model(keras), path)
        with self.assertWarnsOnce("activation.* was saved with activation='s.*', and has 'tanh'"):
            tce.warm_start(self.model(keras, last="tanh"), path)
        self.model(library, "hard_sigmoid").save(path)
        with self.assertWarnsOnce("lstm.* recurrent_activation='hard_sigmoid', and has 'sigmoid'"):
            self.assertIn("hard_sigmoid", str(tce.warm_start(self.model(keras), path)))
        with self.assertSilent() if library is keras else self.assertWarnsOnce("slope is 1/5"):
            tce.warm_start(self.model(keras, "hard_sigmoid"), path)


class ResizeTest(Case):
    def test_behind_a_flatten_in_a_subclass(self):
        class Net(keras.Model):
            def __init__(self, filters, hidden):
                super().__init__()
                self.parts = [
                    L.Conv1D(filters, 1),
                    L.Flatten(),
                    L.Dense(hidden, name="a"),
                    L.Dense(1),
                ]
                self(tf.ones([1, 2, 3]))

            def call(self, x):
                for part in self.parts:
                    x = part(x)
                return x

        path = tce.Checkpoint(model=Net(2, 3)).write(self.prefix)
        tce.warm_start(Net(2, 5), path, resize=True)
        self.assertEqual(self.advice("skip", Net(4, 3), path, resize=True), [["parts/a/kernel"]])

    @util.parameterized.parameters("kernel", "bias")
    def test_a_tf1_cells_weight_that_is_named_directly(self, weight):
        shapes = {"rnn/lstm_cell/kernel": [3 + 2, 8], "rnn/lstm_cell/bias": [8]}
        saved = {name: tf.Variable(tf.ones(shape)) for name, shape in shapes.items()}
        path, layer = (
            v1.train.Saver(saved).save(None, self.prefix),
            stack(L.LSTM(2), shape=[1, 3]).layers[0],
        )
        for resize in (False, True):
            with self.assertRaisesRegex(Mismatch, '{"rnn/lstm_cell": layer}') as raised:
                tce.warm_start(
                    {f"rnn/lstm_cell/{weight}": getattr(layer.cell, weight)}, path, resize=resize
                )
            self.assertNotIn("resize", str(raised.exception))
        tce.warm_start({"rnn/lstm_cell": layer}, path)


class HalfCopiedTest(Case):
    def test_whichever_files_are_lacking(self):
        trained = stack(L.Dense(1))
        trained.compile(keras.optimizers.SGD(0.1, use_ema=True), "mse")
        tce.fit(trained, X, X[:, :1], epochs=3, directory=self.dir / "run", verbose=0)
        refused = []
        lacks = [
            "ckpt-3.*",
            "ckpt-3.data*",
            "*fit-result*",
            "*result.index",
            "ckpt-1.*",
            "checkpoint",
        ]
        for number, patterns in enumerate([*([p] for p in lacks), ["ch*", "*-3.*", "*result*"]]):
            copy = shutil.copytree(self.dir / "run", self.dir / str(number))
            for path in [path for pattern in patterns for path in copy.glob(pattern)]:
                path.unlink()
            try:
                tce.warm_start(served := stack(L.Dense(1)), copy)
                self.assertSameValues(served.weights, trained.weights)
            except Corrupt:
                refused.append(number)
        self.assertEqual(refused, [0, 1, 2, 3, 6])
        self.assertEqual(tf.train.latest_checkpoint(self.dir / "run"), f"{self.dir}/run/ckpt-3")


class FilesTest(Case):
    def wide(self, seed):
        return stack(L.Dense(64), L.Dense(64, name="middle"), L.Dense(64), shape=[64], seed=seed)

    def test_shards(self):
        path = self.dir / "m.weights.json"
        (old := self.wide(0)).save_weights(path, max_shard_size=0.00002)
        self.assertIn("middle/kernel", tce.warm_start(new := self.wide(1), path).loaded)
        self.assertSameValues(new.weights, old.weights)
        self.assertIn("6 tensors", util.command("show", path).out)
        (self.dir / "m_00001.weights.h5").unlink()
        self.assertRaisesRegex(
            Corrupt, "m_00001.weights.h5, a shard .* missing", tce.warm_start, new, path
        )
        for index in [{"weight_map": {"/": ["../m_00000.weights.h5"]}}, *util.WRONG_TYPES]:
            path.write_text(json.dumps(index))
            self.assertRaisesRegex(Corrupt, "damaged Keras file", tce.warm_start, new, path)

    def test_nested_lists_and_names_like_tensorflows(self):
        class Stages(keras.Model):
            def __init__(self, seed):
                super().__init__()
                self.blocks = [[L.Dense(3), {"x": L.Dense(3)}] for _ in range(2)]
                self._self_attention = L.Dense(3)
                self(X), randomized(self, seed)

            def call(self, x):
                for layer in tf.nest.flatten([self.blocks, self._self_attention]):
                    x = layer(x)
                return x

        (old := Stages(0)).save_weights(path := self.dir / "m.weights.h5")
        tce.warm_start(new := Stages(1), path)
        self.assertAllEqual(new(X), old(X))

    def test_tf1_names_with_a_port_and_moving_averages(self):
        values = {"fc/kernel:0": tf.ones([3, 2]), "fc/bias:0": tf.ones([2])}
        values["fc/bias/ExponentialMovingAverage"] = values["fc/bias/Adam:0"] = tf.zeros([2])
        path = v1.train.Saver({k: tf.Variable(v) for k, v in values.items()}).save(
            None, self.prefix
        )
        layer = stack(L.Dense(2)).layers[0]
        self.assertRegex(str(tce.warm_start({"fc": layer}, path)), "^The file also holds moving")
        self.assertAllEqual(layer(X), X @ np.ones([3, 2], "float32") + 1)
        self.assertNotIn("moving", str(tce.warm_start({"fc/kernel": layer.kernel}, path)))

    @util.parameterized.parameters(False, True)
    def test_the_moving_averages_of_an_optimizer(self, use_ema):
        model, optimizer = stack(L.Dense(2)), keras.optimizers.Adam(use_ema=use_ema)
        optimizer.build(model.trainable_variables)
        path = tce.Checkpoint(model=model, optimizer=optimizer).write(self.prefix)
        self.assertEqual("moving averages" in str(tce.warm_start(model, path)), use_ema)


class AdviceTest(Case):
    def test_a_flat_list_of_variables(self):
        old, new = (stack(L.Dense(3), L.Dense(3), L.Dense(2), seed=seed) for seed in (0, 1))
        listed = [tf.Variable(weight.numpy(), name=weight.path) for weight in old.weights]
        path = tf.train.Checkpoint(model_variables=listed).write(self.prefix)
        (rename,) = self.advice("rename", new, path)
        tce.warm_start(new, path, rename=rename)
        self.assertAllEqual(new(X), old(X))

    @util.parameterized.parameters("head[0]", "h*", 'a "b" \\n', "\x1b[2J\nloaded", "头\u2028")
    def test_any_name(self, name):
        def model(units):
            return stack(L.Dense(3, name="hidden"), L.Dense(units, name=name))

        path = tce.Checkpoint(model=model(2)).write(self.prefix)
        skip = [pattern for patterns in self.advice("skip", model(4), path) for pattern in patterns]
        report = tce.warm_start(model(4), path, skip=skip)
        self.assertEqual(report.skipped, [f"{name}/kernel", f"{name}/bias"])
        self.assertEqual([line.isprintable() for line in str(report).split("\n")], [True] * 7)

    def test_each_variable_has_its_row(self):
        path = v1.train.Saver({name: tf.Variable(1.0) for name in "abc"}).save(None, self.prefix)
        report = tce.warm_start({name: tf.Variable(0.0) for name in "abc"}, path)
        self.assertEqual(list(report.loaded.values()), ["a", "b", "c"])


if __name__ == "__main__":
    tf.test.main()
