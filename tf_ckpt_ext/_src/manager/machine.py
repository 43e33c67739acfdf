"""What decides a step's rounding and noise besides the program: compilers, devices and versions."""

from __future__ import annotations

import functools
import platform
from collections.abc import Mapping, Sequence

import keras
import numpy as np
import tensorflow as tf
from absl import logging

from tf_ckpt_ext._src import compat, function
from tf_ckpt_ext._src.objects import object_graph
from tf_ckpt_ext._src.restore.pending import PendingValues
from tf_ckpt_ext._src.runtime import warn
from tf_ckpt_ext._src.storage import records

_KEY = records.PREFIX + "machine"
_RECORD = records.Kind({"setup": {str: str}, "versions": {str: str}, "is_deterministic": bool})
_UNKNOWN: records.Record = {"setup": {}, "versions": {}, "is_deterministic": False}
_VERSIONS = {"TensorFlow": tf.__version__, "Keras": keras.__version__, "NumPy": np.__version__}


def records_for(nodes: Sequence[object_graph.Node]) -> dict[str, str]:
    record = _RECORD.encode(
        setup=_setup(nodes), versions=_VERSIONS, is_deterministic=compat.is_deterministic()
    )
    return {_KEY: record}


class MachineCheck:
    """Compares this process with the one that saved the checkpoint that it resumes from."""

    def __init__(self, checkpoint: tf.train.Checkpoint) -> None:
        self._view = object_graph.View.for_checkpoint(checkpoint)
        self._prefix = ""
        self._saved = _UNKNOWN
        self._is_compared = True

    def after_restore(self, values: PendingValues) -> None:
        self._prefix = values.prefix
        self._saved = values.record(_KEY, _RECORD) or _UNKNOWN
        self._is_compared = False

    def warn_if_changed(self) -> None:
        """For a program that trains on. One that only evaluates has nothing to be warned of."""
        if self._is_compared:
            return
        self._is_compared = True
        changes = "; ".join(self._setup_changes())
        if changes and warn.is_new(self, changes):
            logging.warning(
                "The run in %s goes on, but %s. From here on, its rounding and its noise can "
                "differ from what the stopped run would have had.",
                self._prefix,
                changes,
            )

    def causes(self) -> list[str]:
        """Returns what may explain that steps which were done again came out differently."""
        return self._setup_changes() + _changes(self._saved["versions"], _VERSIONS)

    def rules_out_rounding(self) -> bool:
        return self._saved["is_deterministic"] and compat.is_deterministic() and not self.causes()

    def _setup_changes(self) -> list[str]:
        return _changes(self._saved["setup"], _setup(self._view.composites()))


def _changes(saved: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    changed = [name for name in now if saved.get(name, now[name]) != now[name]]
    return [f"{name} was {saved[name]} and is {now[name]}" for name in changed]


def _setup(nodes: Sequence[object_graph.Node]) -> dict[str, str]:
    accelerators = set(tf.config.get_visible_devices()) - set(tf.config.get_visible_devices("CPU"))
    kinds = sorted(set(map(_kind_of, accelerators)))
    setup = {
        "the device": ", ".join(kinds) or f"{platform.machine()} CPU",
        "TF32": "on" if tf.config.experimental.tensor_float_32_execution_enabled() else "off",
    }
    for name, uses_xla in function.uses_xla.items():
        if len(uses_xla) == 1:
            setup[f"jit_compile of {name}"] = str(True in uses_xla)
    for node in nodes:
        if isinstance(node.obj, compat.AnyModel) and getattr(node.obj, "optimizer", None):
            setup[f"jit_compile of {node.path or 'the model'}"] = str(bool(node.obj.jit_compile))
    return setup


@functools.cache
def _kind_of(device: tf.config.PhysicalDevice) -> str:
    details = tf.config.experimental.get_device_details(device)
    return details.get("device_name", device.device_type)
