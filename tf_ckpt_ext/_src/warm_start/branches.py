"""Tells apart the layers on parallel branches, whose order changes with the branches' lengths."""

from __future__ import annotations

import collections
import itertools
import re
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import NamedTuple

from tf_ckpt_ext._src.objects import wiring
from tf_ckpt_ext._src.warm_start.trees import Layout, Unit, stem

Pair = tuple[Unit, Unit]  # The file's layer, and the program's.
_NUMBERED_NAME = re.compile(r"(.+?)(?:_(\d+))?")
# The order of their operands says nothing. Keras 2 has one class for all ops.
_SYMMETRIC = ("Add", "Average", "Maximum", "Minimum", "Multiply", "TFOpLambda")


class _Serials(NamedTuple):
    """Keras's automatic names for a pair of layers: dense_2 and dense_7 are ("dense", 2, 7)."""

    stem: str
    saved: int
    live: int


def signatures(model: Unit) -> dict[str, Hashable]:
    """For each layer with weights, by name: all that leads to it, and all that it leads to.

    Two models give the same signatures if they differ only in weightless layers with one input.
    """
    weighted = {part.name for part in model.parts}
    upstream: dict[int, int] = {}  # By call: a hash of it and of all that leads to it.
    stands_for: list[int] = []  # By call: itself, or its operand if it is passed over.
    uses = collections.defaultdict(list)
    for call_id, call in enumerate(model.wiring):
        operands = [stands_for[operand] for operand in call.operands]
        if len(set(operands)) == 1 and call.name and call.name not in weighted:
            stands_for.append(operands[0])
            continue
        stands_for.append(call_id)
        inputs = []
        for position, operand in enumerate(operands):
            port = 0 if call.class_name in _SYMMETRIC else position
            inputs.append((port, upstream[operand]))
            uses[operand].append((port, call_id))
        upstream[call_id] = hash((_label(call, call_id, weighted), *sorted(inputs)))

    both_ways: dict[int, int] = {}
    by_name: dict[str, list[int]] = collections.defaultdict(list)
    for call_id in reversed(upstream):
        downstream = sorted((port, both_ways[user]) for port, user in uses[call_id])
        both_ways[call_id] = hash((upstream[call_id], *downstream))
        by_name[model.wiring[call_id].name].append(both_ways[call_id])
    return {name: tuple(sorted(by_name[name])) for name in weighted & by_name.keys()}


def _label(call: wiring.LayerCall, call_id: int, weighted: Collection[str]) -> Hashable:
    if call.class_name != wiring.INPUT:
        return call.name in weighted
    if stem(call.name) in ("input", "inputlayer"):
        return "input", call_id
    return call.name


def in_wired_order(model: Unit, layers: Sequence[Unit]) -> list[Unit]:
    """Sorts layers by their first call."""
    first_calls: dict[str, int] = {}
    for call_id, call in enumerate(model.wiring):
        first_calls.setdefault(call.name, call_id)
    return sorted(layers, key=lambda layer: first_calls.get(layer.name, len(model.wiring)))


def may_be_reordered(saved: Unit, live: Unit) -> bool:
    if saved.layout is Layout.EXPORTED:
        return any(isinstance(named, Unit) and named.wiring for named in live.below())
    # A list's layers may be those of a model with branches.
    is_list = live.parent is None and isinstance(live.obj, list | tuple)
    return bool(live.wiring) or is_list or saved.layout is Layout.TRAINABLE_FIRST


def doubtful_groups(
    saved: Unit, live: Unit, pairs: Sequence[Pair], is_edited: bool
) -> list[list[Pair]]:
    """The groups of like layers that may have been mixed up in `pairs`, each as its best guess.

    Their order is trusted if Keras's automatic names show that they were also made in that order.
    Where it is an order by depth, the model must not have gained or lost a weightless layer either,
    unless the count says nothing of that because the model `is_edited` anyway.
    """
    are_parallel = _parallel(live.wiring)
    # Keras 2 counts ops among the layers.
    most = max(live.layer_count, len({call.name for call in live.wiring}) - 1)
    has_same_count = not live.wiring or live.layer_count <= saved.layer_count <= most
    guesses = []
    for group in _like_layers(pairs, is_edited):
        serials = {new: _serials(old, new) for old, new in group}
        for first, second in itertools.combinations(serials, 2):
            if not are_parallel(first.name, second.name):
                continue
            agree = _were_made_in_one_order(serials[first], serials[second])
            if agree is False or not (saved.wiring or has_same_count or (agree and is_edited)):
                guesses.append(_in_made_order(group))
                break
    return guesses


def _like_layers(pairs: Sequence[Pair], is_edited: bool) -> list[list[Pair]]:
    """Groups the pairs by class and shapes, or by ranks if some shapes do not fit."""
    all_fit = all(old.shapes == new.shapes for old, new in pairs if not is_edited or old.shapes)
    groups = collections.defaultdict(list)
    for old, new in pairs:
        shapes = new.shapes if all_fit else tuple(sorted(map(len, new.shapes)))
        groups[new.kind(old), shapes].append((old, new))
    return list(groups.values())


def _were_made_in_one_order(one: _Serials | None, other: _Serials | None) -> bool | None:
    """Compares the serials of two pairs. Returns None if they do not tell."""
    if one and other and one.stem == other.stem:
        return (one.saved < other.saved) == (one.live < other.live)
    return None


def _parallel(calls: wiring.Wiring) -> Callable[[str, str], bool]:
    """Returns a function that tells whether Keras could list two layers in either order."""
    before_call: list[set[str]] = []
    before_layer: dict[str, set[str]] = {}  # What comes before every call of the layer.
    for call in calls:
        names: set[str] = set()
        for operand in call.operands:
            names |= {calls[operand].name, *before_call[operand]}
        before_call.append(names)
        before_layer[call.name] = before_layer.get(call.name, names) & names

    def are_parallel(one: str, other: str) -> bool:
        return one not in before_layer.get(other, ()) and other not in before_layer.get(one, ())

    return are_parallel


def _serials(old: Unit, new: Unit) -> _Serials | None:
    """Goes by the layers' own names, or else by those in the paths of their first weights."""
    return _parse_names(old.name, new.name) or _parse_names(_first_owner(old), _first_owner(new))


def _first_owner(unit: Unit) -> str:
    scope = unit.all_weights[0].variable_name.rpartition("/")[0]
    return scope.rpartition("/")[2]


def _parse_names(saved_name: str, live_name: str) -> _Serials | None:
    saved = _NUMBERED_NAME.fullmatch(saved_name)
    live = _NUMBERED_NAME.fullmatch(live_name)
    if not (saved and live and saved[1] == live[1]):
        return None
    return _Serials(saved[1], int(saved.groups("0")[1]), int(live.groups("0")[1]))


def _in_made_order(pairs: list[Pair]) -> list[Pair]:
    """Pairs the same layers anew: the first that was made with the first, and so on."""
    serials = {pair: _serials(*pair) or _Serials("", 0, 0) for pair in pairs}
    by_saved = sorted(pairs, key=lambda pair: serials[pair].saved)
    by_live = sorted(pairs, key=lambda pair: serials[pair].live)
    return [(old, new) for (old, _), (_, new) in zip(by_saved, by_live, strict=True)]
