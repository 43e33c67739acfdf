"""CheckpointManager: the drop-in for tf.train.CheckpointManager."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import time
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf
from absl import logging

from tf_ckpt_ext._src import collect, text
from tf_ckpt_ext._src import save as saving
from tf_ckpt_ext._src.checkpoint import Checkpoint
from tf_ckpt_ext._src.manager import retention
from tf_ckpt_ext._src.manager.directory import CheckpointDirectory
from tf_ckpt_ext._src.manager.preemption import Preemption
from tf_ckpt_ext._src.restore import objects as restoring
from tf_ckpt_ext._src.state import checks
from tf_ckpt_ext._src.storage import cluster, files, locate, metadata


class CheckpointManager(tf.train.CheckpointManager):
    """Keeps a directory of checkpoints as stock does, and resumes from the last good one.

    The arguments are stock's, and:

    Args:
        async_save: Captures the state in `save`, and writes it on another thread.
        best_metric: The key in `save(metrics=...)` by which the best checkpoints are kept too.
        best_mode: "min" or "max": which end of that metric is best.
        keep_best: How many of the best to keep beside the latest `max_to_keep`.
    """

    def __init__(
        self,
        checkpoint: tf.train.Checkpoint,
        directory: files.Path,
        max_to_keep: int | None,
        keep_checkpoint_every_n_hours: float | None = None,
        checkpoint_name: str = "ckpt",
        step_counter: Any = None,
        checkpoint_interval: int | None = None,
        init_fn: Callable[[], Any] | None = None,
        last_checkpoint_step: int | None = None,
        *,
        async_save: bool = False,
        best_metric: str | None = None,
        best_mode: str = "min",
        keep_best: int = 1,
    ) -> None:
        if best_mode not in ("min", "max"):
            raise ValueError(f'best_mode must be "min" or "max", not {best_mode!r}.')
        if keep_best < 1:
            raise ValueError(f"keep_best must be at least 1, not {keep_best}.")
        # Stock checks the arguments. It gets no directory: a damaged state file would stop it.
        super().__init__(
            checkpoint,
            os.devnull,
            max_to_keep,
            keep_checkpoint_every_n_hours,
            checkpoint_name,
            step_counter,
            checkpoint_interval,
            init_fn,
        )
        self._directory = os.fsdecode(directory)
        self._checkpoint_prefix = files.join(self._directory, checkpoint_name)
        self._last_checkpoint_step = last_checkpoint_step
        self._async_save = async_save
        self._best_metric, self._sign = best_metric, 1 if best_mode == "min" else -1
        self._policy = retention.Policy(max_to_keep, keep_checkpoint_every_n_hours, keep_best)
        self._folder = CheckpointDirectory(
            self._checkpoint_prefix, self._policy, best_metric and self._score
        )
        self._preemption = Preemption()
        self._last_saved: retention.Kept | None = None
        self._has_warned = isinstance(checkpoint, Checkpoint)

    @property
    def latest_checkpoint(self) -> str | None:
        """The newest checkpoint whose files are all there. Waits for a background save."""
        return self._settled_folder().latest

    @property
    def checkpoints(self) -> list[str]:
        """The checkpoints under retention, oldest first. Waits for a background save."""
        return [entry.prefix for entry in self._settled_folder().history.kept]

    @property
    def best_checkpoint(self) -> str | None:
        """The checkpoint with the best `best_metric`. Waits for a background save."""
        best = self._policy.best(self._settled_folder().history.kept)
        return best[0].prefix if best else None

    def _settled_folder(self) -> CheckpointDirectory:
        if job := saving.in_flight(self._checkpoint):
            job.wait()
        if not cluster.is_chief():
            self._folder.load()
        return self._folder

    def sync(self) -> None:
        """Waits for a background save, and raises its error if it failed."""
        try:
            saving.sync(self._checkpoint)
        except BaseException:
            self._last_checkpoint_step = self._last_saved = None  # So that it can be tried again.
            raise

    def save(
        self,
        checkpoint_number: Any = None,
        check_interval: bool = True,
        options: Any = None,
        *,
        metrics: Mapping[str, Any] | None = None,
    ) -> str | None:
        """Saves if the interval, a new best among `metrics` or a preemption calls for it.

        Returns:
            The new checkpoint's prefix, or None if it was not time to save.
        """
        numbers = {str(name): float(value) for name, value in (metrics or {}).items()}
        if numbers and self._best_metric and self._best_metric not in numbers:
            raise ValueError(f"metrics has {sorted(numbers)}, and not {self._best_metric!r}.")
        score, preempted = self._score(numbers), self._preemption.requested
        job = saving.in_flight(self._checkpoint)
        if job and job.done and not preempted:
            self.sync()
        step = None if self._checkpoint_interval is None else _integer(self._step_counter)
        if not (preempted or self._is_due(step, check_interval) or self._is_best(score)):
            return None
        # The last chance to save is not given up for an earlier failure, which has been logged.
        with contextlib.suppress(Exception) if preempted else contextlib.nullcontext():
            self.sync()
        self._warn_of_stock_checkpoint()
        number = saving.count_save(self._checkpoint)
        if checkpoint_number is not None:
            number = _integer(checkpoint_number)
        elif skip := self._folder.numbers_to_skip(number):
            number = saving.count_save(self._checkpoint, skip)
        prefix = saving.save(
            self._checkpoint,
            f"{self._checkpoint_prefix}-{number}",
            options,
            async_save=self._async_save,
            update=functools.partial(self._folder.plan, score=score),
            notes={metadata.METRICS: metadata.encode(metrics=numbers)} if numbers else None,
        )
        self._last_checkpoint_step, self._last_saved = (
            step,
            retention.Kept(prefix, time.time(), score),
        )
        if preempted:
            self.sync()
            logging.warning("Preempted: saved %s, and exiting.", prefix)
            self._preemption.exit()
        return prefix

    def _score(self, metrics: Mapping[str, float]) -> float:
        return self._sign * metrics.get(self._best_metric or "", math.nan)

    def _is_due(self, step: int | None, check_interval: bool) -> bool:
        last = self._last_checkpoint_step
        if step is None or last is None:
            return True
        return step != last and (not check_interval or step >= last + self._checkpoint_interval)

    def _is_best(self, score: float) -> bool:
        if math.isnan(score):
            return False
        # Without waiting for the save in flight, unless all workers have to come to one answer.
        folder = self._folder if cluster.workers() == 1 else self._settled_folder()
        known = {entry.prefix: entry for entry in [*folder.history.kept, self._last_saved] if entry}
        new = retention.Kept("", 0, score)
        return new in self._policy.best([*known.values(), new])

    def restore_or_initialize(
        self, *, strict: bool = True, on_pipeline_change: str = "error"
    ) -> str | None:
        """Restores the newest intact checkpoint, or calls `init_fn` if there is none at all.

        Damaged checkpoints are passed over with a warning. Any other failure is raised, and so is
        finding only damaged ones. The arguments are those of `Checkpoint.restore`.

        Returns:
            The prefix that was restored, or None.
        """
        checks.validate_policy(on_pipeline_change)
        prepared: list[Callable[[], Any]] = []

        def prepare(bundle: Any) -> str:
            prepared[:] = [
                restoring.prepare(self._checkpoint, bundle, None, strict, on_pipeline_change)
            ]
            return bundle.prefix

        prefix = cluster.by_chief("restore", lambda: self._folder.resume(prepare))()
        if prefix is None:
            if self._init_fn is not None:
                self._init_fn()
            return None
        if not prepared:  # The chief has picked it.
            locate.read(prefix, prepare)
        status = restoring.finish_restore(self._checkpoint, prepared.pop()())
        if not tf.executing_eagerly() and (session := tf.compat.v1.get_default_session()):
            status.run_restore_ops(session)
        if self._checkpoint_interval is not None:
            self._last_checkpoint_step = _integer(self._step_counter)
        return prefix

    def save_on_preemption(self) -> contextlib.AbstractContextManager[None]:
        """Within this, SIGTERM makes the next `save` save, wait for the disk and exit with 143."""
        return self._preemption.listening(self.sync)

    def _warn_of_stock_checkpoint(self) -> None:
        if self._has_warned:
            return
        self._has_warned = True
        reached = {
            id(obj) for obj in self._checkpoint._saver._graph_view.breadth_first_traversal()[0]
        }
        nodes = [
            node for node in saving.walk(self._checkpoint) if "/.OPTIMIZER_SLOT/" not in node.path
        ]
        missed = [n.path for n in nodes if id(n.obj) not in reached and collect.has_state(n.obj)]
        if missed:
            logging.warning(
                "Stock tf.train.Checkpoint leaves out %d variables: %s. This manager saves and "
                "restores them, but that object's own methods do not. Use tf_ckpt_ext.Checkpoint.",
                len(missed),
                text.some(missed),
            )


def _integer(value: Any) -> int:
    if tf.is_tensor(value) and not tf.executing_eagerly():
        value = saving.session_or_raise().run(value)
    return int(value.numpy() if hasattr(value, "numpy") else value)
