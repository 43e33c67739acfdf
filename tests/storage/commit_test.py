"""Saves survive kills, errors, other writers and odd paths."""

import itertools
import os
import shutil
import subprocess
import sys
import unittest
import uuid
from unittest import mock

import numpy as np
import tensorflow as tf

import tf_ckpt_ext as tce
from tests import util

WRITER = """
import sys, tensorflow as tf, tf_ckpt_ext as tce
directory, kind, base = sys.argv[1], sys.argv[2], int(sys.argv[3])
variables = {name: tf.Variable(tf.zeros([100_000])) for name in "ab"}
saver = tce.Saver(variables, max_to_keep=1)
for step in range(base, base + 150):
    for variable in variables.values():
        variable.assign(tf.fill([100_000], float(step)))
    saver.save(None, directory + "/ckpt", step if kind == "prune" else None)
"""


class CommitTest(util.TestCase):
    @unittest.skipUnless(hasattr(os, "fork"), "It forks.")
    def test_stopped_at_every_file_operation(self):
        output = util.forked("-m", "tests.killing", "every", self.dir / "run").stdout
        self.assertEqual(output.count("survived"), 7)

    @unittest.skipUnless(hasattr(os, "fork"), "It forks.")
    def test_random_kills(self):
        output = util.forked("-m", "tests.killing", "random", self.dir / "run", 30).stdout
        self.assertIn("none lost", output)

    @unittest.skipUnless(os.name == "posix", "Windows cannot sync a directory.")
    def test_everything_is_synced_before_save_returns(self):
        synced, fsync = set(), os.fsync

        def recording(descriptor):
            synced.add(os.fstat(descriptor).st_ino)
            fsync(descriptor)

        folder = self.dir / "new" / "run"
        with self.graph_session() as session, mock.patch("os.fsync", recording):
            session.run(tf.Variable(1.0).initializer)
            tce.Saver().save(session, folder / "m")
        paths = [self.dir, folder.parent, folder, *folder.iterdir()]
        self.assertLen(paths, 7)
        self.assertContainsSubset([path.stat().st_ino for path in paths], synced)

    @unittest.skipUnless(os.name == "posix", "It limits file sizes.")
    def test_a_real_write_error_keeps_the_old_checkpoint(self):
        source = """
            import resource, signal
            variable = tf.Variable(tf.ones([100_000]))
            saver = tce.Saver({"v": variable})
            saver.save(None, sys.argv[1])
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
            variable.assign(variable * 2)
            saver.save(None, sys.argv[1])
        """
        self.assertIn("File too large", util.script(source, self.prefix, code=1).stderr)
        self.assertEqual(tf.train.load_variable(self.prefix, "v")[-1], 1)
        self.assertLen(self.names(), 3)

    # Only where there are locks do several writers take turns.
    @util.parameterized.parameters(("overwrite", 2 if os.name == "posix" else 1), ("prune", 1))
    @util.slow
    def test_a_reader_among_writers_gets_whole_checkpoints(self, kind, writers):
        commands = [
            [sys.executable, "-c", WRITER, str(self.dir), kind, str(n * 1000)]
            for n in range(writers)
        ]
        running = [subprocess.Popen(command, env=util.environment()) for command in commands]
        self.addCleanup(lambda: [process.kill() for process in running])
        variables = {name: tf.Variable(tf.zeros([100_000])) for name in "ab"}
        saver, seen = tce.Saver(variables), set()
        with self.warnings() as warnings:
            while any(process.poll() is None for process in running):
                if seen or tce.latest_checkpoint(self.dir):
                    saver.restore(None, self.dir if kind == "prune" else self.prefix)
                    (number,) = np.unique([variable.numpy() for variable in variables.values()])
                    seen.add(number)
        self.assertEqual([process.returncode for process in running], [0] * writers)
        self.assertGreater(len(seen), 3)
        self.assertEqual(warnings, [])
        self.assertLen(self.names(), 3)

    def test_an_overwrite_that_ends_while_its_reader_looks_for_damage(self):
        variable, other = tf.Variable(1.0), self.dir / "other" / "ckpt"
        tce.Saver({"v": variable}).save(None, self.prefix)
        tce.Saver({"v": tf.Variable(2.0)}).save(None, other)
        shutil.copy(util.data_file(other), self.dir)
        read, calls = tf.raw_ops.RestoreV2, itertools.count()

        def finishing(**arguments):
            if next(calls) == 1:
                shutil.copy(f"{other}.index", self.dir)
            return read(**arguments)

        with mock.patch.object(tf.raw_ops, "RestoreV2", finishing):
            tce.Saver({"v": variable}).restore(None, self.prefix)
        self.assertEqual(variable.numpy(), 2)

    def test_a_dead_writers_commit_does_not_overtake_a_later_stock_save(self):
        variable = tf.Variable(1.0)
        saver = tce.Saver({"v": variable})
        saver.save(None, self.prefix)
        variable.assign(2.0)
        with (
            mock.patch("os.replace", side_effect=OSError),
            self.assertRaises(tf.errors.UnknownError),
        ):
            saver.save(None, self.prefix)
        variable.assign(3.0)
        tf.compat.v1.train.Saver({"v": variable}).save(None, self.prefix)
        saver.restore(None, self.dir)
        self.assertEqual(variable.numpy(), 3)
        saver.save(None, self.prefix + "-other")
        self.assertEqual(tf.train.load_variable(self.prefix, "v"), 3)

    @unittest.skipUnless(os.name == "posix", "It makes flock fail.")
    def test_without_locks_a_live_writers_staging_is_left_alone(self):
        other = self.dir / "tf-ckpt-staging-elsewhere-1-a"
        other.mkdir()
        saver = tce.Saver({"v": tf.Variable(1.0)})
        with mock.patch("fcntl.flock", side_effect=OSError):
            saver.save(None, self.prefix)
            self.assertTrue(other.exists())
            os.utime(other, (0, 0))
            saver.save(None, self.prefix)
        self.assertFalse(other.exists())

    def test_imports_and_works_without_posix(self):
        source = """
import os, sys, tensorflow as tf
sys.modules["fcntl"] = None
for name in ("link", "symlink", "register_at_fork", "sched_getaffinity", "fork"):
    vars(os).pop(name, None)
import tf_ckpt_ext as tce
checkpoint = tce.Checkpoint(v=tf.Variable(1.0))
checkpoint.write(sys.argv[1])
checkpoint.read(checkpoint.write(sys.argv[1])).assert_consumed()
print(tce.verify(sys.argv[1]).ok)
"""
        self.assertEqual(util.python("-c", source, self.dir / "a[1]" / "m").stdout, "True\n")


