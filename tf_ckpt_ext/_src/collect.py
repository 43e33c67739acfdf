"""Finds the saveables for an object, and for a Saver's `var_list`."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator, Mapping, Sequence

import tensorflow as tf

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.data import iterator_ops
from tf_ckpt_ext._src.data.iterator_saveable import IteratorSaveable
from tf_ckpt_ext._src.data.resumable import ResumableDataset, ResumableSaveable
from tf_ckpt_ext._src.state import (
    children,
    identity,
    object_graph,
    omissions,
    plain_state,
    random_state,
    saveables,
    seeds,
    untracked,
    variables,
)

Saveables = list[compat.SaveableObject]
VarList = Mapping[str, object] | Sequence[object]

POSITIONS = (*iterator_ops.KINDS, ResumableDataset)
_VALUE = object_graph.VARIABLE_VALUE
_PythonState = tf.train.experimental.PythonState


def has_state(obj: compat.Trackable) -> bool:
    return type(obj) in object_graph.LEAVES or bool(compat.saveable_factories(obj))


def of_variable(variable: compat.Trackable, key: str) -> compat.SaveableObject:
    """The one saveable of any variable: plain, Keras's or distributed."""
    variable = variables.unwrapped(variable)
    if type(variable) in variables.PLAIN:
        return saveables.VariableSaveable(variable, key)
    if isinstance(variable, compat.KerasVariable):
        return saveables.UninitializedSaveable(variable, key)
    return of_named(variable, key)[0]


def of_object(obj: compat.Trackable, stem: str) -> tuple[Saveables, list[object_graph.Attribute]]:
    """An object's own saveables, under keys from `stem`, and its attributes in the graph."""
    obj = variables.unwrapped(obj)
    if type(obj) in object_graph.LEAVES or isinstance(obj, compat.KerasVariable):
        return [of_variable(obj, stem + _VALUE)], [(_VALUE, stem + _VALUE, variables.name_of(obj))]
    if isinstance(obj, children.StandIn):
        return _of_stored(obj.stored, stem)
    # From the type: asking a sync-on-read variable for what it lacks makes all workers read it.
    legacy_name = compat.legacy_saveable_name(type(obj))
    special = _special(
        obj, stem + ("py_state" if isinstance(obj, _PythonState) else legacy_name or "")
    )
    full_name = variables.name_of(obj)
    found, attributes = [], []
    factories = {"": special} if special else compat.saveable_factories(obj)
    for name, factory in factories.items():
        if not legacy_name and (special or compat.has_serialize_to_tensors(obj)):
            made = list(_from_factory(factory, stem))
            attributes += [(key[len(stem) :], key, full_name) for key in _spec_names(made)]
        else:
            attribute = legacy_name or name
            key = stem + compat.escape(attribute)
            made = list(_from_factory(factory, key))
            attributes.append((attribute, key, full_name))
        found += made
    return found, attributes


def _spec_names(found: Saveables) -> list[str]:
    return list(dict.fromkeys(spec.name for saveable in found for spec in saveable.specs))


def _of_stored(
    stored: Sequence[children.StoredValue], stem: str
) -> tuple[Saveables, list[object_graph.Attribute]]:
    tensors, attributes = {}, []
    for value in stored:
        key = stem + compat.escape(value.name)
        attributes.append((value.name, key, value.full_name))
        tensors.update({key + suffix: tensor for suffix, tensor in value.tensors.items()})
        if value.pipeline_record:
            tensors[saveables.pipeline_record_key(key)] = tf.constant(value.pipeline_record)
    specs = [saveables.SaveSpec(tensor, "", key) for key, tensor in tensors.items()]
    return [saveables.SaveableObject(None, specs, stem)] if specs else [], attributes


def _special(obj: object, name: str) -> compat.SaveableObject | None:
    """Our own saveable for `obj`, where TensorFlow has none or falls short."""
    if isinstance(obj, iterator_ops.KINDS):
        return IteratorSaveable(obj, name)
    if isinstance(obj, ResumableDataset):
        return ResumableSaveable(obj, name)
    if isinstance(obj, _PythonState) and not isinstance(obj, saveables.NotCheckpointable):
        if isinstance(obj, untracked.Node):
            return saveables.UntrackedSaveable(obj, name)
        if isinstance(obj, plain_state.State):
            return plain_state.StateSaveable(obj, name)
        if type(obj) is random_state.GlobalRandomState:
            return random_state.GlobalRandomSaveable(obj, name)
        return saveables.PythonStateSaveable(obj, name)
    return None


def is_python_state(saveable: compat.SaveableObject) -> bool:
    """Whether its value is outside any graph, so that a session must be fed it."""
    return isinstance(saveable, saveables.PythonStateSaveable | plain_state.StateSaveable)


def _from_factory(factory: object, name: str) -> Iterator[compat.SaveableObject]:
    return compat.saveables_for_op(factory(name=name) if callable(factory) else factory, name)


def of_var_list(var_list: VarList) -> Saveables:
    """The saveables for a Saver's `var_list`, under TensorFlow's keys wherever it has some."""
    pairs = var_list.items() if isinstance(var_list, Mapping) else _with_names(var_list)
    found = [s for name, value in sorted(pairs, key=lambda p: p[0]) for s in of_named(value, name)]
    ops, keys = set(), set()
    for saveable in found:
        if saveable.op is not None and id(saveable.op) in ops:
            raise ValueError(f"The same saveable will be restored with two names: {saveable.name}")
        ops.add(id(saveable.op))
        for key in _keys(saveable):
            if key in keys:
                raise ValueError(
                    f"At least two variables have the same name: {key[0]}. Name them apart, or "
                    "pass a dict of names. (Two different ResourceVariable objects with the same "
                    f"shared_name '{key[0]}' were passed to the Saver.)"
                )
            keys.add(key)
    return found


