"""A restore is all or nothing under Ctrl-C, pruning and a memory limit, and holds little."""

import itertools
import shutil
import sys
import tempfile
import unittest
from unittest import mock

import tensorflow as tf

import tf_ckpt_ext as tce
from tests import util
from tf_ckpt_ext._src import compat

MEMORY = """
import gc, re
def memory(field):
    return int(re.findall(field + r":\\s+(\\d+)", open("/proc/self/status").read())[0]) >> 10
def extra(field, work):
    before = memory("VmRSS")
    open("/proc/self/clear_refs", "w").write("5")
    work(), gc.collect()
    return memory(field) - before
big = [tf.Variable(tf.fill([9 << 20], 1.0)) for _ in range(8)]
path = tce.Checkpoint(small=tf.Variable(1), big=big).write(sys.argv[1])
small, whole = tce.Checkpoint(small=tf.Variable(0)), tce.Checkpoint(big=big)
print(extra("VmHWM", lambda: whole.read(path, memory_limit=40 << 20).expect_partial()))
print(extra("VmRSS", lambda: small.read(path).expect_partial()))
"""


def variables(value):
    return {name: tf.Variable(tf.fill([1000], value)) for name in "abcd"}


def numbers(named):
    return [float(variable[0]) for variable in named.values()]


def before_assignment(number, fault):
    assign, calls = tf.raw_ops.AssignVariableOp, itertools.count()

    def faulty(**arguments):
        if next(calls) == number:
            fault()
        assign(**arguments)

    return mock.patch.object(tf.raw_ops, "AssignVariableOp", faulty)


def interrupt():
    raise KeyboardInterrupt