class PathsTest(util.TestCase):
    @util.parameterized.product(
        name=["run[1]", "r*n1", "ru?1", "ü 漢 \"'", "a\\b"], ram=[False, True]
    )
    def test_paths_are_literal(self, name, ram):
        if os.name == "nt" and set(name) & set('*?"\\'):
            self.skipTest("Windows has no such names.")
        root = f"ram://{uuid.uuid4().hex}" if ram else str(self.dir)
        variable = tf.Variable(-1.0)
        neighbour = tce.Saver({"v": variable}).save(None, f"{root}/run1/run1", 0)
        saver = tce.Saver({"v": variable}, max_to_keep=1)
        for step in (0, 1, 1):
            variable.assign_add(1.0)
            path = saver.save(None, f"{root}/{name}/{name}", step)
        self.assertLen(tf.io.gfile.listdir(f"{root}/{name}"), 3)
        found = tce.latest_checkpoint(f"{root}/{name}")
        self.assertEqual(found.replace(os.sep, "/"), path.replace(os.sep, "/"))
        self.assertEqual(tf.compat.v1.train.NewCheckpointReader(neighbour).get_tensor("v"), -1)
        self.assertTrue(tce.verify(path).ok)
        with self.graph_session() as session:
            restored = tf.Variable(0.0)
            tce.Saver({"v": restored}).restore(session, path)
            self.assertEqual(session.run(restored), 2)
        manager = tce.CheckpointManager(tce.Checkpoint(v=variable), f"{root}/m/{name}", 1)
        manager.save(), manager.save(), variable.assign(0.0)
        tce.CheckpointManager(
            tce.Checkpoint(v=variable), manager.directory, 1
        ).restore_or_initialize()
        self.assertEqual(variable.numpy(), 2)

    def test_sharded_v1_in_a_folder_with_brackets(self):
        with self.graph_session() as session:
            variables = []
            for device in range(2):
                with tf.device(f"/cpu:{device}"):
                    variables.append(tf.Variable(device + 1))
            session.run(tf.compat.v1.global_variables_initializer())
            saver = tce.Saver(sharded=True, write_version=1, max_to_keep=1)
            for step in range(2):
                saver.save(session, self.dir / "[a]" / "m", step)
            self.assertLen(self.names(self.dir / "[a]"), 4)
            session.run(variables[1].assign(0))
            saver.restore(session, self.dir / "[a]")
            self.assertEqual(session.run(variables), [1, 2])

    def test_a_folder_can_be_moved_and_relative(self):
        self.addCleanup(os.chdir, os.getcwd())
        os.chdir(self.dir)
        saver = tce.Saver({"v": tf.Variable(1.0)})
        self.assertEqual(saver.save(None, "here"), "here")
        self.assertEqual(tce.latest_checkpoint(""), "here")
        tce.Saver({"v": tf.Variable(1.0)}).save(None, self.dir / "a" / "m")
        shutil.move("a", "b")
        self.assertEqual(tf.train.latest_checkpoint("b"), os.path.join("b", "m"))


if __name__ == "__main__":
    tf.test.main()
