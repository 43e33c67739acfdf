"""Builds a pipeline again as a function of a seed and an epoch, which can start at any element."""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import tensorflow as tf

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.data.inspection import exactness, graphs
from tf_ckpt_ext._src.data.rewriting import emit, entry
from tf_ckpt_ext._src.data.rewriting.emit import Frame, Key
from tf_ckpt_ext._src.data.rewriting.plan import FILTERS, Plan
from tf_ckpt_ext._src.random import stateless
from tf_ckpt_ext._src.random.stateless import Integer, as_int64

_AttrValue = tf.compat.v1.AttrValue
_STRUCTURE = ("output_types", "output_shapes")
# Without a live generator of seeds, whose counter no restore could set.
_FIXED_SEED_OPS = {"ShuffleDatasetV3": "ShuffleDataset", "RandomDatasetV2": "RandomDataset"}
_PASSES_BEFORE_PROBE = 16
_LAST_NUMBER = tf.int64.max - 1  # A range up to the very last has no random access.


class Parameters(NamedTuple):
    """All that a rewritten pipeline's stream follows from, beside the epoch."""

    shared_seed: Integer  # For the stages before a `shard`, whose stream the workers share out.
    own_seed: Integer
    generator_seeds: Sequence[Integer]
    cycle_lengths: Sequence[Integer]
    datasets: Mapping[str, tf.Tensor]  # Stages that are built already, by name.
    has_side_effects: bool = False  # Then no pass may be opened twice.


