"""Saves the model that `fit` returns, if the end of training has changed its weights."""

from __future__ import annotations

import contextlib

import numpy as np
import tensorflow as tf

from tf_ckpt_ext._src import compat, errors
from tf_ckpt_ext._src.fit import final
from tf_ckpt_ext._src.objects import object_graph
from tf_ckpt_ext._src.runtime import cluster
from tf_ckpt_ext._src.save import objects
from tf_ckpt_ext._src.save.saving import Extras
from tf_ckpt_ext._src.saveables import naming, variables
from tf_ckpt_ext._src.storage.bundle import Bundle, TensorRequest


def save(checkpoint: tf.train.Checkpoint, last: str) -> None:
    """An EMA, `restore_best_weights` or any other callback may have done that: it only compares."""
    weights, prefix = set(map(id, checkpoint.model.weights)), final.prefix_beside(last)
    values = {  # On every worker, since reading a variable may take all of them.
        node.path + naming.VARIABLE_SUFFIX: compat.host_value(variables.unwrapped(node.obj))
        for node in object_graph.walk(checkpoint)
        if id(node.obj) in weights and variables.is_variable(node.obj)
    }

    def records_if_needed() -> dict[str, str] | None:
        bundle = Bundle(last)
        if _holds(bundle, values):
            final.delete_beside(bundle)
            return None
        with contextlib.suppress(errors.CorruptCheckpointError):
            if (stored := final.or_last(bundle)) is not bundle and _holds(stored, values):
                return None
        return final.records_after(bundle)

    if records := cluster.Decision("final model").make(records_if_needed):
        with contextlib.suppress(errors.NonFiniteError):  # The last checkpoint is the better one.
            extras = Extras(
                plan_update=final.note_in_state_file, records=records, require_finite=True
            )
            objects.save(checkpoint, prefix, None, extras)


def _holds(bundle: Bundle, values: dict[str, np.ndarray]) -> bool:
    if not values.keys() <= bundle.entries.keys():
        return False
    stored = bundle.read(list(map(TensorRequest, values)))
    return all(map(np.array_equal, stored, values.values()))
