"""A long list is stored by columns, and comes back as it was."""

import collections
import random

import numpy as np
import tensorflow as tf

import tf_ckpt_ext as tce
from tests import util

Step = collections.namedtuple("Step", ["frame", "reward"])


def shown(value, seen):
    """All that tells two values apart, with which mutable parts are one object."""
    if isinstance(value, np.ndarray | list | dict | collections.deque):
        if id(value) in seen:
            return seen[id(value)]
        seen[id(value)] = len(seen)
    if isinstance(value, np.ndarray | np.generic):
        return type(value), value.dtype, value.shape, value.tobytes()
    if isinstance(value, list | tuple | dict | collections.deque):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return type(value), getattr(value, "maxlen", 0), [(k, shown(v, seen)) for k, v in items]
    return type(value), repr(value)


def random_fields(rng):
    made = []

    def maker(depth):
        parts = [maker(depth - 1) for _ in range(2)] if depth else []
        shape, dtype = rng.choice([(), (0,), (2,), (2, 3)]), rng.choice(["f4", ">i2", "?", "U1"])
        leaves = [
            lambda: made.append(np.full(shape, rng.randrange(9), dtype)) or made[-1],
            lambda: made.append(np.full(2, rng.random())) or made[-1],
            lambda: rng.choice(made or [None]),
            lambda: rng.choice([None, True, 1, 0.5, float("nan"), "a", 2**70, b"b"]),
            lambda: np.float32(rng.random()),
            lambda: rng.randrange(9),
        ]
        containers = [
            lambda: (parts[0](), parts[1]()),
            lambda: Step(parts[0](), parts[1]()),
            lambda: {"a": parts[0](), "b": parts[1]()},
            lambda: made.append({"a": parts[0]()}) or made[-1],
            lambda: [parts[0]()],
            lambda: rng.choice(parts)(),
        ]
        return rng.choice(containers if depth else leaves)

    make = maker(rng.randrange(3))
    rows = [make() for _ in range(rng.choice([64, 200]))]
    ends = {name: rng.choice(made or [None]) for name in "az"}
    return {**ends, "rows": collections.deque(rows, 300) if rng.random() < 0.5 else rows}


class ColumnsTest(util.TestCase):
    def test_random_buffers(self):
        for seed in util.table(range(250), fast_step=5):
            fields, live = random_fields(random.Random(seed)), tce.State()
            tce.Checkpoint(s=live).read(tce.Checkpoint(s=tce.State(**fields)).write(self.prefix))
            restored = {name: getattr(live, name) for name in fields}
            self.assertTrue(shown(restored, {}) == shown(fields, {}), seed)

    def test_a_replay_buffer_is_a_few_tensors_and_is_restored_in_place(self):
        def make(value):
            frames = [np.full(3, value + n) for n in range(501)]
            rows = [(frames[n], n, np.float32(n), frames[n + 1], False) for n in range(500)]
            return tce.State(buffer=collections.deque(rows, 500), frame=frames[-1])

        path, live = tce.Checkpoint(s=make(1)).write(self.prefix), make(0)
        self.assertLess(len(util.keys(path)), 7)
        buffer, frame = live.buffer, live.frame
        with self.assertSilent():
            tce.Checkpoint(s=live).read(path)
        self.assertEqual([buffer[7][0][0], frame[0], buffer[-1][3] is frame], [8, 501, True])

    def test_what_cannot_be_saved(self):
        rows = [{"next": None} for _ in range(99)]
        rows[5]["next"] = object()
        checkpoint = tce.Checkpoint(s=tce.State(rows=rows))
        self.assertRaisesRegex(
            ValueError, r"rows\[.* is a builtins.object", checkpoint.write, self.prefix
        )
        rows[5]["next"] = rows
        self.assertRaisesRegex(ValueError, "rows contains itself", checkpoint.write, self.prefix)


def lineage(count, make=dict):
    nodes = [make(parent=None, number=0)]
    for number in range(1, count):
        nodes.append(make(parent=nodes[-1], number=number))
    return nodes


class LinkedEntriesTest(util.TestCase):
    def restored(self, saved, live):
        path = tce.Checkpoint(state=tce.State(value=saved)).write(self.prefix)
        tce.Checkpoint(state=(state := tce.State(value=live))).read(path)
        return state.value

    @util.parameterized.parameters(0, 10, 3000)
    def test_a_long_lineage(self, live_count):
        for kind in (list, lambda nodes: dict(enumerate(nodes))):
            live = kind(lineage(live_count)) if live_count else None
            nodes = self.restored(kind(lineage(3000)), live)
            self.assertTrue(all(nodes[n]["parent"] is nodes[n - 1] for n in range(1, 3000)))
            self.assertEqual([nodes[n]["number"] for n in range(3000)], list(range(3000)))

    def test_a_lineage_that_the_program_holds_by_its_end(self):
        nodes, end = dict(enumerate(lineage(3000))), lineage(3000)[-1]
        found = self.restored({"nodes": nodes, "end": nodes[2999]}, {"end": end})
        self.assertIs(found["nodes"][2999], end)

    def test_lists_that_are_shared_at_each_level(self):
        for width, wrap in [(2, lambda inner: inner), (64, lambda inner: {"inner": inner})]:
            value = [1]
            for _ in range(30):
                value = [wrap(value)] * width
            found = self.restored(value, None)
            self.assertTrue(len(found) == width and found[0] is found[-1])

    def test_past_the_stated_depth_the_save_is_refused(self):
        parent = {"children": []}
        parent["children"] += [{"parent": parent} for _ in range(100)]
        for value in (lineage(3000)[-1], parent):
            with self.assertRaisesRegex(tce.errors.CheckpointError, "more than 100 deep"):
                self.restored(value, None)


if __name__ == "__main__":
    tf.test.main()
