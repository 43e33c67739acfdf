"""The facts that `ls` shows: of each checkpoint in a directory, and of each run in a folder."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from tf_ckpt_ext._src import errors
from tf_ckpt_ext._src.cli.inspection import Row
from tf_ckpt_ext._src.fit.progress import Progress
from tf_ckpt_ext._src.manager import resume_check
from tf_ckpt_ext._src.retention import policies, survey
from tf_ckpt_ext._src.runtime import text
from tf_ckpt_ext._src.state import plain_state
from tf_ckpt_ext._src.storage import files, layout, locate
from tf_ckpt_ext._src.storage.bundle import Bundle
from tf_ckpt_ext._src.storage.view import DirectoryView

_DEPTH = 3


def under(folder: str, depth: int = _DEPTH) -> Iterator[str]:
    """The directories with checkpoints at or below `folder`."""
    view = DirectoryView(folder)
    if view.state or view.checkpoint_names:
        yield folder
    elif depth:
        for name in sorted(view.names, key=text.in_order):
            if files.is_directory(view.path(name)) and not layout.is_staging_name(name):
                yield from under(view.path(name), depth - 1)


def summary(directory: str) -> Row:
    """The row of a run's latest checkpoint, with the metrics of its best if it has one."""
    rows = checkpoints(directory)
    latest = next((row for row in rows if row["latest"]), rows[-1])
    best = next((row for row in rows if row["best"]), None)
    problems = "\n".join(row["problem"] for row in rows if "problem" in row)
    return {
        **latest,
        "run": directory,
        "best": best and best["name"],
        "metrics": (best or latest)["metrics"],
        **({"problem": problems} if problems else {}),
    }


def _of_fit(bundle: Bundle) -> Row | None:
    fields = plain_state.stored_fields(bundle, "fit")
    if not fields.get("progress"):
        return None
    progress = Progress.decode(fields["progress"], f"The progress of tce.fit in {bundle.prefix}")
    status = "unfinished" if progress.epoch < progress.epochs else "finished"
    if progress.stopped_among is not None:
        status = f"stopped by {progress.stopper}"
    return {
        "epoch": progress.epoch + progress.is_in_epoch,
        "epochs": progress.epochs or None,  # Release 0.2 did not record it.
        "status": status if progress.epochs or progress.stopped_among is not None else None,
    }


def checkpoints(path: str) -> list[Row]:
    """One row for each checkpoint. Looks at indexes and file sizes, not at checksums."""
    view, prefixes = locate.all_of(path)
    is_directory = locate.as_directory(path) is not None
    listed = view.catalog.listed if is_directory else []
    if is_directory:
        aside = {view.path(name) for name in view.v2_files if layout.parse(name).set_aside}
        prefixes = [*sorted(aside.difference(prefixes)), *prefixes]
    rows, on_disk = [], []
    descriptions = locate.read_each(view, prefixes, survey.describe)
    for prefix, saved in zip(prefixes, descriptions, strict=True):
        name = layout.parse(prefix)
        statuses = list(filter(None, survey.statuses_of(view, prefix)))
        reason = None if prefix in listed[-1:] else name.set_aside
        row: Row = {
            "name": files.split(prefix)[1],
            "prefix": prefix,
            "step": name.step,
            "time": max((status.modified_nanoseconds / 1e9 for status in statuses), default=None),
            "size": sum(status.size for status in statuses),
            "state": "ok",
            "latest": listed[-1:] == [prefix],
            "set_aside": None if reason == layout.BEST else reason,
            "metrics": {},
        }
        rows.append(row)
        try:
            if isinstance(saved, Exception):  # This read waits for a writer, and says more.
                saved = locate.read(prefix, survey.describe)
        except (errors.CorruptCheckpointError, errors.CheckpointNotFoundError) as error:
            if not is_directory and not statuses:
                raise
            row["state"] = "damaged"
            if not reason:
                row["problem"] = str(error)
            continue
        saved = survey.with_report(saved, view)
        if row["latest"]:
            row["resume_check"] = resume_check.last_result(view.directory)
            with contextlib.suppress(errors.CheckpointError):  # The State may be another program's.
                row["fit"] = locate.read(prefix, _of_fit)
        row.update(
            metrics=dict(saved.metrics), state="damaged" if reason == layout.DAMAGED else "ok"
        )
        if not row["set_aside"]:
            on_disk.append(saved._replace(written=row["time"] or 0))
    rankings = policies.Retention(None).rankings(on_disk)
    best = {saved.prefix for ranking in rankings for saved in ranking.best(on_disk)[:1]}
    return [{**row, "best": row["prefix"] in best} for row in rows]
