"""Tells apart the layers on parallel branches, whose order changes with the branches' lengths."""

from __future__ import annotations

import collections
import itertools
import re
from collections.abc import Callable, Collection, Hashable, Sequence

from tf_ckpt_ext._src.objects import wiring
from tf_ckpt_ext._src.warm_start.trees import Layout, Unit, stem

Pair = tuple[Unit, Unit]  # The file's layer, and the program's.
# The order of their operands says nothing. Keras 2 has one class for all ops.
_SYMMETRIC = ("Add", "Average", "Maximum", "Minimum", "Multiply", "TFOpLambda")


def signatures(model: Unit) -> dict[str, Hashable]:
    """For each layer with weights, by name: all that leads to it, and all that it leads to.

    Two models give the same signatures if they differ only in weightless layers with one input.
    """
    weighted = {part.name for part in model.parts}
    above: dict[int, int] = {}
    stands_for: list[int] = []
    uses = collections.defaultdict(list)
    for number, call in enumerate(model.wiring):
        operands = [stands_for[operand] for operand in call.operands]
        if len(set(operands)) == 1 and call.name and call.name not in weighted:
            stands_for.append(operands[0])
            continue
        stands_for.append(number)
        ports = [0 if call.class_name in _SYMMETRIC else port for port in range(len(operands))]
        label = _label(call, number, weighted)
        above[number] = hash((label, *sorted(zip(ports, map(above.get, operands), strict=True))))
        for port, operand in zip(ports, operands, strict=True):
            uses[operand].append((port, number))
    around: dict[int, int] = {}
    by_name: dict[str, list[int]] = collections.defaultdict(list)
    for number in reversed(above):
        below = sorted((port, around[user]) for port, user in uses[number])
        around[number] = hash((above[number], *below))
        by_name[model.wiring[number].name].append(around[number])
    return {name: tuple(sorted(by_name[name])) for name in weighted & by_name.keys()}


def _label(call: wiring.LayerCall, number: int, weighted: Collection[str]) -> Hashable:
    if call.class_name != wiring.INPUT:
        return call.name in weighted
    if stem(call.name) in ("input", "inputlayer"):
        return "input", number
    return call.name


def in_wired_order(model: Unit, layers: Sequence[Unit]) -> list[Unit]:
    order = {call.name: position for position, call in reversed(list(enumerate(model.wiring)))}
    return sorted(layers, key=lambda layer: order.get(layer.name, len(model.wiring)))


def may_be_reordered(saved: Unit, live: Unit) -> bool:
    if saved.layout is Layout.EXPORTED:
        return any(isinstance(named, Unit) and named.wiring for named in live.below())
    # A list's layers may be those of a model with branches.
    is_list = live.parent is None and isinstance(live.obj, list | tuple)
    return bool(live.wiring) or is_list or saved.layout is Layout.TRAINABLE_FIRST


def doubtful(saved: Unit, live: Unit, pairs: Sequence[Pair], is_edited: bool) -> list[list[Pair]]:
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


def _were_made_in_one_order(
    one: tuple[str, int, int] | None, other: tuple[str, int, int] | None
) -> bool | None:
    """Compares the serials of two pairs. Returns None if they do not tell."""
    if one and other and one[0] == other[0]:
        return (one[1] < other[1]) == (one[2] < other[2])
    return None


def _parallel(calls: wiring.Wiring) -> Callable[[str, str], bool]:
    """Tells whether Keras could list two layers in either order."""
    earlier: list[Collection[str]] = []
    before: dict[str, set[str]] = {}  # Before each of the layer's calls.
    for call in calls:
        names = {calls[n].name for n in call.operands}.union(*(earlier[n] for n in call.operands))
        earlier.append(names)
        before[call.name] = before.get(call.name, names) & names
    return lambda one, other: one not in before.get(other, ()) and other not in before.get(one, ())


def _serials(old: Unit, new: Unit) -> tuple[str, int, int] | None:
    """The name that Keras has given to both layers, and how many of that name came before each."""
    first_owners = (unit.all_weights[0].variable_name.split("/")[-2:-1] for unit in (old, new))
    for names in ([old.name, new.name], list(itertools.chain(*first_owners))):
        matches = [re.fullmatch(r"(.+?)(?:_(\d+))?", name) for name in names]
        if len(matches) == 2 and matches[0] and matches[1] and matches[0][1] == matches[1][1]:
            return matches[0][1], int(matches[0][2] or 0), int(matches[1][2] or 0)
    return None


def _in_made_order(pairs: list[Pair]) -> list[Pair]:
    serials = [_serials(*pair) or ("", 0, 0) for pair in pairs]
    sides = [
        [pairs[n][side] for n in sorted(range(len(pairs)), key=lambda n: serials[n][side + 1])]
        for side in (0, 1)
    ]
    return list(zip(*sides, strict=True))
