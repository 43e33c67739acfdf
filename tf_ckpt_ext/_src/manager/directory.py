"""What a manager knows of its directory, and how a save or a rollback changes that."""

from __future__ import annotations

import dataclasses
import functools
import math
import time
from collections.abc import Mapping, Sequence

from absl import logging

from tf_ckpt_ext._src import compat, errors
from tf_ckpt_ext._src.retention import best, ledger, policies, sparing, survey
from tf_ckpt_ext._src.retention.policies import History, Ranking, Saved
from tf_ckpt_ext._src.retention.sparing import Sparer, UntakenKeys
from tf_ckpt_ext._src.runtime import text, warn
from tf_ckpt_ext._src.storage import commit, files, layout, locate, reports, state_file
from tf_ckpt_ext._src.storage.bundle import Bundle, digest_of, is_intact
from tf_ckpt_ext._src.storage.view import DirectoryView


class CheckpointDirectory:
    def __init__(self, stem: str, retention: policies.Retention) -> None:
        """`stem` is an absolute prefix without its number."""
        self.path, self.series = files.split(stem)
        self.sparer = Sparer()
        self._retention = retention
        self._passed_over: set[str] = set()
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
            newest: locate.Newest[None] = locate.newest(self.path, series=self.series)
        except errors.CorruptCheckpointError:
            # Not None, which callers take for a fresh start: restoring this one says what is wrong.
            view = DirectoryView(self.path)
            damaged = locate.candidates(view, self.series)
            newest = locate.Newest(view, damaged[0], passed_over=[*self._passed_over, *damaged])
        self.continue_from(newest)
        return newest.view

    def continue_from(self, newest: locate.Newest) -> None:
        """Takes note of the newest intact checkpoint, and of those that were passed over."""
        self.latest = newest.prefix
        self._passed_over = set(newest.passed_over)
        self._read_history(newest.view)

    def _read_history(self, view: DirectoryView) -> None:
        now = time.time()
        state = view.state or state_file.StateFile([], last_preserved=now - 1)
        last_preserved = min(state.last_preserved, now)
        # As in TensorFlow, only what a manager has dated comes under retention.
        dated = dict(zip(state.prefixes, state.times, strict=False))
        own = [p for p in files.inside(dated, self.path) if self._is_of_series(p)]
        listed = {self._own(p): min(dated[p], now) for p in own if p not in self._passed_over}
        self.history = History(listed, last_preserved)
        wanted = self._retention.wanted(self.history, self.look(view))
        self._seen = dict.fromkeys(self._prefixes(view))
        self._seen.update((saved.prefix, saved.digest) for saved in self.on_disk)
        listed = {p: t for p, t in listed.items() if t > last_preserved or p in wanted}
        self.history = History(listed, last_preserved)

    def _is_of_series(self, prefix: str) -> bool:
        return layout.parse(prefix).series == self.series

    def _own(self, prefix: str) -> str:
        """Returns one spelling for a checkpoint of this directory."""
        return files.join(self.path, files.split(prefix)[1])

    def _prefixes(self, view: DirectoryView) -> set[str]:
        """The run's checkpoints, listed or not, without those that were damaged or rolled back."""
        names = {*view.v2_files, *(record.name for record in view.journals.values())}
        for record in view.journals.values():
            names.difference_update(record.set_aside)
        prefixes = set(self.history.listed)
        for prefix in map(view.path, names):
            name = layout.parse(prefix)
            if name.series == self.series and name.set_aside in (None, layout.BEST, layout.SPARED):
                prefixes.add(prefix)
        return prefixes

    def look(self, view: DirectoryView) -> list[Saved]:
        self.on_disk = self._survey.look(view, sorted(self._prefixes(view) - self._passed_over))
        return self.on_disk

    def recorded_ranking(self, metric: str) -> Ranking | None:
        return next((r for r in policies.rankings_of(self.on_disk) if r.metric == metric), None)

    def best(self, ranking: Ranking) -> str | None:
        view = DirectoryView(self.path)
        return best.find(view, self._survey, sorted(self._prefixes(view)), lambda _: ranking)

    def rank_by(self, ranking: Ranking) -> None:
        self._retention = dataclasses.replace(self._retention, ranking=ranking)

    def is_own(self, prefix: str) -> bool:
        return bool(files.inside([prefix], self.path))

    def after_restore(self, bundle: Bundle, untaken: UntakenKeys) -> None:
        """A run that restores another writer's checkpoint has taken that writer's run over."""
        if self.is_own(bundle.prefix) and self._is_of_series(bundle.prefix):
            self.sparer.after_restore(bundle, untaken)
            if self._is_foreign(Saved(self._own(bundle.prefix), digest=bundle.digest)):
                self.load()

    def _is_foreign(self, saved: Saved) -> bool:
        """Returns whether another has written it since this manager took stock."""
        return self._seen.get(saved.prefix, "") not in (None, saved.digest)

    def describe_new(self, number: int, step: int | None, metrics: Mapping[str, float]) -> Saved:
        """Describes a checkpoint that is about to be saved."""
        prefix = files.join(self.path, f"{self.series}-{number}")
        rules = self._retention.rules(self.on_disk, self._survey.unreadable)
        return Saved(prefix, layout.parse(prefix).step, step, metrics=metrics, rules=rules)

    def plan_save(self, new: Saved, staged: commit.Staged) -> commit.Update:
        """Runs under the directory's lock, when the new checkpoint has been staged."""
        prefix = new.prefix
        view = staged.view
        if self._passed_over:
            self._set_aside_damaged(view)
            view = DirectoryView(self.path)
        on_disk = list(self.look(view))
        stated = self._stated(view)
        foreign = {saved.prefix for saved in on_disk if self._is_foreign(saved)}
        # Another writer, or the user, may have deleted some.
        own = {
            p: t for p, t in self.history.listed.items() if p not in foreign and layout.exists(p)
        }
        self.history = self.history._replace(listed=own)
        others = {p: t for p, t in stated.items() if p in foreign}
        if rival := self._rival_of(prefix, stated, foreign):
            return self._plan_stale_save(prefix, rival, view)
        if others:
            self._warn_of_writer(list(others)[-1], f"Its own {prefix} is now the latest.")
        staged = dataclasses.replace(staged, view=view)
        return self._plan_next_save(new, staged, on_disk, others)

    def _rival_of(self, prefix: str, stated: dict[str, float], foreign: set[str]) -> str | None:
        """Returns another writer's checkpoint that is no earlier, or that has the same name."""
        latest = next(reversed(stated), "")
        if latest in foreign and layout.step_or_zero(latest) >= layout.step_or_zero(prefix):
            return latest
        return next((theirs for theirs in foreign if layout.is_same(theirs, prefix)), None)

    def _stated(self, view: DirectoryView) -> dict[str, float]:
        """Returns this series' checkpoints in the state file, with their times or else 0."""
        return {p: t for p, t in self._all_stated(view).items() if self._is_of_series(p)}

    def _all_stated(self, view: DirectoryView) -> dict[str, float]:
        if view.state is None:
            return {}
        times = dict(zip(view.state.prefixes, view.state.times, strict=False))
        inside = files.inside(view.state.prefixes, self.path)
        return {self._own(prefix): times.get(prefix, 0.0) for prefix in inside}

    def _other_series(self, view: DirectoryView) -> dict[str, float]:
        """The part of the state file that belongs to managers with another `checkpoint_name`."""
        stated = self._all_stated(view).items()
        return {p: t for p, t in stated if not self._is_of_series(p) and view.paths(p)}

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
        stale = [*self._stale, self._own(name)]
        prune = []
        while len(stale) > (self._retention.max_to_keep or math.inf):
            prune += view.checkpoint_files(stale.pop(0))
        latest = next(reversed(self._stated(view)), theirs)
        note = functools.partial(self._note_stale_save, stale, latest)
        return commit.Update(None, prune, on_commit=[note], save_as=name)

    def _note_stale_save(self, stale: list[str], latest: str) -> None:
        self._stale = stale
        self.latest = latest

    def _plan_next_save(
        self, new: Saved, staged: commit.Staged, on_disk: list[Saved], others: Mapping[str, float]
    ) -> commit.Update:
        """`others` are another writer's checkpoints. They stay listed, and are never pruned."""
        prefix = new.prefix
        view = staged.view
        listed, on_disk, best_as = self._make_room(new, on_disk, view)
        history = self.history._replace(listed={**listed, prefix: time.time()})
        history, pruning = self._retention.prune(history, [*on_disk, new])
        plan = self.sparer.plan(staged, new, pruning, best_as)
        self._warn_of_backlog(on_disk, plan.to_delete)
        earlier = {**others, **history.listed}
        saved_at = earlier.pop(prefix)
        order = sorted(earlier, key=layout.step_or_zero) if others else earlier
        stated = {**self._other_series(view), **{p: earlier[p] for p in order}, prefix: saved_at}
        update = commit.Update(
            _state(history._replace(listed=stated)),
            on_commit=[functools.partial(self._note_save, new, history, on_disk, plan)],
            on_finish=functools.partial(self._note_files, new),
        )
        gone = list(plan.to_delete)
        if not plan.keep_overwritten_as:
            gone.append(prefix)
        return plan.added_to(update, view, reports.orphans(view, gone))

    def _note_save(
        self, new: Saved, history: History, others: Sequence[Saved], plan: sparing.Plan
    ) -> None:
        deleted = set(plan.to_delete)
        self.history = history
        self.latest = new.prefix
        self.on_disk = [saved for saved in [*others, new] if saved.prefix not in deleted]
        seen = {prefix: digest for prefix, digest in self._seen.items() if prefix not in deleted}
        seen[new.prefix] = None
        if plan.keep_overwritten_as:
            seen[self._own(plan.keep_overwritten_as)] = None
        self._seen = seen

    def _note_files(self, new: Saved, names: list[str]) -> None:
        digest = digest_of(files.read_or_empty(new.prefix + ".index"))
        self._seen[new.prefix] = digest
        statuses = [files.status(self._own(name)) for name in names]
        self._survey.add(new._replace(digest=digest), statuses)

    def _make_room(
        self, new: Saved, on_disk: list[Saved], view: DirectoryView
    ) -> tuple[dict[str, float], list[Saved], str | None]:
        """Returns the list and the checkpoints without the one that `new` overwrites.

        If that is a best one, they have it under another name, which is returned too.
        """
        listed = {p: t for p, t in self.history.listed.items() if not layout.is_same(p, new.prefix)}
        old = next((saved for saved in on_disk if layout.is_same(saved.prefix, new.prefix)), None)
        if old is None:
            return listed, on_disk, None
        rest = [saved for saved in on_disk if saved is not old]
        name = view.name_to_set_aside(new.prefix, layout.BEST)
        moved = old._replace(prefix=self._own(name))
        is_repeat = old.metrics == new.metrics
        if is_repeat or moved.prefix not in self._retention.best([*rest, moved, new]):
            return listed, rest, None
        return (
            {moved.prefix: self.history.listed.get(old.prefix, 0.0), **listed},
            [*rest, moved],
            name,
        )

    def _warn_of_backlog(self, on_disk: Sequence[Saved], doomed: Sequence[str]) -> None:
        is_ranked = any(saved.rules.best_metric in saved.metrics for saved in on_disk)
        for saved in on_disk:
            if saved.is_evaluated:
                continue
            is_doomed = saved.prefix in doomed
            lacks_metric = saved.has_report and not saved.has_best_metric
            # Of several reports, one with the metric may be yet to come.
            if lacks_metric and (is_doomed or not is_ranked):
                warn.once(
                    self,
                    "The report on %s lacks the best_metric, %r, so it counts as none. It has %s.",
                    saved.prefix,
                    saved.rules.best_metric,
                    text.some(sorted(saved.metrics), 9),
                )
            if is_doomed and self._retention.keep_unevaluated:
                warn.once(
                    self,
                    "More than keep_unevaluated=%d checkpoints have no report, so the oldest go "
                    "without one, first %s. The evaluator is slow, or is not running.",
                    self._retention.keep_unevaluated,
                    saved.prefix,
                )

    def _set_aside_damaged(self, view: DirectoryView) -> None:
        """All of them: once they are off the list, a later run would not know to spare them."""
        while self._passed_over:
            prefix = self._passed_over.pop()
            is_ours = files.inside([prefix], self.path) and view.checkpoint_files(prefix)
            if is_ours and not is_intact(prefix, view):  # It may only have been half copied.
                new_name = view.name_to_set_aside(prefix, layout.DAMAGED)
                view.rename(files.split(prefix)[1], new_name)
                logging.warning("Moved the damaged %s to %s.", prefix, view.path(new_name))

    def require_own(self, prefix: str) -> None:
        if self.is_own(prefix) and not self._is_of_series(prefix):
            raise ValueError(
                f"{prefix} is not of this manager, whose checkpoint_name is {self.series!r}. To "
                "go on from it, restore it and then save."
            )
        if not self.is_own(prefix):
            raise ValueError(
                f"{prefix} is not in this manager's directory, {self.path}. To go on from "
                "another run's checkpoint, restore it and then save."
            )

    def roll_back(self, prefix: str) -> None:
        """Makes `prefix` the latest checkpoint, and sets the later ones aside."""
        commit.roll_back(self.path, lambda: self._plan_rollback(self._own(prefix)))

    def _later_than(self, target: str, view: DirectoryView, spared: list[ledger.Entry]) -> set[str]:
        """Returns this run's checkpoints that were saved after `target`."""
        order = list(self._stated(view))
        positions = {
            p: position for position, p in enumerate(order) if not layout.parse(p).set_aside
        }

        def age(prefix: str) -> tuple[int, bool]:
            """A NAME.best was saved before NAME, wherever the state file lists it."""
            return layout.step_or_zero(prefix), not layout.parse(prefix).set_aside

        def is_later(prefix: str) -> bool:
            if prefix in positions and target in positions:
                return positions[prefix] > positions[target]
            return age(prefix) > age(target)

        earlier_runs = {view.path(e.name) for e in spared if e.reason == ledger.EARLIER_RUN}
        return set(filter(is_later, {*order, *self._prefixes(view) - earlier_runs}))

    def _plan_rollback(self, target: str) -> tuple[state_file.StateFile, dict[str, str], list[str]]:
        view = DirectoryView(self.path)
        self._read_history(view)
        spared = ledger.read(view).spared
        later = self._later_than(target, view, spared)
        listed = {p: t for p, t in self.history.listed.items() if p not in later and p != target}
        # Without a time, a checkpoint that had been kept for good still is.
        is_overdue = any(e.is_overdue and view.path(e.name) == target for e in spared)
        if is_overdue:
            listed[target] = time.time()
        else:
            listed[target] = self.history.listed.get(target, 0.0)
        listed = {**self._other_series(view), **listed}
        names = sorted(files.split(prefix)[1] for prefix in later)
        new_names = {name: view.name_to_set_aside(name, layout.ROLLED_BACK) for name in names}
        return _state(self.history._replace(listed=listed)), new_names, reports.orphans(view, later)


def _state(history: History) -> state_file.StateFile:
    return state_file.StateFile(
        [*history.listed], [*history.listed.values()], history.last_preserved
    )
