"""An eager restore of a name-based checkpoint into objects, by their variables' names."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tf_ckpt_ext._src import collect, compat
from tf_ckpt_ext._src.restore.pending import PendingValues
from tf_ckpt_ext._src.state import assignment, checks, object_graph, saveables
from tf_ckpt_ext._src.storage.bundle import Bundle


class NameRestoration(compat.NameBasedCoordinator):
    """Subclasses stock's coordinator, which TensorFlow hands every object that is added later."""

    def __init__(self, bundle: Bundle, strict: bool, on_change: str) -> None:
        super().__init__(bundle.prefix)
        self._held = PendingValues(bundle)
        self._strict, self._on_change = strict, on_change

    def check(
        self, nodes: Sequence[object_graph.Node]
    ) -> list[tuple[Any, list[checks.TensorRequest]]]:
        """Returns the saveables that the checkpoint has values for, if those fit."""
        targets, required, seeds = [], [], []
        for node in nodes:
            for saveable in self._saveables(node.obj):
                wants = checks.wants(saveable)
                if all(want.key in self._held.entries for want in wants):
                    targets.append((saveable, wants))
                elif collect.is_seed(node.obj):
                    seeds.append(node.path)
                    continue
                else:
                    self.unused_attributes.setdefault(node.obj, []).append(saveable.name)
                    if not self._strict or saveable.name == "save_counter":
                        continue
                required += wants
        checks.require_none(checks.problems(required, self._held.entries), self.save_path)
        checks.warn_of_absent_seeds(seeds if self._strict else (), self.save_path)
        return targets

    def _saveables(self, obj: Any) -> Sequence[Any]:
        if isinstance(obj, compat.KerasVariable):  # Named as our Saver names it.
            return collect.of_named(obj, obj.path)
        if type(obj) in saveables.PLAIN_VARIABLES:
            return collect.of_var_list([obj])
        return list(self.globally_named_object_attributes(obj))

    def begin(
        self, bundle: Bundle, nodes: Sequence[object_graph.Node], io_device: str | None
    ) -> Callable[[], None]:
        """Checks and reads everything. Returns what assigns it."""
        targets = self.check(nodes)
        if self._strict and not targets:
            problem = checks.Problem("No variable's name matches.", (AssertionError,))
            checks.require_none([problem], self.save_path)
        # Whole, and kept: several variables can have one name in eager mode.
        self._held.fill(bundle, [], self._held.entries, io_device)
        steps = self._steps(targets)

        def apply() -> None:
            assignment.run(steps)
            for node in nodes:
                compat.initialize_tracking(node.obj)
                node.obj._name_based_restores.add(self)
                node.obj._update_uid = self.restore_uid

        return apply

    def eager_restore(self, trackable: Any) -> None:
        assignment.run(self._steps(self.check([object_graph.Node(trackable, "")])))

    def _steps(
        self, targets: Sequence[tuple[Any, list[checks.TensorRequest]]]
    ) -> list[assignment.Step]:
        return [self._held.step(saveable, wants, self._on_change) for saveable, wants in targets]
