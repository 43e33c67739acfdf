"""A restore knows what it is restoring: harmful edits are caught, and harmless ones are not."""

import numpy as np
import tensorflow as tf

import tf_ckpt_ext as tce
from tests import util

keras, layers, optimizers = tf.keras, tf.keras.layers, tf.keras.optimizers
X = np.random.default_rng(0).normal(size=(4, 3)).astype("float32")


def stack(*names, frozen=None, cls=layers.Dense):
    model = keras.Sequential([keras.Input([3]), *(cls(3, name=name) for name in names)])
    if frozen is not None:
        model.layers[frozen].trainable = False
    return model


def step(model, optimizer):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(model(X) ** 2)
    optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)


def towers(order, name_layers=True):
    inputs = {name: keras.Input([3], name=f"{name}_id") for name in order}
    ends = [layers.Dense(3, name=name if name_layers else None)(inputs[name]) for name in order]
    return keras.Model(inputs, layers.Dot(1)(ends))


class Blocks(layers.Layer):
    def __init__(self, *names):
        super().__init__()
        self.blocks = [layers.Dense(3, name=name) for name in names]

    def call(self, x):
        for block in self.blocks:
            x = block(x)
        return x


class Lazy(layers.Layer):
    def __init__(self, *names):
        super().__init__()
        self.names = names

    def build(self, shape):
        self.inner = Blocks(*self.names)

    def call(self, x):
        return self.inner(x)


class MyDense(layers.Dense):
    pass


class MyAdam(optimizers.Adam):
    pass


def built(layer):
    layer(X)
    return layer


