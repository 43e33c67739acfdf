"""Nodes for state that TensorFlow cannot track: a NumPy generator, or a legacy RNN's states."""

from __future__ import annotations

import functools
import weakref
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from tf_ckpt_ext._src import compat, errors
from tf_ckpt_ext._src.runtime.interrupts import Action
from tf_ckpt_ext._src.storage import records
from tf_ckpt_ext._src.values import codec, generators

SEED_NAME = "seed_generator_state"  # What Keras and our RNN wrappers call a generator's variable.
_RECORD = records.Kind({"value": object})
_Node = TypeVar("_Node", bound="Node")


class Node(tf.train.experimental.PythonState):
    """Stands for `original`. All walks get the same node, for as long as anything holds it."""

    _by_id: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def __init__(self, original: Any) -> None:
        self.original = original

    @classmethod
    def standing_for(cls: type[_Node], original: object) -> _Node:
        return cls._by_id.setdefault(id(original), cls(original))

    def serialize(self) -> str:
        return _RECORD.encode(value=codec.encode(self._read()))

    def deserialize(self, string_value: str | bytes) -> None:
        self.prepare(string_value, "this checkpoint")()

    def prepare(self, data: str | bytes, path: str) -> Action:
        """Checks a saved state, and returns what assigns it."""
        what = f"The saved state of {path}"
        with records.interpreting(what):
            return self._assigner(codec.decode(_RECORD.decode(data, what)["value"]), path)

    def _read(self) -> object:
        raise NotImplementedError

    def _assigner(self, saved: Any, path: str) -> Action:
        raise NotImplementedError


class Generator(Node):
    @staticmethod
    def can_hold(value: object) -> bool:
        """In a tf.function, the state would be that of the time of the trace."""
        if type(value) not in generators.KINDS or tf.inside_function():
            return False
        return generators.algorithm_of(value) in ("Python", *generators.BIT_GENERATORS)

    def _read(self) -> object:
        return self.original

    def _assigner(self, saved: Any, path: str) -> Action:
        was = generators.algorithm_of(saved)
        now = generators.algorithm_of(self.original)
        if was != now:
            raise errors.MismatchError(
                f"{path} was saved as a {was} generator, and is a {now} generator in the program. "
                "Nothing was restored."
            )
        return functools.partial(generators.set_state, self.original, generators.state_of(saved))


class RnnStates(Node):
    """Not as variables, since a model for sampling has another batch size, and must still load."""

    def _read(self) -> object:
        return [state.numpy() for state in compat.legacy_rnn_states(self.original)]

    def _assigner(self, saved: list[np.ndarray], path: str) -> Action:
        states = compat.legacy_rnn_states(self.original)
        saved_specs = [(value.shape, tf.as_dtype(value.dtype)) for value in saved]
        live_specs = [(tuple(state.shape), state.dtype) for state in states]

        def assign() -> None:
            for state, value in zip(states, saved, strict=True):
                state.assign(value)

        if saved_specs == live_specs:
            return assign
        return lambda: None
