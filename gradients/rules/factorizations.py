"""Gradients of matrix factorizations.

These ops are not holomorphic, and their rules are shortest with adjoints. So each conjugates its
cotangents on the way in and its result on the way out.
"""

import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from unified_api.core import OPS, Tensor, Tensors, dtypes
from unified_api.errors import GradientError
from unified_api.gradients import cotangents
from unified_api.gradients.cotangents import Cotangent, Masked, flag_of, unmasked
from unified_api.gradients.rules.kinks import may_be_differentiated
from unified_api.gradients.table import Formula, define, define_joint
from unified_api.ops import reductions
from unified_api.ops.creation import eye, tril, triu, zeros_like
from unified_api.ops.elementwise import abs, conj, equal, maximum, real, where
from unified_api.ops.linalg.factorizations import UNCHECKED, undefined_slope_op
from unified_api.ops.linalg.solving import identities, left_divide, solve_triangular_op
from unified_api.ops.manipulation import broadcast_to, concat
from unified_api.ops.markers import require, stop_gradient_op
from unified_api.ops.products import adjoint, diagonal
from unified_api.ops.tensor.conversion import cast, to_tensor

Cotangents: TypeAlias = Sequence[Tensor | None]

# Values that are this close, relative to the largest, differ only by the kernels' rounding.
_ROUNDING = 16 * float(np.finfo(np.float64).eps)
# The eigenvectors of a repeated eigenvalue count as parallel from this condition number on.
_DEFECTIVE = 1e4


def _row(x: Tensor) -> Tensor:
    return x[..., None, :]


def _for_each_matrix(holds: Tensor) -> Tensor:
    """Whether it holds for every column, in a shape that broadcasts against the matrices."""
    return reductions.all(_row(holds), -1, keepdims=True)


def _filled(gs: Cotangents, ys: Tensors) -> list[Tensor]:
    return [zeros_like(y) if g is None else conj(g) for g, y in zip(gs, ys)]


def _gaps(values: Tensor) -> Tensor:
    return _row(values) - _row(values).mT


def _vanishes(x: Tensor, values: Tensor) -> Tensor:
    return abs(x) <= reductions.max(abs(_row(values)), -1, keepdims=True) * _ROUNDING


def _repeated(values: Tensor) -> Tensor:
    """Which values equal another, as a row."""
    return reductions.sum(_vanishes(_gaps(values), values), -2, keepdims=True) > 1


def _reciprocal(x: Tensor, values: Tensor) -> Tensor:
    """`1 / x` for gaps or sums of the values, and 0 where they vanish."""
    vanishes = _vanishes(x, values)
    return where(vanishes, 0, 1 / where(vanishes, 1, x))


def _only_if(exists: Tensor, g: Tensor, check: bool, problem: str) -> Tensor:
    """`g`, where a derivative exists. Elsewhere it raises or, without `check`, gives NaN."""
    if not check:
        return g * cast(where(exists, 1.0, np.nan), g.dtype)
    require(exists, GradientError, f"{problem}. With check=False the gradient is NaN")
    return g


def _checked(g: Tensor, arbitrary: Tensor, check: bool, problem: str) -> Tensor:
    """The cotangent of some vectors, which must be 0 for those that are arbitrary."""
    problem += (
        ", so a vector is arbitrary and has no derivative. If no gradient should flow through that "
        "vector, pass it through ua.stop_gradient"
    )
    return undefined_slope_op(_only_if(equal(g, 0) | ~arbitrary, g, check, problem), arbitrary)


def _define_both(name: str, rule: Formula, masks: bool = False) -> None:
    """Register `rule(check, gs, ys, xs, wanted, **attrs)` for an op and its unchecked form."""
    define_joint(name, masks=masks)(functools.partial(rule, True))
    define_joint(UNCHECKED[OPS[name]].name, masks=masks)(functools.partial(rule, False))


def _hidden(g: Cotangent, exposed: Tensor) -> Tensor:
    """For each matrix, NaN if any of the exposed columns is selected, and otherwise 0."""
    value, count = unmasked(g), exposed.shape[-1]
    if isinstance(g, Masked):
        exposed = exposed & broadcast_to(g.mask, value.shape)[..., :count]
    slopes = cast(where(exposed, np.nan, 0.0), value.dtype)
    return reductions.sum(value[..., :count] * slopes, (-2, -1), keepdims=True)


def _as_columns(g: Cotangent) -> Cotangent:
    if isinstance(g, Masked):
        return Masked(g.value.mT, broadcast_to(g.mask, g.value.shape).mT)
    return g.mT


