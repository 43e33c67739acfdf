"""fit: `model.fit` that resumes exactly. This file checks its arguments."""

from __future__ import annotations

import contextlib
import datetime
import functools
import math
import numbers
import time
import warnings
import weakref
from collections.abc import Callable, Container, Mapping
from typing import Any, TypeVar

import tensorflow as tf
from absl import logging

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.checkpoint import Checkpoint
from tf_ckpt_ext._src.fit import last_call, own_fit
from tf_ckpt_ext._src.fit.call import Call
from tf_ckpt_ext._src.fit.callbacks import Callbacks
from tf_ckpt_ext._src.fit.inputs import sources
from tf_ckpt_ext._src.fit.inputs.batches import Reading
from tf_ckpt_ext._src.fit.logs.logs import Logs
from tf_ckpt_ext._src.fit.run import Run
from tf_ckpt_ext._src.fit.store import Store
from tf_ckpt_ext._src.fit.validation import Validation
from tf_ckpt_ext._src.manager import preemption
from tf_ckpt_ext._src.saveables.options import RestoreOptions
from tf_ckpt_ext._src.storage import files

_Count = TypeVar("_Count", int, int | None)


@own_fit.through_own_fit
def fit(
    model: tf.keras.Model,
    x: object = None,
    y: object = None,
    batch_size: int | None = None,
    epochs: int = 1,
    verbose: int | str = "auto",
    callbacks: object = None,
    validation_split: float = 0.0,
    validation_data: object = None,
    shuffle: bool | str = True,
    class_weight: Mapping[int, float] | None = None,
    sample_weight: object = None,
    initial_epoch: int = 0,
    steps_per_epoch: int | None = None,
    validation_steps: int | None = None,
    validation_batch_size: int | None = None,
    validation_freq: int | Container[int] = 1,
    *,
    directory: files.Path,
    save_freq: str | int | datetime.timedelta = "epoch",
    state: Mapping[str, object] | None = None,
    manager_options: Mapping[str, Any] | None = None,
    on_pipeline_change: str = "error",
    time_limit: datetime.timedelta | None = None,
    **fit_arguments: Any,
) -> tf.keras.callbacks.History:
    """Trains as `model.fit` does, and goes on exactly where an earlier call was stopped.

    Kill the program at any moment and run it again: the weights, the optimizer, the history and
    the callbacks end as they would have without the stop. Once training has finished, another call
    trains nothing, says so, and leaves the model as it was at the end. With more `epochs` it goes
    on. The arguments before `directory` are those of `model.fit`.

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
            takes, a `PyDataset`, a generator, or another iterable such as a Grain dataset.
        y: The targets, if `x` is arrays.
        directory: Where the checkpoints go. Each run needs its own.
        save_freq: A checkpoint is saved at the end of each epoch. A number of steps or a
            `datetime.timedelta` here adds saves in between.
        state: More objects to checkpoint, by name.
        manager_options: Arguments for the `CheckpointManager`. By default it keeps three
            checkpoints, and has `require_finite=True` and `check_resume=True`.
            Each epoch's logs are its `metrics`.
        on_pipeline_change: What to do if the data is not that of the saved run. "error" raises.
            "restart_epoch" keeps all else, and reads the current epoch from its start.
        time_limit: Saves and exits as for SIGTERM after this long, counted from the call.
        **fit_arguments: Further arguments of this model's `fit`.

    Returns:
        The `History` of the whole run, the epochs before a stop included.

    Raises:
        ValueError: An argument is not valid, or a callback is `BackupAndRestore`.
        MismatchError: The checkpoint in `directory` is of another model or optimizer, or of a
            finished run with other settings. Or the program has set weights that it would replace.
        PipelineChangedError: It is of a run on other data.
        NonFiniteError: A weight has become NaN or infinite. The last good checkpoint stays.
        SystemExit: SIGTERM came, or the time is up. A checkpoint is on disk, and the status is 143.
        KeyboardInterrupt: After the first Ctrl-C, a checkpoint is on disk.
    """
    deadline = time.monotonic() + preemption.seconds_of(time_limit)
    _require_support(model)
    options = RestoreOptions(True, on_pipeline_change)
    save_steps, save_seconds = _parse_save_freq(save_freq)
    state = state or {}
    _refuse_names(state, {"model", "fit", "random", "root", "save_counter"})
    if steps_per_epoch == -1:
        steps_per_epoch = None
    most_epochs, most_steps = compat.debugging_limits()
    epochs = _capped(epochs, most_epochs, "epochs")
    steps_per_epoch = _capped(steps_per_epoch, most_steps, "steps per epoch")
    data = (x, y, sample_weight)
    if validation_split and validation_data is None:
        data, validation_data = compat.split_arrays(data, validation_split=validation_split)
    validation = Validation(
        validation_data, validation_batch_size or batch_size, validation_steps, validation_freq
    )
    path = files.user_path(directory)
    verbosity = 1 if verbose == "auto" else int(verbose)
    if unknown := fit_arguments.keys() - sources.LEGACY_ARGUMENTS:
        raise TypeError(f"fit() got an unexpected keyword argument {min(unknown)!r}.")
    run_directory = files.canonical(path)
    last_call.rewind(run_directory, model)
    last = last_call.find(run_directory, model)
    past = last.data_past if last.data() is x else None
    reading = Reading(
        batch_size, shuffle, class_weight, steps_per_epoch, initial_epoch, past, **fit_arguments
    )
    source = sources.make_source(*data, reading)
    if source.is_in_checkpoint:
        _refuse_names(state, {"data"})
    hooks = Callbacks(model, callbacks, verbosity, epochs, steps_per_epoch or source.length)
    say, say_in_epoch = _printers(verbosity)
    manager_arguments = _manager_arguments(manager_options or {}, save_seconds)
    store = Store({"model": model, **state}, path, manager_arguments, say_in_epoch)
    store.tolerates_nan = bool(hooks.find_by_class(tf.keras.callbacks.TerminateOnNaN))
    call = Call(
        model=model,
        source=source,
        validation=validation,
        callbacks=hooks,
        logs=Logs(hooks.named, path),
        store=store,
        directory=run_directory,
        state=Checkpoint(**state),
        last=last,
        class_weight=class_weight,
        epochs=epochs,
        initial_epoch=initial_epoch,
        steps_per_epoch=steps_per_epoch,
        save_steps=save_steps,
        deadline=deadline,
        may_read_ahead=not (state or model.run_eagerly or hooks.act_on_batches),
        options=options,
        say=say,
    )
    try:
        return Run(call).train()
    finally:
        with contextlib.suppress(TypeError):  # No weak reference can be made to it.
            last.data = weakref.ref(x)
            last.data_past = source.past


