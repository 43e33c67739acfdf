"""Checks every byte of a checkpoint, or of all in a directory."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import tensorflow as tf

from tf_ckpt_ext import errors
from tf_ckpt_ext._src.storage import background, locate
from tf_ckpt_ext._src.storage.bundle import Bundle

# Called with what is being checked, the bytes done and the bytes in all.
Progress = Callable[[str, int, int], None]


@dataclasses.dataclass(frozen=True)
class Report:
    """The result of `verify`. `str()` gives it in words."""

    _results: dict[str, list[str]]  # The problems of each thing checked.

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
            lines.append(f"{path}: {'DAMAGED' if problems else 'ok'}")
            lines += [f"  {line}" for problem in problems for line in problem.split("\n")]
        return "\n".join(lines)


def prefixes(path: str) -> list[str]:
    """All the checkpoints that `path` stands for, oldest first."""
    background.wait_for_all()
    folder = locate.as_directory(path)
    found = locate.catalog(*folder) if folder else None
    return (found and found.scanned + found.listed) or [locate.resolve(path)]


def verify_checkpoints(path: str, progress: Progress | None = None) -> Report:
    def check(bundle: Bundle) -> None:
        done, total = 0, sum(entry.size for entry in bundle.entries.values())

        def advance(size: int) -> None:
            nonlocal done
            done += size
            if progress:
                progress(bundle.prefix, done, total)

        bundle.require_intact(progress=advance)

    results: dict[str, list[str]] = {}
    for prefix in prefixes(path):
        try:
            locate.read(prefix, check)
            results[prefix] = []
        except errors.CheckpointNotFoundError:
            if not locate.as_directory(path):
                raise
            if prefix in prefixes(path):  # Else it was pruned meanwhile.
                results[prefix] = [f"{prefix} is listed in the state file, but has no files."]
        except errors.CorruptCheckpointError as error:
            results[prefix] = [str(error)]
        except tf.errors.OpError as error:
            results[prefix] = [f"{prefix} could not be read: {error.message}"]
    return Report(results)
