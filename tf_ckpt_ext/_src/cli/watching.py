"""Runs a user's command, and notes what is in each checkpoint that it writes."""

from __future__ import annotations

import contextlib
import os
import pathlib
import re
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import tensorflow as tf

from tf_ckpt_ext._src import errors
from tf_ckpt_ext._src.cli import inspection
from tf_ckpt_ext._src.data import position
from tf_ckpt_ext._src.objects import object_graph
from tf_ckpt_ext._src.runtime import digests
from tf_ckpt_ext._src.storage import layout, records
from tf_ckpt_ext._src.storage.bundle import Bundle, TensorRequest
from tf_ckpt_ext._src.storage.view import DirectoryView

_POLL_SECONDS = 0.005
_STOP_SECONDS = 0.05  # For every process of a group to come to a stop.
_GRACE_SECONDS = 60.0
_OUTPUT_BYTES = 2000
_STEP_COUNTER = re.compile(r"(^|/)_?(iterations|iter|(global_)?step)(/\.ATTRIBUTES/\w+)?$")
Content = dict[str, object]  # By key, something that is equal just when the tensors are.


class Sighting(NamedTuple):
    """A checkpoint that the command has written, as it was when it was found."""

    name: str  # The prefix, relative to the run's directory.
    content: Content
    step: int | None = None  # By a variable that counts steps.
    time: float = 0.0  # When it was found, by a clock that stands still with the command.


class Stop(NamedTuple):
    signal_name: str
    is_due: Callable[[], bool]  # Asked after each new checkpoint.
    delay: float = 0.0  # Seconds from then.


class Origin(NamedTuple):
    """A directory as a kill leaves it, with the checkpoints that were written up to then."""

    directory: pathlib.Path
    seen: list[Sighting]


class CannotRehearse(errors.CheckpointError):
    """The command does not give a rehearsal what it needs."""


def content_of(prefix: str, *, exact: bool) -> Content:
    """Leaves out what may differ between equal runs. Unless `exact`, the checksums do."""
    bundle = Bundle(prefix)
    content = Content()
    for key, entry in bundle.entries.items():
        is_buffer = inspection.is_iterator_state(bundle, key)
        if is_buffer or key.startswith((records.PREFIX, object_graph.KEY, "save_counter/")):
            continue
        if key.endswith("_PLACE"):  # Of a ResumableDataset. Its other fields say how to get there.
            record = bundle.record(key, position.RECORD) or {}
            content[key] = (record.get("place"), record.get("digests", [])[-1:])
        elif entry.checksum is not None and not exact:
            content[key] = (entry.dtype, entry.shape, entry.checksum)
        else:
            parts = bundle.read([TensorRequest(key, part) for part in entry.slices or [""]])
            content[key] = [digests.short(tf.io.serialize_tensor(p).numpy()) for p in parts]
    bundle.require_unchanged()
    return content


def _step_of(prefix: str) -> int | None:
    bundle = Bundle(prefix)
    requests = []
    for key, entry in bundle.entries.items():
        if entry.dtype.is_integer and not entry.shape and _STEP_COUNTER.search(key):
            requests.append(TensorRequest(key))
    return max(map(int, bundle.read(requests)), default=None)


