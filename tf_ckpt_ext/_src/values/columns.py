"""Encodes a long list column by column, so that a replay buffer becomes a few large arrays.

The members are grouped by their form. Each group is one column, and that of tuples or dicts has a
column for each field. A column is a list of its kind and its content.
"""

from __future__ import annotations

import collections
import itertools
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tf_ckpt_ext._src.values import named_classes

if TYPE_CHECKING:
    from tf_ckpt_ext._src.values.codec import Decoder, Encoder, Json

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
        if not is_row:
            return None
        return (kind, value.dtype, value.shape)
    if kind is dict:
        if value and {str}.issuperset(map(type, value)):
            return (kind, *value)
        return None
    if kind is tuple or named_classes.is_namedtuple(value):
        if not value:
            return None
        return (kind, len(value))
    if isinstance(value, np.generic) and value.dtype.kind in "biufc":
        return (kind,)
    return None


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
    first = values[0]
    if form is None or (len(values) < _SHORTEST and type(first) is not np.ndarray):
        return _encode_each(encoder, values, path, depth)
    if isinstance(first, np.generic):
        return ["scalars", encoder.encode_array(np.array(values), path)]
    if type(first) is np.ndarray:
        return _encode_rows(encoder, values, path)
    encoder.require_shallow(path, depth)
    if type(first) is dict:
        return _encode_dicts(encoder, values, path, depth)
    fields = _encode_fields(encoder, values, range(len(first)), path, depth)
    cls = type(first)
    if cls is tuple:
        return ["tuples", None, fields]
    return ["tuples", [cls.__module__, cls.__name__, cls._fields], fields]


def _encode_each(encoder: Encoder, values: Sequence[Any], path: str, depth: int) -> Json:
    return ["each", [encoder.encode(value, f"{path}[...]", depth) for value in values]]


def _encode_rows(encoder: Encoder, rows: Sequence[np.ndarray], path: str) -> Json:
    numbers = encoder.numbers
    known = len(numbers)
    new = []
    for row in rows:
        if id(row) not in numbers:
            encoder.add_number(row)
            new.append(row)
    positions = None
    if len(new) < len(rows):  # As where one transition's next frame is the first of the next.
        positions = [numbers[id(row)] - known for row in rows]
    return ["rows", encoder.encode_array(np.array(new, rows[0].dtype), path), positions]


def _encode_dicts(encoder: Encoder, dicts: Sequence[dict], path: str, depth: int) -> Json:
    ids = set(map(id, dicts))
    members = itertools.chain.from_iterable(map(dict.values, dicts))
    is_shared = len(ids) < len(dicts) or not encoder.numbers.keys().isdisjoint(ids)
    if is_shared or not ids.isdisjoint(map(id, members)):
        return _encode_each(encoder, dicts, path, depth)

    undo = encoder.undo_from_here()
    keys = list(dicts[0])
    fields = _encode_fields(encoder, dicts, keys, path, depth)
    for value in dicts:
        if id(value) in encoder.numbers:  # It is also somewhere inside one of the others.
            undo()
            return _encode_each(encoder, dicts, path, depth)
        encoder.add_number(value)
    return ["dicts", keys, fields]


def _encode_fields(
    encoder: Encoder, values: Sequence[Any], keys: Sequence[object], path: str, depth: int
) -> list[Json]:
    fields = []
    for key in keys:
        column = list(map(operator.itemgetter(key), values))
        fields.append(encode(encoder, column, f"{path}[...]", depth + 1))
    return fields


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
        return _decode_rows(decoder, *content)
    return _decode_fields(decoder, kind, content)


def _decode_rows(decoder: Decoder, stacked: Json, positions: list[int] | None) -> list[Any]:
    known = len(decoder.mutable)
    rows = [row.copy() for row in decoder.decode_array(*stacked["array"])]
    decoder.mutable += rows
    if positions is None:
        return rows
    return [decoder.mutable[known + position] for position in positions]


def _decode_fields(decoder: Decoder, kind: str, content: Json) -> list[Any]:
    fields = zip(*(decode(decoder, each) for each in content[1]), strict=True)
    if kind == "dicts":
        dicts = [dict(zip(content[0], row, strict=True)) for row in fields]
        decoder.mutable += dicts
        return dicts
    if content[0] is None:
        return list(fields)
    module, name, field_names = content[0]
    return [decoder.classes.namedtuple(module, name, field_names, list(row)) for row in fields]
