"""Least squares, the pseudo-inverse and the rank, all from the singular value decomposition.

Each takes the singular values below a cutoff as 0. The cutoff is relative to the largest singular
value, so a column with large numbers, such as timestamps, would push the other columns of a fit
below it. Under the default cutoff, `lstsq` and `pinv` therefore scale such columns first.
"""

import math
from typing import NamedTuple

import numpy as np

from unified_api.core import Data, Op, Tensor, TensorSpec, dtypes
from unified_api.core.spec import broadcast_shape, broadcast_together
from unified_api.core.tensor import Placeholder
from unified_api.errors import DTypeError, ShapeError
from unified_api.ops import reductions
from unified_api.ops.creation import eye
from unified_api.ops.elementwise import abs, conj, floor, log2, minimum, real, sqrt, where
from unified_api.ops.inference import demand, typed
from unified_api.ops.linalg.arguments import as_matrices, as_right_sides, check_matrices, to_double
from unified_api.ops.linalg.factorizations import pinv_op, qr_op, svd_op, svdvals_op
from unified_api.ops.linalg.solving import solve_triangular_op
from unified_api.ops.manipulation import broadcast_to, concat, squeeze
from unified_api.ops.markers import stop_gradient_op
from unified_api.ops.partial.deferred import deferrable
from unified_api.ops.products import adjoint
from unified_api.ops.tensor.conversion import cast, promote

_EPSILON = float(np.finfo(np.float64).eps)


class LstsqResult(NamedTuple):
    """The result of `lstsq`."""

    solution: Tensor
    residuals: Tensor
    rank: Tensor
    singular_values: Tensor


def _infer_lstsq(a: TensorSpec, b: TensorSpec, left: TensorSpec, right: TensorSpec) -> TensorSpec:
    *batch, m, n = typed(check_matrices(a), check_matrices(b), left, right).dims
    shapes = (*batch, n, min(m, n)), (*batch, min(m, n), m)
    demand((left.dims, right.dims) == shapes, f"{left} and {right} are not the factors of {a}")
    demand(b.dims[-2] == m, f"{a} cannot have the right side {b}")
    return b.with_shape((*(broadcast_shape(tuple(batch), b.dims[:-2]) or ()), n, b.dims[-1]))


# `pinv(a) @ b`, given `a`, `b` and two factors with `left @ right == pinv(a)`. Applying the factors
# in turn leaves a much smaller residual than applying their product. `a` is an input only so that
# it gets a gradient. The leading axes of `b` broadcast against those of the other inputs.
lstsq_op = Op("lstsq", _infer_lstsq, definition=lambda a, b, left, right: left @ (right @ b))


@deferrable
def lstsq(a: Data, b: Data, *, rtol: Data | None = None) -> LstsqResult:
    """Return the shortest `x` that minimizes `norm(a @ x - b)`.

    Derivatives are taken at constant rank.

    Args:
        a: A matrix, or a stack of matrices.
        b: One vector, or a stack of matrices whose columns are the right sides.
        rtol: Singular values up to `rtol` times the largest are taken as 0, as by NumPy's `rcond`.
            The default is that of `matrix_rank`. But unless `a` has more columns than rows, the
            default is applied after scaling the columns to a common size, so a fit to raw years or
            timestamps keeps all its terms. A column that may hold only rounding errors is not
            scaled up, and so still counts as zeros. That is a column below the cutoff of the
            unscaled matrix, with no entry above the square root of the tolerance.

    Returns:
        A named tuple of the `solution`, the squared `residuals` of each right side, the `rank` that
        was used, and the `singular_values` of `a`. Unlike in NumPy, `residuals` is never empty.

    Raises:
        ShapeError: If `b` does not have as many rows as `a`, or the leading axes of `a`, `b` and
            `rtol` do not broadcast.

    Example:
        >>> ua.linalg.lstsq(np.ones((3, 1)), np.array([1.0, 2.0, 6.0])).solution
        Tensor([3.], dtype=float64)
    """
    a, b = promote("lstsq", a, b, inexact=True)
    matrix, dtype = as_matrices("lstsq", a)
    tolerance = to_double(_tolerance("lstsq", matrix, rtol))
    matrix, columns = to_double(matrix), to_double(as_right_sides("lstsq", matrix, b))
    m, n = matrix.shape[-2:]
    scales = _column_scales(matrix, tolerance) if rtol is None and m >= n > 1 else None
    if scales is not None:
        inverse = _scaled_inverse(matrix, scales, tolerance)
        x = lstsq_op(inverse.matrix, columns, inverse.left, inverse.right) / inverse.scales.mT
        rank, s = inverse.rank, svdvals_op(matrix)
    else:
        u, s, vh = svd_op.apply(matrix, full=False)
        counted = s > tolerance * s[..., :1]
        kept = matrix if rtol is None else _truncated(matrix, tolerance)
        x = lstsq_op(kept, columns, *_inverse_factors(u, s, vh, counted))
        rank = counted.sum(-1)
    real_dtype = dtypes.real_dtype(dtype)
    # With as many independent columns as rows the fit is exact, and any misfit is only rounding.
    misfit = where(rank[..., None, None] < m, matrix @ x - columns, 0)
    residuals = cast(real(conj(misfit) * misfit).sum(-2), real_dtype)
    if b.ndim == 1:
        x, residuals = squeeze(x, -1), squeeze(residuals, -1)
    return LstsqResult(cast(x, dtype), residuals, rank, cast(s, real_dtype))


