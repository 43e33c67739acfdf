"""The file in which a directory notes the checkpoints that it spares, and those not finite."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from absl import logging

from tf_ckpt_ext._src import errors
from tf_ckpt_ext._src.storage import files, journal, layout, records
from tf_ckpt_ext._src.storage.bundle import Bundle
from tf_ckpt_ext._src.storage.view import DirectoryView

FILE = "tf-ckpt-spared.json"
# Why a checkpoint is spared.
LAST_FINITE = "last finite"
EARLIER_RUN = "earlier run"
UNTAKEN = "values not taken"

_RECORD = records.Kind(
    {"spared": [(str, str, str, str, bool, [str])], "non_finite": {str: str}},
)


class Entry(NamedTuple):
    """A spared checkpoint. Each series has at most one for each reason."""

    reason: str
    series: str
    name: str
    fingerprint: str  # So that it never stands for another checkpoint of that name.
    is_overdue: bool = False  # Whether it is on disk only because it is spared.
    diverged_keys: Sequence[str] = ()


@dataclasses.dataclass
class Ledger:
    spared: list[Entry] = dataclasses.field(default_factory=list)
    non_finite: dict[str, str] = dataclasses.field(default_factory=dict)  # Fingerprints by name.

    def find(self, reason: str, series: str) -> Entry | None:
        return next((e for e in self.spared if (e.reason, e.series) == (reason, series)), None)

    def spare(self, reason: str, prefix: str, diverged_keys: Sequence[str] = ()) -> None:
        """Spares a checkpoint, in place of any other that its series spared for that reason."""
        name = files.split(prefix)[1]
        series = layout.parse(name).series
        entry = self.find(reason, series)
        if entry and entry.name == name:
            return
        if entry:
            self.spared.remove(entry)
        self.spared.append(Entry(reason, series, name, fingerprint(prefix), False, diverged_keys))

    def amend(self, name: str, /, **fields: Any) -> None:
        """Changes the entries of a checkpoint, which may be spared for several reasons."""
        for position, entry in enumerate(self.spared):
            if entry.name == name:
                self.spared[position] = entry._replace(**fields)

    def is_non_finite(self, prefix: str) -> bool:
        noted = self.non_finite.get(files.split(prefix)[1])
        return noted is not None and noted == fingerprint(prefix)

    def encode(self) -> bytes:
        return _RECORD.encode(spared=self.spared, non_finite=self.non_finite).encode()


def fingerprint(prefix: str) -> str:
    of_index = journal.fingerprint(prefix + ".index")
    return of_index or journal.fingerprint(layout.v1_files(prefix)[0]) or ""


def read(view: DirectoryView) -> Ledger:
    """Returns a directory's ledger, without the checkpoints that are no longer there."""
    if FILE not in view.names:
        return Ledger()
    path = view.path(FILE)
    try:
        record = _RECORD.decode(files.read_or_empty(path, 0, journal.MAX_BYTES), path)
    except records.FromLaterRelease:
        raise
    except errors.CheckpointError as error:
        logging.warning("%s Delete it. What it spared may now be pruned or overwritten.", error)
        return Ledger()

    def is_here(name: str) -> bool:
        return not files.split(name)[0] and bool(view.paths(view.path(name)))

    spared = []
    for row in record["spared"]:
        entry = Entry(*row)
        if is_here(entry.name) and fingerprint(view.path(entry.name)) == entry.fingerprint:
            spared.append(entry)
    non_finite = {name: noted for name, noted in record["non_finite"].items() if is_here(name)}
    return Ledger(spared, non_finite)


def warn_if_not_finite(bundle: Bundle) -> None:
    """For a checkpoint that is being restored."""
    ledger = read(bundle.view)
    if ledger.is_non_finite(bundle.prefix):
        last = ledger.find(LAST_FINITE, layout.parse(bundle.prefix).series)
        way_out = "No finite one is known."
        if last:
            way_out = f"The last finite one is {bundle.view.path(last.name)}: roll back to it."
        logging.warning("The checkpoint %s holds NaN or infinity. %s", bundle.prefix, way_out)
