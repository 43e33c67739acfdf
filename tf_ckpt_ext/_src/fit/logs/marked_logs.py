"""The logs that only grow, so that a few numbers mark how far they were at a save."""

from __future__ import annotations

import contextlib
from typing import Any

import tensorflow as tf

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.storage import files

Mark = dict[str, int]


class EventLog:
    """A run's event files of one TensorBoard callback. Its mark has their sizes, by name."""

    def __init__(self, board: tf.keras.callbacks.TensorBoard) -> None:
        self._board = board
        self._suffix = ""

    def begin(self, run_id: str) -> None:
        """Gives the callback writers whose files can be told from those of other runs."""
        self._suffix = f".{run_id}"
        writers = compat.summary_writers(self._board)
        for kind, directory_of in compat.summary_directories.items():
            if writer := writers.pop(kind, None):
                writer.close()
            writers[kind] = _LazyWriter(directory_of(self._board), self._suffix)

    def cut_back(self, mark: Mark, *, will_train: bool) -> None:
        for path, size in self._file_sizes().items():
            saved_size = mark.get(files.split(path)[1], 0)
            if size > saved_size:
                files.rewrite(path, files.read_or_empty(path, 0, saved_size))

    def mark(self) -> Mark:
        self.flush()
        return {files.split(path)[1]: size for path, size in self._file_sizes().items()}

    def flush(self) -> None:
        for writer in compat.summary_writers(self._board).values():
            writer.flush()

    def _file_sizes(self) -> dict[str, int]:
        sizes = {}
        for directory_of in compat.summary_directories.values():
            for name in files.listing(directory_of(self._board)):
                if name.endswith(self._suffix):
                    path = files.join(directory_of(self._board), name)
                    sizes[path] = files.size_or_zero(path)
        return sizes


class OrbaxLog:
    """The steps that an OrbaxCheckpoint callback has saved. Its mark has the last."""

    def __init__(self, callback: Any) -> None:
        self._callback = callback

    def begin(self, run_id: str) -> None:
        """Its directory is the run's own."""

    def cut_back(self, mark: Mark, *, will_train: bool) -> None:
        """Orbax refuses to save a step again."""
        if not will_train:
            return
        for step in self._steps():
            if step > mark.get("step", step):
                self._callback.checkpointer.delete(step)

    def mark(self) -> Mark:
        self._callback.wait_until_finished()
        return {"step": max(self._steps(), default=-1)}

    def flush(self) -> None:
        """Orbax ends its saves by itself."""

    def _steps(self) -> list[int]:
        return [saved.step for saved in self._callback.checkpointer.checkpoints]


class _LazyWriter(tf.summary.SummaryWriter):
    """Makes its file at the first use, as the callback's own writers do."""

    def __init__(self, directory: str, suffix: str) -> None:
        self._directory = directory
        self._suffix = suffix
        self._no_writer = tf.summary.create_noop_writer()
        self._writer = self._no_writer

    def as_default(self, step: object = None) -> contextlib.AbstractContextManager[object]:
        if self._writer is self._no_writer:
            with tf.init_scope():
                self._writer = tf.summary.create_file_writer(
                    self._directory, filename_suffix=self._suffix
                )
        return self._writer.as_default(step)

    def flush(self) -> None:
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()
        self._writer = self._no_writer
