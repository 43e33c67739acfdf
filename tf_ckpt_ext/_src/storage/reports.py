"""An evaluator's metrics, in small files beside their checkpoint.

Each report has a file of its own, so that no evaluator needs a lock. The file's name has the
checkpoint's digest, so it never counts for another checkpoint of the same name.
"""

from __future__ import annotations

import itertools
import re
import uuid
from collections.abc import Collection, Mapping
from typing import NamedTuple

from tf_ckpt_ext._src import errors
from tf_ckpt_ext._src.runtime import walk
from tf_ckpt_ext._src.storage import files, layout, records, staging
from tf_ckpt_ext._src.storage.layout import REPORT_INFIX
from tf_ckpt_ext._src.storage.view import DirectoryView

_RECORD = records.Kind({"metrics": {str: int | float}})
_MOST_BYTES = 1 << 20
_NAME = re.compile(rf".*{re.escape(REPORT_INFIX)}([^\W_]+)(?:_(\d+)_\w+)?\.json", re.DOTALL)


class _File(NamedTuple):
    order: int
    path: str


class Reports:
    """The reports in one look at a directory."""

    def __init__(self, view: DirectoryView) -> None:
        self._view = view
        self._names_by_owner = _names_by_owner(view)

    def has_any(self, prefix: str) -> bool:
        return any(map(_NAME.fullmatch, self._names_by_owner.get(_owner(prefix), ())))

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
        name = f"{_owner(prefix)}{REPORT_INFIX}{digest}_{order}_{uuid.uuid4().hex[:8]}.json"
        path = self._view.path(name)
        files.write(f"{path}.part", data)
        files.rename(f"{path}.part", path)
        files.sync(self._view.directory)
        staging.prune([f.path for f in earlier if (_read(f.path) or {}).keys() <= metrics.keys()])

    def _files(self, prefix: str, digest: str) -> list[_File]:
        reports = []
        for name in self._names_by_owner.get(_owner(prefix), ()):
            match = _NAME.fullmatch(name)
            if match and match[1] == digest:
                reports.append(_File(int(match[2] or 0), self._view.path(name)))
        return sorted(reports)


def _names_by_owner(view: DirectoryView) -> dict[str, list[str]]:
    """Returns the names of the reports' files, by those of their checkpoints."""
    names = [name for name in view.names if REPORT_INFIX in name]
    return walk.grouped(names, lambda name: name.rpartition(REPORT_INFIX)[0])


def _owner(prefix: str) -> str:
    """A checkpoint that is kept as NAME.best or NAME.spared keeps its reports."""
    return re.sub(rf"(\.({layout.BEST}|{layout.SPARED})\d*)+$", "", files.split(prefix)[1])


def _read(path: str) -> dict[str, float] | None:
    try:
        return _RECORD.decode(files.read_or_empty(path, 0, _MOST_BYTES), path)["metrics"]
    except records.FromLaterRelease:
        raise
    except errors.CheckpointError:
        return None


def orphans(view: DirectoryView, gone: Collection[str] = ()) -> list[str]:
    """The files of reports whose checkpoints are not there, or are among the prefixes `gone`."""
    gone_names = {files.split(path)[1] for path in gone}
    suspects = {}
    for owner, names in _names_by_owner(view).items():
        if owner in gone_names or f"{owner}.index" not in view.names:
            suspects[owner] = names
    if not suspects:
        return []
    for name in {*view.v2_files, *view.checkpoint_names} - gone_names:
        suspects.pop(_owner(name), None)
    return [view.path(name) for name in itertools.chain(*suspects.values())]
