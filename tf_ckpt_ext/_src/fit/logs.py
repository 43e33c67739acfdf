"""Takes out of the callbacks' files what this run wrote after its last save, and nothing else.

Other runs may share those files, and a checkpoint cannot know what came after it. So a small file
beside the checkpoints notes what is ours before it is written.
"""

from __future__ import annotations

import contextlib
import uuid
from collections.abc import Iterator, Mapping
from typing import SupportsFloat

import tensorflow as tf

from tf_ckpt_ext._src import compat, errors
from tf_ckpt_ext._src.fit import csv_rows, legacy
from tf_ckpt_ext._src.fit.callbacks import Callbacks
from tf_ckpt_ext._src.fit.csv_rows import Row
from tf_ckpt_ext._src.fit.progress import Progress
from tf_ckpt_ext._src.runtime import cluster
from tf_ckpt_ext._src.storage import files, records

FILE = "tf-ckpt-logs.json"
_NOTES = records.Kind(
    {
        "run": str,  # The names of its event files end in this.
        "first_marks": records.Optional({str: {str: int}}),  # Until it has saved.
        # In version 1: an epoch, where its row starts, and a digest of all before.
        "rows": records.Optional([(int, int, str)]),
        "tables": records.Optional(
            {str: [(int, float | None, int)]}
        ),  # By callback: its last Rows.
    },
    version=2,
)
_MOST_ROWS = 100

# By callback: the sizes of this run's event files, or the last step that Orbax has saved.
Marks = dict[str, dict[str, int]]


