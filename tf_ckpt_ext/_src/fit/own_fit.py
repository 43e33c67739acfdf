"""Lets a model's own `fit` prepare its input, and takes over where that calls Keras's."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import tensorflow as tf

from tf_ckpt_ext._src import compat

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _overrides(model: object, method: str) -> bool:
    if not isinstance(model, tf.keras.Model):
        return False
    definer = next(cls for cls in type(model).__mro__ if method in vars(cls))
    return not compat.is_from_keras(definer)


def evaluate(
    model: tf.keras.Model, data: object, steps: int | None, callbacks: object
) -> dict[str, object]:
    """A model's own `evaluate` must not prepare again what its `fit` has prepared."""
    call = functools.partial(
        model.evaluate, data, steps=steps, callbacks=callbacks, return_dict=True
    )
    if not (_overrides(model, "evaluate") and inspect.getfullargspec(model.evaluate).varkw):
        return call()
    with compat.cached_for_evaluate(model, data, steps) as arguments:
        return call(**arguments)


def through_own_fit(fit: _Function) -> _Function:
    our_names = inspect.getfullargspec(fit).kwonlyargs

    @functools.wraps(fit)
    def call(model: tf.keras.Model, *arguments: object, **keywords: object) -> object:
        if not _overrides(model, "fit"):
            return fit(model, *arguments, **keywords)
        ours = {name: keywords.pop(name) for name in our_names if name in keywords}
        train = functools.partial(fit, model, **ours)
        return _call_own_fit(model, train, arguments, keywords)

    return cast(_Function, call)


def _call_own_fit(
    model: tf.keras.Model,
    train: Callable[..., object],
    arguments: tuple[object, ...],
    keywords: dict[str, object],
) -> object:
    """Calls it on a twin: the model's attributes, in a class whose `super().fit` is `train`."""
    histories = []
    cls = type(model)

    class Base(tf.keras.Model):
        def fit(self, *arguments: object, **keywords: object) -> object:
            histories.append(train(*arguments, **keywords))
            return histories[-1]

    def bypassed(*arguments: object, **keywords: object) -> None:
        raise ValueError(
            f"{cls.__name__}.fit calls Keras's fit by the name of its class, which tce.fit cannot "
            "take over. Call super().fit there."
        )

    members = {"make_train_function": bypassed, "__module__": cls.__module__}
    twin: Any = object.__new__(type(cls.__name__, (cls, Base), members))
    object.__setattr__(twin, "__dict__", vars(model))
    result = twin.fit(*arguments, **keywords)
    if not histories:
        raise ValueError(
            f"{cls.__name__}.fit never called super().fit, so nothing was saved. Use a "
            "tce.CheckpointManager in its loop."
        )
    if result is twin:
        return model
    return result
