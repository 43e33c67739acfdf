"""Notes the weights after the first steps past a save, and compares the steps that a resume redoes.

The notes are no part of a checkpoint. Whatever is wrong with them, the check is only skipped.
"""

from __future__ import annotations

import base64
import concurrent.futures
import contextlib
import dataclasses
import json
import math
import random
import time
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import tensorflow as tf
from absl import logging

from tf_ckpt_ext._src import compat, errors
from tf_ckpt_ext._src.manager.machine import MachineCheck
from tf_ckpt_ext._src.objects import object_graph
from tf_ckpt_ext._src.runtime import cluster, digests, text, warn
from tf_ckpt_ext._src.saveables import naming, samples, variables
from tf_ckpt_ext._src.storage import files, locate, records
from tf_ckpt_ext._src.storage.bundle import Bundle, TensorRequest

FILE = "tf-ckpt-resume-check.json"
_RECORD = records.Kind(
    {
        "trails": {str: {"paths": [str], "samples": [(int, str)], "digest": str}},
        "result": str | None,
    }
)
_STEPS = 3
_WEIGHTS = 32
_MOST_BYTES = 1 << 20
# Of a weight's change since the save: what rounding leaves in most weights, and in any matrix. It
# can decide all of the change of a bias whose gradient is only noise, which Adam scales up.
_ROUNDING = 1e-3
_ROUNDING_AT_MOST = 0.1
_PRECISION = {"float16": 2.0**-10, "bfloat16": 2.0**-7}
_SLOW_WRITE_SECONDS = 0.003
_PATIENCE_SECONDS = 0.1
_FAILURES = (errors.CheckpointError, tf.errors.OpError, OSError, ValueError)
_USUAL_CAUSES = (
    "The usual causes are an edit to the program, or state that no checkpoint has: a Python "
    "counter, a variable in a closure, an attribute that a callback sets, a tf.random op outside "
    "tce.function, or a table inside dataset.map. Keep such state in a tce.State or a saved "
    "variable."
)
_ROUNDING_CAUSE = (
    "Rounding can also do this, as on a GPU. To rule it out, stop and resume a run on one machine "
    "with tf.config.experimental.enable_op_determinism()."
)


@dataclasses.dataclass
class _WeightSamples:
    """Samples, with a row for each path, by the number of steps since one save."""

    paths: list[str]
    samples: dict[int, np.ndarray]


