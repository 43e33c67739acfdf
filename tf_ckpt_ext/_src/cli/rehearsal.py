"""`tf-ckpt rehearse`: copies a run's directory in the middle, resumes the copy, and compares."""

from __future__ import annotations

import dataclasses
import os
import pathlib
import shutil
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tf_ckpt_ext._src.cli.watching import CannotRehearse, Content, Origin, Sighting, Stop, Trial
from tf_ckpt_ext._src.runtime import text
from tf_ckpt_ext._src.saveables import naming
from tf_ckpt_ext._src.storage import layout

_COPIES = 3  # One of the last three is from the first third of the run.
_TOO_SHORT = (
    "The command reached its last checkpoint before it could be stopped. Give it more steps."
)
IDENTICAL = "identical"
_STARTS_OVER = "starts over"
_DOES_NOT_RESUME = "does not resume"
_NOT_DETERMINISTIC = "not deterministic"
_ADVICE = {
    _STARTS_OVER: [
        "The script starts over instead of resuming. The usual causes:",
        "  it never calls restore_or_initialize(), or reads another directory than it writes;",
        "  its loop counts from 0, and not from the restored step or epoch.",
    ],
    _DOES_NOT_RESUME: [
        "The script resumes in the same way each time, but not exactly. The usual causes:",
        "  a Python counter, schedule or buffer is not saved: keep it in a tce.State;",
        "  the data's position is not saved: use tce.ResumableDataset;",
        "  a seeded random generator starts over: use tce.CheckpointManager and tce.function;",
        "  the optimizer, a metric or a callback is missing from the Checkpoint.",
    ],
    _NOT_DETERMINISTIC: [
        "Two resumes differ from each other too, so the script is not deterministic.",
        "The usual causes:",
        "  tf.random draws outside tce.function, or the data outside tce.ResumableDataset;",
        "  a random generator is not saved: use tce.CheckpointManager, and add those of your own;",
        "  ops race: call tf.config.experimental.enable_op_determinism();",
        "  the time or the order of a set goes into the state.",
    ],
}


@dataclasses.dataclass
class Outcome:
    verdict: str
    killed_after: str
    last_checkpoint: str
    compared: int  # How many tensors.
    first_difference: str | None = None
    tensors: list[str] = dataclasses.field(default_factory=list)  # Those that differ there.

    signal: str = "SIGKILL"
    # The work since the last checkpoint, for any other signal. Steps go by the speed of the run.
    lost_seconds: float | None = None
    lost_steps: int | None = None

    def lines(self) -> list[str]:
        if self.lost_seconds is None:
            return self._verdict_lines()
        if not self.lost_seconds:
            return [*self._verdict_lines(), f"It saved after {self.signal}, so 0 steps were lost."]
        lost = f"{self.lost_seconds:.1f} seconds"
        if self.lost_steps is not None:
            lost = f"about {self.lost_steps} steps ({lost})"
        advice = "Use tce.fit, or CheckpointManager.save_on_preemption with that signal."
        return [
            *self._verdict_lines(),
            f"It did not save after {self.signal}, so {lost} of work were lost.",
            advice,
        ]

    def _verdict_lines(self) -> list[str]:
        if self.verdict == IDENTICAL:
            return [
                f"Stopped after {self.killed_after} and started again, the script resumes exactly.",
                f"All {self.compared} tensors of {self.last_checkpoint} are identical, "
                "bit for bit.",
            ]
        lines = [f"The script was stopped after {self.killed_after} and started again."]
        if self.first_difference:
            lines.append(f"The runs first differ at {self.first_difference}, in:")
            lines += [f"  {line}" for line in text.some(self.tensors, 20, "\n").split("\n")]
        return lines + _ADVICE[self.verdict]


