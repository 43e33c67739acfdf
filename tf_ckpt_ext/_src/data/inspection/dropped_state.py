"""Finds what an iterator's state lacks. A stage drops an input that has run out, state and all."""

from __future__ import annotations

import collections
import dataclasses
import re
from collections.abc import Callable

from tf_ckpt_ext._src.data.inspection import exactness, graphs

# In the keys of a state: once for each shuffle or random source, and for each input of a sampler.
_SEED_COUNTER = b"epoch_num_random_samples"
_SAMPLED_INPUT = re.compile(rb"(Iterator::[\w:\[\]]*DirectedInterleave)\[(\d+)\]")
# A function opens a dataset that it captures, or that an element holds, at each call.
_HOLD_DATASETS = {"function", "from_tensors", "from_tensor_slices"}


@dataclasses.dataclass
class DroppedState:
    """What a whole state of one pipeline has."""

    seed_counters: int | None = 0  # None if functions open shuffles, so that the number varies.
    repeats_a_shuffle: bool = False
    # For each sampler that ends only when all its inputs have: how many it has.
    sampler_sizes: set[int] = dataclasses.field(default_factory=set)

    @classmethod
    def for_graph(cls, graph: graphs.Graph) -> DroppedState:
        expected = cls()
        counters = 0
        is_countable = True
        for stage, downstream in graph.stages:
            if exactness.takes_seed(stage) and graphs.stage_name(stage) != "sampling":
                counters += 1
                is_countable &= _HOLD_DATASETS.isdisjoint(downstream)
            if exactness.reshuffles(stage) and ("Repeat" in stage.op or "repeat" in downstream):
                expected.repeats_a_shuffle = True
            if any(exactness.takes_seed(node) for node, _ in graph.called_by(stage)):
                is_countable = False
        expected.seed_counters = counters if is_countable else None
        for node, scope in graph.all_nodes():
            if _waits_for_all_inputs(node, scope):
                expected.sampler_sizes.add(node.attr["N"].i)
        return expected

    def has_all_shuffles(self, state: bytes) -> bool:
        """If not, later passes come in another order after a restore."""
        return self.seed_counters is not None and state.count(_SEED_COUNTER) >= self.seed_counters

    def would_hang(self, read_state: Callable[[], bytes]) -> bool:
        """Restored without one of its inputs, a sampler waits for that one's end for ever."""
        if not self.sampler_sizes:
            return False
        inputs = collections.defaultdict(set)
        for sampler, number in _SAMPLED_INPUT.findall(read_state()):
            inputs[sampler].add(number)
        lacking = {len(numbers) for numbers in inputs.values()} - self.sampler_sizes
        return any(count < max(self.sampler_sizes) for count in lacking)


def _waits_for_all_inputs(node: graphs.Node, scope: graphs.Scope) -> bool:
    if "DirectedInterleave" not in node.op or graphs.attribute(node, "stop_on_empty_dataset"):
        return False
    selector, *data = scope.input_nodes(node)
    if any(scope.is_endless(source) for source in data):
        return False
    return selector is None or scope.is_endless(selector)
