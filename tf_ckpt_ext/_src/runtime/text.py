"""Phrases that several messages share."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from typing import Any


def some(names: Iterable[str], shown: int = 3, separator: str = ", ") -> str:
    """Returns "a, b, c and 5 more"."""
    names = list(names)
    listed = separator.join(names[:shown])
    if len(names) <= shown:
        return listed
    return f"{listed} and {len(names) - shown:,} more"


def printable(text: str) -> str:
    """Escapes control characters, with which a name from a file could drive a terminal."""
    return "".join(map(_printable_character, text))


def _printable_character(character: str) -> str:
    if character.isprintable():
        return character
    return character.encode("unicode_escape").decode()


def literal(value: str | list[str] | dict[str, str]) -> str:
    """Returns Python's source for a value, for advice that is to be pasted."""
    return printable(json.dumps(value, ensure_ascii=False))


def natural(name: str) -> tuple[int | str, ...]:
    """Sorts dense, dense_9, dense_10 as they were numbered."""
    parts: list[Any] = re.split(r"(\d+)", name)
    parts[1::2] = [int(digits) for digits in parts[1::2]]
    return tuple(parts)


def in_order(path: str) -> list[tuple[int | str, ...]]:
    """As `natural`, and keeps together what lies under one parent."""
    return list(map(natural, path.split("/")))
