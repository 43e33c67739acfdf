"""Which checkpoint this process last read under each name, so that a report can be held to it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from tf_ckpt_ext._src.storage import files

_digests: dict[str, str] = {}  # By canonical prefix.
_in_evaluation: dict[str, bool] = {}  # By canonical prefix: whether it has been reported on.


def note_read(prefix: str, digest: str) -> None:
    _digests[files.canonical(prefix)] = digest


def note_written(prefix: str) -> None:
    """A trainer may report on what it has just saved, whatever it once read under that name."""
    key = files.canonical(prefix)
    if key not in _in_evaluation:
        _digests.pop(key, None)


@contextlib.contextmanager
def evaluating(prefix: str, digest: str) -> Iterator[None]:
    """Notes a read that a save by another thread of this process does not cancel."""
    note_read(prefix, digest)
    key = files.canonical(prefix)
    _in_evaluation[key] = False
    yield  # An evaluator that drops its iterator here may still be at work.
    _in_evaluation.pop(key, None)


def note_report(prefix: str) -> None:
    key = files.canonical(prefix)
    if key in _in_evaluation:
        _in_evaluation[key] = True


def has_report(prefix: str) -> bool:
    """Returns whether this process has reported on a checkpoint that it is evaluating."""
    return _in_evaluation.get(files.canonical(prefix), False)


def was_another(prefix: str, digest: str) -> bool:
    """Returns whether this process has read a checkpoint of that name with another digest."""
    return _digests.get(files.canonical(prefix), digest) != digest
