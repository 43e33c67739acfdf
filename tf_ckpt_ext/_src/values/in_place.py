"""Restores plain values into the live ones, which the program may hold under other names too.

Nothing here recurses into a mutable value: entries that refer to each other can be a long chain.
"""

from __future__ import annotations

import collections
import sys
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from tf_ckpt_ext._src.runtime import walk
from tf_ckpt_ext._src.values import codec, generators
from tf_ckpt_ext._src.values.codec import MAPPINGS, MUTABLE

_LEAVES = frozenset((type(None), bool, int, float, str, np.ndarray))
_SEQUENCES = (list, collections.deque)
_LONGEST_PATH = 200  # Characters.

_Pair = tuple[Any, Any, str]  # A saved value, the live one in its place, and their path.


class Refill:
    """Pairs each mutable saved value with the live one in its place. Only `run` changes any."""

    def __init__(
        self, saved: dict[str, Any], live: dict[str, Any], replaced: Collection[str] = ()
    ) -> None:
        """The fields in `replaced` get new objects, with only the functions of the live ones."""
        self._targets: dict[int, Any] = {}  # The live value for a saved one, by the latter's id.
        self._sources: dict[int, Any] = {}  # The saved value for a live one, by the latter's id.
        self._displaced: dict[int, tuple[Any, str]] = {}  # Live values by id, with their paths.
        self.factories: dict[int, Any] = {}  # By a saved defaultdict's id.
        self.resized_deques: list[str] = []
        # The fields with a defaultdict whose function the program has not supplied.
        self.without_factory: list[str] = []

        for name, value in saved.items():
            if name in replaced:
                self.factories.update(Refill({name: value}, live).factories)
            else:
                self._pair_field(value, live.get(name), name)

        # Each container that `run` fills, by the id of the saved one, with its new members.
        self._contents: dict[int, tuple[Any, Any]] = {}
        for name, value in saved.items():
            self._plan_field(value, name)
        self._fields = {name: self._resolve(value) for name, value in saved.items()}

    def displace(self, live: object, path: str) -> None:
        """Notes that a live value will be replaced, and not filled."""
        self._displaced.setdefault(id(live), (live, path))

    def _pair_field(self, saved: Any, live: Any, name: str) -> None:
        stack: list[_Pair] = [(saved, live, name)]
        while stack:
            saved, live, path = stack.pop()
            are_tuples = isinstance(saved, tuple) and isinstance(live, tuple)
            if are_tuples or self._pair(saved, live, path):
                stack += reversed(list(_member_pairs(saved, live, path[:_LONGEST_PATH])))

    def _pair(self, saved: Any, live: Any, path: str) -> bool:
        """Makes `live` the target of `saved`, and returns whether it has."""
        if type(live) not in MUTABLE or self._targets.get(id(saved)) is live:
            return False
        if isinstance(live, np.ndarray) and id(live) in self._sources:
            # One array in the places of several, such as a blank frame, is a constant.
            self._targets.pop(id(self._sources[id(live)]), None)
            return False
        if id(saved) in self._targets or id(live) in self._sources or not _fits(saved, live):
            self.displace(live, path)
            return False

        self._targets[id(saved)] = live
        self._sources[id(live)] = saved
        if type(live) is collections.deque and live.maxlen != saved.maxlen:
            self.resized_deques.append(f"{path} had maxlen={saved.maxlen}, and has {live.maxlen}")
        if type(live) is collections.defaultdict:
            self.factories[id(saved)] = live.default_factory
        return True

    def _plan_field(self, field: Any, name: str) -> None:
        """Works out the new members of each container under a saved field, outermost first."""
        stack = [field]
        while stack:
            saved = stack.pop()
            if not isinstance(saved, walk.CONTAINERS) or id(saved) in self._contents:
                continue
            if not _LEAVES.issuperset(map(type, walk.members(saved))):
                stack += walk.members(saved)
            if type(saved) is collections.defaultdict:
                self._settle_factory(saved, name)
            if type(saved) in MUTABLE:
                self._contents[id(saved)] = (saved, self._resolve_members(saved))

    def _settle_factory(self, saved: collections.defaultdict, field: str) -> None:
        """A defaultdict inside another takes the function of what the outer one would make."""
        if id(saved) not in self.factories:
            is_lacking = saved.default_factory is codec.programs_own_factory
            if is_lacking and field not in self.without_factory:
                self.without_factory.append(field)
            return
        factory = self.factories[id(saved)]
        inner = [item for item in saved.values() if type(item) is collections.defaultdict]
        if inner and factory and type(sample := factory()) is collections.defaultdict:
            for item in inner:
                self.factories.setdefault(id(item), sample.default_factory)

    def _resolve_members(self, saved: Any) -> list[Any] | dict[Any, Any]:
        members = list(map(self._resolve, walk.members(saved)))
        if type(saved) in MAPPINGS:
            return dict(zip(saved, members, strict=True))
        return members

    def _resolve(self, saved: Any) -> Any:
        """Returns the object that will stand where a saved value does."""
        if not isinstance(saved, tuple):
            return self._targets.get(id(saved), saved)
        is_flat = _LEAVES.issuperset(map(type, saved))
        if is_flat and self._targets.keys().isdisjoint(map(id, saved)):
            return saved  # At once, for each transition of a replay buffer.
        return tuple.__new__(type(saved), map(self._resolve, saved))

    def run(self) -> dict[str, Any]:
        """Fills the live values, and returns the fields. It is safe to repeat."""
        for saved in self._sources.values():
            if type(saved) is np.ndarray and id(saved) in self._targets:
                self._targets[id(saved)][...] = saved
            elif type(saved) in generators.KINDS:
                generators.set_state(self._targets[id(saved)], generators.state_of(saved))
        for saved, members in self._contents.values():
            container = self._targets.get(id(saved), saved)
            set_members(container, members)
            if id(saved) in self.factories:
                container.default_factory = self.factories[id(saved)]
        return self._fields

    def still_held(self) -> list[str]:
        """After `run`: returns the paths of the replaced values that something still holds."""
        probe: tuple[object, str] = ([], "")
        unheld = sys.getrefcount(probe[0])  # What a value counts that only its pair holds.
        paths = []
        for pair in self._displaced.values():
            if sys.getrefcount(pair[0]) > unheld or _is_part_of_an_array(pair[0]):
                paths.append(pair[1])
        return paths


