"""The RNN wrappers under Keras 3."""

import itertools

import numpy as np
import tensorflow as tf

import tf_ckpt_ext as tce
from tests import util
from tf_ckpt_ext import rnn

layers = tf.keras.layers
X = np.random.default_rng(0).normal(size=(3, 5, 4)).astype("float32")
WRAPS = {
    "bare": lambda cell: cell,
    "dropout": lambda cell: rnn.DropoutWrapper(cell, 0.5, 0.5, 0.5),
    "residual": rnn.ResidualWrapper,
    "nested": lambda cell: rnn.DeviceWrapper(
        rnn.DropoutWrapper(rnn.ResidualWrapper(rnn.DropoutWrapper(cell, 0.9)), 0.5), "/cpu:1"
    ),
}


class Identity(layers.Layer):
    state_size = output_size = 1000

    def call(self, inputs, states):
        return inputs, [tf.ones_like(inputs)]


@tf.keras.utils.register_keras_serializable("rnn_test")
def subtract(inputs, outputs):
    return outputs - inputs


def stack():
    first = rnn.DropoutWrapper(
        layers.LSTMCell(4, dropout=0.2, recurrent_dropout=0.2), 0.8, 0.8, 0.8, seed=1
    )
    second = rnn.DropoutWrapper(layers.GRUCell(4), 0.7, variational_recurrent=True, seed=2)
    last = rnn.DeviceWrapper(rnn.ResidualWrapper(layers.SimpleRNNCell(4), subtract), "/cpu:0")
    return rnn.MultiRNNCell([first, rnn.ResidualWrapper(second), last])


