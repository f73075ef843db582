"""Gradients of matrix factorizations.

These ops are not holomorphic, and their rules are shortest with adjoints. So each conjugates its
cotangents on the way in and its result on the way out.
"""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from unified_api import dtypes
from unified_api.context import Tensors
from unified_api.errors import GradientError
from unified_api.gradients.backward import define, define_joint, define_no_gradient
from unified_api.ops import reductions
from unified_api.ops.creation import eye, tril, triu, zeros_like
from unified_api.ops.elementwise import abs, conj, equal, not_equal, where
from unified_api.ops.factorizations import eigh_op, svd_op
from unified_api.ops.manipulation import concat
from unified_api.ops.markers import require
from unified_api.ops.products import adjoint
from unified_api.ops.solving import solve_op
from unified_api.tensor import Tensor

Cotangents: TypeAlias = Sequence[Tensor | None]

# Values that are this close, relative to the largest, differ only by the kernels' rounding.
_ROUNDING = 16 * float(np.finfo(np.float64).eps)


def _row(x: Tensor) -> Tensor:
    return x[..., None, :]


def _filled(gs: Cotangents, ys: Tensors) -> list[Tensor]:
    return [zeros_like(y) if g is None else conj(g) for g, y in zip(gs, ys)]


def _used(g: Tensor) -> Tensor:
    """Which columns have a cotangent, as a row."""
    return reductions.any(not_equal(g, 0), -2, keepdims=True)


def _reciprocal(x: Tensor, values: Tensor, needed: Tensor, problem: str) -> Tensor:
    """`1 / x`, for gaps or sums of the values. Where one is 0, it must not be needed."""
    largest = reductions.max(abs(_row(values)), -1, keepdims=True)
    vanishes = abs(x) <= largest * _ROUNDING
    require(
        ~(vanishes & needed),
        GradientError,
        f"{problem}, so its vector has no derivative. Perturb the matrix, or pass that vector "
        "through ua.stop_gradient",
    )
    return where(vanishes, 0, 1 / where(vanishes, 1, x))


def _reciprocal_gaps(values: Tensor, used: Tensor, problem: str) -> Tensor:
    """`1 / (values[j] - values[i])` at `[i, j]`, and 0 on the diagonal."""
    needed = used & ~eye(values.shape[-1], dtype=dtypes.bool)
    return _reciprocal(_row(values) - _row(values).mT, values, needed, problem)


