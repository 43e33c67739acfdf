"""What all our cells share: they hold other cells, under Keras 3 or legacy Keras."""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import tensorflow as tf

from tf_ckpt_ext._src import compat

keras = tf.keras
LEGACY = compat.LEGACY_KERAS
register = keras.utils.register_keras_serializable(package="tf_ckpt_ext")

# Any object with `state_size`, and `call` or `__call__`, will do too.
Cell: TypeAlias = tf.keras.layers.Layer
Tensors: TypeAlias = tf.Tensor | Sequence | Mapping  # A structure, as `tf.nest` has it.
Step: TypeAlias = tuple[Tensors, Tensors]  # The outputs, and the new state.
Size: TypeAlias = int | tf.TensorShape | Sequence
Shape: TypeAlias = tf.TensorShape | Sequence
DType: TypeAlias = tf.DType | str | None
Flag: TypeAlias = bool | tf.Tensor | None


class Container(tf.keras.layers.Layer, compat.DropoutCellMixin):
    """A cell made of cells.

    A Keras RNN has its cell make dropout masks before the loop over time, and drop them after.
    It does so for cells of the mixin's type, so we are one, and pass the word on.
    """

    def __init__(self, cells: Sequence[Cell], **kwargs: Any) -> None:
        for cell in cells:
            if not hasattr(cell, "state_size") or not (callable(cell) or hasattr(cell, "call")):
                raise TypeError(
                    f"The argument 'cell' ({cell}) is not an RNNCell: it needs a `state_size`, "
                    "and `call` or `__call__`."
                )
            if compat.is_legacy_layer(cell) and not LEGACY:
                raise TypeError(
                    f"{type(cell).__name__} is a cell of tf_keras, and these wrappers are layers "
                    "of tf.keras. Set TF_USE_LEGACY_KERAS=1 before TensorFlow is imported."
                )
        dtype = kwargs.pop("dtype", None)
        if dtype is None and not LEGACY:
            dtype = getattr(cells[0], "dtype_policy", None)
        if isinstance(dtype, tf.DType):
            dtype = dtype.name
        super().__init__(dtype=dtype, **{"autocast": False, **kwargs})

    def _inner_cells(self) -> Sequence[Cell]:
        raise NotImplementedError

    @property
    def output_size(self) -> Size:
        return output_size(self._inner_cells()[-1])

    if LEGACY:

        def __call__(
            self,
            inputs: Tensors,
            state: Tensors,
            scope: str | tf.compat.v1.VariableScope | None = None,
            **kwargs: Any,
        ) -> Step:
            # Straight to `call`: a scope of our own would rename the cells' variables.
            if scope is not None:
                kwargs["scope"] = scope
            return self.call(inputs, state, **kwargs)

        def get_initial_state(
            self,
            inputs: tf.Tensor | None = None,
            batch_size: int | tf.Tensor | None = None,
            dtype: DType = None,
        ) -> Tensors:
            if inputs is not None:
                batch_size = tf.shape(inputs)[0]
                dtype = inputs.dtype
            return self.zero_state(batch_size, dtype)

    else:

        def get_initial_state(  # type: ignore[misc]
            self, batch_size: int | tf.Tensor | None = None, **kwargs: Any
        ) -> Tensors:
            return self.zero_state(batch_size, kwargs.get("dtype"))

    def zero_state(self, batch_size: int | tf.Tensor | None, dtype: DType) -> Tensors:
        raise NotImplementedError

    def _build_cells(self, input_shape: Shape) -> None:
        for cell in self._inner_cells():
            if isinstance(cell, keras.layers.Layer) and not cell.built:
                with tf.name_scope(cell.name) if LEGACY else contextlib.nullcontext():
                    cell.build(input_shape)
                cell.built = True
            input_shape = (tf.nest.flatten(tuple(input_shape))[0], *_dims(output_size(cell)))

    def get_dropout_mask(self, step_input: tf.Tensor) -> None:
        _make_masks(self._inner_cells(), step_input)

    def get_recurrent_dropout_mask(self, step_input: tf.Tensor) -> None:
        """`get_dropout_mask` has made these too: only it knows each cell's shapes."""

    def reset_dropout_mask(self) -> None:
        _drop_masks(self._inner_cells())

    def reset_recurrent_dropout_mask(self) -> None:
        """`reset_dropout_mask` has dropped these too."""


