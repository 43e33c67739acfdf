"""Which of a manager's checkpoints to keep. Pure policy: it touches no file."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple


class Kept(NamedTuple):
    prefix: str
    time: float
    score: float = math.nan  # Lower is better. NaN is never best.


class History(NamedTuple):
    kept: Sequence[Kept]  # Oldest first.
    last_preserved: float


@dataclasses.dataclass(frozen=True)
class Policy:
    max_to_keep: int | None
    keep_every_n_hours: float | None
    keep_best: int

    def best(self, kept: Sequence[Kept]) -> list[Kept]:
        """Best first. Of equals, the earlier."""
        scored = [entry for entry in kept if not math.isnan(entry.score)]
        return sorted(scored, key=lambda entry: entry.score)[: self.keep_best]

    def add(self, history: History, new: Kept) -> tuple[History, list[str]]:
        """The history once `new` is saved, and the prefixes to delete then."""
        kept = [entry for entry in history.kept if entry.prefix != new.prefix] + [new]
        best, last_preserved, doomed = self.best(kept), history.last_preserved, []
        for entry in kept[: -self.max_to_keep] if self.max_to_keep else ():
            if entry in best:
                continue
            kept.remove(entry)
            hours = self.keep_every_n_hours
            if hours and entry.time - hours * 3600 >= last_preserved:
                last_preserved = entry.time  # It stays on disk for good, unlisted, as in stock.
            else:
                doomed.append(entry.prefix)
        return History(kept, last_preserved), doomed
