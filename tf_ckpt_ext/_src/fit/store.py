"""The checkpoint of a run, and the manager that saves it."""

from __future__ import annotations

import contextlib
import numbers
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import tensorflow as tf
from absl import logging

from tf_ckpt_ext._src import collect, compat, errors
from tf_ckpt_ext._src.checkpoint import Checkpoint
from tf_ckpt_ext._src.fit import final_model, holders
from tf_ckpt_ext._src.fit import progress as progress_lib
from tf_ckpt_ext._src.fit.progress import Progress
from tf_ckpt_ext._src.manager.manager import CheckpointManager
from tf_ckpt_ext._src.manager.resume_check import ResumeCheck
from tf_ckpt_ext._src.manager.unasked import UnaskedState
from tf_ckpt_ext._src.objects import layer_state, object_graph
from tf_ckpt_ext._src.restore import assignment, plan
from tf_ckpt_ext._src.restore.pending import PendingValues
from tf_ckpt_ext._src.retention import modes
from tf_ckpt_ext._src.runtime import background, cluster, warn
from tf_ckpt_ext._src.runtime.interrupts import Action
from tf_ckpt_ext._src.saveables import naming, variables
from tf_ckpt_ext._src.saveables.options import RestoreOptions
from tf_ckpt_ext._src.saveables.python_state import StateSaveable
from tf_ckpt_ext._src.storage import files, locate
from tf_ckpt_ext._src.storage.bundle import Bundle, is_intact
from tf_ckpt_ext._src.storage.view import DirectoryView
from tf_ckpt_ext._src.values.plain_state import Bookkeeping
from tf_ckpt_ext._src.values.random_state import GlobalRandomState

_LOSSES = "_tf_ckpt_losses"


class _Manager(CheckpointManager):
    """A run keeps the generators and its settings among its objects, and checks its own steps."""

    _saves_unasked = False
    _unasked: UnaskedState

    def rank_only_since(self, step: int) -> None:
        self._scores_since = step

    def resume_check(self, say: Callable[[str], object], *, is_on: bool) -> ResumeCheck:
        directory = files.absolute(self.directory)
        return ResumeCheck(self.checkpoint, directory, self._unasked.machine, say, is_on=is_on)


