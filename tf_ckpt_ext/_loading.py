"""Imports a module once the program has imported TensorFlow or Keras, and no sooner.

Keras loads a model with our RNN cells only if they have been registered, and it imports no package
that a file names. A program may import this package first and never touch it again. To import
TensorFlow with this package would make `tf-ckpt --help` wait for it, and would come before a
program's settings such as TF_USE_LEGACY_KERAS. Python's only way to hear of a later import is a
finder, so this is one. It wraps the loader for one call, changes nothing, and removes itself.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Sequence
from importlib.abc import Loader
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

_FRAMEWORKS = ("tensorflow", "keras", "tf_keras")


def import_with_tensorflow(module_name: str) -> None:
    if any(name in sys.modules for name in _FRAMEWORKS):
        importlib.import_module(module_name)
    else:
        sys.meta_path.insert(0, _AfterFramework(module_name))


class _AfterFramework(Loader):
    """The frameworks import each other, so only the outermost import comes through here."""

    def __init__(self, module_name: str) -> None:
        self._module_name = module_name

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in _FRAMEWORKS else None
        if spec and spec.loader:
            spec.loader_state = spec.loader
            spec.loader = self
        return spec

    def exec_module(self, module: ModuleType) -> None:
        spec = module.__spec__
        assert spec is not None
        loader = spec.loader_state
        module.__loader__ = loader
        spec.loader = loader
        spec.loader_state = None
        if self in sys.meta_path:
            sys.meta_path.remove(self)
        loader.exec_module(module)
        importlib.import_module(self._module_name)
