"""State: plain Python values in a checkpoint."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf
from absl import logging

from tf_ckpt_ext._src import compat, errors
from tf_ckpt_ext._src.runtime import text
from tf_ckpt_ext._src.runtime.interrupts import Action
from tf_ckpt_ext._src.storage import records
from tf_ckpt_ext._src.values import codec, in_place, legacy

_RECORD = records.Kind({"fields": dict, "rebound": records.Optional([str])}, version=2)


class State(tf.train.experimental.PythonState):
    """Holds plain Python state as attributes, in a Checkpoint, a module, a layer or a Saver.

    A field may hold numbers, strings, bytes, None, enums, lists, tuples, namedtuples, dicts, sets,
    deques, OrderedDicts, defaultdicts, Counters, NumPy arrays and scalars, and Python's and NumPy's
    random generators, nested up to 100 deep. Any other value is an error at the save. A restore
    gives each back with its type, and in place wherever the live value has that type and shape,
    unless the field had been given another object than its first by the time of the save.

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

    __slots__ = ("_tf_ckpt_history",)  # Not among the fields.

    def __init__(self, **fields: object) -> None:
        if taken := [name for name in fields if hasattr(State, name)]:
            raise ValueError(f"A State cannot have a field named {taken[0]}, as a method is.")
        for name, value in fields.items():
            State.__setattr__(self, name, value)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        if _can_be_filled(value) and name not in compat.TRACKING_ATTRIBUTES:
            _history(self).first.setdefault(name, value)

    def __repr__(self) -> str:
        return f"State({', '.join(f'{name}={value!r}' for name, value in fields_of(self).items())})"

    def serialize(self) -> str:
        """Returns the fields as one string. `tf.train.Checkpoint` calls this to save.

        Raises:
            CheckpointError: A field holds a value that cannot be saved.
        """
        return encode(self, None)

    def deserialize(self, string_value: str | bytes) -> None:
        """Sets the fields. `tf.train.Checkpoint` calls this to restore.

        Args:
            string_value: What `serialize` returned.

        Raises:
            CheckpointError: The string is not one that `serialize` returned.
        """
        fields, rebound = decode(string_value, (), "The saved State")
        prepare(self, fields, "of this checkpoint", rebound=rebound)()


class Bookkeeping(State):
    """Each worker gets its own back. On another number of workers the chief's will do."""


@dataclasses.dataclass
class _History:
    """What tells a buffer that the program works in from a value that it has moved on from."""

    first: dict[str, object] = dataclasses.field(default_factory=dict)  # Each field's first object.
    is_in_use: bool = False  # Whether the State has been saved or restored.


def _history(state: State) -> _History:
    if not hasattr(state, "_tf_ckpt_history"):
        object.__setattr__(state, "_tf_ckpt_history", _History())
    return getattr(state, "_tf_ckpt_history")  # noqa: B009


def _can_be_filled(value: object) -> bool:
    return type(value) in codec.MUTABLE or isinstance(value, tuple)


def fields_of(state: State) -> dict[str, Any]:
    return {k: v for k, v in vars(state).items() if k not in compat.TRACKING_ATTRIBUTES}


def rebound_fields(state: State) -> list[str]:
    first = _history(state).first
    fields = fields_of(state).items()
    return sorted(n for n, v in fields if _can_be_filled(v) and first.get(n, v) is not v)


def prepare(
    state: State,
    fields: dict[str, object],
    where: str,
    *,
    rebound: Collection[str] = (),
    strict: bool = False,
) -> Action:
    """Checks saved fields against a State. Returns a function that gives them to it.

    The fields in `rebound` held another object than their first. That one is left as it is.
    """
    history = _history(state)
    if history.is_in_use:
        refill = in_place.Refill(fields, {**fields_of(state), **history.first}, rebound)
    else:
        refill = in_place.Refill(fields, fields_of(state), rebound)
        # The program's set-up has rebound these, so it may hold them under other names too.
        for name in set(rebound).intersection(rebound_fields(state)):
            refill.displace(getattr(state, name), name)
    _refuse_misfits(state, fields, refill, where, strict=strict)

    def assign() -> None:
        history.is_in_use = True
        for name, value in refill.run().items():
            if name in rebound:
                history.first.setdefault(name, None)
            elif name in history.first:
                history.first[name] = value
            setattr(state, name, value)
        if refill.resized_deques:
            logging.warning("%s It gets the newest items that fit.", _resized(refill, where))
        if held := refill.still_held():
            logging.warning(
                "In the State %s, %s could not be restored in place, and the program still holds "
                "the old value. The saved one has another type or shape, or the live one is "
                "read-only, shared, part of a larger array or not the field's first. Take it from "
                "the State after a restore.",
                where,
                text.some(held),
            )

    return assign


def _refuse_misfits(
    state: State, fields: dict[str, object], refill: in_place.Refill, where: str, *, strict: bool
) -> None:
    problems = []
    absent = [name for name in fields_of(state) if name not in fields]
    absent = [name for name in absent if not legacy.was_never_saved(name)]
    if strict and absent:
        problems.append(
            f"The checkpoint has no value for {text.some(absent, 20)} of the State {where}. Pass "
            "strict=False to keep the present value of a new field."
        )
    if strict and refill.resized_deques:
        advice = "Pass strict=False to fill it with the newest items that fit."
        problems.append(f"{_resized(refill, where)} {advice}")
    if lacking := refill.without_factory:
        problems.append(
            f"In the State {where}, {text.some(lacking)} held a defaultdict with a function of the "
            "program's. Give the State such a defaultdict in that place before the restore."
        )
    if problems:
        message = " ".join([*problems, "Nothing was restored."])
        raise errors.MismatchError(message)._with_tf_types(AssertionError)


def _resized(refill: in_place.Refill, where: str) -> str:
    return f"In the State {where}, the deque {text.some(refill.resized_deques, 3, '; ')}."


def encode(state: State, arrays: list[np.ndarray] | None) -> str:
    encoder = codec.Encoder(arrays)
    # In the order of the record's keys, in which they will be decoded and numbered.
    fields = {name: encoder.encode(value, name) for name, value in sorted(fields_of(state).items())}
    _history(state).is_in_use = True
    if rebound := rebound_fields(state):
        return _RECORD.encode(fields=fields, version=encoder.version, rebound=rebound)
    return _RECORD.encode(fields=fields, version=encoder.version)


def decode(
    data: str | bytes, arrays: Sequence[np.ndarray], what: str
) -> tuple[dict[str, object], list[str]]:
    """Returns the fields, and the names of those that had been rebound."""
    record = _RECORD.decode(data, what)
    decoder = codec.Decoder(arrays)
    with records.interpreting(what):
        fields = {name: decoder.decode(value) for name, value in record["fields"].items()}
    return fields, record.get("rebound") or []
