"""The shapes that a mutable lookup table's stored keys and values must have."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from tf_ckpt_ext._src import compat

_Dense = tf.lookup.experimental.DenseHashTable
KINDS = (_Dense, tf.lookup.experimental.MutableHashTable)


def shape_of(table: Any, key: str) -> tf.TensorShape:
    """For the tensor that a table saves under `key`."""
    is_dense = isinstance(table, _Dense)
    if key.endswith("values"):
        return _rows(compat.table_value_shape(table), is_dense)
    return _rows(
        tf.convert_to_tensor(compat.table_empty_key(table)).shape if is_dense else [], is_dense
    )


def shape_in_graph(import_op: tf.Operation, tensor: tf.Tensor) -> tf.TensorShape | None:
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


def _rows(element: Any, is_dense: bool) -> tf.TensorShape:
    """Any number of elements. A dense table stores each as a vector."""
    shape = tf.TensorShape(element)
    return tf.TensorShape([None]).concatenate([shape.num_elements()] if is_dense else shape)
