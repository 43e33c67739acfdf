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
                self.assertEmpty(session.run(v1.report_uninitialized_variables()))
                names = [v.name for v in v1.global_variables() if "seed" not in v.name]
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

    @util.parameterized.product(control_flow_v2=[False, True], loop=["dynamic", "static", "nested"])
    def test_masks_are_exact_and_differ_between_steps_and_runs(self, control_flow_v2, loop):
        self.addCleanup(v1.enable_control_flow_v2)
        (v1.enable_control_flow_v2 if control_flow_v2 else v1.disable_control_flow_v2)()

        def unroll(x):
            if loop == "static":
                return tf.stack(v1.nn.static_rnn(cell, tf.unstack(x, axis=1), dtype=x.dtype)[0], 1)
            return v1.nn.dynamic_rnn(cell, x, dtype=x.dtype)[0]

        with self.graph_session() as session:
            inner = v1.nn.rnn_cell.BasicRNNCell(64)
            cell = tce.rnn.DropoutWrapper(inner, output_keep_prob=0.5)
            inner(tf.ones([1, 4]), tf.ones([1, 64]))
            x = tf.ones([2, 1, 12, 4])
            y = tf.map_fn(unroll, x) if loop == "nested" else [unroll(x[0]), unroll(x[1])]
            train = v1.train.AdamOptimizer().minimize(tf.reduce_sum(y))
            masks, saver = (
                tf.reshape(tf.not_equal(y, 0), [24, 64]),
                tce.Saver(v1.global_variables()),
            )
            session.run(v1.global_variables_initializer())
            session.run(train)
            path, first = saver.save(session, self.prefix), session.run(masks)
            self.assertLen(np.unique([*first, *session.run(masks)], axis=0), 48)
            self.assertBetween(first.mean(), 0.4, 0.6)
            for _ in range(30):
                saver.restore(session, path)
                self.assertAllEqual(session.run(masks), first)

    def test_freezing_and_an_export_after_an_import(self):
        with self.graph_session() as session:
            cell = stack(tce.rnn, v1.placeholder_with_default(1.0, [], "keep"))
            y = tf.identity(v1.nn.dynamic_rnn(cell, tf.constant(X), dtype=tf.float32)[0], "y")
            session.run(v1.global_variables_initializer())
            expected, path = session.run(y), tce.Saver().save(session, self.prefix)
            dropped = session.run(y, {"keep:0": 0.5})
            frozen = v1.graph_util.convert_variables_to_constants(session, session.graph_def, ["y"])
        with self.graph_session() as session:
            tf.import_graph_def(frozen, name="")
            self.assertAllEqual(session.run("y:0"), expected)
            self.assertNotAllEqual(*(session.run("y:0", {"keep:0": 0.5}) for _ in "ab"))
        with self.graph_session() as session:
            for scope in "ab":
                tce.import_meta_graph(path, import_scope=scope).restore(session, path)
            for scope in "ab":
                self.assertAllEqual(session.run(f"{scope}/y:0", {f"{scope}/keep:0": 0.5}), dropped)
            y = session.graph.get_tensor_by_name("a/y:0")
            v1.saved_model.simple_save(session, str(self.dir / "export"), {"y": y}, {"y": y})
        with self.graph_session() as session:
            v1.saved_model.load(session, ["serve"], str(self.dir / "export"))
            self.assertAllEqual(session.run("a/y:0"), expected)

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


@legacy_only
class LoopTest(util.TestCase):
    @util.parameterized.parameters(False, True)
    def test_a_stateful_rnn_keeps_its_states(self, is_built):
        old, new, sampler = (keras.layers.LSTM(2, stateful=True) for _ in range(3))
        old(X), sampler(X[:1]), is_built and new(X)
        with self.assertSilent():
            path = tce.Checkpoint(rnn=old).write(self.prefix)
            status = tce.Checkpoint(rnn=new).read(path, strict=True)
            tce.Checkpoint(rnn=sampler).read(path, strict=True).assert_consumed()
            self.assertAllEqual(new(X), old(X))
        status.assert_consumed()
        with self.assertWarnsOnce("did not save rnn/_appended"):
            tce.Checkpoint(rnn=new).read(tf.train.Checkpoint(rnn=old).write(path), strict=True)

    @util.parameterized.parameters("optimizers", "legacy")
    def test_dropout_an_edited_rate_and_a_late_build(self, module):
        def start(rate):
            tf.random.set_seed(0)
            model = keras.Sequential([keras.layers.Dense(2), keras.layers.Dropout(0.5)])
            optimizer = getattr(keras.optimizers, module, keras.optimizers).SGD(rate)

            @tce.function
            def step():
                with tf.GradientTape() as tape:
                    loss = tf.reduce_sum(model(X, training=True))
                optimizer.minimize(loss, model.trainable_weights, tape=tape)
                return loss

            checkpoint = tce.Checkpoint(model=model, optimizer=optimizer)
            manager = tce.CheckpointManager(checkpoint, self.dir, 1)
            manager.restore_or_initialize()
            return manager, lambda: (float(step()), float(tf.random.normal([]))), optimizer

        with self.assertSilent():
            manager, step, _ = start(0.5)
            step(), manager.save()
            expected = [step(), step()]
            _, step, _ = start(0.5)
            self.assertEqual([step(), step()], expected)
            _, step, optimizer = start(0.25)
            step()
        self.assertEqual(float(optimizer.learning_rate), 0.25)

    def test_a_trained_variable_out_of_reach_is_named(self):
        layer, table = keras.layers.Dense(1), tf.Variable([1.0], name="table")
        layer(X)
        optimizer = keras.optimizers.Adam()
        optimizer.build([table, *layer.weights])
        with self.assertWarnsOnce("optimizer trains variables .*: table\\. Add"):
            tce.Checkpoint(layer=layer, optimizer=optimizer).write(self.prefix)


if __name__ == "__main__":
    tf.test.main()
