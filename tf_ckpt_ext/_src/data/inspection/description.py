"""Describes a pipeline stage by stage, and says how two descriptions differ.

A description holds what decides the elements and their order. It leaves out names, which change
from process to process, and tuning such as `num_parallel_calls`.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from absl import logging

from tf_ckpt_ext._src.data.inspection import file_sizes, graphs
from tf_ckpt_ext._src.runtime import digests, text, threads, walk
from tf_ckpt_ext._src.saveables.options import RestoreOptions
from tf_ckpt_ext._src.saveables.positions import PipelineDiff
from tf_ckpt_ext._src.storage import files, records

Description = dict[str, Any]
RECORD = records.Kind(
    {
        "element_type": str,
        "stages": records.Optional([(str, {str: str})]),
        "cycles": records.Optional([str]),
        **dict.fromkeys(["workers", "replicas"], int | None),
        "file_sizes": str | None,
        "inner_layout": str | None,
        "tables": records.Optional([str]),
    }
)

_IRRELEVANT = {
    *("num_parallel_calls", "buffer_output_elements", "prefetch_input_elements", "parallel_copy"),
    *("use_inter_op_parallelism", "use_unbounded_threadpool", "force_synchronous", "slack_period"),
    *("legacy_autotune", "buffer_size_min", "preserve_cardinality", "replicate_on_split"),
    *("deterministic", "sloppy", "is_files", "seed_generator", "cache", "byte_offsets"),
    *("metadata", "token", "shared_name", "container", "debug_name", "config_proto", "N"),
    *("output_types", "output_shapes"),
}
# The arguments that may change under a stored state. Any other may decide its layout, and with
# another shuffle buffer TensorFlow crashes.
_SOURCES = ("components", "filenames")
_FREE_UNDER_A_STATE = {
    *_SOURCES,
    *("function", "other_arguments", "seed", "seed2", "start", "stop", "step", "count"),
    *("batch_size", "drop_remainder", "num_shards", "index", "cardinality"),
    *("padded_shapes", "padding_values", "cycle_length"),
}
_UNDESCRIBED = "tf_ckpt_ext_undescribed"
_DIGEST_ONLY = re.compile(r"(\w+\[[\d, ]*\] with digest \w+(, )?)+|'a snapshot with digest \w+'")
_SHOWN = 6  # Longer constants are given by their digest.
_PRIVATE = (*_SOURCES, "other_arguments")  # These may be training data.


def element_type(spec: object) -> str:
    """Such as "(int64, ragged string)". Shapes are left to the stages that decide them."""

    def name(leaf: tf.TypeSpec) -> str:
        kind = type(leaf).__name__.removesuffix("Spec").removesuffix("Tensor").lower()
        return f"{kind} {getattr(getattr(leaf, 'dtype', None), 'name', '')}".strip()

    names = [name(leaf) for leaf in tf.nest.flatten(spec)]
    if len(names) == 1:
        return names[0]
    return f"({', '.join(names)})"


def undescribed(value: object, dtype: tf.DType) -> tf.Tensor:
    """Returns a function's constant that descriptions pass over, as it may differ by process."""
    return tf.constant(value, dtype, name=_UNDESCRIBED)


def describe(graph: graphs.Graph) -> Description:
    """Returns what a graph tells of its pipeline."""
    functions = _FunctionDigests(graph)
    stages = []
    inner_layout = []
    for node, _ in graph.stages:
        arguments = {**_arguments(node, graph, graph), **functions.attributes(node)}
        stages.append([graphs.stage_name(node), arguments])
        for inner, scope in graph.called_by(node):
            if graphs.is_stage(inner):
                layout = _layout(graphs.stage_name(inner), _arguments(inner, scope, graph))
                inner_layout.append(layout)
    cycles = []
    for _, length in interleaves(graph):
        cycles.append(f"automatic on {threads.cores()} cores" if length < 0 else str(length))
    return {
        "stages": stages,
        "cycles": cycles,
        "inner_layout": _digest(sorted(inner_layout)),
        "tables": _table_digests(graph),
    }


def interleaves(graph: graphs.Graph) -> Iterator[tuple[graphs.Node, int]]:
    """Yields each interleave whose cycle length is a constant, with that length."""
    for node, scope in graph.all_nodes():
        if "Interleave" in node.op and (length := scope.constant(node, "cycle_length")) is not None:
            yield node, int(length)


def _table_digests(graph: graphs.Graph) -> list[str]:
    """Of the static tables that the pipeline's functions use, as a Keras layer's vocabulary is."""
    table_digests = []
    for node in graph.nodes.values():
        if node.op == "InitializeTableFromTextFileV2":
            path = graph.constant(node, "filename").item().decode()
            table_digests.append(digests.short(files.read_or_empty(path)))
        elif node.op == "LookupTableImportV2" and graph.source(node.input[0]).op == "HashTableV2":
            keys = graph.constant(node, "keys")
            values = graph.constant(node, "values")
            order = np.argsort(keys, axis=None)
            table_digests.append(
                _digest(digests.digest_array(keys[order]), digests.digest_array(values[order]))
            )
    return table_digests


