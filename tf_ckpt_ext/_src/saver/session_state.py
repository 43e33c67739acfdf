"""Restores a Saver's Python state beside a session, whose ops cannot."""

from __future__ import annotations

from tf_ckpt_ext._src import collect, compat
from tf_ckpt_ext._src.restore import assignment, plan
from tf_ckpt_ext._src.restore.pending import PendingValues
from tf_ckpt_ext._src.runtime.interrupts import Action
from tf_ckpt_ext._src.saveables.options import RestoreOptions
from tf_ckpt_ext._src.saver import match_names
from tf_ckpt_ext._src.storage.bundle import Bundle


def prepare(saveables: collect.Saveables, bundle: Bundle, options: RestoreOptions) -> Action:
    """Reads and checks the values. Returns what assigns them."""
    if not saveables:
        return lambda: None
    with compat.eager_mode():
        values = PendingValues(bundle, options)
        items = [plan.item_for(saveable, values.entries) for saveable in saveables]
        matched = match_names.for_saver(items, bundle, ())
        plan.check(matched, values.entries, bundle.prefix)
        prepared = assignment.prepare(matched, values)

    def assign() -> None:
        with compat.eager_mode():
            prepared.run()

    return assign
