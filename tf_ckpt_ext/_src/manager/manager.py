"""CheckpointManager: the drop-in for tf.train.CheckpointManager."""

from __future__ import annotations

import contextlib
import datetime
import functools
import math
import signal
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from numbers import Number
from typing import SupportsFloat

import numpy as np
import tensorflow as tf
from absl import logging

from tf_ckpt_ext._src import compat, errors
from tf_ckpt_ext._src.manager.directory import CheckpointDirectory
from tf_ckpt_ext._src.manager.preemption import Preemption, seconds_of
from tf_ckpt_ext._src.manager.resume_check import ResumeCheck
from tf_ckpt_ext._src.manager.schedule import Schedule
from tf_ckpt_ext._src.manager.unasked import UnaskedState
from tf_ckpt_ext._src.objects import changes, children, object_graph
from tf_ckpt_ext._src.restore import restoring
from tf_ckpt_ext._src.retention import modes, policies, survey
from tf_ckpt_ext._src.retention.sparing import UntakenKeys
from tf_ckpt_ext._src.runtime import cluster, text
from tf_ckpt_ext._src.save import objects as save
from tf_ckpt_ext._src.save.saving import Extras
from tf_ckpt_ext._src.saveables.options import RestoreOptions
from tf_ckpt_ext._src.storage import files, incremental, layout, locate, writing
from tf_ckpt_ext._src.storage.bundle import Bundle

_IncrementalWriter = incremental.Writer  # The constructor has an argument of the module's name.


def _require_moving(step_counter: object) -> None:
    """In a graph a tensor is evaluated anew each time. An eager one has its value for good."""
    if isinstance(step_counter, compat.EagerTensor | Number | np.ndarray):
        raise ValueError(
            f"step_counter must be a variable, and this is the constant {step_counter}, so no save "
            "would ever be due. With gradient_accumulation_steps, optimizer.iterations is such a "
            "constant. Put a tf.Variable(0) in the Checkpoint, add 1 to it in each step, and pass "
            "that."
        )


def _check_retention(
    best_mode: str, keep_best: int, keep_unevaluated: int, every: int | None
) -> None:
    if best_mode not in ("min", "max", "auto"):
        raise ValueError(f'best_mode must be "min" or "max" or "auto", not {best_mode!r}.')
    if keep_unevaluated < 0 or keep_unevaluated % 1:
        raise ValueError(f"keep_unevaluated must be a count, not {keep_unevaluated}.")
    if keep_best < 1:
        raise ValueError(f"keep_best must be at least 1, not {keep_best}.")
    if every is not None and (every < 1 or every % 1):
        raise ValueError(f"keep_every_n_steps must be a positive integer, not {every}.")


def _objects_under(checkpoint: tf.train.Checkpoint) -> Iterator[object]:
    for node in object_graph.walk(checkpoint):
        yield children.original_of(node.obj)


def _say(line: str) -> None:
    if cluster.is_chief():
        print(line, flush=True)


