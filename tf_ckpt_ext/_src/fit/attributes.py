"""The plain attributes of a user's object and of its helpers: which have changed, and to what."""

from __future__ import annotations

import collections
import copy
import json
import sys
import types
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from tf_ckpt_ext._src import compat, errors
from tf_ckpt_ext._src.runtime import digests, walk
from tf_ckpt_ext._src.runtime.interrupts import Action
from tf_ckpt_ext._src.storage import records
from tf_ckpt_ext._src.values import codec, generators, in_place, random_state

_DEPTH = 3
_MOST_HELPERS = 64  # In one list or dict.
# Of a larger array or container, only a sample is looked at.
_MOST_ELEMENTS = 1 << 20
_MOST_MEMBERS = 1 << 10
_SCALARS = (bool, int, float, complex, str, bytes, type(None), np.generic)


class _Attribute(NamedTuple):
    owner: object
    name: str
    value: object


class Attributes:
    """Watches an object from the moment at which this is made."""

    def __init__(self, obj: object, ignored: Collection[str] = ()) -> None:
        self._obj = obj
        self._ignored = ignored
        self._first = {path: attribute.value for path, attribute in self._find().items()}
        self._first_digests = {path: digest_of(value) for path, value in self._first.items()}
        self._changed: set[str] = set()  # For good, even if one gets its first value again.

    def _find(self) -> dict[str, _Attribute]:
        package = type(self._obj).__module__.partition(".")[0]
        return dict(_under(self._obj, "", package, self._ignored, (id(self._obj),)))

    def changed(self) -> dict[str, object]:
        """Returns the present values of those that have changed, by path."""
        values = {path: attribute.value for path, attribute in self._find().items()}
        for path in values.keys() - self._changed:
            value = values[path]
            is_other_object = not _is_plain(value) and value is not self._first.get(path)
            if is_other_object or digest_of(value) != self._first_digests.get(path):
                self._changed.add(path)
        return {path: values[path] for path in sorted(self._changed & values.keys())}

    def digests(self) -> dict[str, str]:
        """Returns those of the changed values. They are the same in every process."""
        return {path: digest_of(value) for path, value in self.changed().items()}

    def differing(self, saved_digests: Mapping[str, str]) -> list[str]:
        values = {path: attribute.value for path, attribute in self._find().items()}
        return [
            path for path, digest in saved_digests.items() if digest_of(values.get(path)) != digest
        ]

    def save(self) -> tuple[records.Record | None, list[str]]:
        """Returns a record of the changed values, or else the paths of those it cannot hold.

        It is all or none: a flag without the file that was opened with it would do harm.
        """
        values = self.changed()
        arrays: list[np.ndarray] = []
        encoder = codec.Encoder(arrays)
        encoded = {}
        refused = []
        for path, value in values.items():
            try:
                encoded[path] = encoder.encode(value, path)
            except errors.CheckpointError:
                refused.append(path)
        if refused or not values:
            return None, refused
        rebound = [path for path, value in values.items() if value is not self._first.get(path)]
        return {"json": json.dumps(encoded), "arrays": arrays, "rebound": rebound}, []

    def restore(self, record: records.Record, edited: Collection[str]) -> list[str]:
        """Sets all but the `edited` attributes. Returns the paths that have no place to go."""
        decoder = codec.Decoder(record["arrays"])
        with records.interpreting("The saved state of a callback"):
            saved = {
                path: decoder.decode(data) for path, data in json.loads(record["json"]).items()
            }
        saved = {path: value for path, value in saved.items() if path not in edited}
        live = self._find()
        owners = {"": self._obj, **{path: attribute.value for path, attribute in live.items()}}
        owners.update(
            {path.rpartition(".")[0]: attribute.owner for path, attribute in live.items()}
        )
        refill = in_place.Refill(
            saved, {p: attribute.value for p, attribute in live.items()}, record["rebound"]
        )
        lost = [path for path in saved if path.rpartition(".")[0] not in owners]
        lost += refill.without_factory
        if lost:
            return lost
        for path, value in refill.run().items():
            parent, _, name = path.rpartition(".")
            vars(owners[parent])[name] = value
        self._changed.update(saved)
        return []

    def undo_from_here(self) -> Action:
        """Returns a function that puts back the attributes, and the members of containers."""
        before = self._find()
        members = {
            path: copy.copy(attribute.value)
            for path, attribute in before.items()
            if isinstance(attribute.value, list | dict | set | collections.deque)
        }

        def undo() -> None:
            for path, (owner, name, _) in self._find().items():
                if path not in before:
                    del vars(owner)[name]
            for path, (owner, name, value) in before.items():
                vars(owner)[name] = value
                if path in members:
                    in_place.set_members(value, members[path])

        return undo


def _under(
    obj: object, stem: str, package: str, ignored: Collection[str], parents: tuple[int, ...]
) -> Iterator[tuple[str, _Attribute]]:
    for name, value in list(vars(obj).items()):
        if name in ignored:
            continue
        yield stem + name, _Attribute(obj, name, value)
        candidates = [(stem + name, value)]
        if isinstance(value, list | tuple | dict) and len(value) <= _MOST_HELPERS:
            candidates = [(f"{stem}{name}[{key}]", item) for key, item in walk.items(value)]
        for path, helper in candidates:
            if _is_helper(helper, package) and id(helper) not in parents and len(parents) <= _DEPTH:
                known = compat.callback_attributes(helper)
                yield from _under(helper, f"{path}.", package, known, (*parents, id(helper)))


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
    return isinstance(value, (*_SCALARS, np.ndarray, *walk.CONTAINERS, *generators.KINDS))


def digest_of(value: Any, depth: int = 0) -> str:
    """Changes when a plain value does. Any other object counts only with its class."""
    if isinstance(value, _SCALARS):
        if depth:
            return repr(value)
        return digests.short(repr(value))
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return digests.digest_array(value.flat[:: 1 + value.size // _MOST_ELEMENTS]) + str(
            value.shape
        )
    if isinstance(value, generators.KINDS):
        return digests.short(repr(random_state.states_of([value])))
    if isinstance(value, walk.CONTAINERS) and depth < _DEPTH:
        members = list(value.items() if isinstance(value, dict) else value)
        parts = [
            digest_of(each, depth + 1) for each in members[:: -1 - len(members) // _MOST_MEMBERS]
        ]
        if isinstance(value, set | frozenset):
            parts = sorted(parts) if len(members) < _MOST_MEMBERS else []
        return digests.short(f"{len(members)} {parts}")
    return type(value).__name__
