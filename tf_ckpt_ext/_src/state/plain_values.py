"""Plain Python values as JSON and arrays, and back again with their types. Nothing is pickled.

None, booleans, strings, floats and lists are themselves in JSON. Every other value is an object
with one field, whose name is its kind.
"""

from __future__ import annotations

import base64
import collections
import json
import random
from collections.abc import Sequence
from typing import Any

import numpy as np

from tf_ckpt_ext._src import errors
from tf_ckpt_ext._src.state import generators

Json = Any
_SEQUENCES: dict[str, type] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_NUMPY_GENERATORS = {"Generator": np.random.Generator, "RandomState": np.random.RandomState}
_SUPPORTED = (
    "numbers, strings, bytes, None, lists, tuples, dicts, sets, deques, NumPy arrays and scalars, "
    "and Python's and NumPy's random generators"
)


def encode(value: Any, path: str, arrays: list[np.ndarray] | None) -> Json:
    """Arrays are appended to `arrays`, or written into the result if that is None."""
    try:
        return _encode(value, path, arrays)
    except RecursionError:
        raise _refusal(path, "contains itself, or is nested too deeply") from None


def _encode(value: Any, path: str, arrays: list[np.ndarray] | None) -> Json:
    def each(items: Any, into: list[np.ndarray] | None = arrays) -> list[Json]:
        return [_encode(item, f"{path}[{n}]", into) for n, item in enumerate(items)]

    kind = type(value)
    if value is None or kind in (bool, str, float):
        return value
    if kind is int:  # Python refuses to write a very long integer in decimal.
        return value if value.bit_length() < 64 else {"int": hex(value)}
    if kind is complex:
        return {"complex": [value.real, value.imag]}
    if kind is bytes:
        return {"bytes": base64.b64encode(value).decode()}
    if kind is list:
        return each(value)
    if kind is tuple:
        return {"tuple": each(value)}
    if kind in (set, frozenset):  # Sorted, so that equal states give equal files.
        return {kind.__name__: sorted(each(value), key=json.dumps)}
    if kind is collections.deque:
        return {"deque": [each(value), value.maxlen]}
    if kind is dict:
        items = [_encode(item, f"{path}[{key!r}]", arrays) for key, item in value.items()]
        return {"dict": [each(value), items]}
    if kind is np.ndarray or isinstance(value, np.generic):
        return _encode_array(value, path, arrays)
    if kind is random.Random:
        version, words, gauss = value.getstate()
        return {"random": [version, np.asarray(words, "<u4").tobytes().hex(), gauss]}
    if kind in _NUMPY_GENERATORS.values():
        state = generators.state_of(value)
        if state["bit_generator"] in generators.BIT_GENERATORS:
            return {kind.__name__: _encode(state, path, None)}
    raise _refusal(path, f"is a {kind.__module__}.{kind.__qualname__}")


def _encode_array(value: Any, path: str, arrays: list[np.ndarray] | None) -> Json:
    if value.dtype.hasobject:
        raise _refusal(path, "is an array of Python objects")
    is_extension = value.dtype.type.__module__ != "numpy"  # Such as bfloat16.
    dtype = value.dtype.name if is_extension else np.lib.format.dtype_to_descr(value.dtype)
    header = [_encode(dtype, path, None), list(value.shape)]
    if type(value) is not np.ndarray or arrays is None:
        kind = "array" if type(value) is np.ndarray else "scalar"
        return {kind: [*header, base64.b64encode(np.asarray(value).tobytes()).decode()]}
    is_tensor = (
        value.dtype.kind in "biufc" and value.dtype.isnative and value.dtype.char not in "gG"
    )
    arrays.append(value if is_tensor else np.frombuffer(value.tobytes(), np.uint8))
    return {"array": [*header, len(arrays) - 1]}


def _refusal(path: str, reason: str) -> errors.CheckpointError:
    message = f"{path} {reason}. A State holds {_SUPPORTED}."
    return errors.CheckpointError(message)._with_tf_types(TypeError, ValueError)


def decode(data: Json, arrays: Sequence[np.ndarray]) -> Any:
    if isinstance(data, list):
        return [decode(item, arrays) for item in data]
    if not isinstance(data, dict):
        return data
    ((kind, content),) = data.items()
    if kind == "int":
        return int(content, 16)
    if kind == "complex":
        return complex(*content)
    if kind == "bytes":
        return base64.b64decode(content)
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](decode(content, arrays))
    if kind == "deque":
        return collections.deque(decode(content[0], arrays), content[1])
    if kind == "dict":
        return dict(zip(*decode(content, arrays), strict=True))
    if kind in ("array", "scalar"):
        description, shape, stored = decode(content, arrays)
        dtype = np.lib.format.descr_to_dtype(description)
        if not arrays and not isinstance(stored, str):
            raise errors.CheckpointError(
                "The saved State has arrays, which only tf_ckpt_ext's classes restore, and only "
                "eagerly."
            )
        raw = base64.b64decode(stored) if isinstance(stored, str) else arrays[stored].tobytes()
        array = np.frombuffer(raw, dtype).reshape(shape).copy() if raw else np.zeros(shape, dtype)
        return array if kind == "array" else array[()]
    if kind == "random":
        words = np.frombuffer(bytes.fromhex(content[1]), "<u4").tolist()
        return generators.from_state((content[0], tuple(words), content[2]))
    return generators.from_state(decode(content, ()), _NUMPY_GENERATORS[kind])


def with_live_generators(saved: Any, live: Any) -> Any:
    """Returns `saved`, but with each generator's state put into the live one in its place."""
    if type(saved) is not type(live):
        return saved
    if isinstance(saved, generators.KINDS):
        state = generators.state_of(saved)
        is_numpy = isinstance(state, dict)
        if is_numpy and state["bit_generator"] != generators.state_of(live)["bit_generator"]:
            return saved
        generators.set_state(live, state)
        return live
    if type(saved) is dict:
        return {key: with_live_generators(item, live.get(key)) for key, item in saved.items()}
    if type(saved) in (list, tuple, collections.deque) and live:
        items = [*map(with_live_generators, saved, live), *list(saved)[len(live) :]]
        is_deque = type(saved) is collections.deque
        return collections.deque(items, saved.maxlen) if is_deque else type(saved)(items)
    return saved
