"""Finds a run's rows in a CSVLogger's file, which others may share and a spreadsheet may save."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

_NUMBER = re.compile(rb"[-+]?\d+(?:[.,]\d+)?(?:[eE][-+]?\d+)?")


class Row(NamedTuple):
    """Tells a row that is about to be written from those of other runs."""

    epoch: int
    loss: float | None
    earlier_matches: int

    def is_in(self, line: bytes) -> bool:
        if epoch_of(line) != self.epoch:
            return False
        if self.loss is None:
            return True
        # Where a comma is the decimal mark, something else divides the cells.
        numbers = [*_NUMBER.findall(line), *_NUMBER.findall(line.replace(b",", b" "))]
        values = (float(number.replace(b",", b".")) for number in numbers)
        return any(math.isclose(value, self.loss, rel_tol=1e-4) for value in values)

    def position(self, lines: Sequence[bytes]) -> int | None:
        """Returns None if it has not been written."""
        matches = [number for number, line in enumerate(lines) if self.is_in(line)]
        if len(matches) > self.earlier_matches:
            return matches[self.earlier_matches]
        return None


def next_row(lines: Sequence[bytes], epoch: int, loss: float | None) -> Row:
    row = Row(epoch, loss if loss is not None and math.isfinite(loss) else None, 0)
    return row._replace(earlier_matches=sum(map(row.is_in, lines)))


def split(content: bytes) -> list[bytes]:
    """Returns the rows with their line ends. One whose quotes are open goes on in the next line."""
    rows: list[bytes] = []
    is_open = False
    for line in content.splitlines(keepends=True):
        if is_open:
            rows[-1] += line
        else:
            rows.append(line)
        is_open ^= line.count(b'"') % 2 == 1
    return rows


def epoch_of(line: bytes) -> int | None:
    match = re.match(rb'"?(\d+)"?(?![\d.])', line)
    if not match:
        return None
    return int(match[1])
