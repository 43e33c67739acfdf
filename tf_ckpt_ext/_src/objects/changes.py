"""Stores a run's settings, and finds what a later start has changed."""

from __future__ import annotations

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
    by_owner: dict[tuple[str, str], dict[str, settings_lib.Scalar]] = {}
    for key in sorted(settings):
        by_owner.setdefault((key.kind, key.owner), {})[key.name] = settings[key]
    owners = [(*owner, values) for owner, values in by_owner.items()]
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
    """Returns the edits from `old` to `new`.

    What only one side has is passed over, but for layers: a release of Keras may add options.
    """
    changed = [key for key in new if key in old and repr(old[key]) != repr(new[key])]
    newly_built = {key.owner for key in changed if (key.kind, key.name) == (LAYER, "built")}
    keys = [key for key in changed if not (key.owner in newly_built and key.name in _SET_BY_BUILD)]
    if old and not newly_built:  # A build may make layers.
        one_sided = sorted(old.keys() ^ new.keys())
        keys += [key for key in one_sided if (key.kind, key.name) == (LAYER, "class")]
    return [Edit(key, old.get(key), new.get(key), _describe(key, old, new)) for key in keys]


def _describe(key: Key, old: Settings, new: Settings) -> str:
    class_key = key._replace(name="class")
    setting = _owner_phrase(key, new.get(class_key, old.get(class_key))) + key.name
    was = old.get(key, "absent")
    now = new.get(key, "absent")
    if any(str(value).startswith(settings_lib.HIDDEN) for value in (was, now)):
        return text.printable(f"{setting} has changed")
    return text.printable(f"{setting} was {was}, is {now}")


def _owner_phrase(key: Key, class_name: object) -> str:
    """Returns what a message puts before a setting's name."""
    if key.kind == CALLBACK:
        return f"{key.owner.partition('/')[0]}: "
    if (key.kind, key.owner) == (LAYER, ""):
        return "the model: "
    if (key.kind, key.owner) == (OPTIMIZER, "optimizer"):
        return f"{class_name}: "
    if key.kind in (LAYER, OPTIMIZER):
        return f"the {class_name} at {key.owner}: "
    return ""


def listed(changes: Sequence[str]) -> str:
    return text.some(changes, 8, "; ")


def in_effect(descriptions: Sequence[str]) -> str:
    return f"Edited since the last start, and now in effect: {listed(descriptions)}."
