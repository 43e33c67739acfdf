"""How far a run has got, as each of its checkpoints stores it."""

from __future__ import annotations

import dataclasses
import numbers
from typing import Any

import numpy as np

from tf_ckpt_ext._src.saveables import naming
from tf_ckpt_ext._src.storage import records

KEY = f"fit{naming.ATTRIBUTES}py_state"
_RECORD = records.Kind(
    {
        **dict.fromkeys(["epoch", "batch", "step"], numbers.Integral),
        **dict.fromkeys(["is_in_epoch", "has_pass_ended"], bool),
        "stopped_among": records.Optional([str]),
        "logs": dict,
        "batch_spec": bytes,
        "source_kind": str,
        "source": dict,
        "callbacks": {
            str: {
                "built_in": dict,
                "own": dict,
                "file": bytes | None,
                "rebound": records.Optional({str: [str]}),
                "attributes": records.Optional(
                    {"json": str, "arrays": [np.ndarray], "rebound": [str]}
                ),
            }
        },
        "running_values": [np.ndarray],
        # Since version 2:
        "settings": str | None,
        "epochs": int | None,
        "phases": records.Optional([(numbers.Integral, str)]),
        "inherited": records.Optional({str: str}),
        "trainable": records.Optional({str: bool}),
        "log_marks": records.Optional({str: {str: int}}),
        # Since version 3:
        "validated_since": int | None,
    },
    version=3,
)


@dataclasses.dataclass
class Progress:
    epoch: int
    is_in_epoch: bool = False
    batch: int = 0  # Of this epoch.
    step: int = 0  # Of the run.
    has_pass_ended: bool = False  # Whether the source has given its END in this epoch.
    stopped_among: list[str] | None = None  # The callbacks that may have stopped the run.
    logs: dict[str, Any] = dataclasses.field(default_factory=dict)  # Of the last step or epoch.
    # Filled in at the start of a call:
    settings: str = ""
    epochs: int = 0
    # The `epochs` and the digest of the settings of each call that has trained.
    phases: list[tuple[int, str]] = dataclasses.field(default_factory=list)
    # The digests of the first weights that came from an earlier `fit`, by path.
    inherited: dict[str, str] = dataclasses.field(default_factory=dict)
    validated_since: int = 0  # The first step with the present validation data.
    # Filled in at a save:
    batch_spec: bytes = b""
    source_kind: str = ""
    source: dict[str, Any] = dataclasses.field(default_factory=dict)
    callbacks: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    running_values: list[np.ndarray] = dataclasses.field(default_factory=list)
    trainable: dict[str, bool] = dataclasses.field(default_factory=dict)  # Unlike the settings.
    log_marks: dict[str, dict[str, int]] = dataclasses.field(default_factory=dict)

    @property
    def stopper(self) -> str:
        names = [name.partition("/")[0] for name in self.stopped_among or ()]
        if len(names) == 1:
            return names[0]
        return "a callback"

    def encode(self) -> dict[str, object]:
        return {**vars(self), "version": _RECORD.version}

    @classmethod
    def decode(cls, saved: object, what: str) -> Progress:
        with records.interpreting(what):
            return cls(**{k: v for k, v in _RECORD.check(saved, what).items() if v is not None})
