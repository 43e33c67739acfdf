"""Builds the nodes of a pipeline's graph again, with stateless twins in place of its random ops."""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import tensorflow as tf

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.data.inspection import exactness, graphs
from tf_ckpt_ext._src.random import stateless
from tf_ckpt_ext._src.random.stateless import Integer
from tf_ckpt_ext._src.runtime import walk

_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_BRANCHES = ("If", "StatelessIf", "Case", "StatelessCase")
_LOOPS = ("While", "StatelessWhile")
CONTROL_FLOW = (*_CALLS, *_BRANCHES, *_LOOPS)
_GENERATOR_STATE_SIZE = 3  # Of what RngReadAndSkip returns.


class Key(NamedTuple):
    """What the random numbers at one point of a pipeline follow from."""

    seed: Integer  # The run's. What has a seed of its own does not use it.
    counter: Integer  # Differs for each epoch, pass, element and iteration of a loop.
    # A stage has been opened `passes` times before, and `earlier_passes` more if epochs share it.
    passes: Integer = 0
    earlier_passes: Integer = 0


class Generator(NamedTuple):
    """A Keras seed generator, or a `tf.random.Generator`."""

    seed: Integer
    state: tf.TensorSpec


@dataclasses.dataclass
class Frame:
    """A graph or one call of a function, as it is being emitted."""

    scope: graphs.Scope
    changed: set[str]  # The nodes that are random, or take what is.
    values: dict[str, Sequence[tf.Tensor]]  # The outputs of the nodes that are there already.
    counter: Integer  # That of the call.
    ops: dict[str, tf.Operation] = dataclasses.field(default_factory=dict)


def varies(node: graphs.Node, scope: graphs.Scope) -> bool:
    """Returns whether a node by itself may do otherwise in another epoch, process or machine."""
    if exactness.takes_seed(node):
        return exactness.varies_its_order(node, scope)
    return exactness.is_stateful_random(node) or has_automatic_cycle(node, scope)


def has_automatic_cycle(node: graphs.Node, scope: graphs.Scope) -> bool:
    return "Interleave" in node.op and scope.constant(node, "cycle_length") == tf.data.AUTOTUNE


def find_changed(
    graph: graphs.Graph, scope: graphs.Scope, known: set[str], kept: set[str]
) -> set[str]:
    """Returns the `known` names and the nodes that vary, with all that they lead to but `kept`."""
    changed = set(known)
    for name in walk.sources_first(scope.nodes, scope.source_names):
        node = scope.nodes.get(name)
        if node is None or name in kept:
            continue
        sources = {graphs.name_in(reference) for reference in graphs.references(node)}
        if sources & changed or any(varies(*pair) for pair in graph.with_callees(node, scope)):
            changed.add(name)
    return changed


def trace(
    function: Callable[..., object], dtypes: Sequence[tf.DType | int]
) -> tf.types.experimental.ConcreteFunction:
    """Traces a stage's function, and adds it to the graph that is being built."""
    specs = [tf.TensorSpec(None, dtype) for dtype in dtypes]
    traced = tf.function(function, autograph=False, experimental_attributes=compat.DATA_FUNCTION)
    concrete = traced.get_concrete_function(*specs)
    concrete.add_to_graph(tf.compat.v1.get_default_graph())
    return concrete


def create_op(
    op_type: str, inputs: Sequence[tf.Tensor], attributes: Mapping[str, tf.compat.v1.AttrValue]
) -> tf.Operation:
    # Names and colocations are those of the old graph.
    kept = {name: value for name, value in attributes.items() if name not in compat.GRAPH_HINTS}
    return tf.compat.v1.get_default_graph().create_op(op_type, list(inputs), attrs=kept)