class BehaviourTest(util.TestCase):
    def test_a_probability_and_a_flag_that_are_tensors(self):
        keep = tf.Variable(0.5, trainable=False)
        cell = rnn.DropoutWrapper(Identity(), output_keep_prob=keep, dtype=tf.float32)
        ones = tf.ones([1, 1000])
        kept = tf.function(lambda flag: tf.math.count_nonzero(cell(ones, [ones], training=flag)[0]))
        self.assertBetween(kept(tf.constant(True)), 400, 600)
        self.assertEqual(kept(tf.constant(False)), 1000)
        keep.assign(0.1)
        self.assertBetween(kept(tf.constant(True)), 40, 160)

    def test_a_stack_of_keras_inside_a_wrapper(self):
        for count in (1, 2):
            cells = [layers.LSTMCell(4, dropout=0.5) for _ in range(count)]
            layer = layers.RNN(rnn.DropoutWrapper(layers.StackedRNNCells(cells), 1.0, 1.0, 0.5))
            self.assertNotAllClose(layer(X, training=True), layer(X, training=True))
            self.assertAllEqual(layer(X, training=False), layer(X, training=False))

    def test_a_saved_model(self):
        model = tf.keras.Sequential([tf.keras.Input([5, 4]), layers.RNN(stack())])
        model.export(self.prefix, verbose=False)
        loaded = tf.saved_model.load(self.prefix)
        self.assertAllClose(loaded.serve(X), model(X, training=False))

    def test_what_is_no_cell_or_no_list_of_cells(self):
        self.assertRaisesRegex(TypeError, "not an RNNCell", rnn.ResidualWrapper, layers.Dense(1))
        self.assertRaisesRegex(ValueError, "at least one cell", rnn.MultiRNNCell, [])
        self.assertRaisesRegex(TypeError, "list or tuple", rnn.MultiRNNCell, layers.GRUCell(1))
        with self.assertRaisesRegex(ValueError, "state_is_tuple is not set"):
            rnn.MultiRNNCell([layers.LSTMCell(1)], state_is_tuple=False)

    @util.parameterized.parameters(False, True)
    def test_trains_in_a_keras_rnn(self, traced):
        layer = layers.RNN(stack(), return_sequences=True)

        def step(x):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(layer(x, training=True) ** 2)
            return loss, tape.gradient(loss, layer.trainable_variables)

        step = tf.function(step) if traced else step
        (first, gradients), (second, _) = step(X), step(X)
        self.assertNotEqual(first.numpy(), second.numpy())
        self.assertLen(gradients, 9)
        self.assertTrue(all(np.any(gradient) for gradient in gradients))
        self.assertAllEqual(layer(X, training=False), layer(X, training=False))

    def test_multi_cell_equals_stacked_cells(self):
        cells = [layers.LSTMCell(3), layers.GRUCell(2)]
        self.assertAllClose(layers.RNN(rnn.MultiRNNCell(cells))(X), layers.RNN(cells)(X))
        cells = [layers.GRUCell(3), layers.GRUCell(2)]
        joined = layers.RNN(rnn.MultiRNNCell(cells, state_is_tuple=False))
        self.assertAllClose(joined(X), layers.RNN(cells)(X))

    def test_keep_probabilities(self):
        ones, cell = tf.ones([4, 1000]), Identity()
        for name, part in (("input", 0), ("output", 0), ("state", 1)):
            wrapper = rnn.DropoutWrapper(cell, **{f"{name}_keep_prob": 0.25}, seed=1)
            results = tf.nest.flatten(wrapper(ones, [ones]))
            self.assertEqual(set(np.unique(results[part])), {0, 4})
            self.assertNear(np.mean(results[part] > 0), 0.25, 0.03)
            self.assertAllEqual(results[1 - part], ones)
            self.assertAllEqual(tf.nest.flatten(wrapper(ones, [ones], training=False))[part], ones)
        with self.assertRaisesRegex(ValueError, "between 0 and 1"):
            rnn.DropoutWrapper(cell, 1.5)

    def test_a_variational_mask_lasts_for_one_sequence(self):
        wrapper = rnn.DropoutWrapper(Identity(), 0.5, variational_recurrent=True, seed=1)
        layer = layers.RNN(wrapper, return_sequences=True)
        run = tf.function(lambda: layer(tf.ones([2, 3, 1000]), training=True))
        first, second = run(), run()
        self.assertAllEqual(first, tf.broadcast_to(first[0, 0], first.shape))
        self.assertNotAllEqual(first, second)

    def test_state_filter(self):
        def dropped(cell, **options):
            wrapper = rnn.DropoutWrapper(cell, state_keep_prob=1e-9, **options)
            _, states = wrapper(X[:, 0], wrapper.get_initial_state(3))
            return [not np.any(part) for part in tf.nest.flatten(states)]

        self.assertEqual(dropped(layers.LSTMCell(4)), [True, False])
        multi = rnn.MultiRNNCell([layers.GRUCell(4), rnn.ResidualWrapper(layers.LSTMCell(4))])
        self.assertEqual(dropped(multi), [True, True, False])
        only_memory = {"dropout_state_filter_visitor": lambda s: tf.is_tensor(s) or [False, True]}
        self.assertEqual(dropped(layers.LSTMCell(4), **only_memory), [False, True])

    def test_residual_and_device(self):
        cell = layers.GRUCell(4)
        wrapper = rnn.ResidualWrapper(rnn.DeviceWrapper(cell, "/cpu:2"))
        state = wrapper.get_initial_state(3)
        output, (new_state,) = wrapper(X[:, 0], state)
        self.assertAllClose(output, cell(X[:, 0], state)[0] + X[:, 0])
        self.assertEndsWith(new_state.device, "CPU:2")
        self.assertEndsWith(cell.kernel.value.device, "CPU:2")

    def test_keras_file(self):
        model = tf.keras.Sequential([layers.Input([5, 4]), layers.RNN(stack())])
        model.save(self.dir / "m.keras")
        source = """
            functions = {"rnn_test>subtract": lambda inputs, outputs: outputs - inputs}
            model = tf.keras.models.load_model(sys.argv[1], functions)
            np.save(sys.argv[1], model(np.ones((1, 5, 4))))
        """
        util.script(source, self.dir / "m.keras")
        self.assertAllClose(np.load(self.dir / "m.keras.npy"), model(np.ones((1, 5, 4))))

    def test_graph_mode(self):
        with self.graph_session() as session:
            cell = rnn.DropoutWrapper(layers.GRUCell(4), 0.5, seed=1)
            output = layers.RNN(cell)(tf.constant(X), training=True)
            session.run(tf.compat.v1.global_variables_initializer())
            saver = tce.Saver()
            saver.save(session, self.prefix)
            first = session.run(output)
            self.assertNotAllEqual(session.run(output), first)
            saver.restore(session, self.prefix)
            self.assertAllEqual(session.run(output), first)


