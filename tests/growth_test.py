"""Work grows no faster than its job. It is counted in calls, which no busy machine changes."""

import cProfile
import pstats
import shutil
import tracemalloc
import zipfile

import h5py
import numpy as np
import tensorflow as tf

import tf_ckpt_ext as tce
from tests import util

keras = tf.keras


def run_of(directory, count):
    tce.CheckpointManager(tce.Checkpoint(v=tf.Variable(0)), directory, None).save(1)
    for number in range(2, count + 1):
        for suffix in (".index", ".data-00000-of-00001"):
            shutil.copy(directory / f"ckpt-1{suffix}", directory / f"ckpt-{number}{suffix}")
    return directory


def verify(directory, count):
    run_of(directory, count)
    return lambda: tce.verify(directory)


def verify_all_damaged(directory, count):
    for index in run_of(directory, count).glob("*.index"):
        index.write_text("x")
    return lambda: tce.verify(directory)


def backlog(directory, count):
    run_of(directory, count)
    return lambda: list(tce.unevaluated(directory, timeout=0))


def rollback(directory, count):
    manager = tce.CheckpointManager(tce.Checkpoint(v=tf.Variable(0)), run_of(directory, count), 1)
    return lambda: manager.rollback(directory / "ckpt-1")


def warm_start_of_a_list(directory, count):
    target = tce.Checkpoint(weights=[tf.Variable([1.0]) for _ in range(count)])
    path = target.write(directory / "a")
    return lambda: tce.warm_start(target, path)


def warm_start_with_a_name_for_each(directory, count):
    modules = {f"m{number}": tf.Module() for number in range(count)}
    for module in modules.values():
        module.w = tf.Variable([1.0])
    target = tce.Checkpoint(**modules)
    path, names = target.write(directory / "a"), list(modules)
    return lambda: tce.warm_start(target, path, rename={n: n for n in names[::2]}, skip=names[1::2])


def warm_start_of_a_dict(directory, count):
    target = {f"layer{number}/w": tf.Variable([1.0]) for number in range(count)}
    path = tce.Saver(target).save(None, directory / "a")
    return lambda: tce.warm_start(target, path)


def modules_by_name(count):
    return {f"m{number}": tce.Checkpoint(v=tf.Variable([1.0])) for number in range(count)}


def warm_start_of_a_dict_of_objects(directory, count):
    path = tce.Checkpoint(**(target := modules_by_name(count))).write(directory / "a")
    return lambda: tce.warm_start(target, path)


def warm_start_of_a_dict_of_scopes(directory, count):
    target = modules_by_name(count)
    path = tce.Saver({f"{name}/v": obj.v for name, obj in target.items()}).save(
        None, directory / "a"
    )
    return lambda: tce.warm_start(target, path)


def warm_start_of_many_vocabularies(directory, count):
    def make(word):
        inputs = [keras.Input([], dtype="int64") for _ in range(count // 10)]
        indices = [keras.layers.IntegerLookup(vocabulary=[word])(x) for x in inputs]
        return keras.Model(inputs, [keras.layers.Embedding(2, 1)(x) for x in indices])

    path, target = tce.Checkpoint(make(1)).write(directory / "a"), make(2)
    return lambda: tce.warm_start(target, path, resize=True)


class GrowthTest(util.TestCase):
    @util.parameterized.named_parameters(
        (make.__name__, make)
        for make in [
            verify,
            verify_all_damaged,
            backlog,
            rollback,
            warm_start_of_a_list,
            warm_start_with_a_name_for_each,
            warm_start_of_a_dict,
            warm_start_of_a_dict_of_objects,
            warm_start_of_a_dict_of_scopes,
            warm_start_of_many_vocabularies,
        ]
    )
    def test_ten_times_the_job(self, make):
        calls = []
        for count in (30, 300):
            profile = cProfile.Profile()
            profile.runcall(make(self.dir / str(count), count))
            calls.append(pstats.Stats(profile).total_calls)
        self.assertBetween(calls[1] / calls[0], 2, 13)

    def test_a_long_backlog_comes_in_order_and_damage_is_found_in_a_crowd(self):
        util.flip(util.data_file(run_of(self.dir, 150) / "ckpt-70"))
        with self.assertWarnsOnce("Passing over .*ckpt-70"):
            numbers = [int(p.rpartition("-")[2]) for p in tce.unevaluated(self.dir, timeout=0)]
        self.assertEqual(numbers, [n for n in range(1, 151) if n != 70])
        (problem,) = tce.verify(self.dir).problems
        self.assertStartsWith(problem, str(util.data_file(self.dir / "ckpt-70")))


class KerasFileMemoryTest(util.TestCase):
    def model(self):
        layers = [keras.layers.Dense(2048, name="large"), keras.layers.Dense(1, name="small")]
        return keras.Sequential([keras.Input([2048]), *layers])

    def test_only_the_weights_that_are_loaded_are_held(self):
        saved, live = self.model(), self.model()
        saved.save(self.dir / "stored.keras")
        with (
            zipfile.ZipFile(self.dir / "stored.keras") as source,
            zipfile.ZipFile(
                self.dir / "packed.keras", "w", zipfile.ZIP_DEFLATED, True, 1
            ) as packed,
        ):
            for name in source.namelist():
                packed.writestr(name, source.read(name))
        for name in ("stored.keras", "packed.keras"):
            live.weights[2].assign(np.zeros([2048, 1]))
            tracemalloc.start()
            tce.warm_start(live, self.dir / name, skip="large")
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            self.assertLess(peak, 5 << 20)  # The large kernel has 16 MiB.
            self.assertSameValues(live.weights[2:], saved.weights[2:])

    def test_a_small_file_that_claims_much_is_refused(self):
        with h5py.File(self.dir / "a.weights.h5", "w") as file:
            file.create_dataset("layers/dense/vars/0", [1 << 16] * 2, "f", chunks=(8, 8))[0, 0] = 1
        with zipfile.ZipFile(self.dir / "a.keras", "w", zipfile.ZIP_DEFLATED, True, 1) as archive:
            archive.writestr("model.weights.h5", bytes(65 << 20))
        for name in ("a.weights.h5", "a.keras"):
            with self.assertRaisesRegex(tce.errors.CorruptCheckpointError, "claims to hold"):
                tce.warm_start(self.model(), self.dir / name, resize=True)

    def test_a_file_in_another_file_system(self):
        saved, live = self.model(), self.model()
        for name in ("a.keras", "a.h5"):
            saved.save(self.dir / name)
            tf.io.gfile.copy(self.dir / name, f"ram://growth/{name}", overwrite=True)
            self.addCleanup(tf.io.gfile.remove, f"ram://growth/{name}")
            live.weights[2].assign(np.zeros([2048, 1]))
            tce.warm_start(live, f"ram://growth/{name}")
            self.assertSameValues(live.weights, saved.weights)


if __name__ == "__main__":
    tf.test.main()
