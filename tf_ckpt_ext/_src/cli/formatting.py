"""Turns the command's results into text: tables, numbers, sizes and JSON."""

from __future__ import annotations

import json
import math
import time
import unicodedata
from collections.abc import Sequence

import tensorflow as tf

from tf_ckpt_ext._src.runtime import text


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    """Returns a table's lines. A title that starts with ">" is set to the right."""
    lines = [[title.lstrip(">") for title in header]]
    for row in rows:
        lines.append([text.printable(cell) for cell in row])
    for column, title in enumerate(header):
        width = max(_width(line[column]) for line in lines)
        for line in lines:
            gap = " " * (width - _width(line[column]))
            if title.startswith(">"):
                line[column] = gap + line[column]
            else:
                line[column] += gap
    return ["  ".join(line).rstrip() for line in lines]


def table_with_notes(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    """As `table`, but the last column has its title only if it has any content."""
    if not any(row[-1] for row in rows):
        header = [*header[:-1], ""]
    return table(header, rows)


def _width(cell: str) -> int:
    """Returns how many columns of a terminal a text takes."""
    width = 0
    for character in cell:
        if not unicodedata.combining(character):
            width += 2 if unicodedata.east_asian_width(character) in "WF" else 1
    return width


def number(value: object) -> str:
    if value is None:
        return "-"
    if isinstance(value, float):
        return f"{value:.6g}"
    return str(value)


def local_time(seconds: float | None) -> str:
    if not seconds:
        return "-"
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))


def size(count: float) -> str:
    if count < 1024:
        return f"{count:.0f} B"
    for unit in ("KiB", "MiB", "GiB"):
        count /= 1024
        if count < 1024:
            return f"{count:.1f} {unit}"
    return f"{count / 1024:.1f} TiB"


def json_lines(data: object) -> list[str]:
    return json.dumps(tf.nest.map_structure(_for_json, data), indent=2).split("\n")


def _for_json(value: object) -> object:
    """Strict JSON has no NaN, infinity, bytes or complex number, so those become strings."""
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    is_finite = isinstance(value, float) and math.isfinite(value)
    if is_finite or isinstance(value, int | str | None):
        return value
    return str(value)