def rehearse(
    command: Sequence[str],
    folder: pathlib.Path,
    environment: Mapping[str, str],
    say: Callable[[str], None],
    signal_name: str = "SIGKILL",
) -> Outcome:
    if not any("{dir}" in word for word in command):
        raise CannotRehearse(
            "The command needs {dir} in place of the directory for its checkpoints, as in: "
            "tf-ckpt rehearse -- python train.py --out {dir}"
        )
    if os.name != "posix":
        raise CannotRehearse("A rehearsal stops a process group, which Windows does not have.")
    runs = _Runs(command, folder, environment, say)
    whole, copies = runs.leave_alone()
    loss: dict[str, Any] = {}
    if signal_name == "SIGKILL":
        origin = _copy_before(whole, copies, (len(whole.seen) + 1) // 2)
    else:
        early = _copy_before(whole, copies, len(whole.seen) // 3)
        origin, loss = runs.signal(whole, early, signal_name)
    resumed = runs.resume("resumed", f"Resumed after {origin.seen[-1].name}", origin)

    expected = whole.last_checkpoints()
    actual = resumed.last_checkpoints()
    compared = sum(len(seen.content) for seen in expected.values())
    outcome = Outcome(IDENTICAL, origin.seen[-1].name, whole.seen[-1].name, compared, **loss)
    if any(_is_earlier(seen, origin.seen[-1], whole) for seen in resumed.seen[len(origin.seen) :]):
        outcome.verdict = _STARTS_OVER
    elif differences := _differences(expected, actual):
        first = _first_difference(whole, resumed) or differences[0]
        outcome.first_difference, outcome.tensors = first
        again = runs.resume("resumed-again", "The runs differ, so resumed once more", origin)
        is_deterministic = not _differences(actual, again.last_checkpoints())
        if is_deterministic:
            outcome.verdict = _DOES_NOT_RESUME
        else:
            outcome.verdict = _NOT_DETERMINISTIC
    return outcome


@dataclasses.dataclass
class _Runs:
    command: Sequence[str]
    folder: pathlib.Path
    environment: Mapping[str, str]
    say: Callable[[str], None]
    count: int = 0

    def leave_alone(self) -> tuple[Trial, list[Origin]]:
        """Its length is not known yet, so it is copied each time that its checkpoints double."""
        whole = self._start("uninterrupted", "A run that is left alone", None)
        copies: list[Origin] = []

        def copy_if_doubled() -> bool:
            if not copies or len(whole.seen) >= 2 * len(copies[-1].seen):
                copies.append(whole.copy_to(self.folder / f"copy-{len(whole.seen)}"))
            if len(copies) > _COPIES:
                shutil.rmtree(copies.pop(0).directory)
            return False

        self._run(whole, Stop("SIGKILL", copy_if_doubled))
        if len(whole.seen) < 3 or not whole.last_checkpoints():
            count = "no TensorFlow checkpoint"
            if len(whole.seen) == 1:
                count = "only 1 TensorFlow checkpoint"
            elif len(whole.seen) == 2:
                count = "only 2 TensorFlow checkpoints"
            raise whole.failure(
                f"The command left {count} in {{dir}}. "
                "A rehearsal needs it to write at least three."
            )
        return whole, copies

    def resume(self, name: str, title: str, origin: Origin) -> Trial:
        trial = self._start(name, title, origin)
        self._run(trial, Stop("SIGKILL", lambda: False))
        return trial

    def signal(self, whole: Trial, origin: Origin, name: str) -> tuple[Origin, dict[str, Any]]:
        """Resumes, and sends a signal between two checkpoints. Also returns the work it loses."""
        trial = self._start("signalled", f"Resumed from a copy, and sent {name}", origin)
        first, second = whole.seen[min(len(origin.seen), len(whole.seen) - 2) :][:2]
        interval = second.time - first.time
        was_stopped = self._run(trial, Stop(name, lambda: True, interval / 2))
        if not was_stopped or trial.seen[-1].content == whole.seen[-1].content:
            raise trial.failure(_TOO_SHORT)
        seconds = max(0.0, trial.signalled_at - trial.seen[-1].time)
        loss = {"signal": name, "lost_seconds": seconds}
        if not seconds:
            loss["lost_steps"] = 0
        elif first.step is not None and second.step is not None:
            loss["lost_steps"] = round(seconds * (second.step - first.step) / interval)
        return Origin(trial.directory, trial.seen), loss

    def _start(self, name: str, title: str, origin: Origin | None) -> Trial:
        self.count += 1
        self.say(f"{self.count}. {title}")
        return Trial(self.command, self.environment, self.folder, name, origin)

    def _run(self, trial: Trial, stop: Stop) -> bool:
        def after_checkpoint() -> bool:
            self.say(f"    {trial.seen[-1].name}")
            return stop.is_due()

        return trial.run(stop._replace(is_due=after_checkpoint))


def _copy_before(whole: Trial, copies: Sequence[Origin], count: int) -> Origin:
    """Returns the last copy that has at most `count` checkpoints behind it, or else the first."""
    unfinished = [copy for copy in copies if copy.seen[-1].content != whole.seen[-1].content]
    if not unfinished:
        raise whole.failure(_TOO_SHORT)
    early = [copy for copy in unfinished if len(copy.seen) <= count]
    if early:
        return early[-1]
    return unfinished[0]


def _position(seen: Sighting, whole: Trial) -> int | None:
    """Returns the position of the uninterrupted run's last checkpoint with this content."""
    equal = (n for n, other in enumerate(whole.seen) if other.content == seen.content)
    return max(equal, default=None)


def _is_earlier(seen: Sighting, other: Sighting, whole: Trial) -> bool:
    first = _position(seen, whole)
    second = _position(other, whole)
    if first is not None and second is not None:
        return first < second
    # Saves by the clock fall on other steps in each run, so only their numbers can tell.
    name = layout.parse(seen.name)
    other_name = layout.parse(other.name)
    is_beside = os.path.dirname(seen.name) == os.path.dirname(other.name)
    is_one_series = is_beside and name.series == other_name.series
    return is_one_series and layout.step_or_zero(seen.name) < layout.step_or_zero(other.name)


def _differing(first: Content, second: Content) -> list[str]:
    """Returns the paths of the tensors that differ."""
    paths = []
    for key in sorted({*first, *second}):
        if first.get(key) != second.get(key):
            paths.append(key.removesuffix(naming.VARIABLE_SUFFIX))
    return paths


def _differences(
    expected: Mapping[str, Sighting], actual: Mapping[str, Sighting]
) -> list[tuple[str, list[str]]]:
    """Compares the last checkpoints of each folder. Returns names, each with what differs."""
    nothing = Sighting("", {})
    differences = []
    for folder in sorted({*expected, *actual}):
        old = expected.get(folder, nothing)
        new = actual.get(folder, nothing)
        if tensors := _differing(old.content, new.content):
            differences.append((old.name or new.name, tensors))
    return differences


def _first_difference(whole: Trial, resumed: Trial) -> tuple[str, list[str]] | None:
    following = 0  # A script may write all its checkpoints under one name.
    for seen in resumed.seen:
        if (position := _position(seen, whole)) is not None:
            following = position + 1
        elif counterparts := [other for other in whole.seen[following:] if other.name == seen.name]:
            return seen.name, _differing(counterparts[0].content, seen.content)
    return None
