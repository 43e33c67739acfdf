"""What a graph holds that a Saver of the whole graph will not bring back."""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf
from absl import logging

from tf_ckpt_ext._src.data.inspection import exactness, graphs
from tf_ckpt_ext._src.runtime import text

_Keys = tf.compat.v1.GraphKeys


def saveables_of(graph: tf.Graph) -> list[object]:
    """Returns what a Saver without a `var_list` saves."""
    variables = graph.get_collection(_Keys.GLOBAL_VARIABLES)
    return variables + graph.get_collection(_Keys.SAVEABLE_OBJECTS)


def warn_of_unsaved(graph: tf.Graph, saved: Sequence[object]) -> None:
    """Names all that a resume would lose, in one warning."""
    ops = graph.get_operations()
    problems = []
    if late := _made_later(graph, saved):
        problems.append(f"It was made before {text.some(late)}: make the Saver last.")
    if one_shots := _unsaved_one_shot_iterators(ops):
        problems.append(
            f"The data of {text.some(one_shots)} starts over: before making the Saver, add "
            "tce.IteratorSaveable(iterator) to the collection SAVEABLE_OBJECTS."
        )
    if random_ops := _random_ops(graph, ops):
        problems.append(
            f"The random numbers of {text.some(random_ops)} start afresh: for the same ones, use "
            "stateless ops with a seed from the global step."
        )
    if problems:
        logging.warning("This Saver will not bring back all of its graph. %s", " ".join(problems))


def _made_later(graph: tf.Graph, saved: Sequence[object]) -> list[str]:
    known = {id(item) for item in saved}
    later = [item for item in saveables_of(graph) if id(item) not in known]
    return [getattr(item, "name", type(item).__name__).partition(":")[0] for item in later]


def _unsaved_one_shot_iterators(ops: Sequence[tf.Operation]) -> list[str]:
    """An initializable one is left alone: its program starts it over when it means to."""
    names = []
    for op in ops:
        if op.type != "OneShotIterator":
            continue
        users = {user.type for user in op.outputs[0].consumers()}
        if "SerializeIterator" not in users:
            names.append(op.name)
    return names


def _random_ops(graph: tf.Graph, ops: Sequence[tf.Operation]) -> list[str]:
    """Returns the names of the ops that draw, themselves or in a function, during training."""
    for_initializers = set(graphs.ancestors(op for op in ops if _is_initializer(op)))
    ops = [op for op in ops if op.type != "Const" and op not in for_initializers]
    opened = set(graphs.ancestors(op for op in ops if op.type == "MakeIterator"))
    ops = [op for op in ops if op in opened or not graphs.is_stage_type(op.type)]
    nodes = graphs.from_ops(graph, ops)
    names = []
    for node in nodes.nodes.values():
        inner = [callee for callee, _ in nodes.called_by(node)]
        if any(exactness.is_stateful_random(candidate) for candidate in [node, *inner]):
            names.append(node.name)
    return names


def _is_initializer(op: tf.Operation) -> bool:
    """By its name, which holds also where `init_from_checkpoint` has replaced the op."""
    if op.type not in ("Assign", "AssignVariableOp"):
        return False
    return op.name == f"{op.inputs[0].op.name}/Assign"
