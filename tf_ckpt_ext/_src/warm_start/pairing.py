"""Pairs the weights of a file's tree with those of a live one. It never guesses."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence

from tf_ckpt_ext._src.runtime import text, walk
from tf_ckpt_ext._src.warm_start import branches
from tf_ckpt_ext._src.warm_start.branches import Pair
from tf_ckpt_ext._src.warm_start.target import Target
from tf_ckpt_ext._src.warm_start.trees import Layout, Unit, Weight, stem

Rename = Mapping[str, object]  # To a name, or to the layer or the variable itself.


class NoSuchName(Exception):
    """A name that the user has given does not stand for one thing."""


def find(root: Unit, name: str, where: str) -> Unit | Weight:
    """Finds what `name` stands for: a path as shown, any whole path, or the end of just one."""
    name = name.strip("/")
    candidates = root.called(name)
    if len(candidates) == 1:
        return candidates[0]
    fault = "ambiguous"
    if not candidates:
        fault = "not"
        candidates = [*root.parts, *root.weights]
    choices = text.some((named.name_under(root) for named in candidates), 12)
    raise NoSuchName(f"{name!r} is {fault} in {where}, which has {choices}.")


class Pairing:
    def __init__(self, saved: Unit, target: Target, rename: Rename) -> None:
        self._saved = saved
        self._target = target
        self.sources: dict[Weight, Weight] = {}  # By live weight.
        self.problems: list[str] = []
        self.undecided: set[Weight] = set()  # Live weights that `problems` has covered.
        self.has_kept_order = not rename  # Whether the layers are listed as in the file.
        self._guesses: list[Pair] = []
        self._renamed: set[int] = set()
        renames = self._resolve(rename)
        for live, source in renames.items():
            if isinstance(source, Unit) and isinstance(live, Unit):
                self._pair_units(source, live)
            elif isinstance(source, Weight) and isinstance(live, Weight):
                self.sources[live] = source
        self._pair_units(saved, target.root)
        if self._guesses:
            pairs = [*zip(renames.values(), renames, strict=True), *self._guesses]
            names = {old.name_under(saved): new.name_under(target.root) for old, new in pairs}
            self.problems.append(
                "Some layers have one shape and no names, and the file does not say which is "
                "which. Name them, or check this guess and pass it: "
                f"rename={text.literal(names)}"
            )

    @property
    def score(self) -> int:
        """How well the two trees go together."""
        fitting = [live for live, saved in self.sources.items() if live.shape == saved.shape]
        return len(self.sources) + len(fitting)

    def _resolve(self, rename: Rename) -> dict[Unit | Weight, Unit | Weight]:
        """Returns the sources that the user has chosen, by live layer or weight."""
        sources: dict[Unit | Weight, Unit | Weight] = {}
        given: dict[Unit | Weight, str] = {}
        for old, new in rename.items():
            try:
                source = find(self._saved, old, "the file")
                live = self._find_live(new)
            except NoSuchName as error:
                self.problems.append(f"rename: {error}")
                continue
            if live in sources:
                self.problems.append(f"rename: both {given[live]!r} and {old!r} go to {new!r}.")
            elif type(source) is not type(live):
                self.problems.append(f"rename: of {old!r} and {new!r}, only one is a layer.")
            else:
                sources[live] = source
                given[live] = old
                self._renamed |= {id(source), id(live.obj)}
        return sources

    def _find_live(self, new: object) -> Unit | Weight:
        if isinstance(new, str):
            return find(self._target.root, new, "the program")
        if (named := self._target.named(new)) is None:
            raise NoSuchName(f"{new!r} is not a part of the target that has weights.")
        return named

    def _pair_units(self, saved: Unit, whole: Unit) -> None:
        live = self._target.as_in(saved, whole)
        self._pair_weights(saved, live)
        sources = [part for part in saved.parts if id(part) not in self._renamed]
        targets = [part for part in live.parts if id(part.obj) not in self._renamed]
        pairs = _take_matches(sources, targets, _possible_names, _given_name)
        pairs += _take_matches(sources, targets, lambda u: [u.attribute], lambda u: u.attribute)
        if saved.wiring and live.wiring:
            old = branches.signatures(saved)
            new = branches.signatures(live)
            pairs += _take_matches(
                sources, targets, lambda u: [old.get(u.name)], lambda u: new.get(u.name)
            )
            sources = branches.in_wired_order(saved, sources)
            targets = branches.in_wired_order(live, targets)
        pairs += self._by_position(saved, live, sources, targets)
        self.has_kept_order &= _is_in_order(saved, live, pairs)
        for source, part in pairs:
            kinds = source.kind(part), part.kind(source)
            if all(kinds) and kinds[0] != kinds[1] and not self._is_skipped(part):
                self.problems.append(
                    f"{part.name_under(self._target.root)} is of the class {kinds[1]}, so it does "
                    f"not get the file's {source.name_under(self._saved)}, which is of {kinds[0]}."
                )
            else:
                self._pair_units(source, part)

    def _pair_weights(self, saved: Unit, live: Unit) -> None:
        """By name. In a list, those without names pair by position, if there are as many."""
        sources = {}
        for weight in live.weights:
            if source := saved.weight_like(weight):
                sources[weight] = source
        if saved.layout is not Layout.OBJECTS:
            if len(set(sources.values())) < len(sources):  # The list is of several layers.
                sources = {}
            sources.update(_nameless_pairs(saved, live, sources))
        for weight, source in sources.items():
            if not {id(source), id(weight.obj)} & self._renamed:
                self.sources[weight] = source

    def _by_position(
        self, saved: Unit, live: Unit, sources: list[Unit], targets: list[Unit]
    ) -> list[Pair]:
        whole = self._target.named(live.obj)
        may_be_reordered = branches.may_be_reordered(
            saved, whole if isinstance(whole, Unit) else live
        )
        pairs: list[Pair] = []
        for group in _listed_together(saved, sources, targets):
            by_shape = self._by_shape(*group) if may_be_reordered else []
            pairs += filter(_may_pair_by_position, by_shape or self._in_order(*group))
        if not may_be_reordered:
            return pairs
        has_unpaired = len(pairs) < max(len(sources), len(targets))
        is_edited = has_unpaired or any(self._is_skipped(part) for part in live.parts)
        for guesses in branches.doubtful_groups(saved, live, pairs, is_edited):
            self._guesses += guesses
            pairs = _replaced(pairs, guesses)
        return pairs

    def _is_skipped(self, unit: Unit) -> bool:
        return self._target.skipped.issuperset(unit.all_weights)

    def _by_shape(self, sources: list[Unit], targets: list[Unit]) -> list[Pair]:
        """Pairs the layers of each shape in order, if the file has as many as are needed."""
        pairs: list[Pair] = []
        for old, new in _grouped(sources, targets, key=lambda unit: unit.shapes):
            if all(self._is_skipped(unit) for unit in new):
                continue
            if len(old) != len(new):
                return []
            pairs += zip(old, new, strict=True)
        return pairs

    def _in_order(self, sources: list[Unit], targets: list[Unit]) -> list[Pair]:
        """Pairs what is left. If layers were added or removed, their shapes must tell which."""
        if len(sources) != len(targets):
            targets = [target for target in targets if not self._is_skipped(target)]
        if len(sources) == len(targets) or all(unit.attribute for unit in sources + targets):
            return list(zip(sources, targets, strict=False))
        few, many = sorted([sources, targets], key=len)
        earliest = _first_run_like(few, many)
        latest = _first_run_like(few[::-1], many[::-1])[::-1]
        if earliest != latest:
            for target in targets:
                self.undecided.update(target.all_weights)
            self.problems.append(
                f"The file's layers {_labels(sources)} could go to the program's "
                f"{_labels(targets)} in more than one way. Say which with rename=, or name the new "
                "ones in skip=."
            )
            return []
        chosen = earliest or many
        if few is sources:
            return list(zip(sources, chosen, strict=False))
        return list(zip(chosen, targets, strict=False))


def _take_matches(
    sources: list[Unit],
    targets: list[Unit],
    source_keys: Callable[[Unit], Iterable[Hashable]],
    target_key: Callable[[Unit], Hashable],
) -> list[Pair]:
    """Takes from the two lists each pair that share a key with one another and nothing else."""
    targets_by_key = walk.grouped(targets, target_key)
    targets_by_key.pop(None, None)
    matches = {}
    sources_by_key = collections.defaultdict(list)
    for source in sources:
        keys = {key for key in source_keys(source) if key in targets_by_key}
        matches[source] = sum(len(targets_by_key[key]) for key in keys)
        for key in keys:
            sources_by_key[key].append(source)

    pairs = []
    for key, (target, *_) in targets_by_key.items():
        candidates = sources_by_key[key]
        if len(candidates) == 1 and matches[candidates[0]] == 1:
            pairs.append((candidates[0], target))
    taken = set(itertools.chain(*pairs))
    for units in (sources, targets):
        units[:] = [unit for unit in units if unit not in taken]
    return pairs


def _grouped(
    sources: Sequence[Unit], targets: Sequence[Unit], key: Callable[[Unit], Hashable]
) -> list[tuple[list[Unit], list[Unit]]]:
    """Returns the sources and the targets of each key."""
    old = walk.grouped(sources, key)
    new = walk.grouped(targets, key)
    return [(old.get(group, []), new.get(group, [])) for group in {**old, **new}]


def _is_in_order(saved: Unit, live: Unit, pairs: Sequence[Pair]) -> bool:
    """As far as the file shows the order of its layers."""
    targets = dict(pairs)
    in_file = [targets[part] for part in saved.parts if part in targets and not part.attribute]
    paired = set(in_file)
    in_program = [part for part in live.parts if part in paired]
    by_class = saved.layout is Layout.CLASSES
    groups = _grouped(in_file, in_program, key=lambda unit: by_class and unit.class_name)
    return all(old == new for old, new in groups)


def _first_run_like(few: Sequence[Unit], many: Sequence[Unit]) -> list[Unit]:
    """Returns the first run through `many` that has the shapes of `few`. Empty if there is none."""
    run: list[Unit] = []
    for unit in many:
        if len(run) < len(few) and unit.shapes == few[len(run)].shapes:
            run.append(unit)
    if len(run) < len(few):
        return []
    return run


def _given_name(target: Unit) -> str | None:
    if not target.is_named_by_user:
        return None
    return target.name


def _possible_names(source: Unit) -> list[str]:
    """A file that does not record a layer's name may have it in the names of its variables."""
    if source.is_named_by_user:
        return [source.name]
    return [source.name, *source.scopes]


