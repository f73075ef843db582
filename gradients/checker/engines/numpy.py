"""The engine for a function in plain NumPy with a hand-written backward: the `vjp` option."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from unified_api.core import trees
from unified_api.errors import ArgumentTypeError
from unified_api.gradients.checker.engines.checked_call import CheckedCall
from unified_api.gradients.checker.engines.interface import (
    BrokenContract,
    Engine,
    FlatFunction,
    NotDifferentiable,
    Pullback,
    WrongGradientCount,
)
from unified_api.gradients.checker.engines.memory_layouts import copy_like
from unified_api.gradients.checker.engines.precision import Array, unchanged


class NumPyEngine(Engine):
    """Takes gradients from the user's `vjp(cotangent, *args, **kwargs)`.

    Every call gets its own copies of the arrays, since NumPy code may write to them. The function
    that it runs must be a `CheckedCall`, because `vjp` takes the arguments in their nested form.
    """

    has_layouts = True
    has_autodiff = False

    def __init__(self, vjp: Callable[..., Any]) -> None:
        self._vjp = vjp

    def as_constant(self, leaf: Any) -> Any:
        return leaf.copy(order="K") if isinstance(leaf, np.ndarray) else leaf

    def evaluate(self, function: FlatFunction, arrays: Sequence[Array]) -> list[Array]:
        assert isinstance(function, CheckedCall)
        # The results are copied too, since f may return the same buffer every time.
        return [np.array(output) for output in function(self.copy_inputs(function, arrays))]

    def linearize(
        self, function: FlatFunction, arrays: Sequence[Array], checked: Sequence[int]
    ) -> tuple[list[Array], Pullback]:
        assert isinstance(function, CheckedCall)
        call = function
        results, result_structure = trees.flatten(call.run(self.copy_inputs(call, arrays)))
        results = [self.as_constant(result) for result in results]
        input_places = list(call.input_values)  # each input's index among the arguments' leaves
        checked_places = [input_places[position] for position in checked]
        checked_argnums = {call.argnums[place] for place in checked_places}

        def pullback(cotangents: Sequence[Array]) -> list[Array | None]:
            by_place = dict(zip(call.output_places, cotangents))
            nested_cotangent = result_structure.unflatten(
                by_place[place] if place in by_place else np.zeros_like(result)
                for place, result in enumerate(results)
            )
            inputs = self.copy_inputs(call, arrays)
            returned = self._vjp(nested_cotangent, *call.arguments(inputs), **call.keywords())
            for place, before, after in zip(input_places, arrays, inputs):
                if not unchanged(before, np.asarray(after)):
                    raise BrokenContract("the backward overwrites this input", call.names[place])
            per_leaf = _gradient_of_each_leaf(call, returned, checked_argnums)
            gradients = [per_leaf[place] for place in checked_places]
            return [None if gradient is None else np.array(gradient) for gradient in gradients]

        return [np.asarray(results[place]) for place in call.output_places], pullback

    def backward_function(
        self, function: FlatFunction, num_inputs: int, checked: Sequence[int]
    ) -> FlatFunction:
        raise NotDifferentiable("a `vjp` in plain NumPy has no backward of its own")

    def copy_inputs(self, call: CheckedCall, arrays: Sequence[Array]) -> list[Any]:
        """Return copies of the inputs, each of the type that the user gave, even a Python float."""
        copies = []
        for (place, original), array in zip(call.input_values.items(), arrays):
            leaf = call.leaves[place]
            if type(leaf) in (float, complex):
                copies.append(array.item())
            else:
                copies.append(_with_class_of(copy_like(array, original, self.layout), leaf))
        return copies


def _with_class_of(array: Array, original: Any) -> Array:
    """Return the values in the subclass of `original`, since f may count on, say, its mask."""
    if type(original) is np.ndarray or not isinstance(original, np.ndarray):
        return array
    copy = original.astype(array.dtype)  # which keeps the attributes of the subclass
    np.asarray(copy)[...] = array
    return copy


def _gradient_of_each_leaf(
    call: CheckedCall, returned: Any, checked_argnums: set[int]
) -> list[Any]:
    """Flatten what a `vjp` returned into a gradient, or None, for each leaf of the arguments."""
    num_args = len(call.args)
    if num_args == 1 and _is_bare_gradient(returned, call.args[0]):
        returned = (returned,)
    is_sequence = isinstance(returned, tuple | list)
    if not is_sequence or len(returned) != num_args:
        num_returned = len(returned) if is_sequence else 1
        raise WrongGradientCount(
            f"vjp must return one gradient per argument, {num_args} in all, but returned "
            f"{num_returned}. Return a tuple, with None for an argument that has no gradient."
        )
    gradients: list[Any] = []
    for argnum, (argument, gradient) in enumerate(zip(call.args, returned)):
        leaves, structure = trees.flatten(argument)
        if gradient is None or argnum not in checked_argnums:
            gradients += [None] * len(leaves)
            continue
        try:
            gradients += trees.leaves_like(structure, gradient, "the gradient")
        except ArgumentTypeError as error:
            raise BrokenContract(str(error), call.argument_names[argnum]) from None
    return gradients


def _is_bare_gradient(returned: Any, argument: Any) -> bool:
    """Return whether a `vjp` gave the gradient of its only argument with no tuple around it."""
    if not isinstance(returned, tuple | list):
        return True
    if not isinstance(argument, tuple | list):
        return False
    _, returned_structure = trees.flatten(returned)
    _, argument_structure = trees.flatten(argument)
    return bool(returned_structure == argument_structure)
