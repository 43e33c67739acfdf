"""Finds the namedtuple and enum classes that a file names, among those that the program has made.

Nothing is imported, and none of a namedtuple's code is run.
"""

from __future__ import annotations

import enum
import sys
from collections.abc import Sequence
from typing import Any

from tf_ckpt_ext._src import errors
from tf_ckpt_ext._src.runtime import walk


def is_namedtuple(value: object) -> bool:
    """Returns False for one with attributes beside its fields, since those would be lost."""
    has_fields = isinstance(value, tuple) and isinstance(
        getattr(type(value), "_fields", None), tuple
    )
    return has_fields and not getattr(value, "__dict__", None)


class Finder:
    def __init__(self) -> None:
        self._found: dict[tuple[object, ...], Any] = {}

    def namedtuple(
        self, module: str, name: str, fields: Sequence[str], items: Sequence[object]
    ) -> tuple:
        if len(items) != len(fields):
            raise ValueError(f"{name} has {len(fields)} fields")
        return tuple.__new__(self._class(tuple, module, name, tuple(fields)), items)

    def member(self, module: str, name: str, member: str | int) -> enum.Enum:
        """A flag is known by its value, since it may be a union, and any other by its name."""
        cls = self._class(enum.Enum, module, name, None)
        try:
            if isinstance(member, str):
                return cls[member]
            return cls(member)
        except (KeyError, ValueError):
            raise _mismatch(f"{name}.{member}, which the program's {name} lacks") from None

    def _class(self, base: type, module: str, name: str, fields: tuple[str, ...] | None) -> Any:
        """The module may have been renamed, or a notebook may have made the class again."""
        key = module, name, fields
        if key not in self._found:
            classes = walk.reachable([base], type.__subclasses__)
            named = [cls for cls in classes if cls.__name__ == name]
            fitting = [
                cls for cls in named if not fields or getattr(cls, "_fields", None) == fields
            ]
            if not fitting:
                wanted = f"{module}.{name}" + (f"({', '.join(fields)})" if fields else "")
                raise _mismatch(f"a {wanted}, and the program has defined no such class")
            self._found[key] = max(reversed(fitting), key=lambda cls: _likelihood(cls, module))
        return self._found[key]


def _likelihood(cls: type, module: str) -> tuple[bool, bool]:
    namespace = getattr(sys.modules.get(cls.__module__), "__dict__", {})
    return cls.__module__ == module, namespace.get(cls.__name__) is cls


def _mismatch(what: str) -> errors.MismatchError:
    message = f"The saved State holds {what}. Nothing was restored."
    return errors.MismatchError(message)._with_tf_types(AssertionError)
