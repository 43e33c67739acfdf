"""Takes what users pass, and finds the latest checkpoint in whatever state its folder is."""

import os
import shutil
import unittest

import tensorflow as tf

import tf_ckpt_ext as tce
from tests import util


class FindingTest(util.TestCase):
    def setUp(self):
        super().setUp()
        self.variable = tf.Variable(0.0)
        self.saver = tce.Saver({"v": self.variable})
        for step in (8, 9, 10):
            self.variable.assign(step)
            self.latest = self.saver.save(None, self.prefix, step)
        self.state = self.dir / "checkpoint"

    def test_every_form_of_path(self):
        (self.dir / "ckpt-10.meta").touch()
        suffixes = ["", ".index", ".data-00000-of-00001", ".meta"]
        paths = [self.dir, f"{self.dir}/", self.state, *(self.latest + s for s in suffixes)]
        for path in [*paths, os.fsencode(self.latest)]:
            self.variable.assign(0)
            self.saver.restore(None, path)
            self.assertEqual(self.variable.numpy(), 10, path)
            self.assertTrue(tce.verify(path).ok, path)

    def test_saved_model(self):
        module = tf.Module()
        module.v = tf.Variable(3.0)
        tf.saved_model.save(module, str(self.dir / "model"))
        for path in (self.dir / "model", self.dir / "model" / "saved_model.pb"):
            module.v.assign(0.0)
            tce.Checkpoint(module).restore(path, strict=True).expect_partial()
            self.assertEqual(module.v.numpy(), 3)

    def test_state_files_as_other_programs_leave_them(self):
        text = self.state.read_text()
        variants = [
            text.encode("utf-8-sig"),
            text.encode("utf-16"),
            text.replace("\n", "\r\n").encode(),
            text.replace("\n", "\r").encode(),
            text.replace('"ckpt', r'"C:\\Users\\new\\ckpt').encode(),
            text.replace('"ckpt', r'"C:\new\table\ckpt').encode(),
            text.replace('"ckpt', r'"runs\\a\\ckpt').encode(),
            text.replace('"ckpt', '"/home/someone/run/ckpt').encode(),
            text.replace('"ckpt', '"gs://bucket/run/ckpt').encode(),
            b"\0" * len(text),
            *(text[:length].encode() for length in range(len(text))),
        ]
        for variant in variants:
            self.state.write_bytes(variant)
            self.assertEqual(tce.latest_checkpoint(self.dir), self.latest, variant)
        self.state.unlink()
        self.assertEqual(tce.latest_checkpoint(self.dir), self.latest)

    def test_the_state_file_decides(self):
        earlier = self.saver.save(None, self.prefix, 2)
        text = self.state.read_text()
        encodings = ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be"]
        for variant in (
            *map(text.encode, encodings),
            f"# caf\u00e9\n{text}".encode("cp1252"),
            f"Notes\n{text}".encode(),
            text.replace("\n", "\r").encode(),
            text.replace('"c', '"D:/c').encode(),
        ):
            self.state.write_bytes(variant)
            self.assertEqual(tce.latest_checkpoint(self.dir), earlier)
        other = self.saver.save(None, self.dir / "\u6a21\u578b")
        self.state.write_text('model_checkpoint_path: "\u6a21\u578b"', "utf-16")
        self.assertEqual(tce.latest_checkpoint(self.dir), other)

    def test_mutated_state_files(self):
        original = self.state.read_bytes()
        for data in util.mutations(original, 400):
            self.state.write_bytes(data)
            found = os.path.normcase(tce.latest_checkpoint(self.dir))
            self.assertRegex(found, r"ckpt-(8|9|10)$", data)

    def test_a_copy_is_its_own(self):
        source, copy = self.dir / "source", self.dir / "copy"
        tf.compat.v1.train.Saver({"v": self.variable}).save(None, str(source / "m"), 1)
        shutil.copytree(source, copy)
        self.assertEqual(tce.latest_checkpoint(copy), str(copy / "m-1"))
        tce.Saver({"v": self.variable}, max_to_keep=1, adopt_existing=True).save(
            None, copy / "m", 2
        )
        self.assertLen(self.names(source), 3)
        self.assertLen(self.names(copy), 3)

    def test_a_state_file_may_point_elsewhere(self):
        (self.dir / "warm").mkdir()
        (self.dir / "warm" / "checkpoint").write_text(f'model_checkpoint_path: "{self.latest}"')
        self.assertEqual(tce.latest_checkpoint(self.dir / "warm"), self.latest)

    def test_damage_is_passed_over_and_never_a_fresh_start(self):
        util.data_file(self.latest).write_bytes(b"x")
        os.remove(f"{self.prefix}-9.index")
        with self.warnings() as warnings:
            self.assertEqual(tce.latest_checkpoint(self.dir), f"{self.prefix}-8")
        self.assertRegex("".join(warnings), r"(?s)10.* is truncated.*9.index is missing")
        util.data_file(f"{self.prefix}-8").unlink()
        for _ in range(2):
            with self.assertRaisesRegex(tce.errors.CorruptCheckpointError, "No checkpoint in"):
                tce.latest_checkpoint(self.dir)
            self.state.unlink(missing_ok=True)

    def test_no_checkpoint(self):
        self.assertIsNone(tce.latest_checkpoint(self.dir / "missing"))
        (self.dir / "other").mkdir()
        (self.dir / "other" / "faiss.index").write_text("not ours")
        self.assertIsNone(tce.latest_checkpoint(self.dir / "other"))
        with self.assertRaisesRegex(tce.errors.CheckpointNotFoundError, "holds .*ckpt-10"):
            self.saver.restore(None, self.prefix)
        self.assertFalse(tce.verify(self.prefix).ok)

    def test_ambiguity_lists_the_candidates(self):
        self.saver.save(None, self.dir / "best")
        self.state.unlink()
        with self.assertRaisesRegex(
            tce.errors.CheckpointError, "best, .*ckpt-8, .*ckpt-9, .*ckpt-10"
        ):
            self.saver.restore(None, self.dir)

    def test_scanned_checkpoints_are_never_pruned(self):
        self.state.unlink()
        saver = tce.Saver({"v": self.variable}, max_to_keep=1, adopt_existing=True)
        saver.save(None, self.prefix, 11), saver.save(None, self.prefix, 12)
        self.assertLen([name for name in self.names() if name.endswith(".index")], 4)

    @unittest.skipUnless(util.REAL_CHECKPOINTS.is_dir(), "The real checkpoints are not here.")
    def test_real_checkpoints(self):
        folders = [path for path in util.REAL_CHECKPOINTS.iterdir() if path.is_dir()]
        self.assertLen(folders, 7)
        for folder in folders:
            self.assertTrue(tce.verify(folder).ok, folder)
            listed = tf.train.list_variables(tce.latest_checkpoint(folder))
            shown = util.command("show", folder, "--json").json["tensors"]
            self.assertEqual([(row["name"], row["shape"]) for row in shown], sorted(listed))
        with self.graph_session() as session:
            folder = util.REAL_CHECKPOINTS / "tf1-meta"
            tce.import_meta_graph(folder).restore(session, folder)
            variable = tf.compat.v1.global_variables()[0]
            self.assertEqual(
                session.run(variable), tf.train.load_variable(folder / "model", variable.op.name)
            )


if __name__ == "__main__":
    tf.test.main()