class IdentityTest(util.TestCase):
    def check_caught(self, saved, make_live, pattern, then=lambda **_: None, is_proved=True):
        """An error. If the record does not prove the load wrong, one warning unless strict."""
        path = tce.Checkpoint(**saved).write(self.prefix)
        for strict in (True, False):
            caught = self.assertRaisesRegex(
                tce.errors.MismatchError, f"(?s)({pattern}).*warm_start"
            )
            with caught if strict or is_proved else self.assertWarnsOnce(pattern):
                live = make_live()
                tce.Checkpoint(**live).read(path, strict=strict).expect_partial()
                then(**live)

    @util.parameterized.product(
        pair=[("Adam", "Adadelta"), ("SGD", "Adagrad")], is_built=[False, True]
    )
    def test_another_optimizer(self, pair, is_built):
        model, saved = stack("a"), optimizers.get(pair[0])
        step(model, saved)

        def make():
            optimizer = optimizers.get(pair[1])
            if is_built:
                optimizer.build(model.trainable_variables)
            return {"m": model, "o": optimizer}

        self.check_caught(
            {"m": model, "o": saved},
            make,
            "saved with {}.*{}".format(*pair),
            lambda m, o: step(m, o),
        )

    @util.parameterized.product(
        is_built=[False, True],
        make_optimizer=[optimizers.Adam, lambda: optimizers.SGD(use_ema=True)],
    )
    def test_slots_of_another_layer(self, is_built, make_optimizer):
        model, saved = stack("a", "b", frozen=0), make_optimizer()
        step(model, saved)

        def make():
            live = {"m": stack("a", "b", frozen=1), "o": make_optimizer()}
            if is_built:
                step(*live.values())
            return live

        self.check_caught({"m": model, "o": saved}, make, "slot.*b/kernel", lambda m, o: step(m, o))

    @util.parameterized.parameters(False, True)
    def test_towers_that_changed_places(self, name_layers):
        saved = {"m": towers(["user", "item"], name_layers)}
        self.check_caught(saved, lambda: {"m": towers(["item", "user"], name_layers)}, "item.*user")

    @util.parameterized.parameters((Blocks, built), (Blocks, lambda x: x), (Lazy, lambda x: x))
    def test_a_layer_dropped_from_a_list(self, cls, prepare):
        saved, pattern = {"m": built(cls("b_0", "b_1", "b_2"))}, "b_. is where b_. was"
        self.check_caught(saved, lambda: {"m": prepare(cls("b_1", "b_2"))}, pattern, lambda m: m(X))

    def test_two_matrices_into_a_tied_variable(self):
        def tied():
            return dict.fromkeys("ab", tf.Variable([0.0]))

        self.check_caught(
            {"a": tf.Variable([1.0]), "b": tf.Variable([2.0])}, tied, "one tied", is_proved=False
        )
        path = tce.Checkpoint(a=tf.Variable([1.0]), b=tf.Variable([1.0])).write(self.prefix)
        with self.assertSilent():
            tce.Checkpoint(**tied()).read(path, strict=True)

    @util.parameterized.parameters(
        (lambda words: layers.StringLookup(vocabulary=words), ["x", "y"], ["y", "x"]),
        (lambda words: layers.TextVectorization(vocabulary=words), ["x", "y"], ["x", "z"]),
        (lambda words: layers.IntegerLookup(vocabulary=words, invert=True), [4, 5], [5, 4]),
        (layers.Discretization, [0.0, 1.0], [0.0, 2.0]),
    )
    def test_another_vocabulary(self, make, was, now):
        variable = tf.Variable(1.0)
        saved = {"w": make(was), "v": variable}
        self.check_caught(saved, lambda: {"w": make(now), "v": variable}, "vocabulary|boundaries")
        with self.assertSilent():
            tce.Checkpoint(w=make(was), v=variable).read(self.prefix, strict=True)

    @util.parameterized.parameters(
        (layers.StringLookup, ["b", "é", "b"]),
        (layers.IntegerLookup, [7, 3, 7]),
        (layers.TextVectorization, ["a b", "b c"]),
        (lambda: layers.TextVectorization(output_mode="tf_idf"), ["a b b", "b c"]),
        (lambda: layers.Discretization(num_bins=3), [0.1, 0.5, 0.7, 2.0]),
    )
    def test_what_adapt_found_comes_back(self, make, data):
        saved = make()
        saved.adapt(np.array(data))
        for _ in range(2):
            live = make()
            with self.assertSilent():
                tce.Checkpoint(w=live).read(tce.Checkpoint(w=saved).write(self.prefix), strict=True)
            self.assertAllEqual(live(tf.constant(data)), saved(tf.constant(data)))
            saved = live

    @util.parameterized.parameters(
        (lambda: stack("a", "b"), lambda: stack("a", "renamed"), optimizers.Adam),
        (lambda: stack("a", "b"), lambda: stack("a", "b", cls=MyDense), MyAdam),
        (lambda: stack(None, None), lambda: stack(None, None), lambda: optimizers.Adam(0.5)),
        (lambda: stack("b_1", "b_2"), lambda: stack("b_2", "b_3"), optimizers.AdamW),
        (lambda: stack("dense_1", "dense"), lambda: stack("dense", "dense_1"), optimizers.Adam),
    )
    def test_no_false_alarms(self, make_saved, make_live, make_optimizer):
        saved, live = (make_saved(), optimizers.Adam()), (make_live(), make_optimizer())
        step(*saved)
        path = tce.Checkpoint(m=saved[0], o=saved[1]).write(self.prefix)
        with self.assertSilent():
            tce.Checkpoint(m=live[0], o=live[1]).read(path, strict=True)
            live[1].build(live[0].trainable_variables)
        self.assertSameValues(*(m.variables + o.variables for m, o in (saved, live)))

    def test_a_file_without_the_record_loads_by_position(self):
        saved, live = stack("a", "b"), stack("b", "a")
        with self.assertSilent():
            tce.Checkpoint(live).read(tf.train.Checkpoint(saved).write(self.prefix), strict=True)
        self.assertSameValues(saved.weights, live.weights)

    def test_errors_name_weights_as_the_user_knows_them(self):
        wider = keras.Sequential([keras.Input([3]), layers.Dense(4, name="head")], name="net")
        with self.assertRaisesRegex(ValueError, "net/head/kernel at m/_functional/.* has shape"):
            tce.Checkpoint(m=wider).read(tce.Checkpoint(m=stack("head")).write(self.prefix))

    def test_nothing_matches(self):
        exported = built(stack("a"))
        exported.export(str(self.dir / "export"), verbose=False)
        with self.assertWarnsOnce(r"Nothing matches.*model\.export"):
            tce.Checkpoint(stack("a")).read(self.dir / "export").expect_partial()
        dense = tf.train.Checkpoint(kernel=tf.Variable(tf.ones([3, 3])))
        path = tf.train.Checkpoint(**{"layer_with_weights-0": dense}).write(self.prefix)
        for model in (stack("a"), keras.Sequential([layers.Dense(3)])):
            with self.assertWarnsOnce("Nothing matches.*Keras 2"):
                tce.Checkpoint(model).read(path).expect_partial()

    def test_weights_that_a_built_layer_does_not_take(self):
        tuned = stack("a")
        tuned.layers[0].enable_lora(2)
        self.check_caught({"m": tuned}, lambda: {"m": stack("a")}, "saved with LoRA adapters")
        with self.assertWarnsOnce("does not take.*lora_kernel_a"):
            path = tf.train.Checkpoint(m=tuned).write(self.prefix)
            tce.Checkpoint(m=stack("a")).read(path, strict=True).expect_partial()

    def test_a_seed_is_known_by_what_it_is(self):
        path, a = tce.Checkpoint(a=tf.Variable(1)).write(self.prefix), tf.Variable(0)
        with self.assertWarnsOnce("no random seed state"):
            tce.Checkpoint(a=a, g=tf.random.Generator.from_seed(1)).read(path, strict=True)
        with self.assertRaisesRegex(tce.errors.MismatchError, "StateVar at h has no value"):
            tce.Checkpoint(a=a, h=tf.Variable(0, name="StateVar")).read(path, strict=True)


if __name__ == "__main__":
    tf.test.main()
