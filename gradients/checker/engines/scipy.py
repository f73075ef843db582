"""The engine for a Jacobian or a Hessian in the forms that SciPy's solvers take.

An *engine* is the adapter through which the gradient checker runs and differentiates the user's
function f. This engine serves the `jac` and `hess` options. A Hessian is checked as the Jacobian of
`jac`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from unified_api.errors import ArgumentError
from unified_api.gradients.checker.engines.checked_call import CheckedCall
from unified_api.gradients.checker.engines.interface import (
    BrokenContract,
    FlatFunction,
    MissingRule,
    OutputsAndTangents,
    Pullback,
)
from unified_api.gradients.checker.engines.numpy import NumPyEngine
from unified_api.gradients.checker.engines.precision import Array


class MatrixEngine(NumPyEngine):
    """Takes derivatives from a function that returns the Jacobian of f in its first argument.

    Args:
        jacobian: Takes the arguments of f, and returns a dense or sparse matrix or a
            `LinearOperator`, with a row per entry of the result and a column per entry of the
            first argument.
        name: The option that it was given as, "jac" or "hess", for messages.
    """

    def __init__(self, jacobian: Callable[..., Any], name: str) -> None:
        self._jacobian = jacobian
        self.name = name

    def linearize(
        self, function: FlatFunction, arrays: Sequence[Array], checked: Sequence[int]
    ) -> tuple[list[Array], Pullback]:
        """Return f's outputs, and a pullback that multiplies by the transposed Jacobian."""
        x = arrays[0]
        outputs = self.evaluate(function, arrays)
        matrix = self._matrix_at(function, arrays, outputs[0])

        def pullback(cotangents: Sequence[Array]) -> list[Array | None]:
            try:
                gradient = np.conj(matrix.T @ cotangents[0].ravel().conj()).reshape(x.shape)
            except NotImplementedError:
                raise MissingRule("the LinearOperator has no rmatvec") from None
            return [gradient if x.dtype.kind == "c" else gradient.real]

        return outputs, pullback

    def push_forward(
        self, function: FlatFunction, arrays: Sequence[Array], tangents: dict[int, Array]
    ) -> OutputsAndTangents:
        """Return f's output, and the product of the Jacobian and the first argument's tangent."""
        (output,) = self.evaluate(function, arrays)
        product = self._matrix_at(function, arrays, output) @ tangents[0].ravel()
        return [output], [np.asarray(product, output.dtype).reshape(output.shape)]

    def _matrix_at(self, function: FlatFunction, arrays: Sequence[Array], output: Array) -> Any:
        """Return the user's Jacobian at these inputs, where f gives `output`. Check its shape."""
        assert isinstance(function, CheckedCall)
        x = arrays[0]
        args = function.arguments(self.copy_inputs(function, arrays))
        matrix = self._jacobian(*args, **function.keywords())
        shape = (output.size, x.size)
        is_sparse_or_operator = hasattr(matrix, "tocsr") or hasattr(matrix, "matvec")
        if not is_sparse_or_operator:
            matrix = np.array(matrix)
            # A dense Jacobian may keep the axes of the output and of x, as a gradient does.
            if _squeezed(matrix.shape) == _squeezed(output.shape + x.shape):
                matrix = matrix.reshape(shape)
        if matrix.shape != shape:
            raise BrokenContract(f"{self.name} gives shape {matrix.shape}, where {shape} is due")
        return matrix


def _squeezed(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]


def returning_an_array(f: Callable[..., Any], part: int | None = None) -> Callable[..., Array]:
    """Wrap f so that it returns one array of floats, since SciPy also accepts lists and integers.

    With `jac=True`, f returns a pair. `part` is then 0 for its value or 1 for its gradient.
    """

    def wrapper(*args: Any, **kwargs: Any) -> Array:
        result = f(*args, **kwargs)
        if part is not None:
            if not isinstance(result, tuple | list) or len(result) != 2:
                raise ArgumentError("with jac=True, f must return its value and its gradient")
            result = result[part]
        array = np.asarray(result)
        return array.astype(float) if array.dtype.kind in "iu" else array

    vars(wrapper)["__wrapped__"] = f  # so that reports use the names of f's parameters
    return wrapper
