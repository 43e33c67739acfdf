"""The dataset of each epoch: one for all, or what a function makes."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.data.inspection import bindings
from tf_ckpt_ext._src.data.position import VariableRows
from tf_ckpt_ext._src.data.source import Source
from tf_ckpt_ext._src.storage import records


class _Written(NamedTuple):
    variable: tf.Variable
    epoch: int  # With `index`, how a new process finds it again.
    index_in_epoch: int
    first_value: Any


class Epochs:
    """Makes each epoch's Source, and keeps track of the variables that they write."""

    def __init__(self, dataset: tf.data.Dataset | Callable[..., tf.data.Dataset]) -> None:
        self.is_function = callable(dataset)
        self._make = dataset
        self.takes_start = self.is_function and _takes_start(dataset)
        self._shared: dict[int, _Written] = {}  # By the variable's id.
        self.has_one_without_plan = False
        self._latest: tuple[int, Source] | None = None
        if not self.is_function:
            self._keep(0, Source(dataset))

    def source(self, epoch: int) -> Source:
        """Asks a function only now, since there may be no such epoch."""
        if self._latest and (not self.is_function or self._latest[0] == epoch):
            return self._latest[1]
        source = self.make(epoch, 0)
        if self._latest is None and epoch and source.has_new_shuffles:
            source = self.make(epoch, 0)  # The function may keep what its first call has made.
        self._keep(epoch, source)
        return source

    def make(self, epoch: int, start: int) -> Source:
        made_from = compat.creation_order(tf.identity(0))
        arguments = (epoch, start) if self.takes_start else (epoch,)
        return Source(self._make(*arguments), made_from)

    def _keep(self, epoch: int, source: Source) -> None:
        for index, variable in enumerate(source.bindings.written):
            if id(variable) not in self._shared and source.is_older(variable.handle):
                self._shared[id(variable)] = _Written(variable, epoch, index, _read(variable))
        self.has_one_without_plan |= source.plan is None
        self._latest = epoch, source

    def variable_rows(self, epoch: int | None, with_generators: bool) -> VariableRows:
        """Returns the values of the variables that epochs share, and of those of `epoch`."""
        by_id = dict(self._shared)
        if epoch is not None:
            for index, variable in enumerate(self.source(epoch).bindings.written):
                by_id.setdefault(id(variable), _Written(variable, epoch, index, None))
        rows = []
        for written in by_id.values():
            if with_generators or not bindings.is_generator(written.variable):
                rows.append((written.epoch, written.index_in_epoch, _read(written.variable)))
        return rows

    def assign_variables(self, rows: VariableRows) -> None:
        """Goes by epoch, so that the last to be made is the one that is read next."""
        for epoch, index, value in sorted(rows, key=lambda row: row[0]):
            written = self.source(epoch).bindings.written
            if index < len(written):
                with records.interpreting("The saved state of a pipeline's variables"):
                    written[index].assign(value)

    def reset_variables(self, with_generators: bool) -> None:
        for written in self._shared.values():
            if with_generators or not bindings.is_generator(written.variable):
                written.variable.assign(written.first_value)


def _read(variable: tf.Variable) -> Any:
    return variable.numpy().tolist()


def _takes_start(make: Callable[..., tf.data.Dataset]) -> bool:
    """A second argument with a default, as in `lambda epoch, size=32`, is not `start`."""
    signature = inspect.signature(make)
    kinds = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
    positional = [p for p in signature.parameters.values() if p.kind in kinds]
    takes_start = False
    if len(positional) > 1:
        second = positional[1]
        takes_start = second.name == "start" or second.default is second.empty
    try:
        signature.bind(*([0, 0] if takes_start else [0]))
    except TypeError:
        raise TypeError(
            "ResumableDataset takes a dataset, or a function of (epoch) or of (epoch, start). "
            f"This function takes {signature}."
        ) from None
    return takes_start
