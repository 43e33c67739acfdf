"""A tf.data iterator as a saveable."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Sequence

import tensorflow as tf
from absl import logging

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.data import description, graphs, iterator_ops, traits
from tf_ckpt_ext._src.state import saveables
from tf_ckpt_ext._src.state.options import RestoreOptions
from tf_ckpt_ext._src.state.positions import Action, Change, Move

_SNAPSHOT_WRITER = b"SnapshotWriter"  # In the keys of an iterator's state.
_known_traits: weakref.WeakKeyDictionary[object, traits.Traits] = weakref.WeakKeyDictionary()
_graph_ops: weakref.WeakKeyDictionary[object, tuple[tf.Tensor | None, tf.Operation | None]] = (
    weakref.WeakKeyDictionary()
)


class IteratorSaveable(saveables.CheckedSaveable):
    """Saves an iterator's position, as it is at each save, under the key that TensorFlow uses.

    >>> iterator = iter(tf.data.Dataset.range(5))
    >>> saver = tce.Saver([tce.IteratorSaveable(iterator, "numbers")])
    >>> first, path, second = next(iterator), saver.save(None, "runs/it/m"), next(iterator)
    >>> saver.restore(None, path)
    >>> int(next(iterator))
    1

    Args:
        iterator: An eager, one-shot, initializable or `from_structure` iterator.
        name: The key is this and "_STATE". By default the name of the iterator's resource, and
            "iterator" for an eager one, which has none.
        external_state_policy: "fail", "warn" or "ignore": what to do about state outside the
            iterator. By default an eager dataset's own option, and else "fail".
        embed_dataset: Saves the dataset's graph too, and on restore goes on with that dataset.
            A graph is code: pass this when restoring only for a checkpoint that you trust.

    Raises:
        TypeError: `iterator` is not a tf.data iterator.
        ValueError: `external_state_policy` is unknown.
    """

    def __init__(
        self,
        iterator: tf.data.Iterator,
        name: str | None = None,
        external_state_policy: str | graphs.Policy | None = None,
        *,
        embed_dataset: bool = False,
    ) -> None:
        self._iterator = iterator_ops.unwrap(iterator)
        self._is_eager = isinstance(self._iterator, compat.OwnedIterator)
        self._embeds = embed_dataset
        self._policy = _as_policy(external_state_policy) or iterator_ops.policy_for(self._iterator)
        resource = compat.iterator_resource(self._iterator)
        if name is None:
            name = "iterator" if self._is_eager else resource.name
        specs = [saveables.SaveSpec(self._state, "", name + "_STATE", tf.variant, resource.device)]
        if embed_dataset:
            specs.append(
                saveables.SaveSpec(self._graph, "", name + "_DATASET", tf.string, resource.device)
            )
        super().__init__(resource, specs, name)

    def _state(self) -> tf.Tensor:
        with iterator_ops.pointing_to_replay(self.name):
            state = iterator_ops.state(self._iterator, self._policy)
        if tf.executing_eagerly():
            self._warn_of_lost_state(state)
        return state

    def _graph(self) -> tf.Tensor:
        return iterator_ops.open_graph(self._iterator, self._policy)

    def restore(
        self, restored_tensors: Sequence[tf.Tensor], restored_shapes: saveables.Shapes
    ) -> tf.Operation | None:
        """Moves the iterator to a saved position, without comparing pipelines.

        Args:
            restored_tensors: The state and, with `embed_dataset`, the dataset's graph.
            restored_shapes: Not used.

        Returns:
            In a graph, the op to run.
        """
        return iterator_ops.restore(self._iterator, *restored_tensors)

    def _graph_ops(self) -> tuple[tf.Tensor | None, tf.Operation | None]:
        """For a session: the pipeline's graph, and the op that starts it afresh."""
        if self._is_eager or self._embeds:
            return None, None
        if self._iterator not in _graph_ops:
            _graph_ops[self._iterator] = None, None
            if self.op.op.type == "OneShotIterator" or compat.iterator_initializer(self._iterator):
                with self.op.graph.as_default():
                    if (dataset := iterator_ops.graph_dataset(self._iterator)) is not None:
                        graph = graphs.serialize(dataset, graphs.Policy.IGNORE)
                        _graph_ops[self._iterator] = (
                            graph,
                            iterator_ops.reopen(self._iterator, dataset),
                        )
        return _graph_ops[self._iterator]

    def _traits(self, session: tf.compat.v1.Session | None = None) -> traits.Traits:
        if self._embeds or iterator_ops.has_embedded_dataset(self._iterator):
            return traits.Traits()
        dataset = compat.iterator_dataset(self._iterator)
        key = self._iterator if dataset is None else dataset  # Each epoch has a new iterator.
        if key not in _known_traits:
            found = traits.Traits() if dataset is None else traits.of(dataset)
            if session and (serialized := self._graph_ops()[0]) is not None:
                with contextlib.suppress(tf.errors.OpError):
                    if graph := graphs.parse(session.run(serialized)):
                        found = traits.of_graph(graph, False, self._policy)
            _known_traits[key] = found
            traits.warn_if_inexact(found, self.name, bare=True)
            if found.has_snapshot:
                logging.warning(
                    "%s has a snapshot stage, and cannot be resumed from a position at which that "
                    "is still being written. Loop over a ResumableDataset, which can.",
                    self.name,
                )
        return _known_traits[key]

    def _description(self, session: tf.compat.v1.Session | None = None) -> description.Description:
        element_type = description.element_type(self._iterator.element_spec)
        return {**self._traits(session).description, "element_type": element_type}

    def _records(self, session: tf.compat.v1.Session | None = None) -> dict[str, str]:
        return {self._record_key: description.RECORD.encode(**self._description(session))}

    @property
    def _record_key(self) -> str:
        return saveables.pipeline_record_key(self.specs[0].name)

    def _change(
        self,
        read_record: saveables.RecordReader,
        options: RestoreOptions,
        session: tf.compat.v1.Session | None = None,
    ) -> Change | None:
        saved = read_record(self._record_key, description.RECORD)
        live, paths = self._description(session), self._traits(session).files
        return description.compare(saved, live, paths, options, self.name) if saved else None

    def _prepare(
        self,
        tensors: Sequence[tf.Tensor],
        read_record: saveables.RecordReader,
        options: RestoreOptions,
    ) -> Move:
        def seek() -> Change | None:
            self._warn_of_lost_state(tensors[0])
            try:
                self.restore(tensors, None)
            except tf.errors.OpError as error:
                return misfit(error)
            return None

        change = self._change(read_record, options)
        if (
            self._traits().has_snapshot
            and _SNAPSHOT_WRITER in tf.io.serialize_tensor(tensors[0]).numpy()
        ):
            reason = "it was saved while it wrote a snapshot, which going on would damage"
            change = change or Change([])
            change = change._replace(reasons=[*change.reasons, reason], can_ignore=False)
        return Move(seek, change, self._restart, self._undo_from_here).checked(self.name, options)

    def _restart(self) -> None:
        dataset = compat.iterator_dataset(self._iterator)
        fresh = traits.rewound(dataset, self._traits())
        iterator_ops.reopen(self._iterator, compat.variant(dataset if fresh is None else fresh))

    def _undo_from_here(self) -> Action:
        try:
            state = iterator_ops.state(self._iterator, graphs.Policy.IGNORE)
        except tf.errors.OpError:  # Then it cannot be deserialized either, and will not move.
            return lambda: None

        def put_back() -> None:
            with contextlib.suppress(tf.errors.OpError):  # What made us undo is the error to see.
                iterator_ops.restore(self._iterator, state)

        return put_back

    def _warn_of_lost_state(self, state: tf.Tensor) -> None:
        found = self._traits()
        if not found.loss_matters_in_one_pass or found.markers_recur:
            return
        if not found.is_whole(tf.io.serialize_tensor(state), fresh=False):
            logging.warning(
                "%s is at a position where TensorFlow has dropped the state of a finished shuffle "
                "or sampled input. Resumed from here, later passes may come in another order, and "
                "a sampler may never end. ResumableDataset has neither fault.",
                self.name,
            )


def misfit(error: tf.errors.OpError) -> Change:
    """For a state that TensorFlow would not deserialize."""
    reason = "the saved state does not fit this iterator, or a file that it reads is gone"
    # A loop would take an OutOfRangeError for the end of its data.
    is_cut_short = type(error) is tf.errors.OutOfRangeError
    stock_type = tf.errors.DataLossError if is_cut_short else type(error)
    return Change([reason], False, (stock_type,), error.message)


def _as_policy(policy: str | graphs.Policy | None) -> graphs.Policy | None:
    if policy is None or isinstance(policy, graphs.Policy):
        return policy
    if policy not in ("fail", "warn", "ignore"):
        raise ValueError(
            f"Invalid `ExternalStatePolicy`: expected 'fail', 'warn' or 'ignore', got {policy!r}."
        )
    return getattr(graphs.Policy, policy.upper())
