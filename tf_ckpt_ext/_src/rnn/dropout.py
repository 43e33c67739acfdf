"""DropoutWrapper, whose random state is a variable and so goes into checkpoints."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.rnn import base, mask_seeds, wrappers


@base.register
class DropoutWrapper(wrappers.Wrapper):
    """Applies dropout to a cell's inputs, outputs and state, unless `training=False` is passed.

    Its random state is a variable, so a resumed run draws the same masks as one that never stopped.

    >>> layer = keras.layers.RNN(tce.rnn.DropoutWrapper(keras.layers.LSTMCell(4), 0.9, seed=1))
    >>> layer(tf.ones([2, 5, 3]), training=True).shape
    TensorShape([2, 4])

    Args:
        cell: The cell to wrap.
        input_keep_prob: The probability of keeping an input: a number or a scalar tensor.
        output_keep_prob: The same for outputs.
        state_keep_prob: The same for the outgoing state.
        variational_recurrent: Uses one mask for all steps and examples of a batch. The next one
            comes with each call of an RNN layer, `get_initial_state` or `Session.run`.
        input_size: Accepted as in `tf.compat.v1.nn.rnn_cell.DropoutWrapper`, and not needed.
        dtype: The layer's dtype. By default the cell's.
        seed: Makes the masks repeatable.
        dropout_state_filter_visitor: Given each part of the state, from the top down, says
            whether it gets dropout. By default all does but an LSTM's memory.
        **kwargs: Arguments of a Keras layer, such as `name`.

    Raises:
        TypeError: `cell` is not a cell, or the visitor is not callable.
        ValueError: A probability is not between 0 and 1.
    """

    _FUNCTIONS = ("dropout_state_filter_visitor",)

    def __init__(
        self,
        cell: base.Cell,
        input_keep_prob: float | tf.Tensor = 1.0,
        output_keep_prob: float | tf.Tensor = 1.0,
        state_keep_prob: float | tf.Tensor = 1.0,
        variational_recurrent: bool = False,
        input_size: object = None,
        dtype: base.DType = None,
        seed: int | None = None,
        dropout_state_filter_visitor: Callable[[base.Tensors], base.Tensors] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(cell, dtype=dtype, **kwargs)
        visitor = dropout_state_filter_visitor
        if visitor is not None and not callable(visitor):
            raise TypeError(f"dropout_state_filter_visitor must be callable. Received: {visitor}")
        self._dropout_state_filter_visitor = visitor
        self._input_keep_prob = _probability(input_keep_prob, "input_keep_prob")
        self._output_keep_prob = _probability(output_keep_prob, "output_keep_prob")
        self._state_keep_prob = _probability(state_keep_prob, "state_keep_prob")
        self._variational_recurrent = variational_recurrent
        self._seed = seed
        self._seeds: mask_seeds.MaskSeeds | None = None
        if any(map(_drops, (self._input_keep_prob, self._output_keep_prob, self._state_keep_prob))):
            self._seeds = mask_seeds.create(seed, f"{self.name}_seed")
            self._dropout_seed = self._seeds.tracked  # So that Keras lists it among the variables.

    def _own_children(self) -> wrappers.Children:
        own = super()._own_children()
        if seeds := vars(self).get("_seeds"):
            own["dropout_seed"] = seeds.variable
        return own

    def zero_state(self, batch_size: int | tf.Tensor | None, dtype: base.DType) -> base.Tensors:
        self._next_sequence()
        return super().zero_state(batch_size, dtype)

    def reset_dropout_mask(self) -> None:
        self._next_sequence()
        super().reset_dropout_mask()

    def _next_sequence(self) -> None:
        if self._variational_recurrent and self._seeds:
            self._seeds.start_sequence()

    def call(
        self, inputs: base.Tensors, states: base.Tensors, training: base.Flag = None, **kwargs: Any
    ) -> base.Step:
        is_off = training is not None and not tf.is_tensor(training) and not training
        if is_off or not self._seeds:
            return base.call(self.cell, inputs, states, training, **kwargs)
        if self._variational_recurrent:
            seed = self._seeds.for_sequence()
        else:
            seed = self._seeds.for_step()
        drop = functools.partial(self._drop, seed, itertools.count(), training)
        if _drops(self._input_keep_prob):
            inputs = drop(self._input_keep_prob, inputs)
        outputs, states = base.call(self.cell, inputs, states, training, **kwargs)
        if _drops(self._state_keep_prob):
            states = self._drop_state(functools.partial(drop, self._state_keep_prob), states)
        if _drops(self._output_keep_prob):
            outputs = drop(self._output_keep_prob, outputs)
        return outputs, states

    def _drop(
        self,
        seed: tf.Tensor,
        salts: Iterator[int],
        training: base.Flag,
        keep: float | tf.Tensor,
        values: base.Tensors,
    ) -> base.Tensors:
        if tf.is_tensor(training):
            keep = tf.where(tf.cast(training, tf.bool), tf.cast(keep, tf.float32), 1.0)

        def drop(value: tf.Tensor) -> tf.Tensor:
            if isinstance(value, tf.TensorArray):
                return value
            shape = tf.shape(value)
            if self._variational_recurrent:
                shape = tf.concat([[1], shape[1:]], 0)
            salted = tf.cast(seed, tf.int64) + tf.constant([next(salts) << 32, 0], tf.int64)
            kept = tf.random.stateless_uniform(shape, salted) < tf.cast(keep, tf.float32)
            scaled = tf.math.divide_no_nan(value, tf.cast(keep, value.dtype))
            return tf.ensure_shape(tf.where(kept, scaled, tf.zeros_like(value)), value.shape)

        return tf.nest.map_structure(drop, values)

    def _drop_state(
        self, drop: Callable[[base.Tensors], base.Tensors], states: base.Tensors
    ) -> base.Tensors:
        if self._dropout_state_filter_visitor is None:
            gets_dropout = _all_but_memory(self.cell, states)
        else:
            gets_dropout = _chosen_by(self._dropout_state_filter_visitor, states)
        tensors = []
        for tensor, is_chosen in zip(tf.nest.flatten(states), gets_dropout, strict=True):
            tensors.append(drop(tensor) if is_chosen else tensor)
        return tf.nest.pack_sequence_as(states, tensors)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "input_keep_prob": self._input_keep_prob,
            "output_keep_prob": self._output_keep_prob,
            "state_keep_prob": self._state_keep_prob,
            "variational_recurrent": self._variational_recurrent,
            "seed": self._seed,
        }


def _probability(value: float | tf.Tensor, name: str) -> float | tf.Tensor:
    if isinstance(value, tf.Variable | compat.KerasVariable):
        return value
    constant = tf.get_static_value(value)
    if constant is None:
        return value
    if not 0 <= constant <= 1:
        raise ValueError(f"Parameter {name} must be between 0 and 1. Received {constant}")
    return float(constant)


def _drops(keep_prob: float | tf.Tensor) -> bool:
    return not isinstance(keep_prob, float) or keep_prob < 1


def _chosen_by(visitor: Callable[[base.Tensors], base.Tensors], states: base.Tensors) -> list[bool]:
    """Returns one flag for each tensor in `states`. The visitor may answer for a whole part."""
    answers = compat.traverse_shallow(visitor, states)
    parts = compat.flatten_up_to(answers, states)
    flags = []
    for answer, part in zip(tf.nest.flatten(answers), parts, strict=True):
        flags += [bool(answer)] * len(tf.nest.flatten(part))
    return flags


def _all_but_memory(cell: base.Cell, states: base.Tensors) -> list[bool]:
    """Returns one flag for each tensor in `states`, which is False for an LSTM's memory."""
    while isinstance(cell, wrappers.Wrapper):
        cell = cell.cell
    if isinstance(cell, base.keras.layers.LSTMCell):
        return [True, False]
    if not tf.nest.is_nested(states):
        return [True]
    if getattr(states, "_fields", None) == ("c", "h"):  # An LSTMStateTuple.
        return [False, True]
    parts = states
    if isinstance(states, dict):
        parts = [states[key] for key in sorted(states)]
    cells = list(getattr(cell, "cells", ()))
    if len(cells) == 1 and len(parts) > 1:  # Keras unpacks the state of a stack of one.
        return _all_but_memory(cells[0], states)
    flags = []
    for inner, part in itertools.zip_longest(cells, parts):
        flags += _all_but_memory(inner, part)
    return flags
