"""For the processes beside a trainer: an evaluator, and whatever wants the best checkpoint."""

from __future__ import annotations

import contextlib
import functools
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import SupportsFloat

import tensorflow as tf
from absl import logging

from tf_ckpt_ext._src import errors
from tf_ckpt_ext._src.retention import best, modes, policies, survey
from tf_ckpt_ext._src.retention.policies import Ranking, Saved
from tf_ckpt_ext._src.runtime import background, text
from tf_ckpt_ext._src.storage import files, last_read, layout, locate, reports, staging
from tf_ckpt_ext._src.storage.bundle import Bundle
from tf_ckpt_ext._src.storage.view import DirectoryView

_POLL_SECONDS = 0.5
_SETTLING_SECONDS = 0.1
_SHARE_PER_LOOK = 0.1


def unevaluated(directory: files.Path, *, timeout: float | None = None) -> Iterator[str]:
    """Yields each intact checkpoint that has no report yet, and waits for more.

    The oldest comes first. Once the trainer prunes checkpoints that wait, or is about to, the
    newest does, until none waits.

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
    if files.is_file(directory) or layout.exists(directory):
        raise ValueError(f"{directory} is not a directory.")
    return _unevaluated(directory, math.inf if timeout is None else timeout)


def _unevaluated(directory: str, timeout: float) -> Iterator[str]:
    looker = survey.Survey()
    deadline = time.monotonic() + timeout
    tried: dict[str, survey.Statuses] = {}
    waiting: list[str] = []
    is_behind = False
    while True:
        view = DirectoryView(directory)
        statuses = _finished(view)
        has_lost_one = not statuses.keys() >= set(waiting)
        on_disk = looker.look(view, statuses)
        evaluated = {saved.prefix for saved in on_disk if saved.is_evaluated}
        waiting = [p for p in statuses if p not in evaluated and tried.get(p) != statuses[p]]
        is_behind = bool(waiting) and (is_behind or has_lost_one or _is_full(waiting, on_disk))
        if waiting:
            for prefix in _next_to_evaluate(waiting, len(statuses), is_behind=is_behind):
                tried[prefix] = statuses[prefix]
                if digest := _digest_if_intact(prefix, view, statuses[prefix]):
                    with last_read.evaluating(prefix, digest):
                        yield prefix
                        if last_read.has_report(prefix):  # Its pruning is no loss.
                            waiting.remove(prefix)
                    deadline = time.monotonic() + timeout
        elif (left := deadline - time.monotonic()) > 0:
            time.sleep(min(left, _POLL_SECONDS))
        else:
            return


def _next_to_evaluate(waiting: Sequence[str], total: int, *, is_behind: bool) -> list[str]:
    """A look touches all `total` checkpoints, so a long backlog goes a share at a time."""
    if is_behind:
        return [max(waiting, key=layout.step_or_zero)]
    return sorted(waiting, key=layout.step_or_zero)[: math.ceil(total * _SHARE_PER_LOOK)]


def _finished(view: DirectoryView) -> dict[str, survey.Statuses]:
    """Returns the files of each checkpoint that is in its place, and has not been set aside."""
    statuses = {}
    for prefix in _prefixes(view):
        if view.source(prefix) == prefix and view.paths(prefix) and not _is_set_aside(prefix):
            statuses[prefix] = survey.statuses_of(view, prefix)
    return statuses


def _is_full(waiting: Sequence[str], on_disk: Sequence[Saved]) -> bool:
    """Returns whether the trainer's next save will prune the oldest that waits."""
    newest = max(on_disk, key=lambda saved: saved.written, default=Saved(""))
    return len(waiting) >= (newest.rules.backlog or math.inf)


def _prefixes(view: DirectoryView) -> list[str]:
    """Oldest first, without those that are about to be pruned."""
    listed = files.inside(view.catalog.listed, view.directory)
    return [view.path(files.split(prefix)[1]) for prefix in [*view.catalog.scanned, *listed]]


