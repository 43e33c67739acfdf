"""Reads one epoch, and knows how far it has got whenever Ctrl-C comes."""

from __future__ import annotations

import contextlib
import functools
import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.data.cache_locks import CacheLocks
from tf_ckpt_ext._src.data.inspection import graphs
from tf_ckpt_ext._src.data.iterators import iterator_ops
from tf_ckpt_ext._src.runtime import interrupts

END = object()
DIGESTED = 3  # The last elements are kept by reference, and digested only at a save.

Element = Any  # A nest of tensors.


class Place(NamedTuple):
    epoch: int = 0
    position: int = 0


class IteratorState(NamedTuple):
    """What TensorFlow serializes of an iterator, and the place at which it was."""

    place: Place
    data: tf.Tensor


class Cursor:
    def __init__(self, dataset: tf.data.Dataset, place: Place, cache_files: Sequence[str]) -> None:
        """`dataset` is an epoch from `place` on."""
        self.place = place
        self.recent: list[Element] = []  # The last that were given out, oldest first.
        self._dataset = dataset
        self._is_local = isinstance(dataset, tf.data.Dataset)
        if self._is_local:
            self._pack = _packer(dataset.element_spec)
        else:
            self._pack = lambda element: element
        self._cache_locks = CacheLocks(cache_files)
        self._iterator: Iterator[Element] | None = None
        self._call: tuple[object, ...] | None = None  # Of the op that reads from that iterator.
        self._fetched: list[Element] = []  # Read from the iterator, and not yet given out.

    def next(self) -> Element:
        """Returns the next element, or END.

        Ctrl-C would strike just after TensorFlow has given up an element, and lose it. So the
        element is put in `_fetched` where no signal handler can run, and stays until it is counted.
        """
        if self.is_at_end():
            return END
        element = self._pack(self._fetched[0])
        self._cache_locks.claim()
        place = Place(self.place.epoch, self.place.position + 1)
        recent = [*self.recent, element][-DIGESTED:]
        rest = self._fetched[1:]
        self.place, self._fetched, self.recent = place, rest, recent  # No handler runs in between.
        return element

    def is_at_end(self) -> bool:
        """Looks one element ahead."""
        if not self._fetched:
            self._fetch()
        return self._fetched[0] is END

    def look_ahead(self, count: int) -> None:
        """Fetches up to `count` elements, which `place` does not count until they are given out."""
        while len(self._fetched) < count and not (self._fetched and self._fetched[-1] is END):
            self._fetch()

    def _fetch(self) -> None:
        iterator = self._iterator or interrupts.finish_once(self._open)
        if not self._is_local:  # A distributed iterator is Python code.
            return interrupts.finish_once(lambda: self._fetched.append(next(iterator, END)))
        self._call = self._call or compat.next_call(iterator)
        try:
            compat.append_next_tensors(self._call, self._fetched)
        except tf.errors.OutOfRangeError:
            self._fetched.append(END)

    def _open(self) -> Iterator[Element]:
        self._cache_locks.before_opening()
        self._iterator = iter(self._dataset)
        return self._iterator

    def close(self) -> None:
        """Stops the iterator's threads, which may be writing to variables or to a cache."""
        self._iterator = None
        self._call = None
        self._cache_locks.release()

    def close_in_background(self) -> None:
        """For an iterator that writes nothing. Its end waits for the tuner, which may be asleep."""
        if self._is_local and self._iterator is not None:
            interrupts.start_thread(
                threading.Thread(target=_empty, args=[self._iterator, self._dataset])
            )

    def state(self) -> IteratorState | None:
        """Returns the iterator's state, unless it is not open or is ahead of `place`."""
        if self._iterator is None or self._fetched:
            return None
        state = iterator_ops.state(self._iterator, graphs.Policy.IGNORE)
        return IteratorState(self.place, tf.io.serialize_tensor(state))

    def restore(self, state: IteratorState) -> None:
        iterator_ops.restore(self._open(), tf.io.parse_tensor(state.data, tf.variant))
        self.place = state.place


def _empty(iterator: tf.data.Iterator, dataset: tf.data.Dataset) -> None:
    """Ends an iterator's work inside an op, which unlike a destructor lets Python run meanwhile."""
    options = tf.data.Options()  # Optimizing a pipeline that is never read would be most of this.
    options.autotune.enabled = False
    options.experimental_optimization.apply_default_optimizations = False
    resource = compat.iterator_resource(iterator)
    with compat.eagerly_on(resource.device), contextlib.suppress(tf.errors.OpError):
        # Given the dataset itself, TensorFlow would warn of each option that this overrides.
        bare = compat.VariantDataset(compat.variant(dataset), dataset.element_spec)
        nothing = compat.variant(bare.take(0).with_options(options))
        tf.raw_ops.MakeIterator(dataset=nothing, iterator=resource)


def _packer(spec: object) -> Callable[[list[tf.Tensor]], Element]:
    """Makes an element of an op's outputs. The commonest two forms take no walk of their spec."""
    if type(spec) is tf.TensorSpec:
        return operator.itemgetter(0)
    if type(spec) is tuple and all(type(part) is tf.TensorSpec for part in spec):
        return tuple
    return functools.partial(compat.from_tensor_list, spec)
