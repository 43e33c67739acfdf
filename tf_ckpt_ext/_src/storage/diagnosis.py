"""Says what happened to a damaged file."""

from __future__ import annotations

import re
from collections.abc import Sequence

import tensorflow as tf

from tf_ckpt_ext._src import errors
from tf_ckpt_ext._src.runtime import text
from tf_ckpt_ext._src.storage import files, index, layout

_SAMPLE = 1 << 22
_MOST_FILES = 50

_FOREIGN = "not a TensorFlow checkpoint"
_FAILED_COPIES = [
    (
        rb"version https://git-lfs",
        "is a Git LFS pointer, not the file itself: fetch that with `git lfs pull`",
    ),
    (
        rb"(?i)(\xef\xbb\xbf)?\s*(<!doctype html|<html|<head|<\?xml)",
        "is an HTML page, likely from a failed download",
    ),
    (rb"\Z", "is empty"),
]
_READER = "tce.warm_start(model, path) loads its weights"
KERAS_FILES = [
    (rb"\x89HDF\r\n", f"is an HDF5 file, {_FOREIGN}: if Keras wrote it, {_READER}"),
    (
        rb"(?s)PK\x03\x04.{26}(metadata\.json|config\.json|model\.weights\.h5)",
        f"is a .keras archive, {_FOREIGN}: {_READER}",
    ),
]
_OTHER_FORMATS = [
    *KERAS_FILES,
    (
        rb"(?s)PK\x03\x04.{26}[^\0]{0,300}data\.pkl|\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19",
        f"is a PyTorch file, {_FOREIGN}: torch.load reads it",
    ),
    (rb'(?s).{4}\0{4}\{"', f"is a safetensors file, {_FOREIGN}"),
    (rb"PK\x03\x04", f"is a zip archive, {_FOREIGN}: unpack it first"),
    (rb"\x1f\x8b\x08", f"is a gzip archive, {_FOREIGN}: unpack it first"),
    (rb"(?s).{257}ustar", f"is a tar archive, {_FOREIGN}: unpack it first"),
    (
        rb"BZh\d1AY|\xfd7zXZ\0|\x28\xb5\x2f\xfd|7z\xbc\xaf\x27\x1c",
        f"is a compressed archive, {_FOREIGN}: unpack it first",
    ),
    (rb"\x93NUMPY", f"is a NumPy file, {_FOREIGN}: numpy.load reads it"),
]


class ChangedWhileRead(errors.CorruptCheckpointError):
    """A writer replaced or pruned a checkpoint under its reader, who should try again."""


def other_kind(
    path: str, kinds: Sequence[tuple[bytes, str]] = (*_FAILED_COPIES, *_OTHER_FORMATS)
) -> str | None:
    """If the file is empty or of another kind, says so."""
    head = files.read(path, 0, 1024)
    if head is None:
        return None
    return next((kind for start, kind in kinds if re.match(start, head)), None)


def refuse_foreign(path: str) -> None:
    """Raises for a file that never was a checkpoint, and does not call it damaged."""
    if other_kind(path, _FAILED_COPIES) or layout.is_table(path):
        return
    # A checkpoint of the V1 format starts with two zeros, however much is cut off its end.
    if kind := other_kind(path, [*_OTHER_FORMATS, (rb"(?!\0\0|\0\Z)", f"is {_FOREIGN}")]):
        raise error([f"{path} {kind}."])


def describe_other_files(directory: str) -> str:
    """What a directory without checkpoints holds instead, if that is of a kind that we know."""
    sentences = []
    for name in files.listing(directory)[-_MOST_FILES:]:
        path = files.join(directory, name)
        if kind := other_kind(path, _OTHER_FORMATS):
            sentences.append(f"{path} {kind}.")
    return " ".join(sentences[-3:])


def explain_missing(path: str) -> str:
    if target := files.broken_link_target(path):
        return f"is a link to {text.printable(target)}, which does not exist"
    return "is missing"


def explain_index(path: str, malformed: index.Malformed) -> str:
    """Returns the cause behind an index, or a V1 file, that does not parse."""
    symptom = str(malformed)
    if isinstance(malformed, index.NoFooter) and not path.endswith(".index"):
        symptom = f"is {_FOREIGN}, or is a truncated one of the V1 format"
    return other_kind(path) or symptom + _line_ends(path, grown=True)


def explain_data_file(path: str, needed: int, *, all_failed: bool = False) -> str:
    """Returns the cause behind a data file that is missing, is short or fails checksums."""
    actual = files.size(path)
    if actual is None:
        return f"{explain_missing(path)}: the index needs {needed:,} bytes of it"
    sizes = f"the index needs {needed:,} bytes, the file has {actual:,}"
    if actual != needed and (kind := other_kind(path)):
        return f"{kind} ({sizes})"
    if actual < needed:
        # One byte pair in 65,536 of random data is CRLF, so a conversion loses very little.
        converted = ""
        if needed - actual < needed / 4000:
            converted = _line_ends(path, grown=False)
        return f"is truncated: {sizes}{converted or '. Or the index is from another save'}"
    if actual > needed:
        cause = _line_ends(path, grown=True) or ". The index is likely from another save"
        return f"fails its checksums and is too long: {sizes}{cause}"
    if all_failed:
        return "fails its checksums: it was overwritten, or the index is likely from another save"
    return "fails a checksum: some of its bytes have changed"


def _line_ends(path: str, *, grown: bool) -> str:
    sample = files.read_or_empty(path, 0, _SAMPLE)
    pairs = sample.count(b"\r\n")
    if grown:  # Each LF has become a CRLF.
        converted = 0 < pairs == sample.count(b"\n")
    else:
        converted = pairs == 0
    if not converted:
        return ""
    return ". Its line ends were likely converted by a text-mode transfer"


def problem(path: str, cause: str, lost: Sequence[str] | None = None) -> str:
    """Returns one file's damage. `lost` is None where no tensor can be read."""
    if lost is None:
        names = "every tensor"
    else:
        names = text.some(map(text.printable, lost))
    shared = text.some(_sharers(path), 100)
    also = ""
    if shared:
        also = f" These checkpoints share the file, and are damaged too: {shared}."
    return f"{path} {cause}.\nLost: {names}.{also}"


def _sharers(path: str) -> list[str]:
    """Returns the other checkpoints that an incremental save has linked a data file into."""
    if not files.has_other_links(path):
        return []
    directory, name = files.split(path)
    prefixes = []
    for other in files.listing(directory):
        other_path = files.join(directory, other)
        prefix = layout.v2_prefix(other_path)
        if prefix and other != name and files.is_same_file(path, other_path):
            prefixes.append(prefix)
    return prefixes


def error(problems: Sequence[str], *, missing: bool = False) -> errors.CorruptCheckpointError:
    """Returns the error for `problems`. For a `missing` file, stock raises NotFoundError."""
    damage = errors.CorruptCheckpointError("\n".join(problems))
    if not missing:
        return damage
    return damage._with_tf_types(tf.errors.NotFoundError)
