"""Finds the model that a run's directory stands for, and notices a half-made copy."""

from __future__ import annotations

from tf_ckpt_ext._src import errors
from tf_ckpt_ext._src.fit import final_model, progress
from tf_ckpt_ext._src.storage import layout
from tf_ckpt_ext._src.storage.bundle import Bundle


def resolve_run(newest: Bundle) -> Bundle:
    """Returns the model that a directory stands for, given its newest intact checkpoint.

    Raises:
        CorruptCheckpointError: That is not the end of the run, as in a half-made copy.
    """
    model = final_model.stored_after(newest)
    if model is newest and (lack := _what_is_lacking(newest)):
        raise errors.CorruptCheckpointError(
            f"{newest.view.directory} is not a whole run: {lack}. Copy it again. To load "
            f"{newest.prefix} all the same, pass that path."
        )
    return model


def _what_is_lacking(newest: Bundle) -> str | None:
    view = newest.view
    series, number, _ = layout.parse(newest.prefix)
    later = []
    for prefix in view.catalog.listed[-1:] or view.catalog.scanned:
        if layout.parse(prefix).series == series and layout.step_or_zero(prefix) > (number or 0):
            later.append(prefix)
    if later:
        return f"its latest checkpoint, {later[-1]}, is missing or damaged"
    if final_model.is_noted(view):
        return (
            f"it lacks the model that tce.fit returned, {final_model.prefix_beside(newest.prefix)}"
        )
    if view.state is None and progress.KEY in newest.entries:
        return "it has no state file, which would say which checkpoint is the last"
    return None