class Emitter:
    """Emits functions. A subclass knows the stages.

    Each call is emitted anew, so each random op that can run has a site of its own. Sites are
    numbered in the order of the data flow, which names and the order of statements do not change.
    """

    def __init__(self, graph: graphs.Graph, generators: Mapping[int, Generator]) -> None:
        """`generators` are by the id of the handle of their variable."""
        self._graph = graph
        self._generators = generators
        self._generator_draws: collections.Counter[int] = collections.Counter()
        self._sites: dict[object, int] = {}

    def _stage(self, node: graphs.Node, frame: Frame, key: Key) -> tf.Tensor:
        raise NotImplementedError

    def _site(self, identity: object = None) -> int:
        """Returns a number that sets a random op or stage apart. Without `identity`, a new one."""
        number = self._sites.setdefault(identity or object(), len(self._sites))
        return stateless.salt("site", number)

    def _value(self, reference: str, frame: Frame, key: Key) -> tf.Tensor:
        """Returns an input. A random stage is emitted for each use, with that use's key."""
        if reference in frame.values:
            return frame.values[reference][0]
        name = graphs.name_in(reference)
        outputs = frame.values.get(name) or self._emit(frame.scope.nodes[name], frame, key)
        return outputs[frame.scope.output_index(reference)]

    def _call(self, name: str, arguments: Sequence[tf.Tensor], key: Key) -> list[tf.Tensor]:
        """Emits a function's body, and returns its results."""
        function = self._graph.functions[name]
        scope = graphs.Scope(function.node_def)
        names = [argument.name for argument in function.signature.input_arg]
        values: dict[str, Sequence[tf.Tensor]] = {}
        generators = set()
        for argument, tensor in zip(names, arguments, strict=True):
            values[argument] = [tensor]
            if id(tensor) in self._generators:
                generators.add(argument)
        changed = find_changed(self._graph, scope, generators, set())
        frame = Frame(scope, changed, values, key.counter)
        results = [function.ret[output.name] for output in function.signature.output_arg]
        roots = [graphs.name_in(result) for result in results]
        roots += [function.control_ret[output] for output in function.signature.control_output]
        for node_name in walk.sources_first(roots, scope.source_names):
            node = scope.nodes.get(node_name)
            if node is None or node.op == "DummySeedGenerator":  # Few stages keep theirs.
                continue
            if not (graphs.makes_dataset(node) and node_name in changed):
                values[node_name] = self._emit(node, frame, key)
        return [self._value(result, frame, key) for result in results]

    def _emit(self, node: graphs.Node, frame: Frame, key: Key) -> Sequence[tf.Tensor]:
        if graphs.makes_dataset(node) and node.name in frame.changed:
            return [self._stage(node, frame, key)]
        inputs = [self._value(reference, frame, key) for reference in graphs.references(node)]
        if stateless.has_twin(node.op):
            return self._twin(node, inputs, key)
        if node.op in CONTROL_FLOW and self._draws(node, inputs):
            return self._control_flow(node, inputs, key)
        if inputs and id(inputs[0]) in self._generators:
            return self._on_generator(node, inputs[0], key)
        before = [frame.ops[name[1:]] for name in node.input if name[1:] in frame.ops]
        with tf.control_dependencies(before):
            frame.ops[node.name] = create_op(node.op, inputs, node.attr)
        return frame.ops[node.name].outputs

    def _draws(self, node: graphs.Node, inputs: Sequence[tf.Tensor]) -> bool:
        """Returns whether the functions of `node` need a key."""
        if any(id(tensor) in self._generators for tensor in inputs):
            return True
        return any(varies(*pair) for pair in self._graph.called_by(node))

    def _twin(self, node: graphs.Node, inputs: Sequence[tf.Tensor], key: Key) -> list[tf.Tensor]:
        """Ops that share a seed share their numbers, as for an image and its mask."""
        attributes = functools.partial(graphs.attribute, node)
        own_seeds = attributes("seed"), attributes("seed2")
        if any(own_seeds):
            seed: Integer = stateless.salt("op", *own_seeds)
        else:
            seed = key.seed + self._site()
        return stateless.draw(node.op, stateless.pair(seed, key.counter), attributes, inputs)

    def _on_generator(self, node: graphs.Node, handle: tf.Tensor, key: Key) -> list[tf.Tensor]:
        """Leaves the variable alone. Its state is a hash of the key and of the draws so far."""
        if node.op == "Identity":
            return [handle]
        generator = self._generators[id(handle)]
        salt = stateless.salt("draw", self._generator_draws[id(handle)])
        if node.op == "ReadVariableOp":
            state = generator.state
        else:
            self._generator_draws[id(handle)] += 1
            state = tf.TensorSpec([_GENERATOR_STATE_SIZE], tf.int64)
        if node.op.startswith("Assign"):
            return []
        seed = stateless.pair(generator.seed + salt, key.counter)
        shape = state.shape.as_list()
        bits = tf.raw_ops.StatelessRandomUniformFullInt(shape=shape, seed=seed, dtype=tf.int64)
        return [tf.cast(bits, state.dtype)]

    def _control_flow(
        self, node: graphs.Node, inputs: Sequence[tf.Tensor], key: Key
    ) -> list[tf.Tensor]:
        if node.op in _CALLS:
            return self._call(node.attr["f"].func.name, inputs, key)
        if node.op in _LOOPS:
            return self._loop(node, inputs, key)
        choice, *arguments = inputs

        def branch(function: tf.compat.v1.NameAttrList) -> Callable[[], list[tf.Tensor]]:
            # A branch must return something.
            return lambda: [*self._call(function.name, arguments, key), tf.constant(True)]

        if "branches" in node.attr:
            branches = [branch(function) for function in node.attr["branches"].list.func]
            return tf.nest.flatten(tf.switch_case(choice, branches))[:-1]
        if_true = branch(node.attr["then_branch"].func)
        if_false = branch(node.attr["else_branch"].func)
        return tf.nest.flatten(tf.cond(tf.cast(choice, tf.bool), if_true, if_false))[:-1]

    def _loop(self, node: graphs.Node, inputs: Sequence[tf.Tensor], key: Key) -> list[tf.Tensor]:
        """Handles do not change in a loop, so they stay outside it, where they are recognized."""
        varying = [index for index, tensor in enumerate(inputs) if tensor.dtype != tf.resource]

        def with_handles(values: Sequence[tf.Tensor]) -> list[tf.Tensor]:
            arguments = list(inputs)
            for index, value in zip(varying, values, strict=True):
                arguments[index] = value
            return arguments

        def call(attribute: str, counter: tf.Tensor, values: Sequence[tf.Tensor]) -> list:
            name = node.attr[attribute].func.name
            return self._call(name, with_handles(values), key._replace(counter=counter))

        def condition(counter: tf.Tensor, *values: tf.Tensor) -> tf.Tensor:
            return tf.reshape(call("cond", counter, values)[0], [])

        def body(counter: tf.Tensor, *values: tf.Tensor) -> list[tf.Tensor]:
            results = call("body", counter, values)
            return [counter + 1, *(results[index] for index in varying)]

        first = [stateless.mix(key.counter, -1), *(inputs[index] for index in varying)]
        shapes = [tf.TensorShape([])] + [tf.TensorShape(None)] * len(varying)
        return with_handles(tf.while_loop(condition, body, first, shapes)[1:])
