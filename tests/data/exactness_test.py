"""A pipeline that may not resume exactly says so, and no other does."""

import errno
import os
import unittest
from unittest import mock

import tensorflow as tf

import tf_ckpt_ext as tce
from tests import util
from tests.data.resumable_test import advanced
from tests.pipelines import D, epochs, in_turn, shuffled
from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.data.inspection import exactness, graphs


def nine(_):
    return D.range(9)


def old_interleave(**options):
    return D.range(4).apply(tf.data.experimental.parallel_interleave(nine, 2, **options))


def unordered(dataset):
    options = tf.data.Options()
    options.deterministic = False
    return dataset.with_options(options)


def counting():
    table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.int64, 0)

    def count(x):
        table.insert(x, table.lookup(x) + 1)
        return table.lookup(x)

    return D.range(3).map(count)


class ExactnessTest(util.TestCase):
    @util.parameterized.named_parameters(
        ("one_call", lambda: D.range(4).interleave(nine, 4, None, 1, False), "deterministic=False"),
        ("sloppy", lambda: old_interleave(sloppy=True), "sloppy=True"),
        ("by_option", lambda: unordered(old_interleave(sloppy=None)), "deterministic=False"),
        ("table", counting, "writes to a table"),
    )
    def test_one_warning(self, make, cause):
        with self.assertWarnsOnce(f"cannot resume exactly.*{cause}"):
            tce.ResumableDataset(make())

    def test_a_pipeline_behind_the_service(self):
        source = """
            service = tf.data.experimental.service
            dispatcher = service.DispatchServer()
            served = service.distribute("parallel_epochs", dispatcher.target)
            tce.ResumableDataset(tf.data.Dataset.range(9).shuffle(9).apply(served))
        """
        done = util.script(source, before=self.isolated())
        self.assertRegex(done.stderr, "cannot resume exactly.*tf.data service")

    def test_no_false_alarm(self):
        with self.assertSilent():
            tce.ResumableDataset(
                unordered(old_interleave(sloppy=False))
            )  # This overrides the option.
            tce.ResumableDataset(D.range(4).interleave(nine, 4, num_parallel_calls=1))
            tce.ResumableDataset(D.range(4).map(tf.negative, 1, deterministic=False))
            base = shuffled()
            epochs(tce.ResumableDataset(lambda epoch: base.concatenate(shuffled().repeat(2))), 2)

    def test_a_table_is_filled_again_in_a_new_process(self):
        saved, live = advanced(counting(), 4), advanced(counting(), 0)
        tce.Checkpoint(d=live).read(tce.Checkpoint(d=saved).write(self.prefix))
        self.assertEqual(epochs(live, 2), [[[2], [2]], [[3], [3], [3]]])

    def test_every_registered_stage_is_classified(self):
        nodes = [tf.compat.v1.NodeDef(op=name) for name in dir(tf.raw_ops) if compat.op_def(name)]
        stages = {graphs.stage_name(node) for node in nodes if graphs.is_stage(node)}
        self.assertEqual(stages - exactness.KNOWN_STAGES, {"data_service"})
        with (
            mock.patch.object(exactness, "KNOWN_STAGES", exactness.KNOWN_STAGES - {"skip"}),
            self.assertWarnsOnce("SkipDataset is a stage that tf_ckpt_ext does not know"),
        ):
            tce.ResumableDataset(D.range(3).skip(1))

    @util.parameterized.parameters(
        lambda base: base.repeat(2),
        lambda base: D.range(2).flat_map(lambda _: base),
        lambda base: D.from_tensors(base).flat_map(lambda inner: inner),
    )
    def test_a_shared_shuffle_whose_passes_cannot_be_counted(self, around):
        base = shuffled()
        with self.assertSilent():
            saved, live = (advanced(lambda epoch: around(base), count) for count in (15, 0))
            tce.Checkpoint(d=live).read(tce.Checkpoint(d=saved).write(self.prefix))
            expected = epochs(saved, 3)
        self.assertEqual(epochs(live, 3), expected)
        self.assertNotEqual(expected[1], expected[2])


class SharedStateTest(util.TestCase):
    def test_a_rollback_to_the_start(self):
        data = tce.ResumableDataset(in_turn(shuffled(), shuffled(5)))
        manager = tce.CheckpointManager(tce.Checkpoint(data=data), self.dir, 2)
        start, expected = manager.save(), epochs(data, 3)
        with self.assertSilent():
            manager.rollback(start)
        self.assertEqual((data.epoch, epochs(data, 3)), (0, expected))

    def test_a_refused_restore_leaves_the_shuffles_where_they_were(self):
        def make(last):
            data = advanced(in_turn(shuffled(), shuffled(5)), last)
            return data, advanced(lambda epoch, start: D.range(9), 6)  # This one fails its digest.

        (saved, bad), (live, other), (twin, _) = make(2), make(14), make(14)
        path = tce.Checkpoint(a=saved, b=bad).write(self.prefix)
        self.assertRaises(
            tce.errors.PipelineChangedError, tce.Checkpoint(a=live, b=other).read, path
        )
        self.assertEqual(epochs(live, 3), epochs(twin, 3))

    def test_a_record_of_release_0_2(self):
        path = tce.Checkpoint(d=advanced(lambda epoch: D.range(1), 0)).write(self.prefix)
        record = '{"version": 1, "place": [2, 0], "digests": [], "initial": [], "passes": [%d]}'
        for datasets, count in [([shuffled()], 2), ([shuffled(), shuffled()], 1)]:
            util.rewrite(path, "d/.ATTRIBUTES/_PLACE", record % count)
            data = tce.ResumableDataset(in_turn(*datasets))
            with self.assertSilent() if count == 2 else self.assertWarnsOnce("as it was given"):
                tce.Checkpoint(d=data).read(path)
            self.assertEqual(epochs(data, 2)[1], epochs(shuffled(), count + 2)[count * 2 - 1])

    @unittest.skipUnless(os.name == "posix", "It needs file locks.")
    def test_a_stale_cache_lock_on_nfs(self):
        import fcntl

        def nfs_flock(descriptor, mode, flock=fcntl.flock):
            is_read_only = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
            if mode & fcntl.LOCK_EX and is_read_only:
                raise OSError(errno.EBADF, "Bad file descriptor")
            flock(descriptor, mode)

        lock = self.dir / "cache_0.lockfile"
        with mock.patch.object(fcntl, "flock", nfs_flock):
            data = advanced(D.range(9).cache(str(self.dir / "cache")), 1)
            left_by_a_kill = lock.read_bytes()
            list(data)
            for path in self.dir.iterdir():
                path.unlink()
            lock.write_bytes(left_by_a_kill)
            data = tce.ResumableDataset(D.range(9).cache(str(self.dir / "cache")))
            self.assertLen(list(data), 9)


if __name__ == "__main__":
    tf.test.main()
