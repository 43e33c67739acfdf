"""The plain attributes of a user's object and of its helpers: which have changed, and to what."""

from __future__ import annotations

import collections
import contextlib
import copy
import json
import sys
import types
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from tf_ckpt_ext._src import compat, errors
from tf_ckpt_ext._src.fit import plain_digests
from tf_ckpt_ext._src.runtime import walk
from tf_ckpt_ext._src.runtime.interrupts import Action
from tf_ckpt_ext._src.storage import records
from tf_ckpt_ext._src.values import codec, generators, in_place

_DEPTH = 3  # Of helpers of helpers. A library's callback leads to all of that library's objects.


class Scrutiny(NamedTuple):
    """How closely an object is looked at."""

    digest: Callable[[object], str]
    most_members: int  # Of a container that is searched for helpers.


STATE = Scrutiny(plain_digests.whole, sys.maxsize)
DATA = Scrutiny(plain_digests.sampled, 64)  # For an object that may hold the training data.


class Attributes:
    """Watches an object from the moment at which this is made."""

    def __init__(self, obj: object, scrutiny: Scrutiny = STATE) -> None:
        self._obj = obj
        self._scrutiny = scrutiny
        self._first = self._values()
        self._first_digests = self._digests(self._first)
        self._changed: set[str] = set()  # For good, even if one gets its first value again.

    def _owners(self) -> dict[str, object]:
        return _owners(self._obj, self._scrutiny)

    def _values(self) -> dict[str, Any]:
        return values_by_path(self._obj, self._scrutiny)

    def _digests(self, values: Mapping[str, object]) -> dict[str, str]:
        return {path: self._scrutiny.digest(value) for path, value in values.items()}

    def _changed_values(self) -> dict[str, object]:
        values = self._values()
        for path in values.keys() - self._changed:
            value = values[path]
            is_other_object = not _is_plain(value) and value is not self._first.get(path)
            if is_other_object or self._scrutiny.digest(value) != self._first_digests.get(path):
                self._changed.add(path)
        return {path: values[path] for path in sorted(self._changed & values.keys())}

    def digests(self) -> dict[str, str]:
        """Returns those of the changed values."""
        return self._digests(self._changed_values())

    def differing(self, saved_digests: Mapping[str, str]) -> list[str]:
        values = self._values()
        digest = self._scrutiny.digest
        return [path for path, saved in saved_digests.items() if digest(values.get(path)) != saved]

    def save(self) -> tuple[records.Record | None, list[str]]:
        """Returns a record of the changed values, or else the paths of those it cannot hold.

        It is all or none: a flag without the file that was opened with it would do harm.
        """
        arrays: list[np.ndarray] = []
        encoder = codec.Encoder(arrays)
        encoded = {}
        rebound = []
        refused = []
        for path, value in self._changed_values().items():
            if value is not self._first.get(path):
                rebound.append(path)
            try:
                encoded[path] = encoder.encode(value, path)
            except errors.CheckpointError:
                refused.append(path)
        if refused or not encoded:
            return None, refused
        return {"json": json.dumps(encoded), "arrays": arrays, "rebound": rebound}, []

    def restore(self, record: records.Record, edited: Collection[str]) -> list[str]:
        """Sets all but the `edited` attributes. Returns the paths that have no place to go."""
        decoder = codec.Decoder(record["arrays"])
        saved = {}
        with records.interpreting("The saved state of a callback"):
            for path, data in json.loads(record["json"]).items():
                value = decoder.decode(data)  # Even an edited one: a later one may refer to it.
                if path not in edited:
                    saved[path] = value
        owners = self._owners()
        refill = in_place.Refill(saved, self._values(), record["rebound"])
        lost = [path for path in saved if _split(path)[0] not in owners]
        lost += refill.without_factory
        if lost:
            return lost
        for path, value in refill.run().items():
            stem, name = _split(path)
            vars(owners[stem])[name] = value
        self._changed.update(saved)
        return []

    def undo_from_here(self) -> Action:
        """Returns a function that puts back the attributes, and the members of containers."""
        undo = contextlib.ExitStack()
        for owner in self._owners().values():
            undo.callback(_set_own_attributes, owner, own_attributes(owner))
        for value in self._values().values():
            if isinstance(value, list | dict | set | collections.deque):
                undo.callback(in_place.set_members, value, copy.copy(value))
        return undo.close


def values_by_path(obj: object, scrutiny: Scrutiny = STATE) -> dict[str, Any]:
    """Returns the attributes of an object and of its helpers."""
    values = {}
    for stem, owner in _owners(obj, scrutiny).items():
        for name, value in own_attributes(owner).items():
            values[stem + name] = value
    return values


def own_attributes(obj: object) -> dict[str, Any]:
    """Returns an object's attributes, without those that a callback has from Keras."""
    of_keras = compat.callback_attributes(obj)
    return {name: value for name, value in vars(obj).items() if name not in of_keras}


def _set_own_attributes(obj: object, values: Mapping[str, object]) -> None:
    for name in own_attributes(obj).keys() - values.keys():
        del vars(obj)[name]
    vars(obj).update(values)


def _split(path: str) -> tuple[str, str]:
    """Returns "helper." and "count" for "helper.count"."""
    owner, dot, name = path.rpartition(".")
    return owner + dot, name


def _owners(obj: object, scrutiny: Scrutiny) -> dict[str, object]:
    """Returns an object and its helpers, by what the paths of their attributes start with."""
    package = type(obj).__module__.partition(".")[0]

    def under(owner: object, stem: str, parents: tuple[int, ...]) -> Iterator[tuple[str, object]]:
        yield stem, owner
        if len(parents) > _DEPTH:
            return
        for name, value in own_attributes(owner).items():
            for path, helper in _unpacked(value, stem + name, scrutiny.most_members):
                if _is_helper(helper, package) and id(helper) not in parents:
                    yield from under(helper, f"{path}.", (*parents, id(helper)))

    return dict(under(obj, "", (id(obj),)))


def _unpacked(root: object, root_path: str, most_members: int) -> Iterator[tuple[str, object]]:
    """Yields `root`, or the objects in it if it is a nest of containers, each with its path."""
    seen = set()
    todo = [(root_path, root)]
    while todo:
        path, value = todo.pop()
        if not isinstance(value, list | tuple | dict | collections.deque):
            yield path, value
        elif id(value) not in seen and len(value) <= most_members:
            seen.add(id(value))
            if not plain_digests.are_scalars(walk.members(value)):
                todo += [(f"{path}[{key}]", item) for key, item in walk.items(value)]


def _is_helper(value: object, package: str) -> bool:
    """Whether `value` is a plain object of the user's own, and not a logger or a client, say."""
    if isinstance(value, types.SimpleNamespace):
        return True
    if not hasattr(value, "__dict__") or isinstance(value, compat.Trackable | compat.PyDataset):
        return False
    module = type(value).__module__
    top = module.partition(".")[0]
    is_installed = "-packages" in str(getattr(sys.modules.get(module), "__file__", ""))
    is_library = top in sys.stdlib_module_names or top == "tf_ckpt_ext" or is_installed
    return top == package or not is_library


def _is_plain(value: object) -> bool:
    return isinstance(
        value, (*plain_digests.SCALARS, np.ndarray, *walk.CONTAINERS, *generators.KINDS)
    )