class AtomicityTest(util.TestCase):
    def restorer(self, kind, live):
        if kind == "saver":
            tce.Saver(variables(1.0)).save(None, self.prefix)
            return lambda **options: tce.Saver(live).restore(None, self.prefix, **options)
        tce.Checkpoint(**variables(1.0)).write(self.prefix)
        return lambda **options: tce.Checkpoint(**live).read(self.prefix, **options)

    @util.parameterized.product(kind=["saver", "checkpoint"], limit=[None, 5000], at=[0, 2])
    def test_ctrl_c_waits_for_the_rest(self, kind, limit, at):
        live = variables(0.0)
        with before_assignment(at, interrupt), self.assertRaises(KeyboardInterrupt):
            self.restorer(kind, live)(memory_limit=limit)
        self.assertEqual(numbers(live), [1] * 4)

    def test_ctrl_c_in_a_replay_undoes_it(self):
        def make(value):
            scale = tf.Variable(value)
            dataset = tf.data.Dataset.range(5, output_type=tf.int32).map(lambda x: x * scale)
            return tce.Checkpoint(d=tce.ResumableDataset(dataset), s=scale, v=tf.Variable(value))

        saved, live = make(1), make(2)
        next(iter(saved.d))
        path = saved.write(self.prefix)
        fault = mock.patch.object(compat, "append_next_tensors", side_effect=KeyboardInterrupt)
        with fault, self.assertRaises(KeyboardInterrupt):
            live.read(path)
        self.assertEqual([int(live.s), int(live.v), *map(int, live.d)], [2, 2, 0, 2, 4, 6, 8])

    @util.parameterized.parameters("saver", "checkpoint")
    def test_pruned_between_batches(self, kind):
        live = variables(0.0)
        with before_assignment(1, lambda: shutil.rmtree(self.dir)):
            self.restorer(kind, live)(memory_limit=1)
        self.assertEqual(numbers(live), [1] * 4)

    def test_damage_under_a_limit_assigns_nothing(self):
        live = variables(0.0)
        restore = self.restorer("saver", live)
        util.flip(util.data_file(self.prefix), -1)
        self.assertRaises(tce.errors.CorruptCheckpointError, restore, memory_limit=5000)
        self.assertEqual(numbers(live), [0] * 4)
        self.assertRaisesRegex(ValueError, "positive number", restore, memory_limit=0)

    def test_later_objects_under_a_limit(self):
        live = tce.Checkpoint()
        live.read(tce.Checkpoint(**variables(1.0)).write(self.prefix), memory_limit=1)
        shutil.rmtree(self.dir)
        live.a = variables(0.0)["a"]
        self.assertEqual(live.a[0], 1)

    @util.parameterized.parameters(1, 2, 3)
    def test_pruned_during_a_restore_in_a_session(self, after_runs):
        with self.graph_session() as session:
            iterator = tf.compat.v1.data.make_one_shot_iterator(tf.data.Dataset.range(5))
            live = [tf.Variable(1)]
            with tf.device("/cpu:1"):
                live.append(tf.Variable(1))
            session.run([variable.initializer for variable in live])
            saver, run, runs = tce.Saver([*live, iterator], sharded=True), session.run, []
            path = saver.save(session, self.prefix)
            session.run([iterator.get_next(), *(variable.assign(0) for variable in live)])

            def pruning(*arguments):
                result = run(*arguments)
                runs.append(arguments)
                if len(runs) == after_runs:
                    shutil.rmtree(self.dir)
                return result

            with mock.patch.object(session, "run", pruning):
                saver.restore(session, path)
            self.assertEqual(session.run([*live, iterator.get_next()]), [1, 1, 0])

    def test_an_object_attached_after_expect_partial(self):
        saved, live = tce.Checkpoint(**variables(1.0)), tce.Checkpoint(a=variables(0.0)["a"])
        live.read(saved.write(self.prefix)).expect_partial()
        live.b = variables(0.0)["b"]
        self.assertEqual(live.b[0], 1)
        tce.Checkpoint(**variables(2.0)).write(self.prefix)
        with self.assertRaisesRegex(tce.errors.CheckpointError, "has changed or been deleted"):
            live.c = variables(0.0)["c"]

    def save_large(self, value, prefix=None):
        large = {name: tf.Variable(tf.fill([5 << 20], value)) for name in "bc"}
        return tce.Checkpoint(a=tf.Variable(value), **large).write(prefix or self.prefix)

    @util.parameterized.parameters(True, False)
    def test_large_values_outlive_their_files(self, has_temporary_directory):
        live, temporary = tce.Checkpoint(a=tf.Variable(0.0)), self.dir / "temporary"
        if has_temporary_directory:
            temporary.mkdir()
        with mock.patch.object(tempfile, "tempdir", str(temporary)):
            status = live.read(self.save_large(1.0))
        self.save_large(2.0)
        live.b = tf.Variable(tf.zeros([5 << 20]))
        util.data_file(self.prefix).unlink()
        live.c = tf.Variable(tf.zeros([5 << 20]))
        self.assertEqual([live.a, live.b[-1], live.c[-1]], [1, 1, 1])
        status.assert_consumed()

    def test_large_values_that_are_written_over_in_place(self):
        live = tce.Checkpoint(a=tf.Variable(0.0))
        live.read(self.save_large(1.0)).expect_partial()
        self.save_large(2.0, self.dir / "other")
        for path in self.dir.glob("other.*"):
            shutil.copy(path, f"{self.prefix}{path.suffix}")
        with self.assertRaisesRegex(tce.errors.CheckpointError, "has changed or been deleted"):
            live.b = tf.Variable(tf.zeros([5 << 20]))

    def test_damage_to_a_large_value_that_nothing_waits_for(self):
        util.flip(util.data_file(self.save_large(1.0)), 1 << 20)
        live = tce.Checkpoint(a=tf.Variable(0.0))
        with self.assertRaises(tce.errors.CorruptCheckpointError):
            live.read(self.prefix, strict=True)
        with self.assertRaises(tce.errors.CorruptCheckpointError):
            live.read(self.prefix).expect_partial()
            live.b = tf.Variable(tf.zeros([5 << 20]))

    @util.parameterized.parameters("0", "1")  # With oneDNN, freed tensors stay in a pool.
    @unittest.skipUnless(sys.platform == "linux", "It reads /proc.")
    def test_what_is_held_of_288_mebibytes(self, onednn):
        done = util.script(MEMORY, self.prefix, TF_ENABLE_ONEDNN_OPTS=onednn)
        peak, kept = map(int, done.stdout.split())
        self.assertLess(peak, 100)
        self.assertLess(kept, 36)


if __name__ == "__main__":
    tf.test.main()
