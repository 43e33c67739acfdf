"""A checkpoint's tensors, read at the call to restore and held until their variables exist."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from tf_ckpt_ext._src.state import assignment, checks
from tf_ckpt_ext._src.storage import index, metadata
from tf_ckpt_ext._src.storage.bundle import Bundle, TensorRequest


class PendingValues:
    """Once filled it never looks at the files again: they may be overwritten or pruned by then."""

    def __init__(self, bundle: Bundle) -> None:
        self.prefix = bundle.prefix
        self.entries = bundle.entries
        self._tensors: dict[tuple[str, str], tf.Tensor] = {}

    def fill(
        self,
        bundle: Bundle,
        wanted: Sequence[checks.TensorRequest],
        later: Iterable[str],
        io_device: str | None,
    ) -> None:
        """Reads `wanted`, and whole the keys in `later`."""
        requests = [TensorRequest(want.key, want.slice_spec, host=want.host) for want in wanted]
        now = {want.key for want in wanted}
        requests += [TensorRequest(key) for key in later if key not in now and bundle.is_whole(key)]
        tensors = bundle.read(requests, io_device)
        self._tensors = {request[:2]: t for request, t in zip(requests, tensors, strict=True)}

    def has(self, key: str) -> bool:
        return (key, "") in self._tensors

    def get(self, key: str, slice_spec: str = "") -> tf.Tensor:
        tensor = self._tensors.get((key, slice_spec))
        if tensor is None:
            return self._tensors[key, ""][index.parse_slice(slice_spec)[1]]
        return tensor

    def step(
        self, saveable: Any, wants: Sequence[checks.TensorRequest], on_change: str
    ) -> assignment.Step:
        tensors = [self.get(want.key, want.slice_spec) for want in wants]
        return assignment.step(saveable, tensors, self._note, on_change)

    def release(self, wanted: Iterable[checks.TensorRequest]) -> None:
        for want in wanted:
            self._tensors.pop((want.key, want.slice_spec), None)
            if want.slice_spec:
                self._tensors.pop((want.key, ""), None)

    def _note(self, key: str) -> Any:
        data = self.get(key).numpy() if self.has(key) else None
        return metadata.decode(data, f"{key} in {self.prefix}") if data else None

    # With these, stock's restore coordinator takes this for a checkpoint reader.

    def get_variable_to_dtype_map(self) -> dict[str, tf.DType]:
        return {}

    def get_variable_to_shape_map(self) -> dict[str, list[int]]:
        return {}
