"""The tf-ckpt command: what it prints."""

from __future__ import annotations

import argparse
import dataclasses
import json
import logging
import math
import pathlib
import shutil
import sys
import tempfile
import time
import unicodedata
from collections.abc import Sequence
from typing import TextIO

import numpy as np
import tensorflow as tf

from tf_ckpt_ext._src import errors, verification
from tf_ckpt_ext._src.cli import inspection, rehearsal, runs
from tf_ckpt_ext._src.runtime import text
from tf_ckpt_ext._src.snapshots import contents
from tf_ckpt_ext._src.storage import layout, locate
from tf_ckpt_ext._src.warm_start import keras_files

GOOD = 0
BAD = 1
MISUSE = 2
Result = tuple[int, object, list[str]]  # The exit code, the JSON, and the same in lines.


def run(arguments: argparse.Namespace) -> int:
    progress = _ProgressLine()
    try:
        try:
            code, data, lines = _COMMANDS[arguments.command](arguments, progress)
        finally:
            progress.clear()
    except (errors.CheckpointError, tf.errors.OpError, OSError) as error:
        _emit(f"tf-ckpt: {error}".split("\n"), sys.stderr)
        if arguments.json:
            print(json.dumps({"error": str(error)}))
        is_damage = isinstance(error, errors.CorruptCheckpointError | errors.SnapshotError)
        if is_damage:
            return BAD
        return MISUSE
    _emit(_as_json(data) if arguments.json else lines, sys.stdout)
    return code


def _emit(lines: Sequence[str], stream: TextIO) -> None:
    encoding = stream.encoding or "utf-8"
    for line in lines:
        print(
            text.printable(line).encode(encoding, "backslashreplace").decode(encoding), file=stream
        )


def take_over_warnings() -> None:
    logger = logging.getLogger("absl")
    logger.handlers = [_Warnings()]
    logger.propagate = False


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _emit(f"tf-ckpt: {record.getMessage()}".split("\n"), sys.stderr)


class _ProgressLine:
    """A line on a terminal's stderr, once the work has taken a moment."""

    def __init__(self) -> None:
        self._next = time.monotonic() + 0.25 if sys.stderr.isatty() else math.inf
        self._shown = False

    def __call__(self, what: str, done: int, total: int) -> None:
        if time.monotonic() > self._next:
            self._next = time.monotonic() + 0.1
            self._shown = True
            line = f"{done / max(total, 1):4.0%} {text.printable(what)[-70:]}"
            print(f"\r{line}\033[K", end="", file=sys.stderr, flush=True)

    def clear(self) -> None:
        if self._shown:
            print("\r\033[K", end="", file=sys.stderr, flush=True)


def _refuse_snapshot(path: str) -> None:
    if contents.is_snapshot(path):
        raise errors.CheckpointError(
            f"{path} is a dataset snapshot, not a checkpoint. `show` and `verify` take one."
        )


def _ls(arguments: argparse.Namespace, progress: _ProgressLine) -> Result:
    _refuse_snapshot(arguments.dir)
    folder = locate.as_directory(arguments.dir)
    run_directories = []
    if folder and folder[0] == arguments.dir:
        run_directories = list(runs.under(folder[0]))
    if run_directories in ([], [arguments.dir]):
        rows = runs.checkpoints(arguments.dir)
        lines = _checkpoint_lines(rows)
    else:
        rows = list(map(runs.summary, run_directories))
        lines = _run_lines(rows)
    problems = [row["problem"] for row in rows if "problem" in row]
    lines += [line for problem in problems for line in ["", *problem.split("\n")]]
    return BAD if problems else GOOD, rows, lines


def _checkpoint_lines(rows: Sequence[runs.Row]) -> list[str]:
    cells = []
    for row in rows:
        cells.append(
            [
                row["name"],
                _number(row["step"]),
                time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(row["time"]))
                if row["time"]
                else "-",
                _size(row["size"]),
                _state(row),
                _metrics(row),
            ]
        )
    metrics = "METRICS" if any(row["metrics"] for row in rows) else ""
    lines = _table(["NAME", ">STEP", "TIME", ">SIZE", "STATE", metrics], cells)
    lines += [f"tce.fit: {_progress(row)}." for row in rows if row.get("fit")]
    checks = filter(None, (row.get("resume_check") for row in rows))
    return lines + [f"The check of the last resume: {check}." for check in checks]


def _state(row: runs.Row) -> str:
    words = [row["state"]]
    if row["non_finite"]:
        words.append("not finite")
    words += [mark for mark in ("latest", "best") if row[mark]]
    words += [f"spared: {reason}" for reason in row["spared"]]
    if row["set_aside"] == layout.FINAL:
        words.append("returned by fit")
    elif row["set_aside"] and not row["spared"]:
        words.append("set aside")
    return ", ".join(words)


def _run_lines(rows: Sequence[runs.Row]) -> list[str]:
    cells = []
    for row in rows:
        cells.append(
            [
                row["run"],
                row["name"],
                _progress(row) if row.get("fit") else row["state"],
                row.get("resume_check") or "-",
                row["best"] or "-",
                _metrics(row),
            ]
        )
    return _table(["RUN", "LATEST", "STATE", "LAST RESUME", "BEST", "METRICS"], cells)


def _metrics(row: runs.Row) -> str:
    return " ".join(f"{name}={_number(value)}" for name, value in row["metrics"].items())


