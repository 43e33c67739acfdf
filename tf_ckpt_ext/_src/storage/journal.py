"""The record that marks a staging folder complete, and says how to finish its commit.

From the moment it is on disk the new checkpoint counts: readers see it through this module, and
if its writer dies the next one finishes the work.
"""

from __future__ import annotations

import dataclasses
import hashlib
import json

from tf_ckpt_ext._src.storage import files

STAGING = "tf-ckpt-staging-"
_FILE = "tf-ckpt-commit.json"
_VERSION = 1


@dataclasses.dataclass(frozen=True)
class Journal:
    """All names are of files in the checkpoint's directory."""

    name: str
    moves: list[str]  # In order. The last, the index, makes the checkpoint visible.
    index_before: str | None  # Fingerprints show if another program has written here since.
    index_after: str | None
    state_file: str | None = None
    state_before: str | None = None
    state_staged: str = ""
    state_after: str = ""
    prune: list[str] = dataclasses.field(default_factory=list)

    def write(self, staging: str) -> None:
        record = {"version": _VERSION, **dataclasses.asdict(self)}
        files.write(files.join(staging, _FILE), json.dumps(record).encode())

    def is_placed(self, directory: str) -> bool:
        return fingerprint(files.join(directory, self.moves[-1])) != self.index_before

    def owns_state(self, directory: str) -> bool:
        """Whether the state file is still this commit's to write."""
        if self.state_file is None:
            return False
        ours = (_digest(text.encode()) for text in (self.state_staged, self.state_after))
        return fingerprint(files.join(directory, self.state_file)) in (self.state_before, *ours)


def fingerprint(path: str) -> str | None:
    data = files.read(path)
    return None if data is None else _digest(data)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def staging_folders(directory: str) -> list[str]:
    return [files.join(directory, n) for n in files.listing(directory) if n.startswith(STAGING)]


def read(staging: str) -> Journal | None:
    """The folder's journal, unless it is incomplete or has been overtaken."""
    try:
        record = json.loads(files.read(files.join(staging, _FILE)) or b"")
        if record.pop("version") != _VERSION:
            return None
        found = Journal(**record)
        names = [*found.moves, *found.prune, found.name, found.state_file or ""]
        if any(files.split(name)[0] or name == ".." for name in names):
            return None
        current = fingerprint(files.join(files.split(staging)[0], found.moves[-1]))
    except (ValueError, TypeError, LookupError, AttributeError):  # Cut short by a kill.
        return None
    return found if current in (found.index_before, found.index_after) else None


def discard(staging: str) -> None:
    files.remove(files.join(staging, _FILE))  # First, so that a part is never taken for the whole.
    files.remove_tree(staging)


def unfinished(directory: str) -> dict[str, Journal]:
    """The commits in a directory that count but are not finished, by staging folder."""
    found = {staging: read(staging) for staging in staging_folders(directory)}
    return {staging: journal for staging, journal in found.items() if journal}


def source(prefix: str) -> str:
    """Where a checkpoint's files are whole: at its prefix, or still in staging."""
    directory, name = files.split(prefix)
    for staging, journal in unfinished(directory).items():
        if journal.name == name and not journal.is_placed(directory):
            return files.join(staging, name)
    return prefix
