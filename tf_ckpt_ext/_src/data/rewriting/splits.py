"""Finds the orders that a split into training and held-out rows rests on. They must not change."""

from __future__ import annotations

import collections
import itertools
import uuid
from collections.abc import Sequence

import tensorflow as tf

from tf_ckpt_ext._src.data.inspection import exactness, graphs
from tf_ckpt_ext._src.runtime import cluster, digests

ADVICE = (
    "a split, as by take or skip, rests on a shuffle without a seed, so each process holds out "
    "other rows: pass seed= to that shuffle"
)
_SELECTING = {"take", "skip", "take_while", "window"}
_NUMBERING = {"zip", "scan"}  # A filter behind one of these may go by a row's place.
_SAMPLED_ELEMENTS = 16
_TOKEN = "_tf_ckpt_order"


def is_split(downstream: Sequence[str]) -> bool:
    """Whether the stages `downstream`, last first, select rows of one pass by their place."""
    is_numbered = False
    for stage in reversed(downstream):
        if stage == "repeat":
            return False
        is_numbered |= stage in _NUMBERING
        if stage in _SELECTING or (stage == "filter" and is_numbered):
            return True
        if stage == "shard" and cluster.workers() == 1:  # Else it shares out the work.
            return True
    return False


def find_bases(graph: graphs.Graph) -> list[graphs.Node]:
    """Returns the fixed shuffles without a seed, and the cached shuffles, that a split is of."""
    bases = []
    for stage, downstream in graph.stages:
        if is_split(downstream) and _fixes_a_drawn_order(stage, graph):
            bases.append(stage)
    return bases


def _fixes_a_drawn_order(stage: graphs.Node, graph: graphs.Graph) -> bool:
    if graphs.is_shuffle(stage):
        return not exactness.reshuffles(stage) and exactness.lacks_seed(stage, graph)
    if graphs.stage_name(stage) != "cache":
        return False
    for source in graph.upstream(stage):
        if graphs.is_shuffle(source) and exactness.varies_its_order(source, graph):
            return True
    return False


def lacks_seed(base: graphs.Node, graph: graphs.Graph) -> bool:
    """Returns whether another process would have another order, or other values."""
    for stage in graph.upstream(base):
        if any(exactness.lacks_seed(node, scope) for node, scope in graph.with_callees(stage)):
            return True
    return False


def token_of(base: tf.data.Dataset) -> str:
    """Returns a name for an order that only this object has."""
    return vars(base).setdefault(_TOKEN, uuid.uuid4().hex)


def settle(base: tf.data.Dataset) -> str:
    """Fills a cache, which has another order for each reader until then, and returns a digest."""
    if _TOKEN not in vars(base):
        collections.deque(base, maxlen=0)
        vars(base)[_TOKEN] = digests.digest_tensors(list(itertools.islice(base, _SAMPLED_ELEMENTS)))
    return vars(base)[_TOKEN]
