"""warm_start: loads the weights of any checkpoint into a changed model."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import tensorflow as tf

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.restore import plan as plan_lib
from tf_ckpt_ext._src.restore.assignment import Assignment
from tf_ckpt_ext._src.restore.pending import PendingValues
from tf_ckpt_ext._src.restore.plan import Item
from tf_ckpt_ext._src.state import layer_state, object_graph
from tf_ckpt_ext._src.state.options import RestoreOptions
from tf_ckpt_ext._src.storage import files, locate
from tf_ckpt_ext._src.storage.bundle import Bundle
from tf_ckpt_ext._src.warm_start import conversions, optimizers
from tf_ckpt_ext._src.warm_start.planning import Planner
from tf_ckpt_ext._src.warm_start.report import WarmStartReport


def warm_start(
    target: object,
    path: files.Path,
    *,
    source: str | None = None,
    rename: Mapping[str, str] | None = None,
    skip: Iterable[str] = (),
    cast: bool = False,
    resize: bool = False,
    optimizer: tf.keras.optimizers.Optimizer | None = None,
    dry_run: bool = False,
) -> WarmStartReport:
    """Loads weights into built objects, and nothing else. It loads all of them, or none.

    Layers pair up by the names that you gave them, then by attribute names, and then by their
    order among the layers that have weights. Files of Keras 2 and of TF1 work too.

    >>> def make(classes):
    ...     layers = [keras.layers.Dense(4, name="body"), keras.layers.Dense(classes, name="head")]
    ...     return keras.Sequential([keras.Input([3]), *layers])
    >>> path = tce.Checkpoint(model=make(10)).write("runs/pretrained")
    >>> report = tce.warm_start(make(2), path, skip=["head/*"])
    >>> list(report.loaded), report.skipped
    (['body/kernel', 'body/bias'], ['head/kernel', 'head/bias'])

    Args:
        target: A layer, a module or a Checkpoint. Or a dict from saved names or scopes to
            variables or layers, which is how a TF1 checkpoint is loaded.
        path: A prefix, any file of the checkpoint, a directory or a SavedModel.
        source: Where the target sits in the file, such as "model/backbone". By default, the one
            model that the file has.
        rename: From names in the file to names in the program, for layers or for weights.
        skip: Globs over names in the program. The weights that match keep their values.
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
        CheckpointError: The checkpoint is missing or damaged.
        ValueError: `source`, `rename` or `optimizer` is given with a dict.
    """
    patterns = [skip] if isinstance(skip, str) else list(skip)
    if isinstance(target, Mapping) and (source or rename or optimizer is not None):
        raise ValueError(
            "A dict says itself what goes where: leave out source, rename and optimizer."
        )
    if not tf.executing_eagerly():
        raise RuntimeError("warm_start needs eager execution. In a graph, use a Saver with a dict.")

    def prepare(bundle: Bundle) -> tuple[Assignment, WarmStartReport]:
        planner = Planner(bundle, patterns)
        if isinstance(target, Mapping):
            for name, obj in target.items():
                planner.add_entry(name, obj)
        else:
            planner.add_model(target, source, rename or {})
        planner.finish()
        planner.items = _adapted(planner, planner.items, cast=cast, resize=resize)
        if optimizer is not None and planner.graph is not None:
            slots = _optimizer_items(planner, target, optimizer, dry_run)
            planner.items += _adapted(planner, slots, cast=cast, resize=resize)
        if planner.problems:
            opening = f"{bundle.prefix} does not match the target. Nothing was loaded."
            raise conversions.mismatch(opening, planner.problems)
        plan = plan_lib.Plan(planner.items)
        for root in target.values() if isinstance(target, Mapping) else [target]:
            plan.layers += layer_state.layers_among(object_graph.walk(root))
        plan_lib.check(plan, bundle.entries, bundle.prefix)
        loaded = {
            item.target.name: "; ".join([item.source, *(step.note for step in item.conversions)])
            for item in plan.items
        }
        options = RestoreOptions()
        assignment = Assignment(plan, PendingValues(bundle, options), options)
        return assignment, WarmStartReport(loaded, planner.skipped, planner.unused())

    assignment, report = locate.read(path, prepare)
    if not dry_run:
        assignment.run()
    return report


def _adapted(planner: Planner, items: Iterable[Item], *, cast: bool, resize: bool) -> list[Item]:
    found = []
    for item in items:
        rows = planner.rows.get(id(item.owner))
        item, problems = conversions.adapted(item, planner.bundle, rows, cast=cast, resize=resize)
        found.append(item)
        planner.problems += problems
    return found


def _optimizer_items(
    planner: Planner,
    target: compat.Trackable,
    optimizer: tf.keras.optimizers.Optimizer,
    dry_run: bool,
) -> list[Item]:
    assert planner.graph is not None
    weights = [weight.number for weight in planner.saved_weights]
    try:
        number = optimizers.choose(planner.graph, weights, optimizer)
        if planner.problems:  # The optimizer is not built for nothing.
            return []
        if not compat.slot_count(optimizer):
            optimizer = (
                type(optimizer).from_config(optimizer.get_config()) if dry_run else optimizer
            )
            compat.build_optimizer(optimizer, _trainable_variables(target))
        return optimizers.items_for(
            (planner.graph, number, weights), target, optimizer, planner.sources, planner.rows
        )
    except optimizers.CannotBring as error:
        planner.problems.append(str(error))
        return []


def _trainable_variables(target: compat.Trackable) -> list[tf.Variable]:
    if not hasattr(target, "trainable_variables"):
        raise ValueError("Build the optimizer first: a Checkpoint does not say what it trains.")
    return list(target.trainable_variables)
