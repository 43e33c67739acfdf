"""warm_start loads weights into changed models, and never guesses."""

from unittest import mock

import numpy as np
import tensorflow as tf

import tf_ckpt_ext as tce
from tests import util
from tests.restore.identity_test import X, built, step

keras, layers, optimizers = tf.keras, tf.keras.layers, tf.keras.optimizers
Mismatch = tce.errors.MismatchError


def sequence(*parts):
    return keras.Sequential([keras.Input([3]), *parts])


def classifier(classes=2, dtype=None):
    body = layers.Dense(3, name="body", dtype=dtype, bias_initializer="random_normal")
    return sequence(body, layers.BatchNormalization(), layers.Dense(classes, name="head"))


class Net(keras.Model):
    def __init__(self, attribute="encoder", dropout=False):
        super().__init__()
        self.attribute = attribute
        setattr(self, attribute, classifier())
        self.blocks = [layers.Dense(2), *[layers.Dropout(0.5)] * dropout, layers.Dense(2)]

    def call(self, x):
        x = getattr(self, self.attribute)(x)
        for block in self.blocks:
            x = block(x)
        return x


def text_model(words, other=("p", "q")):
    inputs = [keras.Input([], dtype="string") for _ in range(2)]
    lookups = [layers.StringLookup(vocabulary=list(vocabulary)) for vocabulary in (words, other)]
    ends = [
        layers.Embedding(k.vocabulary_size(), 2)(k(x)) for k, x in zip(lookups, inputs, strict=True)
    ]
    return keras.Model(inputs, layers.Concatenate()(ends))


