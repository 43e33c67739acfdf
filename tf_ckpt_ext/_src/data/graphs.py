"""A pipeline as the graph that TensorFlow serializes it to."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.runtime import walk
from tf_ckpt_ext._src.storage import index

Policy: TypeAlias = tf.data.experimental.ExternalStatePolicy
Node: TypeAlias = tf.compat.v1.NodeDef

MAX_EMBEDDED_BYTES = 1_900_000_000  # A graph is a protocol buffer, and those end at 2 GiB.
_WORTH_LEAVING_OUT = 16 << 20


def serialize(variant: tf.Tensor, policy: Policy) -> tf.Tensor:
    if not tf.executing_eagerly():
        # This hides the dataset's type, for which TensorFlow would log that the graph is invalid.
        (variant,) = tf.identity_n([variant])
    return tf.raw_ops.DatasetToGraphV2(
        input_dataset=variant, external_state_policy=policy.value, strip_device_assignment=True
    )


def instantiate(graph: tf.Tensor) -> tf.Tensor:
    """A new dataset from a serialized one. Its shuffles start from their first epoch."""
    # The graph names its dataset's seed generators and caches, and would share any that have
    # those names in this process. A name of equal length that nothing has gets it its own.
    for kind in ("SeedGenerator", "MemoryCache"):
        graph = tf.strings.regex_replace(graph, rf"/{kind}_(\d)", rf"/{kind}-\1")
    return tf.raw_ops.DatasetFromGraph(graph_def=graph)


def python_stages(dataset: tf.data.Dataset) -> Iterator[tf.data.Dataset]:
    """The Dataset objects that make up `dataset`."""
    todo = [dataset]
    while todo:
        stage = todo.pop()
        stage = compat.without_v1_adapter(stage)
        yield stage
        todo += compat.dataset_inputs(stage)


def in_memory_bytes(dataset: tf.data.Dataset) -> int:
    tensors = [t for stage in python_stages(dataset) for t in compat.in_memory_tensors(stage)]
    return sum(t.shape.num_elements() * t.dtype.size for t in tensors)


def of(dataset: tf.data.Dataset, policy: Policy = Policy.IGNORE) -> Graph | None:
    """The graph of an eager dataset, or None if it has none under `policy`."""
    size, sources = in_memory_bytes(dataset), list[Sequence[tf.Tensor]]()
    variant = _without_data(dataset, sources) if size > _WORTH_LEAVING_OUT else None
    if variant is None and size > MAX_EMBEDDED_BYTES:
        return None
    try:
        graph = parse(
            serialize(compat.variant(dataset) if variant is None else variant, policy).numpy()
        )
    except tf.errors.OpError:
        return None
    if graph and variant is not None:
        slices = [node for node, _ in graph.stages if node.op == "TensorSliceDataset"]
        for node, tensors in zip(slices, sources, strict=True):
            constants = [graph.nodes[reference].name for _, reference in inputs(node)]
            graph.left_out.update(zip(constants, tensors, strict=True))
    return graph


def _without_data(dataset: tf.data.Dataset, sources: list[Sequence[tf.Tensor]]) -> tf.Tensor | None:
    """The same pipeline over only the first row of its tensors, which are added to `sources`.

    To serialize in-memory data, TensorFlow takes three times its size in memory.
    """
    stage = compat.without_v1_adapter(dataset)
    if compat.is_tensor_slices(stage):
        sources.append(compat.in_memory_tensors(stage))
        first_rows = tuple(tensor[:1] for tensor in sources[-1])
        return compat.variant(tf.data.Dataset.from_tensor_slices(first_rows))
    variants = [_without_data(source, sources) for source in compat.dataset_inputs(stage)]
    takes_datasets = any(
        captured.dtype == tf.variant
        for wrapper in compat.dataset_functions(stage)
        for captured in wrapper.function.captured_inputs
    )
    if not variants or takes_datasets or any(variant is None for variant in variants):
        return None
    return compat.rebuild_stage(stage, variants)


def parse(data: bytes) -> Graph | None:
    proto = tf.compat.v1.GraphDef.FromString(data)
    return Graph(proto) if proto.node else None


class Scope:
    """The nodes of a graph, or of one of its functions."""

    def __init__(self, nodes: Iterable[Node]) -> None:
        self.nodes = {node.name: node for node in nodes}

    def source(self, reference: str) -> Node:
        """The node behind an input. None for a function's argument."""
        return self.nodes.get(reference.split(":")[0])

    def constant(self, node: Node, argument: str) -> Any:
        """The value of a node's input, if it has that input and it is a constant."""
        for name, reference in inputs(node):
            source = self.source(reference)
            if name == argument and source is not None and source.op == "Const":
                return value_of(source)
        return None


