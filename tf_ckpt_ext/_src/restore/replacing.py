"""A later restore ends what earlier ones left waiting, unless their files hold other parts."""

from __future__ import annotations

from collections.abc import Sequence

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.objects import identity, object_graph
from tf_ckpt_ext._src.restore import build_hooks, coordinator
from tf_ckpt_ext._src.restore.coordinator import Coordinator, Wait
from tf_ckpt_ext._src.restore.match_objects import Live, Match


def end_earlier_waits(
    later: Coordinator, match: Match, required: Sequence[object_graph.Node]
) -> None:
    earlier = [
        restore for restore in coordinator.unfinished if restore.restore_uid < later.restore_uid
    ]
    if not earlier:
        return
    node_ids: dict[int, int | None] = dict.fromkeys(id(node.obj) for node in required)
    node_ids.update((id(obj), node_id) for node_id, obj in match.composites)
    for restore in earlier:
        for key in restore.waits.keys() & node_ids.keys():
            wait = restore.waits[key]
            held = set(restore.graph.below(wait.node_ids)) - restore.matched_proto_ids
            keys = restore.graph.keys_of_all(held)
            owner = wait.owner()
            if owner is not None and _supersedes(later, owner, node_ids[key], keys):
                restore.replaced |= held
                _end(restore, restore.waits.pop(key))


def _supersedes(later: Coordinator, owner: Live, node_id: int | None, keys: set[str]) -> bool:
    """Whether the later file's node for `owner` makes the earlier values under `keys` obsolete."""
    if later.restore_options.is_whole_run or not keys:
        return True
    if node_id is None:
        return False
    graph = later.graph
    layer = graph.identity.layers.get(node_id)
    if identity.is_optimizer(owner) or (layer and layer.class_name == type(owner).__name__):
        return True  # It was saved whole, so what the file lacks did not exist then.
    return keys <= graph.keys_below([node_id])


def _end(restore: Coordinator, wait: Wait) -> None:
    build_hooks.cancel(wait.owner(), restore)
    for reference, name in wait.parents:
        if (parent := reference()) is not None:
            home = compat.deferred_dependencies(parent)
            home[name] = [node for node in home.get(name, ()) if node.checkpoint is not restore]
    if not restore.waits:
        coordinator.unfinished.discard(restore)
        restore.expect_partial = True  # TensorFlow would warn of the values that were left.
