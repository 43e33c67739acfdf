"""Enters a pipeline in its middle: which stages a `skip` can be moved past, and at which pass."""

from __future__ import annotations

import fractions
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import tensorflow as tf

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.data.inspection import graphs

_Index = TypeVar("_Index", int, tf.Tensor)

_ELEMENTWISE = ("map", "prefetch", "options", "parse_example")
_ONE_FOR_ONE = (*_ELEMENTWISE, "zip", "skip", "take", "assert_cardinality", "private_thread_pool")
# The argument that says how many elements go into one.
_GROUPING = {
    "batch": "batch_size",
    "dense_to_sparse_batch": "batch_size",
    "map_and_batch": "batch_size",
    "padded_batch": "batch_size",
    "shard": "num_shards",
}
_LENGTHS = {"take": "count", "assert_cardinality": "cardinality"}


def ratio(node: graphs.Node, scope: graphs.Scope) -> fractions.Fraction | None:
    """Returns how many input elements a stage takes for each of its own, if that is fixed."""
    name = graphs.stage_name(node)
    if name in _ONE_FOR_ONE:
        return fractions.Fraction(1)
    if name in _GROUPING:
        return fractions.Fraction(int(scope.constant(node, _GROUPING[name])))
    if name != "rebatch":
        return None
    if (replicas := scope.constant(node, "num_replicas")) is not None:
        return fractions.Fraction(1, int(replicas))
    sizes = np.ravel(scope.constant(node, "batch_sizes"))
    if _full_batch_size(scope.dataset_inputs(node)[0], scope) == sizes.sum():
        return fractions.Fraction(1, len(sizes))
    return None


def _full_batch_size(node: graphs.Node, scope: graphs.Scope) -> int | None:
    """Returns the size of all batches but the last, if they have one."""
    shape = graphs.flat_spec(node)[0].shape
    if shape.rank and shape[0] is not None:
        return shape[0]
    while graphs.stage_name(node) in _ELEMENTWISE:
        node = scope.dataset_inputs(node)[0]
    size = scope.constant(node, "batch_size")
    if size is None:
        return None
    return int(size)


def input_start(node: graphs.Node, scope: graphs.Scope, start: _Index) -> _Index:
    """Returns the input element from which a stage makes its element `start`."""
    fixed = ratio(node, scope)
    assert fixed is not None
    return start * fixed.numerator // fixed.denominator


def remainder(node: graphs.Node, scope: graphs.Scope, start: tf.Tensor) -> tf.Tensor:
    """Returns how many elements a stage makes from that input element before `start`."""
    fixed = ratio(node, scope)
    assert fixed is not None
    return start % fixed.denominator


def shorten(node: graphs.Node, arguments: dict[str, list[tf.Tensor]], start: tf.Tensor) -> None:
    """Takes the skipped elements off a stage's length, if it has one."""
    if name := _LENGTHS.get(graphs.stage_name(node)):
        (length,) = arguments[name]
        arguments[name] = [tf.where(length < 0, length, tf.maximum(length - start, 0))]


def reachable_repeats(graph: graphs.Graph, start: int) -> Iterator[tuple[graphs.Node, int]]:
    """Yields the repeats that can be entered, each with its element for the pipeline's `start`."""
    todo = [(graph.output, start)]
    while todo:
        node, start = todo.pop()
        if graphs.stage_name(node) == "repeat":
            yield node, start
        elif ratio(node, graph):
            start = input_start(node, graph, start)
            todo += [(source, start) for source in graph.dataset_inputs(node)]


