"""Builds a tf.data stage again on another input, from the private attributes that it keeps."""

from __future__ import annotations

import tensorflow as tf

from tf_ckpt_ext._src.compat import attributes, symbols

# By class: the op, and those of its arguments that the stage keeps under a leading underscore.
_MAP = ("use_inter_op_parallelism", "preserve_cardinality")
_STAGES = {
    "_BatchDataset": ("BatchDatasetV2", "batch_size", "drop_remainder"),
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
_RESHUFFLE_FLAGS = {
    symbols.SHUFFLE_DATASETS: attributes.reader("_reshuffle_each_iteration"),
    symbols.RandomDataset: attributes.reader("_rerandomize"),
}


def rebuild_stage(stage: tf.data.Dataset, inputs: list[tf.Tensor]) -> tf.Tensor | None:
    """The stage on other input datasets. None for a kind of stage that is not known here."""
    kind, flat = type(stage).__name__, symbols.flat_structure(stage.element_spec)
    structure = {"output_types": [s.dtype for s in flat], "output_shapes": [s.shape for s in flat]}
    if kind == "_OptionsDataset":
        return inputs[0]
    if kind == "_ZipDataset":
        return tf.raw_ops.ZipDataset(input_datasets=inputs, **structure)
    if kind not in _STAGES:
        return None
    op, *names = _STAGES[kind]
    arguments = {name: attributes.reader(f"_{name}")(stage) for name in names}
    for wrapper in attributes.dataset_functions(stage):
        arguments.update(f=wrapper.function, other_arguments=wrapper.function.captured_inputs)
    if kind == "_ShuffleDataset":
        arguments["seed_generator"] = tf.raw_ops.DummySeedGenerator()
    if kind == "CacheDataset":
        arguments["cache"] = tf.raw_ops.DummyMemoryCache()
    return getattr(tf.raw_ops, op)(input_dataset=inputs[0], **arguments, **structure)


def is_tensor_slices(stage: tf.data.Dataset) -> bool:
    return isinstance(stage, symbols.IN_MEMORY_DATASETS[0])


def reshuffles(stage: tf.data.Dataset) -> bool:
    """Whether a shuffle or a random source gives another order each time that it is opened."""
    return any(isinstance(stage, kind) and flag(stage) for kind, flag in _RESHUFFLE_FLAGS.items())
