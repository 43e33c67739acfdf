"""How the layers of a functional model are connected."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.runtime import walk

INPUT = "InputLayer"


class LayerCall(NamedTuple):
    """One use of a layer or an op."""

    name: str
    class_name: str
    operands: Sequence[int]  # The positions of earlier calls.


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
        has_branches = any(len(set(call.operands)) > 1 for call in calls)
        _by_model[layer] = calls if has_branches else ()
    return _by_model[layer]


def _calls(model: tf.keras.Model) -> list[LayerCall]:
    inputs = [compat.call_of(tensor) for tensor in model.inputs]
    outputs = [compat.call_of(tensor) for tensor in model.outputs]
    positions = {node: position for position, node in enumerate(inputs)}
    calls = [LayerCall(compat.operation_of(node).name, INPUT, []) for node in inputs]

    def operands_of(node: Any) -> Sequence[Any]:
        return () if node in positions else node.parent_nodes

    for node in walk.sources_first(outputs, operands_of):
        if node not in positions:
            positions[node] = len(calls)
            operation = compat.operation_of(node)
            operands = [positions[parent] for parent in node.parent_nodes]
            calls.append(LayerCall(operation.name, type(operation).__name__, operands))
    return [*calls, LayerCall("", "", [positions[node] for node in outputs])]
