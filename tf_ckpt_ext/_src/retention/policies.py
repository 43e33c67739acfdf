"""What a manager and a Saver keep. Nothing here touches a file."""

from __future__ import annotations

import dataclasses
import math
import types
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import NamedTuple, SupportsFloat

from tf_ckpt_ext._src.storage import files, layout


def as_numbers(metrics: Mapping[str, SupportsFloat]) -> dict[str, float]:
    return {str(name): float(value) for name, value in metrics.items()}


class Ranking(NamedTuple):
    """Keeps the checkpoints that are best by a metric."""

    metric: str
    mode: str  # "min" or "max"
    keep: int
    since: int = 0  # Scores from before this step were taken on other data.

    def score(self, metrics: Mapping[str, float]) -> float:
        """Lower is better. NaN is never best."""
        value = metrics.get(self.metric, math.nan)
        return value if self.mode == "min" else -value

    def ranks(self, saved: Saved) -> bool:
        return saved.progress >= self.since and not math.isnan(self.score(saved.metrics))

    def best(self, checkpoints: Iterable[Saved]) -> list[Saved]:
        """Best first, and one for each step. Of equals, the one that was written earlier."""
        scored = [saved for saved in checkpoints if self.ranks(saved)]
        scored.sort(key=lambda saved: (self.score(saved.metrics), saved.written, saved.progress))
        by_step: dict[int, Saved] = {}
        for saved in scored:
            by_step.setdefault(saved.progress, saved)
        return list(by_step.values())[: self.keep]


class Rules(NamedTuple):
    """What a manager records with a checkpoint, for the processes that come after it."""

    rankings: Sequence[Ranking] = ()  # Its own last, after those of earlier managers.
    keep_every_n_steps: int | None = None
    best_metric: str | None = None
    backlog: int | None = None  # How many checkpoints can wait for an evaluator.
    contenders: Sequence[str] | None = None  # The names of those that could still be the best.
    unranked_metrics: Sequence[str] = ()  # Those that an unrecorded ranking may have used.


class Saved(NamedTuple):
    """What a checkpoint on disk says about itself."""

    prefix: str
    number: int | None = None  # In its name.
    step: int | None = None  # The value of the step counter.
    written: float = math.inf
    metrics: Mapping[str, float] = types.MappingProxyType({})  # Saved or reported.
    rules: Rules = Rules()
    digest: str = ""
    has_report: bool = False
    has_unreadable_report: bool = False

    @property
    def progress(self) -> int:
        """Its step, or else its number."""
        if self.step is not None:
            return self.step
        return self.number or 0

    @property
    def has_best_metric(self) -> bool:
        """True also if its manager ranked by none."""
        return self.rules.best_metric in (None, *self.metrics)

    @property
    def is_evaluated(self) -> bool:
        return self.has_report and self.has_best_metric and not self.has_unreadable_report


class History(NamedTuple):
    """The checkpoints that the state file lists, with their times, oldest first."""

    listed: Mapping[str, float]
    last_preserved: float


class Pruning(NamedTuple):
    """What a writer's own rules make of a save, before anything irreplaceable is spared."""

    dropped: Sequence[str]  # The prefixes that leave its list.
    kept: Set[str]  # Those that it lists, or keeps for good.


def rankings_of(on_disk: Iterable[Saved], *own: Ranking) -> list[Ranking]:
    """Returns the latest ranking by each metric. The one that was last in force comes last."""
    ordered = sorted(on_disk, key=lambda saved: saved.written)
    recorded: list[Ranking] = []
    for saved in ordered:
        recorded += saved.rules.rankings
    latest: dict[str, Ranking] = {}
    for ranking in [*recorded, *own]:
        latest.pop(ranking.metric, None)
        latest[ranking.metric] = ranking
    return list(latest.values())


def contenders(unreadable: Iterable[str], on_disk: Sequence[Saved]) -> list[str]:
    """Returns those of the unreadable checkpoints that no later save has seen beaten."""
    witnesses = [saved for saved in on_disk if saved.rules.contenders is not None]
    last = max(witnesses, key=lambda saved: saved.written, default=Saved(""))
    unbeaten = []
    for prefix in unreadable:
        is_later = layout.step_or_zero(prefix) >= (last.number or 0)
        if is_later or files.split(prefix)[1] in (last.rules.contenders or ()):
            unbeaten.append(prefix)
    return unbeaten


