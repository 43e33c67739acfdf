"""Reads a meta graph, and says why it cannot be imported if it cannot."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from tf_ckpt_ext._src import compat, errors
from tf_ckpt_ext._src.data.inspection import graphs
from tf_ckpt_ext._src.storage import diagnosis, files, layout, locate
from tf_ckpt_ext._src.storage.view import DirectoryView

_WEIGHTS = "The weights are still readable: with `tf-ckpt show`, or a Saver of your own variables."


def read(meta_graph_or_file: Any) -> tf.compat.v1.MetaGraphDef:
    if isinstance(meta_graph_or_file, tf.compat.v1.MetaGraphDef):
        return _require_known_ops(meta_graph_or_file, "This meta graph")
    path = _find(files.user_path(meta_graph_or_file))
    try:
        meta_graph = compat.read_meta_graph(path)
    except (OSError, UnicodeDecodeError):
        meta_graph = tf.compat.v1.MetaGraphDef()
    if not meta_graph.HasField("graph_def"):
        cause = diagnosis.other_kind(path) or "is no meta graph, or is truncated"
        error = errors.CorruptCheckpointError(f"{path} {cause}. {_WEIGHTS}")
        raise error._with_tf_types(OSError, phrase="Cannot parse file")
    return _require_known_ops(meta_graph, path)


def _find(path: str) -> str:
    """Returns the meta graph of whatever stands for a checkpoint, or `path` if it is one itself."""
    meta = path
    view = DirectoryView.around(path)
    if not path.endswith(".meta") and _stands_for_checkpoint(path):
        try:
            meta = compat.meta_graph_filename(locate.resolve(path, view))
        except errors.CheckpointNotFoundError as error:
            raise error._with_tf_types(OSError, phrase="File does not exist") from None
    if meta.endswith(".meta"):
        meta = view.source(meta.removesuffix(".meta")) + ".meta"
    if not files.is_file(meta):
        absent = errors.CheckpointNotFoundError(f"There is no meta graph at {meta}.")
        raise absent._with_tf_types(OSError, phrase="File does not exist")
    return meta


def _stands_for_checkpoint(path: str) -> bool:
    """Any other file may be a meta graph with a suffix of the user's."""
    if not files.is_file(path) or files.is_file(compat.meta_graph_filename(path)):
        return True  # A prefix, a directory, or a checkpoint of the V1 format.
    return bool(layout.v2_prefix(path) or locate.as_directory(path))


def _require_known_ops(meta_graph: Any, name: str) -> tf.compat.v1.MetaGraphDef:
    functions = meta_graph.graph_def.library.function
    nodes = graphs.all_nodes(meta_graph.graph_def)
    ops = {node.op for node in nodes} - {function.signature.name for function in functions}
    if lacking := sorted(op for op in ops if compat.op_def(op) is None):
        raise errors.CheckpointError(
            f"{name} uses ops that TensorFlow {tf.__version__} lacks: {', '.join(lacking)}. They "
            f"may come from tf.contrib, or from a library that must be loaded first. {_WEIGHTS}"
        )._with_tf_types(tf.errors.NotFoundError, phrase=f"Op type not registered '{lacking[0]}'")
    return meta_graph
