"""Loads what a name-based checkpoint has under a scope into a layer. TF1's cells are converted."""

from __future__ import annotations

import itertools
import re
from collections.abc import Container, Mapping, Sequence
from typing import Any

import tensorflow as tf

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.objects import children
from tf_ckpt_ext._src.restore.plan import Conversion
from tf_ckpt_ext._src.runtime import text
from tf_ckpt_ext._src.storage import index

_Bidirectional = compat.keras_class("layers.Bidirectional")
_Rnn = compat.keras_class("layers.RNN")
_GruCell = compat.keras_class("layers.GRUCell")
_LstmCell = compat.keras_class("layers.LSTMCell")
_SimpleCell = compat.keras_class("layers.SimpleRNNCell")
_OLD_NAMES = {
    **dict.fromkeys(["weights", "w", "matrix"], "kernel"),
    **dict.fromkeys(["biases", "b"], "bias"),
    "depthwise_weights": "depthwise_kernel",
    "pointwise_weights": "pointwise_kernel",
}
_SWITCHES = {"gamma": "scale", "beta": "center", "bias": "use_bias"}  # That leave a weight out.
_PORT = ":0"
_CELL = re.compile(r"(lstm|gru)_?cell", re.IGNORECASE)
_FORGET_BIAS = 1.0  # TF1's default. It adds this at each step, so it is not in the file.
_UNSUPPORTED = {"w_f_diag": "peepholes", "projection": "a projection", "layer_norm": "layer norm"}

Members = Mapping[str, str]  # Keys, by the rest of their names after a scope.
Converted = dict[int, tuple[list[str], Conversion]]  # By a variable's id, with the keys it needs.


class NoEquivalent(Exception):
    """A TF1 cell cannot be converted to the Keras cell that it is meant for."""


def members_by_scope(entries: Mapping[str, index.Entry]) -> dict[str, dict[str, str]]:
    """Returns what lies under each scope, in today's names."""
    by_scope: dict[str, dict[str, str]] = {}
    for key in entries:
        if stored_key(key.rpartition("/")[0], entries):  # An optimizer's slot, under its variable.
            continue
        for scope in itertools.accumulate(key.split("/")[:-1], "{}/{}".format):
            *inner, leaf = key.removeprefix(f"{scope}/").removesuffix(_PORT).lower().split("/")
            by_scope.setdefault(scope, {})["/".join([*inner, _OLD_NAMES.get(leaf, leaf)])] = key
    return by_scope


def stored_key(name: str, entries: Container[str]) -> str | None:
    """A Saver that was given `{v.name: v}` has stored each name with its port."""
    return next((key for key in (name, name + _PORT) if key in entries), None)


def why_not_directly(
    key: str, variable: Any, entries: Mapping[str, index.Entry], by_scope: Mapping[str, Members]
) -> str | None:
    """Says so if `key` is a weight of a TF1 cell, which means something else to `variable`."""
    scope = key.rpartition("/")[0]
    if not _CELL.search(scope) or "recurrent_kernel" in by_scope.get(scope, ()):
        return None
    is_keras_cell = isinstance(variable, compat.KerasVariable) and _CELL.search(variable.path)
    if not is_keras_cell and entries[key].shape == tuple(variable.shape):
        return None
    return (
        f"{key} is of a TF1 cell, whose rows and gates are laid out in its own way. Pass the "
        f"cell's scope with the whole layer, as in {{{text.literal(scope)}: layer}}."
    )


def key_for(names: Sequence[str], stored: Members) -> str | None:
    """Finds a weight by any of its names. Keras 3 calls a depthwise kernel just a kernel."""
    names = [name.lower() for name in names]
    if "kernel" in names and "pointwise_kernel" not in stored:
        names.append("depthwise_kernel")
    return next((stored[name] for name in names if name in stored), None)


def advice(weight_name: str) -> str:
    """For a weight that a scope has no value for."""
    if switch := _SWITCHES.get(weight_name.rpartition("/")[2]):
        return f"If the saved layer had none, make this one with {switch}=False"
    return "Give the variable an entry of its own"


def _under(stored: Members, scope: str) -> dict[str, str]:
    return {
        name.partition(scope)[2]: key for name, key in stored.items() if f"/{scope}" in f"/{name}"
    }