@deferrable
def pinv(x: Data, /, *, rtol: Data | None = None) -> Tensor:
    """Return the Moore-Penrose pseudo-inverse. Derivatives are taken at constant rank.

    Args:
        x: A matrix, or a stack of matrices.
        rtol: Singular values up to `rtol` times the largest are taken as 0. The default is that of
            `matrix_rank`. If `x` has more rows than columns, the default is applied after scaling
            the columns, as in `lstsq`.

    Raises:
        ShapeError: If `rtol` does not broadcast against the leading axes of `x`.
    """
    a, dtype = as_matrices("pinv", x)
    tolerance = _tolerance("pinv", a, rtol)
    if rtol is not None:
        result = pinv_op(_truncated(a, tolerance), tolerance)
        return cast(where(tolerance[..., None] < 1, result, 0), dtype)
    m, n = a.shape[-2:]
    # A square matrix is often a projection, whose small columns scaling would fill with noise.
    scales = _column_scales(to_double(a), to_double(tolerance)) if m > n > 1 else None
    if scales is None:
        return cast(pinv_op(a, tolerance), dtype)
    inverse = _scaled_inverse(to_double(a), scales, to_double(tolerance))
    # Inverting the transpose needs only the smaller of the two identity matrices.
    identity = eye(n, dtype=inverse.matrix.dtype)
    transposed = lstsq_op(inverse.matrix.mT, identity, inverse.right.mT, inverse.left.mT)
    return cast((transposed / inverse.scales).mT, dtype)


@deferrable
def matrix_rank(x: Data, /, *, rtol: Data | None = None) -> Tensor:
    """Return how many singular values exceed `rtol` times the largest.

    Args:
        x: A matrix, or a stack of matrices.
        rtol: The tolerance, which broadcasts against the leading axes of `x`. The default is what
            rounding can do to a singular value: `max(rows, columns) * eps` in double precision. In
            single precision only the entries are rounded, so the default is
            `min(k, 2 * sqrt(k)) * eps`, where `k = min(rows, columns)`.

    Raises:
        ShapeError: If `rtol` does not broadcast against the leading axes of `x`.
    """
    a, _ = as_matrices("matrix_rank", x)
    s = svdvals_op(a)
    return reductions.sum(s > _tolerance("matrix_rank", a, rtol) * s[..., :1], -1)


def _tolerance(name: str, a: Tensor, rtol: Data | None) -> Tensor:
    """Return `rtol` or its default, in a shape that broadcasts against the singular values."""
    dtype = dtypes.real_dtype(a.dtype)
    (tolerance,) = promote(name, _default_tolerance(a) if rtol is None else rtol, dtype)
    if tolerance.dtype in dtypes.COMPLEX:
        raise DTypeError(f"{name}: rtol must be real, got {tolerance.dtype}")
    if not broadcast_together(a.shape[:-2], tolerance.spec.dims):
        raise ShapeError(
            f"{name}: rtol must broadcast against the leading axes of {a.shape}, "
            f"got shape {tolerance.shape}"
        )
    return cast(tolerance, dtype)[..., None]


def _default_tolerance(a: Tensor) -> float:
    """Return how far rounding can move a singular value of `a`, relative to the largest.

    The kernels work in double precision, and their error grows with the longer side. The error in
    the entries does not: its norm is at most `eps / 2` times the Frobenius norm of `a`.
    """
    short, long = sorted(a.shape[-2:])
    error_of_entries = min(short, 2 * math.sqrt(short)) * float(np.finfo(a.dtype).eps)
    return max(error_of_entries, long * _EPSILON)


def _inverse_factors(u: Tensor, s: Tensor, vh: Tensor, counted: Tensor) -> tuple[Tensor, Tensor]:
    """Return `left` and `right`, whose product is the pseudo-inverse of the SVD `u, s, vh`.

    `counted` is true for the singular values above the cutoff. The others are taken as 0.
    """
    left = adjoint(vh) * where(counted, 1 / s, 0)[..., None, :]
    return left, adjoint(u) * cast(counted, u.dtype)[..., None]


