"""What is loaded computes what was saved: no weight is left out, moved or left unmerged."""

import tracemalloc

import numpy as np
import tensorflow as tf

import tf_ckpt_ext as tce
from tests import util
from tests.warm_start.branches_test import FORMATS, randomized, write
from tests.warm_start.old_models import inputs
from tests.warm_start.warm_start_test import classifier, sequence

keras, L = tf.keras, tf.keras.layers
Mismatch = tce.errors.MismatchError
X = inputs([3])


class Holder(L.Layer):
    def __init__(self, attribute, **options):
        super().__init__(**options)
        self.attribute = attribute

    def build(self, shape):
        held = L.Dense(3) if self.attribute == "root" else self.add_weight([3], name=self.attribute)
        setattr(self, self.attribute, held)

    def call(self, x):
        held = getattr(self, self.attribute)
        return held(x) if self.attribute == "root" else x + held


class CompletenessTest(util.TestCase):
    @util.parameterized.parameters("ours", "stock", ".weights.h5")
    def test_names_do_not_decide_what_is_a_weight(self, how):
        def make():
            model = sequence(*map(Holder, ["state", "states", "count", "total", "root"]))
            return model(X) is None or model

        saved, live = randomized(make()), make()
        report = tce.warm_start(live, write(saved, self.prefix, how))
        self.assertSameValues(saved.weights, live.weights)
        self.assertLen(report.loaded, 6)

    def test_metrics_and_recurrent_states_are_not_weights(self):
        def make():
            model = keras.Sequential([keras.Input([3, 2], batch_size=2), L.GRU(2, stateful=True)])
            model.tracker = keras.metrics.Mean()
            return model

        saved, live = make(), make()
        saved.tracker(saved(inputs([3, 2])))
        report = tce.warm_start(live, write(saved, self.prefix, "ours"))
        self.assertEqual((len(report.loaded), report.unused), (3, []))
        self.assertFalse(np.any(live.layers[0].states[0]) or live.tracker.result())

    def test_objects_in_place_of_names(self):
        saved, live = randomized(classifier()), classifier(5)
        path, (body, _, head) = write(saved, self.prefix, "ours"), live.layers
        self.assertLen(tce.warm_start(live.layers, path, skip=head).skipped, 2)
        self.assertSameValues(saved.weights[:6], live.weights[:6])
        other = sequence(L.Dense(3, name="other"))
        report = tce.warm_start(
            other, path, rename={"body": other.layers[0]}, skip=other.weights[1:]
        )
        self.assertEqual([list(report.loaded), report.skipped], [["other/kernel"], ["other/bias"]])
        self.assertRaisesRegex(Mismatch, "matches none", tce.warm_start, other, path, skip=[head])
        for wrong in ({"source": body}, {"rename": {body: "body"}}):
            self.assertRaisesRegex(
                TypeError, "names in the file", tce.warm_start, live, path, **wrong
            )

    def test_slim_scopes(self):
        shapes = {
            "dw/depthwise_weights": [3, 3, 2, 1],
            "dw/pointwise_weights": [1, 1, 2, 4],
            "alone/depthwise_weights": [3, 3, 2, 1],
            **{f"bn/{name}": [2] for name in ("beta", "moving_mean", "moving_variance")},
        }
        stored = {name: tf.Variable(tf.fill(shape, 7.0)) for name, shape in shapes.items()}
        path = tf.compat.v1.train.Saver(stored).save(None, self.prefix)
        layers = {
            "dw": L.SeparableConv2D(4, 3, use_bias=False),
            "alone": L.DepthwiseConv2D(3, use_bias=False),
            "bn": L.BatchNormalization(scale=False),
        }
        scaled = L.BatchNormalization()
        for layer in (*layers.values(), scaled):
            layer.build([1, 4, 4, 2])
        self.assertRaisesRegex(Mismatch, "scale=False", tce.warm_start, {"bn": scaled}, path)
        self.assertEmpty(tce.warm_start(layers, path).unused)
        for layer in layers.values():
            self.assertTrue(all(np.all(weight == 7) for weight in layer.get_weights()))


class LoraTest(util.TestCase):
    def make(self, **lora):
        layers = [
            L.Embedding(5, 4),
            L.Conv1D(4, 2),
            L.EinsumDense("abc,cd->abd", [2, 3]),
            L.Dense(2),
        ]
        model = sequence(*layers)
        for layer in layers * bool(lora):
            layer.enable_lora(**lora)
        return randomized(model) if lora else model

    @util.parameterized.parameters("ours", ".weights.h5", ".h5")
    def test_adapters_are_merged(self, how):
        tuned, plain = self.make(rank=2, lora_alpha=6), self.make()
        path = write(tuned, self.prefix, how)
        with self.assertSilent():
            report = tce.warm_start(plain, path)
        self.assertAllClose(plain(X), tuned(X), rtol=1e-5)
        self.assertEqual(
            (report.unused, str(report).count("merged")), ([], 4 * (how != ".weights.h5"))
        )

    def test_a_file_without_the_scale(self):
        tuned, live = self.make(rank=2, lora_alpha=6), self.make()
        path = write(tuned, self.prefix, "stock")
        self.assertRaisesRegex(Mismatch, "lora_alpha.*Call enable_lora", tce.warm_start, live, path)
        for layer in live.layers:
            layer.enable_lora(2, lora_alpha=6)
        tce.warm_start(live, path)
        self.assertAllClose(live(X), tuned(X), rtol=1e-5)

    def test_a_model_with_adapters_gets_them_as_they_are(self):
        tuned, live = self.make(rank=2), self.make()
        for layer in live.layers:
            layer.enable_lora(2)
        tce.warm_start(live, write(tuned, self.prefix, "ours"))
        self.assertSameValues(tuned.weights, live.weights)


