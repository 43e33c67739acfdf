"""The `checkpoint` file, which lists a directory's checkpoints."""

from __future__ import annotations

import codecs
import contextlib
import dataclasses
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence

from absl import logging
from google.protobuf import text_format

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.runtime import warn
from tf_ckpt_ext._src.runtime.text import printable
from tf_ckpt_ext._src.storage import files, journal, layout

DEFAULT_NAME = "checkpoint"
MAX_BYTES = journal.MAX_BYTES  # A state file takes about 100 bytes for each checkpoint.
_LINE = re.compile(r"([^\r\n]{1,1000000})[^\r\n]*")


@dataclasses.dataclass(frozen=True)
class StateFile:
    """Prefixes, oldest first; the last is the latest. Only a manager records times."""

    prefixes: Sequence[str]
    times: Sequence[float] = ()
    last_preserved: float = 0.0
    is_complete: bool = True  # False if the file shows that it was cut short.

    def text(self, directory: str, *, relative: bool = True) -> str:
        paths = [_stored(prefix, directory, relative) for prefix in self.prefixes]
        proto = compat.CheckpointState(
            model_checkpoint_path=paths[-1],
            all_model_checkpoint_paths=paths,
            all_model_checkpoint_timestamps=self.times,
            last_preserved_timestamp=self.last_preserved,
        )
        return text_format.MessageToString(proto)


def _stored(prefix: str, directory: str, relative: bool) -> str:
    if not files.is_local(prefix):
        inside = directory.removesuffix("/") + "/"
        if not relative:
            return prefix
        return prefix.removeprefix(inside)
    if not files.split(prefix)[1] or (os.path.isabs(prefix) and not relative):
        return os.path.join(os.getcwd(), prefix)
    if files.split(prefix)[0] == directory:
        return files.split(prefix)[1]
    try:
        return os.path.relpath(prefix, directory or ".")
    except ValueError:  # On another drive.
        return os.path.abspath(prefix)


def is_state_file(path: str) -> bool:
    return "model_checkpoint_path" in _decode(files.read_or_empty(path, 0, 1 << 16))


def read(directory: str, name: str, names: Iterable[str], pending: str | None) -> StateFile | None:
    """Returns what can be read of a state file. None if it is missing or names no checkpoint.

    Args:
        directory: Where the file is.
        name: Its name.
        names: All the names in the directory.
        pending: The text that an unfinished commit is about to write there, if any.
    """
    path = files.join(directory, name)
    if pending is None:
        size = files.size(path)
        if size is None:
            return None
        if size > MAX_BYTES:
            _warn(path, f"It has {size:,} bytes, against at most {MAX_BYTES:,}.")
            return None
    proto, cause = _parse(pending or _decode(files.read_or_empty(path)), directory)
    if not proto.model_checkpoint_path:
        _warn(path, cause or "It names no checkpoint.")
        return None
    if cause:
        _warn(path, cause)
    return _from_proto(proto, directory, names, is_parsed=not cause)


def _from_proto(
    proto: compat.CheckpointState, directory: str, names: Iterable[str], *, is_parsed: bool
) -> StateFile:
    listed = list(filter(None, proto.all_model_checkpoint_paths))
    prefixes = _locate(directory, names, [*listed, proto.model_checkpoint_path])
    stamps = proto.all_model_checkpoint_timestamps
    times = {}
    if len(stamps) == len(listed):
        times = dict(zip(prefixes, stamps, strict=False))
    prefixes = list(dict.fromkeys(reversed(prefixes)))[::-1]
    is_complete = (
        is_parsed and proto.model_checkpoint_path in listed and len(stamps) in (0, len(listed))
    )
    dates = [times.get(prefix, 0.0) for prefix in prefixes] if times else []
    return StateFile(prefixes, dates, proto.last_preserved_timestamp, is_complete)


def _warn(path: str, cause: str) -> None:
    if warn.is_new(StateFile, (path, cause)):
        logging.warning(
            "The state file %s is damaged. %s What it lacks is found by scanning the directory.",
            path,
            cause,
        )


def _decode(data: bytes) -> str:
    """The file is UTF-8 unless a byte order mark says otherwise. NULs are padding in any case."""
    if data[:2] in (codecs.BOM_LE, codecs.BOM_BE):
        encoding = "utf-16"
    else:
        encoding = "utf-8-sig"
    return data.decode(encoding, "ignore").replace("\0", "")


def _parse(text: str, directory: str) -> tuple[compat.CheckpointState, str | None]:
    """Returns the state, and the parser's complaint if only some lines could be read."""
    try:
        return _merge(text, directory), None
    except text_format.ParseError as error:
        cause = f"{printable(str(error)[:200]).rstrip('.')}."
    proto = compat.CheckpointState()
    for line in _lines(text):
        if line.lstrip().startswith(("all_model_", "model_", "last_")):
            with contextlib.suppress(text_format.ParseError):
                proto.MergeFrom(_merge(line, directory))
    return proto, cause


def _lines(text: str) -> Iterator[str]:
    """One at a time, and a long one cut short, since the parser copies a line several times."""
    return (match[1] for match in _LINE.finditer(text))


def _merge(text: str, directory: str) -> compat.CheckpointState:
    """A Windows path that was typed into the file has single backslashes, which are no escapes."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python's, about escapes that it does not know.
        with contextlib.suppress(text_format.ParseError):
            proto = text_format.MergeLines(_lines(text), compat.CheckpointState())
            paths = [proto.model_checkpoint_path, *proto.all_model_checkpoint_paths]
            suspects = [path for path in paths if re.search(r"[\0-\x1f]", path)]
            if not suspects or any(layout.exists(files.join(directory, p)) for p in suspects):
                return proto
        doubled = (line.replace("\\", "\\\\") for line in _lines(text))
        return text_format.MergeLines(doubled, compat.CheckpointState())


def _locate(directory: str, names: Iterable[str], paths: list[str]) -> list[str]:
    """Maps stored paths to prefixes. In a copied or moved folder, those are the folder's own."""
    here = {layout.v2_prefix(name) or name for name in names}
    bare = [path if path in here else re.split(r"[/\\]", path)[-1] for path in paths]
    copied = any(layout.v1_files(name)[0] in here for name in set(bare) - set(paths))
    located = []
    for path, name in zip(paths, bare, strict=True):
        absolute = os.path.isabs(path) or not files.is_local(path)
        written = path if absolute else files.join(directory, path)
        elsewhere = path != name and not (absolute and copied) and _is_reachable(written, directory)
        located.append(written if elsewhere else files.join(directory, name))
    return located


def _is_reachable(prefix: str, directory: str) -> bool:
    """A path on another file system is not tried: that could mean network access, or an error."""
    if layout.STAGING in prefix:
        return False
    same_system = (
        files.on_disk(prefix) is not None or prefix.split("://")[0] == directory.split("://")[0]
    )
    return same_system and (layout.exists(prefix) or bool(layout.paths(prefix)))
