"""For the processes beside a trainer: an evaluator, and whatever wants the best checkpoint."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Iterator, Mapping
from typing import SupportsFloat

import tensorflow as tf
from absl import logging

from tf_ckpt_ext._src import errors
from tf_ckpt_ext._src.retention import policies, survey
from tf_ckpt_ext._src.retention.policies import Ranking, Saved
from tf_ckpt_ext._src.runtime import background, text
from tf_ckpt_ext._src.storage import files, layout, locate, reports, staging
from tf_ckpt_ext._src.storage.bundle import Bundle
from tf_ckpt_ext._src.storage.view import DirectoryView

_POLL_SECONDS, _SETTLING_SECONDS = 0.5, 0.1
# By prefix, the files of each checkpoint that this process is evaluating, as they were at first.
_handed_out: dict[str, survey.Statuses] = {}


def unevaluated(directory: files.Path, *, timeout: float | None = None) -> Iterator[str]:
    """Yields each intact checkpoint that has no report yet, oldest first, and waits for more.

    >>> path = tce.Checkpoint(v=tf.Variable(1.0)).save("runs/evaluated/ckpt")
    >>> for path in tce.unevaluated("runs/evaluated", timeout=0):
    ...     tce.report_metrics(path, {"bleu": 0.3})
    >>> list(tce.unevaluated("runs/evaluated", timeout=0))
    []

    Args:
        directory: A run's directory, which need not exist yet.
        timeout: Ends after this many seconds without a checkpoint. None waits for ever.

    Returns:
        An iterator of prefixes. It gives a checkpoint once, whether you report on it or not.

    Raises:
        ValueError: `timeout` is negative, or `directory` is a file.
    """
    directory = files.user_path(directory)
    if timeout is not None and not timeout >= 0:
        raise ValueError(f"timeout must be None or at least 0, not {timeout}.")
    if files.size(directory) is not None or layout.exists(directory):
        raise ValueError(f"{directory} is not a directory.")
    return _unevaluated(directory, math.inf if timeout is None else timeout)


def _unevaluated(directory: str, timeout: float) -> Iterator[str]:
    looker, deadline = survey.Survey(), time.monotonic() + timeout
    tried: dict[str, survey.Statuses] = {}
    while True:
        view = DirectoryView(directory)
        finished = [p for p in _prefixes(view) if view.source(p) == p and view.paths(p)]
        statuses = {p: survey.statuses_of(view, p) for p in finished if not _is_set_aside(p)}
        evaluated = {saved.prefix for saved in looker.look(view, statuses) if saved.is_evaluated}
        waiting = [p for p in statuses if p not in evaluated and tried.get(p) != statuses[p]]
        if waiting:
            prefix = min(waiting, key=layout.step_or_zero)
            tried[prefix] = statuses[prefix]
            if _is_intact(prefix, view, statuses[prefix]):
                _handed_out[files.canonical(prefix)] = statuses[prefix]
                yield prefix
                deadline = time.monotonic() + timeout
        elif (left := deadline - time.monotonic()) > 0:
            time.sleep(min(left, _POLL_SECONDS))
        else:
            return


def _prefixes(view: DirectoryView) -> list[str]:
    """Oldest first, without those that are about to be pruned."""
    listed = files.inside(view.catalog.listed, view.directory)
    return [view.path(files.split(prefix)[1]) for prefix in [*view.catalog.scanned, *listed]]


def _is_set_aside(prefix: str) -> bool:
    return layout.parse(prefix).set_aside is not None


def _is_intact(prefix: str, view: DirectoryView, statuses: survey.Statuses) -> bool:
    """Warns of damage, unless that turns out to be the passing work of a writer."""
    (error,) = locate.read_each(view, [prefix], Bundle.require_intact)
    if error is not None:
        time.sleep(_SETTLING_SECONDS)
        if survey.statuses_of(DirectoryView(view.directory), prefix) == statuses and all(statuses):
            logging.warning("Passing over %s. %s", prefix, error)
    return error is None


def report_metrics(path: files.Path, metrics: Mapping[str, SupportsFloat]) -> None:
    """Records an evaluator's result beside a checkpoint. It is on disk when this returns.

    The metrics count for `best_metric`, as those of `save` do. A second report adds to the first.
    If `unevaluated` gave the path and the checkpoint has been overwritten since, it only warns.

    >>> path = tce.Checkpoint(v=tf.Variable(1.0)).save("runs/reported/ckpt")
    >>> tce.report_metrics(path, {"bleu": 0.3})

    Args:
        path: The checkpoint's prefix.
        metrics: Numbers, by name.

    Raises:
        CheckpointNotFoundError: The checkpoint has been pruned or rolled back.
        ValueError: `path` is a directory, or a value is not a number.
    """
    path, numbers = files.user_path(path), policies.as_numbers(metrics)
    if locate.as_directory(path):
        raise ValueError(f"{path} stands for a whole run. Pass the prefix of one checkpoint.")
    try:
        prefix, digest = locate.read(path, lambda bundle: (bundle.prefix, bundle.digest))
        view = DirectoryView.around(prefix)
        statuses = survey.statuses_of(view, prefix)
        if _handed_out.get(files.canonical(prefix), statuses) == statuses:
            report = reports.path_of(prefix, digest)
            with contextlib.suppress(tf.errors.NotFoundError):  # The trainer has just pruned it.
                reports.write(report, {**(reports.read(report) or {}), **numbers})
        elif layout.exists(prefix):
            logging.warning("%s was overwritten meanwhile, so its metrics are dropped.", prefix)
        locate.read(prefix, lambda bundle: None)  # Raises if it is gone by now.
        _handed_out.pop(files.canonical(prefix), None)
    except errors.CheckpointNotFoundError as error:
        raise type(error)(
            f"The metrics were not recorded. {error} If the trainer has pruned it, raise its "
            "keep_unevaluated."
        ) from None
    finally:  # tf.train prunes only the files that it knows.
        staging.prune(reports.orphans(DirectoryView.around(path)))


def best_checkpoint(
    directory: files.Path, metric: str | None = None, mode: str | None = None
) -> str | None:
    """Names the best checkpoint in a directory, by the metrics that were saved or reported.

    >>> manager = tce.CheckpointManager(tce.Checkpoint(), "runs/best", 1, best_metric="loss")
    >>> paths = [manager.save(metrics={"loss": loss}) for loss in (0.5, 0.1, 0.3)]
    >>> tce.best_checkpoint("runs/best")
    'runs/best/ckpt-2'

    Args:
        directory: A run's directory.
        metric: By default, the run's `best_metric`.
        mode: "min" or "max". By default the run's `best_mode`, or else by the metric's name.

    Returns:
        Its prefix, or None if no checkpoint has the metric yet.

    Raises:
        ValueError: The run does not say by which metric or mode, or has only other metrics.
    """
    if mode not in (None, "auto", "min", "max"):
        raise ValueError(f'mode must be "min" or "max", not {mode!r}.')
    background.wait_for_all()
    view = DirectoryView(files.user_path(directory))
    names = [name for name in view.v2_files if layout.parse(name).set_aside == layout.BEST]
    on_disk = survey.Survey().look(view, [*_prefixes(view), *map(view.path, names)])
    best = _ranking(on_disk, view.directory, metric, mode).best(on_disk) if on_disk else []
    return best[0].prefix if best else None


def _ranking(on_disk: list[Saved], directory: str, metric: str | None, mode: str | None) -> Ranking:
    recorded = [r for r in policies.Retention(None).rankings(on_disk) if metric in (None, r.metric)]
    metrics = sorted({name for saved in on_disk for name in saved.metrics})
    if not recorded and (metric is None or (metrics and metric not in metrics)):
        lacks = "recorded no best_metric" if metric is None else f"has no metric {metric!r}"
        has = text.some(metrics, 9) or "no metrics"
        raise ValueError(f"The run in {directory} {lacks}. Its checkpoints have {has}.")
    metric = metric or recorded[-1].metric
    if mode in (None, "auto"):
        mode = recorded[-1].mode if recorded else policies.mode_by_name(metric)
    if mode is None:
        raise policies.unknown_mode(metric, "mode")
    return Ranking(metric, mode, 1)
