"""The classes and functions that the package exports."""

from tf_ckpt_ext._src.checkpoint import Checkpoint
from tf_ckpt_ext._src.data.iterators.iterator_saveable import IteratorSaveable
from tf_ckpt_ext._src.data.iterators.iterator_strings import (
    deserialize_iterator,
    serialize_iterator,
)
from tf_ckpt_ext._src.data.reproducible import reproducible
from tf_ckpt_ext._src.data.resumable import ResumableDataset
from tf_ckpt_ext._src.fit.api import fit
from tf_ckpt_ext._src.function import function
from tf_ckpt_ext._src.manager.evaluation import best_checkpoint, report_metrics, unevaluated
from tf_ckpt_ext._src.manager.manager import CheckpointManager
from tf_ckpt_ext._src.saveables.saveables import NotCheckpointable, SaveableObject, SaveSpec
from tf_ckpt_ext._src.saver.builder import SaverBuilder
from tf_ckpt_ext._src.saver.saver import Saver, import_meta_graph
from tf_ckpt_ext._src.snapshots.loading import load_dataset
from tf_ckpt_ext._src.snapshots.saving import save_dataset
from tf_ckpt_ext._src.storage.locate import latest_checkpoint
from tf_ckpt_ext._src.values.plain_state import State
from tf_ckpt_ext._src.values.random_state import GlobalRandomState
from tf_ckpt_ext._src.verification import verify
from tf_ckpt_ext._src.warm_start.api import warm_start
