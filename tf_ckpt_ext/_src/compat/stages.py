"""Builds a tf.data stage again on another input, from the private attributes that it keeps."""

from __future__ import annotations

from collections.abc import Callable

import tensorflow as tf

from tf_ckpt_ext._src.compat import attributes, symbols

# By class: the op, and those of its arguments that the stage keeps under a leading underscore.
_MAP = ("use_inter_op_parallelism", "preserve_cardinality")
_STAGES = {
    "_BatchDataset": ("BatchDatasetV2", "batch_size", "drop_remainder"),
    "_FilterDataset": ("FilterDataset",),
    "_FlatMapDataset": ("FlatMapDataset",),
    "_InterleaveDataset": ("InterleaveDataset", "cycle_length", "block_length"),
    "_ParallelBatchDataset": (
        "ParallelBatchDataset",
        *("batch_size", "drop_remainder", "num_parallel_calls", "deterministic"),
    ),
    "_RebatchDataset": ("RebatchDatasetV2", "batch_sizes", "drop_remainder"),
    "_ShardDataset": ("ShardDataset", "num_shards", "index"),
    "_UnbatchDataset": ("UnbatchDataset",),
    "_MapDataset": ("MapDataset", *_MAP),
    "_ParallelMapDataset": ("ParallelMapDatasetV2", "num_parallel_calls", "deterministic", *_MAP),
    "_PrefetchDataset": ("PrefetchDataset", "buffer_size"),
    "_RepeatDataset": ("RepeatDataset", "count"),
    "_ShuffleDataset": (
        "ShuffleDatasetV3",
        "buffer_size",
        "seed",
        "seed2",
        "reshuffle_each_iteration",
    ),
    "_SkipDataset": ("SkipDataset", "count"),
    "_TakeDataset": ("TakeDataset", "count"),
    "CacheDataset": ("CacheDatasetV2", "filename"),
}


def rebuild_stage(stage: tf.data.Dataset, inputs: list[tf.Tensor]) -> tf.Tensor | None:
    """Returns the stage on other input datasets.

    None for a kind of stage that is not known here.
    """
    kind = type(stage).__name__
    flat = symbols.flat_structure(stage.element_spec)
    structure = {"output_types": [s.dtype for s in flat], "output_shapes": [s.shape for s in flat]}
    if kind == "_ConcatenateDataset":
        first, second = inputs
        return tf.raw_ops.ConcatenateDataset(
            input_dataset=first, another_dataset=second, **structure
        )
    if kind == "_ZipDataset":
        return tf.raw_ops.ZipDataset(input_datasets=inputs, **structure)
    if kind not in _STAGES:
        return None
    op, *names = _STAGES[kind]
    arguments = {name: attributes.reader(f"_{name}")(stage) for name in names}
    for wrapper in attributes.dataset_functions(stage):
        arguments["predicate" if kind == "_FilterDataset" else "f"] = wrapper.function
        arguments["other_arguments"] = wrapper.function.captured_inputs
    if kind == "_ShuffleDataset":
        arguments["seed_generator"] = tf.raw_ops.DummySeedGenerator()
    if kind == "CacheDataset":
        arguments["cache"] = tf.raw_ops.DummyMemoryCache()
    return getattr(tf.raw_ops, op)(input_dataset=inputs[0], **arguments, **structure)


def with_first_rows(stage: tf.data.Dataset) -> tf.Tensor:
    """Returns a stage of in-memory data, with only the first row of each tensor."""
    tensors = attributes.in_memory_tensors(stage)
    rows = tuple(tensor[:1] if tensor.shape.rank else tensor for tensor in tensors)
    if isinstance(stage, symbols.IN_MEMORY_DATASETS[0]):
        return attributes.variant(tf.data.Dataset.from_tensor_slices(rows))
    return tf.raw_ops.TensorDataset(components=rows, output_shapes=[None] * len(rows))


def has_default_cycle_length(stage: tf.data.Dataset) -> bool:
    if type(stage).__name__ not in ("_InterleaveDataset", "_ParallelInterleaveDataset"):
        return False
    return int(attributes.reader("_cycle_length")(stage)) == tf.data.AUTOTUNE


def copier_like(dataset: tf.data.Dataset) -> Callable[[tf.data.Dataset], tf.data.Dataset] | None:
    """What `copy_to_device` or `prefetch_to_device` has done, if that is how `dataset` ends."""
    last = attributes.without_v1_adapter(dataset)
    is_prefetched = isinstance(last, symbols.PrefetchDataset)
    if is_prefetched:
        stage = attributes.without_v1_adapter(attributes.dataset_inputs(last)[0])
    else:
        stage = last
    if not isinstance(stage, symbols.CopyToDeviceDataset):
        return None
    devices = [
        attributes.reader(name)(stage) for name in ("_target_device", "_source_device_string")
    ]
    copy = tf.data.experimental.copy_to_device(*devices)
    if not is_prefetched:
        return copy
    return lambda local: copy(local).prefetch(attributes.reader("_buffer_size")(last))
