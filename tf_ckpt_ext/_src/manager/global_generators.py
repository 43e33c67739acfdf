"""The global random generators, which a manager saves unasked, outside the object graph."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Container, Iterator, Sequence

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.objects import children, object_graph
from tf_ckpt_ext._src.restore import build_hooks
from tf_ckpt_ext._src.restore.pending import PendingValues
from tf_ckpt_ext._src.saveables import shares
from tf_ckpt_ext._src.storage import records
from tf_ckpt_ext._src.values import random_state

_KEY = records.PREFIX + "generators"
# `unbuilt` has the paths of the layers whose builds are still to draw from them.
_RECORD = records.Kind({"states": str, "unbuilt": [str]})

# The layers that the saved run had built, and that this process has yet to build.
_built_before: weakref.WeakValueDictionary[int, compat.Trackable] = weakref.WeakValueDictionary()


def records_for(nodes: Sequence[object_graph.Node]) -> dict[str, str]:
    unbuilt = []
    for node in nodes:
        if children.is_unbuilt(node.obj) and id(node.obj) not in _built_before:
            unbuilt.append(node.path)
    states = random_state.GlobalRandomState().serialize()
    return {_KEY: _RECORD.encode(states=states, unbuilt=unbuilt)}


def restore(values: PendingValues, nodes: Sequence[object_graph.Node]) -> None:
    """On another number of workers each keeps its own: with the chief's, all would draw alike."""
    record = values.record(_KEY, _RECORD)
    if record and shares.are_own(values.workers):
        random_state.GlobalRandomState().deserialize(record["states"])
        _hide_builds(nodes, "", set(record["unbuilt"]))


def _hide_builds(nodes: Sequence[object_graph.Node], root: str, unbuilt: Container[str]) -> None:
    """What a layer draws for its build, the saved run had drawn before its save."""
    for node in nodes:
        path = f"{root}/{node.path}".strip("/")
        is_hidden = id(node.obj) in _built_before
        if children.is_unbuilt(node.obj) and path not in unbuilt and not is_hidden:
            _hide_build(node.obj, path, unbuilt)


def _hide_build(layer: compat.Trackable, path: str, unbuilt: Container[str]) -> None:
    @contextlib.contextmanager
    def building() -> Iterator[None]:
        with random_state.undoing_draws():
            yield
        _hide_builds(object_graph.walk(layer), path, unbuilt)  # It may have made layers.

    _built_before[id(layer)] = layer
    build_hooks.around_build(layer, building)
