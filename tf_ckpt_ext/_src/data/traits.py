"""Works out, from a pipeline's graph alone, what it takes to bring it back to a position."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator

import tensorflow as tf
from absl import logging

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.data import description, exactness, file_sizes, graphs

# A serialized iterator has this key once for each shuffle or random source that it still holds.
_SEED_COUNTER = b"epoch_num_random_samples"
_PYTHON = {"PyFunc", "EagerPyFunc"}
_UNSERIALIZABLE = {"generator", "sql", "data_service", "snapshot"}
_READS_FILES = re.compile(r"(TFRecord|TextLine|FixedLengthRecord|CSV)Dataset(V\d)?|ReadFile")
_HOLD_DATASETS = {"function", "from_tensors", "from_tensor_slices"}
# Stages that open their input exactly once for each time that they are opened.
_OPEN_INPUT_ONCE = {
    *("assert_cardinality", "batch", "filter", "flat_map", "group_by_window", "ignore_errors"),
    *("interleave", "map", "map_and_batch", "options", "padded_batch", "prefetch", "rebatch"),
    *("scan", "shard", "shuffle", "skip", "take", "take_while", "unbatch", "window", "zip"),
}


@dataclasses.dataclass
class Traits:
    """The defaults are for a pipeline about which nothing is known."""

    description: description.Description = dataclasses.field(default_factory=dict)
    serializable: bool = False
    reshuffles: bool = False  # Then seed counters carry over from epoch to epoch.
    opens_lazily: bool = False  # Some shuffle is opened only by the first read.
    # A stage drops an input that has run out, and with it state that a restore needs. These are
    # the keys that a whole iterator state has, and how often.
    markers: dict[bytes, int] = dataclasses.field(default_factory=dict)
    markers_recur: bool = False  # Other stages may write them, once the iterator has been read.
    loss_matters_in_one_pass: bool = False
    # Whether earlier epochs leave state that only reading them brings back.
    needs_history: bool = True
    random_variables: list[tf.Variable] = dataclasses.field(default_factory=list)
    read_variables: list[tf.Variable] = dataclasses.field(default_factory=list)
    # The stages that reshuffle, if all can be reached, and those that a pass may not open once.
    shuffles: list[tf.data.Dataset] = dataclasses.field(default_factory=list)
    uncountable: list[tf.data.Dataset] = dataclasses.field(default_factory=list)
    files: list[str] = dataclasses.field(default_factory=list)  # Those that it names.
    cache_files: list[str] = dataclasses.field(default_factory=list)
    has_snapshot: bool = False
    inexact: list[str] = dataclasses.field(default_factory=list)

    def is_whole(self, state: tf.Tensor, *, fresh: bool) -> bool:
        """Whether a serialized iterator state resumes exactly."""
        if not self.markers:
            return True
        data = state.numpy()
        found = all(data.count(marker) >= count for marker, count in self.markers.items())
        return found and (fresh or not self.markers_recur)


def policy_of(dataset: tf.data.Dataset) -> graphs.Policy:
    return compat.dataset_options(dataset).experimental_external_state_policy or graphs.Policy.FAIL


def copies_to_device(dataset: tf.data.Dataset) -> bool:
    stages = graphs.python_stages(dataset)
    return any(isinstance(stage, compat.CopyToDeviceDataset) for stage in stages)


def of(dataset: tf.data.Dataset) -> Traits:
    """The traits of an eager dataset."""
    for depth, stage in enumerate(graphs.python_stages(dataset)):
        if isinstance(stage, compat.CopyToDeviceDataset):  # It has no graph; its input has.
            traits = of(compat.dataset_inputs(stage)[0])
            traits.serializable = False
            traits.needs_history |= depth > 1
            traits.opens_lazily = True
            return traits
    policy = policy_of(dataset)
    graph = graphs.of(dataset, policy)
    stateless = graph is not None
    if graph is None and policy == graphs.Policy.FAIL:
        graph = graphs.of(dataset)
    if graph is None:
        return Traits()
    traits = of_graph(graph, compat.dataset_options(dataset).deterministic is False, policy)
    traits.serializable &= stateless
    shuffles = [stage for stage in graphs.python_stages(dataset) if compat.reshuffles(stage)]
    ways_out = [downstream for stage, downstream in reversed(graph.stages) if _reshuffles(stage)]
    if len(shuffles) == len(ways_out):
        traits.shuffles = shuffles
        pairs = zip(shuffles, ways_out, strict=True)
        traits.uncountable = [shuffle for shuffle, way in pairs if not _opens_once(set(way))]
    if policy == graphs.Policy.FAIL:
        _add_variables(traits, dataset, graph)
    return traits


def of_graph(graph: graphs.Graph, sloppy: bool, policy: graphs.Policy) -> Traits:
    traits = Traits(description.describe(graph), serializable=True, needs_history=False)
    counters = 0
    for stage, downstream in graph.stages:
        inner = list(graph.called_by(stage))
        counters += bool(exactness.SEEDED.search(stage.op))
        if _reshuffles(stage):
            repeats = "Repeat" in stage.op or "repeat" in downstream
            traits.reshuffles = True
            traits.opens_lazily |= "shuffle" in downstream
            traits.loss_matters_in_one_pass |= repeats
            traits.needs_history |= repeats or not _OPEN_INPUT_ONCE.issuperset(downstream)
            # A function opens a dataset that it captures, or that an element holds, at each call.
            traits.markers_recur |= not _HOLD_DATASETS.isdisjoint(downstream)
        if policy == graphs.Policy.FAIL:
            traits.needs_history |= any(node.op in _PYTHON for node, _ in inner)
        for node, scope in [(stage, graph), *inner]:
            traits.inexact += exactness.reasons(
                node, scope, graph, graphs.stage_name(stage), sloppy
            )
            traits.needs_history |= bool(exactness.WRITES_TABLE.match(node.op))
            traits.markers_recur |= node is not stage and bool(exactness.SEEDED.search(node.op))
            if graphs.is_stage(node) and _cannot_serialize(node, scope):
                traits.serializable = False
                traits.has_snapshot |= graphs.stage_name(node) == "snapshot"
                if graphs.stage_name(node) == "cache" and (
                    name := scope.constant(node, "filename")
                ):
                    traits.cache_files.append(tf.compat.as_str(name.item()))
            if "DirectedInterleave" in node.op and not node.attr["stop_on_empty_dataset"].b:
                # Restored without one of its inputs, it waits for that one's end for ever.
                is_simple = node is stage and "function" not in downstream and not traits.markers
                traits.markers_recur |= not is_simple
                traits.loss_matters_in_one_pass = True
                traits.markers |= {
                    b"DirectedInterleave[%d]" % n: 1 for n in range(node.attr["N"].i)
                }
    if traits.reshuffles:
        traits.markers[_SEED_COUNTER] = counters
    traits.inexact = list(dict.fromkeys(traits.inexact))
    traits.files = file_sizes.sample(list(_file_names(graph)))
    if traits.files:
        traits.description["file_sizes"] = file_sizes.record(traits.files)
    return traits


def _opens_once(stages: set[str]) -> bool:
    """Whether a whole pass through these opens their input once. Some open it only in its turn."""
    in_turn = stages - _OPEN_INPUT_ONCE
    is_cut_short = bool(stages & {"take", "take_while", "zip"})
    return in_turn <= {"directed_interleave"} | (set() if is_cut_short else {"concatenate"})


def _reshuffles(stage: graphs.Node) -> bool:
    return any(stage.attr[key].b for key in stage.attr if key.endswith("_each_iteration"))


def _file_names(graph: graphs.Graph) -> Iterator[bytes]:
    """The strings that a pipeline's sources hold, if it reads files at all."""
    nodes = [
        node for stage, _ in graph.stages for node, _ in [(stage, graph), *graph.called_by(stage)]
    ]
    if not any(_READS_FILES.fullmatch(node.op) for node in nodes):
        return
    for stage, _ in graph.stages:
        for argument, reference in graphs.inputs(stage):
            source = graph.source(reference)
            is_constant = argument in ("components", "filenames") and source.op == "Const"
            if is_constant and source.attr["dtype"].type == tf.string.as_datatype_enum:
                yield from graph.value(source).ravel().tolist()


