"""How any position in input data is restored, and what `on_pipeline_change` does about a change."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import tensorflow as tf
from absl import logging

from tf_ckpt_ext._src import errors
from tf_ckpt_ext._src.runtime import text
from tf_ckpt_ext._src.runtime.interrupts import Action
from tf_ckpt_ext._src.saveables.options import RestoreOptions

_REASON = "_tf_ckpt_reason"
STOCK_PHRASE = "Make sure the dataset definition has not changed"


class PipelineDiff(NamedTuple):
    """How the live data differs from that in which a position was saved."""

    reasons: Sequence[str]
    can_ignore: bool = False  # Whether the position still means something.
    restart_obstacle: str = ""  # What must be done before the data can start afresh.
    stock_types: tuple[type, ...] = ()  # Of the error that TensorFlow raises in this case.
    stock_phrase: str = ""
    advises_ignore: bool = True  # False where ignoring is allowed, but likely to fail.


class SeekPlan(NamedTuple):
    """The way to a saved position. Preparing one changes nothing."""

    seek: Callable[[], PipelineDiff | None]  # Returns a change that shows only on the way.
    change: PipelineDiff | None = None  # One that is known before.
    restart: Action = lambda: None  # Goes to the start, where data that has not been read is.
    undo_from_here: Callable[[], Action] = lambda: lambda: None  # Returns the way back.
    reads: Sequence[tf.Variable] = ()  # These must have their restored values first.
    restart_epoch: Action | None = None  # Goes to the saved epoch's start, if it counts epochs.

    def checked(self, name: str, options: RestoreOptions) -> SeekPlan:
        """Raises for the known change, or gives a move that deals with any as `options` say."""
        keeps_epoch = options.on_pipeline_change == "restart_epoch"
        if keeps_epoch and self.restart_epoch:
            restart = self.restart_epoch
        else:
            restart = self.restart
        if not applies(self.change, name, options):
            return self._replace(seek=restart, reads=())  # type: ignore[arg-type]

        def seek() -> None:
            if not applies(self.seek(), name, options):
                restart()

        return self._replace(seek=seek)


def applies(change: PipelineDiff | None, name: str, options: RestoreOptions) -> bool:
    """Returns whether a saved position is to be taken. If False, the data is to start afresh."""
    if change is None or (options.on_pipeline_change == "ignore" and change.can_ignore):
        return True
    if not options.on_pipeline_change.startswith("restart"):
        raise refusal(change, name) from None
    if change.restart_obstacle:
        raise refusal(change, name, change.restart_obstacle) from None
    what = "it" if options.on_pipeline_change == "restart" else "its epoch"
    logging.warning(
        "The pipeline of %s changed, so %s starts afresh: %s", name, what, change.reasons[0]
    )
    return False


def refusal(change: PipelineDiff, name: str, advice: str = "") -> errors.PipelineChangedError:
    """Returns the error for a change. Its advice is by default on `on_pipeline_change`."""
    ignore = ""
    if change.can_ignore and change.advises_ignore:
        ignore = ', or "ignore" to load the position anyway'
    advice = (
        advice
        or (
            'Pass on_pipeline_change="restart" to restore the rest and start the data afresh, '
            f'"restart_epoch" to read only the current epoch again{ignore}. '
            f"{change.restart_obstacle}"
        ).rstrip()
    )
    lines = [
        f"The pipeline of {name} is not the one that was saved. Nothing was restored.",
        *(f"  {text.printable(reason)}" for reason in change.reasons),
        advice,
    ]
    error = errors.PipelineChangedError("\n".join(lines))
    phrase = change.stock_phrase
    if STOCK_PHRASE not in phrase:
        phrase = f"{phrase} {STOCK_PHRASE}.".lstrip()
    error = error._with_tf_types(*change.stock_types, phrase=phrase)
    setattr(error, _REASON, change.reasons[0])
    return error


def reason_for(error: Exception) -> str:
    """Returns the cause of an error. For a changed pipeline, it comes without the advice."""
    for candidate in (error, error.__context__):  # tf.train.Checkpoint raises a new error.
        if hasattr(candidate, _REASON):
            return getattr(candidate, _REASON)
    return str(error)
