"""Tells how the script sets up its optimizers, so that a resume can take up an edit."""

from __future__ import annotations

import contextlib
import dataclasses
import weakref
from collections.abc import Sequence

import tensorflow as tf

from tf_ckpt_ext._src import compat, errors
from tf_ckpt_ext._src.objects import changes, object_graph, settings
from tf_ckpt_ext._src.restore.pending import PendingValues
from tf_ckpt_ext._src.storage import records

_KEY = records.PREFIX + "optimizers"


@dataclasses.dataclass
class _Setup:
    """An optimizer's configuration before training or a restore has changed its variables."""

    values: dict[str, settings.Scalar]
    is_compared: bool = False  # Or saved. From then on, a difference is no edit.


_setups: weakref.WeakKeyDictionary[compat.Trackable, _Setup] = weakref.WeakKeyDictionary()


def note_setups(view: object_graph.View) -> None:
    """Looks at the optimizers that have neither stepped nor been restored."""
    with contextlib.suppress(errors.CheckpointError):  # A save or a restore will say why.
        for optimizer in _optimizers(view.composites()).values():
            is_saved = optimizer in _setups and _setups[optimizer].is_compared
            if not is_saved and compat.is_unused_optimizer(optimizer):
                _setups[optimizer] = _Setup(settings.describe_optimizer(optimizer))


def records_for(nodes: Sequence[object_graph.Node]) -> dict[str, str]:
    given = {}
    for path, optimizer in _optimizers(nodes).items():
        if setup := _setups.get(optimizer):
            setup.is_compared = True
            given.update(settings.keyed(settings.OPTIMIZER, path, setup.values))
    if not given:
        return {}
    return {_KEY: changes.encode(given)}


def take_up(
    values: PendingValues, nodes: Sequence[object_graph.Node], *, is_rollback: bool
) -> list[str]:
    """After a restore, gives the optimizers what the script has edited. Describes those edits."""
    saved = changes.decode(values.text(_KEY) or "", f"{_KEY} in {values.prefix}")
    optimizers = _optimizers(nodes)
    given = {}
    for path, optimizer in optimizers.items():
        setup = _setups.get(optimizer)
        if setup is None or setup.is_compared:
            continue
        setup.is_compared = True
        if is_rollback:  # The edit is not in effect, so a later resume must still find it.
            setup.values.update({key.name: saved[key] for key in saved if key.owner == path})
        given.update(settings.keyed(settings.OPTIMIZER, path, setup.values))
    edits = [edit for edit in changes.between(saved, given) if edit.is_hyperparameter]
    settings.assign_to(optimizers, {edit.key: edit.new for edit in edits})
    return [edit.description for edit in edits]


def _optimizers(nodes: Sequence[object_graph.Node]) -> dict[str, compat.Trackable]:
    if not tf.executing_eagerly():  # In a graph, a configuration cannot be read.
        return {}
    return {node.path: node.obj for node in nodes if compat.is_keras_optimizer(node.obj)}
