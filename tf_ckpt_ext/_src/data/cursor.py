"""Reads a dataset epoch after epoch, and can be sent to any place in it."""

from __future__ import annotations

import functools
import operator
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import tensorflow as tf
from absl import logging

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.data import graphs, iterator_ops, shuffles
from tf_ckpt_ext._src.data import traits as traits_lib
from tf_ckpt_ext._src.data.cache_locks import CacheLocks
from tf_ckpt_ext._src.runtime import interrupts, warn
from tf_ckpt_ext._src.storage import records

END = object()
DIGESTED = 3  # The last elements are kept by reference, and digested only at a save.
_PROGRESS_SECONDS = 10.0

Element = Any  # A nest of tensors.
Values = Sequence[Any]  # Those of a pipeline's random variables, as nested lists.


class Place(NamedTuple):
    epoch: int = 0
    position: int = 0


_START = Place()
_NOWHERE = Place(sys.maxsize)  # Past every target, so the next seek starts over.


class Anchor(NamedTuple):
    """A place, and an iterator state from there that is whole."""

    place: Place
    state: tf.Tensor


class Bookmark(NamedTuple):
    """A place, and all that it takes to return there."""

    place: Place
    anchor: Anchor | None = None
    initial: Values = ()  # The random variables before the first epoch,
    epoch_start: Values | None = None  # and before this one. Release 0.1 did not store these.