class Rewriter(emit.Emitter):
    """Emits one pipeline, once."""

    def __init__(self, plan: Plan, parameters: Parameters, epoch: Integer) -> None:
        generators = {}
        for variable in plan.bindings.generators:
            seed = parameters.generator_seeds[plan.generators[id(variable.handle)]]
            state = tf.TensorSpec(variable.shape, variable.dtype)
            generators[id(variable.handle)] = emit.Generator(seed, state)
        super().__init__(plan.graph, generators)
        self._plan = plan
        self._parameters = parameters
        self._epoch = epoch
        self._entrances: Mapping[str, entry.Entrance] = {}
        self._uses: collections.Counter[object] = collections.Counter()
        tensors = {**plan.unchanged_tensors, **parameters.datasets}
        values: dict[str, Sequence[tf.Tensor]] = {name: [t] for name, t in tensors.items()}
        self._top = Frame(plan.graph, plan.changed, values, epoch)

    def tensor(self, reference: str) -> tf.Tensor:
        """Returns the dataset of one of the graph's stages, or another of its tensors."""
        key = Key(self._parameters.own_seed, self._epoch, 0, self._epoch)
        return self._value(reference, self._top, key)

    def dataset_from(self, start: tf.Tensor, entrances: Mapping[str, entry.Entrance]) -> tf.Tensor:
        """Returns the pipeline from its element `start` on, and computes few of those before."""
        self._entrances = entrances
        key = Key(self._parameters.own_seed, self._epoch, 0, self._epoch)
        return self._input(self._plan.graph.output.name, self._top, key, start)

    def _input(self, reference: str, frame: Frame, key: Key, start: tf.Tensor | None) -> tf.Tensor:
        """Returns a dataset, from its element `start` on if there is one."""
        if start is None:
            return self._value(reference, frame, key)
        node = frame.scope.source(reference)
        if node.name in self._entrances or entry.ratio(node, frame.scope):
            return self._stage(node, frame, key, start)
        return _skip(self._value(reference, frame, key), start, node)

    def _stage(
        self, node: graphs.Node, frame: Frame, key: Key, start: tf.Tensor | None = None
    ) -> tf.Tensor:
        name = graphs.stage_name(node)
        if name == "repeat":
            return self._repeat(node, frame, key, start)
        if name == "shard":
            key = key._replace(seed=self._parameters.shared_seed)
        if name == "cache":  # Inside a function. Later passes get what the first has stored.
            key = Key(key.seed, frame.counter)
        input_start = None
        if start is not None:
            input_start = entry.input_start(node, frame.scope, start)
        arguments = self._arguments(node, frame, key, input_start)
        if start is not None:
            entry.shorten(node, arguments, start)
        if (index := self._plan.cycle_index(node)) is not None:
            arguments["cycle_length"] = [as_int64(self._parameters.cycle_lengths[index])]
        if exactness.takes_seed(node):
            return self._seeded(node, frame, key, arguments)
        if self._has_random_function(node, frame, arguments):
            dataset = self._numbered(node, frame, key, arguments, input_start)
        else:
            dataset = _create(node.op, arguments, node.attr)
        if start is not None and name == "rebatch":
            return _skip(dataset, entry.remainder(node, frame.scope, start), node)
        return dataset

    def _arguments(
        self, node: graphs.Node, frame: Frame, key: Key, input_start: tf.Tensor | None
    ) -> dict[str, list[tf.Tensor]]:
        """Returns a stage's inputs by the arguments that they fill."""
        arguments = collections.defaultdict(list)
        for argument, reference in graphs.inputs(node):
            if graphs.is_dataset_argument(argument):
                value = self._input(reference, frame, key, input_start)
            elif argument == "seed_generator":
                value = None
            elif argument == "other_arguments" and _is_random_dataset(reference, frame):
                value = None  # Each call of the function opens it anew, so that emits it.
            else:
                value = self._value(reference, frame, key)
            arguments[argument].append(value)
        return arguments

    def _seeded(
        self, node: graphs.Node, frame: Frame, key: Key, arguments: dict[str, list[tf.Tensor]]
    ) -> tf.Tensor:
        """Gives a shuffle or a random source the fixed seeds of this pass."""
        identity = self._plan.identity_of(node, frame.scope)
        use = self._uses[identity]
        self._uses[identity] += 1
        is_shared = frame is self._top and self._plan.is_shared(node)
        if not emit.varies(node, frame.scope):
            seeds = [arguments["seed"][0], arguments["seed2"][0]]
        elif not exactness.reshuffles(node):
            seeds = [key.seed + self._site(identity), 0 if is_shared else frame.counter]
        elif exactness.lacks_seed(node, frame.scope):
            seeds = [key.seed + self._site(), key.counter]
        else:
            passes = key.passes + key.earlier_passes if is_shared else key.passes
            count = self._plan.uses_of(node, frame.scope)
            opening = as_int64(passes * count + use % count)
            seeds = seeds_of_pass(arguments["seed"][0], arguments["seed2"][0], opening)
        arguments["seed"] = [as_int64(seeds[0])]
        arguments["seed2"] = [as_int64(seeds[1])]
        attributes = {name: node.attr[name] for name in _STRUCTURE}
        if graphs.is_shuffle(node):
            attributes["reshuffle_each_iteration"] = _AttrValue(b=False)
        return _create(_FIXED_SEED_OPS.get(node.op, node.op), arguments, attributes)

    def _repeat(
        self, node: graphs.Node, frame: Frame, key: Key, start: tf.Tensor | None
    ) -> tf.Tensor:
        """Builds each pass anew from its number, so that no counter outlives a pass."""
        source, count_reference = graphs.references(node)
        count = self._value(count_reference, frame, key)
        entrance = None if start is None else self._entrances[node.name]
        first = as_int64(0) if entrance is None else entrance.first_pass
        is_random = _is_random_dataset(source, frame)
        if not is_random and (entrance is None or entrance.lengths is None):
            passes_left = tf.where(count < 0, count, tf.maximum(count - first, 0))
            inputs = {"input_dataset": [self._value(source, frame, key)], "count": [passes_left]}
            dataset = _create(node.op, inputs, node.attr)
            if entrance is None:
                return dataset
            return _skip(dataset, entrance.offset, node)
        size = tf.where(count < 0, as_int64(graphs.ENDLESS), count)
        openings = size + _extra_openings(node, frame.scope)

        is_endless = (frame.scope.constant(node, "count") or 0) < 0
        lengths = None
        if is_endless and self._parameters.has_side_effects:
            lengths = entry.new_table()

        def one_pass(number: tf.Tensor) -> tf.Tensor:
            number = tf.reshape(number, [])
            counter = stateless.mix(key.counter, number + 1)
            passes = key.passes * openings + number
            pass_key = Key(key.seed, counter, passes, key.earlier_passes * openings)
            if entrance is None:
                dataset = self._value(source, frame, pass_key)
                return entry.counted(dataset, node, lengths, number, as_int64(0))
            offset = tf.where(number == first, entrance.offset, 0)
            dataset = self._input(source, frame, pass_key, offset)
            return entry.counted(dataset, node, entrance.lengths, number, offset)

        function = emit.trace(one_pass, [tf.int64])
        if lengths is not None:
            return _flat_map(entry.passes_until_empty(lengths), function, node)
        if is_endless:
            return _flat_map(_endless_passes(first, function, node), function, node)
        return _flat_map(tf.data.Dataset.range(first, size), function, node)

    def _has_random_function(
        self, node: graphs.Node, frame: Frame, arguments: Mapping[str, list[tf.Tensor]]
    ) -> bool:
        captured = arguments.get("other_arguments", [])
        return any(tensor is None for tensor in captured) or self._draws(node, captured)

    def _numbered(
        self,
        node: graphs.Node,
        frame: Frame,
        key: Key,
        arguments: dict[str, list[tf.Tensor]],
        input_start: tf.Tensor | None,
    ) -> tf.Tensor:
        """Gives a stage's function the number of its element, as one more component."""
        ((function_name, references),) = graphs.captures(node).items()
        captured = arguments["other_arguments"]
        dtypes = [arg.type for arg in self._graph.functions[function_name].signature.input_arg]
        dtypes = dtypes[: len(dtypes) - len(captured)]

        def with_number(*components: tf.Tensor) -> list[tf.Tensor]:
            *element, number = components
            number.set_shape([])
            for reference, tensor in zip(references, captured, strict=True):
                if tensor is None:
                    tensor = self._value(reference, frame, Key(key.seed, number, number))
                element.append(tensor)
            return self._call(function_name, element, Key(key.seed, number))

        function = emit.trace(with_number, [*dtypes, tf.int64])
        first = stateless.mix(key.counter, 0)
        if input_start is not None:
            first += input_start
        element_dtypes = dtypes[len(arguments.get("initial_state", ())) :]
        spec = tuple(tf.TensorSpec(None, dtype) for dtype in element_dtypes)
        numbered = tf.data.Dataset.zip(
            compat.VariantDataset(arguments["input_dataset"][0], spec),
            tf.data.Dataset.range(first, _LAST_NUMBER),
        )
        arguments["input_dataset"] = [compat.variant(numbered)]
        arguments["other_arguments"] = function.captured_inputs
        attributes = dict(node.attr)
        attributes["Targuments"] = _type_list([t.dtype for t in function.captured_inputs])
        if graphs.stage_name(node) in FILTERS:
            attributes["predicate"] = _AttrValue(func={"name": function.name})
            return _without_numbers(node, arguments, attributes)
        attributes["f"] = _AttrValue(func={"name": function.name})
        return _create(node.op, arguments, attributes)


