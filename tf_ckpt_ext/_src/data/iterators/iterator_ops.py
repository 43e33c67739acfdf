"""The serialize and deserialize ops, for every kind of iterator."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator

import tensorflow as tf

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.data.inspection import graphs, traits

KINDS = (compat.OwnedIterator, tf.compat.v1.data.Iterator, compat.NumpyIterator)

_NEEDS_SESSION_STATE = {
    *("Placeholder", "PlaceholderV2", "PlaceholderWithDefault"),
    *("ReadVariableOp", "VariableV2", "Variable"),
}
_OWN_INITIALIZER = "tf_ckpt_ext_reopen"
# On an iterator that embeds its dataset: a variable with the graph of the one now open.
_OPEN_GRAPH = "_tf_ckpt_open_graph"
_watched: weakref.WeakSet[tf.Operation] = weakref.WeakSet()


def require(condition: tf.Tensor, message: str | tf.Tensor) -> tf.Operation | None:
    """Raises InvalidArgumentError unless `condition` holds: at once, or by the op returned."""
    if tf.executing_eagerly() and not condition:
        raise tf.errors.InvalidArgumentError(
            None, None, tf.compat.as_str(tf.constant(message).numpy())
        )
    return tf.debugging.Assert(condition, [message])


def unwrap(iterator: tf.data.Iterator) -> tf.data.Iterator:
    if isinstance(iterator, compat.NumpyIterator):
        return compat.inner_iterator(iterator)
    if not isinstance(iterator, KINDS):
        raise TypeError(
            f"Expected a tf.data iterator, got {type(iterator).__name__}. For a dataset, pass "
            "iter(dataset), or use a ResumableDataset, which takes distributed datasets too."
        )
    return iterator


def policy_for(iterator: tf.data.Iterator) -> graphs.Policy:
    dataset = compat.iterator_dataset(iterator)
    if dataset is None:
        return graphs.Policy.FAIL
    return traits.policy_of(dataset)


def state(iterator: tf.data.Iterator, policy: graphs.Policy) -> tf.Tensor:
    resource = compat.iterator_resource(iterator)
    with compat.colocate_with(resource):
        return tf.raw_ops.SerializeIterator(
            resource_handle=resource, external_state_policy=policy.value
        )


def restore(
    iterator: tf.data.Iterator, position: tf.Tensor, graph: tf.Tensor | None = None
) -> tf.Operation | None:
    """Moves `iterator` to `position`, in the dataset `graph` if there is one."""
    resource = compat.iterator_resource(iterator)
    dataset = None
    with compat.colocate_with(resource):
        if graph is not None:
            # By way of the variable also because a constant graph fails in constant folding.
            dataset = graphs.instantiate(_graph_variable(iterator).assign(graph))
        elif compat.iterator_initializer(iterator):
            # A session may not have run the initializer yet. If it needs no feeds, we can.
            dataset = graph_dataset(iterator)
    return deserialize(resource, position, dataset)


def deserialize(
    resource: tf.Tensor, position: tf.Tensor, dataset: tf.Tensor | None
) -> tf.Operation | None:
    """Moves an iterator's resource to `position`, after opening `dataset` if there is one."""
    opened = []
    if dataset is not None:
        with tf.control_dependencies([position]):
            opened.append(reopen(resource, dataset))
    with compat.colocate_with(resource), tf.control_dependencies(opened):
        return tf.raw_ops.DeserializeIterator(resource_handle=resource, serialized=position)


def reopen(resource: tf.Tensor, dataset: tf.Tensor) -> tf.Operation | None:
    with compat.colocate_with(resource):
        return tf.raw_ops.MakeIterator(dataset=dataset, iterator=resource, name=_OWN_INITIALIZER)


def initializers(iterator: tf.data.Iterator) -> list[tf.Operation]:
    if isinstance(iterator, compat.OwnedIterator):
        return []
    users = compat.iterator_resource(iterator).consumers()
    return [op for op in users if op.type == "MakeIterator" and _OWN_INITIALIZER not in op.name]


