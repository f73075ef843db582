"""Norms. They do not overflow on the way to a finite result, and their slope at 0 is 0."""

import math
import numbers

import numpy as np

from unified_api.core import Axes, Data, Tensor, dtypes
from unified_api.errors import ArgumentError
from unified_api.ops import elementwise, reductions
from unified_api.ops.creation import zeros
from unified_api.ops.elementwise import abs, equal, imag, minimum, norm_term_op, real, sqrt, where
from unified_api.ops.linalg.factorizations import svdvals_op
from unified_api.ops.linalg.solving import as_matrices
from unified_api.ops.manipulation import reshape, squeeze
from unified_api.ops.markers import stop_gradient_op
from unified_api.ops.partial.deferred import deferrable
from unified_api.ops.reductions import widened
from unified_api.ops.shapes import as_axes
from unified_api.ops.tensor.conversion import cast, promote


@deferrable
def vector_norm(x: Data, /, *, axis: Axes = None, keepdims: bool = False, ord: float = 2) -> Tensor:
    """`sum(abs(x) ** ord) ** (1 / ord)` over the given axes; by default, over all.

    `ord=inf` gives the largest magnitude, `-inf` the smallest, and 0 the count of nonzero elements.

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
    """A norm of the last two axes.

    "fro" is the root of the sum of squares, and "nuc" the sum of the singular values. 2, 1 and
    `inf` give the largest singular value, column sum and row sum of magnitudes. Their negatives
    give the smallest.
    """
    a, dtype = as_matrices("matrix_norm", x)
    *batch, _, _ = a.spec.dims
    rows, columns = len(batch), len(batch) + 1
    if ord == "fro":
        norm = _norm(a, (rows, columns), 2)
    elif ord in ("nuc", 2, -2):
        norm = _norm(svdvals_op(a), (rows,), 1 if ord == "nuc" else float(ord) * math.inf)
    elif ord in (1, -1, math.inf, -math.inf):
        summed, compared = (rows, columns) if ord in (1, -1) else (columns, rows)
        norm = _norm(_norm(a, (summed,), 1), (compared,), ord * math.inf)
    else:
        raise ArgumentError(
            f'matrix_norm: ord must be "fro", "nuc", 1, -1, 2, -2, inf or -inf, got {ord!r}'
        )
    return cast(reshape(norm, (*batch, 1, 1) if keepdims else batch), dtypes.real_dtype(dtype))


def _norm(x: Tensor, axes: tuple[int, ...], power: float) -> Tensor:
    """The norm, with the axes kept."""
    dims, dtype = x.spec.dims, dtypes.real_dtype(x.dtype)
    if any(dims[i] == 0 for i in axes):
        empty = zeros([1 if i in axes else n for i, n in enumerate(dims)], dtype)
        return empty + math.inf if power < 0 else empty
    if power in (0, 1) or all(dims[i] == 1 for i in axes):
        terms = abs(x) if power else cast(elementwise.not_equal(x, 0), dtype)
        return reductions.sum(terms, axes, keepdims=True)
    extremum = reductions.max if power > 0 else reductions.min
    if math.isinf(power):
        return extremum(abs(x), axes, keepdims=True)
    peak = extremum(abs(stop_gradient_op(x)), axes, keepdims=True)
    vanishes = equal(peak, 0)
    if power == 2:
        # Squares stay in range after scaling by one of three powers of 2, which rounds nothing.
        limit = 2.0 ** (np.finfo(dtype).maxexp * 5 // 16)
        small = (peak < 1 / limit) ^ vanishes
        scale = cast(where(peak > limit, limit**-2, where(small, limit**2, 1.0)), dtype)
        parts = (real(x), imag(x)) if x.dtype in dtypes.COMPLEX else (x,)
        squares = [norm_term_op(part * scale, peak) for part in parts]
        first, *rest = (reductions.sum(each, axes, keepdims=True) for each in squares)
        # At 0 the root is moved out of the way, so that the terms get a finite cotangent.
        lift = cast(vanishes, dtype)
        return (sqrt(sum(rest, first) + lift) - lift) / scale
    # An accelerator may divide by way of the reciprocal, which must not underflow.
    scale = where(vanishes, 1, minimum(peak, 1 / float(np.finfo(dtype).tiny)))
    # Above 2 an element that is 0 has no curvature, which `abs` would leave unknown.
    by_sign = power > 2 and x.dtype not in dtypes.COMPLEX
    ratios = (x * elementwise.copysign(1, stop_gradient_op(x)) if by_sign else abs(x)) / scale
    terms = ratios**power
    if not (by_sign or 1 < power < 2):
        terms = where(equal(ratios, 0), 0, terms)
    return where(vanishes, 0, reductions.sum(terms, axes, keepdims=True) ** (1 / power) * scale)
