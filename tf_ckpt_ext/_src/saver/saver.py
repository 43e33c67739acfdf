"""Saver: the drop-in for tf.compat.v1.train.Saver."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import numbers
import os
import time
import weakref
from collections.abc import Iterator, Mapping, Sequence

import tensorflow as tf
from absl import logging

from tf_ckpt_ext._src import collect, compat, errors
from tf_ckpt_ext._src.data.iterators import iterator_checks
from tf_ckpt_ext._src.data.iterators.iterator_saveable import IteratorSaveable
from tf_ckpt_ext._src.objects import layer_state
from tf_ckpt_ext._src.restore import assignment
from tf_ckpt_ext._src.restore import plan as plan_lib
from tf_ckpt_ext._src.restore.pending import PendingValues
from tf_ckpt_ext._src.restore.restoring import note_restored
from tf_ckpt_ext._src.retention import policies
from tf_ckpt_ext._src.runtime import garbage
from tf_ckpt_ext._src.runtime.interrupts import Action
from tf_ckpt_ext._src.save import eager, objects, saving
from tf_ckpt_ext._src.save.saving import Captured, Extras
from tf_ckpt_ext._src.saveables import capture, naming
from tf_ckpt_ext._src.saveables.options import RestoreOptions
from tf_ckpt_ext._src.saver import builder as builder_lib
from tf_ckpt_ext._src.saver import (
    history,
    imports,
    layers,
    match_names,
    meta_graphs,
    session_ops,
    session_state,
    unsaved,
    var_lists,
)
from tf_ckpt_ext._src.saver.session_save import CapturedInSession
from tf_ckpt_ext._src.storage import commit, files, layout, locate, state_file, writing
from tf_ckpt_ext._src.storage.bundle import Bundle
from tf_ckpt_ext._src.storage.view import DirectoryView

_v1 = tf.compat.v1


class Saver(tf.compat.v1.train.Saver):
    """Saves and restores variables by name, as `tf.compat.v1.train.Saver` does.

    It works in a graph and eagerly. A save is on disk when it returns, and survives a kill at any
    moment. A restore is all or nothing.

    >>> weights = tf.Variable([1.0, 2.0])
    >>> saver = tce.Saver({"weights": weights})
    >>> path = saver.save(None, "runs/saver/model", global_step=10)
    >>> _ = weights.assign([0.0, 0.0])
    >>> saver.restore(None, path)
    >>> weights.numpy().tolist()
    [1.0, 2.0]

    Args:
        var_list: A list of variables and saveables, or a dict from names to those, or to whole
            modules and optimizers. In a graph, by default all that is saveable.
        reshape: Whether a stored tensor may have another shape with as many elements.
        sharded: Whether to write one file for each device, or eagerly several for large state.
        max_to_keep: How many of the latest checkpoints to keep. None or 0 keeps all.
        keep_checkpoint_every_n_hours: Also keeps one checkpoint for each such period, for good.
        name: The name scope of the ops.
        restore_sequentially: Whether a graph's restore ops run one after another.
        saver_def: Describes ops that have been built already, as in an imported graph.
        builder: A `SaverBuilder`, or a subclass of TensorFlow's `BaseSaverBuilder`.
        defer_build: Whether the ops are built only when `build` is called.
        allow_empty: Whether having nothing to save is allowed.
        write_version: The file format, `SaverDef.V2` or `SaverDef.V1`.
        pad_step_number: Whether the step in the files' names has eight digits.
        save_relative_paths: Whether the state file has relative paths, so that it can be moved.
        filename: The default value of a graph's file name tensor.
        adopt_existing: Counts the checkpoints that a directory's state file lists towards
            `max_to_keep`, so that the limit holds across restarts.

    Raises:
        ValueError: There is nothing to save, or two things have one name.
    """

    _var_list: var_lists.VarList | None
    _last_checkpoints: history.Dated
    _next_checkpoint_time: float

    def __init__(
        self,
        var_list: var_lists.VarList | None = None,
        reshape: bool = False,
        sharded: bool = False,
        max_to_keep: int | None = 5,
        keep_checkpoint_every_n_hours: float = 10000.0,
        name: str | None = None,
        restore_sequentially: bool = False,
        saver_def: tf.compat.v1.train.SaverDef | None = None,
        builder: compat.BaseSaverBuilder | None = None,
        defer_build: bool = False,
        allow_empty: bool = False,
        write_version: int = _v1.train.SaverDef.V2,
        pad_step_number: bool = False,
        save_relative_paths: bool = True,
        filename: files.Path | None = None,
        *,
        adopt_existing: bool = False,
    ) -> None:
        self._adopt_existing = adopt_existing
        self._adopted: set[str] = set()
        self._sparers = history.Sparers()
        self._iterators: list[IteratorSaveable] = []  # These four are for a graph.
        self._python_states: collect.Saveables = []
        self._record_feeds: dict[str, tf.Tensor] = {}
        self._restore_ops: session_ops.SaverOps | None = None
        self._whole_graph: list[object] | None = None  # Without a var_list, until the first save.
        self._collector = var_lists.Collector()
        self._restored: tuple[weakref.ref[tf.compat.v1.Session], str] | None = None  # Until a save.
        self._is_in_managed_session = False
        super().__init__(
            var_list,
            reshape,
            sharded,
            max_to_keep,
            keep_checkpoint_every_n_hours,
            name,
            restore_sequentially,
            saver_def,
            builder_lib.with_single_evaluation(builder or builder_lib.SaverBuilder(write_version)),
            defer_build,
            allow_empty,
            write_version,
            pad_step_number,
            save_relative_paths,
            filename and os.fsdecode(filename),
        )

    @staticmethod
    def from_proto(
        saver_def: tf.compat.v1.train.SaverDef, import_scope: str | None = None
    ) -> Saver:
        """Makes a Saver for ops that are in the default graph already.

        Args:
            saver_def: Names those ops.
            import_scope: The name scope that they were imported into.

        Returns:
            The Saver.
        """
        return Saver(saver_def=saver_def, name=import_scope)

    def build(self) -> None:
        """Builds the save and restore ops of a Saver that was made with `defer_build`.

        Raises:
            ValueError: There is nothing to save.
            RuntimeError: Eager execution is on, which needs no ops.
        """
        if self._is_built or self.saver_def or tf.executing_eagerly():
            return super().build()
        var_list = self._var_list
        if var_list is None:
            var_list = unsaved.saveables_of(_v1.get_default_graph())
            self._whole_graph = var_list
        self._iterators = []
        self._python_states = []
        saveables = []
        for saveable in var_lists.to_saveables(var_list or []):
            if var_lists.is_python_state(saveable):
                self._python_states.append(saveable)
            else:
                saveables.append(saveable)
            if isinstance(saveable, IteratorSaveable):
                self._iterators.append(saveable)
        fed_keys = [state.name for state in self._python_states]
        for iterator in self._iterators:
            iterator._graph_ops()  # Now: the graph may be finalized later.
            fed_keys.append(iterator._record_key)
        for key in fed_keys:
            self._record_feeds[key] = _v1.placeholder_with_default("", ())
            saveables.append(builder_lib.RecordSaveable(self._record_feeds[key], key))
        self._var_list = saveables
        try:
            super().build()
        finally:
            self._var_list = var_list

    def save(
        self,
        sess: tf.compat.v1.Session | None,
        save_path: files.Path,
        global_step: int | tf.Tensor | tf.Variable | None = None,
        latest_filename: files.Path | None = None,
        meta_graph_suffix: str = "meta",
        write_meta_graph: bool = True,
        write_state: bool = True,
        strip_default_attrs: bool = False,
        save_debug_info: bool = False,
    ) -> str | None:
        """Saves the variables. When this returns, the checkpoint is on disk.

        Args:
            sess: The session. None in eager mode.
            save_path: The directory and the start of the files' names.
            global_step: A number to append to `save_path`.
            latest_filename: The name of the state file. By default "checkpoint".
            meta_graph_suffix: The extension of the meta graph's file.
            write_meta_graph: Whether to write the meta graph, in graph mode.
            write_state: Whether to update the state file and prune old checkpoints.
            strip_default_attrs: Whether the meta graph leaves out attributes at their defaults.
            save_debug_info: Whether to write the graph's debug information beside it.

        Returns:
            The prefix to restore from, or None if the Saver is empty.

        Raises:
            TypeError: In graph mode, `sess` is not a session.
            ValueError: `latest_filename` has a directory, or is the checkpoint's own name.
            RuntimeError: The ops have not been built.
        """
        started = time.time()
        save_path = files.user_path(save_path)
        state_name = os.fsdecode(latest_filename or state_file.DEFAULT_NAME)
        self._require_valid_call(sess, save_path, global_step, state_name)
        prefix = self._numbered(sess, save_path, global_step)
        write = writing.write_values if self._sharded else writing.write_one_file
        extras = Extras(
            plan_update=functools.partial(
                self._plan_update, prefix, state_name if write_state else None, meta_graph_suffix
            ),
            write=functools.partial(self._sparers.beside(prefix).lineage.write_and_check, write),
        )

        if tf.executing_eagerly():
            captured = self._capture_eagerly(extras)
        else:
            self._put_back_iterators(sess, None if global_step is None else prefix)
            self._warn_of_unsaved(sess)
            export = functools.partial(
                self.export_meta_graph,
                strip_default_attrs=strip_default_attrs,
                save_debug_info=save_debug_info,
            )
            captured = CapturedInSession(
                sess,
                None if self._is_empty else self.saver_def,
                self._feeds(sess),
                export if write_meta_graph else None,
                meta_graph_suffix,
            )
            if self._is_empty:
                captured.write(prefix)
        if self._is_empty:
            return None

        with (
            _explaining_lost_parent(save_path),
            iterator_checks.explaining_failed_save(self._iterators),
        ):
            prefix = saving.Save(prefix, captured, extras, compat.SAVER_LABEL, started).run()
        if tf.executing_eagerly():
            self.saver_def.filename_tensor_name = prefix
            self.saver_def.save_tensor_name = prefix
        return prefix

    def _require_valid_call(
        self, sess: object, save_path: str, step: object, state_name: str
    ) -> None:
        objects.refuse_in_function("Saver.save")
        is_in_graph = not tf.executing_eagerly()
        if is_in_graph and not self._is_built:
            raise RuntimeError("`build()` should be called before save if defer_build==True")
        if os.path.dirname(state_name):
            raise ValueError(f"'latest_filename' must not contain path components: {state_name}")
        if step is None and files.split(save_path)[1] == state_name and not self._sharded:
            raise ValueError(f"'latest_filename' collides with 'save_path': both are {save_path}.")
        if is_in_graph and not isinstance(sess, compat.SessionInterface):
            raise TypeError(f"'sess' must be a Session; got {sess!r}.")

    def _numbered(self, sess: tf.compat.v1.Session | None, save_path: str, step: object) -> str:
        if step is None:
            return save_path
        if isinstance(step, numbers.Integral):
            number = int(step)
        else:
            number = _v1.train.global_step(sess, step)
        if self._pad_step_number:
            return f"{save_path}-{number:08d}"
        return f"{save_path}-{number}"

    def _put_back_iterators(self, sess: tf.compat.v1.Session | None, prefix: str | None) -> None:
        """A MonitoredTrainingSession restores, runs `local_init_op`, and saves that step again.

        That op may have initialized an iterator, which TensorFlow's Saver would have refused to
        restore. This save is the first that we hear of it, and comes before any step.
        """
        restored = self._restored
        self._restored = None
        if not (restored and prefix and self._is_in_managed_session and self._iterators):
            return
        session, restored_prefix = restored
        if session() is sess and layout.is_same(restored_prefix, prefix):
            locate.read(prefix, functools.partial(self._ops(sess).restore_iterators, sess))

    def _warn_of_unsaved(self, sess: tf.compat.v1.Session | None) -> None:
        if self._whole_graph is not None and not self._is_empty:
            unsaved.warn_of_unsaved(_graph_of(sess), self._whole_graph)
            self._whole_graph = None
        for iterator in self._iterators:
            if iterator._watch and iterator._watch.take_drop(sess):
                logging.warning(
                    "The initializer of %s ran right after its position was restored, so its data "
                    "has started over. Run it before the restore, and then at each epoch's end.",
                    iterator.name,
                )

    def _feeds(self, sess: tf.compat.v1.Session) -> dict[tf.Tensor, str]:
        """Returns what the save op cannot read for itself: our records, and Python's state."""
        records = capture.pipeline_records(self._iterators, sess)
        records.update({state.name: state.op.serialize() for state in self._python_states})
        return {self._record_feeds[key]: record for key, record in records.items()}

    @garbage.paused()
    def _eager_saveables(self) -> collect.Saveables:
        if not self._var_list and not self._allow_empty:
            raise ValueError("No variables to save")
        saveables = self._collector.saveables(self._var_list or [])
        if not saveables and not self._allow_empty:
            raise ValueError("No variables to save. Is the model built?")
        self._is_empty = not saveables
        return saveables

    def _capture_eagerly(self, extras: Extras) -> Captured:
        extras = dataclasses.replace(extras, records=layers.records_of(self._wholes()))
        saveables = self._eager_saveables()
        self.saver_def = _v1.train.SaverDef(
            max_to_keep=self._max_to_keep or 0,
            sharded=self._sharded,
            keep_checkpoint_every_n_hours=self._keep_checkpoint_every_n_hours,
            version=compat.write_version(self._builder),
        )
        if builder_lib.is_default(self._builder):
            return eager.capture_saveables(saveables, extras)
        return builder_lib.capture_for(self._builder, saveables, extras.records, self._name)

    def _plan_update(
        self, given: str, state_name: str | None, meta_suffix: str, staged: commit.Staged
    ) -> commit.Update:
        """`given` is the prefix in the user's spelling. Without a state file, none is dropped."""
        prefix = files.with_name(given, files.split(staged.prefix)[1])
        update = commit.Update(None)
        pruning = policies.Pruning([], set())
        if state_name:
            staged = dataclasses.replace(staged, view=staged.view.with_state_file(state_name))
            update, pruning = self._plan_list(prefix, staged.view)
        new = policies.Saved(prefix, layout.parse(prefix).step)
        plan = self._sparers.beside(staged.prefix).plan(staged, new, pruning)
        meta_graphs = [compat.meta_graph_filename(old, meta_suffix) for old in plan.to_delete]
        return plan.added_to(update, staged.view, meta_graphs)

    def _plan_list(
        self, prefix: str, view: DirectoryView
    ) -> tuple[commit.Update, policies.Pruning]:
        """Plans `last_checkpoints` and the state file."""
        state_path = files.canonical(view.path(view.state_name))
        known = self._last_checkpoints
        if self._adopt_existing and state_path not in self._adopted:
            known = history.adopted(view, files.split(prefix)[0], known) + known
        others = [pair for pair in known if not layout.is_same(pair[0], prefix)]
        kept, pruning, next_time = history.prune_for_saver(
            [*others, (prefix, time.time())],
            self.saver_def.max_to_keep,
            self.saver_def.keep_checkpoint_every_n_hours,
            self._next_checkpoint_time,
            catch_up=self._adopt_existing,
        )

        # Another writer, or the user, may have deleted some.
        earlier = [path for path, _ in kept[:-1] if layout.exists(path)]
        update = commit.Update(
            state_file.StateFile([*earlier, prefix]),
            state_name=view.state_name,
            relative=self._save_relative_paths,
            on_commit=[functools.partial(self._note_save, state_path, kept, next_time)],
        )
        return update, pruning

    def _note_save(self, state_path: str, kept: history.Dated, next_time: float) -> None:
        self._adopted.add(state_path)
        if self.saver_def.max_to_keep or self._adopt_existing:
            self._last_checkpoints = kept
            self._next_checkpoint_time = next_time

    def recover_last_checkpoints(self, checkpoint_paths: Sequence[files.Path]) -> None:
        """Brings existing checkpoints under `max_to_keep`, with the times of their files.

        Args:
            checkpoint_paths: Their prefixes, oldest first. Those without files are left out.
        """
        # A MonitoredTrainingSession calls this after its restore.
        self._is_in_managed_session = self._restored is not None
        prefixes = list(map(files.user_path, checkpoint_paths))
        dated = []
        if prefixes:
            dated = history.dated(prefixes, DirectoryView.around(prefixes[0]))
        self.set_last_checkpoints_with_time(dated)

    def export_meta_graph(
        self, filename: files.Path | None = None, *args: object, **kwargs: object
    ) -> tf.compat.v1.MetaGraphDef:
        """Describes the default graph and this Saver's ops.

        Args:
            filename: Where to write the meta graph, if anywhere.
            *args: As for `tf.compat.v1.train.Saver.export_meta_graph`.
            **kwargs: Its other arguments, by name.

        Returns:
            The `MetaGraphDef`.
        """
        return super().export_meta_graph(filename and files.user_path(filename), *args, **kwargs)

    def restore(
        self,
        sess: tf.compat.v1.Session | None,
        save_path: files.Path,
        *,
        on_pipeline_change: str = "error",
        memory_limit: int | None = None,
    ) -> None:
        """Restores everything, or raises before anything is assigned.

        Args:
            sess: The session. None in eager mode.
            save_path: A prefix, any file of the checkpoint, a state file or a directory.
            on_pipeline_change: What to do if an iterator's pipeline is not the saved one. "error"
                raises, "restart" starts its data afresh, "restart_epoch" only its current epoch,
                and "ignore" loads its position anyway.
            memory_limit: The most bytes to hold at a time. The files are then read twice: once to
                check them and once to assign. It applies to an eager restore.

        Raises:
            CheckpointNotFoundError: There is no checkpoint at `save_path`.
            CorruptCheckpointError: Its files are damaged.
            MismatchError: It lacks a name, or has another shape or dtype under one.
            PipelineChangedError: A saved position belongs to another input pipeline.
        """
        started = time.time()
        is_eager = tf.executing_eagerly()
        options = RestoreOptions(True, on_pipeline_change, memory_limit, self._reshape)
        saveables = []
        if is_eager and save_path is not None:
            saveables = self._eager_saveables()
        if self._is_empty:
            return
        if save_path is None:
            raise ValueError("Can't load save_path when it is None.")
        if is_eager:
            prepare = functools.partial(self._prepare_eagerly, saveables, options)
        else:
            prepare = functools.partial(self._restore_in_session, sess, options)
        try:
            bundle, assign = locate.read(save_path, prepare)
        except errors.CheckpointNotFoundError as error:
            phrase = f"The passed save_path is not a valid checkpoint: {os.fsdecode(save_path)}"
            raise error._with_tf_types(phrase=phrase) from None
        assign()
        note_restored(bundle)
        self._sparers.after_restore(bundle)
        compat.record_read(compat.SAVER_LABEL, started)

    def _restore_in_session(
        self, sess: tf.compat.v1.Session, options: RestoreOptions, bundle: Bundle
    ) -> tuple[Bundle, Action]:
        """Python's state is checked first and assigned last, so that all is restored or nothing."""
        assign_python_state = session_state.prepare(self._python_states, bundle, options)
        self._ops(sess).run(sess, bundle, options, self._wholes())
        self._restored = weakref.ref(sess), bundle.prefix
        return bundle, assign_python_state

    def _prepare_eagerly(
        self,
        saveables: collect.Saveables,
        options: RestoreOptions,
        bundle: Bundle,
    ) -> tuple[Bundle, Action]:
        wholes = self._wholes()
        values = PendingValues(bundle, options)
        entries = values.entries
        items = [plan_lib.item_for(s, entries, reshape=options.reshape) for s in saveables]
        if builder_lib.reads_its_own_way(self._builder):
            # It may rename or convert, so only what it returns can be checked.
            plan = plan_lib.Plan(items)
            stand_ins = [builder_lib.Evaluated(saveable, evaluate=False) for saveable in saveables]
            with bundle.explaining():
                tensors = self._builder.bulk_restore(
                    tf.constant(bundle.kernel_prefix), stand_ins, -1, self._restore_sequentially
                )
            for request, tensor in zip(plan.requests, tensors, strict=True):
                values.provide(request, tensor)
        else:
            plan = match_names.for_saver(items, bundle, wholes)
        layers.add_to(plan, wholes, bundle)
        plan.layers += layer_state.owners_of(
            saveable.op for saveable in saveables if naming.ATTRIBUTES not in saveable.name
        )
        plan_lib.check(plan, entries, bundle.prefix)
        values.prefetch(plan.requests, [layer.vocabulary_key for layer in plan.layers])
        return bundle, assignment.prepare(plan, values).run

    def _wholes(self) -> layers.Wholes:
        """Returns the modules, optimizers and the like in `var_list`."""
        named = self._var_list if isinstance(self._var_list, Mapping) else {}
        return {name: value for name, value in named.items() if var_lists.is_composite(value)}

    def _ops(self, sess: tf.compat.v1.Session | None) -> session_ops.SaverOps:
        if not self.saver_def:
            raise RuntimeError("`build()` should be called before restore if defer_build==True")
        graph = _graph_of(sess)
        if self._restore_ops is None or self._restore_ops.graph is not graph:
            self._restore_ops = session_ops.SaverOps(graph, self.saver_def, self._iterators)
        return self._restore_ops


