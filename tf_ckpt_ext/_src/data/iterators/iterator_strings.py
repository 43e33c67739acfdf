"""An iterator's position as a string, with the checks that a Saver makes."""

from __future__ import annotations

from collections.abc import Callable

import tensorflow as tf

from tf_ckpt_ext._src import compat, errors
from tf_ckpt_ext._src.data.inspection import description, graphs, traits
from tf_ckpt_ext._src.data.iterators import iterator_checks, iterator_ops
from tf_ckpt_ext._src.data.iterators.iterator_checks import IteratorChecks
from tf_ckpt_ext._src.saveables import positions
from tf_ckpt_ext._src.saveables.options import RestoreOptions

_FORMAT = "tf_ckpt_ext iterator 2"
_FORMATS = ("tf_ckpt_ext iterator 1", _FORMAT)  # The first has no description.
_PART_COUNT = 5
_ADVICE = "Build the pipeline as it was, or read the new one from its start."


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
        CheckpointError: TensorFlow cannot serialize the pipeline, or would restore it wrongly.
    """
    checks = _checks_for(iterator, embed_dataset)
    iterator = checks.iterator

    def describe(pipeline_traits: traits.Traits, state: bytes) -> str:
        checks.warn_of_lost_state(pipeline_traits, lambda: state)
        return description.RECORD.encode(**checks.describe(pipeline_traits))

    with (
        tf.control_dependencies(checks.guard_of_save()),
        iterator_checks.explaining_failed_save(checks.name),
    ):
        state = tf.io.serialize_tensor(iterator_ops.state(iterator, checks.policy))
        graph = ""
        if embed_dataset:
            graph = iterator_ops.open_graph(iterator, checks.policy)
    element_type = description.element_type(iterator.element_spec)
    parts = [_FORMAT, element_type, state, graph, _call(describe, checks, state)]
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
        In a graph, the op to run. It raises each error below as an InvalidArgumentError.

    Raises:
        PipelineChangedError: The string is from another pipeline.
        tf.errors.InvalidArgumentError: It is no such string, or has another element type.
    """
    checks = _checks_for(iterator, embed_dataset)
    with iterator_ops.after_resource(checks.iterator):
        parts = tf.reshape(tf.io.parse_tensor(state, tf.string), [-1])
    parts = tf.concat([parts, [""] * _PART_COUNT], 0)[:_PART_COUNT]
    version, element_type, position, graph, record = tf.unstack(parts, _PART_COUNT)

    def find_refusal(pipeline_traits: traits.Traits, record: bytes, position: bytes) -> str:
        saved = description.RECORD.decode(record, "The string") if record else None
        change = checks.find_change(pipeline_traits, saved, lambda: position, RestoreOptions())
        if change is not None:
            raise positions.refusal(change, checks.name, _ADVICE)
        checks.warn_of_lost_state(pipeline_traits, lambda: position)
        return ""

    with tf.control_dependencies(_require_form(checks, version, element_type, graph)):
        checked = _call(find_refusal, checks, record, position)
    with tf.control_dependencies([checked]):
        position = tf.io.parse_tensor(position, tf.variant)
        try:
            return iterator_ops.restore(checks.iterator, position, graph if embed_dataset else None)
        except tf.errors.OpError as error:
            raise positions.refusal(iterator_checks.misfit(error), checks.name, _ADVICE) from None


def _checks_for(iterator: tf.data.Iterator, embed_dataset: bool) -> IteratorChecks:
    iterator = iterator_ops.unwrap(iterator)
    policy = iterator_ops.policy_for(iterator)
    return IteratorChecks(iterator, "this iterator", policy, embed_dataset)


def _require_form(
    checks: IteratorChecks, version: tf.Tensor, element_type: tf.Tensor, graph: tf.Tensor
) -> list[tf.Operation | None]:
    live_type = description.element_type(checks.iterator.element_spec)
    return [
        iterator_ops.require(
            tf.reduce_any(tf.equal(version, _FORMATS)),
            "This is not a string that this release's serialize_iterator made.",
        ),
        iterator_ops.require(
            tf.equal(element_type, live_type),
            tf.strings.join(["The element type was ", element_type, f", is {live_type}."]),
        ),
        iterator_ops.require(
            tf.not_equal(graph, "") | (not checks.embeds_dataset),
            "The string holds no dataset: it was made without embed_dataset=True.",
        ),
    ]


def _call(function: Callable[..., str], checks: IteratorChecks, *strings: tf.Tensor) -> tf.Tensor:
    """Calls `function(traits, *strings)`: at once, or in a graph when the result is computed."""
    if tf.executing_eagerly():
        return tf.constant(function(checks.inspect(), *[string.numpy() for string in strings]))

    def run(graph: bytes, *values: bytes) -> tuple[str, bool]:
        try:
            with compat.eager_mode():
                return function(checks.inspect(lambda: graph), *values), True
        except errors.CheckpointError as error:
            return str(error), False

    result, is_ok = tf.numpy_function(run, [_unread_graph(checks), *strings], [tf.string, tf.bool])
    with tf.control_dependencies([tf.raw_ops.Assert(condition=is_ok, data=[result])]):
        return tf.reshape(result, [])


def _unread_graph(checks: IteratorChecks) -> tf.Tensor:
    """Returns the serialized dataset of a TF1 iterator until that is inspected, and then ""."""
    if isinstance(checks.iterator, compat.OwnedIterator) or checks.embeds_dataset:
        return tf.constant("")
    dataset = iterator_ops.graph_dataset(checks.iterator)
    if dataset is None:
        return tf.constant("")
    is_inspected = tf.numpy_function(lambda: checks.is_inspected, [], tf.bool)
    return tf.cond(
        is_inspected,
        lambda: tf.constant(""),
        lambda: graphs.serialize(dataset, graphs.Policy.IGNORE),
    )
