"""Functions of a Hermitian matrix, with derivatives that need no eigenvector to have one.

The value comes from the eigenvalues. The derivatives are those of Taylor's expansion around the
matrix, whose coefficients are divided differences of `f` (Daleckii and Krein), and so have limits
where eigenvalues meet. It is all plain ops, so gradients also reach whatever `f` captures.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from unified_api.core import Data, ImmediateContext, Tensor, current, dtypes
from unified_api.errors import ArgumentError, GradientError, ShapeError
from unified_api.gradients.transforms import vjp
from unified_api.ops import reductions
from unified_api.ops.creation import full_like, ones_like
from unified_api.ops.cumulative import cumulative_sum
from unified_api.ops.elementwise import fractional_pow_op, imag, isfinite, maximum, real, where
from unified_api.ops.linalg.factorizations import eigh_op, hermitian_part
from unified_api.ops.linalg.solving import doubled
from unified_api.ops.markers import reassign, require, stop_gradient_op
from unified_api.ops.partial.deferred import deferrable
from unified_api.ops.products import adjoint
from unified_api.ops.tensor.conversion import cast, promote

Pullback: TypeAlias = Callable[[Tensor], tuple[Tensor, ...]]

_EPSILON = float(np.finfo(np.float64).eps)
# At this relative gap, a second divided difference loses as much to rounding in a quotient as to
# truncation in a series: about 1e-8.
_CLOSE = 2e-4


class _Jet(NamedTuple):
    """Eigenvalues, and `f` and two of its derivatives at them."""

    at: Tensor
    value: Tensor
    slope: Tensor
    curvature: Tensor


def matrix_function(a: Data, f: Callable[[Tensor], Tensor]) -> Tensor:
    """`(V * f(w)) @ conj(V).mT`, where `w, V = eigh(a)`.

    `f` acts elementwise on float64 eigenvalues, in our ops, and may give complex values. First and
    second derivatives are right at repeated eigenvalues too. A third in `a` is not finite.

    >>> ua.grad(lambda a: ua.linalg.matrix_function(a, ua.log)[0, 1])(2 * np.eye(2))
    Tensor([[0.  , 0.25],
            [0.25, 0.  ]], dtype=float64)
    """
    (given,) = promote("matrix_function", a, inexact=True)
    matrix = _hermitian_in_double(given)
    followed = type(current()) is not ImmediateContext
    fixed = stop_gradient_op(matrix) if followed else matrix
    eigenvalues, v = _eigenpairs(fixed)
    jet = _jet(f, eigenvalues)
    y = (v * jet.value[..., None, :]) @ adjoint(v)
    if followed and y.size != 0:
        terms = _expansion(jet, adjoint(v) @ (matrix - fixed) @ v)
        y = reassign(stop_gradient_op(y), y + v @ terms @ adjoint(v))
    kind = dtypes.complex64 if y.dtype in dtypes.COMPLEX else given.dtype
    return cast(y, dtypes.promote_types(given.dtype, kind))


@deferrable
def _hermitian_in_double(x: Tensor) -> Tensor:
    return hermitian_part("matrix_function", doubled(x))[0]


@deferrable
def _eigenpairs(x: Tensor) -> tuple[Tensor, ...]:
    return eigh_op.apply(x)


def _jet(f: Callable[[Tensor], Tensor], eigenvalues: Tensor) -> _Jet:
    def checked(x: Tensor) -> Tensor:
        (y,) = promote("matrix_function", f(x), inexact=True)
        if not y.spec.is_compatible(x.spec.with_dtype(y.dtype)):
            raise ShapeError(
                f"matrix_function: f must act elementwise, but made shape {y.shape} of {x.shape}"
            )
        return doubled(y)

    values = []

    def slope_at(x: Tensor) -> Tensor:
        y, pullback = vjp(checked, x)
        values.append(y)
        return _slope(y, pullback)

    slope, pullback = vjp(slope_at, eigenvalues)
    return _Jet(eigenvalues, values[0], slope, _slope(slope, pullback))


def _slope(y: Tensor, pullback: Pullback) -> Tensor:
    """The derivative of an elementwise function, or NaN if it provides none."""

    def weighted(weights: Tensor) -> Tensor:
        if y.dtype in dtypes.COMPLEX:
            return pullback(cast(weights, y.dtype))[0] + 1j * pullback(weights * 1j)[0]
        return pullback(weights)[0]

    ones = ones_like(y, dtype=dtypes.float64)
    weights = 2.0 ** (cumulative_sum(ones, -1) % 7)  # powers of 2, which round nothing
    try:
        slope, unevenly = weighted(ones), weighted(weights) / weights
    except GradientError:
        return full_like(y, math.nan)
    mixes = abs(unevenly - slope) > abs(slope) * 1e-6 + 1e-30
    problem = "f must act on each eigenvalue alone; compute what it shares, such as a sum, outside"
    require(~mixes, ArgumentError, f"matrix_function: {problem}")
    return slope


def _expansion(jet: _Jet, change: Tensor) -> Tensor:
    """The terms of first and second order in a change of the matrix, in its eigenvectors' basis."""
    curved = isfinite(jet.curvature)
    jet = jet._replace(curvature=where(curved, jet.curvature, 0))
    i, j = _Jet(*[x[..., :, None] for x in jet]), _Jet(*[x[..., None, :] for x in jet])
    gap = i.at - j.at
    series = (i.slope + j.slope) / 2 - gap * (i.curvature - j.curvature) / 12
    close = _is_close(i, j, series)
    gap = where(close, 1, gap)

    # These are f[i, j] and f[i, i, j]. Any other f[i, k, j] is (f[i, k] - f[k, j]) / gap.
    first = where(close, series, (i.value - j.value) / gap)
    second = where(close, (2 * i.curvature + j.curvature) / 6, (i.slope - first) / gap)
    linear = first * change
    together = ((second * change) @ change + change @ (second.mT * change)) / 2
    apart = (linear @ change - change @ linear) / gap

    # A power of 0 is 0, and its derivatives are infinite from the first order that is missing.
    zero = (real(change) + imag(change)).sum((-2, -1), keepdims=True)
    power = where(reductions.all(curved[..., None], -2, keepdims=True), 2.5, 1.5)
    return linear + where(close, together, apart) + fractional_pow_op(zero, power)


def _is_close(i: _Jet, j: _Jet, series: Tensor) -> Tensor:
    """Where the series gives a divided difference better than the quotient, which cancels.

    Nearness is not enough, as `f` may have a step between the two, or a small scale of its own.
    """
    gap, heights = abs(i.at - j.at), abs(i.value) + abs(j.value)
    slopes, curvatures = abs(i.slope) + abs(j.slope), abs(i.curvature) + abs(j.curvature)
    near = gap <= _CLOSE * maximum(abs(i.at), 1)
    correction = gap * gap * abs(i.curvature - j.curvature)
    converges = correction <= _CLOSE**2 * gap * (slopes + gap * curvatures) + _EPSILON * heights
    # What rounding the eigenvalues does to `f` is no sign of a step.
    norm = reductions.max(abs(j.at), -1, keepdims=True)
    noise = 64 * _EPSILON * (heights + norm * (slopes + norm * curvatures))
    steps = abs(i.value - j.value - (i.at - j.at) * series) > noise
    return near & near.mT & converges & ~steps
