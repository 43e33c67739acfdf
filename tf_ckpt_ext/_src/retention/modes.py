"""Which end of a metric is best."""

from __future__ import annotations

import re
from collections.abc import Iterable

from tf_ckpt_ext._src import compat

# The words in the names of Keras's metrics.
_MIN = "loss|error|crossentropy|divergence|hinge|poisson|logcosh|r?mse|mae|mape|msle"
_MAX = (
    "acc|accuracy|auc|precision|recall|sensitivity|specificity|f1|fbeta|r2|io_?u|correlation"
    "|cosine_similarity"
)
# Words that may turn a metric around, as in "neg_loss" or "accuracy_drop".
_TURNING = "neg|negative|minus|inv|inverse|drop|gain|gap|delta|diff|reduction|improvement|std"


class UnknownModeError(ValueError):
    """Nothing says whether a metric is to be high or low."""


def resolve(
    metric: str,
    given: str | None = None,
    *,
    objects: Iterable[object] = (),
    recorded: str | None = None,
    argument: str = "best_mode",
) -> str:
    """Returns "min" or "max".

    Args:
        metric: The metric's name.
        given: What the user has passed as `argument`.
        objects: Among them may be the Keras metric of that name, which knows its direction.
        recorded: The mode that the run has used so far.
        argument: For the error.
    """
    if given in ("min", "max"):
        return given
    mode = own_direction(metric, objects) or by_name(metric) or recorded
    if mode is None:
        raise UnknownModeError(
            f"It is not known whether a higher {metric!r} is better. "
            f'Pass {argument}="min" or "max".'
        )
    return mode


def own_direction(metric: str, objects: Iterable[object]) -> str | None:
    """Keras logs a metric under its name, or with "val_" or an output's name before that."""
    metrics = [obj for obj in objects if isinstance(obj, compat.KerasMetric)]
    named = [obj for obj in metrics if f"_{metric}".endswith(f"_{obj.name}")]
    named.sort(key=lambda obj: -len(obj.name))
    return next(filter(None, map(compat.best_mode_of, named)), None)


def by_name(metric: str) -> str | None:
    """Returns the mode of a metric that is named like one of Keras's, if that leaves no doubt."""

    def has(words: str) -> bool:
        return bool(re.search(rf"(?<![a-z])({words})(?![a-z])", metric, re.IGNORECASE))

    if has(_TURNING):
        return None
    if has("loss$") or (has(_MIN) and not has(_MAX)):
        return "min"
    if has(_MAX) and not has(_MIN):
        return "max"
    return None
