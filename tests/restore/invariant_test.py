"""After a load that raised nothing, the model computes what the saved one did."""

import contextlib
import functools
import random

import keras
import numpy as np
import tensorflow as tf
import tf_keras

import tf_ckpt_ext as tce
from tests import util

L, O = keras.layers, keras.optimizers  # noqa: E741
Mismatch = tce.errors.MismatchError
WORDS = tf.constant([["cat"], ["dog"], ["emu"], ["owl"]])
X = np.random.default_rng(0).normal(size=[4, 3]).astype("float32")
ODD_NAMES = [
    *("_layers", "_self_attention", "_metrics", "_nodes", "_kwargs", "_loss_tracker"),
    *("_trainable_variables", "iter", "metrics", "signatures", "plain"),
]


def randomized(model, seed):
    rng = np.random.default_rng(seed)
    for weight in model.variables:
        if tf.as_dtype(weight.dtype).is_floating:
            weight.assign(rng.uniform(0.5, 1.5, weight.shape).astype("float32"))
    for layer in getattr(model, "layers", ()):
        if isinstance(layer, L.Normalization):
            layer.finalize_state()
    return model


def keras_model(order="ab", words=("cat", "dog", "emu"), mode="int", alpha=None, is_adapted=False):
    inputs = keras.Input([1], dtype="string")
    lookup = L.StringLookup(vocabulary=None if is_adapted else list(words), output_mode=mode)
    if is_adapted:
        lookup.adapt([word for count, word in enumerate(words[::-1], 1) for _ in range(count)])
    x = lookup(inputs)
    x = L.Flatten()(L.Embedding(4, 3)(x)) if mode == "int" else L.Dense(3)(x)
    x = L.Normalization()(x)
    heads = {name: L.Dense(3, name=name) for name in order}
    model = keras.Model(inputs, {name: head(x) for name, head in heads.items()})
    if alpha:
        heads["a"].enable_lora(2, lora_alpha=alpha)
    return model


class Linear(tf.Module):
    def __init__(self):
        self.w = tf.Variable(tf.ones([3, 3]))

    def __call__(self, x):
        return tf.sin(x @ self.w)


class Steps(Linear):
    def apply_gradients(self):
        """A module is no optimizer for having this."""


class Net(tf.Module):
    def __init__(self, names):
        self.names = " ".join(names)
        for number, name in enumerate(names):
            setattr(self, name, [Linear(), Steps()] if number % 2 else Steps())

    def __call__(self, x):
        for part in tf.nest.flatten([getattr(self, name) for name in self.names.split()]):
            x = part(x)
        return x


def step(model, optimizer):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(model(X) ** 2)
    weights = model.trainable_variables
    optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))


def dense(seed=0):
    return randomized(keras.Sequential([keras.Input([3]), L.Dense(2)]), seed)


class PropertyTest(util.TestCase):
    def loaders(self, saved, folder):
        """Yields each entry point's name, and a function that loads `saved` through it."""
        path = tce.Checkpoint(model=saved).save(folder / "run" / "ckpt")
        yield "restore", lambda m: tce.Checkpoint(model=m).restore(path).expect_partial()
        yield "read", lambda m: tce.Checkpoint(model=m).read(path, strict=True).expect_partial()
        manager = functools.partial(tce.CheckpointManager, directory=folder / "run", max_to_keep=1)
        yield "manager", lambda m: manager(tce.Checkpoint(model=m)).restore_or_initialize()
        by_name = tce.Saver({"model": saved}).save(None, folder / "saver" / "m")
        yield "Saver", lambda m: tce.Saver({"model": m}).restore(None, by_name)
        yield "warm_start", lambda m: tce.warm_start(m, path)
        yield "resize", lambda m: tce.warm_start(m, path, resize=True)
        if isinstance(saved, keras.Model):
            saved.save(folder / "m.keras")
            yield ".keras", lambda m: tce.warm_start(m, folder / "m.keras", resize=True)

    @util.parameterized.parameters(util.table(range(10), fast_step=5))
    def test_keras_models(self, seed):
        rng = random.Random(seed)
        spec = {
            "mode": rng.choice(["int", "multi_hot"]),
            "alpha": rng.choice([None, 2, 8]),
            "is_adapted": rng.random() < 0.5,
        }
        edits = [{}, {"order": "ba"}, {"words": ("emu", "cat", "dog")}]
        edits += [{"alpha": None}, {"alpha": 4}] if spec["alpha"] else []
        saved = randomized(keras_model(**spec), seed)
        for name, load in self.loaders(saved, self.dir):
            for edit in edits:
                live = randomized(keras_model(**{**spec, **edit}), seed + 1)
                if name == "restore":
                    live.predict(WORDS, verbose=0)
                # Keras has merged the adapters into its file, which has none to load.
                may_refuse = edit or (name == ".keras" and spec["alpha"])
                with (
                    self.subTest(name=name, **edit),
                    contextlib.suppress(Mismatch if may_refuse else ()),
                ):
                    load(live)
                    outputs = live.predict(WORDS, verbose=0) if name == "restore" else live(WORDS)
                    self.assertAllClose(outputs, saved(WORDS), atol=1e-4)

    @util.parameterized.parameters(util.table(range(24), fast_step=6))
    def test_modules_with_odd_names(self, seed):
        names = random.Random(seed).sample(ODD_NAMES, 4)
        saved = randomized(Net(names), seed)
        for name, load in self.loaders(saved, self.dir):
            with self.subTest(name=name, names=names), self.assertSilent():
                load(live := Net(names))
                self.assertAllEqual(live(X), saved(X))
        live = Net(names)
        tce.warm_start(live, tf.train.Checkpoint(model=saved).write(self.prefix))
        self.assertAllEqual(live(X), saved(X))


