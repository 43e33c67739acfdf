"""Checkpoint: the drop-in for tf.train.Checkpoint."""

from __future__ import annotations

import os
from typing import Any

import tensorflow as tf

from tf_ckpt_ext import errors
from tf_ckpt_ext._src import compat, stock_ops
from tf_ckpt_ext._src import save as saving
from tf_ckpt_ext._src.restore import objects as restoring
from tf_ckpt_ext._src.state import checks, children
from tf_ckpt_ext._src.storage import commit, files, locate, state_file


class Checkpoint(tf.train.Checkpoint):
    """Saves and restores objects, as stock's Checkpoint does, and leaves none of their state out.

    A save is on disk when it returns and survives a kill. A restore reads and checks everything
    before it assigns anything.
    """

    def __init__(self, root: Any = None, **objects: Any) -> None:
        for name, obj in objects.items():
            if isinstance(obj, compat.DistributedIterator):
                refusal = children.node_for(obj).refusal
                raise errors.CheckpointError(f"{name} {refusal}.")._with_tf_types(ValueError)
        # Stock refuses Keras's metrics and seed generators. As attributes, we find them.
        holders = {k: v for k, v in objects.items() if isinstance(v, children.HOLDERS) and not root}
        super().__init__(root, **{k: v for k, v in objects.items() if k not in holders})
        self.__dict__.update(holders)

    def save(self, file_prefix: files.Path, options: Any = None) -> str:
        """Saves under the next number, and records that in the state file."""
        if tf.inside_function():
            return super().save(file_prefix)  # For stock's refusal.
        self.sync()
        prefix = f"{os.fsdecode(file_prefix)}-{saving.count_save(self)}"
        return saving.save(self, prefix, options, update=_only_latest)

    def _write(self, file_prefix: Any, options: Any = None) -> Any:
        """What `write` and stock's CheckpointManager call."""
        if tf.inside_function():
            saving.walk(self)
            return stock_ops.write(self, file_prefix, options, {})
        if tf.is_tensor(file_prefix):
            eager = tf.executing_eagerly()
            file_prefix = (
                file_prefix.numpy() if eager else saving.session_or_raise().run(file_prefix)
            )
        return saving.save(self, os.fsdecode(file_prefix), options)

    def sync(self) -> None:
        """Waits for a background save, and raises its error if it failed."""
        saving.sync(self)

    def read(
        self,
        save_path: files.Path | None,
        options: Any = None,
        *,
        strict: bool = False,
        on_pipeline_change: str = "error",
    ) -> Any:
        """As `restore`, for what `write` wrote: it leaves `save_counter` alone."""
        checks.validate_policy(on_pipeline_change)
        if save_path is None:
            return stock_ops.restore(self, None, options)
        if tf.is_tensor(save_path):
            save_path = tf.get_static_value(save_path)
        # In a tf.function, stock too restores at once, while tracing.
        with tf.init_scope():
            try:
                return locate.read(
                    save_path,
                    lambda bundle: restoring.prepare(
                        self, bundle, options, strict, on_pipeline_change
                    ),
                )()
            except errors.CheckpointNotFoundError as error:
                phrase = (
                    "Error when restoring from checkpoint or SavedModel: "
                    "Failed to find any matching files"
                )
                raise error._with_tf_types(phrase=phrase) from None

    def restore(
        self,
        save_path: files.Path | None,
        options: Any = None,
        *,
        strict: bool = False,
        on_pipeline_change: str = "error",
    ) -> Any:
        """Restores the objects that exist, and holds the other values until theirs do.

        Args:
            save_path: A prefix, any file of the checkpoint, a state file, a directory or a
                SavedModel. With None, as in stock, nothing is restored.
            options: A `tf.train.CheckpointOptions`.
            strict: Raises MismatchError if anything but a random seed gets no value; for a layer
                that is built later, when it is built.
            on_pipeline_change: If a pipeline is not the saved one: "error" raises, "restart"
                starts its data afresh, and "ignore" loads its position anyway.

        Returns:
            Stock's status object.
        """
        status = self.read(save_path, options, strict=strict, on_pipeline_change=on_pipeline_change)
        return restoring.finish_restore(self, status)


def _only_latest(prefix: str) -> commit.Update:
    return commit.Update(state_file.State([prefix]))
