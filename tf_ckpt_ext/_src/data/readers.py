"""What a ResumableDataset reads through: one dataset for all epochs, or one for each."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf
from absl import logging

from tf_ckpt_ext._src import compat, errors
from tf_ckpt_ext._src.data import cursor as cursor_lib
from tf_ckpt_ext._src.data import description, global_batches, shared_state, traits
from tf_ckpt_ext._src.data.cursor import END, Anchor, Bookmark, Cursor, Element, Place
from tf_ckpt_ext._src.runtime import cluster, digests, warn
from tf_ckpt_ext._src.state import generators, random_state
from tf_ckpt_ext._src.state.options import RestoreOptions
from tf_ckpt_ext._src.state.positions import Action, Change, Move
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
        self.dataset = dataset if self.is_distributed else _without_warm_start(dataset)

    def cursor(self, only: Place | None = None) -> Cursor:
        return Cursor(self.dataset, self.traits, anchored=self.is_anchored, only=only)

    def move(
        self, saved: Record, options: RestoreOptions, name: str, go: Callable[[Record], Cursor]
    ) -> Move:
        """Checks all that leads to a saved place, to which `go` moves a cursor."""
        was = saved.get("pipeline") or {}
        if not self.is_distributed:
            change = description.compare(was, self.description, self.traits.files, options, name)
            return Move(lambda: _misplaced(go(saved), saved), change)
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

        def go_together() -> Change | None:
            change = global_batches.agreed(compare)
            if change and not (change.can_ignore and options.on_pipeline_change == "ignore"):
                return change
            cursor = go(saved)
            if layout and (other := global_batches.compare(rows or [], cursor.recent, layout[0])):
                return other
            return global_batches.agreed(lambda: _misplaced(cursor, saved))

        return Move(go_together)

    @property
    def is_endless(self) -> bool:
        endless = tf.data.INFINITE_CARDINALITY
        return not self.is_distributed and self.dataset.cardinality() == endless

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
        return _record(self._settled(), self._pipeline)

    def prepare(self, saved: Record, state: tf.Tensor, options: RestoreOptions, name: str) -> Move:
        def go(saved: Record) -> Cursor:
            self._return_to = None
            return _go_to(self.cursor, self._pipeline.bookmark(saved, state))

        def restart_epoch() -> None:
            was = self._pipeline.bookmark(saved, state)
            epoch = 0 if self._pipeline.is_endless else was.place.epoch
            self._start_from(was._replace(place=Place(epoch), anchor=None))

        move, variables = self._pipeline.move(saved, options, name, go), self._pipeline.variables
        return Move(
            move.go, move.change, self.restart, self.undo_from_here, variables, restart_epoch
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
            record, anchor = _record(self._epoch.cursor, self._epoch.pipeline)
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
        snapshot = self._shared.find(shared, lambda earlier: epoch_for(earlier).pipeline.traits)

        def go_between_epochs() -> None:
            self._epoch_number, self._epoch = number, None
            self._shared.go_to(snapshot)
            self._lacks_shared_state = not saved.get("shared") and number > 1

        if is_between_epochs:
            return Move(go_between_epochs, None, self.restart, self.undo_from_here)
        epoch = epoch_for(number)
        pipeline, passes = epoch.pipeline, saved.get("passes") or epoch.passes
        snapshot.passes.update(zip(pipeline.traits.shuffles, passes, strict=False))
        bookmark = pipeline.bookmark(saved, state)
        is_usable = bookmark.anchor and bookmark.anchor.place.epoch == number
        anchor = bookmark.anchor if is_usable and not self._takes_start else None
        # A few elements earlier than needed, so that their digests prove the position.
        start = max(0, position - cursor_lib.DIGESTED) if self._takes_start else 0

        def go(saved: Record) -> Cursor:
            go_between_epochs()
            cursor, bookmark = epoch.cursor, pipeline.bookmark(saved, state)
            if start:
                dataset = self._dataset(number, start)
                dataset = dataset if pipeline.is_distributed else _without_warm_start(dataset)
                cursor = Cursor(dataset, pipeline.traits, anchored=False, only=Place(number, start))
            self._enter(epoch._replace(cursor=cursor, passes=passes))
            here = bookmark._replace(anchor=anchor, initial=bookmark.epoch_start or ())
            _go_to(cursor, here)
            if cursor.place.epoch > number:  # The epoch has become too short.
                self._epoch_number, self._epoch = number + 1, None
            return cursor

        def restart_epoch() -> None:
            go_between_epochs()
            self.restarts += 1

        move, variables = pipeline.move(saved, options, name, go), pipeline.variables
        return Move(
            move.go, move.change, self.restart, self.undo_from_here, variables, restart_epoch
        )

    @property
    def shuffles(self) -> list[tf.data.Dataset]:
        return self._shared.opened

    def undo_of_draws(self) -> Action:
        """Returns a function that gives the pipeline's random variables their first values."""
        return lambda: self._shared.go_to(shared_state.Snapshot({}, {}))

    def restart(self) -> None:
        self.restarts += 1
        self._epoch_number, self._epoch = self._first_epoch, None
        self._shared.go_to(shared_state.Snapshot({}, {}))

    def undo_from_here(self) -> Action:
        number, epoch, snapshot = self._epoch_number, self._epoch, self._shared.snapshot()

        def put_back() -> None:
            self._epoch_number, self._epoch = number, epoch
            self._shared.go_to(snapshot)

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


def _record(cursor: Cursor, pipeline: Pipeline) -> tuple[Record, Anchor | None]:
    place, anchor, initial, epoch_start = cursor.bookmark(refresh=True)
    record = {
        "place": place,
        "anchor": anchor and anchor.place,
        "digests": list(map(digests.of_tensors, cursor.recent)),
        "initial": initial,
        "epoch_start": epoch_start,
        "pipeline": pipeline.description,
        "version": 1,
    }
    if pipeline.is_distributed:
        record["rows"] = list(map(global_batches.sum_of_rows, cursor.recent))
    return record, anchor


def _go_to(cursor: Cursor, bookmark: Bookmark) -> Cursor:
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


def _without_warm_start(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """So that an iterator reads nothing before it is asked to."""
    if traits.copies_to_device(dataset):  # That has to stay the last stage.
        return dataset
    options = tf.data.Options()
    options.experimental_warm_start = False
    return dataset.with_options(options)
