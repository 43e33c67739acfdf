"""SaverBuilder: builds save and restore ops that evaluate each spec once."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import tensorflow as tf

from tf_ckpt_ext._src import collect, compat
from tf_ckpt_ext._src.objects import seeds
from tf_ckpt_ext._src.runtime import walk
from tf_ckpt_ext._src.save.saving import Captured
from tf_ckpt_ext._src.saveables import capture, shapes
from tf_ckpt_ext._src.saveables import saveables as saveables_lib
from tf_ckpt_ext._src.saver import var_lists

_Base: TypeAlias = compat.BaseSaverBuilder


class RecordSaveable(saveables_lib.SaveableObject):
    """A string that is saved and never restored, so that files without it load."""

    def __init__(self, tensor: tf.Tensor, key: str) -> None:
        super().__init__(None, [saveables_lib.SaveSpec(tensor, "", key)], key)


class Evaluated(saveables_lib.SaveableObject):
    """Stands for a saveable before a builder, which may then read `spec.tensor` at will."""

    def __init__(
        self, inner: compat.SaveableObject, *, evaluate: bool = True, reshape: bool = False
    ) -> None:
        if var_lists.is_python_state(inner) and not tf.executing_eagerly():
            raise ValueError(f"In a graph, only tce.Saver can save the Python state {inner.name}.")
        specs = []
        for spec in inner.specs:
            if evaluate and saveables_lib.is_lazy(spec):
                tensor = capture.evaluate(spec)
            else:
                tensor = compat.spec_source(spec)
            if tensor is None:
                continue
            is_unplaced = isinstance(spec, saveables_lib.SaveSpec) and not spec.device
            device = None if is_unplaced else spec.device
            specs.append(
                saveables_lib.SaveSpec(tensor, spec.slice_spec, spec.name, spec.dtype, device)
            )
        super().__init__(inner.op, specs, inner.name)
        self._inner = inner
        self._reshape = reshape

    @property
    def device(self) -> str:
        if not self.specs:
            return ""
        return self.specs[0].device

    def restore(
        self, restored_tensors: Sequence[tf.Tensor], restored_shapes: saveables_lib.Shapes
    ) -> tf.Operation | None:
        wanted = None
        if self._reshape:
            wanted = shapes.for_reshape(self._inner, restored_tensors)
        return self._inner.restore(restored_tensors, wanted)


class _SingleEvaluation(_Base):
    """The part of SaverBuilder that is also put in front of a builder of TensorFlow's kind."""

    def _build_internal(
        self,
        names_to_saveables: var_lists.VarList,
        reshape: bool = False,
        sharded: bool = False,
        *args: object,
        **kwargs: object,
    ) -> tf.compat.v1.train.SaverDef:
        eager = tf.executing_eagerly()
        evaluate = bool(kwargs.get("build_save", True))
        stand_ins = {}
        for number, saveable in enumerate(var_lists.to_saveables(names_to_saveables)):
            if not isinstance(saveable, RecordSaveable):
                saveable = Evaluated(saveable, evaluate=evaluate, reshape=reshape)
            stand_ins[f"{number:09d}"] = saveable
        # TensorFlow's sharding works only in a graph.
        saver_def = super()._build_internal(
            stand_ins, False, sharded and not eager, *args, **kwargs
        )
        saver_def.sharded = sharded
        return saver_def

    def _AddRestoreOps(
        self,
        filename_tensor: tf.Tensor,
        saveables: Sequence[compat.SaveableObject],
        *args: object,
        **kwargs: object,
    ) -> tf.Operation:
        restorable = [
            saveable for saveable in saveables if not isinstance(saveable, RecordSaveable)
        ]
        return super()._AddRestoreOps(filename_tensor, restorable, *args, **kwargs)


class SaverBuilder(_SingleEvaluation):
    """Builds a Saver's ops, and evaluates each `SaveSpec` once.

    Subclass it as you would TensorFlow's `BaseSaverBuilder`. `tf.compat.v1.train.Saver` takes it
    too.

    >>> saver = tf.compat.v1.train.Saver({"v": tf.Variable(1.0)}, builder=tce.SaverBuilder())
    >>> saver.save(None, "runs/builder/m")
    'runs/builder/m'

    Args:
        write_version: The file format, `SaverDef.V2` or the old `SaverDef.V1`.
    """

    SaveSpec = saveables_lib.SaveSpec
    SaveableObject = saveables_lib.SaveableObject

    def bulk_restore(
        self,
        filename_tensor: tf.Tensor,
        saveables: Sequence[compat.SaveableObject],
        preferred_shard: int,
        restore_sequentially: bool,
    ) -> list[tf.Tensor]:
        if _overrides(self, "restore_op"):
            return super().bulk_restore(
                filename_tensor, saveables, preferred_shard, restore_sequentially
            )
        specs = [spec for saveable in saveables for spec in saveable.specs]
        tensors: dict[int, tf.Tensor] = {}
        for group in walk.grouped(specs, _read_op_for).values():
            with tf.compat.v1.device("cpu:0"):
                read = tf.raw_ops.RestoreV2(
                    prefix=filename_tensor,
                    tensor_names=[spec.name for spec in group],
                    shape_and_slices=[spec.slice_spec for spec in group],
                    dtypes=[spec.dtype for spec in group],
                )
            tensors.update(zip(map(id, group), read, strict=True))
        return [tensors[id(spec)] for spec in specs]


def _read_op_for(spec: compat.SaveSpec) -> str:
    """One op reads all, but for seeds: with an op of its own, one that is absent can be skipped."""
    name = capture.as_text(spec.name)
    return name if seeds.is_seed_key(name) else ""


def reads_its_own_way(builder: _Base) -> bool:
    """Returns whether a user's builder overrides how tensors are read."""
    return _overrides(builder, "restore_op") or _overrides(builder, "bulk_restore")


def _overrides(builder: _Base, method: str) -> bool:
    known = [getattr(cls, method) for cls in (_Base, compat.BulkSaverBuilder, SaverBuilder)]
    return getattr(getattr(builder, method), "__func__", None) not in known


def is_default(builder: _Base) -> bool:
    return (
        type(builder) is SaverBuilder
        and compat.write_version(builder) == tf.compat.v1.train.SaverDef.V2
    )


def capture_for(
    builder: _Base,
    saveables: collect.Saveables,
    entries: Mapping[str, str | bytes],
    name: str | None,
) -> Captured:
    """Reads the saveables eagerly, for a builder that writes in a way of its own."""
    records = capture.strings({**entries, **capture.pipeline_records(saveables)})
    frozen = [*map(Evaluated, saveables), *(RecordSaveable(r.tensor, r.key) for r in records)]

    return _CapturedForBuilder(builder, frozen, name)


@dataclasses.dataclass
class _CapturedForBuilder(Captured):
    builder: _Base
    saveables: collect.Saveables
    name: str | None

    def write(self, prefix: str) -> None:
        compat.build_saver_ops(
            self.builder, self.saveables, name=self.name, filename=prefix, build_restore=False
        )


def with_single_evaluation(builder: _Base) -> _Base:
    """Returns a view of `builder`, sharing its attributes, that evaluates each spec once."""
    if isinstance(builder, _SingleEvaluation):
        return builder
    view: _Base = object.__new__(_mixed(builder.__class__))
    view.__dict__ = builder.__dict__
    return view


@functools.cache
def _mixed(cls: type) -> type:
    if cls is _Base:
        return _SingleEvaluation
    return type(cls.__name__, (_SingleEvaluation, cls), {})