class OptimizerTest(util.TestCase):
    def saved_with_momentum(self):
        model, optimizer = dense(), O.SGD(momentum=0.9)
        step(model, optimizer)
        return model, tce.Checkpoint(model=model, optimizer=optimizer).write(self.prefix)

    def test_another_class_is_refused_before_anything_changes(self):
        path, model, other = self.saved_with_momentum()[1], dense(1), O.RMSprop()
        other.build(model.trainable_variables)
        with self.assertRaisesRegex(Mismatch, "(?s)Nothing was restored.*SGD.*RMSprop.*warm_start"):
            tce.Checkpoint(model=model, optimizer=other).read(path)
        self.assertSameValues(model.weights, dense(1).weights)

    def test_one_that_is_not_built_is_refused_at_its_build(self):
        (saved, path), model, other = self.saved_with_momentum(), dense(1), O.RMSprop()
        with self.assertSilent():
            tce.Checkpoint(model=model, optimizer=other).read(path).expect_partial()
        for _ in range(2):
            self.assertRaisesRegex(Mismatch, "SGD.*RMSprop", step, model, other)
        self.assertSameValues(model.weights, saved.weights)

    def test_a_saver_refuses_another_class(self):
        def saver(optimizer):
            optimizer.build((model := dense()).trainable_variables)
            return tce.Saver({"model": model, "optimizer": optimizer})

        path = saver(O.Adam()).save(None, self.prefix)
        self.assertRaisesRegex(Mismatch, "Adam.*Adamax", saver(O.Adamax()).restore, None, path)

    @util.parameterized.product(
        make=[
            *(O.Adam, O.Adagrad, O.Nadam, lambda: O.SGD(momentum=0.9, use_ema=True)),
            lambda: O.Adam(gradient_accumulation_steps=2),
            lambda: O.LossScaleOptimizer(O.Adam(), dynamic_growth_steps=1),
        ],
        how=["rollback", "restore"],
    )
    def test_back_to_a_checkpoint_without_slots(self, make, how):
        model, optimizer = dense(), make()
        manager = tce.CheckpointManager(tce.Checkpoint(m=model, o=optimizer), self.dir, 9)
        first, ends = manager.save(), []
        for _ in range(2):
            for _ in range(3):
                step(model, optimizer)
            ends.append([v.numpy() for v in [*model.variables, *optimizer.variables]])
            with self.assertSilent():
                getattr(manager if how == "rollback" else manager.checkpoint, how)(first)
            self.assertEqual(int(optimizer.iterations), 0)
        for once, again in zip(*ends, strict=True):
            self.assertAllEqual(once, again)


class TraceTest(util.TestCase):
    def model(self, mean):
        layer = L.Normalization()
        layer.adapt(X + mean)
        inner = keras.Sequential([keras.Input([3]), layer, dense()])
        outer = keras.Sequential([keras.Input([3]), inner])
        outer.compile(O.SGD(0.0), "mse")
        return inner, outer

    def results(self, model):
        y = X[:, :2]
        loss = model.fit(X, y, verbose=0, shuffle=False).history["loss"]
        return [model.predict(X, verbose=0).sum(), model.evaluate(X, y, verbose=0), *loss]

    @util.parameterized.parameters("read", "warm_start")
    def test_an_outer_model_that_was_traced_uses_the_new_statistics(self, how):
        (saved, expected), (inner, outer) = self.model(5), self.model(0)
        path = tce.Checkpoint(model=saved).write(self.prefix)
        self.results(outer)
        for is_new in (True, False):
            traced = outer.predict_function
            tce.Checkpoint(model=inner).read(path) if how == "read" else tce.warm_start(inner, path)
            self.assertEqual(outer.predict_function is not traced, is_new)
            self.assertAllClose(self.results(outer), self.results(expected))


