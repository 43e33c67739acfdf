"""Notices a TF1 iterator's initializer that drops a position which has just been restored."""

from __future__ import annotations

import tensorflow as tf

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.data.inspection import graphs
from tf_ckpt_ext._src.data.iterators import iterator_ops

_WATCH = "_tf_ckpt_watch"


class InitializerWatch:
    """Ops that run before an iterator's initializer, and note whether it drops a restore.

    It does if nothing has been read since the restore, and elements are left. The notes are in a
    table, which needs no initializer and is in no collection.
    """

    def __init__(self, iterator: tf.data.Iterator) -> None:
        self._iterator = iterator
        self._notes = tf.raw_ops.MutableHashTableV2(
            key_dtype=tf.string, value_dtype=tf.int64, use_node_name_sharing=True
        )
        self._note_restore = tf.group(
            self._write("restored", self._fingerprint()), self._write("dropped", 0)
        )
        self._was_dropped = self._read("dropped")
        self._forget_drop = self._write("dropped", 0)
        before = self._before_initializer()
        for initializer in iterator_ops.initializers(iterator):
            compat.add_control_input(initializer, before)

    def note_restore(self, session: tf.compat.v1.Session) -> None:
        session.run(self._note_restore)

    def take_drop(self, session: tf.compat.v1.Session) -> bool:
        """Returns True, once, after the initializer has dropped a restored position."""
        was_dropped = session.run(self._was_dropped)
        session.run(self._forget_drop)
        return bool(was_dropped)

    def _before_initializer(self) -> tf.Operation:
        restored = self._read("restored")

        def is_unread() -> tf.Tensor:
            return tf.equal(self._fingerprint(), restored)

        def has_elements() -> tf.Tensor:
            return self._iterator.get_next_as_optional().has_value()

        def no() -> tf.Tensor:
            return tf.constant(False)

        # Each question may be asked only if the one before holds.
        is_untouched = tf.cond(tf.not_equal(restored, 0), is_unread, no)
        drops = tf.cast(tf.cond(is_untouched, has_elements, no), tf.int64)
        with tf.control_dependencies([self._write("dropped", self._read("dropped") + drops)]):
            return self._write("restored", 0)

    def _fingerprint(self) -> tf.Tensor:
        state = iterator_ops.state(self._iterator, graphs.Policy.IGNORE)
        return 1 + tf.strings.to_hash_bucket_fast(tf.io.serialize_tensor(state), 1 << 62)

    def _read(self, key: str) -> tf.Tensor:
        zero = tf.constant(0, tf.int64)
        value = tf.raw_ops.LookupTableFindV2(table_handle=self._notes, keys=key, default_value=zero)
        return tf.reshape(value, [])

    def _write(self, key: str, value: tf.Tensor | int) -> tf.Operation:
        return tf.raw_ops.LookupTableInsertV2(
            table_handle=self._notes, keys=key, values=tf.cast(value, tf.int64)
        )


def watch(iterator: tf.data.Iterator) -> InitializerWatch | None:
    """Returns an iterator's one watch. None for one that has no initializer."""
    if _WATCH in vars(iterator):
        return vars(iterator)[_WATCH]
    if not iterator_ops.initializers(iterator):
        return None
    resource = compat.iterator_resource(iterator)
    with (
        resource.graph.as_default(),
        tf.control_dependencies(None),
        tf.compat.v1.name_scope("tf_ckpt_ext_watch"),
        compat.colocate_with(resource),
    ):
        vars(iterator)[_WATCH] = InitializerWatch(iterator)
    return vars(iterator)[_WATCH]
