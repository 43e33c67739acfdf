"""What the checkpoints in a directory say about themselves, and what was reported of them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from tf_ckpt_ext._src.retention.policies import Ranking, Saved
from tf_ckpt_ext._src.storage import files, layout, locate, records, reports
from tf_ckpt_ext._src.storage.bundle import Bundle
from tf_ckpt_ext._src.storage.view import DirectoryView

_METRICS_KEY, _RETENTION_KEY = records.PREFIX + "metrics", records.PREFIX + "retention"
_METRICS = records.Kind({"metrics": {str: int | float}})
_RETENTION = records.Kind({"rankings": [(str, str, int)], "keep_every_n_steps": int | None})

Statuses = list[files.Status | None]  # Of a checkpoint's files.


class Survey:
    """Only a checkpoint whose files have changed is read again. It never waits for a writer."""

    def __init__(self) -> None:
        self._known: dict[str, tuple[Statuses, Saved]] = {}

    def look(self, view: DirectoryView, prefixes: Iterable[str]) -> list[Saved]:
        """Those of `prefixes` that can be read."""
        statuses = {prefix: statuses_of(view, prefix) for prefix in prefixes}
        known = {p: pair for p, pair in self._known.items() if statuses.get(p) == pair[0]}
        unknown = [prefix for prefix in statuses if prefix not in known]
        for prefix, saved in zip(unknown, locate.read_each(view, unknown, describe), strict=True):
            if isinstance(saved, Saved):
                known[prefix] = _dated(saved, statuses[prefix])
        self._known = known
        return [with_report(saved, view) for _, saved in known.values()]

    def add(self, saved: Saved, statuses: Statuses) -> None:
        """Spares the next look the parsing of an index."""
        self._known = {**self._known, saved.prefix: _dated(saved, statuses)}


def statuses_of(view: DirectoryView, prefix: str) -> Statuses:
    return [files.status(path) for path in view.paths(prefix)]


def _dated(saved: Saved, statuses: Statuses) -> tuple[Statuses, Saved]:
    times = [status.modified_nanoseconds for status in statuses if status]
    return statuses, saved._replace(written=max(times, default=0) / 1e9)


def records_of(
    metrics: Mapping[str, float], rankings: Sequence[Ranking], keep_every_n_steps: int | None
) -> dict[str, str]:
    """What `describe` will read, by key."""
    found = {_METRICS_KEY: _METRICS.encode(metrics=metrics)} if metrics else {}
    if metrics or rankings or keep_every_n_steps:
        rules = {"rankings": rankings, "keep_every_n_steps": keep_every_n_steps}
        found[_RETENTION_KEY] = _RETENTION.encode(**rules)
    return found


def describe(bundle: Bundle) -> Saved:
    """What a checkpoint says about itself. The time of its writing is left to the caller."""
    number = layout.parse(bundle.prefix).step
    metrics = (bundle.record(_METRICS_KEY, _METRICS) or {}).get("metrics", {})
    saved = Saved(bundle.prefix, number, metrics=metrics, rankings=None, digest=bundle.digest)
    if record := bundle.record(_RETENTION_KEY, _RETENTION):
        rankings = [Ranking(*row) for row in record["rankings"]]
        return saved._replace(
            rankings=rankings, keep_every_n_steps=record.get("keep_every_n_steps")
        )
    return saved


def with_report(saved: Saved, view: DirectoryView) -> Saved:
    path = reports.path_of(saved.prefix, saved.digest)
    reported = reports.read(path) if files.split(path)[1] in view.names else None
    if reported is None:
        return saved
    return saved._replace(metrics={**saved.metrics, **reported}, is_evaluated=True)
