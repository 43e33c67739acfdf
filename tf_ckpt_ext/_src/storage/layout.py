"""Which files make up a checkpoint, and which checkpoints a folder's files make up."""

from __future__ import annotations

import collections
import functools
import itertools
import re
from collections.abc import Iterable

from tf_ckpt_ext._src.storage import files, index

STAGING = "tf-ckpt-staging-"
UNFINISHED_SNAPSHOT = STAGING + "snapshot"  # It outlives its writer, for the next to go on in.
SNAPSHOT_METADATA, SNAPSHOT_ERROR = "snapshot.metadata", "ERROR"
SNAPSHOT_MANIFEST = "tf-ckpt-manifest.json"
# Why a checkpoint was set aside, as the suffix of its new name. No scan resumes from such a one.
DAMAGED, ROLLED_BACK, BEST = "damaged", "rolled-back", "best"

_V2_FILE = re.compile(r"(.*)\.(index|data-\d{5,}-of-\d{5,})", re.DOTALL)
_V1_SHARD = re.compile(r"(.*)-(\d{5}|\?{5})-of-(\d{5})", re.DOTALL)
_NUMBERED = re.compile(r"(.*)-(\d+)(\.[A-Za-z]\w*|-[\d?]{5}-of-\d{5})?", re.DOTALL)
_SET_ASIDE = re.compile(rf"(.*)\.({DAMAGED}|{ROLLED_BACK}|{BEST})\d*", re.DOTALL)
_STAGING_NAME = re.compile(rf"{STAGING}(\w+)-(\d+)-\w+")


def staging_writer(name: str) -> tuple[str, int] | None:
    """The host and the process that made the staging folder `name`."""
    match = _STAGING_NAME.fullmatch(name)
    return (match[1], int(match[2])) if match else None


def is_staging_name(name: str) -> bool:
    return name == UNFINISHED_SNAPSHOT or staging_writer(name) is not None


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


class Listing:
    """A directory's files, listed once however many checkpoints are asked about."""

    def __init__(self, directory: str) -> None:
        self._directory = directory
        self._names = set(files.listing(directory))
        self._v2: dict[str, list[str]] = collections.defaultdict(list)
        for name in sorted(self._names):
            if (prefix := v2_prefix(name)) is not None:
                self._v2[prefix].append(name)

    def paths(self, name: str) -> list[str]:
        """The existing files that hold the tensors of the checkpoint `name`."""
        names = self._v2.get(name) or [n for n in v1_files(name) if n in self._names]
        found = [files.join(self._directory, n) for n in names]
        return [path for path in found if not files.is_directory(path)]

    def checkpoint_files(self, name: str) -> list[str]:
        """As `paths`, but none if they are another program's, such as a script or its index."""
        found = self.paths(name)
        has_data = any(
            v2_prefix(path) is not None and not path.endswith(".index") for path in found
        )
        return found if has_data or any(is_table(p) and not files.is_link(p) for p in found) else []

    def v2_names(self) -> list[str]:
        return list(self._v2)

    def set_aside(self) -> dict[str, str]:
        """The checkpoints that have been set aside, each with the reason."""
        return {name: reason for name in self._v2 if (reason := origin(name)[1])}

    def name_to_set_aside(self, name: str, reason: str) -> str:
        options = (f"{name}.{reason}{n or ''}" for n in itertools.count())
        return next(option for option in options if not self.paths(option))


def paths(prefix: str) -> list[str]:
    directory, name = files.split(prefix)
    return Listing(directory).paths(name)


def checkpoint_files(prefixes: Iterable[str]) -> list[list[str]]:
    """`Listing.checkpoint_files` for each prefix."""
    listing_of = functools.cache(Listing)
    return [
        listing_of(folder).checkpoint_files(name) for folder, name in map(files.split, prefixes)
    ]


def is_same(first: str, second: str) -> bool:
    """Whether two prefixes name one checkpoint, as Model-1 and model-1 do on Windows and macOS."""
    names = [files.split(prefix)[1] for prefix in (first, second)]
    if names[0].casefold() != names[1].casefold():
        return False
    if files.canonical(first) == files.canonical(second):
        return True
    return names[0] != names[1] and any(
        files.is_same_file(first + suffix, second + suffix) for suffix in (".index", "")
    )


def origin(name: str) -> tuple[str, str | None]:
    """The name that a checkpoint was saved under, and why it has been set aside if it has."""
    match = _SET_ASIDE.fullmatch(name)
    return (origin(match[1])[0], match[2]) if match else (name, None)


def exists(prefix: str) -> bool:
    return any(files.size(path) is not None for path in (prefix + ".index", v1_files(prefix)[0]))


def series(name: str) -> tuple[str, int | None]:
    """Splits "ckpt-12" into the name of its series and its step."""
    name = origin(name)[0]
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
            if not name.endswith(".index") or series(prefix)[1] is not None or is_table(path):
                found.add(prefix)
        elif not name.endswith(".meta") and files.size(path) is not None:
            shard = _V1_SHARD.fullmatch(name)
            if is_table(path) or (shard[1] if shard else name) + ".meta" in names:
                several = shard and int(shard[3]) > 1
                found.add(f"{shard[1]}-?????-of-{shard[3]}" if shard and several else name)
    return sorted(name for name in found if not _SET_ASIDE.fullmatch(name))


def is_table(path: str) -> bool:
    start = (files.size(path) or 0) - len(index.MAGIC)
    return start > 0 and files.read(path, start) == index.MAGIC


def rename(prefix: str, new_prefix: str) -> None:
    for path in paths(prefix):
        files.rename(path, new_prefix + files.split(path)[1][len(files.split(prefix)[1]) :])
