"""What each save and restore of a bare iterator checks, whether to a file or to a string."""

from __future__ import annotations

import contextlib
import dataclasses
import re
from collections.abc import Callable, Iterator, Sequence

import tensorflow as tf
from absl import logging

from tf_ckpt_ext._src import compat, errors
from tf_ckpt_ext._src.data.inspection import bindings, description, graphs, traits, wrapping
from tf_ckpt_ext._src.data.iterators import iterator_ops
from tf_ckpt_ext._src.saveables import naming
from tf_ckpt_ext._src.saveables.options import RestoreOptions
from tf_ckpt_ext._src.saveables.positions import PipelineDiff

# Kept on the dataset or the iterator, so that it is freed with them.
_TRAITS = "_tf_ckpt_traits"
# In the keys of an iterator's state.
_SNAPSHOT_WRITER = b"SnapshotWriter"
_OPEN_CSV_FILE = b"num_buffer_reads"
_CSV_FAULT = "a CSV file with a header, in which TensorFlow restores the wrong offset"
_SAMPLER_FAULT = (
    "after an input of sample_from_datasets had run out, from where TensorFlow never ends"
)
_RANDOM_OP = re.compile(r"(Random|Normal|Multinomial|BoundingBox|Rng|SeedGen)\w* is stateful")
_WRAP = "Make the iterator of tce.reproducible(dataset)"

ReadBytes = Callable[[], bytes]


@dataclasses.dataclass(frozen=True)
class IteratorChecks:
    """The checks for one iterator, which messages call `name`."""

    iterator: tf.data.Iterator
    name: str
    policy: graphs.Policy
    embeds_dataset: bool

    @property
    def _traits_owner(self) -> object:
        dataset = compat.iterator_dataset(self.iterator)
        return self.iterator if dataset is None else dataset  # Each epoch has a new iterator.

    @property
    def is_inspected(self) -> bool:
        return _TRAITS in vars(self._traits_owner)

    def inspect(self, read_graph: ReadBytes | None = None) -> traits.Traits:
        """Returns the pipeline's traits. A TF1 iterator has few without its serialized graph."""
        if self.embeds_dataset or iterator_ops.has_embedded_dataset(self.iterator):
            return traits.Traits()
        if not self.is_inspected:
            pipeline_traits = self._find_traits(read_graph)
            vars(self._traits_owner)[_TRAITS] = pipeline_traits
            self._warn_of(pipeline_traits)
        return vars(self._traits_owner)[_TRAITS]

    def _find_traits(self, read_graph: ReadBytes | None) -> traits.Traits:
        dataset = compat.iterator_dataset(self.iterator)
        if dataset is not None:
            dataset = wrapping.unwrap(dataset).described
            return traits.inspect_dataset(dataset, bindings.inspect_eager(dataset)[0])
        with contextlib.suppress(tf.errors.OpError):
            if read_graph and (graph := graphs.parse(read_graph())):
                return traits.inspect_graph(graph, False, self.policy)
        return traits.Traits(has_csv_header=self.reads_csv_header())

    def _warn_of(self, pipeline_traits: traits.Traits) -> None:
        reasons = list(pipeline_traits.inexact)
        # A state holds the seeds that its shuffles drew, but only for the current pass.
        if pipeline_traits.random_stages and pipeline_traits.dropped_state.repeats_a_shuffle:
            reasons.append(
                f"Later passes of {', '.join(pipeline_traits.random_stages)} are random. {_WRAP}"
            )
        if reasons:
            logging.warning("%s cannot resume exactly. %s.", self.name, ". ".join(reasons))
        if pipeline_traits.has_snapshot:
            logging.warning(
                "%s has a snapshot stage, and cannot be resumed from a position at which that is "
                "still being written. %s",
                self.name,
                self._advice("Read it to its end once, or use tce.save_dataset."),
            )

    def _advice(self, in_a_graph: str) -> str:
        if isinstance(self.iterator, compat.OwnedIterator):
            return "Loop over a ResumableDataset and save that: it resumes any pipeline."
        return in_a_graph

    def describe(self, pipeline_traits: traits.Traits) -> description.Description:
        element_type = description.element_type(self.iterator.element_spec)
        return {**pipeline_traits.description, "element_type": element_type}

    def reads_csv_header(self) -> bool:
        """Needs no session, and so holds for a fed or a `from_structure` iterator too."""
        dataset = compat.iterator_dataset(self.iterator)
        if dataset is not None:
            with tf.init_scope():
                return dataclasses.replace(self, embeds_dataset=False).inspect().has_csv_header
        nodes = iterator_ops.dataset_nodes(self.iterator)
        return any(traits.reads_csv_header(node, scope) for node, scope in nodes)

    def csv_refusal(self) -> errors.CheckpointError:
        advice = self._advice("Use TextLineDataset(path).skip(1) and tf.io.decode_csv instead.")
        error = errors.CheckpointError(
            f"{self.name} cannot be saved: it reads {_CSV_FAULT}, and loses rows. {advice}"
        )
        return error._with_tf_types(tf.errors.FailedPreconditionError)

    def guard_of_save(self) -> list[tf.Operation]:
        """Refuses a save that would lose rows: at once, or in a graph by the ops returned."""
        if not self.reads_csv_header():
            return []
        if tf.executing_eagerly():
            raise self.csv_refusal()
        with iterator_ops.after_resource(self.iterator):
            return [tf.raw_ops.Assert(condition=False, data=[str(self.csv_refusal())])]

    def find_change(
        self,
        pipeline_traits: traits.Traits,
        saved: description.Description | None,
        read_state: ReadBytes,
        options: RestoreOptions,
    ) -> PipelineDiff | None:
        """Returns what speaks against loading a saved state into this iterator."""
        if pipeline_traits.has_snapshot and _SNAPSHOT_WRITER in read_state():
            return PipelineDiff(
                ["it was saved while it wrote a snapshot, which going on would damage"]
            )
        if pipeline_traits.has_csv_header and _OPEN_CSV_FILE in read_state():
            return PipelineDiff([f"it was saved inside {_CSV_FAULT}"])
        if pipeline_traits.dropped_state.would_hang(read_state):
            return PipelineDiff([f"it was saved {_SAMPLER_FAULT}"])
        if not saved:
            return None
        live = self.describe(pipeline_traits)
        change = description.compare(
            saved, live, pipeline_traits.files, pipeline_traits.cache_files, options, self.name
        )
        if change is None:
            return None
        return change._replace(
            can_ignore=change.can_ignore and description.state_fits(saved, live),
            # The state names its open files, so it would not load if they have moved.
            advises_ignore=not (pipeline_traits.files and description.sources_differ(saved, live)),
        )

    def warn_of_lost_state(self, pipeline_traits: traits.Traits, read_state: ReadBytes) -> None:
        dropped = pipeline_traits.dropped_state
        if dropped.would_hang(read_state):
            logging.warning(
                "%s is saved %s, so its restore will be refused. %s",
                self.name,
                _SAMPLER_FAULT,
                self._advice("Pass stop_on_empty_dataset=True, or repeat the inputs."),
            )
        is_countable = dropped.repeats_a_shuffle and dropped.seed_counters is not None
        if is_countable and not dropped.has_all_shuffles(read_state()):
            logging.warning(
                "%s is at a position where TensorFlow has dropped the state of a finished shuffle. "
                "Resumed from here, later passes may come in another order. %s.",
                self.name,
                _WRAP,
            )


