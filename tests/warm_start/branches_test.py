"""Layers of one shape on parallel branches are told apart, or refused."""

import json
import random
import re

import numpy as np
import tensorflow as tf
import tf_keras

import tf_ckpt_ext as tce
from tests import util

keras, L = tf.keras, tf.keras.layers
Mismatch = tce.errors.MismatchError
X = list(np.random.default_rng(0).normal(size=[2, 4, 3]).astype("float32"))
FORMATS = ["ours", "stock", ".weights.h5", ".keras", ".h5"]


def randomized(model):
    rng = np.random.default_rng(5)
    model.set_weights([rng.uniform(0.1, 1, w.shape) - w.ndim // 2 / 2 for w in model.get_weights()])
    return model


def write(model, prefix, how):
    if how in ("ours", "stock"):
        return (tce if how == "ours" else tf.train).Checkpoint(model=model).write(prefix)
    (model.save_weights if "weights" in how else model.save)(prefix + how)
    return prefix + how


def towers(package=keras, *, longer=False):
    a, b = package.Input([3]), package.Input([3])
    left, right = package.layers.Dense(4, "tanh")(a), package.layers.Dense(4, "tanh")(b)
    right = package.layers.Dropout(0.1)(right) if longer else right
    joined = package.layers.Concatenate()([left, right])
    return package.Model([a, b], package.layers.Dense(1)(joined))


def random_model(seed, edits=None):
    """With `edits`, a seed too, the same function with other weightless layers."""
    rng, editor = random.Random(seed), random.Random(edits)
    tensors = [keras.Input([3]), keras.Input([3])]
    inputs, unused, dense = list(tensors), {0, 1}, []

    def take():
        place = rng.choice(sorted(unused) if unused and rng.random() < 0.5 else range(len(tensors)))
        unused.discard(place)
        tensor = tensors[place]
        while edits is not None and editor.random() < 0.25:
            tensor = editor.choice([L.Dropout(0.1), L.Identity(), lambda x: x * 1.0])(tensor)
        return tensor

    for _ in range(rng.randint(3, 8)):
        kind = rng.choice(["new"] * 5 + ["shared", "norm", "Add", "Subtract"])
        if kind in ("Add", "Subtract"):
            tensor = getattr(L, kind)()([take(), take()])
        elif kind == "norm":
            tensor = L.LayerNormalization()(take())
        else:
            dense.append(rng.choice(dense) if dense and kind == "shared" else L.Dense(3, "tanh"))
            tensor = dense[-1](take())
        unused.add(len(tensors))
        tensors.append(tensor)
    ends = [tensors[place] for place in sorted(unused)]
    end = rng.choice([L.Add, L.Concatenate])()(ends) if len(ends) > 1 else ends[0]
    return keras.Model(inputs, L.Dense(2)(end))


class BranchesTest(util.TestCase):
    def load_by_the_guess(self, live, path):
        before = live.get_weights()
        with self.assertRaisesRegex(Mismatch, "check this guess") as caught:
            tce.warm_start(live, path)
        self.assertAllClose(before, live.get_weights())
        rename = json.loads(re.search(r"rename=(\{.*\})", str(caught.exception))[1])
        tce.warm_start(live, path, rename=rename)

    @util.parameterized.product(how=FORMATS, was_longer=[False, True])
    def test_a_dropout_on_one_branch(self, how, was_longer):
        saved = randomized(towers(longer=was_longer))
        path, same, live = (
            write(saved, self.prefix, how),
            *(towers(longer=longer) for longer in (was_longer, not was_longer)),
        )
        with self.assertSilent():
            tce.warm_start(same, path)
        if how == "ours":
            tce.warm_start(live, path)
        else:
            self.load_by_the_guess(live, path)
        self.assertAllClose([same(X), live(X)], [saved(X)] * 2)

    @util.parameterized.parameters("stock", ".weights.h5", ".h5")
    def test_a_port_from_keras_2(self, how):
        saved = randomized(towers(tf_keras, longer=True))
        path, same, live = write(saved, self.prefix, how), towers(longer=True), towers()
        tce.warm_start(same, path)
        self.assertAllClose(same(X), saved(X), atol=1e-5)
        self.assertRaisesRegex(Mismatch, "check this guess", tce.warm_start, live, path)

    @util.parameterized.parameters(FORMATS)
    def test_random_graphs_give_the_same_outputs_or_are_refused(self, how):
        seeds, loaded = util.table(range(20), fast_step=5), 0
        for seed in seeds:
            with self.subTest(seed=seed):
                saved = randomized(random_model(seed, edits=seed if seed % 2 else None))
                path = write(saved, f"{self.prefix}{seed}", how)
                same = random_model(seed, edits=seed if seed % 2 else None)
                tce.warm_start(same, path)
                self.assertAllClose(same(X), saved(X))
                live = random_model(seed, edits=seed + 1000)
                try:
                    tce.warm_start(live, path)
                except Mismatch as error:
                    self.assertIn("rename=", str(error))
                else:
                    loaded += 1
                    self.assertAllClose(live(X), saved(X))
        if how == "ours":  # Only it says how the layers are connected.
            self.assertGreater(loaded, 0.9 * len(seeds))

    @util.parameterized.parameters(FORMATS)
    def test_layers_of_different_kinds_never_pair(self, how):
        saved, live = (
            keras.Sequential([keras.Input([4, 4, 3]), kind(3, 2)])
            for kind in (L.Conv2D, L.Conv2DTranspose)
        )
        path = write(saved, self.prefix, how)
        self.assertRaisesRegex(Mismatch, "kernel has no value", tce.warm_start, live, path)


if __name__ == "__main__":
    tf.test.main()
