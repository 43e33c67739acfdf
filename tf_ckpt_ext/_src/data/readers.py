"""What a ResumableDataset reads through: one dataset for all epochs, or one for each."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import tensorflow as tf
from absl import logging

from tf_ckpt_ext._src import compat, errors
from tf_ckpt_ext._src.data import cursor as cursor_lib
from tf_ckpt_ext._src.data import description, traits
from tf_ckpt_ext._src.data.cursor import END, Anchor, Bookmark, Cursor, Element, Place
from tf_ckpt_ext._src.runtime import cluster, warn
from tf_ckpt_ext._src.state import generators, random_state
from tf_ckpt_ext._src.state.options import RestoreOptions
from tf_ckpt_ext._src.state.positions import Change, Move
from tf_ckpt_ext._src.state.saveables import Action
from tf_ckpt_ext._src.storage import records
from tf_ckpt_ext._src.storage.records import Record

RECORD = records.Kind(
    {
        "place": (int, int),
        "anchor": records.Optional((int, int)),
        "digests": [str],
        "initial": list,
        "epoch_start": list | None,
        "passes": records.Optional([int]),
        "pipeline": records.Optional(dict(description.RECORD.fields)),
    }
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
            self.description["workers"] = cluster.workers()
        if mode == "state" and not self.traits.serializable:
            raise errors.CheckpointError(
                "TensorFlow cannot serialize this pipeline: it has Python code, stateful ops, a "
                "file cache, a snapshot or a copy to a device, or is distributed. Use "
                'mode="auto" or "replay".'
            )._with_tf_types(ValueError, tf.errors.FailedPreconditionError)
        self.is_anchored = mode != "replay" and self.traits.serializable
        self.dataset = dataset if self.is_distributed else _without_warm_start(dataset)

    def cursor(self, only: Place | None = None) -> Cursor:
        return Cursor(self.dataset, self.traits, anchored=self.is_anchored, only=only)

    def change(self, saved: Record, options: RestoreOptions, name: str) -> Change | None:
        pipeline = saved.get("pipeline") or {}
        if self.is_distributed and not cluster.is_chief():  # The file has the chief's share.
            pipeline = {key: pipeline[key] for key in pipeline.keys() & {"element_type", "workers"}}
            saved.update(digests=[], initial=[], epoch_start=None)
        return description.compare(pipeline, self.description, self.traits.files, options, name)

    @property
    def variables(self) -> list[tf.Variable]:
        return [*self.traits.read_variables, *self.traits.random_variables]

    def bookmark(self, saved: Record, state: tf.Tensor) -> Bookmark:
        is_usable = saved.get("anchor") and self.traits.serializable
        anchor = Anchor(Place(*saved["anchor"]), state) if is_usable else None
        return Bookmark(Place(*saved["place"]), anchor, saved["initial"], saved.get("epoch_start"))


class OneDataset:
    def __init__(self, dataset: tf.data.Dataset, mode: str) -> None:
        self._pipeline = Pipeline(dataset, mode)
        self.cursor = self._pipeline.cursor()
        self._return_to: Bookmark | None = None  # Set when a restore has failed.
        self._warn()

    def _warn(self) -> None:
        pipeline = self._pipeline
        is_endless = (
            not pipeline.is_distributed
            and pipeline.dataset.cardinality() == tf.data.INFINITE_CARDINALITY
        )
        if pipeline.traits.inexact:
            traits.warn_if_inexact(pipeline.traits, "This ResumableDataset")
        elif not pipeline.is_anchored and (pipeline.traits.needs_history or is_endless):
            unknown = "Its pipeline has no graph, so only its last elements are checked. "
            logging.warning(
                "A restore of this ResumableDataset will replay its data from epoch 0, which "
                "takes longer the further the run has got. %sTo avoid that, pass a function that "
                "returns one epoch's dataset: ResumableDataset(lambda epoch: ...).",
                unknown * ("stages" not in pipeline.description),
            )

    @property
    def place(self) -> Place:
        return self._return_to.place if self._return_to else self.cursor.place

    def next(self) -> Element:
        return self._settled().next()

    def _settled(self) -> Cursor:
        if self._return_to:
            self.cursor.seek(self._return_to)
            self._return_to = None
        return self.cursor

    def save(self) -> tuple[Record, Anchor | None]:
        return _record(self._settled(), self._pipeline)

    def prepare(self, saved: Record, state: tf.Tensor, options: RestoreOptions, name: str) -> Move:
        change = self._pipeline.change(saved, options, name)

        def go() -> Change | None:
            self._return_to = None
            return _go_to(self.cursor, self._pipeline.bookmark(saved, state), saved["digests"])

        return Move(go, change, self.restart, self.undo_from_here, self._pipeline.variables)

    def restart(self) -> None:
        self._return_to = None
        self.cursor.seek(Bookmark(Place()))

    def undo_from_here(self) -> Action:
        origin = self._return_to or self.cursor.bookmark(refresh=False)

        def put_back() -> None:
            self._return_to = origin

        return put_back


class _Epoch(NamedTuple):
    pipeline: Pipeline
    cursor: Cursor
    passes: list[int]  # How often each of its shuffles had been read before.
    shares_state: bool  # Whether it has random state that was made before it, and outlives it.


class DatasetPerEpoch:
    def __init__(self, make: Callable[..., tf.data.Dataset], mode: str) -> None:
        self._make, self._mode, self._takes_start = make, mode, _takes_start(make)
        self._epoch_number = self._first_epoch = 0
        self._epoch: _Epoch | None = None  # Made at its first read: there may be no such epoch.
        self._carried: Record = {}  # The state that the last epoch shares with later ones.
        self._passes: weakref.WeakKeyDictionary[tf.data.Dataset, int] = weakref.WeakKeyDictionary()

    @property
    def place(self) -> Place:
        return self._epoch.cursor.place if self._epoch else Place(self._epoch_number)

    def start_at(self, epoch: int) -> None:
        self._epoch_number = self._first_epoch = epoch

    def _make_epoch(self, number: int) -> _Epoch:
        before = compat.creation_order(tf.identity(0))
        pipeline = Pipeline(self._dataset(number, 0), self._mode)
        found = pipeline.traits
        handles = [
            *map(compat.variant, found.shuffles),
            *(v.handle for v in found.random_variables),
        ]
        shares_state = any(compat.creation_order(handle) < before for handle in handles)
        if found.inexact and warn.is_new(self, "inexact"):
            traits.warn_if_inexact(found, "This ResumableDataset")
        # With `start`, an anchor would not fit the dataset that a restore asks for.
        pipeline.is_anchored &= not self._takes_start
        passes = [self._passes.get(shuffle, 0) for shuffle in found.shuffles]
        return _Epoch(pipeline, pipeline.cursor(Place(number)), passes, shares_state)

    def _dataset(self, epoch: int, start: int) -> tf.data.Dataset:
        return self._make(epoch, start) if self._takes_start else self._make(epoch)

    def _count_pass(self, epoch: _Epoch, passes: Sequence[int]) -> None:
        shuffles = epoch.pipeline.traits.shuffles
        self._passes.update(zip(shuffles, passes, strict=False))
        for shuffle in shuffles:
            self._passes[shuffle] = self._passes.get(shuffle, 0) + 1

    def next(self) -> Element:
        if self._epoch is None:
            self._epoch = self._make_epoch(self._epoch_number)
            self._count_pass(self._epoch, self._epoch.passes)
        epoch = self._epoch
        element = epoch.cursor.next()
        if element is END:
            passes = [self._passes[shuffle] for shuffle in epoch.pipeline.traits.shuffles]
            carried = {"epoch_start": epoch.cursor.random_values(), "passes": passes}
            self._carried = carried if epoch.shares_state else {}
            self._epoch_number, self._epoch = epoch.cursor.place.epoch, None
        return element

    def save(self) -> tuple[Record, Anchor | None]:
        if self._epoch is None:
            return {"place": self.place, "digests": [], "initial": [], **self._carried}, None
        record, anchor = _record(self._epoch.cursor, self._epoch.pipeline)
        return {**record, "passes": self._epoch.passes}, anchor

    def prepare(self, saved: Record, state: tf.Tensor, options: RestoreOptions, name: str) -> Move:
        number, position = saved["place"]
        if position == 0 and not saved.get("pipeline"):
            return self._prepare_between_epochs(number, saved)
        epoch = self._make_epoch(number)
        known_change = epoch.pipeline.change(saved, options, name)
        bookmark = epoch.pipeline.bookmark(saved, state)
        is_usable = bookmark.anchor and bookmark.anchor.place.epoch == number
        anchor = bookmark.anchor if is_usable and not self._takes_start else None
        passes = saved.get("passes") or epoch.passes
        # A few elements earlier than needed, so that their digests prove the position.
        start = max(0, position - cursor_lib.DIGESTED) if self._takes_start else 0

        def go() -> Change | None:
            cursor = epoch.cursor
            if start:
                dataset = self._dataset(number, start)
                dataset = dataset if epoch.pipeline.is_distributed else _without_warm_start(dataset)
                cursor = Cursor(
                    dataset, epoch.pipeline.traits, anchored=False, only=Place(number, start)
                )
            if anchor is None:
                self._wind(epoch, passes)
            self._count_pass(epoch, passes)
            self._epoch_number, self._epoch = number, epoch._replace(cursor=cursor, passes=passes)
            here = bookmark._replace(anchor=anchor, initial=bookmark.epoch_start or ())
            change = _go_to(cursor, here, saved["digests"])
            if cursor.place.epoch > number:  # The epoch has become too short.
                self._epoch_number, self._epoch = number + 1, None
            return change

        return Move(go, known_change, self.restart, self.undo_from_here, epoch.pipeline.variables)

    def _prepare_between_epochs(self, number: int, saved: Record) -> Move:
        carried = {
            key: saved[key] for key in ("epoch_start", "passes") if saved.get(key) is not None
        }
        # The epoch before is made, and not read, to reach the state that it shared with the next.
        last = self._make_epoch(number - 1) if carried and number else None

        def go() -> None:
            if last:
                self._wind(last, carried.get("passes", ()))
                last.cursor.set_random_values(carried.get("epoch_start", ()))
            self._epoch_number, self._epoch, self._carried = number, None, carried

        reads = last.pipeline.variables if last else ()
        return Move(go, None, self.restart, self.undo_from_here, reads)

    def _wind(self, epoch: _Epoch, passes: Sequence[int]) -> None:
        """Moves on the shuffles that `make` does not build anew, to where they had been."""
        for shuffle, wanted in zip(epoch.pipeline.traits.shuffles, passes, strict=False):
            missing = wanted - self._passes.get(shuffle, 0)
            if missing < 0:
                raise cursor_lib.cannot_rewind()
            traits.advance([shuffle] * missing)
            self._passes[shuffle] = wanted

    def restart(self) -> None:
        self._epoch_number, self._epoch, self._carried = self._first_epoch, None, {}

    def undo_from_here(self) -> Action:
        before = self._epoch_number, self._epoch, self._carried

        def put_back() -> None:
            self._epoch_number, self._epoch, self._carried = before

        return put_back


Reader = OneDataset | DatasetPerEpoch


def _takes_start(make: Callable[..., tf.data.Dataset]) -> bool:
    """A second argument with a default, as in `lambda epoch, size=32`, is not `start`."""
    signature = inspect.signature(make)
    kinds = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
    second = [p for p in signature.parameters.values() if p.kind in kinds][1:2]
    takes_start = any(p.name == "start" or p.default is p.empty for p in second)
    try:
        signature.bind(*[0] * (1 + takes_start))
    except TypeError:
        raise TypeError(
            "ResumableDataset takes a dataset, or a function of (epoch) or of (epoch, start). "
            f"This function takes {signature}."
        ) from None
    return takes_start


def _record(cursor: Cursor, pipeline: Pipeline) -> tuple[Record, Anchor | None]:
    place, anchor, initial, epoch_start = cursor.bookmark(refresh=True)
    record = {
        "place": place,
        "anchor": anchor and anchor.place,
        "digests": cursor.digests(),
        "initial": initial,
        "epoch_start": epoch_start,
        "pipeline": pipeline.description,
    }
    return record, anchor


def _go_to(cursor: Cursor, bookmark: Bookmark, digests: Sequence[str]) -> Change | None:
    """Moves the cursor. Returns a change if the elements on the way are not the saved ones."""
    target, before = bookmark.place, random_state.states_of(generators.GLOBAL)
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
    if cursor.place != target:
        reason = f"epoch {target.epoch} had {target.position:,} elements or more, has fewer"
    elif any(a != b for a, b in zip(digests[::-1], cursor.digests()[::-1], strict=False)):
        reason = (
            f"the replayed elements before position {target.position:,} of epoch "
            f"{target.epoch} differ from the digest of those that were read"
        )
    else:
        return None
    return Change([reason, *cursor.traits.inexact], can_ignore=True)


def _without_warm_start(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """So that an iterator reads nothing before it is asked to."""
    if traits.copies_to_device(dataset):  # That has to stay the last stage.
        return dataset
    options = tf.data.Options()
    options.experimental_warm_start = False
    return dataset.with_options(options)
