"""Walks graphs, and Python's containers."""

from __future__ import annotations

import collections
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

_Item = TypeVar("_Item")
_Node = TypeVar("_Node", bound=Hashable)

CONTAINERS = (list, tuple, dict, set, frozenset, collections.deque)


def reachable(
    roots: Iterable[_Node],
    neighbors: Callable[[_Node], Iterable[_Node]],
    *,
    without: Iterable[_Node] = (),
    depth_first: bool = False,
) -> Iterator[_Node]:
    """Yields each node once, nearest first, by paths that avoid the nodes in `without`."""
    todo = collections.deque(roots)
    seen = set(without)
    while todo:
        node = todo.pop() if depth_first else todo.popleft()
        if node not in seen:
            seen.add(node)
            yield node
            todo += neighbors(node)


def sources_first(
    roots: Iterable[_Node], sources: Callable[[_Node], Iterable[_Node]]
) -> Iterator[_Node]:
    """Yields each node once, after its sources. Not by recursion: a graph can be thousands deep."""
    seen: set[_Node] = set()
    stack: list[tuple[Any, Iterator[_Node]]] = [(None, iter(roots))]
    while stack:
        node, remaining = stack[-1]
        source = next((candidate for candidate in remaining if candidate not in seen), None)
        if source is not None:
            seen.add(source)
            stack.append((source, iter(sources(source))))
            continue
        stack.pop()
        if stack:
            yield node


def grouped(items: Iterable[_Item], key: Callable[[_Item], _Node]) -> dict[_Node, list[_Item]]:
    """Returns the items by their keys. Both keep their order."""
    groups: dict[_Node, list[_Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def members(container: Iterable[object]) -> Iterable[object]:
    if isinstance(container, Mapping):
        return container.values()
    return container


def items(container: Any) -> Iterable[tuple[object, Any]]:
    """Returns each member with its key, its field's name or its position."""
    if isinstance(container, Mapping):
        return container.items()
    if isinstance(container, tuple) and hasattr(container, "_fields"):
        return zip(container._fields, container, strict=True)
    return enumerate(container)


def find(
    value: Any, kinds: tuple[type, ...], path: str, parents: tuple[int, ...] = ()
) -> Iterator[tuple[str, Any]]:
    """Yields the instances of `kinds` in nested containers, each with its path."""
    if not isinstance(value, CONTAINERS):
        if isinstance(value, kinds):
            yield path, value
        return
    # By class first, for a list of a million words. TensorFlow's wrappers hide their own type.
    classes = set(map(operator.attrgetter("__class__"), members(value)))
    if id(value) not in parents and any(issubclass(c, (*kinds, *CONTAINERS)) for c in classes):
        for key, item in items(value):
            yield from find(item, kinds, f"{path}/{key}", (*parents, id(value)))
