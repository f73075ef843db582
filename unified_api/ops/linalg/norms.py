"""The norms of vectors and matrices.

The elements are scaled before they are raised to a power, so a norm does not overflow or underflow
on the way to a finite result. The gradient of every norm at 0 is 0.
"""

import math
import numbers

import numpy as np

from unified_api.core import Axes, Data, Tensor, dtypes
from unified_api.errors import ArgumentError
from unified_api.ops import elementwise, reductions
from unified_api.ops.creation import zeros
from unified_api.ops.elementwise import abs, equal, imag, minimum, norm_term_op, real, sqrt, where
from unified_api.ops.linalg.arguments import as_matrices
from unified_api.ops.linalg.factorizations import svdvals_op
from unified_api.ops.manipulation import reshape, squeeze
from unified_api.ops.markers import stop_gradient_op
from unified_api.ops.partial.deferred import deferrable
from unified_api.ops.reductions import widened
from unified_api.ops.shapes import as_axes
from unified_api.ops.tensor.conversion import cast, promote


@deferrable
def vector_norm(x: Data, /, *, axis: Axes = None, keepdims: bool = False, ord: float = 2) -> Tensor:
    """Return `sum(abs(x) ** ord) ** (1 / ord)`, without overflow on the way.

    Args:
        x: The values.
        axis: The axis or axes whose elements form one vector. By default all of them do.
        keepdims: Whether to keep those axes, with a size of 1.
        ord: The order. `inf` gives the largest magnitude, `-inf` the smallest, and 0 the number of
            nonzero elements.

    Raises:
        ArgumentError: If `ord` is not a number.

    Example:
        >>> ua.linalg.vector_norm(np.array([3e200, 4e200])) / 1e200
        Tensor(5., dtype=float64)
    """
    (tensor,) = promote("vector_norm", x, inexact=True)
    if not isinstance(ord, numbers.Real) or math.isnan(ord):
        raise ArgumentError(f"vector_norm: ord must be a number, got {ord!r}")
    axes = as_axes("vector_norm", axis, tensor.spec.rank)
    norm = _norm(widened(tensor), axes, float(ord))
    return cast(norm if keepdims else squeeze(norm, axes), dtypes.real_dtype(tensor.dtype))


@deferrable
def matrix_norm(x: Data, /, *, keepdims: bool = False, ord: float | str = "fro") -> Tensor:
    """Return a norm of each matrix.

    Args:
        x: A matrix, or a stack of matrices.
        keepdims: Whether to keep the last two axes, with a size of 1.
        ord: "fro" for the root of the sum of squares, or "nuc" for the sum of the singular values.
            2 gives the largest singular value, 1 the largest sum of a column's magnitudes, and
            `inf` the largest sum of a row's. -2, -1 and `-inf` give the smallest instead.

    Raises:
        ArgumentError: If `ord` is none of these.
    """
    a, dtype = as_matrices("matrix_norm", x)
    *batch, _, _ = a.spec.dims
    rows, columns = len(batch), len(batch) + 1
    if ord == "fro":
        norm = _norm(a, (rows, columns), 2)
    elif ord == "nuc":
        norm = _norm(svdvals_op(a), (rows,), 1)
    elif ord in (2, -2):
        norm = _norm(svdvals_op(a), (rows,), math.copysign(math.inf, ord))
    elif ord in (1, -1, math.inf, -math.inf):
        summed, compared = (rows, columns) if ord in (1, -1) else (columns, rows)
        norm = _norm(_norm(a, (summed,), 1), (compared,), math.copysign(math.inf, ord))
    else:
        raise ArgumentError(
            f'matrix_norm: ord must be "fro", "nuc", 1, -1, 2, -2, inf or -inf, got {ord!r}'
        )
    return cast(reshape(norm, (*batch, 1, 1) if keepdims else batch), dtypes.real_dtype(dtype))


def _norm(x: Tensor, axes: tuple[int, ...], power: float) -> Tensor:
    """Return the vector norm of order `power` over `axes`, which are kept with a size of 1."""
    dims, dtype = x.spec.dims, dtypes.real_dtype(x.dtype)
    if any(dims[i] == 0 for i in axes):
        empty = zeros([1 if i in axes else n for i, n in enumerate(dims)], dtype)
        return empty + math.inf if power < 0 else empty
    if power in (0, 1) or all(dims[i] == 1 for i in axes):
        terms = cast(elementwise.not_equal(x, 0), dtype) if power == 0 else abs(x)
        return reductions.sum(terms, axes, keepdims=True)
    extremum = reductions.max if power > 0 else reductions.min
    if math.isinf(power):
        return extremum(abs(x), axes, keepdims=True)
    peak = extremum(abs(stop_gradient_op(x)), axes, keepdims=True)
    return _euclidean_norm(x, axes, peak) if power == 2 else _power_norm(x, axes, peak, power)


def _euclidean_norm(x: Tensor, axes: tuple[int, ...], peak: Tensor) -> Tensor:
    """Return the 2-norm, given the largest magnitude `peak` of each vector."""
    dtype = peak.dtype
    is_zero = equal(peak, 0)
    # The elements are scaled by `limit**-2`, 1 or `limit**2`, which are powers of 2 and so round
    # nothing. The exponent of `limit` is 5/16 of the largest exponent, so that for any peak, one of
    # the three scales keeps its square from overflowing or underflowing.
    limit = 2.0 ** (np.finfo(dtype).maxexp * 5 // 16)
    is_small = (peak < 1 / limit) ^ is_zero  # small, but not 0
    scale = cast(where(peak > limit, limit**-2, where(is_small, limit**2, 1.0)), dtype)
    parts = (real(x), imag(x)) if x.dtype in dtypes.COMPLEX else (x,)
    squares = [norm_term_op(part * scale, peak) for part in parts]
    first, *rest = (reductions.sum(each, axes, keepdims=True) for each in squares)
    # The root has an infinite derivative at 0, so a zero vector computes `sqrt(0 + 1) - 1`.
    shift = cast(is_zero, dtype)
    return (sqrt(sum(rest, first) + shift) - shift) / scale


def _power_norm(x: Tensor, axes: tuple[int, ...], peak: Tensor, power: float) -> Tensor:
    """Return the norm of a finite order `power`, other than 0, 1 and 2.

    `peak` is each vector's largest magnitude or, for a negative order, its smallest.
    """
    is_zero = equal(peak, 0)
    # An accelerator may divide by way of the reciprocal, which must not underflow.
    scale = where(is_zero, 1, minimum(peak, 1 / float(np.finfo(peak.dtype).tiny)))
    if power > 2 and x.dtype not in dtypes.COMPLEX:
        # At an element that is 0 the second derivative is 0, which `abs` would make NaN.
        magnitudes = x * elementwise.copysign(1, stop_gradient_op(x))
        terms = (magnitudes / scale) ** power
    else:
        ratios = abs(x) / scale
        terms = ratios**power
        if not 1 < power < 2:  # leave zeros out, since their derivative may be infinite
            terms = where(equal(ratios, 0), 0, terms)
    return where(is_zero, 0, reductions.sum(terms, axes, keepdims=True) ** (1 / power) * scale)