class ResumeCheck:
    """A `step` is any count of steps. Without one, each change of the weights counts as a step."""

    def __init__(
        self,
        checkpoint: tf.train.Checkpoint,
        directory: str,
        machine: MachineCheck,
        say: Callable[[str], object],
        *,
        is_on: bool,
    ) -> None:
        self.is_on = is_on
        self._view = object_graph.View.for_checkpoint(checkpoint)
        self._machine = machine
        self._say = say
        self._file = _Notes(files.join(directory, FILE))
        self._weights: dict[str, tf.Variable] = {}  # Those that are sampled, by path.
        self._histories: dict[str, _WeightSamples] = {}  # By the checkpoint's name, oldest first.
        self._first_step: int | None = None
        self._comparison: _Comparison | None = None
        self._last_uid = 0  # A restore with a higher number has come after the samples' start.
        self._has_seen_step = False

    @property
    def _keeps_notes(self) -> bool:
        return self.is_on and cluster.is_chief()

    def after_save(self, prefix: str, step: int | None) -> None:
        self._conclude()
        if not self._keeps_notes:
            return
        last = next(reversed(self._histories.values()), None)
        now = self._sample()
        if last is None or not self._weights or np.array_equal(last.samples[0], now):
            self._weights = _choose(self._view.nodes())  # Others may be training by now.
            now = self._sample()
        self._begin(prefix, step, _WeightSamples(list(self._weights), {0: now}))

    def after_restore(self, prefix: str, step: int | None, known_causes: Sequence[str]) -> None:
        self._histories = {}
        self._weights = {}
        self._comparison = None
        self._file.result = "nothing to compare"
        if self._keeps_notes and (noted := self._file.samples_after(prefix)):
            self._comparison = _Comparison(noted, prefix, step, known_causes)
            self._begin(prefix, step, _WeightSamples(noted.paths, {0: noted.samples[0]}))
        else:
            self.after_save(prefix, step)  # This run may be stopped before it saves.

    def warn_if_never_asked(self, step: int | None) -> None:
        """Before a save. One that follows each step leaves nothing to be done again."""
        history = next(reversed(self._histories.values()), None)
        if self._has_seen_step or history is None:
            return
        if step is not None and self._first_step is not None and step - self._first_step <= 1:
            return
        if not self._weights or not np.array_equal(self._sample(), history.samples[0]):
            warn.once(
                self,
                "check_resume can compare nothing, since every call of save has saved. Give the "
                "manager a checkpoint_interval or save_every_seconds, and call save after each "
                "step.",
            )

    def pause_if_restored(self) -> None:
        """A restore of other variables, such as a teacher's, says nothing about this run."""
        nodes = self._view.nodes() if self._histories else []
        weights = [node.obj for node in nodes if variables.is_trainable(node.obj)]
        if any(compat.last_restore(weight) > self._last_uid for weight in weights):
            self._pause()

    def _pause(self) -> None:
        """Notes nothing until the next save, since the steps no longer follow from the last."""
        self._histories = {}
        self._comparison = None

    def forget(self) -> None:
        """For a run that leaves its branch on purpose."""
        self._pause()
        if self._keeps_notes and files.size(self._file.path):
            self._file.write({})

    def after_step(self, step: int | None) -> None:
        self._has_seen_step = True
        history = next(reversed(self._histories.values()), None)
        if history is None or len(history.samples) > _STEPS or not history.paths:
            return
        last = max(history.samples)
        if step is None or self._first_step is None:
            offset = last + 1
        else:
            offset = step - self._first_step
        if offset <= last or not (self._weights or self._find(history.paths)):
            return
        now = self._sample()
        # A step that moves no weight, as under accumulation, proves nothing, unless it did before.
        was_noted = (
            step is not None and self._comparison and offset in self._comparison.noted.samples
        )
        if np.array_equal(now, history.samples[last]) and not was_noted:
            return
        history.samples[offset] = now
        self._file.write(self._histories)
        if self._comparison and self._comparison.add(offset, now, self._weights):
            self._conclude()

    def _begin(self, prefix: str, step: int | None, history: _WeightSamples) -> None:
        """The samples before stay, since a save in the background may not become a checkpoint."""
        name = files.split(prefix)[1]
        self._first_step = step
        self._last_uid = compat.uid()
        earlier = [pair for pair in self._histories.items() if pair[0] != name]
        self._histories = dict([*earlier[-1:], (name, history)])

    def _find(self, paths: Sequence[str]) -> bool:
        """Looks for the noted weights, which a model that is not built yet lacks."""
        nodes = self._view.nodes()
        objects = {node.path: node.obj for node in nodes}
        weights = {path: samples.local_variable(objects.get(path)) for path in paths}
        if any(variable is None for variable in weights.values()):
            return False
        self._weights = weights
        if self._comparison:
            layers = [node.obj for node in nodes if isinstance(node.obj, compat.AnyLayer)]
            precision = max((_PRECISION.get(x.compute_dtype, 0) for x in layers), default=0)
            self._comparison.rounding = max(_ROUNDING, 4 * precision)
        return True

    def _sample(self) -> np.ndarray:
        rows = list(map(samples.sample_variable, self._weights.values()))
        return np.reshape(rows, (-1, samples.ELEMENTS))

    def _conclude(self) -> None:
        comparison = self._comparison
        self._comparison = None
        if comparison and comparison.steps:
            self._file.result = comparison.report(self._machine, self._say)
            self._file.write(self._histories)