def _labels(units: Sequence[Unit]) -> str:
    return text.some((unit.labels[0] for unit in units), 8)


def choose_source(root: Unit, pair_with: Callable[[Unit], Pairing]) -> Unit:
    """Finds the model in a file: its root, or the one thing with weights that the root holds."""
    chain = [root]
    while not chain[-1].is_layer and len(chain[-1].parts) == 1:
        chain += chain[-1].parts
    scores = {unit: pair_with(unit).score for unit in chain}
    last = chain[-1]
    if not any(scores.values()) and not last.is_layer and len(last.parts) > 1:
        choices = text.some(
            (f"source={text.literal(part.name_under(root))}" for part in last.parts), 20
        )
        raise NoSuchName(f"The file has several models. Pass one of: {choices}.")
    return max(reversed(chain), key=scores.__getitem__)


def _nameless_pairs(
    saved: Unit, live: Unit, by_name: Mapping[Weight, Weight]
) -> dict[Weight, Weight]:
    rest = [weight for weight in live.weights if weight not in by_name and not weight.adapts]
    taken = set(by_name.values())
    spare = [weight for weight in saved.weights if weight not in taken]
    is_nameless = not by_name or not any(weight.attributes for weight in spare)
    if is_nameless and len(rest) == len(spare):
        return dict(zip(rest, spare, strict=True))
    return {}


def _listed_together(
    saved: Unit, sources: list[Unit], targets: list[Unit]
) -> list[tuple[list[Unit], list[Unit]]]:
    """Returns the groups of layers within which the file has an order."""
    if saved.layout is not Layout.CLASSES:
        return [(sources, targets)]
    sources = [unit for unit in sources if not unit.attribute]
    targets = [unit for unit in targets if not unit.attribute]
    return _grouped(sources, targets, key=lambda unit: stem(unit.class_name))


def _may_pair_by_position(pair: Pair) -> bool:
    """Two layers that both have a name would have paired by that."""
    old, new = pair
    if old.attribute and new.attribute:
        return False
    return not (old.is_named_by_user and new.is_named_by_user)


def _replaced(pairs: list[Pair], guesses: list[Pair]) -> list[Pair]:
    guessed = {new for _, new in guesses}
    return [pair for pair in pairs if pair[1] not in guessed] + guesses
