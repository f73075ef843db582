"""Linear systems, inverses and determinants. Leading axes are a stack of matrices.

The ops here never raise on values: a singular matrix gives NaN. Unless the user passes
`check=False`, the public functions add a check that raises `LinAlgError` instead.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from unified_api.core import Data, Op, Tensor, TensorSpec, dtypes
from unified_api.core.spec import broadcast_shape
from unified_api.errors import ArgumentTypeError, LinAlgError
from unified_api.ops.creation import eye
from unified_api.ops.inference import demand, typed
from unified_api.ops.linalg.arguments import (
    as_matrices,
    as_right_sides,
    check_direction,
    check_square,
    to_double,
)
from unified_api.ops.manipulation import broadcast_to, moveaxis, reshape, squeeze
from unified_api.ops.markers import require
from unified_api.ops.partial.deferred import deferrable
from unified_api.ops.products import adjoint, diagonal, matmul
from unified_api.ops.shapes import as_int
from unified_api.ops.tensor.conversion import cast, numbers, promote


class SlogdetResult(NamedTuple):
    """The result of `slogdet`."""

    sign: Tensor
    logabsdet: Tensor


def _one_per_matrix(x: TensorSpec) -> TensorSpec:
    """Return the spec of one number for each square matrix in the stack `x`."""
    return x.with_shape(check_square(x).dims[:-2])


def _check_right_side(a: TensorSpec, b: TensorSpec) -> TensorSpec:
    """Check that `b` has the dtype, leading axes and rows of the square `a`, and return `b`."""
    fits = typed(b, a).dims[:-1] == check_square(a).dims[:-1]
    demand(fits, f"{a} cannot have the right side {b}")
    return b


def _infer_solve(a: TensorSpec, b: TensorSpec, strict: bool) -> tuple[TensorSpec, TensorSpec]:
    return _check_right_side(a, b), _one_per_matrix(a).with_dtype(dtypes.bool)


def _infer_slogdet(x: TensorSpec) -> tuple[TensorSpec, TensorSpec]:
    sign = _one_per_matrix(x)
    return sign, sign.with_dtype(dtypes.real_dtype(x.dtype))


# Gives the solutions of `a @ x = b`, and a flag for each matrix that says whether it is invertible.
# Where the flag is false the solution is NaN. Without `strict`, only a pivot of exactly 0 makes it
# false. With `strict`, so does a matrix that is singular to within rounding.
solve_op = Op("solve", _infer_solve, attrs={"strict": bool}, multiple=True)
# Reads only one triangle of `a`. With a zero on the diagonal, the solution is NaN.
solve_triangular_op = Op(
    "solve_triangular", lambda a, b, lower: _check_right_side(a, b), attrs={"lower": bool}
)
det_op = Op("det", _one_per_matrix)
slogdet_op = Op("slogdet", _infer_slogdet, multiple=True)
# The matrix of cofactors, which is the derivative of `det`, and its own derivative along a
# direction. They are ops so that they can be right at a singular matrix, which has no inverse.
cofactors_op = Op("cofactors", check_square)
cofactors_derivative_op = Op("cofactors_derivative", check_direction)


def left_divide(a: Tensor, b: Tensor) -> Tensor:
    """Return `inv(a) @ b` for stacks with equal leading axes. A zero pivot gives NaN."""
    solution, _ = solve_op.apply(a, b, strict=False)
    return solution


def identity_like(x: Tensor) -> Tensor:
    """Return an identity matrix for each square matrix in the stack `x`."""
    return broadcast_to(eye(x.shape[-1], dtype=x.dtype), x.shape)


@deferrable
def solve(x1: Data, x2: Data, /, *, check: bool = True) -> Tensor:
    """Return the solution `x` of `x1 @ x = x2`.

    The rows and the columns of `x1` may have very different scales. Unlike NumPy, this raises for a
    matrix that is singular to within rounding, and not only at a pivot of exactly 0.

    Args:
        x1: A square matrix, or a stack of square matrices.
        x2: One vector, or a stack of matrices whose columns are the right sides.
        check: Whether to raise for a singular matrix. Otherwise a zero pivot gives NaN, and a tiny
            pivot gives the huge solution that inverse iteration needs.

    Raises:
        LinAlgError: With `check`, if a matrix is within float64's rounding of a singular matrix, or
            if elimination loses its digits.
        ShapeError: If `x1` is not square, or `x2` does not fit it.

    Example:
        >>> ua.linalg.solve(np.array([[2.0, 0.0], [1.0, 1.0]]), np.array([2.0, 3.0]))
        Tensor([1., 2.], dtype=float64)
    """
    return _solve_with("solve", x1, x2, partial(_solve_general, "solve", check))


@deferrable
def solve_triangular(a: Data, b: Data, lower: bool = False, *, check: bool = True) -> Tensor:
    """Return `solve(triu(a), b)` or, with `lower`, `solve(tril(a), b)`, by substitution.

    Args:
        a: A square matrix, or a stack of square matrices. The other triangle is never read.
        b: One vector, or a stack of matrices whose columns are the right sides.
        lower: Whether to read the lower triangle.
        check: Whether to raise for a zero on the diagonal. Otherwise it gives NaN.

    Raises:
        LinAlgError: With `check`, if a diagonal holds a zero.
        ShapeError: If `a` is not square, or `b` does not fit it.

    Example:
        >>> a = np.array([[2.0, 9.0], [1.0, 1.0]])
        >>> ua.linalg.solve_triangular(a, np.array([2.0, 3.0]), lower=True)
        Tensor([1., 2.], dtype=float64)
    """

    def substitute(a: Tensor, b: Tensor) -> Tensor:
        if check:
            _require_nonzero_diagonal("solve_triangular", a)
        return solve_triangular_op(a, b, lower=bool(lower))

    return _solve_with("solve_triangular", a, b, substitute)


@deferrable
def cho_solve(c_and_lower: tuple[Data, bool], b: Data, *, check: bool = True) -> Tensor:
    """Return `solve(a, b)`, given a Cholesky factor of `a`.

    Args:
        c_and_lower: A pair of the factor, and whether the factor is in the lower triangle.
        b: One vector, or a stack of matrices whose columns are the right sides.
        check: Whether to raise for a zero on the factor's diagonal. Otherwise it gives NaN.

    Raises:
        ArgumentTypeError: If `c_and_lower` is not such a pair.
        LinAlgError: With `check`, if a diagonal holds a zero.
        ShapeError: If the factor is not square, or `b` does not fit it.

    Example:
        >>> ua.linalg.cho_solve((ua.linalg.cholesky(4 * np.eye(2)), True), np.array([2.0, 8.0]))
        Tensor([0.5, 2. ], dtype=float64)
    """
    is_pair = isinstance(c_and_lower, tuple | list) and len(c_and_lower) == 2
    if not is_pair or not isinstance(c_and_lower[1], int | np.bool):
        raise ArgumentTypeError("cho_solve: pass a pair (c, lower), such as (cholesky(a), True)")
    given, lower = c_and_lower

    def substitute_twice(c: Tensor, b: Tensor) -> Tensor:
        if check:
            _require_nonzero_diagonal("cho_solve", c)
        factor = to_double(c if lower else adjoint(c))
        halfway = solve_triangular_op(factor, to_double(b), lower=True)
        return solve_triangular_op(adjoint(factor), halfway, lower=False)

    return _solve_with("cho_solve", given, b, substitute_twice)


@deferrable
def inv(x: Data, /, *, check: bool = True) -> Tensor:
    """Return the inverse. To apply an inverse, `solve` is faster and more accurate.

    Args:
        x: A square matrix, or a stack of square matrices.
        check: Whether to raise for a singular matrix, as in `solve`.

    Raises:
        LinAlgError: With `check`, if a matrix is singular to within rounding.
        ShapeError: If `x` is not square.
    """
    return _inverse("inv", check, x)


@deferrable
def matrix_power(x: Data, n: int, /, *, check: bool = True) -> Tensor:
    """Return the product of `n` copies of a matrix or, if `n` is negative, of its inverse.

    Args:
        x: A square matrix, or a stack of square matrices.
        n: The exponent, an integer. With 0 the result is the identity.
        check: Whether to raise if a singular matrix has to be inverted, as in `solve`.

    Raises:
        LinAlgError: With `check`, if `n` is negative and a matrix is singular to within rounding.
        ShapeError: If `x` is not square.
    """
    (base,) = numbers("matrix_power", x)
    as_matrices("matrix_power", base, square=True)
    n = as_int("matrix_power", "the exponent", n)
    if n == 0:
        return identity_like(base)
    if n < 0:
        base = _inverse("matrix_power", check, base)
    # Square for each binary digit of the exponent after the leading 1, and multiply for each 1.
    power = base
    for digit in f"{abs(n):b}"[1:]:
        power = matmul(power, power)
        if digit == "1":
            power = matmul(power, base)
    return power


@deferrable
def det(x: Data, /) -> Tensor:
    """Return the determinant. Its first and second derivatives are right at singular matrices too.

    Args:
        x: A square matrix, or a stack of square matrices.

    Raises:
        ShapeError: If `x` is not square.

    Example:
        >>> ua.grad(ua.linalg.det)(np.zeros((1, 1)))
        Tensor([[1.]], dtype=float64)
    """
    a, dtype = as_matrices("det", x, square=True)
    return cast(det_op(a), dtype)


@deferrable
def slogdet(x: Data, /) -> SlogdetResult:
    """Return the determinant's sign and the logarithm of its magnitude, which does not overflow.

    Args:
        x: A square matrix, or a stack of square matrices.

    Returns:
        A named tuple of `sign` and `logabsdet`. For a complex matrix the sign has magnitude 1. A
        zero pivot gives 0 and `-inf`, and a gradient of NaN.

    Raises:
        ShapeError: If `x` is not square.
    """
    a, dtype = as_matrices("slogdet", x, square=True)
    sign, logarithm = slogdet_op.apply(a)
    return SlogdetResult(cast(sign, dtype), cast(logarithm, dtypes.real_dtype(dtype)))


def _solve_with(name: str, x1: Any, x2: Any, solver: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Return the solution of `x1 @ x = x2` for a user's arguments, which may broadcast.

    `solver(a, b)` is given stacks of matrices with equal leading axes.
    """
    x1, x2 = promote(name, x1, x2, inexact=True)
    a, dtype = as_matrices(name, x1, square=True)
    b = as_right_sides(name, a, x2)
    if a.ndim == 2 and b.ndim > 2:
        # All the right sides are columns of one system, which is factored once.
        columns = moveaxis(b, -2, 0)
        rows = a.shape[0]
        flat = reshape(columns, (rows, b.size // max(rows, 1)))
        x = moveaxis(reshape(solver(a, flat), columns.shape), 0, -2)
    else:
        batch = broadcast_shape(a.shape[:-2], b.shape[:-2]) or ()
        x = solver(*(broadcast_to(m, batch + m.shape[-2:]) for m in (a, b)))
    return cast(squeeze(x, -1) if x2.ndim == 1 else x, dtype)


def _require_nonzero_diagonal(name: str, a: Tensor) -> None:
    """Add a check that no matrix has a zero on its diagonal."""
    problem = "a matrix is singular, with 0 on its diagonal; pass check=False to get NaN"
    require(diagonal(a) != 0, LinAlgError, f"{name}: {problem}")


def _inverse(name: str, check: bool, x: Any) -> Tensor:
    a, dtype = as_matrices(name, x, square=True)
    return cast(_solve_general(name, check, a, identity_like(a)), dtype)


def _solve_general(name: str, check: bool, a: Tensor, b: Tensor) -> Tensor:
    """Return `inv(a) @ b`. With `check`, add a check that every matrix is invertible."""
    if not check:
        return left_divide(a, b)
    x, invertible = solve_op.apply(a, b, strict=True)
    problem = "a matrix is singular, or elimination lost its digits"
    remedy = "use lstsq or pinv, regularize it, or pass check=False"
    require(invertible, LinAlgError, f"{name}: {problem}; {remedy}")
    return x
