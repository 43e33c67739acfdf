"""Which files make up a checkpoint, and which checkpoints a folder's files make up."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable

import tensorflow as tf

from tf_ckpt_ext._src.storage import files, index

_V2_FILE = re.compile(r"(.*)\.(index|data-\d{5,}-of-\d{5,})", re.DOTALL)
_V1_SHARD = re.compile(r"(.*)-(\d{5}|\?{5})-of-(\d{5})", re.DOTALL)
_NUMBERED = re.compile(r"(.*)-(\d+)(\.[A-Za-z]\w*|-[\d?]{5}-of-\d{5})?", re.DOTALL)
_SET_ASIDE = re.compile(r".*\.damaged\d*", re.DOTALL)


def data_file(prefix: str, shard: int, shards: int) -> str:
    return f"{prefix}.data-{shard:05d}-of-{shards:05d}"


def v2_prefix(path: str) -> str | None:
    """The prefix that an index or data file belongs to."""
    match = _V2_FILE.fullmatch(path)
    return match[1] if match else None


def v1_files(prefix: str) -> list[str]:
    """The files of a V1 checkpoint, whose prefix is a file or `name-?????-of-00002`."""
    match = _V1_SHARD.fullmatch(prefix)
    if not match or "?" not in match[2] or not int(match[3]):
        return [prefix]
    return [f"{match[1]}-{shard:05d}-of-{match[3]}" for shard in range(int(match[3]))]


def members(name: str, names: Iterable[str]) -> list[str]:
    """Those of `names` that hold the tensors of the checkpoint `name`."""
    names = list(names)
    v2 = [n for n in names if n.startswith(name) and v2_prefix(n) == name]
    return v2 or [n for n in v1_files(name) if n in names]


def paths(prefix: str) -> list[str]:
    """The existing files that hold a checkpoint's tensors."""
    directory, name = files.split(prefix)
    found = [files.join(directory, n) for n in members(name, files.listing(directory))]
    return [path for path in found if not files.is_directory(path)]


def exists(prefix: str) -> bool:
    return any(files.size(path) is not None for path in (prefix + ".index", v1_files(prefix)[0]))


def series(name: str) -> tuple[str, int | None]:
    """Splits "ckpt-12" into the name of its series and its step."""
    match = _NUMBERED.fullmatch(name)
    if not match or (_V1_SHARD.fullmatch(name) and not match[3]):
        return name, None
    return match[1] + (match[3] or ""), int(match[2])


def scan(directory: str) -> list[str]:
    """The names of the checkpoints that have files in a directory, damaged ones included."""
    names = set(files.listing(directory))
    found = set()
    for name in names:
        path = files.join(directory, name)
        prefix = v2_prefix(name)
        if prefix is not None:
            # Other programs write ".index" files too.
            if not name.endswith(".index") or series(prefix)[1] is not None or _is_table(path):
                found.add(prefix)
        elif not name.endswith(".meta") and files.size(path) is not None:
            shard = _V1_SHARD.fullmatch(name)
            if _is_table(path) or (shard[1] if shard else name) + ".meta" in names:
                several = shard and int(shard[3]) > 1
                found.add(f"{shard[1]}-?????-of-{shard[3]}" if shard and several else name)
    return sorted(name for name in found if not _SET_ASIDE.fullmatch(name))


def _is_table(path: str) -> bool:
    start = (files.size(path) or 0) - len(index.MAGIC)
    return start > 0 and files.read(path, start) == index.MAGIC


def set_aside(prefix: str) -> str:
    """Renames a checkpoint to a prefix that `scan` ignores, and returns that."""
    options = (f"{prefix}.damaged{n or ''}" for n in itertools.count())
    aside = next(option for option in options if not paths(option))
    for path in paths(prefix):
        tf.io.gfile.rename(path, aside + path[len(prefix) :])
    return aside
