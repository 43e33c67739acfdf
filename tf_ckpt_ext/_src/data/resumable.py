"""A dataset that knows its epoch and position, and goes into a checkpoint."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence

import tensorflow as tf

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.data import global_batches, pipeline, readers
from tf_ckpt_ext._src.data.cursor import END, Element
from tf_ckpt_ext._src.runtime import warn
from tf_ckpt_ext._src.state import object_graph, saveables, shares
from tf_ckpt_ext._src.state.options import RestoreOptions
from tf_ckpt_ext._src.state.positions import Move
from tf_ckpt_ext._src.storage import records

_MODES = ("auto", "state", "replay")
_FIELDS = ("_PLACE", "_ANCHOR")


class ResumableDataset(compat.Trackable):
    """Stands in for a dataset in an eager loop, and resumes it exactly.

    Each `for` gives one epoch, or the rest of one that was restored or left by `break`.

    >>> def make(epoch):
    ...     return tf.data.Dataset.range(10 * epoch, 10 * epoch + 3)
    >>> data, resumed = tce.ResumableDataset(make), tce.ResumableDataset(make)
    >>> [int(x) for x in data], int(next(iter(data)))
    ([0, 1, 2], 10)
    >>> _ = tce.Checkpoint(data=resumed).read(tce.Checkpoint(data=data).write("runs/data"))
    >>> resumed.epoch, resumed.position, [int(x) for x in resumed]
    (1, 1, [11, 12])

    Args:
        dataset: A `tf.data.Dataset` or a distributed dataset, which is read once for each epoch.
            Or a function `make(epoch)` that returns that epoch's dataset: a restore then never
            reads an earlier epoch. Or `make(epoch, start)`, which returns the epoch from its
            element `start` on: a restore then takes constant time.
        mode: "state" saves the iterator's state, buffers included. "replay" saves a few numbers,
            and a restore reads forward to them. "auto" takes "state" wherever TensorFlow can
            serialize the pipeline.

    Raises:
        TypeError: `dataset` is neither a dataset nor such a function.
        ValueError: `mode` is unknown, or is "state" for a pipeline that cannot be serialized.
        RuntimeError: Eager execution is off.
    """

    def __init__(
        self, dataset: tf.data.Dataset | Callable[..., tf.data.Dataset], *, mode: str = "auto"
    ) -> None:
        if mode not in _MODES:
            raise ValueError(f"mode must be one of {_MODES}, not {mode!r}.")
        _require_eager()
        kind = readers.DatasetPerEpoch if callable(dataset) else readers.OneDataset
        self._reader: readers.Reader = kind(dataset, mode)

    @property
    def epoch(self) -> int:
        """The epoch that the next element belongs to, from 0."""
        return self._reader.place.epoch

    @property
    def position(self) -> int:
        """How many elements of this epoch have been given out."""
        return self._reader.place.position

    def __repr__(self) -> str:
        """Keras shows this when `model.fit` refuses one."""
        return (
            f"<ResumableDataset at position {self.position} of epoch {self.epoch}; train on it "
            "with tce.fit(model, data, directory=...)>"
        )

    def __iter__(self) -> Iterator[Element]:
        _require_eager()
        return self._epoch()

    def _epoch(self) -> Iterator[Element]:
        first_thread = threading.get_ident()
        while (element := self._reader.next()) is not END:
            yield element
            # Keras looks at a generator's first elements, and leaves the rest to tf.data's threads.
            if threading.get_ident() != first_thread and threading.current_thread().daemon:
                warn.once(
                    self,
                    "A background thread has taken over this ResumableDataset, as in model.fit. "
                    "That reads ahead of training, so a position that is saved meanwhile is too "
                    "far on. Use tce.fit(model, data, directory=...), which resumes exactly.",
                )

    # With these, tf.train.Checkpoint and its Saver take a ResumableDataset too.

    def _serialize_to_tensors(self) -> dict[str, saveables.SaveSpec]:
        return {spec.name: spec for spec in ResumableSaveable(self, "").specs}

    def _restore_from_tensors(self, restored_tensors: Mapping[str, tf.Tensor]) -> None:
        tensors = [restored_tensors[field] for field in _FIELDS]
        with contextlib.ExitStack() as on_failure:  # TensorFlow's restore undoes nothing.
            on_failure.callback(self._reader.undo_from_here())
            ResumableSaveable(self, "").restore(tensors, None)
            on_failure.pop_all()


def reader_of(data: ResumableDataset) -> readers.Reader:
    return data._reader


class ResumableSaveable(saveables.CheckedSaveable):
    def __init__(self, data: ResumableDataset, name: str) -> None:
        _require_eager()
        self._reader = data._reader
        saved = functools.cache(functools.partial(_save, data._reader))  # Both from one moment.
        here = tf.constant("").device  # Else TensorFlow would trace, as for several tasks.
        specs = [
            saveables.SaveSpec(lambda: saved()[0], "", name + _FIELDS[0], tf.string, here),
            saveables.SaveSpec(lambda: saved()[1], "", name + _FIELDS[1], tf.string, here),
        ]
        super().__init__(data, specs, name)

    def _prepare(
        self,
        tensors: Sequence[tf.Tensor],
        read_record: saveables.RecordReader,
        options: RestoreOptions,
    ) -> Move:
        reader, name = self._reader, object_graph.path_of(self.name) or "a ResumableDataset"
        saved = pipeline.RECORD.decode(tensors[0].numpy(), name)
        workers = read_record(shares.KEY, shares.RECORD)
        saved["is_own"] = shares.are_own(workers)
        if not saved["is_own"] and saved.get("rows") is not None:
            saved["rows"] = workers and self._rows_of_all(saved, workers["workers"], read_record)
        return reader.prepare(saved, tensors[1], options, name).checked(name, options)

    def _rows_of_all(
        self, chiefs: records.Record, count: int, read_record: saveables.RecordReader
    ) -> list[int]:
        keys = (shares.key_for(rank, self.specs[0].name) for rank in range(1, count))
        others = [read_record(key, pipeline.RECORD) or chiefs for key in keys]
        return global_batches.added_up([record["rows"] for record in [chiefs, *others]])

    def _bound_to_worker(self, keys: list[str], read_record: saveables.RecordReader) -> list[str]:
        """An anchor differs by what was read ahead, and distributed data has a check of its own."""
        key = self.specs[0].name
        saved = read_record(key, pipeline.RECORD) or {}
        return [key] if key in keys and saved.get("rows") is None else []


def _save(reader: readers.Reader) -> list[tf.Tensor]:
    _require_eager()
    record, anchor = reader.save()
    return [
        tf.constant(pipeline.RECORD.encode(**record)),
        anchor.state if anchor else tf.constant(""),
    ]


def _require_eager() -> None:
    if not tf.executing_eagerly():
        raise RuntimeError(
            "ResumableDataset counts in Python, so it cannot be made, looped over or saved in a "
            "graph or a tf.function. Keep the loop outside, or save an iterator."
        )