def _is_set_aside(prefix: str) -> bool:
    return layout.parse(prefix).set_aside is not None


def _digest_if_intact(prefix: str, view: DirectoryView, statuses: survey.Statuses) -> str | None:
    """Warns of a failure, unless that was a writer's passing work, or a store's."""

    def check(bundle: Bundle) -> str:
        bundle.leave_crowded_directory()
        bundle.require_intact()
        return bundle.digest

    (result,) = locate.read_each(view, [prefix], check)
    if isinstance(result, Exception):
        time.sleep(_SETTLING_SECONDS)
        view = DirectoryView(view.directory)
        if survey.statuses_of(view, prefix) != statuses or not all(statuses):
            return None
        (result,) = locate.read_each(view, [prefix], check)
    if isinstance(result, Exception):
        logging.warning("Passing over %s. %s", prefix, result)
        return None
    return result


def report_metrics(path: files.Path, metrics: Mapping[str, SupportsFloat]) -> None:
    """Records an evaluator's result beside a checkpoint. It is on disk when this returns.

    The metrics count for `best_metric`, as those of `save` do. A second report adds to the first.
    If the checkpoint has been overwritten since this process restored it, or got it from
    `unevaluated`, this only warns.

    >>> path = tce.Checkpoint(v=tf.Variable(1.0)).save("runs/reported/ckpt")
    >>> tce.report_metrics(path, {"bleu": 0.3})

    Args:
        path: The checkpoint's prefix.
        metrics: Numbers, by name.

    Raises:
        CheckpointNotFoundError: The checkpoint has been pruned or rolled back.
        ValueError: `path` is a directory, or a value is not a number.
    """
    path = files.user_path(path)
    numbers = policies.as_numbers(metrics)
    if locate.as_directory(path):
        raise ValueError(f"{path} stands for a whole run. Pass the prefix of one checkpoint.")
    try:
        bundle = locate.read(path, lambda bundle: bundle)
        prefix = bundle.prefix
        if last_read.was_another(prefix, bundle.digest):
            logging.warning("%s was overwritten meanwhile, so its metrics are dropped.", prefix)
        else:
            with contextlib.suppress(tf.errors.NotFoundError):  # The trainer has just pruned it.
                reports.Reports(bundle.view).add(prefix, bundle.digest, numbers)
        if not layout.exists(prefix):
            locate.read(prefix, lambda bundle: None)  # Raises, unless it is still in staging.
        last_read.note_report(prefix)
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
        CorruptCheckpointError: A checkpoint that may be the best is damaged.
    """
    if mode not in (None, "auto", "min", "max"):
        raise ValueError(f'mode must be "min" or "max", not {mode!r}.')
    background.wait_for_all()
    view = DirectoryView(files.user_path(directory))
    prefixes = [*_prefixes(view), *view.set_aside([layout.BEST, layout.SPARED])]
    ranking_for = functools.partial(_ranking, view.directory, metric, mode)
    return best.find(view, survey.Survey(), prefixes, ranking_for)


def _ranking(directory: str, metric: str | None, mode: str | None, on_disk: list[Saved]) -> Ranking:
    recorded = [r for r in policies.rankings_of(on_disk) if metric in (None, r.metric)]
    if recorded:  # The manager has gone by the metric's name already, or was told otherwise.
        return recorded[-1]._replace(mode=mode if mode in ("min", "max") else recorded[-1].mode)
    metrics = sorted({name for saved in on_disk for name in saved.metrics})
    if metric is None or (metrics and metric not in metrics):
        if metric is None:
            lacks = "recorded no best_metric"
        else:
            lacks = f"has no metric {metric!r}"
        has = text.some(metrics, 9) or "no metrics"
        raise ValueError(f"The run in {directory} {lacks}. Its checkpoints have {has}.")
    return Ranking(metric, modes.resolve(metric, mode, argument="mode"), 1)
