"""Makes a Saver's plan, by name."""

from __future__ import annotations

import collections
import re
from collections.abc import Container, Iterable, Sequence

from tf_ckpt_ext._src.objects import legacy, seeds
from tf_ckpt_ext._src.restore import plan as plan_lib
from tf_ckpt_ext._src.restore import saved_graph
from tf_ckpt_ext._src.restore.plan import Item, Plan, Problem
from tf_ckpt_ext._src.runtime import walk
from tf_ckpt_ext._src.saveables import naming
from tf_ckpt_ext._src.storage.bundle import Bundle

_SUFFIX = re.compile(r"_\d+(?=/|$)")  # With which a graph makes a name unique.


def for_saver(items: Sequence[Item], bundle: Bundle, wholes: Iterable[str]) -> Plan:
    """Finds the stored key of each item, whose requests come with the Saver's own names.

    Args:
        items: What the Saver needs.
        bundle: The checkpoint. In an object-based one, names are those of its variables.
        wholes: The names of objects that were to be saved whole.
    """
    plan = Plan(list(items))
    absent = {request.key for request in plan.requests} - bundle.entries.keys()
    if absent:
        plan = _with_absent_keys(items, absent, bundle)
    if stems := tuple(f"{name}/" for name in wholes):
        for key in sorted(bundle.entries.keys() - {request.key for request in plan.requests}):
            is_value = key.startswith(stems) and naming.ATTRIBUTES in key
            if is_value and not seeds.is_seed_key(key):
                message = f"{key} has no variable to go into. Build the model or optimizer first."
                plan.problems.append(Problem(message, (ValueError,)))
    return plan


def _with_absent_keys(items: Sequence[Item], absent: set[str], bundle: Bundle) -> Plan:
    """Looks for them among the variables' names, and leaves out those that a file may lack."""
    plan = Plan([])
    stored = _keys_by_variable_name(absent, bundle, plan)
    absent = absent - stored.keys()
    stored_names = set("/".join(bundle.entries).split("/"))
    for item in items:
        names = [request.key for request in item.requests]
        if len(names) == 1 and names[0] in absent and seeds.is_seed_key(names[0]):
            plan.absent_seeds += names
        elif _were_never_saved(names, stored_names):
            plan.never_saved += names
        else:
            requests = [r._replace(key=stored.get(r.key, r.key)) for r in item.requests]
            plan.items.append(item._replace(requests=requests))
    return plan


def _were_never_saved(keys: Sequence[str], stored_names: Container[str]) -> bool:
    return all(
        legacy.was_never_saved(key, stored_names, is_untracked=naming.ATTRIBUTES in key)
        for key in keys
    )


def doubled_model(plan: Plan, bundle: Bundle) -> list[Problem]:
    """Names the cause if the variables that the file lacks are twins of all that it has."""
    if all(request.key in bundle.entries for request in plan.requests):
        return []
    present: collections.Counter[tuple[str, str]] = collections.Counter()
    lacking = present.copy()
    for request in plan.requests:
        if request.dtype is not None and request.dtype.is_floating:
            counter = present if request.key in bundle.entries else lacking
            counter[_SUFFIX.sub("", request.key), str(request.shape)] += 1
    if not present or present.keys() != lacking.keys() or present - lacking:
        return []
    message = (
        "Each missing variable has a twin, so the model seems to be built twice in one graph, as "
        "when a notebook's cell is run again. Call tf.compat.v1.reset_default_graph() first."
    )
    return [Problem(message)]


def _keys_by_variable_name(names: set[str], bundle: Bundle, plan: Plan) -> dict[str, str]:
    """Returns the keys of those of `names` that variables had. Adds a problem if several did."""
    name_by_key = saved_graph.variable_names(bundle)
    candidates = walk.grouped(name_by_key, name_by_key.__getitem__)
    keys = {}
    for name in sorted(names & candidates.keys()):
        keys[name] = candidates[name][0]
        if len(candidates[name]) > 1:  # TensorFlow takes the last, right or wrong.
            message = (
                f"{name} is the name of several variables in this object-based checkpoint. "
                f"Use its key: {candidates[name]}."
            )
            plan.problems.append(plan_lib.missing(name, message))
    return keys
