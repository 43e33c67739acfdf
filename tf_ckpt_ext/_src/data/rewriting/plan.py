"""What must change in a pipeline's graph for it to be a function of a seed and an epoch."""

from __future__ import annotations

import collections
from collections.abc import Callable, Mapping

import tensorflow as tf

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.data.inspection import bindings as bindings_lib
from tf_ckpt_ext._src.data.inspection import description, exactness, graphs
from tf_ckpt_ext._src.data.rewriting import emit, splits
from tf_ckpt_ext._src.random import stateless
from tf_ckpt_ext._src.runtime import walk

FILTERS = ("filter", "take_while")
# The stages whose one function gets each element of their input, as its last arguments.
_MAPPING = ("map", "flat_map", "interleave", "map_and_batch", "scan", *FILTERS)
_SEEDED_OPS = (
    *("ShuffleDataset", "ShuffleDatasetV3", "GlobalShuffleDataset"),
    *("RandomDataset", "RandomDatasetV2", "SamplingDataset"),
)
_MOST_STAGES_DEEP = 150  # They are emitted by recursion.
_LARGE_CONSTANT_BYTES = 1024


class Plan:
    """The parts of one pipeline that are rewritten, and those that are taken as they are."""

    def __init__(
        self,
        graph: graphs.Graph,
        bindings: bindings_lib.Bindings,
        is_from_earlier_epoch: Callable[[tf.data.Dataset], bool] = lambda stage: True,
        constants: Mapping[str, tf.Tensor] | None = None,
    ) -> None:
        """`constants` take the place of the graph's own, by name."""
        self.graph = graph
        self.bindings = bindings
        self._is_from_earlier_epoch = is_from_earlier_epoch
        self._constants = constants or {}
        self.split_bases = [base for base in splits.find_bases(graph) if self.is_shared(base)]
        self.generator_seeds, self.generators = _group_generators(bindings)
        self._cycles = _find_default_cycles(graph, bindings)
        self.changed = self._find_changed()
        seeded = [node for node, _ in graph.stages if exactness.takes_seed(node)]
        self._uses = collections.Counter(self.identity_of(node, graph) for node in seeded)
        self.unchanged_tensors = self._find_unchanged_tensors()

    def is_shared(self, node: graphs.Node) -> bool:
        """Whether all epochs have this stage, or a function of the epoch has just made it."""
        stage = self.bindings.stages.get(node.name)
        return stage is None or self._is_from_earlier_epoch(stage)

    def identity_of(self, node: graphs.Node, scope: graphs.Scope) -> object:
        """A serialized graph has a stage once for each use of it."""
        if scope is not self.graph:
            return scope, node.name
        if node.name in self.bindings.stages:
            return id(self.bindings.stages[node.name])
        generator = scope.source(dict(graphs.inputs(node)).get("seed_generator", ""))
        if generator is None:
            return node.name
        return generator.attr["value"].SerializeToString()

    def uses_of(self, node: graphs.Node, scope: graphs.Scope) -> int:
        return max(1, self._uses[self.identity_of(node, scope)])

    @property
    def cycle_lengths(self) -> list[int]:
        """The default cycle lengths on this machine."""
        return [length for _, length in self._cycles]

    def cycle_index(self, node: graphs.Node) -> int | None:
        """Returns an interleave's index in `cycle_lengths`, if it has the default."""
        for index, (known, _) in enumerate(self._cycles):
            if known.name == node.name and known == node:
                return index
        return None

    @property
    def caches(self) -> list[tuple[graphs.Node, tuple[str, ...]]]:
        """The caches of random data, sources first. Each is built once, for all epochs."""
        caches = []
        for node, downstream in self.graph.stages:
            if graphs.stage_name(node) == "cache" and node.name in self.changed:
                caches.append((node, downstream))
        return caches

    def settle_split(self, base: graphs.Node) -> str | None:
        """Fills the cache that a split rests on, if it can be, and returns its order's digest."""
        if base.name not in self.bindings.stages or self.graph.is_endless(base):
            return None
        return splits.settle(self.bindings.stages[base.name])

    def find_obstacle(self) -> str | None:
        """Says why the pipeline cannot be rewritten, if it cannot."""
        for stage, downstream in self.graph.stages:
            if len(downstream) > _MOST_STAGES_DEEP:
                return f"it is more than {_MOST_STAGES_DEEP} stages deep"
            if stage.name not in self.changed:
                continue
            for node, scope in self.graph.with_callees(stage):
                if not self._can_emit(node, scope):
                    return f"{node.op} has no stateless form"
        for name in walk.reachable([self.graph.output.name], self._emitted_sources):
            node = self.graph.nodes.get(name)
            if node is not None and "shared_name" in node.attr:
                return "it has a table or a variable inside a dataset that a function captures"
        return None

    def _can_emit(self, node: graphs.Node, scope: graphs.Scope) -> bool:
        if exactness.takes_seed(node):
            return node.op in _SEEDED_OPS
        if exactness.is_stateful_random(node):
            return stateless.has_twin(node.op)
        if node.op in emit.CONTROL_FLOW or graphs.stage_name(node) in _MAPPING:
            return True
        if node.op.startswith("Stateful"):  # It draws from a generator's variable by itself.
            return False
        if any(emit.varies(*pair) for pair in self.graph.called_by(node)):
            return False
        if scope is not self.graph:
            return True
        return all(self.changed.isdisjoint(names) for names in graphs.captures(node).values())

    def _emitted_sources(self, name: str) -> list[str]:
        """A stage is emitted anew if the pipeline is entered in its middle, but not its inputs."""
        sources = []
        for argument, reference in graphs.inputs(self.graph.nodes.get(name, graphs.Node())):
            is_live = reference in self.unchanged_tensors or self._is_generator(reference)
            if graphs.is_dataset_argument(argument) or not is_live:
                sources.append(reference)
        return sources

    def _is_generator(self, name: str) -> bool:
        return id(self.bindings.tensors.get(name)) in self.generators

    def _find_changed(self) -> set[str]:
        known = {name for name in self.bindings.tensors if self._is_generator(name)}
        known |= {node.name for node, _ in self._cycles} & self.bindings.default_cycles
        known |= self._constants.keys()
        # A snapshot's folder is named after its input's graph, which so must stay as it is.
        kept: set[str] = set()
        for node, _ in self.graph.stages:
            if graphs.stage_name(node) == "snapshot" or node in self.split_bases:
                kept.update(stage.name for stage in self.graph.upstream(node))
        return emit.find_changed(self.graph, self.graph, known - kept, kept)

    def _find_unchanged_tensors(self) -> dict[str, tf.Tensor]:
        tensors = {}
        for name, tensor in self.bindings.tensors.items():
            if name not in self.changed or self._is_generator(name):
                tensors[name] = tensor
        for stage, _ in self.graph.stages:
            if stage.name in tensors:
                continue
            for source in self.graph.input_nodes(stage):
                if source is not None and _is_large_constant(source) and source.name not in tensors:
                    tensors[source.name] = self.graph.tensor(source)
        return {**tensors, **self._constants}