class CheckpointManager(tf.train.CheckpointManager):
    """Keeps a directory of checkpoints as `tf.train.CheckpointManager` does, and resumes safely.

    Beside the Checkpoint's objects it saves the global random generators, and how the script has
    set up its optimizers. A restore from its directory sets the former, and takes up an edited
    learning rate.

    >>> step = tf.Variable(0)
    >>> manager = tce.CheckpointManager(tce.Checkpoint(step=step), "runs/manager", max_to_keep=2)
    >>> manager.restore_or_initialize()
    >>> while step < 3:
    ...     _ = step.assign_add(1)
    ...     path = manager.save()
    >>> manager.rollback(manager.checkpoints[0])
    >>> int(step)
    2

    Args:
        checkpoint: The `Checkpoint` to save and restore. A `tf.train.Checkpoint` works too.
        directory: Where the checkpoints and their state file go.
        max_to_keep: How many of the latest checkpoints to keep. None keeps all.
        keep_checkpoint_every_n_hours: Also keeps one checkpoint for each such period, for good.
        checkpoint_name: What the files' names start with.
        step_counter: The variable that `checkpoint_interval` is counted in.
        checkpoint_interval: Makes a save due after this many steps.
        init_fn: Called by `restore_or_initialize` if there is no checkpoint.
        last_checkpoint_step: The step from which the first interval is counted.
        async_save: Whether `save` only captures the state, and leaves the writing to a thread.
        best_metric: The key in `save(metrics=...)` by which the best checkpoints are kept too.
        best_mode: "min" or "max": which end of that metric is best. "auto" goes by the
            Keras metric of that name, else by the name, else by what the run has recorded.
        keep_best: How many of the best to keep beside the latest `max_to_keep`.
        strict: The default of `restore_or_initialize(strict=...)`, and what `rollback` uses.
        save_every_seconds: Makes a save due this long after the manager's start, its restore or
            its last save. With `checkpoint_interval`, whichever comes first.
        keep_every_n_steps: Keeps for good the first checkpoint at or past each multiple of this,
            by `step_counter` or else by the checkpoints' numbers.
        require_finite: Whether to refuse a save in which a trainable weight is NaN or infinite.
        incremental: Whether to link unchanged tensors from the last checkpoint instead of writing
            them again. Checkpoints that share a file also share any damage to it.
        check_resume: Whether to compare the first steps that a resume does again with those of the
            run that was stopped. Call `save` after each step: the calls that do not save check.
        keep_unevaluated: Spares up to this many of the newest checkpoints that `report_metrics`
            has not been called for. `best_metric` may then be one that only the reports have.

    Raises:
        ValueError: An argument is out of range, `step_counter` is a constant, or nothing says
            which end of `best_metric` is best.
    """

    # For subclasses.
    _saves_unasked = True  # False if it keeps the generators and the settings in its own way.
    _scores_since: int | None = None  # The first step whose score is comparable with today's.

    def __init__(
        self,
        checkpoint: tf.train.Checkpoint,
        directory: files.Path,
        max_to_keep: int | None,
        keep_checkpoint_every_n_hours: float | None = None,
        checkpoint_name: str = "ckpt",
        step_counter: tf.Variable | None = None,
        checkpoint_interval: int | None = None,
        init_fn: Callable[[], object] | None = None,
        last_checkpoint_step: int | None = None,
        *,
        async_save: bool = False,
        best_metric: str | None = None,
        best_mode: str = "auto",
        keep_best: int = 1,
        strict: bool = True,
        save_every_seconds: float | None = None,
        keep_every_n_steps: int | None = None,
        require_finite: bool = False,
        incremental: bool = False,
        check_resume: bool = False,
        keep_unevaluated: int = 0,
    ) -> None:
        _check_retention(best_mode, keep_best, keep_unevaluated, keep_every_n_steps)
        if save_every_seconds is not None and not save_every_seconds > 0:
            raise ValueError(f"save_every_seconds must be positive, not {save_every_seconds}.")
        _require_moving(step_counter)
        # The base class checks the rest. It gets no directory: a damaged state file would stop it.
        super().__init__(
            checkpoint,
            "ram://tf-ckpt-nowhere",
            max_to_keep,
            keep_checkpoint_every_n_hours,
            checkpoint_name,
            step_counter,
            checkpoint_interval,
            init_fn,
        )
        self._directory = files.user_path(directory)
        self._checkpoint_prefix = files.join(self._directory, checkpoint_name)
        self._last_checkpoint_step = last_checkpoint_step
        self._given_step_counter = step_counter  # The base class drops it if there is no interval.
        is_helper = isinstance(checkpoint, compat.AsyncCheckpointHelper)
        self._objects = checkpoint.checkpointer() if is_helper else checkpoint
        self._strict = strict
        self._require_finite = require_finite
        self._async_save = async_save or is_helper
        self._schedule = Schedule(checkpoint_interval, save_every_seconds)
        milestone = keep_every_n_steps and int(keep_every_n_steps)
        retention = policies.Retention(
            max_to_keep, keep_checkpoint_every_n_hours, milestone, int(keep_unevaluated)
        )
        stem = files.absolute(self._checkpoint_prefix)
        self._run_directory = CheckpointDirectory(stem, retention)
        write = _IncrementalWriter().write if incremental else writing.write_values
        self._write_values = functools.partial(
            self._run_directory.sparer.lineage.write_and_check, write
        )
        self._absolute_directory = files.absolute(self._directory)
        self._ranking: policies.Ranking | None = None
        if best_metric:
            self._rank_by(self._choose_ranking(best_metric, best_mode, int(keep_best)))
        self._needs_metric = None if keep_unevaluated else best_metric
        self._preemption = Preemption()
        self._last_saved: policies.Saved | None = None
        self._last_save_time = time.monotonic()
        self._is_eager = tf.executing_eagerly()
        if check_resume and not self._is_eager:
            raise ValueError("check_resume needs eager execution, to read the weights.")
        self._unasked = UnaskedState(self._objects, machine_only=not self._saves_unasked)
        self._check = ResumeCheck(
            self._objects, self._absolute_directory, self._unasked.machine, _say, is_on=check_resume
        )
        self._is_rolling_back = False
        self._edits: list[str] = []  # That the last restore has taken up.
        self._unasked.note_setups()
        restoring.listeners.add(self)

    def _choose_ranking(self, metric: str, mode: str, keep: int) -> policies.Ranking:
        objects = _objects_under(self._objects)
        recorded = self._run_directory.recorded_ranking(metric)
        if recorded is None:
            return policies.Ranking(metric, modes.resolve(metric, mode, objects=objects), keep)
        mode = modes.resolve(metric, mode, objects=objects, recorded=recorded.mode)
        return policies.Ranking(metric, mode, keep, recorded.since)

    def _rank_by(self, ranking: policies.Ranking) -> None:
        self._ranking = ranking
        self._run_directory.rank_by(ranking)

    @property
    def directory(self) -> str:
        """The directory as it was given, or in full once the program has changed its own."""
        if files.absolute(self._directory) == self._absolute_directory:
            return self._directory
        return self._absolute_directory

    def _spelled(self, prefix: str) -> str:
        """Returns one of the absolute prefixes that we work with as the user would write it."""
        inside = files.join(self._absolute_directory, "")
        if not prefix.startswith(inside):
            return prefix
        return files.join(self.directory, prefix.removeprefix(inside))

    @property
    def latest_checkpoint(self) -> str | None:
        """The newest checkpoint whose files are all there. Waits for a background save."""
        self._settled_directory()
        return self._latest_checkpoint

    @property
    def _latest_checkpoint(self) -> str | None:
        """The base class's attribute, which subclasses of it read and set."""
        latest = self._run_directory.latest
        return latest and self._spelled(latest)

    @_latest_checkpoint.setter
    def _latest_checkpoint(self, prefix: str | None) -> None:
        with contextlib.suppress(AttributeError):  # The base class's constructor comes too early.
            self._run_directory.latest = prefix

    @property
    def checkpoints(self) -> list[str]:
        """The checkpoints under retention, oldest first. Waits for a background save."""
        return list(map(self._spelled, self._settled_directory().history.listed))

    @property
    def best_checkpoint(self) -> str | None:
        """The checkpoint on disk now that has the best `best_metric`, whoever saved it.

        Raises:
            CorruptCheckpointError: A checkpoint that may be the best is damaged.
        """
        if self._ranking is None:
            return None
        best = self._settled_directory().best(self._ranking)
        return best and self._spelled(best)

    def _settled_directory(self) -> CheckpointDirectory:
        if job := save.in_flight(self._objects):
            job.wait()
        if not cluster.is_chief():
            self._run_directory.load()
        return self._run_directory

    def sync(self) -> None:
        """Waits for a background save.

        Raises:
            Exception: Whatever made that save fail, such as `NonFiniteError`. It is raised once.
        """
        if self._checkpoint is not self._objects:
            self._checkpoint.sync()
        try:
            save.sync(self._objects)
        except Exception:  # The save is due again.
            self._last_checkpoint_step = None
            self._last_saved = None
            self._last_save_time = -math.inf
            raise

    def save(
        self,
        checkpoint_number: int | tf.Variable | tf.Tensor | None = None,
        check_interval: bool = True,
        options: tf.train.CheckpointOptions | None = None,
        *,
        metrics: Mapping[str, SupportsFloat] | None = None,
    ) -> str | None:
        """Saves if the interval, the clock, a new best or a preemption calls for it.

        Args:
            checkpoint_number: The number in the files' names. By default the `save_counter`.
            check_interval: If False, saves without waiting for the interval or the clock. It still
                does not save the same step of `step_counter` twice.
            options: Given these, their `enable_async` decides instead of `async_save`.
            metrics: Numbers to store with the checkpoint, by name.

        Returns:
            The new checkpoint's prefix, or None if it was not time to save.

        Raises:
            NonFiniteError: With `require_finite`, a trainable weight is NaN or infinite.
            ValueError: There are `metrics`, and `best_metric` is not among them.
            SystemExit: The job is to end: see `save_on_preemption`. The save is on disk.
        """
        save.refuse_in_function("CheckpointManager.save")
        scores = policies.as_numbers(metrics or {})
        if self._ranking and self._scores_since is not None:
            self._rank_by(self._ranking._replace(since=self._scores_since))
        self._raise_if_save_failed()

        is_due = self._is_due(scores, force=not check_interval)
        self._preemption.end_round()
        if not is_due:
            if self._check.is_on:  # Reading the step costs an op.
                self._check.after_step(self._counted_step())
            return None
        if not self._preemption.agreed:
            self.sync()
            return self._save_now(checkpoint_number, options, scores)

        # The last chance to save is not given up for an earlier failure, which has been logged.
        with contextlib.suppress(Exception):
            self.sync()
        prefix = self._save_now(checkpoint_number, options, scores)
        self.sync()
        logging.warning("Preempted: saved %s, and exiting.", prefix)
        self._preemption.exit()

    def _save_now(
        self,
        checkpoint_number: int | tf.Variable | tf.Tensor | None,
        options: tf.train.CheckpointOptions | None,
        metrics: Mapping[str, float],
    ) -> str:
        number = save.count_save(self._objects)
        if checkpoint_number is not None:
            number = int(save.evaluate(checkpoint_number))
        step = self._counted_step()
        new = self._run_directory.describe_new(number, step, metrics)
        extras = Extras(
            async_save=self._async_save,
            plan_update=functools.partial(self._run_directory.plan_save, new),
            records=survey.records_of(new),
            own_records=self._unasked.records,
            write=self._write_values,
            require_finite=self._require_finite,
            last_good=self._latest_checkpoint,
        )
        prefix = save.save(self._objects, self._spelled(new.prefix), options, extras)

        self._last_checkpoint_step = None if self._schedule.steps is None else step
        self._last_saved = new
        self._last_save_time = time.monotonic()
        self._check.warn_if_never_asked(step)
        self._check.after_save(prefix, step)
        return prefix

    def _raise_if_save_failed(self) -> None:
        """Several workers would see a save end at different calls, so they wait for the next."""
        job = save.in_flight(self._objects)
        if job and job.done and cluster.workers() == 1 and not self._preemption.pending_signal():
            self.sync()

    def _step(self) -> int | None:
        if self._schedule.steps is None:
            return None
        return self._counted_step()

    def _counted_step(self) -> int | None:
        counter = self._given_step_counter
        if counter is None:
            return None
        return int(save.evaluate(counter))

    def _is_due(self, metrics: Mapping[str, float], *, force: bool) -> bool:
        """All workers go by the chief's clock and metrics, and by any worker's signal."""
        preemption = self._preemption
        pending_signal = int(preemption.pending_signal())
        decide = functools.partial(self._decide, self._step(), metrics, pending_signal, force)
        self._unasked.machine.warn_if_changed()

        is_timed = self._schedule.seconds not in (None, math.inf)
        if not (is_timed or self._ranking or preemption.block):  # All come to the same answer.
            return decide()[0]
        topic = "call of save"
        if preemption.block:  # So that a signal after one block's last save does not stop the next.
            topic += f" {preemption.block}"
        decision = cluster.Decision(topic, is_frequent=True)
        if pending_signal:
            decision.overrule((True, pending_signal))
        is_due, preemption.agreed = decision.make(decide)
        return is_due

    def _decide(
        self, step: int | None, metrics: Mapping[str, float], pending_signal: int, force: bool
    ) -> tuple[bool, int]:
        """Returns whether to save, and the signal to exit for after that, or 0."""
        if metrics and self._needs_metric and self._needs_metric not in metrics:
            raise ValueError(f"metrics has {sorted(metrics)}, and not {self._needs_metric!r}.")
        if stop := self._preemption.agreed or pending_signal:
            return True, int(stop)
        steps = None
        if step is not None and self._last_checkpoint_step is not None:
            steps = step - self._last_checkpoint_step
        seconds = time.monotonic() - self._last_save_time
        return self._schedule.is_due(steps, seconds, force=force) or self._is_best(metrics), 0

    def should_save(self) -> bool:
        """Tells whether a save is due, for a loop that has state to gather before it saves.

        On several workers, all must call it equally often.

        >>> step = tf.Variable(0)
        >>> manager = tce.CheckpointManager(
        ...     tce.Checkpoint(step=step), "runs/due", 1, step_counter=step, checkpoint_interval=5
        ... )
        >>> manager.should_save(), manager.save(), manager.should_save()
        (True, 'runs/due/ckpt-1', False)

        Returns:
            Whether `save` would save now, because of the interval, the clock or a preemption.
        """
        is_due = self._is_due({}, force=False)
        if not is_due:
            self._preemption.end_round()
        return is_due

    def _is_best(self, metrics: Mapping[str, float]) -> bool:
        if self._ranking is None or math.isnan(self._ranking.score(metrics)):
            return False
        on_disk = self._run_directory.on_disk  # Without waiting for the save in flight.
        known = {saved.prefix: saved for saved in [*on_disk, self._last_saved] if saved}
        score = self._ranking.score
        ranked = filter(self._ranking.ranks, known.values())
        ahead = {saved.progress for saved in ranked if score(saved.metrics) <= score(metrics)}
        return len(ahead) < self._ranking.keep

    def restore_or_initialize(
        self,
        *,
        strict: bool | None = None,
        on_pipeline_change: str = "error",
        memory_limit: int | None = None,
    ) -> str | None:
        """Restores the newest intact checkpoint, or calls `init_fn` if there is none at all.

        Damaged checkpoints are passed over with a warning.

        Args:
            strict: As for `Checkpoint.restore`. By default, what the constructor was given.
            on_pipeline_change: As for `Checkpoint.restore`.
            memory_limit: As for `Checkpoint.restore`.

        Returns:
            The prefix that was restored, or None.

        Raises:
            CorruptCheckpointError: There are checkpoints, and all are damaged.
            MismatchError: The newest intact one does not fit the objects.
            PipelineChangedError: A position in it belongs to another input pipeline.
        """
        if strict is None:
            strict = self._strict
        options = RestoreOptions(strict, on_pipeline_change, memory_limit, is_whole_run=True)
        prepare = functools.partial(restoring.prepare, self._objects, options)
        directory = self._run_directory
        restore = None
        self._unasked.note_setups()
        with cluster.Decision("restore") as choice:
            if choice.is_ours:
                newest = locate.newest(directory.path, series=directory.series, use=prepare)
                directory.continue_from(newest)
                choice.result = self._latest_checkpoint  # Workers may differ in the full path.
                restore = newest.result
        if choice.result is None:
            if self._init_fn is not None:
                self._init_fn()
            return None
        prefix: str = choice.result
        self._assign(lambda: restore or locate.read(prefix, prepare))
        if layout.parse(prefix).series != directory.series:
            logging.warning(
                "There is no checkpoint named %r, so %s was restored, which has another name.",
                directory.series,
                prefix,
            )
        if self._check.is_on:
            causes = list(self._edits)
            if on_pipeline_change != "error":
                causes.append(f'on_pipeline_change="{on_pipeline_change}", if the data has changed')
            self._check.after_restore(prefix, self._counted_step(), causes)
        return prefix

    def rollback(self, save_path: files.Path) -> None:
        """Restores an earlier checkpoint, and makes it the run's latest on disk.

        Later checkpoints are renamed to `NAME.rolled-back` and never deleted. A kill at any moment
        leaves the run as it was before the rollback, or after it.

        Args:
            save_path: One of this directory's checkpoints.

        Raises:
            ValueError: `save_path` is None, or is not in this manager's directory.
            CheckpointError: It cannot be restored. Nothing has changed, in memory or on disk.
        """
        if save_path is None:
            raise ValueError("There is no checkpoint to roll back to: save_path is None.")
        with contextlib.suppress(errors.NonFiniteError):  # It is what a rollback is the answer to.
            self.sync()
        prefix = cluster.on_all("path", lambda: locate.read(save_path, lambda b: b.prefix))
        self._run_directory.require_own(prefix)
        prepare = functools.partial(
            restoring.prepare, self._objects, RestoreOptions(self._strict, is_whole_run=True)
        )
        self._is_rolling_back = True
        try:
            self._assign(lambda: locate.read(prefix, prepare))
        finally:
            self._is_rolling_back = False
        self._check.forget()
        cluster.Decision("rollback").make(lambda: self._run_directory.roll_back(prefix))
        self._run_directory.load()

    def _assign(self, prepare: Callable[[], restoring.PreparedRestore]) -> None:
        restore = cluster.on_all("checks", prepare)
        digests = cluster.gather("checkpoint", lambda: restore.bundle.digest)
        if others := [str(rank) for rank, digest in enumerate(digests) if digest != digests[0]]:
            raise errors.CheckpointError(
                f"{restore.bundle.prefix} is another checkpoint on worker {text.some(others)} than "
                "on the chief. Nothing was restored. All workers must share one file system."
            )
        status = restore.assign()
        restoring.make_save_counter(self._objects, status)
        if not tf.executing_eagerly() and (session := tf.compat.v1.get_default_session()):
            status.run_restore_ops(session)
        self._last_checkpoint_step = self._step()
        self._last_saved = None
        self._last_save_time = time.monotonic()

    def _on_restore(
        self, checkpoint: tf.train.Checkpoint, bundle: Bundle, untaken: UntakenKeys
    ) -> None:
        """Hears of every restore in the process, whoever has asked for it."""
        if checkpoint is self._objects:
            self._run_directory.after_restore(bundle, untaken)
            if self._run_directory.is_own(bundle.prefix):
                self._edits = self._unasked.restore(bundle, is_rollback=self._is_rolling_back)
                if self._edits:
                    _say(changes.in_effect(self._edits))
        self._check.pause_if_restored()

        # If the restore has taken the step back, the interval starts again from there.
        if self._last_checkpoint_step is not None and self._is_eager and tf.executing_eagerly():
            step = self._step()
            if step is not None:
                self._last_checkpoint_step = min(self._last_checkpoint_step, step)

    def save_on_preemption(
        self,
        *,
        signals: Iterable[int] = (signal.SIGTERM,),
        time_limit: datetime.timedelta | None = None,
    ) -> contextlib.AbstractContextManager[None]:
        """Makes the end of a job wait for a checkpoint.

        Inside the block, a signal makes the next `save` save whatever the interval, wait for the
        disk and raise `SystemExit` with 128 plus its number, or KeyboardInterrupt for SIGINT. On
        several workers, all must enter the block, and a signal to one stops all at one step.

        >>> import datetime
        >>> manager = tce.CheckpointManager(tce.Checkpoint(), "runs/limited", 1)
        >>> with manager.save_on_preemption(time_limit=datetime.timedelta(0)):
        ...     while True:
        ...         _ = manager.save()
        Traceback (most recent call last):
        SystemExit: 143

        Args:
            signals: Those to wait for. With any, the block must be entered on the main thread.
            time_limit: Acts as SIGTERM after this long, but not at the first call of `save`.

        Returns:
            A context manager.

        Raises:
            ValueError: `time_limit` is not a `datetime.timedelta`.
        """
        numbers = [signals] if isinstance(signals, int) else list(signals)
        return self._preemption.listening(numbers, seconds_of(time_limit), self.sync)
