"""The states of several random generators at once, and of all the global ones."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.random.noise import noise
from tf_ckpt_ext._src.storage import records
from tf_ckpt_ext._src.values import codec, generators

_KERAS_GENERATOR = "global_seed_generator"
_PYTHON_FORM = (int, [int], float | None)
_RECORD = records.Kind(
    {
        "python": _PYTHON_FORM,
        "numpy": {"bit_generator": str, "state": dict},
        "op_seeds": records.Optional(_PYTHON_FORM),
        "tensorflow": records.Optional((int, [int])),
        "keras": records.Optional((int, int)),
        "noise": records.Optional((int, {str: int})),
    }
)


class GlobalRandomState(tf.train.experimental.PythonState):
    """The global generators of Python, NumPy, TensorFlow, Keras and `tce.function`.

    A `CheckpointManager` saves them unasked. Without one, put this in a Checkpoint or a Saver.
    In a session it holds those of Python and NumPy.

    >>> checkpoint = tce.Checkpoint(random=tce.GlobalRandomState())
    >>> path, expected = checkpoint.write("runs/random"), np.random.rand()
    >>> _ = checkpoint.read(path)
    >>> np.random.rand() == expected
    True
    """

    def serialize(self) -> str:
        """Returns the generators' states as one string. A Checkpoint calls this to save."""
        return _RECORD.encode(
            python=generators.state_of(random),
            numpy=_plain(generators.state_of(np.random)),
            **(_eager_states() if tf.executing_eagerly() else {}),
        )

    def deserialize(self, string_value: str | bytes) -> None:
        """Sets the generators' states. A Checkpoint calls this to restore.

        Args:
            string_value: What `serialize` returned.

        Raises:
            CheckpointError: The string is not one that `serialize` returned.
        """
        assign(decode(string_value))


def _eager_states() -> records.Record:
    """Generators that do not exist yet stay so: making Keras's draws from Python's."""
    generator = compat.existing_global_generator()
    keras = compat.keras_global(_KERAS_GENERATOR)
    op_seeds = compat.op_seed_generator()
    return {
        "op_seeds": op_seeds and generators.state_of(op_seeds),
        "tensorflow": generator and [int(generator.algorithm), _plain(generator.state)],
        "keras": keras and _plain(keras.state),
        "noise": noise.state(),
    }


def decode(data: str | bytes) -> records.Record:
    """Tries each state on a generator of its own, so that a bad one changes none in use."""
    what = "The saved GlobalRandomState"
    saved = _RECORD.decode(data, what)
    with records.interpreting(what):
        for name in filter(saved.get, ("python", "op_seeds")):
            version, words, gauss = saved[name]
            saved[name] = generators.state_of(generators.from_state((version, tuple(words), gauss)))
        generators.from_state(saved["numpy"])
        if saved.get("tensorflow"):
            algorithm, state = saved["tensorflow"]
            saved["tensorflow"] = tf.random.Generator.from_state(state, algorithm), state
        if saved.get("noise"):
            key, counts = saved["noise"]
            np.array([key, *counts.values()], np.int64)
    return saved


def assign(saved: records.Record) -> None:
    if saved.keys() > {"python", "numpy"} and tf.executing_eagerly():  # A session saves no more.
        _assign_eager_states(saved)
    generators.set_state(np.random, saved["numpy"])
    generators.set_state(random, saved["python"])


def _assign_eager_states(saved: records.Record) -> None:
    if saved.get("tensorflow"):
        new, state = saved["tensorflow"]
        live = compat.existing_global_generator()
        if live and int(live.algorithm) == int(new.algorithm):
            live.reset(state)  # In place: traced functions hold on to it.
        else:
            tf.random.set_global_generator(new)
    keras = None
    if saved.get("keras"):
        keras = compat.keras_global(_KERAS_GENERATOR) or compat.SeedGenerator(0)
        keras.state.assign(saved["keras"])
    compat.set_keras_global(_KERAS_GENERATOR, keras)
    if saved.get("noise"):
        noise.set_state(*saved["noise"])
    if saved.get("op_seeds"):
        _rewind_op_seeds(saved["op_seeds"])


def _rewind_op_seeds(state: generators.GeneratorState) -> None:
    if op_seeds := compat.op_seed_generator():
        # Kernels are cached by their seed, and one that has run would not repeat itself.
        compat.context().clear_kernel_cache()
        generators.set_state(op_seeds, state)


@contextlib.contextmanager
def undoing_draws() -> Iterator[None]:
    """Puts back the global generators that a layer's build draws from."""
    op_seeds = compat.op_seed_generator()
    before = op_seeds and op_seeds.getstate()
    with preserving(generators.GLOBAL):
        yield
    if op_seeds and before and op_seeds.getstate() != before:
        _rewind_op_seeds(before)


def _plain(value: object) -> object:
    return tf.nest.map_structure(lambda leaf: np.asarray(leaf).tolist(), value)


def states_of(sources: Sequence[object]) -> list[codec.Json]:
    """Returns the states of some generators, comparable with `==` and fit for a State."""
    return [codec.encode(generators.state_of(source)) for source in sources]


def set_states(sources: Sequence[object], states: Sequence[codec.Json]) -> None:
    with records.interpreting("The saved state of a random generator"):
        for source, state in zip(sources, states, strict=False):
            generators.set_state(source, codec.decode(state))


@contextlib.contextmanager
def preserving(sources: Sequence[object]) -> Iterator[list[codec.Json]]:
    """Yields the states of some generators, and puts them back at the end."""
    states = states_of(sources)
    try:
        yield states
    finally:
        set_states(sources, states)
