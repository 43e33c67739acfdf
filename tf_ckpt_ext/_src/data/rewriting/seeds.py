"""What a run's data follows from, beside its pipeline and the epoch."""

from __future__ import annotations

import collections
from typing import NamedTuple

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.random import stateless
from tf_ckpt_ext._src.runtime import cluster

_drawn: collections.Counter[str] = collections.Counter()


class Seeds(NamedTuple):
    """Each tuple is in the order in which a pipeline has such things."""

    seed: int
    generators: tuple[int, ...] = ()  # Of Keras's random layers, and of `tf.random.Generator`s.
    cycle_lengths: tuple[int, ...] = ()  # The defaults of the machine on which the run began.
    loaders: tuple[int, ...] = ()  # Of Keras's loaders.

    def extended_by(self, live: Seeds) -> Seeds:
        """Returns these, with the `live` ones of whatever a pipeline has more of."""
        return Seeds(
            self.seed,
            self.generators + live.generators[len(self.generators) :],
            self.cycle_lengths + live.cycle_lengths[len(self.cycle_lengths) :],
            self.loaders + live.loaders[len(self.loaders) :],
        )


def draw(kind: str) -> Seeds:
    """Returns the seed for a new pipeline. Each worker gets the same for its n-th of one `kind`.

    No global generator is drawn from, so the rest of the program gets the numbers that it would.
    """
    global_seed = compat.global_seed(compat.context())
    if global_seed is not None:
        return Seeds(stateless.salt(int(global_seed), kind))
    _drawn[kind] += 1
    return Seeds(stateless.salt(cluster.common_seed(), kind, _drawn[kind]))