def redacted(pipeline: Description) -> Description:
    """Returns a description with digests in place of its data and its paths."""
    if "stages" not in pipeline:
        return pipeline
    stages = []
    for stage, arguments in pipeline["stages"]:
        stages.append([stage, {name: _redacted(name, shown) for name, shown in arguments.items()}])
    return {**pipeline, "stages": stages}


def _redacted(argument: str, shown: str) -> str:
    is_private = argument in _PRIVATE or "/" in shown or "\\" in shown
    if not is_private or _DIGEST_ONLY.fullmatch(shown):
        return shown
    return f"a value with digest {digests.short(shown)}"


def _arguments(node: graphs.Node, scope: graphs.Scope, graph: graphs.Graph) -> dict[str, str]:
    """Returns a stage's inputs other than datasets, as text."""
    values: dict[str, list[str]] = {}
    for argument, reference in _inputs(node):
        source = scope.source(reference)
        if source is None or graphs.is_stage(source):
            continue
        if source.op == "Const":
            shown = _constant(source, graph)
        else:
            shown = "a variable, table or list"
        values.setdefault(argument, []).append(shown)
    return {name: ", ".join(shown) for name, shown in values.items()}


def _layout(stage: str, arguments: Mapping[str, str]) -> str:
    """Returns what decides the layout of a stage's state."""
    if stage == "map_and_batch":
        free = _FREE_UNDER_A_STATE - {"batch_size"}
    else:
        free = _FREE_UNDER_A_STATE
    return repr([stage, sorted(item for item in arguments.items() if item[0] not in free)])


def state_fits(saved: Description, live: Description) -> bool:
    """Returns whether TensorFlow can load the state of the `saved` pipeline into the `live` one."""
    if not saved.get("stages") or not live.get("stages"):
        return True
    if saved.get("inner_layout") not in (None, live["inner_layout"]):
        return False
    old_layout = [_layout(*stage) for stage in saved["stages"]]
    return old_layout == [_layout(*stage) for stage in live["stages"]]


def sources_differ(saved: Description, live: Description) -> bool:
    """Returns whether the in-memory data or the file names of two pipelines differ."""

    def sources(pipeline: Description) -> list[str | None]:
        shown = []
        for _, arguments in pipeline.get("stages") or ():
            shown += [arguments.get("components"), arguments.get("filenames")]
        return shown

    return sources(saved) != sources(live)


def compare(
    saved: Description,
    live: Description,
    paths: Sequence[str],
    cache_files: Sequence[str],
    options: RestoreOptions,
    name: str,
) -> PipelineDiff | None:
    """`paths` are the files that the live pipeline reads, and `cache_files` those it caches in."""
    fatal = _fatal_differences(saved, live)
    changes = list(dict.fromkeys(fatal + _differences(saved, live)))
    if saved.get("file_sizes") and not changes and options.on_pipeline_change != "ignore":
        changes, grown = file_sizes.compare(saved["file_sizes"], paths)
        if grown and not changes:
            logging.warning(
                "Files of %s have grown, so it resumes exactly only if they were appended to: %s.",
                name,
                text.some(grown, 3, "; "),
            )
    if not changes:
        return None
    stock_types: tuple[type, ...] = (tf.errors.NotFoundError,)  # For a state of another structure.
    if saved.get("element_type") != live["element_type"]:
        stock_types = (tf.errors.InvalidArgumentError, *stock_types)
    return PipelineDiff(changes, not fatal, _stale_cache(saved, live, cache_files), stock_types)


def _stale_cache(saved: Description, live: Description, cache_files: Sequence[str]) -> str:
    """Returns advice if a file cache may hold the rows of the old pipeline."""
    filled = [name for name in cache_files if files.is_file(f"{name}.index")]
    if not filled:
        return ""
    count = 1 + max(n for n, (stage, _) in enumerate(live["stages"]) if stage == "cache")
    old_input = {**saved, "stages": (saved.get("stages") or [])[:count]}
    new_input = {**live, "stages": live["stages"][:count]}
    if _differences(saved, live) and not _differences(old_input, new_input):
        return ""  # The change comes after the cache.
    return (
        f"The file cache {filled[0]} may hold the rows of the old pipeline. Before the data starts "
        "afresh, delete its files or give the cache another name."
    )


def _both(saved: Description, live: Description, key: str) -> tuple[Any, Any]:
    """Returns a field of two descriptions. If either lacks it, there is nothing to compare."""
    if saved.get(key) is None or live.get(key) is None:
        return (), ()
    return saved[key], live[key]


def _fatal_differences(saved: Description, live: Description) -> list[str]:
    """Returns those under which a position means nothing, or would crash TensorFlow."""
    changes = []
    was, now = _both(saved, live, "element_type")
    if was != now:
        changes.append(f"the element type was {was}, is {now}")
    for was, now in zip(*_both(saved, live, "cycles"), strict=False):
        if was != now:
            changes.append(
                f"interleave: cycle_length was {was}, is {now} (left unset, it follows the cores)"
            )
    return changes


