"""Classes and functions from private modules of TensorFlow and Keras."""

from __future__ import annotations

import importlib
from typing import Any

import tensorflow as tf

LEGACY_KERAS = not hasattr(tf.keras, "ops")
_KERAS = "tf_keras.src" if LEGACY_KERAS else "keras.src"
_OLDEST_KERAS = (3, 12)


def unsupported(name: str) -> ImportError:
    """Returns the error for a private name that is gone. No `hasattr` or `getattr` swallows it."""
    return ImportError(
        f"tf_ckpt_ext needs {name}, a private name that is missing beside TensorFlow "
        f"{tf.__version__}. TensorFlow 2.18 to 2.22 are supported: install one of those, or "
        "a newer tf_ckpt_ext."
    )


def _require_keras() -> None:
    """TensorFlow 2.18 allows older ones, whose `fit` and optimizers work in other ways."""
    version = importlib.import_module("keras").__version__
    if tuple(map(int, version.split(".")[:2])) < _OLDEST_KERAS:
        oldest = ".".join(map(str, _OLDEST_KERAS))
        raise ImportError(
            f"tf_ckpt_ext needs Keras {oldest} or later, and this is {version}. "
            f'Run: pip install "keras>={oldest}"'
        )


_require_keras()


def load(module: str, name: str) -> Any:
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError) as error:
        raise unsupported(f"{module}.{name}") from error


def _python(path: str) -> Any:
    return load(*f"tensorflow.python.{path}".rsplit(".", 1))


def _core(path: str) -> Any:
    return load(*f"tensorflow.core.{path}".rsplit(".", 1))


# File formats
BundleEntryProto = _core("protobuf.tensor_bundle_pb2.BundleEntryProto")
BundleHeaderProto = _core("protobuf.tensor_bundle_pb2.BundleHeaderProto")
DistributedSnapshotMetadata = _core("protobuf.snapshot_pb2.DistributedSnapshotMetadata")
SavedTensorSlices = _core("util.saved_tensor_slice_pb2.SavedTensorSlices")
SnapshotMetadataRecord = _core("protobuf.snapshot_pb2.SnapshotMetadataRecord")
TensorSliceProto = _core("framework.tensor_slice_pb2.TensorSliceProto")
TensorProto = _core("framework.tensor_pb2.TensorProto")
TrackableObjectGraph = _core("protobuf.trackable_object_graph_pb2.TrackableObjectGraph")
CheckpointState = _python("training.checkpoint_state_pb2.CheckpointState")

# The runtime
ANONYMOUS_NAME = b"cd2c89b7-88b7-44c8-ad83-06c2a9158347"  # A resource so named is never shared.
colocate_with = _python("framework.ops.colocate_with")
context = _python("eager.context.context")
eager_mode = _python("eager.context.eager_mode")
EagerTensor = _python("framework.ops.EagerTensor")
execution_mode = _python("eager.context.execution_mode")
SYNC = _python("eager.context.SYNC")
ControlFlowGraph = _python("ops.control_flow_v2_func_graphs.ControlFlowFuncGraph")
LoopBodyGraph = _python("ops.control_flow_v2_func_graphs.WhileBodyFuncGraph")
AtomicFunction = _python("eager.polymorphic_function.atomic_function.AtomicFunction")
Function = _python("eager.polymorphic_function.polymorphic_function.Function")
automatic_seed_counts = _python("framework.random_seed._graph_to_seed_dict")
ReplicaThread = _python("distribute.mirrored_run._MirroredReplicaThread")
in_save_context = _python("saved_model.save_context.in_save_context")
in_xla_context = _python("ops.control_flow_util.GraphOrParentsInXlaContext")
is_deterministic = _python("framework.config.is_op_determinism_enabled")
op_def = _python("framework.op_def_registry.get")
tensorflow_logging = importlib.import_module("tensorflow.python.platform.tf_logging")
uid = _python("framework.ops.uid")
flatten_up_to = _python("util.nest.flatten_up_to")
traverse_shallow = _python("util.nest.get_traverse_shallow_structure")
execute_op = _python("eager.execute.execute")
execute_op_directly = _python("pywrap_tfe.TFE_Py_FastPathExecute")
NotOkStatus = _python("eager.core._NotOkStatusException")
raise_from_status = _python("framework.ops.raise_from_not_ok_status")
ResourceVariable = _python("ops.resource_variable_ops.ResourceVariable")
UnliftedVariable = _python(
    "eager.polymorphic_function.polymorphic_function.UnliftedInitializerVariable"
)
read_only_inputs = _python(
    "framework.auto_control_deps_utils.get_read_only_resource_input_indices_graph"
)

# Name-based saving
BaseSaverBuilder = _python("training.saver.BaseSaverBuilder")
BulkSaverBuilder = _python("training.saver.BulkSaverBuilder")
SaveSpec = _python("training.saving.saveable_object.SaveSpec")
SaveableObject = _python("training.saving.saveable_object.SaveableObject")
op_list_to_dict = _python("training.saving.saveable_object_util.op_list_to_dict")
saveables_for_op = _python("training.saving.saveable_object_util.saveable_objects_for_op")
saveable_factories = _python("training.saving.saveable_object_util.saveable_objects_from_trackable")
has_serialize_to_tensors = _python(
    "training.saving.saveable_object_util.trackable_has_serialize_to_tensor"
)
host_of = _python("training.saving.saveable_object_util.set_cpu0")
meta_graph_filename = _python("checkpoint.checkpoint_management.meta_graph_filename")
read_meta_graph = _python("framework.meta_graph.read_meta_graph_file")
SessionInterface = _python("client.session.SessionInterface")

