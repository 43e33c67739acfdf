"""How the layers of a functional model are connected."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from tf_ckpt_ext._src import compat

INPUT = "InputLayer"


class LayerCall(NamedTuple):
    """One use of a layer or an op."""

    name: str
    class_name: str
    operands: Sequence[int]  # The places of earlier calls.


# The inputs in their order, each call after its operands, and a last call that takes the outputs.
# Unlike Keras's order, which is by depth, this one stays when a branch gets longer.
Wiring = Sequence[LayerCall]

_by_model: weakref.WeakKeyDictionary[object, Wiring] = weakref.WeakKeyDictionary()


def inspect_wiring(layer: tf.keras.layers.Layer) -> Wiring:
    """Returns nothing unless `layer` is a functional model with branches."""
    if not compat.is_functional(layer):
        return ()
    if layer not in _by_model:
        calls = _calls(layer)
        _by_model[layer] = calls if any(len(set(call.operands)) > 1 for call in calls) else ()
    return _by_model[layer]


def _calls(model: tf.keras.Model) -> list[LayerCall]:
    inputs, outputs = (list(map(compat.call_of, ends)) for ends in (model.inputs, model.outputs))
    positions = {node: position for position, node in enumerate(inputs)}
    calls = [LayerCall(compat.operation_of(node).name, INPUT, []) for node in inputs]
    stack = outputs[::-1]
    while stack:  # Some models are too deep for recursion.
        node = stack.pop()
        if node in positions:
            continue
        if waiting := [parent for parent in node.parent_nodes if parent not in positions]:
            stack += [node, *waiting[::-1]]
        else:
            positions[node] = len(calls)
            operation = compat.operation_of(node)
            operands = [positions[parent] for parent in node.parent_nodes]
            calls.append(LayerCall(operation.name, type(operation).__name__, operands))
    return [*calls, LayerCall("", "", [positions[node] for node in outputs])]