def set_members(container: Any, members: Any) -> None:
    """Replaces the contents of a list, a deque, a set or a dict."""
    container.clear()
    if isinstance(container, dict | set):
        container.update(members)
    else:
        container.extend(members)


def _member_pairs(saved: Any, live: Any, path: str) -> Iterator[_Pair]:
    if type(live) in MAPPINGS:
        for key in saved:
            if key in live:
                yield saved[key], live[key], f"{path}[{key!r}]"
    elif isinstance(live, (*_SEQUENCES, tuple)):
        for position, (saved_item, live_item) in enumerate(zip(saved, live, strict=False)):
            if type(live_item) in MUTABLE or isinstance(live_item, tuple):
                yield saved_item, live_item, f"{path}[{position}]"


def _fits(saved: Any, live: Any) -> bool:
    if type(saved) is not type(live):
        return False
    if isinstance(live, np.ndarray):
        is_alike = (saved.shape, saved.dtype) == (live.shape, live.dtype)
        return is_alike and live.flags.writeable and not _is_part_of_an_array(live)
    if isinstance(live, np.random.Generator | np.random.RandomState):
        return generators.algorithm_of(saved) == generators.algorithm_of(live)
    return True


def _is_part_of_an_array(value: object) -> bool:
    """Such as a row of the training data, which must not be written over."""
    if not isinstance(value, np.ndarray):
        return False
    return isinstance(value.base, np.ndarray) and value.base.nbytes > value.nbytes
