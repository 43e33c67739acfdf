"""A pipeline as the graph that TensorFlow serializes it to."""

from __future__ import annotations

import copy
import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.runtime import walk
from tf_ckpt_ext._src.storage import index

Policy: TypeAlias = tf.data.experimental.ExternalStatePolicy
Node: TypeAlias = tf.compat.v1.NodeDef

MAX_EMBEDDED_BYTES = 1_900_000_000  # A graph is a protocol buffer, and those end at 2 GiB.
ENDLESS = 1 << 40  # A range so long stands for one without an end.


def serialize(variant: tf.Tensor, policy: Policy) -> tf.Tensor:
    if not tf.executing_eagerly():
        # This hides the dataset's type, for which TensorFlow would log that the graph is invalid.
        (variant,) = tf.identity_n([variant])
    return tf.raw_ops.DatasetToGraphV2(
        input_dataset=variant, external_state_policy=policy.value, strip_device_assignment=True
    )


def instantiate(graph: tf.Tensor) -> tf.Tensor:
    """Returns a new dataset from a serialized one. Its shuffles start from their first epoch."""
    # The graph names its dataset's seed generators and caches, and would share any that have
    # those names in this process. A name of equal length that nothing has gets it its own.
    for kind in ("SeedGenerator", "MemoryCache"):
        graph = tf.strings.regex_replace(graph, rf"/{kind}_(\d)", rf"/{kind}-\1")
    return tf.raw_ops.DatasetFromGraph(graph_def=graph)


def python_stages(dataset: tf.data.Dataset) -> Iterator[tf.data.Dataset]:
    """Yields the Dataset objects that make up `dataset`."""
    todo = [dataset]
    while todo:
        stage = compat.without_v1_adapter(todo.pop())
        yield stage
        todo += compat.dataset_inputs(stage)


def in_memory_bytes(dataset: tf.data.Dataset) -> int:
    """Returns the size of the tensors that a pipeline's sources hold."""
    size = 0
    for stage in python_stages(dataset):
        for tensor in compat.in_memory_tensors(stage):
            size += tensor.shape.num_elements() * tensor.dtype.size
    return size


def parse_variant(variant: tf.Tensor) -> Graph | None:
    """Returns the graph of an eager dataset, if it has one."""
    try:
        return parse(serialize(variant, Policy.IGNORE).numpy())
    except tf.errors.OpError:
        return None


def parse(data: bytes) -> Graph | None:
    proto = tf.compat.v1.GraphDef.FromString(data)
    if not proto.node:
        return None
    return Graph(proto)


def ancestors(ops: Iterable[tf.Operation]) -> Iterator[tf.Operation]:
    """Yields `ops`, and all from which they take a tensor."""
    return walk.reachable(ops, lambda op: [tensor.op for tensor in op.inputs])


def from_ops(graph: tf.Graph, ops: Iterable[tf.Operation]) -> Graph:
    """Returns some ops of a TF1 graph as they were built, with all its functions."""
    proto = tf.compat.v1.GraphDef(node=[op.node_def for op in ops])
    compat.copy_functions(graph, proto, 0)
    return Graph(proto)


class Scope:
    """The nodes of a graph, or of one of its functions."""

    def __init__(self, nodes: Iterable[Node]) -> None:
        self.nodes = {node.name: node for node in nodes}

    def source(self, reference: str) -> Node:
        """Returns the node behind an input. None for a function's argument."""
        return self.nodes.get(reference.split(":")[0])

    def input_nodes(self, node: Node) -> list[Node]:
        """Returns the nodes behind all of a node's data inputs."""
        return [self.source(reference) for reference in references(node)]

    def source_names(self, name: str) -> list[str]:
        """Returns the nodes and arguments that a node waits for, its control inputs first."""
        if name not in self.nodes:
            return []
        in_order = sorted(self.nodes[name].input, key=_is_data_input)
        return [name_in(reference) for reference in in_order]

    def output_index(self, reference: str) -> int:
        """An input is "node:index", and in a function "node:argument:index"."""
        name, *path = reference.split(":")
        if not path:
            return 0
        if len(path) == 1:
            return int(path[0])
        node = self.nodes[name]
        index = int(path[1])
        for argument in getattr(compat.op_def(node.op), "output_arg", ()):
            if argument.name == path[0]:
                break
            index += _size_of(argument, node)
        return index

    def dataset_inputs(self, node: Node) -> list[Node]:
        """Returns the stages that a stage reads from. None stands for a function's argument."""
        return [self.source(ref) for argument, ref in inputs(node) if is_dataset_argument(argument)]

    def upstream(self, node: Node) -> Iterator[Node]:
        """Yields a stage, and all stages that lead to it."""
        for name in walk.reachable([node.name], self.source_names):
            if name in self.nodes and is_stage(self.nodes[name]):
                yield self.nodes[name]

    def is_endless(self, node: Node | None) -> bool:
        """Returns whether a stage is known to have no end."""
        if node is None:
            return False
        endless: set[str] = set()
        for name in walk.sources_first([node.name], self.source_names):
            stage = self.nodes.get(name)
            if stage is not None and is_stage(stage) and self._has_no_end(stage, endless):
                endless.add(name)
        return node.name in endless

    def _has_no_end(self, node: Node, endless: set[str]) -> bool:
        """`endless` has the names of those of its inputs that have none."""
        name = stage_name(node)
        if name in ("take", "take_while"):
            return False
        if name == "random" or (self.constant(node, "stop") or 0) >= ENDLESS:
            return True
        if "Repeat" in node.op and (self.constant(node, "count") or 0) < 0:
            return True
        sources = [s is not None and s.name in endless for s in self.dataset_inputs(node)]
        if name == "directed_interleave":  # Its first input chooses among the others.
            return sources[0] and any(sources[1:])
        if name == "zip":
            return all(sources)
        return any(sources)

    def constant(self, node: Node, argument: str) -> Any:
        """Returns the value of a node's input, if it has that input and it is a constant."""
        source = self.source(dict(inputs(node)).get(argument, ""))
        if source is None or source.op != "Const":
            return None
        return value_of(source)


