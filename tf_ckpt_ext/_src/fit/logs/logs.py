"""Takes out of the callbacks' files what this run wrote after its last save, and nothing else.

Other runs may share those files, and a checkpoint cannot know what came after it. So a small file
beside the checkpoints notes what is ours before it is written.
"""

from __future__ import annotations

import contextlib
import uuid
from collections.abc import Iterator, Mapping

import tensorflow as tf

from tf_ckpt_ext._src import compat, errors
from tf_ckpt_ext._src.fit.logs.csv_log import CsvLog
from tf_ckpt_ext._src.fit.logs.marked_logs import EventLog, Mark, OrbaxLog
from tf_ckpt_ext._src.fit.progress import Progress
from tf_ckpt_ext._src.runtime import cluster
from tf_ckpt_ext._src.storage import files, records

FILE = "tf-ckpt-logs.json"
_NOTES = records.Kind(
    {
        "run": str,  # The names of its event files end in this.
        "first_marks": records.Optional({str: {str: int}}),  # Until it has saved.
        # By callback: its last Rows.
        "tables": records.Optional({str: [(int, float | None, int)]}),
        # In version 1: an epoch, where its row starts, and a digest of all before.
        "rows": records.Optional([(int, int, str)]),
    },
    version=2,
)


class Logs:
    def __init__(
        self, callbacks: Mapping[str, tf.keras.callbacks.Callback], directory: str
    ) -> None:
        self._directory = files.absolute(directory)
        self._path = files.join(self._directory, FILE)
        self._tables: dict[int, CsvLog] = {}  # By the id of the callback.
        self._marked: dict[str, EventLog | OrbaxLog] = {}  # By its name.
        for name, callback in callbacks.items():
            if isinstance(callback, tf.keras.callbacks.CSVLogger):
                self._tables[id(callback)] = CsvLog(name, callback)
            elif not cluster.is_chief():
                continue
            elif compat.is_built_in(callback, "TensorBoard"):
                self._marked[name] = EventLog(callback)
            elif compat.is_built_in(callback, "OrbaxCheckpoint"):
                self._marked[name] = OrbaxLog(callback)
        self._run_id = ""
        self._first_marks: dict[str, Mark] | None = None

    @contextlib.contextmanager
    def appending(self, progress: Progress) -> Iterator[None]:
        """Around the callbacks' `on_train_begin`, since a resume never starts a file over."""
        with contextlib.ExitStack() as stack:
            for table in self._tables.values():
                if table.name in progress.callbacks:
                    stack.callback(setattr, table.logger, "append", table.logger.append)
                    table.logger.append = True
            yield

    def cut_back(self, progress: Progress, *, will_train: bool) -> None:
        """Brings the logs back to the last save, or to the start of a run that has made none."""
        if not (self._tables or self._marked):
            return
        notes = self._read_notes()
        marks = progress.log_marks
        if not progress.step:
            if notes.get("first_marks") is None:  # The checkpoints of their run have been deleted.
                notes = {}
            marks = notes.get("first_marks", {})
        self._run_id = notes.get("run", uuid.uuid4().hex[:12])

        for table in self._tables.values():
            table.cut_back(progress, notes)
        for name, log in self._marked.items():
            log.begin(self._run_id)
            if name in marks:
                log.cut_back(marks[name], will_train=will_train)
        if not progress.step:
            self._first_marks = self._marks()
        self._write_notes()

    def before_epoch_end(
        self, epoch: int, loss: object, callback: tf.keras.callbacks.Callback
    ) -> None:
        """Notes the row that a callback is about to write, if it is a CSVLogger."""
        if table := self._tables.get(id(callback)):
            table.note_next_row(epoch, loss)
            self._write_notes()

    def add_to(self, progress: Progress) -> None:
        """Waits until all that the callbacks have written is in their files, and records that."""
        progress.log_marks = self._marks()
        for table in self._tables.values():
            progress.callbacks[table.name]["file"] = table.own_content()

    def after_save(self) -> None:
        if self._first_marks is not None:
            self._first_marks = None
            self._write_notes()

    def flush(self) -> None:
        for log in self._marked.values():
            log.flush()

    def _marks(self) -> dict[str, Mark]:
        return {name: log.mark() for name, log in self._marked.items()}

    def _read_notes(self) -> records.Record:
        try:
            return _NOTES.decode(files.read_or_empty(self._path), self._path)
        except errors.CheckpointError:
            return {}

    def _write_notes(self) -> None:
        if cluster.is_chief():
            tables = {table.name: table.noted_rows for table in self._tables.values()}
            notes = _NOTES.encode(run=self._run_id, first_marks=self._first_marks, tables=tables)
            files.make_directory(self._directory)
            files.rewrite(self._path, notes.encode())
