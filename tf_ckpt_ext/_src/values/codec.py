"""Plain Python values as JSON and arrays, and back again with their types. Nothing is pickled.

None, booleans, strings, floats and lists are themselves in JSON. Every other value is an object
with one field, whose name is its kind. Mutable values are numbered as they are completed, and
`{"same": n}` stands for one that has come before.
"""

from __future__ import annotations

import base64
import collections
import enum
import json
import random
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from tf_ckpt_ext._src import errors
from tf_ckpt_ext._src.values import columns, generators, named_classes

Json = Any
MAX_DEPTH = 100
MAPPINGS = (dict, collections.OrderedDict, collections.Counter, collections.defaultdict)
MUTABLE = frozenset((list, set, collections.deque, *MAPPINGS, np.ndarray, *generators.KINDS))
_MAPPINGS: dict[str, type] = {kind.__name__: kind for kind in MAPPINGS}
_SETS: dict[str, type] = {"set": set, "frozenset": frozenset}
_NUMPY_GENERATORS = {"Generator": np.random.Generator, "RandomState": np.random.RandomState}
_SUPPORTED = (
    "numbers, strings, bytes, None, enums, lists, tuples, namedtuples, dicts, sets, deques, "
    "OrderedDicts, defaultdicts, Counters, NumPy arrays and scalars, and Python's and NumPy's "
    "random generators"
)


def programs_own_factory() -> None:
    """Stands for a defaultdict's function, which only the restoring program can supply."""


# The functions of defaultdicts, by the names that they are stored under.
_FACTORIES: dict[str | None, Any] = {
    None: None,
    "": programs_own_factory,
    **{f.__name__: f for f in (bool, int, float, str, list, set, collections.deque, *MAPPINGS)},
}


def encode(value: object) -> Json:
    """Returns one value, with its arrays written into the result."""
    return Encoder(None).encode(value, "")


def decode(data: Json) -> Any:
    return Decoder(()).decode(data)


class Encoder:
    def __init__(self, arrays: list[np.ndarray] | None) -> None:
        """Arrays are appended to `arrays`, or written into the result if that is None."""
        self.version = 1  # The lowest that can hold what has been encoded.
        self._arrays = arrays
        self.numbers: dict[int, int] = {}  # Of the mutable values, by id.

    def encode(self, value: Any, path: str, depth: int = 0) -> Json:
        kind = type(value)
        if value is None or kind in (bool, str, float):
            return value
        if kind is int:  # Python refuses to write a very long integer in decimal.
            if value.bit_length() < 64:
                return value
            return {"int": hex(value)}
        if id(value) in self.numbers:
            return self._in_version_2("same", self.numbers[id(value)])
        self.require_shallow(path, depth)
        data = self._encode(value, path, depth + 1)
        if kind in MUTABLE:
            self.add_number(value)
        return data

    def add_number(self, value: object) -> None:
        self.numbers[id(value)] = len(self.numbers)

    def undo_from_here(self) -> Callable[[], None]:
        arrays = self._arrays if self._arrays is not None else []
        numbered = len(self.numbers)
        stored = len(arrays)

        def undo() -> None:
            del arrays[stored:]
            while len(self.numbers) > numbered:
                self.numbers.popitem()

        return undo

    def require_shallow(self, path: str, depth: int) -> None:
        if depth >= MAX_DEPTH:
            field = path.partition("[")[0]
            raise _refusal(field, f"contains itself, or is nested more than {MAX_DEPTH} deep")

    def _encode(self, value: Any, path: str, depth: int) -> Json:
        kind = type(value)
        if kind in (list, collections.deque):
            return self._encode_sequence(value, path, depth)
        if kind is tuple:
            return {"tuple": self._each(value, path, depth)}
        if kind in (set, frozenset):  # Sorted, so that equal states give equal files.
            return {kind.__name__: sorted(self._keys(value, path, depth), key=json.dumps)}
        if kind in MAPPINGS:
            return self._encode_mapping(value, path, depth)
        if named_classes.is_namedtuple(value) and not isinstance(value, enum.Enum):
            name = [kind.__module__, kind.__name__, list(value._fields)]
            return self._in_version_2("namedtuple", [*name, self._each(value, path, depth)])
        return self._encode_leaf(value, path)

    def _each(self, items: Iterable[object], path: str, depth: int) -> list[Json]:
        return [self.encode(item, f"{path}[{n}]", depth) for n, item in enumerate(items)]

    def _encode_sequence(self, value: Any, path: str, depth: int) -> Json:
        is_list = type(value) is list
        if self._arrays is not None and columns.pays(value):
            column = columns.encode(self, list(value), path, depth)
            return self._in_version_2("columns", [column] if is_list else [column, value.maxlen])
        if is_list:
            return self._each(value, path, depth)
        return {"deque": [self._each(value, path, depth), value.maxlen]}

    def _encode_mapping(self, value: Any, path: str, depth: int) -> Json:
        kind = type(value)
        items = [self.encode(item, f"{path}[{key!r}]", depth) for key, item in value.items()]
        content: Json = [self._keys(value, path, depth), items]
        if kind is dict:
            return {"dict": content}
        if kind is collections.defaultdict:
            content.append(_factory_name(value.default_factory))
        return self._in_version_2(kind.__name__, content)

    def _encode_leaf(self, value: Any, path: str) -> Json:
        kind = type(value)
        if kind is np.ndarray or isinstance(value, np.generic):
            return self.encode_array(value, path)
        if kind is complex:
            return {"complex": [value.real, value.imag]}
        if kind is bytes:
            return {"bytes": base64.b64encode(value).decode()}
        if isinstance(value, enum.Enum):
            member = value.value if isinstance(value, enum.Flag) else value.name
            return self._in_version_2("enum", [kind.__module__, kind.__name__, member])
        if kind is random.Random:
            version, words, gauss = generators.state_of(value)
            return {"random": [version, np.asarray(words, "<u4").tobytes().hex(), gauss]}
        if kind in _NUMPY_GENERATORS.values():
            state = generators.state_of(value)
            if state["bit_generator"] in generators.BIT_GENERATORS:
                return {kind.__name__: encode(state)}
        raise _refusal(path, f"is a {kind.__module__}.{kind.__qualname__}")

    def _keys(self, keys: Iterable[object], path: str, depth: int) -> list[Json]:
        """Each is encoded on its own, so that their order has no bearing on the numbers."""
        encoded = []
        for number, key in enumerate(keys):
            encoder = Encoder(None)
            encoded.append(encoder.encode(key, f"{path}[{number}]", depth))
            self.version = max(self.version, encoder.version)
        return encoded

    def _in_version_2(self, kind: str, content: Json) -> Json:
        self.version = 2
        return {kind: content}

    def encode_array(self, value: Any, path: str) -> Json:
        if value.dtype.hasobject:
            raise _refusal(path, "is an array of Python objects")
        if value.dtype.type.__module__ == "numpy":
            dtype = encode(np.lib.format.dtype_to_descr(value.dtype))
        else:  # Such as bfloat16.
            dtype = value.dtype.name
        header = [dtype, list(value.shape)]
        if type(value) is not np.ndarray or self._arrays is None:
            kind = "array" if type(value) is np.ndarray else "scalar"
            return {kind: [*header, base64.b64encode(np.asarray(value).tobytes()).decode()]}
        is_tensor = (
            value.dtype.kind in "biufc" and value.dtype.isnative and value.dtype.char not in "gG"
        )
        self._arrays.append(value if is_tensor else np.frombuffer(value.tobytes(), np.uint8))
        return {"array": [*header, len(self._arrays) - 1]}


