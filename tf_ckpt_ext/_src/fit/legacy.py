"""Goes on with the runs that `fit` began under releases 0.2 and 0.3."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np
import tensorflow as tf
from absl import logging

from tf_ckpt_ext._src.fit import model_settings
from tf_ckpt_ext._src.fit.logs import csv_rows
from tf_ckpt_ext._src.fit.logs.csv_rows import Row
from tf_ckpt_ext._src.objects import changes, settings
from tf_ckpt_ext._src.objects.settings import Key, Settings
from tf_ckpt_ext._src.runtime import digests, text
from tf_ckpt_ext._src.storage import records

_SAMPLED_DIGEST = "the digest of the arrays"
_SAMPLED_ROWS = 1024


def has_flat_settings(record: str) -> bool:
    """Returns whether a record that `changes.decode` has taken is release 0.3's."""
    return bool(record) and json.loads(record)["version"] == 1


def flat_keyed(
    kind: str, owner: str, values: Mapping[str, object], names: Collection[str]
) -> Settings:
    """Release 0.3 stored one text for each option, and only the length of a long list."""
    flat = {}
    for name, value in values.items():
        described = settings.as_scalar(value, names)
        if isinstance(described, str):
            described = re.sub(r"(?<=\d values) with digest \w+", "", described)
        flat[Key(kind, owner, str(name))] = described
    return flat


def with_numbers(flat: Settings, today: Settings) -> Settings:
    """Returns flat settings with all of today's numbers, so that those can still be assigned."""
    numbers = {key: value for key, value in today.items() if not isinstance(value, str)}
    return {**flat, **numbers}


def phase_digest(model: tf.keras.Model) -> str:
    """Returns the digest by which release 0.3 knew a phase of training."""
    flat = model_settings.describe_model(model, flat_keyed)
    return digests.short(changes.encode(flat, version=1))


def array_identity(
    saved: Mapping[str, object], count: int, gather: Callable[[np.ndarray], object]
) -> dict[str, str]:
    """Returns the digest of a sample of the rows, if that is what release 0.2 has stored."""
    if _SAMPLED_DIGEST not in saved:
        return {}
    sample = gather(np.arange(0, count, max(1, count // _SAMPLED_ROWS)))
    return {_SAMPLED_DIGEST: digests.digest_tensors(sample)}


def csv_notes(notes: records.Record, content: bytes, saved: bytes | None, epoch: int) -> list[Row]:
    """Release 0.3 noted the byte at which each row starts, and release 0.2 noted nothing."""
    starts = [row[:2] for row in notes.get("rows") or ()]
    if saved is not None and not notes:
        starts = [(epoch, len(saved))]
    return [csv_rows.next_row(csv_rows.split(content[:start]), e, None) for e, start in starts]


def warn_of_unsaved_losses(paths: Sequence[str], prefix: str) -> None:
    logging.warning("%s is of release 0.2, which did not save %s.", prefix, text.some(paths))
