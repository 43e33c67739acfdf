"""Private attributes of TensorFlow's objects, each behind a function."""

from __future__ import annotations

import contextlib
import copy
import itertools
import operator
import random
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_ckpt_ext._src.compat import symbols


def reader(name: str) -> Callable[[Any], Any]:
    """Returns a function that reads the attribute `name`, which may be dotted."""
    get = operator.attrgetter(name)

    def read(owner: object) -> Any:
        try:
            return get(owner)
        except AttributeError as error:
            raise symbols.unsupported(f"{type(owner).__name__}.{name}") from error

    return read


def caller(name: str) -> Callable[..., Any]:
    """Returns a function that calls the method `name` of its first argument."""
    method_of = reader(name)
    return lambda owner, *args, **kwargs: method_of(owner)(*args, **kwargs)


def writer(name: str) -> Callable[[Any, Any], None]:
    """Returns a function that replaces the attribute `name`, which must exist."""
    require = reader(name)

    def write(owner: object, value: object) -> None:
        require(owner)
        setattr(owner, name, value)

    return write


# Attributes that only some objects of a class have, so that absence is an answer and not an error.
# The conformance test finds each on an object that must have it.
MARKS = (
    "_coalesced_children",
    "_compile_config",
    "_create_or_restore_slot_variable",
    "_dataset",
    "_direction",
    "_index_dict",
    "_is_default",
    "_is_graph_network",
    "_is_tf_rnn_cell",
)


def marked(owner: object, name: str) -> Any:
    """Returns one of `MARKS`, or None."""
    assert name in MARKS
    return getattr(owner, name, None)


# Variables, tensors and tables. The public forms cost several times as much for each variable.
dims = reader("_dims")
handle = reader("_handle")
in_graph_mode = reader("_in_graph_mode")
slice_info = reader("_save_slice_info")
creation_order = reader("_id")
numpy_view = caller("_numpy")
shape_tuple = caller("_shape_tuple")
table_empty_key = reader("_empty_key")
table_value_shape = reader("_value_shape")
moving_averages = reader("_averages")

# Graphs and the runtime
add_control_input = caller("_add_control_input")
copy_functions = caller("_copy_functions_to_graph_def")
graph_function = caller("_get_function")
_control_flow_context = caller("_get_control_flow_context")
_set_control_flow_context = caller("_set_control_flow_context")
dataset_strategy = reader("_strategy")
collective_server = reader("_collective_ops_server_def")
global_seed = reader("_seed")
_op_seed_generator = reader("_rng")
update_input = caller("_update_input")
clone_function = caller("_clone")
jit_compile_of = reader("_jit_compile")
_set_attribute = caller("_set_attr")
_replica_id = reader("_replica_id_in_sync_group")
_thread_state = reader("_thread_local_data")
uses_coordinator = reader("_should_use_with_coordinator")

# Name-based saving
spec_source = reader("_tensor")  # A tensor, or the callable that gives one.
write_version = reader("_write_version")
build_saver_ops = caller("_build_internal")

# Object-based saving
initialize_tracking = caller("_maybe_initialize_trackable")
tracked_children = caller("_trackable_children")
lookup_dependency = caller("_lookup_dependency")
gather_saveables = caller("_gather_saveables_for_checkpoint")
create_slot = caller("_create_or_restore_slot_variable")
deferred_dependencies = reader("_deferred_dependencies")
name_based_restores = reader("_name_based_restores")
graph_view = reader("_saver._graph_view")
root_reference = reader("_root_ref")
coordinator_of = reader("_checkpoint")
existing_save_counter = reader("_save_counter")
_update_uid = reader("_update_uid")
DEPENDENCY_REGISTER = "_self_unconditional_dependency_names"
# The attributes in which a trackable keeps its own books.
TRACKING_ATTRIBUTES = frozenset(
    (
        DEPENDENCY_REGISTER,
        "_self_name_based_restores",
        "_self_saveable_object_factories",
        "_self_setattr_tracking",
        "_self_tracked_trackables",
        "_self_unconditional_checkpoint_dependencies",
        "_self_unconditional_deferred_dependencies",
        "_self_update_uid",
    )
)
TRACKING_PREFIX = "_self_"
dependencies = reader(DEPENDENCY_REGISTER)
SAVEABLE_METHODS = ("_gather_saveables_for_checkpoint",)
TENSOR_METHODS = ("_serialize_to_tensors", "_restore_from_tensors")

# tf.data
variant = reader("_variant_tensor")
dataset_options = reader("_options_attr")
dataset_inputs = caller("_inputs")
dataset_functions = caller("_functions")
iterator_resource = reader("_iterator_resource")
inner_iterator = reader("_iterator")
_flat_types = reader("_flat_output_types")
_flat_shapes = reader("_flat_output_shapes")
_initializer = reader("_initializer")
_dataset = reader("_dataset")
_tensors = reader("_tensors")
_is_built = reader("_built")
_datasets = reader("_datasets")
_original_dataset = reader("_original_dataset")


