"""Files of Keras 2 and TF1, against what those compute."""

import pathlib
import shutil
import tempfile
import unittest

import numpy as np
import tensorflow as tf

import tf_ckpt_ext as tce
from tests import util
from tests.warm_start import old_models
from tests.warm_start.old_models import CASES, MODELS, OPTIMIZERS, inputs

keras, L = tf.keras, tf.keras.layers


class OldFilesTest(util.TestCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.folder = pathlib.Path(tempfile.mkdtemp(prefix="tf-ckpt-test-"))
        cls.addClassCleanup(shutil.rmtree, cls.folder)

    def old_files(self):
        if not (self.folder / "tf1.npz").exists():
            util.python("-m", "tests.warm_start.old_models", self.folder, TF_USE_LEGACY_KERAS="1")
        return self.folder

    def test_keras_2(self):
        for name, optimizer_name, is_first in CASES:
            prefix = f"{self.old_files()}/{name}-{optimizer_name}-{is_first}"
            for suffix in ["", *old_models.keras_files(name, is_first)]:
                with self.subTest(file=pathlib.Path(prefix + suffix).name):
                    self.check_keras_2(name, optimizer_name, prefix, suffix)

    def check_keras_2(self, name, optimizer_name, prefix, suffix):
        model, shape = MODELS[name]()
        x, (before, after) = inputs(shape), np.load(f"{prefix}.npy")
        model(x)
        optimizer = getattr(keras.optimizers, optimizer_name)(0.003, **OPTIMIZERS[optimizer_name])
        if name == "subclassed" and suffix:  # The two list a layer's own weights at other ends.
            with self.assertRaisesRegex(tce.errors.MismatchError, "Leave out optimizer="):
                tce.warm_start(model, prefix + suffix, optimizer=optimizer)
            optimizer = None
        unused = tce.warm_start(model, prefix + suffix, optimizer=optimizer).unused
        self.assertLen(unused, (name, suffix) == ("spectral", ".keras"))  # It has its kernel twice.
        self.assertAllClose(model(x), before, rtol=1e-5, atol=1e-5)
        if optimizer:
            old_models.train(model, optimizer, x)
            self.assertAllClose(model(x), after, rtol=1e-4, atol=1e-4)
            self.assertEqual(int(optimizer.iterations), 3)

    def test_a_saved_model_of_keras_2(self):
        model, shape = MODELS["functional"]()
        tce.warm_start(model, self.old_files() / "saved_model")
        expected = np.load(self.folder / "functional-Adam-False.npy")[0]
        self.assertAllClose(model(inputs(shape)), expected, atol=1e-5)

    def test_tf1_cells(self):
        x, expected = inputs([3, 4]), np.load(self.old_files() / "tf1.npz")
        options = {"return_sequences": True}
        stack = [tce.rnn.DropoutWrapper(L.LSTMCell(3)), L.GRUCell(2, reset_after=False)]
        layers = {
            "BasicRNNCell/basic_rnn_cell": L.SimpleRNN(3, **options),
            "BasicLSTMCell": L.LSTM(3, **options),
            "LSTMCell/lstm_cell": L.RNN(tce.rnn.DeviceWrapper(L.LSTMCell(3), "/cpu:0"), **options),
            "GRUCell/gru_cell": L.GRU(3, reset_after=False, **options),
            "stack/multi_rnn_cell": L.RNN(tce.rnn.MultiRNNCell(stack), **options),
        }
        for file in ("tf1", "tf1-old"):
            for layer in layers.values():
                layer(x), layer.set_weights([0 * weight for weight in layer.get_weights()])
            report = tce.warm_start(layers, self.folder / file)
            for scope, layer in layers.items():
                self.assertAllClose(layer(x), expected[scope.split("/")[0]], atol=1e-5)
        self.assertIn("forget_bias=1.0", str(report))

    def test_tf1_partitions_and_refusals(self):
        path, embedding, variable = (
            self.old_files() / "tf1",
            L.Embedding(6, 2),
            tf.Variable(tf.zeros([6, 2])),
        )
        lstm, gru = L.LSTM(3), L.GRU(3)
        for layer in (embedding, lstm, gru):
            layer(inputs([3, 4]))
        for target in (embedding, variable):
            tce.warm_start({"embedding": target}, path)
        self.assertAllEqual(
            [embedding.embeddings, variable], [np.load(f"{path}.npz")["embedding"]] * 2
        )
        for target, pattern in [
            ({"peepholes": lstm}, "has peepholes"),
            ({"projection": lstm}, "has a projection"),
            ({"GRUCell": gru}, "reset_after=False"),
            ({"GRUCell": lstm}, "is not one TF1 cell like LSTMCell"),
            ({"nothing": lstm}, "has no nothing"),
            (lstm, "name-based checkpoint, so pass a dict"),
        ]:
            self.assertRaisesRegex(tce.errors.MismatchError, pattern, tce.warm_start, target, path)


@unittest.skipUnless(util.REAL_CHECKPOINTS.is_dir(), "The real checkpoints are not here.")
class RealFilesTest(util.TestCase):
    def test_a_sequential_model_in_two_shards(self):
        prefix = str(util.REAL_CHECKPOINTS / "tf2-keras-2shards" / "ckpt")
        model = keras.Sequential([keras.Input([2]), L.Dense(2)])
        optimizer = keras.optimizers.SGD(momentum=0.9)
        tce.warm_start(model, prefix, optimizer=optimizer)
        saved = {
            key.removesuffix("/.ATTRIBUTES/VARIABLE_VALUE"): tf.train.load_variable(prefix, key)
            for key, _ in tf.train.list_variables(prefix)
        }
        (kernel,) = (key for key in saved if key.endswith("layer_with_weights-0/kernel"))
        (momentum,) = (key for key in saved if key.startswith(f"{kernel}/.OPTIMIZER_SLOT"))
        (step,) = (key for key in saved if key.endswith("/iter"))
        self.assertAllEqual(model.weights[0], saved[kernel])
        self.assertAllEqual(optimizer.momentums[0], saved[momentum])
        self.assertEqual(int(optimizer.iterations), saved[step])

    def test_a_subclassed_model_with_gru_cells(self):
        prefix, model = str(util.REAL_CHECKPOINTS / "tf2-keras-gru" / "69-9.91"), keras.Model()
        for name in ("link_update", "path_update"):
            setattr(model, name, L.GRUCell(32))
            getattr(model, name).build([None, 32])
        for name, (width, *units) in {
            "link_embedding": [2, 16, 32],
            "path_embedding": [2, 16, 32],
            "aggr_mlp": [128, 16, 16, 32],
            "readout": [32, 16, 16, 1],
        }.items():
            setattr(model, name, keras.Sequential([keras.Input([width]), *map(L.Dense, units)]))
        model.built, optimizer = True, keras.optimizers.Adam()
        self.assertEmpty(tce.warm_start(model, prefix, optimizer=optimizer).unused)
        for variable, name in [
            (model.readout.layers[2].kernel, "readout/layer_with_weights-2/kernel"),
            (model.path_update.recurrent_kernel, "path_update/recurrent_kernel"),
            (optimizer.iterations, "optimizer/iter"),
        ]:
            key = f"{name}/.ATTRIBUTES/VARIABLE_VALUE"
            self.assertAllEqual(variable, tf.train.load_variable(prefix, key))


if __name__ == "__main__":
    tf.test.main()
