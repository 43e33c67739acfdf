"""What we add to a checkpoint: small versioned JSON strings, under keys that stock ignores."""

from __future__ import annotations

import dataclasses
import json
import types
from typing import Any

from tf_ckpt_ext import errors
from tf_ckpt_ext._src.storage.bundle import Bundle

PREFIX = "_TF_CKPT_EXT/"
METRICS = PREFIX + "metrics"
_VERSION = 1


@dataclasses.dataclass(frozen=True)
class Optional:
    """The form of a value that may be null or absent."""

    form: Form


# What a JSON value must look like: a type, `[form]` for a list, a tuple of forms for a list of
# that length, `{str: form}` for a mapping, or a dict of forms by field name.
Form = type | types.UnionType | list | tuple | dict | Optional


def encode(**fields: Any) -> str:
    return json.dumps({"version": _VERSION, **fields}, sort_keys=True)


def decode(data: bytes | str, what: str, form: Form = dict) -> dict[str, Any]:
    """Parses a record, and raises unless it has this release's version and the given form."""
    try:
        fields = json.loads(data)
        version = fields.pop("version")
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise errors.CheckpointError(f"{what} was not written by tf_ckpt_ext.") from None
    if version != _VERSION:
        raise errors.CheckpointError(
            f"{what} has format version {version!r}, and this release reads version {_VERSION}. "
            "Upgrade tf_ckpt_ext."
        )
    for name, field_form in form.items() if isinstance(form, dict) else ():
        if not _has_form(fields.get(name), field_form):
            raise errors.CheckpointError(f"{what} has been altered: its {name} is not valid.")
    return fields


def _has_form(value: object, form: Form) -> bool:
    if isinstance(form, Optional):
        return value is None or _has_form(value, form.form)
    if isinstance(form, list):
        return isinstance(value, list) and all(_has_form(item, form[0]) for item in value)
    if isinstance(form, tuple):
        is_row = isinstance(value, list) and len(value) == len(form)
        return is_row and all(map(_has_form, value, form))  # type: ignore[call-overload]
    if not isinstance(form, dict):
        return isinstance(value, form)
    if not isinstance(value, dict):
        return False
    if str in form:
        return all(_has_form(item, form[str]) for item in value.values())
    return all(_has_form(value.get(name), form[name]) for name in form)


def read(bundle: Bundle, key: str, form: Form = dict) -> dict[str, Any] | None:
    data = bundle.text(key, directly=True)
    return decode(data, f"{key} in {bundle.prefix}", form) if data else None


def metrics(bundle: Bundle) -> dict[str, float]:
    return (read(bundle, METRICS, {"metrics": {str: int | float}}) or {}).get("metrics", {})
