"""A Saver's restore in a session.

What it needs is read off its ops, so an imported graph or a user's builder is checked like ours.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from tf_ckpt_ext import errors
from tf_ckpt_ext._src.data import iterator_saveable
from tf_ckpt_ext._src.restore import match_names as keys
from tf_ckpt_ext._src.state import checks, tables
from tf_ckpt_ext._src.storage import metadata
from tf_ckpt_ext._src.storage.bundle import Bundle


class GraphRestore:
    def __init__(self, graph: tf.Graph, saver_def: Any, iterators: Sequence[Any]) -> None:
        self.graph = graph
        self._filename = graph.as_graph_element(saver_def.filename_tensor_name)
        self._iterators = iterators
        restore = graph.as_graph_element(saver_def.restore_op_name)
        self._assignments = list(_ungrouped(getattr(restore, "op", restore)))
        self._sources = {op: _read_by(op) for op in self._assignments}
        self._reads = list({t.op: None for read in self._sources.values() for t in read})
        self._wants: dict[tf.Tensor, checks.TensorRequest] = {}
        for read in self._reads:
            names, slices = map(_constant, read.inputs[1:])
            if read.inputs[0] is self._filename and names is not None and slices is not None:
                for tensor, name, slice_spec in zip(read.outputs, names, slices, strict=True):
                    self._wants[tensor] = checks.TensorRequest(
                        name.decode(), slice_spec.decode(), tensor.dtype, *_destination(tensor)
                    )

    def run(self, session: Any, bundle: Bundle, on_change: str, wholes: Iterable[str]) -> None:
        alone = [want.key for tensor, want in self._wants.items() if len(tensor.op.outputs) == 1]
        stored = keys.match(list(self._wants.values()), bundle, alone, wholes)
        restarting = [
            saveable
            for saveable in self._iterators
            if not saveable._applies(metadata.read(bundle, saveable._note_key), on_change, session)
        ]
        absent = {key for key, found in stored.items() if found is None}
        skipped = absent | {spec.name for saveable in restarting for spec in saveable.specs}

        def uses(tensors: Iterable[tf.Tensor], names: set[str]) -> bool:
            return any(t in self._wants and self._wants[t].key in names for t in tensors)

        reads = [read for read in self._reads if not uses(read.outputs, absent)]
        todo = [op for op in self._assignments if not uses(self._sources[op], skipped)]
        feeds = {self._filename: bundle.kernel_prefix}
        for read in reads:
            if uses(read.outputs, set(stored)):
                names = [self._wants[tensor].key for tensor in read.outputs]
                feeds[read.inputs[1]] = [stored.get(name, name) for name in names]  # type: ignore[assignment]
        with bundle.explaining():
            if len(reads) > 1:  # One would assign while another has yet to find damage.
                session.run(reads, feeds)
            if positions := [op for op in todo if op.type == "DeserializeIterator"]:
                self._restore_positions(session, bundle, positions, feeds)
            if restarts := [s._graph_ops()[1] for s in restarting if s._graph_ops()[1] is not None]:
                session.run(restarts)
            session.run([op for op in todo if op.type != "DeserializeIterator"], feeds)

    def _restore_positions(
        self, session: Any, bundle: Bundle, positions: list[tf.Operation], feeds: Any
    ) -> None:
        try:
            session.run(positions, feeds)
        except tf.errors.OpError as error:
            if error.op is None or error.op.type != "DeserializeIterator":
                raise
            name = error.op.inputs[0].op.name
            if "not been initialized" not in error.message:
                raise iterator_saveable.misfit(name, error) from None
            raise errors.CheckpointError(
                f"The iterator {name} must be initialized before {bundle.prefix} is restored, "
                "because its dataset is fed or chosen at run time. Run its initializer first."
            )._with_tf_types(type(error), phrase=error.message) from None


def _constant(tensor: tf.Tensor) -> Any:
    """As `tf.get_static_value`, which would forbid feeding the tensor."""
    return tf.make_ndarray(tensor.op.get_attr("value")) if tensor.op.type == "Const" else None


def _ungrouped(op: tf.Operation) -> Iterator[tf.Operation]:
    if op.type == "NoOp":
        for member in op.control_inputs:
            yield from _ungrouped(member)
    else:
        yield op


def _read_by(op: tf.Operation) -> list[tf.Tensor]:
    """The outputs of RestoreV2 ops that `op` takes its values from."""
    found, todo, seen = [], [op], {op}
    while todo:
        current = todo.pop()
        found += [tensor for tensor in current.inputs if tensor.op.type == "RestoreV2"]
        for source in [*(tensor.op for tensor in current.inputs), *current.control_inputs]:
            if source not in seen and source.type not in ("RestoreV2", "VariableV2", "VarHandleOp"):
                seen.add(source)
                todo.append(source)
    return found


def _destination(tensor: tf.Tensor, reshaped: bool = False) -> tuple[tf.TensorShape | None, bool]:
    """The shape that `tensor` must have where it is assigned, and whether it is reshaped first."""
    for op in tensor.consumers():
        if op.type in ("Identity", "Reshape") and op.inputs[0] is tensor:
            found = _destination(op.outputs[0], reshaped or op.type == "Reshape")
            if found[0] is not None:
                return found
        elif op.type == "Assign" and (reshaped or op.get_attr("validate_shape")):
            return op.inputs[0].shape, reshaped
        elif op.type == "AssignVariableOp" and op.inputs[0].op.type == "VarHandleOp":
            return tf.TensorShape(op.inputs[0].op.get_attr("shape")), reshaped
        elif op.type == "LookupTableImportV2":
            return tables.shape_in_graph(op, tensor), False
    return None, False
