"""A dataset that knows its epoch and position, and goes into a checkpoint."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Mapping, Sequence

import tensorflow as tf

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.data import position, restoring, workers
from tf_ckpt_ext._src.data.epoch_iterator import EpochIterator, Loop, require_eager
from tf_ckpt_ext._src.data.reader import Reader
from tf_ckpt_ext._src.saveables import naming, saveables, shares
from tf_ckpt_ext._src.saveables.options import RestoreOptions
from tf_ckpt_ext._src.saveables.positions import SeekPlan
from tf_ckpt_ext._src.storage import records

_MODES = ("auto", "state", "replay")
_FIELDS = ("_PLACE", "_ANCHOR")


class ResumableDataset(compat.Trackable):
    """Stands in for a dataset in an eager loop, and resumes it exactly.

    Its shuffles and random ops follow from a seed that is saved, so they need none of their own.
    Each `for` gives one epoch, or the rest of one that was restored or left by `break`.

    >>> def make():
    ...     return tce.ResumableDataset(tf.data.Dataset.range(100).shuffle(100))
    >>> data, resumed = make(), make()
    >>> len(list(data)), next(iter(data)).dtype
    (100, tf.int64)
    >>> _ = tce.Checkpoint(data=resumed).read(tce.Checkpoint(data=data).write("runs/data"))
    >>> resumed.epoch, resumed.position, list(resumed) == list(data)
    (1, 1, True)

    Args:
        dataset: A `tf.data.Dataset` or a distributed dataset, which is read once for each epoch.
            Or a function `make(epoch)` that returns that epoch's dataset. Or `make(epoch, start)`,
            which returns the epoch from its element `start` on.
        mode: "auto" and "replay" save a few numbers and no data, and a restore reads the current
            pass up to its place. "state" saves the iterator's state, with the rows in its
            buffers, and a restore reads only that.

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
        require_eager("made")
        self._reader = Reader(dataset, mode)
        self._loop = Loop(self._reader)

    @property
    def epoch(self) -> int:
        """The epoch that the next `for` gives, or gives the rest of, from 0."""
        return self._loop.tell().epoch

    @property
    def position(self) -> int:
        """How many elements of this epoch have been given out."""
        self._loop.settle()
        return self._reader.place.position

    @property
    def element_spec(self) -> object:
        """That of the dataset."""
        with tf.init_scope():
            return self._reader.source.dataset.element_spec

    def cardinality(self) -> tf.Tensor:
        """Returns the number of elements in the whole epoch, as `Dataset.cardinality` does."""
        return self._reader.source.cardinality()

    def __len__(self) -> int:
        return len(self._reader.source.dataset)

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        """Keras shows this when `model.fit` refuses one."""
        epoch, position = self._reader.place
        return (
            f"<ResumableDataset at position {position} of epoch {epoch}; train on it with "
            "tce.fit(model, data, directory=...)>"
        )

    def __iter__(self) -> EpochIterator:
        require_eager("looped over")
        iterator = EpochIterator(self, self._loop)
        self._loop.begin(weakref.ref(iterator))
        return iterator

    # With these, tf.train.Checkpoint and its Saver take a ResumableDataset too.

    def _serialize_to_tensors(self) -> dict[str, saveables.SaveSpec]:
        return {spec.name: spec for spec in ResumableSaveable(self, "").specs}

    def _restore_from_tensors(self, restored_tensors: Mapping[str, tf.Tensor]) -> None:
        tensors = [restored_tensors[field] for field in _FIELDS]
        with contextlib.ExitStack() as on_failure:  # TensorFlow's restore undoes nothing.
            on_failure.callback(self._reader.undo_from_here())
            ResumableSaveable(self, "").restore(tensors, None)
            on_failure.pop_all()


def reader_of(data: ResumableDataset) -> Reader:
    return data._reader


class ResumableSaveable(saveables.CheckedSaveable):
    def __init__(self, data: ResumableDataset, name: str) -> None:
        require_eager("saved")
        self._reader = data._reader
        saved = functools.cache(functools.partial(_save, data._loop))  # Both from one moment.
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
    ) -> SeekPlan:
        name = naming.path_of(self.name) or "a ResumableDataset"
        saved = position.RECORD.decode(tensors[0].numpy(), name)
        saved_on = read_record(shares.KEY, shares.RECORD)
        saved["is_own"] = shares.are_own(saved_on)
        if not saved["is_own"] and saved.get("rows") is not None:
            saved["rows"] = saved_on and self._rows_of_all(saved, saved_on["workers"], read_record)
        move = restoring.prepare(self._reader, saved, tensors[1], options, name)
        return move.checked(name, options)

    def _rows_of_all(
        self, chiefs: records.Record, count: int, read_record: saveables.RecordReader
    ) -> list[int]:
        keys = (shares.key_for(rank, self.specs[0].name) for rank in range(1, count))
        others = [read_record(key, position.RECORD) or chiefs for key in keys]
        return workers.added_up([record["rows"] for record in [chiefs, *others]])

    def _bound_to_worker(self, keys: list[str], read_record: saveables.RecordReader) -> list[str]:
        """A state differs by what was read ahead, and distributed data has a check of its own."""
        key = self.specs[0].name
        saved = read_record(key, position.RECORD) or {}
        if key in keys and saved.get("rows") is None:
            return [key]
        return []


def _save(loop: Loop) -> list[tf.Tensor]:
    require_eager("saved")
    loop.settle()
    record, state = restoring.save(loop.reader)
    return [tf.constant(record), state]
