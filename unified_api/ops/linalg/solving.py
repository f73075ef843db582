"""Linear systems, inverses and determinants. Leading axes are a stack of matrices."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from unified_api.core import Data, Op, Tensor, TensorSpec, dtypes
from unified_api.core.spec import broadcast_shape, broadcast_together
from unified_api.errors import ArgumentTypeError, LinAlgError, ShapeError
from unified_api.ops.creation import eye
from unified_api.ops.inference import demand, typed
from unified_api.ops.manipulation import broadcast_to, expand_dims, moveaxis, reshape, squeeze
from unified_api.ops.markers import require
from unified_api.ops.partial.deferred import deferrable
from unified_api.ops.products import adjoint, diagonal, matmul
from unified_api.ops.reductions import widened
from unified_api.ops.shapes import as_int
from unified_api.ops.tensor.conversion import cast, numbers, promote


class SlogdetResult(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


def matrices(x: TensorSpec, *, square: bool = False, prefix: str = "") -> TensorSpec:
    """The spec, if it is of a stack of matrices that LAPACK can take."""
    what = "a square matrix" if square else "a matrix"
    fits = len(x.dims) >= 2 and (not square or x.dims[-2] == x.dims[-1])
    demand(fits, f"{prefix}{what} or a stack of them is needed, got shape {x.shape}")
    return typed(x, among=dtypes.WIDE)


def squares(x: TensorSpec) -> TensorSpec:
    return matrices(x, square=True)


def _each(x: TensorSpec) -> TensorSpec:
    """One number for each matrix."""
    return x.with_shape(squares(x).dims[:-2])


def _right_side(a: TensorSpec, b: TensorSpec) -> TensorSpec:
    demand(typed(b, a).dims[:-1] == squares(a).dims[:-1], f"{a} cannot have the right side {b}")
    return b


def _infer_solve(a: TensorSpec, b: TensorSpec, strict: bool) -> tuple[TensorSpec, TensorSpec]:
    return _right_side(a, b), _each(a).with_dtype(dtypes.bool)


def _infer_slogdet(x: TensorSpec) -> tuple[TensorSpec, TensorSpec]:
    return _each(x), _each(x).with_dtype(dtypes.real_dtype(x.dtype))


def along_squares(x: TensorSpec, direction: TensorSpec) -> TensorSpec:
    demand(direction is x, f"{direction} is no direction for {x}")
    return squares(x)


# The inputs have equal leading axes. It gives the solutions, and which matrices are invertible.
# For the others, the solution is NaN. With `strict`, one that is singular to rounding is not.
solve_op = Op("solve", _infer_solve, attrs={"strict": bool}, multiple=True)
# It reads one triangle. With a zero on the diagonal, the solution is NaN.
solve_triangular_op = Op(
    "solve_triangular", lambda a, b, lower: _right_side(a, b), attrs={"lower": bool}
)
det_op = Op("det", _each)
slogdet_op = Op("slogdet", _infer_slogdet, multiple=True)
# The derivative of `det`, and the derivative of that along a direction. Neither needs an inverse.
cofactors_op = Op("cofactors", squares)
cofactors_derivative_op = Op("cofactors_derivative", along_squares)


def as_matrices(name: str, x: Any, *, square: bool = False) -> tuple[Tensor, dtypes.DType]:
    """`x` in a dtype that LAPACK has, and the dtype to give results in."""
    (tensor,) = promote(name, x, inexact=True)
    wide = widened(tensor)
    matrices(wide.spec, square=square, prefix=f"{name}: ")
    return wide, tensor.dtype


def as_right_sides(name: str, a: Tensor, b: Tensor) -> Tensor:
    """`b`, which is one vector or a stack of matrices, as matrices that fit those of `a`."""
    columns = widened(expand_dims(b, 1) if b.spec.rank == 1 else b)
    rows = a.shape[-2]
    dims = columns.spec.dims
    if dims[-2:-1] != (rows,) or not broadcast_together(a.shape[:-2], dims[:-2]):
        raise ShapeError(
            f"{name}: matrices of shape {a.shape} need a right side of shape ({rows},) or "
            f"(..., {rows}, k) with leading axes that broadcast, got {b.shape}"
        )
    return columns


def doubled(x: Tensor) -> Tensor:
    """`x` in double precision, in which all the kernels here work."""
    return cast(x, dtypes.promote_types(x.dtype, dtypes.float64))


def left_divide(a: Tensor, b: Tensor) -> Tensor:
    """`inv(a) @ b` without a check."""
    return solve_op.apply(a, b, strict=False)[0]


def identities(like: Tensor) -> Tensor:
    """An identity matrix for each of a stack of square ones."""
    return broadcast_to(eye(like.shape[-1], dtype=like.dtype), like.shape)


@deferrable
def solve(x1: Data, x2: Data, /, *, check: bool = True) -> Tensor:
    """The solution `x` of `x1 @ x = x2`. The rows or the columns may be of any scales.

    Args:
        x1: A square matrix, or a stack of them.
        x2: One vector, or a stack of matrices.
        check: Whether to raise `LinAlgError` if elimination meets a zero pivot, loses its digits,
            or shows a matrix to be within float64's rounding of a singular one. Otherwise a zero
            pivot gives NaN, and a tiny one gives the huge solution that inverse iteration needs.

    >>> ua.linalg.solve(np.array([[2.0, 0.0], [1.0, 1.0]]), np.array([2.0, 3.0]))
    Tensor([1., 2.], dtype=float64)
    """
    return _system("solve", x1, x2, partial(_solved, "solve", check))


@deferrable
def solve_triangular(a: Data, b: Data, lower: bool = False, *, check: bool = True) -> Tensor:
    """`solve(triu(a), b)` or, with `lower`, `solve(tril(a), b)`, by substitution.

    Args:
        a: A square matrix, or a stack of them. The other triangle is never read.
        b: One vector, or a stack of matrices.
        lower: Whether to read the lower triangle.
        check: Whether a zero on the diagonal raises `LinAlgError`. Otherwise it gives NaN.

    >>> ua.linalg.solve_triangular(np.array([[2.0, 9.0], [1.0, 1.0]]), np.array([2.0, 3.0]), True)
    Tensor([1., 2.], dtype=float64)
    """

    def substitute(a: Tensor, b: Tensor) -> Tensor:
        if check:
            _require_diagonal("solve_triangular", a)
        return solve_triangular_op(a, b, lower=bool(lower))

    return _system("solve_triangular", a, b, substitute)


@deferrable
def cho_solve(c_and_lower: tuple[Data, bool], b: Data, *, check: bool = True) -> Tensor:
    """`solve(a, b)`, given a Cholesky factor of `a`.

    Args:
        c_and_lower: The factor, and whether it is in the lower triangle.
        b: One vector, or a stack of matrices.
        check: Whether a zero on the diagonal raises `LinAlgError`. Otherwise it gives NaN.

    >>> ua.linalg.cho_solve((ua.linalg.cholesky(4 * np.eye(2)), True), np.array([2.0, 8.0]))
    Tensor([0.5, 2. ], dtype=float64)
    """
    is_pair = isinstance(c_and_lower, tuple | list) and len(c_and_lower) == 2
    if not is_pair or not isinstance(c_and_lower[1], int | np.bool):
        raise ArgumentTypeError("cho_solve: pass a pair (c, lower), such as (cholesky(a), True)")

    def substitute_twice(c: Tensor, b: Tensor) -> Tensor:
        if check:
            _require_diagonal("cho_solve", c)
        factor = doubled(c if c_and_lower[1] else adjoint(c))
        halfway = solve_triangular_op(factor, doubled(b), lower=True)
        return solve_triangular_op(adjoint(factor), halfway, lower=False)

    return _system("cho_solve", c_and_lower[0], b, substitute_twice)


@deferrable
def inv(x: Data, /, *, check: bool = True) -> Tensor:
    """The inverse.

    Args:
        x: A square matrix, or a stack of them.
        check: Whether a singular matrix raises `LinAlgError`, as in `solve`.
    """
    return _inverse("inv", check, x)


@deferrable
def matrix_power(x: Data, n: int, /, *, check: bool = True) -> Tensor:
    """The product of `n` copies of a square matrix or, if `n` is negative, of its inverse.

    Args:
        x: A square matrix, or a stack of them.
        n: The exponent.
        check: Whether inverting a singular matrix raises `LinAlgError`, as in `solve`.
    """
    (base,) = numbers("matrix_power", x)
    as_matrices("matrix_power", base, square=True)
    n = as_int("matrix_power", "the exponent", n)
    if n == 0:
        return identities(base)
    power = base = _inverse("matrix_power", check, base) if n < 0 else base
    for bit in f"{abs(n):b}"[1:]:
        power = matmul(power, power)
        power = matmul(power, base) if bit == "1" else power
    return power


@deferrable
def det(x: Data, /) -> Tensor:
    """The determinant. Its first and second derivatives are right at singular matrices too.

    >>> ua.grad(ua.linalg.det)(np.zeros((1, 1)))
    Tensor([[1.]], dtype=float64)
    """
    a, dtype = as_matrices("det", x, square=True)
    return cast(det_op(a), dtype)


@deferrable
def slogdet(x: Data, /) -> SlogdetResult:
    """The determinant's sign and the logarithm of its magnitude, which does not overflow.

    A singular matrix gives 0 and `-inf`, and a gradient of NaN.
    """
    a, dtype = as_matrices("slogdet", x, square=True)
    sign, logarithm = slogdet_op.apply(a)
    return SlogdetResult(cast(sign, dtype), cast(logarithm, dtypes.real_dtype(dtype)))


def _system(name: str, x1: Any, x2: Any, solver: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """The solution, from a solver that takes stacks of matrices with equal leading axes."""
    x1, x2 = promote(name, x1, x2, inexact=True)
    a, dtype = as_matrices(name, x1, square=True)
    b = as_right_sides(name, a, x2)
    if a.ndim == 2 and b.ndim > 2:
        # All the right sides are columns of one system, which is factored once.
        columns = moveaxis(b, -2, 0)
        flat = reshape(columns, (a.shape[0], b.size // (a.shape[0] or 1)))
        x = moveaxis(reshape(solver(a, flat), columns.shape), 0, -2)
    else:
        batch = broadcast_shape(a.shape[:-2], b.shape[:-2]) or ()
        x = solver(*(broadcast_to(m, batch + m.shape[-2:]) for m in (a, b)))
    return cast(squeeze(x, -1) if x2.ndim == 1 else x, dtype)


def _require_diagonal(name: str, a: Tensor) -> None:
    problem = "a matrix is singular, with 0 on its diagonal; pass check=False to get NaN"
    require(diagonal(a) != 0, LinAlgError, f"{name}: {problem}")


def _inverse(name: str, check: bool, x: Any) -> Tensor:
    a, dtype = as_matrices(name, x, square=True)
    return cast(_solved(name, check, a, identities(a)), dtype)


def _solved(name: str, check: bool, a: Tensor, b: Tensor) -> Tensor:
    if not check:
        return left_divide(a, b)
    x, invertible = solve_op.apply(a, b, strict=True)
    problem = "a matrix is singular, or elimination lost its digits"
    remedy = "use lstsq or pinv, regularize it, or pass check=False"
    require(invertible, LinAlgError, f"{name}: {problem}; {remedy}")
    return x
