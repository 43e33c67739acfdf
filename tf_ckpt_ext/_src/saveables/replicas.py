"""The copies of a distributed variable, which differ if each replica updates its own."""

from __future__ import annotations

import tensorflow as tf

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.runtime import cluster
from tf_ckpt_ext._src.saveables import capture, shapes
from tf_ckpt_ext._src.storage import records

# Before a variable's key: all its copies, stacked in the order of the replicas. 1 is the version.
PREFIX = records.PREFIX + "replicas/1/"


def variable_of(saveable: compat.SaveableObject) -> tf.Variable | None:
    """Returns the variable of one of TensorFlow's saveables, if it has several copies."""
    if type(saveable).__module__.startswith("tensorflow."):
        for variable in shapes.variables(saveable):
            if isinstance(variable, tf.distribute.DistributedValues) and count(variable) > 1:
                return variable
    return None


def count(variable: tf.Variable) -> int:
    strategy = variable.distribute_strategy
    if compat.uses_coordinator(strategy):
        return 1
    return strategy.num_replicas_in_sync


def read(variable: tf.Variable, saved: tf.Tensor) -> list[tf.Tensor]:
    """Returns this worker's copies. Equal mirrored ones stay on their devices, and give `saved`."""
    copies = variable.values
    first, *others = copies
    is_mirrored = variable.synchronization != tf.VariableSynchronization.ON_READ
    if is_mirrored and all(_are_equal(first, other) for other in others):
        return [saved] * len(copies)
    return capture.read_variables(copies)


def _are_equal(first: tf.Variable, other: tf.Variable) -> bool:
    with tf.device(other.device):
        return bool(tf.reduce_all(tf.equal(first, other)))


def assign(variable: tf.Variable, stacked: tf.Tensor) -> None:
    """Gives each of this worker's copies its row."""
    for row, copy in enumerate(variable.values, cluster.rank() * len(variable.values)):
        with tf.device(copy.device):
            copy.assign(stacked[row])


def is_integer_sum(variable: tf.Variable) -> bool:
    """TensorFlow shares one out among the replicas, and drops the remainder."""
    is_on_read = variable.synchronization == tf.VariableSynchronization.ON_READ
    is_sum = variable.aggregation == tf.VariableAggregation.SUM
    return is_on_read and is_sum and variable.dtype.is_integer


def shared_out(total: tf.Tensor, replicas: int) -> tf.Tensor:
    return tf.stack([total // replicas + total % replicas] + [total // replicas] * (replicas - 1))
