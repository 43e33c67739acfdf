"""Tells a file cache's stale lock from a live one.

TensorFlow locks a cache that it is filling by making a file, which a kill leaves behind. We sign
the lock files of our own iterators and hold a real lock on them, which dies with the process.
"""

from __future__ import annotations

import contextlib
import platform
from collections.abc import Sequence

from tf_ckpt_ext._src.storage import deletion, files, locks

_SIGNATURE = "\ntf_ckpt_ext cache lock 1: "


class CacheLocks:
    def __init__(self, cache_names: Sequence[str]) -> None:
        self._paths = [f"{name}_0.lockfile" for name in cache_names if files.on_disk(name)]
        self._unclaimed: list[str] = []
        self._held = contextlib.ExitStack()

    def before_opening(self) -> None:
        """Deletes the locks of processes that have died on this machine."""
        self.release()
        for path in self._paths:
            signer = files.read_or_empty(path).decode(errors="replace").partition(_SIGNATURE)[2]
            if set(signer.split()) & set(_machine().split()):
                with locks.file_lock(path, wait=False) as is_free:
                    if is_free:
                        deletion.delete(path)
        self._unclaimed = [path for path in self._paths if not files.is_file(path)]

    def claim(self) -> None:
        """Signs the locks that have appeared since the iterator was opened."""
        for path in [path for path in self._unclaimed if files.is_file(path)]:
            self._unclaimed.remove(path)
            if self._held.enter_context(locks.file_lock(path, wait=False)):
                with contextlib.suppress(OSError), open(files.on_disk(path) or "", "r+b") as file:
                    file.read()
                    file.write(f"{_SIGNATURE}{_machine()}".encode())

    def release(self) -> None:
        self._held.close()


def _machine() -> str:
    """A reboot keeps the name, and a new container keeps the kernel."""
    return f"{platform.node()} {locks.boot_id()}"
