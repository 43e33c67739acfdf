"""What a manager knows of its directory, and how a save or a rollback changes that."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Mapping

from absl import logging

from tf_ckpt_ext._src import compat, errors
from tf_ckpt_ext._src.manager import policies
from tf_ckpt_ext._src.manager.policies import History, Ranking, Saved
from tf_ckpt_ext._src.storage import commit, files, layout, locate, records, state_file
from tf_ckpt_ext._src.storage.bundle import Bundle
from tf_ckpt_ext._src.storage.view import DirectoryView

_METRICS_KEY, _RETENTION_KEY = records.PREFIX + "metrics", records.PREFIX + "retention"
_METRICS = records.Kind({"metrics": {str: int | float}})
_RETENTION = records.Kind({"rankings": [(str, str, int)], "keep_every_n_steps": int | None})

_Statuses = list[files.Status | None]  # Of a checkpoint's files.


class CheckpointDirectory:
    def __init__(self, stem: str, retention: policies.Retention) -> None:
        """`stem` is a prefix without its number."""
        self.path, self.series = files.split(stem)
        self._retention = retention
        self._passed_over: set[str] = set()
        self._unlisted_numbers: set[int] = set()
        self._descriptions: dict[str, tuple[_Statuses, Saved]] = {}
        self.latest: str | None = None
        self.history = History({}, 0)
        self.on_disk: list[Saved] = []  # Listed or not, as of the last look.
        state = self.load().state
        if state and (lag := state.last_preserved - time.time()) > 0:
            compat.tensorflow_logging.warning(
                f"time.time() returned a value {lag:f} seconds behind the last preserved "
                "checkpoint timestamp."
            )

    def load(self) -> DirectoryView:
        try:
            found: locate.Newest[None] = locate.newest(self.path, series=self.series)
        except errors.CorruptCheckpointError:
            # Not None, which callers take for a fresh start: restoring this one says what is wrong.
            view = DirectoryView(self.path)
            damaged = locate.candidates(view, self.series)
            found = locate.Newest(view, damaged[0], passed_over=[*self._passed_over, *damaged])
        self.continue_from(found)
        return found.view

    def continue_from(self, found: locate.Newest) -> None:
        """Takes note of the newest intact checkpoint, and of those that were passed over."""
        self.latest, self._passed_over = found.prefix, set(found.passed_over)
        self._read_history(found.view)

    def _read_history(self, view: DirectoryView) -> None:
        state, now = view.state, time.time()
        last_preserved = min(state.last_preserved, now) if state else now - 1
        # As in TensorFlow, only what a manager has dated comes under retention.
        dated = dict(zip(state.prefixes, state.times, strict=False)) if state else {}
        own = [p for p in files.inside(dated, self.path) if p not in self._passed_over]
        self.history = History({self._own(p): min(dated[p], now) for p in own}, last_preserved)
        best = self._retention.best(self.look(view))
        listed = {p: t for p, t in self.history.listed.items() if t > last_preserved or p in best}
        self.history = History(listed, last_preserved)
        found = [] if state and state.is_whole else map(view.path, view.checkpoint_names)
        names = [layout.parse(prefix) for prefix in found if prefix not in self._passed_over]
        self._unlisted_numbers = {
            name.step for name in names if name.series == self.series and name.step is not None
        }

    def _own(self, prefix: str) -> str:
        """One spelling for a checkpoint of this directory."""
        return files.join(self.path, files.split(prefix)[1])

    def _prefixes(self, view: DirectoryView) -> set[str]:
        """The run's checkpoints, listed or not, without those that were damaged or rolled back."""
        names = {*view.v2_files, *(record.name for record in view.journals.values())}
        names -= {name for record in view.journals.values() for name in record.set_aside}
        found = set(self.history.listed)
        for prefix in map(view.path, names):
            name = layout.parse(prefix)
            if name.series == self.series and name.set_aside in (None, layout.BEST):
                found.add(prefix)
        return found

    def look(self, view: DirectoryView) -> list[Saved]:
        """Finds what is on disk. Only a checkpoint whose files have changed is read again."""
        statuses = {
            prefix: [files.status(path) for path in view.paths(prefix)]
            for prefix in sorted(self._prefixes(view) - self._passed_over)
        }
        known = {p: pair for p, pair in self._descriptions.items() if statuses.get(p) == pair[0]}
        unknown = [prefix for prefix in statuses if prefix not in known]
        for prefix, saved in zip(unknown, locate.read_each(view, unknown, describe), strict=True):
            if isinstance(saved, Saved):
                known[prefix] = _dated(saved, statuses[prefix])
        self._descriptions, self.on_disk = known, [saved for _, saved in known.values()]
        return self.on_disk

    def numbers_to_skip(self, number: int) -> int:
        """Keeps a run that did not restore from overwriting what a lost state file had listed."""
        return max(self._unlisted_numbers) + 1 - number if number in self._unlisted_numbers else 0

    def describe_new(
        self, prefix: str, metrics: Mapping[str, float]
    ) -> tuple[Saved, dict[str, str]]:
        """A checkpoint that is about to be saved, and the records that will say so in its file."""
        rankings, every = self._retention.rankings(self.on_disk), self._retention.keep_every_n_steps
        entries = {_METRICS_KEY: _METRICS.encode(metrics=metrics)} if metrics else {}
        if metrics or rankings or every:
            entries[_RETENTION_KEY] = _RETENTION.encode(rankings=rankings, keep_every_n_steps=every)
        number = layout.parse(prefix).step
        new = Saved(prefix, number, metrics=metrics, rankings=rankings, keep_every_n_steps=every)
        return new, entries

    def plan_save(self, new: Saved, prefix: str, view: DirectoryView) -> commit.Update:
        """Runs under the directory's lock, when the new checkpoint has been staged."""
        if self._passed_over:
            self._set_aside_damaged(view)
            view = DirectoryView(self.path)
        on_disk = list(self.look(view))
        # Another writer, or the user, may have deleted some.
        listed = {p: t for p, t in self.history.listed.items() if layout.exists(p)}
        old = next((saved for saved in on_disk if layout.is_same(saved.prefix, prefix)), None)
        kept_as = None
        if old:
            on_disk.remove(old)
            name = view.name_to_set_aside(prefix, layout.BEST)
            moved = old._replace(prefix=self._own(name))
            is_repeat = old.metrics == new.metrics
            if not is_repeat and moved.prefix in self._retention.best([*on_disk, moved, new]):
                kept_as, listed = name, {moved.prefix: listed.get(old.prefix, 0.0), **listed}
                on_disk.append(moved)
        listed = {p: t for p, t in listed.items() if not layout.is_same(p, prefix)}
        history = self.history._replace(listed={**listed, prefix: time.time()})
        history, doomed = self._retention.prune(history, [*on_disk, new])

        def remember() -> None:
            self.history, self.latest = history, prefix
            self.on_disk = [saved for saved in [*on_disk, new] if saved.prefix not in doomed]

        def remember_files(names: list[str]) -> None:
            """Spares the next save the parsing of this one's index."""
            statuses = [files.status(view.path(name)) for name in names]
            self._descriptions = {**self._descriptions, prefix: _dated(new, statuses)}

        return commit.Update(
            _state(history),
            [path for p in doomed for path in view.checkpoint_files(p)],
            on_commit=remember,
            on_finish=remember_files,
            keep_overwritten_as=kept_as,
        )

    def _set_aside_damaged(self, view: DirectoryView) -> None:
        """All of them: once they are off the list, a later run would not know to spare them."""
        while self._passed_over:
            prefix = self._passed_over.pop()
            is_ours = files.inside([prefix], self.path) and view.checkpoint_files(prefix)
            if is_ours and not _is_intact(prefix, view):  # It may only have been half copied.
                aside = self._own(view.name_to_set_aside(prefix, layout.DAMAGED))
                layout.rename(prefix, aside)
                logging.warning("Moved the damaged %s to %s.", prefix, aside)

    def require_own(self, prefix: str) -> None:
        if not files.inside([prefix], self.path):
            raise ValueError(
                f"{prefix} is not in this manager's directory, {self.path}. To go on from "
                "another run's checkpoint, restore it and then save."
            )

    def roll_back(self, prefix: str) -> None:
        """Makes `prefix` the latest checkpoint, and sets the later ones aside."""
        commit.roll_back(self.path, lambda: self._plan_rollback(self._own(prefix)))

    def _plan_rollback(self, target: str) -> tuple[state_file.StateFile, dict[str, str]]:
        view = DirectoryView(self.path)
        self._read_history(view)
        state = view.state
        order = [self._own(p) for p in files.inside(state.prefixes if state else (), self.path)]
        places = {prefix: place for place, prefix in enumerate(order)}

        def is_later(prefix: str) -> bool:
            if prefix in places and target in places:
                return places[prefix] > places[target]
            return layout.step_or_zero(prefix) > layout.step_or_zero(target)

        everything = {*order, *self._prefixes(view)}
        later = {prefix for prefix in everything if prefix != target and is_later(prefix)}
        listed = {p: t for p, t in self.history.listed.items() if p not in later and p != target}
        # Without a time, a checkpoint that had been kept for good still is.
        listed[target] = self.history.listed.get(target, 0.0)
        names = sorted(files.split(prefix)[1] for prefix in later)
        new_names = {name: view.name_to_set_aside(name, layout.ROLLED_BACK) for name in names}
        return _state(self.history._replace(listed=listed)), new_names


def _dated(saved: Saved, statuses: _Statuses) -> tuple[_Statuses, Saved]:
    times = [status.modified_nanoseconds for status in statuses if status]
    return statuses, saved._replace(written=max(times, default=0) / 1e9)


def _state(history: History) -> state_file.StateFile:
    return state_file.StateFile(
        [*history.listed], [*history.listed.values()], history.last_preserved
    )


def describe(bundle: Bundle) -> Saved:
    """What a checkpoint says about itself. The time of its writing is left to the caller."""
    number = layout.parse(bundle.prefix).step
    metrics = (bundle.record(_METRICS_KEY, _METRICS) or {}).get("metrics", {})
    saved = Saved(bundle.prefix, number, metrics=metrics, rankings=None)
    if record := bundle.record(_RETENTION_KEY, _RETENTION):
        rankings = [Ranking(*row) for row in record["rankings"]]
        return saved._replace(
            rankings=rankings, keep_every_n_steps=record.get("keep_every_n_steps")
        )
    return saved


def _is_intact(prefix: str, view: DirectoryView) -> bool:
    with contextlib.suppress(errors.CorruptCheckpointError, errors.CheckpointNotFoundError):
        return not Bundle(prefix, view).find_damage()
    return False
