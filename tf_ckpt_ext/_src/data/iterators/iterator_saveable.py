"""A tf.data iterator as a saveable."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence

import tensorflow as tf

from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.data.inspection import description, graphs, traits
from tf_ckpt_ext._src.data.iterators import initializers, iterator_checks, iterator_ops
from tf_ckpt_ext._src.runtime.interrupts import Action
from tf_ckpt_ext._src.saveables import naming, saveables
from tf_ckpt_ext._src.saveables.options import RestoreOptions
from tf_ckpt_ext._src.saveables.positions import PipelineDiff, SeekPlan

_GRAPH_OPS = "_tf_ckpt_graph_ops"  # Kept on the iterator, so that they are freed with its graph.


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
        self._checks = iterator_checks.IteratorChecks(
            self._iterator, name, self._policy, embed_dataset
        )
        # A Checkpoint makes its saveables once the session has run, too late to add to an op.
        is_too_late = naming.ATTRIBUTES in name
        self._watch = None if is_too_late else initializers.watch(self._iterator)

    def _state(self) -> tf.Tensor:
        with (
            tf.control_dependencies(self._checks.guard_of_save()),
            iterator_checks.explaining_failed_save(self.name),
        ):
            state = iterator_ops.state(self._iterator, self._policy)
        if tf.executing_eagerly():
            self._checks.warn_of_lost_state(self._traits(), functools.partial(_as_bytes, state))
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
        attributes = vars(self._iterator)
        if _GRAPH_OPS not in attributes:
            attributes[_GRAPH_OPS] = self._build_graph_ops()
        return attributes[_GRAPH_OPS]

    def _build_graph_ops(self) -> tuple[tf.Tensor | None, tf.Operation | None]:
        if self.op.op.type != "OneShotIterator" and not compat.iterator_initializer(self._iterator):
            return None, None
        with self.op.graph.as_default():
            dataset = iterator_ops.graph_dataset(self._iterator)
            if dataset is None:
                return None, None
            graph = graphs.serialize(dataset, graphs.Policy.IGNORE)
            return graph, iterator_ops.reopen(self.op, dataset)

    def _traits(self, session: tf.compat.v1.Session | None = None) -> traits.Traits:
        graph = self._graph_ops()[0] if session else None
        if session is None or graph is None:
            return self._checks.inspect()
        return self._checks.inspect(functools.partial(session.run, graph))

    def _records(self, session: tf.compat.v1.Session | None = None) -> dict[str, str]:
        pipeline_traits = self._traits(session)
        if pipeline_traits.has_csv_header:
            raise self._checks.csv_refusal()
        return {
            self._record_key: description.RECORD.encode(**self._checks.describe(pipeline_traits))
        }

    @property
    def _record_key(self) -> str:
        return saveables.pipeline_record_key(self.specs[0].name)

    def _change(
        self,
        read_record: saveables.RecordReader,
        read_state: Callable[[], tf.Tensor],
        options: RestoreOptions,
        session: tf.compat.v1.Session | None = None,
    ) -> PipelineDiff | None:
        saved = read_record(self._record_key, description.RECORD)
        pipeline_traits = self._traits(session)
        return self._checks.find_change(
            pipeline_traits, saved, lambda: _as_bytes(read_state()), options
        )

    def _prepare(
        self,
        tensors: Sequence[tf.Tensor],
        read_record: saveables.RecordReader,
        options: RestoreOptions,
    ) -> SeekPlan:
        state = tensors[0]

        def seek() -> PipelineDiff | None:
            self._checks.warn_of_lost_state(self._traits(), functools.partial(_as_bytes, state))
            try:
                self.restore(tensors, None)
            except tf.errors.OpError as error:
                return iterator_checks.misfit(error)
            return None

        change = self._change(read_record, lambda: state, options)
        return SeekPlan(seek, change, self._restart, self._undo_from_here).checked(
            self.name, options
        )

    def _restart(self) -> None:
        dataset = compat.iterator_dataset(self._iterator)
        fresh = traits.rewound(dataset) if self._traits().reshuffles else dataset
        iterator_ops.reopen(self.op, compat.variant(dataset if fresh is None else fresh))

    def _undo_from_here(self) -> Action:
        try:
            state = iterator_ops.state(self._iterator, graphs.Policy.IGNORE)
        except tf.errors.OpError:  # Then it cannot be deserialized either, and will not move.
            return lambda: None

        def put_back() -> None:
            with contextlib.suppress(tf.errors.OpError):  # What made us undo is the error to see.
                iterator_ops.restore(self._iterator, state)

        return put_back


def _as_bytes(state: tf.Tensor) -> bytes:
    with compat.eager_mode():
        return tf.io.serialize_tensor(state).numpy()


def _as_policy(policy: str | graphs.Policy | None) -> graphs.Policy | None:
    if policy is None or isinstance(policy, graphs.Policy):
        return policy
    if policy not in ("fail", "warn", "ignore"):
        raise ValueError(
            f"Invalid `ExternalStatePolicy`: expected 'fail', 'warn' or 'ignore', got {policy!r}."
        )
    return getattr(graphs.Policy, policy.upper())
