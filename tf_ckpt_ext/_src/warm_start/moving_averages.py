"""Notices that a file also holds moving averages, which are often the weights that were served."""

from __future__ import annotations

from collections.abc import Container, Set

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.restore.saved_graph import SavedGraph

_TF1_SUFFIX = "/ExponentialMovingAverage"


def remarks(keys: Set[str], entries: Container[str], graph: SavedGraph | None) -> list[str]:
    """Returns a sentence for the report, if any of the loaded `keys` has a moving average."""
    if graph is None:
        averages = (key.removesuffix(":0") + _TF1_SUFFIX for key in sorted(keys))
        where = next((key for key in averages if key in entries), None)
    else:
        where = _first_average(keys, graph)
    if where is None:
        return []
    return [f"The file also holds moving averages of these weights, such as {where}."]


def _first_average(keys: Set[str], graph: SavedGraph) -> str | None:
    loaded = {node_id for node_id in range(len(graph.nodes)) if keys & set(graph.keys(node_id))}
    for node_id, node in enumerate(graph.nodes):
        averages = []
        for slot in node.slot_variables:
            if slot.slot_name == "average" and slot.original_variable_node_id in loaded:
                averages.append(slot.slot_variable_node_id)
        if (edge := graph.edges(node_id).get(compat.EMA_EDGE)) is not None:
            averages += graph.below([edge])
        if averages:
            return graph.path(averages[0])
    return None
