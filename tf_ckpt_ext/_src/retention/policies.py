"""What a manager and a Saver keep. Nothing here touches a file."""

from __future__ import annotations

import dataclasses
import math
import re
import types
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, SupportsFloat

# The words in the names of Keras's metrics. The first kind decides: "accuracy_loss" is a loss.
_MODES_BY_WORD = {
    "min": "loss|error|crossentropy|divergence|hinge|poisson|logcosh|r?mse|mae|mape|msle",
    "max": "acc|accuracy|auc|precision|recall|sensitivity|specificity|f1|fbeta|r2|io_?u|correlation"
    "|cosine_similarity",
}


def mode_by_name(metric: str) -> str | None:
    """Which end is best, for a metric that is named like one of Keras's."""
    for mode, words in _MODES_BY_WORD.items():
        if re.search(rf"(?<![a-z])({words})(?![a-z])", metric, re.IGNORECASE):
            return mode
    return None


def as_numbers(metrics: Mapping[str, SupportsFloat]) -> dict[str, float]:
    return {str(name): float(value) for name, value in metrics.items()}


def unknown_mode(metric: str, argument: str = "best_mode") -> ValueError:
    return ValueError(
        f'It is not known whether a higher {metric!r} is better. Pass {argument}="min" or "max".'
    )


class Ranking(NamedTuple):
    """Keeps the checkpoints that are best by a metric."""

    metric: str
    mode: str  # "min" or "max"
    keep: int

    def score(self, metrics: Mapping[str, float]) -> float:
        """Lower is better. NaN is never best."""
        return metrics.get(self.metric, math.nan) * (1 if self.mode == "min" else -1)

    def best(self, checkpoints: Iterable[Saved]) -> list[Saved]:
        """Best first. Of equals, the one that was written earlier."""
        scored = [saved for saved in checkpoints if not math.isnan(self.score(saved.metrics))]
        scored.sort(key=lambda saved: (self.score(saved.metrics), saved.written, saved.number or 0))
        return scored[: self.keep]


class Saved(NamedTuple):
    """What a checkpoint on disk says about itself."""

    prefix: str
    number: int | None = None
    written: float = math.inf
    metrics: Mapping[str, float] = types.MappingProxyType({})
    rankings: Sequence[Ranking] | None = ()  # Those in force at its save. None if not recorded.
    keep_every_n_steps: int | None = None
    digest: str = ""
    is_evaluated: bool = False  # Whether `metrics` include an evaluator's report.


class History(NamedTuple):
    """The checkpoints that the state file lists, with their times, oldest first."""

    listed: Mapping[str, float]
    last_preserved: float


@dataclasses.dataclass(frozen=True)
class Retention:
    """A manager's rules. What earlier runs asked to keep stays protected."""

    max_to_keep: int | None
    keep_every_n_hours: float | None = None
    keep_every_n_steps: int | None = None
    keep_unevaluated: int = 0
    ranking: Ranking | None = None

    def rankings(self, on_disk: Iterable[Saved]) -> list[Ranking]:
        """The rankings of this run and of earlier ones. For each metric, the latest holds.

        The one that was last in force comes last.
        """
        ordered = sorted(on_disk, key=lambda saved: saved.written)
        rankings = [ranking for saved in ordered for ranking in saved.rankings or ()]
        rankings += [self.ranking] if self.ranking else []
        latest: dict[tuple[str, str], Ranking] = {}
        for ranking in reversed(rankings):
            latest.setdefault((ranking.metric, ranking.mode), ranking)
        return list(latest.values())[::-1]

    def spared(self, listed: Iterable[str], on_disk: Sequence[Saved]) -> set[str]:
        """What stays on the list whatever its age: the best, and the newest without a report."""
        waiting = {saved.prefix for saved in on_disk if not saved.is_evaluated}
        backlog = [prefix for prefix in listed if prefix in waiting]
        return self.best(on_disk).union(backlog[::-1][: self.keep_unevaluated])

    def best(self, on_disk: Sequence[Saved]) -> set[str]:
        rankings = self.rankings(on_disk)
        found = {saved.prefix for ranking in rankings for saved in ranking.best(on_disk)}
        # Release 0.1 did not record what it ranked by, so either end of any metric may be its best.
        unknown = [
            saved
            for saved in on_disk
            if saved.rankings is None and not any(r.metric in saved.metrics for r in rankings)
        ]
        for metric in {metric for saved in unknown for metric in saved.metrics}:
            for mode in ("min", "max"):
                found.update(saved.prefix for saved in Ranking(metric, mode, 1).best(unknown))
        return found

    def milestones(self, on_disk: Sequence[Saved]) -> set[str]:
        """The first checkpoint at or past each multiple of `keep_every_n_steps`."""
        found = set()
        periods = {self.keep_every_n_steps, *(saved.keep_every_n_steps for saved in on_disk)}
        for every in filter(None, periods):
            firsts: dict[int, Saved] = {}
            for saved in sorted(on_disk, key=lambda saved: saved.number or 0):
                if saved.number is not None and not 0 < saved.number < every:
                    firsts.setdefault(saved.number // every, saved)
            for saved in firsts.values():
                if every in (self.keep_every_n_steps, saved.keep_every_n_steps):
                    found.add(saved.prefix)
        return found

    def prune(self, history: History, on_disk: Sequence[Saved]) -> tuple[History, list[str]]:
        """The history without what is too old, and the prefixes to delete.

        A checkpoint that leaves the list without being deleted stays on disk for good. So does one
        that is not in `on_disk` because it cannot be read: it may be the best, half copied.
        """
        listed, last_preserved, doomed = dict(history.listed), history.last_preserved, []
        spared, milestones = self.spared(listed, on_disk), self.milestones(on_disk)
        readable = {saved.prefix for saved in on_disk}
        too_old = list(listed)[: -self.max_to_keep] if self.max_to_keep else []
        for prefix in too_old:
            if prefix in spared:
                continue
            saved_at, hours = listed.pop(prefix), self.keep_every_n_hours
            if hours and saved_at - hours * 3600 >= last_preserved:
                last_preserved = saved_at
            elif saved_at and prefix in readable and prefix not in milestones:
                doomed.append(prefix)
        return History(listed, last_preserved), doomed


Dated = list[tuple[str, float]]  # Prefixes with their times, oldest first, as a Saver keeps them.


def prune_for_saver(
    kept: Dated, max_to_keep: int, every_n_hours: float, next_preserved: float, *, catch_up: bool
) -> tuple[Dated, list[str], float]:
    """The rule of `tf.compat.v1.train.Saver`, which drops one checkpoint for each save.

    With `catch_up`, all above the limit go. The first checkpoint after the time `next_preserved`
    stays on disk for good. Returns those kept, those to delete, and the next such time.
    """
    excess = max(0, len(kept) - max_to_keep) if max_to_keep else 0
    count, doomed = excess if catch_up else min(excess, 1), []
    for prefix, saved_at in kept[:count]:
        if saved_at > next_preserved:
            next_preserved += every_n_hours * 3600
        else:
            doomed.append(prefix)
    return kept[count:], doomed, next_preserved
