"""The `checkpoint` file, which lists a directory's checkpoints."""

from __future__ import annotations

import codecs
import dataclasses
import os
import re
from collections.abc import Sequence

from google.protobuf import text_format

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.storage import files, journal, layout

DEFAULT_NAME = "checkpoint"
_FIELD = re.compile(r"""\s*(\w+)\s*:\s*(?:"(.*)"|'(.*)'|([-+.\de]+))\s*""")
_WINDOWS_PATH = re.compile(r"([A-Za-z]:|\.\.?)?\\")


@dataclasses.dataclass(frozen=True)
class State:
    """Prefixes, oldest first; the last is the latest. Only a manager records times."""

    prefixes: Sequence[str]
    times: Sequence[float] = ()
    last_preserved: float = 0.0
    is_whole: bool = True  # False if the file shows that it was cut short.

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
        return prefix.removeprefix(inside) if relative else prefix
    if not files.split(prefix)[1] or (os.path.isabs(prefix) and not relative):
        return os.path.join(os.getcwd(), prefix)
    try:
        return os.path.relpath(prefix, directory or ".")
    except ValueError:  # On another drive.
        return os.path.abspath(prefix)


def is_state_file(path: str) -> bool:
    return "model_checkpoint_path" in _decode(files.read(path, 0, 256) or b"")


def read(directory: str, name: str = DEFAULT_NAME) -> State | None:
    """What can be read of a state file. None if it is missing or names no checkpoint."""
    pending = [
        commit.state_after
        for commit in journal.unfinished(directory).values()
        if commit.state_file == name and commit.owns_state(directory)
    ]
    text = pending[-1] if pending else _decode(files.read(files.join(directory, name)) or b"")
    fields: dict[str, list[str]] = {}
    for line in text.split("\n"):  # By line, so that a file cut short gives what it still has.
        if match := _FIELD.fullmatch(line):
            field, *forms = match.groups()
            fields.setdefault(field, []).append(next(filter(None, forms), ""))
    latest = list(filter(None, fields.get("model_checkpoint_path", [])))[-1:]
    if not latest:
        return None
    listed = list(filter(None, fields.get("all_model_checkpoint_paths", [])))
    prefixes = _locate(directory, [_unescape(path) for path in listed + latest])
    stamps = _numbers(fields.get("all_model_checkpoint_timestamps", []))
    times = dict(zip(prefixes, stamps, strict=False)) if len(stamps) == len(listed) else {}
    prefixes = list(dict.fromkeys(reversed(prefixes)))[::-1]
    preserved = _numbers(fields.get("last_preserved_timestamp", [])) or [0.0]
    is_whole = listed[-1:] == latest and text.endswith("\n") and len(stamps) in (0, len(listed))
    dates = [times.get(prefix, 0.0) for prefix in prefixes] if times else []
    return State(prefixes, dates, preserved[-1], is_whole)


def _decode(data: bytes) -> str:
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = data.decode("utf-16" if utf16 else "utf-8-sig", errors="replace")
    return re.sub("[\r\0]", "\n", text)


def _numbers(words: list[str]) -> list[float]:
    try:
        return [float(word) for word in words]
    except ValueError:
        return []


def _unescape(path: str) -> str:
    # A Windows path typed into the file has single backslashes, which are not escapes.
    if _WINDOWS_PATH.match(path) and "\\\\" not in path and not re.match(r"\\[0-3]\d\d", path):
        return path
    try:
        proto = text_format.Merge(f'model_checkpoint_path: "{path}"', compat.CheckpointState())
    except (text_format.ParseError, ValueError):
        return path
    return proto.model_checkpoint_path if proto.model_checkpoint_path.isprintable() else path


def _locate(directory: str, paths: list[str]) -> list[str]:
    """Maps stored paths to prefixes. In a copied or moved folder, those are the folder's own."""
    here = {layout.v2_prefix(name) or name for name in files.listing(directory)}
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
    if journal.STAGING in prefix:
        return False
    same_system = files.is_local(prefix) or prefix.split("://")[0] == directory.split("://")[0]
    return same_system and files.is_directory(files.split(prefix)[0]) and bool(layout.paths(prefix))
