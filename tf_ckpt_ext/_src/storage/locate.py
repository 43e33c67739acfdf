"""From what a user passes to a checkpoint that can be read, while writers may be at work."""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import tensorflow as tf
from absl import logging

from tf_ckpt_ext import errors
from tf_ckpt_ext._src.runtime import background, garbage, text
from tf_ckpt_ext._src.storage import diagnosis, files, journal, layout, locks, state_file
from tf_ckpt_ext._src.storage.bundle import Bundle

_Result = TypeVar("_Result")
_UNUSABLE = (errors.CorruptCheckpointError, errors.CheckpointNotFoundError)
_ATTEMPTS = 8
_SHARDS = r"-[\d?]{5}-of-\d{5}"


class Catalog(NamedTuple):
    """A directory's checkpoints, oldest first."""

    listed: list[str]  # By the state file.
    scanned: list[str]  # Found only by their files.
    doomed: list[str]  # To be pruned by a commit that is not finished.
    is_whole: bool  # Whether there is a state file, and it was not cut short.


def catalog(directory: str, state_name: str = state_file.DEFAULT_NAME) -> Catalog:
    state = state_file.read(directory, state_name)
    listed = list(state.prefixes) if state else []
    names, doomed = set(layout.scan(directory)), set()
    for commit in journal.unfinished(directory).values():
        doomed |= {layout.v2_prefix(name) or name for name in commit.prune} - {commit.name}
        names = (names | {commit.name}) - commit.set_aside.keys()
    shards = [path for prefix in listed for path in layout.v1_files(prefix)]
    known = {files.split(path)[1] for path in files.inside(shards, directory)}
    unlisted = [name for name in names if layout.v1_files(name)[0] not in known]
    unlisted.sort(key=lambda name: (layout.series(name)[1] or 0, name))
    return Catalog(
        listed,
        [files.join(directory, name) for name in unlisted if name not in doomed],
        [files.join(directory, name) for name in unlisted if name in doomed],
        bool(state and state.is_whole),
    )


def candidates(directory: str, state_name: str, series: str | None = None) -> list[str]:
    """The checkpoints to resume from, best first."""
    listed, scanned, doomed, is_whole = catalog(directory, state_name)
    if listed and series is None:
        series = _series(listed[-1])
    scanned += [prefix for prefix in doomed if listed and layout.exists(prefix)]
    if series is not None:
        scanned = [prefix for prefix in scanned if _series(prefix) == series]
    elif len(set(map(_series, scanned))) > 1:
        raise errors.CheckpointError(
            f"{directory} holds several checkpoints and no state file that says which is the "
            f"latest. Pass one of: {text.some(scanned, 20)}."
        )._with_tf_types(ValueError)
    if not listed:
        return scanned[::-1]
    latest, *older = listed[::-1]
    if not is_whole:  # The file was cut short, so it lacks the newer of the older checkpoints.
        older, scanned = [], older[::-1] + scanned
    # A step beyond the latest's is from a branch that the run has left.
    beyond = [prefix for prefix in scanned[::-1] if _step(prefix) > _step(latest)]
    before = sorted(
        (p for p in scanned[::-1] if _step(p) <= _step(latest)), key=_step, reverse=True
    )
    return [latest, *older, *before, *beyond]


def _step(prefix: str) -> int:
    return layout.series(files.split(prefix)[1])[1] or 0


def _series(prefix: str) -> str:
    return layout.series(files.split(prefix)[1])[0]


def latest_checkpoint(
    checkpoint_dir: files.Path, latest_filename: files.Path | None = None
) -> str | None:
    """Finds the newest checkpoint in a directory whose files are all there.

    Copes with a moved or copied directory and with a missing or damaged state file. A checkpoint
    with missing or short files is passed over with a warning. Checksums are left to the restore.

    >>> _ = tce.Checkpoint(v=tf.Variable(1.0)).save("runs/latest/ckpt")
    >>> tce.latest_checkpoint("runs/latest")
    'runs/latest/ckpt-1'

    Args:
        checkpoint_dir: The directory, or that of a SavedModel.
        latest_filename: The name of its state file, if that is not "checkpoint".

    Returns:
        Its prefix, or None if there is no checkpoint at all.

    Raises:
        CorruptCheckpointError: There are checkpoints, and none is usable.
        CheckpointError: There are several series, and no state file to choose among them.
    """
    directory = _saved_model_variables(os.fsdecode(checkpoint_dir))
    state_name = os.fsdecode(latest_filename or state_file.DEFAULT_NAME)
    return newest(directory, lambda bundle: bundle.prefix, state_name)[0]


def newest(
    directory: str,
    use: Callable[[Bundle], _Result],
    state_name: str = state_file.DEFAULT_NAME,
    series: str | None = None,
) -> tuple[_Result | None, list[str]]:
    """Applies `use` to the newest undamaged checkpoint. Also returns those passed over."""

    def attempt(settled: bool) -> tuple[_Result | None, list[str]]:
        damage: dict[str, Exception] = {}
        for prefix in candidates(directory, state_name, series):
            try:
                result = _use(prefix, use)
            except _UNUSABLE as error:
                if not settled:
                    raise
                damage[prefix] = error
                continue
            for bad, cause in damage.items():
                logging.warning("Passing over %s for %s. %s", bad, prefix, cause)
            return result, list(damage)
        if damage:
            raise errors.CorruptCheckpointError(
                "\n".join([f"No checkpoint in {directory} is usable.", *map(str, damage.values())])
                + "\nCopy the files again. To start afresh, empty the directory or use another."
            )
        return None, []

    return _retry_during_write(directory, attempt)


