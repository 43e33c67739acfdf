"""Pairs the weights of a file's tree with those of a live one. It never guesses."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence

from tf_ckpt_ext._src.runtime import text
from tf_ckpt_ext._src.warm_start.trees import Unit, Weight

Shapes = Callable[[Weight], tuple[int, ...]]


class NoSuchName(Exception):
    """A name that the user has given does not stand for one thing."""


def name_of(named: Unit | Weight, root: Unit) -> str:
    return named.names_under(root)[0]


def find(root: Unit, name: str, where: str) -> Unit | Weight:
    """What `name` stands for: a whole path, or else the end of just one."""
    name = name.strip("/")
    spellings = {named: named.names_under(root) for named in root.below()}
    found = [named for named, names in spellings.items() if name in names] or [
        named
        for named, names in spellings.items()
        if any(other.endswith(f"/{name}") for other in names)
        or (isinstance(named, Weight) and name in (named.variable_name, named.key))
    ]
    if len(found) == 1:
        return found[0]
    choices = text.some(
        (name_of(named, root) for named in found or [*root.parts, *root.weights]), 12
    )
    raise NoSuchName(
        f"{name!r} is {'ambiguous' if found else 'not'} in {where}, which has {choices}."
    )


class Pairing:
    def __init__(self, shape_of: Shapes, skipped: Container[Weight]) -> None:
        self._shape_of, self._skipped = shape_of, skipped
        self.sources: dict[Weight, Weight] = {}  # By live weight.
        self.problems: list[str] = []
        self.undecided: set[Weight] = set()  # Live weights that `problems` has covered.
        self._renamed: set[Unit | Weight] = set()

    @property
    def score(self) -> int:
        """How well the two trees go together."""
        pairs = self.sources.items()
        return sum(1 + (self._shape_of(live) == self._shape_of(saved)) for live, saved in pairs)

    def pair(self, saved: Unit, live: Unit, rename: Mapping[str, str]) -> Pairing:
        pairs: dict[Unit | Weight, tuple[str, Unit | Weight]] = {}
        for old, new in rename.items():
            try:
                source, target = find(saved, old, "the file"), find(live, new, "the program")
            except NoSuchName as error:
                self.problems.append(f"rename: {error}")
                continue
            if target in pairs:
                self.problems.append(
                    f"rename: both {pairs[target][0]!r} and {old!r} go to {new!r}."
                )
            elif type(source) is not type(target):
                self.problems.append(f"rename: of {old!r} and {new!r}, only one is a layer.")
            else:
                pairs[target] = old, source
                self._renamed |= {source, target}
        for target, (_, source) in pairs.items():
            if isinstance(source, Unit) and isinstance(target, Unit):
                self._pair_units(source, target)
            elif isinstance(source, Weight) and isinstance(target, Weight):
                self.sources[target] = source
        self._pair_units(saved, live)
        return self

    def _pair_units(self, saved: Unit, live: Unit) -> None:
        for weight in live.weights:
            source = saved.weight_like(weight)
            if source is not None and not {source, weight} & self._renamed:
                self.sources[weight] = source
        sources = [part for part in saved.parts if part not in self._renamed]
        targets = [part for part in live.parts if part not in self._renamed]
        for is_match in (_has_name_of, _has_attribute_of):
            for target in list(targets):
                found = [source for source in sources if is_match(source, target)]
                if len(found) == 1 and sum(is_match(found[0], other) for other in targets) == 1:
                    sources.remove(found[0])
                    targets.remove(target)
                    self._pair_units(found[0], target)
        for old, new in self._in_order(sources, targets):
            is_position = old.attribute is None or new.attribute is None
            if is_position and not (old.given_name and new.given_name):
                self._pair_units(old, new)

    def _in_order(self, sources: list[Unit], targets: list[Unit]) -> list[tuple[Unit, Unit]]:
        """Pairs what is left. If layers were added or removed, their shapes must tell which."""
        if len(sources) != len(targets):
            targets = [t for t in targets if not all(w in self._skipped for w in t.all_weights)]
        if len(sources) == len(targets) or all(unit.attribute for unit in sources + targets):
            return list(zip(sources, targets, strict=False))
        few, many = sorted([sources, targets], key=len)
        earliest, latest = self._embed(few, many), self._embed(few[::-1], many[::-1])[::-1]
        if earliest != latest:
            self.undecided.update(weight for target in targets for weight in target.all_weights)
            self.problems.append(
                f"The file's layers {_labels(sources)} could go to the program's "
                f"{_labels(targets)} in more than one way. Say which with rename=, or name the new "
                "ones in skip=."
            )
            return []
        chosen = earliest or many
        return list(zip(*((few, chosen) if few is sources else (chosen, few)), strict=False))

    def _embed(self, few: Sequence[Unit], many: Sequence[Unit]) -> list[Unit]:
        """The first run through `many` that has the shapes of `few`. Empty if there is none."""

        def shapes(unit: Unit) -> list[tuple[int, ...]]:
            return sorted(map(self._shape_of, unit.all_weights))

        remaining, found = iter(many), []
        for unit in few:
            found += [next((other for other in remaining if shapes(other) == shapes(unit)), None)]
        return [] if None in found else found  # type: ignore[return-value]


def _has_name_of(source: Unit, target: Unit) -> bool:
    if target.given_name is None:
        return False
    if source.given_name is not None:
        return source.given_name == target.given_name
    return target.given_name in source.scopes


def _has_attribute_of(source: Unit, target: Unit) -> bool:
    return source.attribute is not None and source.attribute == target.attribute


def _labels(units: Sequence[Unit]) -> str:
    return text.some((unit.labels[0] for unit in units), 8)


def choose_source(root: Unit, pair_with: Callable[[Unit], Pairing]) -> Unit:
    """The model in a file: its root, or what that holds if it holds just one thing with weights."""
    chain = [root]
    while not chain[-1].is_layer and len(chain[-1].parts) == 1:
        chain += chain[-1].parts
    scores = {unit: pair_with(unit).score for unit in chain}
    last = chain[-1]
    if not any(scores.values()) and not last.is_layer and len(last.parts) > 1:
        choices = text.some((f'source="{name_of(part, root)}"' for part in last.parts), 20)
        raise NoSuchName(f"The file has several models. Pass one of: {choices}.")
    return max(reversed(chain), key=scores.__getitem__)
