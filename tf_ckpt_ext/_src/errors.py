"""The error classes. Users find them in `tf_ckpt_ext.errors`, which is what tracebacks show."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, TypeVar

import tensorflow as tf

_PUBLIC_MODULE = "tf_ckpt_ext.errors"
_Error = TypeVar("_Error", bound="CheckpointError")


class CheckpointError(Exception):
    """The base of all our errors."""

    _tf_types: tuple[type, ...] = ()
    ag_pass_through = True  # Keeps AutoGraph from replacing the error with one of its own.

    def __init__(self, *args: Any) -> None:
        # TensorFlow and Keras rebuild an OpError as type(error)(node_def, op, message, ...).
        message = args[2] if len(args) > 2 else " ".join(map(str, args))
        op_error: Any = next((t for t in type(self).__mro__ if _is_op_error(t)), None)
        if op_error:
            code = op_error(None, None, "").error_code
            tf.errors.OpError.__init__(self, None, None, message, code)
        self.args = (message,)

    def __reduce__(self) -> tuple[Any, ...]:
        public = type(self).__base__ if self._tf_types else type(self)
        return _build, (public, self._tf_types, str(self))

    def _with_tf_types(self: _Error, *tf_types: type, phrase: str = "") -> _Error:
        """Returns this error as an instance of `tf_types` too, ending in `phrase`."""
        public = type(self).__base__ if self._tf_types else type(self)
        types = tuple(dict.fromkeys(self._tf_types + tf_types))
        return _build(public, types, f"{self}\n({phrase})" if phrase else str(self))


class CheckpointNotFoundError(CheckpointError):
    """There is no checkpoint at the path."""


class CorruptCheckpointError(CheckpointError, tf.errors.DataLossError):
    """A checkpoint's files are damaged, incomplete or of another kind."""


class MismatchError(CheckpointError):
    """The checkpoint is whole, but does not fit the program's objects."""


class NonFiniteError(CheckpointError):
    """A trainable weight is NaN or infinite, so the save was refused."""


class PipelineChangedError(CheckpointError):
    """The saved position belongs to another tf.data pipeline."""


class SnapshotError(CheckpointError, ValueError):
    """A dataset snapshot is missing, unfinished, damaged or not what was asked for."""


@contextlib.contextmanager
def never_as_end_of_data() -> Iterator[None]:
    """Replaces a save's OutOfRangeError, which loops and sessions take for the end of their data.

    TensorFlow gives "File too large" as one.
    """
    try:
        yield
    except tf.errors.OutOfRangeError as error:
        failure = CheckpointError(f"The save has failed: {error.message}")
        raise failure._with_tf_types(tf.errors.ResourceExhaustedError) from None


for _class in (CheckpointError, *CheckpointError.__subclasses__()):
    _class.__module__ = _PUBLIC_MODULE


def _is_op_error(cls: type) -> bool:
    return cls.__base__ is tf.errors.OpError


@functools.cache
def _subclass(public: type, tf_types: tuple[type, ...]) -> type:
    missing = tuple(t for t in tf_types if not issubclass(public, t))
    members = {"_tf_types": tf_types, "__module__": _PUBLIC_MODULE}
    if not missing:
        return public
    return type(public.__name__, (public, *missing), members)


def _build(public: Any, tf_types: tuple[type, ...], message: str) -> Any:
    return _subclass(public, tf_types)(message)