def conversions(
    layer: tf.keras.layers.Layer, scope: str, stored: Members, entries: Mapping[str, index.Entry]
) -> Converted:
    """Returns nothing unless `layer` is recurrent, and the scope holds TF1 cells."""
    if any(name.endswith("recurrent_kernel") for name in stored):
        return {}
    if isinstance(layer, _Bidirectional):
        parts = {"fw/": layer.forward_layer, "bw/": layer.backward_layer}
    elif isinstance(layer, _Rnn) or children.wrapped_cell(layer) is not None:
        return conversions(layer.cell, scope, stored, entries)
    elif cells := getattr(layer, "cells", None):
        parts = {f"cell_{number}/": cell for number, cell in enumerate(cells)}
    elif isinstance(layer, (_LstmCell, _GruCell, _SimpleCell)):
        return _convert_cell(layer, scope, stored, entries)
    else:
        return {}
    converted = {}
    for inner, part in parts.items():
        converted.update(conversions(part, f"{scope}/{inner[:-1]}", _under(stored, inner), entries))
    return converted


def _convert_cell(
    cell: tf.keras.layers.Layer, scope: str, stored: Members, entries: Mapping[str, index.Entry]
) -> Converted:
    _refuse_other_kinds(cell, scope, stored)
    is_lstm = isinstance(cell, _LstmCell)
    blocks = [stored]
    order = [0]
    if is_lstm:  # TF1's has the gates i, j, f, o and Keras's has i, f, j, o.
        order = [0, 2, 1, 3]
    elif isinstance(cell, _GruCell):  # TF1's has r, u and Keras's has u, r.
        blocks = [_under(stored, "gates/"), _under(stored, "candidate/")]
        order = [1, 0, 2]
    kernels = _keys_named("kernel", blocks)
    biases = _keys_named("bias", blocks)
    shapes = [entries[key].shape for key in kernels]
    columns = sum(shape[-1] for shape in shapes)
    is_one_cell = len(kernels) == len(biases) == len(blocks) and len(stored) == 2 * len(blocks)
    if not is_one_cell or columns != len(order) * cell.units or not cell.use_bias:
        has = text.some((f"{key} {entries[key].shape}" for key in stored.values()), 6) or "nothing"
        raise NoEquivalent(
            f"{scope} is not one TF1 cell like {type(cell).__name__}({cell.units}) with a bias: it "
            f"has {has}."
        )
    inputs = shapes[0][0] - cell.units

    def reordered(*parts: tf.Tensor, forget_bias: float = 0.0) -> tf.Tensor:
        gates = tf.split(tf.concat(parts, -1), len(order), -1)
        if is_lstm:
            gates[2] += forget_bias
        return tf.concat([gates[n] for n in order], -1)

    note = "converted from TF1"
    assumed = f", assuming forget_bias={_FORGET_BIAS}" if is_lstm else ""
    kernel = Conversion(lambda *p: reordered(*p)[:inputs], (inputs, columns), note)
    recurrent = Conversion(lambda *p: reordered(*p)[inputs:], (cell.units, columns), note)
    bias = Conversion(
        lambda *p: reordered(*p, forget_bias=_FORGET_BIAS), (columns,), note + assumed
    )
    return {
        id(cell.kernel): (kernels, kernel),
        id(cell.recurrent_kernel): (kernels, recurrent),
        id(cell.bias): (biases, bias),
    }


def _refuse_other_kinds(cell: tf.keras.layers.Layer, scope: str, stored: Members) -> None:
    for marker, what in _UNSUPPORTED.items():
        if keys := [key for name, key in stored.items() if marker in name]:
            raise NoEquivalent(f"{scope} has {what} ({keys[0]}), which no Keras cell has.")
    if isinstance(cell, _GruCell) and cell.reset_after:
        raise NoEquivalent(f"A TF1 GRU such as {scope} needs a Keras GRU with reset_after=False.")


def _keys_named(leaf: str, blocks: Sequence[Members]) -> list[str]:
    keys = []
    for block in blocks:
        for name, key in block.items():
            if name.rpartition("/")[2] == leaf:
                keys.append(key)
    return keys
