"""Describes a pipeline stage by stage, and says how two descriptions differ.

A description holds what decides the elements and their order. It leaves out names, which change
from process to process, and tuning such as `num_parallel_calls`.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from absl import logging

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.data import file_sizes, graphs
from tf_ckpt_ext._src.runtime import digests, text, threads
from tf_ckpt_ext._src.state.options import RestoreOptions
from tf_ckpt_ext._src.state.positions import Change
from tf_ckpt_ext._src.storage import records

Description = dict[str, Any]
RECORD = records.Kind(
    {
        "element_type": str,
        "stages": records.Optional([(str, {str: str})]),
        "cycles": records.Optional([str]),
        **dict.fromkeys(["workers", "replicas"], int | None),
        "file_sizes": str | None,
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
_SHOWN = 6  # Longer constants are given by their digest.
_SEED_OR_FILES = re.compile(r"\w+: seed2? was|from_tensor_slices: components was (string|\[')")
_REORDERING = re.compile(r"\w+: seed2? was|from_tensor(_slice)?s: components was")


def element_type(spec: object) -> str:
    """Such as "(int64, ragged string)". Shapes are left to the stages that decide them."""

    def name(leaf: tf.TypeSpec) -> str:
        kind = type(leaf).__name__.removesuffix("Spec").removesuffix("Tensor").lower()
        return f"{kind} {getattr(getattr(leaf, 'dtype', None), 'name', '')}".strip()

    names = [name(leaf) for leaf in tf.nest.flatten(spec)]
    return names[0] if len(names) == 1 else f"({', '.join(names)})"


def describe(graph: graphs.Graph | None) -> Description:
    """The description's "stages" and "cycles", or nothing for a pipeline without a graph."""
    if graph is None:
        return {}
    functions = _FunctionDigests(graph)
    stages, cycles = [], []
    for node, _ in graph.stages:
        values: dict[str, list[str]] = {}
        for argument, reference in _inputs(node):
            source = graph.source(reference)
            if source is not None and not graphs.is_stage(source):
                shown = (
                    _constant(source, graph)
                    if source.op == "Const"
                    else "a variable, table or list"
                )
                values.setdefault(argument, []).append(shown)
        arguments = {name: ", ".join(shown) for name, shown in values.items()}
        stages.append([graphs.stage_name(node), {**arguments, **functions.attributes(node)}])
        for inner, scope in [(node, graph), *graph.called_by(node)]:
            if (
                "Interleave" in inner.op
                and (n := scope.constant(inner, "cycle_length")) is not None
            ):
                cycles.append(f"automatic on {threads.cores()} cores" if n < 0 else str(n))
    return {"stages": stages, "cycles": cycles}


def compare(
    saved: Description, live: Description, paths: Sequence[str], options: RestoreOptions, name: str
) -> Change | None:
    """`paths` are the files that the live pipeline names."""
    fatal = _differences(saved, live, fatal=True)
    changes = list(dict.fromkeys(fatal + _differences(saved, live, fatal=False)))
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
    if all(map(_REORDERING.match, changes)) and any(map(_SEED_OR_FILES.match, changes)):
        changes.append(
            "Only a seed or the order of the files differs. Keras's loaders, such as "
            "image_dataset_from_directory, draw a seed of their own in each process: pass seed=."
        )
    stock_types: tuple[type, ...] = (tf.errors.NotFoundError,)  # For a state of another structure.
    if saved["element_type"] != live["element_type"]:
        stock_types = (tf.errors.InvalidArgumentError, *stock_types)
    return Change(changes, not fatal, stock_types)


