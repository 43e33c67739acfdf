"""The rule for random seed state: a checkpoint may lack it, at the price of a warning."""

from __future__ import annotations

import re
from collections.abc import Iterable

import tensorflow as tf
from absl import logging

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.objects import object_graph, untracked
from tf_ckpt_ext._src.runtime import text
from tf_ckpt_ext._src.saveables import variables
from tf_ckpt_ext._src.values.random_state import GlobalRandomState

NAME = untracked.SEED_NAME
_KEY = re.compile(
    rf"(^|/){NAME}(_\d+|/\.ATTRIBUTES/py_state)?$"
    r"|(seed_generator/state|dropout_seed_\d+)/\.ATTRIBUTES/VARIABLE_VALUE$"
)


def is_seed(obj: object, parent: object = None) -> bool:
    """Returns whether `obj` is the global generators, or the state of a generator."""
    if variables.is_variable(obj):
        return isinstance(parent, tf.random.Generator) or is_seed_key(variables.name_of(obj))
    return isinstance(obj, GlobalRandomState | untracked.Generator)


def is_seed_key(key: str) -> bool:
    """For a file or an imported graph, where a variable's name or path is all that is known."""
    return "seed" in key and bool(_KEY.search(key))


def warn_of_absent(names: Iterable[str], prefix: str) -> None:
    if listed := text.some(names):
        logging.warning(
            "%s has no random seed state for %s. That keeps its present value, so dropout and "
            "the like will differ from the run that was saved.",
            prefix,
            listed,
        )


class SeedlessView(object_graph.View):
    """For a status's assertions, which must pass on TensorFlow's files as they do there."""

    def children_of(self, obj: object) -> dict[str, compat.Trackable]:
        by_name = super().children_of(obj)
        if isinstance(obj, tf.random.Generator):  # TensorFlow does save these.
            return by_name
        seedless = {}
        for name, child in by_name.items():
            is_seed_variable = is_seed(child) and hasattr(child, "assign")
            if not (is_seed_variable or isinstance(child, untracked.Node)):
                seedless[name] = child
        return seedless
