"""Notices that a run's values have stopped being finite, and finds the last save before that."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Sequence, Set

import numpy as np
import tensorflow as tf

from tf_ckpt_ext._src import errors
from tf_ckpt_ext._src.runtime import threads
from tf_ckpt_ext._src.saveables import finiteness
from tf_ckpt_ext._src.storage import commit, files, writing
from tf_ckpt_ext._src.storage.bundle import Bundle
from tf_ckpt_ext._src.storage.view import DirectoryView

# Damage, or a V1 file with a type that TensorFlow's reader lacks. A failing store is neither.
_UNREADABLE = (errors.CheckpointError, tf.errors.UnimplementedError, tf.errors.DataLossError)


class Lineage:
    """The checkpoints that led to a writer's present values, by name, oldest first.

    A value has diverged if it is not finite now and was in one of these. So a mask that has
    always held an infinity has not, and another run in the same directory has no say.
    """

    def __init__(self) -> None:
        self._non_finite: dict[str, Set[str]] = {}  # By name: the keys known not to be finite.
        self._checked: dict[str, Set[str]] = {}  # The same for the last write, by staged prefix.

    def start_from(self, names: Iterable[str]) -> None:
        self._non_finite = dict.fromkeys(names, frozenset())

    def add_ancestors(self, names: Iterable[str]) -> None:
        self._non_finite = {**dict.fromkeys(names, frozenset()), **self._non_finite}

    def advance(self, name: str, non_finite: Set[str], deleted: Iterable[str]) -> None:
        for gone in [name, *deleted]:
            self._non_finite.pop(gone, None)
        self._non_finite[name] = non_finite

    def write_and_check(
        self, write: writing.Write, prefix: str, values: Sequence[writing.Value], device: str | None
    ) -> None:
        """Checks the values while `write` writes them, so that none has to be read back."""
        writing_job = functools.partial(write, prefix, values, device)
        checking_job = functools.partial(self._check, prefix, values)
        threads.side_by_side([writing_job, checking_job])

    def _check(self, prefix: str, values: Sequence[writing.Value]) -> None:
        positions = finiteness.non_finite([value.tensor for value in values])
        self._checked = {prefix: {values[position].key for position in positions}}

    def non_finite_keys(self, staged: commit.Staged) -> Set[str]:
        if staged.staged_prefix in self._checked:
            return self._checked[staged.staged_prefix]
        with contextlib.suppress(*_UNREADABLE):
            bundle = Bundle(staged.staged_prefix)
            return _non_finite_in(bundle, _inexact_keys(bundle))
        return set()

    def diverged(self, keys: Set[str], dropped: Iterable[str], view: DirectoryView) -> set[str]:
        """Returns those of `keys` that are finite in the last checkpoint, or in a dropped one."""
        names = {files.split(prefix)[1] for prefix in dropped}
        names.update(list(self._non_finite)[-1:])
        were_finite: set[str] = set()
        for name in names & self._non_finite.keys():
            were_finite |= self._finite_among(keys, name, view)
        return were_finite

    def last_finite(self, keys: Set[str], view: DirectoryView) -> str | None:
        """Returns the prefix of the newest checkpoint in which all of `keys` are finite."""
        for name in reversed(self._non_finite):
            if self._finite_among(keys, name, view) == keys:
                return view.path(name)
        return None

    def _finite_among(self, keys: Set[str], name: str, view: DirectoryView) -> Set[str]:
        if unknown := keys - self._non_finite[name]:
            with contextlib.suppress(*_UNREADABLE):
                bundle = Bundle(view.path(name), view)
                stored = unknown & _inexact_keys(bundle)
                return stored - _non_finite_in(bundle, stored)
        return set()


def _inexact_keys(bundle: Bundle) -> set[str]:
    return {key for key, entry in bundle.entries.items() if finiteness.is_inexact(entry.dtype)}


def _non_finite_in(bundle: Bundle, keys: Set[str]) -> set[str]:
    return {key for key, piece in bundle.elements(keys) if not np.isfinite(piece).all()}
