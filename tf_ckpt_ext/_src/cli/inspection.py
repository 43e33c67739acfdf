"""The facts that the command shows, for checkpoints and snapshots alike."""

from __future__ import annotations

import math
import re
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
    keys = [
        k for k in sorted(bundle.entries) if pattern.search(k) or pattern.search(names.get(k, k))
    ]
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
    """By key, the names that the user knows the variables of an object-based checkpoint by."""
    if isinstance(bundle, KerasFile):
        places = {key: key.rpartition("/") for key in bundle.entries}
        return {k: f"{n}/{p[2]}" for k, p in places.items() if (n := bundle.groups.get(p[0]))}
    names = saved_graph.variable_names(bundle)
    return {key: name for key, name in names.items() if name not in ("", "Variable")}


class NoSuchTensor(errors.CheckpointError):
    """The user has named a tensor that cannot be shown."""


def values(bundle: Bundle, key: str) -> np.ndarray:
    if key not in bundle.entries and key + naming.VARIABLE_SUFFIX in bundle.entries:
        key += naming.VARIABLE_SUFFIX
    named = [stored for stored, name in _variable_names(bundle).items() if name == key]
    if key not in bundle.entries and len(named) == 1:
        key = named[0]
    if key not in bundle.entries:
        raise NoSuchTensor(f"{bundle.prefix} has no tensor {key}. `tf-ckpt show` lists them.")
    if not bundle.entries[key].dtype.is_numpy_compatible or not bundle.has_all_slices(key):
        raise NoSuchTensor(f"{key} has no values that can be shown.")
    return np.asarray(bundle.read([TensorRequest(key)])[0].numpy())


def _parts(bundle: Bundle, key: str) -> list[tf.Tensor]:
    slices = [""] if bundle.has_all_slices(key) else bundle.entries[key].slices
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
        before = old.entries[key]
        after = new.entries[key]
        if before.shape != after.shape:
            changed.append({"name": key, "shape": [list(before.shape), list(after.shape)]})
        elif before.dtype != after.dtype:
            changed.append({"name": key, "dtype": [before.dtype.name, after.dtype.name]})
        elif key != object_graph.KEY and (change := _change(old, new, key)) is not None:
            changed.append({"name": key, "largest_difference": None if change is True else change})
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


def _change(old: Bundle, new: Bundle, key: str) -> float | bool | None:
    """Returns None if the values are equal.

    Else their largest difference, or True if not numbers.
    """
    before = _numbers(old, key)
    after = _numbers(new, key)
    if before is None or after is None or before.size != after.size:
        if _encoded(old, key) == _encoded(new, key):
            return None
        return True
    largest = None
    with np.errstate(all="ignore"):
        for start in range(0, before.size, _CHUNK):
            a = before[start : start + _CHUNK]
            b = after[start : start + _CHUNK]
            differs = (a != b) & ~((a != a) & (b != b))  # NaN in the same place is no change.
            if differs.any():
                a = a[differs]
                b = b[differs]
                exact = a.dtype.kind in "iu"  # Large integers differ by less than a float shows.
                if exact:
                    gaps = np.maximum(a, b).astype(np.uint64) - np.minimum(a, b).astype(np.uint64)
                else:
                    gaps = np.abs(_wide(a) - _wide(b))
                largest = float(np.max([gaps.max(), largest or 0]))
    return largest
