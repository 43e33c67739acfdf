"""What a caller asks of one restore."""

from __future__ import annotations

import dataclasses
import numbers

import tensorflow as tf

_PIPELINE_POLICIES = ("error", "restart", "restart_epoch", "ignore")


@dataclasses.dataclass(frozen=True)
class RestoreOptions:
    """The arguments of `Checkpoint.restore` and `Saver.restore`, validated once."""

    strict: bool = False
    on_pipeline_change: str = "error"
    memory_limit: int | None = None
    reshape: bool = False
    is_whole_run: bool = False  # Then nothing that an earlier restore left waiting still counts.
    tensorflow: tf.train.CheckpointOptions = dataclasses.field(
        default_factory=tf.train.CheckpointOptions
    )

    def __post_init__(self) -> None:
        if self.on_pipeline_change not in _PIPELINE_POLICIES:
            raise ValueError(
                f"on_pipeline_change must be one of {_PIPELINE_POLICIES}, not "
                f"{self.on_pipeline_change!r}."
            )
        limit = self.memory_limit
        is_number = isinstance(limit, numbers.Real) and not isinstance(limit, bool)
        if limit is not None and not (is_number and limit > 0):
            raise ValueError(f"memory_limit must be a positive number of bytes, not {limit!r}.")
