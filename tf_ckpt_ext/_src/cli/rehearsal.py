"""`tf-ckpt rehearse`: compares a run that was killed and started again with one left alone."""

from __future__ import annotations

import dataclasses
import os
import pathlib
from collections.abc import Callable, Mapping, Sequence

from tf_ckpt_ext._src.cli.watching import CannotRehearse, Content, Seen, Stop, Trial
from tf_ckpt_ext._src.runtime import text
from tf_ckpt_ext._src.state import object_graph
from tf_ckpt_ext._src.storage import layout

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
        "The script is deterministic, but does not resume exactly. The usual causes:",
        "  a Python counter, schedule or buffer is not saved: keep it in a tce.State;",
        "  the data's position is not saved: use tce.ResumableDataset;",
        "  a global random generator is not saved: add a tce.GlobalRandomState;",
        "  a stateful tf.random op cannot be saved: draw from a tf.random.Generator;",
        "  the optimizer, a metric or a callback is missing from the Checkpoint.",
    ],
    _NOT_DETERMINISTIC: [
        "Two uninterrupted runs differ too, so the script is not deterministic. The usual causes:",
        "  no seed is set: call keras.utils.set_random_seed(), and seed your own generators;",
        "  ops race: call tf.config.experimental.enable_op_determinism();",
        "  the time, a path or the order of a set goes into the state.",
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
        lost = lost if self.lost_steps is None else f"about {self.lost_steps} steps ({lost})"
        advice = "Use tce.fit, or CheckpointManager.save_on_preemption with that signal."
        return [
            *self._verdict_lines(),
            f"It did not save after {self.signal}, so {lost} of work were lost.",
            advice,
        ]

    def _verdict_lines(self) -> list[str]:
        if self.verdict == IDENTICAL:
            return [
                f"Killed after {self.killed_after} and started again, the script resumes exactly.",
                f"All {self.compared} tensors of {self.last_checkpoint} are identical, "
                "bit for bit.",
            ]
        lines = [f"The script was killed after {self.killed_after} and started again."]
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
        raise CannotRehearse("A rehearsal kills a process group, which Windows does not have.")

    def run(
        trial: Trial, title: str, should_kill: Callable[[], bool] = lambda: False, delay: float = 0
    ) -> bool:
        def after_checkpoint() -> bool:
            say(f"    {trial.seen[-1].name}")
            return should_kill()

        say(title)
        return trial.run(Stop(signal_name, after_checkpoint, delay))

    whole = Trial(command, folder / "uninterrupted", environment)
    run(whole, "1. A run that is left alone")
    if len(whole.seen) < 3 or not (expected := whole.last_checkpoints()):
        count = f"only {len(whole.seen)}" if len(whole.seen) in (1, 2) else "no"
        raise whole.failure(
            f"The command left {count} TensorFlow checkpoint{'s' * (len(whole.seen) == 2)} in "
            "{dir}. A rehearsal needs it to write at least three."
        )

    killed, middle = Trial(command, folder / "killed", environment), (len(whole.seen) - 1) // 2

    def is_halfway() -> bool:
        return max(len(killed.seen) - 1, _position(killed.seen[-1], whole) or 0) >= middle

    first, second = whole.seen[middle : middle + 2]
    title = f"2. The same run, with {signal_name} in the middle"
    was_killed = run(killed, title, is_halfway, (second.time - first.time) / 2)
    if not was_killed or killed.seen[-1].content == whole.seen[-1].content:
        raise killed.failure(
            "The command reached its last checkpoint before it could be killed. Give it more steps."
        )
    before, signalled_at = list(killed.seen), killed.signalled_at
    run(killed, "3. Started again, in a new process")
    after, found = killed.seen[len(before) :], killed.last_checkpoints()

    compared = sum(len(seen.content) for seen in expected.values())
    outcome = Outcome(IDENTICAL, before[-1].name, whole.seen[-1].name, compared)
    if signal_name != "SIGKILL":
        lost = outcome.lost_seconds = max(0.0, signalled_at - before[-1].time)
        outcome.signal = signal_name
        if not lost or (first.step is not None and second.step is not None):
            steps = (second.step or 0) - (first.step or 0)
            outcome.lost_steps = round(lost * steps / (second.time - first.time))
    if not (differences := _differences(expected, found)):
        if any(_is_earlier(seen, before[-1], whole) for seen in after):
            outcome.verdict = _STARTS_OVER
        return outcome
    outcome.first_difference, outcome.tensors = _first_difference(whole, killed) or differences[0]
    again = Trial(command, folder / "uninterrupted-again", environment)
    run(again, "4. The runs differ, so another that is left alone")
    is_deterministic = not _differences(expected, again.last_checkpoints())
    outcome.verdict = _DOES_NOT_RESUME if is_deterministic else _NOT_DETERMINISTIC
    return outcome


def _position(seen: Seen, whole: Trial) -> int | None:
    """Which checkpoint of the uninterrupted run has this content."""
    equal = (n for n, other in enumerate(whole.seen) if other.content == seen.content)
    return max(equal, default=None)


def _is_earlier(seen: Seen, other: Seen, whole: Trial) -> bool:
    first, second = _position(seen, whole), _position(other, whole)
    if first is not None and second is not None:
        return first < second
    # Saves by the clock fall on other steps in each run, so only their numbers can tell.
    name, other_name = layout.parse(seen.name), layout.parse(other.name)
    is_beside = os.path.dirname(seen.name) == os.path.dirname(other.name)
    is_one_series = is_beside and name.series == other_name.series
    return is_one_series and (name.step or 0) < (other_name.step or 0)


def _differing(first: Content, second: Content) -> list[str]:
    keys = sorted(key for key in {*first, *second} if first.get(key) != second.get(key))
    return [key.removesuffix(object_graph.VARIABLE_SUFFIX) for key in keys]


def _differences(
    expected: Mapping[str, Seen], found: Mapping[str, Seen]
) -> list[tuple[str, list[str]]]:
    nothing = Seen("", {})
    pairs = [(expected.get(f, nothing), found.get(f, nothing)) for f in sorted({*expected, *found})]
    named = [(old.name or new.name, _differing(old.content, new.content)) for old, new in pairs]
    return [(name, tensors) for name, tensors in named if tensors]


def _first_difference(whole: Trial, killed: Trial) -> tuple[str, list[str]] | None:
    following = 0  # A script may write all its checkpoints under one name.
    for seen in killed.seen:
        if (position := _position(seen, whole)) is not None:
            following = position + 1
        elif counterparts := [other for other in whole.seen[following:] if other.name == seen.name]:
            return seen.name, _differing(counterparts[0].content, seen.content)
    return None
