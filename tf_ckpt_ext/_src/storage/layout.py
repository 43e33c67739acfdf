"""Which files make up a checkpoint, and what their names say."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple

from tf_ckpt_ext._src.storage import files, index

STAGING = "tf-ckpt-staging-"
UNFINISHED_SNAPSHOT = STAGING + "snapshot"  # It outlives its writer, for the next to go on in.
SNAPSHOT_METADATA = "snapshot.metadata"
SNAPSHOT_ERROR = "ERROR"
SNAPSHOT_MANIFEST = "tf-ckpt-manifest.json"
# Why a checkpoint was set aside, as the suffix of its new name. No scan resumes from such a one.
DAMAGED = "damaged"
ROLLED_BACK = "rolled-back"
BEST = "best"
FINAL = "fit-result"
STALE = "stale"
SPARED = "spared"
REASONS = (DAMAGED, ROLLED_BACK, BEST, FINAL, STALE, SPARED)
VALUED = (BEST, FINAL, SPARED)  # Those that are kept for their values.
REPORT_INFIX = ".tf-ckpt-report-"
# With its checkpoint's name. While it is being written, its own has a suffix.
REPORT = re.compile(rf"(.*){re.escape(REPORT_INFIX)}\w+\.json(\.\w+)?", re.DOTALL)

_V2_FILE = re.compile(r"(.*)\.(index|data-\d{5,}-of-\d{5,})", re.DOTALL)
_V1_SHARD = re.compile(r"(.*)-(\d{5}|\?{5})-of-(\d{5})", re.DOTALL)
_NUMBERED = re.compile(r"(.*)-(\d+)(\.[A-Za-z]\w*)?", re.DOTALL)
# Ours is "ckpt-3.best". A name such as "model.best" is a user's own.
_USERS_BEST = rf"(?!.*-\d+\.).*\.{BEST}\d*\Z"
_SET_ASIDE = re.compile(rf"(?!{_USERS_BEST})(.*)\.({'|'.join(REASONS)})\d*", re.DOTALL)
_STAGING_NAME = re.compile(rf"{STAGING}(\w+)-(\d+)-\w+")


class Name(NamedTuple):
    """What a checkpoint's name says: "ckpt-12.damaged" is step 12 of "ckpt", and was set aside."""

    series: str
    step: int | None
    set_aside: str | None  # The reason.


def parse(prefix: str) -> Name:
    name = files.split(prefix)[1]
    if shard := _V1_SHARD.fullmatch(name):
        name = shard[1]
    reasons = []
    while set_aside := _SET_ASIDE.fullmatch(name):
        name = set_aside[1]
        reasons.append(set_aside[2])
    reason = next(iter(reasons), None)
    numbered = _NUMBERED.fullmatch(name)
    if not numbered:
        return Name(name, None, reason)
    return Name(numbered[1] + (numbered[3] or ""), int(numbered[2]), reason)


def step_or_zero(prefix: str) -> int:
    return parse(prefix).step or 0


def staging_writer(name: str) -> tuple[str, int] | None:
    """Returns the host and the process that made the staging folder `name`."""
    match = _STAGING_NAME.fullmatch(name)
    if not match:
        return None
    return (match[1], int(match[2]))


def is_staging_name(name: str) -> bool:
    return name == UNFINISHED_SNAPSHOT or staging_writer(name) is not None


def data_file(prefix: str, shard: int, shards: int) -> str:
    return f"{prefix}.data-{shard:05d}-of-{shards:05d}"


def v2_prefix(path: str) -> str | None:
    """Returns the prefix that an index or data file belongs to."""
    match = _V2_FILE.fullmatch(path)
    if not match:
        return None
    return match[1]


def v1_files(prefix: str) -> list[str]:
    """Returns the files of a V1 checkpoint, whose prefix is a file or `name-?????-of-00002`."""
    match = _V1_SHARD.fullmatch(prefix)
    if not match or "?" not in match[2] or not int(match[3]):
        return [prefix]
    return [f"{match[1]}-{shard:05d}-of-{match[3]}" for shard in range(int(match[3]))]


def as_written(name: str) -> str:
    """A V1 checkpoint of one shard goes by its file's name too. Returns the name from its save."""
    return re.sub(r"-00000-of-00001$", "-?????-of-00001", name)


def stem(prefix: str) -> str:
    """Returns what the names of all of a checkpoint's files start with."""
    return re.sub(r"-\?{5}-of-\d{5}$", "", prefix)


def v1_prefix(name: str) -> tuple[str, str]:
    """Returns the prefix that a V1 file belongs to, and the name of its meta graph."""
    shard = _V1_SHARD.fullmatch(name)
    if not shard:
        return name, f"{name}.meta"
    base, _, count = shard.groups()
    if int(count) > 1:
        name = f"{base}-?????-of-{count}"
    return name, f"{base}.meta"


def members(name: str, names: Iterable[str]) -> list[str]:
    """Returns those of `names` that hold the tensors of the checkpoint `name`."""
    names = list(names)
    v2 = [n for n in names if n.startswith(name) and v2_prefix(n) == name]
    return v2 or [n for n in v1_files(name) if n in names]


def paths(prefix: str) -> list[str]:
    """Returns the files of a checkpoint at this moment, for a writer that is moving them."""
    directory, name = files.split(prefix)
    candidates = (
        files.join(directory, member) for member in members(name, files.listing(directory))
    )
    return [path for path in candidates if not files.is_directory(path)]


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


def exists(prefix: str) -> bool:
    return any(files.is_file(path) for path in (prefix + ".index", v1_files(prefix)[0]))


def is_table(path: str) -> bool:
    start = files.size_or_zero(path) - len(index.MAGIC)
    return start > 0 and files.read(path, start) == index.MAGIC
