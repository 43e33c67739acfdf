"""Saveables: what a checkpoint stores for one object, and how that is put back."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_ckpt_ext._src import compat, errors
from tf_ckpt_ext._src.runtime.interrupts import Action
from tf_ckpt_ext._src.saveables.options import RestoreOptions
from tf_ckpt_ext._src.saveables.positions import SeekPlan
from tf_ckpt_ext._src.storage import records

# Gives the checkpoint's record under a key, if it has one, after checking its form.
RecordReader = Callable[[str, records.Kind], records.Record | None]
Shapes = Sequence[tf.TensorShape | tf.Tensor] | None


class SaveSpec(compat.SaveSpec):
    """One tensor to save, as a part of a `SaveableObject`.

    >>> spec = tce.SaveSpec(lambda: tf.constant(3), "", "count", tf.int32)
    >>> int(spec.tensor)
    3

    Args:
        tensor: The tensor, or a callable that returns it. An eager save calls that exactly once,
            and a restore never. In a graph it is called once, when the Saver is built.
        slice_spec: Which slice of a partitioned tensor this is, or "".
        name: Its key in the checkpoint.
        dtype: Required with a callable.
        device: Where the tensor is. Optional, also with a callable.

    Raises:
        AssertionError: `tensor` is a callable and there is no `dtype`.
    """

    def __init__(
        self,
        tensor: tf.Tensor | Callable[[], tf.Tensor | None],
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
    """Some tensors for a `Saver` to save. A subclass says in `restore` how to put them back.

    >>> class Doubled(tce.SaveableObject):
    ...     def __init__(self, variable):
    ...         spec = tce.SaveSpec(lambda: 2 * variable, "", "doubled", variable.dtype)
    ...         super().__init__(variable, [spec], "doubled")
    ...     def restore(self, restored_tensors, restored_shapes):
    ...         return self.op.assign(restored_tensors[0] / 2)
    >>> path = tce.Saver([Doubled(tf.Variable(1.5))]).save(None, "runs/saveable/m")
    >>> float(tf.train.load_variable(path, "doubled"))
    3.0

    Args:
        op: The object whose state this is.
        specs: Its tensors, as a list of `SaveSpec`.
        name: A name that no other saveable of the Saver has.
    """

    @functools.cached_property
    def device(self) -> str:
        """Worked out at the first use, since that may mean evaluating a spec."""
        spec = self.specs[0]
        if not spec.device and is_lazy(spec):
            return spec.tensor.device
        return spec.device


def is_lazy(spec: compat.SaveSpec) -> bool:
    return callable(compat.spec_source(spec))


class VariableSaveable(SaveableObject):
    """A resource variable, at a fraction of the cost of TensorFlow's saveable."""

    def __init__(self, variable: tf.Variable, name: str) -> None:
        self.op = variable
        self.name = name

    @property
    def specs(self) -> list[SaveSpec]:
        """Made only on request: a save reads such variables in batches, without them."""
        variable = self.op
        return [SaveSpec(variable.read_value, "", self.name, variable.dtype, variable.device)]

    def restore(self, restored_tensors: Sequence[tf.Tensor], restored_shapes: Shapes) -> None:
        (value,) = restored_tensors
        variable = self.op
        if restored_shapes is not None:
            value = tf.reshape(value, restored_shapes[0])
        if compat.shape_tuple(value) != compat.dims(variable.shape):  # The kernel would not object.
            variable.shape.assert_is_compatible_with(value.shape)
        tf.raw_ops.AssignVariableOp(resource=compat.handle(variable), value=value)


class UninitializedSaveable(SaveableObject):
    """A Keras variable that was made in a symbolic call, and has no value until that call ends."""

    def __init__(self, variable: compat.KerasVariable, name: str) -> None:
        spec = SaveSpec(lambda: None, "", name, tf.as_dtype(variable.dtype))
        super().__init__(variable, [spec], name)

    def restore(self, restored_tensors: Sequence[tf.Tensor], restored_shapes: Shapes) -> None:
        compat.set_initializer(self.op, lambda shape, dtype: restored_tensors[0])


class PythonStateSaveable(SaveableObject):
    """A `tf.train.experimental.PythonState`."""

    def __init__(self, state: tf.train.experimental.PythonState, name: str) -> None:
        def read() -> tf.Tensor:
            return tf.constant(state.serialize(), tf.string)

        super().__init__(state, [SaveSpec(read, "", name, tf.string)], name)

    def restore(self, restored_tensors: Sequence[tf.Tensor], restored_shapes: Shapes) -> None:
        self.op.deserialize(restored_tensors[0].numpy())


class CheckedSaveable(SaveableObject):
    """A saveable that can tell whether stored values suit it, before anything is assigned."""

    def _prepare(
        self, tensors: Sequence[tf.Tensor], read_record: RecordReader, options: RestoreOptions
    ) -> Action | SeekPlan:
        """Raises if the values do not suit. Otherwise returns what restores them."""
        raise NotImplementedError

    def _bound_to_worker(self, keys: list[str], read_record: RecordReader) -> list[str]:
        """Of its `keys` in which the workers differed, those that another number cannot take."""
        return keys

    def _records(self, session: tf.compat.v1.Session | None = None) -> dict[str, str]:
        """Returns what to store beside its tensors, by key, for `_prepare` to read."""
        return {}

    def restore(
        self, restored_tensors: Sequence[tf.Tensor], restored_shapes: Shapes
    ) -> tf.Operation | None:
        """For TensorFlow's own restore, which has no step in which to check, and undoes nothing."""
        prepared = self._prepare(restored_tensors, lambda key, kind: None, RestoreOptions())
        if isinstance(prepared, SeekPlan):
            prepared.seek()
        else:
            prepared()
        return None


class UntrackedSaveable(CheckedSaveable, PythonStateSaveable):
    """An `untracked.Node`."""

    def _prepare(
        self, tensors: Sequence[tf.Tensor], read_record: RecordReader, options: RestoreOptions
    ) -> Action:
        return self.op.prepare(tensors[0].numpy(), self.name.partition("/.ATTRIBUTES")[0])


def pipeline_record_key(key: str) -> str:
    return f"{records.PREFIX}pipeline/{key}"


class NotCheckpointable(compat.Trackable):
    """A mixin for objects whose state cannot be saved: a save that reaches one fails.

    That holds for `tf.train.Checkpoint` too.

    >>> class Connection(tce.NotCheckpointable): ...
    >>> tce.Checkpoint(database=Connection()).save("runs/refused/ckpt")
    Traceback (most recent call last):
    tf_ckpt_ext.errors.CheckpointError: ...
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