# Object-based saving
Trackable = _python("trackable.base.Trackable")
TrackableReference = _python("trackable.base.TrackableReference")
TrackableDataStructure = _python("trackable.data_structures.TrackableDataStructure")
convert_to_trackable = _python("trackable.converter.convert_to_trackable")
escape = _python("trackable.trackable_utils.escape_local_name")
legacy_saveable_name = _python("checkpoint.saveable_compat.get_saveable_name")
registered_saver_name = _python("saved_model.registration.get_registered_saver_name")
ObjectGraphView = _python("checkpoint.graph_view.ObjectGraphView")
CheckpointPosition = _python("checkpoint.restore.CheckpointPosition")
CheckpointLoadStatus = _python("checkpoint.checkpoint.CheckpointLoadStatus")
LoadStatus = _python("checkpoint.checkpoint._LoadStatus")
SlotRestoration = _python("trackable.base._SlotVariableRestoration")
NameBasedSaverStatus = _python("checkpoint.checkpoint.NameBasedSaverStatus")
RestoreCoordinator = _python("checkpoint.checkpoint._CheckpointRestoreCoordinator")
NameBasedCoordinator = _python("checkpoint.checkpoint._NameBasedRestoreCoordinator")
TrackableSaver = _python("checkpoint.checkpoint.TrackableSaver")
default_session = _python("checkpoint.checkpoint.get_session")
run_write_callbacks = _python("checkpoint.checkpoint._execute_callbacks")
AsyncCheckpointHelper = _python("checkpoint.async_checkpoint_helper.AsyncCheckpointHelper")
checkpoint_metrics = _python("checkpoint.checkpoint.metrics")
checkpoint_size = _python("checkpoint.checkpoint._get_checkpoint_size")
CHECKPOINT_LABEL = _python("checkpoint.checkpoint._CHECKPOINT_V2")
SAVER_LABEL = _python("training.saver._SAVER_LABEL")
in_preemption_save = _python("checkpoint.checkpoint_context.in_preemption_save_context")

# tf.data
OwnedIterator = _python("data.ops.iterator_ops.OwnedIterator")
DatasetV1Adapter = _python("data.ops.dataset_ops.DatasetV1Adapter")
IN_MEMORY_DATASETS = (
    _python("data.ops.from_tensor_slices_op._TensorSliceDataset"),
    _python("data.ops.from_tensors_op._TensorDataset"),
)
SHUFFLE_DATASETS = (
    _python("data.ops.shuffle_op._ShuffleDataset"),
    _python("data.experimental.ops.global_shuffle_op._GlobalShuffleDataset"),
)
MapDataset = _python("data.ops.map_op._MapDataset")
PrefetchDataset = _python("data.ops.prefetch_op._PrefetchDataset")
AutoShardDataset = _python("data.experimental.ops.distribute._AutoShardDataset")
DATA_FUNCTION = {"_tf_data_function": True}  # Only tf.data optimizes a function with this.
GRAPH_HINTS = ("_class", "_output_shapes", "_read_only_resource_inputs")
NumpyIterator = _python("data.ops.dataset_ops.NumpyIterator")
CopyToDeviceDataset = _python("data.experimental.ops.prefetching_ops._CopyToDeviceDataset")
ChunkDataset = _python("data.ops.load_op._SnapshotChunkDataset")
SaveDataset = _python("data.ops.save_op._SaveDataset")
parse_element_spec = _python("data.ops.load_op._parse_element_spec")
flat_structure = _python("data.util.structure.get_flat_tensor_specs")
from_tensor_list = _python("data.util.structure.from_compatible_tensor_list")
to_tensor_list = _python("data.util.structure.to_tensor_list")
VariantDataset = _python("data.ops.dataset_ops._VariantDataset")
DistributedDataset = _python("distribute.input_lib._IterableInput")
ShardedDataset = _python("distribute.input_lib.DistributedDataset")
DistributedIterator = _python("distribute.input_lib.DistributedIteratorBase")
ShardedVariable = _python("distribute.sharded_variable.ShardedVariableMixin")

# Keras
if LEGACY_KERAS:
    DropoutCellMixin = load(f"{_KERAS}.layers.rnn.dropout_rnn_cell_mixin", "DropoutRNNCellMixin")
else:
    DropoutCellMixin = load(f"{_KERAS}.layers.rnn.dropout_rnn_cell", "DropoutRNNCell")
# Keras 3 can be in use beside legacy Keras, so these never depend on the switch.
KerasLayer = load("keras", "Layer")
KerasFeatureSpace = load("keras.utils", "FeatureSpace")
KerasLossScaleOptimizer = load("keras.optimizers", "LossScaleOptimizer")
KerasMetric = load("keras", "Metric")
KerasOptimizer = load("keras", "Optimizer")
KerasSequential = load("keras", "Sequential")
KerasVariable = load("keras", "Variable")
in_safe_mode = load(f"{_KERAS}.saving.serialization_lib", "in_safe_mode")
to_snake_case = load("keras.src.utils.naming", "to_snake_case")
SeedGenerator = load("keras.random", "SeedGenerator")
keras_global = load("keras.src.backend.common.global_state", "get_global_attribute")
set_keras_global = load("keras.src.backend.common.global_state", "set_global_attribute")


def existing_global_generator() -> tf.random.Generator | None:
    """TensorFlow's global generator, without making one as the public getter does."""
    return _python("ops.stateful_random_ops.global_generator")
