"""State: plain Python values in a checkpoint."""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Container, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from tf_ckpt_ext._src import compat, errors
from tf_ckpt_ext._src.runtime import text
from tf_ckpt_ext._src.state import plain_values, saveables
from tf_ckpt_ext._src.state.options import RestoreOptions
from tf_ckpt_ext._src.storage import records

_RECORD = records.Kind({"fields": dict})


class State(tf.train.experimental.PythonState):
    """Holds plain Python state as attributes, in a Checkpoint, a module, a layer or a Saver.

    A field may hold numbers, strings, bytes, None, lists, tuples, dicts, sets, deques, NumPy
    arrays and scalars, and Python's and NumPy's random generators, nested in any way. A restore
    gives each back with its type. Generators are restored in place, and so is a field's own list,
    dict, set or deque. Any other value is an error at the save.

    >>> state = tce.State(step=0, epsilon=1.0, rng=np.random.default_rng(0))
    >>> state.epsilon *= 0.5
    >>> path = tce.Checkpoint(state=state).write("runs/state")
    >>> state.epsilon = 0.0
    >>> _ = tce.Checkpoint(state=state).read(path)
    >>> state.epsilon
    0.5

    Args:
        **fields: The attributes and their first values. More can be assigned later.

    Raises:
        ValueError: A field has the name of one of this class's methods.
    """

    def __init__(self, **fields: object) -> None:
        if taken := [name for name in fields if hasattr(State, name)]:
            raise ValueError(f"A State cannot have a field named {taken[0]}, as a method is.")
        self.__dict__.update(fields)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

        def __setattr__(self, name: str, value: object) -> None: ...

    def __repr__(self) -> str:
        return f"State({', '.join(f'{name}={value!r}' for name, value in fields_of(self).items())})"

    def serialize(self) -> str:
        """Returns the fields as one string. `tf.train.Checkpoint` calls this to save.

        Raises:
            CheckpointError: A field holds a value that cannot be saved.
        """
        return _encode(self, None)

    def deserialize(self, string_value: str | bytes) -> None:
        """Sets the fields. `tf.train.Checkpoint` calls this to restore.

        Args:
            string_value: What `serialize` returned.

        Raises:
            CheckpointError: The string is not one that `serialize` returned.
        """
        assign(self, _decode(string_value, (), "The saved State"))


def fields_of(state: State) -> dict[str, Any]:
    return {k: v for k, v in vars(state).items() if not k.startswith(compat.TRACKING_PREFIX)}


def assign(state: State, fields: Mapping[str, object]) -> None:
    """Sets fields. The program may hold a field's container under another name, so that is kept."""
    refilled = set()
    for name, saved in fields.items():
        live: Any = vars(state).get(name)
        value = plain_values.with_live_generators(saved, live)
        is_alike = type(live) is type(value) and id(live) not in refilled
        is_alike &= getattr(live, "maxlen", None) == getattr(value, "maxlen", None)
        if is_alike and live is not value and type(live) in (list, dict, set, collections.deque):
            live.clear()
            (live.update if type(live) in (dict, set) else live.extend)(value)
            refilled.add(id(live))
        else:
            setattr(state, name, value)


def _encode(state: State, arrays: list[np.ndarray] | None) -> str:
    fields = fields_of(state).items()
    return _RECORD.encode(fields={k: plain_values.encode(v, k, arrays) for k, v in fields})


def _decode(data: str | bytes, arrays: Sequence[np.ndarray], what: str) -> dict[str, object]:
    fields = _RECORD.decode(data, what)["fields"]
    with records.interpreting(what):
        return {name: plain_values.decode(value, arrays) for name, value in fields.items()}


class StateSaveable(saveables.CheckedSaveable):
    """A State as one JSON string under `name`, and a tensor for each array."""

    def __init__(self, state: State, name: str) -> None:
        self.op, self.name = state, name

    @functools.cached_property
    def specs(self) -> list[saveables.SaveSpec]:
        arrays: list[np.ndarray] = []
        with tf.device("CPU:0"):
            tensors = [tf.constant(_encode(self.op, arrays)), *map(tf.constant, arrays)]
        return [saveables.SaveSpec(t, "", self._key(n)) for n, t in enumerate(tensors)]

    def _key(self, number: int) -> str:
        return f"{self.name}_array_{number - 1}" if number else self.name

    def stored_keys(self, keys: Container[str]) -> list[str]:
        """The file decides how many arrays there are."""
        arrays = map(self._key, itertools.count(1))
        return [self.name, *itertools.takewhile(keys.__contains__, arrays)]

    def _prepare(
        self,
        tensors: Sequence[tf.Tensor],
        read_record: saveables.RecordReader,
        options: RestoreOptions,
    ) -> saveables.Action:
        where = self.name.partition("/.ATTRIBUTES/")[0]
        arrays = [compat.numpy_view(tensor) for tensor in tensors[1:]]
        fields = _decode(tensors[0].numpy(), arrays, f"The State {where}")
        if options.strict and (absent := [k for k in fields_of(self.op) if k not in fields]):
            raise errors.MismatchError(
                f"The checkpoint has no value for {text.some(absent, 20)} of the State {where}. "
                "Nothing was restored. Pass strict=False to keep the present value of a new field."
            )._with_tf_types(AssertionError)
        return functools.partial(assign, self.op, fields)
