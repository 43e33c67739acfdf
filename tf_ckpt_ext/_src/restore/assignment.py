"""Carries out a plan eagerly: all of it, or none."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import tensorflow as tf

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.restore.pending import PendingValues
from tf_ckpt_ext._src.restore.plan import Item, Plan
from tf_ckpt_ext._src.runtime import garbage, interrupts, threads
from tf_ckpt_ext._src.state import capture, layer_state, shapes
from tf_ckpt_ext._src.state.options import RestoreOptions
from tf_ckpt_ext._src.state.positions import Move
from tf_ckpt_ext._src.state.saveables import Action, CheckedSaveable


class Assignment:
    """Made from a checked plan, it reads the values and changes nothing until `run` is called."""

    def __init__(self, plan: Plan, values: PendingValues, options: RestoreOptions) -> None:
        self._values, self._options = values, options
        values.prefetch(plan.requests)
        self._requests, self._layers = plan.requests, plan.layers
        self._items: list[Item] = []
        self._actions: list[Action] = []
        self._moves: list[Move] = []
        for item in plan.items:
            if isinstance(item.target, CheckedSaveable):
                prepared = item.target._prepare(self._tensors(item), values.record, options)
                if isinstance(prepared, Move):
                    self._moves.append(prepared)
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
        item.target.restore(tensors, shapes.for_reshape(item.target, tensors) if reshape else None)

    def run(self, *then: Action) -> None:
        """Assigns everything, and calls `then`. Ctrl-C either undoes all of it or waits for it."""
        rest = self._restore_positions()
        batches = [rest]
        if limit := self._options.memory_limit:
            batches = threads.batches(rest, [self._values.size_of(i.requests) for i in rest], limit)
        steps = [functools.partial(self._assign_batch, batch[::-1]) for batch in batches]
        hosts = {request.host for request in self._requests}
        waits = [functools.partial(compat.wait_for_ops, host) for host in hosts]
        refresh = functools.partial(layer_state.refresh, self._layers, self._values.text)
        # The refresh is last: a layer may make a variable in it that `then` waits for.
        interrupts.finish([*steps, *self._actions, *waits, self._release, *then, refresh])

    def _restore_positions(self) -> list[Item]:
        """Moves the pipelines, which can still fail. Returns the items that are left to assign."""
        read = {id(variable) for move in self._moves for variable in move.reads}
        first = [item for item in self._items if _is_input(item, read)] if read else []
        undo = [undo_for([item.target for item in first])]
        try:
            for item in first:
                self._set(item, self._tensors(item))
            for move in self._moves:
                undo.append(move.undo_from_here())
                move.go()
        except BaseException:
            interrupts.finish(undo[::-1])
            raise
        done = set(map(id, first))
        return [item for item in self._items if id(item) not in done]

    def _assign_batch(self, stack: list[Item]) -> None:
        """Takes items off `stack` as they are assigned, so that it can go on after Ctrl-C."""
        requests = []
        if self._options.memory_limit:
            requests = [request for item in stack for request in item.requests]
            garbage.return_free_memory()
            self._values.load(requests)
        while stack:
            self._set(stack[-1], self._tensors(stack[-1]))
            stack.pop()
        self._values.release(requests)

    def _release(self) -> None:
        self._values.release(self._requests)
        self._actions.clear()
        self._moves.clear()


def _is_input(item: Item, variables: set[int]) -> bool:
    """Whether a pipeline that reads `variables`, by id, may depend on the item."""
    is_table = isinstance(item.target.op, shapes.TABLES)
    return is_table or any(id(variable) in variables for variable in shapes.variables(item.target))


def undo_for(saveables: Sequence[compat.SaveableObject]) -> Action:
    """Returns a function that gives the saveables their present values back."""
    values = [list(map(capture.evaluate, saveable.specs)) for saveable in saveables]
    return lambda: [s.restore(tensors, None) for s, tensors in zip(saveables, values, strict=True)]
