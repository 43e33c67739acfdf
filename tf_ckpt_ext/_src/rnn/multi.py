"""MultiRNNCell."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.rnn import base


@base.register
class MultiRNNCell(base.Container):
    """Runs cells one after another, each on the output of the one before.

    >>> cell = tce.rnn.MultiRNNCell([keras.layers.LSTMCell(8), keras.layers.GRUCell(4)])
    >>> keras.layers.RNN(cell)(tf.ones([2, 5, 3])).shape
    TensorShape([2, 4])

    Args:
        cells: The cells, from first to last.
        state_is_tuple: If False, the cells' states are concatenated along their last axis.
        **kwargs: Arguments of a Keras layer, such as `name`.

    Raises:
        TypeError: `cells` is not a list of cells.
        ValueError: It is empty, or a state has several parts and `state_is_tuple` is False.
    """

    def __init__(
        self, cells: Sequence[base.Cell], state_is_tuple: bool = True, **kwargs: Any
    ) -> None:
        if not cells:
            raise ValueError("Must specify at least one cell for MultiRNNCell.")
        if not isinstance(cells, Sequence):
            raise TypeError(f"cells must be a list or tuple, but received: {cells}.")
        super().__init__(cells, **kwargs)
        sizes = [cell.state_size for cell in cells]
        if not state_is_tuple and any(map(tf.nest.is_nested, sizes)):
            raise ValueError(
                "Some cells return tuples of states, but the flag state_is_tuple is not set. "
                f"State sizes are: {sizes}"
            )
        for number, cell in enumerate(cells):
            if isinstance(cell, compat.Trackable):  # Under the edges that stock has.
                self._track_trackable(cell, f"cell-{number}")
        self.cells = list(cells)
        self._state_is_tuple = state_is_tuple
        self._is_tf_rnn_cell = True if base.LEGACY else None
        self._variable_scope: tf.compat.v1.VariableScope | None = None

    def _inner_cells(self) -> Sequence[base.Cell]:
        return self.cells

    @property
    def state_size(self) -> base.Size:
        sizes = tuple(cell.state_size for cell in self.cells)
        if self._state_is_tuple:
            return sizes
        return sum(sizes)

    def zero_state(self, batch_size: int | tf.Tensor | None, dtype: base.DType) -> base.Tensors:
        states = tuple(base.zero_state(cell, batch_size, dtype) for cell in self.cells)
        if self._state_is_tuple:
            return states
        return tf.concat(tf.nest.flatten(states), 1)

    def build(self, input_shape: base.Shape) -> None:
        if not base.LEGACY:  # There the cells build themselves, in the scopes that `call` opens.
            self._build_cells(input_shape)
        self.built = True

    def call(
        self,
        inputs: base.Tensors,
        states: base.Tensors,
        training: base.Flag = None,
        scope: str | tf.compat.v1.VariableScope | None = None,
    ) -> base.Step:
        cell_states = self._split(states)
        new_states = []
        with self._scope(scope):
            for number, cell in enumerate(self.cells):
                with _cell_scope(number):
                    inputs, new_state = _step(cell, inputs, cell_states[number], training)
                new_states.append(new_state)
        return inputs, self._join(new_states, like=states)

    def _split(self, states: base.Tensors) -> Sequence[base.Tensors]:
        """Returns each cell's state."""
        if not self._state_is_tuple:
            sizes = [cell.state_size for cell in self.cells]
            return tf.split(tf.nest.flatten(states)[0], sizes, 1)
        if tf.nest.is_nested(states) and len(states) == len(self.cells):
            return list(states)
        if len(self.cells) == 1:  # Legacy Keras unpacks a state of one part.
            return [states]
        raise ValueError(
            f"Expected state to be a tuple of length {len(self.cells)}, but received: {states}"
        )

    def _join(self, cell_states: list[base.Tensors], like: base.Tensors) -> base.Tensors:
        """Returns the cells' states in the form in which they were given."""
        if self._state_is_tuple:
            return cell_states if isinstance(like, list) else tuple(cell_states)
        joined = tf.concat(cell_states, 1)
        return [joined] if tf.nest.is_nested(like) else joined

    def _scope(
        self, scope: str | tf.compat.v1.VariableScope | None
    ) -> contextlib.AbstractContextManager:
        """The variable scope that gives TF1 cells the names they have under stock's class."""
        if not base.LEGACY:
            return contextlib.nullcontext()
        if self._variable_scope is None:
            with tf.compat.v1.variable_scope(scope, "multi_rnn_cell") as opened:
                self._variable_scope = opened
        return tf.compat.v1.variable_scope(self._variable_scope, auxiliary_name_scope=False)

    def get_config(self) -> dict[str, Any]:
        cells = [base.serialize(cell) for cell in self.cells]
        return {**super().get_config(), "cells": cells, "state_is_tuple": self._state_is_tuple}

    @classmethod
    def from_config(
        cls, config: dict[str, Any], custom_objects: dict[str, object] | None = None
    ) -> MultiRNNCell:
        cells = [base.deserialize(cell, custom_objects) for cell in config["cells"]]
        return cls(**{**config, "cells": cells})


def _cell_scope(number: int) -> contextlib.AbstractContextManager:
    if base.LEGACY:
        return tf.compat.v1.variable_scope(f"cell_{number}")
    return contextlib.nullcontext()


def _step(
    cell: base.Cell, inputs: base.Tensors, state: base.Tensors, training: base.Flag
) -> base.Step:
    """Keras cells take even a single state in a list. The new state has the given structure."""
    wants_list = isinstance(cell, base.keras.layers.Layer) and not compat.is_tf1_cell(cell)
    listed = [state] if wants_list and not tf.nest.is_nested(state) else state
    outputs, new_state = base.call(cell, inputs, listed, training)
    return outputs, tf.nest.pack_sequence_as(state, tf.nest.flatten(new_state))
