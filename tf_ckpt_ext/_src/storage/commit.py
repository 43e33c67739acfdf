"""The crash-safe commit that every save and rollback goes through. See docs/guarantees.md."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence

import tensorflow as tf

from tf_ckpt_ext._src.runtime.interrupts import Action
from tf_ckpt_ext._src.storage import files, journal, layout, staging, state_file
from tf_ckpt_ext._src.storage.view import DirectoryView


@dataclasses.dataclass(frozen=True)
class Update:
    """What a save does to its directory besides adding a checkpoint."""

    state: state_file.StateFile | None  # None leaves the file as it is.
    prune: Sequence[str] = ()  # Paths of files.
    state_name: str = state_file.DEFAULT_NAME
    relative: bool = True
    on_commit: Sequence[Action] = ()  # Called once the update is bound to happen.
    # Called with the names of the new tensor files once it has, still under the lock.
    on_finish: Callable[[list[str]], None] = lambda names: None
    keep_overwritten_as: str | None = None  # A new name for the checkpoint that is overwritten.
    save_as: str | None = None  # Another name for the new checkpoint.
    side_files: Mapping[str, bytes] = dataclasses.field(default_factory=dict)  # By name.


@dataclasses.dataclass(frozen=True)
class Staged:
    """A checkpoint that has been written, and is about to take its place."""

    prefix: str
    staged_prefix: str  # Where it can be read until then.
    view: DirectoryView  # The directory without it.


class Transaction:
    """One save into a locked directory. A failure at any moment leaves the old or the new whole.

    Its user writes the checkpoint at `staged_prefix`, plans an `Update` and calls `commit`.
    """

    def __init__(self, prefix: str, folder: str) -> None:
        self._prefix = prefix
        self._folder = folder
        self.staged_prefix = files.join(folder, files.split(prefix)[1])
        self.is_sealed = False  # From then on, a failure leaves the rest to the next save.

    def staged(self, written: str | None) -> Staged:
        """Describes what has been written. A sharded V1 checkpoint is read by another prefix."""
        name = files.split(written or self.staged_prefix)[1]
        prefix = files.with_name(self._prefix, name)
        return Staged(prefix, files.join(self._folder, name), DirectoryView.around(prefix))

    def commit(self, staged: Staged, update: Update) -> str:
        """Puts the checkpoint in its place, and returns the prefix to read it by."""
        name = _stage_update(update, self._folder, files.split(staged.prefix)[1], staged.view)
        record = _seal(self._folder, name, update, staged.view)
        self.is_sealed = True
        for note in update.on_commit:
            note()

        staging.carry_out(self._folder, record)
        journal.discard(self._folder)
        inside = set(files.inside(update.prune, staged.view.directory))
        staging.prune([path for path in update.prune if path not in inside])
        update.on_finish(layout.members(name, sorted(record.moves)))
        return files.with_name(self._prefix, name)


@contextlib.contextmanager
def transaction(prefix: str) -> Iterator[Transaction]:
    """Locks the directory of `prefix`. What is not committed in the block is discarded."""
    with staging.writing_in(files.split(prefix)[0]) as folder:
        opened = Transaction(prefix, folder)
        try:
            yield opened
        except BaseException:
            if not opened.is_sealed:
                with contextlib.suppress(OSError, tf.errors.OpError):
                    journal.discard(folder)
            raise


def _stage_update(update: Update, folder: str, name: str, view: DirectoryView) -> str:
    """Puts the other files of an update beside the new checkpoint. Returns the latter's name."""
    if update.save_as:
        DirectoryView(folder).rename(name, update.save_as)
        return update.save_as
    if update.keep_overwritten_as:
        old_stem = layout.stem(name)
        new_stem = layout.stem(update.keep_overwritten_as)
        tensors = [files.split(path)[1] for path in view.paths(view.path(name))]
        for file in {*tensors, *view.names.intersection(files.listing(folder))}:
            copy = files.join(folder, new_stem + file.removeprefix(old_stem))
            files.link_or_copy(view.path(file), copy)
    for file, content in update.side_files.items():
        files.write(files.join(folder, file), content)
    return name


def roll_back(
    directory: str,
    plan: Callable[[], tuple[state_file.StateFile, Mapping[str, str], Sequence[str]]],
) -> None:
    """Replaces the state file and renames checkpoints, all at one stroke.

    Args:
        directory: The run's directory.
        plan: Returns the new state, a new name for each checkpoint that is to be set aside, and
            the files to delete. Runs under the lock.
    """
    with staging.writing_in(directory) as folder:
        state, new_names, prune = plan()
        record = journal.Journal(
            name=files.split(state.prefixes[-1])[1],
            moves=[],
            index_before=None,
            index_after=None,
            state_file=state_file.DEFAULT_NAME,
            state_before=journal.fingerprint(files.join(directory, state_file.DEFAULT_NAME)),
            state_after=state.text(directory),
            prune=[files.split(path)[1] for path in prune],
            set_aside=dict(new_names),
        )
        _write_durably(record, folder)
        staging.carry_out(folder, record)
        journal.discard(folder)


def _seal(folder: str, name: str, update: Update, view: DirectoryView) -> journal.Journal:
    """Syncs what was staged and marks it complete."""
    directory = files.split(folder)[0]
    staged = [n for n in files.listing(folder) if not files.is_directory(files.join(folder, n))]
    tensors = layout.members(name, staged)
    if not staged:
        raise tf.errors.NotFoundError(
            None,
            None,
            f"The save ops wrote no checkpoint in {folder}. They must write to the path that "
            "they are given, on a file system that this process shares.",
        )
    moves = sorted(staged, key=lambda n: (n in tensors, n.endswith(".index")))
    for file in moves:
        files.sync(files.join(folder, file))
    # The old save's shards are left over if it had another number of them.
    prune = [n for n in view.v2_files.get(name, ()) if n not in moves]
    record = journal.Journal(
        name=name,
        moves=moves,
        index_before=journal.fingerprint(files.join(directory, moves[-1])),
        index_after=journal.fingerprint(files.join(folder, moves[-1])),
        prune=prune,
        lacks_links=not files.can_link(files.join(folder, moves[-1])),
    )
    prune += [files.split(path)[1] for path in files.inside(update.prune, directory)]
    if update.state:
        via_staging = [*update.state.prefixes[:-1], files.join(folder, name)]
        staged_state = dataclasses.replace(update.state, prefixes=via_staging)
        record = dataclasses.replace(
            record,
            state_file=update.state_name,
            state_before=journal.fingerprint(files.join(directory, update.state_name)),
            state_staged=staged_state.text(directory) if record.index_before else "",
            state_after=update.state.text(directory, relative=update.relative),
            prune=[n for n in prune if n not in moves],
        )
    _write_durably(record, folder)
    return record


def _write_durably(record: journal.Journal, folder: str) -> None:
    record.write(folder)
    files.sync(folder)
    files.sync(files.split(folder)[0])