def _keys(saveable: compat.SaveableObject) -> list[tuple[str, str]]:
    if isinstance(saveable, saveables.VariableSaveable | plain_state.StateSaveable):
        return [(saveable.name, "")]  # Without making their specs.
    return [(str(spec.name), str(spec.slice_spec)) for spec in saveable.specs]


class Collector:
    """`of_var_list`, remembered for as long as the list is the same plain variables."""

    def __init__(self) -> None:
        self._key: object = None
        self._saveables: Saveables = []  # They keep the variables, and so their ids, alive.

    def saveables(self, var_list: VarList) -> Saveables:
        if not isinstance(var_list, Mapping | list | tuple):
            return of_var_list(var_list)
        values = var_list.values() if isinstance(var_list, Mapping) else var_list
        if not set(map(type, values)).issubset(variables.PLAIN):
            return of_var_list(var_list)
        key = list(var_list) if isinstance(var_list, Mapping) else None, list(map(id, values))
        if key != self._key:
            self._saveables, self._key = of_var_list(var_list), key
        return self._saveables


def _with_names(var_list: VarList) -> Iterable[tuple[str, object]]:
    if not isinstance(var_list, list | tuple | set):
        return compat.op_list_to_dict(var_list).items()  # Raises.
    ours, rest = {}, []
    for item in tf.nest.flatten(list(var_list)):
        if isinstance(item, iterator_ops.KINDS):
            item = IteratorSaveable(item)
        is_whole_variable = _is_eager_variable(item) and not compat.slice_info(item)
        if is_whole_variable or isinstance(item, compat.KerasVariable):
            ours[id(item)] = variables.name_of(item), item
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
            # One by one: of two tables with one name, TensorFlow would drop the first in silence.
            ours.update({id(s): (n, s) for n, s in compat.op_list_to_dict([item]).items()})
        else:
            rest.append(item)
    return [*_number_seeds_apart(ours.values()), *compat.op_list_to_dict(rest).items()]


def _number_seeds_apart(pairs: Iterable[tuple[str, object]]) -> Iterator[tuple[str, object]]:
    """The seeds of a cell and of its clone, as in a Bidirectional layer, have one name."""
    uses: collections.Counter[str] = collections.Counter()
    for name, item in pairs:
        if uses[name] and seeds.is_seed_key(name):
            yield f"{name}_{uses[name]}", item
        else:
            yield name, item
        uses[name] += 1


def _is_eager_variable(obj: compat.Trackable) -> bool:
    plain = type(obj) in variables.PLAIN
    return plain and not compat.in_graph_mode(obj) and tf.executing_eagerly()


def is_composite(obj: compat.Trackable) -> bool:
    """A module, an optimizer or the like: its state is in children, which a Saver would miss."""
    if type(obj) in object_graph.LEAVES:
        return False
    if (
        not isinstance(obj, compat.Trackable)
        or variables.is_variable(obj)
        or isinstance(obj, list | tuple)
    ):
        return isinstance(obj, children.HOLDERS + children.DISTRIBUTED)
    if isinstance(obj, tf.saved_model.experimental.TrackableResource):  # A table, static or not.
        return False
    return isinstance(obj, tf.Module) or bool(children.children(obj)) or not has_state(obj)


def of_named(value: compat.Trackable, name: str) -> Saveables:
    """The saveables for one entry of a `var_list` dict."""
    value = variables.unwrapped(value)
    if _is_eager_variable(value) and isinstance(name, str):
        return [saveables.VariableSaveable(value, name)]
    if not isinstance(name, str) or isinstance(value, compat.SaveableObject):
        return list(compat.saveables_for_op(value, name))
    if isinstance(value, compat.KerasVariable):
        return [saveables.UninitializedSaveable(value, name)]
    if special := _special(value, f"{name}_py_state" if isinstance(value, _PythonState) else name):
        return [special]
    if isinstance(value, tf.distribute.DistributedValues | compat.ShardedVariable):
        return list(_from_factory(compat.gather_saveables(value)[_VALUE], name))
    if not is_composite(value):
        return list(compat.saveables_for_op(value, name))
    nodes = walk_whole(value)
    omissions.report(nodes)
    found = list(compat.saveables_for_op(nodes[0].obj, name)) if nodes else []
    for node in nodes[1:]:
        stem = f"{name}/{node.path}{object_graph.ATTRIBUTES}"
        found += (
            of_named(node.obj, stem + _VALUE)
            if variables.is_variable(node.obj)
            else of_object(node.obj, stem)[0]
        )
    return found


def walk_whole(value: compat.Trackable) -> list[object_graph.Node]:
    """The objects that a Saver saves under one name. An optimizer's model is not among them."""

    def own_children(obj: compat.Trackable) -> children.Children:
        found = children.children(obj)
        if identity.is_optimizer(obj):
            found.pop(object_graph.BORROWED, None)
        return found

    root = children.node_for(value)
    return [] if root is None else object_graph.walk(root, own_children)
