"""One small checkpoint of every kind that we write.

`python -m tests.goldens DIR` writes them. A later release may add a folder to tests/golden, and
must never change one.
"""

import pathlib
import sys

import numpy as np
import tensorflow as tf

import tf_ckpt_ext as tce

layers = tf.keras.layers


def pipeline(stop=8):
    return tf.data.Dataset.range(stop).shuffle(4, seed=1).map(lambda x: x * 2).batch(2)


def model():
    stacked = layers.RNN([layers.GRUCell(2), layers.GRUCell(2)])
    built = tf.keras.Sequential(
        [layers.Input([1, 2]), layers.Dense(2), layers.Dropout(0.5), stacked]
    )
    optimizer = tf.keras.optimizers.Adam()
    optimizer.build(built.trainable_variables)
    return tce.Checkpoint(model=built, optimizer=optimizer), built.variables + optimizer.variables


def cells():
    wrapped = tce.rnn.DropoutWrapper(tce.rnn.ResidualWrapper(layers.LSTMCell(2)), 0.5)
    layer = layers.RNN(tce.rnn.MultiRNNCell([wrapped]))
    layer(tf.ones([1, 1, 2]))
    return tce.Checkpoint(rnn=layer), layer.variables


def skipped(stream, count):
    for _ in range(count):
        next(iter(stream))
    return stream


def write(folder):
    tce.Saver({"v": tf.Variable([1.0, 2.0])}).save(None, folder / "saver/m", 3)
    for make in (model, cells):
        checkpoint, variables = make()
        for number, variable in enumerate(variables, start=1):
            variable.assign(np.full(variable.shape, number))
        checkpoint.save(folder / make.__name__ / "m")
    iterator = skipped(iter(pipeline()), 1)
    tce.Checkpoint(it=iterator).save(folder / "iterator/m")
    tce.Saver([tce.IteratorSaveable(iterator, embed_dataset=True)]).save(
        None, folder / "embedded/m"
    )
    (folder / "iterator.string").write_bytes(tce.serialize_iterator(iterator).numpy())
    for mode in ("state", "replay"):
        data = tce.ResumableDataset(pipeline(), mode=mode)
        list(data)
        tce.Checkpoint(data=skipped(data, 1)).save(folder / mode / "m")
    tf.keras.utils.set_random_seed(1)
    checkpoint = tce.Checkpoint(random=tce.GlobalRandomState())
    manager = tce.CheckpointManager(checkpoint, folder / "metrics", 1, best_metric="loss")
    manager.save(metrics={"loss": 1}), manager.save(metrics={"loss": 2})
    tce.save_dataset(tf.data.Dataset.range(6), folder / "snapshot", "GZIP", lambda x: x % 2)


if __name__ == "__main__":
    write(pathlib.Path(sys.argv[1]))