class SaidAtOnceTest(util.TestCase):
    def actor(self, library):
        class Actor(library.Model):
            def __init__(self):
                super().__init__()
                self.hidden = library.layers.Dense(2)

            def call(self, x):
                return self.hidden(x)

        return Actor()

    @util.parameterized.product(is_subclass=[False, True], is_built=[False, True])
    def test_a_keras_2_run(self, is_subclass, is_built):
        def make(library):
            if is_subclass:
                return self.actor(library)
            return library.Sequential([library.layers.Dense(2)])

        (old := make(tf_keras))(X)
        path = tf.train.Checkpoint(step=tf.Variable(5), model=old).write(self.prefix)
        new = make(keras)
        if is_built:
            new(X)
        checkpoint = tce.Checkpoint(step=tf.Variable(0), model=new)
        self.assertRaisesRegex(Mismatch, "Keras 2", checkpoint.read, path, strict=True)
        with self.assertWarnsOnce("were not restored.*Keras 2.*tce.warm_start"):
            checkpoint.read(path).expect_partial()

    def test_a_keras_3_file_of_tf_train_is_no_such_run(self):
        (old := self.actor(keras))(X)
        with self.assertSilent():
            path = tf.train.Checkpoint(model=old).write(self.prefix)
            tce.Checkpoint(model=(new := self.actor(keras))).read(path)
            self.assertAllEqual(new(X), old(X))

    def test_a_strict_restore_of_nothing(self):
        checkpoint = tce.Checkpoint(v=tf.Variable(1))
        checkpoint.restore(None)
        with self.assertRaisesRegex(tce.errors.CheckpointNotFoundError, "save_path is None"):
            checkpoint.restore(tce.latest_checkpoint(self.dir / "mistyped"), strict=True)

    def test_a_dtensor_beside_a_layer_that_is_not_built(self):
        dtensor = tf.experimental.dtensor
        layout = dtensor.Layout.replicated(dtensor.create_mesh([("x", 1)], devices=["CPU:0"]), 1)
        table = dtensor.DVariable(dtensor.call_with_layout(tf.ones, layout, shape=[2]))
        (old := self.actor(keras))(X)
        path = tce.Checkpoint(model=old, table=table).write(self.prefix)
        with self.assertSilent():
            tce.Checkpoint(model=old, table=table).read(path, strict=True)
        with self.assertWarnsOnce("Because of a DTensor.* not built: dense"):
            tce.Checkpoint(model=self.actor(keras), table=table).read(path).expect_partial()


class NamesTest(util.TestCase):
    def trainer(self):
        module = Linear()
        module._loss_tracker, module._self_score = keras.metrics.Mean(), keras.metrics.Sum()
        module.state = tce.State(_self_play=0)
        return module

    def test_private_metrics_and_fields_are_saved(self):
        old, new = self.trainer(), self.trainer()
        old._loss_tracker(5.0), old._self_score(6.0)
        old.state._self_play = 7
        tce.Checkpoint(t=new).read(tce.Checkpoint(t=old).write(self.prefix), strict=True)
        found = [new._loss_tracker.result(), new._self_score.result(), new.state._self_play]
        self.assertAllEqual(found, [5, 6, 7])

    def test_a_file_that_lacks_them_is_no_error(self):
        (old := Linear()).state = tce.State()
        path = tce.Checkpoint(t=old).write(self.prefix)
        by_name = tce.Saver({"t": old}).save(None, self.prefix + "2")
        with self.assertWarnsOnce("did not save t/_loss_tracker"):
            tce.Checkpoint(t=self.trainer()).read(path, strict=True)
        with self.assertWarnsOnce("did not save t/_loss_tracker"):
            tce.Saver({"t": self.trainer()}).restore(None, by_name)

    def test_a_warm_start_accounts_for_each_variable_of_a_module(self):
        path = tce.Checkpoint(model=Linear()).write(self.prefix)
        vars(live := Linear())["hidden"] = tf.Variable(1.0, name="hidden")  # Not tracked.
        self.assertRaisesRegex(Mismatch, "hidden has no value", tce.warm_start, live, path)

    def test_a_subclass_may_override_read_with_tensorflows_signature(self):
        class Logged(tce.Checkpoint):
            def read(self, save_path, options=None):
                paths.append(save_path)
                return super().read(save_path, options)

        paths, path = [], tce.Checkpoint(v=tf.Variable(1.0)).save(self.prefix)
        checkpoint = Logged(v=tf.Variable(0.0), new=tf.Variable(0.0))
        self.assertRaisesRegex(Mismatch, "new has no value", checkpoint.restore, path, strict=True)
        checkpoint.restore(path)
        self.assertEqual([float(checkpoint.v), paths], [1, [path, path]])


if __name__ == "__main__":
    tf.test.main()
