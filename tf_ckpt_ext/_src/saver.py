"""Saver: the drop-in for tf.compat.v1.train.Saver."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from tf_ckpt_ext import errors
from tf_ckpt_ext._src import builder as builder_lib
from tf_ckpt_ext._src import collect, compat, garbage
from tf_ckpt_ext._src import saver_retention as retention
from tf_ckpt_ext._src.data import iterator_ops
from tf_ckpt_ext._src.data.iterator_saveable import IteratorSaveable
from tf_ckpt_ext._src.restore import eager as eager_restore
from tf_ckpt_ext._src.restore.ops import GraphRestore
from tf_ckpt_ext._src.state import assignment, capture, checks
from tf_ckpt_ext._src.storage import (
    cluster,
    commit,
    files,
    layout,
    locate,
    meta_graphs,
    state_file,
    writing,
)

_v1 = tf.compat.v1


class Saver(tf.compat.v1.train.Saver):
    """Saves and restores variables by name, as stock's Saver does, in a graph or eagerly.

    A save is on disk when it returns and survives a kill. A restore is all or nothing. The
    arguments are stock's, but `save_relative_paths` is on by default, and:

    Args:
        adopt_existing: Counts the checkpoints that a directory's state file lists towards
            `max_to_keep`, so that the limit holds across restarts.
    """

    _var_list: Any
    _last_checkpoints: retention.Dated
    _next_checkpoint_time: float

    def __init__(
        self,
        var_list: Any = None,
        reshape: bool = False,
        sharded: bool = False,
        max_to_keep: int | None = 5,
        keep_checkpoint_every_n_hours: float = 10000.0,
        name: str | None = None,
        restore_sequentially: bool = False,
        saver_def: Any = None,
        builder: Any = None,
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
        self._iterators: list[IteratorSaveable] = []  # These three are for a graph.
        self._note_feeds: dict[str, tf.Tensor] = {}
        self._graph_restore: GraphRestore | None = None
        self._collector = collect.Collector()
        self._write_captured: Callable[[str], object] | None = None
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
    def from_proto(saver_def: Any, import_scope: str | None = None) -> Saver:
        return Saver(saver_def=saver_def, name=import_scope)

    def build(self) -> None:
        if self._is_built or self.saver_def or tf.executing_eagerly():
            return super().build()
        var_list = self._var_list
        if var_list is None:
            collections = _v1.GraphKeys.GLOBAL_VARIABLES, _v1.GraphKeys.SAVEABLE_OBJECTS
            var_list = [item for key in collections for item in _v1.get_collection(key)]
        saveables = collect.of_var_list(var_list) if var_list else []
        self._iterators = [s for s in saveables if isinstance(s, IteratorSaveable)]
        for iterator in self._iterators:
            iterator._graph_ops()  # Now: the graph may be finalized later.
            feed = self._note_feeds[iterator._note_key] = _v1.placeholder_with_default("", ())
            saveables.append(builder_lib.Note(feed, iterator._note_key))
        self._var_list = saveables
        try:
            super().build()
        finally:
            self._var_list = var_list

    def save(
        self,
        sess: Any,
        save_path: files.Path,
        global_step: Any = None,
        latest_filename: files.Path | None = None,
        meta_graph_suffix: str = "meta",
        write_meta_graph: bool = True,
        write_state: bool = True,
        strip_default_attrs: bool = False,
        save_debug_info: bool = False,
    ) -> str | None:
        """Saves as stock does. When this returns, the checkpoint is on disk."""
        save_path = os.fsdecode(save_path)
        state_name = os.fsdecode(latest_filename or state_file.DEFAULT_NAME)
        if tf.executing_eagerly():
            self._capture()
        elif self._iterators and isinstance(sess, compat.SessionInterface):
            notes = capture.pipeline_notes(self._iterators, sess)
            sess = _Feeding(sess, {self._note_feeds[key]: note for key, note in notes.items()})
        # Stock's save names the files and writes the meta graph. It is sent to a staging folder.
        stock_save = functools.partial(
            super().save,
            sess,
            global_step=global_step,
            latest_filename=state_name,
            meta_graph_suffix=meta_graph_suffix,
            write_meta_graph=write_meta_graph,
            write_state=False,
            strip_default_attrs=strip_default_attrs,
            save_debug_info=save_debug_info,
        )
        if self._is_empty:
            return (
                stock_save(save_path) if write_meta_graph and not tf.executing_eagerly() else None
            )
        update = functools.partial(self._retain, state_name, meta_graph_suffix)
        work = functools.partial(
            commit.commit, save_path, stock_save, update if write_state else None
        )
        try:
            with iterator_ops.pointing_to_replay("an iterator of this Saver"):
                prefix = cluster.by_chief(f"saver/{files.split(save_path)[1]}", work)()[0]
        except (
            tf.errors.FailedPreconditionError,
            tf.errors.NotFoundError,
            tf.errors.AlreadyExistsError,
        ) as error:
            if files.is_directory(files.split(save_path)[0]):
                raise
            raise ValueError(
                f"Parent directory of {save_path} doesn't exist, can't save."
            ) from error
        finally:
            self._write_captured = None
        if tf.executing_eagerly() and self.saver_def:
            self.saver_def.filename_tensor_name = self.saver_def.save_tensor_name = prefix
        return prefix

    @garbage.paused()
    def _eager_saveables(self) -> list[Any]:
        if not self._var_list and not self._allow_empty:
            raise ValueError("No variables to save")
        saveables = self._collector.saveables(self._var_list or [])
        if not saveables and not self._allow_empty:
            raise ValueError("No variables to save. Is the model built?")
        self._is_empty = not saveables
        return saveables

    @garbage.paused()
    def _capture(self) -> None:
        saveables = self._eager_saveables()
        if builder_lib.is_default(self._builder):
            values = capture.capture(saveables)
            shards, device = (
                (writing.shards_of(values), None) if self._sharded else ([values], "CPU:0")
            )
            self._write_captured = functools.partial(writing.write, shards=shards, io_device=device)
            return
        notes = capture.strings(capture.pipeline_notes(saveables))
        frozen = [builder_lib.Evaluated(saveable) for saveable in saveables]
        frozen += [builder_lib.Note(note.tensor, note.key) for note in notes]
        self._write_captured = lambda prefix: self._builder._build_internal(
            frozen, name=self._name, filename=prefix, build_restore=False
        )

    def _build_eager(self, checkpoint_path: str, build_save: bool, build_restore: bool) -> None:
        """Stock's save calls this to write, and then looks for the path in `saver_def`."""
        assert self._write_captured
        self._write_captured(checkpoint_path)
        self.saver_def = _v1.train.SaverDef(
            save_tensor_name=checkpoint_path,
            max_to_keep=self._max_to_keep or 0,
            sharded=self._sharded,
            keep_checkpoint_every_n_hours=self._keep_checkpoint_every_n_hours,
            version=compat.write_version(self._builder),
        )

    def _retain(self, state_name: str, meta_suffix: str, prefix: str) -> commit.Update:
        directory, adopts = files.split(prefix)[0], self._adopt_existing
        state_path = files.canonical(files.join(directory, state_name))
        known = self._last_checkpoints
        if adopts and state_path not in self._adopted:
            known = retention.adopt(known, directory, state_name)
        kept, old, next_time = retention.add(
            known, prefix, self.saver_def, self._next_checkpoint_time, catch_up=adopts
        )
        doomed = [path for p in old for path in layout.paths(p)]
        doomed += [compat.meta_graph_filename(p, meta_suffix) for p in old]

        def remember() -> None:
            self._adopted.add(state_path)
            if self.saver_def.max_to_keep or adopts:
                self._last_checkpoints, self._next_checkpoint_time = kept, next_time

        # Another writer, or the user, may have deleted some.
        state = state_file.State([*(p for p, _ in kept[:-1] if layout.exists(p)), prefix])
        return commit.Update(state, doomed, state_name, self._save_relative_paths, remember)

    def recover_last_checkpoints(self, checkpoint_paths: list[files.Path]) -> None:
        self.set_last_checkpoints_with_time(
            retention.dated(list(map(os.fsdecode, checkpoint_paths)))
        )

    def export_meta_graph(
        self, filename: files.Path | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        return super().export_meta_graph(filename and os.fsdecode(filename), *args, **kwargs)

    def restore(
        self, sess: Any, save_path: files.Path, *, on_pipeline_change: str = "error"
    ) -> None:
        """Restores everything, or raises before anything is assigned.

        Args:
            sess: The session. None in eager mode.
            save_path: A prefix, any file of the checkpoint, a state file or a directory.
            on_pipeline_change: If an iterator's pipeline is not the saved one: "error" raises,
                "restart" starts its data afresh, and "ignore" loads its position anyway.
        """
        checks.validate_policy(on_pipeline_change)
        eager = tf.executing_eagerly()
        saveables = self._eager_saveables() if eager and save_path is not None else []
        if self._is_empty:
            return
        if save_path is None:
            raise ValueError("Can't load save_path when it is None.")
        named = self._var_list.items() if isinstance(self._var_list, Mapping) else ()
        wholes = [name for name, value in named if collect.is_composite(value)]
        try:
            if eager:
                prepare = functools.partial(
                    eager_restore.prepare,
                    saveables=saveables,
                    reshape=self._reshape,
                    on_pipeline_change=on_pipeline_change,
                    wholes=wholes,
                    custom_read=self._custom_read(saveables),
                )
                assignment.run(locate.read(save_path, prepare))
            else:
                locate.read(
                    save_path,
                    lambda b: self._restorer(sess).run(sess, b, on_pipeline_change, wholes),
                )
        except errors.CheckpointNotFoundError as error:
            phrase = f"The passed save_path is not a valid checkpoint: {os.fsdecode(save_path)}"
            raise error._with_tf_types(phrase=phrase) from None

    def _custom_read(self, saveables: list[Any]) -> Any:
        if not builder_lib.reads_its_own_way(self._builder):
            return None
        stand_ins = [builder_lib.Evaluated(saveable, evaluate=False) for saveable in saveables]
        return lambda prefix: self._builder.bulk_restore(
            prefix, stand_ins, -1, self._restore_sequentially
        )

    def _restorer(self, sess: Any) -> GraphRestore:
        if not self.saver_def:
            raise RuntimeError("`build()` should be called before restore if defer_build==True")
        graph = getattr(sess, "graph", None) or _v1.get_default_graph()
        if self._graph_restore is None or self._graph_restore.graph is not graph:
            self._graph_restore = GraphRestore(graph, self.saver_def, self._iterators)
        return self._graph_restore


class _Feeding(compat.SessionInterface):
    """A session that adds some feeds to every run."""

    def __init__(self, session: Any, feeds: dict[tf.Tensor, str]) -> None:
        self._session, self._feeds = session, feeds

    @property
    def graph(self) -> tf.Graph:
        return self._session.graph

    def run(self, fetches: Any, feed_dict: Any = None) -> Any:
        return self._session.run(fetches, {**self._feeds, **(feed_dict or {})})


def import_meta_graph(
    meta_graph_or_file: Any,
    clear_devices: bool = False,
    import_scope: str | None = None,
    **kwargs: Any,
) -> Saver | None:
    """Imports a meta graph as stock does, and returns our Saver for it.

    Takes a MetaGraphDef, its file, or any path that stands for its checkpoint.
    """
    if tf.executing_eagerly():  # For stock's refusal.
        _v1.train.import_meta_graph(meta_graph_or_file)
    meta_graph = meta_graphs.read(meta_graph_or_file)
    stock = _v1.train.import_meta_graph(meta_graph, clear_devices, import_scope, **kwargs)
    return stock and Saver(saver_def=stock.saver_def)
