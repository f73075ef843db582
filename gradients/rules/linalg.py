"""Gradients of matrix products, linear systems, determinants and the exponential."""

from collections.abc import Sequence

from unified_api.core import Tensor, Tensors, dtypes
from unified_api.errors import GradientError
from unified_api.gradients.table import define, define_joint
from unified_api.ops.creation import tril, triu, zeros_like
from unified_api.ops.elementwise import conj, imag
from unified_api.ops.linalg import solving
from unified_api.ops.linalg.least_squares import lstsq_op
from unified_api.ops.linalg.solving import cofactors_derivative_op, det_op, identities, left_divide
from unified_api.ops.markers import require
from unified_api.ops.products import adjoint, matmul_op, trace
from unified_api.tracing.nested.exponential import expm_derivative_op, triangular_blocks


def _left(g: Tensor, y: Tensor, a: Tensor, b: Tensor, flip_a: bool, flip_b: bool) -> Tensor:
    if flip_a:
        return matmul_op(b, g, flip_a=flip_b, flip_b=True)
    return matmul_op(g, b, flip_a=False, flip_b=not flip_b)


def _right(g: Tensor, y: Tensor, a: Tensor, b: Tensor, flip_a: bool, flip_b: bool) -> Tensor:
    if flip_b:
        return matmul_op(g, a, flip_a=True, flip_b=flip_a)
    return matmul_op(a, g, flip_a=not flip_a, flip_b=False)


define("matmul", _left, _right)


def _per_matrix(x: Tensor) -> Tensor:
    return x[..., None, None]


@define_joint("solve")
def _solve(
    gs: Tensors, ys: Tensors, xs: Tensors, wanted: Sequence[bool], strict: bool
) -> list[Tensor | None]:
    right_side = left_divide(xs[0].mT, gs[0])
    return [-(right_side @ ys[0].mT) if wanted[0] else None, right_side]


@define_joint("solve_triangular")
def _solve_triangular(
    gs: Tensors, ys: Tensors, xs: Tensors, wanted: Sequence[bool], lower: bool
) -> list[Tensor | None]:
    right_side = solving.solve_triangular_op(xs[0].mT, gs[0], lower=not lower)
    return [(tril if lower else triu)(-right_side @ ys[0].mT) if wanted[0] else None, right_side]


@define_joint("lstsq", reaches=(True, True, False, False))
def _lstsq(gs: Tensors, ys: Tensors, xs: Tensors, wanted: Sequence[bool]) -> list[Tensor | None]:
    (g,), (x,), (a, b, left, right) = gs, ys, xs
    transposed, factors = a.mT, (right.mT, left.mT)
    right_side = lstsq_op(transposed, g, *factors)
    if not wanted[0]:
        return [None, right_side]
    # The spans of the columns and of the rows turn too, against the residual and the null space.
    columns = conj(b - a @ x) @ lstsq_op(a, conj(right_side), left, right).mT
    rows = lstsq_op(transposed, conj(x), *factors) @ adjoint(g - transposed @ right_side)
    return [columns + rows - right_side @ x.mT, right_side]


@define_joint("slogdet")
def _slogdet(
    gs: Sequence[Tensor | None], ys: Tensors, xs: Tensors, wanted: Sequence[bool]
) -> list[Tensor | None]:
    (g_sign, g), (x,) = gs, xs
    if g_sign is not None and x.dtype in dtypes.COMPLEX:
        turn = imag(g_sign * ys[0]) * 1j
        g = turn if g is None else g + turn
    return [None if g is None else _per_matrix(g) * left_divide(x, identities(x)).mT]


def _third_derivative(g: Tensor, y: Tensor, x: Tensor, h: Tensor) -> Tensor:
    """The gradient of the second derivative of `det` along `g` and `h`."""
    inverse, invertible = solving.solve_op.apply(x, identities(x), strict=True)
    require(invertible, GradientError, "det: no third derivative is provided at a singular matrix")
    p, q = inverse @ g, inverse @ h
    trace_p, trace_q, trace_pq = (_per_matrix(trace(m)) for m in (p, q, p @ q))
    terms = (trace_p * trace_q - trace_pq) * identities(x) - trace_p * q - trace_q * p
    return _per_matrix(det_op(x)) * ((terms + p @ q + q @ p) @ inverse).mT


define("det", lambda g, y, x: _per_matrix(g) * solving.cofactors_op(x))

# A Hessian is symmetric, so it pulls a cotangent back just as it pushes a direction forward.
define("cofactors", lambda g, y, x: cofactors_derivative_op(x, g))
define("cofactors_derivative", _third_derivative, lambda g, y, x, h: cofactors_derivative_op(x, g))


def _expm_curvature(g: Tensor, y: Tensor, a: Tensor, direction: Tensor) -> Tensor:
    n = a.shape[-1]
    blocks = triangular_blocks(a.mT, direction.mT)
    return expm_derivative_op(blocks, triangular_blocks(g, zeros_like(g)))[..., :n, n:]


define("expm", lambda g, y, a: expm_derivative_op(a.mT, g))
define("expm_derivative", _expm_curvature, lambda g, y, a, direction: expm_derivative_op(a.mT, g))
