"""Legacy Keras and TF1 cells. These need a process started with TF_USE_LEGACY_KERAS=1."""

import itertools
import os
import unittest

import numpy as np
import tensorflow as tf

import tf_ckpt_ext as tce
from tests import util

v1, keras = tf.compat.v1, tf.keras
X = np.random.default_rng(0).normal(size=(3, 5, 4)).astype("float32")
legacy_only = unittest.skipUnless(
    os.environ.get("TF_USE_LEGACY_KERAS") == "1", "Needs legacy Keras."
)


def stack(wrappers, keep=1.0, **options):
    cells = v1.nn.rnn_cell
    first = wrappers.DropoutWrapper(cells.LSTMCell(4), keep, keep, keep, **options)
    second = wrappers.DeviceWrapper(wrappers.ResidualWrapper(cells.GRUCell(4)), "/cpu:1")
    return wrappers.MultiRNNCell([first, wrappers.MultiRNNCell([second, cells.BasicRNNCell(3)])])


@legacy_only
class Tf1CellsTest(util.TestCase):
    @util.parameterized.parameters(1.0, 0.5)
    def test_stocks_outputs_and_names(self, keep):
        results = []
        for wrappers in (v1.nn.rnn_cell, tce.rnn):
            with self.graph_session() as session:
                given = v1.placeholder_with_default(keep, [])
                cell = stack(wrappers, 1.0 if keep == 1 else given)
                run = v1.nn.dynamic_rnn(cell, tf.constant(X), [5, 2, 4], dtype=tf.float32)
                gradients = tf.gradients(run[0], v1.trainable_variables())
                if wrappers is tce.rnn:
                    tce.Saver().restore(session, self.prefix)
                else:
                    session.run(v1.global_variables_initializer())
                    v1.train.Saver().save(session, self.prefix)
                names = [variable.name for variable in v1.global_variables()]
                results.append((names, session.run([run, gradients], {given: 1.0})))
        self.assertEqual(results[0][0], results[1][0])
        tf.nest.assert_same_structure(results[0][1], results[1][1])
        self.assertAllClose(*(tf.nest.flatten(result[1]) for result in results))

    @util.parameterized.parameters(False, True)
    def test_dropout_resumes_in_a_session(self, variational):
        outputs = []
        for restoring in (False, True):
            with self.graph_session() as session:
                cell = stack(tce.rnn, 0.5, variational_recurrent=variational)
                output, _ = v1.nn.dynamic_rnn(cell, tf.constant(X), dtype=tf.float32)
                saver = tce.Saver()
                if restoring:
                    saver.restore(session, self.prefix)
                else:
                    session.run(v1.global_variables_initializer())
                    outputs.append(session.run(output))
                    saver.save(session, self.prefix)
                outputs.append(session.run(output))
        self.assertNotAllEqual(outputs[0], outputs[1])
        self.assertAllEqual(outputs[1], outputs[2])
        with self.graph_session() as session:
            tce.import_meta_graph(self.prefix).restore(session, self.prefix)

    @util.parameterized.parameters(
        itertools.product([tf.train.Checkpoint, tce.Checkpoint], [False, True])
    )
    def test_stocks_files_load_into_our_wrappers(self, cls, built):
        def run(cell):
            return v1.nn.dynamic_rnn(cell, tf.constant(X), dtype=tf.float32)[0]

        stock, ours = stack(v1.nn.rnn_cell), stack(tce.rnn)
        expected = run(stock)
        if built:
            run(ours)
        status = cls(cell=ours).read(tf.train.Checkpoint(cell=stock).write(self.prefix))
        self.assertAllClose(run(ours), expected)
        status.assert_consumed()
        back = stack(v1.nn.rnn_cell)
        tf.train.Checkpoint(cell=back).read(cls(cell=ours).write(self.prefix))
        self.assertAllClose(run(back), expected)

    def test_stocks_files_load_into_a_bare_cell(self):
        cells = v1.nn.rnn_cell
        inner, bare = cells.GRUCell(4), cells.GRUCell(4)
        stock = cells.DropoutWrapper(cells.ResidualWrapper(inner))
        arguments = tf.constant(X[:, 0]), tf.ones([3, 4])
        stock(*arguments)
        tce.Checkpoint(c=bare).read(tf.train.Checkpoint(c=stock).write(self.prefix), strict=True)
        bare(*arguments)
        self.assertSameValues(inner.weights, bare.weights)


@legacy_only
class Keras2Test(util.TestCase):
    @util.parameterized.product(optimizer=["legacy", "new", "mixed"], built=[False, True])
    def test_training_goes_on_bit_for_bit(self, optimizer, built):
        def make():
            cells = [tce.rnn.DropoutWrapper(keras.layers.LSTMCell(4), 0.5), keras.layers.GRUCell(3)]
            dense = keras.layers.Dense(1, dtype="mixed_float16" if optimizer == "mixed" else None)
            model = keras.Sequential([keras.layers.RNN(tce.rnn.MultiRNNCell(cells)), dense])
            adam = keras.optimizers.Adam() if optimizer == "new" else keras.optimizers.legacy.Adam()
            if optimizer == "mixed":
                adam = keras.mixed_precision.LossScaleOptimizer(adam, initial_scale=2)
            return tce.Checkpoint(model=model, optimizer=adam)

        def step(run):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.cast(run.model(X, training=True), tf.float32) ** 2)
            run.optimizer.minimize(loss, run.model.trainable_variables, tape=tape)

        first, second = make(), make()
        step(first), step(first)
        if built:
            step(second)
        status = second.restore(first.save(self.prefix), strict=True)
        step(first), step(second)
        status.assert_consumed()
        self.assertSameValues(first.model.variables, second.model.variables)

    def test_strict_for_a_layer_built_later(self):
        saved, live = keras.layers.Dense(1, use_bias=False), keras.layers.Dense(1)
        saved(X)
        tce.Checkpoint(d=live).read(tce.Checkpoint(d=saved).write(self.prefix), strict=True)
        with self.assertRaisesRegex(tce.errors.MismatchError, "d/bias has no value"):
            live(X)

    def test_variational_masks_and_keras_files(self):
        cell = tce.rnn.DropoutWrapper(keras.layers.GRUCell(4), 0.5, variational_recurrent=True)
        model = keras.Sequential(
            [keras.Input([5, 4]), keras.layers.RNN(tce.rnn.ResidualWrapper(cell))]
        )
        self.assertNotAllEqual(model(X, training=True), model(X, training=True))
        model.save(str(self.dir / "m.keras"))
        loaded = keras.models.load_model(str(self.dir / "m.keras"))
        self.assertAllClose(loaded(X, training=False), model(X, training=False))


if __name__ == "__main__":
    tf.test.main()
