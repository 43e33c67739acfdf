"""What earlier calls of `fit` in this process did to the objects that a new call is given.

A new process would make those objects afresh. With this, a second call comes to the same result.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Mapping

import tensorflow as tf

from tf_ckpt_ext._src.runtime import digests
from tf_ckpt_ext._src.state import object_graph, samples
from tf_ckpt_ext._src.state import settings as settings_lib
from tf_ckpt_ext._src.state.positions import Action
from tf_ckpt_ext._src.state.settings import Settings

# By the digest of a weight's value, the directories whose calls have ended with it.
_left_by: dict[str, set[str]] = collections.defaultdict(set)


@dataclasses.dataclass
class _Calls:
    """It lives on the model, since it refers to the model. Keras does not look into it."""

    by_directory: dict[str, EarlierCall] = dataclasses.field(default_factory=dict)


class EarlierCall:
    """The last call with one model and one directory, if there was any."""

    def __init__(self, model: tf.keras.Model, directory: str) -> None:
        self._model, self._directory = model, directory
        self._left: Settings = {}
        self._in_force: Settings = {}  # For the settings that the call itself has changed.
        self._made: set[settings_lib.Key] = set()  # Of the layers that a build has added.
        self._weights: list[str] = []
        self.undo: Action | None = None  # Of all that it did, while it has not saved.

    @classmethod
    def of(cls, model: tf.keras.Model, directory: str) -> EarlierCall:
        calls = vars(model).setdefault("_tf_ckpt_calls", _Calls())
        return calls.by_directory.setdefault(directory, cls(model, directory))

    def rewind(self) -> None:
        """Takes back the steps of a call that never saved, unless the weights were set since."""
        undo, self.undo = self.undo, None
        if undo and list(_weight_digests(self._model).values()) == self._weights:
            now = settings_lib.of_model(self._model)
            undo()
            edits = {key: value for key, value in now.items() if value != self._left.get(key)}
            settings_lib.assign(self._model, edits)

    def as_meant(self, given: Settings) -> Settings:
        """A rate that a callback or a restore has left behind is no edit by the user."""
        unedited = [key for key in self._in_force if given.get(key) == self._left[key]]
        meant = {**given, **{key: self._in_force[key] for key in unedited}}
        return {key: value for key, value in meant.items() if key not in self._made}

    def inherited_weights(self) -> dict[str, str]:
        """The digests, by path, of the weights that are as a run in another directory left them."""
        weights = _weight_digests(self._model) if _left_by else {}
        return {
            path: digest
            for path, digest in weights.items()
            if digest in _left_by and self._directory not in _left_by[digest]
        }

    def end(self, given: Settings, in_force: Settings, left: Settings, has_trained: bool) -> None:
        given, self._made = {**in_force, **given}, left.keys() - in_force.keys()
        changed = {key for key in left.keys() & given.keys() if left[key] != given[key]}
        changed |= {key for key in self._in_force if left.get(key) == self._left[key]}
        self._left, self._in_force = left, {key: in_force[key] for key in changed & in_force.keys()}
        self._weights = list(_weight_digests(self._model).values())
        if has_trained:
            for digest in self._weights:
                _left_by[digest].add(self._directory)


def _weight_digests(model: tf.keras.Model) -> Mapping[str, str]:
    weights = set(map(id, model.weights if model.built else ()))
    nodes = [node for node in object_graph.walk(model) if id(node.obj) in weights]
    local = {node.path: samples.local_variable(node.obj) for node in nodes}
    return {
        path: digests.of_array(samples.of_variable(variable))
        for path, variable in local.items()
        if variable is not None
    }
