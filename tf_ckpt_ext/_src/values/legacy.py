"""What the States of releases 0.2 and 0.3 lack."""

from __future__ import annotations

from tf_ckpt_ext._src import compat


def was_never_saved(field: str) -> bool:
    """They took any field that is named like TensorFlow's bookkeeping for that."""
    return field.startswith(compat.TRACKING_PREFIX)
