"""One dataset, with all that can be found out about it without reading it."""

from __future__ import annotations

import sys

import tensorflow as tf

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.data.inspection import bindings as bindings_lib
from tf_ckpt_ext._src.data.inspection import description, graphs, traits, wrapping
from tf_ckpt_ext._src.data.rewriting import entry, loaders, splits
from tf_ckpt_ext._src.data.rewriting import plan as plan_lib
from tf_ckpt_ext._src.data.rewriting.seeds import Seeds
from tf_ckpt_ext._src.runtime import cluster

_DEFAULT_CYCLE = "the default"


class Source:
    def __init__(self, dataset: tf.data.Dataset, made_from: int = sys.maxsize) -> None:
        """Tensors from the number `made_from` on were made by a function, for one epoch."""
        self.dataset = dataset
        self._made_from = made_from
        self.is_distributed = isinstance(dataset, compat.DistributedDataset)
        self.wrapping = wrapping.unwrap(dataset)
        described = self.wrapping.described
        local = self.wrapping.local
        self._graph, self.bindings = bindings_lib.inspect_eager(described)
        self.traits = traits.inspect_dataset(described, self._graph)
        self.traits.is_serializable &= described is dataset
        self._loaders = [] if self._graph is None else loaders.find_loaders(self._graph)
        self._descriptions: dict[Seeds | None, description.Description] = {}
        self.plan: plan_lib.Plan | None = None  # None if the dataset is read as it is.
        self.obstacle = "TensorFlow gives no graph of it"
        graph = self._graph
        bindings = self.bindings
        if local is None:
            return
        if local is not described:
            graph, bindings = bindings_lib.inspect_eager(local)
        if graph is not None:
            plan = plan_lib.Plan(graph, bindings, self._is_from_earlier_epoch)
            self.obstacle = plan.find_obstacle() or ""
            self.plan = None if self.obstacle else plan

    def _is_from_earlier_epoch(self, stage: tf.data.Dataset) -> bool:
        return self.is_older(compat.variant(stage))

    def is_older(self, tensor: tf.Tensor) -> bool:
        """Returns whether epochs share a tensor, or a function has made it for this one."""
        return compat.creation_order(tensor) < self._made_from

    @property
    def has_new_shuffles(self) -> bool:
        """Whether a function has made a shuffle for this epoch."""
        for stage in graphs.python_stages(self.wrapping.described):
            is_shuffle = isinstance(stage, compat.SHUFFLE_DATASETS)
            if is_shuffle and not self._is_from_earlier_epoch(stage):
                return True
        return False

    @property
    def is_endless(self) -> bool:
        return self.wrapping.described.cardinality() == tf.data.INFINITE_CARDINALITY

    def cardinality(self) -> tf.Tensor:
        if self.is_distributed:
            return tf.constant(tf.data.UNKNOWN_CARDINALITY, tf.int64)
        return self.dataset.cardinality()

    @property
    def can_store_state(self) -> bool:
        """Whether TensorFlow can serialize all that an iterator of it depends on."""
        writes_only_generators = all(map(bindings_lib.is_generator, self.bindings.written))
        return self.traits.is_serializable and writes_only_generators

    @property
    def can_resume_from_state(self) -> bool:
        return self.can_store_state and not self.traits.has_csv_header

    def live_seeds(self) -> Seeds:
        """Returns what this process would use, had it no checkpoint."""
        if self.plan is None:
            return Seeds(0)
        return Seeds(
            0,
            tuple(self.plan.generator_seeds),
            tuple(self.plan.cycle_lengths),
            tuple(loader.seed for loader in self._loaders),
        )

    def plan_for(self, seeds: Seeds) -> plan_lib.Plan:
        """Returns the plan, with the loaders' rows in the order that `seeds` give them."""
        plan = self.plan
        assert plan is not None
        if constants := loaders.constants_for(plan.graph, self._other_loader_seeds(seeds)):
            return plan_lib.Plan(plan.graph, plan.bindings, self._is_from_earlier_epoch, constants)
        return plan

    def _other_loader_seeds(self, seeds: Seeds) -> dict[int, int]:
        """Returns the seeds to put back, by the live ones that they replace."""
        replaced = {}
        for loader, seed in zip(self._loaders, seeds.loaders, strict=False):
            if seed != loader.seed and not loader.is_split:
                replaced[loader.seed] = seed
        return replaced

    def describe(self, seeds: Seeds | None) -> description.Description:
        """Describes the pipeline as it is read with `seeds`, or without any as it was given."""
        if seeds not in self._descriptions:
            self._descriptions[seeds] = self._describe(seeds)
        return self._descriptions[seeds]

    def _describe(self, seeds: Seeds | None) -> description.Description:
        described = dict(self.traits.description)
        if seeds is not None and self.plan is not None and self._graph is not None:
            if constants := loaders.constants_for(self._graph, self._other_loader_seeds(seeds)):
                described.update(description.describe(self._graph.with_constants(constants)))
            default_cycles = plan_lib.default_cycle_indices(self._graph, self.bindings)
            described["cycles"] = list(described["cycles"])
            for index in default_cycles:
                described["cycles"][index] = _DEFAULT_CYCLE
        described["element_type"] = description.element_type(self.wrapping.described.element_spec)
        if self.is_distributed:
            described["workers"] = cluster.workers()
            described["replicas"] = compat.dataset_strategy(self.dataset).num_replicas_in_sync
        return described

    def split_orders(self) -> list[str]:
        """Returns a name for each order that a split rests on. A cache is filled for that."""
        plan = self.plan
        if plan is None:
            return []
        orders = []
        for base in plan.split_bases:
            if splits.lacks_seed(base, plan.graph):
                stage = plan.bindings.stages.get(base.name, self.wrapping.described)
                orders.append(splits.token_of(stage))
            elif digest := plan.settle_split(base):
                orders.append(digest)
        return orders

    @property
    def has_unseeded_split(self) -> bool:
        plan = self.plan
        return plan is not None and any(splits.lacks_seed(b, plan.graph) for b in plan.split_bases)

    def split_changes(self, seeds: Seeds | None, orders: list[str] | None) -> list[str]:
        """Says why held-out rows would be trained on, in a run with these seeds and orders."""
        changes = []
        saved_seeds = seeds.loaders if seeds else ()
        for loader, seed in zip(self._loaders, saved_seeds, strict=False):
            if loader.is_split and seed != loader.seed:
                changes.append(
                    "a split, as by take or skip, rests on the order of a loader of Keras, so "
                    f"other rows would be held out: pass that loader seed={seed}, as it had"
                )
        if self.has_unseeded_split and orders != self.split_orders():
            changes.append(splits.ADVICE)
        elif orders and orders != self.split_orders():
            changes.append("a split rests on a cache that has another order, as after a look at it")
        return changes

    def inexact_reasons(self, can_be_serialized_by_choice: bool) -> list[str]:
        """Says what no restore of this pipeline can bring back."""
        reasons = list(self.traits.inexact)
        if self.traits.may_reorder and can_be_serialized_by_choice:
            reasons.append(
                "A resume may miss or repeat a few rows, unless you use "
                'tce.ResumableDataset(dataset, mode="state")'
            )
        if self.has_unseeded_split:
            reasons.append(f"{splits.ADVICE}, or no other process can resume it")
        if self.plan is None and self.traits.random_stages:
            stages = ", ".join(self.traits.random_stages)
            reasons.append(f"the randomness of {stages} cannot be saved, since {self.obstacle}")
        return reasons

    def stage_behind_repeat(self) -> str | None:
        """Names what keeps a restore from going straight to the current pass of a repeat."""
        graph = self._graph if self.plan is None else self.plan.graph
        if graph is None:
            return None
        return entry.stage_behind_repeat(graph)
