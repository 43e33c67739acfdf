"""A Keras PyDataset, or a legacy Sequence, as a source of batches."""

from __future__ import annotations

import collections
import concurrent.futures
import dataclasses
from collections.abc import Mapping
from typing import Any

import tensorflow as tf
from absl import logging

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.fit.attributes import DATA, Attributes
from tf_ckpt_ext._src.fit.inputs import batches
from tf_ckpt_ext._src.fit.inputs.batches import Batch, IndexedSource, Reading
from tf_ckpt_ext._src.fit.inputs.loader_processes import Loaders
from tf_ckpt_ext._src.fit.inputs.read_ahead import ReadAhead
from tf_ckpt_ext._src.runtime import digests, text, warn
from tf_ckpt_ext._src.runtime.interrupts import Action
from tf_ckpt_ext._src.storage import records
from tf_ckpt_ext._src.values import generators, random_state

_BASES = (compat.PyDataset, tf.keras.utils.Sequence)
_HOOKS = ("on_epoch_begin", "on_epoch_end")


def is_py_dataset(data: object) -> bool:
    return isinstance(data, _BASES)


def has_hooks(dataset: compat.PyDataset) -> bool:
    own_classes = set(type(dataset).__mro__).difference(_BASES)
    return any(vars(cls).keys() & _HOOKS for cls in own_classes)


class _Threads(concurrent.futures.ThreadPoolExecutor):
    def __init__(self, dataset: compat.PyDataset, count: int) -> None:
        super().__init__(count)
        self._dataset = dataset

    def load(self, index: int) -> concurrent.futures.Future[object]:
        return self.submit(self._dataset.__getitem__, index)


@dataclasses.dataclass
class _Past:
    """What calls for one run have done to a dataset, which a second call must not do again."""

    identity: Mapping[str, object]
    # For each hook that has run, the states that it left, if it drew from the generators.
    hook_results: list[list[Any]] = dataclasses.field(default_factory=list)


class PyDatasetSource(IndexedSource):
    """Resumes by calling the epoch hooks again, as they were called, without loading a batch.

    A hook commonly shuffles with a random generator, so the generators' states before each call
    are saved.
    """

    kind = "a PyDataset"
    fields = {
        **IndexedSource.fields,
        "hook_calls": [(str, list)],
        "generators": list,
        "attributes": records.Optional({str: str}),
    }

    def __init__(self, dataset: compat.PyDataset, reading: Reading) -> None:
        self._dataset = dataset
        self._shuffle = reading.shuffle
        settings = dataset if isinstance(dataset, compat.PyDataset) else reading
        self._workers = settings.workers
        self._uses_processes = settings.use_multiprocessing
        self._queue_size = max(1, settings.max_queue_size)
        self._has_pool = self._workers > 1 or (self._workers > 0 and self._uses_processes)
        self._pool: Loaders | _Threads | None = None
        self._loading: collections.deque[concurrent.futures.Future[object]] = collections.deque()
        self._own_generators = [
            v for v in vars(dataset).values() if isinstance(v, generators.KINDS)
        ]
        self._generators = [*generators.GLOBAL, *self._own_generators]
        self._ahead = ReadAhead(self._generators)
        self._hook_calls: list[tuple[str, list[Any]]] = []
        self.length = self._count()
        self.past: _Past = reading.past
        if not (self.past and self.past.hook_results):
            self.past = _Past(self._identify())
        self._attributes = Attributes(dataset, DATA)
        super().__init__(reading, self.past.identity)

    def _identify(self) -> Mapping[str, object]:
        with random_state.preserving(self._generators) as states:
            first = digests.digest_tensors(batches.to_tensors(self._dataset[0]))
            draws = random_state.states_of(self._generators) != states
        if draws and self._has_pool:
            logging.warning(
                "This PyDataset draws random numbers in parallel workers, so it cannot resume "
                "exactly. Use one worker, or seed a generator for each batch from its index."
            )
        return {
            "the number of batches": self.length,
            "the first batch": "random" if draws else first,
        }

    def _count(self) -> int | None:
        """Returns None for an endless one."""
        dataset = self._dataset
        if isinstance(dataset, compat.PyDataset):
            return dataset.num_batches
        return len(dataset)

    def _index(self, position: int) -> int:
        if not self._shuffle or self.length is None:
            return position
        if self._order is None:
            self._order = self._permutation(self.length)
        return int(self._order[position])

    def _next_batch(self) -> Batch:
        if len(self._hook_calls) < len(self.past.hook_results):
            warn.once(
                self,
                "An earlier call took this PyDataset past the end of the epoch that is now done "
                "again, so its batches may differ. Make the PyDataset anew for an exact resume.",
            )
        if self._has_pool:
            batch = self._from_pool()
        else:
            batch = self._ahead.take(self._load)
        self._position += 1
        return batches.to_tensors(batch)

    def _load(self) -> object:
        return self._dataset[self._index(self._position)]

    def start_next(self, count: int) -> None:
        if self._has_batches_left():
            self._ahead.start(self._load)

    def settle(self) -> None:
        self._ahead.settle()

    def _from_pool(self) -> object:
        if self._pool is None:
            kind = Loaders if self._uses_processes else _Threads
            self._pool = kind(self._dataset, self._workers)
        end = self._position + self._queue_size
        for position in range(self._position + len(self._loading), min(end, self.length or end)):
            self._loading.append(self._pool.load(self._index(position)))
        return self._loading.popleft().result()

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)
        self._pool = None
        self._loading.clear()
        self._ahead.close()

    def begin_run(self) -> None:
        if not compat.LEGACY_KERAS:
            self._call_hook("on_epoch_end")  # Keras 3 does, as it resets its iterator.

    def undo_from_here(self) -> Action:
        states = random_state.states_of(self._own_generators)
        return lambda: random_state.set_states(self._own_generators, states)

    def begin_epoch(self) -> None:
        self._call_hook("on_epoch_begin")

    def end_epoch(self) -> None:
        self._call_hook("on_epoch_end")

    def _call_hook(self, name: str) -> None:
        if has_hooks(self._dataset) and hasattr(self._dataset, name):
            self.close()  # What the workers have loaded ahead, and their copies, go out of date.
            before = random_state.states_of(self._generators)
            number = len(self._hook_calls)
            results = self.past.hook_results
            if number == len(results):
                getattr(self._dataset, name)()
                after = random_state.states_of(self._generators)
                results.append(after if after != before else [])
            random_state.set_states(self._generators, results[number])
            self._hook_calls.append((name, before if results[number] else []))
            self.length = self._count()
            self._order = None

    def save(self) -> dict[str, Any]:
        own = random_state.states_of(self._own_generators)
        return {
            **super().save(),
            "hook_calls": self._hook_calls,
            "generators": own,
            "attributes": self._attributes.digests(),
        }

    def _go_to(self, saved: Mapping[str, Any]) -> None:
        super()._go_to(saved)
        with random_state.preserving(generators.GLOBAL):
            for name, states in saved["hook_calls"]:
                random_state.set_states(self._generators, states)
                self._call_hook(name)
        random_state.set_states(self._own_generators, saved["generators"])
        if lost := self._attributes.differing(saved.get("attributes", {})):
            logging.warning(
                "Training had changed these attributes of the PyDataset, and its hooks have not "
                "brought them back: %s. If they decide its batches, this run differs from the "
                "stopped one. Keep them in a tce.State, and pass that in state=.",
                text.some(lost),
            )
