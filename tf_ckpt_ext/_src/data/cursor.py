"""Reads a dataset epoch after epoch, and can be sent to any place in it."""

from __future__ import annotations

import collections
import hashlib
import sys
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf
from absl import logging

from tf_ckpt_ext import errors
from tf_ckpt_ext._src.data import description, graphs, iterator_ops
from tf_ckpt_ext._src.data import traits as traits_lib

END = object()
_DIGESTED = 3  # The last elements are kept by reference, and digested only at a save.
_PROGRESS_SECONDS = 10.0


class Place(NamedTuple):
    epoch: int = 0
    position: int = 0


_NOWHERE = Place(sys.maxsize)  # Past every target, so the next seek starts over.


class Anchor(NamedTuple):
    """A place, and an iterator state from there that is whole."""

    place: Place
    state: tf.Tensor


class Cursor:
    def __init__(self, dataset: Any, traits: traits_lib.Traits, *, anchored: bool) -> None:
        self._source = self._dataset = dataset
        self._traits = traits
        self._anchored = anchored
        self._iterator: Any = None
        self._untouched = True
        self._recent: collections.deque[Any] = collections.deque(maxlen=_DIGESTED)
        self.last_anchor: Anchor | None = None
        self.place = Place()
        # What the pipeline's random variables held before epoch 0.
        self.initial = [variable.numpy().tolist() for variable in traits.random_variables]

    def next(self) -> Any:
        """The next element, or END once for each epoch."""
        if self._iterator is None:
            self._open()
        element = next(self._iterator, END)
        epoch, position = self.place
        if element is END:
            self.place, self._iterator = Place(epoch + 1), None
            if not self._traits.reshuffles:
                self.last_anchor = None  # Every epoch starts alike.
            elif self._anchored:
                self._open()  # Now, so that it makes no difference whether a save comes first.
        else:
            self.place = Place(epoch, position + 1)
            self._recent.append(element)
        return element

    def _open(self) -> None:
        self._untouched = False
        self._iterator = iter(self._dataset)
        if self._anchored and self._traits.reshuffles:
            self._drop_anchor()

    def _drop_anchor(self) -> None:
        try:
            state = tf.io.serialize_tensor(iterator_ops.state(self._iterator, graphs.Policy.IGNORE))
        except tf.errors.OpError as error:
            logging.log_first_n(logging.WARNING, "A restore will replay the data: %s", 1, error)
            return
        if self._traits.is_whole(state, fresh=self.place.position == 0):
            self.last_anchor = Anchor(self.place, state)

    def anchor(self) -> Anchor | None:
        """The latest anchor: here if possible, else at an earlier save or an epoch's start."""
        if self._anchored and self._iterator is None and self._traits.reshuffles:
            self._open()
        stale = self.last_anchor is None or self.last_anchor.place != self.place
        if self._anchored and self._iterator is not None and stale:
            self._drop_anchor()
        return self.last_anchor

    def digests(self) -> list[str]:
        """Of the last elements that were read, oldest first."""
        return [_digest(element) for element in self._recent]

    def seek(self, target: Place, anchor: Anchor | None, initial: Sequence[Any]) -> None:
        """Goes to `target`, or as far towards it as the data reaches."""
        if anchor is not None:
            self._iterator = None  # Its threads must have stopped before the counters are set.
            self._untouched, self.place = False, _NOWHERE
            self._iterator = iter(self._dataset)
            iterator_ops.restore(self._iterator, tf.io.parse_tensor(anchor.state, tf.variant))
            self.place, self.last_anchor = anchor.place, anchor
            self._recent.clear()
        elif self.place > target or self._traits.random_variables:
            self._rewind(initial)
        while not self._traits.needs_history and self.place.epoch < target.epoch:
            self._skip_epoch()
        reported = time.monotonic()
        while self.place < target:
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
        if self._traits.reshuffles and self.place.position == 0:
            self._untouched = False
            iterator = iter(self._dataset) if self._iterator is None else self._iterator
            if self._traits.opens_lazily:
                next(iterator, None)
        self.place, self._iterator, self.last_anchor = Place(self.place.epoch + 1), None, None
        self._recent.clear()

    def _rewind(self, initial: Sequence[Any]) -> None:
        self._iterator = None
        if len(initial) == len(self.initial):
            self.initial = list(initial)
        for variable, value in zip(self._traits.random_variables, self.initial, strict=True):
            variable.assign(value)
        if not self._untouched:
            dataset = traits_lib.rewound(self._source, self._traits)
            if dataset is None:
                raise errors.CheckpointError(
                    "This ResumableDataset has been read from, and its shuffles cannot be wound "
                    "back. Build the dataset again, and restore into that."
                )
            self._dataset = dataset
        self.place, self.last_anchor, self._untouched = Place(), None, True
        self._recent.clear()


def _digest(element: Any) -> str:
    parts = tf.nest.flatten(element, expand_composites=True)
    tensors = [part for part in parts if tf.is_tensor(part) and part.dtype.is_numpy_compatible]
    digests = [description.array_digest(tensor.numpy()) for tensor in tensors]
    return hashlib.sha256("".join(digests).encode()).hexdigest()[:12]
