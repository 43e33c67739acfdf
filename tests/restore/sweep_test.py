"""Every optimizer and every layer with state computes after a restore as the saved one does.

The classes are found by listing Keras's modules, so those of a new release are tested too. Legacy
Keras runs this file as well.
"""

import contextlib
import inspect
import re

import numpy as np
import tensorflow as tf

import tf_ckpt_ext as tce
from tests import util

keras, layers, optimizers = tf.keras, tf.keras.layers, tf.keras.optimizers
LEGACY = not hasattr(keras, "ops")
X = np.random.default_rng(0).uniform(size=(4, 3)).astype("float32")
TEXTS = np.array(["a b b", "b c", "c", "c d"])


def classes_in(module, base):
    members = [cls for _, cls in inspect.getmembers(module, inspect.isclass)]
    return {cls.__name__: cls for cls in members if issubclass(cls, base) and cls is not base}


def make_with(cls, values, **optional):
    """An instance, with each argument that it requires taken from `values` by its name."""
    parameters = inspect.signature(cls.__init__).parameters
    required = [p for p in list(parameters.values())[1:] if p.default is p.empty]
    names = [p.name for p in required if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
    given = {name: value for name, value in optional.items() if name in parameters}
    return cls(**{name: values[name]() for name in names}, **given)


class OwnOptimizer(optimizers.SGD):
    """It fills a list after assigning it, and a variable after making it."""

    def build(self, weights):
        super().build(weights)
        self.helpers = []
        self.helpers.append(optimizers.Adam())
        self.helpers[0].build(weights)
        self.anchor = self.add_variable([], name="anchor")
        self.anchor.assign(tf.reduce_sum(weights[0]))

    def update_step(self, gradient, variable, *rest):
        self.helpers[0].update_step(gradient * self.anchor, variable, *rest)


OPTIMIZERS = classes_in(optimizers, optimizers.Optimizer) | (
    {} if LEGACY else {"Own": OwnOptimizer}
)
OPTIMIZER_ARGUMENTS = {
    "inner_optimizer": optimizers.Adam,
    "optimizer_map": lambda: optimizers.OptimizerMap(
        optimizers.Adam(), {".*bias": optimizers.SGD(momentum=0.9)}
    ),
}


class Training:
    def __init__(self, cls):
        self.model = keras.Sequential(
            [keras.Input([3]), layers.Dense(2, name="a"), layers.Dense(1, name="b")], name="m"
        )
        self.optimizer = make_with(cls, OPTIMIZER_ARGUMENTS, dynamic_growth_steps=2, momentum=0.5)
        self.objects = {"model": self.model, "optimizer": self.optimizer}

    def step(self):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((self.model(X) - 1) ** 2)
            loss = loss if LEGACY else self.optimizer.scale_loss(loss)
        weights = self.model.trainable_weights
        if LEGACY and isinstance(self.optimizer, optimizers.Nadam):
            self.optimizer.build(weights)
            self.optimizer._u_product_counter = -99  # A Python counter, which the manual lists.
        self.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))


@util.parameterized.named_parameters(util.table(OPTIMIZERS.items(), fast_step=4))
class OptimizerTest(util.TestCase):
    def test_the_next_steps_are_the_same(self, cls):
        saved = Training(cls)
        for _ in range(3):
            saved.step()
        with self.assertSilent():
            tce.Checkpoint(**saved.objects).write(self.prefix)
            by_name = tce.Saver(saved.objects).save(None, self.dir / "saver")
            built, unbuilt, traced, by_saver, warm = runs = [Training(cls) for _ in range(5)]
            self.assertRaisesRegex(
                tce.errors.MismatchError,
                "Build",
                tce.Saver(by_saver.objects).restore,
                None,
                by_name,
            )
            built.step(), by_saver.step()
            for run in (built, unbuilt, traced):
                tce.Checkpoint(**run.objects).read(self.prefix, strict=True)
            tce.Saver(by_saver.objects).restore(None, by_name)
            try:
                tce.warm_start(warm.model, self.prefix, optimizer=warm.optimizer)
            except tce.errors.MismatchError as error:  # It brings one optimizer, not several.
                self.assertIn("several optimizers", str(error))
                runs.remove(warm)
            traced.step = tf.function(traced.step, autograph=False)
            for run in [saved, *runs] * 2:
                run.step()
        for run in runs:
            compare = self.assertAllClose if run is traced else self.assertAllEqual
            for found, expected in zip(run.model.weights, saved.model.weights, strict=True):
                compare(found.numpy(), expected.numpy())
        for run in (built, unbuilt, by_saver):
            self.assertSameValues(run.optimizer.variables, saved.optimizer.variables)


