"""One small checkpoint of every kind that we write.

`python -m tests.goldens DIR` writes them, and `python -m tests.workers DIR golden_workers`, in a
network namespace, that of two workers. A later release may add a folder to tests/golden, and
must never change one.
"""

import collections
import contextlib
import json
import pathlib
import sys

import numpy as np
import tensorflow as tf

import tf_ckpt_ext as tce
from tests import util  # noqa: F401  It sets up the devices.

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


def epoch_from(epoch, start):
    return tf.data.Dataset.range(10 * epoch + start, 10 * epoch + 3)


def history(directory):
    checkpoint = tce.Checkpoint(step=tf.Variable(0), frozen=tf.Variable(tf.range(8)))
    return tce.CheckpointManager(checkpoint, directory, 2, keep_every_n_steps=3, incremental=True)


def fit(directory, initial_weight, callbacks=()):
    initializer = tf.keras.initializers.Constant(initial_weight)
    line = tf.keras.Sequential([layers.Input([1]), layers.Dense(1, kernel_initializer=initializer)])
    line.compile("adam", "mse")
    x = np.arange(6.0).reshape(6, 1)
    options = {"batch_size": 2, "shuffle": False, "epochs": 3, "verbose": 0, "save_freq": 1}
    options["callbacks"] = [tf.keras.callbacks.EarlyStopping("loss"), *callbacks]
    return line, tce.fit(line, x, 2 * x, directory=directory, **options)


def write_since_the_second_release(folder):
    seen = {"ids": np.arange(3), "pair": (b"a", {1})}
    state = tce.State(step=7, rng=np.random.default_rng(1), seen=seen)
    lookup = layers.StringLookup()
    lookup.adapt(["b", "b", "a"])
    tce.Checkpoint(state=state, lookup=lookup).save(folder / "plain/m")
    data = tce.ResumableDataset(epoch_from)
    list(data)
    tce.Checkpoint(data=skipped(data, 1)).save(folder / "function/m")
    manager = history(folder / "history")
    for step in (3, 4, 5):
        manager.checkpoint.step.assign(step)
        manager.save(step)
    manager.rollback(folder / "history/ckpt-4")
    stop = tf.keras.callbacks.LambdaCallback(
        on_train_batch_begin=lambda batch, logs: batch == 2 and sys.exit()
    )
    with contextlib.suppress(SystemExit):
        fit(folder / "fit", 0.0, [stop])


def towers(dropout=False):
    """With LoRA, and branches that only the record of their connections tells apart."""
    x, tuned = layers.Input([2]), layers.Dense(2)
    left, right = tuned(x), layers.Dense(2)(x)
    right = layers.Dropout(0.1)(right) if dropout else right
    return tf.keras.Model(x, layers.Concatenate()([left, right])), tuned


def replicated():
    strategy = tf.distribute.MirroredStrategy(["/cpu:0", "/cpu:1"])
    with strategy.scope():
        variable = tf.Variable(0, trainable=False)
    data = strategy.experimental_distribute_dataset(tf.data.Dataset.range(12).batch(6))
    return tce.Checkpoint(v=variable, data=tce.ResumableDataset(data))


def halving():
    callback = tf.keras.callbacks.LambdaCallback(
        on_train_end=lambda logs: callback.model.set_weights([np.full([1, 1], 0.5), np.zeros(1)])
    )
    return callback


def write_since_the_third_release(folder):
    rows = collections.deque([(np.full(2, n), n, {"done": n == 9}) for n in range(64)], 99)
    tce.Checkpoint(state=tce.State(rows=rows, last=rows[-1][0])).save(folder / "columns/m")
    built, tuned = towers()
    tuned.enable_lora(1, lora_alpha=3)
    built.set_weights([np.ones(weight.shape) for weight in built.get_weights()])
    tce.Checkpoint(model=built).save(folder / "wiring/m")
    checkpoint = replicated()
    checkpoint.v.values[1].assign(7), skipped(checkpoint.data, 1)
    checkpoint.save(folder / "replicas/m")
    manager = tce.CheckpointManager(tce.Checkpoint(), folder / "reports", 3, best_metric="loss")
    tce.report_metrics(manager.save(), {"loss": 1}), manager.save()
    fit(folder / "final", 0.0, [halving()])


def noisy_rows():
    rows = tf.data.Dataset.range(12).shuffle(12)
    return rows.map(lambda x: 1000 * x + tf.random.uniform([], 0, 1000, tf.int64), 2).batch(2)


def unseeded_loop(directory, rate=0.5):
    """Returns a manager, and a function that draws from all that it saves."""
    module = tf.Module()
    module.rng = np.random.default_rng()
    data = tce.ResumableDataset(noisy_rows())
    iterator = iter(tce.reproducible(noisy_rows().repeat()))
    optimizer = tf.keras.optimizers.SGD(rate)
    checkpoint = tce.Checkpoint(module=module, data=data, it=iterator, optimizer=optimizer)

    @tce.function
    def noise():
        return tf.random.uniform([3], 0, 1000, tf.int64)

    def draw():
        tensors = [next(iter(data)), next(iterator), noise()]
        numbers = [int(module.rng.integers(1000)), np.random.randint(1000)]
        return numbers + [tensor.numpy().tolist() for tensor in tensors]

    return tce.CheckpointManager(checkpoint, directory, 1), draw


def diverging(directory):
    return tce.CheckpointManager(tce.Checkpoint(weight=tf.Variable(1.0)), directory, 1)


class Counting(tf.keras.callbacks.Callback):
    steps = 0

    def on_train_batch_end(self, batch, logs=None):
        self.steps += 1


def write_since_the_fourth_release(folder):
    tf.random.set_seed(None)
    manager, draw = unseeded_loop(folder / "unseeded")
    draw(), manager.save()
    (folder / "unseeded.json").write_text(json.dumps([draw() for _ in range(8)]))
    manager = diverging(folder / "spared")
    manager.save(), manager.checkpoint.weight.assign(np.nan), manager.save(), manager.save()
    optimizer = tf.keras.optimizers.Adam()
    tce.Saver({"optimizer": optimizer}).save(None, folder / "wholes/m")
    fit(folder / "attributes", 0.0, [Counting()])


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
    write_since_the_second_release(pathlib.Path(sys.argv[1]))
    write_since_the_third_release(pathlib.Path(sys.argv[1]))
    write_since_the_fourth_release(pathlib.Path(sys.argv[1]))