def last_result(directory: str) -> str | None:
    """In a few words. None if the run has not been resumed."""
    with contextlib.suppress(*_FAILURES):
        return _read_notes(files.join(directory, FILE)).get("result")
    return None


def _read_notes(path: str) -> records.Record:
    return _RECORD.decode(files.read_or_empty(path, 0, _MOST_BYTES), path)


def _choose(nodes: Sequence[object_graph.Node]) -> dict[str, tf.Variable]:
    local = {n.path: samples.local_variable(n.obj) for n in nodes if variables.is_trainable(n.obj)}
    weights = {path: weight for path, weight in local.items() if weight is not None}
    # Any tf.Variable is trainable by default, and a scalar one may well hold a time.
    paths = [path for path, weight in weights.items() if weight.shape.rank] or list(weights)
    chosen = random.Random(0).sample(paths, min(len(paths), _WEIGHTS))
    return {path: weights[path] for path in sorted(chosen)}


@dataclasses.dataclass
class _Comparison:
    noted: _WeightSamples
    prefix: str
    first_step: int | None
    known_causes: Sequence[str]
    rounding: float = _ROUNDING
    steps: int = 0  # That have been compared.
    largest: float = 0.0  # Of the differences that passed for rounding.
    difference: str = ""

    def add(self, offset: int, now: np.ndarray, weights: Mapping[str, tf.Variable]) -> bool:
        """Compares one step. Returns whether the outcome is settled."""
        noted = self.noted.samples
        if offset in noted:
            self.steps += 1
            if not np.array_equal(now, noted[offset], equal_nan=True):
                self._judge(offset, now, weights)
        return bool(self.difference) or offset >= max(noted)

    @np.errstate(all="ignore")
    def _judge(self, offset: int, now: np.ndarray, weights: Mapping[str, tf.Variable]) -> None:
        saved = self.noted.samples[0]
        then = self.noted.samples[offset]
        units = [[_PRECISION.get(w.dtype.name, 2.0**-23)] for w in weights.values()]
        gaps = np.abs(now - then)
        gaps[gaps <= 2 * np.abs(then) * units] = 0  # A small update can round either way.
        moves = np.linalg.norm(then - saved, axis=1)
        gap_norms = np.linalg.norm(gaps, axis=1)
        ratios = np.nan_to_num(np.where(gap_norms == 0, 0, gap_norms / moves), nan=math.inf)
        rows = np.flatnonzero(moves) if moves.any() else np.arange(len(moves))
        paths = list(weights)
        typical = float(np.median(ratios[rows]))
        matrices = [n for n in rows if weights[paths[n]].shape.rank > 1 and "bias" not in paths[n]]
        if typical <= self.rounding and all(ratios[n] <= _ROUNDING_AT_MOST for n in matrices):
            overall = np.linalg.norm((now - then)[rows]) / np.linalg.norm(moves)
            self.largest = max(self.largest, float(np.nan_to_num(overall, posinf=0)))
            return
        worst = sorted((n for n in rows if ratios[n]), key=lambda n: -ratios[n])
        named = [
            f"{naming.describe(variables.name_of(weights[paths[n]]), paths[n])} ({ratios[n]:.2g})"
            for n in worst
        ]
        if self.first_step is None:
            step = f"{offset} past the save"
        else:
            step = str(self.first_step + offset)
        self.difference = (
            f"The run that was resumed from {self.prefix} differs from the one that was stopped, "
            f"first at step {step}. These weights differ most, as a share of their change since "
            f"the save: {text.some(named)}."
        )

    def report(self, machine: MachineCheck, say: Callable[[str], object]) -> str:
        """Returns the result in a few words."""
        steps = f"The {self.steps} steps that were done again are"
        if self.steps == 1:
            steps = "The step that was done again is"
        if self.difference:
            logging.warning("%s %s Training goes on.", self.difference, self._explanation(machine))
            return "DIFFERS"
        if self.largest:
            say(f"{steps} the same but for rounding ({self.largest:.0e} of the weights' change).")
            return "same but for rounding"
        say(f"{steps} identical.")
        return "identical"

    def _explanation(self, machine: MachineCheck) -> str:
        explanation = _USUAL_CAUSES
        if causes := [*self.known_causes, *machine.causes()]:
            explanation = f"The likely cause: {text.some(causes, 6, '; ')}."
        if machine.rules_out_rounding():
            return explanation
        return f"{explanation} {_ROUNDING_CAUSE}"


