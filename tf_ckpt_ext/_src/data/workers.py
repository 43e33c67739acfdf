"""Checks a distributed dataset's position on all workers together, whatever their number."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from tf_ckpt_ext._src.data.cursor import Element
from tf_ckpt_ext._src.data.inspection.description import Description
from tf_ckpt_ext._src.runtime import cluster
from tf_ckpt_ext._src.saveables.positions import PipelineDiff

_MODULUS = 1 << 64


def sum_of_rows(element: Element) -> int:
    """A digest of this worker's rows, such that those of all workers add up to the global one."""
    total = 0
    for index, leaf in enumerate(tf.nest.flatten(element)):
        parts = leaf.values if isinstance(leaf, tf.distribute.DistributedValues) else [leaf]
        for part in parts:
            total += (2 * index + 1) * _sum_of_fingerprints(part)
    return total % _MODULUS


def _sum_of_fingerprints(part: object) -> int:
    """Of a tensor's rows, or of the values of a ragged or a sparse one."""
    rows = part
    if not isinstance(part, tf.Tensor):
        rows = getattr(part, "flat_values", getattr(part, "values", None))
    if not isinstance(rows, tf.Tensor) or not rows.dtype.is_numpy_compatible:
        return 0
    if not rows.shape.num_elements():
        return 0
    with tf.device("CPU:0"):
        fingerprints = tf.fingerprint(rows if rows.shape.rank else rows[None]).numpy()
    return int(fingerprints.view("<u8").sum(dtype=np.uint64))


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

    def find_as_json() -> Sequence[object]:
        change = find()
        if change is None:
            return [[], True, ""]
        return [list(change.reasons), change.can_ignore, change.restart_obstacle]

    findings = cluster.gather("data", find_as_json)
    is_common = findings.count(findings[0]) == len(findings)
    reasons_by_rank, can_ignore, obstacles = zip(*findings, strict=True)
    reasons = []
    for rank, own_reasons in enumerate(reasons_by_rank):
        where = "" if is_common else f"on worker {rank}, "
        reasons += [where + reason for reason in own_reasons]
    if not reasons:
        return None
    return PipelineDiff(list(dict.fromkeys(reasons)), all(can_ignore), max(obstacles))
