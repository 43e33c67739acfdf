"""Keras's classes in both packages. A program may import tf_keras at any time, with no switch."""

from __future__ import annotations

import abc
import functools
import operator
import sys
from typing import Any


@functools.cache
def keras_class(*paths: str) -> Any:
    """Returns a class for `isinstance` that stands for `paths`, in Keras 3 and in tf_keras."""

    class EitherKeras(abc.ABC):  # noqa: B024
        @classmethod
        def __subclasshook__(cls, other: type) -> bool:
            classes = []
            for name in ("keras", "tf_keras"):
                if package := sys.modules.get(name):
                    classes += [operator.attrgetter(path)(package) for path in paths]
            return issubclass(other, tuple(classes))

    return EitherKeras


def loaded_legacy_keras() -> Any:
    """Returns tf_keras, or None if the program cannot have any of its objects."""
    return sys.modules.get("tf_keras")


AnyLayer = keras_class("layers.Layer")
AnyModel = keras_class("Model")
AnyOptimizer = keras_class("optimizers.Optimizer")
