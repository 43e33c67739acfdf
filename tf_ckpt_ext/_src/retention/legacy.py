"""The rules of the checkpoints that releases 0.1 to 0.3 saved."""

from __future__ import annotations

from collections.abc import Iterable

from tf_ckpt_ext._src.retention import modes
from tf_ckpt_ext._src.retention.policies import Ranking, Rules
from tf_ckpt_ext._src.storage import records


def rules(record: records.Record, metrics: Iterable[str]) -> Rules:
    """Release 0.1 recorded no rules. In 0.2 and 0.3 "min" was the default, for an accuracy too."""
    if not record:
        return Rules(unranked_metrics=tuple(metrics))
    rankings = []
    for metric, mode, keep in record["rankings"]:
        rankings.append(Ranking(metric, "max" if modes.by_name(metric) == "max" else mode, keep))
    best_metric = rankings[-1].metric if rankings else None
    return Rules(rankings, record.get("keep_every_n_steps"), best_metric)
