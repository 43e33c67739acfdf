"""What a warm start has done."""

from __future__ import annotations

import dataclasses


@dataclasses.dataclass(frozen=True)
class WarmStartReport:
    """The result of `warm_start`. `str()` gives it as a table."""

    loaded: dict[str, str]  # By weight: where it came from, and what was done to it.
    skipped: list[str]  # The weights that keep their values.
    unused: list[str]  # The file's weights that nothing took.
    _heading: str = dataclasses.field(default="", repr=False)

    def __str__(self) -> str:
        rows = [
            ("", "WEIGHT", "FROM"),
            *(("loaded", name, source) for name, source in self.loaded.items()),
            *(("skipped", name, "") for name in self.skipped),
            *(("unused", "", name) for name in self.unused),
        ]
        width = max(len(name) for _, name, _ in rows)
        lines = (f"{what:<9}{name:<{width}}  {source}".rstrip() for what, name, source in rows)
        return "\n".join(filter(None, [self._heading, *lines]))
