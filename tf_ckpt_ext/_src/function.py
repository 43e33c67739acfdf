"""`tce.function`: a tf.function whose random ops resume."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from absl import logging

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.data.inspection import exactness, graphs
from tf_ckpt_ext._src.random import swapping
from tf_ckpt_ext._src.random.noise import noise
from tf_ckpt_ext._src.runtime import text, warn

_IN_PIPELINE = -1
# Whether the program's functions use XLA, by name. Lambdas, and those of one factory, share a name.
uses_xla: dict[str, set[bool]] = {}


def function(func: Callable[..., Any] | None = None, *args: Any, **kwargs: Any) -> Any:
    """Compiles a function as `tf.function` does, and makes the `tf.random` ops in it resume.

    They follow a counter, which a `CheckpointManager` saves unasked and a `GlobalRandomState`
    saves too. No seed is needed. In a dataset's `map` they follow the pipeline's seed instead.

    >>> @tce.function
    ... def draw():
    ...     return tf.random.normal([])
    >>> manager = tce.CheckpointManager(tce.Checkpoint(), "runs/function", 1)
    >>> path, expected = manager.save(), float(draw())
    >>> _ = manager.restore_or_initialize()
    >>> float(draw()) == expected
    True

    Args:
        func: The function or method to compile. Without it, the result is a decorator.
        *args: As for `tf.function`.
        **kwargs: As for `tf.function`, such as `jit_compile` and `input_signature`.

    Returns:
        What `tf.function` returns.
    """
    if func is None:
        return lambda func: function(func, *args, **kwargs)
    noise.follow_new_seed()

    @functools.wraps(func, updated=())
    def traced(*args: Any, **kwargs: Any) -> Any:
        with _tracing(func, (args, kwargs)):
            return func(*args, **kwargs)

    traced.__name__ = traced.__name__.strip("<>")  # AutoGraph would look for a lambda in this file.
    compiled = tf.function(traced, *args, **kwargs)
    compiled.__class__ = _Function
    uses_xla.setdefault(_name_of(func), set()).add(bool(compat.jit_compile_of(compiled)))
    return compiled


class _Function(compat.Function):
    autograph_info__ = None  # AutoGraph leaves it alone, as it does the base class.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """A trace holds its counter. Another replica needs its own, and a pipeline none."""
        if compat.in_dataset_function():
            place = _IN_PIPELINE
        else:
            place = compat.replica_number()
        if not place:
            return super().__call__(*args, **kwargs)
        copies = self.__dict__.setdefault("_tf_ckpt_copies", {})
        if place not in copies:
            copies[place] = compat.clone_function(self, self.python_function)
        return compat.Function.__call__(copies[place], *args, **kwargs)


@tf.autograph.experimental.do_not_convert
@contextlib.contextmanager
def _tracing(func: Callable[..., Any], arguments: object) -> Iterator[None]:
    if not _can_hold_counter():
        yield
        return
    name = _name_of(func)
    tensors = filter(tf.is_symbolic_tensor, tf.nest.flatten(arguments))
    specs = ", ".join(f"{tensor.dtype.name}{tensor.shape}" for tensor in tensors)
    with swapping.stateless_draws(f"{name}({specs})"):
        yield
    nodes = graphs.all_nodes(tf.compat.v1.get_default_graph().as_graph_def())
    ops = sorted({node.op for node in nodes if exactness.is_stateful_random(node)})
    if ops and warn.is_new(_Function, (name, *ops)):
        logging.warning(
            "%s cannot resume exactly: it calls %s, whose counter no checkpoint can hold. If that "
            "is in an inner tf.function, make that a tce.function too.",
            name,
            text.some(ops),
        )


def _name_of(func: Callable[..., Any]) -> str:
    return getattr(func, "__qualname__", type(func).__name__)


def _can_hold_counter() -> bool:
    """A SavedModel and a session's graph keep TensorFlow's own ops."""
    is_traced_from_eager = (
        tf.inside_function() and tf.compat.v1.executing_eagerly_outside_functions()
    )
    return (
        is_traced_from_eager and not compat.in_save_context() and not compat.in_dataset_function()
    )
