"""fit: `model.fit` that resumes exactly. This file checks its arguments."""

from __future__ import annotations

import datetime
import math
import numbers
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.checkpoint import Checkpoint
from tf_ckpt_ext._src.fit import sources, validation
from tf_ckpt_ext._src.fit.callbacks import Callbacks
from tf_ckpt_ext._src.fit.run import Limits, Run
from tf_ckpt_ext._src.manager.manager import CheckpointManager
from tf_ckpt_ext._src.state.plain_state import State
from tf_ckpt_ext._src.state.random_state import GlobalRandomState
from tf_ckpt_ext._src.storage import files


def fit(
    model: tf.keras.Model,
    x: object = None,
    y: object = None,
    *,
    directory: files.Path,
    save_freq: str | int | datetime.timedelta = "epoch",
    state: Mapping[str, object] | None = None,
    manager_options: Mapping[str, Any] | None = None,
    **fit_arguments: Any,
) -> tf.keras.callbacks.History:
    """Trains as `model.fit` does, and goes on exactly where an earlier call was stopped.

    Kill the program at any moment and run it again: the weights, the optimizer, the history and
    the callbacks end as they would have without the stop. Once training has finished, another call
    trains nothing and leaves the model as it was at the end. With more `epochs`, it goes on.

    >>> model = keras.Sequential([keras.layers.Dense(1)])
    >>> model.compile("sgd", "mse")
    >>> x, y = np.ones((8, 2)), np.ones((8, 1))
    >>> tce.fit(model, x, y, directory="runs/fit", epochs=2, verbose=0).epoch
    [0, 1]
    >>> tce.fit(model, x, y, directory="runs/fit", epochs=3, verbose=0).epoch
    [0, 1, 2]
    >>> int(model.optimizer.iterations)
    3

    Args:
        model: A compiled Keras model. It need not be built.
        x: Arrays, a `tf.data.Dataset`, a `ResumableDataset` or a function of the epoch that one
            takes, a `PyDataset`, or a generator.
        y: The targets, if `x` is arrays.
        directory: Where the checkpoints go. Each run needs its own.
        save_freq: A checkpoint is saved at the end of each epoch. A number of steps or a
            `datetime.timedelta` here adds saves in between.
        state: More objects to checkpoint, by name.
        manager_options: Arguments for the `CheckpointManager`. By default it keeps three
            checkpoints and has `require_finite=True`. Each epoch's logs are its `metrics`.
        **fit_arguments: The other arguments of `model.fit`.

    Returns:
        The `History` of the whole run, the epochs before a stop included.

    Raises:
        ValueError: An argument is not valid, or a callback is `BackupAndRestore`.
        MismatchError: The checkpoint in `directory` is of another model or optimizer.
        PipelineChangedError: It is of a run on other data.
        NonFiniteError: A weight has become NaN or infinite. The last good checkpoint stays.
        SystemExit: SIGTERM came. A checkpoint is on disk, and the status is 143.
    """
    if not tf.executing_eagerly() or compat.uses_coordinator(model.distribute_strategy):
        raise ValueError(
            "tce.fit counts its steps in Python, so it cannot run in a graph or a tf.function, "
            "nor under ParameterServerStrategy, whose workers have no one position."
        )
    take = fit_arguments.pop
    limits = Limits(
        epochs=take("epochs", 1),
        initial_epoch=take("initial_epoch", 0),
        steps_per_epoch=None if (steps := take("steps_per_epoch", None)) == -1 else steps,
        save_steps=_steps_between_saves(save_freq),
    )
    data, held_out = (x, y, take("sample_weight", None)), take("validation_data", None)
    if (split := take("validation_split", 0.0)) and held_out is None:
        data, held_out = compat.split_arrays(data, validation_split=split)
    batch_size = take("batch_size", None)
    validate = validation.Validation(
        held_out,
        take("validation_batch_size", None) or batch_size,
        take("validation_steps", None),
        take("validation_freq", 1),
    )
    reading = sources.Reading(
        batch_size=batch_size,
        shuffle=take("shuffle", True),
        class_weight=take("class_weight", None),
        steps_per_epoch=limits.steps_per_epoch,
        initial_epoch=limits.initial_epoch,
        **{name: take(name) for name in sources.LEGACY_ARGUMENTS if name in fit_arguments},
    )
    source = sources.of(*data, reading)
    steps = limits.steps_per_epoch or source.length
    callbacks = Callbacks(
        model, take("callbacks", None), take("verbose", "auto"), limits.epochs, steps
    )
    objects = {"model": model, "fit": State(progress=None), "random": GlobalRandomState()}
    objects.update(source.objects)
    if taken := sorted(set(state or ()) & {*objects, "root", "save_counter"}):
        raise ValueError(f"tce.fit uses the name {taken[0]!r} itself. Choose another in `state`.")
    checkpoint = Checkpoint(**objects, **(state or {}))
    manager = CheckpointManager(
        checkpoint, directory, **_manager_options(manager_options, save_freq)
    )
    best_metric = (manager_options or {}).get("best_metric")
    return Run(model, source, validate, callbacks, limits, manager, best_metric).train(
        fit_arguments
    )


def _steps_between_saves(save_freq: object) -> int | None:
    if (
        isinstance(save_freq, numbers.Integral)
        and not isinstance(save_freq, bool)
        and int(save_freq) > 0
    ):
        return int(save_freq)
    if save_freq == "epoch" or (
        isinstance(save_freq, datetime.timedelta) and save_freq.total_seconds() > 0
    ):
        return None
    raise ValueError(
        'save_freq must be "epoch", a positive number of steps or a positive datetime.timedelta, '
        f"not {save_freq!r}."
    )


def _manager_options(given: Mapping[str, Any] | None, save_freq: object) -> dict[str, Any]:
    if counted := sorted({"checkpoint_interval", "step_counter"} & set(given or ())):
        raise ValueError(
            f"tce.fit counts the steps itself. Pass save_freq instead of {counted[0]}."
        )
    is_timed = isinstance(save_freq, datetime.timedelta)
    options = {"max_to_keep": 3, "require_finite": True, **(given or {})}
    seconds = save_freq.total_seconds() if is_timed else options.get("save_every_seconds")  # type: ignore[attr-defined]
    return {**options, "save_every_seconds": seconds or math.inf}
