"""The arguments of one call of `fit`, ready for use."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping

import tensorflow as tf

from tf_ckpt_ext._src.fit import model_settings
from tf_ckpt_ext._src.fit.callbacks import Callbacks
from tf_ckpt_ext._src.fit.inputs.batches import Source
from tf_ckpt_ext._src.fit.last_call import LastCall
from tf_ckpt_ext._src.fit.logs.logs import Logs
from tf_ckpt_ext._src.fit.progress import Progress
from tf_ckpt_ext._src.fit.store import Store
from tf_ckpt_ext._src.fit.validation import Validation
from tf_ckpt_ext._src.objects import settings
from tf_ckpt_ext._src.objects.settings import Settings
from tf_ckpt_ext._src.saveables.options import RestoreOptions


@dataclasses.dataclass(frozen=True)
class Call:
    model: tf.keras.Model
    source: Source
    validation: Validation
    callbacks: Callbacks
    logs: Logs
    store: Store
    directory: str  # In one spelling. It stands for the run.
    state: tf.train.Checkpoint  # With the user's other objects.
    last: LastCall
    class_weight: Mapping[int, float] | None
    epochs: int
    initial_epoch: int
    steps_per_epoch: int | None
    save_steps: int | None
    deadline: float  # By `time.monotonic`.
    may_read_ahead: bool  # Whether the run has no code or state that a load could get ahead of.
    options: RestoreOptions
    say: Callable[[str], object]

    @property
    def step_limit(self) -> float:
        """The most steps in one epoch."""
        return math.inf if self.steps_per_epoch is None else self.steps_per_epoch

    def settings(self, keyer: model_settings.Keyer = settings.keyed) -> Settings:
        weights = sorted((int(k), float(v)) for k, v in (self.class_weight or {}).items())
        arguments = {"class_weight": weights or None, "steps_per_epoch": self.steps_per_epoch}
        return {
            **model_settings.describe_model(self.model, keyer),
            **settings.keyed(settings.TRAINING, "", arguments),
            **model_settings.describe_callbacks(self.callbacks.named),
            **self.validation.settings,
        }

    def is_over(self, progress: Progress) -> bool:
        return progress.stopped_among is not None or progress.epoch >= self.epochs
