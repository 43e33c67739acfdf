"""Reads a dataset epoch after epoch, and can be sent to any position in it."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator, Mapping

import tensorflow as tf
from absl import logging

from tf_ckpt_ext._src import errors
from tf_ckpt_ext._src.data import advice, opener
from tf_ckpt_ext._src.data.cursor import DIGESTED, END, Cursor, Element, IteratorState, Place
from tf_ckpt_ext._src.data.epochs import Epochs
from tf_ckpt_ext._src.data.inspection import description, traits
from tf_ckpt_ext._src.data.opener import Opener
from tf_ckpt_ext._src.data.position import Position, VariableRows
from tf_ckpt_ext._src.data.rewriting import seeds as seeds_lib
from tf_ckpt_ext._src.data.rewriting.entry import PassCounter
from tf_ckpt_ext._src.data.source import Source
from tf_ckpt_ext._src.runtime import cluster, warn
from tf_ckpt_ext._src.runtime.interrupts import Action
from tf_ckpt_ext._src.values import generators, random_state

_PROGRESS_SECONDS = 10.0
_UNFIT_STATE = (tf.errors.NotFoundError, tf.errors.InvalidArgumentError, tf.errors.InternalError)


@dataclasses.dataclass
class _OpenEpoch:
    source: Source
    cursor: Cursor
    variables: VariableRows  # As they were at its start.
    counters: Mapping[str, PassCounter] | None = None  # None unless it can be opened in its middle.


class Reader:
    def __init__(
        self, dataset: tf.data.Dataset | Callable[..., tf.data.Dataset], mode: str
    ) -> None:
        self.epochs = Epochs(dataset)
        # Whether each worker takes its part of the same batches, if they are not distributed.
        self.takes_one_stream = False
        self.restarts = 0  # Because the pipeline had changed.
        self.seeks = 0
        self.wants_state = mode == "state"
        self._first_epoch = 0
        self._next_epoch = 0  # While none is open.
        self._open: _OpenEpoch | None = None
        self._opener: Opener | None = None
        self._last_state: IteratorState | None = None
        self._last_elements: list[Element] = []  # Of the epoch before, if a restore reads that too.
        self._pending: Position | None = None  # Where a restore that has failed must return to.
        self._given: tf.data.Dataset | None = None  # Once its live shuffles have been opened.
        kind = "a function"
        if not self.epochs.is_function:
            source = self._checked_source(0)
            kind = description.chain_of(source.traits.description.get("stages", ()))
        self.own_seeds = seeds_lib.draw(kind)
        self._seeds: seeds_lib.Seeds | None = self.own_seeds

    @property
    def place(self) -> Place:
        if self._pending:
            return self._pending.place
        if self._open:
            return self._open.cursor.place
        return Place(self._next_epoch)

    @property
    def recent(self) -> list[Element]:
        """The last elements before `place` that a restore reads again."""
        current = self._open.cursor.recent if self._open else []
        return [*self._last_elements, *current][-DIGESTED:]

    @property
    def source(self) -> Source:
        return self.epochs.source(self.place.epoch)

    def start_at(self, epoch: int) -> None:
        """Makes a function's first epoch another than 0."""
        if self.epochs.is_function:
            self._first_epoch = epoch
            self._next_epoch = epoch

    def next(self) -> Element:
        """Returns the next element, or END once for each epoch."""
        self._settle()
        if self._open is None:
            self._open_epoch(self._next_epoch, Position(self.place, self._seeds))
        assert self._open is not None
        element = self._open.cursor.next()
        if element is END:
            self._end_epoch()
        return element

    def look_ahead(self, count: int) -> None:
        """Fetches the next elements early, where no save or restore could tell."""
        current = self._open
        if current is None or self._pending:
            return
        if _is_stateless(current.source) and not self._stores_state(current.source):
            current.cursor.look_ahead(count)

    def end_epoch_if_read(self) -> None:
        """Goes on to the next epoch, if this one is known to have no element left."""
        current = self._open
        if current is None or self._pending:
            return
        if current.source.is_distributed and cluster.workers() > 1:
            return  # Looking ahead would take all the workers.
        length = int(current.source.cardinality())
        if length == tf.data.UNKNOWN_CARDINALITY:
            if self._stores_state(current.source):
                self._take_state(current)  # There is none to be had once it has looked ahead.
        elif length != current.cursor.place.position:
            return
        if current.cursor.is_at_end():
            self._end_epoch()

    def _end_epoch(self) -> None:
        """Safe to repeat after Ctrl-C."""
        assert self._open is not None
        source = self._open.source
        cursor = self._open.cursor
        if _is_stateless(source) and not source.traits.cache_files:
            cursor.close_in_background()
        cursor.close()
        self._last_elements = self.recent if self._needs_earlier_epochs() else []
        if self._seeds is None and source.traits.random_stages:
            self._seeds = self.own_seeds  # Only its stored state gave that epoch its order.
        if self._seeds is not None:
            self._last_state = None
            if source.has_new_shuffles:  # The next epoch's loaders have seeds of their own.
                self._seeds = self._seeds._replace(loaders=())
        self._next_epoch = cursor.place.epoch + 1
        self._open = None

    def _checked_source(self, epoch: int) -> Source:
        source = self.epochs.source(epoch)
        if self.wants_state and not source.can_store_state:
            raise errors.CheckpointError(
                "TensorFlow cannot serialize this pipeline: it has Python code, a file cache, a "
                "snapshot or a copy to a device, writes to variables or tables, or is distributed. "
                "Leave out mode."
            )._with_tf_types(ValueError, tf.errors.FailedPreconditionError)
        if message := advice.for_source(source, self.epochs.is_function, self.wants_state):
            warn.once(self, "%s", message)
        return source

    def _open_epoch(self, epoch: int, target: Position) -> None:
        """Opens an epoch as near to `target` as it can be, with a few elements left to check."""
        source = self._checked_source(epoch)
        variables = self.epochs.variable_rows(epoch, self._writes_generators())
        start = 0 if target.state else max(0, target.place.position - DIGESTED)
        counters = None
        is_unchanged = source.plan is None or not source.plan.changed or self._seeds is None
        if self.epochs.takes_start and start and is_unchanged:
            dataset = opener.without_warm_start(self.epochs.make(epoch, start).dataset)
        elif self._is_as_given(source):
            start = 0
            dataset = self._as_given(source)
        else:
            rewritten = self._opener_for(source, epoch)
            if start and rewritten.can_open_with(target.pass_starts):
                dataset, counters = rewritten.open(epoch, start, target.pass_starts)
            else:
                start = 0
                dataset, counters = rewritten.open(epoch)
        cursor = Cursor(dataset, Place(epoch, start), source.traits.cache_files)
        self._open = _OpenEpoch(source, cursor, variables, counters)
        if source.traits.has_side_effects:
            self._look_for_python_draws(cursor)

    def _look_for_python_draws(self, cursor: Cursor) -> None:
        """Fetches the first element, during which this thread draws nothing."""
        before = random_state.states_of(generators.GLOBAL)
        cursor.is_at_end()
        if random_state.states_of(generators.GLOBAL) != before:
            warn.once(self, advice.GLOBAL_GENERATOR)

    def _is_as_given(self, source: Source) -> bool:
        return self._seeds is None or source.plan is None

    def _writes_generators(self) -> bool:
        return self._seeds is None or self.epochs.has_one_without_plan

    def _opener_for(self, source: Source, epoch: int) -> Opener:
        assert self._seeds is not None
        self._seeds = self._seeds.extended_by(source.live_seeds())
        rank = 0 if self.takes_one_stream and not source.is_distributed else cluster.rank()
        known = self._opener
        if known is None or (known.source, known.seeds, known.rank) != (source, self._seeds, rank):
            has_writes = bool(self.epochs.variable_rows(epoch, with_generators=False))
            needs_all = has_writes or source.traits.has_side_effects or self._stores_state(source)
            known = Opener(source, self._seeds, rank, can_skip=not needs_all)
            self._opener = known
        return known

    def _as_given(self, source: Source) -> tf.data.Dataset:
        """Each opening moves its shuffles on, so going back takes a copy."""
        if self.epochs.is_function or not source.traits.reshuffles:
            return opener.without_warm_start(source.dataset)
        if self._given is None:
            self._given = opener.without_warm_start(source.dataset)
        return self._given

    def _rewind_shuffles(self) -> None:
        if self._given is None:
            return
        source = self.epochs.source(0)
        local = source.wrapping.local
        copy = None if local is None else traits.rewound(local)
        if copy is None:
            raise errors.CheckpointError(
                "This ResumableDataset has been read from, and its shuffles cannot be wound back. "
                "Build the dataset again, and restore into that."
            )
        self._given = source.wrapping.wrap(copy)

    def _stores_state(self, source: Source) -> bool:
        """A run that has no seeds and came back by a state needs the next one too."""
        is_needed = self.wants_state or (self._seeds is None and self._last_state is not None)
        return is_needed and source.can_resume_from_state and not self.epochs.takes_start

    def _take_state(self, current: _OpenEpoch) -> None:
        """Keeps the last state instead, if TensorFlow has dropped a part of this one."""
        if self._last_state and self._last_state.place == current.cursor.place:
            return
        try:
            state = current.cursor.state()
        except tf.errors.OpError as error:
            return warn.once(Reader, "A restore will replay the data: %s", error)
        if state is None:
            return
        pipeline_traits = current.source.traits
        data = state.data.numpy()
        needs_shuffles = self._is_as_given(current.source) and pipeline_traits.reshuffles
        if needs_shuffles and not pipeline_traits.dropped_state.has_all_shuffles(data):
            return
        if not pipeline_traits.dropped_state.would_hang(lambda: data):
            self._last_state = state

    def _needs_earlier_epochs(self) -> bool:
        if self.epochs.is_function:
            return self._seeds is None
        source = self.epochs.source(0)
        moves_shuffles = self._is_as_given(source) and source.traits.reshuffles
        return moves_shuffles or source.traits.has_side_effects

    def position(self, *, for_save: bool) -> Position:
        """Returns where it is. Only a save takes the time to serialize the iterator."""
        if self._pending and not for_save:
            return self._pending
        self._settle()
        current = self._open
        is_first_save = for_save and self.place.epoch == self._first_epoch
        may_make_epoch = is_first_save or not self.epochs.is_function
        if self._seeds is not None and may_make_epoch:  # So a save before any read has them all.
            self._seeds = self._seeds.extended_by(self.source.live_seeds())
        here = Position(self.place, self._seeds)
        if current is None:
            variables = self.epochs.variable_rows(None, self._writes_generators())
            return here._replace(variables=variables, state=self._last_state)
        if for_save and self._stores_state(current.source):
            self._take_state(current)
        here = here._replace(variables=current.variables, state=self._last_state)
        if current.counters is None or self._opener is None:
            return here
        start = max(0, here.place.position - DIGESTED)
        return here._replace(pass_starts=self._opener.passes_at(current.counters, start))

    def undo_from_here(self) -> Action:
        """Returns the way back, which is taken only if the data is read or saved again."""
        origin = self.position(for_save=False)

        def put_back() -> None:
            self._pending = origin

        return put_back

    def _settle(self) -> None:
        if self._pending:
            self.seek(self._pending)

    def restart(self, target: Position | None = None) -> None:
        """Starts changed data afresh, at `target` or at the first epoch."""
        self.restarts += 1
        self.seek(target or Position(Place(self._first_epoch), self.own_seeds))

    def seek(self, target: Position) -> None:
        """Goes to a position, or as far towards it as the data reaches."""
        self._start_over(target)
        with _reporting_progress(target.place):
            if not (target.state and self._load_state(target)):
                self._go_to_epoch(target)
            while self.place < target.place:
                self.next()

    def _rest_of_epoch(self) -> Iterator[Element]:
        while (element := self.next()) is not END:
            yield element

    def _start_over(self, target: Position) -> None:
        self.seeks += 1
        if self._open:
            self._open.cursor.close()
        self._open = None
        self._pending = None
        self._last_state = None
        self._last_elements = []
        self._seeds = target.seeds
        self._next_epoch = target.place.epoch

    def _load_state(self, target: Position) -> bool:
        assert target.state is not None
        self.epochs.assign_variables(target.variables)
        self._open_epoch(target.state.place.epoch, target)
        assert self._open is not None
        try:
            self._open.cursor.restore(target.state)
        except _UNFIT_STATE as error:
            # Tuning, such as num_parallel_calls, changes the state's layout and not the stream.
            logging.warning(
                "Replaying the data, as its saved state does not fit: %s", error.message
            )
            self._start_over(target)
            return False
        self._last_state = target.state
        return True

    def _go_to_epoch(self, target: Position) -> None:
        """Opens the target's epoch, after reading the earlier ones if they leave state behind."""
        self.epochs.reset_variables(self._writes_generators())
        self.epochs.assign_variables(target.first_variables)
        if self._needs_earlier_epochs():
            self._rewind_shuffles()
            self._next_epoch = min(self._first_epoch, target.place.epoch)
            while self.place.epoch < target.place.epoch:
                self.next()
        elif target.checks_last_epoch:
            self._next_epoch -= 1
            self._last_elements = list(collections.deque(self._rest_of_epoch(), DIGESTED))
        if target.variables:  # The earlier epochs may have had other values.
            self.epochs.assign_variables(target.variables)
            self._last_elements = []
        if target.place.position:
            self._open_epoch(target.place.epoch, target._replace(state=None))


@contextlib.contextmanager
def _reporting_progress(target: Place) -> Iterator[None]:
    """From a thread, since TensorFlow skips elements without returning to Python."""
    is_done = threading.Event()

    def report() -> None:
        while not is_done.wait(_PROGRESS_SECONDS):
            logging.warning(
                "Replaying the data, up to element %d of epoch %d.", target.position, target.epoch
            )

    threading.Thread(target=report, daemon=True).start()
    try:
        yield
    finally:
        is_done.set()


def _is_stateless(source: Source) -> bool:
    """Returns whether nothing can tell when a pipeline's work is done."""
    return not (source.traits.has_side_effects or source.bindings.variables)
