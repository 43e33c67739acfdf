"""The plan of a restore, which is plain data, and its check against the checkpoint's index."""

from __future__ import annotations

import dataclasses
import difflib
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import tensorflow as tf
from absl import logging

from tf_ckpt_ext._src import compat, errors
from tf_ckpt_ext._src.objects import legacy, seeds
from tf_ckpt_ext._src.objects.layer_state import RestoredLayer
from tf_ckpt_ext._src.runtime import text
from tf_ckpt_ext._src.saveables import capture, naming, python_state, saveables, shapes, variables
from tf_ckpt_ext._src.storage import index
from tf_ckpt_ext._src.storage.bundle import TensorRequest

NOTHING_RESTORED_MESSAGE = "Nothing was restored."
PARTLY_RESTORED_MESSAGE = "Other variables were already restored."
# Looking for near names is slow.
_HINTS = 20
_MOST_COMPARED = 1000


class Conversion(NamedTuple):
    """A step on the way from stored tensors to the one that a target gets."""

    apply: Callable[..., tf.Tensor]
    shape: tuple[int, ...]  # Of its result.
    note: str  # What a report says of it.


class Item(NamedTuple):
    """One live target, and the stored tensors that it gets."""

    target: compat.SaveableObject | tf.Operation  # In a session, the op that assigns.
    requests: Sequence[TensorRequest]
    owner: object = None  # The object whose name the user knows.
    conversions: Sequence[Conversion] = ()
    source: str = ""  # What the user knows the stored tensors as, if not by their keys.

    def tensors(self, read: Callable[[TensorRequest], tf.Tensor]) -> list[tf.Tensor]:
        tensors = list(map(read, self.requests))
        for conversion in self.conversions:
            tensors = [conversion.apply(*tensors)]
        return tensors


class Problem(NamedTuple):
    """A mismatch, with the types and the words of the error that TensorFlow raises for it."""

    message: str
    stock_types: tuple[type, ...] = ()
    stock_phrase: str = ""


@dataclasses.dataclass
class Plan:
    items: list[Item] = dataclasses.field(default_factory=list)
    problems: list[Problem] = dataclasses.field(default_factory=list)  # Found while matching.
    absent_seeds: list[str] = dataclasses.field(default_factory=list)
    never_saved: list[str] = dataclasses.field(default_factory=list)  # By the file's writer.
    layers: list[RestoredLayer] = dataclasses.field(default_factory=list)  # To be refreshed.

    @property
    def requests(self) -> list[TensorRequest]:
        return requests_of(self.items)


def requests_of(items: Iterable[Item]) -> list[TensorRequest]:
    return [request for item in items for request in item.requests]


def item_for(
    saveable: compat.SaveableObject,
    entries: Mapping[str, index.Entry],
    owner: object = None,
    *,
    reshape: bool = False,
) -> Item:
    """Returns the item that fills a saveable from the keys that it is named by."""
    if type(saveable) is saveables.VariableSaveable:  # The same as below, for less.
        variable = saveable.op
        host = capture.host_of(compat.handle(variable).device)
        requests = [TensorRequest(saveable.name, "", variable.dtype, variable.shape, reshape, host)]
    elif isinstance(saveable, python_state.StateSaveable):
        first, *arrays = saveable.stored_keys(entries)
        requests = [TensorRequest(first, "", tf.string), *map(TensorRequest, arrays)]
    else:
        requests = []
        for spec in saveable.specs:
            requests.append(
                TensorRequest(
                    capture.as_text(spec.name),
                    capture.as_text(spec.slice_spec),
                    tf.as_dtype(spec.dtype).base_dtype,
                    shapes.expected_shape(saveable, spec),
                    reshape and not isinstance(saveable.op, shapes.TABLES),
                    capture.host_of(spec.device or ""),
                )
            )
    return Item(saveable, requests, owner)


