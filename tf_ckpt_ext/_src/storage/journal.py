"""The record that marks a staging folder complete, and says how to finish its commit.

From the moment it is on disk the new checkpoint counts: readers see it through this module, and
if its writer dies the next one finishes the work. It is trusted only as far as its files are whole.
"""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Sequence

from absl import logging

from tf_ckpt_ext._src import errors
from tf_ckpt_ext._src.storage import deletion, files, index, layout, records

FILE = "tf-ckpt-commit.json"
MAX_BYTES = 64 << 20
REPLACED = "replaced"  # The part of a staging folder that takes an overwritten checkpoint.
_RECORD = records.Kind(
    {
        **dict.fromkeys(["name", "state_staged", "state_after"], str),
        **dict.fromkeys(["index_before", "index_after", "state_before", "state_file"], str | None),
        **dict.fromkeys(["moves", "prune"], [str]),
        "set_aside": records.Optional({str: str}),
        "lacks_links": records.Optional(bool),
    },
    version=2,
)


@dataclasses.dataclass(frozen=True)
class Journal:
    """A save, or a rollback. All names are of files or checkpoints in one directory."""

    name: str
    moves: list[str]  # In order. The last, the index, makes the checkpoint visible.
    index_before: str | None  # Fingerprints show if another program has written here since.
    index_after: str | None
    state_file: str | None = None
    state_before: str | None = None
    state_staged: str = ""
    state_after: str = ""
    prune: list[str] = dataclasses.field(default_factory=list)
    set_aside: dict[str, str] = dataclasses.field(default_factory=dict)  # A rollback's renames.
    lacks_links: bool = False  # Whether the file system has refused a hard link.

    def write(self, staging: str) -> None:
        record = _RECORD.encode(**dataclasses.asdict(self))
        files.write(files.join(staging, FILE), record.encode())

    def is_placed(self, directory: str) -> bool:
        if not self.moves:
            return True
        current = fingerprint(files.join(directory, self.moves[-1]))
        return current != self.index_before and self._is_complete_in([directory])

    def owns_state(self, staging: str) -> bool:
        """Returns whether the state file is still this commit's to write."""
        if self.state_file is None:
            return False
        texts = self.state_staged, self.state_replaced(staging), self.state_after
        current = fingerprint(files.join(files.split(staging)[0], self.state_file))
        return current in (self.state_before, *(_digest(text.encode()) for text in texts))

    def state_replaced(self, staging: str) -> str:
        """The state file that points to the overwritten checkpoint, once that has been moved."""
        name = files.split(staging)[1]
        return self.state_staged.replace(name, f"{name}/{REPLACED}")

    def moves_by_rename(self, directory: str) -> bool:
        """Returns whether the files leave staging, since to keep them there would take a copy."""
        lacks_links = self.lacks_links or files.on_disk(directory) is None
        return lacks_links and self.moves[-1].endswith(".index")

    def can_be_finished(self, staging: str) -> bool:
        """Returns whether this interrupted commit may still be completed.

        It may not if another program has since written the same checkpoint, or if a staged file is
        missing or short.
        """
        directory = files.split(staging)[0]
        if not self.moves:
            return self.owns_state(staging)
        current = fingerprint(files.join(directory, self.moves[-1]))
        if current not in (self.index_before, self.index_after):
            return False
        folders = [staging]
        if self.moves_by_rename(directory):
            folders.append(directory)
        return self.is_placed(directory) or self._is_complete_in(folders)

    def _is_complete_in(self, folders: Sequence[str]) -> bool:
        """Returns whether each file is in one of `folders`, and as long as the index needs."""
        paths = {}
        for name in self.moves:
            options = (files.join(folder, name) for folder in folders)
            path = next((option for option in options if files.is_file(option)), None)
            if path is None:
                return False
            paths[name] = path
        last = paths[self.moves[-1]]
        if fingerprint(last) != self.index_after:
            return False
        if not last.endswith(".index"):
            return True
        try:
            parsed = index.parse(files.read_or_empty(last))
        except index.Malformed:
            return False
        for shard, needed in parsed.shard_sizes().items():
            name = layout.data_file(self.name, shard, parsed.shards)
            if files.size_or_zero(paths.get(name, "")) < needed:
                return False
        return True

    def stays_in_its_directory(self) -> bool:
        names = [self.name, *self.moves, *self.prune, *self.set_aside, *self.set_aside.values()]
        if self.state_file is not None:
            names.append(self.state_file)
        return not any(files.split(name)[0] or name == ".." or "\0" in name for name in names)


def fingerprint(path: str) -> str | None:
    if path.endswith(".index") or not layout.is_table(path):  # A V1 file may have any size.
        size = files.size_or_zero(path)
        if size > (index.MAX_BYTES if path.endswith(".index") else MAX_BYTES):
            return f"{size} bytes"
    data = files.read(path)
    if data is None:
        return None
    return _digest(data)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def read(staging: str) -> Journal | None:
    """Returns the folder's journal, if it counts."""
    path = files.join(staging, FILE)
    if files.size_or_zero(path) > MAX_BYTES:
        logging.warning("Ignoring %s, which is damaged: it has over %d bytes.", path, MAX_BYTES)
        return None
    try:
        fields = _RECORD.decode(files.read_or_empty(path), path)
        set_aside = fields.pop("set_aside", None)
        journal = Journal(**fields, set_aside=set_aside or {})
    except records.FromLaterRelease:
        raise
    except (errors.CheckpointError, TypeError):  # It was cut short or edited.
        return None
    is_save = bool(journal.moves) and not set_aside
    is_rollback = not journal.moves and set_aside is not None
    is_sound = (is_save or is_rollback) and journal.stays_in_its_directory()
    if is_sound and journal.can_be_finished(staging):
        return journal
    return None


def withdraw(staging: str) -> None:
    deletion.delete(files.join(staging, FILE))


def discard(staging: str) -> None:
    withdraw(staging)  # First, so that a part is never taken for the whole.
    deletion.delete(staging)
