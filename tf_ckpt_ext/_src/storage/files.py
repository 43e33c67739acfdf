"""File operations on literal paths.

Paths on a disk go through `os`, because TensorFlow's rename is not atomic on Windows and its
errors there cannot always be decoded. All others go through `tf.io.gfile`. Both fail with
TensorFlow's errors.
"""

from __future__ import annotations

import contextlib
import errno
import os
import pathlib
import re
import shutil
import stat
import time
import uuid
from collections.abc import Callable, Iterable
from typing import BinaryIO, NamedTuple, TypeVar

import tensorflow as tf

from tf_ckpt_ext._src import errors

try:
    import fcntl
except ImportError:  # Windows
    fcntl = None  # type: ignore[assignment]

Path = str | bytes | os.PathLike
_Result = TypeVar("_Result")

_SCHEME = re.compile(r"[A-Za-z][\w+.-]+://")
_UNSUPPORTED = {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EBADF, errno.ENOTTY}
_ABSENT = {errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG, errno.EINVAL}
_ERRORS = {
    **dict.fromkeys([errno.EACCES, errno.EPERM, errno.EROFS], tf.errors.PermissionDeniedError),
    **dict.fromkeys([errno.ENOSPC, errno.EDQUOT, errno.EMFILE], tf.errors.ResourceExhaustedError),
    **dict.fromkeys([errno.EISDIR, errno.ENOTEMPTY], tf.errors.FailedPreconditionError),
    **dict.fromkeys([errno.ENOENT, errno.ENOTDIR], tf.errors.NotFoundError),
}
_IN_USE = {errno.EACCES, errno.ENOTEMPTY}
_SHARING_SECONDS = 30.0
_SIZE_CACHE_SECONDS = 6.0  # A bucket's client remembers a file's size for five.


class Status(NamedTuple):
    is_directory: bool
    size: int
    modified_nanoseconds: int


def is_local(path: str) -> bool:
    """Returns whether `path` is written without a scheme."""
    return not _SCHEME.match(path)


def user_path(path: Path) -> str:
    """Returns a path that a user has passed as text, with `~` as the home.

    Raises:
        ValueError: The path exists only under a folder that is itself called `~`.
    """
    literal = os.fsdecode(path)
    expanded = os.path.expanduser(literal)
    if expanded != literal and os.path.exists(literal) and not os.path.exists(expanded):
        raise ValueError(
            f"{literal} means {expanded}, which does not exist. There is {absolute(literal)}, "
            "which a program made that took ~ for a name. Move it there, or pass that path."
        )
    return expanded


def absolute(path: str) -> str:
    """Returns a path that names the same file after the process has changed its directory."""
    if is_local(path) and not os.path.isabs(path):
        return os.path.join(os.getcwd(), path)
    return path


def on_disk(path: str) -> str | None:
    """Returns the operating system's name for `path`, or None if it is in another file system."""
    if path.startswith("file://"):
        path = "/" + path.removeprefix("file://").partition("/")[2]
    elif not is_local(path):
        return None
    if ".." in path:  # TensorFlow takes "link/.." out of the text, and does not follow the link.
        return os.path.normpath(path)
    return path or "."


def call_os(operation: Callable[..., _Result], *paths: str) -> _Result:
    """Calls an operation on a disk, and gives its failure as TensorFlow's error.

    Windows refuses to replace or delete a file that a reader has open, and to open or to remove the
    folder of one that is deleted and still open. There the operation waits for its turn.
    """
    deadline = time.monotonic() + (_SHARING_SECONDS if os.name == "nt" else 0)
    while True:
        try:
            return operation(*paths)
        except OSError as error:
            if error.errno not in _IN_USE or time.monotonic() >= deadline:
                kind = _ERRORS.get(error.errno or 0, tf.errors.UnknownError)
                raise kind(None, None, str(error)) from error
        time.sleep(0.02)


def join(directory: str, *names: str) -> str:
    if is_local(directory):
        return os.path.join(directory, *names)
    return "/".join([directory.removesuffix("/"), *names])


def split(path: str) -> tuple[str, str]:
    if is_local(path):
        return os.path.split(path)
    directory, _, name = path.rpartition("/")
    if directory.endswith(":/"):  # The root of a file system, as in ram://name.
        directory += "/"
    return directory, name


def with_name(path: str, name: str) -> str:
    """Returns `path` with another last part. Its directory keeps its spelling."""
    return path.removesuffix(split(path)[1]) + name


