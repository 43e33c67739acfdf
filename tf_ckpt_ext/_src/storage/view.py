"""One look at a directory: its files, its unfinished commits and its state file."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

import tensorflow as tf

from tf_ckpt_ext._src.storage import files, journal, layout, state_file


class Catalog(NamedTuple):
    """A directory's checkpoints, oldest first."""

    listed: list[str]  # By the state file.
    scanned: list[str]  # Found only by their files.
    doomed: list[str]  # To be pruned by a commit that is not finished.


class DirectoryView:
    """Lists a directory once, since on a bucket each listing is a round trip.

    The journals and the state file are read at their first use. No answer changes after that: to
    see what has happened since, make another view. A question about a prefix in another directory
    goes to a view of that one.
    """

    def __init__(self, directory: str, state_name: str = state_file.DEFAULT_NAME) -> None:
        self.directory = directory
        self.state_name = state_name
        # macOS puts a "._NAME" beside each file that it copies to a foreign file system.
        self.names = frozenset(n for n in files.listing(directory) if not n.startswith("._"))
        self._elsewhere: dict[str, DirectoryView] = {}

    @classmethod
    def around(cls, path: str) -> DirectoryView:
        return cls(files.split(path)[0])

    def parent_view(self, path: str) -> DirectoryView:
        """Returns the view of the directory that holds `path`."""
        directory, name = files.split(path)
        if files.join(directory, name) == self.path(name):
            return self
        if directory not in self._elsewhere:
            self._elsewhere[directory] = DirectoryView(directory)
        return self._elsewhere[directory]

    def with_state_file(self, name: str) -> DirectoryView:
        if name == self.state_name:
            return self
        return DirectoryView(self.directory, name)

    def path(self, name: str) -> str:
        return files.join(self.directory, name)

    @functools.cached_property
    def staging_folders(self) -> list[str]:
        candidates = [name for name in self.names if name.startswith(layout.STAGING)]
        paths = sorted(self.path(name) for name in candidates if layout.staging_writer(name))
        return [path for path in paths if not files.is_link(path) and files.is_directory(path)]

    @functools.cached_property
    def journals(self) -> dict[str, journal.Journal]:
        """The commits that count but are not finished, by staging folder."""
        by_folder = {staging: journal.read(staging) for staging in self.staging_folders}
        return {staging: commit for staging, commit in by_folder.items() if commit}

    @functools.cached_property
    def state(self) -> state_file.StateFile | None:
        """The state file, as it will be once the unfinished commits are."""
        texts = []
        for staging, commit in self.journals.items():
            if commit.state_file == self.state_name and commit.owns_state(staging):
                texts.append(commit.state_after)
        pending = texts[-1] if texts else None
        return state_file.read(self.directory, self.state_name, self.names, pending)

    def source(self, prefix: str) -> str:
        """Returns where a checkpoint's index is: at its prefix, or still in staging."""
        directory, name = files.split(prefix)
        for staging, commit in self.parent_view(prefix).journals.items():
            is_staged = commit.name == name and not commit.is_placed(directory)
            if is_staged and files.is_file(files.join(staging, commit.moves[-1])):
                return files.join(staging, name)
        return prefix

    @functools.cached_property
    def v2_files(self) -> dict[str, list[str]]:
        """The names of the index and data files, by the name of their checkpoint."""
        by_checkpoint = collections.defaultdict(list)
        for name in sorted(self.names):
            if (prefix := layout.v2_prefix(name)) is not None:
                by_checkpoint[prefix].append(name)
        return dict(by_checkpoint)

    def paths(self, prefix: str) -> list[str]:
        """Returns the files that hold a checkpoint's tensors."""
        view = self.parent_view(prefix)
        name = files.split(prefix)[1]
        names = view.v2_files.get(name) or [n for n in layout.v1_files(name) if n in view.names]
        return [path for path in map(view.path, names) if not files.is_directory(path)]

    def checkpoint_files(self, prefix: str) -> list[str]:
        """As `paths`, but none if they are another program's, such as a script or its index."""
        candidates = self.paths(prefix)
        has_data = any(
            layout.v2_prefix(path) is not None and not path.endswith(".index")
            for path in candidates
        )
        is_ours = has_data or any(layout.is_table(p) and not files.is_link(p) for p in candidates)
        if not is_ours:
            return []
        return candidates

    def rename(self, name: str, new_name: str) -> None:
        """Renames a checkpoint's files. The view goes on showing the old names."""
        for path in self.paths(self.path(name)):
            suffix = files.split(path)[1][len(name) :]
            files.rename(path, self.path(new_name + suffix))

    def name_to_set_aside(self, prefix: str, reason: str) -> str:
        old = files.split(prefix)[1]
        stem = layout.stem(old)
        options = (f"{stem}.{reason}{n or ''}{old[len(stem) :]}" for n in itertools.count())
        return next(name for name in options if not self.paths(self.path(name)))

    @functools.cached_property
    def checkpoint_names(self) -> list[str]:
        """Of all that have files here and have not been set aside, damaged ones included."""
        return [name for name in self._all_names if not layout.parse(name).set_aside]

    def set_aside(self, reasons: Container[str | None] = layout.REASONS) -> list[str]:
        """Returns the prefixes of the checkpoints that were set aside for one of `reasons`."""
        return [self.path(n) for n in self._all_names if layout.parse(n).set_aside in reasons]

    @functools.cached_property
    def _all_names(self) -> list[str]:
        checkpoints = {name for name in self.v2_files if self._is_evidently_v2(name)}
        suspects = [name for name in self.names if self._could_be_a_table(name)]
        checkpoints.update(self._evidently_v1(suspects))
        if not checkpoints and not self.state:
            checkpoints = self._found_by_content(suspects)
        return sorted(checkpoints)

    def _is_evidently_v2(self, name: str) -> bool:
        """Other programs write ".index" files too."""
        return self.v2_files[name] != [f"{name}.index"] or layout.parse(name).step is not None

    def _could_be_a_table(self, name: str) -> bool:
        return not name.endswith(".meta") and layout.v2_prefix(name) is None

    def _evidently_v1(self, names: Sequence[str]) -> Iterator[str]:
        """Yields those that have a meta graph, or are named like one that the state file lists."""
        listed = map(layout.parse, self.state.prefixes if self.state else ())
        series = {name.series for name in listed if name.step is not None}
        for name in names:
            prefix, meta_graph = layout.v1_prefix(name)
            is_evident = meta_graph in self.names or layout.parse(prefix).series in series
            if is_evident and files.is_file(self.path(name)):
                yield prefix

    def _found_by_content(self, names: Sequence[str]) -> set[str]:
        """The last resort, since it opens files that may be anybody's."""
        checkpoints = set()
        for name in [*names, *(f"{name}.index" for name in self.v2_files)]:
            with contextlib.suppress(tf.errors.PermissionDeniedError):
                if layout.is_table(self.path(name)):
                    checkpoints.add(layout.v2_prefix(name) or layout.v1_prefix(name)[0])
        return checkpoints

    @functools.cached_property
    def catalog(self) -> Catalog:
        listed = list(self.state.prefixes) if self.state else []
        names = set(self.checkpoint_names)
        doomed = set()
        for commit in self.journals.values():
            doomed |= {layout.v2_prefix(name) or name for name in commit.prune} - {commit.name}
            names = (names | {commit.name}) - commit.set_aside.keys()
        shards = [path for prefix in listed for path in layout.v1_files(prefix)]
        known = {files.split(path)[1] for path in files.inside(shards, self.directory)}
        unlisted = [name for name in names if layout.v1_files(name)[0] not in known]
        unlisted.sort(key=lambda name: (layout.step_or_zero(name), name))
        return Catalog(
            listed,
            [self.path(name) for name in unlisted if name not in doomed],
            [self.path(name) for name in unlisted if name in doomed],
        )
