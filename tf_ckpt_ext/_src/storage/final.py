"""The model that a finished run returned, where that differs from its last checkpoint."""

from __future__ import annotations

from tf_ckpt_ext._src.storage import files, layout, records
from tf_ckpt_ext._src.storage.bundle import Bundle

_KEY = records.PREFIX + "final"
_RECORD = records.Kind({"after": str})


def prefix_beside(last: str) -> str:
    return files.join(files.split(last)[0], f"{layout.parse(last).series}.{layout.FINAL}")


def records_after(last: Bundle) -> dict[str, str]:
    """Ties it to the last checkpoint, so that it stops counting once the run goes on or back."""
    return {_KEY: _RECORD.encode(after=last.digest)}


def or_last(last: Bundle) -> Bundle:
    prefix = prefix_beside(last.prefix)
    if not layout.paths(prefix):
        return last
    final = Bundle(prefix)
    return final if final.record(_KEY, _RECORD) == {"after": last.digest} else last
