"""A Saver's save in a session, where one op captures and writes."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping

import tensorflow as tf

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.save.saving import Captured


@dataclasses.dataclass
class CapturedInSession(Captured):
    session: tf.compat.v1.Session
    saver_def: tf.compat.v1.train.SaverDef | None  # None if the Saver is empty.
    feeds: Mapping[tf.Tensor, str]  # Our records, and Python's state.
    export_meta_graph: Callable[[str], object] | None  # Takes the file's name.
    meta_graph_suffix: str

    def write(self, prefix: str) -> str | None:
        written = None
        if self.saver_def:
            feeds = {**self.feeds, self.saver_def.filename_tensor_name: prefix}
            written = tf.compat.as_str(self.session.run(self.saver_def.save_tensor_name, feeds))
        if self.export_meta_graph:
            with self.session.graph.as_default():
                self.export_meta_graph(compat.meta_graph_filename(prefix, self.meta_graph_suffix))
        return written
