"""What a manager saves beside a Checkpoint's objects, without being asked to."""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf
from absl import logging

from tf_ckpt_ext._src import errors
from tf_ckpt_ext._src.manager import global_generators, machine, optimizer_edits
from tf_ckpt_ext._src.objects import object_graph
from tf_ckpt_ext._src.restore.pending import PendingValues
from tf_ckpt_ext._src.saveables.options import RestoreOptions
from tf_ckpt_ext._src.storage.bundle import Bundle


class UnaskedState:
    """The machine, the global random generators, and how the script has set up its optimizers."""

    def __init__(self, checkpoint: tf.train.Checkpoint, *, machine_only: bool) -> None:
        self.machine = machine.MachineCheck(checkpoint)
        self._view = object_graph.View.for_checkpoint(checkpoint)
        self._machine_only = machine_only

    def note_setups(self) -> None:
        """Looks at the optimizers, before training or a restore changes them."""
        if not self._machine_only and tf.executing_eagerly():
            optimizer_edits.note_setups(self._view)

    def records(self, nodes: Sequence[object_graph.Node]) -> dict[str, str]:
        composites = object_graph.composites(nodes)
        records = machine.records_for(composites)
        if not self._machine_only:
            records.update(global_generators.records_for(composites))
            records.update(optimizer_edits.records_for(composites))
        return records

    def restore(self, bundle: Bundle, *, is_rollback: bool) -> list[str]:
        """Follows the restore of the objects. Returns the edits that it has taken up."""
        edits = []
        try:
            values = PendingValues(bundle, RestoreOptions())
            self.machine.after_restore(values)
            if not self._machine_only:
                composites = self._view.composites()
                edits = optimizer_edits.take_up(values, composites, is_rollback=is_rollback)
                global_generators.restore(values, composites)
        except (errors.CheckpointError, tf.errors.OpError, ValueError) as error:
            logging.warning(
                "%s was restored without its global random generators: %s", bundle.prefix, error
            )
        return edits