def graph_dataset(iterator: tf.data.Iterator) -> tf.Tensor | None:
    """The dataset of a TF1 iterator, if it has just one and that needs no feed or variable."""
    source = compat.iterator_resource(iterator).op
    if source.type == "OneShotIterator":
        factory = compat.graph_function(source.graph, source.get_attr("dataset_factory").name)
        return tf.raw_ops.StatefulPartitionedCall(args=[], Tout=[tf.variant], f=factory)[0]
    own_initializers = initializers(iterator)
    if len(own_initializers) != 1:
        return None
    dataset = own_initializers[0].inputs[0]
    ops = graphs.ancestors([dataset.op])
    if any(op.type in _NEEDS_SESSION_STATE for op in ops):
        return None
    return dataset


def dataset_nodes(iterator: tf.data.Iterator) -> Iterator[tuple[graphs.Node, graphs.Scope]]:
    """Yields the nodes of every dataset that a TF1 iterator may read, with no need of a session."""
    if isinstance(iterator, compat.OwnedIterator):
        return
    resource = compat.iterator_resource(iterator)
    datasets = [initializer.inputs[0].op for initializer in initializers(iterator)]
    graph = graphs.from_ops(resource.graph, graphs.ancestors([resource.op, *datasets]))
    for node in graph.nodes.values():
        yield from graph.with_callees(node)


def reopened_dataset(resource: tf.Tensor) -> tf.Tensor | None:
    """Returns the dataset that a restore opens first, for an iterator in an imported graph."""
    for op in resource.consumers():
        if op.type == "MakeIterator" and _OWN_INITIALIZER in op.name:
            dataset = op.inputs[0]
            if dataset.op.type == "DatasetFromGraph":
                return None
            return dataset
    return None


def after_resource(iterator: tf.data.Iterator) -> contextlib.AbstractContextManager:
    """For ops that may fail. That would cancel a one-shot iterator's opening for good."""
    return tf.control_dependencies([compat.iterator_resource(iterator)])


def has_embedded_dataset(iterator: tf.data.Iterator) -> bool:
    return _OPEN_GRAPH in vars(iterator)


def _graph_variable(iterator: tf.data.Iterator) -> tf.Variable:
    """Uninitialized until a restore, or an initializer that we watch, opens a dataset."""
    if not has_embedded_dataset(iterator):
        with tf.init_scope():
            vars(iterator)[_OPEN_GRAPH] = compat.ResourceVariable(
                "", trainable=False, collections=[], name="open_dataset"
            )
    return vars(iterator)[_OPEN_GRAPH]


def open_graph(iterator: tf.data.Iterator, policy: graphs.Policy) -> tf.Tensor:
    """Returns the graph of the dataset that `iterator` is reading, which may be a restored one."""
    variable = _graph_variable(iterator)
    for initializer in initializers(iterator):
        if initializer not in _watched:  # No op tells which of them ran last, so each records it.
            _watched.add(initializer)
            graph = graphs.serialize(initializer.inputs[0], graphs.Policy.IGNORE)
            compat.add_control_input(initializer, variable.assign(graph, read_value=False))
    if isinstance(iterator, compat.OwnedIterator):
        source = compat.iterator_dataset(iterator)
        dataset = None if source is None else compat.variant(source)
    else:
        dataset = graph_dataset(iterator)
    recorded = tf.cond(variable.is_initialized(), variable.read_value, lambda: tf.constant(""))
    own = "" if dataset is None else graphs.serialize(dataset, policy)
    graph = tf.where(tf.equal(recorded, ""), own, recorded)
    unknown = "Cannot embed the dataset, because it is not known which one the iterator reads."
    with tf.control_dependencies([require(tf.not_equal(graph, ""), unknown)]):
        return tf.identity(graph)
