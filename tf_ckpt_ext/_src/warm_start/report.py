"""What a warm start has done."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from tf_ckpt_ext._src.runtime import text


@dataclasses.dataclass(frozen=True)
class WarmStartReport:
    """The result of `warm_start`. `str()` gives it as a table."""

    loaded: dict[str, str]  # By weight: where it came from, and what was done to it.
    skipped: list[str]  # The weights that keep their values.
    unused: list[str]  # The file's weights that nothing took.
    _remarks: Sequence[str] = dataclasses.field(default=(), repr=False)

    def __str__(self) -> str:
        rows = [
            ("", "WEIGHT", "FROM"),
            *(("loaded", name, source) for name, source in self.loaded.items()),
            *(("skipped", name, "") for name in self.skipped),
            *(("unused", "", name) for name in self.unused),
        ]
        rows = [(what, text.printable(name), text.printable(source)) for what, name, source in rows]
        width = max(len(name) for _, name, _ in rows)
        lines = (f"{what:<9}{name:<{width}}  {source}".rstrip() for what, name, source in rows)
        return "\n".join([*map(text.printable, self._remarks), *lines])
