"""What the objects that a Saver saves whole are: their layers, vocabularies and optimizers."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.objects import identity, object_graph, vocabularies
from tf_ckpt_ext._src.objects.layer_state import RestoredLayer
from tf_ckpt_ext._src.restore import identity_checks
from tf_ckpt_ext._src.restore.plan import Plan, Problem
from tf_ckpt_ext._src.runtime import walk
from tf_ckpt_ext._src.saver import var_lists
from tf_ckpt_ext._src.storage import records
from tf_ckpt_ext._src.storage.bundle import Bundle

# Both records go by path.
_VOCABULARIES_KEY = records.PREFIX + "vocabularies"
_VOCABULARIES = records.Kind({"digests": {str: str}})
_IDENTITY_KEY = records.PREFIX + "wholes"
_IDENTITY = records.Kind(
    {
        "layers": {str: (str, str, bool)},
        "optimizers": {str: (str, [str])},
        "adapter_scales": {str: float},
    }
)

Wholes = Mapping[str, compat.Trackable]


def _by_path(wholes: Wholes) -> dict[str, compat.Trackable]:
    objects = {}
    for name, whole in wholes.items():
        for node in object_graph.composites(var_lists.walk_whole(whole)):
            objects[f"{name}/{node.path}".rstrip("/")] = node.obj
    return objects


def records_of(wholes: Wholes) -> dict[str, str | bytes]:
    """Returns the entries to add to a checkpoint, by key."""
    by_key: dict[str, str | bytes] = {}
    digests = {}
    fields: records.Record = {name: {} for name in _IDENTITY.fields}
    for path, obj in _by_path(wholes).items():
        if identity.is_optimizer(obj):
            fields["optimizers"][path] = identity.identify_optimizer(obj)[:2]
        if isinstance(obj, compat.AnyLayer):
            fields["layers"][path] = identity.identify_layer(obj)
        if scale := identity.adapter_scale(obj):
            fields["adapter_scales"][path] = scale
        if vocabularies.can_have(obj) and (vocabulary := vocabularies.read(obj)):
            digests[path] = vocabulary.digest
            by_key[vocabularies.key_of(vocabulary.digest)] = vocabulary.data
    if digests:
        by_key[_VOCABULARIES_KEY] = _VOCABULARIES.encode(digests=digests)
    if any(fields.values()):
        by_key[_IDENTITY_KEY] = _IDENTITY.encode(**fields)
    return by_key


def add_to(plan: Plan, wholes: Wholes, bundle: Bundle) -> None:
    """Has a plan refresh the layers, and refuse objects that are not the saved ones."""
    objects = _by_path(wholes)
    layers = {path: obj for path, obj in objects.items() if isinstance(obj, compat.AnyLayer)}
    digests = (bundle.record(_VOCABULARIES_KEY, _VOCABULARIES) or {}).get("digests", {})
    for path, layer in layers.items():
        digest = digests.get(path)
        key = vocabularies.key_of(digest) if digest else ""
        plan.layers.append(RestoredLayer(layer, layer.built, key))
        if digest and vocabularies.can_have(layer):
            live = vocabularies.read(layer)
            if live and live.digest != digest:
                message = f"{path} was saved with another vocabulary, or other bin boundaries."
                plan.problems.append(Problem(message, (ValueError,)))
    if record := bundle.record(_IDENTITY_KEY, _IDENTITY):
        sentences = [*_other_objects(record, objects), *_moved_layers(record, layers)]
        plan.problems += [Problem(sentence, (ValueError,)) for sentence in sentences]


def _other_objects(record: records.Record, objects: Wholes) -> Iterator[str]:
    for path, obj in objects.items():
        if path in record["optimizers"] and identity.is_optimizer(obj):
            class_name, lineage = record["optimizers"][path]
            yield from identity_checks.check_optimizer_class(
                identity.Optimizer(class_name, lineage, []), obj
            )
        if isinstance(obj, compat.KerasLayer):
            yield from identity_checks.check_adapters(record["adapter_scales"].get(path), obj)


def _moved_layers(record: records.Record, layers: Wholes) -> Iterator[str]:
    common = layers.keys() & record["layers"].keys()
    for paths in walk.grouped(common, lambda path: path.rpartition("/")[0]).values():
        saved = {path: identity.Layer(*record["layers"][path]) for path in paths}
        live = {path: identity.identify_layer(layers[path]) for path in paths}
        yield from identity_checks.check_layer_order(
            saved, live, lambda path: bool(layers[path].weights)
        )
