"""warm_start: loads the weights of any checkpoint into a changed model."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import tensorflow as tf
from absl import logging

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.objects import layer_state, object_graph
from tf_ckpt_ext._src.restore import assignment
from tf_ckpt_ext._src.restore import plan as plan_lib
from tf_ckpt_ext._src.restore.pending import PendingValues
from tf_ckpt_ext._src.runtime import text, walk
from tf_ckpt_ext._src.saveables import variables
from tf_ckpt_ext._src.saveables.options import RestoreOptions
from tf_ckpt_ext._src.storage import files, locate
from tf_ckpt_ext._src.storage.bundle import Bundle
from tf_ckpt_ext._src.warm_start import (
    conversions,
    finished_runs,
    keras_files,
    moving_averages,
    optimizers,
)
from tf_ckpt_ext._src.warm_start.average import Average
from tf_ckpt_ext._src.warm_start.pairing import Rename
from tf_ckpt_ext._src.warm_start.planning import Planner
from tf_ckpt_ext._src.warm_start.report import WarmStartReport
from tf_ckpt_ext._src.warm_start.target import Skip


def warm_start(
    target: object,
    path: files.Path | Sequence[files.Path],
    *,
    source: str | None = None,
    rename: Rename | None = None,
    skip: Iterable[Skip] | Skip = (),
    cast: bool = False,
    resize: bool = False,
    optimizer: tf.keras.optimizers.Optimizer | None = None,
    dry_run: bool = False,
) -> WarmStartReport:
    """Loads weights into built objects, and nothing else. It loads all of them, or none.

    Layers pair up by the names that you gave them, by attribute names, by how they are connected,
    and then by their order among the layers that have weights. Files of Keras 2 and TF1 work too.

    >>> def make(classes):
    ...     layers = [keras.layers.Dense(4, name="body"), keras.layers.Dense(classes, name="head")]
    ...     return keras.Sequential([keras.Input([3]), *layers])
    >>> path = tce.Checkpoint(model=make(10)).write("runs/pretrained")
    >>> report = tce.warm_start(make(2), path, skip=["head/*"])
    >>> list(report.loaded), report.skipped
    (['body/kernel', 'body/bias'], ['head/kernel', 'head/bias'])

    Args:
        target: A layer, a list of layers, a module or a Checkpoint. Or a dict from saved names or
            scopes to variables or layers, which is how a TF1 checkpoint is loaded.
        path: A prefix, any file of the checkpoint, a directory, a SavedModel, or a .weights.h5,
            .keras or .h5 file. The directory of a finished `tce.fit` gives the model that it
            returned. A list of paths gives the mean of each floating weight.
        source: Where the target sits in the file, such as "model/backbone". By default, the one
            model that the file has.
        rename: From names in the file to layers or weights of the program, or to their names.
        skip: Layers, weights or globs over names in the program. These keep their values.
        cast: Whether to convert between floating-point types.
        resize: Whether to copy the overlap of two shapes of one rank, and leave the rest as it
            was initialized. Where both sides have a vocabulary, embedding rows follow their words.
        optimizer: An optimizer of the saved class, to get the step and the slots of the weights
            that are loaded. It keeps its own learning rate, and is built if it is not yet.
        dry_run: Whether to check and report only.

    Returns:
        A report with `.loaded`, a dict from each weight to where it came from, and the lists
        `.skipped` and `.unused`. `str()` gives it as a table.

    Raises:
        MismatchError: The target is not built, or a weight would get no value or a wrong one. It
            lists every problem, with the argument that would settle it.
        CheckpointError: The checkpoint is missing or damaged, or a run's directory lacks its end.
        ValueError: `source`, `rename` or `optimizer` is given with a dict, or there is no path.
        TypeError: `source` or a key of `rename` is not a name.
    """
    if isinstance(path, files.Path):
        path = [path]
    if isinstance(skip, (str, tf.Module, compat.AnyLayer, *variables.KINDS)):
        skip = [skip]
    paths = [files.user_path(each) for each in path]
    request = _Request(target, source, rename or {}, list(skip), cast, resize, optimizer, dry_run)
    _check_arguments(request, paths)

    average = Average(len(paths))
    for earlier in paths[:-1]:
        average.add(keras_files.read(earlier, functools.partial(_read_values, request, earlier)))
    prepare = functools.partial(_prepare, request, paths[-1], average)
    values, report = keras_files.read(paths[-1], prepare)
    if not dry_run:
        values.run()
    return report


class _Request(NamedTuple):
    """The arguments that hold for each file."""

    target: object
    source: str | None
    rename: Rename
    skip: Sequence[Skip]
    cast: bool
    resize: bool
    optimizer: tf.keras.optimizers.Optimizer | None
    dry_run: bool


def _plan(request: _Request, path: str, bundle: Bundle) -> Planner:
    if locate.as_directory(path):
        bundle = finished_runs.resolve_run(bundle)
    planner = Planner(bundle, request.skip, cast=request.cast, resize=request.resize)
    if isinstance(request.target, Mapping):
        planner.add_entries(request.target)
    else:
        planner.add_model(request.target, request.source, request.rename)
    planner.finish()
    return planner


def _read_values(request: _Request, path: str, bundle: Bundle) -> dict[int, tf.Tensor]:
    """Returns what each live weight would get from a file, by the weight's id."""
    planner = _plan(request, path, bundle)
    plan = _checked(planner)
    values = PendingValues(planner.bundle, RestoreOptions())
    values.prefetch(plan.requests)
    planner.bundle.require_unchanged()
    return {id(item.owner): item.tensors(values.get)[0] for item in plan.items}


