"""What every save does with what it has captured: check, write, commit and report."""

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

Weights = Sequence[tuple[str, str, tf.Tensor]]  # Each trainable variable's name, path and value.


@dataclasses.dataclass(frozen=True)
class Extras:
    """What a manager or a Saver adds to a save."""

    async_save: bool = False  # Holds where the call has no CheckpointOptions.
    update: Callable[[commit.Staged], commit.Update] | None = None
    records: Mapping[str, str | bytes] = dataclasses.field(default_factory=dict)  # By key.
    # Gives the records that depend on the objects. Each worker gets its own back.
    own_records: Callable[[Sequence[object_graph.Node]], Mapping[str, str]] = lambda nodes: {}
    write: Callable[[str, Sequence[writing.Value], str | None], None] = writing.write_values
    require_finite: bool = False
    last_good: str | None = None  # For the error, if a weight is not finite.


class Captured(NamedTuple):
    write: Callable[[str], str | None]  # As `commit.commit` takes it.
    weights: Weights = ()  # Those that must be finite.
    exchange: Exchange | None = None


def writer(
    prefix: str,
    captured: Captured,
    extras: Extras,
    label: str,
    started: float,
    callbacks: Sequence[Callable[..., object]] = (),
) -> Callable[[], str]:
    """Returns the rest of a save, for any thread to run. That gives the prefix to read it by.

    `label` and `started` are for the metrics that TensorFlow keeps.
    """
    name = files.split(prefix)[1]
    target = files.absolute(prefix)  # The program may change its directory meanwhile.

    def work() -> str:
        if captured.weights:
            _require_finite(captured.weights, prefix, extras.last_good)
        committed = commit.commit(target, captured.write, extras.update)
        last_read.note_written(committed)
        written = prefix.removesuffix(name) + files.split(committed)[1]
        compat.record_write(label, started, committed)
        compat.run_write_callbacks(callbacks, written)
        return written

    exchange = captured.exchange.prepare(name) if captured.exchange else lambda: None
    decision = cluster.Decision(f"commit/{name}")

    def run() -> str:
        exchange()
        return decision.make(work)

    return run


def _require_finite(weights: Weights, prefix: str, last_good: str | None) -> None:
    if found := finiteness.non_finite([tensor for _, _, tensor in weights]):
        names = (naming.describe(*weights[position][:2]) for position in found)
        way_out = (
            f"The last good checkpoint is {last_good}." if last_good else "None was saved yet."
        )
        raise errors.NonFiniteError(
            f"{prefix} was not saved, because these weights hold NaN or infinity: "
            f"{text.some(names, 10)}. {way_out}"
        )
