"""The seeds of a DropoutWrapper's masks. All follow from one variable: a seed and a counter."""

from __future__ import annotations

import collections
import random

import tensorflow as tf

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.objects import seeds
from tf_ckpt_ext._src.rnn import base


def create(seed: int | None, name: str) -> MaskSeeds:
    """Returns the seeds for a new wrapper, of the kind that the program needs."""
    is_eager = tf.compat.v1.executing_eagerly_outside_functions()
    if seed is None and not is_eager and tf.compat.v1.get_default_graph().seed is not None:
        seed = hash(tf.compat.v1.random.get_seed(None)) % 2**31
    if seed is None:
        seed = random.randrange(2**31)
    kind = MaskSeeds if is_eager else SessionMaskSeeds
    return kind(int(seed), name)


class MaskSeeds:
    """Counts each draw. Eager code and tf.function run the draws in the order of the program."""

    def __init__(self, seed: int, name: str) -> None:
        if base.LEGACY:
            self.variable = tf.Variable([seed, 0], dtype=tf.int64, trainable=False, name=seeds.NAME)
            self.tracked = self.variable
        else:
            self.tracked = compat.SeedGenerator(seed, name=name)
            self.variable = self.tracked.state

    def start_sequence(self) -> None:
        self.for_step()

    def for_sequence(self) -> tf.Tensor:
        return tf.convert_to_tensor(self.variable)

    def for_step(self) -> tf.Tensor:
        if base.LEGACY:
            return tf.identity(self.variable.assign(self.variable.read_value() + [0, 1]))
        return self.tracked.next()


class SessionMaskSeeds(MaskSeeds):
    """Counts each `Session.run`, which takes the steps of a loop in any order that it can."""

    def __init__(self, seed: int, name: str) -> None:
        super().__init__(seed, name)
        self._initial_value = [seed, 0]
        self._draws: dict[tf.Graph, tf.Tensor] = {}
        self._calls: collections.Counter[tf.Graph] = collections.Counter()

    def start_sequence(self) -> None:
        """Each run starts one."""

    def for_sequence(self) -> tf.Tensor:
        graph = _graph_outside_control_flow()
        if graph not in self._draws:
            with tf.init_scope():
                variable = self.variable if base.LEGACY else self.variable.value
                with compat.colocate_with(variable.handle, ignore_existing=True):
                    # Freezing makes the variable's own handle a constant, which cannot be assigned.
                    handle = compat.second_handle(variable)
            with graph.as_default(), tf.control_dependencies(None):
                self._draws[graph] = self._advance(handle, variable.dtype)
        return self._draws[graph]

    def for_step(self) -> tf.Tensor:
        """Tells steps apart by their iteration in a loop, and by their call where unrolled."""
        graph = _graph_outside_control_flow()
        call = tf.constant([0, self._calls[graph] << 32], tf.int64)
        self._calls[graph] += 1
        seed = tf.cast(self.for_sequence(), tf.int64) + call
        for counter in compat.loop_counters():
            seed = tf.random.fold_in(seed, tf.cast(counter, tf.int64), "philox")
        return seed

    def _advance(self, handle: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
        """Also works where nothing has initialized the variable, as in a frozen graph."""
        value = tf.cond(
            tf.raw_ops.VarIsInitializedOp(resource=handle),
            lambda: tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype),
            lambda: tf.constant(self._initial_value, dtype),
        )
        value = tf.reshape(value, [2]) + [0, 1]
        with tf.control_dependencies([tf.raw_ops.AssignVariableOp(resource=handle, value=value)]):
            return tf.identity(value)


def _graph_outside_control_flow() -> tf.Graph:
    graph = tf.compat.v1.get_default_graph()
    while isinstance(graph, compat.ControlFlowGraph):
        graph = graph.outer_graph
    return graph
