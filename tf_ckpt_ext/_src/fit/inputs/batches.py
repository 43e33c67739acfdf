"""What all sources of batches share."""

from __future__ import annotations

import dataclasses
import numbers
import secrets
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.data.cursor import END
from tf_ckpt_ext._src.runtime import cluster
from tf_ckpt_ext._src.runtime.interrupts import Action
from tf_ckpt_ext._src.saveables.positions import PipelineDiff, SeekPlan
from tf_ckpt_ext._src.storage import records

Batch = Any  # A nest of tensors.


@dataclasses.dataclass(frozen=True)
class Reading:
    """The arguments of `model.fit` that say how its data is read."""

    batch_size: int | None
    shuffle: bool | str
    class_weight: Mapping[int, float] | None
    steps_per_epoch: int | None
    initial_epoch: int
    past: Any  # The `past` of the last call's Source, if that read the same object for this run.
    # Legacy Keras takes these for a Sequence. A PyDataset has its own.
    workers: int = 1
    use_multiprocessing: bool = False
    max_queue_size: int = 10


class Source:
    """Gives batches on the caller's thread, and knows exactly how many it has given."""

    length: int | None = None  # The batches in one pass, if that is known.
    kind: str  # For messages, and to tell that a run has changed to another.
    fields: Mapping[str, records.Form] = {}  # The forms of what `save` returns.

    element_spec: object = None  # If all its batches are known to be dense tensors of one spec.
    is_in_checkpoint = False  # Whether `attach` adds anything.
    past: Any = None  # What reading has done to the user's object, for a second call to know.
    finds_changes_late = False  # Whether only going to a position shows that the data is other.
    has_restarted = False  # Whether it has started afresh, because its data had changed.

    def __init__(self, class_weight: Mapping[int, float] | None) -> None:
        weigh = class_weight and compat.class_weight_function(class_weight)
        self._weigh = weigh and tf.function(weigh, autograph=False, reduce_retracing=True)

    def with_class_weights(self, batch: Batch) -> Batch:
        if not self._weigh:
            return batch
        if len(batch) == 2 and getattr(batch[1], "dtype", None) == tf.bool:  # It has no rounding.
            return *batch, self._weigh(batch[0], tf.cast(batch[1], tf.int32))[2]
        return self._weigh(*batch)

    def attach(self, checkpoint: tf.train.Checkpoint) -> None:
        """Adds its own objects, which take their values if the checkpoint has been restored."""

    def begin_run(self) -> None:
        """Called before the first epoch of a new run."""

    def start_at(self, epoch: int) -> None:
        """For data that a run changes to. Nothing has been read yet."""

    def undo_from_here(self) -> Action:
        """Returns a function that takes back what reading does to the user's objects."""
        return lambda: None

    def next(self) -> Batch:
        """Returns the next batch, or END once at the end of each pass."""
        raise NotImplementedError

    def next_stacked(self, count: int) -> Batch | None:
        """Returns `count` batches with one more axis in front, if that is quicker than `next`."""
        return None

    def start_next(self, count: int) -> None:
        """Before `count` steps, during which it may load up to as many batches."""

    def settle(self) -> None:
        """After that step."""

    def begin_epoch(self) -> None:
        """Called for each epoch of training, which `steps_per_epoch` sets apart from a pass."""

    def end_epoch(self) -> None:
        """Called at the end of each epoch of training."""

    def close(self) -> None:
        """Stops any workers."""

    def save(self) -> dict[str, Any]:
        """Returns its position, in values that a State can hold."""
        return {}

    def prepare(self, saved: Mapping[str, Any]) -> SeekPlan:
        """Returns the way to a position that `save` gave. Nothing has been read yet."""
        return SeekPlan(lambda: None)

    def replica_rows(self, rows: int, replicas: int) -> int:
        """The size of a full batch, which decides how one of `rows` is shared among replicas."""
        return -(-rows // replicas) * replicas


class IndexedSource(Source):
    """Data whose batches can be had in any order, so that a position is two numbers."""

    fields = {"identity": dict, "place": (numbers.Integral,) * 3}

    def __init__(self, reading: Reading, identity: Mapping[str, object]) -> None:
        """`identity` has all that decides the batches, by what a message is to call it."""
        super().__init__(reading.class_weight)
        self._identity = {**identity, "shuffle": reading.shuffle or False}
        self._seed = compat.global_seed(compat.context())
        if self._seed is None:  # Not from a global generator, whose stream must stay as it is.
            self._seed = cluster.Decision("seed").make(lambda: secrets.randbits(32))
        self._pass = reading.initial_epoch
        self._position = 0
        self._order: np.ndarray | None = None  # Of this pass.

    def next(self) -> Batch:
        if self._has_batches_left():
            return self._next_batch()
        self._pass += 1
        self._position = 0
        self._order = None
        return END

    def _has_batches_left(self) -> bool:
        return self.length is None or self._position < self.length

    def _next_batch(self) -> Batch:
        raise NotImplementedError

    def _permutation(self, count: int) -> np.ndarray:
        """Returns this pass's order. NumPy promises that RandomState's stream never changes."""
        return np.random.RandomState([self._seed % 2**32, self._pass]).permutation(count)

    def save(self) -> dict[str, Any]:
        return {"identity": self._identity, "place": (self._seed, self._pass, self._position)}

    def prepare(self, saved: Mapping[str, Any]) -> SeekPlan:
        was = saved["identity"]
        seed, number, _ = saved["place"]
        now = self._comparable_identity(was)
        reasons = {}
        for name, value in now.items():
            if was.get(name, value) != value:
                reasons[name] = f"{name} was {was[name]}, is {value}"
        change = None
        if reasons:
            change = PipelineDiff(list(reasons.values()), can_ignore="batch_size" not in reasons)

        def restart(number: int) -> None:
            self._go_to({**saved, "place": (seed, number, 0)})
            self.has_restarted = True

        return SeekPlan(
            lambda: self._go_to(saved),
            change,
            restart=lambda: restart(self._pass),
            restart_epoch=lambda: restart(number),
        )

    def _comparable_identity(self, saved: Mapping[str, object]) -> Mapping[str, object]:
        return self._identity

    def start_at(self, epoch: int) -> None:
        self._pass = epoch

    def _go_to(self, saved: Mapping[str, Any]) -> None:
        self._seed, self._pass, self._position = saved["place"]


def to_tensors(batch: object) -> Batch:
    """Returns what a generator or a PyDataset has made, as `model.fit` would convert it."""
    if isinstance(batch, list):
        batch = tuple(batch)
    return tf.nest.map_structure(compat.to_tensor, compat.lists_to_tuples(batch))