def _define_spectral(name: str, place: int, arbitrary: Formula) -> Callable[[Formula], Formula]:
    """Register `formula(gs, ys, x, check)` for an op with values at `place` among its outputs.

    The other outputs are vectors, and an `arbitrary(values, columns)` one has an infinite slope. A
    cotangent of 0 hides that if it is due to the vector's own value, as in `(u * s) @ vh`. So the
    gradient is NaN if both are selected.
    """

    def rule(formula: Formula, gs: cotangents.Cotangents, ys: Tensors, x: Tensor) -> Tensor:
        plain = [None if g is None else unmasked(g) for g in gs]
        factors = list(ys)
        values, g_values = ys[place], gs[place]
        used = g_values.mask if isinstance(g_values, Masked) else None
        vectors = [g for i, g in enumerate(gs) if g is not None and i != place]
        if place and gs[2] is not None:  # `Vh`
            vectors[-1] = _as_columns(gs[2])
        if x.size and may_be_differentiated(x):
            # The next gradient must find selected just the values that this one does.
            if g_values is not None:
                linked = unmasked(g_values) * (values * 0 + 1)
                plain[place] = unmasked(cotangents.flagged(linked, used))
            for g in vectors:
                still = arbitrary(values, unmasked(g))[..., 0, :]
                factors[place] = where(still, stop_gradient_op(values), factors[place])
        gradient: Tensor = formula(plain, factors, x)
        if x.size and g_values is not None:
            for g in vectors:
                chosen = True if used is None else _row(broadcast_to(used, values.shape))
                gradient += _hidden(g, arbitrary(values, unmasked(g)) & chosen)
        return gradient

    def register(formula: Formula) -> Formula:
        def flagged(
            check: bool, gs: cotangents.Cotangents, ys: Tensors, xs: Tensors, *_: object, **__: bool
        ) -> list[Cotangent]:
            flag = cotangents.either([flag_of(g) for g in gs if g is not None])
            gradient = rule(functools.partial(formula, check=check), gs, ys, *xs)
            return [cotangents.flagged(gradient, flag)]

        _define_both(name, flagged, masks=True)
        return formula

    return register


def _reduced(name: str, g: Tensor, basis: Tensor, k: int, check: bool) -> tuple[Tensor, Tensor]:
    """The first `k` columns' cotangent, and those columns. Any others turn along with them."""
    if basis.shape[-1] == k:
        return g, basis
    first, g_rest = basis[..., :k], g[..., k:]
    if g_rest.shape[-1] > 1:
        problem = f"{name}: a square factor has more columns than the reduced one"
        g_rest = _checked(g_rest, to_tensor(True), check, problem)
    return g[..., :k] - basis[..., k:] @ (adjoint(g_rest) @ first), first


def _halved_diagonal(x: Tensor) -> Tensor:
    return x * (1 - eye(x.shape[-1], dtype=x.dtype) * 0.5)


def _cholesky(g: Tensor, lower: Tensor, x: Tensor) -> Tensor:
    upper = adjoint(lower)
    left = solve_triangular_op(upper, _halved_diagonal(tril(upper @ conj(g))), lower=False)
    return solve_triangular_op(upper, adjoint(left), lower=False).mT


@_define_spectral("eigh", 0, lambda values, v: _repeated(values))
def _eigh(gs: Cotangents, ys: Tensors, x: Tensor, check: bool) -> Tensor:
    (values, v), (g_values, g_v) = ys, _filled(gs, ys)
    left = v * _row(g_values)
    if gs[1] is not None and v.size:
        g_v = _checked(g_v, _repeated(values), check, "eigh: an eigenvalue is repeated")
        left = left + v @ (_reciprocal(_gaps(values), values) * (adjoint(v) @ g_v))
    return conj(left) @ v.mT


def _is_diagonalizable(x: Tensor, values: Tensor, v: Tensor, inverse: Tensor) -> Tensor:
    """Rounding splits a defective eigenvalue, but by no more than it could move each part."""
    moves = reductions.sum(abs(inverse).mT * (abs(x) @ abs(v)), -2, keepdims=True) * _ROUNDING
    gaps = abs(_gaps(values))
    unresolved = (gaps <= maximum(moves, moves.mT)) | _vanishes(gaps, values)
    repeated = reductions.sum(unresolved, -2) > 1
    independent = reductions.max(abs(inverse), -1) < _DEFECTIVE
    return _for_each_matrix(independent | ~repeated)


