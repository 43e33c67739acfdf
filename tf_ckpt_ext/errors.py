"""The errors that tf_ckpt_ext raises.

Each one raised is also an instance of what `tf.train` raises in that case, so existing `except`
clauses keep working.

>>> try:
...     tce.Checkpoint(v=tf.Variable(1.0)).restore("runs/nothing/ckpt-1")
... except tf.errors.NotFoundError as error:
...     isinstance(error, tce.errors.CheckpointNotFoundError)
True
"""

from tf_ckpt_ext._src.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    MismatchError,
    NonFiniteError,
    PipelineChangedError,
    SnapshotError,
)

__all__ = [
    "CheckpointError",
    "CheckpointNotFoundError",
    "CorruptCheckpointError",
    "MismatchError",
    "NonFiniteError",
    "PipelineChangedError",
    "SnapshotError",
]