def stage_behind_repeat(graph: graphs.Graph) -> str | None:
    """Names a stage that mixes the passes of a repeat, so that all must be read again."""
    reachable = {node.name for node, _ in reachable_repeats(graph, 0)}
    is_endless = graph.is_endless(graph.output)
    for node, downstream in graph.stages:
        if graphs.stage_name(node) != "repeat" or node.name in reachable:
            continue
        is_constant = graph.dataset_inputs(node)[0].op == "TensorDataset"
        is_cut_short = not is_endless and bool({"take", "zip"} & set(downstream))
        if is_constant or is_cut_short or graph.constant(node, "count") in (0, 1, 2):
            continue
        for stage in reversed(downstream):
            if stage in ("repeat", "function"):  # It is within one pass, or one element.
                break
            if stage not in (*_ONE_FOR_ONE, *_GROUPING):
                return stage
    return None


class Entrance(NamedTuple):
    """Where a rewritten pipeline enters one repeat."""

    first_pass: tf.Tensor
    offset: tf.Tensor  # Within that pass.
    lengths: tf.Tensor | None  # A table that gets the length of each pass, if that is not known.


def new_table() -> tf.Tensor:
    """Returns a table for the length of each pass, by its number."""
    return tf.raw_ops.AnonymousMutableHashTable(key_dtype=tf.int64, value_dtype=tf.int64)


def counted(
    dataset: tf.Tensor,
    repeat: graphs.Node,
    lengths: tf.Tensor | None,
    number: tf.Tensor,
    offset: tf.Tensor,
) -> tf.Tensor:
    """Returns the pass `number`, which starts at its element `offset`, and notes its length."""
    if lengths is None:
        return dataset

    @tf.autograph.experimental.do_not_convert
    def note(count: tf.Tensor, element: Sequence[tf.Tensor]) -> Sequence[tf.Tensor]:
        tf.raw_ops.LookupTableInsertV2(table_handle=lengths, keys=number, values=count)
        return element

    counts = tf.data.Dataset.range(offset + 1, tf.int64.max)
    elements = compat.VariantDataset(dataset, graphs.flat_spec(repeat))
    numbered = tf.data.Dataset.zip(counts, elements)
    return compat.variant(compat.MapDataset(numbered, note, use_inter_op_parallelism=False))


def passes_until_empty(lengths: tf.Tensor) -> tf.data.Dataset:
    """Returns the numbers of an endless repeat's passes. An empty one ends it, as it would."""

    @tf.autograph.experimental.do_not_convert
    def follows_elements(number: tf.Tensor) -> tf.Tensor:
        length = tf.raw_ops.LookupTableFindV2(
            table_handle=lengths, keys=number - 1, default_value=tf.constant(0, tf.int64)
        )
        return (number == 0) | (tf.reshape(length, []) > 0)

    return tf.data.Dataset.range(graphs.ENDLESS).take_while(follows_elements)


class PassStart(NamedTuple):
    """A pass of a repeat, and how many elements the repeat had given before it."""

    number: int = 0
    element: int = 0


class PassCounter:
    """Knows at which element each pass of a repeat starts, as far as the pipeline has been read."""

    def __init__(self, length: int, start: PassStart, element: int) -> None:
        """The repeat is entered at `element`, in the pass `start`. `length` < 0 is unknown."""
        self._length = length
        self._start = start
        self.table = None
        if length <= 0:
            self.table = new_table()
            tf.raw_ops.LookupTableInsertV2(
                table_handle=self.table,
                keys=tf.constant(start.number, tf.int64),
                values=tf.constant(element - start.element, tf.int64),
            )

    def locate(self, element: int) -> PassStart:
        """Returns the pass of an element that has been read, or at which the repeat was entered."""
        if self.table is None:
            number = element // self._length
            return PassStart(number, number * self._length)
        numbers, lengths = tf.raw_ops.LookupTableExportV2(
            table_handle=self.table, Tkeys=tf.int64, Tvalues=tf.int64
        )
        start = self._start
        first = start.element
        for number, length in sorted(zip(numbers.numpy(), lengths.numpy(), strict=True)):
            if first > element:
                break
            if number >= self._start.number:
                start = PassStart(int(number), first)
                first += int(length)
        return start
