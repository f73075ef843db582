"""A `jac` or a `hess`, in the forms that SciPy's solvers take."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from unified_api.errors import ArgumentError
from unified_api.gradients.checker.engines.checked_call import Call
from unified_api.gradients.checker.engines.numpy import NumPyEngine
from unified_api.gradients.checker.engines.precision import Array
from unified_api.gradients.checker.engines.subject_under_test import (
    BrokenContract,
    Flat,
    MissingRule,
    Pullback,
    Pushed,
)


class MatrixEngine(NumPyEngine):
    """Takes slopes from a matrix, which is dense, sparse or a `LinearOperator`.

    It has a row for each number of the result, and a column for each of the first argument.
    """

    def __init__(self, matrix: Callable[..., Any], name: str) -> None:
        self._matrix, self.name = matrix, name

    def matrix(self, function: Flat, arrays: Sequence[Array], output: Array) -> Any:
        assert isinstance(function, Call)
        x = arrays[0]
        args = function.arguments(self.copies(function, arrays))
        found = self._matrix(*args, **function.keywords())
        shape = output.size, x.size
        if not hasattr(found, "tocsr") and not hasattr(found, "matvec"):
            found = np.array(found)
            if [n for n in found.shape if n != 1] == [n for n in output.shape + x.shape if n != 1]:
                found = found.reshape(shape)
        if found.shape != shape:
            raise BrokenContract(f"{self.name} gives shape {found.shape}, where {shape} is due")
        return found

    def linearize(
        self, function: Flat, arrays: Sequence[Array], checked: Sequence[int]
    ) -> tuple[list[Array], Pullback]:
        x = arrays[0]
        outputs = self.evaluate(function, arrays)
        matrix = self.matrix(function, arrays, outputs[0])

        def pullback(cotangents: Sequence[Array]) -> list[Array | None]:
            try:
                gradient = np.conj(matrix.T @ cotangents[0].ravel().conj()).reshape(x.shape)
            except NotImplementedError:
                raise MissingRule("the LinearOperator has no rmatvec") from None
            return [gradient if x.dtype.kind == "c" else gradient.real]

        return outputs, pullback

    def push_forward(
        self, function: Flat, arrays: Sequence[Array], tangents: dict[int, Array]
    ) -> Pushed:
        (output,) = self.evaluate(function, arrays)
        product = self.matrix(function, arrays, output) @ tangents[0].ravel()
        return [output], [np.asarray(product, output.dtype).reshape(output.shape)]


def giving_an_array(f: Callable[..., Any], part: int | None = None) -> Callable[..., Array]:
    """SciPy lets a function give a list, and under `jac=True` a value and a gradient together."""

    def wrapper(*args: Any, **kwargs: Any) -> Array:
        result = f(*args, **kwargs)
        if part is not None and not (isinstance(result, tuple | list) and len(result) == 2):
            raise ArgumentError("with jac=True, f must return its value and its gradient")
        array = np.asarray(result if part is None else result[part])
        return array.astype(float) if array.dtype.kind in "iu" else array

    vars(wrapper)["__wrapped__"] = f  # for the names of its parameters
    return wrapper
