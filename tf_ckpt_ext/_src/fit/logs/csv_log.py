"""A run's rows in the file of one CSVLogger."""

from __future__ import annotations

from typing import SupportsFloat

import tensorflow as tf

from tf_ckpt_ext._src.fit import legacy
from tf_ckpt_ext._src.fit.logs import csv_rows
from tf_ckpt_ext._src.fit.logs.csv_rows import Row
from tf_ckpt_ext._src.fit.progress import Progress
from tf_ckpt_ext._src.storage import files, records

_MOST_NOTED_ROWS = 100


class CsvLog:
    def __init__(self, name: str, logger: tf.keras.callbacks.CSVLogger) -> None:
        self.name = name
        self.logger = logger
        self.noted_rows: list[Row] = []  # The last that this run has written, or was about to.
        self._own_lines: dict[int | None, bytes] = {}  # By epoch. The header has none.

    def cut_back(self, progress: Progress, notes: records.Record) -> None:
        """Takes out the rows of the epochs that will be done again."""
        saved = progress.callbacks.get(self.name, {}).get("file")
        self._own_lines = {csv_rows.epoch_of(line): line for line in csv_rows.split(saved or b"")}
        on_disk = files.read_or_empty(self.logger.filename)
        content = on_disk
        if saved and saved.startswith(on_disk):  # It was lost, or left behind.
            content = saved

        if notes.get("tables") is None:
            noted = legacy.csv_notes(notes, content, saved, progress.epoch)
        else:
            noted = [Row(*row) for row in notes["tables"].get(self.name, ())]
        lines = csv_rows.split(content)
        for row in reversed(noted):
            if row.epoch < progress.epoch:
                self.noted_rows.insert(0, row)
            elif (position := row.position(lines)) is not None:
                del lines[position]

        content = b"".join(lines)
        if content and not content.endswith(b"\n"):
            content += b"\r\n"
        if content != on_disk:
            files.rewrite(self.logger.filename, content)

    def note_next_row(self, epoch: int, loss: object) -> None:
        number = float(loss) if isinstance(loss, SupportsFloat) else None
        self.noted_rows.append(csv_rows.next_row(self._read_lines(), epoch, number))
        del self.noted_rows[:-_MOST_NOTED_ROWS]

    def own_content(self) -> bytes:
        """Returns the header and this run's rows, which can replace a lost file."""
        if self.noted_rows and self.noted_rows[-1].epoch not in self._own_lines:
            row = self.noted_rows[-1]
            lines = self._read_lines()
            if (position := row.position(lines)) is not None:
                self._own_lines.setdefault(None, lines[0])
                self._own_lines[row.epoch] = lines[position]
        return b"".join(self._own_lines.values())

    def _read_lines(self) -> list[bytes]:
        return csv_rows.split(files.read_or_empty(self.logger.filename))
