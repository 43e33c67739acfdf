"""Trains on several workers. Each runs this with its own TF_CONFIG and the same, shared directory.

    export TF_CONFIG='{"cluster": {"worker": ["a:2222", "b:2222"]},
                       "task": {"type": "worker", "index": 0}}'
    python examples/multi_worker.py RUN_DIR

If a worker dies, restart them all: they resume from one step, and end as they would have.
"""

import sys

import keras
import numpy as np
import tensorflow as tf

import tf_ckpt_ext as tce

EPOCHS, BATCH = 4, 16

strategy = tf.distribute.MultiWorkerMirroredStrategy()

x = np.sin(np.arange(320 * 8, dtype="float32") ** 2).reshape(320, 8)
dataset = tf.data.Dataset.from_tensor_slices((x, x.sum(1, keepdims=True)))
dataset = dataset.shuffle(320).batch(BATCH, drop_remainder=True)
data = tce.ResumableDataset(strategy.experimental_distribute_dataset(dataset))

with strategy.scope():
    layers = [keras.layers.Dense(32, "relu"), keras.layers.Dropout(0.1), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input([8]), *layers])
    optimizer = keras.optimizers.Adam(0.01)
    optimizer.build(model.trainable_variables)


def replica_step(inputs, targets):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum((model(inputs, training=True) - targets) ** 2) / BATCH
    optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
    return loss


@tce.function
def train_step(batch):
    return strategy.reduce("sum", strategy.run(replica_step, batch), None)


manager = tce.CheckpointManager(
    tce.Checkpoint(model=model, optimizer=optimizer, data=data),
    sys.argv[1],
    max_to_keep=2,
    step_counter=optimizer.iterations,
    checkpoint_interval=7,
    async_save=True,
    check_resume=True,
)
if path := manager.restore_or_initialize():
    print(f"resumed from {path}", flush=True)
with manager.save_on_preemption():  # SIGTERM to any worker saves, and stops all.
    for epoch in range(data.epoch, EPOCHS):
        for batch in data:
            loss = train_step(batch)
            if manager.save():  # Every worker calls this. Only the chief writes.
                step = optimizer.iterations.numpy()
                print(f"epoch {epoch} step {step} loss {loss:.4f}", flush=True)
manager.save(check_interval=False)
manager.sync()