@_define_spectral("eig", 0, lambda values, v: _repeated(values))
def _eig(gs: Cotangents, ys: Tensors, x: Tensor, check: bool) -> Tensor:
    (values, v), (g_values, g_v) = ys, _filled(gs, ys)
    if not x.size:
        return zeros_like(x)
    inverse = left_divide(v, identities(v))
    problem = "eig: a matrix is defective, or within rounding of it, so no derivative is provided"
    inverse = _only_if(_is_diagonalizable(x, values, v, inverse), inverse, check, problem)
    inner = identities(v) * _row(g_values)
    if gs[1] is not None:
        g_v = _checked(g_v, _repeated(values), check, "eig: an eigenvalue is repeated")
        g_v = g_v - v * reductions.sum(real(conj(v) * g_v), -2, keepdims=True)  # lengths stay 1
        inner = inner + conj(_reciprocal(_gaps(values), values)) * (adjoint(v) @ g_v)
    return inverse.mT @ conj(inner) @ v.mT


def _has_room(s: Tensor, vectors: Tensor) -> bool:
    """Whether even a single value of 0 leaves more than the sign of its vector open."""
    return vectors.shape[-2] > s.shape[-1] or vectors.dtype in dtypes.COMPLEX


def _arbitrary_singular(s: Tensor, vectors: Tensor) -> Tensor:
    return _repeated(s) | _vanishes(_row(s), s) if _has_room(s, vectors) else _repeated(s)


def _checked_singular(g: Tensor, s: Tensor, check: bool) -> Tensor:
    if _has_room(s, g):
        g = _checked(g, _vanishes(_row(s), s), check, "svd: a singular value is 0")
    return _checked(g, _repeated(s), check, "svd: a singular value is repeated")


@_define_spectral("svd", 1, _arbitrary_singular)
def _svd(gs: Cotangents, ys: Tensors, x: Tensor, check: bool) -> Tensor:
    (u, s, vh), (g_u, g_s, g_vh) = ys, _filled(gs, ys)
    k = s.shape[-1]
    if (gs[0] is None and gs[2] is None) or not s.size:
        return conj((u[..., :k] * _row(g_s)) @ vh[..., :k, :])
    g_u, u = _reduced("svd", g_u, u, k, check)
    g_v, v = _reduced("svd", adjoint(g_vh), adjoint(vh), k, check)
    g_u, g_v = _checked_singular(g_u, s, check), _checked_singular(g_v, s, check)

    # Within their spans, U and V turn together against the gaps and apart against the sums.
    within_u, within_v = adjoint(u) @ g_u, adjoint(v) @ g_v
    turn_u, turn_v = within_u - adjoint(within_u), within_v - adjoint(within_v)
    together = _reciprocal(_gaps(s), s) * (turn_u + turn_v)
    apart = _reciprocal(_row(s) + _row(s).mT, s) * (turn_u - turn_v)
    gradient = (u @ ((together + apart) * 0.5) + u * _row(g_s)) @ adjoint(v)

    # The longer vectors can also leave their span.
    if u.shape[-2] > k:
        gradient += ((g_u - u @ within_u) * _reciprocal(_row(s), s)) @ adjoint(v)
    if v.shape[-2] > k:
        gradient += u @ adjoint((g_v - v @ within_v) * _reciprocal(_row(s), s))
    return conj(gradient)


def _qr(
    check: bool, gs: Cotangents, ys: Tensors, xs: Tensors, wanted: Sequence[bool], full: bool
) -> list[Tensor]:
    (x,), (q, r), (g_q, g_r) = xs, ys, _filled(gs, ys)
    k = min(x.shape[-2:])
    if k == 0:
        return [zeros_like(x)]
    g_q, q = _reduced("qr", g_q, q, k, check)
    r, g_r, g_rest = r[..., :k, :k], g_r[..., :k, :k], g_r[..., :k, k:]
    # The columns past the first k do not change Q. Their part of R is just adjoint(Q) @ them.
    g_q = g_q + x[..., k:] @ adjoint(g_rest)
    inner = _halved_diagonal(triu(g_r @ adjoint(r) - adjoint(q) @ g_q))
    dependent = abs(diagonal(r)) <= reductions.max(abs(r), -2) * _ROUNDING
    problem = "qr: the leading columns of a matrix are dependent, so its factors have no derivative"
    r = _only_if(_for_each_matrix(~dependent), r, check, problem)
    gradient = solve_triangular_op(r, adjoint(g_q + q @ (inner + adjoint(inner))), lower=False)
    return [concat([gradient.mT, conj(q @ g_rest)], -1)]


def _pinv(g: Tensor, inverse: Tensor, x: Tensor, rtol: Tensor) -> Tensor:
    back = adjoint(inverse)
    left, right = g.mT @ (inverse @ back), (back @ inverse) @ g.mT
    outside = (left - x @ (inverse @ left)) + (right - (right @ inverse) @ x)
    return conj(outside - back @ conj(g) @ back)


_define_both("qr", _qr)
define("cholesky", _cholesky)
define("pinv", _pinv)
define("undefined_slope", lambda g, y, x, mask: where(mask, np.nan, g))
