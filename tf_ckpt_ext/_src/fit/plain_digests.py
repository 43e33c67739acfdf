"""Digests of plain values, which tell whether training has changed one."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.runtime import digests, walk
from tf_ckpt_ext._src.values import generators, random_state

SCALARS = (bool, int, float, complex, str, bytes, type(None), np.generic)
_SAMPLED_DEPTH = 3
_SAMPLED_ELEMENTS = 1 << 20
_SAMPLED_MEMBERS = 1 << 10


def are_scalars(values: Iterable[object]) -> bool:
    """Goes by their classes, for a list of a million words."""
    return all(issubclass(cls, SCALARS) for cls in set(map(type, values)))


def whole(root: object) -> str:
    """Changes with any plain value or tensor under `root`. It holds only in this process."""
    parts = []
    numbers: dict[int, int] = {}  # Of the containers, by id.
    todo = [root]
    while todo:  # Not by recursion: entries that refer to each other can be a long chain.
        value = todo.pop()
        if not isinstance(value, walk.CONTAINERS):
            parts.append(_whole_leaf(value))
            continue
        if id(value) in numbers:
            parts.append(f"container {numbers[id(value)]}")
            continue
        numbers[id(value)] = len(numbers)
        members = list(value)
        if isinstance(value, dict):
            members += value.values()
        if are_scalars(members):
            parts.append(repr(members))
        else:
            parts.append(f"{len(members)} members")
            todo += members
    return digests.short("\n".join(parts))


def _whole_leaf(value: object) -> str:
    """Reads only what can change in place, and so no tensor and no read-only memory map."""
    if isinstance(value, compat.EagerTensor):
        return f"tensor {compat.creation_order(value)}"
    if isinstance(value, np.ndarray) and value.flags.writeable and not value.dtype.hasobject:
        return digests.digest_array(value)
    return sampled(value, depth=1)


def sampled(value: Any, depth: int = 0) -> str:
    """Digests a sample of a plain value, alike in every process. Other objects count by class."""
    if isinstance(value, SCALARS):
        if depth:
            return repr(value)
        return digests.short(repr(value))
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        stride = 1 + value.size // _SAMPLED_ELEMENTS
        return digests.digest_array(value.flat[::stride]) + str(value.shape)
    if isinstance(value, generators.KINDS):
        return digests.short(repr(random_state.states_of([value])))
    if isinstance(value, walk.CONTAINERS) and depth < _SAMPLED_DEPTH:
        members = list(value.items() if isinstance(value, dict) else value)
        stride = 1 + len(members) // _SAMPLED_MEMBERS
        parts = [sampled(member, depth + 1) for member in members[::-stride]]
        if isinstance(value, set | frozenset):  # A sample of a set differs between processes.
            parts = sorted(parts) if stride == 1 else []
        return digests.short(f"{len(members)} {parts}")
    return type(value).__name__
