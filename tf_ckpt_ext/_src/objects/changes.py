"""Stores a run's settings, and finds what a later start has changed."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from tf_ckpt_ext._src.objects import settings as settings_lib
from tf_ckpt_ext._src.objects.settings import CALLBACK, LAYER, OPTIMIZER, Key, Settings
from tf_ckpt_ext._src.runtime import text
from tf_ckpt_ext._src.storage import records

_RECORD = records.Kind({"owners": [(str, str, {str: object})]}, version=2)
_SET_BY_BUILD = ("built", "axis")


class Edit(NamedTuple):
    key: Key
    old: settings_lib.Scalar
    new: settings_lib.Scalar
    description: str

    @property
    def is_hyperparameter(self) -> bool:
        """Whether the run can take it up. Under another mode, a remembered best is the worst."""
        return self.key.kind in (OPTIMIZER, CALLBACK) and self.key.name not in ("class", "mode")


def encode(settings: Settings, version: int = _RECORD.version) -> str:
    groups = itertools.groupby(sorted(settings), lambda key: key[:2])
    owners = [(*owner, {key.name: settings[key] for key in keys}) for owner, keys in groups]
    return _RECORD.encode(owners=owners, version=version)


def decode(record: str | bytes, what: str) -> Settings:
    """Returns no settings for an empty record."""
    owners = _RECORD.decode(record, what)["owners"] if record else []
    settings = {}
    for kind, owner, values in owners:
        for name in values:
            settings[Key(kind, owner, name)] = values[name]
    return settings


def between(old: Settings, new: Settings) -> list[Edit]:
    """What only one side has is passed over, but for layers: a release of Keras may add options."""
    common = [key for key in new if key in old and repr(old[key]) != repr(new[key])]
    built_once = {key.owner for key in common if key.kind == LAYER and key.name == "built"}
    keys = [key for key in common if not (key.owner in built_once and key.name in _SET_BY_BUILD)]
    if old and not built_once:  # A build may make layers.
        keys += sorted(k for k in old.keys() ^ new.keys() if (k.kind, k.name) == (LAYER, "class"))
    return [Edit(key, old.get(key), new.get(key), _describe(key, old, new)) for key in keys]


def _describe(key: Key, old: Settings, new: Settings) -> str:
    kind = {**old, **new}.get(key._replace(name="class"))
    owner = {
        LAYER: f"the {kind} at {key.owner}: " if key.owner else "the model: ",
        OPTIMIZER: f"{kind}: " if key.owner == "optimizer" else f"the {kind} at {key.owner}: ",
        CALLBACK: f"{key.owner.partition('/')[0]}: ",
    }.get(key.kind, "")
    was = old.get(key, "absent")
    now = new.get(key, "absent")
    if any(str(value).startswith(settings_lib.HIDDEN) for value in (was, now)):
        return text.printable(f"{owner}{key.name} has changed")
    return text.printable(f"{owner}{key.name} was {was}, is {now}")


def listed(changes: Sequence[str]) -> str:
    return text.some(changes, 8, "; ")


def in_effect(descriptions: Sequence[str]) -> str:
    return f"Edited since the last start, and now in effect: {listed(descriptions)}."
