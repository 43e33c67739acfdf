"""The ways to a position that releases 0.1 to 0.3 saved. Their records have no seeds.

Such a run goes on in the rewritten pipeline if that gives the same stream. Otherwise it keeps its
dataset as it was given, and its later records have no seeds either.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf
from absl import logging

from tf_ckpt_ext._src.data.inspection import exactness, graphs
from tf_ckpt_ext._src.data.position import Position, VariableRows
from tf_ckpt_ext._src.data.reader import Reader
from tf_ckpt_ext._src.data.rewriting import emit
from tf_ckpt_ext._src.data.source import Source
from tf_ckpt_ext._src.storage.records import Record

# Stages that open their input exactly once for each time that they are opened.
_OPEN_INPUT_ONCE = {
    *("assert_cardinality", "batch", "filter", "flat_map", "group_by_window", "ignore_errors"),
    *("interleave", "map", "map_and_batch", "options", "padded_batch", "prefetch", "rebatch"),
    *("scan", "shard", "shuffle", "skip", "take", "take_while", "unbatch", "window", "zip"),
    *("dense_to_sparse_batch", "unique"),
}
_OPENING = "This checkpoint has no seed for its data, as none before release 0.4 has."


def ways_to(target: Position, saved: Record, reader: Reader) -> Iterator[Position]:
    """Yields positions to try in turn, until one has the saved elements before it."""
    epoch, position = target.place
    is_function = reader.epochs.is_function
    is_after_epoch = is_function and not saved.get("pipeline")
    if is_after_epoch and epoch == 0:
        yield target._replace(seeds=reader.own_seeds)
        return
    last_epoch = epoch - 1 if is_after_epoch else epoch  # The last that the run has opened.
    source = reader.epochs.source(last_epoch)
    if saved.get("initial") is not None:
        target = _with_old_fields(target, saved, reader, last_epoch)
    rewritten = target._replace(seeds=reader.own_seeds, state=None)
    is_unseeded = bool(source.traits.random_stages)
    if target.state and ((is_unseeded and position) or source.is_endless):
        logging.warning("%s So its iterator's state is stored with each checkpoint.", _OPENING)
        yield target
    elif is_unseeded:  # Its later epochs never were the same.
        logging.warning("%s Its data goes on in a new random order.", _OPENING)
        yield rewritten
    else:
        if _keeps_stream(source, saved, epoch):
            yield _checked(rewritten, source, is_function)
        yield from _as_given(target, source, is_function)


def _as_given(target: Position, source: Source, is_function: bool) -> Iterator[Position]:
    logging.warning(
        "%s So the dataset is read as it was given, and a restore may replay it from epoch 0.",
        _OPENING,
    )
    if is_function:  # A state would bring back only the shuffles of its own epoch.
        yield target._replace(state=None)
        return
    yield target
    if source.traits.reshuffles:
        yield target._replace(state=None)  # This process may have moved the live shuffles on.


def _checked(rewritten: Position, source: Source, is_function: bool) -> Position:
    """A look at a sample has moved a shuffle on. Between epochs, only the last one can show it."""
    is_between_epochs = rewritten.place.epoch > 0 and rewritten.place.position == 0
    return rewritten._replace(
        checks_last_epoch=is_between_epochs and source.traits.reshuffles and not is_function
    )


def _keeps_stream(source: Source, saved: Record, epoch: int) -> bool:
    """Returns whether the rewritten pipeline gives what the dataset itself does, in all epochs."""
    if source.plan is None or source.bindings.generators or saved.get("initial") is None:
        return False
    return _had_one_pass_per_epoch(source, saved, epoch) and _is_rewritten_alike(source)


def _shared_state(saved: Record) -> Record:
    """Returns the record of the shuffles and variables that a function's epochs have in common."""
    return saved.get("shared") or {"shuffles": [], "variables": []}


def _had_one_pass_per_epoch(source: Source, saved: Record, epoch: int) -> bool:
    shared = _shared_state(saved)
    # A shuffle that a function's epochs share must have been in each of them.
    others = [count for _, _, count in shared["shuffles"]]
    allowed = {0, epoch} if source.has_new_shuffles else {epoch}
    if shared["variables"] or not allowed.issuperset([*others, *(saved.get("passes") or ())]):
        return False
    return not (others and saved.get("pipeline"))


def _is_rewritten_alike(source: Source) -> bool:
    assert source.plan is not None
    graph = source.plan.graph
    for stage, downstream in graph.stages:
        if any(_is_random(node, scope) for node, scope in graph.called_by(stage)):
            return False
        reopening = [name for name in downstream if name not in _OPEN_INPUT_ONCE]
        is_one_endless_repeat = reopening == ["repeat"] and source.is_endless
        if exactness.reshuffles(stage) and reopening and not is_one_endless_repeat:
            return False
    return True


def _is_random(node: graphs.Node, scope: graphs.Scope) -> bool:
    return emit.varies(node, scope) and not emit.has_automatic_cycle(node, scope)


def _with_old_fields(target: Position, saved: Record, reader: Reader, last_epoch: int) -> Position:
    shared = _shared_state(saved)
    by_epoch: dict[int, list[Any]] = {}
    for origin, _, value in shared["variables"]:
        by_epoch.setdefault(origin, []).append(value)
    rows: list[tuple[int, int, Any]] = []
    for origin, values in by_epoch.items():
        rows += _rows(reader, origin, values, only_shared=True)
    # Between a function's epochs, release 0.2 stored what the last one had left.
    if at_start := saved.get("epoch_start"):
        rows += _rows(reader, last_epoch, at_start)
    first = [] if reader.epochs.is_function else _rows(reader, 0, saved["initial"])
    return target._replace(variables=rows, first_variables=first)


def _rows(
    reader: Reader, epoch: int, values: Sequence[Any], *, only_shared: bool = False
) -> VariableRows:
    """The order of the values varied by process, so each goes to the generator with its seed."""
    source = reader.epochs.source(epoch)
    variables = dict(enumerate(source.bindings.written))
    if only_shared:
        variables = {n: v for n, v in variables.items() if source.is_older(v.handle)}
    left = list(values)
    rows = []
    for index, variable in list(variables.items()):
        if alike := [value for value in left if _has_same_seed(variable, value)]:
            left.remove(alike[0])
            rows.append((epoch, index, alike[0]))
            del variables[index]
    return rows + [(epoch, index, value) for index, value in zip(variables, left, strict=False)]


def _has_same_seed(variable: tf.Variable, value: object) -> bool:
    return variable.shape == [2] and isinstance(value, list) and value[:1] == [int(variable[0])]
