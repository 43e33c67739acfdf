"""How a restore hears of objects that are made after it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.state import checks, children, object_graph

if TYPE_CHECKING:
    from tf_ckpt_ext._src.restore.coordinator import Restoration


class DeferredNode(compat.CheckpointPosition):
    """A saved node that waits in its parent. TensorFlow calls `restore` with the new child."""

    def __init__(
        self, restoration: Restoration, number: int, home: Any = None, name: str = ""
    ) -> None:
        super().__init__(restoration, number)
        self._home, self._name = home, name

    def restore(self, trackable: Any, reader: Any = None) -> None:
        try:
            self._resume(trackable)
        except BaseException:
            # Keras swallows what a trial build raises and builds again. That must fail too.
            if self._home is not None:
                self._home.setdefault(self._name, []).append(self)
            raise

    def _resume(self, trackable: Any) -> None:
        self.checkpoint.resume(self.proto_id, trackable)

    def is_simple_variable(self) -> bool:
        attributes = self.object_proto.attributes
        return super().is_simple_variable() and self.checkpoint.held.has(
            attributes[0].checkpoint_key
        )

    def value_tensors(self, shape_and_slices: Any = None) -> dict[str, tf.Tensor]:
        slices, held = shape_and_slices or {}, self.checkpoint.held
        with tf.init_scope():
            return {
                a.name: tf.identity(held.get(a.checkpoint_key, slices.get(a.name, "")))
                for a in self.object_proto.attributes
            }

    def value_shape(self) -> list[int]:
        return list(
            self.checkpoint.held.entries[self.object_proto.attributes[0].checkpoint_key].shape
        )

    def __deepcopy__(self, memo: Any) -> DeferredNode:
        return self


class _Surplus(DeferredNode):
    """Waits for the first variable of a Keras optimizer that the checkpoint has no value for."""

    def _resume(self, trackable: Any) -> None:
        message = f"The optimizer's {trackable.path} has no value: another optimizer was saved."
        problem = checks.Problem(message, (AssertionError,))
        checks.require_none([problem], self.checkpoint.held.prefix, PARTLY_RESTORED_MESSAGE)


PARTLY_RESTORED_MESSAGE = "The rest of that restore has taken place."


def wait_for_child(
    restoration: Restoration, parent: Any, name: str, number: int, kind: type = DeferredNode
) -> None:
    if type(parent) is children.StandIn:  # Its layer's build is waited for instead.
        return
    home = parent._deferred_dependencies
    waiting = home.setdefault(name, [])
    if not any(p.checkpoint is restoration and p.proto_id == number for p in waiting):
        waiting.append(kind(restoration, number, home, name))


def wait_for_builds(
    restoration: Restoration, pairs: Sequence[tuple[int, Any]], live: Sequence[object_graph.Node]
) -> None:
    """Hooks the unbuilt layers among `pairs` and, for a strict restore, among `live`."""
    layers: dict[int, tuple[Any, list[int], str]] = {}
    for node in live:
        if type(node.obj) not in object_graph.LEAVES and children.is_unbuilt(node.obj):
            layers[id(node.obj)] = node.obj, [], node.path
    for number, obj in pairs:
        if type(obj) in object_graph.LEAVES:
            continue
        if children.is_unbuilt(obj):
            layers.setdefault(id(obj), (obj, [], obj.name))[1].append(number)
        elif restoration.strict and isinstance(obj, compat.KerasOptimizer) and not obj.built:
            _expect_no_more(restoration, number, obj)
    for layer, numbers, path in layers.values():
        _BuildHook.on(layer).waiting.setdefault(restoration, (numbers, path))


def _expect_no_more(restoration: Restoration, number: int, optimizer: Any) -> None:
    nodes = restoration.object_graph_proto.nodes
    sizes = {edge.local_name: len(nodes[edge.node_id].children) for edge in nodes[number].children}
    if sizes.get(object_graph.BORROWED) and "_variables" in sizes:  # It was built when saved.
        wait_for_child(
            restoration, optimizer._variables, str(sizes["_variables"]), number, _Surplus
        )


class _BuildHook:
    """Runs once after a layer's build, and removes itself.

    TensorFlow's deferral misses the lists, seeds and unnamed weights that a build makes.
    """

    def __init__(self, layer: Any, method: str) -> None:
        self._layer, self._method = layer, method
        self.waiting: dict[Restoration, tuple[list[int], str]] = {}

    @classmethod
    def on(cls, layer: Any) -> _BuildHook:
        method = "_post_build" if hasattr(layer, "_post_build") else "build"  # Keras 3, or 2.
        if not isinstance(vars(layer).get(method), cls):
            hook = cls(layer, method)
            if method in vars(layer) or hasattr(getattr(layer, method), "_is_default"):
                return hook  # Not ours to replace, or a build that Keras 2 never calls.
            vars(layer)[method] = hook
        return vars(layer)[method]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        layer = self._layer
        result = getattr(type(layer), self._method)(layer, *args, **kwargs)
        layer.built = True
        try:
            for restoration, (numbers, path) in reversed(self.waiting.items()):
                for number in numbers[:-1]:
                    restoration.resume(number, layer)
                restoration.resume(numbers[-1] if numbers else None, layer, path)
        except BaseException:
            layer.built = False  # Keras swallows what a trial build raises, and builds again.
            raise
        del vars(layer)[self._method]
        return result
