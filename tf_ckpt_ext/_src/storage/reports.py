"""An evaluator's metrics, in small files beside their checkpoint.

Each report has a file of its own, so that no evaluator needs a lock. The file's name has the
checkpoint's digest, so it never counts for another checkpoint of the same name.
"""

from __future__ import annotations

import collections
import re
import uuid
from collections.abc import Collection, Mapping
from typing import NamedTuple

from tf_ckpt_ext._src import errors
from tf_ckpt_ext._src.storage import files, layout, records, staging
from tf_ckpt_ext._src.storage.view import DirectoryView

_RECORD = records.Kind({"metrics": {str: int | float}})
_MOST_BYTES = 1 << 20
_NAME = re.compile(r"(.*)\.tf-ckpt-report-([^\W_]+)(?:_(\d+)_\w+)?\.json", re.DOTALL)


class _File(NamedTuple):
    order: int
    digest: str
    path: str


class Reports:
    """The reports in one look at a directory."""

    def __init__(self, view: DirectoryView) -> None:
        self._view = view
        self._by_owner: dict[str, list[_File]] = collections.defaultdict(list)
        for match in filter(None, map(_NAME.fullmatch, view.names)):
            file = _File(int(match[3] or 0), match[2], view.path(match[0]))
            self._by_owner[match[1]].append(file)

    def has_any(self, prefix: str) -> bool:
        return _owner(prefix) in self._by_owner

    def read(self, prefix: str, digest: str) -> list[dict[str, float] | None]:
        """Returns a checkpoint's reports, oldest first, with None for one that cannot be read."""
        return [_read(file.path) for file in self._files(prefix, digest)]

    def add(self, prefix: str, digest: str, metrics: Mapping[str, float]) -> None:
        """Writes a report, and deletes those that it makes obsolete."""
        data = _RECORD.encode(metrics=metrics).encode()
        if len(data) > _MOST_BYTES:
            raise ValueError(
                f"The metrics take {len(data):,} bytes, against at most {_MOST_BYTES:,}."
            )
        earlier = self._files(prefix, digest)
        order = max((file.order for file in earlier), default=0) + 1
        name = f"{_owner(prefix)}.tf-ckpt-report-{digest}_{order}_{uuid.uuid4().hex[:8]}.json"
        path = self._view.path(name)
        files.write(f"{path}.part", data)
        files.rename(f"{path}.part", path)
        files.sync(self._view.directory)
        staging.prune([f.path for f in earlier if (_read(f.path) or {}).keys() <= metrics.keys()])

    def _files(self, prefix: str, digest: str) -> list[_File]:
        return sorted(f for f in self._by_owner.get(_owner(prefix), ()) if f.digest == digest)


def _owner(prefix: str) -> str:
    """A checkpoint that is kept as NAME.best or NAME.spared keeps its reports."""
    return re.sub(rf"(\.({layout.BEST}|{layout.SPARED})\d*)+$", "", files.split(prefix)[1])


def _read(path: str) -> dict[str, float] | None:
    try:
        return _RECORD.decode(files.read(path, 0, _MOST_BYTES) or b"", path)["metrics"]
    except records.FromLaterRelease:
        raise
    except errors.CheckpointError:
        return None


def orphans(view: DirectoryView, gone: Collection[str] = ()) -> list[str]:
    """The files of reports whose checkpoints are not there, or are among the prefixes `gone`."""
    found = [match for name in view.names if (match := layout.REPORT.fullmatch(name))]
    if not found:
        return []
    names = {*view.v2_files, *view.checkpoint_names} - {files.split(path)[1] for path in gone}
    owners = set(map(_owner, names))
    return [view.path(match[0]) for match in found if match[1] not in owners]
