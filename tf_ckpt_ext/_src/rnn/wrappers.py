"""Wrappers that take their cell's place in a checkpoint, so adding one moves no weight."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.rnn import base

Children = dict[str, compat.Trackable]


class Wrapper(base.Container):
    _FUNCTIONS: tuple[str, ...] = ()  # Arguments that Keras has to serialize for us.

    def __init__(self, cell: base.Cell, **kwargs: Any) -> None:
        super().__init__([cell], **kwargs)
        self.cell = cell
        self._is_tf_rnn_cell = compat.is_tf1_cell(cell)
        is_python_state = isinstance(cell, tf.train.experimental.PythonState)
        if self._has_trackable_cell() and compat.saveable_factories(cell) and not is_python_state:
            # The cell has state of its own, besides its children's. That is ours now as well.
            methods = list(compat.SAVEABLE_METHODS)
            if compat.has_serialize_to_tensors(cell):
                methods += compat.TENSOR_METHODS
            self.__dict__.update({name: getattr(cell, name) for name in methods})

    @property
    def wrapped_cell(self) -> base.Cell:
        return self.cell

    @property
    def state_size(self) -> base.Size:
        return self.cell.state_size

    def _inner_cells(self) -> Sequence[base.Cell]:
        return [self.cell]

    def zero_state(self, batch_size: int | tf.Tensor | None, dtype: base.DType) -> base.Tensors:
        return base.zero_state(self.cell, batch_size, dtype)

    def build(self, input_shape: base.Shape) -> None:
        self._build_cells(input_shape)
        self.built = True

    def _open_name_scope(self) -> contextlib.AbstractContextManager:
        """None, so that the paths of the cell's variables, which Saver goes by, stay the same."""
        return contextlib.nullcontext()

    def get_config(self) -> dict[str, Any]:
        config = {**super().get_config(), "cell": base.serialize(self.cell)}
        for name in self._FUNCTIONS:
            if (function := getattr(self, f"_{name}")) is not None:
                config[name] = base.serialize(function)
        return config

    @classmethod
    def from_config(
        cls, config: dict[str, Any], custom_objects: dict[str, object] | None = None
    ) -> Wrapper:
        arguments = dict(config)
        for name in ("cell", *cls._FUNCTIONS):
            if name in config:
                arguments[name] = base.deserialize(config[name], custom_objects)
        return cls(**arguments)

    # The checkpoint's side. TensorFlow asks these to learn an object's children.

    def _has_trackable_cell(self) -> bool:
        return isinstance(vars(self).get("cell"), compat.Trackable)

    def _own_children(self) -> Children:
        edges = super()._trackable_children().items()
        is_structure = compat.TrackableDataStructure
        own = {}
        for name, child in edges:
            is_empty = isinstance(child, is_structure) and not compat.tracked_children(child)
            if name not in ("cell", *compat.TRACKING_ATTRIBUTES) and not is_empty:
                own[name.strip("_")] = child
        return own

    def _children_over(self, inner: Children) -> Children:
        """Given the cell's children, returns ours."""
        by_name = dict(inner)
        # Numbered outwards from the cell, so that wrappers added outside move none of them.
        for name, child in self._own_children().items():
            number = 0
            while f"{name}_{number}" in by_name:
                number += 1
            by_name[f"{name}_{number}"] = child
        # The edge that stock's wrappers have. It would save a cell's own state twice.
        if self._has_trackable_cell() and vars(self).keys().isdisjoint(compat.SAVEABLE_METHODS):
            innermost = self.cell
            while isinstance(innermost, Wrapper):
                innermost = innermost.cell
            is_trackable = isinstance(innermost, compat.Trackable)
            if not is_trackable or compat.lookup_dependency(innermost, "cell") is None:
                by_name["cell"] = self.cell
        return by_name

    def _trackable_children(self, save_type: str = "checkpoint", **kwargs: Any) -> Children:
        if save_type != "checkpoint" or "cell" not in vars(self):
            return super()._trackable_children(save_type, **kwargs)
        if not self._has_trackable_cell():
            return self._children_over({})
        return self._children_over(compat.tracked_children(self.cell))

    def _lookup_dependency(
        self, name: str, cached_dependencies: Children | None = None
    ) -> compat.Trackable | None:
        if not cached_dependencies:  # Asked by attribute assignment, about our own.
            return super()._lookup_dependency(name)
        if name == "cell" and self._has_trackable_cell():  # One with state of its own has no edge.
            return cached_dependencies.get(name, self.cell)
        return cached_dependencies.get(name)

    @property
    def _deferred_dependencies(self) -> dict[str, list]:
        """The cell's, since that is where its variables will be assigned when it is built."""
        if not self._has_trackable_cell():
            return super()._deferred_dependencies
        compat.initialize_tracking(self.cell)
        return compat.deferred_dependencies(self.cell)