def _reduced(name: str, g: Tensor, basis: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The first `k` columns' cotangent, and those columns. Any others turn along with them."""
    if basis.shape[-1] == k:
        return g, basis
    if basis.shape[-1] > k + 1:
        require(
            equal(g[..., k:], 0),
            GradientError,
            f"{name}: the vectors that complete a square factor are arbitrary, and have no "
            "derivative. Use the reduced factorization, or pass them through ua.stop_gradient",
        )
    first = basis[..., :k]
    return g[..., :k] - basis[..., k:] @ (adjoint(g[..., k:]) @ first), first


def _halved_diagonal(x: Tensor) -> Tensor:
    return x * (1 - eye(x.shape[-1], dtype=x.dtype) * 0.5)


def _cholesky(g: Tensor, lower: Tensor, x: Tensor) -> Tensor:
    upper = adjoint(lower)
    left, _ = solve_op.apply(upper, _halved_diagonal(tril(upper @ conj(g))))
    return solve_op.apply(upper, adjoint(left))[0].mT


def _eigvalsh(g: Tensor, y: Tensor, x: Tensor) -> Tensor:
    _, v = eigh_op.apply(x)
    return (conj(v) * _row(g)) @ v.mT


@define_joint("eigh")
def _eigh(gs: Cotangents, ys: Tensors, xs: Tensors, wanted: Sequence[bool]) -> list[Tensor]:
    (values, v), (g_values, g_v) = ys, _filled(gs, ys)
    left = v * _row(g_values)
    if gs[1] is not None and v.size:
        gaps = _reciprocal_gaps(values, _used(g_v), "eigh: an eigenvalue is repeated")
        left = left + v @ (gaps * (adjoint(v) @ g_v))
    return [conj(left) @ v.mT]


def _svdvals(g: Tensor, y: Tensor, x: Tensor) -> Tensor:
    u, _, vh = svd_op.apply(x, full=False)
    return conj((u * _row(g)) @ vh)


@define_joint("svd")
def _svd(
    gs: Cotangents, ys: Tensors, xs: Tensors, wanted: Sequence[bool], full: bool
) -> list[Tensor]:
    (u, s, vh), (g_u, g_s, g_vh) = ys, _filled(gs, ys)
    k = s.shape[-1]
    if (gs[0] is None and gs[2] is None) or not s.size:
        return [conj((u[..., :k] * _row(g_s)) @ vh[..., :k, :])]
    g_u, u = _reduced("svd", g_u, u, k)
    g_v, v = _reduced("svd", adjoint(g_vh), adjoint(vh), k)
    used, zero = _used(g_u) | _used(g_v), "svd: a singular value is 0"

    # Within their spans, U and V turn together against the gaps and apart against the sums.
    within_u, within_v = adjoint(u) @ g_u, adjoint(v) @ g_v
    turn_u, turn_v = within_u - adjoint(within_u), within_v - adjoint(within_v)
    gaps = _reciprocal_gaps(s, used, "svd: a singular value is repeated")
    sums = _reciprocal(_row(s) + _row(s).mT, s, used & (u.dtype in dtypes.COMPLEX), zero)
    inner = (gaps * (turn_u + turn_v) + sums * (turn_u - turn_v)) * 0.5
    gradient = (u @ inner + u * _row(g_s)) @ adjoint(v)

    # The longer vectors can also leave their span.
    if u.shape[-2] > k:
        leaving = (g_u - u @ within_u) * _reciprocal(_row(s), s, _used(g_u), zero)
        gradient = gradient + leaving @ adjoint(v)
    if v.shape[-2] > k:
        leaving = (g_v - v @ within_v) * _reciprocal(_row(s), s, _used(g_v), zero)
        gradient = gradient + u @ adjoint(leaving)
    return [conj(gradient)]


@define_joint("qr")
def _qr(
    gs: Cotangents, ys: Tensors, xs: Tensors, wanted: Sequence[bool], full: bool
) -> list[Tensor]:
    (x,), (q, r), (g_q, g_r) = xs, ys, _filled(gs, ys)
    k = min(x.shape[-2:])
    g_q, q = _reduced("qr", g_q, q, k)
    r, g_r, g_rest = r[..., :k, :k], g_r[..., :k, :k], g_r[..., :k, k:]
    # The columns past the first k do not change Q. Their part of R is just adjoint(Q) @ them.
    g_q = g_q + x[..., k:] @ adjoint(g_rest)
    inner = _halved_diagonal(triu(g_r @ adjoint(r) - adjoint(q) @ g_q))
    gradient, invertible = solve_op.apply(r, adjoint(g_q + q @ (inner + adjoint(inner))))
    require(
        invertible,
        GradientError,
        "qr: the leading columns of a matrix are dependent, so its factors have no derivative",
    )
    return [concat([gradient.mT, conj(q @ g_rest)], -1)]


def _pinv(g: Tensor, inverse: Tensor, x: Tensor, rtol: Tensor) -> Tensor:
    back = adjoint(inverse)
    left, right = g.mT @ (inverse @ back), (back @ inverse) @ g.mT
    outside = (left - x @ (inverse @ left)) + (right - (right @ inverse) @ x)
    return conj(outside - back @ conj(g) @ back)


define("cholesky", _cholesky)
define("eigvalsh", _eigvalsh)
define("svdvals", _svdvals)
define("pinv", _pinv)
define_no_gradient("eig", "none is provided for a general matrix; for a Hermitian one, use eigh")
define_no_gradient(
    "eigvals", "none is provided for a general matrix; for a Hermitian one, use eigvalsh"
)
