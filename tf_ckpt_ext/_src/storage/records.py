"""The one writer and reader of what we add to TensorFlow's files: small, versioned records."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import types
from collections.abc import Iterator, Mapping
from typing import Any

from tf_ckpt_ext._src import errors

PREFIX = "_TF_CKPT_EXT/"  # Of the keys of records in a checkpoint. TensorFlow ignores them.

Record = dict[str, Any]


class FromLaterRelease(errors.CheckpointError):
    """A record has a version that this release does not know."""


@dataclasses.dataclass(frozen=True)
class Optional:
    """The form of a value that may be null or absent."""

    form: Form


# What a value must look like: a type, `[form]` for a list, a tuple of forms for a list of that
# length, `{str: form}` for a mapping, or a dict of forms by field name.
Form = type | types.UnionType | list | tuple | dict | Optional


@dataclasses.dataclass(frozen=True)
class Kind:
    """A kind of record. Every version up to `version` is read, so `fields` must admit them all."""

    fields: Mapping[str, Form]
    version: int = 1

    def encode(self, **fields: object) -> str:
        return json.dumps({"version": self.version, **fields}, sort_keys=True)

    def decode(self, data: bytes | str, what: str) -> Record:
        """Parses and checks a record. `what` names it in an error."""
        with interpreting(what):
            return self.check(json.loads(data), what)

    def check(self, record: Any, what: str) -> Record:
        """Returns the fields of a parsed record, if its version and their forms are right."""
        version = record.get("version") if isinstance(record, dict) else None
        if not _has_form(version, int) or version < 1:  # type: ignore[operator]
            raise errors.CheckpointError(f"{what} was not written by tf_ckpt_ext.")
        if version > self.version:  # type: ignore[operator]
            raise FromLaterRelease(
                f"{what} has format version {version}, of a later release. This one reads up to "
                f"version {self.version}. Upgrade tf_ckpt_ext."
            )
        require_fields(record, self.fields, what)
        return {name: value for name, value in record.items() if name != "version"}


def require_fields(record: Mapping[str, object], forms: Mapping[str, Form], what: str) -> None:
    for name, form in forms.items():
        if not _has_form(record.get(name), form):
            raise errors.CheckpointError(f"{what} has been altered: its {name} is not valid.")


@contextlib.contextmanager
def interpreting(what: str) -> Iterator[None]:
    """For content that no form describes: blames the record if it cannot be made sense of."""
    try:
        yield
    except errors.CheckpointError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError, RecursionError) as e:
        raise errors.CheckpointError(
            f"{what} has been altered, or was not written by tf_ckpt_ext ({e!r})."
        ) from None


def _has_form(value: Any, form: Form) -> bool:
    if isinstance(form, Optional):
        return value is None or _has_form(value, form.form)
    if isinstance(form, list):
        return isinstance(value, list | tuple) and all(_has_form(item, form[0]) for item in value)
    if isinstance(form, tuple):
        is_row = isinstance(value, list | tuple) and len(value) == len(form)
        return is_row and all(map(_has_form, value, form))
    if not isinstance(form, dict):  # Python takes a boolean for an integer.
        return isinstance(value, form) and (form in (bool, object) or not isinstance(value, bool))
    return isinstance(value, dict) and _has_fields(value, form)


def _has_fields(value: dict, form: dict) -> bool:
    if str in form:
        return all(_has_form(item, form[str]) for item in value.values())
    return all(_has_form(value.get(name), form[name]) for name in form)
