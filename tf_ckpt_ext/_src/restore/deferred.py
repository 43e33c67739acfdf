"""How a restore hears of objects that are made after it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import tensorflow as tf

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.restore import checks, coordinator
from tf_ckpt_ext._src.restore import plan as plan_lib
from tf_ckpt_ext._src.restore.assignment import Assignment
from tf_ckpt_ext._src.restore.coordinator import Coordinator
from tf_ckpt_ext._src.restore.match_objects import Live, Match, Waiting
from tf_ckpt_ext._src.runtime import garbage
from tf_ckpt_ext._src.state import children, object_graph, variables
from tf_ckpt_ext._src.state.moving_averages import MovingAverages
from tf_ckpt_ext._src.storage.bundle import TensorRequest


@garbage.paused()
def wait_for_the_rest(
    restore: Coordinator, found: Match, required: Sequence[object_graph.Node]
) -> None:
    """Notes that a match has been assigned, and waits for the objects that it lacks."""
    restore.bind(found)
    _wait(restore, found, required)
    slots, restore.open_slots = restore.open_slots, []  # Restoring a slot comes back here.
    restore.open_slots = [pair for pair in slots if not _offer_slot(restore, *pair)]
    if found.waiting or restore.open_slots:
        coordinator.unfinished.add(restore)
    if restore.restore_options.strict:
        checks.warn_of_untaken_weights(restore, found)


def _resume(restore: Coordinator, number: int | None, obj: Live, path: str | None = None) -> None:
    """Restores an object that has just appeared or, given its `path`, just been built."""
    with tf.init_scope():
        found, plan = (Match(), plan_lib.Plan()) if number is None else restore.plan(number, obj)
        required = checks.required_nodes(restore, obj, path or "")
        checks.check(restore, found, plan, required if path is not None else [])
        assignment = Assignment(plan, restore.values, restore.restore_options)
        assignment.run(lambda: wait_for_the_rest(restore, found, required))


class DeferredNode(compat.CheckpointPosition):
    """A saved node that waits in its parent. TensorFlow calls `restore` with the new child."""

    def __init__(
        self,
        restore: Coordinator,
        number: int,
        home: dict[str, list[DeferredNode]] | None = None,
        name: str = "",
        optimizer_number: int | None = None,
    ) -> None:
        super().__init__(restore, number)
        self._home, self._edge, self._optimizer_number = home, name, optimizer_number

    def restore(self, trackable: Live, reader: object = None) -> None:
        try:
            self._take(trackable)
        except BaseException:
            # Keras swallows what a trial build raises and builds again. That must fail too.
            if self._home is not None:
                self._home.setdefault(self._edge, []).append(self)
            raise

    def _take(self, trackable: Live) -> None:
        if self._optimizer_number is not None:
            checks.check_slots(self.checkpoint, self._optimizer_number, self.proto_id, trackable)
        _resume(self.checkpoint, self.proto_id, trackable)

    def is_simple_variable(self) -> bool:
        keys = self.checkpoint.graph.keys(self.proto_id)
        return super().is_simple_variable() and self.checkpoint.values.has(keys[0])

    def value_tensors(
        self, shape_and_slices: Mapping[str, str] | None = None
    ) -> dict[str, tf.Tensor]:
        slices, values = shape_and_slices or {}, self.checkpoint.values
        with tf.init_scope():
            return {
                a.name: tf.identity(
                    values.get(TensorRequest(a.checkpoint_key, slices.get(a.name, "")))
                )
                for a in self.object_proto.attributes
            }

    def value_shape(self) -> list[int]:
        key = self.checkpoint.graph.keys(self.proto_id)[0]
        return list(self.checkpoint.values.entries[key].shape)

    def __deepcopy__(self, memo: object) -> DeferredNode:
        return self


class _Surplus(DeferredNode):
    """Waits for the first variable of a Keras optimizer that the checkpoint has no value for."""

    def _take(self, trackable: Live) -> None:
        if self.checkpoint.restore_options.strict:
            message = f"The optimizer's {trackable.path} has no value: another optimizer was saved."
            plan = plan_lib.Plan(problems=[plan_lib.Problem(message, (AssertionError,))])
            checks.report(self.checkpoint, [], plan)


def _wait(restore: Coordinator, found: Match, required: Sequence[object_graph.Node]) -> None:
    """Waits for the children that `found` lacks, and for unbuilt layers, matched or required."""
    recorded = restore.graph.identity.optimizers
    optimizers = {id(obj): number for number, obj in found.composites if number in recorded}
    for waiting in found.waiting:
        _wait_for_child(restore, waiting, DeferredNode, optimizers.get(id(waiting.owner)))
    layers: dict[int, tuple[Live, list[int], str]] = {}
    for node in required:
        if type(node.obj) not in object_graph.LEAVES and children.is_unbuilt(node.obj):
            layers[id(node.obj)] = node.obj, [], node.path
    for number, obj in found.composites:
        if children.is_unbuilt(obj):
            layers.setdefault(id(obj), (obj, [], obj.name))[1].append(number)
        elif isinstance(obj, compat.KerasOptimizer) and not obj.built:
            _expect_no_more(restore, number, obj)
    for layer, numbers, path in layers.values():
        _BuildHook.on(layer).waiting.setdefault(restore, (numbers, path))


def _wait_for_child(
    restore: Coordinator, waiting: Waiting, kind: type[DeferredNode], optimizer_number: int | None
) -> None:
    owner, parent, name, number = waiting
    if type(parent) is children.StandIn:
        # Its layer's build is waited for instead. This only keeps the restore alive with the
        # layer, for a save to say what it leaves out.
        parent, name = owner, f"/{number}"
        if type(parent) is children.StandIn:
            return
    home = compat.deferred_dependencies(parent)
    nodes = home.setdefault(name, [])
    if not any(node.checkpoint is restore and node.proto_id == number for node in nodes):
        nodes.append(kind(restore, number, home, name, optimizer_number))


def _expect_no_more(restore: Coordinator, number: int, optimizer: compat.KerasOptimizer) -> None:
    graph = restore.graph
    sizes = {name: len(graph.nodes[child].children) for name, child in graph.edges(number).items()}
    if sizes.get(object_graph.BORROWED) and compat.OPTIMIZER_VARIABLES in sizes:  # It was built.
        variables, name = (
            compat.optimizer_variables(optimizer),
            str(sizes[compat.OPTIMIZER_VARIABLES]),
        )
        _wait_for_child(restore, Waiting(optimizer, variables, name, number), _Surplus, None)


def _offer_slot(restore: Coordinator, original: int, slot: compat.SlotRestoration) -> bool:
    """Has an owner that keeps slots by variable make one, or wait for it. False if too early."""
    bound = restore.object_by_proto_id
    variable, owner = bound.get(original), bound.get(slot.optimizer_id)
    if variable is None or owner is None:
        return False
    if slot.slot_variable_id in bound:
        return True
    position, made = DeferredNode(restore, slot.slot_variable_id), None
    if isinstance(owner, MovingAverages):
        if not isinstance(variables.unwrapped(variable), tf.Variable):
            return False  # It gets its value when Keras's symbolic call ends.
        made = owner.make_slot(variables.unwrapped(variable))
    elif compat.makes_slots(owner):
        made = compat.create_slot(
            owner, slot_variable_position=position, variable=variable, slot_name=slot.slot_name
        )
    if made is not None:
        position.restore(made)
    return True


class _BuildHook:
    """Runs once after a layer's build, and removes itself.

    TensorFlow's deferral misses the lists, seeds and unnamed weights that a build makes.
    """

    def __init__(self, layer: tf.keras.layers.Layer, method: str) -> None:
        self._layer, self._method = layer, method
        self.waiting: dict[Coordinator, tuple[list[int], str]] = {}

    @classmethod
    def on(cls, layer: tf.keras.layers.Layer) -> _BuildHook:
        method = compat.after_build_method(layer)
        if not isinstance(vars(layer).get(method), cls):
            hook = cls(layer, method)
            if method in vars(layer) or compat.is_default_method(getattr(layer, method)):
                return hook  # Not ours to replace, or a build that Keras 2 never calls.
            vars(layer)[method] = hook
        return vars(layer)[method]

    def __call__(self, *args: object, **kwargs: object) -> object:
        layer = self._layer
        result = getattr(type(layer), self._method)(layer, *args, **kwargs)
        layer.built = True
        try:
            for restore, (numbers, path) in reversed(self.waiting.items()):
                for number in numbers[:-1]:
                    _resume(restore, number, layer)
                _resume(restore, numbers[-1] if numbers else None, layer, path)
        except BaseException:
            layer.built = False  # Keras swallows what a trial build raises, and builds again.
            raise
        del vars(layer)[self._method]
        return result
