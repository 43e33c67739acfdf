"""Pipelines that are entered, rewritten or given up on in ways that the common ones are not."""

import itertools

import numpy as np
import tensorflow as tf

import tf_ckpt_ext as tce
from tests import pipelines, util
from tests.data.resumable_test import DataCase, advanced
from tests.pipelines import D, epochs, noise, numbers, plain, shuffled


def twice(step):
    return tf.while_loop(lambda n, _: n < 2, lambda n, s: (n + 1, s + step()), (0, 0.0))[1]


def generator_in_control_flow():
    generator = tf.random.Generator.from_seed(1)
    draw = tf.function(lambda: generator.normal([]))
    return numbers().map(lambda x: tf.cond(x > 2, draw, lambda: twice(draw)))


def variable_in_a_loop():
    scale = tf.Variable(2.0)
    return numbers().map(lambda _: twice(lambda: scale * noise()))


def captured_table():
    inner = pipelines.with_table()
    return numbers(2).flat_map(lambda _: inner)


def random_windows():
    def key(_):
        return tf.random.uniform([], 0, 2, tf.int64, seed=1)

    return shuffled(9).group_by_window(key, lambda _, rows: rows.batch(2), 2)


def variable_for_each_epoch(epoch):
    count = tf.Variable(0, dtype=tf.int64)
    return numbers().map(lambda x: x + count.assign_add(10))


REWRITTEN = {
    "slices": lambda: D.from_tensor_slices(np.arange(14)).batch(2),
    "repeat_of_unknown_length": lambda: D.range(4).filter(lambda x: x > 0).repeat(3),
    "two_repeats": lambda: D.range(6).shuffle(6).take(2).repeat(2).repeat(2),
    "rebatch": lambda: D.range(12).batch(4).map(lambda x: x + 1).rebatch(2),
    "cache_in_a_function": lambda: numbers(2).flat_map(
        lambda _: D.range(3).shuffle(3).cache().repeat(2)
    ),
    "cache_before_a_shard": lambda: D.range(12).map(noise).cache().shard(2, 0),
    "reduce": lambda: numbers().map(lambda n: D.range(n + 1).map(noise).reduce(0.0, tf.add)),
    "generator_in_control_flow": generator_in_control_flow,
    "variable_in_a_loop": variable_in_a_loop,
    "cache_for_each_epoch": lambda: lambda epoch: D.range(5).shuffle(5).cache().repeat(2),
    "variable_for_each_epoch": lambda: variable_for_each_epoch,
    "second_argument_with_a_default": lambda: lambda epoch, size=6: D.range(size).shuffle(6),
}


class RareStagesTest(DataCase):
    def check(self, make):
        """Resumes late in the second epoch, and then goes back to the first in the same object."""
        saved, live = (tce.ResumableDataset(make()) for _ in range(2))
        stops = []
        for epoch in range(2):
            list(itertools.islice(saved, 4))
            path = tce.Checkpoint(data=saved).write(self.dir / str(epoch))
            stops.append((path, epochs(saved, 1)))
        for epoch in (1, 0):
            tce.Checkpoint(data=live).read(stops[epoch][0], strict=True)
            self.assertEqual((live.epoch, live.position), (epoch, 4))
            self.assertEqual(epochs(live, 1), stops[epoch][1])

    @util.parameterized.named_parameters(REWRITTEN.items())
    def test_rewritten(self, make):
        with self.assertSilent():
            self.check(make)

    def test_read_as_given(self):
        for make, reason in [(captured_table, "a table"), (random_windows, "no stateless form")]:
            with self.warnings() as warnings:
                self.check(make)
            self.assertRegex(warnings[0], f"from epoch 0, since .*{reason}")
            with self.assertWarnsOnce(f"leaves this dataset as it is, since .*{reason}"):
                tce.reproducible(make())

    def test_restart_epoch_in_an_endless_dataset(self):
        def make(size):
            return D.range(9).repeat().batch(size)

        with self.assertWarnsOnce("its epoch starts afresh"):
            live = self.resume(
                advanced(make(2), 7), advanced(make(3), 0), on_pipeline_change="restart_epoch"
            )
        self.assertEqual((live.epoch, plain(next(iter(live)))), (0, [[0, 1, 2]]))

    def test_a_state_that_other_tuning_cannot_load_is_replayed(self):
        def make(steps, calls):
            return advanced(
                shuffled(9).interleave(D.from_tensors, 2, 1, calls), steps, mode="state"
            )

        saved = make(4, None)
        with self.assertWarnsOnce("its saved state does not fit"):
            live = self.resume(saved, make(0, 2))
        self.assertEqual((live.position, epochs(live, 2)), (4, epochs(saved, 2)))

    def test_an_iterator_stays_at_its_end(self):
        iterator = iter(data := tce.ResumableDataset(D.range(2)))
        self.assertLen(list(iterator), 2)
        self.assertRaises(tf.errors.OutOfRangeError, iterator.get_next)
        self.assertEqual((data.epoch, data.position), (1, 0))


if __name__ == "__main__":
    tf.test.main()
