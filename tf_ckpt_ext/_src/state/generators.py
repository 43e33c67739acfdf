"""The state of one of Python's or NumPy's random generators."""

from __future__ import annotations

import random
from typing import Any

import numpy as np

KINDS = (random.Random, np.random.Generator, np.random.RandomState)
GLOBAL = (random, np.random)  # Each module stands for its global generator.
BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")

GeneratorState = tuple | dict  # Python's, or NumPy's.


def state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state(False)


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        (generator.setstate if hasattr(generator, "setstate") else generator.set_state)(state)


def from_state(state: GeneratorState, numpy_class: type = np.random.RandomState) -> Any:
    """A new generator. It raises for a state that none can have."""
    if isinstance(state, dict):
        classes = {name: getattr(np.random, name) for name in BIT_GENERATORS}
        generator = numpy_class(classes[state["bit_generator"]](0))
    else:
        generator = random.Random(0)
    set_state(generator, state)
    return generator
