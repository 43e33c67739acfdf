"""TensorFlow checkpoints that resume exactly, or say clearly why they cannot."""

from tf_ckpt_ext._src.cli import arguments as _cli

__version__ = "0.1.0"

__all__ = [
    "Checkpoint",
    "CheckpointManager",
    "GlobalRandomState",
    "IteratorSaveable",
    "NotCheckpointable",
    "ResumableDataset",
    "SaveSpec",
    "SaveableObject",
    "Saver",
    "SaverBuilder",
    "deserialize_iterator",
    "errors",
    "import_meta_graph",
    "latest_checkpoint",
    "load_dataset",
    "rnn",
    "save_dataset",
    "serialize_iterator",
    "verify",
]

# The command answers --help without waiting for TensorFlow. Programs get everything at once,
# because Keras can load a model with our RNN cells only after they are imported.
if not _cli.is_this_process():
    from tf_ckpt_ext import errors, rnn
    from tf_ckpt_ext._src.builder import SaverBuilder
    from tf_ckpt_ext._src.checkpoint import Checkpoint
    from tf_ckpt_ext._src.data.iterator_ops import deserialize_iterator, serialize_iterator
    from tf_ckpt_ext._src.data.iterator_saveable import IteratorSaveable
    from tf_ckpt_ext._src.data.resumable import ResumableDataset
    from tf_ckpt_ext._src.data.snapshots.loading import load_dataset
    from tf_ckpt_ext._src.data.snapshots.saving import save_dataset
    from tf_ckpt_ext._src.inspection import verify
    from tf_ckpt_ext._src.manager.manager import CheckpointManager
    from tf_ckpt_ext._src.saver import Saver, import_meta_graph
    from tf_ckpt_ext._src.state.random_state import GlobalRandomState
    from tf_ckpt_ext._src.state.saveables import NotCheckpointable, SaveableObject, SaveSpec
    from tf_ckpt_ext._src.storage.locate import latest_checkpoint