class WarmStartTest(util.TestCase):
    def save(self, model, **more):
        return tce.Checkpoint(model=model, **more).save(self.prefix)

    @util.parameterized.product(
        make=[classifier, lambda: built(Net())],
        how=["named", "root", "stock", "export", "saved_model"],
    )
    def test_it_finds_the_model(self, make, how):
        saved, live, path = built(make()), make(), str(self.dir / "m")
        saved.compile("adam", "mse")
        step(saved, saved.optimizer)
        if how in ("export", "saved_model"):
            saved.export(path, verbose=False) if how == "export" else tf.saved_model.save(
                saved, path
            )
        elif how == "named":
            path = self.save(saved, step=tf.Variable(1), loss=keras.metrics.Mean())
        else:
            path = (tce if how == "root" else tf.train).Checkpoint(saved).save(path)
        if how == "stock" and isinstance(live, Net):  # TensorFlow has left the list out.
            return self.assertRaisesRegex(
                Mismatch, "blocks.* has no value", tce.warm_start, live, path
            )
        report = tce.warm_start(live, path)
        self.assertSameValues(saved.weights, live.weights)
        self.assertEqual(
            (len(report.loaded), report.skipped, report.unused), (len(live.weights), [], [])
        )
        live.compile(optimizers.Adam(1e-5), "mse")
        self.assertEqual(
            [int(live.optimizer.iterations), live.optimizer.learning_rate], [0, np.float32(1e-5)]
        )

    def test_several_models_and_a_part_of_one(self):
        saved, live = built(Net()), classifier()
        path = self.save(saved, teacher=built(Net()))
        with self.assertRaisesRegex(Mismatch, 'source="model", source="teacher"'):
            tce.warm_start(live, path)
        self.assertRaisesRegex(Mismatch, "ambiguous", tce.warm_start, live, path, source="encoder")
        tce.warm_start(live, path, source="model/encoder")
        self.assertSameValues(saved.encoder.weights, live.weights)

    @util.parameterized.parameters(tce, tf.train)
    def test_harmless_edits_need_no_argument(self, package):
        def make(names, *extra):
            return sequence(
                *extra, *(layers.Dense(3, name=name) for name in names), layers.Dense(3)
            )

        saved, live = make("ab"), make("ba", layers.Dropout(0.1))
        tce.warm_start(live, package.Checkpoint(model=saved).write(self.prefix))
        self.assertSameValues(
            *([m.get_layer("a").kernel, m.layers[-1].kernel] for m in (saved, live))
        )
        saved, live = built(Net()), built(Net(dropout=True))
        tce.warm_start(live, self.save(saved))
        self.assertSameValues(saved.weights, live.weights)

    def test_one_error_lists_every_problem(self):
        live = sequence(
            layers.Dense(3, name="body", dtype="float64"),
            layers.Dense(5, name="head"),
            layers.Dense(1, name="new"),
        )
        before = live.get_weights()
        with self.assertRaises(Mismatch) as caught:
            tce.warm_start(live, self.save(classifier()), skip=["typo"], rename={"gone": "head"})
        for part in (
            "cast=True",
            r"head/kernel has shape.*resize=True",
            "new/bias has no",
            "'typo' matches none",
            "'gone' is not",
        ):
            self.assertRegex(str(caught.exception), part)
        self.assertAllClose(before, live.get_weights())

    def test_it_never_guesses(self):
        path = self.save(sequence(*(layers.Dense(3, name=f"dense_{n}") for n in range(3))))
        live = sequence(layers.Dense(3), layers.Dense(3, name="last"))
        self.assertRaisesRegex(Mismatch, "more than one way", tce.warm_start, live, path)
        with self.assertRaisesRegex(Mismatch, "both 'dense_1' and 'dense_2' go to 'last'"):
            tce.warm_start(live, path, rename={"dense_1": "last", "dense_2": "last"})
        report = tce.warm_start(
            live, path, rename={"dense_0": live.layers[0].name, "dense_2": "last"}
        )
        self.assertEqual(report.unused, ["model/dense_1/kernel", "model/dense_1/bias"])

    def test_rename_and_skip_take_attribute_and_layer_names(self):
        saved, live = built(Net()), built(Net("backbone"))
        path, head = self.save(saved), live.backbone.get_layer("head").kernel.numpy()
        self.assertRaisesRegex(Mismatch, "rename= one of encoder/", tce.warm_start, live, path)
        report = tce.warm_start(live, path, rename={"encoder": "backbone"}, skip="backbone/head")
        self.assertSameValues(
            saved.weights[:6] + saved.weights[8:], live.weights[:6] + live.weights[8:]
        )
        self.assertAllEqual(live.backbone.get_layer("head").kernel, head)
        self.assertRegex(
            str(report),
            r"(?s)loaded +backbone/body/kernel +model/encoder/body/kernel.*"
            r"skipped +backbone/head/bias",
        )

    def test_an_unbuilt_target(self):
        for live in (
            keras.Sequential([layers.Dense(3)]),
            Net(),
            tce.Checkpoint(model=layers.Dense(3)),
        ):
            self.assertRaisesRegex(
                Mismatch, "not built", tce.warm_start, live, self.save(classifier())
            )

    def test_cast_and_resize(self):
        saved, live = classifier(2), classifier(5, "float16")
        path, head = self.save(saved), live.layers[-1].kernel.numpy()
        dry = tce.warm_start(live, path, cast=True, resize=True, dry_run=True)
        self.assertAllEqual(live.layers[-1].kernel, head)
        self.assertEqual(tce.warm_start(live, path, cast=True, resize=True), dry)
        head[:, :2] = saved.layers[-1].kernel
        self.assertAllEqual(live.layers[-1].kernel, head)
        self.assertAllEqual(live.layers[0].kernel, saved.layers[0].kernel.numpy().astype("float16"))
        self.assertRegex(str(dry), r"(?s)cast from float32 to float16.*resized from \(3, 2\)")
        saved.layers[0].bias.assign([1e9, 0, 0])
        with self.assertRaisesRegex(Mismatch, "body/bias has values that overflow float16"):
            tce.warm_start(live, self.save(saved), cast=True, resize=True)

    @util.parameterized.parameters("cab", "dcxab", "b")
    def test_embedding_rows_follow_their_words(self, words):
        saved, live = text_model("abc"), text_model(words)
        self.assertRaisesRegex(Mismatch, "resize=True", tce.warm_start, live, self.save(saved))
        tce.warm_start(live, self.save(saved), resize=True)
        known = tf.constant([*(word for word in words if word in "abc"), "unknown"])
        inputs = [known, tf.fill(known.shape, "q")]
        self.assertAllEqual(live(inputs), saved(inputs))

    def test_into_lora(self):
        saved, live = classifier(), classifier()
        live.get_layer("body").enable_lora(2)
        report = tce.warm_start(live, self.save(saved), skip=["*lora*"])
        self.assertAllEqual(live(X), saved(X))
        self.assertLen(report.skipped, 2)

    @util.parameterized.parameters(tce, tf.train)
    def test_the_optimizer(self, package):
        saved, old, live, new = (
            classifier(),
            optimizers.Adam(0.1),
            classifier(5),
            optimizers.Adam(0.5),
        )
        step(saved, old)
        path = package.Checkpoint(model=saved, optimizer=old).write(self.prefix)
        with self.assertRaisesRegex(Mismatch, "is Adam, and the program's is SGD"):
            tce.warm_start(live, path, skip=["head/*"], optimizer=optimizers.SGD())
        tce.warm_start(live, path, skip=["head/*"], optimizer=new, dry_run=True)
        self.assertFalse(new.built)
        tce.warm_start(live, path, skip=["head/*"], optimizer=new)
        self.assertSameValues(old.variables[2:10], new.variables[2:10])
        self.assertEqual(
            [int(new.iterations), new.learning_rate, np.any(new.variables[10])], [1, 0.5, False]
        )

    def test_only_what_is_needed_is_read(self):
        path, read = self.save(classifier(), other=tf.Variable(1)), tf.raw_ops.RestoreV2
        with mock.patch.object(tf.raw_ops, "RestoreV2", side_effect=read) as reads:
            tce.warm_start(layers_of := classifier().get_layer("body"), path, source="body")
        self.assertEqual(
            [len(call.kwargs["dtypes"]) for call in reads.call_args_list],
            [1, len(layers_of.weights)],
        )

    def test_as_init_fn_under_a_strategy(self):
        saved, strategy = classifier(), tf.distribute.MirroredStrategy(["/cpu:0", "/cpu:1"])
        path = tce.Checkpoint(model=saved, step=tf.Variable(9)).write(self.prefix)
        for expected in (None, str(self.dir / "run" / "ckpt-1")):
            with strategy.scope():
                live = tce.Checkpoint(model=classifier(5), step=tf.Variable(0))
            start = mock.Mock(side_effect=lambda live=live: tce.warm_start(live, path, resize=True))
            manager = tce.CheckpointManager(live, self.dir / "run", 1, init_fn=start)
            self.assertEqual(
                (manager.restore_or_initialize(), start.called), (expected, not expected)
            )
            for copy in strategy.experimental_local_results(live.model.weights[0].value):
                self.assertAllEqual(copy, saved.weights[0])
            self.assertEqual(live.step.numpy(), 0)
            manager.save()

    def test_show_gives_the_names(self):
        self.assertRegex(
            util.command("show", self.save(classifier())).out,
            "_kernel/.ATTR.* B +sequential.*/body/kernel",
        )


if __name__ == "__main__":
    tf.test.main()
