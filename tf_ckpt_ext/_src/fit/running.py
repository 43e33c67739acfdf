"""What a checkpoint of the model lacks: an epoch's metrics, and each replica's own statistics."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.runtime import cluster
from tf_ckpt_ext._src.saveables import variables


def values(model: tf.keras.Model, is_in_epoch: bool) -> list[np.ndarray]:
    """Returns those of all workers, in the workers' order. Every worker must call this."""
    own = [np.asarray(variable.numpy()) for variable in _variables(model, is_in_epoch)]
    strategy = model.distribute_strategy
    replicas = strategy.num_replicas_in_sync
    if cluster.workers() == 1 or replicas == 1 or not own:
        return own
    # As one exact row, because TensorFlow traces a new function for each gather.
    row = np.concatenate(own, axis=None, dtype=np.float64)
    rows = strategy.experimental_distribute_values_from_function(lambda _: tf.constant(row[None]))
    ends = np.cumsum([value.size for value in own])
    gathered = []
    for workers_row in strategy.gather(rows, axis=0).numpy()[:: replicas // cluster.workers()]:
        for part, value in zip(np.split(workers_row, ends), own, strict=False):
            gathered.append(part.reshape(value.shape).astype(value.dtype))
    return gathered


def restore(model: tf.keras.Model, is_in_epoch: bool, saved: Sequence[np.ndarray]) -> bool:
    """Returns False, and assigns nothing, if the metrics or the replicas have changed."""
    running = _variables(model, is_in_epoch)
    if [variable.shape for variable in running] * cluster.workers() != [v.shape for v in saved]:
        return False
    own = saved[cluster.rank() * len(running) :]
    for variable, value in zip(running, own, strict=False):
        variable.assign(value)
    return True


def _variables(model: tf.keras.Model, is_in_epoch: bool) -> list[tf.Variable]:
    """Those that a checkpoint leaves out, or of which it keeps only the replicas' aggregate."""
    strategy = model.distribute_strategy
    running = compat.step_counters(model)
    if is_in_epoch:
        for metric in model.metrics:
            running += metric.variables
    if strategy.num_replicas_in_sync > 1:
        on_read = tf.VariableSynchronization.ON_READ
        running += [v for v in model.variables if variables.unwrapped(v).synchronization == on_read]
    local_copies = []
    for variable in running:
        local_copies += strategy.experimental_local_results(variables.unwrapped(variable))
    return local_copies