class Store:
    def __init__(
        self,
        objects: Mapping[str, object],
        directory: str,
        options: dict[str, Any],
        say: Callable[[str], object],
    ) -> None:
        """`objects` are the model, under that name, and the user's `state`."""
        self._objects = objects
        self.checkpoint = Checkpoint(
            **objects, fit=Bookkeeping(progress=None), random=GlobalRandomState()
        )
        self._series = options.get("checkpoint_name", "ckpt")
        self._best_metric = options.get("best_metric")
        self._is_evaluated_elsewhere = bool(options.get("keep_unevaluated"))
        is_checked = options.pop("check_resume", True)
        if self._best_metric and options.get("best_mode", "auto") == "auto":
            metrics = _metrics_of(self.checkpoint.model)
            options["best_mode"] = modes.own_direction(self._best_metric, metrics) or "auto"
        # This error waits for the first epoch's logs, which may not even have the metric.
        self._unknown_mode: modes.UnknownModeError | None = None
        try:
            self.manager = _Manager(self.checkpoint, directory, **options)
        except modes.UnknownModeError as error:
            self._unknown_mode = error
            del options["best_metric"]
            self.manager = _Manager(self.checkpoint, directory, **options)
        self.check = self.manager.resume_check(say, is_on=is_checked)
        self.tolerates_nan = False

    def attach_losses(self) -> list[str]:
        """Adds the variables that losses hold, and returns their paths.

        Added after the restore, they take their values if the checkpoint has any.
        """
        held = holders.of_losses(self.checkpoint.model)
        if hasattr(self.checkpoint, _LOSSES):
            getattr(self.checkpoint, _LOSSES).update(held)
        elif held:
            setattr(self.checkpoint, _LOSSES, held)
        return list(held)

    def read_again(self, prefix: str) -> None:
        Checkpoint(**self._objects).read(prefix).expect_partial()

    def variable_ids(self) -> set[int]:
        """Leaves out the counter that a save makes."""
        ids = set()
        for node in object_graph.walk(self.checkpoint):
            if variables.is_variable(node.obj) and node.path != naming.SAVE_COUNTER:
                ids.add(id(node.obj))
        return ids

    def undo_from_here(self) -> Action:
        """Covers all but the progress and the data, which no callback and no step can change."""
        nodes = object_graph.walk(self.checkpoint)
        saveables = []
        for node in nodes:
            if node.obj is not self.checkpoint.fit and not isinstance(node.obj, collect.POSITIONS):
                saveables += collect.object_saveables(node.obj, "")[0]
        undo = assignment.undo_for(saveables)

        def put_back() -> None:
            undo()
            layer_state.refresh(layer_state.layers_among(nodes), lambda key: None)

        return put_back

    def newest_progress(self) -> tuple[str, Progress] | None:
        """Reads the progress alone, from the checkpoint that a restore would take."""
        background.wait_for_all()
        name = cluster.Decision("progress").make(self._newest_intact_name)
        if name is None:
            return None
        prefix = files.join(self.manager.directory, name)
        holder = Bookkeeping(progress=None)
        values = PendingValues(Bundle(prefix), RestoreOptions())
        if progress_lib.KEY in values.entries:
            item = plan.item_for(StateSaveable(holder, progress_lib.KEY), values.entries)
            assignment.prepare(plan.Plan([item]), values).run()
        if holder.progress is None:
            return None
        return prefix, Progress.decode(holder.progress, f"The progress of tce.fit in {prefix}")

    def _newest_intact_name(self) -> str | None:
        view = DirectoryView(self.manager.directory)
        for prefix in locate.candidates(view, self._series):
            if is_intact(prefix, view):
                return files.split(prefix)[1]
        return None

    def save(self, progress: Progress, metrics: Mapping[str, numbers.Real] | None) -> None:
        """`metrics` are an epoch's logs, if they have to include `best_metric`."""
        if metrics is not None and not self.is_ranked_by(metrics):
            self._save(progress, None)
            self.sync()
            raise ValueError(
                f"best_metric is {self._best_metric!r}, and the epoch's logs have "
                f"{sorted(metrics)}. The epoch has been saved."
            )
        self._save(progress, metrics)
        if metrics and self._unknown_mode:
            self.sync()
            raise self._unknown_mode

    def _save(self, progress: Progress, metrics: Mapping[str, numbers.Real] | None) -> None:
        self.attach_losses()
        self.checkpoint.fit.progress = progress.encode()
        if str(self._best_metric).startswith("val_"):
            self.manager.rank_only_since(progress.validated_since)
        with self._finite_or_tolerated():
            prefix = self.manager.save(progress.step, check_interval=False, metrics=metrics)
            assert prefix is not None  # Only a manager with a step counter may decline.
            self.check.after_save(prefix, progress.step)

    def save_final_model(self) -> None:
        # The latest is not among the manager's own if another job has taken over the run.
        if (last := self.manager.latest_checkpoint) and last in self.manager.checkpoints:
            final_model.save(self.checkpoint, last)

    def is_ranked_by(self, metrics: Mapping[str, numbers.Real]) -> bool:
        return self._is_evaluated_elsewhere or self._best_metric in (None, *metrics)

    def sync(self) -> None:
        with self._finite_or_tolerated():
            self.manager.sync()

    @contextlib.contextmanager
    def _finite_or_tolerated(self) -> Iterator[None]:
        """TerminateOnNaN sees NaN weights only in the loss of the next step."""
        try:
            yield
        except errors.NonFiniteError as error:
            if not self.tolerates_nan:
                raise
            if warn.is_new(self, "not finite"):
                logging.warning("%s", error)


def _metrics_of(model: tf.keras.Model) -> list[object]:
    given = compat.compile_arguments(model)
    return tf.nest.flatten([given.get("metrics"), given.get("weighted_metrics"), model.metrics])