class Graph(Scope):
    def __init__(self, proto: tf.compat.v1.GraphDef) -> None:
        super().__init__(proto.node)
        self.left_out: dict[str, tf.Tensor] = {}  # The true values of constants, by name.
        self.functions = {function.signature.name: function for function in proto.library.function}

    @functools.cached_property
    def stages(self) -> list[tuple[Node, tuple[str, ...]]]:
        """The stages, sources first, each with what its elements go through on their way out."""
        found = []
        output = next(node for node in self.nodes.values() if node.op == "_Retval")
        todo: list[tuple[Node, tuple[str, ...]]] = [(output, ())]
        while todo:
            node, downstream = todo.pop()
            if is_stage(node) and node.op != "OptionsDataset":
                found.append((node, downstream))
            for argument, reference in inputs(node):
                # A dataset that a function captures is opened as often as that is called.
                via = "function" if "arg" in argument else stage_name(node)
                onward = (*downstream, via) if is_stage(node) else downstream
                todo.append((self.source(reference), onward))
        return found[::-1]

    def value(self, constant: Node) -> np.ndarray:
        is_own = constant is self.nodes.get(name := constant.name)
        tensor = self.left_out.get(name) if is_own else None
        return value_of(constant) if tensor is None else np.asarray(compat.numpy_view(tensor))

    def called_by(self, node: Node) -> Iterator[tuple[Node, Scope]]:
        """Every node in the functions that `node` calls, at any depth."""

        def called(name: str) -> list[str]:
            return [f for inner in self.functions[name].node_def for f in self.callees(inner)]

        # Stored descriptions list an interleave's cycles in this order.
        for name in walk.reachable(self.callees(node), called, depth_first=True):
            scope = Scope(self.functions[name].node_def)
            yield from ((inner, scope) for inner in scope.nodes.values())

    def callees(self, node: Node) -> list[str]:
        names = [node.op]  # A TF1 function is called by its name.
        for key in sorted(node.attr):
            names += [node.attr[key].func.name, *(f.name for f in node.attr[key].list.func)]
        return [name for name in names if name in self.functions]


def all_nodes(proto: tf.compat.v1.GraphDef) -> list[Node]:
    """Those of any graph, and of its functions."""
    return [*proto.node, *(node for f in proto.library.function for node in f.node_def)]


def value_of(constant: Node) -> np.ndarray:
    proto = constant.attr["value"].tensor
    if proto.dtype != tf.string.as_datatype_enum or not (data := proto.tensor_content):
        return tf.make_ndarray(proto)
    # Packed strings, which make_ndarray cannot read: all their lengths, then all their bytes.
    strings, lengths, at = np.empty([dim.size for dim in proto.tensor_shape.dim], object), [], 0
    for _ in range(strings.size):
        length, at = index.varint(data, at)
        lengths.append(length)
    ends = itertools.pairwise(itertools.accumulate(lengths, initial=at))
    strings.ravel()[:] = [data[start:end] for start, end in ends]
    return strings


def inputs(node: Node) -> list[tuple[str, str]]:
    """A node's data inputs, each with the name of the argument that it fills."""
    references = [reference for reference in node.input if not reference.startswith("^")]
    names: list[str] = []
    for argument in getattr(compat.op_def(node.op), "input_arg", ()):
        count = 1
        if argument.number_attr:
            count = node.attr[argument.number_attr].i
        elif argument.type_list_attr:
            count = len(node.attr[argument.type_list_attr].list.type)
        names += [argument.name] * count
    return list(zip(names + ["input"] * len(references), references, strict=False))


def is_stage(node: Node) -> bool:
    return bool(re.search(r"Dataset(V\d+|Reader)?$", node.op))


def stage_name(node: Node) -> str:
    """The name that a user knows a stage by: "map" for ParallelMapDatasetV2."""
    bare = re.sub(r"^(Experimental|Legacy)?(Parallel)?|Dataset(V\d+)?", "", node.op)
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", bare).lower()
    return {"tensor_slice": "from_tensor_slices", "tensor": "from_tensors"}.get(name, name)
