"""State, and the warnings about state that is not saved."""

import collections
import copy
import enum
import random
import sys

import numpy as np
import tensorflow as tf

import tf_ckpt_ext as tce
from tests import util

Point = collections.namedtuple("Point", "x y")
Phase = enum.Enum("Phase", "WARM COOL")
Mode = enum.IntFlag("Mode", "READ WRITE")
MAPPINGS = [
    dict,
    collections.OrderedDict,
    collections.Counter,
    lambda d: collections.defaultdict(list, d),
]
LEAVES = [
    *(Phase.COOL, Mode.READ | Mode.WRITE, Mode(0), np.str_(""), np.bytes_(b""), np.array([""])),
    *(None, True, 0, -(7**9000), 1.5, -0.0, float("nan"), float("-inf"), 1j, "é\ud800", b"\0\xff"),
    *(np.float16(1.5), np.int8(-3), np.bool_(True), np.str_("a"), np.datetime64("2020-01-02")),
    *(np.zeros([0, 3]), np.eye(2, dtype=np.float32).T, np.array(3), np.array(["ab", "c"])),
    *(np.arange(3, dtype=">i4"), np.ones(2, [("a", "i4"), ("b", "f8")]), np.array([True])),
    np.ones(2, tf.bfloat16.as_numpy_dtype),
]


def nested(rng, made, depth=0):
    """A random value. Some of its parts are ones that were `made` before."""
    kinds = [list, tuple, Point, set, collections.deque, *MAPPINGS, "again", *[None] * 3]
    kind = rng.choice(kinds) if depth < 3 else None
    keys = rng.sample([1, "1", (2, b"x"), None, 2.5, frozenset([1]), Phase.WARM], rng.randrange(4))
    if kind == "again" and made:
        return rng.choice(made)
    if kind in (None, "again"):
        value = copy.deepcopy(rng.choice(LEAVES))
    elif kind in MAPPINGS:
        value = kind({key: nested(rng, made, depth + 1) for key in keys})
    elif kind is Point:
        value = Point(nested(rng, made, depth + 1), 0)
    else:
        items = keys if kind is set else [nested(rng, made, depth + 1) for _ in keys]
        value = kind(items, rng.choice([None, 5])) if kind is collections.deque else kind(items)
    made.append(value)
    return value


def random_state(seed):
    rng, made = random.Random(seed), []
    return tce.State(**{f"f{n}": nested(rng, made) for n in range(60)}), made


def exactly(value, seen):
    """Equal only for values of equal types, in which the same parts are one object."""
    if isinstance(value, list | dict | set | collections.deque | np.ndarray):
        if id(value) in seen:
            return seen[id(value)]
        seen[id(value)] = len(seen)
    if isinstance(value, np.ndarray | np.generic):
        return type(value), value.dtype, value.shape, value.tobytes()
    if isinstance(value, dict):
        items = [(exactly(key, seen), exactly(item, seen)) for key, item in value.items()]
        return type(value), getattr(value, "default_factory", None), items
    if isinstance(value, list | tuple | collections.deque):
        return type(value), getattr(value, "maxlen", None), [exactly(x, seen) for x in value]
    return type(value), repr(value) if isinstance(value, float) else value


def content(state):
    return exactly(sorted(item for item in vars(state).items() if item[0][0] != "_"), {})


