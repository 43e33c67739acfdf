"""The serialize and deserialize ops, for every kind of iterator."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator

import tensorflow as tf

from tf_ckpt_ext._src import compat, errors
from tf_ckpt_ext._src.data import description, graphs, traits
from tf_ckpt_ext._src.runtime import walk

KINDS = (compat.OwnedIterator, tf.compat.v1.data.Iterator, compat.NumpyIterator)

_FORMAT = "tf_ckpt_ext iterator 1"
_NEEDS_SESSION_STATE = {
    *("Placeholder", "PlaceholderV2", "PlaceholderWithDefault"),
    *("ReadVariableOp", "VariableV2", "Variable"),
}
_OWN_INITIALIZER = "tf_ckpt_ext_reopen"
# For iterators that embed their dataset: a variable with the graph of the one now open.
_open_graphs: weakref.WeakKeyDictionary[tf.data.Iterator, tf.Variable] = weakref.WeakKeyDictionary()
_watched: weakref.WeakSet[tf.Operation] = weakref.WeakSet()


def serialize_iterator(iterator: tf.data.Iterator, *, embed_dataset: bool = False) -> tf.Tensor:
    """Returns an iterator's position as a scalar string, such as `tf.io.write_file` takes.

    >>> iterator = iter(tf.data.Dataset.range(5))
    >>> tce.serialize_iterator(iterator).dtype
    tf.string

    Args:
        iterator: An eager, one-shot, initializable or `from_structure` iterator.
        embed_dataset: Whether the string holds the dataset's graph too.

    Returns:
        A scalar string tensor for `deserialize_iterator`.

    Raises:
        CheckpointError: TensorFlow cannot serialize the pipeline.
    """
    iterator = unwrap(iterator)
    policy = policy_for(iterator)
    with pointing_to_replay("this iterator"):
        parts = [
            _FORMAT,
            description.element_type(iterator.element_spec),
            tf.io.serialize_tensor(state(iterator, policy)),
            open_graph(iterator, policy) if embed_dataset else "",
        ]
    return tf.io.serialize_tensor(tf.stack(parts))


def deserialize_iterator(
    iterator: tf.data.Iterator, state: tf.Tensor | bytes, *, embed_dataset: bool = False
) -> tf.Operation | None:
    """Moves an iterator to the position in a string from `serialize_iterator`.

    >>> iterator = iter(tf.data.Dataset.range(5))
    >>> state, first = tce.serialize_iterator(iterator), next(iterator)
    >>> tce.deserialize_iterator(iterator, state)
    >>> int(next(iterator))
    0

    Args:
        iterator: The iterator to move.
        state: The string.
        embed_dataset: Whether the iterator goes on with the dataset in the string. That is code,
            so pass this only for a string that you trust.

    Returns:
        In a graph, the op to run.

    Raises:
        tf.errors.InvalidArgumentError: The string is from an iterator of another element type.
    """
    iterator = unwrap(iterator)
    live_type = description.element_type(iterator.element_spec)
    parts = tf.reshape(tf.io.parse_tensor(state, tf.string), [-1])
    version, saved_type, position, graph = tf.unstack(tf.concat([parts, [""] * 4], 0)[:4], 4)
    checks = [
        _require(
            tf.equal(version, _FORMAT),
            "This is not a string that this release's serialize_iterator made.",
        ),
        _require(
            tf.equal(saved_type, live_type),
            tf.strings.join(["The element type was ", saved_type, f", is {live_type}."]),
        ),
        _require(
            tf.not_equal(graph, "") | (not embed_dataset),
            "The string holds no dataset: it was made without embed_dataset=True.",
        ),
    ]
    with tf.control_dependencies(checks):
        position = tf.io.parse_tensor(position, tf.variant)
        return restore(iterator, position, graph if embed_dataset else None)


def _require(condition: tf.Tensor, message: str | tf.Tensor) -> tf.Operation | None:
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
    return graphs.Policy.FAIL if dataset is None else traits.policy_of(dataset)


@contextlib.contextmanager
def pointing_to_replay(name: str) -> Iterator[None]:
    """Explains TensorFlow's refusal to serialize an iterator."""
    try:
        yield
    except (tf.errors.FailedPreconditionError, tf.errors.UnimplementedError) as error:
        is_ours = "SerializeIterator" in error.message or "DatasetToGraph" in error.message
        if not is_ours or "not been initialized" in error.message:
            raise
        raise errors.CheckpointError(
            f"TensorFlow cannot serialize {name}. Loop over a ResumableDataset and save that: it "
            "resumes any pipeline."
        )._with_tf_types(type(error), phrase=error.message) from None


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
    with compat.colocate_with(resource):
        if graph is not None:
            # By way of the variable also because a constant graph fails in constant folding.
            opened = reopen(iterator, graphs.instantiate(_graph_variable(iterator).assign(graph)))
        else:
            # A session may not have run the initializer yet. It needs no feeds, so we can.
            dataset = graph_dataset(iterator) if compat.iterator_initializer(iterator) else None
            with tf.control_dependencies([position] if dataset is not None else []):
                opened = None if dataset is None else reopen(iterator, dataset)
        with tf.control_dependencies([] if opened is None else [opened]):
            return tf.raw_ops.DeserializeIterator(resource_handle=resource, serialized=position)


def reopen(iterator: tf.data.Iterator, dataset: tf.Tensor) -> tf.Operation | None:
    resource = compat.iterator_resource(iterator)
    with compat.colocate_with(resource):
        return tf.raw_ops.MakeIterator(dataset=dataset, iterator=resource, name=_OWN_INITIALIZER)


def _initializers(iterator: tf.data.Iterator) -> list[tf.Operation]:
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
    initializers = _initializers(iterator)
    if len(initializers) != 1:
        return None
    dataset = initializers[0].inputs[0]
    ops = walk.reachable([dataset.op], lambda op: [tensor.op for tensor in op.inputs])
    return None if any(op.type in _NEEDS_SESSION_STATE for op in ops) else dataset


def has_embedded_dataset(iterator: tf.data.Iterator) -> bool:
    return iterator in _open_graphs


def _graph_variable(iterator: tf.data.Iterator) -> tf.Variable:
    """Uninitialized until a restore, or an initializer that we watch, opens a dataset."""
    if iterator not in _open_graphs:
        with tf.init_scope():
            _open_graphs[iterator] = compat.ResourceVariable(
                "", trainable=False, collections=[], name="open_dataset"
            )
    return _open_graphs[iterator]


def open_graph(iterator: tf.data.Iterator, policy: graphs.Policy) -> tf.Tensor:
    """The graph of the dataset that `iterator` is reading, which may be a restored one."""
    variable = _graph_variable(iterator)
    for initializer in _initializers(iterator):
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
    with tf.control_dependencies([_require(tf.not_equal(graph, ""), unknown)]):
        return tf.identity(graph)
