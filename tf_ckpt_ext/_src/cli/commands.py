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
from collections.abc import Sequence
from typing import TextIO

import numpy as np
import tensorflow as tf

from tf_ckpt_ext._src import errors, verification
from tf_ckpt_ext._src.cli import formatting, inspection, rehearsal, runs
from tf_ckpt_ext._src.runtime import text
from tf_ckpt_ext._src.snapshots import contents
from tf_ckpt_ext._src.storage import layout, locate
from tf_ckpt_ext._src.storage.bundle import Bundle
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
        if isinstance(error, errors.CorruptCheckpointError | errors.SnapshotError):
            return BAD
        return MISUSE
    if arguments.json:
        lines = formatting.json_lines(data)
    _emit(lines, sys.stdout)
    return code


def _emit(lines: Sequence[str], stream: TextIO) -> None:
    encoding = stream.encoding or "utf-8"
    for line in lines:
        encodable = text.printable(line).encode(encoding, "backslashreplace").decode(encoding)
        print(encodable, file=stream)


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
    code = GOOD
    for row in rows:
        if "problem" in row:
            code = BAD
            lines += ["", *row["problem"].split("\n")]
    return code, rows, lines


def _checkpoint_lines(rows: Sequence[runs.Row]) -> list[str]:
    cells = []
    remarks = []
    for row in rows:
        step = formatting.number(row["step"])
        when = formatting.local_time(row["time"])
        size = formatting.size(row["size"])
        cells.append([row["name"], step, when, size, _state(row), _metrics(row)])
        if row.get("fit"):
            remarks.append(f"tce.fit: {_progress(row)}.")
        if row.get("resume_check"):
            remarks.append(f"The check of the last resume: {row['resume_check']}.")
    header = ["NAME", ">STEP", "TIME", ">SIZE", "STATE", "METRICS"]
    return formatting.table_with_notes(header, cells) + remarks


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
        state = _progress(row) if row.get("fit") else row["state"]
        last_resume = row.get("resume_check") or "-"
        best = row["best"] or "-"
        cells.append([row["run"], row["name"], state, last_resume, best, _metrics(row)])
    return formatting.table(["RUN", "LATEST", "STATE", "LAST RESUME", "BEST", "METRICS"], cells)


def _metrics(row: runs.Row) -> str:
    return " ".join(f"{name}={formatting.number(value)}" for name, value in row["metrics"].items())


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
        return _show_snapshot(arguments.path)
    if arguments.tensor is not None:
        return _show_values(arguments)

    def read(bundle: Bundle) -> tuple[str, list[inspection.Row]]:
        rows = inspection.tensors(bundle, arguments.filter, arguments.stats, progress)
        return bundle.prefix, rows

    prefix, rows = keras_files.read(arguments.path, read)
    stats = ["min", "max", "mean", "nans"] if arguments.stats else []
    cells = []
    for row in rows:
        facts = [row["name"], row["dtype"], str(row["shape"]), formatting.size(row["size"])]
        numbers = [formatting.number(row[name]) for name in stats]
        cells.append([*facts, *numbers, row.get("variable", "")])
    titles = [f">{name.upper()}" for name in stats]
    header = ["NAME", "DTYPE", "SHAPE", ">SIZE", *titles, "VARIABLE"]
    lines = formatting.table_with_notes(header, cells)
    total = formatting.size(sum(row["size"] for row in rows))
    lines.append(f"{len(rows):,} tensors, {total}, in {prefix}")
    return GOOD, {"prefix": prefix, "tensors": rows}, lines


def _show_snapshot(path: str) -> Result:
    facts = inspection.snapshot(path)
    shown = {**facts, "size": formatting.size(facts["size"])}
    return GOOD, facts, [f"{name:<14}{value}" for name, value in shown.items()]


def _show_values(arguments: argparse.Namespace) -> Result:
    name = arguments.tensor
    values = keras_files.read(arguments.path, lambda bundle: inspection.values(bundle, name))
    data = None
    if arguments.json:  # A list of all the values can be large.
        data = {"name": name, "values": values.tolist()}
    return GOOD, data, np.array2string(values, threshold=10_000).split("\n")


def _verify(arguments: argparse.Namespace, progress: _ProgressLine) -> Result:
    results, verdict = verification.check_each(arguments.path, progress)
    report = verification.VerifyReport(results, verdict)
    data = {"ok": report.ok, "problems": report.problems, "checked": list(results)}
    return GOOD if report.ok else BAD, data, str(report).split("\n")


def _diff(arguments: argparse.Namespace, progress: _ProgressLine) -> Result:
    _refuse_snapshot(arguments.a)
    _refuse_snapshot(arguments.b)

    def compare_with_second(first: Bundle) -> inspection.Row:
        return locate.read(
            arguments.b, lambda second: inspection.difference(first, second, progress)
        )

    difference = locate.read(arguments.a, compare_with_second)
    changes = dict.fromkeys(difference["removed"], "removed")
    changes.update(dict.fromkeys(difference["added"], "added"))
    for change in difference["changed"]:
        changes[change["name"]] = _change(change)
    if changes:
        variables = difference["variables"]
        cells = [[name, change, variables.get(name, "")] for name, change in changes.items()]
        return BAD, difference, formatting.table_with_notes(["NAME", "CHANGE", "VARIABLE"], cells)
    verdict = "identical"
    if difference["passed_over"]:
        verdict += ", but for the state of iterators, which is not compared"
    return GOOD, difference, [verdict]


def _change(change: runs.Row) -> str:
    for kind in ("shape", "dtype"):
        if kind in change:
            return "{} {} -> {}".format(kind, *change[kind])
    if change["largest_difference"] is None:
        return "differs"
    return f"largest difference {formatting.number(change['largest_difference'])}"


def _rehearse(arguments: argparse.Namespace, progress: _ProgressLine) -> Result:
    def say(line: str) -> None:
        _emit([line], sys.stderr)

    folder = tempfile.mkdtemp(prefix="tf-ckpt-rehearsal-")
    kept = None
    try:
        outcome = rehearsal.rehearse(
            arguments.words, pathlib.Path(folder), arguments.environment, say, arguments.signal
        )
    finally:
        if arguments.keep:
            kept = folder
            say(f"The runs are kept in {folder}.")
        else:
            shutil.rmtree(folder, ignore_errors=True)
    data = {**dataclasses.asdict(outcome), "kept": kept}
    return GOOD if outcome.verdict == rehearsal.IDENTICAL else BAD, data, outcome.lines()


_COMMANDS = {"ls": _ls, "show": _show, "verify": _verify, "diff": _diff, "rehearse": _rehearse}
