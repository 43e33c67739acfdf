"""Which of a Saver's checkpoints to keep."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from tf_ckpt_ext._src.storage import files, layout, locate

Dated = list[tuple[str, float]]  # Prefixes with their times, oldest first, as stock keeps them.


class Outcome(NamedTuple):
    kept: Dated
    doomed: list[str]
    next_preserved: float  # The first checkpoint after this time stays on disk for good.


def add(
    kept: Dated, prefix: str, saver_def: Any, next_preserved: float, *, catch_up: bool
) -> Outcome:
    """Stock drops one checkpoint for each save. With `catch_up`, all above the limit go."""
    kept = [pair for pair in kept if files.canonical(pair[0]) != files.canonical(prefix)]
    kept.append((prefix, time.time()))
    excess = len(kept) - saver_def.max_to_keep if saver_def.max_to_keep else 0
    doomed = []
    for _ in range(excess if catch_up else min(excess, 1)):
        old, saved_at = kept.pop(0)
        if saved_at > next_preserved:
            next_preserved += saver_def.keep_checkpoint_every_n_hours * 3600
        else:
            doomed.append(old)
    return Outcome(kept, doomed, next_preserved)


def adopt(kept: Dated, directory: str, state_name: str) -> Dated:
    """Adds the checkpoints in a directory that its state file lists."""
    own = {files.canonical(prefix) for prefix, _ in kept}
    listed = [
        p for p in locate.catalog(directory, state_name).listed if files.inside([p], directory)
    ]
    return dated([prefix for prefix in listed if files.canonical(prefix) not in own]) + kept


def dated(prefixes: Sequence[str]) -> Dated:
    """Those that exist, with the times of their files."""
    found = [(prefix, layout.paths(prefix)) for prefix in prefixes]
    return [(prefix, files.modified(paths[-1])) for prefix, paths in found if paths]
