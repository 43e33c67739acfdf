"""A checkpoint's tensors, from when they are read until they are assigned."""

from __future__ import annotations

from collections.abc import Collection, Container, Iterable, Sequence

import tensorflow as tf

from tf_ckpt_ext._src import errors
from tf_ckpt_ext._src.saveables import shares
from tf_ckpt_ext._src.saveables.options import RestoreOptions
from tf_ckpt_ext._src.storage import index, records
from tf_ckpt_ext._src.storage.bundle import Bundle, TensorRequest


class PendingValues:
    """Values are read at the call to restore, since the files may be overwritten or pruned later.

    Under a memory limit the files are held open instead. A value that was let go is read again if
    it is asked for, provided that the checkpoint is still the same. A worker gets its own values
    under the keys of the chief's.
    """

    def __init__(self, bundle: Bundle, options: RestoreOptions, *, reusable: bool = False) -> None:
        """With `reusable`, a value is kept after it has been assigned."""
        self.prefix = bundle.prefix
        self.workers = bundle.record(shares.KEY, shares.RECORD)
        self._own = shares.own_keys(self.workers, bundle.entries)
        own_entries = {key: bundle.entries[stored] for key, stored in self._own.items()}
        self.entries = bundle.entries
        if own_entries:
            self.entries = {**bundle.entries, **own_entries}
        self.options = options
        self._bundle = bundle
        self._reusable = reusable
        self._tensors: dict[tuple[str, str], tf.Tensor] = {}
        self._is_checked = False

    def _as_stored(self, requests: Iterable[TensorRequest]) -> list[TensorRequest]:
        """Returns the requests with this worker's own keys in place of the chief's."""
        if not self._own:
            return list(requests)
        return [r._replace(key=self._own.get(r.key, r.key)) for r in requests]

    def size_of(self, requests: Iterable[TensorRequest]) -> int:
        return self._bundle.size_of(self._as_stored(requests))

    def prefetch(
        self,
        requests: Sequence[TensorRequest],
        keys_for_later: Iterable[str] = (),
        spare_keys: Collection[str] = (),
    ) -> None:
        """Makes sure that `requests`, and the whole of each other key, can be had.

        `spare_keys` are unlikely to be asked for, and stay unread if the files can be held open.
        """
        if not self.options.memory_limit:
            now = {request.key for request in requests}
            later = [key for key in keys_for_later if key not in now and self.has(key)]
            self.load([*requests, *map(TensorRequest, later)])
            if spare_keys and not self._bundle.hold_open():
                self.load([TensorRequest(key) for key in spare_keys if self.has(key)])
        elif not self._is_checked and not self._tensors:
            self._bundle.pin(copy=True)
            # A quarter, because the allocator holds on to the last few batches.
            self._bundle.require_intact(self.options.memory_limit // 4)
        self._is_checked = True

    def provide(self, request: TensorRequest, tensor: tf.Tensor) -> None:
        """Takes a value that the user's own builder has read, in place of the stored one."""
        if request.slice_spec:
            shape = index.parse_slice(request.slice_spec)[0]
        else:
            shape = tuple(tensor.shape)
        self.entries[request.key] = index.Entry(tensor.dtype, shape, 0)
        self._tensors[request[:2]] = tensor

    def load(self, requests: Sequence[TensorRequest]) -> None:
        held = self._tensors
        absent = [r for r in requests if r[:2] not in held and (r.key, "") not in held]
        if not absent:
            return
        device = self.options.tensorflow.experimental_io_device
        if self._is_checked:
            self._require_same_files(absent[0].key)
        tensors = self._bundle.read(self._as_stored(absent), device)
        if self._is_checked:
            self._require_same_files(absent[0].key)
        held.update(zip([request[:2] for request in absent], tensors, strict=True))

    def _require_same_files(self, key: str) -> None:
        if not self._bundle.unchanged():
            raise errors.CheckpointError(
                f"Cannot restore {key}: it was not kept in memory, and {self.prefix} has changed "
                "or been deleted since. Attach the object before the restore, or restore again."
            )

    def has(self, key: str) -> bool:
        return key in self.entries and self.entries[key].has_all_slices

    def get(self, request: TensorRequest) -> tf.Tensor:
        tensor = self._tensors.get(request[:2])
        if tensor is not None:
            return tensor
        if (request.key, "") in self._tensors:
            return self._tensors[request.key, ""][index.parse_slice(request.slice_spec)[1]]
        self.load([request])
        return self._tensors[request[:2]]

    def text(self, key: str) -> bytes | None:
        """Returns a string entry, if there is one."""
        entry = self.entries.get(key)
        if entry is None or not entry.is_text:
            return None
        return self.get(TensorRequest(key)).numpy()

    def record(self, key: str, kind: records.Kind) -> records.Record | None:
        data = self.text(key)
        if not data:
            return None
        return kind.decode(data, f"{key} in {self.prefix}")

    def release(self, requests: Iterable[TensorRequest]) -> None:
        if self._reusable and not self.options.memory_limit:
            return
        for request in requests:
            self._tensors.pop(request[:2], None)
            if request.slice_spec:
                self._tensors.pop((request.key, ""), None)

    def keep_only(self, keys: Container[str]) -> None:
        self._tensors = {
            name: tensor
            for name, tensor in self._tensors.items()
            if name[0] in keys or name[0].startswith(records.PREFIX)
        }

    # With these, TensorFlow's restore coordinator takes this for a checkpoint reader.

    def get_variable_to_dtype_map(self) -> dict[str, tf.DType]:
        return {}

    def get_variable_to_shape_map(self) -> dict[str, list[int]]:
        return {}
