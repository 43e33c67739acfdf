"""The evaluation at the end of an epoch."""

from __future__ import annotations

import functools
import json
from collections.abc import Container, Iterator
from typing import Any

import tensorflow as tf
from absl import logging

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.data import opener, traits
from tf_ckpt_ext._src.data.source import Source
from tf_ckpt_ext._src.fit import own_fit, tracing
from tf_ckpt_ext._src.fit.inputs import arrays, loader_processes, py_dataset
from tf_ckpt_ext._src.fit.inputs.batches import Batch
from tf_ckpt_ext._src.objects.settings import VALIDATION, Key, Settings
from tf_ckpt_ext._src.random import swapping
from tf_ckpt_ext._src.runtime import cluster, digests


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
        self._source: Source | None = None
        self._data: Any = None
        self._identity = "none"
        self._is_traced = False
        if data is None:
            return
        x, y, weights = tf.keras.utils.unpack_x_y_sample_weight(data)
        if compat.are_arrays((x, y, weights)):  # Converted once, and not for each evaluation.
            rows = arrays.Rows(*compat.standardize_arrays(x, y, weights, None, None, None)[:2])
            self._identity = f"{rows.count:,} rows with digest {rows.digest()}"
            x = compat.ArrayAdapter(x, y, weights, batch_size, steps).get_tf_dataset()
        elif isinstance(x, tf.data.Dataset):
            self._source = Source(x)
            self._identity = _identify(x, self._source.traits)
        else:
            self._identity = f"a {type(x).__name__}"
        self._data = x
        if reason := self._why_inexact():
            logging.warning(
                "validation_data %s, so after a resume the validation metrics can differ. Pass "
                "arrays, or a dataset that gives the same batches each time.",
                reason,
            )

    @property
    def settings(self) -> Settings:
        """Other workers may have a share of their own, and the checkpoint has the chief's."""
        values = {"validation_data": self._identity, "validation_steps": self._steps}
        described: Settings = {Key(VALIDATION, "", name): value for name, value in values.items()}
        if not cluster.is_chief():
            return {}
        return described

    def _why_inexact(self) -> str | None:
        data = self._data
        if isinstance(data, Iterator):
            return "is a generator, which a new process starts over"
        if py_dataset.is_py_dataset(data):
            if not py_dataset.has_hooks(data):
                return None
            return "changes between epochs"
        if self._source is None:
            return None
        is_as_given = self._source.plan is None or cluster.workers() > 1
        is_random = self._source.traits.random_stages or self._source.bindings.generators
        if self._source.inexact_reasons(False) or (is_as_given and is_random):
            return "is random"
        return None

    @functools.cached_property
    def _repeatable_data(self) -> Any:
        """One order and one noise each time: the order of a sum shows in its last digits."""
        if self._source is None:
            return self._data
        if self._source.plan is None or cluster.workers() > 1:  # Keras must see the files to shard.
            return self._data
        return opener.with_fixed_seeds(self._source)

    def _reshuffles(self, source: Source) -> bool:
        """A shuffle that a split rests on has one order already, which training shares."""
        is_as_given = self._repeatable_data is self._data
        return is_as_given and source.traits.reshuffles and not source.split_orders()

    def is_skipped(self, epoch: int) -> bool:
        """Returns whether there is data, and `validation_freq` leaves this epoch out."""
        frequency = self._frequency
        if isinstance(frequency, int):
            is_due = (epoch + 1) % frequency == 0
        else:
            is_due = epoch + 1 in frequency
        return self._data is not None and not is_due

    def run(
        self,
        model: tf.keras.Model,
        epoch: int,
        callbacks: tf.keras.callbacks.CallbackList,
        training_batch: Batch,
    ) -> dict[str, object]:
        if self._data is None or self.is_skipped(epoch):
            return {}
        data = self._repeatable_data
        if self._source and self._reshuffles(self._source):
            data = traits.rewound(data) or data
        with swapping.stateless_draws("test_step"), loader_processes.for_evaluation(data) as given:
            logs = own_fit.evaluate(model, given, self._steps, callbacks)
        if not self._is_traced:
            self._is_traced = True
            is_dataset = isinstance(data, tf.data.Dataset)
            tracing.look_into_test_step(model, data.element_spec if is_dataset else training_batch)
        return {f"val_{name}": value for name, value in logs.items()}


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
