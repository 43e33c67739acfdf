"""The model that `fit` returns, which is saved if it differs from the run's last checkpoint."""

from __future__ import annotations

import contextlib

import numpy as np
import tensorflow as tf

from tf_ckpt_ext._src import compat, errors
from tf_ckpt_ext._src.fit import model_settings
from tf_ckpt_ext._src.runtime import cluster
from tf_ckpt_ext._src.save import objects
from tf_ckpt_ext._src.save.saving import Extras
from tf_ckpt_ext._src.saveables import naming, variables
from tf_ckpt_ext._src.storage import commit, files, layout, records, state_file
from tf_ckpt_ext._src.storage.bundle import Bundle, TensorRequest
from tf_ckpt_ext._src.storage.view import DirectoryView

_KEY = records.PREFIX + "final"
# The digest of the last checkpoint, so that it stops counting once the run goes on or back.
_RECORD = records.Kind({"after": str})
# A comment in the state file, so that a copy shows if it lacks the final model. The next save or
# rollback drops it.
_NOTE = b"# tf_ckpt_ext final 1\n"


def prefix_beside(last: str) -> str:
    return files.join(files.split(last)[0], f"{layout.parse(last).series}.{layout.FINAL}")


def stored_after(last: Bundle) -> Bundle:
    """Returns the final model that goes with a run's last checkpoint, or else that checkpoint."""
    prefix = prefix_beside(last.prefix)
    if layout.paths(prefix):
        final = Bundle(prefix)
        if final.record(_KEY, _RECORD) == {"after": last.digest}:
            return final
    return last


def is_noted(view: DirectoryView) -> bool:
    """Returns whether a directory's state file says that there is a final model."""
    return _state_text(view).endswith(_NOTE)


def save(checkpoint: tf.train.Checkpoint, last: str) -> None:
    """An EMA, `restore_best_weights` or any callback may have changed weights, so it compares."""
    values = {}
    for path, weight in model_settings.weights_by_path(checkpoint.model, checkpoint).items():
        if variables.is_variable(weight):  # On every worker: a read may take all of them.
            values[path + naming.VARIABLE_SUFFIX] = compat.host_value(variables.unwrapped(weight))

    digest = cluster.Decision("final model").make(lambda: _digest_if_needed(Bundle(last), values))
    if digest is None:
        return
    extras = Extras(
        plan_update=_note_in_state_file,
        records={_KEY: _RECORD.encode(after=digest)},
        require_finite=True,
    )
    with contextlib.suppress(errors.NonFiniteError):  # The last checkpoint is the better one.
        objects.save(checkpoint, prefix_beside(last), None, extras)


def _digest_if_needed(last: Bundle, values: dict[str, np.ndarray]) -> str | None:
    """Returns the last checkpoint's, unless that or a stored final model has the values."""
    if _holds(last, values):
        _delete_beside(last)
        return None
    with contextlib.suppress(errors.CorruptCheckpointError):
        stored = stored_after(last)
        if stored is not last and _holds(stored, values):
            return None
    return last.digest


def _holds(bundle: Bundle, values: dict[str, np.ndarray]) -> bool:
    if not values.keys() <= bundle.entries.keys():
        return False
    stored = bundle.read(list(map(TensorRequest, values)))
    return all(map(np.array_equal, stored, values.values()))


def _delete_beside(last: Bundle) -> None:
    """Deletes the final model of an earlier end of the run, with its note."""
    paths = last.view.paths(prefix_beside(last.prefix))
    state = last.view.state
    if paths and state:
        commit.roll_back(last.view.directory, lambda: (state, {}, paths))


def _note_in_state_file(staged: commit.Staged) -> commit.Update:
    noted = _state_text(staged.view).removesuffix(_NOTE) + _NOTE
    return commit.Update(None, side_files={state_file.DEFAULT_NAME: noted})


def _state_text(view: DirectoryView) -> bytes:
    path = view.path(state_file.DEFAULT_NAME)
    return files.read_or_empty(path, 0, min(files.size_or_zero(path), state_file.MAX_BYTES))
