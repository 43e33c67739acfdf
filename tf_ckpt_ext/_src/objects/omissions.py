"""Speaks up about what a save would otherwise leave out in silence."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf
from absl import logging

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.objects import children, object_graph, untracked
from tf_ckpt_ext._src.objects.moving_averages import MovingAverages
from tf_ckpt_ext._src.runtime import text, walk, warn
from tf_ckpt_ext._src.saveables import variables
from tf_ckpt_ext._src.values import generators

_Nodes = Sequence[object_graph.Node]

_GENERATORS = (*generators.KINDS, np.random.BitGenerator)
_Callback = compat.keras_class("callbacks.Callback")
_STATEFUL = (compat.Trackable, *children.HOLDERS, *children.DISTRIBUTED)
_Normalization = compat.keras_class("layers.Normalization")
_Loss = compat.keras_class("losses.Loss")
_LISTS_VARIABLES = (compat.AnyLayer, compat.AnyOptimizer)
_OWNERS = (tf.Module, tf.train.Checkpoint, compat.AnyLayer)
_VALUES = (tf.Tensor, np.ndarray, np.generic, int, float)
_USE_STATE = "Keep it in a tce.State, as in tce.State(step=0)"
_USE_PLAIN_GENERATOR = (
    "Use np.random.default_rng() or random.Random(), and save outside tf.function"
)
_USE_FIT = "tce.fit saves callbacks. In a loop of your own, keep what they count in a tce.State"


def report(nodes: Sequence[object_graph.Node]) -> None:
    """Raises for what cannot be saved, and warns once of state that is not."""
    composites = object_graph.composites(nodes)
    for node in composites:
        if isinstance(node.obj, children.StandIn) and node.obj.refusal:
            raise object_graph.refusal(node, f"it {node.obj.refusal}.")
        obj = children.original_of(node.obj)
        for name, omission in _omissions(node, obj):
            if warn.is_new(obj, name):
                path = f"{node.path}/{name}".strip("/") or "The root"
                logging.warning("%s %s.", path, omission)
    _report_unreached_variables(nodes, composites)
    _report_replaced_variables(nodes, composites)
    _report_unreached_weights(nodes, composites)


def _report_unreached_variables(nodes: _Nodes, composites: _Nodes) -> None:
    """Every variable that a layer, an optimizer or a loss lists must be among the nodes.

    A metric's node is made from its list, so it lacks none.
    """
    reached: set[int] = set()
    for node in composites:
        owner = node.obj
        if not isinstance(owner, _LISTS_VARIABLES):
            continue
        if not warn.is_new(owner, ("structure", len(nodes))):
            continue
        reached = reached or {id(variables.unwrapped(node.obj)) for node in nodes}
        unreached = []
        for variable in _listed_variables(owner):
            is_reached = id(variables.unwrapped(variable)) in reached
            if not is_reached and warn.is_new(nodes[0].obj, ("unreached", id(variable))):
                unreached.append(variables.name_of(variable))
        if unreached:
            logging.warning(
                "%s has variables that no attribute leads to, so they are not saved: %s. Assign "
                "them to an attribute of it, or add them to the checkpoint.",
                node.path or "The root",
                text.some(unreached, 6),
            )


def _report_replaced_variables(nodes: _Nodes, composites: _Nodes) -> None:
    """After `x = x + 1`, TensorFlow goes on tracking the variable that `x` was."""
    for node in composites:
        # Legacy Keras's Normalization does so itself.
        if not isinstance(node.obj, _OWNERS) or isinstance(node.obj, _Normalization):
            continue
        attributes = vars(node.obj)
        for name, node_id in node.children:
            is_value = isinstance(attributes.get(name), _VALUES)
            was_variable = is_value and variables.is_variable(nodes[node_id].obj)
            if was_variable and warn.is_new(node.obj, ("replaced", name)):
                logging.warning(
                    "%s was a variable, and an assignment has replaced it by a plain value, which "
                    "is not saved. Update it with its assign method.",
                    f"{node.path}/{name}".lstrip("/"),
                )


def _report_unreached_weights(nodes: _Nodes, composites: _Nodes) -> None:
    """Through its optimizer alone, a weight gets its value only after the first step's gradient."""
    optimizers = [node for node in composites if isinstance(node.obj, compat.AnyOptimizer)]
    topic = "weights", len(nodes), *(compat.slot_count(node.obj) for node in optimizers)
    if not optimizers or not warn.is_new(nodes[0].obj, topic):
        return
    reached = _reached_without(optimizers, nodes)
    has_model = any(_is_model(obj) for obj in reached)
    for node in optimizers:
        names = compat.unreached_weights(node.obj, reached)
        # An optimizer that is saved without any model has its weights in another file.
        is_apart = not has_model and len(names) == compat.slot_count(node.obj)
        if names and not is_apart and warn.is_new(node.obj, tuple(names)):
            logging.warning(
                "%s trains variables that the checkpoint does not reach, so they will not resume: "
                "%s. Add what holds them to the checkpoint.",
                node.path,
                text.some(names, 6),
            )