def canonical(path: str) -> str:
    """Returns one spelling for all the paths that name the same file."""
    local = on_disk(path)
    if local is None:
        return path.rstrip("/")
    return os.path.normcase(os.path.realpath(local))


def inside(paths: Iterable[str], directory: str) -> list[str]:
    """Returns those of `paths` that are directly in `directory`."""
    parents = {path: split(path)[0] for path in paths}
    wanted = canonical(directory)
    matching = {parent for parent in set(parents.values()) if canonical(parent) == wanted}
    return [path for path, parent in parents.items() if parent in matching]


def listing(directory: str) -> list[str]:
    """Returns the sorted names in a directory; none if it does not exist."""
    local = on_disk(directory)
    if local is None:
        return sorted({name.strip("/").split("/")[0] for name in _list_remote(directory)} - {""})
    try:
        # Systems differ in the error that they give for a file.
        if os.path.isfile(local):
            return []
        return sorted(call_os(os.listdir, local))
    except tf.errors.NotFoundError:
        _refuse_broken_link(local)
        return []


def _list_remote(directory: str) -> list[str]:
    """`listdir` says "not found" for a store that cannot be reached too, and `stat` does not."""
    with contextlib.suppress(tf.errors.NotFoundError):
        return tf.io.gfile.listdir(directory)
    entry = status(directory)
    if entry and entry.is_directory:
        return tf.io.gfile.listdir(directory)
    return []


def broken_link_target(path: str) -> str | None:
    """Returns where `path` leads, if it is a symbolic link to nothing."""
    local = on_disk(path)
    if local and os.path.islink(local) and not os.path.exists(local):
        return os.readlink(local)
    return None


def _refuse_broken_link(directory: str) -> None:
    """Raises if a directory is missing because it is a broken link, or lies beneath one."""
    path = pathlib.PurePath(directory)
    for ancestor in map(str, [path, *path.parents]):
        if target := broken_link_target(ancestor):
            raise errors.CheckpointError(
                f"{ancestor} is a link to {target}, which does not exist. If that is on a volume, "
                "mount it. To start a new run there, make the directory."
            )._with_tf_types(tf.errors.NotFoundError)


def status(path: str) -> Status | None:
    """Returns None if there is nothing at `path`."""
    local = on_disk(path)
    if local is None:
        try:
            remote = tf.io.gfile.stat(path)
        except tf.errors.NotFoundError:
            return None
        return Status(remote.is_directory, remote.length, remote.mtime_nsec)
    return call_os(_status_on_disk, local)


def _status_on_disk(path: str) -> Status | None:
    try:
        entry = os.stat(path)
    except ValueError:  # No file can have this name.
        return None
    except OSError as error:
        if error.errno in _ABSENT:
            return None
        raise
    return Status(stat.S_ISDIR(entry.st_mode), entry.st_size, entry.st_mtime_ns)


def is_link(path: str) -> bool:
    local = on_disk(path)
    return local is not None and os.path.islink(local)


def is_directory(path: str) -> bool:
    if local := on_disk(path):
        return os.path.isdir(local)
    entry = status(path)  # `isdir` would swallow every error.
    if not (entry and entry.is_directory):
        return False
    # ram:// takes the start of any file's name for a directory.
    parent, name = split(path.rstrip("/"))
    return not path.startswith("ram://") or not parent or name in listing(parent)


def is_same_file(first: str, second: str) -> bool:
    """True also for two hard links, and for two spellings where the file system ignores case."""
    if (one := on_disk(first)) and (other := on_disk(second)):
        with contextlib.suppress(OSError):
            return os.path.samefile(one, other)
    return False


def has_other_links(path: str) -> bool:
    local = on_disk(path)
    with contextlib.suppress(OSError):
        return local is not None and os.stat(local).st_nlink > 1
    return False


def size(path: str) -> int | None:
    """Returns the size of a file, or None if there is no such file."""
    entry = status(path)
    if entry is None or entry.is_directory:
        return None
    return entry.size


def size_or_zero(path: str) -> int:
    return size(path) or 0


def is_file(path: str) -> bool:
    return size(path) is not None


def modified(path: str) -> float:
    entry = status(path)
    if entry is None:
        raise tf.errors.NotFoundError(None, None, f"{path} does not exist.")
    return entry.modified_nanoseconds / 1e9