def last_restore(trackable: Any) -> float:
    """Returns the number of the last restore that set `trackable`, or -1. Later ones are higher."""
    try:
        return trackable._update_uid
    except AttributeError:  # Asking first would be a tenth of a restore of many small variables.
        initialize_tracking(trackable)
        return _update_uid(trackable)


def set_last_restore(trackable: Any, number: float) -> None:
    if last_restore(trackable) != number:
        trackable._update_uid = number


def read_variables(handles: list[tf.Tensor], dtype: tf.DType) -> list[tf.Tensor]:
    """Reads variables of one device with one op, which TensorFlow's graph optimizer uses."""
    attributes = ("N", len(handles), "dtypes", [dtype.as_datatype_enum] * len(handles))
    return symbols.execute_op(
        b"_ReadVariablesOp", len(handles), inputs=handles, attrs=attributes, ctx=symbols.context()
    )


def op_seed_generator() -> random.Random | None:
    """After `tf.random.set_seed`, each eager random op takes its seed from this."""
    context = symbols.context()
    if global_seed(context) is None:
        return None
    return _op_seed_generator(context)


def mark_op(op: tf.Operation, attribute: str) -> None:
    _set_attribute(op, attribute, tf.compat.v1.AttrValue(b=True))


@contextlib.contextmanager
def op_callbacks(callbacks: list[Callable[..., object]]) -> Iterator[None]:
    """Gives this thread a list of its own. `add_op_callback` changes one that replicas share."""
    state = _thread_state(symbols.context())
    before = state.op_callbacks
    state.op_callbacks = callbacks
    try:
        yield
    finally:
        state.op_callbacks = before


def replica_number() -> int:
    """The replica that this thread runs or traces for. 0 if there is none, or one trace for all."""
    context = None
    if tf.distribute.has_strategy():
        context = tf.distribute.get_replica_context()
    number = context and _replica_id(context)
    if not isinstance(number, int):
        return 0
    return number


def device_of_eager_call() -> str:
    """A replica's thread that was started during a trace has a device that the call has not."""
    thread = threading.current_thread()
    is_inside = isinstance(thread, symbols.ReplicaThread) and not thread.in_eager
    if is_inside:
        return ""
    return symbols.context().device_name


def in_dataset_function() -> bool:
    """Returns whether the function of a stage, such as a `map`, is being traced."""
    graph = tf.compat.v1.get_default_graph()
    while graph.building_function:
        if graph.name.startswith(("Dataset_", "tf_data_")):
            return True
        graph = graph.outer_graph
    return False


def hold_function(definition: Any) -> object:
    """Keeps a function known to the eager runtime for as long as the result lives."""
    context = symbols.context()
    name = definition.signature.name
    if not context.has_function(name):
        context.add_function_def(definition)
    return symbols.AtomicFunction(name, context, None)


def second_handle(variable: tf.Variable) -> tf.Tensor:
    """Returns a handle to a TF1 graph's variable, from an op that freezing does not replace."""
    op = variable.handle.op
    value = tf.compat.v1.AttrValue
    attributes = {
        "N": value(i=1),
        "containers": value(list={"s": [op.get_attr("container")]}),
        "shared_names": value(list={"s": [op.get_attr("shared_name")]}),
        "dtypes": value(list={"type": [variable.dtype.as_datatype_enum]}),
        "shapes": value(list={"shape": [variable.shape.as_proto()]}),
    }
    return op.graph.create_op("_VarHandlesOp", [], name="handle", attrs=attributes).outputs[0]


def loop_counters() -> list[tf.Tensor]:
    """Returns the number of the current iteration for each loop that is being built."""
    graph = tf.compat.v1.get_default_graph()
    counters = []
    context = _control_flow_context(graph)
    loop = context and context.GetWhileContext()
    while loop:  # Version 1 of control flow counts nothing, so each loop gets a counter.
        _set_control_flow_context(graph, loop.outer_context)
        try:
            _, next_count = loop.AddForwardLoopCounter(None)
        finally:
            _set_control_flow_context(graph, context)
        counters.append(next_count.op.inputs[0] - 1)
        loop = loop.outer_context and loop.outer_context.GetWhileContext()
    while isinstance(graph, symbols.ControlFlowGraph):
        if isinstance(graph, symbols.LoopBodyGraph):  # Its first argument is its counter.
            counters.append(graph.get_operations()[0].outputs[0])
        graph = graph.outer_graph
    return counters


def next_call(iterator: tf.data.Iterator) -> tuple[object, ...]:
    """For `append_next_tensors`."""
    shapes = []
    for shape in _flat_shapes(iterator):
        sizes = dims(shape)
        shapes.append(None if sizes is None else list(sizes))
    attributes = ("output_types", _flat_types(iterator), "output_shapes", shapes)
    return (symbols.context(), "IteratorGetNext", None, iterator_resource(iterator), *attributes)


