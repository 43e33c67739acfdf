"""Finds the saveables for an object, and for a Saver's `var_list`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.data import iterator_ops
from tf_ckpt_ext._src.data.iterator_saveable import IteratorSaveable
from tf_ckpt_ext._src.data.resumable import ResumableDataset, ResumableSaveable
from tf_ckpt_ext._src.state import children, object_graph, saveables
from tf_ckpt_ext._src.state.random_state import GlobalRandomState

_VALUE = "VARIABLE_VALUE"
_PythonState = tf.train.experimental.PythonState


def is_variable(obj: Any) -> bool:
    return isinstance(obj, compat.KerasVariable | tf.Variable)


def unwrapped(obj: Any) -> Any:
    """A Keras variable's `tf.Variable`, if it has one yet. `.value` could be a cast or a copy."""
    is_keras = isinstance(obj, compat.KerasVariable)
    return obj._value if is_keras and obj._value is not None else obj


def has_state(obj: Any) -> bool:
    return type(obj) in object_graph.LEAVES or bool(compat.saveable_factories(obj))


def is_seed(obj: Any) -> bool:
    """Random seed state, the one thing that a strict restore can do without."""
    if is_variable(obj):
        return saveables.is_seed_key(obj.name.removesuffix(":0")) or "StateVar" in obj.name
    return isinstance(obj, GlobalRandomState)


def of_object(obj: Any, stem: str) -> tuple[list[Any], list[tuple[str, str, str]]]:
    """An object's own saveables, under keys from `stem`, and its attributes in the graph."""
    obj = unwrapped(obj)
    if type(obj) in object_graph.LEAVES or isinstance(obj, compat.KerasVariable):
        saveable = saveables.VariableSaveable(obj, stem + _VALUE)
        return [saveable], [
            (_VALUE, saveable.name, "" if saveable.is_waiting else compat.shared_name(obj))
        ]
    # From the type: asking a sync-on-read variable for what it lacks makes all workers read it.
    legacy_name = compat.legacy_saveable_name(type(obj))
    special = _special(
        obj, stem + ("py_state" if isinstance(obj, _PythonState) else legacy_name or "")
    )
    full_name = getattr(obj, "_shared_name", "") if isinstance(obj, tf.Variable) else ""
    found, attributes = [], []
    factories = {"": special} if special else compat.saveable_factories(obj)
    for name, factory in factories.items():
        by_tensor = not legacy_name and (bool(special) or compat.has_serialize_to_tensors(obj))
        local = legacy_name or ("" if by_tensor else name)
        key = stem + compat.escape(local)
        made = list(_from_factory(factory, key))
        found += made
        keys = dict.fromkeys(spec.name for s in made for spec in s.specs) if by_tensor else [key]
        attributes += [(k[len(stem) :] if by_tensor else local, k, full_name) for k in keys]
    return found, attributes


def _special(obj: Any, name: str) -> Any:
    """Our own saveable for `obj`, where stock's has none or falls short."""
    if isinstance(obj, iterator_ops.KINDS):
        return IteratorSaveable(obj, name)
    if isinstance(obj, ResumableDataset):
        return ResumableSaveable(obj, name)
    if isinstance(obj, _PythonState) and not isinstance(obj, saveables.NotCheckpointable):
        if not tf.executing_eagerly():
            raise ValueError(f"A Saver cannot save the Python state {name} in a graph.")
        return saveables.PythonStateSaveable(obj, name)
    return None


def _from_factory(factory: Any, name: str) -> Iterator[Any]:
    return compat.saveables_for_op(factory(name=name) if callable(factory) else factory, name)


def of_var_list(var_list: Any) -> list[Any]:
    """The saveables for a Saver's `var_list`, under stock's keys wherever stock has some."""
    pairs = var_list.items() if isinstance(var_list, Mapping) else _with_names(var_list)
    found = [s for name, value in sorted(pairs, key=lambda p: p[0]) for s in of_named(value, name)]
    ops, keys = set(), set()
    for saveable in found:
        if saveable.op is not None and id(saveable.op) in ops:
            raise ValueError(f"The same saveable will be restored with two names: {saveable.name}")
        ops.add(id(saveable.op))
        for spec in saveable.specs:
            if (key := (str(spec.name), str(spec.slice_spec))) in keys:
                raise ValueError(
                    f"At least two variables have the same name: {spec.name}. Name them apart, or "
                    "pass a dict of names. (Two different ResourceVariable objects with the same "
                    f"shared_name '{spec.name}' were passed to the Saver.)"
                )
            keys.add(key)
    return found


