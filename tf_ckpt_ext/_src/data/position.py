"""A ResumableDataset's position: all that it takes to return there, and its record."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_ckpt_ext._src.data.cursor import IteratorState, Place
from tf_ckpt_ext._src.data.inspection import description
from tf_ckpt_ext._src.data.rewriting.entry import PassStart
from tf_ckpt_ext._src.data.rewriting.seeds import Seeds
from tf_ckpt_ext._src.storage import records

# An epoch that has the variable, its place among those which that epoch writes, and its value.
VariableRows = Sequence[tuple[int, int, Any]]

_ROWS = [(int, int, object)]
RECORD = records.Kind(
    {
        "place": (int, int),
        "anchor": records.Optional((int, int)),  # The place of the stored iterator state.
        "digests": [str],
        "rows": records.Optional([int]),  # Only of distributed data.
        "pipeline": records.Optional(dict(description.RECORD.fields)),
        # Since version 3:
        "seeds": records.Optional((int, [int], [int], [int])),
        "pass_starts": records.Optional([(int, int)]),
        "variables": records.Optional(_ROWS),
        "splits": records.Optional([str]),
        # Until version 2:
        "initial": list | None,
        "epoch_start": list | None,
        "passes": records.Optional([int]),
        "shared": records.Optional({"shuffles": [(int, int, int)], "variables": _ROWS}),
    },
    version=3,
)


class Position(NamedTuple):
    place: Place
    seeds: Seeds | None  # None for a run that reads its dataset as it was given.
    pass_starts: Sequence[PassStart] = ()  # For the first of the digested elements.
    state: IteratorState | None = None
    variables: VariableRows = ()  # Those that the pipeline writes, at the epoch's start,
    first_variables: VariableRows = ()  # and at the run's, if only that is known.
    checks_last_epoch: bool = False  # Whether to read the epoch before, to check its end.

    def fields(self) -> records.Record:
        return {
            "place": self.place,
            "seeds": self.seeds,
            "pass_starts": self.pass_starts,
            "anchor": self.state and self.state.place,
            "variables": self.variables,
        }


def from_record(record: records.Record, state: tf.Tensor) -> Position:
    seeds = None
    if record.get("seeds"):
        seed, *lists = record["seeds"]
        seeds = Seeds(seed, *[tuple(values) for values in lists])
    anchor = record.get("anchor")
    return Position(
        place=Place(*record["place"]),
        seeds=seeds,
        pass_starts=[PassStart(*start) for start in record.get("pass_starts") or ()],
        state=IteratorState(Place(*anchor), state) if anchor else None,
        variables=record.get("variables") or (),
    )