class CheckpointTest(util.TestCase):
    @util.parameterized.parameters(
        itertools.product(WRAPS, WRAPS, [tf.train.Checkpoint, tce.Checkpoint], [False, True])
    )
    def test_wrappers_never_break_a_checkpoint(self, saved, restored, cls, built):
        first, second = layers.LSTMCell(4), layers.LSTMCell(4)
        source, target = layers.RNN(WRAPS[saved](first)), layers.RNN(WRAPS[restored](second))
        source(X)
        path = cls(rnn=source).save(self.prefix)
        if built:
            target(X)
        options = {"strict": True} if cls is tce.Checkpoint else {}
        cls(rnn=target).restore(path, **options).expect_partial()
        target(X)
        self.assertSameValues(first.weights, second.weights)

    def test_a_saver_of_a_bidirectional_layer(self):
        layer = layers.Bidirectional(layers.RNN(rnn.DropoutWrapper(layers.LSTMCell(3), 0.5)))
        x = tf.ones([2, 5, 4])
        layer(x)
        saver = tce.Saver(layer.variables)
        path, expected = saver.save(None, self.prefix), layer(x, training=True)
        self.assertNotAllEqual(layer(x, training=True), expected)
        with self.assertSilent():
            saver.restore(None, path)
        self.assertAllEqual(layer(x, training=True), expected)

    def test_nor_a_savers(self):
        def make(wrap):
            tf.keras.backend.clear_session()
            layer = layers.RNN(wrap(layers.LSTMCell(4)))
            layer(X)
            return layer

        source, target = make(WRAPS["bare"]), make(WRAPS["nested"])
        path = tce.Saver(source.variables).save(None, self.prefix)
        with self.assertWarnsOnce("no random seed state"):
            tce.Saver(target.variables).restore(None, path)
        self.assertSameValues(source.weights, target.weights)

    @util.parameterized.parameters(tf.train.Checkpoint, tce.Checkpoint)
    def test_dropout_resumes(self, cls):
        def make():
            inner = rnn.DropoutWrapper(layers.GRUCell(4), 0.5, variational_recurrent=True)
            return layers.RNN(rnn.MultiRNNCell([WRAPS["nested"](layers.LSTMCell(4)), inner]))

        source, target = make(), make()
        source(X, training=True)
        cls(rnn=target).restore(cls(rnn=source).save(self.prefix))
        self.assertAllEqual(target(X, training=True), source(X, training=True))

    @util.parameterized.parameters(False, True)
    def test_files_with_stocks_edge(self, built):
        cell = layers.GRUCell(4)
        cell.build((3, 4))
        stock_shape = tf.train.Checkpoint(cell=tf.train.Checkpoint(cell=cell))
        path = tf.train.Checkpoint(c=stock_shape).write(self.prefix)
        twice = lambda c: rnn.ResidualWrapper(rnn.DropoutWrapper(c))  # noqa: E731
        fewer = [(tce.Checkpoint, WRAPS[name]) for name in WRAPS]
        for cls, wrap in [(tf.train.Checkpoint, twice), *fewer]:
            other = layers.GRUCell(4)
            wrapped = wrap(other)
            if built:
                wrapped.build((3, 4))
            cls(c=wrapped).read(path, **({"strict": True} if cls is tce.Checkpoint else {}))
            wrapped(X[:, 0], [tf.zeros([3, 4])])
            self.assertSameValues(cell.weights, other.weights)

    @util.parameterized.parameters(tf.train.Checkpoint, tce.Checkpoint)
    def test_a_cells_own_state(self, cls):
        class Cell(tf.Module):
            state_size, count = 1, 0

            def __call__(self, inputs, states):
                return inputs, states

            def _serialize_to_tensors(self):
                return {"count": tf.constant(self.count)}

            def _restore_from_tensors(self, tensors):
                self.count = int(tensors["count"])

        for saved, restored in itertools.permutations([lambda c: c, rnn.ResidualWrapper]):
            first, second = Cell(), Cell()
            first.count = 7
            cls(c=restored(second)).read(cls(c=saved(first)).write(self.prefix)).assert_consumed()
            self.assertEqual(second.count, 7)

    def test_a_layer_as_residual_fn_is_saved(self):
        class Scaled(layers.Layer):
            def __init__(self):
                super().__init__()
                self.scale = self.add_weight(shape=[], initializer="random_normal")

            def call(self, inputs, outputs):
                return inputs * self.scale + outputs

        first, second = (rnn.ResidualWrapper(layers.GRUCell(4), Scaled()) for _ in range(2))
        tce.Checkpoint(c=second).read(tce.Checkpoint(c=first).write(self.prefix))
        self.assertSameValues(first.weights, second.weights)

    def test_a_plain_object_as_cell(self):
        class Plain:
            state_size = output_size = 4

            def call(self, inputs, states):
                return inputs, states

        layer = layers.RNN(
            rnn.MultiRNNCell([rnn.DropoutWrapper(rnn.ResidualWrapper(Plain()), 0.5)])
        )
        self.assertAllClose(layer(X), 2 * X[:, -1])
        for cls in (tf.train.Checkpoint, tce.Checkpoint):
            cls(rnn=layer).read(cls(rnn=layer).write(self.prefix)).assert_consumed()

    @util.parameterized.parameters(tf.train.Checkpoint, tce.Checkpoint)
    def test_not_checkpointable(self, cls):
        class First(tce.NotCheckpointable, tf.Module):
            pass

        class Last(layers.GRUCell, tce.NotCheckpointable):
            pass

        class Alone(tce.NotCheckpointable):
            pass

        for obj in (First(), Last(1), Alone()):
            holders = [[obj], *([rnn.DropoutWrapper(obj)] if isinstance(obj, Last) else [])]
            for holder in holders:
                with self.assertRaisesRegex(tce.errors.CheckpointError, type(obj).__name__):
                    cls(holder=holder).save(self.prefix)
            with self.assertRaisesRegex(tce.errors.CheckpointError, type(obj).__name__):
                tce.Saver({"obj": obj}).save(None, self.prefix)


if __name__ == "__main__":
    tf.test.main()
