"""Saveables: what a checkpoint stores for one object, and how that is put back."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_ckpt_ext import errors
from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.storage import metadata

Action = Callable[[], object]

PLAIN_VARIABLES = (compat.ResourceVariable, compat.UnliftedVariable)
SEED_NAME = "seed_generator_state"  # Keras's name for it, and our RNN wrappers'.
_SEED_KEY = re.compile(
    rf"{SEED_NAME}(_\d+)?$|(seed_generator/state|dropout_seed_\d+)/\.ATTRIBUTES/VARIABLE_VALUE$"
)
_COPY_WORTH_AVOIDING = 1 << 16  # Elements.


class SaveSpec(compat.SaveSpec):
    """One tensor to save.

    Args:
        tensor: The tensor, or a callable that returns it. An eager save calls that exactly once,
            and a restore never. In a graph it is called once, when the Saver is built.
        slice_spec: Which slice of a partitioned tensor this is, or "".
        name: Its key in the checkpoint.
        dtype: Required with a callable.
        device: Where the tensor is. Optional, also with a callable.
    """

    def __init__(
        self,
        tensor: Any,
        slice_spec: str,
        name: str,
        dtype: tf.DType | None = None,
        device: str | None = None,
    ) -> None:
        if callable(tensor):
            if dtype is None:
                raise AssertionError(
                    "When passing a callable `tensor` to a SaveSpec, an explicit dtype must be "
                    f"provided: {name!r} has none."
                )
            device = device or ""
        super().__init__(tensor, slice_spec, name, dtype, device)


class SaveableObject(compat.SaveableObject):
    """Some tensors to save. Subclasses say in `restore` how to put them back."""

    @property
    def device(self) -> str:
        """Worked out at the first use, since that may mean evaluating a spec."""
        if "_known_device" not in vars(self):
            spec = self.specs[0]
            unknown = not spec.device and is_lazy(spec)
            self._known_device: str = spec.tensor.device if unknown else spec.device
        return self._known_device


def is_lazy(spec: Any) -> bool:
    return callable(compat.spec_source(spec))


def is_seed_key(key: str) -> bool:
    """By the variable's name, or by the end of its path in a module that was saved whole."""
    return "seed" in key and bool(_SEED_KEY.search(key))


class VariableSaveable(SaveableObject):
    """A resource variable or a Keras variable, at a fraction of the cost of stock's saveable."""

    def __init__(self, variable: Any, name: str) -> None:
        # A Keras variable made during a symbolic call has no value until that call ends.
        self.is_waiting = type(variable) not in PLAIN_VARIABLES
        self.specs = [_VariableSpec(variable, name, self.is_waiting)]
        self.op = variable
        self.name = name

    def restore(self, restored_tensors: Sequence[tf.Tensor], restored_shapes: Any) -> None:
        (value,) = restored_tensors
        if restored_shapes is not None:
            value = tf.reshape(value, restored_shapes[0])
        variable = self.op
        if self.is_waiting:
            variable._initializer = lambda shape, dtype: value
            return
        if compat.shape_tuple(value) != compat.dims(
            variable._shape
        ):  # The kernel would change the shape.
            variable.shape.assert_is_compatible_with(value.shape)
        compat.assign_variable(compat.handle(variable), value)

    def _undo(self) -> Action:
        return functools.partial(self.restore, [self.specs[0].tensor], None)


class _VariableSpec(SaveSpec):
    slice_spec = ""

    def __init__(self, variable: Any, name: str, is_waiting: bool) -> None:
        self._variable = variable
        self.name = name
        self.dtype = tf.as_dtype(variable.dtype) if is_waiting else variable._dtype
        self.device = "" if is_waiting else compat.handle(variable).device

    def _tensor(self) -> tf.Tensor:
        """Reads without a copy: the value shares its buffer, and the next update copies first."""
        variable = self._variable
        dims = compat.dims(variable._shape)
        if dims is None or None in dims or math.prod(dims) >= _COPY_WORTH_AVOIDING:
            tf.raw_ops.DisableCopyOnRead(
                resource=compat.handle(variable)
            )  # Sparse updates turn it on.
        return compat.read_variable(compat.handle(variable), self.dtype)


class PythonStateSaveable(SaveableObject):
    """A `tf.train.experimental.PythonState`, in eager mode."""

    def __init__(self, state: Any, name: str) -> None:
        def read() -> tf.Tensor:
            return tf.constant(state.serialize(), tf.string)

        super().__init__(state, [SaveSpec(read, "", name, tf.string)], name)

    def restore(self, restored_tensors: Sequence[tf.Tensor], restored_shapes: Any) -> None:
        self.op.deserialize(restored_tensors[0].numpy())


class DataPosition(SaveableObject):
    """The place reached in an input pipeline.

    Restoring one can fail after every check has passed, so positions go before the variables.
    """

    _needs_variables = False  # If so it goes after them, and a failure undoes them.

    @property
    def _note_key(self) -> str:
        return f"{metadata.PREFIX}pipeline/{self.specs[0].name}"

    def _note(self, session: Any = None) -> str | None:
        """What to store under `_note_key`."""
        return None

    def _prepare(self, tensors: Sequence[tf.Tensor], note: Any, on_change: str) -> Action:
        """Checks the saved pipeline against the live one, and returns what restores it."""
        raise NotImplementedError

    def restore(self, restored_tensors: Sequence[tf.Tensor], restored_shapes: Any) -> Any:
        self._prepare(restored_tensors, None, "error")()

    def _undo(self) -> Action:
        """Returns what brings back the present position."""
        raise NotImplementedError


class NotCheckpointable(compat.Trackable):
    """A mixin for objects whose state cannot be saved: a save that reaches one fails.

    That holds for stock `tf.train.Checkpoint` too.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # Whatever the order of the bases, and whatever they can save.
        cls._serialize_to_tensors = NotCheckpointable._serialize_to_tensors  # type: ignore[method-assign]
        cls._gather_saveables_for_checkpoint = NotCheckpointable._serialize_to_tensors

    def _serialize_to_tensors(self) -> Any:
        raise errors.CheckpointError(
            f"{type(self).__name__} is marked NotCheckpointable, so a checkpoint that holds it "
            "could not be resumed. Keep it out of what is saved."
        )._with_tf_types(NotImplementedError)