def input_of_cache(
    plan: Plan, parameters: Parameters, node: graphs.Node, epoch: Integer
) -> list[tf.Tensor]:
    """Returns the dataset and the file name for a new cache of random data.

    The live cache is not used: after a look at a sample, it may hold an order that no seed gives.
    """
    names = [cache.name for cache, _ in plan.caches]
    index = names.index(node.name)
    salt = stateless.salt("cache", index)  # Its sites are numbered apart from the others.
    _, downstream = plan.caches[index]
    if "shard" in downstream:
        own_seed = parameters.shared_seed
    else:
        own_seed = parameters.own_seed
    salted = parameters._replace(
        shared_seed=parameters.shared_seed + salt, own_seed=own_seed + salt
    )
    rewriter = Rewriter(plan, salted, epoch)
    return [rewriter.tensor(reference) for reference in node.input[:2]]


def seeds_of_pass(seed: Integer, seed2: Integer, opening: tf.Tensor) -> list[tf.Tensor]:
    """Returns the seeds that TensorFlow gives a reshuffling stage at that opening of it.

    Its generator is Philox, with `seed` as the key and `seed2` as the counter's upper half. A
    block has four numbers, and each opening takes two.
    """
    block = tf.raw_ops.StatelessRandomUniformFullIntV2(
        shape=[2, 2],
        key=tf.bitcast(tf.stack([as_int64(seed)]), tf.uint64),
        counter=tf.bitcast(stateless.pair(opening // 2, seed2), tf.uint64),
        alg=tf.random.Algorithm.PHILOX.value,
        dtype=tf.uint32,
    )
    return tf.unstack(tf.gather(tf.cast(block, tf.int64), opening % 2), 2)


def _is_random_dataset(reference: str, frame: Frame) -> bool:
    source = frame.scope.source(reference)
    return source is not None and graphs.makes_dataset(source) and source.name in frame.changed


def _extra_openings(repeat: graphs.Node, scope: graphs.Scope) -> int:
    """TensorFlow opens the input once too often, unless it fuses or removes the repeat."""
    source = scope.source(repeat.input[0])
    is_fused = source is not None and graphs.is_shuffle(source)
    if is_fused or scope.constant(repeat, "count") == 1:
        return 0
    return 1


def _endless_passes(
    first: tf.Tensor, one_pass: tf.types.experimental.ConcreteFunction, repeat: graphs.Node
) -> tf.data.Dataset:
    """Returns the numbers of the passes. They end if the input is empty, as in TensorFlow."""
    later = first + _PASSES_BEFORE_PROBE
    probe = _flat_map(tf.data.Dataset.range(first, first + 1), one_pass, repeat)
    probe = compat.VariantDataset(probe, graphs.flat_spec(repeat)).take(1)
    rest = tf.autograph.experimental.do_not_convert(
        lambda *_: tf.data.Dataset.range(later, graphs.ENDLESS)
    )
    return tf.data.Dataset.range(first, later).concatenate(probe.flat_map(rest))


def _without_numbers(
    node: graphs.Node,
    arguments: dict[str, list[tf.Tensor]],
    attributes: dict[str, tf.compat.v1.AttrValue],
) -> tf.Tensor:
    """Builds a stage that passes its input's elements on, and then takes their numbers off."""
    spec = (*graphs.flat_spec(node), tf.TensorSpec([], tf.int64))
    attributes["output_types"] = _type_list([component.dtype for component in spec])
    attributes["output_shapes"] = _AttrValue(list={"shape": [s.shape.as_proto() for s in spec]})
    kept = compat.VariantDataset(_create(node.op, arguments, attributes), spec)
    return compat.variant(kept.map(tf.autograph.experimental.do_not_convert(lambda *x: x[:-1])))


def _type_list(dtypes: Sequence[tf.DType]) -> tf.compat.v1.AttrValue:
    return _AttrValue(list={"type": [dtype.as_datatype_enum for dtype in dtypes]})


def _create(
    op_type: str,
    arguments: Mapping[str, list[tf.Tensor]],
    attributes: Mapping[str, tf.compat.v1.AttrValue],
) -> tf.Tensor:
    inputs = []
    for argument in compat.op_def(op_type).input_arg:
        if argument.name == "seed_generator":
            inputs.append(tf.raw_ops.DummySeedGenerator())
        else:
            inputs += arguments.get(argument.name, [])
    return emit.create_op(op_type, inputs, attributes).outputs[0]


def _skip(dataset: tf.Tensor, count: tf.Tensor, like: graphs.Node) -> tf.Tensor:
    return compat.variant(compat.VariantDataset(dataset, graphs.flat_spec(like)).skip(count))


def _flat_map(
    dataset: tf.data.Dataset, function: tf.types.experimental.ConcreteFunction, like: graphs.Node
) -> tf.Tensor:
    spec = graphs.flat_spec(like)
    return tf.raw_ops.FlatMapDataset(
        input_dataset=compat.variant(dataset),
        other_arguments=function.captured_inputs,
        f=function,
        output_types=[component.dtype for component in spec],
        output_shapes=[component.shape for component in spec],
    )
