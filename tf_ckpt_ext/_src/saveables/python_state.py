"""The saveables of a State and of the global random generators."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Container, Sequence

import numpy as np
import tensorflow as tf

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.runtime.interrupts import Action
from tf_ckpt_ext._src.saveables import naming, saveables
from tf_ckpt_ext._src.saveables.options import RestoreOptions
from tf_ckpt_ext._src.storage.bundle import Bundle, TensorRequest
from tf_ckpt_ext._src.values import plain_state, random_state
from tf_ckpt_ext._src.values.plain_state import Bookkeeping, State


def stored_fields(bundle: Bundle, path: str) -> dict[str, object]:
    """Of the State at `path` in a checkpoint. Empty if there is none."""
    keys = StateSaveable(State(), f"{path}{naming.ATTRIBUTES}py_state").stored_keys(bundle.entries)
    if keys[0] not in bundle.entries:
        return {}
    first, *arrays = (tensor.numpy() for tensor in bundle.read(list(map(TensorRequest, keys))))
    return plain_state.decode(first, list(map(np.asarray, arrays)), f"The State {path}")[0]


class StateSaveable(saveables.CheckedSaveable):
    """A State as one JSON string under `name`, and a tensor for each array."""

    def __init__(self, state: State, name: str) -> None:
        self.op = state
        self.name = name

    @functools.cached_property
    def specs(self) -> list[saveables.SaveSpec]:
        arrays: list[np.ndarray] = []
        with tf.device("CPU:0"):
            tensors = [tf.constant(plain_state.encode(self.op, arrays))]
            arrays.reverse()
            while arrays:  # One at a time, since some are copies that were made for this.
                tensors.append(tf.constant(arrays.pop()))
        return [saveables.SaveSpec(t, "", self._key(n)) for n, t in enumerate(tensors)]

    def _key(self, number: int) -> str:
        if not number:
            return self.name
        return f"{self.name}_array_{number - 1}"

    def _bound_to_worker(self, keys: list[str], read_record: saveables.RecordReader) -> list[str]:
        if isinstance(self.op, Bookkeeping):
            return []
        return keys

    def stored_keys(self, keys: Container[str]) -> list[str]:
        """The file decides how many arrays there are."""
        arrays = map(self._key, itertools.count(1))
        return [self.name, *itertools.takewhile(keys.__contains__, arrays)]

    def _prepare(
        self,
        tensors: Sequence[tf.Tensor],
        read_record: saveables.RecordReader,
        options: RestoreOptions,
    ) -> Action:
        where = naming.path_of(self.name)
        arrays = [compat.numpy_view(tensor) for tensor in tensors[1:]]
        fields, rebound = plain_state.decode(tensors[0].numpy(), arrays, f"The State {where}")
        return plain_state.prepare(self.op, fields, where, rebound=rebound, strict=options.strict)


class GlobalRandomSaveable(saveables.CheckedSaveable, saveables.PythonStateSaveable):
    def _prepare(
        self,
        tensors: Sequence[tf.Tensor],
        read_record: saveables.RecordReader,
        options: RestoreOptions,
    ) -> Action:
        return functools.partial(random_state.assign, random_state.decode(tensors[0].numpy()))
