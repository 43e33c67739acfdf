"""Private attributes of Keras's objects, and what differs between Keras 3 and legacy Keras."""

from __future__ import annotations

import contextlib
import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_ckpt_ext._src.compat import attributes, symbols
from tf_ckpt_ext._src.compat.keras_classes import (
    AnyLayer,
    AnyModel,
    AnyOptimizer,
    keras_class,
    loaded_legacy_keras,
)

# An optimizer's edges to the weights that it updates, and to its own variables.
OPTIMIZED_WEIGHTS = "_trainable_variables"
OPTIMIZER_VARIABLES = "_variables"
# A Sequential model's edge to its functional model, and that one's to its layers.
FUNCTIONAL = "_functional"
OPERATIONS = "_operations"
LEGACY_LAYER_EDGE = "layer_with_weights-"
LEGACY_ANY_LAYER_EDGE = re.compile(r"layer-\d+")
# The groups of a .weights.h5 file that hold a model's layers. Keras 2.12 wrote the second.
SAVED_LAYER_LISTS = ("layers", "_layer_checkpoint_dependencies")
EXPORTED_VARIABLES = "_all_variables"  # An edge from the root of what `model.export` writes.
EMA_EDGE = "_model_variables_moving_average"  # From an optimizer with `use_ema`.
LOOKUP_EDGE = "_lookup_layer"  # From a TextVectorization to the layer that has its words.
# Edges that only an optimizer has, and those from one that wraps another.
OPTIMIZER_EDGES = {"_iterations", "iter", "beta1_power", "inner_optimizer", "base_optimizer"}
INNER_OPTIMIZER_EDGES = ("inner_optimizer", "_optimizer", "base_optimizer")
# Edges in a file that lead to no weights, or that repeat others.
WEIGHTLESS_EDGES = re.compile(
    r"keras_api|signatures|save_counter|_state_var|metrics|token_counts"
    r"|(non_)?trainable_variables|variables|regularization_losses"
)
# What a legacy optimizer's build adds, and a checkpoint lacks that listed its children before that.
LEGACY_LATE_CHILDREN = re.compile(r"(^|/)(_u_product|_[rc]/\d+)(/|$)")
# A layer's lists of all that it holds.
VARIABLE_REGISTERS = ("_trainable_variables", "_non_trainable_variables")
LAYER_REGISTERS = ("_layers",)
SEED_REGISTERS = ("_seed_generators",)
# A layer's attributes that repeat what others hold.
_LAYER_BOOKS = frozenset(
    (*VARIABLE_REGISTERS, *LAYER_REGISTERS, *SEED_REGISTERS)
    + ("_metrics", "_inbound_nodes", "_outbound_nodes", "_kwargs")
)
# A model's, with the metrics of `compile`, which `fit` resets.
MODEL_BOOKS = _LAYER_BOOKS | {
    *("_operations_by_depth", "_nodes_by_depth", "_nodes"),
    *("_loss_tracker", "_compile_metrics", "_compile_loss"),
}
VocabularyLayer = keras_class(
    "layers.StringLookup", "layers.IntegerLookup", "layers.Discretization"
)

backend_variable = attributes.reader("_value")  # None until a symbolic call has ended.
set_initializer = attributes.writer("_initializer")
functional_model = attributes.reader(FUNCTIONAL)
first_word_index = attributes.caller("_token_start_index")
is_adapted = attributes.reader("_is_adapted")
set_adapted = attributes.writer("_is_adapted")
adaptable_features = attributes.caller("_list_adaptable_preprocessors")
layers_within = attributes.caller("_flatten_layers")
inbound_nodes = attributes.reader("_inbound_nodes")
_optimized_weights = attributes.reader(OPTIMIZED_WEIGHTS)
_legacy_key = attributes.caller("_var_key")
_legacy_generator = attributes.reader("_random_generator")
_has_training_argument = attributes.reader("_call_has_training_arg")
_Functional = symbols.load("keras.src.models.functional", "Functional")


def is_from_keras(definition: object) -> bool:
    """Returns whether a class or a function is Keras's own, and not the user's."""
    return str(getattr(definition, "__module__", "")).startswith(("keras.", "tf_keras."))


