"""The model that a finished run returned, where that differs from its last checkpoint."""

from __future__ import annotations

from tf_ckpt_ext._src import errors
from tf_ckpt_ext._src.storage import commit, files, layout, records, state_file
from tf_ckpt_ext._src.storage.bundle import Bundle
from tf_ckpt_ext._src.storage.view import DirectoryView

_KEY = records.PREFIX + "final"
_RECORD = records.Kind({"after": str})
# A comment in the state file, so that a copy shows if it lacks the final model. The next save or
# rollback drops it.
_NOTE = b"# tf_ckpt_ext final 1\n"
_PROGRESS_KEY = "fit/.ATTRIBUTES/py_state"


def prefix_beside(last: str) -> str:
    return files.join(files.split(last)[0], f"{layout.parse(last).series}.{layout.FINAL}")


def records_after(last: Bundle) -> dict[str, str]:
    """Ties it to the last checkpoint, so that it stops counting once the run goes on or back."""
    return {_KEY: _RECORD.encode(after=last.digest)}


def note_in_state_file(staged: commit.Staged) -> commit.Update:
    noted = _state_text(staged.view).removesuffix(_NOTE) + _NOTE
    return commit.Update(None, side_files={state_file.DEFAULT_NAME: noted})


def delete_beside(last: Bundle) -> None:
    """Deletes the final model of an earlier end of the run, with its note."""
    paths = last.view.paths(prefix_beside(last.prefix))
    state = last.view.state
    if paths and state:
        commit.roll_back(last.view.directory, lambda: (state, {}, paths))


def or_last(last: Bundle) -> Bundle:
    prefix = prefix_beside(last.prefix)
    if not layout.paths(prefix):
        return last
    final = Bundle(prefix)
    return final if final.record(_KEY, _RECORD) == {"after": last.digest} else last


def resolve_run(newest: Bundle) -> Bundle:
    """Returns the model that a directory stands for, given its newest intact checkpoint.

    Raises:
        CorruptCheckpointError: That is not the end of the run, as in a half-made copy.
    """
    found = or_last(newest)
    if found is newest and (lack := _what_is_lacking(newest)):
        raise errors.CorruptCheckpointError(
            f"{newest.view.directory} is not a whole run: {lack}. Copy it again. To load "
            f"{newest.prefix} all the same, pass that path."
        )
    return found


def _what_is_lacking(newest: Bundle) -> str | None:
    view = newest.view
    series, number, _ = layout.parse(newest.prefix)
    later = [
        prefix
        for prefix in view.catalog.listed[-1:] or view.catalog.scanned
        if layout.parse(prefix).series == series and layout.step_or_zero(prefix) > (number or 0)
    ]
    if later:
        return f"its latest checkpoint, {later[-1]}, is missing or damaged"
    if _state_text(view).endswith(_NOTE):
        return f"it lacks the model that tce.fit returned, {prefix_beside(newest.prefix)}"
    if view.state is None and _PROGRESS_KEY in newest.entries:
        return "it has no state file, which would say which checkpoint is the last"
    return None


def _state_text(view: DirectoryView) -> bytes:
    path = view.path(state_file.DEFAULT_NAME)
    if not files.size(path):
        return b""
    return files.read(path, 0, state_file.MAX_BYTES) or b""
