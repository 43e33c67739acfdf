"""Takes what users pass, and finds the latest checkpoint in whatever state its folder is."""

import os
import random
import shutil
import threading
import time
import unittest
from unittest import mock

import tensorflow as tf

import tf_ckpt_ext as tce
from tests import util
from tf_ckpt_ext._src.storage import files, locks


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


class RealDirectoryTest(util.TestCase):
    def job(self, directory, steps):
        """Returns the step that it started from."""
        step = tf.Variable(0)
        manager = tce.CheckpointManager(tce.Checkpoint(step=step), directory, 2)
        manager.restore_or_initialize()
        start = int(step)
        for _ in range(steps):
            step.assign_add(1)
            manager.save()
        return start

    def test_other_files_are_not_opened(self):
        self.job(self.dir, 2)
        others = ["train.log", "sample-1.png", "faiss.index"]
        for name in others:
            (self.dir / name).write_bytes(b"x" * 100)
        with mock.patch.object(files, "read", wraps=files.read) as read:
            self.assertEqual(self.job(self.dir, 1), 2)
            self.assertTrue(tce.verify(self.dir).ok)
        self.assertNoCommonElements(others, [os.path.basename(c.args[0]) for c in read.mock_calls])

    def test_a_users_own_best_is_a_checkpoint(self):
        self.job(self.dir, 1)
        best = tce.Checkpoint(v=tf.Variable(tf.ones([100]))).write(self.dir / "model.best")
        os.truncate(util.data_file(best), 10)
        self.assertRegex(str(tce.verify(self.dir).problems), "model.best")

    def test_the_companion_files_of_macos(self):
        self.job(self.dir, 2)
        for name in self.names():
            (self.dir / f"._{name}").write_bytes(b"\0\5\x16\7".ljust(4096, b"\0"))
        (self.dir / "checkpoint").unlink()
        with self.assertSilent():
            self.assertTrue(tce.verify(self.dir).ok)
            self.assertEqual(self.job(self.dir, 0), 2)

    def test_a_wrong_name_in_the_state_file(self):
        self.job(self.dir, 3)
        (self.dir / "checkpoint").write_text('model_checkpoint_path: "None"')
        with self.assertWarnsOnce("Passing over .*None for .*ckpt-3"):
            self.assertEqual(tce.latest_checkpoint(self.dir), f"{self.prefix}-3")

    def test_an_error_lists_only_what_exists(self):
        self.job(self.dir, 2)
        for path in self.dir.glob("ckpt-1.*"):
            path.unlink()
        with self.assertRaisesRegex(tce.errors.CheckpointNotFoundError, r"holds [^,]*ckpt-2\.\n"):
            tce.Checkpoint(step=tf.Variable(0)).restore(f"{self.prefix}-7")

    @unittest.skipUnless(os.name == "posix", "Windows allows fewer names.")
    def test_any_name_is_read_back(self):
        rng = random.Random(0)
        letters = [*"an1 .:#'\"\\\t\n\r\x1b\x7f\x85\u2028\ufeff{}[*%é模😀", "\\n", "-1"]
        for number in range(60):
            folder = self.dir / str(number)
            name = "m" + "".join(rng.choices(letters, k=3))
            checkpoint = tce.Checkpoint(v=tf.Variable(0))
            manager = tce.CheckpointManager(checkpoint, folder, 2, checkpoint_name=name)
            saved = [manager.save(), manager.save()]
            with self.subTest(name=name), self.assertSilent():
                again = tce.CheckpointManager(checkpoint, folder, 2, checkpoint_name=name)
                self.assertEqual(again.checkpoints, saved)
                self.assertEqual(tce.latest_checkpoint(folder), saved[-1])

    def test_a_tilde_is_the_home(self):
        home = dict.fromkeys(["HOME", "USERPROFILE"], str(self.dir))
        with mock.patch.dict(os.environ, home), util.working_in(self.dir):
            self.job("~/run", 3)
            self.assertEqual(self.job(self.dir / "run", 0), 3)
            self.assertTrue(tce.verify("~/run").ok)
            self.job(self.dir / "~" / "old", 1)
            with self.assertRaisesRegex(ValueError, "took ~ for a name"):
                self.job("~/old", 0)

    @unittest.skipUnless(os.name == "posix", "It makes links.")
    def test_broken_links_are_named(self):
        self.job(self.dir / "volume" / "run", 1)
        (self.dir / "mount").symlink_to(self.dir / "volume")
        (self.dir / "copy").mkdir()
        for path in (self.dir / "volume" / "run").glob("ckpt-*"):
            (self.dir / "copy" / path.name).symlink_to(path)
        (self.dir / "volume").rename(self.dir / "away")
        for directory in ("mount", "mount/run", "copy"):
            with self.assertRaisesRegex(tce.errors.CheckpointError, "is a link to .*volume"):
                self.job(self.dir / directory, 0)

    @unittest.skipUnless(os.name == "posix", "It makes links.")
    def test_two_dots_behind_a_link(self):
        (self.dir / "project" / "code").mkdir(parents=True)
        (self.dir / "code").symlink_to(self.dir / "project" / "code")
        directory = f"{self.dir}/code/../runs"
        tf.train.CheckpointManager(tf.train.Checkpoint(step=tf.Variable(5)), directory, 1).save()
        self.assertEqual(self.job(directory, 1), 5)
        self.assertEqual(tf.train.latest_checkpoint(directory), f"{directory}/ckpt-2")

    @unittest.skipUnless(os.name == "posix", "Windows has no locks.")
    def test_a_save_that_waits_for_the_lock_says_so(self):
        saver = threading.Thread(target=self.job, args=[self.dir, 1])
        with mock.patch.object(locks, "_PATIENCE_SECONDS", 0.01), self.warnings() as said:
            with locks.file_lock(str(self.dir)):
                saver.start()
                while not said and saver.is_alive():
                    time.sleep(0.01)
            saver.join()
        self.assertRegex(said[0], "Waiting for the lock")
        self.assertEqual(self.job(self.dir, 0), 1)


if __name__ == "__main__":
    tf.test.main()
