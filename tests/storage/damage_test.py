"""Every kind of damage is named, with its file, the tensors hit and the way out."""

import contextlib
import gzip
import io
import pathlib
import pickle
import shutil
import tarfile
import zipfile

import numpy as np
import tensorflow as tf

import tf_ckpt_ext as tce
from tests import util
from tf_ckpt_ext._src.storage import index

LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"
HTML = b"\n<!DOCTYPE html><html>404</html>"


def zipped(name):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(name, "x")
    return buffer.getvalue()


def tarred():
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("a"))
    return buffer.getvalue()


class DamageTest(util.TestCase):
    def setUp(self):
        super().setUp()
        rng = np.random.default_rng(0)
        self.variables = {k: tf.Variable(rng.normal(size=50_000).astype("f")) for k in "abc"}
        self.saver = tce.Saver(self.variables)
        self.saver.save(None, self.prefix, 1)
        for variable in self.variables.values():
            variable.assign(variable * 3)
        self.path = self.saver.save(None, self.prefix, 2)
        self.data, self.index = util.data_file(self.path), pathlib.Path(self.path + ".index")

    def assertDamage(self, pattern):
        self.variables["a"].assign(tf.zeros([50_000]))
        with self.assertRaisesRegex(tce.errors.CorruptCheckpointError, "(?s)" + pattern) as caught:
            self.saver.restore(None, self.path)
        self.assertIsInstance(caught.exception, tf.errors.DataLossError)
        self.assertNotIsInstance(caught.exception, tf.errors.OutOfRangeError)
        self.assertIn(f"resume from {self.prefix}-1", str(caught.exception))
        self.assertFalse(np.any(self.variables["a"]))
        report = tce.verify(self.dir)
        self.assertLen(report.problems, 1)
        self.assertRegex(str(report), "(?s)ckpt-1: ok.*ckpt-2: DAMAGED.*" + pattern)
        return caught.exception

    @util.parameterized.parameters(
        (lambda b: b[:250_000], "00001 is truncated: .* 600,000 .* 250,000.*Lost: b, c"),
        (lambda b: b"", "00001 is empty .*Lost: a, b, c"),
        (lambda b: b[:300_000] + b"!!" + b[300_002:], r"00001 fails a checksum.*Lost: b\."),
        (lambda b: LFS, "00001 is a Git LFS pointer"),
        (lambda b: HTML, "00001 is an HTML page, likely from a failed download"),
        (lambda b: b.replace(b"\n", b"\r\n"), "likely converted by a text-mode transfer"),
        (lambda b: b.replace(b"\r\n", b"\n"), "likely converted by a text-mode transfer"),
    )
    def test_data_file(self, change, pattern):
        self.data.write_bytes(change(self.data.read_bytes()))
        self.assertDamage(pattern)

    @util.parameterized.parameters(
        (lambda b: b[:-9], "index is likely truncated"),
        (lambda b: b"", "index is empty"),
        (lambda b: b[:20] + b"!" + b[21:], "index fails its checksum"),
        (lambda b: LFS, "index is a Git LFS pointer"),
        (lambda b: HTML, "index is an HTML page"),
        (lambda b: b[:9] + b"\r\n" + b[9:].replace(b"\n", b"\r\n"), "likely converted"),
    )
    def test_index(self, change, pattern):
        self.index.write_bytes(change(self.index.read_bytes()))
        self.assertDamage(pattern)

    def test_missing_shard(self):
        self.data.unlink()
        self.assertIsInstance(self.assertDamage("00001 is missing"), tf.errors.NotFoundError)

    def test_missing_index(self):
        self.index.unlink()
        error = pickle.loads(pickle.dumps(self.assertDamage("index is missing")))
        self.assertIsInstance(error, ValueError)
        self.assertIn("index is missing", error.message)

    def test_index_from_another_save(self):
        shutil.copy(f"{self.prefix}-1.index", self.index)
        self.assertDamage("index is likely from another save")

    @util.parameterized.named_parameters(
        ("pytorch", zipped("archive/data.pkl"), "a PyTorch file"),
        ("old_pytorch", pickle.dumps(0x1950A86A20F9469CFC6C, 2), "a PyTorch file"),
        ("safetensors", (2).to_bytes(8, "little") + b'{"a":1}', "a safetensors file"),
        ("zip", zipped("a"), "a zip archive"),
        ("gzip", gzip.compress(b"a"), "a gzip archive"),
        ("tar", tarred(), "a tar archive"),
        ("text", b"hello" * 100, "not a TensorFlow checkpoint"),
    )
    def test_other_kinds_of_file(self, content, pattern):
        (self.dir / "file").write_bytes(content)
        with self.assertRaisesRegex(tce.errors.CorruptCheckpointError, pattern):
            self.saver.restore(None, self.dir / "file")

    def test_keras_files(self):
        model = tf.keras.Sequential([tf.keras.Input([1]), tf.keras.layers.Dense(1)])
        model.save(self.dir / "m.keras"), model.save_weights(self.dir / "m.weights.h5")
        self.assertIn(".keras archive", str(tce.verify(self.dir / "m.keras")))
        self.assertIn("HDF5", str(tce.verify(self.dir / "m.weights.h5")))

    def test_a_damaged_meta_graph(self):
        (self.dir / "m.meta").write_bytes(LFS)
        with tf.Graph().as_default(), self.assertRaisesRegex(OSError, "Git LFS pointer"):
            tce.import_meta_graph(self.dir / "m.meta")

    @util.parameterized.parameters(1, 2)
    def test_mutated_files(self, version):
        """Half of the mutants get valid block checksums, so that they reach the parser's inside."""
        with self.graph_session() as session:
            parts = tf.compat.v1.fixed_size_partitioner(2)
            tf.compat.v1.get_variable("parts", [4, 2], partitioner=parts)
            tf.Variable([1, 2]), tf.Variable(["a", "bc"])
            session.run(tf.compat.v1.global_variables_initializer())
            path = tce.Saver(write_version=version).save(session, self.dir / "small" / "m")
        file = pathlib.Path(path + ".index" * (version == 2))
        original = file.read_bytes()
        end = index.varint(original[-48:], 0)[0] - 4  # Where the first block's checksum starts.
        self.assertEqual(index.checksum(original[:end]), original[end : end + 4])
        damaged = 0
        for number, data in enumerate(util.mutations(original, 600)):
            if number % 2 and len(data) == len(original):
                data = data[:end] + index.checksum(data[:end]) + data[end + 4 :]
            file.write_bytes(data)
            damaged += not tce.verify(path).ok
        self.assertGreater(damaged, 400)

    def test_mutated_compressed_blocks(self):
        block = b"\x15\x08abc\x0d\x03\x2a\x03\x00"
        self.assertEqual(index._unsnappy(block), b"abc" * 7)
        for data in util.mutations(block, 2000):
            with contextlib.suppress(IndexError):  # Which its caller reports as damage.
                self.assertLess(len(index._unsnappy(data)), 1000)


if __name__ == "__main__":
    tf.test.main()
