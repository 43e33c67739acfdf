"""Checks every byte of a checkpoint, of all in a directory, or of a dataset snapshot."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Callable

import tensorflow as tf

from tf_ckpt_ext._src import errors
from tf_ckpt_ext._src.snapshots import contents, loading
from tf_ckpt_ext._src.storage import files, locate
from tf_ckpt_ext._src.storage.bundle import Bundle

# Called with what is being checked, the bytes done and the bytes in all.
ProgressCallback = Callable[[str, int, int], None]
_DAMAGED = "DAMAGED"
_NO_CHECKPOINT = "NO CHECKPOINT"
_MOST_RECHECKED = 20  # Each takes new listings of the directory, and the verdict is clear by then.


@dataclasses.dataclass(frozen=True)
class VerifyReport:
    """The result of `verify`. `str()` gives it in words."""

    _results: dict[str, list[str]]  # The problems of each thing checked.
    _verdict: str = _DAMAGED  # On each that has any.

    @property
    def ok(self) -> bool:
        return not self.problems

    @property
    def problems(self) -> list[str]:
        return [problem for problems in self._results.values() for problem in problems]

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        lines = []
        for path, problems in self._results.items():
            lines.append(f"{path}: {self._verdict if problems else 'ok'}")
            lines += [f"  {line}" for problem in problems for line in problem.split("\n")]
        return "\n".join(lines)


def check_each(
    path: str, progress: ProgressCallback | None = None
) -> tuple[dict[str, list[str]], str]:
    """Returns the fields of the report on `path`. Raises if it stands for nothing."""
    if contents.is_snapshot(path):
        return {path: loading.verify(path)}, _DAMAGED
    try:
        view, prefixes = locate.all_of(path)
    except errors.CorruptCheckpointError as error:
        return {path: [str(error)]}, _NO_CHECKPOINT

    check = functools.partial(_check, progress)
    results: dict[str, list[str]] = {}
    damaged = 0
    for prefix, failure in zip(prefixes, locate.read_each(view, prefixes, check), strict=True):
        if failure is None:
            results[prefix] = []
        elif damaged >= _MOST_RECHECKED:
            results[prefix] = [str(failure)]
        elif (problems := _check_again(path, prefix, check)) is not None:
            results[prefix] = problems
            damaged += len(problems)
    return results, _DAMAGED


def _check(progress: ProgressCallback | None, bundle: Bundle) -> None:
    done = 0
    total = sum(entry.size for entry in bundle.entries.values())

    def advance(size: int) -> None:
        nonlocal done
        done += size
        if progress:
            progress(bundle.prefix, done, total)

    bundle.leave_crowded_directory()
    bundle.require_intact(progress=advance)


def _check_again(path: str, prefix: str, check: Callable[[Bundle], None]) -> list[str] | None:
    """Waits for a writer, whose passing work looks like damage. Returns None if it was pruned."""
    try:
        locate.read(prefix, check)
    except errors.CheckpointNotFoundError:
        if not locate.as_directory(path):
            raise
        if prefix not in locate.all_of(path)[1]:
            return None
        return [f"{prefix} is listed in the state file, but has no files."]
    except errors.CorruptCheckpointError as error:
        return [str(error)]
    except tf.errors.OpError as error:
        return [f"{prefix} could not be read: {error.message}"]
    return []


def verify(path: files.Path) -> VerifyReport:
    """Checks every checksum of a checkpoint, of all those in a directory, or of a snapshot.

    >>> path = tce.Checkpoint(v=tf.Variable(1.0)).save("runs/verify/ckpt")
    >>> print(tce.verify(path))
    runs/verify/ckpt-1: ok

    Args:
        path: A prefix, any file of a checkpoint, a directory or a dataset snapshot.

    Returns:
        A report with `.ok` and `.problems`. `str()` gives it in words. Damage, and a path that
        names nothing, are problems in the report and are not raised.
    """
    try:
        return VerifyReport(*check_each(files.user_path(path)))
    except errors.CheckpointNotFoundError as error:
        return VerifyReport({os.fsdecode(path): [str(error)]}, _NO_CHECKPOINT)
    except errors.CheckpointError as error:
        return VerifyReport({os.fsdecode(path): [str(error)]})
