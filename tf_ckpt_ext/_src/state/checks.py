"""Compares what a program wants with what a checkpoint holds, before anything is assigned."""

from __future__ import annotations

import difflib
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf
from absl import logging

from tf_ckpt_ext import errors
from tf_ckpt_ext._src import compat, text
from tf_ckpt_ext._src.state import capture, tables
from tf_ckpt_ext._src.state import saveables as saveables_lib
from tf_ckpt_ext._src.storage import index

_POLICIES = ("error", "restart", "ignore")
_HINTS = 20  # Looking for near names is slow.
_SYNONYMS = {
    **dict.fromkeys(["weights", "weight", "w", "matrix"], "kernel"),
    **dict.fromkeys(["biases", "b"], "bias"),
}


class TensorRequest(NamedTuple):
    """A tensor that a restore needs."""

    key: str
    slice_spec: str
    dtype: tf.DType
    shape: tf.TensorShape | None = None  # None accepts any.
    reshape: bool = False  # If so, only the number of elements has to agree.
    host: str = ""


class Problem(NamedTuple):
    """A mismatch, with the types and the words of the error that stock raises for it."""

    message: str
    stock_types: tuple[type, ...] = ()
    stock_phrase: str = ""


def validate_policy(on_pipeline_change: str) -> None:
    if on_pipeline_change not in _POLICIES:
        raise ValueError(
            f"on_pipeline_change must be one of {_POLICIES}, not {on_pipeline_change!r}."
        )


def wants(saveable: Any, reshape: bool = False) -> list[TensorRequest]:
    if type(saveable) is saveables_lib.VariableSaveable:  # The same as below, for less.
        (spec,) = saveable.specs
        shape, host = saveable.op.shape, capture.host_of(spec.device)
        return [TensorRequest(spec.name, "", spec.dtype, shape, reshape, host)]
    return [
        TensorRequest(
            capture.as_text(spec.name),
            capture.as_text(spec.slice_spec),
            tf.as_dtype(spec.dtype).base_dtype,
            shape_of(saveable, spec),
            reshape and not isinstance(saveable.op, tables.KINDS),
            capture.host_of(spec.device or ""),
        )
        for spec in saveable.specs
    ]


def shape_of(saveable: Any, spec: Any) -> tf.TensorShape | None:
    """The shape that a restored value must fit, where that is known without evaluating `spec`."""
    if type(saveable) is saveables_lib.VariableSaveable:
        return saveable.op.shape
    if type(saveable).__module__.startswith("tensorflow."):
        if isinstance(saveable.op, tables.KINDS):
            return tables.shape_of(saveable.op, spec.name)
        # Their tensors may be a container's contents, whose present size means nothing.
        holders = [saveable.op, *vars(saveable).values()]
        return next((v.shape for v in holders if isinstance(v, tf.Variable)), None)
    is_ours = isinstance(spec, saveables_lib.SaveSpec)
    checked = is_ours or isinstance(saveable.op, tf.Variable)
    return spec.tensor.shape if checked and not saveables_lib.is_lazy(spec) else None


def problems(wanted: Sequence[TensorRequest], entries: Mapping[str, index.Entry]) -> list[Problem]:
    found: list[Problem] = []
    unused = None
    for want in wanted:
        entry = entries.get(want.key)
        if entry is None:
            unused = unused or sorted(entries.keys() - {want.key for want in wanted})
            near = _near(want.key, unused) if len(found) < _HINTS else []
            hint = f" Near names in the checkpoint: {', '.join(near)}." if near else ""
            found.append(missing(want.key, f"{want.key} is not in the checkpoint.{hint}"))
        elif problem := misfit(want, entry):
            found.append(problem)
    return found


def missing(key: str, message: str) -> Problem:
    phrase = (
        "Restoring from checkpoint failed. This is most likely due to a Variable name or other "
        f"graph key that is missing from the checkpoint. Key {key} not found in checkpoint"
    )
    return Problem(message, (tf.errors.NotFoundError,), phrase)


def misfit(want: TensorRequest, entry: index.Entry) -> Problem | None:
    phrase = (
        "Restoring from checkpoint failed. This is most likely due to a mismatch between the "
        "current graph and the graph from the checkpoint."
    )
    if entry.dtype is not want.dtype and entry.dtype != want.dtype:
        return Problem(
            f"{want.key} is {entry.dtype.name} in the checkpoint and {want.dtype.name} in the "
            "program.",
            (tf.errors.InvalidArgumentError,),
            f"{phrase} The expected dtype does not equal original dtype",
        )
    shape: Any = want.shape
    if want.slice_spec:
        shape = index.parse_slice(want.slice_spec)[0]
        fits = shape == entry.shape
    elif entry.slices and sum(map(index.elements, entry.slices)) < math.prod(entry.shape):
        return missing(want.key, f"The checkpoint has only some slices of {want.key}.")
    elif shape is None:
        return None
    elif want.reshape:
        fits = shape.num_elements() in (None, math.prod(entry.shape))
    else:
        fits = compat.dims(shape) == entry.shape or shape.is_compatible_with(entry.shape)
    if fits:
        return None
    return Problem(
        f"{want.key} has shape {entry.shape} in the checkpoint and {shape} in the program.",
        (ValueError, tf.errors.InvalidArgumentError),
        f"{phrase} Received incompatible tensor with shape {entry.shape} when attempting to "
        f"restore variable with shape {shape}. Assign requires shapes of both tensors to match",
    )


def require_none(
    found: Sequence[Problem], prefix: str, outcome: str = "Nothing was restored."
) -> None:
    """Raises one MismatchError that lists all of `found`."""
    if not found:
        return
    lines = [f"{prefix} does not match the program. {outcome}"]
    lines += [f"  {text.printable(problem.message)}" for problem in found]
    first_of_kind = {p.stock_types: p.stock_phrase for p in reversed(found)}
    phrase = " ".join(filter(None, first_of_kind.values()))
    types = [stock_type for kind in first_of_kind for stock_type in kind]
    raise errors.MismatchError("\n".join(lines))._with_tf_types(*types, phrase=phrase)


def warn_of_absent_seeds(names: Iterable[str], prefix: str) -> None:
    if listed := text.some(names):
        logging.warning(
            "%s has no random seed state for %s. That keeps its present value, so dropout and "
            "the like will differ from the run that was saved.",
            prefix,
            listed,
        )


def _near(key: str, keys: Sequence[str]) -> list[str]:
    def parts(name: str) -> list[str]:
        return [_SYNONYMS.get(part.lower(), part) for part in name.split("/")]

    def same_but_for_scope(other: str) -> bool:
        mine, theirs = parts(key), parts(other)
        shared = min(len(mine), len(theirs))
        return mine[-shared:] == theirs[-shared:]

    same_leaf = [other for other in keys if parts(other)[-1] == parts(key)[-1]]
    return (
        [other for other in same_leaf if same_but_for_scope(other)][:3]
        or difflib.get_close_matches(key, same_leaf[:1000], cutoff=0.3)
        or difflib.get_close_matches(key, keys[:1000])
    )