class _Notes:
    """The file. A thread writes it, so that a slow directory does not hold up training."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.result: str | None = None  # Of the check of this process's resume.
        self._writer = concurrent.futures.ThreadPoolExecutor(1, "tf-ckpt-resume-check")
        self._last_write: concurrent.futures.Future[None] | None = None
        self._fastest_seconds: float | None = None

    def write(self, histories: Mapping[str, _WeightSamples]) -> None:
        encoded = {name: _encode(history) for name, history in histories.items()}
        record = _RECORD.encode(trails=encoded, result=self.result)
        is_idle = self._last_write is None or self._last_write.done()
        if self._last_write:
            self._last_write.cancel()
        with contextlib.suppress(RuntimeError):  # No thread starts once the interpreter is exiting.
            self._last_write = self._writer.submit(self._write, record)
            if is_idle and (self._fastest_seconds or 0) < _SLOW_WRITE_SECONDS:
                concurrent.futures.wait([self._last_write], _PATIENCE_SECONDS)

    def _write(self, record: str) -> None:
        started = time.monotonic()
        with contextlib.suppress(*_FAILURES), tf.io.gfile.GFile(self.path, "w") as file:
            file.write(record)
        self._fastest_seconds = min(self._fastest_seconds or math.inf, time.monotonic() - started)

    def samples_after(self, prefix: str) -> _WeightSamples | None:
        """The steps that were noted after this very checkpoint, and not another of its name."""
        with contextlib.suppress(*_FAILURES, LookupError):
            history = _decode(_read_notes(self.path)["trails"][files.split(prefix)[1]])
            if len(history.samples) > 1 and _starts_at(history, prefix):
                return history
        return None


def _starts_at(history: _WeightSamples, prefix: str) -> bool:
    """Reads one weight that was training, the smallest, since the live ones may not exist yet."""
    saved = history.samples[0]
    has_moved = (history.samples[max(history.samples)] != saved).any(axis=1)
    rows = np.flatnonzero(has_moved) if has_moved.any() else range(len(saved))
    requests = {n: TensorRequest(history.paths[n] + naming.VARIABLE_SUFFIX) for n in rows}

    def compare(bundle: Bundle) -> bool:
        row = min(requests, key=lambda n: bundle.size_of([requests[n]]))
        return np.array_equal(samples.sample_tensor(bundle.read([requests[row]])[0]), saved[row])

    return locate.read(prefix, compare)


def _encode(history: _WeightSamples) -> records.Record:
    rows = [
        (n, base64.b64encode(a.astype("<f8").data).decode()) for n, a in history.samples.items()
    ]
    return {"paths": history.paths, "samples": rows, "digest": _digest(history.paths, rows)}


def _digest(*fields: object) -> str:
    return digests.short(json.dumps(fields))


def _decode(record: records.Record) -> _WeightSamples:
    if record["digest"] != _digest(record["paths"], record["samples"]):
        raise ValueError("The notes are damaged.")
    shape = len(record["paths"]), samples.ELEMENTS
    arrays = {n: np.frombuffer(base64.b64decode(data), "<f8") for n, data in record["samples"]}
    return _WeightSamples(record["paths"], {n: array.reshape(shape) for n, array in arrays.items()})
