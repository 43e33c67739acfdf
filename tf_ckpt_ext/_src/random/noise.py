"""The global generator behind `tce.function`: one key, and counters of the draws from it."""

from __future__ import annotations

import random
import secrets
from collections.abc import Mapping

import tensorflow as tf

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.random import stateless

_PHILOX = 1
_KEY_BITS = 61


class _Noise:
    def __init__(self) -> None:
        self._key: int | None = None  # Chosen at the first need, so that a seed can come first.
        self._seeding: random.Random | None = None  # Tells one call of `set_seed` from the next.
        self._counters: dict[str, tf.Variable] = {}  # Each holds [count, 0, key].
        self._counts_for_later: dict[str, int] = {}  # Restored before their function's trace.

    def state(self) -> tuple[int, dict[str, int]]:
        """Returns the key, and the counts by name."""
        live = {name: int(counter.numpy()[0]) for name, counter in self._counters.items()}
        counts = {**self._counts_for_later, **live}
        return self._get_key(), {name: count for name, count in counts.items() if count}

    def set_state(self, key: int, counts: Mapping[str, int]) -> None:
        self._key = key
        self._seeding = compat.op_seed_generator()
        self._counts_for_later = dict(counts)
        for name, counter in self._counters.items():
            counter.assign([counts.get(name, 0), 0, key])

    def follow_new_seed(self) -> None:
        """Starts over if `tf.random.set_seed` has been called since the key was chosen."""
        if self._key is not None and self._seeding is not compat.op_seed_generator():
            with compat.eager_mode():
                self.set_state(_new_key(), {})

    def next_seed(self, name: str, device: str, salt: int, *, uses_key: bool) -> tf.Tensor:
        """Adds ops that advance the counter `name`, and give a seed for a stateless op."""
        counter = self._counter(name, device)
        tf.compat.v1.get_default_graph().watch_variable(counter)
        with tf.device(device):
            state = tf.raw_ops.RngReadAndSkip(resource=counter.handle, alg=_PHILOX, delta=1)
            number = tf.reduce_sum(state) if uses_key else state[0]
            return tf.bitcast(number + salt, tf.int32)  # XLA takes no other type.

    def _counter(self, name: str, device: str) -> tf.Variable:
        if name not in self._counters:
            state = [self._counts_for_later.get(name, 0), 0, self._get_key()]
            with tf.init_scope(), tf.device(device):
                # Not through tf.Variable, which a strategy's scope would distribute.
                self._counters[name] = compat.ResourceVariable(
                    state, dtype=tf.int64, trainable=False, name="tce_function_counter"
                )
        return self._counters[name]

    def _get_key(self) -> int:
        if self._key is None:
            self._key = _new_key()
            self._seeding = compat.op_seed_generator()
        return self._key


def _new_key() -> int:
    seed = compat.global_seed(compat.context())
    if seed is None:
        return secrets.randbits(_KEY_BITS)
    return stateless.salt("noise", int(seed))


noise = _Noise()
