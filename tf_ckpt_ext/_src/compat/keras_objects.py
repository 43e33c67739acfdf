"""Private attributes of Keras's objects, and what differs between Keras 3 and legacy Keras."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Sequence

import tensorflow as tf

from tf_ckpt_ext._src.compat import attributes, symbols

LAYERS = (symbols.KerasLayer, tf.keras.layers.Layer)
# An optimizer's edges to the weights that it updates, and to its own variables.
OPTIMIZED_WEIGHTS, OPTIMIZER_VARIABLES = "_trainable_variables", "_variables"
# A Sequential model's edge to its functional model, and that one's to its layers.
FUNCTIONAL, OPERATIONS = "_functional", "_operations"
LEGACY_LAYER_EDGE = "layer_with_weights-"
EXPORTED_VARIABLES = "_all_variables"  # An edge from the root of what `model.export` writes.
# A layer's lists of all that it holds.
VARIABLE_REGISTERS = ("_trainable_variables", "_non_trainable_variables")
LAYER_REGISTERS, SEED_REGISTERS = ("_layers",), ("_seed_generators",)
# Attributes that repeat what others hold, and the metrics of `compile`, which `fit` resets.
REDUNDANT_ATTRIBUTES = frozenset(
    (*VARIABLE_REGISTERS, *LAYER_REGISTERS, *SEED_REGISTERS)
    + ("_metrics", "_operations_by_depth", "_nodes_by_depth", "_nodes", "_inbound_nodes")
    + ("_outbound_nodes", "_loss_tracker", "_compile_metrics", "_compile_loss")
)

backend_variable = attributes.reader("_value")  # None until a symbolic call has ended.
set_initializer = attributes.writer("_initializer")
functional_model = attributes.reader(FUNCTIONAL)
optimizer_variables = attributes.reader(OPTIMIZER_VARIABLES)
first_word_index = attributes.caller("_token_start_index")
inbound_nodes = attributes.reader("_inbound_nodes")
_optimized_weights = attributes.reader(OPTIMIZED_WEIGHTS)
_legacy_key = attributes.caller("_var_key")


def is_bookkeeping(name: str) -> bool:
    """Whether an attribute is one in which TensorFlow or Keras repeats what an object holds."""
    is_known = name in REDUNDANT_ATTRIBUTES or name in ("_kwargs", "_attached_dependencies")
    return is_known or name.startswith(attributes.TRACKING_PREFIX)


def registered(owner: object, registers: Sequence[str]) -> list[object]:
    """The members of a layer's registers. An optimizer or a metric has some of them, or none."""
    if isinstance(owner, symbols.KerasLayer):
        return [member for name in registers for member in attributes.reader(name)(owner)]
    return [member for name in registers for member in vars(owner).get(name, ())]


def after_build_method(layer: object) -> str:
    """The method of a layer that has run when its build is over."""
    name = "_post_build" if isinstance(layer, symbols.KerasLayer) else "build"
    attributes.reader(name)(layer)
    return name


def is_default_method(method: Callable[..., object]) -> bool:
    return hasattr(method, "_is_default")


def takes_training(cell: object) -> bool:
    known = getattr(cell, "_call_has_training_arg", None)
    if known is not None:
        return known
    call: Callable[..., object] = getattr(cell, "call", cell)  # type: ignore[arg-type]
    return "training" in inspect.signature(call).parameters


def build_optimizer(optimizer: tf.keras.optimizers.Optimizer, weights: list[tf.Variable]) -> None:
    method = "build" if hasattr(optimizer, "build") else "_create_all_weights"
    is_distributed = weights and hasattr(
        getattr(weights[0], "_value", weights[0]), "distribute_strategy"
    )
    strategy = (
        getattr(weights[0], "_value", weights[0]).distribute_strategy if is_distributed else None
    )
    with strategy.scope() if strategy else contextlib.nullcontext():
        attributes.caller(method)(optimizer, weights)


def is_tf1_cell(cell: object) -> bool | None:
    return getattr(cell, "_is_tf_rnn_cell", None)


def slot_count(optimizer: object) -> int:
    """How many weights an optimizer keeps slots for by position."""
    if isinstance(optimizer, symbols.KerasOptimizer):
        return len(_optimized_weights(optimizer))
    return len(vars(optimizer).get("_index_dict", ()))


def slot_positions(optimizer: object, weights: Sequence[object]) -> list[int | None] | None:
    """Each weight's place among those that an optimizer keeps slots for by position.

    None if the optimizer does not know its weights yet, or keeps its slots by variable.
    """
    if isinstance(optimizer, symbols.KerasOptimizer):
        places = {id(weight): n for n, weight in enumerate(_optimized_weights(optimizer))}
        return [places.get(id(weight)) for weight in weights] if places else None
    if places := vars(optimizer).get("_index_dict", {}):
        return [
            places.get(_legacy_key(optimizer, weight)) if isinstance(weight, tf.Variable) else None
            for weight in weights
        ]
    return None


def legacy_random_children(obj: object) -> dict[str, symbols.Trackable]:
    """A legacy Keras layer leaves its generator out of checkpoints, though not of SavedModels."""
    generator = vars(obj).get("_random_generator")
    has_state = generator and attributes.reader("_rng_type")(generator) == generator.RNG_STATEFUL
    return {"_random_generator": generator} if has_state else {}
