"""Finds the state that a callback or a loss holds: variables and States."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import tensorflow as tf

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.fit import model_settings
from tf_ckpt_ext._src.objects import children
from tf_ckpt_ext._src.runtime import walk
from tf_ckpt_ext._src.saveables import variables
from tf_ckpt_ext._src.values import plain_state

_GENERATORS = (compat.SeedGenerator, tf.random.Generator)
_OWNERS = (compat.AnyLayer, compat.AnyOptimizer, tf.Module, compat.KerasMetric)
_HOLDERS = (plain_state.State, *variables.KINDS)
_KINDS = (*_HOLDERS, *_GENERATORS, *_OWNERS)


def find(attributes: Mapping[str, object]) -> dict[str, Any]:
    """Returns the States and the variables under `attributes`, by path."""
    return dict(pair for name, value in attributes.items() for pair in _under(value, name))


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


def loss_attributes(model: tf.keras.Model) -> dict[str, object]:
    """The attributes of the losses that were compiled in, and of those that the model holds."""
    held = {
        name: value for name, value in vars(model).items() if not compat.is_bookkeeping(model, name)
    }
    losses = dict(walk.find(held, (tf.keras.losses.Loss,), "model"))
    compiled = tf.nest.flatten(compat.compile_arguments(model).get("loss"))
    losses = {path: loss for path, loss in losses.items() if not any(loss is c for c in compiled)}
    losses.update((f"loss/{number}", loss) for number, loss in enumerate(compiled))
    return {
        path: loss if isinstance(loss, _OWNERS) else dict(getattr(loss, "__dict__", {}))
        for path, loss in losses.items()
    }


def read(holder: Any) -> object:
    is_state = isinstance(holder, plain_state.State)
    if is_state:
        return plain_state.fields_of(holder)
    return holder.numpy()
