"""Which checkpoints a Saver keeps. Nothing here touches a file."""

from __future__ import annotations

Dated = list[tuple[str, float]]  # Prefixes with their times, oldest first, as a Saver keeps them.


def prune_for_saver(
    kept: Dated, max_to_keep: int, every_n_hours: float, next_preserved: float, *, catch_up: bool
) -> tuple[Dated, list[str], float]:
    """The rule of `tf.compat.v1.train.Saver`, which drops one checkpoint for each save.

    With `catch_up`, all above the limit go. The first checkpoint after the time `next_preserved`
    stays on disk for good. Returns those kept, those to delete, and the next such time.
    """
    excess = max(0, len(kept) - max_to_keep) if max_to_keep else 0
    count, doomed = excess if catch_up else min(excess, 1), []
    for prefix, saved_at in kept[:count]:
        if saved_at > next_preserved:
            next_preserved += every_n_hours * 3600
        else:
            doomed.append(prefix)
    return kept[count:], doomed, next_preserved
