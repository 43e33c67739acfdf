"""What a save deletes: what its writer's rules drop, but for what is irreplaceable."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from typing import NamedTuple

from absl import logging

from tf_ckpt_ext._src import errors
from tf_ckpt_ext._src.retention import ledger as ledger_lib
from tf_ckpt_ext._src.retention import runs, survey
from tf_ckpt_ext._src.retention.divergence import Lineage
from tf_ckpt_ext._src.retention.ledger import EARLIER_RUN, LAST_FINITE, UNTAKEN, Ledger
from tf_ckpt_ext._src.retention.policies import Pruning, Saved
from tf_ckpt_ext._src.runtime import text, warn
from tf_ckpt_ext._src.saveables import naming
from tf_ckpt_ext._src.storage import commit, files, layout
from tf_ckpt_ext._src.storage.bundle import Bundle
from tf_ckpt_ext._src.storage.view import DirectoryView

# Gives the keys of a restored checkpoint that the program may not have taken, by now.
UntakenKeys = Callable[[], Iterable[str]]


class Plan(NamedTuple):
    """What a commit has to do for retention."""

    to_delete: list[str]  # Prefixes.
    keep_overwritten_as: str | None
    side_files: Mapping[str, bytes]
    on_commit: Callable[[], None]

    def added_to(
        self, update: commit.Update, view: DirectoryView, also_prune: Iterable[str]
    ) -> commit.Update:
        doomed = []
        for prefix in self.to_delete:
            doomed += view.checkpoint_files(prefix)
        return dataclasses.replace(
            update,
            prune=[*doomed, *also_prune],
            on_commit=[*update.on_commit, self.on_commit],
            keep_overwritten_as=self.keep_overwritten_as,
            side_files=self.side_files,
        )


class Sparer:
    """Follows one writer in one directory, and spares what it could not make again."""

    def __init__(self) -> None:
        self.lineage = Lineage()
        self._last: dict[str, Saved] = {}  # By series: what it last saved or restored.
        self._untaken: tuple[str, str, UntakenKeys] | None = None  # With the name and the digest.
        self._resumed: set[str] = set()  # The series that it has restored.
        self._copied_in: set[str] = set()  # Names.

    def after_restore(self, bundle: Bundle, untaken: UntakenKeys) -> None:
        """Takes note of a restore from this directory."""
        name = layout.as_written(files.split(bundle.prefix)[1])
        series, number, _ = layout.parse(name)
        self._resumed.add(series)
        self._last[series] = Saved(name, number)
        with contextlib.suppress(errors.CheckpointError):
            self._last[series] = survey.describe(bundle)
        self._untaken = (name, bundle.digest, untaken)
        self.lineage.start_from([name])
        self._go_on_from(bundle.view, series, number)

    def _go_on_from(self, view: DirectoryView, series: str, number: int | None) -> None:
        if number is None:
            return
        numbers = runs.numbered(view, series)
        self.lineage.add_ancestors(name for name in numbers if numbers[name] < number)
        later = runs.unlisted_beyond(view, series, number)
        if set(later) - self._copied_in:
            logging.warning(
                "This run goes on at number %d. %s also holds the later %s, which its state file "
                "does not list. To go on from there, restore that by its path.",
                number,
                view.directory,
                text.some(reversed(later)),
            )
        self._copied_in.update(later)

    def plan(
        self, staged: commit.Staged, new: Saved, pruning: Pruning, kept_as: str | None = None
    ) -> Plan:
        """Plans a save's retention, under the directory's lock.

        Args:
            staged: The new checkpoint.
            new: Its number and its step.
            pruning: What the writer's own rules drop and keep.
            kept_as: The name under which those rules keep a checkpoint that is overwritten.
        """
        view = staged.view
        name = files.split(staged.prefix)[1]
        ledger = ledger_lib.read(view)
        before = ledger.encode()
        overdue = [view.path(entry.name) for entry in ledger.spared if entry.is_overdue]
        non_finite = self.lineage.non_finite_keys(staged)

        self._spare_earlier_run(ledger, staged, new)
        self._spare_last_finite(ledger, staged, non_finite, pruning)
        self._spare_untaken(ledger, staged)
        kept_as = self._keep_overwritten(ledger, staged, kept_as)

        unwanted = _respelled(pruning.dropped, view).union(overdue)
        if unwanted:
            unwanted -= _respelled([*pruning.kept, staged.prefix], view)
        irreplaceable = {view.path(entry.name) for entry in ledger.spared}
        to_delete = unwanted - irreplaceable

        for prefix in unwanted & irreplaceable:
            ledger.amend(files.split(prefix)[1], is_overdue=True)
        after = ledger.encode()

        side_files = {}
        if after != before:
            side_files[ledger_lib.FILE] = after
        note = functools.partial(self._note_save, name, new, non_finite, to_delete)
        return Plan(sorted(to_delete), kept_as, side_files, note)

    def _note_save(self, name: str, new: Saved, non_finite: Set[str], deleted: Set[str]) -> None:
        self._last[layout.parse(name).series] = new
        self._untaken = None
        self._copied_in.discard(name)
        self.lineage.advance(name, non_finite, [files.split(prefix)[1] for prefix in deleted])

    def _spare_earlier_run(self, ledger: Ledger, staged: commit.Staged, new: Saved) -> None:
        view = staged.view
        series = layout.parse(staged.prefix).series
        last = self._last.get(series)
        if new.number is None:
            if last is None or self._untaken:
                runs.warn_if_step_went_back(staged)
            return
        if last:
            is_new_run = runs.has_gone_back(new, last, is_resumed=series in self._resumed)
        else:
            is_new_run = _starts_over(staged, new.number, runs.newest_number(view, series))
        if is_new_run:
            self.lineage.start_from([])
            self._copied_in.clear()
            self._meet_earlier_run(ledger, staged, last)
        elif last is None:
            self._go_on_from(view, series, new.number)

    def _meet_earlier_run(self, ledger: Ledger, staged: commit.Staged, last: Saved | None) -> None:
        series = layout.parse(staged.prefix).series
        names = list(runs.numbered(staged.view, series))
        if entry := ledger.find(EARLIER_RUN, series):
            names.append(entry.name)
        furthest = runs.furthest(staged.view, names)
        if furthest is None:
            return
        ledger.spare(EARLIER_RUN, furthest.prefix)
        cause = "This run has restored nothing from its directory"
        if last:
            cause = "The step has gone back, as when an initializer runs after a restore"
        warn.once(
            self,
            "%s, so %s becomes the latest. Of the earlier run, %s is spared: restore it to go on "
            "from there, or delete its files to let it go.",
            cause,
            staged.prefix,
            furthest.prefix,
        )

    def _spare_last_finite(
        self, ledger: Ledger, staged: commit.Staged, non_finite: Set[str], pruning: Pruning
    ) -> None:
        name = files.split(staged.prefix)[1]
        ledger.non_finite.pop(name, None)
        entry = ledger.find(LAST_FINITE, layout.parse(name).series)
        if entry and layout.step_or_zero(entry.name) <= layout.step_or_zero(name):
            if not non_finite.isdisjoint(entry.diverged_keys):
                ledger.non_finite[name] = ledger_lib.fingerprint(staged.staged_prefix)
                return
            ledger.spared.remove(entry)
        diverged = self.lineage.diverged(non_finite, pruning.dropped, staged.view)
        last_finite = diverged and self.lineage.last_finite(diverged, staged.view)
        if not last_finite:
            return
        ledger.non_finite[name] = ledger_lib.fingerprint(staged.staged_prefix)
        ledger.spare(LAST_FINITE, last_finite, sorted(diverged))
        if warn.is_new(self, frozenset(diverged)):
            logging.warning(
                "%s holds NaN or infinity in %s. The last finite checkpoint, %s, is spared until "
                "a finite one follows: roll back to it, or delete its files to let it go.",
                staged.prefix,
                text.some(map(naming.path_of, sorted(diverged))),
                last_finite,
            )

    def _spare_untaken(self, ledger: Ledger, staged: commit.Staged) -> None:
        if self._untaken is None:
            return
        name, digest, untaken = self._untaken
        restored = staged.view.path(name)
        with contextlib.suppress(errors.CheckpointError):  # It may be gone.
            lost = _missing_from(staged.staged_prefix, set(untaken()))
            if lost and Bundle(restored, staged.view).digest == digest:
                ledger.spare(UNTAKEN, restored)
                logging.warning(
                    "%s is spared, since it has values that this program did not take: %s. Delete "
                    "its files to let it go.",
                    restored,
                    text.some(map(naming.path_of, lost)),
                )

    def _keep_overwritten(
        self, ledger: Ledger, staged: commit.Staged, kept_as: str | None
    ) -> str | None:
        """Returns a new name for the checkpoint that this save overwrites, if that must stay."""
        name = files.split(staged.prefix)[1]
        is_spared = any(entry.name == name for entry in ledger.spared)
        if not (is_spared or name in self._copied_in) or not staged.view.paths(staged.prefix):
            return kept_as
        if _is_same_again(staged):
            ledger.amend(name, is_overdue=False)
            return kept_as
        new_name = kept_as or staged.view.name_to_set_aside(name, layout.SPARED)
        ledger.amend(name, name=new_name, is_overdue=not kept_as)
        logging.warning(
            "The spared %s is now %s, since its name is needed.", staged.prefix, new_name
        )
        return new_name


def _respelled(prefixes: Sequence[str], view: DirectoryView) -> set[str]:
    """Spells those in the view's directory as the view does."""
    inside = files.inside(prefixes, view.directory)
    return set(prefixes).difference(inside).union(view.path(files.split(p)[1]) for p in inside)


def _is_same_again(staged: commit.Staged) -> bool:
    """Returns whether a save overwrites a checkpoint with the very same values."""
    return ledger_lib.fingerprint(staged.prefix) == ledger_lib.fingerprint(staged.staged_prefix)


def _starts_over(staged: commit.Staged, number: int, newest: int | None) -> bool:
    """Returns whether a writer's first save falls among the numbers of an earlier run."""
    if newest is None or number > newest:
        return False
    # After a restore by other means, a managed session saves the newest again.
    return not (layout.parse(staged.prefix).step == newest and _is_same_again(staged))


def _missing_from(prefix: str, keys: set[str]) -> list[str]:
    """A table's one key in the object graph stands for the keys that start with it."""
    if not keys:
        return []
    stored = Bundle(prefix).entries.keys()
    others = stored - keys
    missing = []
    for key in sorted(keys - stored):
        if not any(other.startswith(key) for other in others):
            missing.append(key)
    return missing
