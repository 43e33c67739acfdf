"""Tells a writer's own run from the others in its directory."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from absl import logging

from tf_ckpt_ext._src import errors
from tf_ckpt_ext._src.retention import ledger as ledger_lib
from tf_ckpt_ext._src.retention import survey
from tf_ckpt_ext._src.retention.policies import Saved
from tf_ckpt_ext._src.storage import commit, files, layout
from tf_ckpt_ext._src.storage.bundle import Bundle
from tf_ckpt_ext._src.storage.view import DirectoryView

_STEP_KEYS = ("global_step", "step")


def numbered(view: DirectoryView, series: str) -> dict[str, int]:
    """Returns the numbers of a series' checkpoints by name, lowest first."""
    pairs = []
    for name in map(layout.as_written, view.checkpoint_names):
        parsed = layout.parse(name)
        if parsed.series == series and parsed.step is not None:
            pairs.append((name, parsed.step))
    return dict(sorted(pairs, key=lambda pair: pair[1]))


def newest_number(view: DirectoryView, series: str) -> int | None:
    """Returns the number that a series has reached, by its state file or else by its files."""
    for prefix in reversed(files.inside(view.catalog.listed, view.directory)):
        if layout.parse(prefix).series == series:
            return layout.parse(prefix).step
    return max(numbered(view, series).values(), default=None)


def has_gone_back(new: Saved, last: Saved, *, is_resumed: bool) -> bool:
    """Without a step counter or a restore, the numbers may be anything, such as rotating slots."""
    if new.step is not None and last.step is not None:
        return new.step < last.step
    return is_resumed and (new.number or 0) < (last.number or 0)


def furthest(view: DirectoryView, names: Sequence[str]) -> Saved | None:
    """Returns the readable checkpoint that got furthest. Of equals, the newer."""
    readable = survey.Survey().look(view, map(view.path, names))
    return max(readable, key=lambda saved: (saved.progress, saved.written), default=None)


def unlisted_beyond(view: DirectoryView, series: str, number: int) -> list[str]:
    """Returns the names of those beyond `number` that the state file and the ledger do not know."""
    number = max(number, newest_number(view, series) or 0)
    known = {files.split(prefix)[1] for prefix in view.catalog.listed}
    known.update(entry.name for entry in ledger_lib.read(view).spared)
    return [name for name, n in numbered(view, series).items() if n > number and name not in known]


def warn_if_step_went_back(staged: commit.Staged) -> None:
    """For a name without a number, which is overwritten."""
    with contextlib.suppress(errors.CheckpointError):
        old = _stored_step(Bundle(staged.prefix, staged.view))
        if not old:
            return
        new = _stored_step(Bundle(staged.staged_prefix))
        if new is not None and new < old:
            logging.warning(
                "%s was at step %d, and is overwritten with step %d. If this run was to resume, "
                "it has not been restored, or an initializer ran after the restore.",
                staged.prefix,
                old,
                new,
            )


def _stored_step(bundle: Bundle) -> int | None:
    for key in _STEP_KEYS:
        entry = bundle.entries.get(key)
        if entry and entry.dtype.is_integer and not entry.shape:
            return int(next(bundle.elements([key]))[1][0])
    return None
