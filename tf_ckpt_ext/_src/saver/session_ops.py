"""A Saver's restore in a session: checks the file against the graph's ops, and runs them."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

import numpy as np
import tensorflow as tf

from tf_ckpt_ext._src import errors
from tf_ckpt_ext._src.data.iterators import iterator_checks
from tf_ckpt_ext._src.data.iterators.iterator_saveable import IteratorSaveable
from tf_ckpt_ext._src.restore import ops
from tf_ckpt_ext._src.restore import plan as plan_lib
from tf_ckpt_ext._src.runtime import walk
from tf_ckpt_ext._src.saveables import positions, shapes
from tf_ckpt_ext._src.saveables.options import RestoreOptions
from tf_ckpt_ext._src.saver import match_names
from tf_ckpt_ext._src.storage.bundle import Bundle, TensorRequest

Feeds = dict[tf.Tensor, str | list[str]]


class SaverOps:
    """A Saver's restore in a session.

    Its plan is read off its ops, so an imported graph or a user's builder is checked like ours.
    """

    def __init__(
        self,
        graph: tf.Graph,
        saver_def: tf.compat.v1.train.SaverDef,
        iterators: Sequence[IteratorSaveable],
    ) -> None:
        self.graph = graph
        self._filename = graph.as_graph_element(saver_def.filename_tensor_name)
        self._iterators = iterators
        restore = graph.as_graph_element(saver_def.restore_op_name)
        self._sources = {op: _read_by(op) for op in _ungrouped(getattr(restore, "op", restore))}
        read_tensors = itertools.chain(*self._sources.values())
        self._reads = list(dict.fromkeys(tensor.op for tensor in read_tensors))
        self._items: dict[tf.Tensor, plan_lib.Item] = {}
        for read in self._reads:
            names = _constant(read.inputs[1])
            slices = _constant(read.inputs[2])
            if read.inputs[0] is self._filename and names is not None and slices is not None:
                for tensor, name, slice_spec in zip(read.outputs, names, slices, strict=True):
                    fit = _destination(tensor)
                    request = TensorRequest(name.decode(), slice_spec.decode(), tensor.dtype, *fit)
                    self._items[tensor] = plan_lib.Item(read, [request], tensor)

    def run(
        self,
        session: tf.compat.v1.Session,
        bundle: Bundle,
        options: RestoreOptions,
        wholes: Iterable[str],
    ) -> None:
        keys = self._checked_keys(bundle, wholes)
        absent = self._items.keys() - keys.keys()
        restarting = []
        resuming = []
        for iterator in self._iterators:
            if ops.should_restore_position(iterator, bundle, options, session):
                resuming.append(iterator)
            else:
                restarting.append(iterator)
        reads = [read for read in self._reads if absent.isdisjoint(read.outputs)]
        assignments = self._assignments(keys, restarting)
        # Once the first op has assigned, a writer must not be able to stop the others.
        if getattr(session, "sess_str", None) in ("", b""):
            bundle.pin(copy=False)
        feeds = self._feeds(bundle, reads, keys)
        with bundle.explaining():
            if len(reads) > 1:  # One would assign while another has yet to find damage.
                session.run(reads, feeds)
            bundle.settle()
            self._assign(session, bundle, assignments, restarting, feeds)
        if absent:
            _initialize_seeds(session, self.graph, self._sources.keys() - assignments)
        _note_restore(session, resuming)

    def _checked_keys(self, bundle: Bundle, wholes: Iterable[str]) -> dict[tf.Tensor, str]:
        """Returns the stored key for each output of a read op that has one."""
        plan = match_names.for_saver(list(self._items.values()), bundle, wholes)
        keys = {item.owner: item.requests[0].key for item in plan.items}
        absent = self._items.keys() - keys.keys()
        # A seed can be skipped only if an op of its own reads it.
        plan.items += [self._items[tensor] for tensor in absent if len(tensor.op.outputs) > 1]
        plan.problems[:0] = match_names.doubled_model(plan, bundle)
        plan_lib.check(plan, bundle.entries, bundle.prefix)
        return keys

    def _assignments(
        self, keys: dict[tf.Tensor, str], restarting: Sequence[IteratorSaveable]
    ) -> list[tf.Operation]:
        """Returns the restore ops, without those of absent values and of restarting iterators."""
        restarted: set[str] = set()
        for iterator in restarting:
            restarted.update(spec.name for spec in iterator.specs)
        used = {tensor for tensor, key in keys.items() if key not in restarted}
        skipped = self._items.keys() - used
        return [op for op, sources in self._sources.items() if skipped.isdisjoint(sources)]

    def _feeds(
        self, bundle: Bundle, reads: Sequence[tf.Operation], keys: dict[tf.Tensor, str]
    ) -> Feeds:
        feeds: Feeds = {self._filename: bundle.kernel_prefix}
        for read in reads:
            planned = [tensor for tensor in read.outputs if tensor in keys]
            if any(keys[tensor] != self._items[tensor].requests[0].key for tensor in planned):
                feeds[read.inputs[1]] = [keys[tensor] for tensor in read.outputs]
        return feeds

    def _assign(
        self,
        session: tf.compat.v1.Session,
        bundle: Bundle,
        assignments: Sequence[tf.Operation],
        restarting: Sequence[IteratorSaveable],
        feeds: Feeds,
    ) -> None:
        """Iterators go first, since they can still fail."""
        if moves := [op for op in assignments if op.type == "DeserializeIterator"]:
            self._restore_positions(session, bundle, moves, feeds)
        if restarts := ops.restart_ops(restarting):
            session.run(restarts)
        session.run([op for op in assignments if op.type != "DeserializeIterator"], feeds)

    def restore_iterators(self, session: tf.compat.v1.Session, bundle: Bundle) -> None:
        """From a checkpoint that has been checked, and restored before."""
        moves = [op for op in self._sources if op.type == "DeserializeIterator"]
        with bundle.explaining():
            self._restore_positions(session, bundle, moves, {self._filename: bundle.kernel_prefix})
        _note_restore(session, self._iterators)

    def _restore_positions(
        self,
        session: tf.compat.v1.Session,
        bundle: Bundle,
        moves: list[tf.Operation],
        feeds: Feeds,
    ) -> None:
        try:
            session.run(moves, feeds)
        except tf.errors.OpError as error:
            if error.op is None or error.op.type != "DeserializeIterator":
                raise
            name = error.op.inputs[0].op.name
            if "not been initialized" not in error.message:
                raise positions.refusal(iterator_checks.misfit(error), name) from None
            raise errors.CheckpointError(
                f"The iterator {name} must be initialized before {bundle.prefix} is restored, "
                "because its dataset is fed or chosen at run time. Run its initializer first."
            )._with_tf_types(type(error), phrase=error.message) from None


def _note_restore(session: tf.compat.v1.Session, iterators: Iterable[IteratorSaveable]) -> None:
    for iterator in iterators:
        if iterator._watch:
            iterator._watch.note_restore(session)


def _initialize_seeds(
    session: tf.compat.v1.Session, graph: tf.Graph, skipped: Iterable[tf.Operation]
) -> None:
    """Gives the seeds that a checkpoint lacks their first values, unless they have a value."""
    names: set[str] = set()
    for op in skipped:
        names.update(tensor.op.name for tensor in op.inputs)
    for variable in graph.get_collection(tf.compat.v1.GraphKeys.GLOBAL_VARIABLES):
        if variable.name.partition(":")[0] in names:
            try:
                session.run(variable)
            except (tf.errors.FailedPreconditionError, tf.errors.NotFoundError):
                session.run(variable.initializer)


def _constant(tensor: tf.Tensor) -> np.ndarray | None:
    """As `tf.get_static_value`, which would forbid feeding the tensor."""
    if tensor.op.type != "Const":
        return None
    return tf.make_ndarray(tensor.op.get_attr("value"))


def _ungrouped(op: tf.Operation) -> list[tf.Operation]:
    def members(group: tf.Operation) -> list[tf.Operation]:
        if group.type != "NoOp":
            return []
        return group.control_inputs

    return [member for member in walk.reachable([op], members) if member.type != "NoOp"]


def _read_by(op: tf.Operation) -> list[tf.Tensor]:
    """Returns the outputs of RestoreV2 ops that `op` takes its values from."""

    def sources(op: tf.Operation) -> list[tf.Operation]:
        earlier = [*(tensor.op for tensor in op.inputs), *op.control_inputs]
        return [s for s in earlier if s.type not in ("RestoreV2", "VariableV2", "VarHandleOp")]

    read = []
    for user in walk.reachable([op], sources):
        read += [tensor for tensor in user.inputs if tensor.op.type == "RestoreV2"]
    return read


def _destination(tensor: tf.Tensor, reshaped: bool = False) -> tuple[tf.TensorShape | None, bool]:
    """The shape that `tensor` must have where it is assigned, and whether it is reshaped first."""
    for op in tensor.consumers():
        if op.type in ("Identity", "Reshape") and op.inputs[0] is tensor:
            destination = _destination(op.outputs[0], reshaped or op.type == "Reshape")
            if destination[0] is not None:
                return destination
        elif op.type == "Assign" and (reshaped or op.get_attr("validate_shape")):
            return op.inputs[0].shape, reshaped
        elif op.type == "AssignVariableOp" and op.inputs[0].op.type == "VarHandleOp":
            return tf.TensorShape(op.inputs[0].op.get_attr("shape")), reshaped
        elif op.type == "LookupTableImportV2":
            return shapes.table_input_shape(op, tensor), False
    return None, False
