"""The facts that the command shows, for checkpoints and snapshots alike."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tf_ckpt_ext._src import compat, errors
from tf_ckpt_ext._src.objects import object_graph
from tf_ckpt_ext._src.restore import saved_graph
from tf_ckpt_ext._src.saveables import naming
from tf_ckpt_ext._src.snapshots import loading
from tf_ckpt_ext._src.storage import files
from tf_ckpt_ext._src.storage.bundle import Bundle, TensorRequest
from tf_ckpt_ext._src.verification import ProgressCallback
from tf_ckpt_ext._src.warm_start.keras_files import KerasFile

Row = dict[str, Any]
_CHUNK = 1 << 22  # Elements converted to float64 at a time.


def snapshot(path: str) -> Row:
    stored = loading.inspect(path)
    return {
        "snapshot": path,
        "elements": stored.elements,
        "element_spec": str(stored.element_spec),
        "compression": stored.compression or None,
        "files": len(stored.data_files),
        "size": sum(files.size_or_zero(file) for file in stored.data_files),
    }


def tensors(
    bundle: Bundle, pattern: re.Pattern[str], stats: bool, progress: ProgressCallback
) -> list[Row]:
    rows = []
    names = _variable_names(bundle)
    keys = []
    for key in sorted(bundle.entries):
        if pattern.search(key) or pattern.search(names.get(key, key)):
            keys.append(key)
    for done, key in enumerate(keys):
        entry = bundle.entries[key]
        row = {
            "name": key,
            "dtype": entry.dtype.name,
            "shape": list(entry.shape),
            "size": entry.size,
        }
        if key in names:
            row["variable"] = names[key]
        if stats:
            progress(bundle.prefix, done, len(keys))
            row.update(_stats(_numbers(bundle, key)))
        rows.append(row)
    return rows


def _variable_names(bundle: Bundle) -> dict[str, str]:
    """Returns the names that the user knows a file's variables by, by key."""
    if not isinstance(bundle, KerasFile):
        names = saved_graph.variable_names(bundle)
        return {key: name for key, name in names.items() if name not in ("", "Variable")}
    names = {}
    for key in bundle.entries:
        group, _, position = key.rpartition("/")
        if layer_name := bundle.groups.get(group):
            names[key] = f"{layer_name}/{position}"
    return names


class NoSuchTensor(errors.CheckpointError):
    """The user has named a tensor that cannot be shown."""


def values(bundle: Bundle, name: str) -> np.ndarray:
    key = _key_for(bundle, name)
    if not bundle.entries[key].dtype.is_numpy_compatible or not bundle.entries[key].has_all_slices:
        raise NoSuchTensor(f"{key} has no values that can be shown.")
    return np.asarray(bundle.read([TensorRequest(key)])[0].numpy())


def _key_for(bundle: Bundle, name: str) -> str:
    """Finds a tensor by its key, its path or its variable's name."""
    for key in (name, name + naming.VARIABLE_SUFFIX):
        if key in bundle.entries:
            return key
    keys = [key for key, known in _variable_names(bundle).items() if known == name]
    if len(keys) != 1 or keys[0] not in bundle.entries:
        raise NoSuchTensor(f"{bundle.prefix} has no tensor {name}. `tf-ckpt show` lists them.")
    return keys[0]


def _parts(bundle: Bundle, key: str) -> list[tf.Tensor]:
    slices = [""] if bundle.entries[key].has_all_slices else bundle.entries[key].slices
    return bundle.read([TensorRequest(key, slice_spec) for slice_spec in slices])


def _numbers(bundle: Bundle, key: str) -> np.ndarray | None:
    dtype = bundle.entries[key].dtype
    if not (dtype.is_floating or dtype.is_integer or dtype.is_complex or dtype.is_bool):
        return None
    flat = [compat.numpy_view(part).ravel() for part in _parts(bundle, key)]
    if len(flat) == 1:
        return flat[0]
    return np.concatenate(flat)


