"""The global random generators, as one checkpointable object."""

from __future__ import annotations

import random
from typing import Any

import numpy as np
import tensorflow as tf

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.storage import metadata

_KERAS_GENERATOR = "global_seed_generator"
_PYTHON_FORM = (int, [int], float | None)
_FORM: metadata.Form = {
    "python": _PYTHON_FORM,
    "numpy": {"bit_generator": str, "state": dict},
    "op_seeds": metadata.Optional(_PYTHON_FORM),
    "tensorflow": metadata.Optional((int, [int])),
    "keras": metadata.Optional((int, int)),
}


class GlobalRandomState(tf.train.experimental.PythonState):
    """The global generators of Python, NumPy, TensorFlow and Keras. Put one in a Checkpoint.

    The counters inside stateful ops, such as `tf.random.normal` in a `tf.function`, are out of
    anyone's reach: draw from a `tf.random.Generator` or a Keras layer there.

    >>> checkpoint = tce.Checkpoint(random=tce.GlobalRandomState())
    >>> path, expected = checkpoint.write("runs/random"), np.random.rand()
    >>> _ = checkpoint.read(path)
    >>> np.random.rand() == expected
    True
    """

    def serialize(self) -> str:
        """Returns the generators' states as one string. A Checkpoint calls this to save."""
        # Generators that do not exist yet stay so: making Keras's draws from Python's.
        generator = compat.existing_global_generator()
        keras = compat.keras_global(_KERAS_GENERATOR)
        op_seeds = _op_seeds()
        return metadata.encode(
            python=random.getstate(),
            numpy=_plain(np.random.get_state(legacy=False)),
            op_seeds=op_seeds and op_seeds.getstate(),
            tensorflow=generator and [int(generator.algorithm), _plain(generator.state)],
            keras=keras and _plain(keras.state),
        )

    def deserialize(self, string_value: str | bytes) -> None:
        """Sets the generators' states. A Checkpoint calls this to restore.

        Args:
            string_value: What `serialize` returned.

        Raises:
            CheckpointError: The string is not one that `serialize` returned.
        """
        saved = metadata.decode(string_value, "The saved GlobalRandomState", _FORM)
        if saved.get("tensorflow"):
            algorithm, state = saved["tensorflow"]
            generator = compat.existing_global_generator()
            if generator and int(generator.algorithm) == algorithm:
                generator.reset(state)  # In place: traced functions hold on to it.
            else:
                tf.random.set_global_generator(tf.random.Generator.from_state(state, algorithm))
        keras = None
        if saved.get("keras"):
            keras = compat.keras_global(_KERAS_GENERATOR) or compat.SeedGenerator(0)
            keras.state.assign(saved["keras"])
        compat.set_keras_global(_KERAS_GENERATOR, keras)
        if saved.get("op_seeds") and (op_seeds := _op_seeds()):
            # Kernels are cached by their seed, and one that has run would not repeat itself.
            tf.random.set_seed(compat.global_seed(compat.context()))
            (_op_seeds() or op_seeds).setstate(_tuples(saved["op_seeds"]))
        np.random.set_state(saved["numpy"])
        random.setstate(_tuples(saved["python"]))


def _op_seeds() -> random.Random | None:
    """After `tf.random.set_seed`, each eager random op takes its seed from this."""
    context = compat.context()
    return None if compat.global_seed(context) is None else compat.op_seed_generator(context)


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return np.asarray(value).tolist() if hasattr(value, "shape") else value


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value
