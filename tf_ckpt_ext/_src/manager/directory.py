"""What a manager knows of its directory, and how each save changes that."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from absl import logging

from tf_ckpt_ext import errors
from tf_ckpt_ext._src.manager import retention
from tf_ckpt_ext._src.storage import commit, files, layout, locate, metadata, state_file
from tf_ckpt_ext._src.storage.bundle import Bundle

_DAMAGE = (errors.CorruptCheckpointError, errors.CheckpointNotFoundError)


class CheckpointDirectory:
    def __init__(self, stem: str, policy: retention.Policy, score_of: Any) -> None:
        """`stem` is a prefix without its number. `score_of`, if given, scores stored metrics."""
        self._directory, self._series = files.split(stem)
        self._policy, self._score_of = policy, score_of
        self._passed_over: set[str] = set()
        self.latest: str | None = None
        self.history = retention.History([], 0)
        self._unlisted_steps: set[int] = set()
        self.load()

    def load(self) -> None:
        try:
            self.latest = self.resume(lambda bundle: bundle.prefix)
        except errors.CorruptCheckpointError:
            # Not None, which callers take for a fresh start: restoring this one says what is wrong.
            damaged = locate.candidates(self._directory, state_file.DEFAULT_NAME, self._series)
            self._passed_over.update(damaged)
            self._read_history()
            self.latest = damaged[0]

    def resume(self, use: Callable[[Bundle], str]) -> str | None:
        """Applies `use` to the newest intact checkpoint, and takes note of those passed over."""
        self.latest, passed_over = locate.newest(self._directory, use, series=self._series)
        self._passed_over = set(passed_over)
        self._read_history()
        return self.latest

    def _read_history(self) -> None:
        state, now = state_file.read(self._directory), time.time()
        last_preserved = min(state.last_preserved, now) if state else now - 1
        # As in stock, only what a manager has dated comes under retention.
        dated = zip(state.prefixes, state.times, strict=False) if state else ()
        kept = [
            retention.Kept(prefix, min(saved_at, now), self._stored_score(prefix))
            for prefix, saved_at in dated
            if prefix not in self._passed_over and files.inside([prefix], self._directory)
        ]
        kept = [k for k in kept if k.time > last_preserved or not math.isnan(k.score)]
        self.history = retention.History(kept, last_preserved)
        found = [] if state and state.is_whole else layout.scan(self._directory)
        steps = [
            layout.series(n)
            for n in found
            if files.join(self._directory, n) not in self._passed_over
        ]
        self._unlisted_steps = {
            step for name, step in steps if name == self._series and step is not None
        }

    def _stored_score(self, prefix: str) -> float:
        if self._score_of:
            with contextlib.suppress(*_DAMAGE), tf.init_scope():
                return self._score_of(locate.read(prefix, metadata.metrics))
        return math.nan

    def numbers_to_skip(self, number: int) -> int:
        """Keeps a run that did not restore from overwriting what a lost state file had listed."""
        return max(self._unlisted_steps) + 1 - number if number in self._unlisted_steps else 0

    def plan(self, prefix: str, score: float) -> commit.Update:
        """Runs under the directory's lock, when the new checkpoint has been staged."""
        # All of them: once they are off the list, a later run would not know to spare them.
        while self._passed_over:
            damaged = self._passed_over.pop()
            if files.inside([damaged], self._directory) and layout.paths(damaged):
                name = layout.Listing(self._directory).name_to_set_aside(
                    files.split(damaged)[1], layout.DAMAGED
                )
                layout.rename(damaged, files.join(self._directory, name))
                logging.warning("Moved the damaged %s to %s.", damaged, name)
        # Another writer, or the user, may have deleted some.
        present = [entry for entry in self.history.kept if layout.exists(entry.prefix)]
        history, doomed = self._policy.add(
            self.history._replace(kept=present), retention.Kept(prefix, time.time(), score)
        )
        prefixes, times, _ = zip(*history.kept, strict=True)

        def remember() -> None:
            self.history, self.latest = history, prefix

        return commit.Update(
            state_file.State(prefixes, times, history.last_preserved),
            [
                path
                for old in doomed
                for path in layout.Listing(self._directory).checkpoint_files(files.split(old)[1])
            ],
            on_commit=remember,
        )
