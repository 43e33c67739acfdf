"""Carries out a plan eagerly: all of it, or none."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import tensorflow as tf

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.objects import layer_state
from tf_ckpt_ext._src.restore.pending import PendingValues
from tf_ckpt_ext._src.restore.plan import Item, Plan, requests_of
from tf_ckpt_ext._src.runtime import cluster, garbage, interrupts, threads
from tf_ckpt_ext._src.runtime.interrupts import Action
from tf_ckpt_ext._src.saveables import capture, replicas, shapes, shares
from tf_ckpt_ext._src.saveables.positions import SeekPlan
from tf_ckpt_ext._src.saveables.saveables import CheckedSaveable, VariableSaveable
from tf_ckpt_ext._src.storage.bundle import TensorRequest


def prepare(plan: Plan, values: PendingValues) -> Assignment:
    """Reads the values of a checked plan, and lets the saveables check theirs. Changes nothing."""
    assignment = Assignment(values, plan.layers, plan.requests)
    for item in plan.items:
        if request := _replicas_request(item, values):
            assignment.replica_requests[id(item)] = request
            assignment.requests.append(request)
    values.prefetch(assignment.requests)
    _require_own_state(plan, values)
    for item in plan.items:
        assignment.add(item)
    return assignment


def _replicas_request(item: Item, values: PendingValues) -> TensorRequest | None:
    """Asks for each replica's own value, if the file has those of as many replicas."""
    variable = replicas.variable_of(item.target)
    if variable is None or len(item.requests) != 1:
        return None
    key = replicas.PREFIX + item.requests[0].key
    entry = values.entries.get(key)
    if entry is None or entry.shape != (replicas.count(variable), *variable.shape):
        return None
    return TensorRequest(key)


def _require_own_state(plan: Plan, values: PendingValues) -> None:
    """On another number of workers, what each had for itself is lost."""
    record = values.workers
    if record is None or shares.are_own(record):
        return
    differing = set(record["keys"])
    lost = []
    for item in plan.items:
        keys = [request.key for request in item.requests if request.key in differing]
        if keys and isinstance(item.target, CheckedSaveable):
            keys = item.target._bound_to_worker(keys, values.record)
        lost += keys
    shares.refuse_lost(record["workers"], lost, values.prefix, strict=values.options.strict)


class Assignment:
    """All that a restore is about to change. Only `run` does so."""

    def __init__(
        self,
        values: PendingValues,
        layers: Sequence[layer_state.RestoredLayer],
        requests: list[TensorRequest],
    ) -> None:
        self.requests = requests
        self.replica_requests: dict[int, TensorRequest] = {}  # By the item's id.
        self._values = values
        self._options = values.options
        self._layers = layers
        self._items: list[Item] = []
        self._actions: list[Action] = []
        self._seeks: list[SeekPlan] = []

    def add(self, item: Item) -> None:
        """Raises if the item's values do not suit its target."""
        if isinstance(item.target, CheckedSaveable):
            prepared = item.target._prepare(self._tensors(item), self._values.record, self._options)
            if isinstance(prepared, SeekPlan):
                self._seeks.append(prepared)
            else:
                self._actions.append(prepared)
        elif item.conversions:  # Now, since a conversion may refuse.
            self._actions.append(functools.partial(self._set, item, self._tensors(item)))
        else:
            self._items.append(item)

    def _tensors(self, item: Item) -> Sequence[tf.Tensor]:
        return item.tensors(self._values.get)

    def _set(self, item: Item, tensors: Sequence[tf.Tensor]) -> None:
        reshape = self._options.reshape
        variable = replicas.variable_of(item.target)
        if id(item) in self.replica_requests:
            return replicas.assign(variable, self._values.get(self.replica_requests[id(item)]))
        if variable is not None and replicas.is_integer_sum(variable):
            total = tf.reshape(tensors[0], variable.shape)
            return replicas.assign(variable, replicas.shared_out(total, replicas.count(variable)))
        item.target.restore(tensors, shapes.for_reshape(item.target, tensors) if reshape else None)

    def run(self, *then: Action) -> None:
        """Assigns everything, and calls `then`. Ctrl-C either undoes all of it or waits for it."""
        rest = self._restore_positions()
        batches = [rest]
        if limit := self._options.memory_limit:
            batches = threads.batches(rest, [self._values.size_of(i.requests) for i in rest], limit)
        steps = [functools.partial(self._assign_batch, batch[::-1]) for batch in batches]
        hosts = {request.host for request in self.requests}
        waits = [functools.partial(compat.wait_for_ops, host) for host in hosts]
        refresh = functools.partial(layer_state.refresh, self._layers, self._values.text)
        # The refresh is last: a layer may make a variable in it that `then` waits for.
        interrupts.finish([*steps, *self._actions, *waits, self._release, *then, refresh])

    def _restore_positions(self) -> list[Item]:
        """Moves the pipelines, which can still fail. Returns the items that are left to assign."""
        read: set[int] = set()
        for seek_plan in self._seeks:
            read.update(id(variable) for variable in seek_plan.reads)
        first = []
        if read:
            first = [item for item in self._items if _is_input(item, read)]
        undo = [undo_for([item.target for item in first])]
        try:
            for item in first:
                self._set(item, self._tensors(item))
            for seek_plan in self._seeks:
                undo.append(seek_plan.undo_from_here())
                if self._options.is_whole_run:  # All workers make a manager's restore.
                    cluster.on_all("position", seek_plan.seek)
                else:
                    seek_plan.seek()
        except BaseException:
            interrupts.finish(undo[::-1])
            raise
        done = set(map(id, first))
        return [item for item in self._items if id(item) not in done]

    def _assign_batch(self, stack: list[Item]) -> None:
        """Takes items off `stack` as they are assigned, so that it can go on after Ctrl-C."""
        requests = []
        if self._options.memory_limit:
            requests = requests_of(stack)
            garbage.return_free_memory()
            self._values.load(requests)
        while stack:
            self._set(stack[-1], self._tensors(stack[-1]))
            stack.pop()
        self._values.release(requests)

    def _release(self) -> None:
        self._values.release(self.requests)
        self._actions.clear()
        self._seeks.clear()


def _is_input(item: Item, variables: set[int]) -> bool:
    """Returns whether a pipeline that reads `variables`, by id, may depend on the item."""
    is_table = isinstance(item.target.op, shapes.TABLES)
    return is_table or any(id(variable) in variables for variable in shapes.variables(item.target))


def undo_for(saveables: Sequence[compat.SaveableObject]) -> Action:
    """Returns a function that gives the saveables their present values back."""
    parts: list[compat.SaveableObject] = []
    for saveable in saveables:
        variable = replicas.variable_of(saveable)
        if variable is None:
            parts.append(saveable)
        else:
            parts += [VariableSaveable(copy, saveable.name) for copy in variable.values]
    values = [_values_on_host(part) for part in parts]

    def undo() -> None:
        for part, tensors in zip(parts, values, strict=True):
            part.restore(tensors, None)

    return undo


def _values_on_host(saveable: compat.SaveableObject) -> list[tf.Tensor]:
    return [capture.on_host(capture.evaluate(spec)) for spec in saveable.specs]