class Trial:
    """One run of the command.

    All run under one path, since a directory may hold absolute paths. Afterwards it gets `name`.
    """

    def __init__(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        folder: pathlib.Path,
        name: str,
        origin: Origin | None = None,
    ) -> None:
        self.directory = folder / "run"
        self._final_directory = folder / name
        self._environment = environment
        self._command = [word.replace("{dir}", str(self.directory)) for word in command]
        self._log = folder / f"{name}.log"
        self._stamps: dict[pathlib.Path, tuple[int, int]] = {}
        self._frozen_seconds = 0.0
        self.seen: list[Sighting] = []
        self.signalled_at = 0.0
        if origin is None:
            self.directory.mkdir()
        else:
            shutil.copytree(origin.directory, self.directory, symlinks=True)
            self._look()
            self.seen = list(origin.seen)

    def run(self, stop: Stop) -> bool:
        """Returns whether the command was stopped."""
        with open(self._log, "ab") as log:
            try:
                process = subprocess.Popen(
                    self._command,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    env=self._environment,
                    start_new_session=True,
                )
                self._process = process
            except OSError as error:
                raise CannotRehearse(f"The command cannot be started: {error}") from None
            try:
                while (status := process.poll()) is None and not (self._look() and stop.is_due()):
                    time.sleep(_POLL_SECONDS)
                if status is None:
                    self._watch(process, stop.delay)
                    self._send(signal.Signals[stop.signal_name])
                    self.signalled_at = time.monotonic()
                    self._watch(process, _GRACE_SECONDS)
            finally:
                self._send(signal.SIGKILL)
                process.wait()
        self._look()
        self.directory = self.directory.rename(self._final_directory)
        if status:
            raise self.failure(f"The command failed with status {status}.")
        return status is None

    def copy_to(self, directory: pathlib.Path) -> Origin:
        """During `run`. The command stands still meanwhile, so the copy is of one moment."""
        started = time.monotonic()
        self._send(signal.SIGSTOP)
        time.sleep(_STOP_SECONDS)
        self._look()
        shutil.copytree(self.directory, directory, symlinks=True)
        self._send(signal.SIGCONT)
        self._frozen_seconds += time.monotonic() - started
        return Origin(directory, list(self.seen))

    def _send(self, number: signal.Signals) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, number)

    def _watch(self, process: subprocess.Popen[bytes], seconds: float) -> None:
        end = time.monotonic() + seconds
        while process.poll() is None and time.monotonic() < end:
            time.sleep(_POLL_SECONDS)
            self._look()

    def failure(self, cause: str) -> CannotRehearse:
        with open(self._log, "rb") as log:
            log.seek(max(0, self._log.stat().st_size - _OUTPUT_BYTES))
            output = log.read().decode(errors="replace").strip()
        ending = ""
        if output:
            ending = "Its output ends:\n" + "\n".join(output.splitlines())
        return CannotRehearse(f"{cause} {ending}".strip())

    def last_checkpoints(self) -> dict[str, Sighting]:
        """By folder, the checkpoint that was written last."""
        last = {}
        for seen in self.seen:
            if layout.exists(str(self.directory / seen.name)):
                last[os.path.dirname(seen.name)] = seen.name
        return {
            folder: Sighting(name, content_of(str(self.directory / name), exact=True))
            for folder, name in last.items()
        }

    def _look(self) -> bool:
        """Returns whether there is a new checkpoint."""
        count = len(self.seen)
        stamps = _index_stamps(self.directory)
        fresh = [prefix for prefix, stamp in stamps.items() if stamp != self._stamps.get(prefix)]
        for prefix in sorted(fresh, key=lambda p: (stamps[p][0], len(p.name), p.name)):
            with contextlib.suppress(errors.CheckpointError, tf.errors.OpError, OSError):
                content = content_of(str(prefix), exact=False)
                name = str(prefix.relative_to(self.directory))
                now = time.monotonic() - self._frozen_seconds
                self.seen.append(Sighting(name, content, _step_of(str(prefix)), now))
                self._stamps[prefix] = stamps[prefix]
        return len(self.seen) > count


def _index_stamps(directory: pathlib.Path) -> dict[pathlib.Path, tuple[int, int]]:
    """Returns the time and the inode of each checkpoint's index, by prefix, at any depth."""
    stamps = {}
    for folder, folders, _ in os.walk(directory):
        folders[:] = [name for name in folders if not layout.is_staging_name(name)]
        for name in filter(_is_checkpoint, DirectoryView(folder).v2_files):
            with contextlib.suppress(OSError):
                status = os.stat(os.path.join(folder, f"{name}.index"))
                stamps[pathlib.Path(folder, name)] = status.st_mtime_ns, status.st_ino
    return stamps


def _is_checkpoint(name: str) -> bool:
    """Neither a part of TensorFlow's save in progress, nor an exported model, nor one set aside."""
    is_other = re.fullmatch(r"part-\d{5}-of-\d{5}|variables", name)
    return not is_other and not layout.parse(name).set_aside
