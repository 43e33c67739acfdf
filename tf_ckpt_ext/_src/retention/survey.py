"""What the checkpoints in a directory say about themselves, and what was reported of them."""

from __future__ import annotations

from collections.abc import Iterable

from tf_ckpt_ext._src.retention import legacy
from tf_ckpt_ext._src.retention.policies import Ranking, Rules, Saved
from tf_ckpt_ext._src.storage import files, layout, locate, records
from tf_ckpt_ext._src.storage.bundle import Bundle
from tf_ckpt_ext._src.storage.reports import Reports
from tf_ckpt_ext._src.storage.view import DirectoryView

_METRICS_KEY = records.PREFIX + "metrics"
_METRICS = records.Kind({"metrics": {str: int | float}})
_RETENTION_KEY = records.PREFIX + "retention"
_RETENTION = records.Kind(
    {
        "rankings": [(str, str, int)],
        **dict.fromkeys(["keep_every_n_steps", "step", "backlog"], int | None),
        "best_metric": str | None,
        "since": records.Optional({str: int}),
        "contenders": records.Optional([str]),
    }
)

Statuses = list[files.Status | None]  # Of a checkpoint's files.


class Survey:
    """Only a checkpoint whose files have changed is read again. It never waits for a writer."""

    def __init__(self) -> None:
        self._known: dict[str, tuple[Statuses, Saved]] = {}
        self.unreadable: list[str] = []  # Those that had files at the last look.

    def look(self, view: DirectoryView, prefixes: Iterable[str]) -> list[Saved]:
        """Returns those of `prefixes` that can be read."""
        statuses = {prefix: statuses_of(view, prefix) for prefix in prefixes}
        known = {p: pair for p, pair in self._known.items() if statuses.get(p) == pair[0]}
        unknown = [prefix for prefix in statuses if prefix not in known]
        for prefix, saved in zip(unknown, locate.read_each(view, unknown, describe), strict=True):
            if isinstance(saved, Saved):
                known[prefix] = _dated(saved, statuses[prefix])
        self._known = known
        self.unreadable = [prefix for prefix in unknown if prefix not in known and statuses[prefix]]
        reports = Reports(view)
        return [with_reports(saved, reports) for _, saved in known.values()]

    def add(self, saved: Saved, statuses: Statuses) -> None:
        """Spares the next look the parsing of an index."""
        self._known = {**self._known, saved.prefix: _dated(saved, statuses)}


def statuses_of(view: DirectoryView, prefix: str) -> Statuses:
    return [files.status(path) for path in view.paths(prefix)]


def _dated(saved: Saved, statuses: Statuses) -> tuple[Statuses, Saved]:
    times = [status.modified_nanoseconds for status in statuses if status]
    return statuses, saved._replace(written=max(times, default=0) / 1e9)


def records_of(new: Saved) -> dict[str, str]:
    """Returns what `describe` will read, by key."""
    by_key = {}
    if new.metrics:
        by_key[_METRICS_KEY] = _METRICS.encode(metrics=new.metrics)
    rules = new.rules
    if new.metrics or new.step is not None or any(rules):
        by_key[_RETENTION_KEY] = _RETENTION.encode(
            step=new.step,
            rankings=[(ranking.metric, ranking.mode, ranking.keep) for ranking in rules.rankings],
            since={ranking.metric: ranking.since for ranking in rules.rankings},
            keep_every_n_steps=rules.keep_every_n_steps,
            best_metric=rules.best_metric,
            backlog=rules.backlog,
            contenders=rules.contenders,
        )
    return by_key


def describe(bundle: Bundle) -> Saved:
    """Returns what a checkpoint says about itself.

    The time of its writing is left to the caller.
    """
    metrics = (bundle.record(_METRICS_KEY, _METRICS) or {}).get("metrics", {})
    record = bundle.record(_RETENTION_KEY, _RETENTION) or {}
    if "best_metric" in record:
        rules = _rules(record)
    else:
        rules = legacy.rules(record, metrics)
    number = layout.parse(bundle.prefix).step
    step = record.get("step")
    return Saved(bundle.prefix, number, step, metrics=metrics, rules=rules, digest=bundle.digest)


def _rules(record: records.Record) -> Rules:
    since = record.get("since") or {}
    rankings = []
    for metric, mode, keep in record["rankings"]:
        rankings.append(Ranking(metric, mode, keep, since.get(metric, 0)))
    return Rules(
        rankings,
        keep_every_n_steps=record.get("keep_every_n_steps"),
        best_metric=record["best_metric"],
        backlog=record.get("backlog"),
        contenders=record.get("contenders"),
    )


def with_reports(saved: Saved, reports: Reports) -> Saved:
    for report in reports.read(saved.prefix, saved.digest):
        if report is None:
            saved = saved._replace(has_unreadable_report=True)
        else:
            saved = saved._replace(metrics={**saved.metrics, **report}, has_report=True)
    return saved