class StateTest(util.TestCase):
    @util.parameterized.parameters("ours", "stock", "saver", "layer")
    def test_values_come_back_with_their_types(self, how):
        saved, live = random_state(0)[0], tce.State(leaves=None)
        saved.leaves = list(LEAVES)
        if how == "saver":
            tce.Saver({"s": live}).restore(None, tce.Saver({"s": saved}).save(None, self.prefix))
        else:
            owners = [tf.keras.layers.Layer() if how == "layer" else tf.Module() for _ in "ab"]
            owners[0].state, owners[1].state = saved, live
            cls = tf.train.Checkpoint if how == "stock" else tce.Checkpoint
            cls(o=owners[1]).read(cls(o=owners[0]).write(self.prefix)).assert_consumed()
        self.assertTrue(content(live) == content(saved))

    def restore(self, saved, live, **options):
        tce.Checkpoint(s=live).read(tce.Checkpoint(s=saved).write(self.prefix), **options)

    @util.parameterized.parameters(range(5))
    def test_a_program_that_holds_every_part_sees_the_saved_values(self, seed):
        (saved, parts), (live, held) = random_state(seed), random_state(seed)
        for part in parts:
            if isinstance(part, np.ndarray):
                part[...] = np.zeros_like(part)
            elif type(part) in (list, set):
                (part.append if type(part) is list else part.add)(seed)
            elif isinstance(part, dict):
                part["new"] = []
        with self.assertSilent():
            self.restore(saved, live, strict=True)
        self.assertTrue(content(live) == content(saved))
        self.assertTrue(exactly(held, {}) == exactly(parts, {}))

    @util.parameterized.parameters(range(5))
    def test_whatever_was_there_before(self, seed):
        (saved, _), (live, _) = random_state(seed), random_state(seed + 10)
        with self.warnings() as warnings:
            self.restore(saved, live)
        self.assertTrue(content(live) == content(saved) or "maxlen" in str(warnings))

    def test_a_value_that_cannot_be_restored_in_place_is_named_if_it_is_held(self):
        saved = tce.State(a={"k": np.ones(3)}, b=None, frames=[np.ones(1), np.ones(1)])
        with self.assertSilent():
            self.restore(saved, tce.State(a={"k": np.zeros(2)}, b=[], frames=[np.zeros(1)] * 2))
        blank, items, data = np.zeros(1), [], np.zeros([2, 3])
        live = tce.State(a={"k": data[0]}, b=items, frames=[blank] * 2)
        with self.assertWarnsOnce(r"a\['k'\], b could not be restored in place"):
            self.restore(saved, live)
        self.assertTrue(content(live) == content(saved))
        self.assertEqual((blank.sum(), data.sum()), (0, 0))

    def test_a_deque_with_another_maxlen(self):
        saved, buffer = tce.State(d=collections.deque([1, 2, 3], 3)), collections.deque(maxlen=2)
        with self.assertRaisesRegex(tce.errors.MismatchError, "d had maxlen=3, and has 2"):
            self.restore(saved, tce.State(d=buffer), strict=True)
        self.assertEmpty(buffer)
        with self.assertWarnsOnce("newest items"):
            self.restore(saved, tce.State(d=buffer))
        self.assertEqual(list(buffer), [2, 3])

    def test_a_defaultdict_keeps_the_programs_function(self):
        def make():
            return tce.State(q=collections.defaultdict(lambda: collections.defaultdict(lambda: 7)))

        saved, live = make(), make()
        saved.q["a"]["b"] += 1
        self.restore(saved, live)
        self.assertEqual([live.q["a"]["b"], live.q["a"]["c"], live.q["z"]["z"]], [8, 7, 7])
        with self.assertRaisesRegex(tce.errors.MismatchError, "q held a defaultdict"):
            self.restore(saved, tce.State(q=None))

    def test_no_class_is_imported(self):
        text, live = tce.State(p=Point(1, 2), e=Phase.COOL).serialize(), tce.State()
        live.deserialize(text.replace(Point.__module__, "this"))
        self.assertEqual((type(live.p), live.e, "this" in sys.modules), (Point, Phase.COOL, False))
        for old, new in [("Point", "Gone"), ('"y"', '"z"'), ("COOL", "HOT")]:
            with self.assertRaisesRegex(tce.errors.MismatchError, new.strip('"')):
                live.deserialize(text.replace(old, new))

    @util.parameterized.parameters(lambda x: {"k": x}, lambda x: [x], lambda x: Point(x, 0))
    def test_the_deepest_value_that_saves_restores(self, wrap):
        saved, live = tce.State(v=0), tce.State(v=0)
        for _ in range(100):
            saved.v, live.v = wrap(saved.v), wrap(live.v)
        self.restore(saved, live)
        self.assertEqual(live.v, saved.v)
        saved.v = wrap(saved.v)
        self.assertRaisesRegex(
            tce.errors.CheckpointError, "more than 100 deep", self.restore, saved, live
        )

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
            (collections.ChainMap(), "ChainMap"),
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
        (lambda: {"step": 3, "rng": random.Random()}, "^x holds plain values.*tce.State"),
        (lambda: [tf.keras.callbacks.EarlyStopping()], "^x holds plain values.*tce.fit"),
        (lambda: {"v": tf.Variable(1), "rng": np.random.PCG64()}, "^x/rng is a random generator"),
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
            ("rng", np.random.PCG64()),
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


class ReboundTest(util.TestCase):
    def program(self, stops):
        """Walks through files and positions, and goes back to the first of each."""
        for stop in stops:
            start, names = np.ones(2), ["a", "b", "c"]
            state = tce.State(step=0, position=start, left=names, seen=[])
            manager = tce.CheckpointManager(tce.Checkpoint(state=state), self.dir / str(stops), 1)
            manager.restore_or_initialize()
            resumed_at = state.step
            while state.step < stop:
                state.step += 1
                state.position = start if state.step % 4 == 0 else state.position * 2
                state.left = state.left[1:] or names
                state.seen.append((state.position[0], state.left[0]))
                manager.save()
        return resumed_at, state.seen

    def test_what_a_field_began_with_is_left_alone(self):
        with self.assertSilent():
            expected = self.program([12])[1]
            for stops in ([2, 12], [4, 5, 12], [1, 3, 7, 12]):
                self.assertEqual(self.program(stops), (stops[-2], expected))

    def test_in_one_process(self):
        first, second = [1], [2]
        checkpoint = tce.Checkpoint(state=(state := tce.State(items=None)))
        state.items = first
        early = checkpoint.write(self.prefix)
        state.items = second
        late = checkpoint.write(self.prefix + "2")
        first.append(0), second.append(0)
        with self.assertSilent():
            checkpoint.read(late)
            self.assertEqual([state.items, first, second], [[2], [1, 0], [2, 0]])
            checkpoint.read(early)
        self.assertIs(state.items, first)
        self.assertEqual(first, [1])

    def test_a_field_that_the_set_up_rebinds_is_named(self):
        def make(buffer):
            state = tce.State(buffer=[])
            state.buffer = buffer
            return tce.Checkpoint(state=state)

        path, held = make([1]).write(self.prefix), []
        with self.assertWarnsOnce("buffer could not be restored in place"):
            make(held).read(path)

    def test_a_new_defaultdict_keeps_the_programs_function(self):
        old, new = (tce.State(counts=collections.defaultdict(lambda: 7)) for _ in range(2))
        old.counts = collections.defaultdict(lambda: 7, a=1)
        tce.Checkpoint(state=new).read(tce.Checkpoint(state=old).write(self.prefix))
        self.assertEqual([new.counts["a"], new.counts["b"]], [1, 7])


if __name__ == "__main__":
    tf.test.main()
