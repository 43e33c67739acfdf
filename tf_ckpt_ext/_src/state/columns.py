"""Encodes a long list column by column, so that a replay buffer becomes a few large arrays.

The members are grouped by their form. Each group is one column, and that of tuples or dicts has a
column for each field. A column is a list of its kind and its content.
"""

from __future__ import annotations

import collections
import functools
import itertools
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tf_ckpt_ext._src.state import named_classes

if TYPE_CHECKING:
    from tf_ckpt_ext._src.state.plain_values import Decoder, Encoder, Json

_Form = tuple[object, ...] | None
_SHORTEST = 64
_LARGEST_ROW = 1 << 16  # Bytes. Stacking a larger array would cost more than its own tensor does.
_IN_JSON = frozenset((type(None), bool, str, float))
_SCALARS = _IN_JSON | {int}


def pays(values: Sequence[object]) -> bool:
    return len(values) >= _SHORTEST and not _SCALARS.issuperset(map(type, values))


def _form(value: Any) -> _Form:
    """Equal for values that can share a column. None for those that are encoded one by one."""
    kind = type(value)
    if kind is np.ndarray:
        is_row = value.ndim and 0 < value.nbytes <= _LARGEST_ROW and value.dtype.kind in "biufc"
        return (kind, value.dtype, value.shape) if is_row else None
    if kind is dict:
        return (kind, *value) if value and {str}.issuperset(map(type, value)) else None
    if kind is tuple or named_classes.is_namedtuple(value):
        return (kind, len(value)) if value else None
    return (kind,) if isinstance(value, np.generic) and value.dtype.kind in "biufc" else None


def encode(encoder: Encoder, values: Sequence[Any], path: str, depth: int) -> Json:
    kinds = set(map(type, values))
    if kinds <= _IN_JSON or (kinds == {int} and max(map(abs, values)).bit_length() < 64):
        return ["plain", list(values)]
    forms: dict[_Form, int] = collections.defaultdict(itertools.count().__next__)
    groups = [forms[_form(value)] for value in values]
    if len(forms) == 1:
        return _encode_alike(encoder, values, next(iter(forms)), path, depth)
    members: list[list[object]] = [[] for _ in forms]
    for group, value in zip(groups, values, strict=True):
        members[group].append(value)
    pairs = zip(members, forms, strict=True)
    return ["mixed", groups, [_encode_alike(encoder, *pair, path, depth) for pair in pairs]]


def _encode_alike(
    encoder: Encoder, values: Sequence[Any], form: _Form, path: str, depth: int
) -> Json:
    def one_by_one() -> Json:
        return ["each", [encoder.encode(value, f"{path}[...]", depth) for value in values]]

    first, numbers, undo = values[0], encoder.numbers, encoder.undo_from_here()
    if form is None or (len(values) < _SHORTEST and type(first) is not np.ndarray):
        return one_by_one()
    if isinstance(first, np.generic):
        return ["scalars", encoder.encode_array(np.array(values), path)]
    if type(first) is np.ndarray:
        known = len(numbers)
        new = [row for row in values if id(row) not in numbers and encoder.add_number(row)]
        # As where one transition's next frame is the first of the next.
        places = None if len(new) == len(values) else [numbers[id(row)] - known for row in values]
        return ["rows", encoder.encode_array(np.array(new, first.dtype), path), places]
    encoder.require_shallow(path, depth)
    fields = list(first) if type(first) is dict else range(len(first))
    by_field = (list(map(operator.itemgetter(field), values)) for field in fields)
    found = [encode(encoder, column, f"{path}[...]", depth + 1) for column in by_field]
    if type(first) is dict:
        if all(id(value) not in numbers and encoder.add_number(value) for value in values):
            return ["dicts", fields, found]
        undo()  # One of them is in two places.
        return one_by_one()
    cls = type(first)
    return ["tuples", None if cls is tuple else [cls.__module__, cls.__name__, cls._fields], found]


def decode(decoder: Decoder, column: Json) -> list[Any]:
    kind, *content = column
    if kind == "plain":
        return list(content[0])
    if kind == "each":
        return list(map(decoder.decode, content[0]))
    if kind == "mixed":
        members = [iter(decode(decoder, each)) for each in content[1]]
        return [members[group].__next__() for group in content[0]]
    if kind == "scalars":
        return list(decoder.decode_array(*content[0]["array"]))
    if kind == "rows":
        known = len(decoder.mutable)
        rows = [row.copy() for row in decoder.decode_array(*content[0]["array"])]
        decoder.mutable += rows
        return rows if content[1] is None else [decoder.mutable[known + n] for n in content[1]]
    fields = zip(*(decode(decoder, each) for each in content[1]), strict=True)
    if kind == "dicts":
        dicts = [dict(zip(content[0], row, strict=True)) for row in fields]
        decoder.mutable += dicts
        return dicts
    if content[0] is None:
        return list(fields)
    return list(map(functools.partial(decoder.classes.namedtuple, *content[0]), map(list, fields)))
