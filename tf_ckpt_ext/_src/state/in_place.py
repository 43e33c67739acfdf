"""Restores plain values into the live ones, which the program may hold under other names too."""

from __future__ import annotations

import collections
import sys
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from tf_ckpt_ext._src.runtime import walk
from tf_ckpt_ext._src.state import generators, plain_values
from tf_ckpt_ext._src.state.plain_values import MAPPINGS, MUTABLE

_LEAVES = frozenset((type(None), bool, int, float, str, np.ndarray))


class Refill:
    """Pairs each mutable saved value with the live one in its place. Only `run` changes any."""

    def __init__(
        self, saved: dict[str, Any], live: dict[str, Any], replaced: Collection[str] = ()
    ) -> None:
        """The fields in `replaced` get new objects, with only the functions of the live ones."""
        self._saved = saved
        self._targets: dict[int, Any] = {}  # The live value for a saved one, by the latter's id.
        self._sources: dict[int, int] = {}  # The other way round, from id to id.
        self._displaced: dict[int, tuple[Any, str]] = {}  # Live values by id, with their paths.
        self.factories: dict[int, object] = {}  # By a saved defaultdict's id.
        self.resized_deques: list[str] = []
        for name, value in saved.items():
            if name in replaced:
                self.factories.update(Refill({name: value}, live).factories)
            else:
                self._pair(value, live.get(name), name)

    def displace(self, live: object, path: str) -> None:
        self._displaced.setdefault(id(live), (live, path))

    @property
    def without_factory(self) -> list[str]:
        """The fields with a defaultdict whose function the program has not supplied."""

        def lacks_one(value: Any) -> bool:
            is_own = getattr(value, "default_factory", None) is plain_values.programs_own_factory
            if is_own and id(value) not in self.factories:
                return True
            members = walk.members(value) if isinstance(value, walk.CONTAINERS) else ()
            return not _LEAVES.issuperset(map(type, members)) and any(map(lacks_one, members))

        return [name for name, value in self._saved.items() if lacks_one(value)]

    def _pair(self, saved: Any, live: Any, path: str) -> None:
        if isinstance(saved, tuple) and isinstance(live, tuple):
            return self._pair_members(zip(saved, live, strict=False), path)
        if type(live) not in MUTABLE or self._targets.get(id(saved)) is live:
            return
        is_free = id(saved) not in self._targets and id(live) not in self._sources
        if not is_free or not _fits(saved, live):
            if isinstance(live, np.ndarray) and id(live) in self._sources:
                # One array in the places of several, such as a blank frame, is a constant.
                self._targets.pop(self._sources[id(live)], None)
            else:
                self.displace(live, path)
            return
        self._targets[id(saved)] = live
        self._sources[id(live)] = id(saved)
        self._pair_contents(saved, live, path)

    def _pair_contents(self, saved: Any, live: Any, path: str) -> None:
        if type(live) is collections.deque and live.maxlen != saved.maxlen:
            self.resized_deques.append(f"{path} had maxlen={saved.maxlen}, and has {live.maxlen}")
        if type(live) is collections.defaultdict:
            self._note_factory(saved, live)
        if type(live) in MAPPINGS:
            for key in [key for key in saved if key in live]:
                self._pair(saved[key], live[key], f"{path}[{key!r}]")
        elif type(live) in (list, collections.deque):
            self._pair_members(zip(saved, live, strict=False), path)

    def _pair_members(self, pairs: Iterable[tuple[Any, Any]], path: str) -> None:
        for position, (saved, live) in enumerate(pairs):
            if type(live) in MUTABLE or isinstance(live, tuple):
                self._pair(saved, live, f"{path}[{position}]")

    def _note_factory(self, saved: collections.defaultdict, live: collections.defaultdict) -> None:
        """A defaultdict inside another takes the function of what the outer one would make."""
        self.factories[id(saved)] = live.default_factory
        inner = [item for item in saved.values() if type(item) is collections.defaultdict]
        sample = live.default_factory() if inner and live.default_factory else None
        if type(sample) is collections.defaultdict:
            for item in inner:
                self._note_factory(item, sample)

    def run(self) -> dict[str, Any]:
        """Fills the live values, and returns the fields. It is safe to repeat."""
        done: dict[int, Any] = {}
        return {name: self._fill(value, done) for name, value in self._saved.items()}

    def _fill(self, saved: Any, done: dict[int, Any]) -> Any:
        kind = type(saved)
        if isinstance(saved, tuple):
            if _LEAVES.issuperset(map(type, saved)) and self._targets.keys().isdisjoint(
                map(id, saved)
            ):
                return saved  # At once, for each transition of a replay buffer.
            return tuple.__new__(kind, [self._fill(item, done) for item in saved])
        if kind not in MUTABLE:
            return saved
        if id(saved) in done:
            return done[id(saved)]
        live = self._targets.get(id(saved))
        if kind is np.ndarray or kind in generators.KINDS:
            return _fill_leaf(saved, live)
        return self._fill_container(saved, live, done)

    def _fill_container(self, saved: Any, live: Any, done: dict[int, Any]) -> Any:
        kind = type(saved)
        items = [self._fill(item, done) for item in walk.members(saved)]
        keys = list(saved)
        live = done[id(saved)] = saved.copy() if live is None else live
        live.clear()
        if kind is collections.defaultdict:
            live.default_factory = self.factories.get(id(saved), saved.default_factory)
        if kind in MAPPINGS:
            live.update(dict(zip(keys, items, strict=True)))
        else:
            (live.update if kind is set else live.extend)(items)
        return live

    def still_held(self) -> list[str]:
        """After `run`: the paths of replaced values that something still holds."""
        probe: tuple[object, str] = ([], "")
        unheld = sys.getrefcount(probe[0])  # What a value counts that only its pair holds.
        pairs = self._displaced.values()
        return [
            pair[1]
            for pair in pairs
            if sys.getrefcount(pair[0]) > unheld or _is_part_of_an_array(pair[0])
        ]


def _fill_leaf(saved: Any, live: Any) -> Any:
    """For an array or a generator."""
    if live is None:
        return saved
    if type(saved) is np.ndarray:
        live[...] = saved
    else:
        generators.set_state(live, generators.state_of(saved))
    return live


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
    base = value.base if isinstance(value, np.ndarray) else None
    return isinstance(base, np.ndarray) and base.nbytes > value.nbytes  # type: ignore[attr-defined]