def _prepare(
    request: _Request, path: str, average: Average, bundle: Bundle
) -> tuple[assignment.Assignment, WarmStartReport]:
    planner = _plan(request, path, bundle)
    planner.items = list(map(average.ending_in, planner.items))
    if request.optimizer is not None:
        _add_slots(planner, request.target, request.optimizer, dry_run=request.dry_run)
    plan = _checked(planner)
    plan.layers += _layers_of(request.target)
    values = assignment.prepare(plan, PendingValues(planner.bundle, RestoreOptions()))
    planner.bundle.require_unchanged()
    return values, _report(planner, bundle)


def _check_arguments(request: _Request, paths: Sequence[str]) -> None:
    target, source, rename, *_ = request
    if not paths:
        raise ValueError("The list of paths is empty, so there is nothing to average.")
    names = list(rename)
    if isinstance(target, Mapping):
        if source or rename or request.optimizer is not None:
            raise ValueError(
                "A dict says itself what goes where: leave out source, rename and optimizer."
            )
        names = list(target)
    if source is not None:
        names.insert(0, source)
    for name in names:
        if not isinstance(name, str):
            raise TypeError(
                f"source, and the keys of rename or of a dict, are names in the file, and {name!r} "
                "is not a name. `tf-ckpt show` lists them. To load one layer, make it the target."
            )
    if not tf.executing_eagerly():
        raise RuntimeError("warm_start needs eager execution. In a graph, use a Saver with a dict.")


def _add_slots(
    planner: Planner, target: object, optimizer: tf.keras.optimizers.Optimizer, *, dry_run: bool
) -> None:
    try:
        slots = optimizers.items(planner, target, optimizer, dry_run=dry_run)
        planner.items += map(planner.adapted, slots)
    except optimizers.CannotBring as error:
        planner.problems.append(str(error))


def _layers_of(target: object) -> list[layer_state.RestoredLayer]:
    if isinstance(target, walk.CONTAINERS):
        roots = walk.members(target)
    else:
        roots = [target]
    layers = []
    for root in roots:
        layers += layer_state.layers_among(object_graph.walk(root))
    return layers


def _checked(planner: Planner) -> plan_lib.Plan:
    bundle = planner.bundle
    plan = plan_lib.Plan(planner.items)
    if planner.problems:
        opening = f"{bundle.prefix} does not match the target. Nothing was loaded."
        raise conversions.mismatch(opening, planner.problems)
    plan_lib.check(plan, bundle.entries, bundle.prefix)
    return plan


def _report(planner: Planner, last: Bundle) -> WarmStartReport:
    loaded = {}
    for item in planner.items:
        notes = [conversion.note for conversion in item.conversions]
        loaded[item.target.name] = "; ".join([item.source, *notes])
    remarks = list(planner.other_activations)
    if remarks:
        logging.warning(
            "The model will not compute what the one in %s did. %s",
            last.prefix,
            text.printable(text.some(remarks, 6, " ")),
        )
    if planner.bundle is last:
        remarks += moving_averages.remarks(planner.used_keys(), last.entries, planner.graph)
    else:
        remarks.append(
            "The run has finished. These are the final weights that tce.fit returned, from "
            f"{planner.bundle.prefix}, and not those of its last checkpoint, {last.prefix}."
        )
    return WarmStartReport(loaded, planner.skipped(), planner.unused(), remarks)