def _cannot_serialize(node: graphs.Node, scope: graphs.Scope) -> bool:
    # Serializing a file cache or a snapshot that is being written changes its files, and
    # restoring one brings back a writer whose files have moved on.
    name = graphs.stage_name(node)
    on_disk = name == "cache" and scope.constant(node, "filename") != b""
    return bool(on_disk) or name in _UNSERIALIZABLE


def _add_variables(traits: Traits, dataset: tf.data.Dataset, graph: graphs.Graph) -> None:
    """Sorts the variables that the pipeline captures into those it advances and those it reads."""
    writes = any(
        exactness.WRITES_VARIABLE.match(node.op)
        for function in graph.functions.values()
        for node in function.node_def
    )
    for stage in graphs.python_stages(dataset):
        for wrapper in compat.dataset_functions(stage):
            function = wrapper.function.graph
            read_only = {id(function.inputs[n]) for n in compat.read_only_inputs(function)}
            advanced = {
                id(outer) for outer, inner in function.captures if id(inner) not in read_only
            }
            for variable in function.variables:
                if not writes or id(variable.handle) not in advanced:
                    traits.read_variables.append(variable)
                elif not any(variable is known for known in traits.random_variables):
                    traits.random_variables.append(variable)
    # The variables that it advances are saved at the start of each epoch.
    traits.needs_history |= writes and not traits.random_variables


def warn_if_inexact(traits: Traits, name: str, *, bare: bool = False) -> None:
    # An iterator's state holds the seeds that its shuffles drew for the current pass.
    reasons = [
        r
        for r in traits.inexact
        if not bare or traits.loss_matters_in_one_pass or "has no" not in r
    ]
    if reasons:
        logging.warning("%s cannot resume exactly. %s.", name, ". ".join(reasons))


def rewound(dataset: tf.data.Dataset, traits: Traits) -> tf.data.Dataset | None:
    """`dataset` as it was before its first epoch, or None if that cannot be had."""
    if not traits.reshuffles:
        return dataset
    if isinstance(dataset, compat.DistributedDataset):
        local = rewound(compat.local_dataset(dataset), traits)
        return None if local is None else compat.distributed_like(dataset, local)
    if traits.read_variables or not isinstance(dataset, tf.data.Dataset):
        return None  # A copy would go on with the variables' present values for good.
    if graphs.in_memory_bytes(dataset) > graphs.MAX_EMBEDDED_BYTES:
        return None
    try:
        graph = graphs.serialize(compat.variant(dataset), graphs.Policy.IGNORE)
        return compat.VariantDataset(graphs.instantiate(graph), dataset.element_spec)
    except tf.errors.OpError:
        return None