class Logs:
    def __init__(self, callbacks: Callbacks, directory: str) -> None:
        self._directory = files.absolute(directory)
        self._path = files.join(self._directory, FILE)
        self._tables = callbacks.find_by_class(tf.keras.callbacks.CSVLogger)
        named = callbacks.named if cluster.is_chief() else {}
        self._boards = {n: c for n, c in named.items() if compat.is_built_in(c, "TensorBoard")}
        self._orbaxes = {n: c for n, c in named.items() if compat.is_built_in(c, "OrbaxCheckpoint")}
        self._is_needed = bool(self._tables or self._boards or self._orbaxes)
        self._notes: records.Record = {}
        self._own_rows: dict[str, dict[int | None, bytes]] = {}  # By callback, and by epoch.

    @contextlib.contextmanager
    def appending(self, progress: Progress) -> Iterator[None]:
        """Around the callbacks' `on_train_begin`."""
        # A resume never starts a file over.
        appends = {c: c.append for name, c in self._tables.items() if name in progress.callbacks}
        for logger in appends:
            logger.append = True
        try:
            yield
        finally:
            for logger, append in appends.items():
                logger.append = append

    def cut_back(self, progress: Progress, *, will_train: bool) -> None:
        if not self._is_needed:
            return
        with contextlib.suppress(errors.CheckpointError):
            self._notes = _NOTES.decode(files.read_or_empty(self._path), self._path)
        if not progress.step and self._notes.get("first_marks") is None:
            self._notes = {}  # They are of a run whose checkpoints have been deleted.
        tables = {name: self._cut_table(name, progress) for name in self._tables}
        if progress.step:
            marks = progress.log_marks
        else:
            marks = self._notes.get("first_marks", {})
        self._notes.setdefault("run", uuid.uuid4().hex[:12])
        for name, board in self._boards.items():
            if name in marks:
                self._cut_events(board, marks[name])
            self._give_own_writers(board)
        if will_train:
            self._delete_later_orbax_steps(marks)
        self._write(rows=None, tables=tables, first_marks=None if progress.step else self.marks())

    def _give_own_writers(self, board: tf.keras.callbacks.TensorBoard) -> None:
        writers = compat.summary_writers(board)
        for kind, directory_of in compat.summary_directories.items():
            if writer := writers.pop(kind, None):
                writer.close()
            writers[kind] = _LazyWriter(directory_of(board), f".{self._notes['run']}")

    def _delete_later_orbax_steps(self, marks: Marks) -> None:
        """Orbax refuses to save a step again."""
        for name, orbax in self._orbaxes.items():
            for saved in list(orbax.checkpointer.checkpoints):
                if saved.step > marks.get(name, {}).get("step", saved.step):
                    orbax.checkpointer.delete(saved.step)

    def _cut_events(self, board: tf.keras.callbacks.TensorBoard, sizes: Mapping[str, int]) -> None:
        for path in self._event_files(board):
            size = sizes.get(files.split(path)[1], 0)
            if files.size_or_zero(path) > size:
                _put(path, files.read_or_empty(path, 0, size))

    def _cut_table(self, name: str, progress: Progress) -> list[Row]:
        """Returns the notes on the rows that stay."""
        path = self._tables[name].filename
        content = files.read_or_empty(path)
        found = content
        saved = progress.callbacks.get(name, {}).get("file")
        self._own_rows[name] = {csv_rows.epoch_of(row): row for row in csv_rows.split(saved or b"")}
        if saved and saved.startswith(content):  # It was lost, or left behind.
            content = saved
        lines = csv_rows.split(content)
        noted = self._noted_rows(name, content, saved, progress.epoch)
        for row in reversed(noted):
            if row.epoch >= progress.epoch and (position := row.position(lines)) is not None:
                del lines[position]
        content = b"".join(lines)
        if content and not content.endswith(b"\n"):
            content += b"\r\n"
        if content != found:
            _put(path, content)
        return [row for row in noted if row.epoch < progress.epoch]

    def _noted_rows(self, name: str, content: bytes, saved: bytes | None, epoch: int) -> list[Row]:
        if self._notes.get("tables") is not None:
            return [Row(*row) for row in self._notes["tables"].get(name, ())]
        return legacy.csv_notes(self._notes, content, saved, epoch)

    def before_row(self, callback: tf.keras.callbacks.Callback, epoch: int, loss: object) -> None:
        for name, logger in self._tables.items():
            if logger is callback:
                number = float(loss) if isinstance(loss, SupportsFloat) else None
                row = csv_rows.next_row(self._lines(name), epoch, number)
                rows = [*self._notes["tables"][name], row][-_MOST_ROWS:]
                self._write(tables={**self._notes["tables"], name: rows})

    def tables(self) -> Mapping[str, bytes]:
        """Returns each CSVLogger's header and this run's own rows, to replace a lost file."""
        for name, own in self._own_rows.items():
            for row in (Row(*row) for row in self._notes["tables"][name][-1:]):
                lines = self._lines(name) if row.epoch not in own else []
                if (position := row.position(lines)) is not None:
                    own.setdefault(None, lines[0])
                    own[row.epoch] = lines[position]
        return {name: b"".join(own.values()) for name, own in self._own_rows.items()}

    def _lines(self, name: str) -> list[bytes]:
        return csv_rows.split(files.read_or_empty(self._tables[name].filename))

    def marks(self) -> Marks:
        """Waits until all that the callbacks have written is in their files."""
        self.flush()
        marks: Marks = {}
        for name, board in self._boards.items():
            marks[name] = {
                files.split(p)[1]: files.size_or_zero(p) for p in self._event_files(board)
            }
        for name, orbax in self._orbaxes.items():
            orbax.wait_until_finished()
            marks[name] = {
                "step": max((c.step for c in orbax.checkpointer.checkpoints), default=-1)
            }
        return marks

    def flush(self) -> None:
        for board in self._boards.values():
            for writer in compat.summary_writers(board).values():
                writer.flush()

    def after_save(self) -> None:
        if self._notes.get("first_marks") is not None:
            self._write(first_marks=None)

    def _event_files(self, board: tf.keras.callbacks.TensorBoard) -> list[str]:
        folders = [directory_of(board) for directory_of in compat.summary_directories.values()]
        paths = [files.join(folder, name) for folder in folders for name in files.listing(folder)]
        return [path for path in paths if path.endswith(self._notes["run"])]

    def _write(self, **changes: object) -> None:
        self._notes.update(changes)
        if cluster.is_chief():
            files.make_directory(self._directory)
            _put(self._path, _NOTES.encode(**self._notes).encode())


class _LazyWriter(tf.summary.SummaryWriter):
    """Makes its file at the first use, as the callback's own writers do."""

    def __init__(self, directory: str, suffix: str) -> None:
        self._directory = directory
        self._suffix = suffix
        self._writer: tf.summary.SummaryWriter | None = None

    def as_default(self, step: object = None) -> contextlib.AbstractContextManager[object]:
        if self._writer is None:
            with tf.init_scope():
                self._writer = tf.summary.create_file_writer(
                    self._directory, filename_suffix=self._suffix
                )
        return self._writer.as_default(step)

    def flush(self) -> None:
        if self._writer:
            self._writer.flush()

    def close(self) -> None:
        if self._writer:
            self._writer.close()
        self._writer = None


def _put(path: str, content: bytes) -> None:
    """At one stroke, since the file may hold what others wrote."""
    if files.is_link(path):
        path = files.canonical(path)
    files.replace(path, content, files.split(path)[0], keep_mode=True)
