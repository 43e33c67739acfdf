"""The evaluation at the end of an epoch."""

from __future__ import annotations

from collections.abc import Container, Iterator
from typing import Any

import tensorflow as tf
from absl import logging

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.data import traits
from tf_ckpt_ext._src.fit import py_dataset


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
        self._steps, self._frequency = steps, frequency
        self._traits = traits.Traits()
        self._data: Any = None
        if data is None:
            return
        x, y, weights = tf.keras.utils.unpack_x_y_sample_weight(data)
        if compat.are_arrays((x, y, weights)):  # Converted once, and not for each evaluation.
            x = compat.ArrayAdapter(x, y, weights, batch_size, steps).get_tf_dataset()
        elif isinstance(x, tf.data.Dataset):
            self._traits = traits.of(x)
        self._data = x
        if reason := self._why_inexact():
            logging.warning(
                "validation_data %s, so after a resume the validation metrics can differ. Pass "
                "arrays, or a dataset that gives the same batches each time.",
                reason,
            )

    def _why_inexact(self) -> str | None:
        data, found = self._data, self._traits
        if isinstance(data, Iterator):
            return "is a generator, which a new process starts over"
        if py_dataset.is_py_dataset(data):
            return "changes between epochs" if py_dataset.has_hooks(data) else None
        if found.inexact or found.random_variables:
            return "is random"
        return "is reshuffled" if found.reshuffles and found.read_variables else None

    def is_skipped(self, epoch: int) -> bool:
        """Whether there is data, and `validation_freq` leaves this epoch out."""
        frequency = self._frequency
        is_due = (
            (epoch + 1) % frequency == 0 if isinstance(frequency, int) else epoch + 1 in frequency
        )
        return self._data is not None and not is_due

    def run(
        self, model: tf.keras.Model, epoch: int, callbacks: tf.keras.callbacks.CallbackList
    ) -> dict[str, object]:
        if self._data is None or self.is_skipped(epoch):
            return {}
        data = self._data
        if self._traits.reshuffles and not self._why_inexact():
            # One order each time: the order of a sum shows in its last digits.
            first_order = traits.rewound(data, self._traits)
            data = data if first_order is None else first_order
        logs = model.evaluate(data, steps=self._steps, callbacks=callbacks, return_dict=True)
        return {f"val_{name}": value for name, value in logs.items()}
