"""What the last call of `fit` for a directory has left in this process.

A new process would make the model and the data afresh. With this, a second call that is given the
same objects comes to the same result, or can tell that it would not.
"""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.fit import model_settings, plain_digests
from tf_ckpt_ext._src.objects import object_graph
from tf_ckpt_ext._src.objects import settings as settings_lib
from tf_ckpt_ext._src.objects.settings import Settings
from tf_ckpt_ext._src.runtime import digests
from tf_ckpt_ext._src.runtime.interrupts import Action
from tf_ckpt_ext._src.saveables import samples, variables
from tf_ckpt_ext._src.values import plain_state

_UNDO = "_tf_ckpt_undo"  # On the model, since it holds the model's variables.
_by_directory: dict[str, LastCall] = {}  # The latest comes last.


@dataclasses.dataclass
class LastCall:
    model: Callable[[], object] = lambda: None  # A weak reference, as `data` is.
    data: Callable[[], object] = lambda: None
    data_past: Any = None  # What reading has done to `data`. Its Source knows the form.
    finished_epochs: float = -1  # A later call with no more `epochs` than this is a mere repeat.
    train_function: int = 0  # Its id.
    settings_left: Settings = dataclasses.field(default_factory=dict)
    # The user's own values of the settings that a callback or a restore has changed.
    user_settings: Settings = dataclasses.field(default_factory=dict)
    settings_of_build: set[settings_lib.Key] = dataclasses.field(default_factory=set)
    # By the id of each weight and State: a weak reference to it, and the digest of its value.
    values: dict[int, tuple[Callable[[], object], str]] = dataclasses.field(default_factory=dict)
    trained_samples: set[str] = dataclasses.field(default_factory=set)

    def without_leftovers(self, at_call: Settings) -> Settings:
        """A rate that a callback or a restore has left behind is no edit by the user."""
        user_settings = dict(at_call)
        for key in self._still_left(at_call):
            user_settings[key] = self.user_settings[key]
        for key in self.settings_of_build:
            user_settings.pop(key, None)
        return user_settings

    def _still_left(self, now: Settings) -> set[settings_lib.Key]:
        """Returns the settings that the last call has changed, and that nobody has since."""
        return {key for key in self.user_settings if now.get(key) == self.settings_left[key]}

    def note_settings(self, at_call: Settings, effective: Settings, left: Settings) -> None:
        at_call = {**effective, **at_call}
        changed = {key for key in left.keys() & at_call.keys() if left[key] != at_call[key]}
        changed |= self._still_left(left)
        self.settings_left = left
        self.user_settings = {key: effective[key] for key in changed & effective.keys()}
        self.settings_of_build = left.keys() - effective.keys()


def find(directory: str, model: tf.keras.Model) -> LastCall:
    """Returns the record for a directory, of which only the data's part holds for another model."""
    last = _by_directory.get(directory, LastCall())
    if last.model() is model:
        return last
    return LastCall(data=last.data, data_past=last.data_past)


def remember(
    directory: str, last: LastCall, model: tf.keras.Model, state: object, *, has_trained: bool
) -> None:
    last.model = weakref.ref(model)
    last.values = {}
    for holder in _holders(model, state).values():
        last.values[id(holder)] = weakref.ref(holder), _digest(holder)
    last.trained_samples = set()
    if has_trained:
        last.trained_samples.update(_sample_digests(model).values())
    _by_directory.pop(directory, None)
    _by_directory[directory] = last


def set_since(model: tf.keras.Model, state: object) -> list[str]:
    """Returns the paths of the weights and States that changed after this model's last call."""
    latest = _latest_with(model)
    changed = []
    for path, obj in _holders(model, state).items():
        known, digest = latest.values.get(id(obj), (lambda: None, ""))
        if known() is obj and _digest(obj) != digest:
            changed.append(variables.name_of(obj) or path)
    return changed


def inherited_weights(directory: str, model: tf.keras.Model) -> dict[str, str]:
    """Returns the digests, by path, of the weights that a run in another directory has left."""
    left: set[str] = set()
    for call in _by_directory.values():
        left |= call.trained_samples
    left -= _by_directory.get(directory, LastCall()).trained_samples
    if not left:
        return {}
    return {path: digest for path, digest in _sample_digests(model).items() if digest in left}


def set_undo(model: tf.keras.Model, undo: Action | None) -> None:
    """Keeps what takes back all of a call, for as long as that has not saved."""
    vars(model)[_UNDO] = undo


def rewind(directory: str, model: tf.keras.Model) -> None:
    """Takes back the steps of a call that never saved, unless the weights were set since."""
    undo = vars(model).pop(_UNDO, None)
    last = find(directory, model)
    if undo and last is _latest_with(model) and not set_since(model, tf.train.Checkpoint()):
        now = model_settings.describe_model(model)
        undo()
        edits = {key: value for key, value in now.items() if value != last.settings_left.get(key)}
        model_settings.assign(model, edits)


def _latest_with(model: tf.keras.Model) -> LastCall:
    """Returns the model's last call in any directory, or an empty record."""
    for call in reversed(_by_directory.values()):
        if call.model() is model:
            return call
    return LastCall()


def _holders(model: tf.keras.Model, state: object) -> dict[str, compat.Trackable]:
    """Returns the model's weights and States, and the variables and States under `state`."""
    by_path = model_settings.weights_by_path(model, model)
    for node in object_graph.walk(model):
        if isinstance(node.obj, plain_state.State):
            by_path[node.path] = node.obj
    for node in object_graph.walk(state):
        if isinstance(node.obj, (plain_state.State, *variables.KINDS)):
            by_path[node.path] = node.obj
    return by_path


def _digest(obj: compat.Trackable) -> str:
    if isinstance(obj, plain_state.State):
        return plain_digests.whole(plain_state.fields_of(obj))
    with tf.device("CPU:0"):
        return digests.fingerprint(tf.identity(variables.first_copy(obj))).hex()


def _sample_digests(model: tf.keras.Model) -> Mapping[str, str]:
    by_path = {}
    for path, weight in model_settings.weights_by_path(model, model).items():
        variable = samples.local_variable(weight)
        if variable is not None:
            by_path[path] = digests.digest_array(samples.sample_variable(variable))
    return by_path
