"""Opens a dataset at an epoch and an element, as a function of its seeds."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import tensorflow as tf

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.data.inspection import graphs
from tf_ckpt_ext._src.data.rewriting import entry, rewrite
from tf_ckpt_ext._src.data.rewriting.entry import PassCounter, PassStart
from tf_ckpt_ext._src.data.rewriting.seeds import Seeds
from tf_ckpt_ext._src.data.source import Source
from tf_ckpt_ext._src.random import stateless
from tf_ckpt_ext._src.random.stateless import as_int64
from tf_ckpt_ext._src.runtime import interrupts

_CACHE = "_tf_ckpt_cache"  # On a cache of random data: what it follows from, and our own cache.


class Opened(NamedTuple):
    dataset: tf.data.Dataset
    counters: Mapping[str, PassCounter]  # By the name of a repeat.


@dataclasses.dataclass
class Opener:
    source: Source  # It must have a plan.
    seeds: Seeds
    rank: int  # Workers with other ranks differ in all that they do not share out.
    can_skip: bool  # Whether it may be opened in its middle. Its state then cannot be stored.

    def __post_init__(self) -> None:
        self._plan = self.source.plan_for(self.seeds)
        self._repeats = [node for node, _ in self._elements(0)]
        self._pass_lengths = {node.name: self._pass_length(node) for node in self._repeats}
        self._caches: dict[str, tf.Tensor] = {}
        self._functions: dict[bool, tf.types.experimental.ConcreteFunction] = {}

    def open(self, epoch: int, start: int = 0, passes: Sequence[PassStart] = ()) -> Opened:
        """Returns an epoch from its element `start` on, which is in `passes` of its repeats."""
        self.source.split_orders()  # That fills a cache which the held-out rows share.
        # On a thread, since Ctrl-C would leave TensorFlow in the middle of a trace.
        return interrupts.finish_once(functools.partial(self._open, epoch, start, passes))

    def _open(self, epoch: int, start: int, passes: Sequence[PassStart]) -> Opened:
        local_start = start * self.source.wrapping.stride
        counters = {}
        entrances = []
        for index, (node, element) in enumerate(self._elements(local_start)):
            known = passes[index] if passes else PassStart()
            counter = PassCounter(self._pass_lengths[node.name], known, element)
            counters[node.name] = counter
            first = counter.locate(element)
            offset = element - first.element
            entrances.append(
                entry.Entrance(as_int64(first.number), as_int64(offset), counter.table)
            )
        is_counting = any(counter.table is not None for counter in counters.values())
        is_entered = bool(start) or is_counting
        if not is_entered and not self._plan.changed:
            return Opened(without_warm_start(self.source.dataset), counters)
        local: tf.data.Dataset = self.source.wrapping.local
        with tf.device(compat.variant(local).device):
            arguments = as_int64(epoch), as_int64(local_start), entrances if is_entered else None
            if not self._functions:
                self._build_caches(epoch)
            if is_entered not in self._functions:
                build = tf.function(self._build, autograph=False)
                self._functions[is_entered] = build.get_concrete_function(*arguments)
            variant = self._functions[is_entered](*arguments)
            dataset = compat.VariantDataset(variant, local.element_spec)
            dataset = without_warm_start(dataset.with_options(compat.dataset_options(local)))
        return Opened(self.source.wrapping.wrap(dataset), counters)

    def passes_at(self, counters: Mapping[str, PassCounter], start: int) -> list[PassStart]:
        """Returns what `open` needs to go to the element `start`, which has been read."""
        elements = self._elements(start * self.source.wrapping.stride)
        return [counters[node.name].locate(element) for node, element in elements]

    def can_open_with(self, passes: Sequence[PassStart]) -> bool:
        is_known = all(length > 0 for length in self._pass_lengths.values())
        return self.can_skip and (is_known or len(passes) == len(self._repeats))

    def _elements(self, local_start: int) -> list[tuple[graphs.Node, int]]:
        """Returns the repeats that can be entered, each with the element to enter it at."""
        if not self.can_skip:
            return []
        return list(entry.reachable_repeats(self._plan.graph, local_start))

    def _pass_length(self, repeat: graphs.Node) -> int:
        source = self._plan.bindings.tensors.get(repeat.input[0])
        if source is None:
            return tf.data.UNKNOWN_CARDINALITY
        return int(tf.raw_ops.DatasetCardinality(input_dataset=source))

    def _build(
        self, epoch: tf.Tensor, start: tf.Tensor, entrances: Sequence[entry.Entrance] | None
    ) -> tf.Tensor:
        """Emits an epoch. Without `entrances`, one for each repeat, it is the whole epoch."""
        rewriter = rewrite.Rewriter(self._plan, self._parameters(), epoch)
        if entrances is None:
            return rewriter.tensor(self._plan.graph.output.name)
        names = [node.name for node in self._repeats]
        return rewriter.dataset_from(start, dict(zip(names, entrances, strict=True)))

    def _parameters(self) -> rewrite.Parameters:
        seed = self.seeds.seed
        return rewrite.Parameters(
            shared_seed=seed,
            own_seed=stateless.salt(seed, self.rank) if self.rank else seed,
            generator_seeds=self.seeds.generators,
            cycle_lengths=self.seeds.cycle_lengths,
            datasets=self._caches,
            has_side_effects=self.source.traits.has_side_effects,
        )

    def _build_caches(self, epoch: int) -> None:
        """Each is kept on its stage, since a function's epochs may share that."""
        for node, _ in self._plan.caches:
            stage = self._plan.bindings.stages.get(node.name)
            kept = {} if stage is None else vars(stage).setdefault(_CACHE, {})
            if (self.seeds, self.rank) not in kept:
                kept.clear()
                kept[self.seeds, self.rank] = self._cache(node, epoch)
            self._caches[node.name] = compat.variant(kept[self.seeds, self.rank])

    def _cache(self, node: graphs.Node, epoch: int) -> tf.data.Dataset:
        first_epoch = 0 if self._plan.is_shared(node) else epoch
        build = functools.partial(
            rewrite.input_of_cache, self._plan, self._parameters(), node, first_epoch
        )
        variant, filename = tf.function(build, autograph=False).get_concrete_function()()
        return compat.VariantDataset(variant, graphs.flat_spec(node)).cache(filename)


def with_fixed_seeds(source: Source) -> tf.data.Dataset:
    """Returns a dataset that gives the same elements at each pass, in every process."""
    live = source.live_seeds()
    generators = tuple(stateless.salt(index) for index in range(len(live.generators)))
    seeds = Seeds(0, generators, live.cycle_lengths, (1,) * len(live.loaders))
    return Opener(source, seeds, rank=0, can_skip=False).open(0).dataset


def without_warm_start(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Returns a dataset whose iterators read nothing before they are asked to."""
    if not isinstance(dataset, tf.data.Dataset):
        return dataset
    if any(isinstance(s, compat.CopyToDeviceDataset) for s in graphs.python_stages(dataset)):
        return dataset  # The copy has to stay the last stage.
    if not compat.dataset_options(dataset).experimental_warm_start:
        return dataset
    options = tf.data.Options()
    options.experimental_warm_start = False
    return dataset.with_options(options)
