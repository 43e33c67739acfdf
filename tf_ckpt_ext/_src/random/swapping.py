"""While a function is traced, puts the stateless twin in the place of each random op."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.random import stateless
from tf_ckpt_ext._src.random.noise import noise
from tf_ckpt_ext._src.runtime import cluster, walk

# An attribute of a random op that has been replaced. It stays in the graph, and no step runs it.
REPLACED = "_tf_ckpt_replaced"
_IN_PLACE_OF_ZEROS = 2**31 - 1  # TensorFlow's second seed where both would be 0.


@contextlib.contextmanager
def stateless_draws(trace_name: str) -> Iterator[None]:
    """`trace_name` stands for the function and its arguments, the same in every process."""
    swapper = _Swapper(trace_name)
    # Of nested functions, the innermost does the work.
    others = [other for other in compat.context().op_callbacks if not isinstance(other, _Swapper)]
    with (
        compat.op_callbacks([*others, swapper]),
        tf.variable_creator_scope(swapper.create_variable),
    ):
        yield


class _Swapper:
    """An op callback."""

    def __init__(self, trace_name: str) -> None:
        self._trace_name = trace_name
        self._seeded_ops: collections.Counter[tf.Graph] = collections.Counter()  # In each trace.
        self._is_initializing = False
        self._automatic_seeds: set[tuple[tf.Graph, int]] = set()
        self._originals: dict[tf.Operation, tf.Tensor] = {}  # By the op that stands in.

    def __call__(
        self,
        op_type: str,
        inputs: Sequence[tf.Tensor],
        attributes: object,
        outputs: Sequence[tf.Tensor],
        op_name: str | None = None,
        graph: tf.Graph | None = None,
    ) -> Sequence[tf.Tensor]:
        if graph is None or not stateless.has_twin(op_type) or compat.in_dataset_function():
            return outputs
        op = outputs[0].op
        compat.mark_op(op, REPLACED)
        if self._is_initializing:
            return outputs
        twins = stateless.draw(op_type, self._seed_for(op), op.get_attr, op.inputs)
        results = []
        for twin, original in zip(twins, outputs, strict=True):
            result = tf.identity(twin)
            result.set_shape(original.shape)
            self._originals[result.op] = original
            results.append(result)
        return results

    def _seed_for(self, op: tf.Operation) -> tf.Tensor:
        """Each replica has counters of its own, so that none waits for another."""
        if compat.in_xla_context(op.graph):  # It cannot reach a variable on another device.
            device = _local_name(_device_of_compiled_call(op.graph))
            name = f"{device} XLA"
        else:
            device = "/device:CPU:0"  # Where a stateless op wants its seed.
            name = _local_name(op.device)
        own_seeds = self._own_seeds(op)
        salt = stateless.salt(cluster.rank(), name, own_seeds)
        if own_seeds:  # Ops that share a seed count in step, as for an image and its mask.
            trace = _outermost_function(op.graph)
            self._seeded_ops[trace] += 1
            name += f" {self._trace_name} op {self._seeded_ops[trace]} seeds {own_seeds}"
        return noise.next_seed(name, device, salt, uses_key=not own_seeds)

    def _own_seeds(self, op: tf.Operation) -> tuple[int, int] | None:
        """Under a global seed, TensorFlow numbers the ops that were given no seed."""
        seeds = op.get_attr("seed"), op.get_attr("seed2")
        last_automatic = op.graph, compat.automatic_seed_counts.get(op.graph, 0) - 1
        is_automatic = seeds[1] in (last_automatic[1], _IN_PLACE_OF_ZEROS)
        if is_automatic and last_automatic not in self._automatic_seeds:
            self._automatic_seeds.add(last_automatic)
            return None
        if not any(seeds):
            return None
        return seeds

    def create_variable(self, create: Callable[..., tf.Variable], **options: Any) -> tf.Variable:
        """An initial value draws as usual. After a restore it would shift the counters."""
        value: Any = options.get("initial_value")
        if tf.is_symbolic_tensor(value):
            for op in walk.reachable([value.op], lambda op: [tensor.op for tensor in op.inputs]):
                if op in self._originals:
                    compat.update_input(op, 0, self._originals[op])
        self._is_initializing = True
        try:
            return create(**options)
        finally:
            self._is_initializing = False


def _outermost_function(graph: tf.Graph) -> tf.Graph:
    while graph.building_function and graph.outer_graph.building_function:
        graph = graph.outer_graph
    return graph


def _device_of_compiled_call(graph: tf.Graph) -> str:
    while graph.building_function and compat.in_xla_context(graph.outer_graph):
        graph = graph.outer_graph
    if not graph.building_function:
        return ""
    with graph.as_default():
        return tf.no_op().device


def _local_name(device: str) -> str:
    """By default the eager device. Without the task, which is another in each worker."""
    spec = tf.DeviceSpec.from_string(device or compat.device_of_eager_call())
    return spec.replace(job=None, replica=None, task=None).to_string()
