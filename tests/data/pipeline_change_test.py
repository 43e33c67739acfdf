"""A restore into another pipeline is caught, and the same one never alarms."""

import os
import unittest

import numpy as np
import tensorflow as tf

import tf_ckpt_ext as tce
from tests import util

D = tf.data.Dataset


def make(
    files=("a",), shard=0, buffer=5, seed=1, factor=2, batch=2, data=0, extra=False, calls=None
):
    names = D.from_tensor_slices(list(files)).repeat()
    numbers = D.from_tensor_slices(np.arange(40) + data).shard(2, shard).shuffle(buffer, seed=seed)
    dataset = D.zip(names, numbers.map(lambda x: x * factor, calls)).batch(batch)
    return dataset.skip(0) if extra else dataset


class PipelineChangeTest(util.TestCase):
    @util.parameterized.product(
        (
            {"change": {"batch": 4}, "pattern": "batch: batch_size was 2, is 4"},
            {
                "change": {"files": ("a", "b")},
                "pattern": r"was (\['a'\]|a value with digest \w+), is \['a', 'b'\]",
            },
            {"change": {"shard": 1}, "pattern": "shard: index was 0, is 1"},
            {"change": {"buffer": 6}, "pattern": "shuffle: buffer_size was 5, is 6"},
            {"change": {"seed": 2}, "pattern": "shuffle: seed2 was 1, is 2"},
            {"change": {"factor": 3}, "pattern": "map: function was"},
            {"change": {"data": 1}, "pattern": r"components was int64\[40\] with digest"},
            {"change": {"extra": True}, "pattern": "the stages were .*batch, are .*batch.skip"},
        ),
        wrap=[iter, tce.ResumableDataset],
    )
    def test_changes(self, change, pattern, wrap):
        saved = wrap(make())
        next(iter(saved))
        path = tce.Checkpoint(data=saved, v=tf.Variable(1)).write(self.prefix)
        live = tce.Checkpoint(data=wrap(make(**change)), v=tf.Variable(0))
        pattern = f"(?s)(?:{pattern}).*Make sure the dataset definition has not changed"
        with self.assertRaisesRegex(tce.errors.PipelineChangedError, pattern):
            live.read(path)
        self.assertEqual(live.v.numpy(), 0)
        next(iter(live.data))
        live.read(path, on_pipeline_change="restart").assert_consumed()
        self.assertEqual(live.v.numpy(), 1)
        self.assertEqual(str(list(live.data)), str(list(make(**change))))

    @util.parameterized.product(mode=["state", "replay"], is_function=[False, True])
    def test_restart_epoch_keeps_the_epoch_and_its_order(self, mode, is_function):
        def data(batch):
            dataset = D.range(12).shuffle(12, seed=1).batch(batch)
            return tce.ResumableDataset((lambda _: dataset) if is_function else dataset, mode=mode)

        saved, live, whole = data(2), data(3), data(3)
        list(saved), list(whole), next(iter(saved))
        path = tce.Checkpoint(data=saved).write(self.prefix)
        with self.assertWarnsOnce("its epoch starts afresh"):
            tce.Checkpoint(data=live).read(path, on_pipeline_change="restart_epoch")
        self.assertEqual((live.epoch, live.position), (1, 0))
        self.assertEqual(str([list(live), list(live)]), str([list(whole), list(whole)]))

    def test_ignore_is_for_data_that_moved(self):
        for name in "ab":
            (self.dir / name).write_text("1\n2\n3\n")
        saved, live = (iter(tf.data.TextLineDataset(str(self.dir / name))) for name in "ab")
        next(saved)
        path = tce.Checkpoint(it=saved).write(self.prefix)
        self.assertRaises(tce.errors.PipelineChangedError, tce.Checkpoint(it=live).read, path)
        tce.Checkpoint(it=live).read(path, on_pipeline_change="ignore")
        self.assertEqual(next(live), b"2")
        with self.assertRaisesRegex(ValueError, "must be one of"):
            tce.Checkpoint(it=live).read(path, on_pipeline_change="skip")

    def test_names_and_tuning_raise_no_alarm(self):
        def double(x):
            tf.debugging.assert_non_negative(x)
            return tf.cond(x > 0, lambda: tf.multiply(x, 2, name="a"), lambda: x)

        def twice(number):
            with tf.name_scope("other"):
                tf.debugging.assert_non_negative(number)
                return tf.cond(number > 0, lambda: number * 2, lambda: number)

        saved = iter(D.range(9).map(double, 2, name="one").prefetch(1))
        live = iter(D.range(9).map(twice, 3).prefetch(4))
        next(saved)
        tce.Checkpoint(it=live).read(tce.Checkpoint(it=saved).write(self.prefix))
        self.assertEqual(int(next(live)), 2)

    def test_stocks_files_load_unchecked(self):
        live = iter(D.range(3, 9))
        tce.Checkpoint(it=live).read(tf.train.Checkpoint(it=iter(D.range(4, 7))).write(self.prefix))
        self.assertEqual(int(next(live)), 4)

    @unittest.skipUnless(
        hasattr(os, "sched_getaffinity") and len(os.sched_getaffinity(0)) > 1, "It needs two cores."
    )
    def test_another_number_of_cores_is_always_refused(self):
        iterator = iter(D.range(4).interleave(tf.data.Dataset.range))
        next(iterator)
        tce.Checkpoint(it=iterator).write(self.prefix)
        source = """
import os, sys
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
import tensorflow as tf, tf_ckpt_ext as tce
iterator = iter(tf.data.Dataset.range(4).interleave(tf.data.Dataset.range))
tce.Checkpoint(it=iterator).read(sys.argv[1], on_pipeline_change="ignore")
"""
        self.assertRegex(
            util.python("-c", source, self.prefix, code=1).stderr, r"cycle_length was \d+, is 1"
        )


if __name__ == "__main__":
    tf.test.main()
