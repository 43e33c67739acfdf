"""Finds the state that a callback or a loss holds: variables and States."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import tensorflow as tf

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.fit import attributes, model_settings
from tf_ckpt_ext._src.objects import children
from tf_ckpt_ext._src.runtime import walk
from tf_ckpt_ext._src.saveables import variables
from tf_ckpt_ext._src.values import plain_state

_GENERATORS = (compat.SeedGenerator, tf.random.Generator)
_OWNERS = (compat.AnyLayer, compat.AnyOptimizer, tf.Module, compat.KerasMetric)
_HOLDERS = (plain_state.State, *variables.KINDS)
_LOSSES = (tf.keras.losses.Loss,)
_KINDS = (*_HOLDERS, *_GENERATORS, *_OWNERS)


def find(values: Mapping[str, object]) -> dict[str, Any]:
    """Returns the States and the variables under some named values, by path."""
    by_path: dict[str, Any] = {}
    for name, value in values.items():
        by_path.update(_under(value, name))
    return by_path


def _under(value: object, name: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, set | frozenset):  # Its members have no paths that last.
        return
    for path, holder in walk.find(value, _KINDS, name):
        if isinstance(holder, _GENERATORS):
            yield f"{path}/state", holder.state
        elif isinstance(holder, _OWNERS):
            for node in model_settings.nodes_under(children.node_for(holder)):
                if isinstance(node.obj, _HOLDERS):
                    yield f"{path}/{node.path}", node.obj
        else:
            yield path, holder


def of_losses(model: tf.keras.Model) -> dict[str, Any]:
    """Returns what the losses hold: those that were compiled in, and those of the model's own."""
    compiled = tf.nest.flatten(compat.compile_arguments(model).get("loss"))
    losses = {}
    for path, loss in walk.find(model_settings.own_attributes(model), _LOSSES, "model"):
        if not any(loss is other for other in compiled):
            losses[path] = loss
    for position, loss in enumerate(compiled):
        losses[f"loss/{position}"] = loss

    by_path: dict[str, Any] = {}
    for path, loss in losses.items():
        if hasattr(loss, "__dict__") and not isinstance(loss, _OWNERS):
            loss = attributes.values_by_path(loss)
        by_path.update(_under(loss, path))
    return by_path
