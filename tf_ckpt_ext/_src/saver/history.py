"""What a Saver knows of the directories that it saves to and restores from."""

from __future__ import annotations

import collections
import functools
from collections.abc import Mapping, Sequence

import tensorflow as tf

from tf_ckpt_ext._src.objects import seeds
from tf_ckpt_ext._src.retention.policies import Pruning
from tf_ckpt_ext._src.retention.sparing import Sparer
from tf_ckpt_ext._src.storage import files, index, records
from tf_ckpt_ext._src.storage.bundle import Bundle
from tf_ckpt_ext._src.storage.view import DirectoryView

Dated = list[tuple[str, float]]  # Prefixes with their times, oldest first, as a Saver keeps them.


class Sparers:
    """One `Sparer` for each directory."""

    def __init__(self) -> None:
        self._by_directory: dict[str, Sparer] = collections.defaultdict(Sparer)

    def beside(self, prefix: str) -> Sparer:
        return self._by_directory[files.canonical(files.split(prefix)[0])]

    def after_restore(self, bundle: Bundle) -> None:
        untaken = functools.partial(_keys_of_values, bundle.entries)
        self.beside(bundle.prefix).after_restore(bundle, untaken)


def _keys_of_values(entries: Mapping[str, index.Entry]) -> list[str]:
    """Without those that come and go in an unchanged program, or that nobody would miss."""
    keys = []
    for key, entry in entries.items():
        is_ours = key.startswith(records.PREFIX) or "_array_" in key
        if entry.dtype not in (tf.string, tf.variant) and not (is_ours or seeds.is_seed_key(key)):
            keys.append(key)
    return keys


def dated(prefixes: Sequence[str], view: DirectoryView) -> Dated:
    """Returns those that exist, with the times of their files."""
    with_files = ((prefix, view.checkpoint_files(files.absolute(prefix))) for prefix in prefixes)
    return [(prefix, files.modified(paths[-1])) for prefix, paths in with_files if paths]


def prune_for_saver(
    listed: Dated, max_to_keep: int, every_n_hours: float, next_preserved: float, *, catch_up: bool
) -> tuple[Dated, Pruning, float]:
    """Returns the rule of `tf.compat.v1.train.Saver`, which drops one checkpoint for each save.

    With `catch_up`, all above the limit go. The first checkpoint after the time `next_preserved`
    stays on disk for good. Returns the new list, what may be deleted, and the next such time.
    """
    excess = max(0, len(listed) - max_to_keep) if max_to_keep else 0
    if not catch_up:
        excess = min(excess, 1)
    dropped = dict(listed[:excess])
    kept = set(dict(listed[excess:]))
    for prefix, time in dropped.items():
        if time > next_preserved:
            next_preserved += every_n_hours * 3600
            kept.add(prefix)
    return listed[excess:], Pruning(list(dropped), kept), next_preserved
