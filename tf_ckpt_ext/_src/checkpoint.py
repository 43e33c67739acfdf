"""Checkpoint: the drop-in for tf.train.Checkpoint."""

from __future__ import annotations

import contextvars
import dataclasses
import functools

import tensorflow as tf

from tf_ckpt_ext._src import compat, errors, stock_ops
from tf_ckpt_ext._src.objects import children
from tf_ckpt_ext._src.restore import restoring
from tf_ckpt_ext._src.save import objects as save
from tf_ckpt_ext._src.save.saving import Extras
from tf_ckpt_ext._src.saveables.options import RestoreOptions
from tf_ckpt_ext._src.storage import commit, files, locate, state_file
from tf_ckpt_ext._src.values import generators

# Takes the arguments of `restore` past a subclass whose `read` has only TensorFlow's.
_in_restore: contextvars.ContextVar[tuple[Checkpoint | None, RestoreOptions]]
_in_restore = contextvars.ContextVar("in_restore")
_NOT_FOUND_PHRASE = (
    "Error when restoring from checkpoint or SavedModel: Failed to find any matching files"
)


class Checkpoint(tf.train.Checkpoint):
    """Saves and restores objects as `tf.train.Checkpoint` does, and leaves none of their state out.

    A save is on disk when it returns, and survives a kill at any moment. A restore reads and checks
    everything before it assigns anything.

    >>> checkpoint = tce.Checkpoint(step=tf.Variable(7))
    >>> path = checkpoint.save("runs/checkpoint/ckpt")
    >>> _ = checkpoint.step.assign(0)
    >>> _ = checkpoint.restore(path, strict=True)
    >>> int(checkpoint.step)
    7

    Args:
        root: An object whose attributes are saved at the top level, or None.
        **objects: The objects to save, by name: variables, modules, Keras layers, optimizers and
            metrics, iterators, a `ResumableDataset`, a `State`, NumPy's and Python's random
            generators, and lists and dicts of those.

    Raises:
        ValueError: An object is of a kind that cannot be saved.
    """

    def __init__(self, root: object = None, **objects: object) -> None:
        for name, obj in objects.items():
            if isinstance(obj, compat.DistributedIterator):
                refusal = children.node_for(obj).refusal  # type: ignore[union-attr]
                raise errors.CheckpointError(f"{name} {refusal}.")._with_tf_types(ValueError)
        # The base class refuses Keras's metrics and the like. As attributes, we find them.
        kinds = (*children.HOLDERS, *generators.KINDS)
        holders = {k: v for k, v in objects.items() if isinstance(v, kinds) and not root}
        super().__init__(root, **{k: v for k, v in objects.items() if k not in holders})
        self.__dict__.update(holders)

    def save(
        self, file_prefix: files.Path, options: tf.train.CheckpointOptions | None = None
    ) -> str:
        """Saves under the next number, and records that in the directory's state file.

        Args:
            file_prefix: The directory and the start of the files' names.
            options: Among other things, whether to write in the background.

        Returns:
            The prefix to restore from: `file_prefix`, a dash and `save_counter`.

        Raises:
            CheckpointError: An object cannot be saved. The message gives its path.
        """
        if tf.inside_function():
            return super().save(file_prefix)  # It raises.
        self.sync()
        prefix = f"{files.user_path(file_prefix)}-{save.count_save(self)}"
        return save.save(self, prefix, options, Extras(plan_update=_only_latest))

    def _write(
        self, file_prefix: files.Path | tf.Tensor, options: tf.train.CheckpointOptions | None = None
    ) -> str | tf.Tensor:
        """What `write` and `tf.train.CheckpointManager` call."""
        if tf.inside_function():
            for carrier in save.collect_nodes(self)[1]:
                carrier.warn_of_dropped(is_carrying=False)
            return stock_ops.write(self, file_prefix, options, {})
        if tf.is_tensor(file_prefix):
            file_prefix = save.evaluate(file_prefix)
        return save.save(self, files.user_path(file_prefix), options, Extras())

    def sync(self) -> None:
        """Waits for a background save.

        Raises:
            Exception: Whatever made that save fail. It is raised once.
        """
        save.sync(self)

    def read(
        self,
        save_path: files.Path | None,
        options: tf.train.CheckpointOptions | None = None,
        *,
        strict: bool = False,
        on_pipeline_change: str = "error",
        memory_limit: int | None = None,
    ) -> compat.LoadStatus:
        """Restores what `write` wrote. Unlike `restore`, it makes no `save_counter`.

        Args:
            save_path: As for `restore`.
            options: As for `restore`.
            strict: As for `restore`.
            on_pipeline_change: As for `restore`.
            memory_limit: As for `restore`.

        Returns:
            The status object of `tf.train.Checkpoint.restore`.

        Raises:
            CheckpointError: As for `restore`.
        """
        asked = RestoreOptions(strict, on_pipeline_change, memory_limit)
        has_defaults = (strict, on_pipeline_change, memory_limit) == (False, "error", None)
        caller, callers_options = _in_restore.get((None, asked))
        if caller is self and has_defaults:
            asked = callers_options
        asked = dataclasses.replace(asked, tensorflow=options or asked.tensorflow)

        if save_path is None:
            if not asked.strict:
                return stock_ops.restore(self, None, options)
            raise errors.CheckpointNotFoundError(
                "There is nothing to restore: save_path is None, as it is for a directory without "
                "checkpoints. If a fresh start is meant, restore only if there is a path."
            )._with_tf_types(ValueError)
        if tf.is_tensor(save_path):
            save_path = tf.get_static_value(save_path)

        # In a tf.function, the base class too restores at once, while tracing.
        with tf.init_scope():
            try:
                prepared = locate.read(save_path, functools.partial(restoring.prepare, self, asked))
            except errors.CheckpointNotFoundError as error:
                raise error._with_tf_types(phrase=_NOT_FOUND_PHRASE) from None
            return prepared.assign()

    def restore(
        self,
        save_path: files.Path | None,
        options: tf.train.CheckpointOptions | None = None,
        *,
        strict: bool = False,
        on_pipeline_change: str = "error",
        memory_limit: int | None = None,
    ) -> compat.LoadStatus:
        """Restores the objects that exist, and holds the other values until theirs do.

        Args:
            save_path: A prefix, any file of the checkpoint, a state file, a directory or a
                SavedModel. With None nothing is restored, which is an error if `strict`.
            options: The options of `tf.train.Checkpoint.restore`.
            strict: Whether it is an error if anything but a random seed gets no value. A value
                that provably belongs to something else always is. What is built later is checked
                then.
            on_pipeline_change: What to do if an input pipeline is not the saved one. "error"
                raises, "restart" starts its data afresh, "restart_epoch" only its current epoch,
                and "ignore" loads its position anyway.
            memory_limit: The most bytes to hold at a time. The files are then read twice: once to
                check them and once to assign. It applies to an eager restore.

        Returns:
            The status object of `tf.train.Checkpoint.restore`.

        Raises:
            CheckpointNotFoundError: There is no checkpoint at `save_path`.
            CorruptCheckpointError: Its files are damaged.
            MismatchError: It does not fit the objects.
            PipelineChangedError: A saved position belongs to another input pipeline.
        """
        token = _in_restore.set((self, RestoreOptions(strict, on_pipeline_change, memory_limit)))
        try:
            status = self.read(save_path, options=options)
        finally:
            _in_restore.reset(token)
        restoring.make_save_counter(self, status)
        return status


def _only_latest(staged: commit.Staged) -> commit.Update:
    return commit.Update(state_file.StateFile([staged.prefix]))