LAYER_ARGUMENTS = {
    **dict.fromkeys(
        ["units", "filters", "num_heads", "key_dim", "head_dim", "output_dim"], lambda: 2
    ),
    **dict.fromkeys(["num_query_heads", "num_key_value_heads", "height", "width"], lambda: 2),
    **dict.fromkeys(["rate", "stddev", "factor", "height_factor", "width_factor"], lambda: 0.4),
    "kernel_size": lambda: 1,
    "input_dim": lambda: 5,
    "value_range": lambda: (0, 1),
    "equation": lambda: "ab,bc->ac",
    "output_shape": lambda: 2,
    "cell": lambda: layers.GRUCell(2, dropout=0.5),
    "cells": lambda: [layers.LSTMCell(2), layers.GRUCell(2)],
    "layers": lambda: [layers.Normalization(), layers.Dense(2)],
    "layer": lambda: layers.Dense(2),
}
TF_IDF = {"output_mode": "tf_idf"}
SPECIAL_LAYERS = {
    "Bidirectional": lambda: layers.Bidirectional(layers.LSTM(2)),
    "Discretization": lambda: layers.Discretization(num_bins=3),
    "FeatureSpace": lambda: keras.utils.FeatureSpace(
        {"text": "string_categorical", "size": "float_normalized", "bin": "float_discretized"}
    ),
    "GroupNormalization": lambda: layers.GroupNormalization(1),
    "RandomPosterization": lambda: layers.RandomPosterization((2, 6)),
    "STFTSpectrogram": lambda: layers.STFTSpectrogram("log", 2, 1, 2, window=None),
    "StatefulGRU": lambda: layers.GRU(2, stateful=True),
    "TfIdf": lambda: layers.TextVectorization(**TF_IDF),
    "TfIdfPadded": lambda: layers.TextVectorization(9, pad_to_max_tokens=True, **TF_IDF),
}
LAYERS = {
    **{
        name: lambda cls=cls: make_with(cls, LAYER_ARGUMENTS)
        for name, cls in classes_in(layers, layers.Layer).items()
    },
    **SPECIAL_LAYERS,
}
# These wrap a model of another framework, or one from a file.
FOREIGN = {"FlaxLayer", "JaxLayer", "TFSMLayer", "TorchModuleWrapper", "Wrapper"}
# An abstract class, two that legacy Keras lacks, and one that it does not initialize as a layer.
NOT_IN_LEGACY = {"AbstractRNNCell", "RandomPosterization", "STFTSpectrogram", "FeatureSpace"}


def candidate_inputs():
    """Arguments of a call, of which a layer takes the first that suits it."""
    rng = np.random.default_rng(0)
    floats = [
        rng.uniform(size=s).astype("f")
        for s in [(4, 3), (4, 4, 1), (4, 4, 4, 3), (2,) * 5, (2,) * 6]
    ]
    yield from ([tf.constant(x)] for x in floats)
    yield from ([tf.constant(floats[1])] * 2, [[tf.constant(floats[1])] * 2], [tf.constant(TEXTS)])
    state = tf.constant(X[:, :2])
    yield from ([tf.constant(X), s] for s in ([state] * 2, [[state] * 2, state], [state]))
    yield [{"text": tf.constant(TEXTS), "size": tf.constant(X[:, 0]), "bin": tf.constant(X[:, 1])}]


