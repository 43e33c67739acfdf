"""Gives one of Keras's loaders the seed that it had in an earlier process.

A loader draws a seed, permutes its rows with `np.random.RandomState(seed)`, and passes the same
seed to its shuffle. So the rows' first order can be worked out, and permuted by another seed.
"""

from __future__ import annotations

import itertools
import os
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tf_ckpt_ext._src.data.inspection import graphs
from tf_ckpt_ext._src.data.rewriting import splits


class Loader(NamedTuple):
    seed: int
    seed_node: str  # The name of the shuffle's constant.
    columns: list[str]  # The names of the constants that the seed has permuted.
    is_split: bool  # Then the held-out rows, which we cannot reach, rest on the live seed.


def find_loaders(graph: graphs.Graph) -> list[Loader]:
    loaders = []
    for node, downstream in graph.stages:
        seed = graph.constant(node, "seed2")
        if not graphs.is_shuffle(node) or seed is None or not 0 < seed < 1 << 32:
            continue
        if columns := _permuted_columns(graph, node, int(seed)):
            seed_node = dict(graphs.inputs(node))["seed2"]
            loaders.append(Loader(int(seed), seed_node, columns, splits.is_split(downstream)))
    return loaders


def constants_for(graph: graphs.Graph, seeds: Mapping[int, int]) -> dict[str, tf.Tensor]:
    """Returns the constants that loaders would have with other seeds. `seeds` is by the live."""
    if not seeds:
        return {}
    constants = {}
    for loader in find_loaders(graph):
        seed = seeds.get(loader.seed)
        if seed is None:
            continue
        constants[loader.seed_node] = tf.constant(seed, tf.int64)
        for name in loader.columns:
            rows = _unpermuted(graph.value(graph.nodes[name]), loader.seed)
            dtype = tf.as_dtype(graph.nodes[name].attr["dtype"].type)
            constants[name] = tf.constant(rows[_permutation(len(rows), seed)], dtype)
    return constants


def _permuted_columns(graph: graphs.Graph, shuffle: graphs.Node, seed: int) -> list[str]:
    """A folder's loader has slices of paths and labels. That of windows has their starts."""
    slices = []
    starts = []
    for stage in graph.upstream(shuffle):
        if stage.op == "TensorSliceDataset":
            slices += graph.input_nodes(stage)
        elif stage.op == "TensorDataset":
            starts += graph.input_nodes(stage)
    if any(constant.op != "Const" for constant in slices + starts):
        return []
    if slices and _are_permuted_paths(graph, slices, seed):
        return [constant.name for constant in slices]
    return [constant.name for constant in starts if _are_permuted_starts(graph, constant, seed)]


def _are_permuted_paths(graph: graphs.Graph, columns: list[graphs.Node], seed: int) -> bool:
    if columns[0].attr["dtype"].type != tf.string.as_datatype_enum:
        return False
    paths = graph.value(columns[0])
    if paths.ndim != 1 or any(len(graph.value(column)) != len(paths) for column in columns):
        return False
    # Keras lists one folder after another, and sorts the files of each.
    folders = set()
    for folder, group in itertools.groupby(_unpermuted(paths, seed), os.path.dirname):
        names = list(group)
        if not folder or folder in folders or names != sorted(set(names)):
            return False
        folders.add(folder)
    return len(folders) < len(paths) - 1  # With one file to a folder, any order would pass.


def _are_permuted_starts(graph: graphs.Graph, constant: graphs.Node, seed: int) -> bool:
    if not tf.as_dtype(constant.attr["dtype"].type).is_integer:
        return False
    starts = graph.value(constant)
    if starts.ndim != 1 or len(starts) < 3:
        return False
    return bool(np.all(np.diff(_unpermuted(starts, seed)) > 0))


def _permutation(count: int, seed: int) -> np.ndarray:
    return np.random.RandomState(seed).permutation(count)


def _unpermuted(rows: np.ndarray, seed: int) -> np.ndarray:
    return rows[np.argsort(_permutation(len(rows), seed))]