def check(
    plan: Plan,
    entries: Mapping[str, index.Entry],
    prefix: str,
    outcome: str = NOTHING_RESTORED_MESSAGE,
) -> None:
    """Raises one MismatchError that lists all that is wrong with `plan`."""
    problems = list(plan.problems)
    unused = None
    for item in plan.items:
        for request in item.requests:
            entry = entries.get(request.key)
            if entry is None:
                unused = unused or sorted(entries.keys() - {r.key for r in plan.requests})
                message = f"{request.key} is not in the checkpoint."
                if len(problems) < _HINTS:
                    message += _near_names(request.key, unused)
                problems.append(missing(request.key, message))
            elif problem := _misfit(request, entry, item.owner):
                problems.append(problem)
    if problems:
        raise mismatch(problems, f"{prefix} does not match the program. {outcome}", advice(prefix))
    seeds.warn_of_absent(plan.absent_seeds, prefix)
    if plan.never_saved:
        legacy.warn_of_never_saved(plan.never_saved, prefix)


def mismatch(
    problems: Sequence[Problem], opening: str, *closing: str, types: Sequence[type] = ()
) -> errors.MismatchError:
    lines = [opening, *(f"  {text.printable(problem.message)}" for problem in problems), *closing]
    first_of_kind = {problem.stock_types: problem.stock_phrase for problem in reversed(problems)}
    phrase = " ".join(filter(None, first_of_kind.values()))
    types = list(itertools.chain(types, *first_of_kind))
    return errors.MismatchError("\n".join(lines))._with_tf_types(*types, phrase=phrase)


def warn_of_no_match(prefix: str, reason: str) -> None:
    logging.warning("No value of %s was restored. %s %s", prefix, reason, advice(prefix))


def advice(prefix: str) -> str:
    call = f"tce.warm_start(model, {text.literal(prefix)})"
    return f"To load the weights alone, or into a changed model: {call}."


def missing(key: str, message: str) -> Problem:
    phrase = (
        "Restoring from checkpoint failed. This is most likely due to a Variable name or other "
        f"graph key that is missing from the checkpoint. Key {key} not found in checkpoint"
    )
    return Problem(message, (tf.errors.NotFoundError,), phrase)


def _misfit(request: TensorRequest, entry: index.Entry, owner: object) -> Problem | None:
    def problem(what: str, *stock_types: type, phrase: str) -> Problem:
        name = naming.describe(variables.name_of(owner), request.key)
        return Problem(
            f"{name} {what} in the program.",
            (*stock_types, tf.errors.InvalidArgumentError),
            "Restoring from checkpoint failed. This is most likely due to a mismatch between the "
            f"current graph and the graph from the checkpoint. {phrase}",
        )

    dtype = request.dtype
    shape = request.shape
    if entry.dtype is not dtype and dtype is not None and entry.dtype != dtype:
        return problem(
            f"is {entry.dtype.name} in the checkpoint and {dtype.name}",
            phrase="The expected dtype does not equal original dtype",
        )
    if request.slice_spec:
        shape = index.parse_slice(request.slice_spec)[0]
        fits = shape == entry.shape
    elif not entry.has_all_slices:
        return missing(request.key, f"The checkpoint has only some slices of {request.key}.")
    elif shape is None:
        return None
    elif request.reshape:
        fits = shape.num_elements() in (None, math.prod(entry.shape))
    else:
        fits = compat.dims(shape) == entry.shape or shape.is_compatible_with(entry.shape)
    if fits:
        return None
    return problem(
        f"has shape {entry.shape} in the checkpoint and {shape}",
        ValueError,
        phrase=f"Received incompatible tensor with shape {entry.shape} when attempting to restore "
        f"variable with shape {shape}. Assign requires shapes of both tensors to match",
    )


def _near_names(key: str, stored: Sequence[str]) -> str:
    near = difflib.get_close_matches(key, stored[:_MOST_COMPARED], cutoff=0.3)
    if not near:
        return ""
    return f" Near names in the checkpoint: {', '.join(near)}."