@dataclasses.dataclass(frozen=True)
class Retention:
    """A manager's rules. What earlier runs asked to keep stays protected."""

    max_to_keep: int | None
    keep_every_n_hours: float | None = None
    keep_every_n_steps: int | None = None
    keep_unevaluated: int = 0
    ranking: Ranking | None = None

    def prune(self, history: History, on_disk: Sequence[Saved]) -> tuple[History, Pruning]:
        """Returns the history without what is too old, and what may be deleted.

        A checkpoint without a time is another program's. One that is not in `on_disk` cannot be
        read, and may be the best, half copied. Both leave the list and stay on disk.
        """
        listed = self.latest(history) | self.wanted(history, on_disk)
        dropped = {prefix: time for prefix, time in history.listed.items() if prefix not in listed}
        hourly, last_preserved = self.hourly(dropped, history.last_preserved)
        readable = {saved.prefix for saved in on_disk}
        unknown = {prefix for prefix, time in dropped.items() if not time or prefix not in readable}
        kept = listed | hourly | self.milestones(on_disk) | unknown
        remaining = {prefix: time for prefix, time in history.listed.items() if prefix in listed}
        return History(remaining, last_preserved), Pruning(list(dropped), kept)

    def latest(self, history: History) -> set[str]:
        return set(list(history.listed)[-(self.max_to_keep or 0) :])

    def wanted(self, history: History, on_disk: Sequence[Saved]) -> set[str]:
        """Returns what stays on the list whatever its age."""
        return self.best(on_disk) | self.unevaluated(history, on_disk)

    def best(self, on_disk: Sequence[Saved]) -> set[str]:
        rankings = self.rankings(on_disk)
        of_all_time = [ranking._replace(since=0) for ranking in rankings if ranking.since]
        prefixes: set[str] = set()
        for ranking in rankings + of_all_time:
            prefixes.update(saved.prefix for saved in ranking.best(on_disk))
        if rankings:
            prefixes.update(saved.prefix for saved in on_disk if saved.has_unreadable_report)
        return prefixes | _extremes_of_unknown_rankings(on_disk, rankings)

    def unevaluated(self, history: History, on_disk: Sequence[Saved]) -> set[str]:
        waiting = {saved.prefix for saved in on_disk if not saved.is_evaluated}
        newest_first = [prefix for prefix in list(history.listed)[::-1] if prefix in waiting]
        return set(newest_first[: self.keep_unevaluated])

    def hourly(self, dropped: Mapping[str, float], last_preserved: float) -> tuple[set[str], float]:
        """Returns those to keep for `keep_every_n_hours`, and the time of the last such."""
        prefixes = set()
        for prefix, time in dropped.items():
            if self.keep_every_n_hours and time - self.keep_every_n_hours * 3600 >= last_preserved:
                prefixes.add(prefix)
                last_preserved = time
        return prefixes, last_preserved

    def milestones(self, on_disk: Sequence[Saved]) -> set[str]:
        """Returns the first checkpoint at or past each multiple of `keep_every_n_steps`."""
        prefixes = set()
        periods = {self.keep_every_n_steps, *(s.rules.keep_every_n_steps for s in on_disk)}
        for every in filter(None, periods):
            firsts: dict[int, Saved] = {}
            for saved in sorted(on_disk, key=lambda saved: (saved.progress, saved.written)):
                if not 0 < saved.progress < every:
                    firsts.setdefault(saved.progress // every, saved)
            for saved in firsts.values():
                if every in (self.keep_every_n_steps, saved.rules.keep_every_n_steps):
                    prefixes.add(saved.prefix)
        return prefixes

    def rankings(self, on_disk: Iterable[Saved]) -> list[Ranking]:
        if self.ranking is None:
            return rankings_of(on_disk)
        return rankings_of(on_disk, self.ranking)

    def rules(self, on_disk: Sequence[Saved], unreadable: Iterable[str]) -> Rules:
        """Returns what the next checkpoint records."""
        rules = Rules(self.rankings(on_disk), self.keep_every_n_steps)
        if self.keep_unevaluated and self.max_to_keep:
            rules = rules._replace(backlog=max(self.keep_unevaluated, self.max_to_keep))
        if self.ranking:
            prefixes = [*self.best(on_disk), *contenders(unreadable, on_disk)]
            names = sorted(files.split(prefix)[1] for prefix in prefixes)
            rules = rules._replace(best_metric=self.ranking.metric, contenders=names)
        return rules


def _extremes_of_unknown_rankings(on_disk: Sequence[Saved], known: Sequence[Ranking]) -> set[str]:
    """Where the ranking was not recorded, either end of any saved metric may be the best."""
    unknown = []
    metrics: set[str] = set()
    for saved in on_disk:
        if saved.rules.unranked_metrics and not any(r.metric in saved.metrics for r in known):
            unknown.append(saved)
            metrics.update(saved.rules.unranked_metrics)
    prefixes: set[str] = set()
    for metric in metrics:
        for mode in ("min", "max"):
            prefixes.update(saved.prefix for saved in Ranking(metric, mode, 1).best(unknown))
    return prefixes
