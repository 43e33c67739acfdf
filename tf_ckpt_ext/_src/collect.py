"""Finds the saveables of an object."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import tensorflow as tf

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.data.iterators import iterator_ops
from tf_ckpt_ext._src.data.iterators.iterator_saveable import IteratorSaveable
from tf_ckpt_ext._src.data.resumable import ResumableDataset, ResumableSaveable
from tf_ckpt_ext._src.objects import children, object_graph, untracked
from tf_ckpt_ext._src.saveables import naming, python_state, saveables, variables
from tf_ckpt_ext._src.values import plain_state, random_state

Saveables = list[compat.SaveableObject]

POSITIONS = (*iterator_ops.KINDS, ResumableDataset)
_VALUE = naming.VARIABLE_VALUE
_PythonState = tf.train.experimental.PythonState


def has_state(obj: compat.Trackable) -> bool:
    return type(obj) in object_graph.LEAVES or bool(compat.saveable_factories(obj))


def variable_saveables(variable: compat.Trackable, key: str) -> Saveables:
    """Returns the saveable of any variable, or one for each part of a sharded one."""
    variable = variables.unwrapped(variable)
    if type(variable) in variables.PLAIN:
        return [saveables.VariableSaveable(variable, key)]
    if isinstance(variable, compat.KerasVariable):
        return [saveables.UninitializedSaveable(variable, key)]
    if isinstance(variable, variables.DISTRIBUTED):
        return list(_from_factory(compat.gather_saveables(variable)[_VALUE], key))
    return list(compat.saveables_for_op(variable, key))


def object_saveables(
    obj: compat.Trackable, stem: str
) -> tuple[Saveables, list[object_graph.Attribute]]:
    """An object's own saveables, under keys from `stem`, and its attributes in the graph."""
    obj = variables.unwrapped(obj)
    if type(obj) in object_graph.LEAVES or isinstance(obj, compat.KerasVariable):
        key = stem + _VALUE
        return variable_saveables(obj, key), [(_VALUE, key, variables.name_of(obj))]
    if isinstance(obj, children.StandIn):
        return _stored_saveables(obj.stored, stem)
    # From the type: asking a sync-on-read variable for what it lacks makes all workers read it.
    legacy_name = compat.legacy_saveable_name(type(obj))
    suffix = legacy_name or ""
    if isinstance(obj, _PythonState):
        suffix = "py_state"
    special = own_saveable(obj, stem + suffix)
    full_name = variables.name_of(obj)
    own = []
    attributes = []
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
        own += made
    return own, attributes


def _spec_names(own: Saveables) -> list[str]:
    names = []
    for saveable in own:
        names += [spec.name for spec in saveable.specs]
    return list(dict.fromkeys(names))


def _stored_saveables(
    stored: Sequence[children.StoredValue], stem: str
) -> tuple[Saveables, list[object_graph.Attribute]]:
    tensors = {}
    attributes = []
    for value in stored:
        key = stem + compat.escape(value.name)
        attributes.append((value.name, key, value.full_name))
        tensors.update({key + suffix: tensor for suffix, tensor in value.tensors.items()})
        if value.pipeline_record:
            tensors[saveables.pipeline_record_key(key)] = tf.constant(value.pipeline_record)
    specs = [saveables.SaveSpec(tensor, "", key) for key, tensor in tensors.items()]
    if not specs:
        return [], attributes
    return [saveables.SaveableObject(None, specs, stem)], attributes


def own_saveable(obj: object, name: str) -> compat.SaveableObject | None:
    """Our own saveable for `obj`, where TensorFlow has none or falls short."""
    if isinstance(obj, iterator_ops.KINDS):
        return IteratorSaveable(obj, name)
    if isinstance(obj, ResumableDataset):
        return ResumableSaveable(obj, name)
    if isinstance(obj, _PythonState) and not isinstance(obj, saveables.NotCheckpointable):
        if isinstance(obj, untracked.Node):
            return saveables.UntrackedSaveable(obj, name)
        if isinstance(obj, plain_state.State):
            return python_state.StateSaveable(obj, name)
        if type(obj) is random_state.GlobalRandomState:
            return python_state.GlobalRandomSaveable(obj, name)
        return saveables.PythonStateSaveable(obj, name)
    return None


def _from_factory(factory: object, name: str) -> Iterator[compat.SaveableObject]:
    return compat.saveables_for_op(factory(name=name) if callable(factory) else factory, name)


def is_eager_variable(obj: compat.Trackable) -> bool:
    plain = type(obj) in variables.PLAIN
    return plain and not compat.in_graph_mode(obj) and tf.executing_eagerly()


def is_whole_variable(obj: compat.Trackable) -> bool:
    """Returns whether `obj` is a Keras variable, or an eager one that is no slice of another."""
    if isinstance(obj, compat.KerasVariable):
        return True
    return is_eager_variable(obj) and not compat.slice_info(obj)
