"""What a dataset snapshot's files say about it, checked as far as they allow."""

from __future__ import annotations

import dataclasses
import itertools
import re

import tensorflow as tf
from google.protobuf import text_format
from google.protobuf.message import DecodeError

from tf_ckpt_ext._src import compat, errors
from tf_ckpt_ext._src.data.inspection import graphs
from tf_ckpt_ext._src.runtime import text
from tf_ckpt_ext._src.storage import files, index, layout, records

METADATA = layout.SNAPSHOT_METADATA
SPEC = "dataset_spec.pb"
MANIFEST = layout.SNAPSHOT_MANIFEST
MANIFEST_RECORD = records.Kind({"element_spec": str, "sizes": {str: int}, "digest": str | None})
FIRST_FILE = "00000000.snapshot"
_SHARD_FILE = re.compile(r"\d+\.snapshot")
_CHUNK = re.compile(r"chunk_(\d+)_(\d+)_(\d+)")
_ONE_FOR_ONE = {"map", "prefetch", "shuffle", "cache", "assert_cardinality"}


class Unfinished(Exception):
    """The snapshot may still appear. Holds the reason why it cannot be loaded yet."""


@dataclasses.dataclass(frozen=True)
class Snapshot:
    path: str
    element_spec: object  # None if the files do not say.
    dtypes: list[tf.DType] | None
    compression: str  # Empty for none.
    elements: int | None  # None if the files do not say.
    parts: list[str]  # Shard folders, or for a distributed snapshot chunk files.
    files_by_part: list[list[str]]
    distributed: bool = False
    digest: str | None = None  # Of its content, if its manifest has one.

    @property
    def data_files(self) -> list[str]:
        return list(itertools.chain.from_iterable(self.files_by_part))

    @property
    def is_split(self) -> bool:
        """Whether `Dataset.save` started new files at its checkpoints."""
        names = {files.split(file)[1] for file in self.data_files}
        return not self.distributed and not names <= {FIRST_FILE}


def is_snapshot(path: str) -> bool:
    return bool({METADATA, SPEC} & set(files.listing(path)))


def failure(path: str, cause: str) -> errors.SnapshotError:
    return errors.SnapshotError(f"Failed to load tf.data snapshot at {path}. {cause}")


def inspect(path: str) -> Snapshot:
    names = files.listing(path)
    if layout.SNAPSHOT_ERROR in names:
        raw = files.read_or_empty(files.join(path, layout.SNAPSHOT_ERROR)).decode(errors="replace")
        raise failure(
            path, f"The save job failed to write it. Status: {text.printable(raw.strip())}"
        )
    if not files.is_directory(path):
        raise Unfinished("The directory does not exist (not found).")
    recorded = files.read(files.join(path, METADATA))
    if recorded is None:
        raise Unfinished(f"It has no {METADATA}: it is no snapshot, or has not finished.")
    try:
        if recorded.lstrip().startswith((b"element_spec", b"compression")):
            return _distributed(path, recorded, names)
        return _local(path, compat.SnapshotMetadataRecord.FromString(recorded))
    except (DecodeError, text_format.ParseError, UnicodeDecodeError, TypeError) as error:
        raise failure(path, f"{METADATA} is damaged: {error}") from None


def _element_spec(path: str, encoded: bytes | None) -> object:
    if encoded is None:
        return None
    try:
        spec = compat.parse_element_spec(encoded)
        compat.flat_structure(spec)
    except Exception as error:  # TensorFlow's decoder has no one type for bad input.
        raise failure(path, f"Its element spec is damaged: {error}") from None
    return spec


def _local(path: str, record: compat.SnapshotMetadataRecord) -> Snapshot:
    elements = record.num_elements
    if elements == tf.data.UNKNOWN_CARDINALITY:  # What Dataset.save writes with checkpoint_args.
        elements = None
    if not record.run_id.isdigit() or record.version != 2 or (elements or 0) < 0:
        raise failure(path, f"{METADATA} is damaged, or not from Dataset.save.")
    if not record.finalized:
        raise Unfinished("The save job has not finished: it runs, failed or was killed.")
    run = files.join(path, record.run_id)
    spec, digest = _check_manifest(path, run)
    shards = [files.join(run, name) for name in files.listing(run) if name.endswith(".shard")]
    if elements and not shards:
        raise failure(path, f"All shards of its {elements:,} elements are missing.")
    files_by_shard = [_files_of_shard(path, shard) for shard in shards]
    return Snapshot(
        path,
        _element_spec(path, spec or files.read(files.join(path, SPEC))),
        [tf.as_dtype(dtype) for dtype in record.dtype],
        _compression(files_by_shard[0][0]) if shards else "",
        elements,
        shards,
        files_by_shard,
        digest=digest,
    )


