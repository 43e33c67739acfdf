"""Programs that import tf_keras while tf.keras is Keras 3. platforms_test runs them."""

import numpy as np
import tensorflow as tf

import tf_ckpt_ext as tce
from tests import util

X = np.random.default_rng(0).normal(size=(3, 5, 4)).astype("float32")


def setUpModule():
    global keras, layers
    tce.Checkpoint(layer=tf.keras.layers.Dense(1)).write("ram://before-the-import/ckpt")
    import tf_keras as keras  # Late, as a library that a program loads does it.

    layers = keras.layers


class WithoutSwitchTest(util.TestCase):
    def copy(self, saved, live, **options):
        path = tce.Checkpoint(model=saved).write(self.prefix)
        return tce.Checkpoint(model=live).read(path, **options)

    def test_the_switch_is_off(self):
        self.assertIsNot(tf.keras.layers.Layer, layers.Layer)

    def test_a_normalization_that_has_predicted(self):
        saved, live = (
            keras.Sequential([keras.Input([5, 4]), layers.Normalization()]) for _ in range(2)
        )
        saved.layers[0].adapt(X * 5 + 100)
        live.predict(X, verbose=0)
        with self.assertSilent():
            self.copy(saved, live, strict=True)
        self.assertAllClose(live.predict(X, verbose=0), saved(X))

    def test_vocabularies(self):
        saved, live = layers.TextVectorization(), layers.TextVectorization()
        saved.adapt(["a b b c"])
        self.copy(saved, live, strict=True)
        self.assertAllEqual(live(["c b"]), saved(["c b"]))
        with self.assertRaisesRegex(tce.errors.MismatchError, "vocabulary"):
            self.copy(*(layers.StringLookup(vocabulary=list(words)) for words in ("ab", "ba")))

    def test_layers_that_have_changed_places(self):
        def make(*names):
            return keras.Sequential([keras.Input([4]), *(layers.Dense(4, name=n) for n in names)])

        with self.assertRaisesRegex(tce.errors.MismatchError, "query"):
            self.copy(make("query", "key"), make("key", "query"))

    def test_another_optimizer(self):
        def make(optimizer):
            model = keras.Sequential([keras.Input([5, 4]), layers.Dense(4)])
            model.compile(optimizer, "mse")
            model.fit(X, X, verbose=0)
            return model

        with self.assertRaisesRegex(tce.errors.MismatchError, "Adam.*Adadelta"):
            self.copy(make("adam"), make("adadelta"))

    @util.parameterized.product(kind=["Adam", "Nadam", "legacy"], is_built=[False, True])
    def test_a_loop_goes_on_bit_for_bit(self, kind, is_built):
        keras.backend.experimental.enable_tf_random_generator()
        self.addCleanup(keras.backend.experimental.disable_tf_random_generator)

        def start():
            keras.utils.set_random_seed(1)
            parts = [layers.LSTM(3, stateful=True), layers.Dropout(0.5), layers.Dense(1)]
            model = keras.Sequential(parts)
            if is_built:
                model.build(X.shape)
            optimizers = keras.optimizers
            optimizer = (
                optimizers.legacy.Adam() if kind == "legacy" else getattr(optimizers, kind)()
            )

            def step():
                with tf.GradientTape() as tape:
                    loss = tf.reduce_sum(model(X, training=True) ** 2)
                optimizer.minimize(loss, model.trainable_weights, tape=tape)
                return loss

            # Eagerly, tf_keras's Nadam counts its steps in a Python attribute.
            run = tce.function(step) if kind == "Nadam" else step

            checkpoint = tce.Checkpoint(model=model, optimizer=optimizer)
            return tce.CheckpointManager(checkpoint, self.dir, 1), lambda: float(run())

        with self.assertSilent():
            manager, step = start()
            step(), step()
            path = manager.save()
            expected = [step() for _ in range(3)]
            manager, step = start()
            self.assertEqual(manager.restore_or_initialize(), path)
            self.assertEqual([step() for _ in range(3)], expected)

    def test_warm_starts(self):
        def make():
            return keras.Sequential([keras.Input([5, 4]), layers.GRU(2), layers.Dense(1)])

        saved = make()
        saved.save_weights(f"{self.dir}/m.weights.h5")
        for source in (tce.Checkpoint(model=saved).write(self.prefix), f"{self.dir}/m.weights.h5"):
            with self.assertSilent():
                tce.warm_start(live := make(), source)
            self.assertAllEqual(live(X), saved(X))

    def test_fit_and_the_wrappers_name_the_switch(self):
        model = keras.Sequential([layers.Dense(4)])
        model.compile("sgd", "mse")
        with self.assertRaisesRegex(ValueError, "TF_USE_LEGACY_KERAS=1"):
            tce.fit(model, X, X, directory=self.dir)
        with self.assertRaisesRegex(TypeError, "TF_USE_LEGACY_KERAS=1"):
            tce.rnn.ResidualWrapper(layers.GRUCell(4))


if __name__ == "__main__":
    tf.test.main()
