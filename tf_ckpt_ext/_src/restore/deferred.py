"""How a restore hears of objects that are made after it."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Mapping, Sequence

import tensorflow as tf

from tf_ckpt_ext._src import collect, compat
from tf_ckpt_ext._src.objects import children, object_graph
from tf_ckpt_ext._src.objects.moving_averages import MovingAverages
from tf_ckpt_ext._src.restore import assignment, build_hooks, checks, coordinator, replacing
from tf_ckpt_ext._src.restore.coordinator import Coordinator
from tf_ckpt_ext._src.restore.match_objects import Live, Match, Waiting
from tf_ckpt_ext._src.runtime import cluster, garbage, warn
from tf_ckpt_ext._src.runtime.interrupts import Action
from tf_ckpt_ext._src.saveables import variables
from tf_ckpt_ext._src.storage.bundle import TensorRequest


@garbage.paused()
def wait_for_the_rest(
    restore: Coordinator, match: Match, required: Sequence[object_graph.Node]
) -> None:
    """Notes that a match has been assigned, and waits for the objects that it lacks."""
    restore.bind(match)
    replacing.end_earlier_waits(restore, match, required)
    _wait(restore, match, required)
    slots = restore.open_slots
    restore.open_slots = []  # Restoring a slot comes back here.
    restore.open_slots = [pair for pair in slots if not _offer_slot(restore, *pair)]
    if restore.open_slots:
        coordinator.unfinished.add(restore)
    if restore.restore_options.strict:
        checks.warn_of_untaken_weights(restore, match)


def _resume(restore: Coordinator, node_id: int | None, obj: Live, path: str | None = None) -> None:
    """Restores an object that has just appeared or, given its `path`, just been built."""
    prepare = functools.partial(_prepare_late, restore, node_id, obj, path)
    with tf.init_scope():
        if restore.restore_options.is_whole_run and isinstance(obj, collect.POSITIONS):
            assign = cluster.on_all("late restore", prepare)
        else:
            assign = prepare()
        assign()


def _prepare_late(restore: Coordinator, node_id: int | None, obj: Live, path: str | None) -> Action:
    """Takes the steps of `restoring.prepare` for one part of the graph."""
    match = Match()
    if node_id is not None:
        match = restore.match(node_id, obj)
    plan = restore.plan(match)
    required = checks.required_nodes(restore, obj, path or "")
    checks.check(restore, match, plan, required if path is not None else [])
    values = assignment.prepare(plan, restore.values)
    then = functools.partial(wait_for_the_rest, restore, match, required)
    return functools.partial(values.run, then)


class DeferredNode(compat.CheckpointPosition):
    """A saved node that waits in its parent. TensorFlow calls `restore` with the new child."""

    def __init__(
        self,
        restore: Coordinator,
        node_id: int,
        parent: weakref.ref[Live] | None = None,
        name: str = "",
        optimizer_id: int | None = None,
    ) -> None:
        super().__init__(restore, node_id)
        self._parent = parent
        self._edge = name
        self._optimizer_id = optimizer_id

    def restore(self, trackable: Live, reader: object = None) -> None:
        try:
            if self._optimizer_id is not None:
                checks.check_slots(self.checkpoint, self._optimizer_id)
            _resume(self.checkpoint, self.proto_id, trackable)
        except BaseException:
            # Keras swallows what a trial build raises and builds again. That must fail too.
            if self._parent and (parent := self._parent()) is not None:
                compat.deferred_dependencies(parent).setdefault(self._edge, []).append(self)
            raise

    def is_simple_variable(self) -> bool:
        keys = self.checkpoint.graph.keys(self.proto_id)
        return super().is_simple_variable() and self.checkpoint.values.has(keys[0])

    def value_tensors(
        self, shape_and_slices: Mapping[str, str] | None = None
    ) -> dict[str, tf.Tensor]:
        slices = shape_and_slices or {}
        tensors = {}
        with tf.init_scope():
            for attribute in self.object_proto.attributes:
                request = TensorRequest(attribute.checkpoint_key, slices.get(attribute.name, ""))
                tensors[attribute.name] = tf.identity(self.checkpoint.values.get(request))
        return tensors

    def value_shape(self) -> list[int]:
        key = self.checkpoint.graph.keys(self.proto_id)[0]
        return list(self.checkpoint.values.entries[key].shape)

    def __deepcopy__(self, memo: object) -> DeferredNode:
        return self


def _unbuilt_objects(
    match: Match, required: Sequence[object_graph.Node]
) -> dict[int, tuple[Live, list[int], str]]:
    """Returns the layers and optimizers to wait for, by id, each with its nodes and its path."""
    unbuilt: dict[int, tuple[Live, list[int], str]] = {}
    paths = {}
    for node in object_graph.composites(required):
        paths[id(node.obj)] = node.path
        if children.is_unbuilt(node.obj):
            unbuilt[id(node.obj)] = node.obj, [], node.path
    lacking = {id(waiting.owner) for waiting in match.waiting}
    for node_id, obj in match.composites:
        was_built = isinstance(obj, compat.KerasOptimizer) and not obj.built and id(obj) in lacking
        if was_built or children.is_unbuilt(obj):
            unbuilt.setdefault(id(obj), (obj, [], paths.get(id(obj), obj.name)))[1].append(node_id)
    return unbuilt


def _wait(restore: Coordinator, match: Match, required: Sequence[object_graph.Node]) -> None:
    """Waits for the children that `match` lacks, and for the builds of layers and optimizers."""
    unbuilt = _unbuilt_objects(match, required)
    for obj, node_ids, path in unbuilt.values():
        resume = functools.partial(_resume_after_build, restore, obj, node_ids, path)
        build_hooks.after_build(obj, restore, resume)
        restore.wait_on(obj).node_ids += node_ids
        was_unbuilt = not restore.graph.identity.unbuilt.isdisjoint(node_ids)
        if was_unbuilt and restore.restore_options.is_whole_run:
            restore.new_layers[id(obj)] = obj
        if node_ids and isinstance(obj, compat.KerasLossScaleOptimizer):
            _scale_as_saved(restore, obj, node_ids[0])
    optimizers = {
        id(obj): n for n, obj in match.composites if n in restore.graph.identity.optimizers
    }
    for waiting in match.waiting:
        # A build may overwrite the slots that it has made, so they get their values after it.
        if not (isinstance(waiting.owner, compat.KerasOptimizer) and id(waiting.owner) in unbuilt):
            _wait_for_child(restore, waiting, optimizers.get(id(waiting.owner)))


def _resume_after_build(restore: Coordinator, obj: Live, node_ids: list[int], path: str) -> None:
    for node_id in node_ids[:-1]:
        _resume(restore, node_id, obj)
    _resume(restore, node_ids[-1] if node_ids else None, obj, path)
    is_unseeded = compat.global_seed(compat.context()) is None
    if id(obj) in restore.new_layers and is_unseeded and obj.trainable_weights:
        warn.once(
            restore,
            "%s was saved before %s was built. Its first weights are as random as ever, but not "
            "those that the stopped run would have drawn. For the same ones, build it before the "
            "first save.",
            restore.values.prefix,
            path,
        )


def _scale_as_saved(restore: Coordinator, optimizer: Live, node_id: int) -> None:
    """Until its first step has built it, a LossScaleOptimizer scales by `initial_scale`."""
    scale = restore.graph.edges(node_id).get("dynamic_scale")
    if scale is not None:
        saved = restore.values.get(TensorRequest(restore.graph.keys(scale)[0]))
        build_hooks.until_built(optimizer, "initial_scale", float(saved))


def _wait_for_child(restore: Coordinator, waiting: Waiting, optimizer_id: int | None) -> None:
    owner, parent, name, node_id = waiting
    if type(parent) is children.StandIn:
        # Its layer's build is waited for instead. This only keeps the restore alive with the
        # layer, for a save to say what it leaves out.
        parent = owner
        name = f"/{node_id}"
        if type(parent) is children.StandIn:
            return
    nodes = compat.deferred_dependencies(parent).setdefault(name, [])
    if not any(node.checkpoint is restore and node.proto_id == node_id for node in nodes):
        nodes.append(DeferredNode(restore, node_id, weakref.ref(parent), name, optimizer_id))
        restore.wait_on(owner).node_ids.append(node_id)
        restore.wait_on(owner).parents.append((weakref.ref(parent), name))


def _offer_slot(restore: Coordinator, original: int, slot: compat.SlotRestoration) -> bool:
    """Has an owner that keeps slots by variable make one, or wait for it. False if too early."""
    bound = restore.object_by_proto_id
    variable = bound.get(original)
    owner = bound.get(slot.optimizer_id)
    if variable is None or owner is None:
        return False
    if slot.slot_variable_id in bound:
        return True
    position = DeferredNode(restore, slot.slot_variable_id)
    made = None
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
