"""A Saver's restore in eager mode: reads and checks, and leaves the assigning to its caller."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from tf_ckpt_ext._src.restore import match_names as keys
from tf_ckpt_ext._src.state import assignment, checks
from tf_ckpt_ext._src.storage import index, metadata
from tf_ckpt_ext._src.storage.bundle import Bundle, TensorRequest


def prepare(
    bundle: Bundle,
    saveables: Sequence[Any],
    *,
    reshape: bool,
    on_pipeline_change: str,
    wholes: Iterable[str],
    custom_read: Any,
) -> list[assignment.Step]:
    """`custom_read`, if not None, reads all the tensors from a prefix in a user's own way."""
    wants = [checks.wants(saveable, reshape) for saveable in saveables]
    wanted = list(itertools.chain.from_iterable(wants))
    stored: dict[str, str | None] = {}
    if custom_read:
        # It may rename or convert, so only what it returns can be checked.
        with bundle.explaining():
            tensors = list(custom_read(tf.constant(bundle.kernel_prefix)))
        found = [
            checks.misfit(want._replace(slice_spec=""), index.Entry(t.dtype, tuple(t.shape), 0))
            for want, t in zip(wanted, tensors, strict=True)
            if not want.slice_spec
        ]
        checks.require_none(list(filter(None, found)), bundle.prefix)
    else:
        stored = keys.match(wanted, bundle, (own[0].key for own in wants if len(own) == 1), wholes)
        tensors = bundle.read(
            [
                TensorRequest(key, want.slice_spec, host=want.host)
                for want in wanted
                if (key := stored.get(want.key, want.key)) is not None
            ]
        )
    remaining = iter(tensors)
    read_note = functools.partial(metadata.read, bundle)
    return [
        assignment.step(
            saveable, [next(remaining) for _ in own], read_note, on_pipeline_change, reshape
        )
        for saveable, own in zip(saveables, wants, strict=True)
        if not stored or all(stored.get(want.key, "") is not None for want in own)
    ]
