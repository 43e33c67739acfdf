"""The same models in Keras 2 and Keras 3, and TF1's cells.

`python -m tests.warm_start.old_models DIR`, under legacy Keras, writes their files and outputs.
"""

import itertools
import pathlib
import sys

import numpy as np
import tensorflow as tf

keras, L, v1 = tf.keras, tf.keras.layers, tf.compat.v1


def one(shape, *layers):
    return keras.Sequential([keras.Input(shape), *layers]), shape


def attending(layer):
    x = keras.Input([3, 4])
    is_pair = isinstance(layer, L.Attention | L.AdditiveAttention)
    return keras.Model(x, layer([x, x]) if is_pair else layer(x, x)), [3, 4]


def branches():
    x, shared = keras.Input([4]), L.Dense(4)
    inner = keras.Sequential([L.Dense(4), L.Dropout(0.0), L.Dense(4)])
    return keras.Model(x, L.Add()([shared(inner(x)), L.Dense(4)(shared(x))])), [4]


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.last, self.parts = L.Dense(2), [L.Dense(4), L.Activation("tanh"), L.Dense(4)]
        self.by_name = {"norm": L.LayerNormalization()}
        self.scale = self.add_weight(name="gain", shape=[4], initializer="ones")

    def call(self, x):
        for part in self.parts:
            x = part(x)
        return self.last(self.by_name["norm"](x) * self.scale)


def convolutions(rank):
    shape = [4] * rank + [2]
    names = [f"Conv{rank}D", f"Conv{rank}DTranspose", *[f"SeparableConv{rank}D"] * (rank < 3)]
    layers = [getattr(L, name)(2, 2) for name in names]
    return one(shape, *layers, *([getattr(L, f"DepthwiseConv{rank}D")(2)] if rank < 3 else []))


GATE = {"recurrent_activation": "sigmoid"}  # The default of ConvLSTM differs between the two.
MODELS = {
    "dense": lambda: one([4], L.Dense(3), L.PReLU(), L.EinsumDense("ab,bc->ac", 2, bias_axes="c")),
    "conv1": lambda: convolutions(1),
    "conv2": lambda: convolutions(2),
    "conv3": lambda: convolutions(3),
    "norms": lambda: one(
        [3, 4],
        L.Normalization(),
        L.BatchNormalization(),
        L.LayerNormalization(),
        L.GroupNormalization(2),
    ),
    "spectral": lambda: one([4], L.SpectralNormalization(L.Dense(3))),
    "embedding": lambda: one([3], L.Embedding(5, 2)),
    "multi_head": lambda: attending(L.MultiHeadAttention(2, 2)),
    "attention": lambda: attending(L.Attention(use_scale=True, score_mode="concat")),
    "additive": lambda: attending(L.AdditiveAttention()),
    "recurrent": lambda: one(
        [3, 4], *(cls(3, return_sequences=True) for cls in (L.SimpleRNN, L.GRU, L.LSTM))
    ),
    "cells": lambda: one([3, 4], L.RNN([L.LSTMCell(3), L.GRUCell(2), L.SimpleRNNCell(2)])),
    "wrappers": lambda: one([3, 4], L.TimeDistributed(L.Dense(3)), L.Bidirectional(L.GRU(2))),
    "conv_lstm1": lambda: one([2, 3, 2], L.ConvLSTM1D(2, 2, **GATE)),
    "conv_lstm2": lambda: one([2, 3, 3, 2], L.ConvLSTM2D(2, 2, **GATE)),
    "conv_lstm3": lambda: one([2, 2, 2, 2, 2], L.ConvLSTM3D(2, 2, **GATE)),
    "functional": branches,
    "subclassed": lambda: (Subclassed(), [4]),
}
OPTIMIZERS = {"Adam": {}, "SGD": {"momentum": 0.9}, "RMSprop": {"momentum": 0.5, "centered": True}}
# A model, an optimizer, and whether that is of Keras 2's first generation.
CASES = [(name, "Adam", False) for name in MODELS if name not in ("subclassed", "wrappers")]
CASES += itertools.product(["subclassed", "wrappers"], OPTIMIZERS, [False, True])
CELLS = ["BasicRNNCell", "BasicLSTMCell", "LSTMCell", "GRUCell"]


