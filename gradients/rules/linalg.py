"""The gradient rules of matrix products, linear systems, determinants and the matrix exponential.

In each rule `g` is the cotangent of the output `y`. A joint rule gets these for all the outputs, as
`gs` and `ys`, with the inputs `xs`, and `wanted` says which inputs need a gradient. A complex
cotangent is the conjugate of the gradient that users see, so holomorphic ops use plain transposes.
"""

from collections.abc import Sequence

from unified_api.core import Tensor, Tensors, dtypes
from unified_api.errors import GradientError
from unified_api.gradients.analysis.traits import Traits
from unified_api.gradients.table import define, define_joint
from unified_api.ops.creation import tril, triu, zeros_like
from unified_api.ops.elementwise import conj, imag
from unified_api.ops.linalg import solving
from unified_api.ops.linalg.least_squares import lstsq_op
from unified_api.ops.linalg.solving import (
    cofactors_derivative_op,
    det_op,
    identity_like,
    left_divide,
)
from unified_api.ops.markers import require
from unified_api.ops.products import adjoint, matmul_op, trace
from unified_api.tracing.nested.exponential import expm_derivative_op, triangular_blocks


def _matmul_a(g: Tensor, y: Tensor, a: Tensor, b: Tensor, flip_a: bool, flip_b: bool) -> Tensor:
    """Return the cotangent of `a`. `flip_a` and `flip_b` say which factors the op transposes."""
    if flip_a:
        return matmul_op(b, g, flip_a=flip_b, flip_b=True)
    return matmul_op(g, b, flip_a=False, flip_b=not flip_b)


def _matmul_b(g: Tensor, y: Tensor, a: Tensor, b: Tensor, flip_a: bool, flip_b: bool) -> Tensor:
    """Return the cotangent of `b`."""
    if flip_b:
        return matmul_op(g, a, flip_a=True, flip_b=flip_a)
    return matmul_op(a, g, flip_a=not flip_a, flip_b=False)


define("matmul", _matmul_a, _matmul_b, traits=Traits(adds_up=True))


def _per_matrix(x: Tensor) -> Tensor:
    """Add two axes, so that one number for each matrix broadcasts against the matrices."""
    return x[..., None, None]


@define_joint("solve")
def _solve(
    gs: Tensors, ys: Tensors, xs: Tensors, wanted: Sequence[bool], strict: bool
) -> list[Tensor | None]:
    (g, _), (x, _), (a, _) = gs, ys, xs
    g_b = left_divide(a.mT, g)
    return [-(g_b @ x.mT) if wanted[0] else None, g_b]


@define_joint("solve_triangular")
def _solve_triangular(
    gs: Tensors, ys: Tensors, xs: Tensors, wanted: Sequence[bool], lower: bool
) -> list[Tensor | None]:
    (g,), (x,), (a, _) = gs, ys, xs
    g_b = solving.solve_triangular_op(a.mT, g, lower=not lower)
    triangle = tril if lower else triu
    return [triangle(-g_b @ x.mT) if wanted[0] else None, g_b]


@define_joint("lstsq", reaches=(True, True, False, False))
def _lstsq(gs: Tensors, ys: Tensors, xs: Tensors, wanted: Sequence[bool]) -> list[Tensor | None]:
    """Return the cotangents of `a` and `b` in `x = pinv(a) @ b`. `left @ right` is `pinv(a)`."""
    (g,), (x,), (a, b, left, right) = gs, ys, xs
    transposed = a.mT
    transposed_factors = right.mT, left.mT
    g_b = lstsq_op(transposed, g, *transposed_factors)
    if not wanted[0]:
        return [None, g_b]
    # Two terms join the gradient of `solve`. Changing `a` turns the span of its columns, which
    # matters if there is a residual, and the span of its rows, which matters with a null space.
    from_columns = conj(b - a @ x) @ lstsq_op(a, conj(g_b), left, right).mT
    from_rows = lstsq_op(transposed, conj(x), *transposed_factors) @ adjoint(g - transposed @ g_b)
    return [from_columns + from_rows - g_b @ x.mT, g_b]


@define_joint("slogdet")
def _slogdet(
    gs: Sequence[Tensor | None], ys: Tensors, xs: Tensors, wanted: Sequence[bool]
) -> list[Tensor | None]:
    (g_sign, g), (sign, _), (x,) = gs, ys, xs
    if g_sign is not None and x.dtype in dtypes.COMPLEX:
        # A complex sign is `exp(1j * angle)`, and the angle is the imaginary part of `log(det(x))`.
        g_angle = imag(g_sign * sign) * 1j
        g = g_angle if g is None else g + g_angle
    return [None if g is None else _per_matrix(g) * left_divide(x, identity_like(x)).mT]


def _third_derivative(g: Tensor, y: Tensor, x: Tensor, h: Tensor) -> Tensor:
    """Return the gradient in `x` of the second derivative of `det` along `g` and `h`."""
    inverse, invertible = solving.solve_op.apply(x, identity_like(x), strict=True)
    require(invertible, GradientError, "det: no third derivative is provided at a singular matrix")
    p, q = inverse @ g, inverse @ h
    trace_p, trace_q, trace_pq = (_per_matrix(trace(m)) for m in (p, q, p @ q))
    terms = (trace_p * trace_q - trace_pq) * identity_like(x) - trace_p * q - trace_q * p
    return _per_matrix(det_op(x)) * ((terms + p @ q + q @ p) @ inverse).mT


define("det", lambda g, y, x: _per_matrix(g) * solving.cofactors_op(x))

# The derivative of `cofactors` is the Hessian of `det`. That is symmetric, so it is its own VJP.
define("cofactors", lambda g, y, x: cofactors_derivative_op(x, g))
define("cofactors_derivative", _third_derivative, lambda g, y, x, h: cofactors_derivative_op(x, g))


def _expm_second_derivative(g: Tensor, y: Tensor, a: Tensor, direction: Tensor) -> Tensor:
    """Return the gradient in `a` of the derivative of `expm` along `direction`."""
    n = a.shape[-1]
    blocks = triangular_blocks(a.mT, direction.mT)
    return expm_derivative_op(blocks, triangular_blocks(g, zeros_like(g)))[..., :n, n:]


define("expm", lambda g, y, a: expm_derivative_op(a.mT, g))
define(
    "expm_derivative",
    _expm_second_derivative,
    lambda g, y, a, direction: expm_derivative_op(a.mT, g),
)
