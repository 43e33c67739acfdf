"""Checks a distributed dataset's position on all workers together, whatever their number."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from tf_ckpt_ext._src.data.cursor import Element
from tf_ckpt_ext._src.data.description import Description
from tf_ckpt_ext._src.runtime import cluster
from tf_ckpt_ext._src.saveables.positions import PipelineDiff

_MODULUS = 1 << 64


def sum_of_rows(element: Element) -> int:
    """A digest of this worker's rows, such that those of all workers add up to the global one."""
    total = 0
    for place, leaf in enumerate(tf.nest.flatten(element)):
        for part in leaf.values if isinstance(leaf, tf.distribute.DistributedValues) else [leaf]:
            if isinstance(part, tf.Tensor):
                rows = part
            else:
                rows = getattr(part, "flat_values", None)
            if rows is None:
                rows = getattr(part, "values", None)
            if rows is not None and rows.dtype.is_numpy_compatible and rows.shape.num_elements():
                with tf.device("CPU:0"):
                    digests = tf.fingerprint(rows if rows.shape.rank else rows[None]).numpy()
                total += (2 * place + 1) * int(digests.view("<u8").sum(dtype=np.uint64))
    return total % _MODULUS


def added_up(of_workers: Sequence[Sequence[int]]) -> list[int]:
    """For each of the last elements, oldest first."""
    columns = zip(*(sums[::-1] for sums in of_workers), strict=False)
    return [sum(column) % _MODULUS for column in columns][::-1]


def layout_change(saved: Description, live: Description) -> str | None:
    for what in ("workers", "replicas"):
        if saved.get(what) not in (None, live[what]):
            return f"the number of {what} was {saved[what]}, is {live[what]}"
    return None


def only_element_type(pipeline: Description) -> Description:
    return {key: value for key, value in pipeline.items() if key == "element_type"}


def compare(saved: Sequence[int], recent: Sequence[Element], layout: str) -> PipelineDiff | None:
    """`saved` is this worker's part of what the `recent` elements of all must add up to."""

    def differences() -> list[int]:
        return added_up([saved, [-sum_of_rows(element) for element in recent]])

    if not any(added_up(cluster.gather("global batches", differences))):
        return None
    reason = (
        f"{layout}, and the global batches are not the same. They are with DATA sharding, and with "
        "a function that shuffles before it shards"
    )
    return PipelineDiff([reason])


def agreed(find: Callable[[], PipelineDiff | None]) -> PipelineDiff | None:
    """Returns the change that any worker finds.

    If some restarted and others not, they would hang.
    """
    if cluster.workers() == 1:
        return find()
    findings = cluster.gather("data", lambda: (change := find()) and change[:3])
    changes = {rank: PipelineDiff(*change) for rank, change in enumerate(findings) if change}
    is_common = all(change == findings[0] for change in findings)
    reasons = [
        reason if is_common else f"on worker {rank}, {reason}"
        for rank, change in changes.items()
        for reason in change.reasons
    ]
    can_ignore = all(change.can_ignore for change in changes.values())
    obstacle = max((change.restart_obstacle for change in changes.values()), default="")
    if not changes:
        return None
    return PipelineDiff(list(dict.fromkeys(reasons)), can_ignore, obstacle)