def _is_large_constant(node: graphs.Node) -> bool:
    return node.op == "Const" and node.ByteSize() > _LARGE_CONSTANT_BYTES


def _group_generators(bindings: bindings_lib.Bindings) -> tuple[list[int], dict[int, int]]:
    """Returns the generators' distinct seeds, and each one's index there by its handle's id."""
    seed_indices: dict[int, int] = {}
    by_handle = {}
    for variable in bindings.generators:
        seed = stateless.salt("generator", bindings_lib.seed_of(variable))
        by_handle[id(variable.handle)] = seed_indices.setdefault(seed, len(seed_indices))
    return list(seed_indices), by_handle


def default_cycle_indices(graph: graphs.Graph, bindings: bindings_lib.Bindings) -> list[int]:
    """Returns which of the cycle lengths in a pipeline's description the seeds have instead."""
    defaults = [node for node, _ in _find_default_cycles(graph, bindings)]
    interleaves = enumerate(description.interleaves(graph))
    return [index for index, (node, _) in interleaves if node in defaults]


def _find_default_cycles(
    graph: graphs.Graph, bindings: bindings_lib.Bindings
) -> list[tuple[graphs.Node, int]]:
    """Leaves out those that a split rests on, since the held-out rows have this machine's."""
    cycles = []
    for stage, downstream in graph.stages:
        if splits.is_split(downstream):
            continue
        if stage.name in bindings.default_cycles:
            cycles.append((stage, int(graph.constant(stage, "cycle_length"))))
        for node, scope in graph.with_callees(stage):
            if emit.has_automatic_cycle(node, scope):
                cycles.append((node, _default_cycle_length(node, scope)))
    return cycles


def _default_cycle_length(node: graphs.Node, scope: graphs.Scope) -> int:
    """Asks TensorFlow, whose rule differs between its releases."""
    calls = scope.constant(node, "num_parallel_calls")
    with compat.eager_mode():
        empty = tf.data.Dataset.range(0)
        as_dataset = tf.autograph.experimental.do_not_convert(tf.data.Dataset.from_tensors)
        graph = graphs.parse_variant(
            compat.variant(empty.interleave(as_dataset, None, None, calls))
        )
    assert graph is not None
    return int(graph.constant(graph.output, "cycle_length"))