class Cursor:
    def __init__(
        self,
        dataset: tf.data.Dataset,
        traits: traits_lib.Traits,
        *,
        anchored: bool,
        only: Place | None = None,
    ) -> None:
        """With `only`, the dataset is just one epoch of the run, from that place on."""
        self.traits = traits
        self.place = self._first = only or _START
        self._source = self._dataset = dataset
        self._anchored, self._is_one_epoch = anchored, only is not None
        self._iterator: Iterator[Element] | None = None
        self._call: tuple[object, ...] | None = None  # Of the op that reads from that iterator.
        self._is_local = isinstance(dataset, tf.data.Dataset)
        self._pack = _packer(dataset.element_spec) if self._is_local else lambda element: element
        self._cache_locks = CacheLocks(traits.cache_files)
        self._untouched = True
        self._fetched: list[Element] = []  # Read from the iterator, and not yet given out.
        self.recent: list[Element] = []  # The last that were given out, oldest first.
        self.last_anchor: Anchor | None = None
        self._initial = self._epoch_start = self.random_values()

    def random_values(self) -> Values:
        return [variable.numpy().tolist() for variable in self.traits.random_variables]

    def set_random_values(self, values: Values) -> None:
        if len(values) == len(self.traits.random_variables):
            for variable, value in zip(self.traits.random_variables, values, strict=True):
                with records.interpreting("The saved state of a pipeline's random variables"):
                    variable.assign(value)

    def next(self) -> Element:
        """The next element, or END once for each epoch.

        Ctrl-C would strike just after TensorFlow has given up an element, and lose it. So the
        element is put in `_fetched` where no signal handler can run, and stays until it is counted.
        """
        if not self._fetched:
            self._fetch()
        element = self._fetched[0]
        if element is END:
            interrupts.finish_once(self._end_epoch)
            return END
        element = self._pack(element)
        self._cache_locks.claim()
        place = Place(self.place.epoch, self.place.position + 1)
        self.place, self._fetched, self.recent = place, [], [*self.recent, element][-DIGESTED:]
        return element

    def _fetch(self) -> None:
        iterator = self._iterator or interrupts.finish_once(self._open)
        if not self._is_local:  # A distributed iterator is Python code.
            return interrupts.finish_once(lambda: self._fetched.append(next(iterator, END)))
        self._call = self._call or compat.next_call(iterator)
        try:
            compat.append_next_tensors(self._call, self._fetched)
        except tf.errors.OutOfRangeError:
            self._fetched.append(END)

    def _end_epoch(self) -> None:
        self.place = Place(self.place.epoch + 1)
        self._close()
        if not self.traits.reshuffles:
            self.last_anchor = None  # Every epoch starts alike.
        elif self._anchored and not self._is_one_epoch:
            self._open()  # Now, so that it makes no difference whether a save comes first.

    def _open(self) -> Iterator[Element]:
        self._untouched, self._epoch_start = False, self.random_values()
        self._cache_locks.before_opening()
        self._iterator = iter(self._dataset)
        if self._anchored and self.traits.reshuffles:
            self._drop_anchor()
        return self._iterator

    def _close(self) -> None:
        """The iterator's threads stop, and so no longer draw from the random variables."""
        self._iterator = self._call = None
        self._fetched.clear()
        self._cache_locks.release()

    def _drop_anchor(self) -> None:
        try:
            state = tf.io.serialize_tensor(iterator_ops.state(self._iterator, graphs.Policy.IGNORE))
        except tf.errors.OpError as error:
            warn.once(Cursor, "A restore will replay the data: %s", error)
            return
        if self.traits.is_whole(state, fresh=self.place.position == 0):
            self.last_anchor = Anchor(self.place, state)

    def bookmark(self, *, refresh: bool) -> Bookmark:
        """With `refresh` its anchor is here if possible, and not at an earlier save or start."""
        if refresh and self._anchored and not self._fetched:
            if self._iterator is None and self.traits.reshuffles:
                self._open()
            is_stale = self.last_anchor is None or self.last_anchor.place != self.place
            if self._iterator is not None and is_stale:
                self._drop_anchor()
        epoch_start = self.random_values() if self._iterator is None else self._epoch_start
        is_known = not self._has_copied_variables()
        return Bookmark(
            self.place, self.last_anchor, self._initial, epoch_start if is_known else None
        )

    def _has_copied_variables(self) -> bool:
        """A rewound copy has random variables of its own, which cannot be read or set."""
        return self._dataset is not self._source and bool(self.traits.random_variables)

    def seek(self, bookmark: Bookmark) -> None:
        """Goes to a place, or as far towards it as the data reaches."""
        target, anchor, initial, epoch_start = bookmark
        has_variables = bool(self.traits.random_variables)
        if anchor is not None:
            self._close()  # Its threads must have stopped before the counters are set.
            self._untouched, self.place = False, _NOWHERE
            self._iterator = iter(self._dataset)
            iterator_ops.restore(self._iterator, tf.io.parse_tensor(anchor.state, tf.variant))
            self.place, self.last_anchor = anchor.place, anchor
            self.recent.clear()
        elif self.place > target or has_variables:
            self._rewind(initial)
        can_skip = not has_variables or (
            epoch_start is not None and not self._has_copied_variables()
        )
        if can_skip and not self.traits.needs_history:
            while self.place.epoch < target.epoch:
                self._skip_epoch()
            if has_variables:
                self.set_random_values(epoch_start or ())
        reported = time.monotonic()
        while self.place < target and not (self._is_one_epoch and self.place.epoch > target.epoch):
            self.next()
            if time.monotonic() - reported > _PROGRESS_SECONDS:
                reported = time.monotonic()
                logging.warning(
                    "Replaying the data: at element %d of epoch %d, going to %d of epoch %d.",
                    *reversed(self.place),
                    *reversed(target),
                )

    def _skip_epoch(self) -> None:
        """Opening a shuffle moves it on by an epoch, however little of it is read."""
        traits = self.traits
        if traits.reshuffles and self.place.position == 0 and not self._fetched:
            self._untouched = False
            if traits.shuffles and self._iterator is None and self._dataset is self._source:
                shuffles.advance(traits.shuffles)  # Far cheaper than opening the whole pipeline.
            else:
                iterator = self._iterator or iter(self._dataset)
                if traits.opens_lazily:
                    next(iterator, None)
        self._close()
        self.place, self.last_anchor = Place(self.place.epoch + 1), None
        self.recent.clear()

    def _rewind(self, initial: Values) -> None:
        self._close()
        if len(initial) == len(self._initial):
            self._initial = list(initial)
        self.set_random_values(self._initial)
        if not self._untouched:
            dataset = traits_lib.rewound(self._source, self.traits)
            if dataset is None:
                raise shuffles.cannot_rewind()
            self._dataset = dataset
        self.place, self.last_anchor, self._untouched = self._first, None, True
        self.recent.clear()


def _packer(spec: object) -> Callable[[list[tf.Tensor]], Element]:
    """Makes an element of an op's outputs. The commonest two forms take no walk of their spec."""
    if type(spec) is tf.TensorSpec:
        return operator.itemgetter(0)
    if type(spec) is tuple and all(type(part) is tf.TensorSpec for part in spec):
        return tuple
    return functools.partial(compat.from_tensor_list, spec)