def append_next_tensors(call: tuple[object, ...], into: list[list[tf.Tensor]]) -> None:
    """Runs no Python code between the op and the append, so no signal handler comes between."""
    is_async = symbols.context().executor.is_async()  # Then the end of the data would come late.
    try:
        with symbols.execution_mode(symbols.SYNC) if is_async else contextlib.nullcontext():
            into.extend(itertools.starmap(symbols.execute_op_directly, [call]))
    except symbols.NotOkStatus as status:
        symbols.raise_from_status(status, None)
    except RuntimeError as error:  # What Ctrl-C becomes while TensorFlow makes an error.
        if "REPLACED BY KeyboardInterrupt" in str(error):
            raise KeyboardInterrupt from None
        raise


@contextlib.contextmanager
def eagerly_on(device: str = "CPU:0") -> Iterator[None]:
    """Runs ops at once, also in a graph program or on a new thread."""
    with symbols.eager_mode(), tf.device(device):
        yield


def is_dtensor(obj: object) -> bool:
    return isinstance(obj, tf.experimental.dtensor.DVariable)


def host_value(variable: tf.Variable) -> np.ndarray:
    """Returns a variable's value.

    Of a DTensor, the parts that this process holds, one after another.
    """
    if not is_dtensor(variable):
        return variable.numpy()
    parts = tf.experimental.dtensor.unpack(variable.read_value())
    return np.concatenate([part.numpy() for part in parts], axis=None)


def makes_slots(optimizer: object) -> bool:
    return bool(marked(type(optimizer), "_create_or_restore_slot_variable"))


def wait_for_ops(device: str = "") -> None:
    """Waits for the eager ops that are under way, on other tasks too if `device` is remote."""
    context = symbols.context()
    if "/job:" in device and "/job:localhost" not in device:
        context.sync_executors()
    else:
        context.executor.wait()


def iterator_dataset(iterator: object) -> tf.data.Dataset | None:
    """Returns the dataset of an eager iterator.

    One that was rebuilt from its components has none.
    """
    return marked(iterator, "_dataset")


def iterator_initializer(iterator: object) -> tf.Operation | None:
    if isinstance(iterator, symbols.OwnedIterator):
        return None
    return _initializer(iterator)


def without_v1_adapter(dataset: tf.data.Dataset) -> tf.data.Dataset:
    if isinstance(dataset, symbols.DatasetV1Adapter):
        return _dataset(dataset)
    return dataset


def in_memory_tensors(stage: tf.data.Dataset) -> Sequence[tf.Tensor]:
    if not isinstance(stage, symbols.IN_MEMORY_DATASETS):
        return ()
    return _tensors(stage)


def local_dataset(distributed: tf.distribute.DistributedDataset) -> tf.data.Dataset | None:
    """This worker's dataset, or None if a ClusterCoordinator is to make one for each worker."""
    if not _is_built(distributed):
        return None
    is_sharded = isinstance(distributed, symbols.ShardedDataset)
    if is_sharded:
        return _original_dataset(distributed)
    return _datasets(distributed)[0]


def _worker_datasets_name(distributed: tf.distribute.DistributedDataset) -> str:
    if isinstance(distributed, symbols.ShardedDataset):
        return "_cloned_datasets"
    return "_datasets"


def worker_datasets(distributed: tf.distribute.DistributedDataset) -> list[tf.data.Dataset]:
    """Returns what this process reads, after any rebatching and sharding."""
    return reader(_worker_datasets_name(distributed))(distributed)


def distributed_like(
    distributed: tf.distribute.DistributedDataset, local: tf.data.Dataset
) -> tf.distribute.DistributedDataset:
    """Returns a copy that has `local` as its one worker dataset."""
    other = copy.copy(distributed)
    writer(_worker_datasets_name(distributed))(other, [local])
    return other


def without_auto_shard(dataset: tf.data.Dataset) -> tf.data.Dataset:
    stage = without_v1_adapter(dataset)
    if not isinstance(stage, symbols.AutoShardDataset):
        return dataset
    return dataset_inputs(stage)[0]


_last_write_end = time.time()


def record_write(label: str, started: float, prefix: str) -> None:
    """Adds a save to the metrics that TensorFlow keeps of its own saves."""
    global _last_write_end
    now = time.time()
    metrics = symbols.checkpoint_metrics
    metrics.AddCheckpointWriteDuration(api_label=label, microseconds=_microseconds(started, now))
    metrics.AddTrainingTimeSaved(api_label=label, microseconds=_microseconds(_last_write_end, now))
    metrics.RecordCheckpointSize(api_label=label, filesize=symbols.checkpoint_size(prefix))
    _last_write_end = now


def record_read(label: str, started: float) -> None:
    symbols.checkpoint_metrics.AddCheckpointReadDuration(
        api_label=label, microseconds=_microseconds(started, time.time())
    )


def _microseconds(start: float, end: float) -> int:
    return max(0, round((end - start) * 1e6))
