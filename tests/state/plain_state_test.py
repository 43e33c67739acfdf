"""State, and the warnings about state that is not saved."""

import collections
import copy
import random

import numpy as np
import tensorflow as tf

import tf_ckpt_ext as tce
from tests import util

LEAVES = [
    *(None, True, 0, -(7**9000), 1.5, -0.0, float("nan"), float("-inf"), 1j, "é\ud800", b"\0\xff"),
    *(np.float16(1.5), np.int8(-3), np.bool_(True), np.str_("a"), np.datetime64("2020-01-02")),
    *(np.zeros([0, 3]), np.eye(2, dtype=np.float32).T, np.array(3), np.array(["ab", "c"])),
    *(np.arange(3, dtype=">i4"), np.ones(2, [("a", "i4"), ("b", "f8")]), np.array([True])),
    np.ones(2, tf.bfloat16.as_numpy_dtype),
]


def nested(rng, depth=0):
    kind = (
        rng.choice([list, tuple, dict, set, collections.deque, None, None]) if depth < 3 else None
    )
    if kind is None:
        return rng.choice(LEAVES)
    keys = rng.sample([1, "1", (2, b"x"), None, 2.5, frozenset([1])], rng.randrange(4))
    if kind is dict:
        return {key: nested(rng, depth + 1) for key in keys}
    items = keys if kind is set else [nested(rng, depth + 1) for _ in keys]
    return kind(items, rng.choice([None, 5])) if kind is collections.deque else kind(items)


def exactly(value):
    if isinstance(value, np.ndarray | np.generic):
        return type(value), value.dtype, value.shape, value.tobytes()
    if isinstance(value, dict):
        return dict, exactly(list(value.items()))
    if isinstance(value, list | tuple | collections.deque):
        return type(value), getattr(value, "maxlen", None), list(map(exactly, value))
    return type(value), repr(value) if isinstance(value, float) else value


class StateTest(util.TestCase):
    @util.parameterized.parameters("ours", "stock", "saver", "layer")
    def test_values_come_back_with_their_types(self, how):
        rng = random.Random(0)
        saved = tce.State(leaves=list(LEAVES), **{f"f{n}": nested(rng) for n in range(60)})
        live = tce.State(leaves=None)
        if how == "saver":
            tce.Saver({"s": live}).restore(None, tce.Saver({"s": saved}).save(None, self.prefix))
        else:
            owners = [tf.keras.layers.Layer() if how == "layer" else tf.Module() for _ in "ab"]
            owners[0].state, owners[1].state = saved, live
            cls = tf.train.Checkpoint if how == "stock" else tce.Checkpoint
            cls(o=owners[1]).read(cls(o=owners[0]).write(self.prefix)).assert_consumed()
        for name in ["leaves", *(f"f{n}" for n in range(60))]:
            self.assertTrue(exactly(getattr(live, name)) == exactly(getattr(saved, name)), name)

    def test_generators_and_containers_are_restored_in_place(self):
        generators = [random.Random(1), np.random.default_rng(1), np.random.RandomState(1)]
        generators.append(np.random.Generator(np.random.MT19937(1)))
        buffer = collections.deque([1], 3)
        state = tce.State(first=generators[0], more={"all": generators[1:]}, buffer=buffer)
        generators[0].gauss(0, 1), generators[2].normal()
        path = tce.Checkpoint(s=state).write(self.prefix)
        expected = [generator.random() for generator in generators]
        buffer.append(2)
        tce.Checkpoint(s=state).read(path)
        self.assertEqual([generator.random() for generator in generators], expected)
        self.assertEqual(list(buffer), [1])

    def test_arrays_are_tensors_and_a_background_save_takes_a_copy(self):
        state = tce.State(array=np.ones([100, 50], np.float32), items=[1])
        checkpoint = tce.Checkpoint(s=state)
        with util.writes_held():
            path = checkpoint.save(self.prefix, tf.train.CheckpointOptions(enable_async=True))
            state.array[:] = 0
            state.items.append(2)
        checkpoint.restore(path)
        state.array += copy.deepcopy(state).array
        self.assertEqual((state.array.sum(), state.items), (10_000, [1]))
        self.assertIn([100, 50], [shape for _, shape in tf.train.list_variables(path)])

    def test_anything_else_is_an_error_with_its_path(self):
        loop = []
        loop.append(loop)
        for value, pattern in [
            ({"k": [0, object()]}, r"Cannot save s: x\['k'\]\[1\] is a builtins.object"),
            (np.array([None]), "array of Python objects"),
            (collections.Counter(), "Counter"),
            (loop, "contains itself"),
        ]:
            with self.assertRaisesRegex(tce.errors.CheckpointError, pattern):
                tce.Checkpoint(s=tce.State(x=value)).write(self.prefix)
        self.assertEmpty(self.names())

    def test_a_field_that_the_file_lacks(self):
        path = tce.Checkpoint(s=tce.State(a=1), v=tf.Variable(1)).write(self.prefix)
        live = tce.Checkpoint(s=tce.State(a=0, new=5), v=tf.Variable(0))
        with self.assertRaisesRegex(tce.errors.MismatchError, "new of the State s"):
            live.read(path, strict=True)
        self.assertEqual((live.s.a, int(live.v)), (0, 0))
        live.read(path)
        self.assertEqual((live.s.a, live.s.new), (1, 5))


