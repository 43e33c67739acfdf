"""What a pipeline's graph tells about bringing it back to a position."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

import tensorflow as tf

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.data.inspection import description, exactness, file_sizes, graphs
from tf_ckpt_ext._src.data.inspection.dropped_state import DroppedState

_PYTHON = ("PyFunc", "EagerPyFunc")
_MOVE_GENERATORS = ("AssignVariableOp", "RngReadAndSkip")
_UNSERIALIZABLE = ("generator", "sql", "data_service", "snapshot")
_FILE_READERS = ("TFRecordDataset", "TextLineDataset", "FixedLengthRecordDataset", "CSVDataset")


@dataclasses.dataclass
class Traits:
    """The defaults are for a pipeline that has no graph."""

    description: description.Description = dataclasses.field(default_factory=dict)
    is_serializable: bool = False
    reshuffles: bool = False
    has_side_effects: bool = True  # Then only reading its elements brings its state back.
    may_reorder: bool = False
    has_snapshot: bool = False
    has_csv_header: bool = False  # Then TensorFlow stores a state, and restores it wrongly.
    files: list[str] = dataclasses.field(default_factory=list)  # Those that it names.
    cache_files: list[str] = dataclasses.field(default_factory=list)
    inexact: list[str] = dataclasses.field(default_factory=list)  # The reasons, if it is.
    # The stages that differ from process to process unless they are rewritten.
    random_stages: list[str] = dataclasses.field(default_factory=list)
    dropped_state: DroppedState = dataclasses.field(default_factory=DroppedState)


def policy_of(dataset: tf.data.Dataset) -> graphs.Policy:
    return compat.dataset_options(dataset).experimental_external_state_policy or graphs.Policy.FAIL


def inspect_dataset(dataset: tf.data.Dataset, graph: graphs.Graph | None) -> Traits:
    """Returns the traits of an eager dataset, whose graph is `graph`."""
    if graph is None:
        return Traits()
    is_sloppy = compat.dataset_options(dataset).deterministic is False
    return inspect_graph(graph, is_sloppy, policy_of(dataset))


def inspect_graph(graph: graphs.Graph, is_sloppy: bool, policy: graphs.Policy) -> Traits:
    traits = Traits(description.describe(graph), is_serializable=True, has_side_effects=False)
    traits.dropped_state = DroppedState.for_graph(graph)
    for stage, _ in graph.stages:
        name = graphs.stage_name(stage)
        for node, scope in graph.with_callees(stage):
            _note_exactness(traits, node, scope, name, is_sloppy)
            _note_state(traits, node, scope, policy)
            draws = exactness.is_stateful_random(node) or node.op.startswith(_MOVE_GENERATORS)
            if exactness.lacks_seed(node, scope) or (draws and exactness.is_parallel(stage, graph)):
                traits.random_stages.append(name)
    traits.inexact = list(dict.fromkeys(traits.inexact))
    traits.random_stages = list(dict.fromkeys(traits.random_stages))
    traits.files = file_sizes.sample(list(_file_names(graph)))
    if traits.files:
        traits.description["file_sizes"] = file_sizes.record(traits.files)
    return traits


def _note_exactness(
    traits: Traits, node: graphs.Node, scope: graphs.Scope, stage: str, is_sloppy: bool
) -> None:
    if reason := exactness.reason(node, stage):
        traits.inexact.append(reason)
    if not graphs.is_stage(node):
        return
    traits.reshuffles |= exactness.reshuffles(node)
    traits.may_reorder |= graphs.stage_name(node) == "data_service"
    if exactness.may_reorder(node, scope, is_sloppy):
        traits.may_reorder = True
        traits.inexact.append(
            f"{graphs.stage_name(node)} runs with deterministic=False or sloppy=True, so its "
            "order varies"
        )


def _note_state(
    traits: Traits, node: graphs.Node, scope: graphs.Scope, policy: graphs.Policy
) -> None:
    # Under another policy, the program says that such state does not matter.
    is_python = node.op in _PYTHON and policy == graphs.Policy.FAIL
    if is_python or exactness.WRITES_TABLE.match(node.op):
        traits.has_side_effects = True
        traits.is_serializable = False
    if not graphs.is_stage(node):
        return
    name = graphs.stage_name(node)
    traits.has_csv_header |= reads_csv_header(node, scope)
    traits.has_snapshot |= name == "snapshot"
    if name in _UNSERIALIZABLE:
        traits.is_serializable = False
    # Serializing a file cache that is being written changes its files, and restoring one brings
    # back a writer whose files have moved on.
    if name == "cache" and (filename := scope.constant(node, "filename")) != b"":
        traits.is_serializable = False
        if filename is not None:
            traits.cache_files.append(tf.compat.as_str(filename.item()))


def reads_csv_header(node: graphs.Node, scope: graphs.Scope) -> bool:
    """Returns whether `node` is a CSV reader that may skip a header.

    Restoring one reads the header, which takes a buffer, and then skips as if it had not.
    """
    if "CSVDataset" not in node.op:
        return False
    header = scope.constant(node, "header")
    return header is None or bool(header)


def _file_names(graph: graphs.Graph) -> Iterator[bytes]:
    """Yields the strings that a pipeline's sources hold, if it reads files at all."""
    if not any(node.op.startswith((*_FILE_READERS, "ReadFile")) for node, _ in graph.all_nodes()):
        return
    for stage, _ in graph.stages:
        for argument, reference in graphs.inputs(stage):
            source = graph.source(reference)
            is_constant = argument in ("components", "filenames") and source.op == "Const"
            if is_constant and source.attr["dtype"].type == tf.string.as_datatype_enum:
                yield from graph.value(source).ravel().tolist()


def rewound(dataset: tf.data.Dataset) -> tf.data.Dataset | None:
    """Returns a copy of `dataset` with its shuffles at their first order, if one can be made."""
    for stage in graphs.python_stages(dataset):
        if any(wrapper.function.graph.variables for wrapper in compat.dataset_functions(stage)):
            return None  # A copy would go on with the variables' present values for good.
    if graphs.in_memory_bytes(dataset) > graphs.MAX_EMBEDDED_BYTES:
        return None
    try:
        graph = graphs.serialize(compat.variant(dataset), graphs.Policy.IGNORE)
        return compat.VariantDataset(graphs.instantiate(graph), dataset.element_spec)
    except tf.errors.OpError:
        return None