def _factory_name(factory: object) -> str | None:
    return next((name for name, known in _FACTORIES.items() if factory is known), "")


def _refusal(path: str, reason: str) -> errors.CheckpointError:
    message = f"{path} {reason}. A State holds {_SUPPORTED}."
    return errors.CheckpointError(message)._with_tf_types(TypeError, ValueError)


class Decoder:
    def __init__(self, arrays: Sequence[np.ndarray]) -> None:
        self._arrays = arrays
        self.mutable: list[object] = []
        self.classes = named_classes.Finder()

    def decode(self, data: Json) -> Any:
        if isinstance(data, list):
            value = list(map(self.decode, data))
        elif not isinstance(data, dict):
            return data
        elif "same" in data:
            return self.mutable[data["same"]]
        else:
            ((kind, content),) = data.items()
            value = self._decode(kind, content)
        if type(value) in MUTABLE:
            self.mutable.append(value)
        return value

    def _decode(self, kind: str, content: Json) -> Any:
        if kind == "tuple":
            return tuple(map(self.decode, content))
        if kind in _SETS:
            return _SETS[kind](map(self._decode_key, content))
        if kind == "deque":
            return collections.deque(map(self.decode, content[0]), content[1])
        if kind == "columns":
            items = columns.decode(self, content[0])
            if len(content) == 1:
                return items
            return collections.deque(items, content[1])
        if kind in _MAPPINGS:
            return self._decode_mapping(kind, content)
        if kind == "namedtuple":
            module, name, fields, members = content
            return self.classes.namedtuple(module, name, fields, list(map(self.decode, members)))
        return self._decode_leaf(kind, content)

    def _decode_mapping(self, kind: str, content: Json) -> Any:
        keys = map(self._decode_key, content[0])
        pairs = dict(zip(keys, map(self.decode, content[1]), strict=True))
        if kind == "defaultdict":
            return collections.defaultdict(_FACTORIES[content[2]], pairs)
        return _MAPPINGS[kind](pairs)

    def _decode_leaf(self, kind: str, content: Json) -> Any:
        if kind == "array":
            return self.decode_array(*content)
        if kind == "scalar":
            return self.decode_array(*content)[()]
        if kind == "int":
            return int(content, 16)
        if kind == "complex":
            return complex(*content)
        if kind == "bytes":
            return base64.b64decode(content)
        if kind == "enum":
            return self.classes.member(*content)
        if kind == "random":
            words = np.frombuffer(bytes.fromhex(content[1]), "<u4").tolist()
            return generators.from_state((content[0], tuple(words), content[2]))
        return generators.from_state(decode(content), _NUMPY_GENERATORS[kind])

    def _decode_key(self, data: Json) -> Any:
        numbered = self.mutable
        self.mutable = []
        key = self.decode(data)
        self.mutable = numbered
        return key

    def decode_array(self, description: Json, shape: list[int], stored: str | int) -> np.ndarray:
        if not self._arrays and not isinstance(stored, str):
            raise errors.CheckpointError(
                "The saved State has arrays, which only tf_ckpt_ext's classes restore, and only "
                "eagerly."
            )
        dtype = np.lib.format.descr_to_dtype(self._decode_key(description))
        if isinstance(stored, str):
            raw = base64.b64decode(stored)
        else:
            raw = self._arrays[stored].tobytes()
        if not raw or not dtype.itemsize:  # An empty NumPy string has no size, and yet has bytes.
            return np.zeros(shape, dtype)
        return np.frombuffer(raw, dtype).reshape(shape).copy()
