"""A dataset that knows its epoch and position, and goes into a checkpoint."""

from __future__ import annotations

import functools
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from absl import logging

from tf_ckpt_ext import errors
from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.data import description, traits
from tf_ckpt_ext._src.data.cursor import END, Anchor, Cursor, Place
from tf_ckpt_ext._src.state import saveables
from tf_ckpt_ext._src.state.options import RestoreOptions
from tf_ckpt_ext._src.storage import cluster, metadata

_MODES = ("auto", "state", "replay")
_FIELDS = ("_PLACE", "_ANCHOR")


class ResumableDataset(compat.Trackable):
    """Stands in for a dataset in an eager loop, and resumes it exactly.

        for epoch in range(data.epoch, epochs):
            for batch in data:
                ...

    Each `for` gives one epoch, or the rest of one that was restored or left by `break`.

    Args:
        dataset: A `tf.data.Dataset`, or a distributed dataset.
        mode: "state" saves the iterator's state, buffers included. "replay" saves a few numbers,
            and reads forward to them on restore. "auto" takes "state" wherever TensorFlow can
            serialize the pipeline.
    """

    def __init__(self, dataset: Any, *, mode: str = "auto") -> None:
        if mode not in _MODES:
            raise ValueError(f"mode must be one of {_MODES}, not {mode!r}.")
        _require_eager()
        self._description: description.Description
        if isinstance(dataset, compat.DistributedDataset):
            self._traits, self._description = _inspect_distributed(dataset)
        elif isinstance(dataset, tf.data.Dataset):
            self._traits = traits.of(dataset)
            self._description = _describe(self._traits, dataset)
            dataset = _without_warm_start(dataset)
        else:
            raise TypeError(f"ResumableDataset takes a dataset, not {type(dataset).__name__}.")
        if mode == "state" and not self._traits.serializable:
            raise errors.CheckpointError(
                "TensorFlow cannot serialize this pipeline: it has Python code, stateful ops, a "
                'file cache or a copy to a device, or is distributed. Use mode="auto" or "replay".'
            )._with_tf_types(ValueError, tf.errors.FailedPreconditionError)
        traits.warn_if_inexact(self._traits, "This ResumableDataset")
        if "stages" not in self._description:
            logging.warning(
                "This ResumableDataset's pipeline has no graph (in-memory data over 2 GB has "
                "none), so a restore replays it from epoch 0 and checks only its last elements."
            )
        anchored = mode != "replay" and self._traits.serializable
        self._cursor = Cursor(dataset, self._traits, anchored=anchored)
        self._is_distributed = "workers" in self._description
        self._return_to: tuple[Place, Anchor | None, list[Any]] | None = None

    @property
    def epoch(self) -> int:
        """The epoch that the next element belongs to, from 0."""
        return self._place.epoch

    @property
    def position(self) -> int:
        """How many elements of this epoch have been given out."""
        return self._place.position

    @property
    def _place(self) -> Place:
        return self._return_to[0] if self._return_to else self._cursor.place

    def __iter__(self) -> Iterator[Any]:
        _require_eager()
        return self._epoch()

    def _epoch(self) -> Iterator[Any]:
        while (element := self._settled().next()) is not END:
            yield element

    def _settled(self) -> Cursor:
        """The cursor, once it is back from a restore that failed."""
        if self._return_to:
            self._cursor.seek(*self._return_to)
            self._return_to = None
        return self._cursor

    def _save(self) -> list[tf.Tensor]:
        _require_eager()
        cursor = self._settled()
        anchor = cursor.anchor()
        record = metadata.encode(
            place=cursor.place,
            anchor=anchor and anchor.place,
            digests=cursor.digests(),
            initial=cursor.initial,
            pipeline=self._description,
        )
        return [tf.constant(record), anchor.state if anchor else tf.constant("")]

    def _prepare(
        self, tensors: Sequence[tf.Tensor], options: RestoreOptions, name: str
    ) -> saveables.Action:
        on_change = options.on_pipeline_change
        saved = metadata.decode(tensors[0].numpy(), name)
        pipeline = saved["pipeline"]
        if self._is_distributed and not cluster.is_chief():  # The file has the chief's shard.
            pipeline = {key: pipeline[key] for key in pipeline.keys() - {"stages", "cycles"}}
            saved["digests"], saved["initial"] = [], self._cursor.initial
        if not description.check(pipeline, self._description, options, name):
            return self._restart
        usable = saved["anchor"] and self._traits.serializable
        anchor = Anchor(Place(*saved["anchor"]), tensors[1]) if usable else None

        def resume() -> None:
            put_back = self._undo()
            try:
                change = self._go_to(saved, anchor, on_change)
            except BaseException:
                put_back()
                raise
            if change and on_change == "restart":
                logging.warning("%s starts afresh: %s", name, change)
                self._restart()
            elif change and on_change == "error":
                put_back()
                raise description.changed(name, [change, *self._traits.inexact], can_ignore=True)

        return resume

    def _go_to(self, saved: dict[str, Any], anchor: Anchor | None, on_change: str) -> str | None:
        """Moves the cursor, and says so if the data on the way was not as it had been."""
        cursor, target = self._cursor, Place(*saved["place"])
        before = _python_randomness()
        self._return_to = None
        try:
            cursor.seek(target, anchor, saved["initial"])
        except (
            tf.errors.NotFoundError,
            tf.errors.InvalidArgumentError,
            tf.errors.InternalError,
        ) as error:
            if anchor is None:
                raise
            # Tuning, such as num_parallel_calls, changes the state's layout and not the stream.
            logging.warning(
                "Replaying the data, as its saved state does not fit: %s", error.message
            )
            cursor.seek(target, None, saved["initial"])
        if _python_randomness() != before:
            logging.warning(
                "This ResumableDataset's pipeline draws from Python's or NumPy's global generator, "
                "so it resumes exactly only if nothing else draws from or restores that. Give the "
                "pipeline a generator of its own."
            )
        if cursor.place != target:
            return f"epoch {target.epoch} had {target.position:,} elements or more, has fewer"
        if any(
            a != b for a, b in zip(saved["digests"][::-1], cursor.digests()[::-1], strict=False)
        ):
            return (
                f"the replayed elements before position {target.position:,} of epoch "
                f"{target.epoch} differ from the digest of those that were read"
            )
        return None

    def _restart(self) -> None:
        self._return_to = None
        self._cursor.seek(Place(), None, self._cursor.initial)

    def _undo(self) -> saveables.Action:
        cursor = self._cursor
        origin = self._return_to or (cursor.place, cursor.last_anchor, cursor.initial)
        return functools.partial(setattr, self, "_return_to", origin)

    # With these, stock tf.train.Checkpoint and Saver take a ResumableDataset too.

    def _serialize_to_tensors(self) -> dict[str, Any]:
        return {spec.name: spec for spec in ResumableSaveable(self, "").specs}

    def _restore_from_tensors(self, restored_tensors: Mapping[str, tf.Tensor]) -> None:
        tensors = [restored_tensors[field] for field in _FIELDS]
        self._prepare(tensors, RestoreOptions(), "a ResumableDataset")()


