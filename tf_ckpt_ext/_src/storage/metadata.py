"""What we add to a checkpoint: small versioned JSON strings, under keys that stock ignores."""

from __future__ import annotations

import json
from typing import Any

from tf_ckpt_ext import errors
from tf_ckpt_ext._src.storage.bundle import Bundle

PREFIX = "_TF_CKPT_EXT/"
METRICS = PREFIX + "metrics"
_VERSION = 1


def encode(**fields: Any) -> str:
    return json.dumps({"version": _VERSION, **fields}, sort_keys=True)


def decode(data: bytes | str, what: str) -> dict[str, Any]:
    try:
        fields = json.loads(data)
        version = fields.pop("version")
    except (ValueError, LookupError, TypeError, AttributeError):
        raise errors.CheckpointError(f"{what} was not written by tf_ckpt_ext.") from None
    if version != _VERSION:
        raise errors.CheckpointError(
            f"{what} has format version {version}, and this release reads version {_VERSION}. "
            "Upgrade tf_ckpt_ext."
        )
    return fields


def read(bundle: Bundle, key: str) -> dict[str, Any] | None:
    data = bundle.text(key)
    return decode(data, f"{key} in {bundle.prefix}") if data else None


def metrics(bundle: Bundle) -> dict[str, float]:
    return (read(bundle, METRICS) or {}).get("metrics", {})