class Graph(Scope):
    def __init__(self, proto: tf.compat.v1.GraphDef) -> None:
        super().__init__(proto.node)
        self.left_out: dict[str, tf.Tensor] = {}  # The true values of constants, by name.
        returned = (node.input[0] for node in proto.node if node.op == "_Retval")
        self.output_name = next(returned, "")
        self._calls: dict[str, list[str]] = {}
        self._scopes: dict[str, Scope] = {}
        self.functions = {function.signature.name: function for function in proto.library.function}

    @property
    def output(self) -> Node:
        return self.source(self.output_name)

    def with_constants(self, constants: Mapping[str, tf.Tensor]) -> Graph:
        """Returns a view of the graph in which some constants have other values."""
        view = copy.copy(self)
        view.left_out = {**self.left_out, **constants}
        return view

    @functools.cached_property
    def stages(self) -> list[tuple[Node, tuple[str, ...]]]:
        """The stages, sources first, each with what its elements go through on their way out."""
        outputs_first = []
        todo: list[tuple[Node, tuple[str, ...]]] = [(self.output, ())]
        while todo:
            node, downstream = todo.pop()
            if node is None:  # A tensor of the program's own graph.
                continue
            if not is_stage(node):
                todo += [(source, downstream) for source in self.input_nodes(node)]
                continue
            if node.op != "OptionsDataset":
                outputs_first.append((node, downstream))
            for argument, reference in inputs(node):
                # A dataset that a function captures is opened as often as that is called.
                via = "function" if "arg" in argument else stage_name(node)
                todo.append((self.source(reference), (*downstream, via)))
        return outputs_first[::-1]

    def value(self, constant: Node) -> np.ndarray:
        """Returns a constant's true value. A function may have another node of the same name."""
        name = constant.name
        if name in self.left_out and constant is self.nodes.get(name):
            return np.asarray(compat.numpy_view(self.left_out[name]))
        return value_of(constant)

    def tensor(self, constant: Node) -> tf.Tensor:
        if constant.name in self.left_out:
            return self.left_out[constant.name]
        proto = constant.attr["value"].tensor
        return tf.io.parse_tensor(proto.SerializeToString(), proto.dtype)

    def all_nodes(self) -> Iterator[tuple[Node, Scope]]:
        """Yields each stage, and then the nodes of its functions."""
        for stage, _ in self.stages:
            yield from self.with_callees(stage)

    def with_callees(self, node: Node, scope: Scope | None = None) -> Iterator[tuple[Node, Scope]]:
        yield node, scope or self
        yield from self.called_by(node)

    def called_by(self, node: Node) -> Iterator[tuple[Node, Scope]]:
        """Yields every node in the functions that `node` calls, at any depth."""
        # Stored descriptions list an interleave's cycles in this order.
        for name in walk.reachable(self.callees(node), self._called_in, depth_first=True):
            if name not in self._scopes:
                self._scopes[name] = Scope(self.functions[name].node_def)
            scope = self._scopes[name]
            for inner in scope.nodes.values():
                yield inner, scope

    def _called_in(self, function: str) -> list[str]:
        if function not in self._calls:
            self._calls[function] = []
            for node in self.functions[function].node_def:
                self._calls[function] += self.callees(node)
        return self._calls[function]

    def callees(self, node: Node) -> list[str]:
        names = [node.op]  # A TF1 function is called by its name.
        for key in sorted(node.attr):
            names += [node.attr[key].func.name, *(f.name for f in node.attr[key].list.func)]
        return [name for name in names if name in self.functions]


