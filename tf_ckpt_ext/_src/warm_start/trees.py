"""A model as its user thinks of it: layers with weights. Files and live models both become one."""

from __future__ import annotations

import dataclasses
import enum
import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence

import tensorflow as tf

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.objects.wiring import Wiring
from tf_ckpt_ext._src.runtime import walk

# What Keras 2 called the weights that Keras 3 has renamed.
_OLD_NAMES = {"kernel": "depthwise_kernel", "adapt_mean": "mean", "adapt_variance": "variance"}
_HOLDERS = ("Layer", "RNN", "StackedRNNCells", "Bidirectional")
ADAPTER = re.compile(r"lora_(\w+)_[ab]")  # LoRA's, with the name of the weight that it adapts.


class Layout(enum.Enum):
    """How a file tells apart what a layer holds."""

    OBJECTS = enum.auto()  # By attributes, and by places in lists. A checkpoint does.
    CLASSES = enum.auto()  # By attributes, and by places among the layers of one class.
    LAYERS = enum.auto()  # By places in `model.layers`.
    TRAINABLE_FIRST = enum.auto()  # By the names in one list of weights, of which frozen are last.
    EXPORTED = enum.auto()  # By the names in one list of weights.


@dataclasses.dataclass(eq=False)
class Named:
    node_id: int  # In the object graph.
    parent: Unit | None
    labels: list[str]  # What the user may call it. The first is shown.
    obj: compat.Trackable = dataclasses.field(default=None, kw_only=True)  # None in a file.

    def name_under(self, root: Unit) -> str:
        """Returns its path as it is shown."""
        if self is root or self.parent is None:
            return ""
        return f"{self.parent.name_under(root)}/{self.labels[0]}".lstrip("/")

    def names_under(self, root: Unit) -> list[str]:
        """Every spelling of its path."""
        if self is root or self.parent is None:
            return [""]
        spellings = itertools.product(self.parent.names_under(root), self.labels)
        return [f"{stem}/{label}".lstrip("/") for stem, label in spellings]


@dataclasses.dataclass(eq=False)
class Weight(Named):
    parent: Unit
    key: str
    variable_name: str
    attributes: list[str]
    shape: tuple[int, ...]

    @property
    def adapts(self) -> str | None:
        """If it is a LoRA adapter, the attribute of the weight that it adds to."""
        for attribute in self.attributes:
            if match := ADAPTER.fullmatch(attribute):
                return match[1]
        return None

    @property
    def adapters(self) -> list[Weight]:
        own = [other for other in self.parent.adapters if other.adapts in self.attributes]
        return sorted(own, key=lambda adapter: adapter.attributes)


@dataclasses.dataclass(eq=False)
class Unit(Named):
    """A layer, a module, or a list or dict of those. It has weights at or below it."""

    attribute: str | None = None  # None if it is known only by its position.
    name: str = ""  # Empty, as is the class's, where a file does not say.
    class_name: str = ""
    is_named_by_user: bool = False
    is_layer: bool = False
    weights: list[Weight] = dataclasses.field(default_factory=list)
    parts: list[Unit] = dataclasses.field(default_factory=list)
    layout: Layout = Layout.OBJECTS
    wiring: Wiring = ()
    group: str = ""  # Its path in a Keras file.
    layer_count: int = 0  # Of a model, with the layers that have no weights.

    def below(self) -> Iterator[Unit | Weight]:
        yield from self.weights
        for part in self.parts:
            yield part
            yield from part.below()

    @functools.cached_property
    def all_weights(self) -> list[Weight]:
        return [named for named in self.below() if isinstance(named, Weight)]

    @functools.cached_property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        return tuple(sorted(weight.shape for weight in self.all_weights if not weight.adapts))

    @functools.cached_property
    def scopes(self) -> list[str]:
        """What the names of all its variables have in their paths, which includes its own name."""
        first, *rest = (weight.variable_name.split("/")[:-1] for weight in self.all_weights)
        common = set(first).intersection(*rest)
        return [scope for scope in first if scope in common]

    @functools.cached_property
    def adapters(self) -> list[Weight]:
        return [weight for weight in self.weights if weight.adapts]

    @functools.cached_property
    def _by_attribute(self) -> dict[str, Weight]:
        by_attribute: dict[str, Weight] = {}
        for weight in reversed(self.weights):  # So that the first wins.
            by_attribute.update(dict.fromkeys(weight.attributes, weight))
        return by_attribute

    @functools.cached_property
    def _by_leaf(self) -> dict[str, list[Weight]]:
        return walk.grouped(self.weights, lambda weight: leaf(weight.variable_name))

    @functools.cached_property
    def _by_name(self) -> list[dict[str, list[Unit | Weight]]]:
        """Indexes what is below it: by its path as shown, by any whole path, and by their ends."""
        indexes: list[dict[str, list[Unit | Weight]]] = [{}, {}, {}]
        for named in self.below():
            paths = named.names_under(self)
            ends = set()
            for path in paths:
                ends.update(endings(path.split("/")))
            if isinstance(named, Weight):
                ends.update([named.variable_name, named.key])
            for index, names in zip(indexes, [paths[:1], set(paths), ends], strict=True):
                for name in names:
                    index.setdefault(name, []).append(named)
        return indexes

    def called(self, name: str) -> list[Unit | Weight]:
        """Returns what a user may mean by a name."""
        return next((index[name] for index in self._by_name if name in index), [])

    def weight_like(self, other: Weight) -> Weight | None:
        """Returns its weight under the same attribute as `other`, or else of the same name."""
        for attribute in [*other.attributes, *map(_OLD_NAMES.get, other.attributes)]:
            if attribute in self._by_attribute:
                return self._by_attribute[attribute]
        name = leaf(other.variable_name)
        namesakes = self._by_leaf.get(name, [])
        if len(namesakes) == 1 and name:
            return namesakes[0]
        return None

    def kind(self, partner: Unit) -> str | None:
        """Returns its class, if that is one of Keras's own layers.

        Any other may have been renamed.
        """
        if self.class_name:
            return _kinds().get(stem(self.class_name))
        if any("moving_mean" in weight.attributes for weight in self.weights):
            return "BatchNormalization"
        # A name that the program has too may be the user's, and then says nothing of the class.
        name = self.scopes[-1] if self.weights and self.scopes else partner.name
        if name == partner.name:
            return None
        return _kinds().get(stem(name))


def leaf(variable_name: str) -> str:
    """Returns a variable's own name. Empty if it was given none."""
    return re.sub(r"^[Vv]ariable(_\d+)?$", "", variable_name.rpartition("/")[2])


def stem(name: str) -> str:
    """Returns what a class's name and the names that Keras makes of it have in common."""
    return re.sub(r"_\d+$|_", "", name).lower()


def endings(scopes: Sequence[str]) -> list[str]:
    """Returns "a/b/c", "b/c" and "c"."""
    return ["/".join(scopes[start:]) for start in range(len(scopes))]


def unique(labels: Iterable[str | None]) -> list[str]:
    return list(dict.fromkeys(filter(None, labels)))


@functools.cache
def _kinds() -> dict[str, str]:
    """By stem. A cell is of the kind of its layer, and a layer that holds others is of none."""
    kinds = {}
    for cls in vars(tf.keras.layers).values():
        if not isinstance(cls, type) or issubclass(cls, tf.keras.layers.Wrapper):
            continue
        if cls.__name__ not in _HOLDERS:
            kinds[stem(cls.__name__)] = cls.__name__.removesuffix("Cell")
    return kinds
