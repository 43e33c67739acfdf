"""Saves a reader's position, and checks all that leads back to it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable

import tensorflow as tf

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.data import legacy, position, workers
from tf_ckpt_ext._src.data.cursor import Place
from tf_ckpt_ext._src.data.inspection import description
from tf_ckpt_ext._src.data.position import Position
from tf_ckpt_ext._src.data.reader import Reader
from tf_ckpt_ext._src.data.source import Source
from tf_ckpt_ext._src.runtime import cluster, digests
from tf_ckpt_ext._src.saveables.options import RestoreOptions
from tf_ckpt_ext._src.saveables.positions import PipelineDiff, SeekPlan
from tf_ckpt_ext._src.storage.records import Record


def save(reader: Reader) -> tuple[str, tf.Tensor]:
    """Returns the record of a reader's position, and its iterator's state or ""."""
    here = reader.position(for_save=True)
    record = here.fields()
    record["digests"] = [digests.digest_tensors(element) for element in reader.recent]
    if here.place.position or not reader.epochs.is_function:
        source = reader.source
        record["pipeline"] = description.redacted(source.describe(here.seeds))
        record["splits"] = source.split_orders()
        if source.is_distributed:
            record["rows"] = [workers.sum_of_rows(element) for element in reader.recent]
    return position.RECORD.encode(**record), here.state.data if here.state else tf.constant("")


def prepare(
    reader: Reader, saved: Record, state: tf.Tensor, options: RestoreOptions, name: str
) -> SeekPlan:
    """Returns the way to a saved position. Nothing moves yet."""
    target = position.from_record(saved, state)
    source = None
    if saved.get("pipeline") or not reader.epochs.is_function:
        source = reader.epochs.source(target.place.epoch)

    def restart_epoch() -> None:
        is_endless = not reader.epochs.is_function and reader.source.is_endless
        place = Place(0 if is_endless else target.place.epoch)
        reader.restart(
            Position(place, target.seeds or reader.own_seeds, variables=target.variables)
        )

    plan = SeekPlan(
        seek=functools.partial(_seek, reader, saved, target, None, _find_alone),
        restart=reader.restart,
        undo_from_here=reader.undo_from_here,
        restart_epoch=restart_epoch,
    )
    if source is None:
        return plan
    plan = plan._replace(reads=source.bindings.variables)
    if source.is_distributed:
        return _together(plan, reader, saved, target, source, options, name)
    seek = functools.partial(_seek, reader, saved, target, source, _find_alone)
    return plan._replace(seek=seek, change=_compare(saved, target, source, options, name))


def _compare(
    saved: Record, target: Position, source: Source, options: RestoreOptions, name: str
) -> PipelineDiff | None:
    if reasons := source.split_changes(target.seeds, saved.get("splits")):
        return PipelineDiff(reasons)
    pipeline_traits = source.traits
    live = source.describe(target.seeds)
    was = saved.get("pipeline") or {}
    return description.compare(
        was, live, pipeline_traits.files, pipeline_traits.cache_files, options, name
    )


def _find_alone(find: Callable[[], PipelineDiff | None]) -> PipelineDiff | None:
    return find()


def _seek(
    reader: Reader,
    saved: Record,
    target: Position,
    source: Source | None,
    agree: Callable[[Callable[[], PipelineDiff | None]], PipelineDiff | None],
) -> PipelineDiff | None:
    """Goes to a position. Returns a change if the elements on the way were not the saved ones."""
    if source is None or not _can_load_state(saved, target, source):
        target = target._replace(state=None)
    ways: Iterable[Position] = [target]
    if target.seeds is None:
        ways = legacy.ways_to(target, saved, reader)
    elif not reader.wants_state:
        ways = [target._replace(state=None)]
    for way in ways:
        reader.seek(way)
        change = agree(functools.partial(_misplaced, reader, saved, source))
        if change is None:
            break
    return change


def _can_load_state(saved: Record, target: Position, source: Source) -> bool:
    fits = description.state_fits(saved.get("pipeline") or {}, source.describe(target.seeds))
    return fits and source.can_resume_from_state


def _misplaced(reader: Reader, saved: Record, source: Source | None) -> PipelineDiff | None:
    target = Place(*saved["place"])
    inexact = source.traits.inexact if source else []
    if reader.place != target:
        reason = f"epoch {target.epoch} had {target.position:,} elements or more, has fewer"
        return PipelineDiff([reason, *inexact], can_ignore=True)
    if source is not None and source.traits.may_reorder:  # That has been said at the start.
        return None
    pairs = zip(reversed(saved["digests"]), reversed(reader.recent), strict=False)
    if all(digest == digests.digest_tensors(element) for digest, element in pairs):
        return None
    reason = (
        f"the replayed elements before position {target.position:,} of epoch {target.epoch} "
        "differ from the digest of those that were read"
    )
    return PipelineDiff([reason, *inexact], can_ignore=True)


def _together(
    plan: SeekPlan,
    reader: Reader,
    saved: Record,
    target: Position,
    source: Source,
    options: RestoreOptions,
    name: str,
) -> SeekPlan:
    """Returns the way for distributed data, which all workers must take, and read, in step."""
    layout = workers.layout_change(saved.get("pipeline") or {}, source.describe(None))
    rows = saved.get("rows")
    if layout and rows is None:
        return plan._replace(change=PipelineDiff([layout]))
    rows = rows or []
    if layout or not saved["is_own"]:
        target = target._replace(pass_starts=())
    is_borrowed = not saved["is_own"] and not cluster.is_chief()  # It has the chief's record.
    if layout or is_borrowed:
        saved = _without_own_checks(saved, source, is_other_layout=bool(layout))
    if is_borrowed:
        rows = [0] * len(rows)
        target = _without_own_variables(saved, target)

    def seek() -> PipelineDiff | None:
        change = workers.agreed(functools.partial(_compare, saved, target, source, options, name))
        if change and not _is_ignored(change, options):
            return change
        change = _seek(reader, saved, target, source, workers.agreed)
        if layout:
            return workers.compare(rows, reader.recent, layout) or change
        return change

    return plan._replace(seek=seek)


def _is_ignored(change: PipelineDiff, options: RestoreOptions) -> bool:
    return change.can_ignore and options.on_pipeline_change == "ignore"


def _without_own_checks(saved: Record, source: Source, *, is_other_layout: bool) -> Record:
    """Returns a copy of a record for a worker that reads another share than its writer did."""
    saved = {**saved, "digests": [], "splits": None}
    is_sharded = isinstance(source.dataset, compat.ShardedDataset)
    if not (is_other_layout and is_sharded):  # Its function makes other stages.
        saved["pipeline"] = workers.only_element_type(saved.get("pipeline") or {})
    return saved


def _without_own_variables(saved: Record, target: Position) -> Position:
    """Takes the chief's generators and variables out of `saved`, and out of the result."""
    if saved.get("initial") is not None:
        saved.update(initial=[], epoch_start=None)
    seeds = target.seeds and target.seeds._replace(generators=())
    return target._replace(seeds=seeds, variables=())