def _files_of_shard(path: str, shard: str) -> list[str]:
    names = [name for name in files.listing(shard) if _SHARD_FILE.fullmatch(name)]
    paths = [files.join(shard, name) for name in names or [FIRST_FILE]]
    _require_content(path, paths)
    return paths


def _check_manifest(path: str, run: str) -> tuple[bytes | None, str | None]:
    """If `save_dataset` wrote this run: checks its files' sizes, and returns spec and digest."""
    manifest = files.join(run, MANIFEST)
    if (data := files.read(manifest)) is None:
        return None, None
    try:
        fields = MANIFEST_RECORD.decode(data, "It")
        spec = bytes.fromhex(fields["element_spec"])
        sizes = {files.join(run, name): int(size) for name, size in fields["sizes"].items()}
    except (errors.CheckpointError, ValueError) as error:
        raise failure(path, f"{manifest} cannot be read. {error}") from None
    for file, size in sizes.items():
        if (actual := files.size(file)) != size:
            now = "is missing" if actual is None else f"has {actual:,}"
            raise failure(path, f"{file} had {size:,} bytes and {now}.")
    return spec, fields.get("digest")


def _compression(path: str) -> str:
    """TensorFlow does not record it. A plain record file starts with a length and its checksum."""
    head = files.read_or_empty(path, 0, 12)
    if index.checksum(head[:8]) == head[8:]:
        return ""
    if head[:2] == b"\x1f\x8b":
        return "GZIP"
    if head[:1] == b"\x78":
        return "ZLIB"
    return "SNAPPY"


def _require_content(path: str, data_files: list[str]) -> None:
    for file in data_files:
        if not (size := files.size(file)):
            raise failure(path, f"{file} is {'missing' if size is None else 'empty'}.")


def _distributed(path: str, recorded: bytes, names: list[str]) -> Snapshot:
    proto = text_format.Parse(recorded.decode(), compat.DistributedSnapshotMetadata())
    if "DONE" not in names:
        raise Unfinished("The save job has not finished: it is running, or was killed.")
    chunks = _chunks(path)
    elements = sum(count for _, _, count in chunks)
    expected = _source_size(path)
    if expected is not None and elements < expected:
        raise failure(path, f"A chunk is missing: it has {elements:,} of {expected:,} elements.")
    parts = [files.join(path, "chunks", chunks[key]) for key in sorted(chunks) if key[2]]
    spec = _element_spec(path, proto.element_spec)
    _require_content(path, parts)
    by_part = [[part] for part in parts]
    return Snapshot(path, spec, None, proto.compression, elements, parts, by_part, distributed=True)


def _chunks(path: str) -> dict[tuple[int, int, int], str]:
    """Returns the chunks' names, by stream, number and count of elements. A gap is an error."""
    chunks = {}
    for name in files.listing(files.join(path, "chunks")):
        if match := _CHUNK.fullmatch(name):
            chunks[int(match[1]), int(match[2]), int(match[3])] = name
    present = {(stream, number) for stream, number, _ in chunks}
    for stream, number in sorted(present):
        if number and (stream, number - 1) not in present:
            raise failure(path, f"Chunk {number - 1} of stream {stream} is missing.")
    return chunks


def _source_size(path: str) -> int | None:
    """The service records no total, but for a simple pipeline its graph shows one, unrun."""
    data = files.read_or_empty(files.join(path, "dataset_def.proto"))
    try:
        length, start = index.varint(data, 1)  # The graph is the message's first field.
        graph = graphs.parse(data[start : start + length])
        if graph is None:
            return None
        (source, _), *rest = graph.stages
    except (IndexError, ValueError, DecodeError):
        return None
    if not _ONE_FOR_ONE.issuperset(graphs.stage_name(node) for node, _ in rest):
        return None
    if source.op == "RangeDataset":
        return len(range(*(graph.constant(source, name) for name in ("start", "stop", "step"))))
    slices = graph.constant(source, "components")
    if source.op != "TensorSliceDataset" or slices is None:
        return None
    return len(slices)
