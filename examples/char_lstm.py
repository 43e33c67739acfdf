"""Trains a character-level LSTM. Kill it at any time: run again, it goes on as if nothing happened.

The shuffle, the crops, the noise and the dropout all resume, and none has a seed.

python examples/char_lstm.py RUN_DIR [--text FILE]
"""

import argparse
import pathlib
from pydoc_data import topics

import keras
import numpy as np
import tensorflow as tf

import tf_ckpt_ext as tce

LENGTH, BATCH = 48, 32

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("directory", type=pathlib.Path)
parser.add_argument("--text", type=pathlib.Path, help="by default, Python's own documentation")
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--characters", type=int, default=120_000, help="how much of the text to use")
args = parser.parse_args()

text = args.text.read_bytes() if args.text else "".join(topics.topics.values()).encode()
characters = np.frombuffer(text[: args.characters], np.uint8).astype(np.int32)
lines = tf.data.Dataset.from_tensor_slices(characters).batch(LENGTH + 9, drop_remainder=True)
crops = lines.shuffle(1000).map(
    lambda line: tf.image.random_crop(line, [LENGTH + 1]), num_parallel_calls=tf.data.AUTOTUNE
)
data = tce.ResumableDataset(crops.batch(BATCH).prefetch(2))

cells = [
    tce.rnn.DropoutWrapper(keras.layers.LSTMCell(96), output_keep_prob=0.9),
    tce.rnn.ResidualWrapper(tce.rnn.DropoutWrapper(keras.layers.LSTMCell(96), 0.9)),
]
model = keras.Sequential(
    [
        keras.layers.Embedding(256, 32),
        keras.layers.RNN(tce.rnn.MultiRNNCell(cells), return_sequences=True),
        keras.layers.Dense(256),
    ]
)
optimizer = keras.optimizers.Adam(0.01)


@tce.function(input_signature=[tf.TensorSpec([None, LENGTH + 1], tf.int32)])
def train_step(batch):
    inputs = batch[:, :-1]
    inputs = tf.where(tf.random.uniform(tf.shape(inputs)) < 0.02, 0, inputs)  # Typing errors.
    with tf.GradientTape() as tape:
        logits = model(inputs, training=True)
        loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(batch[:, 1:], logits))
    optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
    return loss


manager = tce.CheckpointManager(
    tce.Checkpoint(model=model, optimizer=optimizer, data=data),
    args.directory,
    max_to_keep=3,
    step_counter=optimizer.iterations,
    checkpoint_interval=20,
    async_save=True,
    check_resume=True,
)
if path := manager.restore_or_initialize():
    print(f"resumed from {path}: epoch {data.epoch}, batch {data.position}", flush=True)

with manager.save_on_preemption():
    for epoch in range(data.epoch, args.epochs):
        for batch in data:
            loss = train_step(batch)
            if manager.save():
                print(
                    f"epoch {epoch} step {optimizer.iterations.numpy()} loss {loss:.3f}", flush=True
                )
manager.save(check_interval=False)
manager.sync()
