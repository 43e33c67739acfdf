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
    """Returns a file's keys, without those that come and go, or that nobody would miss."""
    keys = []
    for key, entry in entries.items():
        is_ours = key.startswith(records.PREFIX) or "_array_" in key
        if entry.dtype not in (tf.string, tf.variant) and not (is_ours or seeds.is_seed_key(key)):
            keys.append(key)
    return keys


def dated(prefixes: Sequence[str], view: DirectoryView) -> Dated:
    """Returns the checkpoints that exist, with the times of their files."""
    existing = []
    for prefix in prefixes:
        if paths := view.checkpoint_files(files.absolute(prefix)):
            existing.append((prefix, files.modified(paths[-1])))
    return existing


def adopted(view: DirectoryView, directory: str, known: Dated) -> Dated:
    """Returns what the state file lists and a Saver does not, in its spelling of the directory."""
    own = {files.canonical(path) for path, _ in known}
    prefixes = []
    for listed in files.inside(view.catalog.listed, view.directory):
        if files.canonical(listed) not in own:
            prefixes.append(files.join(directory, files.split(listed)[1]))
    return dated(prefixes, view)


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
