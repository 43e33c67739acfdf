"""The crash-safe commit that every save goes through. docs/guarantees.md gives the order."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import os
import platform
import time
import uuid
from collections.abc import Callable, Iterator, Sequence

import tensorflow as tf
from absl import logging

from tf_ckpt_ext._src.storage import files, journal, layout, state_file, threads

_HOST = hashlib.sha256(platform.node().encode()).hexdigest()[:8]
_ABANDONED_AFTER_SECONDS = 3600


@dataclasses.dataclass(frozen=True)
class Update:
    """What a save does to its directory besides adding a checkpoint."""

    state: state_file.State
    prune: Sequence[str] = ()  # Paths of files.
    state_name: str = state_file.DEFAULT_NAME
    relative: bool = True
    on_commit: Callable[[], None] = lambda: None  # Called once the update is bound to happen.


def commit(
    prefix: str,
    write: Callable[[str], str | None],
    update: Callable[[str], Update] | None = None,
) -> str:
    """Saves a checkpoint so that a failure at any moment leaves the old or the new one whole.

    Args:
        prefix: Where the checkpoint goes.
        write: Writes all its files at the prefix that it is given. Returns the prefix to read
            them by, if that is another one (a sharded V1 checkpoint).
        update: Given the final prefix, plans the state file and the pruning. Runs under the lock.

    Returns:
        The prefix to read the checkpoint by.
    """
    directory, name = files.split(prefix)
    with writing_in(directory) as staging:
        try:
            staged = files.join(staging, name)
            written = files.split(write(staged) or staged)[1]
            prefix = prefix.removesuffix(name) + written
            planned = update(prefix) if update else None
            record = _seal(staging, written, planned)
        except BaseException:
            with contextlib.suppress(OSError, tf.errors.OpError):
                journal.discard(staging)
            raise
        # From here on, a failure leaves the folder for the next save to finish.
        if planned:
            planned.on_commit()
        _finish(staging, record)
        _prune(
            [path for path in planned.prune if not files.is_inside(path, directory)]
            if planned
            else []
        )
    return prefix


@contextlib.contextmanager
def writing_in(directory: str) -> Iterator[str]:
    """Locks a directory, clears up after dead writers, and yields a new staging folder."""
    files.make_directory(directory)
    with files.lock(directory) as exclusive:
        for staging in journal.staging_folders(directory):
            if record := journal.read(staging):
                _finish(staging, record)
            elif exclusive or _is_abandoned(staging):
                journal.discard(staging)
        name = f"{journal.STAGING}{_HOST}-{os.getpid()}-{uuid.uuid4().hex[:8]}"
        tf.io.gfile.makedirs(files.join(directory, name))
        yield files.join(directory, name)


def _is_abandoned(staging: str) -> bool:
    """Without a lock, a staging folder may be another process's save in progress."""
    host, _, rest = files.split(staging)[1].removeprefix(journal.STAGING).partition("-")
    pid = rest.partition("-")[0]
    if host == _HOST and pid.isdigit():
        if int(pid) == os.getpid():
            return True
        try:
            if os.name == "posix":  # On Windows this call would stop the process.
                os.kill(int(pid), 0)
        except OSError as error:
            return isinstance(error, ProcessLookupError)
    paths = [files.join(staging, name) for name in files.listing(staging)] or [staging]
    return time.time() - max(map(files.modified, paths)) > _ABANDONED_AFTER_SECONDS


def _seal(staging: str, name: str, update: Update | None) -> journal.Journal:
    """Syncs what was staged and marks it complete."""
    directory = files.split(staging)[0]
    staged = [n for n in files.listing(staging) if not files.is_directory(files.join(staging, n))]
    tensors = layout.members(name, staged)
    if not staged:
        raise tf.errors.NotFoundError(
            None,
            None,
            f"The save ops wrote no checkpoint in {staging}. They must write to the path that "
            "they are given, on a file system that this process shares.",
        )
    moves = sorted(staged, key=lambda n: (n in tensors, n.endswith(".index")))
    for file in moves:
        files.sync(files.join(staging, file))
    # The old save's shards are left over if it had another number of them.
    prune = [n for n in files.listing(directory) if layout.v2_prefix(n) == name and n not in moves]
    record = journal.Journal(
        name=name,
        moves=moves,
        index_before=journal.fingerprint(files.join(directory, moves[-1])),
        index_after=journal.fingerprint(files.join(staging, moves[-1])),
        prune=prune,
    )
    if update:
        via_staging = [*update.state.prefixes[:-1], files.join(staging, name)]
        prune += [files.split(path)[1] for path in update.prune if files.is_inside(path, directory)]
        record = dataclasses.replace(
            record,
            state_file=update.state_name,
            state_before=journal.fingerprint(files.join(directory, update.state_name)),
            state_staged=dataclasses.replace(update.state, prefixes=via_staging).text(directory),
            state_after=update.state.text(directory, relative=update.relative),
            prune=[n for n in prune if n not in moves],
        )
    record.write(staging)
    files.sync(staging)
    files.sync(directory)
    return record


def _finish(staging: str, record: journal.Journal) -> None:
    """Carries out a journal. Safe to repeat from any point."""
    directory = files.split(staging)[0]
    scratch = files.join(staging, "tf-ckpt-scratch")
    state_path = files.join(directory, record.state_file or "")
    keeps_state = record.owns_state(directory)
    if not record.is_placed(directory):
        if keeps_state and record.index_before is not None:
            # Stock readers know no journal, and the prefix is about to be half old, half new.
            files.replace(state_path, record.state_staged.encode(), scratch)
        for name in record.moves:
            files.place(files.join(staging, name), files.join(directory, name), scratch)
    files.sync(directory)
    if keeps_state:
        files.replace(state_path, record.state_after.encode(), scratch)
    if keeps_state or record.state_file is None:
        _prune([files.join(directory, name) for name in record.prune])
    journal.discard(staging)


def _prune(paths: Sequence[str]) -> None:
    def remove(path: str) -> None:
        try:
            files.remove(path)
        except tf.errors.OpError as error:  # The new checkpoint is safe, so the save stands.
            logging.warning("Could not delete the old checkpoint file %s: %s", path, error)

    threads.each(remove, paths, threads.cores())