def is_legacy_layer(obj: object) -> bool:
    return isinstance(obj, AnyLayer) and not isinstance(obj, symbols.KerasLayer)


def is_keras_optimizer(obj: object) -> bool:
    """True also for those that legacy Keras keeps from before 2.11."""
    legacy = loaded_legacy_keras()
    if legacy and isinstance(obj, legacy.optimizers.legacy.Optimizer):
        return True
    return isinstance(obj, AnyOptimizer)


def is_bookkeeping(owner: object, name: str) -> bool:
    """Whether an attribute is one in which TensorFlow or Keras repeats what `owner` holds."""
    if name in attributes.TRACKING_ATTRIBUTES:
        return True
    if isinstance(owner, AnyModel):
        return name in MODEL_BOOKS
    if isinstance(owner, tf.train.Checkpoint):
        return name in ("_attached_dependencies", "_kwargs")
    return name in _LAYER_BOOKS and isinstance(owner, (AnyLayer, AnyOptimizer))


def registered(owner: object, registers: Sequence[str]) -> list[object]:
    """Returns the members of a layer's registers.

    An optimizer or a metric has attributes for its own.
    """
    if not isinstance(owner, symbols.KerasLayer):
        return []
    return _members_of(owner, registers)


def _members_of(layer: object, registers: Sequence[str]) -> list[Any]:
    members = []
    for name in registers:
        members += attributes.reader(name)(layer)
    return members


def is_functional(layer: object) -> bool:
    if isinstance(layer, symbols.KerasLayer):
        return isinstance(layer, _Functional)
    is_graph = attributes.marked(layer, "_is_graph_network")
    return bool(is_graph) and not isinstance(layer, keras_class("Sequential"))


def call_of(tensor: object) -> Any:
    """Returns the node of a functional model that a symbolic tensor comes from."""
    operation, place, _ = attributes.reader("_keras_history")(tensor)
    return inbound_nodes(operation)[place]


def operation_of(node: Any) -> tf.keras.layers.Layer:
    if hasattr(node, "operation"):
        return node.operation
    return node.layer


def stored_variables(layer: Any) -> dict[str, object]:
    """Returns what a .weights.h5 file has for a layer itself, by name.

    Where Keras's own code stores a copy or a merged value, this gives the variable instead.
    """
    store: dict[str, object] = {}
    if not isinstance(layer, AnyLayer):
        return store
    layer.save_own_variables(store)
    if not is_from_keras(layer.save_own_variables):
        return store
    is_legacy = not isinstance(layer, symbols.KerasLayer)
    if is_legacy:
        registers = ("_trainable_weights", "_non_trainable_weights")
    else:
        registers = VARIABLE_REGISTERS
    own = {id(variable): variable for variable in _members_of(layer, registers)}
    stored = set(map(id, store.values()))
    rest = (variable for key, variable in own.items() if key not in stored)
    for name, value in store.items():
        if id(value) not in own:  # A value that is computed from one of its variables.
            store[name] = next(rest, None)
    return store


def after_build_method(layer: object) -> str:
    """Returns the method of a layer or an optimizer that has run when its build is over."""
    name = "_post_build" if isinstance(layer, symbols.KerasLayer) else "build"
    attributes.reader(name)(layer)
    return name


def build_method(layer: object) -> str:
    """Returns the method that does a layer's build, and that no restore has a hook on."""
    name = "build" if isinstance(layer, symbols.KerasLayer) else "_maybe_build"
    attributes.reader(name)(layer)
    return name


def is_default_method(method: Callable[..., object]) -> bool:
    return bool(attributes.marked(method, "_is_default"))


def takes_training(cell: Any) -> bool:
    if isinstance(cell, symbols.KerasLayer):
        return _has_training_argument(cell)
    return "training" in inspect.signature(getattr(cell, "call", cell)).parameters


def build_optimizer(optimizer: tf.keras.optimizers.Optimizer, weights: list[tf.Variable]) -> None:
    """Builds it under the strategy that its weights were made under."""
    method = "build" if hasattr(optimizer, "build") else "_create_all_weights"
    with strategy_scope_of(weights[0] if weights else None):
        attributes.caller(method)(optimizer, weights)


