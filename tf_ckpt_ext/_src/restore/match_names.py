"""Matches the keys that a Saver wants with those in a checkpoint."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.state import checks, object_graph, saveables
from tf_ckpt_ext._src.storage.bundle import Bundle


def match(
    wanted: Sequence[checks.TensorRequest],
    bundle: Bundle,
    optional: Iterable[str],
    wholes: Iterable[str] = (),
) -> dict[str, str | None]:
    """Checks `wanted` against `bundle`, and raises one error for all that does not fit.

    Args:
        wanted: What the Saver needs.
        bundle: The checkpoint.
        optional: Keys that the restore could skip. Those of seeds may be absent.
        wholes: The names of objects that were to be saved whole.

    Returns:
        For each wanted key that is not stored as such: its key in an object-based checkpoint,
        or None if it is an absent seed.
    """
    absent = {want.key for want in wanted if want.key not in bundle.entries}
    stored: dict[str, str | None] = {}
    problems = []
    if absent and (graph := bundle.text(object_graph.KEY)):
        by_name: dict[str, list[str]] = {}
        for node in compat.TrackableObjectGraph.FromString(graph).nodes:
            for attribute in node.attributes:
                by_name.setdefault(attribute.full_name, []).append(attribute.checkpoint_key)
        for name in sorted(absent & by_name.keys()):
            stored[name] = by_name[name][0]
            if len(by_name[name]) > 1:  # Stock takes the last, right or wrong.
                message = (
                    f"{name} is the name of several variables in this object-based checkpoint."
                )
                problems.append(checks.missing(name, f"{message} Use its key: {by_name[name]}."))
    seeds = [
        key for key in optional if key in absent - stored.keys() and saveables.is_seed_key(key)
    ]
    stored.update(dict.fromkeys(seeds))
    if stored:
        wanted = [w._replace(key=stored.get(w.key) or w.key) for w in wanted if w.key not in seeds]
    problems += checks.problems(wanted, bundle.entries)
    if stems := tuple(f"{name}/" for name in wholes):
        for key in sorted(bundle.entries.keys() - {want.key for want in wanted}):
            if (
                key.startswith(stems)
                and object_graph.ATTRIBUTES in key
                and not saveables.is_seed_key(key)
            ):
                message = f"{key} has no variable to go into. Build the model or optimizer first."
                problems.append(checks.Problem(message, (ValueError,)))
    checks.require_none(problems, bundle.prefix)
    checks.warn_of_absent_seeds(seeds, bundle.prefix)
    return stored