class ResumableSaveable(saveables.DataPosition):
    def __init__(self, data: ResumableDataset, name: str) -> None:
        _require_eager()
        saved = functools.cache(data._save)  # Both specs come from one moment.
        here = tf.constant("").device  # Else stock would trace, as for several tasks.
        specs = [
            saveables.SaveSpec(lambda n=n: saved()[n], "", name + field, tf.string, here)
            for n, field in enumerate(_FIELDS)
        ]
        super().__init__(data, specs, name)

    def _reads(self) -> Sequence[tf.Variable]:
        return [*self.op._traits.read_variables, *self.op._traits.random_variables]

    def _prepare(
        self, tensors: Sequence[tf.Tensor], records: saveables.Records, options: RestoreOptions
    ) -> saveables.Action:
        return self.op._prepare(tensors, options, self.name.removesuffix("/.ATTRIBUTES/"))

    def _undo(self) -> saveables.Action:
        return self.op._undo()


def _require_eager() -> None:
    if not tf.executing_eagerly():
        raise RuntimeError(
            "ResumableDataset counts in Python, so it cannot be made, looped over or saved in a "
            "graph or a tf.function. Keep the loop outside, or save an iterator."
        )


def _describe(found: traits.Traits, dataset: tf.data.Dataset) -> description.Description:
    return {**found.description, "element_type": description.element_type(dataset.element_spec)}


def _inspect_distributed(dataset: Any) -> tuple[traits.Traits, description.Description]:
    local = compat.local_dataset(dataset)
    if local is None:
        raise ValueError("ResumableDataset cannot count a dataset that a ClusterCoordinator reads.")
    found = traits.of(local)
    found.serializable = False
    return found, {**_describe(found, local), "workers": cluster.workers()}


def _without_warm_start(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """So that an iterator reads nothing before it is asked to."""
    if traits.copies_to_device(dataset):  # That has to stay the last stage.
        return dataset
    options = tf.data.Options()
    options.experimental_warm_start = False
    return dataset.with_options(options)


def _python_randomness() -> Any:
    return random.getstate(), repr(np.random.get_state(legacy=False))
