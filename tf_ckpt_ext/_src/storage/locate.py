"""From what a user passes to a checkpoint that can be read, while writers may be at work."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import tensorflow as tf
from absl import logging

from tf_ckpt_ext import errors
from tf_ckpt_ext._src import garbage, text
from tf_ckpt_ext._src.storage import background, diagnosis, files, journal, layout, state_file
from tf_ckpt_ext._src.storage.bundle import Bundle

_Result = TypeVar("_Result")
_UNUSABLE = (errors.CorruptCheckpointError, errors.CheckpointNotFoundError)
_ATTEMPTS_WITHOUT_LOCK = 5


class Catalog(NamedTuple):
    """A directory's checkpoints, oldest first."""

    listed: list[str]  # By the state file.
    scanned: list[str]  # Found only by their files.


def catalog(directory: str, state_name: str = state_file.DEFAULT_NAME) -> Catalog:
    state = state_file.read(directory, state_name)
    listed = list(state.prefixes) if state else []
    names = set(layout.scan(directory))
    for commit in journal.unfinished(directory).values():
        names -= {layout.v2_prefix(name) or name for name in commit.prune}
        names.add(commit.name)
    known = {files.canonical(path) for prefix in listed for path in layout.v1_files(prefix)}
    ordered = sorted(names, key=lambda name: (layout.series(name)[1] or 0, name))
    scanned = [files.join(directory, name) for name in ordered]
    return Catalog(
        listed, [p for p in scanned if files.canonical(layout.v1_files(p)[0]) not in known]
    )


def candidates(directory: str, state_name: str, series: str | None = None) -> list[str]:
    """The checkpoints to resume from, best first."""
    listed, scanned = catalog(directory, state_name)
    if listed and series is None:
        series = _series(listed[-1])
    if series is not None:
        scanned = [prefix for prefix in scanned if _series(prefix) == series]
    elif len(set(map(_series, scanned))) > 1:
        raise errors.CheckpointError(
            f"{directory} holds several checkpoints and no state file that says which is the "
            f"latest. Pass one of: {text.some(scanned, 20)}."
        )._with_tf_types(ValueError)
    if not listed:
        return scanned[::-1]
    # A state file that was cut short lacks the newer of the older checkpoints.
    older = listed[:-1] + scanned
    steps = [layout.series(files.split(prefix)[1])[1] for prefix in older]
    if scanned and None not in steps:
        older = [prefix for _, prefix in sorted(zip(steps, older, strict=True))]
    return [listed[-1], *older[::-1]]


def _series(prefix: str) -> str:
    return layout.series(files.split(prefix)[1])[0]


def latest_checkpoint(
    checkpoint_dir: files.Path, latest_filename: files.Path | None = None
) -> str | None:
    """Finds the newest checkpoint in a directory whose files are all there.

    Copes with a moved or copied directory and with a missing or damaged state file. A checkpoint
    with missing or short files is passed over with a warning. Checksums are left to the restore.

    Returns:
        Its prefix, or None if there is no checkpoint at all.

    Raises:
        CorruptCheckpointError: There are checkpoints, and none is usable.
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


@garbage.paused()
def _use(prefix: str, use: Callable[[Bundle], _Result]) -> _Result:
    bundle = Bundle(prefix)
    result = use(bundle)
    if not bundle.unchanged():
        raise diagnosis.error([f"{prefix} changed while it was read."])
    return result


def _retry_during_write(directory: str, attempt: Callable[[bool], _Result]) -> _Result:
    """Readers take no lock, so that they hold up no training, until something looks damaged.

    `attempt` is told whether what it sees is settled, and not the passing work of a writer.
    """
    background.wait_for_all()
    try:
        return attempt(False)
    except _UNUSABLE as error:
        seen = str(error)
    with files.lock(directory, shared=True) as locked:
        for _ in range(0 if locked else _ATTEMPTS_WITHOUT_LOCK):
            try:
                return attempt(False)
            except _UNUSABLE as error:
                if str(error) == seen and "changed while" not in seen:
                    break
                seen = str(error)
        return attempt(True)


def _way_out(prefix: str, error: Exception) -> str:
    directory = files.split(prefix)[0]
    listed, scanned = catalog(directory)
    others = [other for other in reversed(scanned + listed) if other != prefix]
    if isinstance(error, errors.CheckpointNotFoundError):
        return f"The directory holds {text.some(others, 5)}." if others else ""
    for other in others:
        with contextlib.suppress(errors.CheckpointError, tf.errors.OpError):
            Bundle(other)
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
    prefix = layout.v2_prefix(path)
    return path if prefix is None else prefix
