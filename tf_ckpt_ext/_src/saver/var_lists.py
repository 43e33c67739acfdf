"""Turns a Saver's `var_list` into saveables, under TensorFlow's keys wherever it has some."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator, Mapping, Sequence

import tensorflow as tf

from tf_ckpt_ext._src import collect, compat
from tf_ckpt_ext._src.collect import Saveables
from tf_ckpt_ext._src.data.iterators import iterator_ops
from tf_ckpt_ext._src.data.iterators.iterator_saveable import IteratorSaveable
from tf_ckpt_ext._src.data.resumable import ResumableDataset
from tf_ckpt_ext._src.objects import children, identity, object_graph, omissions, seeds
from tf_ckpt_ext._src.runtime import walk
from tf_ckpt_ext._src.saveables import naming, python_state, saveables, variables

VarList = Mapping[str, object] | Sequence[object]
_PythonState = tf.train.experimental.PythonState


def is_python_state(saveable: compat.SaveableObject) -> bool:
    """Returns whether its value is outside any graph, so that a session must be fed it."""
    return isinstance(saveable, saveables.PythonStateSaveable | python_state.StateSaveable)


def to_saveables(var_list: VarList) -> Saveables:
    """The saveables for a Saver's `var_list`, under TensorFlow's keys wherever it has some."""
    pairs: Iterable[tuple[str, object]]
    if isinstance(var_list, Mapping):
        pairs = var_list.items()
    else:
        pairs = _with_names(var_list)
    collected = []
    for name, value in sorted(pairs, key=lambda p: p[0]):
        collected += _entry_saveables(value, name)
    ops = set()
    keys = set()
    for saveable in collected:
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
    return collected


def _keys(saveable: compat.SaveableObject) -> list[tuple[str, str]]:
    if isinstance(saveable, saveables.VariableSaveable | python_state.StateSaveable):
        return [(saveable.name, "")]  # Without making their specs.
    return [(str(spec.name), str(spec.slice_spec)) for spec in saveable.specs]


class Collector:
    """`to_saveables`, remembered for as long as the list is the same plain variables."""

    def __init__(self) -> None:
        self._key: object = None
        self._saveables: Saveables = []  # They keep the variables, and so their ids, alive.

    def saveables(self, var_list: VarList) -> Saveables:
        if not isinstance(var_list, Mapping | list | tuple):
            return to_saveables(var_list)
        values = walk.members(var_list)
        if not set(map(type, values)).issubset(variables.PLAIN):
            return to_saveables(var_list)
        names = list(var_list) if isinstance(var_list, Mapping) else None
        key = names, list(map(id, values))
        if key != self._key:
            self._saveables = to_saveables(var_list)
            self._key = key
        return self._saveables


def _with_names(var_list: VarList) -> Iterable[tuple[str, object]]:
    if not isinstance(var_list, list | tuple | set):
        return compat.op_list_to_dict(var_list).items()  # Raises.
    ours = {}
    rest = []
    for item in tf.nest.flatten(list(var_list)):
        if isinstance(item, iterator_ops.KINDS):
            item = IteratorSaveable(item)
        if collect.is_whole_variable(item):
            ours[id(item)] = variables.name_of(item), item
        elif isinstance(item, compat.SaveableObject):
            ours[id(item)] = item.name, item
        elif isinstance(item, ResumableDataset):
            ours[id(item)] = "dataset", item
        elif is_composite(item) or isinstance(item, _PythonState):
            # This raises if it could not be saved by name either.
            _entry_saveables(item, type(item).__name__)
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


def is_composite(obj: compat.Trackable) -> bool:
    """A module, an optimizer or the like: its state is in children, which a Saver would miss."""
    if type(obj) in object_graph.LEAVES:
        return False
    is_taken_as_it_is = variables.is_variable(obj) or isinstance(obj, list | tuple)
    if is_taken_as_it_is or not isinstance(obj, compat.Trackable):
        return isinstance(obj, children.HOLDERS + children.DISTRIBUTED)
    if isinstance(obj, tf.saved_model.experimental.TrackableResource):  # A table, static or not.
        return False
    return isinstance(obj, tf.Module) or bool(children.children(obj)) or not collect.has_state(obj)


def _entry_saveables(value: compat.Trackable, name: str) -> Saveables:
    """Returns the saveables for one entry of a `var_list` dict."""
    value = variables.unwrapped(value)
    if collect.is_eager_variable(value) and isinstance(name, str):
        return [saveables.VariableSaveable(value, name)]
    if not isinstance(name, str) or isinstance(value, compat.SaveableObject):
        return list(compat.saveables_for_op(value, name))
    if isinstance(value, (compat.KerasVariable, *variables.DISTRIBUTED)):
        return collect.variable_saveables(value, name)
    key = f"{name}_py_state" if isinstance(value, _PythonState) else name
    if own := collect.own_saveable(value, key):
        return [own]
    if not is_composite(value):
        return list(compat.saveables_for_op(value, name))
    nodes = walk_whole(value)
    omissions.report(nodes)
    collected = list(compat.saveables_for_op(nodes[0].obj, name)) if nodes else []
    for node in nodes[1:]:
        stem = f"{name}/{node.path}{naming.ATTRIBUTES}"
        if variables.is_variable(node.obj):
            collected += _entry_saveables(node.obj, stem + naming.VARIABLE_VALUE)
        else:
            collected += collect.object_saveables(node.obj, stem)[0]
    return collected


def walk_whole(value: compat.Trackable) -> list[object_graph.Node]:
    """Returns the objects that a Saver saves under one name.

    An optimizer's model is not among them.
    """

    def own_children(obj: compat.Trackable) -> children.Children:
        by_name = children.children(obj)
        if identity.is_optimizer(obj):
            by_name.pop(object_graph.BORROWED, None)
        return by_name

    root = children.node_for(value)
    if root is None:
        return []
    return object_graph.walk(root, own_children)
