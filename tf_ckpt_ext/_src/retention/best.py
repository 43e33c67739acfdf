"""Names the best checkpoint, and never another in its place."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tf_ckpt_ext._src import errors
from tf_ckpt_ext._src.retention import policies, survey
from tf_ckpt_ext._src.retention.policies import Ranking, Saved
from tf_ckpt_ext._src.storage import locate
from tf_ckpt_ext._src.storage.bundle import Bundle
from tf_ckpt_ext._src.storage.reports import Reports
from tf_ckpt_ext._src.storage.view import DirectoryView


def find(
    view: DirectoryView,
    looker: survey.Survey,
    prefixes: Sequence[str],
    ranking_for: Callable[[list[Saved]], Ranking],
) -> str | None:
    """Returns the best of `prefixes`, or None if none has the metric.

    Raises:
        CorruptCheckpointError: One that may be the best is damaged, or its report is.
    """
    on_disk = looker.look(view, prefixes)
    suspects = set(policies.contenders(looker.unreadable, on_disk))
    suspects.update(filter(Reports(view).has_any, looker.unreadable))
    suspects.update(saved.prefix for saved in on_disk if saved.has_unreadable_report)
    on_disk = [saved for saved in on_disk if saved.prefix not in suspects]
    for prefix in sorted(suspects):
        try:  # This read waits for a writer, whose passing work may have looked like damage.
            on_disk.append(locate.read(prefix, _describe))
        except errors.CheckpointNotFoundError:
            continue
        except errors.CorruptCheckpointError as error:
            raise type(error)(
                f"{prefix} may be the best checkpoint. {error} To rank the others, delete it."
            ) from None
    if on_disk and (best := ranking_for(on_disk).best(on_disk)):
        return best[0].prefix
    return None


def _describe(bundle: Bundle) -> Saved:
    saved = survey.with_reports(survey.describe(bundle), Reports(bundle.view))
    if saved.has_unreadable_report:
        raise errors.CorruptCheckpointError("A report on it is damaged: evaluate it again.")
    return saved
