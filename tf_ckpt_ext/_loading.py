"""Imports a module once the program has imported TensorFlow or Keras, and no sooner.

Keras can load a model with our RNN cells only after they are imported, and a program may import
this package before Keras and never touch it again.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

_FRAMEWORKS = ("tensorflow", "keras", "tf_keras")


def import_with_tensorflow(module_name: str) -> None:
    if any(name in sys.modules for name in _FRAMEWORKS):
        importlib.import_module(module_name)
    else:
        sys.meta_path.insert(0, _AfterFramework(module_name))


class _AfterFramework:
    """A finder that removes itself. The frameworks import each other, so the outermost counts."""

    def __init__(self, module_name: str) -> None:
        self._module_name = module_name

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in _FRAMEWORKS else None
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_import(module: ModuleType) -> None:
            if self in sys.meta_path:
                sys.meta_path.remove(self)
            execute(module)
            # If `errors` is what imports TensorFlow, it is half made, and does this at its end.
            if f"{__package__}.errors" not in sys.modules:
                importlib.import_module(self._module_name)

        spec.loader.exec_module = execute_and_import  # type: ignore[method-assign]
        return spec