def prepared(make, inputs):
    layer = make()
    if hasattr(layer, "adapt"):
        is_table = isinstance(inputs[0], dict)
        layer.adapt(tf.data.Dataset.from_tensors(inputs[0]) if is_table else inputs[0])
    call(layer, inputs)
    return layer


def call(layer, inputs):
    is_plain = (
        isinstance(inputs[0], dict) or "training" not in inspect.signature(layer.call).parameters
    )
    outputs = layer(*inputs, **({} if is_plain else {"training": True}))
    return [np.asarray(output) for output in tf.nest.flatten(outputs)]


def has_state(cls):
    """Judged by its source, so that a class which cannot be made here is not passed over."""
    bases = [base for base in cls.__mro__ if issubclass(base, layers.Layer)][:-1]
    own = [base for base in bases if base.__name__ not in ("DataLayer", "TFDataLayer")]
    source = re.sub(r'(?s)""".*?"""', "", "".join(map(inspect.getsource, own)))
    words = ("add_weight(", "SeedGenerator(", "def adapt", "_random_generator", "Cell(", "Dense(")
    return any(word in source for word in words) or issubclass(cls, layers.Wrapper)


STATEFUL = [
    name
    for name in LAYERS
    if name not in FOREIGN
    and not (LEGACY and name in NOT_IN_LEGACY)
    and (has_state(getattr(layers, name)) if hasattr(layers, name) else name in SPECIAL_LAYERS)
]


@util.parameterized.named_parameters(util.table(((name, name) for name in STATEFUL), fast_step=9))
class LayerTest(util.TestCase):
    def test_the_outputs_are_the_same(self, name):
        if LEGACY:
            keras.backend.experimental.enable_tf_random_generator()
            self.addCleanup(keras.backend.experimental.disable_tf_random_generator)
            tf.random.set_seed(1)
        make, saved = LAYERS[name], None
        for inputs in candidate_inputs():
            with contextlib.suppress(
                ValueError, TypeError, LookupError, AttributeError, tf.errors.OpError
            ):
                saved = prepared(make, inputs)
                break
        self.assertIsNotNone(saved, "Give this class an entry in SPECIAL_LAYERS.")
        for weight in saved.weights:
            if hasattr(weight, "assign") and tf.as_dtype(weight.dtype).is_floating:
                weight.assign(weight * 0.5 + 0.25)
        keras_refresh(saved)
        built, unbuilt, by_saver, warm = restored = [
            prepared(make, inputs),
            make(),
            *(prepared(make, inputs) for _ in "ab"),
        ]
        step = tf.Variable(1)
        with self.assertSilent():
            tce.Checkpoint(layer=saved, step=step).write(self.prefix)
            for layer in (built, unbuilt):
                tce.Checkpoint(layer=layer, step=step).read(self.prefix, strict=True)
            by_name = tce.Saver({"layer": saved, "step": step}).save(None, self.dir / "saver")
            tce.Saver({"layer": by_saver, "step": step}).restore(None, by_name)
            is_all_weights = len(saved.weights) == len(saved.variables) > 0
            is_all_weights &= not {"get_vocabulary", "bin_boundaries"} & set(dir(saved))
            if is_all_weights and not isinstance(saved, layers.RNN) or name == "LSTM":
                tce.warm_start(warm, self.prefix, source="layer")
            else:  # A warm start leaves seeds, vocabularies and an RNN's state as they are.
                restored.remove(warm)
            expected = call(saved, inputs)
            for how, layer in zip(
                ["built", "unbuilt", "Saver", "warm_start"], restored, strict=False
            ):
                for found, wanted in zip(call(layer, inputs), expected, strict=True):
                    self.assertAllEqual(found, wanted, how)


def keras_refresh(layer):
    """What Keras itself would do after loading the weights that the test has changed."""
    for part in [layer, *getattr(layer, "preprocessors", {}).values()]:
        if isinstance(part, layers.Normalization):
            part.finalize_state()
        elif hasattr(lookup := getattr(part, "_lookup_layer", None), "idf_weights"):
            lookup.idf_weights_const = lookup.idf_weights.value()


if __name__ == "__main__":
    tf.test.main()
