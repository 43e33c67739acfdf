"""Puts values that have been read and checked into the live objects."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.state import checks
from tf_ckpt_ext._src.state import saveables as saveables_lib


class Step(NamedTuple):
    saveable: Any
    run: saveables_lib.Action


def step(
    saveable: Any,
    tensors: Sequence[tf.Tensor],
    read_note: Callable[[str], Any],
    on_pipeline_change: str,
    reshape: bool = False,
) -> Step:
    """Makes the last checks for one saveable. Changes nothing."""
    if isinstance(saveable, saveables_lib.DataPosition):
        note = read_note(saveable._note_key)
        return Step(saveable, saveable._prepare(tensors, note, on_pipeline_change))
    shapes = restored_shapes(saveable, tensors) if reshape else None
    return Step(saveable, functools.partial(saveable.restore, tensors, shapes))


def restored_shapes(saveable: Any, tensors: Sequence[tf.Tensor]) -> list[Any]:
    """The shapes for `reshape=True`. Stock evaluates each spec for these; we never do."""
    shapes = []
    for spec, tensor in zip(saveable.specs, tensors, strict=True):
        lazy = saveables_lib.is_lazy(spec)
        shape = checks.shape_of(saveable, spec) if lazy else spec.tensor.shape
        if shape is None or not shape.is_fully_defined():
            shape = tf.shape(tensor if lazy else spec.tensor)
        shapes.append(shape)
    return shapes


def run(steps: Sequence[Step]) -> None:
    """Runs the steps that can still fail first, and undoes what came before one that does."""
    steps = sorted(steps, key=_turn)
    positions = [
        n for n, s in enumerate(steps) if isinstance(s.saveable, saveables_lib.DataPosition)
    ]
    last_risk = positions[-1] if positions else -1
    undo = []
    try:
        for number, (saveable, action) in enumerate(steps):
            if number < last_risk and hasattr(saveable, "_undo"):
                undo.append(saveable._undo())
            action()
    except BaseException:
        for action in reversed(undo):
            action()
        raise
    compat.context().executor.wait()


def _turn(step: Step) -> int:
    if type(step.saveable) is saveables_lib.VariableSaveable:
        return 2
    if isinstance(step.saveable, saveables_lib.DataPosition):
        return 3 if step.saveable._needs_variables else 0
    return 1
