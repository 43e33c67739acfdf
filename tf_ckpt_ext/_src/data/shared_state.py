"""The shuffles and random variables that a function of the epoch uses in more than one epoch.

A new process finds each again by making an epoch that has it, so that is what a record names.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.data import graphs, shuffles
from tf_ckpt_ext._src.data.traits import Traits
from tf_ckpt_ext._src.storage import records

# An epoch, a place among its shuffles or its variables, and a count of passes or a value.
FORM: records.Form = {"shuffles": [(int, int, int)], "variables": [(int, int, object)]}


class Counters(NamedTuple):
    passes: dict[tf.data.Dataset, int]
    values: dict[int, Any]  # By the variable's id.


class _Variable(NamedTuple):
    variable: tf.Variable
    origin: tuple[int, int]
    initial: Any


class SharedState:
    def __init__(self) -> None:
        # Weak, since a shuffle that the function does not keep is gone with its epoch.
        self._origins = weakref.WeakKeyDictionary[tf.data.Dataset, tuple[int, int]]()
        self._passes = weakref.WeakKeyDictionary[tf.data.Dataset, int]()  # In the run so far.
        self._opened = weakref.WeakKeyDictionary[tf.data.Dataset, int]()  # In this process.
        self._variables: dict[int, _Variable] = {}

    def note(self, epoch: int, traits: Traits, made_from: int) -> bool:
        """Returns whether any state is new here, and older than the tensor `made_from`."""
        is_new = False
        for place, shuffle in enumerate(traits.shuffles):
            is_new |= shuffle not in self._origins and _is_older(compat.variant(shuffle), made_from)
            self._origins.setdefault(shuffle, (epoch, place))
        for place, variable in enumerate(traits.random_variables):
            if id(variable) not in self._variables and _is_older(variable.handle, made_from):
                self._variables[id(variable)] = _Variable(variable, (epoch, place), _read(variable))
                is_new = True
        return is_new

    @property
    def opened(self) -> list[tf.data.Dataset]:
        return list(self._opened)

    def passes(self, stages: Sequence[tf.data.Dataset]) -> list[int]:
        return [self._passes.get(shuffle, 0) for shuffle in stages]

    def begin_pass(self, stages: Sequence[tf.data.Dataset]) -> None:
        """Moves the shuffles of an epoch that is about to be opened to where the run has them."""
        for shuffle, wanted in zip(stages, self.passes(stages), strict=True):
            if wanted < self._opened.get(shuffle, 0):
                shuffles.rewind(shuffle)
                self._opened[shuffle] = 0
            shuffles.advance([shuffle] * (wanted - self._opened.get(shuffle, 0)))
            self._passes[shuffle] = self._opened[shuffle] = wanted + 1

    def counters(self) -> Counters:
        values = {key: _read(known.variable) for key, known in self._variables.items()}
        return Counters(dict(self._passes), values)

    def record(self, without: Sequence[tf.data.Dataset]) -> records.Record:
        passes, values = self.counters()
        return {
            "shuffles": sorted([*self._origins[s], passes[s]] for s in passes if s not in without),
            "variables": [[*known.origin, values[key]] for key, known in self._variables.items()],
        }

    def find(self, record: records.Record, traits_of: Callable[[int], Traits]) -> Counters:
        """The live objects that a record names. `traits_of` makes an epoch, and has it noted."""
        found = Counters({}, {})
        for epoch, place, passes in record["shuffles"]:
            found.passes.update(dict.fromkeys(traits_of(epoch).shuffles[place:][:1], passes))
        for epoch, place, value in record["variables"]:
            found.values.update(
                {id(v): value for v in traits_of(epoch).random_variables[place:][:1]}
            )
        return found

    def go_to(self, counters: Counters) -> None:
        """What `counters` does not name had not been used yet."""
        self._passes = weakref.WeakKeyDictionary(counters.passes)
        with records.interpreting("The saved state of a pipeline's random variables"):
            for key, known in self._variables.items():
                known.variable.assign(counters.values.get(key, known.initial))


def has_uncountable_shuffle(dataset: tf.data.Dataset, traits: Traits, made_from: int) -> bool:
    """Whether it shares a shuffle whose number of passes cannot be told from that of the epochs."""
    handles = list(map(compat.variant, traits.uncountable))
    if traits.reshuffles and not traits.shuffles:  # One is inside a function or an element.
        for stage in graphs.python_stages(dataset):
            captured = [
                t for f in compat.dataset_functions(stage) for t in f.function.captured_inputs
            ]
            handles += [
                t for t in [*captured, *compat.in_memory_tensors(stage)] if t.dtype == tf.variant
            ]
            if compat.reshuffles(stage):
                handles.append(compat.variant(stage))
    return any(_is_older(handle, made_from) for handle in handles)


def _is_older(tensor: tf.Tensor, made_from: int) -> bool:
    return compat.creation_order(tensor) < made_from


def _read(variable: tf.Variable) -> Any:
    return variable.numpy().tolist()