@base.register
class ResidualWrapper(Wrapper):
    """Adds a cell's inputs to its outputs.

    >>> layer = keras.layers.RNN(tce.rnn.ResidualWrapper(keras.layers.GRUCell(3)))
    >>> layer(tf.ones([2, 5, 3])).shape
    TensorShape([2, 3])

    Args:
        cell: The cell to wrap. Its outputs must have the shape of its inputs.
        residual_fn: If given, `residual_fn(inputs, outputs)` takes the place of the sum.
        **kwargs: Arguments of a Keras layer, such as `name`.

    Raises:
        TypeError: `cell` is not a cell.
    """

    _FUNCTIONS = ("residual_fn",)

    def __init__(
        self, cell: base.Cell, residual_fn: Callable[..., base.Tensors] | None = None, **kwargs: Any
    ) -> None:
        super().__init__(cell, **kwargs)
        self._residual_fn = residual_fn

    def call(
        self, inputs: base.Tensors, states: base.Tensors, training: base.Flag = None, **kwargs: Any
    ) -> base.Step:
        outputs, states = base.call(self.cell, inputs, states, training, **kwargs)
        if self._residual_fn is not None:
            return self._residual_fn(inputs, outputs), states
        return tf.nest.map_structure(_add, inputs, outputs), states


def _add(given: tf.Tensor, output: tf.Tensor) -> tf.Tensor:
    output.shape.assert_is_compatible_with(given.shape)  # Broadcasting would hide a mistake.
    return tf.cast(given, output.dtype) + output


@base.register
class DeviceWrapper(Wrapper):
    """Runs a cell, and makes its variables, on a device.

    >>> layer = keras.layers.RNN(tce.rnn.DeviceWrapper(keras.layers.GRUCell(4), "/cpu:0"))
    >>> layer(tf.ones([2, 5, 3])).shape
    TensorShape([2, 4])

    Args:
        cell: The cell to wrap.
        device: A device's name, or a function as `tf.compat.v1.device` takes it.
        **kwargs: Arguments of a Keras layer, such as `name`.

    Raises:
        TypeError: `cell` is not a cell.
    """

    def __init__(
        self, cell: base.Cell, device: str | Callable[[tf.Operation], str], **kwargs: Any
    ) -> None:
        super().__init__(cell, **kwargs)
        self._device = device

    def build(self, input_shape: base.Shape) -> None:
        with tf.compat.v1.device(self._device):
            super().build(input_shape)

    def zero_state(self, batch_size: int | tf.Tensor | None, dtype: base.DType) -> base.Tensors:
        with tf.compat.v1.device(self._device):
            return super().zero_state(batch_size, dtype)

    def call(
        self, inputs: base.Tensors, states: base.Tensors, training: base.Flag = None, **kwargs: Any
    ) -> base.Step:
        with tf.compat.v1.device(self._device):
            return base.call(self.cell, inputs, states, training, **kwargs)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "device": self._device}