def _graph_of(sess: tf.compat.v1.Session | None) -> tf.Graph:
    return getattr(sess, "graph", None) or _v1.get_default_graph()


@contextlib.contextmanager
def _explaining_lost_parent(save_path: str) -> Iterator[None]:
    """Gives TensorFlow's error for a directory that is not there, and cannot be made."""
    try:
        yield
    except (
        tf.errors.FailedPreconditionError,
        tf.errors.NotFoundError,
        tf.errors.AlreadyExistsError,
    ) as error:
        if files.is_directory(files.split(save_path)[0]):
            raise
        raise ValueError(f"Parent directory of {save_path} doesn't exist, can't save.") from error


def import_meta_graph(
    meta_graph_or_file: tf.compat.v1.MetaGraphDef | files.Path,
    clear_devices: bool = False,
    import_scope: str | None = None,
    **kwargs: object,
) -> Saver | None:
    """Imports a meta graph into the default graph, as `tf.compat.v1.train.import_meta_graph` does.

    >>> with tf.Graph().as_default(), tf.compat.v1.Session() as session:
    ...     session.run(tf.Variable(3.0, name="v").initializer)
    ...     path = tce.Saver().save(session, "runs/meta/model")
    >>> with tf.Graph().as_default(), tf.compat.v1.Session() as session:
    ...     tce.import_meta_graph(path).restore(session, path)
    ...     print(session.run(tf.compat.v1.global_variables()[0]))
    3.0

    Args:
        meta_graph_or_file: A `MetaGraphDef`, its file, or any path that stands for its checkpoint.
        clear_devices: Whether to drop the devices that the ops were placed on.
        import_scope: A name scope to import into.
        **kwargs: As for `tf.compat.v1.train.import_meta_graph`.

    Returns:
        A `Saver` for the graph's variables, or None if it has none.

    Raises:
        CheckpointError: The file is missing or damaged, uses ops that this TensorFlow lacks, or
            has variables whose names the graph has already.
        RuntimeError: Eager execution is on.
    """
    if tf.executing_eagerly():  # It raises.
        _v1.train.import_meta_graph(meta_graph_or_file)
    meta_graph = meta_graphs.read(meta_graph_or_file)
    saver_def = imports.import_into_default_graph(meta_graph, clear_devices, import_scope, kwargs)
    return saver_def and Saver(saver_def=saver_def)
