"""From what a user passes to a checkpoint that can be read, while writers may be at work."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Generic, TypeVar

import tensorflow as tf
from absl import logging

from tf_ckpt_ext._src import errors
from tf_ckpt_ext._src.runtime import background, garbage, text
from tf_ckpt_ext._src.storage import diagnosis, files, layout, locks, state_file
from tf_ckpt_ext._src.storage.bundle import Bundle
from tf_ckpt_ext._src.storage.view import DirectoryView

_Result = TypeVar("_Result")
_UNUSABLE = (errors.CorruptCheckpointError, errors.CheckpointNotFoundError)
_ATTEMPTS = 8
_SAVED_MODEL = ("saved_model.pb", "saved_model.pbtxt")


@dataclasses.dataclass(frozen=True)
class Newest(Generic[_Result]):
    """What came of looking for a directory's newest undamaged checkpoint."""

    view: DirectoryView
    prefix: str | None = None  # None if there is no checkpoint at all.
    result: _Result | None = None
    passed_over: Sequence[str] = ()


def candidates(view: DirectoryView, series: str | None = None) -> list[str]:
    """Returns the checkpoints to resume from, best first.

    Those of another series only if it has none.
    """
    listed, scanned, doomed = view.catalog
    scanned = [*scanned, *(prefix for prefix in doomed if listed and layout.exists(prefix))]
    if series is not None:
        own = _in_order(view, _in_series(listed, series), _in_series(scanned, series))
        if own or not listed:
            return own
    if listed:
        related = _in_series(scanned, layout.parse(listed[-1]).series)
        if related or any(map(view.paths, listed[::-1])):  # Else the state file has a wrong name.
            return _in_order(view, listed, related)
    if len({layout.parse(prefix).series for prefix in scanned}) > 1:
        raise errors.CheckpointError(
            f"{view.directory} holds several checkpoints and no state file that says which is the "
            f"latest. Pass one of: {text.some(scanned, 20)}."
        )._with_tf_types(ValueError)
    return _in_order(view, listed, scanned)


def _in_series(prefixes: Sequence[str], series: str) -> list[str]:
    return [prefix for prefix in prefixes if layout.parse(prefix).series == series]


def _in_order(view: DirectoryView, listed: list[str], scanned: list[str]) -> list[str]:
    if not (listed and view.state):
        return scanned[::-1]
    latest, *older = listed[::-1]
    # A file that was cut short lacks the newer of the older checkpoints.
    if not view.state.is_complete:
        scanned = older[::-1] + scanned
        older = []
    step = layout.step_or_zero
    # A step beyond the latest's is from a branch that the run has left.
    beyond = [prefix for prefix in scanned[::-1] if step(prefix) > step(latest)]
    before = sorted((p for p in scanned[::-1] if step(p) <= step(latest)), key=step, reverse=True)
    return [latest, *older, *before, *beyond]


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
    directory = _saved_model_variables(files.user_path(checkpoint_dir))
    return newest(directory, os.fsdecode(latest_filename or state_file.DEFAULT_NAME)).prefix


def newest(
    directory: str,
    state_name: str = state_file.DEFAULT_NAME,
    *,
    series: str | None = None,
    use: Callable[[Bundle], _Result] | None = None,
) -> Newest[_Result]:
    """Finds the newest checkpoint that can be opened, and in which `use` meets no damage."""

    def attempt(settled: bool) -> Newest[_Result]:
        view = DirectoryView(directory, state_name)
        damage: dict[str, Exception] = {}
        for prefix in candidates(view, series):
            try:
                result = _use(prefix, use or (lambda bundle: None), view)
            except _UNUSABLE as error:
                if not settled:
                    raise
                damage[prefix] = error
                continue
            for bad, cause in damage.items():
                logging.warning("Passing over %s for %s. %s", bad, prefix, cause)
            return Newest(view, prefix, result, list(damage))
        if damage:
            raise errors.CorruptCheckpointError(
                "\n".join([f"No checkpoint in {directory} is usable.", *map(str, damage.values())])
                + "\nCopy the files again. To start afresh, empty the directory or use another."
            )
        return Newest(view)

    return _retry_during_write(directory, attempt)


