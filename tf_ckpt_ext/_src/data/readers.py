"""What a ResumableDataset reads through: one dataset for all epochs, or one for each."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf
from absl import logging

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.data import cursor as cursor_lib
from tf_ckpt_ext._src.data import shared_state, traits
from tf_ckpt_ext._src.data.cursor import END, Anchor, Bookmark, Cursor, Element, Place
from tf_ckpt_ext._src.data.pipeline import Pipeline, go_to, without_warm_start
from tf_ckpt_ext._src.runtime import warn
from tf_ckpt_ext._src.state.options import RestoreOptions
from tf_ckpt_ext._src.state.positions import Action, Move
from tf_ckpt_ext._src.storage.records import Record


class OneDataset:
    def __init__(self, dataset: tf.data.Dataset, mode: str) -> None:
        self._pipeline = Pipeline(dataset, mode)
        self.cursor = self._pipeline.cursor()
        self._return_to: Bookmark | None = None  # Set when a restore has failed.
        self.restarts = 0  # Because the pipeline had changed.
        self._warn()

    def _warn(self) -> None:
        pipeline = self._pipeline
        if pipeline.traits.inexact:
            traits.warn_if_inexact(pipeline.traits, "This ResumableDataset")
        elif not pipeline.is_anchored and (pipeline.traits.needs_history or pipeline.is_endless):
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
        return self._pipeline.record(self._settled())

    def prepare(self, saved: Record, state: tf.Tensor, options: RestoreOptions, name: str) -> Move:
        def seek(saved: Record) -> Cursor:
            self._return_to = None
            return go_to(self.cursor, self._pipeline.bookmark(saved, state))

        def restart_epoch() -> None:
            was = self._pipeline.bookmark(saved, state)
            epoch = 0 if self._pipeline.is_endless else was.place.epoch
            self._start_from(was._replace(place=Place(epoch), anchor=None))

        move, variables = self._pipeline.move(saved, options, name, seek), self._pipeline.variables
        return Move(
            move.seek, move.change, self.restart, self.undo_from_here, variables, restart_epoch
        )

    def restart(self) -> None:
        self._start_from(Bookmark(Place()))

    def _start_from(self, bookmark: Bookmark) -> None:
        self._return_to = None
        self.restarts += 1
        self.cursor.seek(bookmark)

    @property
    def shuffles(self) -> list[tf.data.Dataset]:
        return self._pipeline.traits.shuffles

    def undo_of_draws(self) -> Action:
        """Returns a function that gives the pipeline's random variables their first values."""
        values = [(v, v.numpy()) for v in self._pipeline.traits.random_variables]
        return lambda: [variable.assign(value) for variable, value in values]

    def undo_from_here(self) -> Action:
        origin = self._return_to or self.cursor.bookmark(refresh=False)

        def put_back() -> None:
            self._return_to = origin

        return put_back


class _Epoch(NamedTuple):
    pipeline: Pipeline
    cursor: Cursor
    passes: list[int]  # How often each of its shuffles had been read before.