def keras_files(name, is_first):
    """Keras 2 writes no whole .h5 file of a subclass, and a first optimizer only to such a file."""
    if name == "subclassed":
        return ["-weights.hdf5"] + [".weights.h5"] * (not is_first)
    return [".h5"] + [".keras"] * (not is_first)


def inputs(shape):
    return np.random.default_rng(0).uniform(0, 4, [2, *shape]).astype("float32")


def train(model, optimizer, x):
    with tf.GradientTape() as tape:
        output = model(x)
        loss = tf.reduce_mean(
            (output - np.random.default_rng(1).normal(size=output.shape).astype("f")) ** 2
        )
    weights = model.trainable_variables
    # Dense, since Keras 2's Adam squares the rows of a sparse gradient before it adds them up.
    gradients = map(tf.convert_to_tensor, tape.gradient(loss, weights))
    optimizer.apply_gradients(zip(gradients, weights, strict=True))


def write_keras_2(folder, name, optimizer_name, is_first):
    model, shape = MODELS[name]()
    x, rng = inputs(shape), np.random.default_rng(2)
    model(x)
    for weight in model.weights:
        if weight.dtype.is_floating:
            weight.assign_add(rng.uniform(0, 0.2, weight.shape))
    if name == "norms":
        model.layers[0].finalize_state()
    family = keras.optimizers.legacy if is_first else keras.optimizers
    model.compile(getattr(family, optimizer_name)(0.003, **OPTIMIZERS[optimizer_name]))
    for _ in range(2):
        train(model, model.optimizer, x)
    prefix = f"{folder}/{name}-{optimizer_name}-{is_first}"
    model.save_weights(prefix)
    for suffix in keras_files(name, is_first):
        (model.save_weights if "weights" in suffix else model.save)(prefix + suffix)
    if name == "functional":
        model.save(f"{folder}/saved_model")
    before = model(x)
    train(model, model.optimizer, x)
    np.save(f"{prefix}.npy", [before, model(x)])


def write_tf1(folder):
    cells, outputs = v1.nn.rnn_cell, {}
    with tf.Graph().as_default(), v1.Session() as session:
        x = tf.constant(inputs([3, 4]))
        made = {name: getattr(cells, name)(3) for name in CELLS}
        made["stack"] = cells.MultiRNNCell([cells.LSTMCell(3), cells.GRUCell(2)])
        made["peepholes"] = cells.LSTMCell(3, use_peepholes=True)
        made["projection"] = cells.LSTMCell(3, num_proj=2)
        for name, cell in made.items():
            outputs[name] = v1.nn.dynamic_rnn(cell, x, dtype=tf.float32, scope=name)[0]
        table = v1.get_variable("embedding", [6, 2], partitioner=v1.fixed_size_partitioner(2))
        outputs["embedding"] = tf.convert_to_tensor(table)
        update = v1.train.AdamOptimizer(0.3).minimize(sum(map(tf.reduce_sum, outputs.values())))
        session.run(v1.global_variables_initializer()), session.run(update)
        v1.train.Saver().save(session, f"{folder}/tf1")
        old = {
            variable.op.name.replace("kernel", "weights").replace("bias", "biases"): variable
            for variable in v1.trainable_variables()
            if "embedding" not in variable.name
        }
        v1.train.Saver(old).save(session, f"{folder}/tf1-old")
        np.savez(f"{folder}/tf1.npz", **session.run(outputs))


if __name__ == "__main__":
    keras.utils.set_random_seed(0)
    for case in CASES:
        write_keras_2(pathlib.Path(sys.argv[1]), *case)
    write_tf1(sys.argv[1])
