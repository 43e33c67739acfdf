"""Hears of a Keras layer's or optimizer's build, through a hook that removes itself.

TensorFlow's deferral misses the lists, seeds and unnamed weights that a build makes. It also
assigns a variable as soon as it is made, and the build may then overwrite it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager

import tensorflow as tf

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.runtime.interrupts import Action


def after_build(obj: compat.Trackable, client: object, action: Action) -> None:
    """Has `action` called after the build, once for each client."""
    _hook_on(obj).actions.setdefault(client, action)


def cancel(obj: compat.Trackable, client: object) -> None:
    attributes = getattr(obj, "__dict__", {})  # A tuple has none.
    for hook in [value for value in attributes.values() if isinstance(value, _Hook)]:
        hook.actions.pop(client, None)
        if not hook.actions:
            hook.remove()


def until_built(obj: compat.Trackable, name: str, value: object) -> None:
    """Sets an attribute for as long as the hook on `obj` lasts."""
    _hook_on(obj).displaced.setdefault(name, getattr(obj, name))
    setattr(obj, name, value)


def around_build(layer: compat.Trackable, context: Callable[[], AbstractContextManager]) -> None:
    """Has a layer's next build run inside `context()`."""
    if compat.is_default_method(layer.build):  # It makes nothing, and may never be called.
        return
    method = compat.build_method(layer)
    build = getattr(layer, method)
    displaced = {method: build} if method in vars(layer) else {}

    @tf.autograph.experimental.do_not_convert
    @functools.wraps(build)
    def hook(*args: object, **kwargs: object) -> object:
        with context():
            result = build(*args, **kwargs)
        vars(layer).pop(method, None)
        vars(layer).update(displaced)
        return result

    vars(layer)[method] = hook


def _hook_on(obj: compat.Trackable) -> _Hook:
    method = compat.after_build_method(obj)
    if not isinstance(vars(obj).get(method), _Hook):
        hook = _Hook(obj, method)
        if method in vars(obj) or compat.is_default_method(getattr(obj, method)):
            return hook  # Not ours to replace, or a build that Keras 2 never calls.
        vars(obj)[method] = hook
    return vars(obj)[method]


class _Hook:
    def __init__(self, obj: compat.Trackable, method: str) -> None:
        self._obj = obj
        self._method = method
        self.actions: dict[object, Action] = {}
        self.displaced: dict[str, object] = {}  # Attributes, with the values to put back.

    def __call__(self, *args: object, **kwargs: object) -> object:
        obj = self._obj
        result = getattr(type(obj), self._method)(obj, *args, **kwargs)
        obj.built = True
        try:
            for action in reversed(list(self.actions.values())):  # A later restore wins.
                action()
        except BaseException:
            obj.built = False  # Keras swallows what a trial build raises, and builds again.
            raise
        self.remove()
        return result

    def remove(self) -> None:
        self.actions.clear()
        while self.displaced:
            setattr(self._obj, *self.displaced.popitem())
        if vars(self._obj).get(self._method) is self:
            del vars(self._obj)[self._method]