class DatasetPerEpoch:
    def __init__(self, make: Callable[..., tf.data.Dataset], mode: str) -> None:
        self._make, self._mode, self._takes_start = make, mode, _takes_start(make)
        self._epoch_number = self._first_epoch = 0
        self._epoch: _Epoch | None = None  # Made at its first read: there may be no such epoch.
        self._shared = shared_state.SharedState()
        self._lacks_shared_state = False  # After a restore of release 0.2's, which saved a part.
        self.restarts = 0  # Because the pipeline had changed.

    @property
    def place(self) -> Place:
        return self._epoch.cursor.place if self._epoch else Place(self._epoch_number)

    def start_at(self, epoch: int) -> None:
        self._epoch_number = self._first_epoch = epoch

    def _make_epoch(self, number: int) -> _Epoch:
        made_from = compat.creation_order(tf.identity(0))
        pipeline = Pipeline(self._dataset(number, 0), self._mode)
        found, reasons = pipeline.traits, list(pipeline.traits.inexact)
        if self._shared.note(number, found, made_from) and self._lacks_shared_state:
            reasons.append("release 0.2 saved only the shuffles and generators of its last epoch")
        if not pipeline.is_distributed and shared_state.has_uncountable_shuffle(
            pipeline.dataset, found, made_from
        ):
            reasons.append(
                "its epochs share a shuffle that is repeated, cached or opened by a function: "
                "shuffle inside the function of the epoch, with a seed from the epoch"
            )
        if reasons:
            warn.once(self, "This ResumableDataset cannot resume exactly. %s.", ". ".join(reasons))
        # With `start`, an anchor would not fit the dataset that a restore asks for.
        pipeline.is_anchored &= not self._takes_start
        return _Epoch(pipeline, pipeline.cursor(Place(number)), self._shared.passes(found.shuffles))

    def _dataset(self, epoch: int, start: int) -> tf.data.Dataset:
        return self._make(epoch, start) if self._takes_start else self._make(epoch)

    def _enter(self, epoch: _Epoch) -> _Epoch:
        self._shared.begin_pass(epoch.pipeline.traits.shuffles)
        self._epoch = epoch
        return epoch

    def next(self) -> Element:
        epoch = self._epoch or self._enter(self._make_epoch(self._epoch_number))
        element = epoch.cursor.next()
        if element is END:
            self._epoch_number, self._epoch = epoch.cursor.place.epoch, None
        return element

    def save(self) -> tuple[Record, Anchor | None]:
        record: Record = {"place": self.place, "digests": [], "initial": []}
        anchor = None
        if self._epoch:
            record, anchor = self._epoch.pipeline.record(self._epoch.cursor)
            record["passes"] = self._epoch.passes
        shared = self._shared.record(self._epoch.pipeline.traits.shuffles if self._epoch else ())
        # Release 0.2 would pass over this field, and go on with other orders.
        return {**record, "shared": shared, "version": 2 if any(shared.values()) else 1}, anchor

    def prepare(self, saved: Record, state: tf.Tensor, options: RestoreOptions, name: str) -> Move:
        number, position = saved["place"]
        is_between_epochs = position == 0 and not saved.get("pipeline")
        self._lacks_shared_state = False
        epoch_for = functools.cache(self._make_epoch)  # These are made, and not read.
        shared = saved.get("shared") or _shared_as_in_0_2(saved, is_between_epochs)
        counters = self._shared.find(shared, lambda earlier: epoch_for(earlier).pipeline.traits)

        def seek_between_epochs() -> None:
            self._epoch_number, self._epoch = number, None
            self._shared.go_to(counters)
            self._lacks_shared_state = not saved.get("shared") and number > 1

        if is_between_epochs:
            return Move(seek_between_epochs, None, self.restart, self.undo_from_here)
        epoch = epoch_for(number)
        pipeline, passes = epoch.pipeline, saved.get("passes") or epoch.passes
        counters.passes.update(zip(pipeline.traits.shuffles, passes, strict=False))
        bookmark = pipeline.bookmark(saved, state)
        is_usable = bookmark.anchor and bookmark.anchor.place.epoch == number
        anchor = bookmark.anchor if is_usable and not self._takes_start else None
        # A few elements earlier than needed, so that their digests prove the position.
        start = max(0, position - cursor_lib.DIGESTED) if self._takes_start else 0

        def seek(saved: Record) -> Cursor:
            seek_between_epochs()
            cursor, bookmark = epoch.cursor, pipeline.bookmark(saved, state)
            if start:
                dataset = self._dataset(number, start)
                dataset = dataset if pipeline.is_distributed else without_warm_start(dataset)
                cursor = Cursor(dataset, pipeline.traits, anchored=False, only=Place(number, start))
            self._enter(epoch._replace(cursor=cursor, passes=passes))
            here = bookmark._replace(anchor=anchor, initial=bookmark.epoch_start or ())
            go_to(cursor, here)
            if cursor.place.epoch > number:  # The epoch has become too short.
                self._epoch_number, self._epoch = number + 1, None
            return cursor

        def restart_epoch() -> None:
            seek_between_epochs()
            self.restarts += 1

        move, variables = pipeline.move(saved, options, name, seek), pipeline.variables
        return Move(
            move.seek, move.change, self.restart, self.undo_from_here, variables, restart_epoch
        )

    @property
    def shuffles(self) -> list[tf.data.Dataset]:
        return self._shared.opened

    def undo_of_draws(self) -> Action:
        """Returns a function that gives the pipeline's random variables their first values."""
        return lambda: self._shared.go_to(shared_state.Counters({}, {}))

    def restart(self) -> None:
        self.restarts += 1
        self._epoch_number, self._epoch = self._first_epoch, None
        self._shared.go_to(shared_state.Counters({}, {}))

    def undo_from_here(self) -> Action:
        number, epoch, counters = self._epoch_number, self._epoch, self._shared.counters()

        def put_back() -> None:
            self._epoch_number, self._epoch = number, epoch
            self._shared.go_to(counters)

        return put_back


def _shared_as_in_0_2(saved: Record, is_between_epochs: bool) -> Record:
    """Between two epochs, it stored the state that the first had left."""
    last = saved["place"][0] - 1

    def rows(field: str) -> list[list[object]]:
        values = saved.get(field) if is_between_epochs and last >= 0 else None
        return [[last, place, value] for place, value in enumerate(values or ())]

    return {"shuffles": rows("passes"), "variables": rows("epoch_start")}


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