def _refuse_names(state: Mapping[str, object], ours: set[str]) -> None:
    if taken := ours.intersection(state):
        raise ValueError(f"tce.fit uses the name {min(taken)!r} itself. Choose another in `state`.")


def _printers(verbosity: int) -> tuple[Callable[[str], object], Callable[[str], object]]:
    """Returns what prints a line, and what does so while the progress bar is in mid-line."""
    if not verbosity:
        return logging.info, logging.info
    say = functools.partial(print, flush=True)
    if verbosity == 1:
        return say, lambda line: say(f"\n{line}")
    return say, say


def _require_support(model: tf.keras.Model) -> None:
    if (backend := tf.keras.backend.backend()) != "tensorflow":
        raise ValueError(
            f"tce.fit needs Keras's TensorFlow backend, and Keras runs on {backend}. Set "
            "KERAS_BACKEND=tensorflow."
        )
    if compat.is_legacy_layer(model) and not compat.LEGACY_KERAS:
        raise ValueError(
            "This is a model of tf_keras, and tf.keras is Keras 3. To train it with tce.fit, set "
            "TF_USE_LEGACY_KERAS=1 before TensorFlow is imported."
        )
    if not tf.executing_eagerly() or compat.uses_coordinator(model.distribute_strategy):
        raise ValueError(
            "tce.fit counts its steps in Python, so it cannot run in a graph or a tf.function, "
            "nor under ParameterServerStrategy, whose workers have no one position."
        )


def _capped(wanted: _Count, most: int | None, what: str) -> _Count | int:
    if not most or (wanted is not None and wanted <= most):
        return wanted
    warnings.warn(f"keras.config limits the {what} to {most}.", stacklevel=4)
    return most


def _parse_save_freq(save_freq: object) -> tuple[int | None, float | None]:
    """Returns the steps and the seconds between two saves within an epoch."""
    if save_freq == "epoch":
        return None, None
    if isinstance(save_freq, datetime.timedelta) and save_freq.total_seconds() > 0:
        return None, save_freq.total_seconds()
    if isinstance(save_freq, numbers.Integral) and save_freq is not True and int(save_freq) > 0:
        return int(save_freq), None
    raise ValueError(
        'save_freq must be "epoch", a positive number of steps or a positive datetime.timedelta, '
        f"not {save_freq!r}."
    )


def _manager_arguments(given: Mapping[str, Any], save_seconds: float | None) -> dict[str, Any]:
    if counted := given.keys() & {"checkpoint_interval", "step_counter"}:
        raise ValueError(
            f"tce.fit counts the steps itself. Pass save_freq instead of {min(counted)}."
        )
    # A manager without any interval would find a save due after each step.
    seconds = save_seconds or given.get("save_every_seconds") or math.inf
    return {"max_to_keep": 3, "require_finite": True, **given, "save_every_seconds": seconds}
