"""Imports a meta graph so that its state stays its own, and can be saved again."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import tensorflow as tf
from absl import logging

from tf_ckpt_ext._src import compat, errors
from tf_ckpt_ext._src.data.inspection import graphs
from tf_ckpt_ext._src.data.iterators import iterator_ops
from tf_ckpt_ext._src.runtime import text
from tf_ckpt_ext._src.saveables import saveables

_v1 = tf.compat.v1
_SAVEABLES = _v1.GraphKeys.SAVEABLE_OBJECTS
_VARIABLE_OPS = ("Variable", "VariableV2", "VarHandleOp")
_PYTHON_OPS = ("PyFunc", "PyFuncStateless", "EagerPyFunc")


def import_into_default_graph(
    original: tf.compat.v1.MetaGraphDef,
    clear_devices: bool,
    import_scope: str | None,
    options: Mapping[str, object],
) -> tf.compat.v1.train.SaverDef | None:
    """Imports a meta graph, and returns the description of its Saver's ops if it has any."""
    graph: tf.Graph = options.get("graph") or _v1.get_default_graph()
    scope = graph.unique_name(import_scope or "", mark_as_used=False).rstrip("/")
    prefix = f"{scope}/" if scope else ""
    _refuse_taken_names(graph, original, prefix)
    _warn_of_python_functions(original)
    meta_graph = tf.compat.v1.MetaGraphDef()
    meta_graph.CopyFrom(original)
    _prefix_shared_names(meta_graph, prefix)
    # TensorFlow stores only these saveables' names, and would import ops in their place.
    names = list(meta_graph.collection_def[_SAVEABLES].node_list.value)
    del meta_graph.collection_def[_SAVEABLES]
    saver = _v1.train.import_meta_graph(meta_graph, clear_devices, import_scope, **options)
    if names:
        _add_saveables(graph, meta_graph, names, prefix)
    return saver and saver.saver_def


def _refuse_taken_names(
    graph: tf.Graph, meta_graph: tf.compat.v1.MetaGraphDef, prefix: str
) -> None:
    """The copies would share their storage, or be restored in place of the graph's own."""
    existing = {op.name for op in graph.get_operations()}
    names = [prefix + node.name for node in meta_graph.graph_def.node if node.op in _VARIABLE_OPS]
    if taken := [name for name in names if name in existing]:
        raise errors.CheckpointError(
            f"The graph has {text.some(taken)} already, so the model would be in it twice. To "
            "restore the model that is there, use tce.Saver().restore. For a second model, pass "
            "import_scope. If a notebook's cell is run again, call "
            "tf.compat.v1.reset_default_graph() first."
        )._with_tf_types(ValueError)


def _warn_of_python_functions(meta_graph: tf.compat.v1.MetaGraphDef) -> None:
    nodes = graphs.all_nodes(meta_graph.graph_def)
    if names := [node.name for node in nodes if node.op in _PYTHON_OPS]:
        logging.warning(
            "The imported graph calls Python functions, at %s. It holds only a number for each, "
            "so running one calls whichever function has that number in this process. Feed their "
            "outputs, or build the graph from its code.",
            text.some(names),
        )


def _prefix_shared_names(meta_graph: tf.compat.v1.MetaGraphDef, prefix: str) -> None:
    """A scope renames ops, and not the variables, tables and iterators that they stand for."""

    def scoped(name: bytes) -> bytes:
        is_unshared = name in (b"", compat.ANONYMOUS_NAME)
        if is_unshared:
            return name
        return prefix.encode() + name

    for node in meta_graph.graph_def.node:
        if "shared_name" in node.attr:
            node.attr["shared_name"].s = scoped(node.attr["shared_name"].s)
        if "shared_names" in node.attr:
            names = node.attr["shared_names"].list.s
            names[:] = [scoped(name) for name in names]


def _add_saveables(
    graph: tf.Graph, meta_graph: tf.compat.v1.MetaGraphDef, names: Sequence[str], prefix: str
) -> None:
    """Makes the saveables anew, from the ops that give the imported Saver their tensors."""
    producers = {}
    for node in meta_graph.graph_def.node:
        if node.op == "SaveV2":
            _, keys, _, *tensors = graph.get_operation_by_name(prefix + node.name).inputs
            stored = zip(tf.make_ndarray(keys.op.get_attr("value")), tensors, strict=True)
            producers.update({key.decode(): tensor.op for key, tensor in stored})
    for name in names:
        table = producers.get(f"{name}-keys")
        iterator = producers.get(f"{name}_STATE")
        if table is not None and table.type == "LookupTableExportV2":
            saveable = _ImportedTable(table, prefix + name)
        elif iterator is not None and iterator.type == "SerializeIterator":
            saveable = _ImportedIterator(iterator, prefix + name)
        else:
            saveable = _LostSaveable(prefix + name)
        graph.add_to_collection(_SAVEABLES, saveable)


class _ImportedTable(saveables.SaveableObject):
    def __init__(self, export: tf.Operation, name: str) -> None:
        keys, values = export.outputs
        specs = [
            saveables.SaveSpec(keys, "", f"{name}-keys"),
            saveables.SaveSpec(values, "", f"{name}-values"),
        ]
        super().__init__(export.inputs[0], specs, name)

    def restore(
        self, restored_tensors: Sequence[tf.Tensor], restored_shapes: saveables.Shapes
    ) -> tf.Operation:
        keys, values = restored_tensors
        with compat.colocate_with(self.op):
            return tf.raw_ops.LookupTableImportV2(table_handle=self.op, keys=keys, values=values)


class _ImportedIterator(saveables.SaveableObject):
    def __init__(self, serialize: tf.Operation, name: str) -> None:
        spec = saveables.SaveSpec(serialize.outputs[0], "", f"{name}_STATE")
        super().__init__(serialize.inputs[0], [spec], name)

    def restore(
        self, restored_tensors: Sequence[tf.Tensor], restored_shapes: saveables.Shapes
    ) -> tf.Operation:
        (state,) = restored_tensors
        dataset = iterator_ops.reopened_dataset(self.op)
        return iterator_ops.deserialize(self.op, state, dataset)


class _LostSaveable(saveables.SaveableObject):
    """Stands for a saveable whose Python code the meta graph lacks. A Saver of it is refused."""

    def __init__(self, name: str) -> None:
        super().__init__(None, [saveables.SaveSpec(self._refuse, "", name, tf.string)], name)

    def _refuse(self) -> tf.Tensor:
        raise errors.CheckpointError(
            f"A new Saver cannot save {self.name}, since an imported graph lacks the Python code "
            "of that saveable. Use the Saver that import_meta_graph returned, or pass a var_list."
        )._with_tf_types(ValueError)
