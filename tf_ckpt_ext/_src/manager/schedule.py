"""When a manager's save is due."""

from __future__ import annotations

import dataclasses


@dataclasses.dataclass(frozen=True)
class Schedule:
    """A save is due after so many steps or so many seconds, whichever comes first."""

    steps: int | None
    seconds: float | None

    def is_due(self, steps_passed: int | None, seconds_passed: float, *, force: bool) -> bool:
        """`steps_passed` is None if steps are not counted, or if nothing has been saved yet."""
        if steps_passed == 0:
            return False
        if force or (self.seconds is not None and seconds_passed >= self.seconds):
            return True
        if self.steps is None:
            return self.seconds is None
        # A step that has gone back leaves the latest checkpoint on a branch that the run has left.
        return steps_passed is None or not 0 < steps_passed < self.steps