def read(path: files.Path, use: Callable[[Bundle], _Result]) -> _Result:
    """Applies `use` to the checkpoint that `path` stands for, again if a writer interfered."""
    path = os.fsdecode(path)
    prefix = None

    def attempt(settled: bool) -> _Result:
        nonlocal prefix
        prefix = None
        prefix = resolve(path)
        return _use(prefix, use)

    try:
        return _retry_during_write(
            path if files.is_directory(path) else files.split(path)[0], attempt
        )
    except _UNUSABLE as error:
        if prefix is None:
            raise
        raise type(error)(f"{error} {_way_out(prefix, error)}".rstrip()) from None


def read_each(
    prefixes: Sequence[str], use: Callable[[Bundle], _Result]
) -> Iterator[_Result | Exception]:
    """Applies `use` to each checkpoint, and lists a directory only once. Yields errors too."""
    directories = {files.split(prefix)[0] for prefix in prefixes}
    commits = {directory: journal.unfinished(directory) for directory in directories}
    for prefix in prefixes:
        try:
            result: _Result | Exception
            result = _use(prefix, use, commits[files.split(prefix)[0]])
        except (errors.CheckpointError, tf.errors.OpError) as error:
            result = error
        yield result


@garbage.paused()
def _use(
    prefix: str,
    use: Callable[[Bundle], _Result],
    commits: dict[str, journal.Journal] | None = None,
) -> _Result:
    bundle = Bundle(prefix, commits)
    result = use(bundle)
    bundle.require_unchanged()
    return result


def _retry_during_write(directory: str, attempt: Callable[[bool], _Result]) -> _Result:
    """Readers take no lock, so that they hold up no training, until something looks damaged.

    `attempt` is told whether what it sees is settled, and not the passing work of a writer.
    """
    background.wait_for_all()
    try:
        return attempt(False)
    except _UNUSABLE as error:
        seen = error.args
    # Even with the lock, a writer on another host may be at work: try until nothing changes.
    with locks.directory_lock(directory, shared=True):
        for number in range(_ATTEMPTS):
            try:
                return attempt(False)
            except _UNUSABLE as error:
                if error.args == seen and not isinstance(error, diagnosis.ChangedWhileRead):
                    break
                seen = error.args
            time.sleep(0.01 * number)
        return attempt(True)


def _way_out(prefix: str, error: Exception) -> str:
    found = catalog(files.split(prefix)[0])
    others = [other for other in reversed(found.scanned + found.listed) if other != prefix]
    if isinstance(error, errors.CheckpointNotFoundError):
        return f"The directory holds {text.some(others, 5)}." if others else ""
    shared = [path for path in layout.paths(prefix) if files.has_other_links(path)]
    for other in others:
        with contextlib.suppress(errors.CheckpointError, tf.errors.OpError):
            bundle = Bundle(other)
            if shared:  # An incremental save may have passed the damage on.
                bundle.require_intact()
            return f"Copy the file again, or resume from {other}, whose files are complete."
    return "Copy the file again from its source."


def _saved_model_variables(directory: str) -> str:
    names = files.listing(directory)
    is_model = {"saved_model.pb", "saved_model.pbtxt"} & set(names) or (
        "variables" in names and not layout.scan(directory)
    )
    if is_model and state_file.DEFAULT_NAME not in names:
        return files.join(directory, "variables")
    return directory


def as_directory(path: str) -> tuple[str, str] | None:
    """If `path` stands for a directory's checkpoints: the directory, and its state file's name."""
    directory, name = files.split(path)
    if files.size(path + ".index") is not None:
        return None
    if files.is_directory(path):
        return _saved_model_variables(path), state_file.DEFAULT_NAME
    if name in ("saved_model.pb", "saved_model.pbtxt"):
        return _saved_model_variables(directory), state_file.DEFAULT_NAME
    if state_file.is_state_file(path) or (
        name == state_file.DEFAULT_NAME and files.size(path) == 0
    ):
        return directory, name
    return None


def resolve(path: str) -> str:
    """The prefix for a prefix, any file of a checkpoint, a state file or a directory."""
    if journal.source(path) != path:
        return path
    if folder := as_directory(path):
        prefix = latest_checkpoint(*folder)
        if prefix is None:
            message = f"There is no checkpoint in {folder[0]}."
            raise errors.CheckpointNotFoundError(message)._with_tf_types(
                tf.errors.NotFoundError, ValueError
            )
        return prefix
    if files.size(path + ".index") is not None:
        return path
    if path.endswith(".meta"):
        directory, name = files.split(path.removesuffix(".meta"))
        sharded = [n for n in layout.scan(directory) if n.startswith(f"{name}-") and "-of-" in n]
        alone = not layout.paths(files.join(directory, name)) and len(sharded) == 1
        return files.join(directory, sharded[0] if alone else name)
    if any_shards := re.fullmatch(r"(.*)-\?{5}-of-\?{5}", path, re.DOTALL):
        directory, name = files.split(any_shards[1])
        sharded = [n for n in layout.scan(directory) if re.fullmatch(_SHARDS, n.removeprefix(name))]
        return files.join(directory, sharded[0]) if len(sharded) == 1 else path
    prefix = layout.v2_prefix(path)
    return path if prefix is None else prefix
