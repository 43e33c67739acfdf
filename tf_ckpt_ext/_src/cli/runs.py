"""The facts that `ls` shows: of each checkpoint in a directory, and of each run in a folder."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from tf_ckpt_ext._src import errors
from tf_ckpt_ext._src.cli.inspection import Row
from tf_ckpt_ext._src.fit.progress import Progress
from tf_ckpt_ext._src.manager import resume_check
from tf_ckpt_ext._src.retention import ledger, policies, survey
from tf_ckpt_ext._src.retention.policies import Saved
from tf_ckpt_ext._src.runtime import text
from tf_ckpt_ext._src.saveables import python_state
from tf_ckpt_ext._src.storage import files, layout, locate
from tf_ckpt_ext._src.storage.bundle import Bundle
from tf_ckpt_ext._src.storage.reports import Reports
from tf_ckpt_ext._src.storage.view import DirectoryView

_DEPTH = 3


def under(folder: str, depth: int = _DEPTH) -> Iterator[str]:
    """Yields the directories with checkpoints at or below `folder`."""
    view = DirectoryView(folder)
    if view.state or view.checkpoint_names:
        yield folder
    elif depth:
        for name in sorted(view.names, key=text.in_order):
            if files.is_directory(view.path(name)) and not layout.is_staging_name(name):
                yield from under(view.path(name), depth - 1)


def summary(directory: str) -> Row:
    """Returns the row of a run's latest checkpoint, with the metrics of its best if it has one."""
    rows = checkpoints(directory)
    latest = next((row for row in rows if row["latest"]), rows[-1])
    summary = {**latest, "run": directory, "best": None}
    if best := next((row for row in rows if row["best"]), None):
        summary.update(best=best["name"], metrics=best["metrics"])
    if problems := [row["problem"] for row in rows if "problem" in row]:
        summary["problem"] = "\n".join(problems)
    return summary


def _fit_status(bundle: Bundle) -> Row | None:
    fields = python_state.stored_fields(bundle, "fit")
    if not fields.get("progress"):
        return None
    progress = Progress.decode(fields["progress"], f"The progress of tce.fit in {bundle.prefix}")
    return {
        "epoch": progress.epoch + 1 if progress.is_in_epoch else progress.epoch,
        "epochs": progress.epochs or None,  # A record may lack it.
        "status": _describe_status(progress),
    }


def _describe_status(progress: Progress) -> str | None:
    if progress.stopped_among is not None:
        return f"stopped by {progress.stopper}"
    if not progress.epochs:
        return None
    if progress.epoch < progress.epochs:
        return "unfinished"
    return "finished"


def checkpoints(path: str) -> list[Row]:
    """Returns one row for each checkpoint. Looks at indexes and file sizes, not at checksums."""
    view, prefixes = locate.all_of(path)
    latest = []
    if locate.as_directory(path):
        latest = view.catalog.listed[-1:]
        prefixes = [*sorted(set(view.set_aside()).difference(prefixes)), *prefixes]
    elif not view.paths(prefixes[0]):
        locate.read(prefixes[0], survey.describe)  # Raises, unless a save is under way.
    readable = {saved.prefix: saved for saved in survey.Survey().look(view, prefixes)}
    noted = ledger.read(view)
    rows = []
    on_disk = []
    for prefix in prefixes:
        row = _row(view, prefix, noted, is_latest=prefix in latest)
        rows.append(row)
        saved = _add_contents(row, view, readable.get(prefix))
        if saved and row["set_aside"] in (None, layout.SPARED):
            on_disk.append(saved)
    best: set[str] = set()
    for ranking in policies.rankings_of(on_disk):
        best.update(saved.prefix for saved in ranking.best(on_disk)[:1])
    return [{**row, "best": row["prefix"] in best} for row in rows]


def _row(view: DirectoryView, prefix: str, noted: ledger.Ledger, *, is_latest: bool) -> Row:
    """Returns what the directory says of a checkpoint."""
    name = files.split(prefix)[1]
    _, number, reason = layout.parse(name)
    statuses = list(filter(None, survey.statuses_of(view, prefix)))
    return {
        "name": name,
        "prefix": prefix,
        "step": number,
        "time": max((status.modified_nanoseconds / 1e9 for status in statuses), default=None),
        "size": sum(status.size for status in statuses),
        "state": "damaged" if reason == layout.DAMAGED and not is_latest else "ok",
        "latest": is_latest,
        "set_aside": None if is_latest or reason == layout.BEST else reason,
        "spared": [entry.reason for entry in noted.spared if entry.name == layout.as_written(name)],
        "non_finite": noted.is_non_finite(prefix),
        "metrics": {},
    }


def _add_contents(row: Row, view: DirectoryView, saved: Saved | None) -> Saved | None:
    """Adds what a checkpoint says of itself. `saved` is that, if it could be read at once."""
    prefix = row["prefix"]
    try:
        if saved is None:  # This read waits for a writer, and says more.
            saved = survey.with_reports(locate.read(prefix, survey.describe), Reports(view))
    except (errors.CorruptCheckpointError, errors.CheckpointNotFoundError) as error:
        row["state"] = "damaged"
        if row["set_aside"] in (None, *layout.VALUED):
            row["problem"] = str(error)
        return None
    row["metrics"] = dict(saved.metrics)
    if saved.step is not None:
        row["step"] = saved.step
    if row["latest"]:
        row["resume_check"] = resume_check.last_result(view.directory)
        with contextlib.suppress(errors.CheckpointError):  # The State may be another program's.
            row["fit"] = locate.read(prefix, _fit_status)
    return saved