def strategy_scope_of(weight: object) -> contextlib.AbstractContextManager[object]:
    if isinstance(weight, symbols.KerasVariable):
        variable = backend_variable(weight)
    else:
        variable = weight
    strategy = getattr(variable, "distribute_strategy", None)
    if strategy:
        return strategy.scope()
    return contextlib.nullcontext()


def has_positional_slots(optimizer: object) -> bool:
    """The older optimizers keep their slots by variable instead."""
    return isinstance(optimizer, AnyOptimizer)


def is_unused_optimizer(optimizer: Any) -> bool:
    """Returns whether it has neither been restored nor taken a step."""
    if attributes.last_restore(optimizer) >= 0:
        return False
    is_wrapper = hasattr(optimizer, "inner_optimizer")
    counter = attributes.reader("_iterations")(
        optimizer.inner_optimizer if is_wrapper else optimizer
    )
    return counter is None or not int(counter.numpy())


def unreached_weights(optimizer: object, reached: Sequence[object]) -> list[str]:
    """The names of the weights that an optimizer updates, and that are not among `reached`."""
    places = set(slot_positions(optimizer, reached) or ())
    if isinstance(optimizer, symbols.KerasOptimizer):
        names = [getattr(w, "path", w.name) for w in _optimized_weights(optimizer)]
    else:  # Its keys are the names, each with a number.
        names = [str(key).rpartition("_")[0] for key in _positions_in_keras_2(optimizer)]
    return [name.partition(":")[0] for place, name in enumerate(names) if place not in places]


def is_tf1_cell(cell: object) -> bool | None:
    return attributes.marked(cell, "_is_tf_rnn_cell")


def _positions_in_keras_2(optimizer: object) -> dict[object, int]:
    """Returns nothing for an optimizer that is not built, or that keeps its slots by variable."""
    return attributes.marked(optimizer, "_index_dict") or {}


def slot_count(optimizer: object) -> int:
    """Returns how many weights an optimizer keeps slots for by position."""
    if isinstance(optimizer, symbols.KerasOptimizer):
        return len(_optimized_weights(optimizer))
    return len(_positions_in_keras_2(optimizer))


def slot_positions(optimizer: object, weights: Sequence[object]) -> list[int | None] | None:
    """Returns each weight's index among those that an optimizer keeps slots for by position.

    None if the optimizer does not know its weights yet, or keeps its slots by variable.
    """
    if isinstance(optimizer, symbols.KerasOptimizer):
        by_id = {id(weight): n for n, weight in enumerate(_optimized_weights(optimizer))}
        if not by_id:
            return None
        return [by_id.get(id(weight)) for weight in weights]
    by_key = _positions_in_keras_2(optimizer)
    if not by_key:
        return None
    indices: list[int | None] = [None] * len(weights)
    for position, weight in enumerate(weights):
        if isinstance(weight, tf.Variable):
            indices[position] = by_key.get(_legacy_key(optimizer, weight))
    return indices


def forget_stale_children(optimizer: object) -> None:
    """A legacy Keras optimizer keeps its first list of children, even one from before its build."""
    kept = attributes.marked(optimizer, "_coalesced_children")
    if kept is not None and attributes.dependencies(optimizer).keys() - kept.keys():
        delattr(optimizer, "_coalesced_children")


def legacy_rnn_states(layer: Any) -> list[tf.Variable]:
    """A stateful legacy Keras RNN keeps these out of its variables, and out of checkpoints."""
    if not (is_legacy_layer(layer) and isinstance(layer, keras_class("layers.RNN"))):
        return []
    states = tf.nest.flatten(layer.states) if layer.stateful else []
    return [state for state in states if isinstance(state, tf.Variable)]


def legacy_random_children(layer: object) -> dict[str, symbols.Trackable]:
    """A legacy Keras layer leaves its generator out of checkpoints, though not of SavedModels."""
    if not is_legacy_layer(layer):
        return {}
    if not isinstance(layer, symbols.load("tf_keras.src.engine.base_layer", "BaseRandomLayer")):
        return {}
    generator = _legacy_generator(layer)
    has_state = attributes.reader("_rng_type")(generator) == generator.RNG_STATEFUL
    if not has_state:
        return {}
    return {"_random_generator": generator}