def _truncated(a: Tensor, tolerance: Tensor) -> Tensor:
    """Return `a` without the singular values that are below the cutoff but above rounding error.

    The gradient rules of `pinv` and `lstsq` assume that every singular value below the cutoff is
    only rounding error, which need not hold for a user's `tolerance`.
    """
    batch = broadcast_shape(a.shape[:-2], tolerance.shape[:-1]) or ()
    a = broadcast_to(a, batch + a.shape[-2:])
    u, s, vh = svd_op.apply(a, full=False)
    dropped = (s <= tolerance * s[..., :1]) & (s > _tolerance("pinv", a, None) * s[..., :1])
    # With a tolerance of 1 or more the pseudo-inverse is a constant 0, so nothing need be removed.
    columns = (dropped & (tolerance < 1))[..., None, :]
    kept = a - where(columns, u * s[..., None, :], 0) @ where(columns.mT, vh, 0)
    # The remainder is 0, but its derivatives are not, and a second derivative needs them.
    inverse = pinv_op(kept, tolerance)
    remainder = kept - kept @ (inverse @ kept)
    remainder = remainder - kept @ (inverse @ remainder)
    return kept - (remainder - stop_gradient_op(remainder))


class _ScaledInverse(NamedTuple):
    """The pseudo-inverse of a matrix `a`, which is `left @ right / scales.mT`."""

    matrix: Tensor  # `a / scales`, through which gradients reach `a`
    left: Tensor
    right: Tensor
    scales: Tensor  # a row, with an entry for each column of `a`
    rank: Tensor


def _scaled_inverse(a: Tensor, scales: Tensor, tolerance: Tensor) -> _ScaledInverse:
    """Return the pseudo-inverse at the rank that `a` has once its columns are divided by `scales`.

    `a` has at least as many rows as columns.
    """
    u, s, vh = svd_op.apply(a / scales, full=False)
    counted = s > tolerance * s[..., :1]
    left, right = _inverse_factors(u, s, vh, counted)
    # With dependent columns, the solution that is shortest in the scaled variables is not shortest
    # in the user's variables. So `left` is unscaled, and loses its part in the null space of `a`.
    null_vectors = stop_gradient_op(_null_vectors(s, vh, counted, tolerance) / scales.mT)
    shortest = _without_span(null_vectors, left / scales.mT)
    independent = reductions.all(counted, -1)[..., None, None]
    scales = where(independent, scales, 1)
    left = where(independent, left, shortest)
    return _ScaledInverse(a / scales, left, right, scales, rank=counted.sum(-1))


def _column_scales(a: Tensor, tolerance: Tensor) -> Tensor | None:
    """Return a row of powers of 2 near the sizes of the columns, or ones if the sizes are alike.

    A column's size is its largest magnitude. If `a` is not traced, and no matrix in it needs
    scaling, return `None`.
    """
    tolerance = tolerance[..., None]
    sizes = reductions.max(abs(stop_gradient_op(a)), -2, keepdims=True)
    largest = reductions.max(sizes, -1, keepdims=True)
    # A column such as a constant less its mean, or `sin(pi * k)`, holds only rounding, and must not
    # be scaled up. It is below the cutoff of the unscaled matrix, whose norm is at most
    # `norm_bound`. Unlike a column of ones beside timestamps, it is also tiny in absolute terms.
    norm_bound = largest * math.sqrt(a.shape[-2] * a.shape[-1])
    may_be_rounding = sizes <= minimum(tolerance * norm_bound, sqrt(tolerance))
    sizes = where(may_be_rounding, largest, sizes)
    # Leaving sizes within this ratio unscaled costs at most a quarter of the cutoff's digits.
    alike = reductions.min(sizes, -1, keepdims=True) >= largest * tolerance**0.25
    all_alike = reductions.all(alike)
    if not isinstance(all_alike._data, Placeholder) and all_alike:
        return None
    return where(alike, 1, 2.0 ** floor(log2(sizes)))


def _null_vectors(s: Tensor, vh: Tensor, counted: Tensor, tolerance: Tensor) -> Tensor:
    """Return the right singular vectors as columns, with zeros in place of the `counted` ones.

    Row `i` belongs to column `i` of the matrix. If that column is in no linear dependence, the row
    is made exactly 0, since undoing the scaling could make its rounding errors the largest entries.
    """
    vectors = where(counted[..., None, :], 0, adjoint(vh))
    smallest_counted = reductions.min(where(counted, s, math.inf), -1, keepdims=True)
    noise = minimum(tolerance * s[..., :1] / smallest_counted, sqrt(tolerance))
    takes_part = reductions.max(abs(vectors), -1) > noise
    return where(takes_part[..., None], vectors, 0)


def _without_span(vectors: Tensor, x: Tensor) -> Tensor:
    """Return `x` less its projection on the columns of the square matrix `vectors`.

    Some of those columns may be 0. Only multiples of the columns are subtracted, so rounding cannot
    move `x` in any other direction.
    """
    n = vectors.shape[-1]
    sizes = reductions.max(abs(vectors), -2, keepdims=True)
    vectors = vectors / where(sizes > 0, sizes, 1)
    # A tiny multiple of the identity below the columns keeps them independent.
    ridge = broadcast_to(eye(n, dtype=vectors.dtype) * (n * _EPSILON), vectors.shape)
    q, r = qr_op.apply(concat([vectors, ridge], -2), full=False)
    return x - vectors @ solve_triangular_op(r, adjoint(q[..., :n, :]) @ x, lower=False)