def _progress(row: runs.Row) -> str:
    fit = row["fit"]
    progress = f"epoch {fit['epoch']}"
    if fit["epochs"]:
        progress += f" of {fit['epochs']}"
    if fit["status"]:
        progress += f", {fit['status']}"
    return progress


def _show(arguments: argparse.Namespace, progress: _ProgressLine) -> Result:
    if contents.is_snapshot(arguments.path):
        facts = inspection.snapshot(arguments.path)
        shown = {**facts, "size": _size(facts["size"])}
        return GOOD, facts, [f"{name:<14}{value}" for name, value in shown.items()]
    if arguments.tensor is not None:
        values = keras_files.read(arguments.path, lambda b: inspection.values(b, arguments.tensor))
        data = None
        if arguments.json:
            data = {"name": arguments.tensor, "values": values.tolist()}
        return GOOD, data, np.array2string(values, threshold=10_000).split("\n")
    prefix, rows = keras_files.read(
        arguments.path,
        lambda b: (b.prefix, inspection.tensors(b, arguments.filter, arguments.stats, progress)),
    )
    stats = ["min", "max", "mean", "nans"] if arguments.stats else []
    cells = []
    for row in rows:
        cells.append(
            [row["name"], row["dtype"], str(row["shape"]), _size(row["size"])]
            + [_number(row[name]) for name in stats]
            + [row.get("variable", "")]
        )
    titles = ["NAME", "DTYPE", "SHAPE", ">SIZE", *(f">{name.upper()}" for name in stats)]
    titles.append("VARIABLE" if any("variable" in row for row in rows) else "")
    lines = _table(titles, cells)
    lines.append(f"{len(rows):,} tensors, {_size(sum(row['size'] for row in rows))}, in {prefix}")
    return GOOD, {"prefix": prefix, "tensors": rows}, lines


def _verify(arguments: argparse.Namespace, progress: _ProgressLine) -> Result:
    results, verdict = verification.check_each(arguments.path, progress)
    report = verification.VerifyReport(results, verdict)
    data = {"ok": report.ok, "problems": report.problems, "checked": list(results)}
    return GOOD if report.ok else BAD, data, str(report).split("\n")


def _diff(arguments: argparse.Namespace, progress: _ProgressLine) -> Result:
    _refuse_snapshot(arguments.a)
    _refuse_snapshot(arguments.b)
    difference = locate.read(
        arguments.a,
        lambda a: locate.read(arguments.b, lambda b: inspection.difference(a, b, progress)),
    )
    cells = [[name, kind] for kind in ("removed", "added") for name in difference[kind]]
    cells += [[change["name"], _change(change)] for change in difference["changed"]]
    if not cells and difference["passed_over"]:
        return (
            GOOD,
            difference,
            ["identical, but for the state of iterators, which is not compared"],
        )
    if not cells:
        return GOOD, difference, ["identical"]
    rows = [[name, change, difference["variables"].get(name, "")] for name, change in cells]
    return (
        BAD,
        difference,
        _table(["NAME", "CHANGE", "VARIABLE" if difference["variables"] else ""], rows),
    )


def _change(change: runs.Row) -> str:
    for kind in ("shape", "dtype"):
        if kind in change:
            return "{} {} -> {}".format(kind, *change[kind])
    if change["largest_difference"] is None:
        return "differs"
    return f"largest difference {_number(change['largest_difference'])}"


def _rehearse(arguments: argparse.Namespace, progress: _ProgressLine) -> Result:
    def say(line: str) -> None:
        _emit([line], sys.stderr)

    folder = tempfile.mkdtemp(prefix="tf-ckpt-rehearsal-")
    try:
        outcome = rehearsal.rehearse(
            arguments.words, pathlib.Path(folder), arguments.environment, say, arguments.signal
        )
    finally:
        if arguments.keep:
            say(f"The runs are kept in {folder}.")
        else:
            shutil.rmtree(folder, ignore_errors=True)
    data = {**dataclasses.asdict(outcome), "kept": folder if arguments.keep else None}
    return GOOD if outcome.verdict == rehearsal.IDENTICAL else BAD, data, outcome.lines()


_COMMANDS = {"ls": _ls, "show": _show, "verify": _verify, "diff": _diff, "rehearse": _rehearse}


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    """A title that starts with ">" is set to the right."""
    cells = [
        [title.lstrip(">") for title in header],
        *([*map(text.printable, row)] for row in rows),
    ]
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]

    def pad(cell: str, width: int, title: str) -> str:
        gap = " " * (width - _width(cell))
        if title.startswith(">"):
            return gap + cell
        return cell + gap

    return ["  ".join(map(pad, row, widths, header)).rstrip() for row in cells]


def _width(cell: str) -> int:
    spacing = [character for character in cell if not unicodedata.combining(character)]
    wide = [character for character in spacing if unicodedata.east_asian_width(character) in "WF"]
    return len(spacing) + len(wide)


def _number(value: object) -> str:
    if value is None:
        return "-"
    if isinstance(value, float):
        return f"{value:.6g}"
    return str(value)


def _size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            if unit == "B":
                return f"{size:.0f} B"
            return f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"


def _as_json(data: object) -> list[str]:
    """Strict JSON has no NaN, infinity, bytes or complex number, so those become strings."""

    def plain(leaf: object) -> object:
        if isinstance(leaf, bytes):
            return leaf.decode(errors="backslashreplace")
        is_finite = isinstance(leaf, float) and math.isfinite(leaf)
        if is_finite or isinstance(leaf, int | str | None):
            return leaf
        return str(leaf)

    return json.dumps(tf.nest.map_structure(plain, data), indent=2).split("\n")
