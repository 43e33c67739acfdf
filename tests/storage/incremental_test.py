"""Incremental saves hold exactly what full saves do."""

import os
import pathlib
import random
import shutil
from unittest import mock

import numpy as np
import tensorflow as tf

import tf_ckpt_ext as tce
from tests import util
from tf_ckpt_ext._src.storage import files, journal, writing


def variable(rng, size):
    values = np.random.default_rng(rng.randrange(99)).normal(size=size)
    return tf.Variable(values.astype(rng.choice(["f2", "f4"])), trainable=rng.random() < 0.5)


def inodes(prefix):
    path = pathlib.Path(prefix)
    return {file.stat().st_ino: file for file in path.parent.glob(path.name + ".data-*")}


class IncrementalTest(util.TestCase):
    def three_saves(self, max_to_keep=3):
        self.checkpoint = tce.Checkpoint(
            frozen=tf.Variable(tf.ones([1 << 18])), head=tf.Variable(0.0)
        )
        manager = tce.CheckpointManager(self.checkpoint, self.dir, max_to_keep, incremental=True)
        for _ in range(3):
            self.checkpoint.head.assign_add(1.0)
            manager.save()
        return manager

    def shared(self, first, second):
        first, second = inodes(f"{self.prefix}-{first}"), inodes(f"{self.prefix}-{second}")
        return [second[inode] for inode in first.keys() & second.keys()]

    @util.parameterized.parameters(range(4))
    def test_random_edits_match_full_saves(self, seed):
        rng, module = random.Random(seed), tf.Module()
        checkpoint, linked = tce.Checkpoint(m=module), 0
        manager = tce.CheckpointManager(
            checkpoint, self.dir / "run", 2, incremental=True, async_save=seed % 2
        )
        for _ in range(40):
            name, edit = (
                rng.choice("abcde"),
                rng.choice(["bit", "bit", "new", "drop", "shape", "none"]),
            )
            present = getattr(module, name, None)
            if present is None or edit == "new":
                setattr(module, name, variable(rng, rng.choice([4, 4096, 1 << 17])))
            elif edit == "bit":
                array = present.numpy()
                stored = array.reshape(-1).view(np.uint8)
                stored[rng.randrange(array.nbytes)] ^= 1 << rng.randrange(8)
                present.assign(array)
            elif edit == "drop":
                delattr(module, name)
            elif edit == "shape":
                setattr(module, name, tf.Variable(tf.reshape(present, [2, -1])))
            path = manager.save(rng.choice([None, None, 1]))
            manager.sync()
            linked += any(file.stat().st_nlink > 1 for file in inodes(path).values())
            readers = [tf.train.load_checkpoint(p) for p in (path, checkpoint.write(self.prefix))]
            found, expected = (
                {
                    key: np.asarray(r.get_tensor(key)).tobytes()
                    for key in r.get_variable_to_shape_map()
                }
                for r in readers
            )
            shapes = [reader.get_variable_to_shape_map() for reader in readers]
            for only_a_managers in ("_TF_CKPT_EXT/generators", "_TF_CKPT_EXT/machine"):
                del found[only_a_managers], shapes[0][only_a_managers]
            self.assertEqual(found, expected)
            self.assertEqual(*shapes)
            del readers  # On Windows they would keep their files from being replaced.
        self.assertGreater(linked, 10)

    def test_each_checkpoint_stands_alone(self):
        self.three_saves()
        self.assertEqual([file.stat().st_size for file in self.shared(2, 3)], [1 << 20])
        (self.dir / "copy").mkdir()
        for file in self.dir.glob("ckpt-*"):
            shutil.copy(file, self.dir / "copy") if "ckpt-3" in file.name else None
            file.unlink()
        live = tf.train.Checkpoint(frozen=tf.Variable(tf.zeros([1 << 18])), head=tf.Variable(0.0))
        live.restore(str(self.dir / "copy" / "ckpt-3")).assert_consumed()
        self.assertEqual([float(live.frozen[-1]), float(live.head)], [1, 3])

    def test_shared_damage_is_named_and_not_passed_on(self):
        manager = self.three_saves(4)
        (file,) = self.shared(2, 3)
        util.flip(file)
        os.utime(file, (1, 1))
        with self.assertRaisesRegex(
            tce.errors.CorruptCheckpointError, r"too: \S*ckpt-2.*from \S*ckpt-1"
        ):
            self.checkpoint.restore(f"{self.prefix}-3")
        self.assertRegex(str(tce.verify(f"{self.prefix}-2")), r"damaged too: \S*ckpt-3")
        self.assertTrue(tce.verify(manager.save()).ok)

    def test_an_overwrite_that_fails_leaves_nothing_to_link(self):
        status = files.status

        def with_a_coarse_clock(path):
            found = status(path)
            return found and found._replace(modified_nanoseconds=0)

        self.enter_context(mock.patch.object(files, "status", with_a_coarse_clock))
        self.enter_context(mock.patch.object(writing, "_SHARD_BYTES", 1 << 19))
        a, b = (tf.Variable(tf.fill([1 << 18], value)) for value in (1.0, 2.0))
        manager = tce.CheckpointManager(tce.Checkpoint(a=a, b=b), self.dir, 1, incremental=True)
        manager.save(1), manager.save(1), a.assign(a * 3)
        with mock.patch.object(journal.Journal, "write", side_effect=OSError):
            self.assertRaises(OSError, manager.save, 1)
        path = manager.save(1)
        self.assertEqual(tf.train.load_variable(path, "b/.ATTRIBUTES/VARIABLE_VALUE")[0], 2)

    def test_without_links_everything_is_written(self):
        with mock.patch("os.link", side_effect=OSError), self.assertWarnsOnce("no hard links"):
            self.three_saves()
        self.assertEmpty(self.shared(2, 3))
        self.assertTrue(tce.verify(self.dir).ok)


if __name__ == "__main__":
    tf.test.main()
