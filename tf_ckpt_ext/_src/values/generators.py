"""The state of one of Python's or NumPy's random generators."""

from __future__ import annotations

import random
from typing import Any

import numpy as np

KINDS = (random.Random, np.random.Generator, np.random.RandomState)
GLOBAL = (random, np.random)  # Each module stands for its global generator.
BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")

GeneratorState = tuple | dict  # Python's, or NumPy's.


# What a Generator spawns its children from. A state without it leaves the live one as it is.
_SPAWNING = "seed_sequence"
_NOT_SAVED = np.random.SeedSequence(0)


def _is_pythons(generator: object) -> bool:
    return hasattr(generator, "getstate")


def state_of(generator: Any) -> Any:
    if _is_pythons(generator):
        return generator.getstate()
    if not isinstance(generator, np.random.Generator):
        return generator.get_state(False)
    state = dict(generator.bit_generator.state)
    if sequence := _sequence_of(generator):
        fields = ("entropy", "spawn_key", "pool_size", "n_children_spawned")
        state[_SPAWNING] = {name: getattr(sequence, name) for name in fields}
        state[_SPAWNING]["entropy"] = np.asarray(sequence.entropy, object).tolist()
    return state


def set_state(generator: Any, state: Any) -> None:
    if _is_pythons(generator):
        generator.setstate(state)
    elif not isinstance(generator, np.random.Generator):
        generator.set_state(state)
    else:
        generator.bit_generator.state = state
        if _SPAWNING in state and (sequence := _sequence_of(generator)):
            sequence.__init__(**state[_SPAWNING])  # type: ignore[misc]  # Its fields are read-only.


def _sequence_of(generator: np.random.Generator) -> np.random.SeedSequence | None:
    sequence = generator.bit_generator.seed_seq
    is_known = type(sequence) is np.random.SeedSequence and sequence is not _NOT_SAVED
    return sequence if is_known else None  # type: ignore[return-value]


def algorithm_of(generator: Any) -> str:
    if isinstance(generator, random.Random):
        return "Python"
    return state_of(generator)["bit_generator"]


def from_state(state: GeneratorState, numpy_class: type = np.random.RandomState) -> Any:
    """Returns a new generator. It raises for a state that none can have."""
    if isinstance(state, dict):
        classes = {name: getattr(np.random, name) for name in BIT_GENERATORS}
        seed = 0 if _SPAWNING in state else _NOT_SAVED
        generator = numpy_class(classes[state["bit_generator"]](seed))
    else:
        generator = random.Random(0)
    set_state(generator, state)
    return generator
