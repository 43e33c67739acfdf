"""What a manager knows of its directory, and how a save or a rollback changes that."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Mapping, Sequence

from absl import logging

from tf_ckpt_ext._src import compat, errors
from tf_ckpt_ext._src.retention import policies, survey
from tf_ckpt_ext._src.retention.policies import History, Ranking, Saved
from tf_ckpt_ext._src.runtime import warn
from tf_ckpt_ext._src.storage import commit, files, layout, locate, reports, state_file
from tf_ckpt_ext._src.storage.bundle import Bundle, digest_of, is_intact
from tf_ckpt_ext._src.storage.view import DirectoryView


class CheckpointDirectory:
    def __init__(self, stem: str, retention: policies.Retention) -> None:
        """`stem` is a prefix without its number."""
        self.path, self.series = files.split(stem)
        self._retention = retention
        self._passed_over: set[str] = set()
        self._unlisted_numbers: set[int] = set()
        self._survey = survey.Survey()
        # The digests of what was there when it took stock, and of its own saves. None fits any.
        self._seen: dict[str, str | None] = {}
        self._stale: list[str] = []  # Its own saves that were set aside for another writer's.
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
        spared = self._retention.spared(self.history.listed, self.look(view))
        self._seen = dict.fromkeys(self._prefixes(view))
        self._seen.update((saved.prefix, saved.digest) for saved in self.on_disk)
        listed = {p: t for p, t in self.history.listed.items() if t > last_preserved or p in spared}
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
        self.on_disk = self._survey.look(view, sorted(self._prefixes(view) - self._passed_over))
        return self.on_disk

    def recorded_mode(self, metric: str) -> str | None:
        rankings = policies.Retention(None).rankings(self.on_disk)
        return next((r.mode for r in reversed(rankings) if r.metric == metric), None)

    def rank_by(self, ranking: Ranking) -> None:
        self._retention = dataclasses.replace(self._retention, ranking=ranking)

    def is_own(self, prefix: str) -> bool:
        return bool(files.inside([prefix], self.path))

    def after_restore(self, bundle: Bundle) -> None:
        """A run that restores another writer's checkpoint has taken that writer's run over."""
        if self.is_own(bundle.prefix):
            restored = Saved(self._own(bundle.prefix), digest=bundle.digest)
            if layout.parse(bundle.prefix).series == self.series and self._is_foreign(restored):
                self.load()

    def _is_foreign(self, saved: Saved) -> bool:
        """Whether another has written it since this manager took stock."""
        return self._seen.get(saved.prefix, "") not in (None, saved.digest)

    def numbers_to_skip(self, number: int) -> int:
        """Keeps a run that did not restore from overwriting what a lost state file had listed."""
        return max(self._unlisted_numbers) + 1 - number if number in self._unlisted_numbers else 0

    def describe_new(
        self, prefix: str, metrics: Mapping[str, float]
    ) -> tuple[Saved, dict[str, str]]:
        """A checkpoint that is about to be saved, and the records that will say so in its file."""
        rankings, every = self._retention.rankings(self.on_disk), self._retention.keep_every_n_steps
        number = layout.parse(prefix).step
        new = Saved(prefix, number, metrics=metrics, rankings=rankings, keep_every_n_steps=every)
        return new, survey.records_of(metrics, rankings, every)

    def plan_save(self, new: Saved, prefix: str, view: DirectoryView) -> commit.Update:
        """Runs under the directory's lock, when the new checkpoint has been staged."""
        if self._passed_over:
            self._set_aside_damaged(view)
            view = DirectoryView(self.path)
        on_disk, stated = list(self.look(view)), self._stated(view)
        foreign = {saved.prefix for saved in on_disk if self._is_foreign(saved)}
        # Another writer, or the user, may have deleted some.
        own = {
            p: t for p, t in self.history.listed.items() if p not in foreign and layout.exists(p)
        }
        self.history = self.history._replace(listed=own)
        others = {p: t for p, t in stated.items() if p in foreign}
        latest = next(reversed(stated), "")
        if latest in foreign and layout.step_or_zero(latest) >= layout.step_or_zero(prefix):
            return self._plan_stale_save(prefix, latest, view)
        if taken := next((p for p in foreign if layout.is_same(p, prefix)), None):
            return self._plan_stale_save(prefix, taken, view)
        if others:
            self._warn_of_writer(list(others)[-1], f"Its own {prefix} is now the latest.")
        return self._plan_next_save(new, on_disk, others, view)

    def _stated(self, view: DirectoryView) -> dict[str, float]:
        """This directory's checkpoints in the state file, with their times or else 0."""
        prefixes, times = (view.state.prefixes, view.state.times) if view.state else ((), ())
        dated = dict(zip(prefixes, times, strict=False))
        return {self._own(p): dated.get(p, 0.0) for p in files.inside(prefixes, self.path)}

    def _warn_of_writer(self, theirs: str, outcome: str) -> None:
        warn.once(
            self,
            "Another writer has saved %s since this manager last looked. %s Stop one of the two, "
            "or give each a directory of its own.",
            theirs,
            outcome,
        )

    def _plan_stale_save(self, prefix: str, theirs: str, view: DirectoryView) -> commit.Update:
        """It is kept, under a name that no restart picks."""
        name = view.name_to_set_aside(prefix, layout.STALE)
        self._warn_of_writer(theirs, f"So its own {prefix} is set aside as {name}.")
        stale, most = [*self._stale, self._own(name)], self._retention.max_to_keep
        doomed = stale[:-most] if most else []

        def remember() -> None:
            self._stale = stale[len(doomed) :]
            self.latest = next(reversed(self._stated(view)), theirs)

        prune = [path for p in doomed for path in view.checkpoint_files(p)]
        return commit.Update(None, prune, on_commit=remember, save_as=name)

    def _plan_next_save(
        self, new: Saved, on_disk: list[Saved], others: Mapping[str, float], view: DirectoryView
    ) -> commit.Update:
        """`others` are another writer's checkpoints. They stay listed, and are never pruned."""
        prefix = new.prefix
        listed = dict(self.history.listed)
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
        self._warn_of_backlog([saved for saved in on_disk if saved.prefix in doomed])
        stated = {**others, **history.listed}
        if others:
            earlier = sorted(list(stated)[:-1], key=layout.step_or_zero)
            stated = {p: stated[p] for p in [*earlier, prefix]}

        def remember() -> None:
            self.history, self.latest = history, prefix
            self.on_disk = [saved for saved in [*on_disk, new] if saved.prefix not in doomed]
            seen = {p: digest for p, digest in self._seen.items() if p not in doomed}
            self._seen = {**seen, **dict.fromkeys([prefix, self._own(kept_as or prefix)])}

        def remember_files(names: list[str]) -> None:
            self._seen[prefix] = digest = digest_of(files.read(prefix + ".index") or b"")
            statuses = [files.status(view.path(name)) for name in names]
            self._survey.add(new._replace(digest=digest), statuses)

        prune = [path for p in doomed for path in view.checkpoint_files(p)]
        prune += reports.orphans(view, doomed if kept_as else [*doomed, prefix])
        return commit.Update(
            _state(history._replace(listed=stated)),
            prune,
            on_commit=remember,
            on_finish=remember_files,
            keep_overwritten_as=kept_as,
        )

    def _warn_of_backlog(self, doomed: Sequence[Saved]) -> None:
        lost = [saved.prefix for saved in doomed if not saved.is_evaluated]
        if lost and (most := self._retention.keep_unevaluated):
            warn.once(
                self,
                "More than keep_unevaluated=%d checkpoints have no report, so the oldest go "
                "without one, first %s. The evaluator is slow, or is not running.",
                most,
                lost[0],
            )

    def _set_aside_damaged(self, view: DirectoryView) -> None:
        """All of them: once they are off the list, a later run would not know to spare them."""
        while self._passed_over:
            prefix = self._passed_over.pop()
            is_ours = files.inside([prefix], self.path) and view.checkpoint_files(prefix)
            if is_ours and not is_intact(prefix, view):  # It may only have been half copied.
                aside = self._own(view.name_to_set_aside(prefix, layout.DAMAGED))
                layout.rename(prefix, aside)
                logging.warning("Moved the damaged %s to %s.", prefix, aside)

    def require_own(self, prefix: str) -> None:
        if not self.is_own(prefix):
            raise ValueError(
                f"{prefix} is not in this manager's directory, {self.path}. To go on from "
                "another run's checkpoint, restore it and then save."
            )

    def roll_back(self, prefix: str) -> None:
        """Makes `prefix` the latest checkpoint, and sets the later ones aside."""
        commit.roll_back(self.path, lambda: self._plan_rollback(self._own(prefix)))

    def _plan_rollback(self, target: str) -> tuple[state_file.StateFile, dict[str, str], list[str]]:
        view = DirectoryView(self.path)
        self._read_history(view)
        order = self._stated(view)
        places = {p: place for place, p in enumerate(order) if not layout.parse(p).set_aside}

        def age(prefix: str) -> tuple[int, bool]:
            """A NAME.best was saved before NAME, wherever the state file lists it."""
            return layout.step_or_zero(prefix), not layout.parse(prefix).set_aside

        def is_later(prefix: str) -> bool:
            if prefix in places and target in places:
                return places[prefix] > places[target]
            return age(prefix) > age(target)

        everything = {*order, *self._prefixes(view)}
        later = {prefix for prefix in everything if prefix != target and is_later(prefix)}
        listed = {p: t for p, t in self.history.listed.items() if p not in later and p != target}
        # Without a time, a checkpoint that had been kept for good still is.
        listed[target] = self.history.listed.get(target, 0.0)
        names = sorted(files.split(prefix)[1] for prefix in later)
        new_names = {name: view.name_to_set_aside(name, layout.ROLLED_BACK) for name in names}
        return _state(self.history._replace(listed=listed)), new_names, reports.orphans(view, later)


def _state(history: History) -> state_file.StateFile:
    return state_file.StateFile(
        [*history.listed], [*history.listed.values()], history.last_preserved
    )