def read(path: str, start: int = 0, length: int = -1) -> bytes | None:
    """Returns the bytes of a file, or None if there is no such file."""
    if not is_file(path):
        return None

    def read_on_disk(local: str) -> bytes:
        with open(local, "rb") as file:  # Opened once, so a file replaced meanwhile is read whole.
            file.seek(start)
            return file.read(length)

    try:
        if local := on_disk(path):
            return call_os(read_on_disk, local)
        return _read_remote(path, start, length)
    except tf.errors.NotFoundError:
        return None


def read_or_empty(path: str, start: int = 0, length: int = -1) -> bytes:
    """As `read`, for a caller to whom a missing file is an empty one."""
    return read(path, start, length) or b""


def _read_remote(path: str, start: int, length: int) -> bytes:
    """A file that was just replaced by a shorter one gives an InternalError for a few seconds."""
    deadline = time.monotonic() + _SIZE_CACHE_SECONDS
    while True:
        try:
            with tf.io.gfile.GFile(path, "rb") as remote:
                if start:
                    remote.seek(start)
                return remote.read(length)
        except tf.errors.InternalError:
            if time.monotonic() >= deadline:
                raise
        time.sleep(0.25)


def open_to_read(path: str) -> BinaryIO:
    if local := on_disk(path):
        return call_os(lambda name: open(name, "rb"), local)
    return tf.io.gfile.GFile(path, "rb")


def write(path: str, data: bytes) -> None:
    """Writes a file through to the disk."""
    with tf.io.gfile.GFile(path, "wb") as file:
        file.write(data)
    sync(path)


def rename(source: str, target: str) -> None:
    """Moves a file, and replaces `target` at one stroke."""
    if (old := on_disk(source)) and (new := on_disk(target)):
        call_os(os.replace, old, new)
    else:
        tf.io.gfile.rename(source, target, overwrite=True)


def _scratch(staging: str) -> str:
    """A new name each time: an object store limits how often one name may be written."""
    return join(staging, f"tf-ckpt-scratch-{uuid.uuid4().hex[:8]}")


def rewrite(path: str, content: bytes) -> None:
    """Replaces a file of the user's at one stroke. A link to it and its mode stay as they are."""
    if is_link(path):
        path = canonical(path)
    replace(path, content, split(path)[0], keep_mode=True)


def replace(path: str, data: bytes, staging: str, *, keep_mode: bool = False) -> None:
    """Replaces a file at one stroke and durably, by way of the folder `staging`."""
    scratch = _scratch(staging)
    old = on_disk(path)
    new = on_disk(scratch)
    if keep_mode and old and new and is_file(path):
        write(scratch, b"")  # Empty for as long as others may read it.
        shutil.copymode(old, new)
    write(scratch, data)
    rename(scratch, path)
    sync(split(path)[0])


def place(source: str, target: str, staging: str) -> None:
    """Makes `target` the same as `source` at one stroke, and keeps `source`."""
    scratch = _scratch(staging)
    link_or_copy(source, scratch)
    rename(scratch, target)


def link(source: str, target: str) -> bool:
    """Makes a hard link, and returns whether the file system allows that."""
    if (old := on_disk(source)) and (new := on_disk(target)):
        with contextlib.suppress(OSError, AttributeError, NotImplementedError):
            os.link(old, new)
            return True
    return False


def can_link(path: str) -> bool:
    """Tries to link a file in a staging folder. The link goes when the folder does."""
    return link(path, _scratch(split(path)[0]))


def link_or_copy(source: str, target: str) -> None:
    if not link(source, target):
        tf.io.gfile.copy(source, target, overwrite=True)
        sync(target)


def make_directory(directory: str) -> None:
    """Makes a directory and its parents, durably."""
    if is_directory(directory):
        return
    parent = split(directory)[0]
    if (local := on_disk(directory)) and parent != directory:
        _refuse_broken_link(local)
        make_directory(parent)
    tf.io.gfile.makedirs(directory)
    sync(parent)


def sync(path: str) -> None:
    """Flushes a file or directory to the disk, where that can be done."""
    local = on_disk(path)
    windows = os.name == "nt"  # It syncs only files that are open to write.
    if local is None or (windows and is_directory(path)):
        return
    descriptor = os.open(local, os.O_RDWR if windows else os.O_RDONLY)
    try:
        _flush(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise OSError(error.errno, error.strerror, path) from error
    finally:
        os.close(descriptor)


def _flush(descriptor: int) -> None:
    os.fsync(descriptor)
    # macOS's fsync stops at the drive's cache.
    if full_sync := getattr(fcntl, "F_FULLFSYNC", None):
        fcntl.fcntl(descriptor, full_sync)
