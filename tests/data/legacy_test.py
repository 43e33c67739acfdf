"""Runs that release 0.3 began go on exactly.

That release wrote the checkpoints in from_0_3, by `write` below. They are never written again.
"""

import os
import pathlib

import tensorflow as tf

import tf_ckpt_ext as tce
from tests import pipelines, util
from tests.pipelines import D, epochs, shuffled

FOLDER = pathlib.Path(__file__).parent / "from_0_3"


def looked_at():
    dataset = shuffled().batch(2)
    next(iter(dataset))
    return dataset


def with_a_header():
    pathlib.Path("rows.csv").write_text("n\n" + "".join(f"{n}\n" for n in range(6)))
    return tf.data.experimental.CsvDataset("rows.csv", [0], header=True).shuffle(2, seed=1)


# With each, what a restore warns of.
CASES = {
    "shuffle": (lambda: shuffled().batch(2), None),
    "header": (with_a_header, None),
    "curriculum": (lambda: lambda epoch: shuffled(3 + epoch, seed=epoch + 1), None),
    "looked_at": (looked_at, "as it was given"),
    "repeat": (lambda: shuffled(3).batch(2).repeat(2), "as it was given"),
    "seeded_op": (lambda: pipelines.SEEDED["seeded_map"](None), "as it was given"),
    "generator": (pipelines.with_generator, "as it was given"),
    "in_turn": (lambda: pipelines.SEEDED["generators_in_turn"](None), "as it was given"),
}


def write():
    for name, (make, _) in {**CASES, "no_seed": (pipelines.unseeded, None)}.items():
        data, seen = tce.ResumableDataset(make()), []
        checkpoint = tce.Checkpoint(data=data, seen=tce.State(rows=seen))
        list(data)
        for element in data:
            seen.append(pipelines.plain(element)[0])
            if data.position == 2:
                checkpoint.write(FOLDER / f"{name}-1-2")
        checkpoint.write(FOLDER / f"{name}-2-0")


class LegacyTest(util.TestCase):
    def setUp(self):
        super().setUp()
        self.addCleanup(os.chdir, os.getcwd())
        os.chdir(self.dir)

    @util.parameterized.product(name=list(CASES), place=[(1, 2), (2, 0)])
    def test_it_goes_on_as_the_dataset_does(self, name, place):
        (make, warning), (epoch, position) = CASES[name], place
        expected, data = epochs(make(), 5), tce.ResumableDataset(make())
        with self.assertWarnsOnce(warning) if warning else self.assertSilent():
            tce.Checkpoint(data=data).read(FOLDER / f"{name}-{epoch}-{position}").expect_partial()
        self.assertEqual((data.epoch, data.position), place)
        self.assertEqual(epochs(data, 1), [expected[epoch][position:]])
        next(iter(data))
        path = tce.Checkpoint(data=data).write(self.prefix)
        pipelines.assert_resumes(tce.ResumableDataset(make()), expected, epoch + 1, 1, path)

    def test_a_shuffle_without_a_seed_ends_its_epoch_and_then_gets_one(self):
        def start(path):
            data = tce.ResumableDataset(D.range(6).shuffle(6))
            checkpoint = tce.Checkpoint(data=data, seen=tce.State(rows=[]))
            checkpoint.read(path)
            return checkpoint

        with self.assertWarnsOnce("state is stored"):
            first = start(FOLDER / "no_seed-1-2")
        first.seen.rows.append(int(next(iter(first.data))))
        second = start(first.write(self.prefix))
        self.assertCountEqual([*second.seen.rows, *map(int, second.data)], range(6))
        with self.assertSilent():
            third = start(second.write(self.prefix))
        self.assertEqual(epochs(third.data, 2), epochs(second.data, 2))
        with self.assertWarnsOnce("new random order"):
            self.assertEqual(start(FOLDER / "no_seed-2-0").data.epoch, 2)


if __name__ == "__main__":
    tf.test.main()
