"""The live objects behind the nodes of a pipeline's graph."""

from __future__ import annotations

import dataclasses
import re

import tensorflow as tf

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.data.inspection import graphs

_WORTH_LEAVING_OUT = 16 << 20
_KERAS_GENERATOR = "seed_generator_state"
_GENERATOR_NAMES = (_KERAS_GENERATOR, "StateVar")


@dataclasses.dataclass
class Bindings:
    """A serialized graph has copies of a pipeline's data, tables and variables. These are its own.

    Each mapping is by the name of a node outside the graph's functions.
    """

    tensors: dict[str, tf.Tensor] = dataclasses.field(default_factory=dict)
    stages: dict[str, tf.data.Dataset] = dataclasses.field(default_factory=dict)
    # The interleaves whose cycle length was left to the number of cores.
    default_cycles: set[str] = dataclasses.field(default_factory=set)
    # The variables that its functions use, in the order of their capture.
    variables: list[tf.Variable] = dataclasses.field(default_factory=list)
    written: list[tf.Variable] = dataclasses.field(default_factory=list)
    # Its functions. A dataset goes on working without them, but cannot be built again.
    functions: list[object] = dataclasses.field(default_factory=list)

    @property
    def generators(self) -> list[tf.Variable]:
        """The states of Keras's seed generators and of `tf.random.Generator`s."""
        return [variable for variable in self.variables if is_generator(variable)]


def is_generator(variable: tf.Variable) -> bool:
    return variable.dtype.is_integer and any(name in variable.name for name in _GENERATOR_NAMES)


def seed_of(generator: tf.Variable) -> list[int]:
    """Returns a generator's state, without the counter that a look at a sample has moved."""
    state = generator.numpy().tolist()
    if _KERAS_GENERATOR in generator.name:
        return state[:1]
    return state


def inspect_eager(dataset: tf.data.Dataset) -> tuple[graphs.Graph | None, Bindings]:
    """Returns the serialized graph of an eager dataset, if it has one, and its bindings."""
    bindings = Bindings()
    owners = {}
    for stage in graphs.python_stages(dataset):
        for wrapper in compat.dataset_functions(stage):
            owners[tf.compat.as_str(wrapper.function.name)] = stage, wrapper.function
            _add_variables(bindings, wrapper.function)
    size = graphs.in_memory_bytes(dataset)
    without_data = _without_data(dataset) if size > _WORTH_LEAVING_OUT else None
    graph = None
    if without_data is not None:
        graph = graphs.parse_variant(without_data)
    elif size <= graphs.MAX_EMBEDDED_BYTES:
        graph = graphs.parse_variant(compat.variant(dataset))
    if graph is None:
        return None, bindings
    _bind_stages(bindings, dataset, graph)
    bindings.functions = [compat.hold_function(function) for function in graph.functions.values()]
    if without_data is not None:
        _note_left_out_data(bindings, graph)
    _bind_captures(bindings, graph, owners)
    return graph, bindings


def _note_left_out_data(bindings: Bindings, graph: graphs.Graph) -> None:
    for name, stage in bindings.stages.items():
        constants = graphs.references(graph.nodes[name])
        graph.left_out.update(zip(constants, compat.in_memory_tensors(stage), strict=False))


def _bind_captures(
    bindings: Bindings,
    graph: graphs.Graph,
    owners: dict[str, tuple[tf.data.Dataset, tf.types.experimental.ConcreteFunction]],
) -> None:
    """`owners` has each function and its stage, by the function's name."""
    for node, _ in graph.stages:
        for function_name, references in graphs.captures(node).items():
            if function_name not in owners:
                continue
            stage, function = owners[function_name]
            bindings.tensors.update(zip(references, function.captured_inputs, strict=True))
            if compat.has_default_cycle_length(stage):
                bindings.default_cycles.add(node.name)


def _without_data(dataset: tf.data.Dataset) -> tf.Tensor | None:
    """Returns the same pipeline over only the first row of its tensors, if it can be built.

    To serialize in-memory data, TensorFlow takes three times its size in memory.
    """
    stage = _without_wrappers(dataset)
    if graphs.in_memory_bytes(stage) <= _WORTH_LEAVING_OUT // 64:
        return compat.variant(stage)
    if compat.in_memory_tensors(stage):
        return compat.with_first_rows(stage)
    inputs = [_without_data(source) for source in compat.dataset_inputs(stage)]
    if any(variant is None for variant in inputs):
        return None
    return compat.rebuild_stage(stage, inputs)


def inspect_symbolic(dataset: tf.data.Dataset) -> tuple[graphs.Graph, Bindings]:
    """Returns the graph and the bindings of a dataset in a TF1 graph or a tf.function."""
    output = compat.variant(dataset)
    bindings = Bindings()
    ops = {}
    todo = [output]
    while todo:
        tensor = todo.pop()
        bindings.tensors[tensor.name.removesuffix(":0")] = tensor
        is_dataset = graphs.is_stage_type(tensor.op.type)
        if is_dataset or (tensor.op.type == "Const" and tensor.shape.rank == 0):
            ops[tensor.op.name] = tensor.op
            todo += tensor.op.inputs
    graph = graphs.from_ops(output.graph, ops.values())
    graph.output_name = output.op.name
    for name, op in ops.items():
        if op.type == "Const":  # Emitted anew, it is seen in the pipeline's description.
            del bindings.tensors[name]
    return graph, bindings


def _add_variables(bindings: Bindings, function: tf.types.experimental.ConcreteFunction) -> None:
    """Goes by capture. `graph.variables` comes from a set, whose order varies by process."""
    graph = function.graph
    by_handle = {id(variable.handle): variable for variable in graph.variables}
    read_only = {id(graph.inputs[index]) for index in compat.read_only_inputs(graph)}
    for handle, placeholder in graph.captures:
        variable = by_handle.get(id(handle))
        if variable is None:
            continue
        _add_once(bindings.variables, variable)
        if id(placeholder) not in read_only:
            _add_once(bindings.written, variable)


def _add_once(variables: list[tf.Variable], variable: tf.Variable) -> None:
    if not any(known is variable for known in variables):
        variables.append(variable)


def _bind_stages(bindings: Bindings, dataset: tf.data.Dataset, graph: graphs.Graph) -> None:
    """Walks the Dataset objects and the nodes side by side, as far as they match."""
    todo = [(dataset, graph.output)]
    while todo:
        stage, node = todo.pop()
        stage = _without_wrappers(stage)
        while node.op == "OptionsDataset":
            node = graph.dataset_inputs(node)[0]
        bindings.stages[node.name] = stage
        bindings.tensors[node.name] = compat.variant(stage)
        inputs = compat.dataset_inputs(stage)
        sources = graph.dataset_inputs(node)
        if len(inputs) == len(sources) and _kind(type(stage).__name__) == _kind(node.op):
            todo += zip(inputs, sources, strict=True)


def _without_wrappers(stage: tf.data.Dataset) -> tf.data.Dataset:
    """Passes over the objects that only set options, or give an element another structure."""
    while True:
        stage = compat.without_v1_adapter(stage)
        inputs = compat.dataset_inputs(stage)
        if len(inputs) != 1:
            return stage
        is_same = compat.variant(inputs[0]) is compat.variant(stage)
        if not is_same and _kind(type(stage).__name__) != "Options":
            return stage
        stage = inputs[0]


def _kind(name: str) -> str:
    return re.sub(r"^_|Experimental|Legacy|Parallel|Dataset|V\d+$", "", name)