@contextlib.contextmanager
def explaining_failed_save(iterators: Sequence[compat.SaveableObject] | str) -> Iterator[None]:
    """Explains TensorFlow's refusal to serialize an iterator.

    Args:
        iterators: The saveables of those that a session may fail on, or the name of the only one.
    """
    try:
        yield
    except (tf.errors.FailedPreconditionError, tf.errors.UnimplementedError) as error:
        if "SerializeIterator" not in error.message and "DatasetToGraph" not in error.message:
            raise
        if isinstance(iterators, str):
            name = naming.path_of(iterators)
        else:
            name = _name_of_failed(error, iterators)
        message = f"TensorFlow cannot serialize {name}. {_advice_for(error)}"
        raise errors.CheckpointError(message)._with_tf_types(
            type(error), phrase=error.message
        ) from None


def _name_of_failed(error: tf.errors.OpError, iterators: Sequence[compat.SaveableObject]) -> str:
    if error.op is None or error.op.type != "SerializeIterator":
        return "an iterator"
    resource = error.op.inputs[0]
    for saveable in iterators:
        if saveable.op is resource:
            return f"the iterator {naming.path_of(saveable.name)}"
    return f"the iterator {resource.op.name}"


def _advice_for(error: tf.errors.OpError) -> str:
    if "not been initialized" in error.message:
        return "It is not initialized. Run its initializer before the first save, or leave it out."
    if _RANDOM_OP.search(error.message):
        return f"It draws random numbers. {_WRAP}."
    if tf.compat.v1.executing_eagerly_outside_functions():
        return "Loop over a ResumableDataset and save that: it resumes any pipeline."
    if isinstance(error, tf.errors.UnimplementedError):
        return "Write its data to disk with tce.save_dataset, and read that with tce.load_dataset."
    return (
        "It has Python code or variables. To save the position without their state, give a Saver "
        'tce.IteratorSaveable(iterator, external_state_policy="ignore").'
    )


def misfit(error: tf.errors.OpError) -> PipelineDiff:
    """Returns the change for a state that TensorFlow would not deserialize."""
    reason = "the saved state does not fit this iterator, or a file that it reads is gone"
    # A loop would take an OutOfRangeError for the end of its data.
    is_cut_short = type(error) is tf.errors.OutOfRangeError
    stock_type = tf.errors.DataLossError if is_cut_short else type(error)
    return PipelineDiff([reason], stock_types=(stock_type,), stock_phrase=error.message)
