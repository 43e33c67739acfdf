"""How an object-based checkpoint names its tensors."""

from __future__ import annotations

ATTRIBUTES = "/.ATTRIBUTES/"
SLOT = "/.OPTIMIZER_SLOT/"
VARIABLE_VALUE = "VARIABLE_VALUE"
VARIABLE_SUFFIX = ATTRIBUTES + VARIABLE_VALUE  # A variable's key is its path and this.
SAVE_COUNTER = "save_counter"


def path_of(key: str) -> str:
    """Returns the path of the object that a key belongs to."""
    return key.partition(ATTRIBUTES)[0]


def describe(name: str, key: str) -> str:
    """Such as "encoder/dense_2/kernel at model/_functional/_operations/3/_kernel"."""
    is_informative = name not in ("", "Variable") and not key.startswith(name)
    if not is_informative:
        return key
    return f"{name} at {key}"
