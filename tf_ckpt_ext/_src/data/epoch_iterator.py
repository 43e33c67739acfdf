"""The iterator of a ResumableDataset, and where one `for` over it ends and the next begins."""

from __future__ import annotations

import dataclasses
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.data.cursor import END, Element, Place
from tf_ckpt_ext._src.data.reader import Reader
from tf_ckpt_ext._src.runtime import warn


class Loop:
    """Decides when an epoch is over, if its last element was given out and nobody asked for more.

    That happens to the second dataset in a `zip`, at a `break`, and at a save after the last step.
    """

    def __init__(self, reader: Reader) -> None:
        self.reader = reader
        self._bridges: list[tuple[object, tf.data.Iterator]] = []  # By their element spec.
        self._iterator: weakref.ref[EpochIterator] | None = None  # The latest.
        # The reader's count of seeks when it was last read from, and last asked for its epoch.
        self._read_at = 0
        self._told_at = 0

    def begin(self, iterator: weakref.ref[EpochIterator]) -> None:
        self._iterator = iterator

    def latest_iterator(self) -> EpochIterator:
        iterator = None if self._iterator is None else self._iterator()
        if iterator is None:
            raise RuntimeError("The iterator that this function reads from has been dropped.")
        return iterator

    def bridge(self, spec: object) -> tf.data.Iterator:
        """Returns the one iterator through which graphs read, which keeps their reads in order."""
        for known, bridge in self._bridges:
            if known == spec:
                return bridge
        self._bridges.append((spec, _bridge(self, spec)))
        return self._bridges[-1][1]

    def settle(self) -> None:
        """Ends the epoch if its `for` was left after the last element."""
        is_left = self._iterator is not None and self._iterator() is None
        if is_left and self._read_at == self.reader.seeks:
            self._iterator = None
            self.reader.end_epoch_if_read()

    def tell(self) -> Place:
        self.settle()
        self._told_at = self.reader.seeks
        return self.reader.place

    def first(self) -> Element:
        """Returns the first element of a `for`, which is of the next epoch if this one has none.

        But a program that has asked for the restored epoch, as in `range(data.epoch, n)`, has yet
        to run what follows that epoch's `for`. It gets the empty rest.
        """
        reader = self.reader
        place = reader.place
        is_restored = self._read_at != reader.seeks
        is_awaited = is_restored and self._told_at == reader.seeks
        element = self.next()
        if element is not END or place.position == 0 or is_awaited:
            return element
        if is_restored:
            warn.once(
                self,
                "This ResumableDataset was restored after the last element of epoch %d, so this "
                "loop gets the next epoch. If the program has yet to count the restored one, it "
                "will train one too many: take the epochs from range(data.epoch, n).",
                place.epoch,
            )
        return self.next()

    def next(self) -> Element:
        element = self.reader.next()
        self._read_at = self.reader.seeks
        return element


class EpochIterator(compat.Trackable):
    """Gives the rest of one epoch, eagerly or inside a `tf.function`. It saves its dataset."""

    def __init__(self, data: Any, loop: Loop) -> None:
        self._data = data
        self._loop = loop
        self._has_begun = False
        self._ended_at: int | None = None  # The reader's count of seeks. A restore revives it.
        self._thread = threading.get_ident()

    def _trackable_children(self, save_type: str = "checkpoint", **kwargs: Any) -> dict[str, Any]:
        return {"data": self._data}

    def _lookup_dependency(self, name: str, cached_dependencies: object = None) -> object:
        return self._trackable_children().get(name)

    @property
    def element_spec(self) -> object:
        return self._data.element_spec

    def __repr__(self) -> str:
        return f"<iterator of {self._data!r}>"

    def __iter__(self) -> EpochIterator:
        require_eager("looped over")
        return self

    def __next__(self) -> Element:
        if not tf.executing_eagerly():
            return self._next_in_graph()
        if threading.get_ident() != self._thread:
            self._note_thread()
        element = self.read()
        if element is END:
            raise StopIteration
        return element

    def get_next(self) -> Element:
        try:
            return next(self)
        except StopIteration:
            raise tf.errors.OutOfRangeError(None, None, "End of sequence") from None

    def read(self) -> Element:
        """Returns the next element, or END."""
        if self._ended_at == self._loop.reader.seeks:
            return END
        element = self._loop.next() if self._has_begun else self._loop.first()
        self._has_begun = True
        if element is END:
            self._ended_at = self._loop.reader.seeks
        return element

    def _note_thread(self) -> None:
        """Keras looks at a generator's first elements, and leaves the rest to tf.data's threads."""
        self._thread = threading.get_ident()
        if self._has_begun and threading.current_thread().daemon:
            warn.once(
                self._loop,
                "A background thread has taken over this ResumableDataset, as in model.fit. That "
                "reads ahead of training, so a position that is saved meanwhile is too far on. Use "
                "tce.fit(model, data, directory=...), which resumes exactly.",
            )

    def _next_in_graph(self) -> Element:
        spec = self.element_spec
        with tf.init_scope():
            bridge = self._loop.bridge(spec)
        return compat.from_tensor_list(spec, list(bridge.get_next()))

    def __tf_tracing_type__(self, context: object) -> tf.types.experimental.TraceType:
        return _IteratorType(self._loop, self._data)


def _bridge(loop: Loop, spec: object) -> tf.data.Iterator:
    """Returns an iterator for a graph, which gives what the loop's latest iterator does.

    A `py_function` in that graph would hold a thread of the pool that the pipeline needs.
    """
    components = compat.flat_structure(spec)

    def read() -> list[tf.Tensor]:
        element = loop.latest_iterator().read()
        if element is END:
            raise StopIteration  # That ends the sequence, for this call only.
        return compat.to_tensor_list(spec, element)

    @tf.autograph.experimental.do_not_convert
    def call(_: tf.Tensor) -> tuple[tf.Tensor, ...]:
        tensors = tf.py_function(read, [], [component.dtype for component in components])
        for tensor, component in zip(tensors, components, strict=True):
            tensor.set_shape(component.shape)
        return tuple(tensors)

    options = tf.data.Options()
    options.autotune.enabled = False  # It must not read ahead.
    options.experimental_warm_start = False
    options.threading.private_threadpool_size = 1
    with tf.device("CPU:0"):
        calls = compat.MapDataset(
            tf.data.Dataset.range(tf.int64.max), call, preserve_cardinality=False
        )
        return iter(calls.with_options(options))


@dataclasses.dataclass(frozen=True)
class _IteratorType(tf.types.experimental.TraceType):
    """Lets one trace of a function serve all the iterators of a dataset."""

    loop: Loop
    data: Any

    def is_subtype_of(self, other: tf.types.experimental.TraceType) -> bool:
        return self == other

    def most_specific_common_supertype(
        self, others: Sequence[tf.types.experimental.TraceType]
    ) -> _IteratorType | None:
        if not all(self == other for other in others):
            return None
        return self

    def placeholder_value(self, placeholder_context: object = None) -> EpochIterator:
        return EpochIterator(self.data, self.loop)


def require_eager(what: str) -> None:
    if not tf.executing_eagerly():
        raise RuntimeError(
            f"A ResumableDataset counts in Python, so it cannot be {what} in a graph or a "
            "tf.function. A tf.function may take iter(data), and call next on it. In a session, "
            "save an iterator of tce.reproducible(dataset)."
        )