class OmissionsTest(util.TestCase):
    @util.parameterized.parameters(
        (lambda: {"step": 3, "rng": random.Random()}, "^x holds nothing.*tce.State"),
        (lambda: [tf.keras.callbacks.EarlyStopping()], "^x holds nothing.*tce.fit"),
        (lambda: {"v": tf.Variable(1), "rng": random.Random()}, "^x/rng is a random generator"),
    )
    def test_an_argument(self, make, pattern):
        checkpoint = tce.Checkpoint(x=make())
        with self.assertWarnsOnce(pattern):
            checkpoint.save(self.prefix), checkpoint.save(self.prefix)

    @util.parameterized.parameters(tf.Module, tf.keras.layers.Layer)
    def test_inside_a_module(self, cls):
        module = cls()
        module.config, module.sizes, module.state = (
            {"rate": 0.1},
            [1, 2],
            tce.State(r=random.Random()),
        )
        checkpoint = tce.Checkpoint(m=module)
        with self.assertSilent():
            checkpoint.write(self.prefix)
        for name, value in [
            ("rng", np.random.default_rng()),
            ("hooks", [tf.keras.callbacks.History()]),
        ]:
            setattr(module, name, value)
            with self.assertWarnsOnce(f"^m/{name}.* is not saved"):
                checkpoint.write(self.prefix), checkpoint.write(self.prefix)

    @util.parameterized.parameters(False, True)
    def test_moving_averages(self, has_averages):
        def make():
            module = tf.Module()
            module.weights = [tf.Variable(1.0), tf.Variable(2.0)]
            module.ema = tf.train.ExponentialMovingAverage(0.5)
            return module

        def train(module):
            module.weights[0].assign_add(1.0)
            module.ema.apply(list(module.weights))
            return [float(module.ema.average(weight)) for weight in module.weights]

        saved, live = make(), make()
        train(saved), train(saved)
        if has_averages:
            train(live)
        with self.assertSilent():
            path = tce.Checkpoint(m=saved).write(self.prefix)
            tce.Checkpoint(m=live).read(path, strict=True).assert_consumed()
        self.assertEqual([train(live), train(saved)], [[3.25, 2]] * 2)
        with self.assertWarnsOnce("averages that are not saved"):
            tce.Checkpoint(ema=saved.ema).write(self.prefix)


if __name__ == "__main__":
    tf.test.main()
