"""State: plain Python values in a checkpoint."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Container, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf
from absl import logging

from tf_ckpt_ext._src import compat, errors
from tf_ckpt_ext._src.runtime import text
from tf_ckpt_ext._src.state import in_place, object_graph, plain_values, saveables
from tf_ckpt_ext._src.state.options import RestoreOptions
from tf_ckpt_ext._src.state.positions import Action
from tf_ckpt_ext._src.storage import records
from tf_ckpt_ext._src.storage.bundle import Bundle, TensorRequest

_RECORD = records.Kind({"fields": dict}, version=2)


class State(tf.train.experimental.PythonState):
    """Holds plain Python state as attributes, in a Checkpoint, a module, a layer or a Saver.

    A field may hold numbers, strings, bytes, None, enums, lists, tuples, namedtuples, dicts, sets,
    deques, OrderedDicts, defaultdicts, Counters, NumPy arrays and scalars, and Python's and NumPy's
    random generators, nested up to 100 deep. Any other value is an error at the save. A restore
    gives each back with its type, and in place wherever the live value has that type and shape.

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
        prepare(self, _decode(string_value, (), "The saved State"), "of this checkpoint")()


class Bookkeeping(State):
    """Each worker gets its own back. On another number of workers the chief's will do."""


def fields_of(state: State) -> dict[str, Any]:
    return {k: v for k, v in vars(state).items() if not k.startswith(compat.TRACKING_PREFIX)}


def prepare(state: State, fields: dict[str, object], where: str, *, strict: bool = False) -> Action:
    """Checks saved fields against a State. Returns a function that gives them to it."""
    refill, problems = in_place.Refill(fields, fields_of(state)), []
    if strict and (absent := [name for name in fields_of(state) if name not in fields]):
        problems.append(
            f"The checkpoint has no value for {text.some(absent, 20)} of the State {where}. Pass "
            "strict=False to keep the present value of a new field."
        )
    resized = f"In the State {where}, the deque {text.some(refill.resized_deques, 3, '; ')}."
    if strict and refill.resized_deques:
        problems.append(f"{resized} Pass strict=False to fill it with the newest items that fit.")
    if lacking := refill.without_factory:
        problems.append(
            f"In the State {where}, {text.some(lacking)} held a defaultdict with a function of the "
            "program's. Give the State such a defaultdict in that place before the restore."
        )
    if problems:
        message = " ".join([*problems, "Nothing was restored."])
        raise errors.MismatchError(message)._with_tf_types(AssertionError)

    def assign() -> None:
        for name, value in refill.run().items():
            setattr(state, name, value)
        if refill.resized_deques:
            logging.warning("%s It gets the newest items that fit.", resized)
        if held := refill.still_held():
            logging.warning(
                "In the State %s, %s could not be restored in place, and the program still holds "
                "the old value. The saved one has another type or shape, or the live one is "
                "read-only, shared or part of a larger array. Take it from the State "
                "after a restore.",
                where,
                text.some(held),
            )

    return assign


def _encode(state: State, arrays: list[np.ndarray] | None) -> str:
    encoder = plain_values.Encoder(arrays)
    # In the order of the record's keys, in which they will be decoded and numbered.
    fields = {name: encoder.encode(value, name) for name, value in sorted(fields_of(state).items())}
    return _RECORD.encode(fields=fields, version=encoder.version)


def _decode(data: str | bytes, arrays: Sequence[np.ndarray], what: str) -> dict[str, object]:
    fields, decoder = _RECORD.decode(data, what)["fields"], plain_values.Decoder(arrays)
    with records.interpreting(what):
        return {name: decoder.decode(value) for name, value in fields.items()}


def stored_fields(bundle: Bundle, path: str) -> dict[str, object]:
    """Of the State at `path` in a checkpoint. Empty if there is none."""
    keys = StateSaveable(State(), f"{path}{object_graph.ATTRIBUTES}py_state").stored_keys(
        bundle.entries
    )
    if keys[0] not in bundle.entries:
        return {}
    first, *arrays = (tensor.numpy() for tensor in bundle.read(list(map(TensorRequest, keys))))
    return _decode(first, list(map(np.asarray, arrays)), f"The State {path}")


class StateSaveable(saveables.CheckedSaveable):
    """A State as one JSON string under `name`, and a tensor for each array."""

    def __init__(self, state: State, name: str) -> None:
        self.op, self.name = state, name

    @functools.cached_property
    def specs(self) -> list[saveables.SaveSpec]:
        arrays: list[np.ndarray] = []
        with tf.device("CPU:0"):
            tensors = [tf.constant(_encode(self.op, arrays))]
            arrays.reverse()
            while arrays:  # One at a time, since some are copies that were made for this.
                tensors.append(tf.constant(arrays.pop()))
        return [saveables.SaveSpec(t, "", self._key(n)) for n, t in enumerate(tensors)]

    def _key(self, number: int) -> str:
        return f"{self.name}_array_{number - 1}" if number else self.name

    def _bound_to_worker(self, keys: list[str], read_record: saveables.RecordReader) -> list[str]:
        return [] if isinstance(self.op, Bookkeeping) else keys

    def stored_keys(self, keys: Container[str]) -> list[str]:
        """The file decides how many arrays there are."""
        arrays = map(self._key, itertools.count(1))
        return [self.name, *itertools.takewhile(keys.__contains__, arrays)]

    def _prepare(
        self,
        tensors: Sequence[tf.Tensor],
        read_record: saveables.RecordReader,
        options: RestoreOptions,
    ) -> Action:
        where = object_graph.path_of(self.name)
        arrays = [compat.numpy_view(tensor) for tensor in tensors[1:]]
        fields = _decode(tensors[0].numpy(), arrays, f"The State {where}")
        return prepare(self.op, fields, where, strict=options.strict)
