"""The private members of TensorFlow's and Keras's classes that our subclasses rely on."""

from __future__ import annotations

import tensorflow as tf

from tf_ckpt_ext._src.compat import symbols

# If one of these were renamed, our override would no longer be called, and nothing would say so.
INHERITED_METHODS = {
    tf.train.Checkpoint: ("_write",),
    symbols.BaseSaverBuilder: ("_build_internal", "_AddRestoreOps"),
    symbols.TrackableSaver: ("_gather_serialized_tensors",),
    symbols.OwnedIterator: ("_next_internal",),
    symbols.KerasLayer: ("_open_name_scope",),
    symbols.Trackable: (
        "_deferred_dependencies",
        "_gather_saveables_for_checkpoint",
        "_lookup_dependency",
        "_restore_from_tensors",
        "_serialize_to_tensors",
        "_track_trackable",
        "_trackable_children",
        "_update_uid",
    ),
}
# Instance attributes, by the class that sets them. The conformance test looks for each.
INHERITED_ATTRIBUTES = {
    tf.compat.v1.train.Saver: (
        "_allow_empty",
        "_builder",
        "_is_built",
        "_is_empty",
        "_keep_checkpoint_every_n_hours",
        "_last_checkpoints",
        "_max_to_keep",
        "_name",
        "_next_checkpoint_time",
        "_pad_step_number",
        "_reshape",
        "_restore_sequentially",
        "_save_relative_paths",
        "_sharded",
        "_var_list",
    ),
    tf.train.CheckpointManager: (
        "_checkpoint",
        "_checkpoint_prefix",
        "_directory",
        "_init_fn",
        "_last_checkpoint_step",
        "_latest_checkpoint",
        "_step_counter",
    ),
    symbols.TrackableSaver: ("_graph_view", "_last_save_object_graph"),
}


def _require_methods() -> None:
    for cls, names in INHERITED_METHODS.items():
        for name in names:
            if not hasattr(cls, name):
                raise symbols.unsupported(f"{cls.__name__}.{name}")


_require_methods()
