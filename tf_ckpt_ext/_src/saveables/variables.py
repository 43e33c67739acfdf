"""A variable, whether it is TensorFlow's or Keras's."""

from __future__ import annotations

import tensorflow as tf

from tf_ckpt_ext._src import compat

KINDS = (compat.KerasVariable, tf.Variable)
DISTRIBUTED = (tf.distribute.DistributedValues, compat.ShardedVariable)
PLAIN = (compat.ResourceVariable, compat.UnliftedVariable)


def is_variable(obj: object) -> bool:
    return isinstance(obj, KINDS)


def is_trainable(obj: compat.Trackable) -> bool:
    return is_variable(obj) and obj.trainable


def unwrapped(obj: compat.Trackable) -> compat.Trackable:
    """Returns a Keras variable's `tf.Variable`, if it has one yet.

    `.value` could be a cast or a copy.
    """
    if type(obj) in PLAIN or not isinstance(obj, compat.KerasVariable):
        return obj
    variable = compat.backend_variable(obj)
    if variable is None:
        return obj
    return variable


def first_copy(obj: compat.Trackable) -> compat.Trackable:
    """Returns a variable as this worker's first replica has it. Reading all takes all workers."""
    variable = unwrapped(obj)
    if isinstance(variable, tf.distribute.DistributedValues):
        return variable.distribute_strategy.experimental_local_results(variable)[0]
    return variable


def name_of(obj: compat.Trackable) -> str:
    """Returns the name by which the user and a Saver know a variable. Empty for anything else."""
    if type(obj) in PLAIN or isinstance(obj, tf.Variable):
        return obj.name.partition(":")[0]
    if not isinstance(obj, compat.KerasVariable):
        return ""
    return obj.path