def all_nodes(proto: tf.compat.v1.GraphDef) -> list[Node]:
    """Returns the nodes of any graph, and of its functions."""
    nodes = list(proto.node)
    for function in proto.library.function:
        nodes += function.node_def
    return nodes


def value_of(constant: Node) -> np.ndarray:
    proto = constant.attr["value"].tensor
    if proto.dtype != tf.string.as_datatype_enum or not (data := proto.tensor_content):
        return tf.make_ndarray(proto)
    # Packed strings, which make_ndarray cannot read: all their lengths, then all their bytes.
    strings = np.empty([dim.size for dim in proto.tensor_shape.dim], object)
    lengths = []
    at = 0
    for _ in range(strings.size):
        length, at = index.varint(data, at)
        lengths.append(length)
    ends = itertools.pairwise(itertools.accumulate(lengths, initial=at))
    strings.ravel()[:] = [data[start:end] for start, end in ends]
    return strings


def references(node: Node) -> list[str]:
    """Returns a node's data inputs, without its control inputs."""
    return [reference for reference in node.input if _is_data_input(reference)]


def inputs(node: Node) -> list[tuple[str, str]]:
    """Returns a node's data inputs, each with the name of the argument that it fills."""
    names: list[str] = []
    for argument in getattr(compat.op_def(node.op), "input_arg", ()):
        names += [argument.name] * _size_of(argument, node)
    names += ["input"] * len(node.input)  # A call of a TF1 function has no op that names them.
    return list(zip(names, references(node), strict=False))


def _size_of(argument: Any, node: Node) -> int:
    """Returns how many tensors fill one of an op's arguments."""
    if argument.number_attr:
        return node.attr[argument.number_attr].i
    if argument.type_list_attr:
        return len(node.attr[argument.type_list_attr].list.type)
    return 1


def name_in(reference: str) -> str:
    return reference.lstrip("^").partition(":")[0]


def _is_data_input(reference: str) -> bool:
    return not reference.startswith("^")


def is_dataset_argument(argument: str) -> bool:
    return argument.endswith(("input_dataset", "input_datasets", "another_dataset"))


def captures(node: Node) -> dict[str, list[str]]:
    """Returns the inputs that each of a stage's functions captures, by the function's name."""
    op = compat.op_def(node.op)
    functions = [attr.name for attr in getattr(op, "attr", ()) if attr.type == "func"]
    arguments = [arg.name for arg in getattr(op, "input_arg", ()) if "other_arg" in arg.name]
    by_function = {}
    for function, argument in zip(functions, arguments, strict=False):
        captured = [reference for name, reference in inputs(node) if name == argument]
        by_function[node.attr[function].func.name] = captured
    return by_function


@functools.cache
def defaults_of(op: str) -> dict[str, tf.compat.v1.AttrValue]:
    """Returns all the attributes that an op has, with their defaults."""
    return {attr.name: attr.default_value for attr in getattr(compat.op_def(op), "attr", ())}


def attribute(node: Node, name: str) -> Any:
    """Returns an attribute's value or its default. None if the op has no such attribute."""
    defaults = defaults_of(node.op)
    if name not in defaults:
        return None
    value = node.attr.get(name, defaults[name])
    kind = value.WhichOneof("value")
    if kind == "list":
        return list(value.list.f)
    return getattr(value, kind)


def flat_spec(stage: Node) -> tuple[tf.TensorSpec, ...]:
    """Returns the components of a stage's elements. A reader of files has one string."""
    key = "Toutput_types" if "Toutput_types" in stage.attr else "output_types"
    if key not in stage.attr:
        return (tf.TensorSpec([], tf.string),)
    pairs = zip(stage.attr["output_shapes"].list.shape, stage.attr[key].list.type, strict=True)
    return tuple(tf.TensorSpec(tf.TensorShape(shape), dtype) for shape, dtype in pairs)


def makes_dataset(node: Node) -> bool:
    """Some ops that are named like stages, such as `reduce`, give something else."""
    outputs = getattr(compat.op_def(node.op), "output_arg", ())
    return is_stage(node) and [output.type for output in outputs] == [tf.variant.as_datatype_enum]


def is_shuffle(node: Node) -> bool:
    return "Shuffle" in node.op


def is_stage(node: Node) -> bool:
    return is_stage_type(node.op)


@functools.cache
def is_stage_type(op: str) -> bool:
    return bool(re.search(r"Dataset(V\d+|Reader)?$", op))


def stage_name(node: Node) -> str:
    """Returns the name that a user knows a stage by: "map" for ParallelMapDatasetV2."""
    bare = re.sub(r"^(Experimental|Legacy)?(Parallel)?|Dataset(V\d+)?", "", node.op)
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", bare).lower()
    return {"tensor_slice": "from_tensor_slices", "tensor": "from_tensors"}.get(name, name)