def _make_masks(cells: Sequence[Cell], step_input: tf.Tensor) -> None:
    for cell in cells:
        batch = tf.shape(step_input)[0]
        if isinstance(cell, keras.layers.StackedRNNCells):
            _make_masks(cell.cells, step_input)
        elif isinstance(cell, compat.DropoutCellMixin):
            cell.get_dropout_mask(step_input)
            state = tf.zeros((batch, *_dims(tf.nest.flatten(cell.state_size)[0])), step_input.dtype)
            cell.get_recurrent_dropout_mask(state)
        step_input = tf.zeros((batch, *_dims(output_size(cell))), step_input.dtype)


def _drop_masks(cells: Sequence[Cell]) -> None:
    for cell in cells:
        if isinstance(cell, keras.layers.StackedRNNCells):
            _drop_masks(cell.cells)
        elif isinstance(cell, compat.DropoutCellMixin):
            cell.reset_dropout_mask()
            cell.reset_recurrent_dropout_mask()


def _dims(size: Size) -> list[int]:
    return tf.TensorShape(tf.nest.flatten(size)[0]).as_list()


def output_size(cell: Cell) -> Size:
    size = getattr(cell, "output_size", None)
    if size is not None:
        return size
    return tf.nest.flatten(cell.state_size)[0]


def zero_state(cell: Cell, batch_size: int | tf.Tensor | None, dtype: DType) -> Tensors:
    dtype = dtype or getattr(cell, "compute_dtype", None) or keras.backend.floatx()
    if hasattr(cell, "zero_state"):
        return cell.zero_state(batch_size, dtype)
    if hasattr(cell, "get_initial_state"):
        if LEGACY:
            return cell.get_initial_state(inputs=None, batch_size=batch_size, dtype=dtype)
        return cell.get_initial_state(batch_size=batch_size)
    if isinstance(cell.state_size, list):
        sizes = list(cell.state_size)
    else:
        sizes = cell.state_size
    return tf.nest.map_structure(lambda size: tf.zeros((batch_size, *_dims(size)), dtype), sizes)


def call(cell: Cell, inputs: Tensors, states: Tensors, training: Flag, **kwargs: Any) -> Step:
    """Calls any kind of cell, with `training` if it takes that."""
    if training is not None and compat.takes_training(cell):
        kwargs["training"] = training
    if callable(cell):
        return cell(inputs, states, **kwargs)
    return cell.call(inputs, states, **kwargs)


def serialize(obj: object) -> object:
    config = keras.utils.serialize_keras_object(obj)
    is_named = isinstance(config, dict) and config.get("class_name") == "function"
    if is_named and config.get("module") in (None, "builtins"):  # Keras names only its own modules.
        config["module"] = obj.__module__
    return config


def deserialize(config: object, custom_objects: dict[str, object] | None) -> Any:
    """Accepts a lambda or an unregistered function unless in safe mode, as in `load_model`."""
    if not isinstance(config, dict | str):
        return config
    is_safe = bool(compat.in_safe_mode())
    if isinstance(config, dict) and config.get("class_name") == "function" and not is_safe:
        name = config["config"]
        function = getattr(sys.modules.get(config.get("module") or ""), "__dict__", {}).get(name)
        if inspect.isfunction(function) and name not in (custom_objects or ()):
            return function
    return keras.utils.deserialize_keras_object(
        config, custom_objects=custom_objects, safe_mode=is_safe
    )
