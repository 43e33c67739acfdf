"""Tells what in a pipeline is random, and what no seed makes repeatable."""

from __future__ import annotations

import re

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.data.inspection import graphs
from tf_ckpt_ext._src.random import swapping

WRITES_TABLE = re.compile(r"LookupTable(Insert|Remove|Import)")
# The stages that give one stream, given the seeds and settings that are checked below. Any other
# is unknown. The tests compare this with the ops that TensorFlow registers.
KNOWN_STAGES = frozenset(
    """
    assert_cardinality assert_next assert_prev auto_shard batch bytes_produced_stats cache
    choose_fastest choose_fastest_branch concatenate csv dense_to_sparse_batch directed_interleave
    filter filter_by_last_component finalize fixed_length_record flat_map from_tensor_slices
    from_tensors generator global_shuffle group_by_reducer group_by_window ignore_errors
    index_flat_map initialize_table_from interleave latency_stats list list_snapshot_chunks lmdb
    load map map_and_batch matching_files max_intra_op_parallelism model non_serializable optimize
    options padded_batch parse_example prefetch private_thread_pool random range rebatch reduce
    register repeat rewrite sampling save scan set_stats_aggregator shard shuffle shuffle_and_repeat
    skip sleep sliding_window snapshot snapshot_chunk snapshot_nested_reader snapshot_reader
    sparse_tensor_slice sql take take_while text_line tfrecord thread_pool unbatch unique
    weighted_flat_map window zip
    """.split()  # noqa: SIM905
)


def is_stateful_random(node: graphs.Node) -> bool:
    op = compat.op_def(node.op)
    if op is None or not op.is_stateful or swapping.REPLACED in node.attr:
        return False
    names = graphs.defaults_of(node.op)
    if "dropout" in names:  # A cuDNN cell draws for nothing else.
        return graphs.attribute(node, "dropout") > 0
    return "seed2" in names


def takes_seed(node: graphs.Node) -> bool:
    """Returns whether `node` is a shuffle, a random source or another stage with a seed."""
    return graphs.is_stage(node) and "seed2" in dict(graphs.inputs(node))


def reshuffles(node: graphs.Node) -> bool:
    """Returns whether a stage gives another order each time that it is opened."""
    for name in graphs.defaults_of(node.op):
        if name.endswith("_each_iteration"):
            return graphs.attribute(node, name)
    return False


def lacks_seed(node: graphs.Node, scope: graphs.Scope) -> bool:
    """Returns whether `node` is a random stage or op that draws its seed in each process."""
    if takes_seed(node):
        return scope.constant(node, "seed") == 0 and scope.constant(node, "seed2") == 0
    if is_stateful_random(node):
        return not graphs.attribute(node, "seed") and not graphs.attribute(node, "seed2")
    return False


def varies_its_order(stage: graphs.Node, scope: graphs.Scope) -> bool:
    """Returns whether a stage with a seed has another order in another pass or process."""
    return reshuffles(stage) or lacks_seed(stage, scope)


def is_parallel(node: graphs.Node, scope: graphs.Scope) -> bool:
    has_threads = "num_parallel_calls" in dict(graphs.inputs(node))
    return has_threads and scope.constant(node, "num_parallel_calls") != 1


def may_reorder(node: graphs.Node, scope: graphs.Scope, is_sloppy_by_option: bool) -> bool:
    """Returns whether a stage gives out elements as they become ready.

    The ops spell that in three ways.
    """
    # With one call at a time, an interleave still takes whichever input has an element ready.
    if not is_parallel(node, scope) and "ParallelInterleave" not in node.op:
        return False
    if scope.constant(node, "sloppy") or graphs.attribute(node, "sloppy"):
        return True
    choice = graphs.attribute(node, "deterministic")
    return choice == b"false" or (is_sloppy_by_option and choice != b"true")


def reason(node: graphs.Node, stage: str) -> str | None:
    """Says why `node` may not repeat itself. It is the stage named `stage`, or in its function."""
    if WRITES_TABLE.match(node.op):
        return f"{stage} writes to a table, which no restore can wind back: use scan or a variable"
    if not graphs.is_stage(node):
        return None
    if graphs.stage_name(node) == "data_service":
        return "the pipeline behind the tf.data service cannot be seen, nor its workers' order"
    if graphs.stage_name(node) not in KNOWN_STAGES:
        return f"{node.op} is a stage that tf_ckpt_ext does not know, so it may not repeat itself"
    return None
