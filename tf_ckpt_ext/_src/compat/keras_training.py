"""Private parts of Keras's data handling and callbacks. Keras 3's serve legacy Keras too."""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import tensorflow as tf

from tf_ckpt_ext._src.compat import attributes, keras_objects, symbols

_adapters = "keras.src.trainers.data_adapters"
ArrayAdapter = symbols.load(f"{_adapters}.array_data_adapter", "ArrayDataAdapter")
are_arrays = symbols.load(f"{_adapters}.array_data_adapter", "can_convert_arrays")
class_weight_function = symbols.load(f"{_adapters}.tf_dataset_adapter", "make_class_weight_map_fn")
split_arrays = symbols.load(f"{_adapters}.array_slicing", "train_validation_split")
_slicing: types.ModuleType = symbols.load(_adapters, "array_slicing")
_utilities: types.ModuleType = symbols.load(_adapters, "data_adapter_utils")
PyDataset = symbols.load("keras.utils", "PyDataset")
lists_to_tuples = symbols.load("keras.tree", "lists_to_tuples")
batch_size_of = symbols.load(
    "tensorflow.python.data.experimental.ops.distribute", "compute_batch_size"
)
encode_spec = symbols.load(
    "tensorflow.python.saved_model.nested_structure_coder", "encode_structure"
)

# By class, the attributes that are a built-in callback's state. Each Keras has only some of them.
_CALLBACK_STATE = {
    "CSVLogger": ("keys",),
    "EarlyStopping": ("best", "best_epoch", "best_weights", "stopped_epoch", "wait"),
    "History": ("epoch", "history"),
    "ModelCheckpoint": (
        "best",
        "epochs_since_last_save",
        "_batches_seen_since_last_saving",
        "_current_epoch",
        "_last_batch_seen",
    ),
    "OrbaxCheckpoint": (
        *("best", "_batches_seen_since_last_saving", "_last_batch_seen", "_total_batches_seen"),
    ),
    "ReduceLROnPlateau": ("best", "cooldown_counter", "wait"),
    "SwapEMAWeights": ("_ema_weights_in_model",),
    "TensorBoard": ("_global_test_batch", "_global_train_batch"),
}
# The other attributes that they set while they run, and that a resumed run sets again.
_CALLBACK_SCRATCH = {
    "BaseLogger": ("seen", "totals"),
    "Callback": ("params", "model", "_model"),
    "CSVLogger": ("append", "append_header", "csv_file", "writer", "_writer"),
    "EarlyStopping": ("monitor_op",),
    "MonitorCallback": ("min_delta", "monitor_op"),
    "ModelCheckpoint": ("_write_filepath",),
    "OrbaxCheckpoint": ("_async_futures",),
    "ProgbarLogger": (
        *("epochs", "seen", "stateful_metrics", "target", "verbose", "_call_batch_hooks"),
        *("progbar", "_called_in_fit", "_predict_step", "_test_step", "_train_step"),
    ),
    "SidecarEvaluatorModelExport": ("export_index",),
    "TensorBoard": (
        *("_batch_start_time", "_called_in_fit", "_epoch_start_time", "_is_tracing"),
        *("_prev_summary_state", "_previous_epoch_iterations", "_profiler_started"),
        *("_should_trace", "_should_write_train_graph", "_train_step", "_val_step", "_writers"),
    ),
}


def _by_class(table: Mapping[str, tuple[str, ...]], callback: object) -> list[str]:
    bases = filter(keras_objects.is_from_keras, type(callback).__mro__)
    return [name for base in bases for name in table.get(base.__name__, ())]


def callback_state(callback: object) -> list[str]:
    return _by_class(_CALLBACK_STATE, callback)


def callback_attributes(callback: object) -> list[str]:
    """Returns those that Keras's own classes among a callback's bases change while they run."""
    return callback_state(callback) + _by_class(_CALLBACK_SCRATCH, callback)


def is_built_in(callback: object, name: str) -> bool:
    """For a class that only some releases of Keras have."""
    return bool(_by_class({name: (name,)}, callback))


set_monitor_op = attributes.caller("_set_monitor_op")
summary_writers = attributes.reader("_writers")
summary_directories = {
    "train": attributes.reader("_train_dir"),
    "val": attributes.reader("_val_dir"),
}


class ResumedProgbar(tf.keras.utils.Progbar):
    """Takes over from a bar, and leaves out of its time per step those that were done before."""

    def __init__(self, bar: tf.keras.utils.Progbar, done: int) -> None:
        attributes.reader("_estimate_step_duration")(bar)
        self.__dict__.update(vars(bar))
        self.done = done

    def _estimate_step_duration(self, current: int, now: float) -> float:
        return super()._estimate_step_duration(max(0, current - self.done), now)


