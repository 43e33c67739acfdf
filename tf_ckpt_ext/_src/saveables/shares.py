"""What differs between workers: how it is kept in the chief's checkpoint, and read back."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from absl import logging

from tf_ckpt_ext._src import errors
from tf_ckpt_ext._src.runtime import cluster, text
from tf_ckpt_ext._src.saveables import naming
from tf_ckpt_ext._src.storage import index, records

KEY = records.PREFIX + "workers"
# `keys` are those for which some worker has a value of its own.
RECORD = records.Kind({"workers": int, "keys": [str]})
PREFIX = records.PREFIX + "worker-"


def key_for(rank: int, key: str) -> str:
    return f"{PREFIX}{rank}/{key}"


def are_own(record: records.Record | None) -> bool:
    """Returns whether each worker reads what it saved. Otherwise all read the chief's values."""
    return cluster.workers() == (record["workers"] if record else 1)


def own_keys(record: records.Record | None, entries: Mapping[str, index.Entry]) -> dict[str, str]:
    """Returns where this worker's values are stored, by the keys that the chief's have."""
    keys = record["keys"] if record and are_own(record) else []
    stored = {key: key_for(cluster.rank(), key) for key in keys}
    return {key: own for key, own in stored.items() if own in entries}


def refuse_lost(saved_on: int, keys: Iterable[str], prefix: str, *, strict: bool) -> None:
    """For state that was each worker's own, on another number of workers."""
    names = list(dict.fromkeys(map(naming.path_of, keys)))
    if not names:
        return
    message = (
        f"{prefix} was saved on {saved_on} workers, and there are {cluster.workers()} now. Each "
        f"had its own {text.some(names, 8)}."
    )
    if strict and cluster.is_worker():
        raise errors.MismatchError(
            f"{message} Nothing was restored. Pass strict=False to give all the chief's."
        )._with_tf_types(AssertionError)
    if strict or cluster.is_worker():
        logging.warning("%s The chief's is restored.", message)
