"""An evaluator's metrics, each in a small file beside its checkpoint.

The file's name has the checkpoint's digest, so it never counts for another of the same name.
"""

from __future__ import annotations

import re
import uuid
from collections.abc import Collection, Mapping

from tf_ckpt_ext._src import errors
from tf_ckpt_ext._src.storage import files, layout, records
from tf_ckpt_ext._src.storage.view import DirectoryView

_RECORD = records.Kind({"metrics": {str: int | float}})
_MOST_BYTES = 1 << 20


def path_of(prefix: str, digest: str) -> str:
    """A checkpoint that is kept as NAME.best keeps its report."""
    directory, name = files.split(prefix)
    return files.join(directory, f"{_owner(name)}.tf-ckpt-report-{digest}.json")


def _owner(name: str) -> str:
    return re.sub(rf"(\.{layout.BEST}\d*)+$", "", name)


def read(path: str) -> dict[str, float] | None:
    """None if there is none. So it is for a damaged one, whose checkpoint is evaluated again."""
    try:
        return _RECORD.decode(files.read(path, 0, _MOST_BYTES) or b"", path)["metrics"]
    except records.FromLaterRelease:
        raise
    except errors.CheckpointError:
        return None


def write(path: str, metrics: Mapping[str, float]) -> None:
    """It takes no lock, which would make the trainer wait."""
    data = _RECORD.encode(metrics=metrics).encode()
    if len(data) > _MOST_BYTES:
        raise ValueError(f"The metrics take {len(data):,} bytes, against at most {_MOST_BYTES:,}.")
    scratch = f"{path}.{uuid.uuid4().hex[:8]}"
    files.write(scratch, data)
    files.rename(scratch, path)
    files.sync(files.split(path)[0])


def orphans(view: DirectoryView, gone: Collection[str] = ()) -> list[str]:
    """The files of reports whose checkpoints are not there, or are among the prefixes `gone`."""
    found = [match for name in view.names if (match := layout.REPORT.fullmatch(name))]
    if not found:
        return []
    names = {*view.v2_files, *view.checkpoint_names} - {files.split(path)[1] for path in gone}
    owners = set(map(_owner, names))
    return [view.path(match[0]) for match in found if match[1] not in owners]