def _encoded(bundle: Bundle, key: str) -> list[bytes]:
    return [tf.io.serialize_tensor(part).numpy() for part in _parts(bundle, key)]


def _wide(chunk: np.ndarray) -> np.ndarray:
    return chunk.astype(np.complex128 if np.iscomplexobj(chunk) else np.float64)


def _stats(numbers: np.ndarray | None) -> Row:
    if numbers is None or np.iscomplexobj(numbers):
        return dict.fromkeys(["min", "max", "mean", "nans"])
    low = math.inf
    high = -math.inf
    total = 0.0
    count = 0
    with np.errstate(all="ignore"):
        for start in range(0, numbers.size, _CHUNK):
            chunk = _wide(numbers[start : start + _CHUNK])
            chunk = chunk[~np.isnan(chunk)]
            low = chunk.min(initial=low)
            high = chunk.max(initial=high)
            total += chunk.sum()
            count += chunk.size
    nans = numbers.size - count
    if not count:
        return {"min": None, "max": None, "mean": None, "nans": nans}
    return {"min": float(low), "max": float(high), "mean": float(total / count), "nans": nans}


def difference(old: Bundle, new: Bundle, progress: ProgressCallback) -> Row:
    old_keys = _comparable_keys(old)
    new_keys = _comparable_keys(new)
    shared = sorted(old_keys & new_keys)
    changed: list[Row] = []
    for done, key in enumerate(shared):
        progress(new.prefix, done, len(shared))
        if change := _change(old, new, key):
            changed.append({"name": key, **change})
    iterators = sorted((old.entries.keys() & new.entries.keys()) - old_keys - new_keys)
    names = {**_variable_names(old), **_variable_names(new)}
    different = (old_keys ^ new_keys).union(change["name"] for change in changed)
    return {
        "added": sorted(new_keys - old_keys),
        "removed": sorted(old_keys - new_keys),
        "changed": changed,
        "passed_over": [
            key for key in iterators if old.entries[key].checksum != new.entries[key].checksum
        ],
        "variables": {key: names[key] for key in sorted(different) if key in names},
    }


def _comparable_keys(bundle: Bundle) -> set[str]:
    return {key for key in bundle.entries if not is_iterator_state(bundle, key)}


def is_iterator_state(bundle: Bundle, key: str) -> bool:
    """Such bytes vary with what the pipeline had read ahead, also at one and the same position."""
    return bundle.entries[key].dtype == tf.variant or key.endswith("_ANCHOR")


def _change(old: Bundle, new: Bundle, key: str) -> Row:
    """Says how a tensor differs between two checkpoints. Empty if it does not."""
    before = old.entries[key]
    after = new.entries[key]
    if before.shape != after.shape:
        return {"shape": [list(before.shape), list(after.shape)]}
    if before.dtype != after.dtype:
        return {"dtype": [before.dtype.name, after.dtype.name]}
    if key == object_graph.KEY:
        return {}
    old_numbers = _numbers(old, key)
    new_numbers = _numbers(new, key)
    if old_numbers is None or new_numbers is None or old_numbers.size != new_numbers.size:
        if _encoded(old, key) == _encoded(new, key):
            return {}
        return {"largest_difference": None}
    gaps = list(_largest_gaps(old_numbers, new_numbers))
    if not gaps:
        return {}
    return {"largest_difference": float(np.max(gaps))}


def _largest_gaps(before: np.ndarray, after: np.ndarray) -> Iterator[float]:
    """Yields the largest difference in each chunk that has any."""
    for start in range(0, before.size, _CHUNK):
        a = before[start : start + _CHUNK]
        b = after[start : start + _CHUNK]
        differs = (a != b) & ~((a != a) & (b != b))  # NaN in the same place is no change.
        if differs.any():
            yield float(_distances(a[differs], b[differs]).max())


@np.errstate(all="ignore")
def _distances(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if a.dtype.kind in "iu":  # Large integers differ by less than a float shows.
        return np.maximum(a, b).astype(np.uint64) - np.minimum(a, b).astype(np.uint64)
    return np.abs(_wide(a) - _wide(b))
