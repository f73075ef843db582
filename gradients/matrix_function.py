"""Functions of a Hermitian matrix, with derivatives that are right at repeated eigenvalues.

The value is `f` applied to the eigenvalues. Differentiating that directly would need derivatives of
eigenvectors, which do not exist where eigenvalues meet. So the eigenvectors are held constant, and
the first two terms of Taylor's expansion in `a - stop_gradient(a)` are added. Those terms are 0,
but they have the right derivatives.

Their coefficients are divided differences of `f`, such as `f[i, j] = (f(i) - f(j)) / (i - j)` for
eigenvalues `i` and `j` (Daleckii and Krein), which have limits where eigenvalues meet. All of this
is plain ops, so gradients also reach whatever `f` captures.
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
from unified_api.ops.linalg.arguments import as_hermitian, to_double
from unified_api.ops.linalg.factorizations import eigh_op
from unified_api.ops.markers import reassign, require, stop_gradient_op
from unified_api.ops.partial.deferred import deferrable
from unified_api.ops.products import adjoint
from unified_api.ops.tensor.conversion import cast, promote

Pullback: TypeAlias = Callable[[Tensor], tuple[Tensor, ...]]

_EPSILON = float(np.finfo(np.float64).eps)
# At this relative gap, a second divided difference loses as much to rounding in a quotient as to
# truncation in a series: about 1e-8.
_CLOSE = 2e-4
# `f` mixes eigenvalues if weighting its outputs changes its derivative by more than this.
_MIXING_RTOL, _MIXING_ATOL = 1e-6, 1e-30
# The rounding errors of the eigenvalues and of `f` are at most this, relative to their sizes.
_NOISE = 64 * _EPSILON


class _Taylor(NamedTuple):
    """The eigenvalues, with the value of `f` and its first two derivatives at each."""

    point: Tensor
    value: Tensor
    derivative: Tensor
    second_derivative: Tensor


def matrix_function(a: Data, f: Callable[[Tensor], Tensor]) -> Tensor:
    """Return `(V * f(w)) @ conj(V).mT`, where `w, V = eigh(a)`.

    First and second derivatives are right at repeated eigenvalues too. A third derivative in `a` is
    not finite.

    Args:
        a: A Hermitian matrix, or a stack of such matrices. It is averaged with its conjugate
            transpose.
        f: An elementwise function, written in this library's ops. It receives float64 eigenvalues,
            and may return complex values. Gradients also reach the tensors that it captures.

    Raises:
        ArgumentError: If an output of `f` depends on more than one eigenvalue.
        ShapeError: If `a` is not square, or `f` changes the shape of its argument.

    Example:
        >>> ua.grad(lambda a: ua.linalg.matrix_function(a, ua.log)[0, 1])(2 * np.eye(2))
        Tensor([[0.  , 0.25],
                [0.25, 0.  ]], dtype=float64)
    """
    (given,) = promote("matrix_function", a, inexact=True)
    matrix = _hermitian_in_double(given)
    # With no trace or transform open, nothing can differentiate the result.
    may_be_differentiated = type(current()) is not ImmediateContext
    fixed = stop_gradient_op(matrix) if may_be_differentiated else matrix
    eigenvalues, v = _eigenpairs(fixed)
    taylor = _taylor_coefficients(f, eigenvalues)
    y = (v * taylor.value[..., None, :]) @ adjoint(v)
    if may_be_differentiated and y.size != 0:
        terms = _expansion(taylor, adjoint(v) @ (matrix - fixed) @ v)
        # This has the value of `y` and the derivatives of the sum, whose value could be NaN.
        y = reassign(stop_gradient_op(y), y + v @ terms @ adjoint(v))
    kind = dtypes.complex64 if y.dtype in dtypes.COMPLEX else given.dtype
    return cast(y, dtypes.promote_types(given.dtype, kind))


@deferrable
def _hermitian_in_double(x: Tensor) -> Tensor:
    """Return the mean of `x` and its conjugate transpose, in double precision."""
    return as_hermitian("matrix_function", to_double(x))[0]


@deferrable
def _eigenpairs(x: Tensor) -> tuple[Tensor, ...]:
    """Return the eigenvalues and eigenvectors of a Hermitian matrix."""
    return eigh_op.apply(x)


def _taylor_coefficients(f: Callable[[Tensor], Tensor], eigenvalues: Tensor) -> _Taylor:
    """Evaluate `f` and its first two derivatives at the eigenvalues, with one call of `f`."""

    def checked(x: Tensor) -> Tensor:
        (y,) = promote("matrix_function", f(x), inexact=True)
        if not y.spec.is_compatible(x.spec.with_dtype(y.dtype)):
            raise ShapeError(
                f"matrix_function: f must act elementwise, but it turned shape {x.shape} into "
                f"{y.shape}"
            )
        return to_double(y)

    values = []

    def derivative_at(x: Tensor) -> Tensor:
        y, pullback = vjp(checked, x)
        values.append(y)
        return _derivative(y, pullback)

    derivative, pullback = vjp(derivative_at, eigenvalues)
    return _Taylor(eigenvalues, values[0], derivative, _derivative(derivative, pullback))


def _derivative(y: Tensor, pullback: Pullback) -> Tensor:
    """Return the derivative of an elementwise function, given its result `y` and its VJP.

    The result is NaN if the function has no gradient. A second VJP, with uneven weights, checks
    that the function is elementwise.
    """

    def weighted(weights: Tensor) -> Tensor:
        if y.dtype in dtypes.COMPLEX:
            return pullback(cast(weights, y.dtype))[0] + 1j * pullback(weights * 1j)[0]
        return pullback(weights)[0]

    ones = ones_like(y, dtype=dtypes.float64)
    weights = 2.0 ** (cumulative_sum(ones, -1) % 7)  # powers of 2, which round nothing
    try:
        derivative, unevenly = weighted(ones), weighted(weights) / weights
    except GradientError:
        return full_like(y, math.nan)
    mixes = abs(unevenly - derivative) > abs(derivative) * _MIXING_RTOL + _MIXING_ATOL
    problem = "f must act on each eigenvalue alone; compute what it shares, such as a sum, outside"
    require(~mixes, ArgumentError, f"matrix_function: {problem}")
    return derivative


def _expansion(taylor: _Taylor, change: Tensor) -> Tensor:
    """Return the terms of first and second order in `change`, a change of the matrix.

    Both `change` and the result are in the basis of the eigenvectors.
    """
    has_second = isfinite(taylor.second_derivative)
    taylor = taylor._replace(second_derivative=where(has_second, taylor.second_derivative, 0))
    i = _Taylor(*[x[..., :, None] for x in taylor])  # varies by row
    j = _Taylor(*[x[..., None, :] for x in taylor])  # varies by column
    gap = i.point - j.point
    # For close eigenvalues, f[i, j] is the mean derivative by the corrected trapezoidal rule.
    bend = i.second_derivative - j.second_derivative
    series = (i.derivative + j.derivative) / 2 - gap * bend / 12
    close = _is_close(i, j, series)
    gap = where(close, 1, gap)

    # `first` is f[i, j], and `second` is f[i, i, j]. The term of second order needs f[i, k, j]. If
    # i and j are close, that is the mean of f[i, i, k] and f[j, j, k]. If they are apart, it is
    # (f[i, k] - f[k, j]) / gap.
    first = where(close, series, (i.value - j.value) / gap)
    second_if_close = (2 * i.second_derivative + j.second_derivative) / 6
    second = where(close, second_if_close, (i.derivative - first) / gap)
    linear = first * change
    together = ((second * change) @ change + change @ (second.mT * change)) / 2
    apart = (linear @ change - change @ linear) / gap

    # A derivative of higher order than these terms must not silently be 0. So `zero ** 2.5` is
    # added, whose third derivative is infinite, or `zero ** 1.5` if `f` has no finite second one.
    zero = (real(change) + imag(change)).sum((-2, -1), keepdims=True)
    power = where(reductions.all(has_second[..., None], -2, keepdims=True), 2.5, 1.5)
    return linear + where(close, together, apart) + fractional_pow_op(zero, power)


def _is_close(i: _Taylor, j: _Taylor, series: Tensor) -> Tensor:
    """Return where `series` is a better divided difference than the quotient, which cancels.

    The quotient is `(f(i) - f(j)) / (i - j)`. It is not enough that the eigenvalues are near, since
    `f` may jump between them, or vary on a still smaller scale.
    """
    gap = abs(i.point - j.point)
    value_size = abs(i.value) + abs(j.value)
    first_size = abs(i.derivative) + abs(j.derivative)
    second_size = abs(i.second_derivative) + abs(j.second_derivative)
    near = gap <= _CLOSE * maximum(abs(i.point), 1)
    correction = gap * gap * abs(i.second_derivative - j.second_derivative)
    variation = gap * (first_size + gap * second_size)
    converges = correction <= _CLOSE**2 * variation + _EPSILON * value_size
    # The change in `f` that rounding the eigenvalues can cause is no sign of a jump.
    norm = reductions.max(abs(j.point), -1, keepdims=True)
    noise = _NOISE * (value_size + norm * (first_size + norm * second_size))
    jumps = abs(i.value - j.value - (i.point - j.point) * series) > noise
    return near & near.mT & converges & ~jumps