class Collector:
    """`of_var_list`, remembered for as long as the list is the same plain variables."""

    def __init__(self) -> None:
        self._key: Any = None
        self._saveables: list[Any] = []  # They keep the variables, and so their ids, alive.

    def saveables(self, var_list: Any) -> list[Any]:
        named = isinstance(var_list, Mapping)
        if not named and not isinstance(var_list, list | tuple):
            return of_var_list(var_list)
        values = var_list.values() if named else var_list
        if not set(map(type, values)).issubset(saveables.PLAIN_VARIABLES):
            return of_var_list(var_list)
        key = list(var_list) if named else None, list(map(id, values))
        if key != self._key:
            self._saveables, self._key = of_var_list(var_list), key
        return self._saveables


def _with_names(var_list: Any) -> Iterable[tuple[str, Any]]:
    if not isinstance(var_list, list | tuple | set):
        return compat.op_list_to_dict(var_list).items()  # Raises.
    ours, rest = {}, []
    for item in tf.nest.flatten(list(var_list)):
        if isinstance(item, iterator_ops.KINDS):
            item = IteratorSaveable(item)
        if isinstance(item, compat.KerasVariable):
            ours[id(item)] = item.path, item
        elif _is_eager_variable(item) and not compat.slice_info(item):
            ours[id(item)] = compat.shared_name(item), item
        elif isinstance(item, compat.SaveableObject):
            ours[id(item)] = item.name, item
        elif isinstance(item, ResumableDataset):
            ours[id(item)] = "dataset", item
        elif is_composite(item) or isinstance(item, _PythonState):
            of_named(item, type(item).__name__)  # Raises if it could not be saved by name either.
            raise ValueError(
                f"A {type(item).__name__} in a list has no name to be saved under. Pass a dict, "
                "as in Saver({'name': it}), which saves it whole."
            )
        elif isinstance(item, compat.Trackable) and not isinstance(item, tf.Variable):
            # One by one: of two tables with one name, stock would drop the first in silence.
            ours.update({id(s): (n, s) for n, s in compat.op_list_to_dict([item]).items()})
        else:
            rest.append(item)
    return [*ours.values(), *compat.op_list_to_dict(rest).items()]


def _is_eager_variable(obj: Any) -> bool:
    plain = type(obj) in saveables.PLAIN_VARIABLES
    return plain and not compat.in_graph_mode(obj) and tf.executing_eagerly()


def is_composite(obj: Any) -> bool:
    """A module, an optimizer or the like: its state is in its children, which stock leaves out."""
    if type(obj) in object_graph.LEAVES:
        return False
    if not isinstance(obj, compat.Trackable) or is_variable(obj) or isinstance(obj, list | tuple):
        return isinstance(obj, children.HOLDERS + children.DISTRIBUTED)
    if isinstance(obj, tf.saved_model.experimental.TrackableResource):  # A table, static or not.
        return False
    return isinstance(obj, tf.Module) or bool(children.children(obj)) or not has_state(obj)


def of_named(value: Any, name: str) -> Sequence[Any]:
    """The saveables for one entry of a `var_list` dict."""
    value = unwrapped(value)
    if _is_eager_variable(value) and isinstance(name, str):
        return [saveables.VariableSaveable(value, name)]
    if not isinstance(name, str) or isinstance(value, compat.SaveableObject):
        return list(compat.saveables_for_op(value, name))
    if isinstance(value, compat.KerasVariable):
        return [saveables.VariableSaveable(value, name)]
    if special := _special(value, f"{name}_py_state" if isinstance(value, _PythonState) else name):
        return [special]
    if isinstance(value, tf.distribute.DistributedValues | compat.ShardedVariable):
        return list(_from_factory(compat.gather_saveables(value)[_VALUE], name))
    if not is_composite(value):
        return list(compat.saveables_for_op(value, name))

    def own_children(obj: Any) -> dict[str, Any]:
        found = children.children(obj)
        return {edge: found[edge] for edge in found if edge != object_graph.BORROWED}

    root = children.node_for(value)
    nodes = object_graph.walk(root, own_children) if root is not None else []
    object_graph.require_saveable(nodes)
    found = list(compat.saveables_for_op(root, name)) if nodes else []
    for node in nodes[1:]:
        stem = f"{name}/{node.path}{object_graph.ATTRIBUTES}"
        found += (
            of_named(node.obj, stem + _VALUE)
            if is_variable(node.obj)
            else of_object(node.obj, stem)[0]
        )
    return found