class ResizeTest(util.TestCase):
    @util.parameterized.product(kind=[L.LSTM, L.GRU], units=[2, 7], how=["ours", ".keras"])
    def test_gate_by_gate(self, kind, units, how):
        saved, live = (keras.Sequential([keras.Input([2, 3]), kind(n)]) for n in (4, units))
        path, kept = write(randomized(saved), self.prefix, how), min(4, units)
        with self.assertSilent():
            self.assertIn("gate by gate", str(tce.warm_start(live, path, resize=True)))
        for old, new in zip(saved.get_weights(), live.get_weights(), strict=True):
            rows = min(len(old), len(new)) if old.ndim > 1 else 1
            old, new = (
                w.reshape(-1, 4 if kind is L.LSTM else 3, n) for w, n in [(old, 4), (new, units)]
            )
            self.assertAllEqual(old[:rows, :, :kept], new[:rows, :, :kept])

    def test_rows_that_change_their_meaning(self):
        def flat(n):
            layers = [L.Conv2D(n, 2), L.Flatten(), L.Dropout(0.1), L.Dense(2)]
            return keras.Sequential([keras.Input([3, 3, 1]), *layers])

        def both_ways(n):
            return keras.Sequential([keras.Input([3, 1]), L.Bidirectional(L.GRU(n)), L.Dense(2)])

        def joined(first, last=2):
            x = keras.Input([3])
            ends = [L.Dense(first, name="a")(x), L.Dense(last, name="b")(x)]
            return keras.Model(x, L.Dense(2)(L.Concatenate()(ends)))

        for make in (flat, both_ways, joined):
            path, live = write(make(2), self.prefix, "ours"), make(3)
            for resize in (False, True):
                with self.assertRaisesRegex(Mismatch, r"change their meaning\. Pass skip="):
                    tce.warm_start(live, path, resize=resize)
        with self.assertSilent():
            tce.warm_start(joined(2, 3), path, resize=True)
            wider = keras.Sequential([keras.Input([3, 3, 1]), *flat(2).layers[:-1], L.Dense(5)])
            tce.warm_start(wider, write(flat(2), self.prefix, "ours"), resize=True)


class AverageTest(util.TestCase):
    def make(self, value, dtype="float32", size=3):
        layer = L.Dense(size, dtype=dtype)
        model = keras.Sequential([keras.Input([size]), layer, L.Normalization(axis=None)])
        model.set_weights([np.full(weight.shape, value) for weight in model.get_weights()])
        return model

    def test_floats_are_averaged_and_the_rest_is_the_last(self):
        paths = [write(self.make(n * n), f"{self.prefix}{n}", how) for n, how in enumerate(FORMATS)]
        live = self.make(0)
        self.assertIn("the mean of 5 files", str(tce.warm_start(live, paths)))
        self.assertEqual([np.unique(w).tolist() for w in live.get_weights()], [[6]] * 4 + [[16]])

    def test_half_precision_does_not_overflow(self):
        path, live = (
            write(self.make(60000, "float16"), self.prefix, "ours"),
            self.make(0, "float16"),
        )
        tce.warm_start(live, (path,) * 7)
        self.assertAllEqual(live.weights[1], [60000] * 3)

    def test_all_or_nothing(self):
        good, live = write(self.make(1), self.prefix, "ours"), self.make(0)
        other = write(self.make(1, size=4), f"{self.prefix}-other", "ours")
        util.flip(util.data_file(damaged := write(self.make(1), f"{self.prefix}-damaged", "ours")))
        for bad in (other, damaged, f"{self.prefix}-missing"):
            for paths in ([good, bad, good], [good, bad]):
                self.assertRaisesRegex(tce.errors.CheckpointError, bad, tce.warm_start, live, paths)
        self.assertRaisesRegex(ValueError, "empty", tce.warm_start, live, [])
        self.assertFalse(any(map(np.any, live.get_weights())))

    def test_no_file_is_held_after_its_turn(self):
        live = self.make(1, size=500)
        path, peaks = write(live, self.prefix, ".weights.h5"), []
        for count in (3, 20):
            tracemalloc.start()
            tce.warm_start(live, [path] * count)
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()
        self.assertLess(peaks[1], 1.2 * peaks[0])


if __name__ == "__main__":
    tf.test.main()