def _reached_without(
    optimizers: Sequence[object_graph.Node], nodes: Sequence[object_graph.Node]
) -> list[object]:
    """Returns the objects that not only an optimizer leads to, in each form that it may hold."""
    borrowed = tuple(f"{node.path}/{object_graph.BORROWED}".lstrip("/") for node in optimizers)
    reached = []
    for node in nodes:
        if not node.path.startswith(borrowed):
            reached += [node.obj, variables.unwrapped(node.obj)]
        if isinstance(node.obj, compat.ShardedVariable):
            reached += node.obj.variables
    return reached


def _is_model(obj: object) -> bool:
    is_module = isinstance(obj, (tf.Module, compat.AnyLayer))
    return is_module and not isinstance(obj, compat.AnyOptimizer)


def _listed_variables(owner: object) -> list[compat.Trackable]:
    """Returns an object's variables, with those of its losses, which the object graph lacks."""
    listed = [getattr(owner, "variables", None)]
    for _, loss in walk.find(dict(_own_attributes(owner)), (_Loss,), ""):
        listed += [getattr(loss, "variables", None), *vars(loss).values()]
    if not tf.executing_eagerly():
        listed += compat.legacy_rnn_states(owner)
    return [variable for _, variable in walk.find(listed, variables.KINDS, "")]


def _omissions(node: object_graph.Node, obj: object) -> Iterator[tuple[str, str]]:
    if isinstance(obj, tf.data.Dataset | compat.DistributedDataset):
        yield (
            "",
            "is a Dataset, which holds no position, so a restored run would start its data over. "
            "Save the iterator, or loop over a ResumableDataset and save that",
        )
    elif isinstance(obj, MovingAverages) and obj.count > len(node.slots or ()):
        yield "", "has averages that are not saved, because their variables are not. Add those"
    elif isinstance(obj, tf.train.Checkpoint):
        for name, value in _own_attributes(obj):
            if _holds_only_plain_values(value):
                is_callbacks = any(walk.find(value, (_Callback,), name))
                advice = _USE_FIT if is_callbacks else _USE_STATE
                yield name, f"holds plain values, which a checkpoint does not save. {advice}"
            else:
                yield from _unsaved(name, value)
    elif isinstance(obj, (tf.Module, compat.AnyLayer)):
        for name, value in _own_attributes(obj):
            if name != "history":  # Keras leaves its History there.
                yield from _unsaved(name, value)


def _holds_only_plain_values(value: object) -> bool:
    """Generators are saved, and do not make up for the values beside them."""
    if not isinstance(value, walk.CONTAINERS) or isinstance(value, tf.Module):
        return False
    if not value or any(walk.find(value, _STATEFUL, "")):
        return False
    if not any(walk.find(value, _GENERATORS, "")):
        return True
    return not all(isinstance(leaf, _GENERATORS) for leaf in tf.nest.flatten(value))


def _own_attributes(obj: object) -> list[tuple[str, object]]:
    return [
        (name, value)
        for name, value in vars(obj).items()
        if _may_matter(value.__class__) and not compat.is_bookkeeping(obj, name)
    ]


@functools.cache
def _may_matter(cls: type) -> bool:
    return issubclass(cls, (*_GENERATORS, _Callback, _Loss, *walk.CONTAINERS))


def _unsaved(name: str, value: object) -> Iterator[tuple[str, str]]:
    for path, unsaved in walk.find(value, (*_GENERATORS, _Callback), name):
        if isinstance(unsaved, _Callback):
            yield path, f"is a callback, whose state is not saved. {_USE_FIT}"
        elif not untracked.Generator.can_hold(unsaved):
            yield path, f"is a random generator, whose state is not saved. {_USE_PLAIN_GENERATOR}"