def compile_arguments(model: tf.keras.Model) -> Mapping[str, Any]:
    """As the user gave them. Empty if the model has not been compiled."""
    holder = attributes.marked(model, "_compile_config")
    if not holder:
        return {}
    return holder.config


def best_mode_of(metric: object) -> str | None:
    return {"up": "max", "down": "min"}.get(attributes.marked(metric, "_direction"))


@contextlib.contextmanager
def cached_for_evaluate(
    model: tf.keras.Model, data: object, steps: int | None
) -> Iterator[Mapping[str, bool]]:
    """Hands `data` to Keras's `evaluate` as its `fit` does, past whatever a subclass does to `x`.

    Yields the arguments that say so.
    """
    given = {"x": data, "steps_per_epoch": steps, "shuffle": False}
    if symbols.LEGACY_KERAS:
        make = symbols.load("tf_keras.src.engine.data_adapter", "get_data_handler")
        group = attributes.reader("_steps_per_execution")(model)
        name = "_eval_data_handler"
        cached = make(**given, model=model, steps_per_execution=group)
    else:
        make = symbols.load("keras.src.backend.tensorflow.trainer", "TFEpochIterator")
        given.update(steps_per_execution=model.steps_per_execution)
        name = "_eval_epoch_iterator"
        cached = make(model.distribute_strategy, **given)
    vars(model)[name] = cached
    try:
        yield {"_use_cached_eval_dataset": True}
    finally:
        del vars(model)[name]


@contextlib.contextmanager
def around_training(model: tf.keras.Model) -> Iterator[None]:
    """Does what Keras's `fit` does to a model before its first step, but for the build."""
    if not symbols.LEGACY_KERAS:
        attributes.caller("_assert_compile_called")(model, "fit")
        yield
        return
    attributes.caller("_assert_compile_was_called")(model)
    as_compiled = symbols.load(
        "tf_keras.src.engine.training_utils", "RespectCompiledTrainableState"
    )
    with model.distribute_strategy.scope(), as_compiled(model):
        step_counters(model)[0].assign(0)
        yield


def debugging_limits() -> tuple[int | None, int | None]:
    """Returns the most epochs and the most steps per epoch that `keras.config` allows."""
    if symbols.LEGACY_KERAS:
        return None, None
    return tf.keras.config.max_epochs(), tf.keras.config.max_steps_per_epoch()


def builds_symbolically(model: tf.keras.Model) -> bool:
    """Whether Keras's `fit` builds it before any callback runs: Keras 3's, under a strategy."""
    return not symbols.LEGACY_KERAS and attributes.reader("_distribute_strategy")(model) is not None


def build_symbolically(model: tf.keras.Model, batch: object) -> None:
    attributes.caller("_maybe_symbolic_build")(model, data_batch=batch)


def step_counters(model: tf.keras.Model) -> list[tf.Variable]:
    """Legacy Keras counts TensorBoard's steps in the model, and resets them in each `fit`."""
    if not symbols.LEGACY_KERAS:
        return []
    return [attributes.reader("_train_counter")(model)]


def standardize_arrays(
    x: object,
    y: object,
    sample_weight: object,
    batch_size: int | None,
    steps: int | None,
    class_weight: Mapping[int, float] | None,
) -> tuple[object, int, int]:
    """Checks arrays as `fit` does. Returns them in one structure, their rows and the batch size."""
    adapter = ArrayAdapter(x, y, sample_weight, batch_size, steps, class_weight=class_weight)
    read = (attributes.reader(name) for name in ("_inputs", "_num_samples", "_batch_size"))
    return tuple(value_of(adapter) for value_of in read)


def row_gatherer(array: object) -> Callable[[tf.Tensor], object]:
    """Converts an array as `fit` does, and returns a function that picks rows from it."""
    if array is None:
        return lambda rows: None
    converted = _slicing.convert_to_sliceable(array, target_backend="tensorflow")
    if isinstance(converted, _slicing.TensorflowSparseWrapper):
        return functools.partial(_slicing.slice_tensorflow_sparse_wrapper, converted)
    with tf.device("CPU:0"):
        tensor = converted if tf.is_tensor(converted) else tf.constant(converted)

    def gather(rows: tf.Tensor) -> tf.Tensor:
        with tf.device("CPU:0"):  # Else the whole array would be copied to an accelerator.
            return tf.gather(tensor, rows)

    return gather


def to_tensor(value: Any) -> tf.Tensor | None:
    if value is None or tf.is_tensor(value):
        return value
    if _utilities.is_scipy_sparse(value):
        return _utilities.scipy_sparse_to_tf_sparse(value)
    return tf.convert_to_tensor(value)