def _differences(saved: Description, live: Description, *, fatal: bool) -> list[str]:
    """`fatal` ones are those under which a position means nothing, or would crash TensorFlow."""

    def both(key: str) -> tuple[Any, Any]:
        pair = saved.get(key), live.get(key)
        return ((), ()) if None in pair else pair

    if fatal:
        was, now = both("element_type")
        found = [f"the element type was {was}, is {now}"] if was != now else []
        return found + [
            f"interleave: cycle_length was {was}, is {now} (left unset, it follows the cores)"
            for was, now in zip(*both("cycles"), strict=False)
            if was != now
        ]
    old, new = both("stages")
    old_names, new_names = (".".join(name for name, _ in stages) for stages in (old, new))
    if old_names != new_names:
        return [f"the stages were {old_names}, are {new_names}"]
    return [
        f"{stage}: {key} was {was.get(key, 'the default')}, is {now.get(key, 'the default')}"
        for (stage, was), (_, now) in zip(old, new, strict=True)
        for key in sorted({*was, *now} - {"cycle_length"})
        if was.get(key) != now.get(key)
    ]


def _inputs(node: graphs.Node) -> list[tuple[str, str]]:
    tuning = {"buffer_size"} if graphs.is_stage(node) and "Shuffle" not in node.op else set()
    return [pair for pair in graphs.inputs(node) if pair[0] not in _IRRELEVANT | tuning]


def _digest(*parts: object) -> str:
    return digests.short(repr(parts))


def _constant(node: graphs.Node, graph: graphs.Graph) -> str:
    proto = node.attr["value"].tensor
    if proto.dtype in (tf.resource.as_datatype_enum, tf.variant.as_datatype_enum):
        opaque = [value.SerializeToString(deterministic=True) for value in proto.variant_val]
        return f"{tf.as_dtype(proto.dtype).name} {_digest(opaque)}"
    value = graph.value(node)
    if value.size <= _SHOWN and len(shown := _shown(value.tolist())) < 1000:
        return shown
    return (
        f"{tf.as_dtype(proto.dtype).name}{list(value.shape)} with digest {digests.of_array(value)}"
    )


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
        defaults = {a.name: a.default_value for a in getattr(compat.op_def(node.op), "attr", ())}
        found = {}
        for key, value in node.attr.items():
            kind = value.WhichOneof("value")
            implied = key.startswith(("_", "T")) or kind == "func" or value.list.func
            if not implied and key not in _IRRELEVANT and value != defaults.get(key):
                found[key] = (
                    _constant(node, self._graph) if key == "value" else _attribute(value, kind)
                )
        if callees := self._graph.callees(node):
            found["function"] = ", ".join(map(self._function, callees))
        return found

    def _function(self, name: str) -> str:
        if name not in self._functions:
            function = self._graph.functions[name]
            scope = graphs.Scope(function.node_def)
            known = {arg.name: str(n) for n, arg in enumerate(function.signature.input_arg)}
            outputs = [function.ret[arg.name] for arg in function.signature.output_arg]
            self._functions[name] = _digest([self._value(out, scope, known) for out in outputs])
        return self._functions[name]

    def _value(self, reference: str, scope: graphs.Scope, known: dict[str, str]) -> str:
        def digest_of(reference: str) -> str:
            name, _, output = reference.partition(":")
            source = scope.nodes.get(name)
            return known[name] + ("" if source is None or source.op == "Identity" else output)

        todo = [reference.split(":")[0]]
        while todo:  # Not by recursion: a function can be thousands of ops deep.
            if todo[-1] in known:
                todo.pop()
                continue
            node = scope.nodes[todo[-1]]
            references = [reference for _, reference in _inputs(node)]
            waiting = [r.split(":")[0] for r in references if r.split(":")[0] not in known]
            if waiting:
                todo += waiting
            elif node.op == "Identity":
                known[node.name] = digest_of(references[0])
            else:
                op = graphs.stage_name(node) if graphs.is_stage(node) else node.op
                known[node.name] = _digest(
                    "" if op in self._graph.functions else op,
                    sorted(self.attributes(node).items()),
                    list(map(digest_of, references)),
                )
        return digest_of(reference)


def _attribute(value: tf.compat.v1.AttrValue, kind: str) -> str:
    if kind in ("b", "i", "f", "s", "type"):
        return _shown(getattr(value, kind))
    return _digest(value.SerializeToString(deterministic=True))
