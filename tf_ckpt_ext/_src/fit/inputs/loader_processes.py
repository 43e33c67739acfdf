"""Processes that load a PyDataset's batches, and that outlive a signal to the whole job."""

from __future__ import annotations

import concurrent.futures
import contextlib
import multiprocessing
import os
import signal
import threading
import weakref
from collections.abc import Callable, Iterator
from multiprocessing import connection
from typing import Any

from tf_ckpt_ext._src import compat

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_dataset: Any = None  # In a loader process.


class Loaders(concurrent.futures.ProcessPoolExecutor):
    """Its processes take no signal, so they end when it shuts down or when their parent dies."""

    def __init__(self, dataset: compat.PyDataset, count: int) -> None:
        dismissal, self._dismiss = multiprocessing.Pipe(duplex=False)
        super().__init__(count, initializer=_start_loader, initargs=(dataset, dismissal))
        self._loading: weakref.WeakSet[concurrent.futures.Future[object]] = weakref.WeakSet()

    def load(self, index: int) -> concurrent.futures.Future[object]:
        with _signals_held():  # This may start the processes.
            future = self.submit(_load, index)
        self._loading.add(future)
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        # A process that ends in the middle of a result would leave the pool waiting for the rest.
        concurrent.futures.wait(list(self._loading))
        self._dismiss.send(None)
        super().shutdown(wait)


@contextlib.contextmanager
def _signals_held() -> Iterator[None]:
    """A process that starts meanwhile gets its signals only once it has handlers for them."""
    # A fork server would pass the mask on to the program's other processes.
    if os.name != "posix" or multiprocessing.get_start_method() == "forkserver":
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _start_loader(dataset: compat.PyDataset, dismissal: connection.Connection) -> None:
    global _dataset
    _dataset = dataset
    for number in _SIGNALS:
        signal.signal(number, lambda *_: None)  # Programs that it starts would inherit SIG_IGN.
    if os.name == "posix":
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
    threading.Thread(target=_exit_with_trainer, args=(dismissal,), daemon=True).start()


def _exit_with_trainer(dismissal: connection.Connection) -> None:
    trainer: Any = multiprocessing.parent_process()
    connection.wait([dismissal, trainer.sentinel])
    os._exit(0)


def _load(index: int) -> object:
    return _dataset[index]


@contextlib.contextmanager
def for_evaluation(data: object) -> Iterator[object]:
    """Stands in for a PyDataset with processes. Keras would wait for ever for one that has died."""
    if not (isinstance(data, compat.PyDataset) and data.use_multiprocessing and data.workers):
        yield data
        return
    with contextlib.closing(_ThroughLoaders(data)) as stand_in:
        yield stand_in


class _ThroughLoaders(compat.PyDataset):
    """Keras's threads ask it for batches, and it asks our processes."""

    def __init__(self, dataset: compat.PyDataset) -> None:
        super().__init__(workers=dataset.workers, max_queue_size=dataset.max_queue_size)
        self._dataset = dataset
        self._loaders = Loaders(dataset, dataset.workers)
        self._lock = threading.Lock()  # Keras may have started its threads before it calls a hook.

    @property
    def num_batches(self) -> int | None:
        return self._dataset.num_batches

    def __getitem__(self, index: int) -> object:
        with self._lock:
            loading = self._loaders.load(index)
        return loading.result()

    def on_epoch_begin(self) -> None:
        self._run_hook(self._dataset.on_epoch_begin)

    def on_epoch_end(self) -> None:
        self._run_hook(self._dataset.on_epoch_end)

    def _run_hook(self, hook: Callable[[], None]) -> None:
        """Runs a hook of the dataset, and replaces the processes, whose copies it has outdated."""
        with self._lock:
            hook()
            self._loaders.shutdown()
            self._loaders = Loaders(self._dataset, self.workers)

    def close(self) -> None:
        with self._lock:
            self._loaders.shutdown()
