"""Says why a stage of a pipeline gives another stream each time, if it does or if it may."""

from __future__ import annotations

import re

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.data import graphs

SEEDED = re.compile(r"Shuffle\w*Dataset|RandomDataset")
WRITES_VARIABLE = re.compile(r"Assign\w*VariableOp|ResourceScatter|Rng|Stateful(?!Partitioned)")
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
    names = {attr.name for attr in op.attr} if op is not None and op.is_stateful else set()
    if "dropout" in names:  # A cuDNN cell draws for nothing else.
        return "dropout" in node.attr and node.attr["dropout"].f > 0
    return "seed2" in names


def reasons(
    node: graphs.Node, scope: graphs.Scope, graph: graphs.Graph, stage: str, sloppy: bool
) -> list[str]:
    """`node` is the stage named `stage`, or in its function. `sloppy` is the dataset's option."""
    if graphs.is_stage(node):
        return _of_stage(node, scope, graph, sloppy)
    if is_stateful_random(node) and not any(
        node.attr[key].i for key in ("seed", "seed2") if key in node.attr
    ):
        return [f"{stage} calls {node.op} without a seed: pass seed=, or use a stateless op"]
    if WRITES_TABLE.match(node.op):
        return [
            f"{stage} writes to a table, which no restore can wind back: use scan or a variable"
        ]
    return []


def _of_stage(
    node: graphs.Node, scope: graphs.Scope, graph: graphs.Graph, sloppy: bool
) -> list[str]:
    name, found = graphs.stage_name(node), []
    if name == "data_service":
        return ["the pipeline behind the tf.data service cannot be seen, nor its workers' order"]
    if name not in KNOWN_STAGES:
        return [f"{node.op} is a stage that tf_ckpt_ext does not know, so it may not repeat itself"]
    takes_seed = SEEDED.search(node.op) or name == "sampling"
    if takes_seed and scope.constant(node, "seed") == scope.constant(node, "seed2") == 0:
        also = "list_files" if "shuffle" in name else "sample_from_datasets"
        found.append(f"{name} (which {also} uses too) has no seed: pass seed=")
    has_threads = any(argument == "num_parallel_calls" for argument, _ in graphs.inputs(node))
    is_parallel = has_threads and scope.constant(node, "num_parallel_calls") != 1
    # With one call at a time, an interleave still takes whichever input has an element ready.
    if (is_parallel or "ParallelInterleave" in node.op) and _may_reorder(node, scope, sloppy):
        found.append(f"{name} runs with deterministic=False or sloppy=True: leave the default")
    if is_parallel and any(
        is_stateful_random(n) or WRITES_VARIABLE.match(n.op) for n, _ in graph.called_by(node)
    ):
        found.append(
            f"{name} draws stateful random numbers in parallel calls: drop num_parallel_calls, "
            "or give each element a seed of its own, as under 'Parallel augmentation' in "
            "docs/data.md"
        )
    return found


def _may_reorder(node: graphs.Node, scope: graphs.Scope, sloppy: bool) -> bool:
    """The ops have spelled this in three ways."""
    choice = node.attr["deterministic"].s if "deterministic" in node.attr else b"default"
    is_sloppy = node.attr["sloppy"].b if "sloppy" in node.attr else scope.constant(node, "sloppy")
    return bool(is_sloppy) or choice == b"false" or (sloppy and choice != b"true")
