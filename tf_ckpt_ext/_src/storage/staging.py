"""Staging folders: making one, carrying out its journal, and clearing up after dead writers."""

from __future__ import annotations

import contextlib
import os
import time
import uuid
from collections.abc import Iterator, Sequence

import tensorflow as tf
from absl import logging

from tf_ckpt_ext._src import errors
from tf_ckpt_ext._src.runtime import threads
from tf_ckpt_ext._src.storage import deletion, files, journal, layout, locks
from tf_ckpt_ext._src.storage.bundle import is_intact
from tf_ckpt_ext._src.storage.view import DirectoryView

_ABANDONED_AFTER_SECONDS = 3600
_left_by_this_process: set[str] = set()


@contextlib.contextmanager
def writing_in(directory: str) -> Iterator[str]:
    """Locks a directory, clears up after dead writers, and yields a new staging folder."""
    files.make_directory(directory)
    with errors.never_as_end_of_data(), locks.directory_lock(directory) as is_locked:
        # All are read first: one from a later release is an error that must touch nothing.
        view = DirectoryView(directory)
        for folder in view.staging_folders:
            record = view.journals.get(folder)
            is_abandoned = _is_abandoned(folder, is_locked)
            if record and _passes_checksums(directory, record):
                carry_out(folder, record)
            if is_abandoned:
                journal.discard(folder)
            elif record:  # Its writer may be alive on another host, and still need the files.
                journal.withdraw(folder)
        name = f"{layout.STAGING}{locks.host_id()}-{os.getpid()}-{uuid.uuid4().hex[:8]}"
        folder = files.join(directory, name)
        try:
            tf.io.gfile.makedirs(folder)
            yield folder
        except BaseException:
            _left_by_this_process.add(name)
            raise


def _is_abandoned(folder: str, is_locked: bool) -> bool:
    """On NFS and FUSE a lock covers one host, so it says nothing of another host's writer."""
    name = files.split(folder)[1]
    if name in _left_by_this_process:
        return True
    writer = layout.staging_writer(name)
    if writer and writer[0] == locks.host_id():
        if is_locked:
            return True
        try:
            if os.name == "posix":  # On Windows this call would stop the process.
                os.kill(writer[1], 0)
        except (OSError, OverflowError) as error:
            return isinstance(error, ProcessLookupError)
    try:
        paths = [files.join(folder, name) for name in files.listing(folder)] or [folder]
        last_write = max(map(files.modified, paths))
        # A bucket's folders have no time.
        is_dated = last_write > 0 or files.on_disk(folder) is not None
        return is_dated and time.time() - last_write > _ABANDONED_AFTER_SECONDS
    except tf.errors.NotFoundError:  # Its writer has just moved or deleted a file.
        return False


def _passes_checksums(directory: str, record: journal.Journal) -> bool:
    """A dead writer's checkpoint must be sound before it displaces an older one."""
    return not record.moves or is_intact(files.join(directory, record.name))


def carry_out(folder: str, record: journal.Journal) -> None:
    """Does what a journal says. Safe to repeat from any point."""
    directory = files.split(folder)[0]
    owns_state = record.owns_state(folder)
    if not record.is_placed(directory):
        _place_files(folder, record, owns_state)
    files.sync(directory)
    if owns_state:
        _set_state(folder, record, record.state_after)
    if record.set_aside:
        view = DirectoryView(directory)
        for name, new_name in record.set_aside.items():
            view.rename(name, new_name)
        files.sync(directory)
    if owns_state or record.state_file is None:
        prune([files.join(directory, name) for name in record.prune])


def _place_files(folder: str, record: journal.Journal, owns_state: bool) -> None:
    directory = files.split(folder)[0]
    staged = [name for name in record.moves if files.is_file(files.join(folder, name))]
    by_rename = record.moves_by_rename(directory)
    # TensorFlow's readers know no journal, and the prefix is about to be half old, half new.
    if owns_state and record.index_before is not None and staged == record.moves:
        _set_state(folder, record, record.state_staged)
        if by_rename:  # The staged copy will not stay whole either.
            _move_replaced(files.join(directory, record.name), folder)
            _set_state(folder, record, record.state_replaced(folder))
    for name in staged:
        source = files.join(folder, name)
        target = files.join(directory, name)
        if by_rename:
            files.rename(source, target)
        else:
            files.place(source, target, folder)


def _set_state(folder: str, record: journal.Journal, text: str) -> None:
    path = files.join(files.split(folder)[0], record.state_file or "")
    files.replace(path, text.encode(), folder)


def _move_replaced(prefix: str, folder: str) -> None:
    """Moves a checkpoint into staging, but for its index, which shows how far a commit has got."""
    tf.io.gfile.makedirs(files.join(folder, journal.REPLACED))
    for path in layout.paths(prefix):
        target = files.join(folder, journal.REPLACED, files.split(path)[1])
        if path.endswith(".index"):
            files.write(target, files.read_or_empty(path))
        else:
            files.rename(path, target)


def prune(paths: Sequence[str]) -> None:
    def delete(path: str) -> None:
        try:
            deletion.delete(path)
        except tf.errors.OpError as error:  # The new checkpoint is safe, so the save stands.
            logging.warning("Could not delete the old checkpoint file %s: %s", path, error)

    threads.each(delete, paths, threads.cores())
