"""Keras's own files, against Keras's own loaders."""

import pathlib
import shutil
import unittest
import zipfile

import h5py
import numpy as np
import tensorflow as tf
import tf_keras

import tf_ckpt_ext as tce
from tests import util
from tests.warm_start import old_models
from tests.warm_start.branches_test import randomized, write
from tests.warm_start.old_models import MODELS, inputs
from tests.warm_start.warm_start_test import classifier, sequence

keras, L = tf.keras, tf.keras.layers
Mismatch, Corrupt = tce.errors.MismatchError, tce.errors.CorruptCheckpointError
SUFFIXES = [".weights.h5", ".keras", ".h5"]
REAL_FILE = util.ROOT.parent / "shared/real-keras-files/fer2013_mini_XCEPTION.102-0.66.hdf5"


class KerasFilesTest(util.TestCase):
    @util.parameterized.parameters(SUFFIXES)
    def test_it_loads_what_keras_does(self, suffix):
        for name in util.table(MODELS, fast_step=4):
            with self.subTest(name):
                (saved, shape), (ours, _), (theirs, _) = (MODELS[name]() for _ in range(3))
                for model in (saved, ours, theirs):
                    model(inputs(shape))
                path = write(randomized(saved), f"{self.prefix}-{name}", suffix)
                theirs.load_weights(path)
                with self.assertSilent():
                    tce.warm_start(ours, path)
                self.assertSameValues(ours.weights, theirs.weights)

    @util.parameterized.parameters(SUFFIXES)
    def test_the_arguments(self, suffix):
        saved = randomized(classifier(4))
        path = write(saved, self.prefix, suffix)
        live = sequence(
            L.Dense(3, name="trunk", dtype="float64"),
            L.Dropout(0.5),
            L.BatchNormalization(),
            L.Dense(2, name="head"),
        )
        self.assertRaisesRegex(Mismatch, "head/kernel has shape", tce.warm_start, live, path)
        report = tce.warm_start(live, path, rename={"body": "trunk"}, skip=["head"], cast=True)
        self.assertAllClose(saved.get_weights()[:6], live.get_weights()[:6])
        self.assertEqual((len(report.skipped), len(report.unused)), (2, 2))
        tce.warm_start(live.get_layer("head"), path, source="head", resize=True)
        self.assertAllEqual(live.weights[-2], saved.weights[-2][:, :2])
        tce.warm_start({"body": (other := classifier().layers[0])}, path)
        self.assertSameValues(other.weights, saved.weights[:2])
        with self.assertRaisesRegex(Mismatch, "pass the model itself"):
            tce.warm_start(tce.Checkpoint(model=live), path)
        write(saved, self.prefix, suffix)  # It has not been left open.

    @util.parameterized.parameters(SUFFIXES)
    def test_the_optimizer(self, suffix):
        saved, live, x = classifier(), classifier(5), inputs([3])
        saved.compile(keras.optimizers.Adam(0.1), "mse")
        old_models.train(saved, saved.optimizer, x)
        path, new = write(saved, self.prefix, suffix), keras.optimizers.Adam(0.5)
        tce.warm_start(live, path, skip=["head"], optimizer=new)
        self.assertSameValues(saved.optimizer.variables[2:10], new.variables[2:10])
        self.assertEqual([int(new.iterations), new.learning_rate], [1, 0.5])
        with self.assertRaisesRegex(Mismatch, "is Adam, and the program's is Adamax"):
            tce.warm_start(live, path, skip=["head"], optimizer=keras.optimizers.Adamax())
        live.get_layer("body").trainable = False
        with self.assertRaisesRegex(Mismatch, "only in their order"):
            tce.warm_start(live, path, skip=["head"], optimizer=keras.optimizers.Adam())

    @util.parameterized.parameters(SUFFIXES)
    def test_frozen_layers_inside_a_nested_model(self, suffix):
        def make(frozen):
            inner = sequence(L.Dense(3, name="a"), L.BatchNormalization(), L.Dense(3, name="b"))
            inner.get_layer("a").trainable = not frozen
            return sequence(inner, L.Dense(1))

        saved, live = randomized(make(True)), make(False)
        tce.warm_start(live, write(saved, self.prefix, suffix))
        self.assertAllClose(live(inputs([3])), saved(inputs([3])))

    def test_backslashes(self):
        saved, live = randomized(classifier()), classifier()
        path, odd = write(saved, self.prefix, ".weights.h5"), self.dir / "windows.weights.h5"
        with h5py.File(path) as source, h5py.File(odd, "w") as copy:
            for name, group in source["layers"].items():
                for number, array in group["vars"].items():
                    copy[f"_layer_checkpoint_dependencies\\{name}/vars/{number}"] = array[()]
        with h5py.File(odd):  # It may be open elsewhere.
            tce.warm_start(live, odd)
        self.assertSameValues(saved.weights, live.weights)

    def test_links_are_not_followed(self):
        path = write(classifier(), self.prefix, ".weights.h5")
        other = shutil.copy(path, self.dir / "other.h5")
        with h5py.File(path, "a") as file:
            del file["layers/dense"]
            file["layers/dense"] = h5py.ExternalLink(str(other), "layers/dense")
        with self.assertRaisesRegex(tce.errors.CheckpointError, "layers/dense .* is a link"):
            tce.warm_start(classifier(), path)

    def test_the_config_is_not_read(self):
        saved, live, edited = classifier(), classifier(), self.dir / "edited.keras"
        weights = zipfile.Path(write(saved, self.prefix, ".keras"), "model.weights.h5").read_bytes()
        with zipfile.ZipFile(edited, "w", zipfile.ZIP_DEFLATED) as copy:
            copy.writestr("notes.txt", "")
            copy.writestr("model.weights.h5", weights)
        tce.warm_start(live, edited)
        self.assertSameValues(saved.weights, live.weights)

    @util.parameterized.parameters(SUFFIXES)
    def test_damage_is_a_clear_error_and_assigns_nothing(self, suffix):
        saved, live = randomized(classifier()), classifier()
        path, before = pathlib.Path(write(saved, self.prefix, suffix)), live.get_weights()
        original = path.read_bytes()
        for size in (0, 5, 100, len(original) // 2, len(original) - 1):
            path.write_bytes(original[:size])
            self.assertRaisesRegex(Corrupt, "damaged Keras|empty", tce.warm_start, live, path)
        if suffix != ".keras":  # HDF5 itself would never return from this.
            heap = original.index(b"GCOL") + 16
            path.write_bytes(original[:heap] + bytes(512) + original[heap + 512 :])
            self.assertRaisesRegex(Corrupt, "damaged Keras", tce.warm_start, live, path)
        for data in util.mutations(original, 20 if util.IS_FAST else 100):
            path.write_bytes(data)
            live.set_weights(before)
            try:
                tce.warm_start(live, path)
            except tce.errors.CheckpointError:
                self.assertAllClose(live.get_weights(), before)
            else:
                if suffix == ".keras":  # HDF5 itself has no checksums of values.
                    self.assertSameValues(live.weights, saved.weights)

    @util.parameterized.parameters(SUFFIXES)
    def test_an_intact_file_is_never_called_damaged(self, suffix):
        path = write(classifier(), self.prefix, suffix)
        checkpoint, said = tce.Checkpoint(model=classifier()), []
        for where, kind in [(path, Corrupt), (self.dir, tce.errors.CheckpointNotFoundError)]:
            with self.assertRaises(kind) as caught:
                checkpoint.restore(where)
            self.assertFalse(tce.verify(where))
            said += [str(caught.exception), str(tce.verify(where))]
            said += ["".join(util.command(name, where)[1:]) for name in ("ls", "verify")]
        for message in said:
            self.assertRegex(message, "is an HDF5 file.*warm_start|is a .keras.*warm_start")
            self.assertNotRegex(message, "(?i)lost|damaged|again")

    @util.parameterized.parameters(SUFFIXES)
    def test_show(self, suffix):
        path = write(classifier(), self.prefix, suffix)
        self.assertRegex(util.command("show", path, "--stats").out, r"(?m)^(?=.*head).*\[3, 2\]")

    @unittest.skipUnless(REAL_FILE.exists(), "The real Keras files are not here.")
    def test_a_real_file(self):
        theirs = tf_keras.models.load_model(REAL_FILE, compile=False)
        x = np.random.default_rng(0).normal(size=[2, 64, 64, 1]).astype("float32")
        same, normed = {"padding": "same"}, lambda y: L.BatchNormalization()(y)
        y = start = keras.Input([64, 64, 1])
        for _ in range(2):
            y = L.Activation("relu")(normed(L.Conv2D(8, 3, use_bias=False)(y)))
        for width in (16, 32, 64, 128):
            shortcut = normed(L.Conv2D(width, 1, 2, use_bias=False, **same)(y))
            y = normed(L.SeparableConv2D(width, 3, use_bias=False, **same)(y))
            y = normed(L.SeparableConv2D(width, 3, use_bias=False, **same)(L.Activation("relu")(y)))
            y = L.Add()([L.MaxPooling2D(3, 2, **same)(y), shortcut])
        y = L.GlobalAveragePooling2D()(L.Conv2D(7, 3, **same)(y))
        ours = keras.Model(start, L.Activation("softmax")(y))
        self.assertEmpty(tce.warm_start(ours, REAL_FILE).unused)
        self.assertAllClose(ours(x), theirs(x), atol=1e-4)


if __name__ == "__main__":
    tf.test.main()
