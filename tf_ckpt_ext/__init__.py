"""TensorFlow checkpoints that resume exactly, or say clearly why they cannot."""

import importlib as _importlib
import typing as _typing

from tf_ckpt_ext import _loading

__version__ = "0.4.0"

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
    "State",
    "best_checkpoint",
    "deserialize_iterator",
    "errors",
    "fit",
    "function",
    "import_meta_graph",
    "latest_checkpoint",
    "load_dataset",
    "report_metrics",
    "reproducible",
    "rnn",
    "save_dataset",
    "serialize_iterator",
    "unevaluated",
    "verify",
    "warm_start",
]

if _typing.TYPE_CHECKING:
    from tf_ckpt_ext import errors, rnn
    from tf_ckpt_ext._src.api import *
else:

    def __getattr__(name: str) -> object:
        """Imports TensorFlow at first use, so that `tf-ckpt --help` need not wait for it."""
        if name in ("errors", "rnn"):
            return _importlib.import_module(f"{__name__}.{name}")
        if name in __all__:
            globals()[name] = getattr(_importlib.import_module(f"{__name__}._src.api"), name)
            return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


_loading.import_with_tensorflow(f"{__name__}._src")