def read(path: files.Path, use: Callable[[Bundle], _Result]) -> _Result:
    """Applies `use` to the checkpoint that `path` stands for, again if a writer interfered."""
    path = files.user_path(path)
    prefix = None

    def attempt(settled: bool) -> _Result:
        nonlocal prefix
        prefix = None
        view = DirectoryView.around(path)
        prefix = resolve(path, view)
        return _use(prefix, use, view)

    directory = path if files.is_directory(path) else files.split(path)[0]
    try:
        return _retry_during_write(directory, attempt)
    except _UNUSABLE as error:
        if prefix is None:
            raise
        raise type(error)(f"{error} {_way_out(prefix, error)}".rstrip()) from None


def read_each(
    view: DirectoryView, prefixes: Sequence[str], use: Callable[[Bundle], _Result]
) -> Iterator[_Result | Exception]:
    """Applies `use` to each checkpoint, without waiting for a writer. Yields errors too."""
    for prefix in prefixes:
        try:
            yield _use(prefix, use, view)
        except (errors.CheckpointError, tf.errors.OpError) as error:
            yield error


@garbage.paused()
def _use(prefix: str, use: Callable[[Bundle], _Result], view: DirectoryView) -> _Result:
    bundle = Bundle(prefix, view)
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
    view = DirectoryView.around(prefix)
    catalog = view.catalog
    known = dict.fromkeys(reversed(catalog.scanned + catalog.listed))
    others = [other for other in known if other != prefix and view.paths(other)]
    if isinstance(error, errors.CheckpointNotFoundError):
        if not others:
            return ""
        return f"The directory holds {text.some(others, 5)}."
    shared = [path for path in view.paths(prefix) if files.has_other_links(path)]
    for other in others:
        with contextlib.suppress(errors.CheckpointError, tf.errors.OpError):
            bundle = Bundle(other, view)
            if shared:  # An incremental save may have passed the damage on.
                bundle.require_intact()
            return f"Copy the file again, or resume from {other}, whose files are complete."
    return "Copy the file again from its source."


def _saved_model_variables(directory: str) -> str:
    view = DirectoryView(directory)
    has_only_variables = "variables" in view.names and not view.checkpoint_names
    is_model = has_only_variables or not view.names.isdisjoint(_SAVED_MODEL)
    is_run = state_file.DEFAULT_NAME in view.names
    if is_model and not is_run:
        return view.path("variables")
    return directory


def as_directory(path: str) -> tuple[str, str] | None:
    """If `path` stands for a directory's checkpoints: the directory, and its state file's name."""
    directory, name = files.split(path)
    if files.is_file(path + ".index"):
        return None
    if files.is_directory(path):
        return _saved_model_variables(path), state_file.DEFAULT_NAME
    if name in _SAVED_MODEL:
        return _saved_model_variables(directory), state_file.DEFAULT_NAME
    is_emptied = name == state_file.DEFAULT_NAME and files.size(path) == 0
    if is_emptied or state_file.is_state_file(path):
        return directory, name
    return None


def all_of(path: str) -> tuple[DirectoryView, list[str]]:
    """Returns all the checkpoints that `path` stands for, oldest first, with their directory."""
    background.wait_for_all()
    folder = as_directory(path)
    view = DirectoryView(*folder) if folder else DirectoryView.around(path)
    prefixes = view.catalog.scanned + view.catalog.listed if folder else []
    if prefixes:
        prefixes = [*(p for p in view.set_aside(layout.VALUED) if p not in prefixes), *prefixes]
    return view, prefixes or [resolve(path, view)]


def resolve(path: str, view: DirectoryView) -> str:
    """Returns the prefix for a prefix, any file of a checkpoint, a state file or a directory."""
    if view.source(path) != path:
        return path
    if folder := as_directory(path):
        prefix = newest(*folder).prefix
        if prefix is None:
            others = diagnosis.describe_other_files(folder[0])
            message = f"There is no checkpoint in {folder[0]}. {others}"
            raise errors.CheckpointNotFoundError(message.rstrip())._with_tf_types(
                tf.errors.NotFoundError, ValueError
            )
        return prefix
    if files.is_file(path + ".index"):
        return path
    stem = re.sub(r"\.meta$|-\?{5}-of-\?{5}$", "", path)
    if stem != path:  # It may stand for the shards of a V1 checkpoint.
        shards = re.compile(re.escape(files.split(stem)[1]) + r"-[\d?]{5}-of-\d{5}")
        sharded = [view.path(name) for name in view.checkpoint_names if shards.fullmatch(name)]
        if path.endswith(".meta") and (view.paths(stem) or len(sharded) != 1):
            return stem
        if len(sharded) == 1:
            return sharded[0]
        return path
    prefix = layout.v2_prefix(path)
    if prefix is None:
        diagnosis.refuse_foreign(path)
        return path
    return prefix
