"""The shapes that stored values must have, found without evaluating a spec."""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.saveables import saveables

_Dense = tf.lookup.experimental.DenseHashTable
TABLES = (_Dense, tf.lookup.experimental.MutableHashTable)


def expected_shape(saveable: compat.SaveableObject, spec: compat.SaveSpec) -> tf.TensorShape | None:
    """Returns None if any shape will do, or if it cannot be known."""
    if isinstance(saveable, saveables.VariableSaveable | saveables.UninitializedSaveable):
        return saveable.op.shape
    if type(saveable).__module__.startswith("tensorflow."):
        if isinstance(saveable.op, TABLES):
            return _table_shape(saveable.op, spec.name)
        # Their tensors may be a container's contents, whose present size means nothing.
        return next((variable.shape for variable in variables(saveable)), None)
    checked = isinstance(spec, saveables.SaveSpec) or isinstance(saveable.op, tf.Variable)
    if checked and not saveables.is_lazy(spec):
        return spec.tensor.shape
    return None


def variables(saveable: compat.SaveableObject) -> list[tf.Variable]:
    """Returns the variables that one of our saveables, or of TensorFlow's, stands for."""
    is_known = type(saveable).__module__.startswith(("tensorflow.", "tf_ckpt_ext."))
    holders = [saveable.op, *vars(saveable).values()] if is_known else []
    return [holder for holder in holders if isinstance(holder, tf.Variable)]


def for_reshape(saveable: compat.SaveableObject, tensors: Sequence[tf.Tensor]) -> saveables.Shapes:
    """Returns the shapes that `Saver(reshape=True)` hands to a saveable."""
    wanted = []
    for spec, tensor in zip(saveable.specs, tensors, strict=True):
        lazy = saveables.is_lazy(spec)
        shape = expected_shape(saveable, spec) if lazy else spec.tensor.shape
        if shape is None or not shape.is_fully_defined():
            shape = tf.shape(tensor if lazy else spec.tensor)
        wanted.append(shape)
    return wanted


def _table_shape(table: compat.Trackable, key: str) -> tf.TensorShape:
    is_dense = isinstance(table, _Dense)
    if key.endswith("values"):
        return _rows(compat.table_value_shape(table), is_dense)
    key_shape = []
    if is_dense:
        key_shape = tf.convert_to_tensor(compat.table_empty_key(table)).shape
    return _rows(key_shape, is_dense)


def table_input_shape(import_op: tf.Operation, tensor: tf.Tensor) -> tf.TensorShape | None:
    """For an input of a LookupTableImportV2 op."""
    table = import_op.inputs[0].op
    if "Mutable" not in table.type:
        return None
    is_dense = "Dense" in table.type
    if tensor is import_op.inputs[1]:
        return _rows(table.inputs[0].shape if is_dense else [], is_dense)
    return _rows(
        table.get_attr("value_shape") if "value_shape" in table.node_def.attr else [], is_dense
    )


def _rows(element: tf.TensorShape | list[int], is_dense: bool) -> tf.TensorShape:
    """Any number of elements. A dense table stores each as a vector."""
    shape = tf.TensorShape(element)
    return tf.TensorShape([None]).concatenate([shape.num_elements()] if is_dense else shape)
