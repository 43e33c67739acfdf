"""The one save, from its capture on: check, write, plan the retention, commit."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import tensorflow as tf

from tf_ckpt_ext._src import compat, errors
from tf_ckpt_ext._src.objects import object_graph
from tf_ckpt_ext._src.runtime import cluster, text
from tf_ckpt_ext._src.save.exchange import Exchange
from tf_ckpt_ext._src.saveables import finiteness, naming
from tf_ckpt_ext._src.storage import commit, files, last_read, writing


@dataclasses.dataclass(frozen=True)
class Extras:
    """What a manager or a Saver adds to a save."""

    async_save: bool = False  # Holds where the call has no CheckpointOptions.
    # Plans the state file and the pruning. It runs under the directory's lock.
    plan_update: Callable[[commit.Staged], commit.Update] = lambda staged: commit.Update(None)
    records: Mapping[str, str | bytes] = dataclasses.field(default_factory=dict)  # By key.
    # Gives the records that depend on the objects. Each worker gets its own back.
    own_records: Callable[[Sequence[object_graph.Node]], Mapping[str, str]] = lambda nodes: {}
    write: writing.Write = writing.write_values
    require_finite: bool = False
    last_good: str | None = None  # For the error, if a weight is not finite.


class TrainableWeight(NamedTuple):
    name: str
    path: str
    value: tf.Tensor


class Captured:
    """A program's state at one moment. A subclass knows how to write it."""

    weights: Sequence[TrainableWeight] = ()  # Those that must be finite.
    exchange: Exchange | None = None

    def write(self, prefix: str) -> str | None:
        """Writes all the files. Returns the prefix to read them by, if that is another one."""
        raise NotImplementedError


class Save:
    """The rest of a save. It is made on the caller's thread, and any thread may run it."""

    def __init__(
        self,
        prefix: str,
        captured: Captured,
        extras: Extras,
        label: str,
        started: float,
        callbacks: Sequence[Callable[..., object]] = (),
    ) -> None:
        """`label` and `started` are for the metrics that TensorFlow keeps."""
        self._prefix = prefix
        self._absolute_prefix = files.absolute(prefix)  # The program may change its directory.
        self._captured = captured
        self._extras = extras
        self._label = label
        self._started = started
        self._callbacks = callbacks
        name = files.split(prefix)[1]
        if captured.exchange:
            captured.exchange.announce(name)
        self._decision = cluster.Decision(f"commit/{name}")

    def run(self) -> str:
        """Returns the prefix to read the checkpoint by. A manager may have renamed it."""
        if self._captured.exchange:
            self._captured.exchange.run()
        name = self._decision.make(self._write_and_commit)
        return files.with_name(self._prefix, name)  # Each worker has its own spelling.

    def _write_and_commit(self) -> str:
        """Runs on the chief, and returns the checkpoint's name."""
        self._require_finite()
        with commit.transaction(self._absolute_prefix) as transaction:
            written = self._captured.write(transaction.staged_prefix)
            staged = transaction.staged(written)
            update = self._extras.plan_update(staged)
            committed = transaction.commit(staged, update)

        name = files.split(committed)[1]
        last_read.note_written(committed)
        compat.record_write(self._label, self._started, committed)
        compat.run_write_callbacks(self._callbacks, files.with_name(self._prefix, name))
        return name

    def _require_finite(self) -> None:
        weights = self._captured.weights
        if not weights:  # The check would start an eager context, in a graph program too.
            return
        positions = finiteness.non_finite([weight.value for weight in weights])
        if not positions:
            return
        names = [naming.describe(weights[n].name, weights[n].path) for n in positions]
        way_out = "None was saved yet."
        if self._extras.last_good:
            way_out = f"The last good checkpoint is {self._extras.last_good}."
        raise errors.NonFiniteError(
            f"{self._prefix} was not saved, because these weights hold NaN or infinity: "
            f"{text.some(names, 10)}. {way_out}"
        )