def _differences(saved: Description, live: Description) -> list[str]:
    """Returns those that change the elements, and leave a position its meaning."""
    old_tables, new_tables = _both(saved, live, "tables")
    # A session may not have filled its tables yet.
    if len(old_tables) == len(new_tables) and sorted(old_tables) != sorted(new_tables):
        return ["a lookup table, or the vocabulary of a Keras layer, has other contents"]
    old, new = _both(saved, live, "stages")
    if chain_of(old) != chain_of(new):
        return [f"the stages were {chain_of(old)}, are {chain_of(new)}"]
    changes = []
    for (stage, was), (_, now) in zip(old, new, strict=True):
        for key in sorted({*was, *now} - {"cycle_length"}):
            if was.get(key) not in (now.get(key), _redacted(key, now.get(key, ""))):
                old_value = was.get(key, "the default")
                changes.append(f"{stage}: {key} was {old_value}, is {now.get(key, 'the default')}")
    return changes


def chain_of(stages: Sequence[tuple[str, object]]) -> str:
    """Returns the names of a description's stages, as in "range.shuffle.batch"."""
    return ".".join(name for name, _ in stages)


def _inputs(node: graphs.Node) -> list[tuple[str, str]]:
    """Returns a node's inputs, without those that only tune it."""
    tuning = _IRRELEVANT
    if graphs.is_stage(node) and not graphs.is_shuffle(node):
        tuning = tuning | {"buffer_size"}
    return [(name, reference) for name, reference in graphs.inputs(node) if name not in tuning]


def _digest(*parts: object) -> str:
    return digests.short(repr(parts))


def _constant(node: graphs.Node, graph: graphs.Graph) -> str:
    if _UNDESCRIBED in node.name:
        return "any value"
    proto = node.attr["value"].tensor
    if proto.dtype in (tf.resource.as_datatype_enum, tf.variant.as_datatype_enum):
        opaque = [value.SerializeToString(deterministic=True) for value in proto.variant_val]
        return f"{tf.as_dtype(proto.dtype).name} {_digest(opaque)}"
    value = graph.value(node)
    if value.size <= _SHOWN and len(shown := _shown(value.tolist())) < 1000:
        return shown
    digest = digests.digest_array(value)
    return f"{tf.as_dtype(proto.dtype).name}{list(value.shape)} with digest {digest}"


def _shown(value: object) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_shown, value))}]"
    return repr(value.decode(errors="surrogateescape") if isinstance(value, bytes) else value)


class _FunctionDigests:
    """Digests of a graph's functions, by what they compute and not by any name."""

    def __init__(self, graph: graphs.Graph) -> None:
        self._graph = graph
        self._functions: dict[str, str] = {}

    def attributes(self, node: graphs.Node) -> dict[str, str]:
        """A node's attributes, without those at their default: a new release may add some."""
        defaults = graphs.defaults_of(node.op)
        shown = {}
        for key, value in node.attr.items():
            kind = value.WhichOneof("value")
            implied = key.startswith(("_", "T")) or kind == "func" or value.list.func
            if not implied and key not in _IRRELEVANT and value != defaults.get(key):
                if key == "value":
                    shown[key] = _constant(node, self._graph)
                else:
                    shown[key] = _attribute(value, kind)
        if callees := self._graph.callees(node):
            shown["function"] = ", ".join(map(self._function, callees))
        return shown

    def _function(self, name: str) -> str:
        if name not in self._functions:
            self._functions[name] = self._digest_function(self._graph.functions[name])
        return self._functions[name]

    def _digest_function(self, function: Any) -> str:
        """Digests each node from the digests of its inputs, and the function from its outputs'."""
        scope = graphs.Scope(function.node_def)
        by_name = {arg.name: str(n) for n, arg in enumerate(function.signature.input_arg)}

        def digest_of(reference: str) -> str:
            name, _, output = reference.partition(":")
            source = scope.nodes.get(name)
            if source is None or source.op == "Identity":
                return by_name[name]
            return by_name[name] + output

        outputs = [function.ret[arg.name] for arg in function.signature.output_arg]
        for name in walk.sources_first(map(graphs.name_in, outputs), scope.source_names):
            node = scope.nodes.get(name)
            if node is None:  # An argument.
                continue
            inputs = [digest_of(reference) for _, reference in _inputs(node)]
            if node.op == "Identity":
                by_name[name] = inputs[0]
            else:
                attributes = sorted(self.attributes(node).items())
                by_name[name] = _digest(self._op_name(node), attributes, inputs)
        return _digest([digest_of(output) for output in outputs])

    def _op_name(self, node: graphs.Node) -> str:
        if node.op in self._graph.functions:  # A TF1 function, whose name may vary.
            return ""
        if graphs.is_stage(node):
            return graphs.stage_name(node)
        return node.op


def _attribute(value: tf.compat.v1.AttrValue, kind: str) -> str:
    if kind in ("b", "i", "f", "s", "type"):
        return _shown(getattr(value, kind))
    return _digest(value.SerializeToString(deterministic=True))
