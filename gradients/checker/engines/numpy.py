"""Plain NumPy code with a hand-written backward."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from unified_api.core import trees as structure
from unified_api.errors import ArgumentTypeError
from unified_api.gradients.checker.engines.checked_call import Call
from unified_api.gradients.checker.engines.memory_layouts import copy_like
from unified_api.gradients.checker.engines.precision import Array, unchanged
from unified_api.gradients.checker.engines.subject_under_test import (
    BrokenContract,
    Engine,
    Flat,
    NotDifferentiable,
    Pullback,
    WrongGradientCount,
)


class NumPyEngine(Engine):
    """Takes gradients from `vjp(g, *args, **kwargs)`. Every call gets its own copies."""

    has_layouts = True
    records = False

    def __init__(self, vjp: Callable[..., Any]) -> None:
        self._vjp = vjp

    def constant(self, leaf: Any) -> Any:
        return leaf.copy(order="K") if isinstance(leaf, np.ndarray) else leaf

    def evaluate(self, function: Flat, arrays: Sequence[Array]) -> list[Array]:
        assert isinstance(function, Call)
        # The results are copied too, since f may return the same buffer every time.
        return [np.array(output) for output in function(self.copies(function, arrays))]

    def linearize(
        self, function: Flat, arrays: Sequence[Array], checked: Sequence[int]
    ) -> tuple[list[Array], Pullback]:
        assert isinstance(function, Call)
        call = function
        results, tree = structure.flatten(call.run(self.copies(call, arrays)))
        results = [self.constant(result) for result in results]
        places = list(call.values)

        def pullback(cotangents: Sequence[Array]) -> list[Array | None]:
            given = dict(zip(call.output_places, cotangents))
            seed = tree.unflatten(
                given[place] if place in given else np.zeros_like(result)
                for place, result in enumerate(results)
            )
            inputs = self.copies(call, arrays)
            returned = self._vjp(seed, *call.arguments(inputs), **call.keywords())
            for place, before, after in zip(places, arrays, inputs):
                if not unchanged(before, np.asarray(after)):
                    raise BrokenContract("the backward overwrites this input", call.names[place])
            gradients = _per_leaf(call, returned, {call.argnums[places[n]] for n in checked})
            chosen = [gradients[places[number]] for number in checked]
            return [None if gradient is None else np.array(gradient) for gradient in chosen]

        return [np.asarray(results[place]) for place in call.output_places], pullback

    def backward(self, function: Flat, count: int, checked: Sequence[int]) -> Flat:
        raise NotDifferentiable("a `vjp` in plain NumPy has no backward of its own")

    def copies(self, call: Call, arrays: Sequence[Array]) -> list[Any]:
        """Copies of the inputs, in which what was given as a Python number is one again."""
        return [
            array.item()
            if type(call.leaves[place]) in (float, complex)
            else _of_its_class(
                copy_like(array, call.values[place], self.layout), call.leaves[place]
            )
            for place, array in zip(call.values, arrays)
        ]


def _of_its_class(array: Array, given: Any) -> Array:
    """f may count on the subclass that it was given, such as a matrix or a masked array."""
    if type(given) is np.ndarray or not isinstance(given, np.ndarray):
        return array
    twin = given.astype(array.dtype)  # which keeps its attributes
    np.asarray(twin)[...] = array
    return twin


def _per_leaf(call: Call, returned: Any, checked: set[int]) -> list[Any]:
    """What a `vjp` returned, with one entry for each leaf of the arguments."""
    count = len(call.args)
    if count == 1 and _is_bare(call.args[0], returned):
        returned = (returned,)
    if not isinstance(returned, tuple | list) or len(returned) != count:
        found = len(returned) if isinstance(returned, tuple | list) else 1
        raise WrongGradientCount(
            f"vjp must return one gradient per argument, {count} in all, but returned {found}. "
            "Return a tuple, with None for an argument that has no gradient."
        )
    gradients: list[Any] = []
    for number, (argument, gradient) in enumerate(zip(call.args, returned)):
        leaves, tree = structure.flatten(argument)
        if gradient is None or number not in checked:
            gradients += [None] * len(leaves)
            continue
        try:
            gradients += structure.leaves_like(tree, gradient, "the gradient")
        except ArgumentTypeError as error:
            raise BrokenContract(str(error), call.argument_names[number]) from None
    return gradients


def _is_bare(argument: Any, returned: Any) -> bool:
    """Whether the gradient of a sole argument came without a tuple around it."""
    if not isinstance(returned, tuple | list):
        return True
    nested = isinstance(argument, tuple | list)
    return nested and structure.flatten(returned)[1] == structure.flatten(argument)[1]
