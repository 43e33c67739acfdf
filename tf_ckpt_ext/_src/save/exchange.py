"""Brings to the chief's checkpoint the values in which other workers and replicas differ."""

from __future__ import annotations

import base64
import collections
import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from tf_ckpt_ext._src import compat, errors
from tf_ckpt_ext._src.runtime import cluster, digests
from tf_ckpt_ext._src.saveables import capture, naming, replicas, shares
from tf_ckpt_ext._src.storage import writing
from tf_ckpt_ext._src.storage.writing import Value

MOST_BYTES = 64 << 20  # From each worker. They pass through TensorFlow's coordination service.
_PATIENCE_SECONDS = 120.0
_Sent = dict[str, list[tuple[int, str]]]  # By key: each tensor's dtype and its encoded content.


@dataclasses.dataclass
class Exchange:
    """It is filled at the capture, and runs before the write. Then `added` has its result."""

    # By key: this worker's copies of a distributed variable, after the value that stands for all.
    copies: dict[str, list[tf.Tensor]] = dataclasses.field(default_factory=dict)
    own: dict[str, tf.Tensor] = dataclasses.field(default_factory=dict)  # The other values.
    error: Exception | None = None  # Of the capture.
    added: list[Value] = dataclasses.field(default_factory=list)

    def add(self, saveables: Iterable[compat.SaveableObject], values: Sequence[Value]) -> None:
        distributed = {}
        for saveable in saveables:
            if (variable := replicas.variable_of(saveable)) is not None:
                distributed[saveable.specs[0].name] = variable
        if not distributed and cluster.workers() == 1:
            return
        for key, slice_spec, tensor, _ in values:
            if key not in distributed:
                if not slice_spec:
                    self.own[key] = tensor
            elif not distributed[key].trainable:
                self.copies[key] = [tensor, *replicas.read(distributed[key], tensor)]

    def announce(self, name: str) -> None:
        """Takes this save's turn among the workers' decisions, on the caller's thread."""
        self._offer = cluster.Decision(f"save/{name}")
        self._answer = cluster.Decision(f"state/{name}")

    def run(self) -> None:
        """The chief offers its digests, and each other worker answers with what differs."""
        if self._offer.count == 1:
            self._conclude([None])
            return
        chiefs = self._offer.make(self._digests)
        share = functools.partial(self._share, chiefs)
        self._answer.make_from_all(share, self._conclude, _PATIENCE_SECONDS)

    def _digests(self) -> dict[str, str]:
        if self.error:
            raise self.error
        tensors = {**self.own, **{key: rows[0] for key, rows in self.copies.items()}}
        return {key: _digest(tensor) for key, tensor in tensors.items()}

    def _share(self, chiefs: Mapping[str, str]) -> _Sent:
        """Returns what is not as the chief has it."""
        if self._offer.is_ours:
            return {}
        differing = {key for key, digest in self._digests().items() if digest != chiefs.get(key)}
        shares_by_key = {key: [self.own[key]] for key in differing & self.own.keys()}
        for key, (saved, *rows) in self.copies.items():
            if key in differing or _differ(saved, rows):
                shares_by_key[key] = rows
        encoded = {key: list(map(_encode, tensors)) for key, tensors in shares_by_key.items()}
        _refuse_too_large(encoded)
        return encoded

    def _conclude(self, results: Sequence[Any]) -> None:
        """On the chief: makes the values to add from what each worker has sent."""
        sent = results[1:]
        workers = len(results)
        added = {}
        for key, (saved, *rows) in self.copies.items():
            if any(key in theirs for theirs in sent) or _differ(saved, rows):
                added[replicas.PREFIX + key] = _stack_copies(key, saved, rows, sent)
        keys = set()
        for rank, theirs in enumerate(sent, 1):
            for key in sorted(theirs.keys() - self.copies.keys()):
                added[shares.key_for(rank, key)] = _decode(theirs[key][0])
                keys.add(key)
        self.added = capture.variable_values(list(added), list(added.values()))
        if workers > 1:
            record = shares.RECORD.encode(workers=workers, keys=sorted(keys))
            self.added += capture.strings({shares.KEY: record})


def _stack_copies(
    key: str, saved: tf.Tensor, chiefs: Sequence[tf.Tensor], sent: Sequence[_Sent]
) -> tf.Tensor:
    """Returns a row for each replica. A worker that has sent none has the `saved` value in all."""
    rows = list(chiefs)
    for theirs in sent:
        if key in theirs:
            rows += [_decode(row) for row in theirs[key]]
        else:
            rows += [saved] * len(chiefs)
    with compat.eagerly_on():
        return tf.stack(rows)


def _refuse_too_large(encoded: _Sent) -> None:
    sizes: collections.Counter[str] = collections.Counter()
    for key, parts in encoded.items():
        owner = naming.path_of(key).partition("_array_")[0]
        sizes[owner] += sum(len(data) * 3 // 4 for _, data in parts)
    if sizes.total() > MOST_BYTES:
        largest, _ = sizes.most_common(1)[0]
        raise errors.CheckpointError(
            f"Its state differs from the chief's in {sizes.total():,} bytes, most of all in "
            f"{largest}, and a checkpoint takes {MOST_BYTES:,} from each worker. Nothing was "
            "saved. Make variables under strategy.scope(), and keep large state that is each "
            "worker's own in a tf.train.Checkpoint, with a directory for each worker."
        )


def _differ(saved: tf.Tensor, rows: Sequence[tf.Tensor]) -> bool:
    return any(row is not saved and _digest(row) != _digest(saved) for row in rows)


def _digest(tensor: tf.Tensor) -> str:
    with compat.eagerly_on():
        is_plain = tensor.dtype != tf.variant and writing.size_of(tensor)
        content = tensor if is_plain else tf.io.serialize_tensor(tensor)
        return f"{tensor.dtype.name}{tensor.shape}{digests.fingerprint(content).hex()}"


def _encode(tensor: tf.Tensor) -> tuple[int, str]:
    with compat.eagerly_on():
        data = tf.io.serialize_tensor(tensor).numpy()
    return tensor.dtype.as_datatype_enum, base64.b64encode(data).decode()


def _decode(sent: tuple[int, str]) -> tf.Tensor:
    with compat.eagerly_on():
        return tf.io.parse_tensor(base64.b64decode(sent[1]), tf.as_dtype(sent[0]))
