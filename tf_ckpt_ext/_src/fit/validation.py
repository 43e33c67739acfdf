"""The evaluation at the end of an epoch."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Container, Iterator
from typing import Any, NamedTuple

import tensorflow as tf
from absl import logging

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.data import opener
from tf_ckpt_ext._src.data.inspection import traits
from tf_ckpt_ext._src.data.source import Source
from tf_ckpt_ext._src.fit import own_fit, tracing
from tf_ckpt_ext._src.fit.inputs import arrays, loader_processes, py_dataset
from tf_ckpt_ext._src.fit.inputs.batches import Batch
from tf_ckpt_ext._src.objects.settings import VALIDATION, Key, Settings
from tf_ckpt_ext._src.random import swapping
from tf_ckpt_ext._src.runtime import cluster, digests


class _Data(NamedTuple):
    identity: str  # Another one means other data.
    open: Callable[[], Any]  # Returns what one evaluation reads.
    why_inexact: str = ""


class Validation:
    def __init__(
        self,
        data: object,
        batch_size: int | None,
        steps: int | None,
        frequency: int | Container[int],
    ) -> None:
        if not isinstance(frequency, int | Container) or frequency == 0:
            raise ValueError(
                f"validation_freq must be a number of epochs or a list, not {frequency!r}."
            )
        self._steps = steps
        self._frequency = frequency
        self._has_data = data is not None
        self._data = _prepare(data, batch_size, steps)
        self._is_traced = False
        if self._data.why_inexact:
            logging.warning(
                "validation_data %s, so after a resume the validation metrics can differ. Pass "
                "arrays, or a dataset that gives the same batches each time.",
                self._data.why_inexact,
            )

    @property
    def settings(self) -> Settings:
        """Other workers may have a share of their own, and the checkpoint has the chief's."""
        if not cluster.is_chief():
            return {}
        return {
            Key(VALIDATION, "", "validation_data"): self._data.identity,
            Key(VALIDATION, "", "validation_steps"): self._steps,
        }

    def is_skipped(self, epoch: int) -> bool:
        """Returns whether there is data, and `validation_freq` leaves this epoch out."""
        frequency = self._frequency
        if isinstance(frequency, int):
            is_due = (epoch + 1) % frequency == 0
        else:
            is_due = epoch + 1 in frequency
        return self._has_data and not is_due

    def run(
        self,
        model: tf.keras.Model,
        epoch: int,
        callbacks: tf.keras.callbacks.CallbackList,
        training_batch: Batch,
    ) -> dict[str, object]:
        if not self._has_data or self.is_skipped(epoch):
            return {}
        data = self._data.open()
        with swapping.stateless_draws("test_step"), loader_processes.for_evaluation(data) as given:
            logs = own_fit.evaluate(model, given, self._steps, callbacks)
        if not self._is_traced:
            self._is_traced = True
            is_dataset = isinstance(data, tf.data.Dataset)
            tracing.look_into_test_step(model, data.element_spec if is_dataset else training_batch)
        return {f"val_{name}": value for name, value in logs.items()}


def _prepare(data: object, batch_size: int | None, steps: int | None) -> _Data:
    if data is None:
        return _Data("none", lambda: None)
    x, y, weights = tf.keras.utils.unpack_x_y_sample_weight(data)
    if compat.are_arrays((x, y, weights)):  # Converted once, and not for each evaluation.
        rows = arrays.Rows(*compat.standardize_arrays(x, y, weights, None, None, None)[:2])
        dataset = compat.ArrayAdapter(x, y, weights, batch_size, steps).get_tf_dataset()
        return _Data(f"{rows.count:,} rows with digest {rows.digest()}", lambda: dataset)
    if isinstance(x, tf.data.Dataset):
        return _prepare_dataset(Source(x))
    why_inexact = ""
    if isinstance(x, Iterator):
        why_inexact = "is a generator, which a new process starts over"
    elif py_dataset.is_py_dataset(x) and py_dataset.has_hooks(x):
        why_inexact = "changes between epochs"
    return _Data(f"a {type(x).__name__}", lambda: x, why_inexact)


def _prepare_dataset(source: Source) -> _Data:
    """Gives it one order and one noise each time: the order of a sum shows in its last digits."""
    identity = _identify(source.dataset, source.traits)
    reason = "is random" if source.inexact_reasons(False) else ""
    if source.plan is not None and cluster.workers() == 1:  # Else Keras must see files to shard.
        return _Data(identity, functools.cache(lambda: opener.with_fixed_seeds(source)), reason)
    if source.traits.random_stages or source.bindings.generators:
        reason = "is random"
    return _Data(identity, lambda: _rewound(source), reason)


def _rewound(source: Source) -> tf.data.Dataset:
    """A shuffle that a split rests on has one order already, which training shares."""
    if source.traits.reshuffles and not source.split_orders():
        return traits.rewound(source.dataset) or source.dataset
    return source.dataset


def _identify(dataset: tf.data.Dataset, pipeline: traits.Traits) -> str:
    """Keras's loaders shuffle with a seed of their own, and another order is no other data."""
    stages = pipeline.description.get("stages", [])
    if not stages or any("shuffle" in name for name, _ in stages):
        count = int(dataset.cardinality())
        if count >= 0:
            return f"a dataset of {count:,} batches"
        return "a dataset"
    # Neither these nor the size of a batch change what is evaluated.
    neutral = ("prefetch", "cache", "options", "batch")
    deciding = json.dumps([stage for stage in stages if stage[0] not in neutral], sort_keys=True)
    return f"a dataset with digest {digests.digest_array(deciding.encode())}"
