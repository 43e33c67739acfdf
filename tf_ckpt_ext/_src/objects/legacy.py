"""What files of `tf.train` and of releases 0.1 to 0.3 lack, or have to spare."""

from __future__ import annotations

from collections.abc import Container, Sequence

from absl import logging

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.objects import children
from tf_ckpt_ext._src.runtime import text


def without_register(edges: dict[str, int]) -> dict[str, int]:
    """Release 0.1 stored TensorFlow's own register of a layer's children as one of them."""
    edges.pop(compat.DEPENDENCY_REGISTER, None)
    return edges


def was_never_saved(path: str, stored_names: Container[str], *, is_untracked: bool) -> bool:
    """Returns whether a file's writer left out such state as that at `path`.

    Args:
        path: A live object's path, or its key.
        stored_names: All the parts of the paths in the file.
        is_untracked: Whether TensorFlow itself does not track the object.
    """
    names = path.split("/")
    is_late_child = compat.loaded_legacy_keras() and compat.LEGACY_LATE_CHILDREN.search(path)
    if is_late_child or children.APPENDED in names:
        return children.APPENDED not in stored_names
    return is_untracked and any(_was_overlooked(name, stored_names) for name in names)


def _was_overlooked(name: str, stored_names: Container[str]) -> bool:
    """Releases up to 0.3 took such names for bookkeeping on any object."""
    is_like_bookkeeping = name.startswith(compat.TRACKING_PREFIX) or name in compat.MODEL_BOOKS
    return is_like_bookkeeping and name not in stored_names


def warn_of_never_saved(paths: Sequence[str], prefix: str) -> None:
    logging.warning(
        "%s was written by tf.train or by an earlier release, which did not save %s. That starts "
        "afresh, so training will differ from the run that was saved.",
        prefix,
        text.some(paths),
    )
