"""One dataset of a ResumableDataset: how a place in it is recorded, checked and found again."""

from __future__ import annotations

from collections.abc import Callable

import tensorflow as tf
from absl import logging

from tf_ckpt_ext._src import compat, errors
from tf_ckpt_ext._src.data import description, global_batches, shared_state, traits
from tf_ckpt_ext._src.data.cursor import Anchor, Bookmark, Cursor, Place
from tf_ckpt_ext._src.runtime import cluster, digests
from tf_ckpt_ext._src.state import generators, random_state
from tf_ckpt_ext._src.state.options import RestoreOptions
from tf_ckpt_ext._src.state.positions import Change, Move
from tf_ckpt_ext._src.storage import records
from tf_ckpt_ext._src.storage.records import Record

RECORD = records.Kind(
    {
        "place": (int, int),
        "anchor": records.Optional((int, int)),
        "digests": [str],
        "initial": list,
        "epoch_start": list | None,
        "rows": records.Optional([int]),  # Only of distributed data.
        "passes": records.Optional([int]),
        "shared": records.Optional(shared_state.FORM),
        "pipeline": records.Optional(dict(description.RECORD.fields)),
    },
    version=2,
)


class Pipeline:
    """A dataset, with all that can be found out about it without reading it."""

    def __init__(self, dataset: tf.data.Dataset, mode: str) -> None:
        self.is_distributed = isinstance(dataset, compat.DistributedDataset)
        if not self.is_distributed and not isinstance(dataset, tf.data.Dataset):
            raise TypeError(
                "ResumableDataset takes a dataset, or a function that returns one, not "
                f"{type(dataset).__name__}."
            )
        local = compat.local_dataset(dataset) if self.is_distributed else dataset
        if local is None:
            raise ValueError("ResumableDataset cannot count what a ClusterCoordinator reads.")
        self.traits = traits.of(local)
        self.description = {
            **self.traits.description,
            "element_type": description.element_type(local.element_spec),
        }
        if self.is_distributed:  # It is read through copies of its stages.
            self.traits.serializable, self.traits.shuffles = False, []
            replicas = compat.dataset_strategy(dataset).num_replicas_in_sync
            self.description.update(workers=cluster.workers(), replicas=replicas)
        if mode == "state" and not self.traits.serializable:
            raise errors.CheckpointError(
                "TensorFlow cannot serialize this pipeline: it has Python code, stateful ops, a "
                "file cache, a snapshot or a copy to a device, or is distributed. Use "
                'mode="auto" or "replay".'
            )._with_tf_types(ValueError, tf.errors.FailedPreconditionError)
        self.is_anchored = mode != "replay" and self.traits.serializable
        self.dataset = dataset if self.is_distributed else without_warm_start(dataset)

    def cursor(self, only: Place | None = None) -> Cursor:
        return Cursor(self.dataset, self.traits, anchored=self.is_anchored, only=only)

    def move(
        self, saved: Record, options: RestoreOptions, name: str, seek: Callable[[Record], Cursor]
    ) -> Move:
        """Checks all that leads to a saved place, to which `seek` moves a cursor."""
        was = saved.get("pipeline") or {}
        if not self.is_distributed:
            change = description.compare(was, self.description, self.traits.files, options, name)
            return Move(lambda: _misplaced(seek(saved), saved), change)
        layout = [
            f"the number of {what} was {was[what]}, is {self.description[what]}"
            for what in ("workers", "replicas")
            if was.get(what) not in (None, self.description[what])
        ]
        rows, types = saved.get("rows"), {key: was[key] for key in was.keys() & {"element_type"}}
        if layout and rows is None:
            return Move(lambda: None, Change(layout))
        if layout:  # A function makes other stages for another number, so only its data counts.
            was = was if isinstance(self.dataset, compat.ShardedDataset) else types
            rows = rows if saved["is_own"] or cluster.is_chief() else [0] * len(rows or ())
            saved = {**saved, "digests": []}
        elif not saved["is_own"]:  # The file has only the chief's share.
            # All replay from the start: each element that they read takes a collective op.
            saved = {**saved, "epoch_start": None}
            if not cluster.is_chief():
                was, saved = types, {**saved, "digests": [], "initial": []}

        def compare() -> Change | None:
            return description.compare(was, self.description, self.traits.files, options, name)

        def seek_together() -> Change | None:
            change = global_batches.agreed(compare)
            if change and not (change.can_ignore and options.on_pipeline_change == "ignore"):
                return change
            cursor = seek(saved)
            if layout and (other := global_batches.compare(rows or [], cursor.recent, layout[0])):
                return other
            return global_batches.agreed(lambda: _misplaced(cursor, saved))

        return Move(seek_together)

    @property
    def is_endless(self) -> bool:
        endless = tf.data.INFINITE_CARDINALITY
        return not self.is_distributed and self.dataset.cardinality() == endless

    @property
    def variables(self) -> list[tf.Variable]:
        return [*self.traits.read_variables, *self.traits.random_variables]

    def record(self, cursor: Cursor) -> tuple[Record, Anchor | None]:
        place, anchor, initial, epoch_start = cursor.bookmark(refresh=True)
        record = {
            "place": place,
            "anchor": anchor and anchor.place,
            "digests": list(map(digests.of_tensors, cursor.recent)),
            "initial": initial,
            "epoch_start": epoch_start,
            "pipeline": self.description,
            "version": 1,
        }
        if self.is_distributed:
            record["rows"] = list(map(global_batches.sum_of_rows, cursor.recent))
        return record, anchor

    def bookmark(self, saved: Record, state: tf.Tensor) -> Bookmark:
        is_usable = saved.get("anchor") and self.traits.serializable
        anchor = Anchor(Place(*saved["anchor"]), state) if is_usable else None
        return Bookmark(Place(*saved["place"]), anchor, saved["initial"], saved.get("epoch_start"))


def go_to(cursor: Cursor, bookmark: Bookmark) -> Cursor:
    before = random_state.states_of(generators.GLOBAL)
    try:
        cursor.seek(bookmark)
    except (
        tf.errors.NotFoundError,
        tf.errors.InvalidArgumentError,
        tf.errors.InternalError,
    ) as error:
        if bookmark.anchor is None:
            raise
        # Tuning, such as num_parallel_calls, changes the state's layout and not the stream.
        logging.warning("Replaying the data, as its saved state does not fit: %s", error.message)
        cursor.seek(bookmark._replace(anchor=None))
    if random_state.states_of(generators.GLOBAL) != before:
        logging.warning(
            "This ResumableDataset's pipeline draws from Python's or NumPy's global generator, "
            "so it resumes exactly only if nothing else draws from or restores that. Give the "
            "pipeline a generator of its own."
        )
    return cursor


def _misplaced(cursor: Cursor, saved: Record) -> Change | None:
    """A change if the elements on a cursor's way were not the saved ones."""
    target, found = Place(*saved["place"]), map(digests.of_tensors, cursor.recent[::-1])
    if cursor.place != target:
        reason = f"epoch {target.epoch} had {target.position:,} elements or more, has fewer"
    elif any(a != b for a, b in zip(saved["digests"][::-1], found, strict=False)):
        reason = (
            f"the replayed elements before position {target.position:,} of epoch "
            f"{target.epoch} differ from the digest of those that were read"
        )
    else:
        return None
    return Change([reason, *cursor.traits.inexact], can_ignore=True)


def without_warm_start(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """So that an iterator reads nothing before it is asked to."""
    if traits.copies_to_device(dataset):  # That has to stay the last stage.
        return dataset
    options = tf.data.Options()
    options.experimental_warm_start = False
    return dataset.with_options(options)
