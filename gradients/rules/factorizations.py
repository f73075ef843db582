"""The gradient rules of matrix factorizations.

In each rule `gs` holds the cotangents of the outputs `ys`, with `None` for an unused output. These
ops are not holomorphic, and their rules are shortest with adjoints. So each rule conjugates its
cotangents on the way in and its result on the way out.

A vector is *arbitrary* if the matrix does not determine it, as with a repeated eigenvalue. It then
has no derivative. A rule that needs one raises if `check` is true, and gives NaN otherwise.

A `Masked` cotangent says which entries were *selected*. The others were left out by indexing or
`where`, and so count as unused, which a cotangent that merely equals 0 does not.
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
from unified_api.ops.linalg.factorizations import UNCHECKED, undefined_derivative_op
from unified_api.ops.linalg.solving import identity_like, left_divide, solve_triangular_op
from unified_api.ops.manipulation import broadcast_to, concat
from unified_api.ops.markers import require, stop_gradient_op
from unified_api.ops.products import adjoint, diagonal
from unified_api.ops.tensor.conversion import cast, to_tensor

PlainCotangents: TypeAlias = Sequence[Tensor | None]  # without masks

# Values that are this close, relative to the largest, differ only by the kernels' rounding.
_ROUNDING = 16 * float(np.finfo(np.float64).eps)
# The eigenvectors of a repeated eigenvalue count as parallel from this condition number on.
_DEFECTIVE = 1e4


def _row(x: Tensor) -> Tensor:
    """Return each vector as a matrix of one row, which broadcasts an entry over each column."""
    return x[..., None, :]


def _for_each_matrix(holds: Tensor) -> Tensor:
    """Return whether `holds` is true for every column, shaped to broadcast against the matrices."""
    return reductions.all(_row(holds), -1, keepdims=True)


def _conjugated(gs: PlainCotangents, ys: Tensors) -> list[Tensor]:
    """Return the conjugates of the cotangents, with zeros for the unused outputs."""
    return [zeros_like(y) if g is None else conj(g) for g, y in zip(gs, ys)]


def _gaps(values: Tensor) -> Tensor:
    """Return the matrix whose entry `[i, j]` is `values[j] - values[i]`."""
    return _row(values) - _row(values).mT


def _vanishes(x: Tensor, values: Tensor) -> Tensor:
    """Return where `x` is 0 to within the rounding of the largest of `values`."""
    return abs(x) <= reductions.max(abs(_row(values)), -1, keepdims=True) * _ROUNDING


def _repeated(values: Tensor) -> Tensor:
    """Return a row that says which values equal another value, to within rounding."""
    return reductions.sum(_vanishes(_gaps(values), values), -2, keepdims=True) > 1


def _reciprocal(x: Tensor, values: Tensor) -> Tensor:
    """Return `1 / x` for gaps or sums `x` of the values, with 0 where `x` vanishes."""
    vanishes = _vanishes(x, values)
    return where(vanishes, 0, 1 / where(vanishes, 1, x))


def _only_if(exists: Tensor, g: Tensor, check: bool, problem: str) -> Tensor:
    """Return `g`. Where `exists` is false, raise about `problem` or, without `check`, give NaN."""
    if not check:
        return g * cast(where(exists, 1.0, np.nan), g.dtype)
    require(exists, GradientError, f"{problem}. With check=False the gradient is NaN")
    return g


def _refuse_arbitrary(g: Tensor, arbitrary: Tensor, check: bool, problem: str) -> Tensor:
    """Return the cotangent `g` of some vectors, after checking that it is 0 for arbitrary ones."""
    problem += (
        ", so a vector is arbitrary and has no derivative. If no gradient should flow through that "
        "vector, pass it through ua.stop_gradient"
    )
    g = _only_if(equal(g, 0) | ~arbitrary, g, check, problem)
    return undefined_derivative_op(g, arbitrary)


def _define_both(name: str, rule: Formula, masks: bool = False) -> None:
    """Register `rule(check, gs, ys, xs, wanted, **attrs)` for an op, with and without `check`."""
    define_joint(name, masks=masks)(functools.partial(rule, True))
    define_joint(UNCHECKED[OPS[name]].name, masks=masks)(functools.partial(rule, False))


def _nan_if_selected(g: Cotangent, columns: Tensor) -> Tensor:
    """Return for each matrix NaN if `g` selects any of the marked `columns`, and otherwise 0.

    The result is linear in `g`, so that forward mode can transpose it.
    """
    value, count = unmasked(g), columns.shape[-1]
    if isinstance(g, Masked):
        columns = columns & broadcast_to(g.mask, value.shape)[..., :count]
    weights = cast(where(columns, np.nan, 0.0), value.dtype)
    return reductions.sum(value[..., :count] * weights, (-2, -1), keepdims=True)


def _transposed(g: Cotangent) -> Cotangent:
    if isinstance(g, Masked):
        return Masked(g.value.mT, broadcast_to(g.mask, g.value.shape).mT)
    return g.mT


def _vector_cotangents(gs: cotangents.Cotangents) -> list[Cotangent]:
    """Return the cotangents of the vectors that are used, each with its vectors as columns.

    `gs` belongs to the two outputs of `eig` or `eigh`, or to the three outputs of `svd`.
    """
    if len(gs) == 2:
        _, g_v = gs
        return [] if g_v is None else [g_v]
    g_u, _, g_vh = gs
    g_v = None if g_vh is None else _transposed(g_vh)
    return [g for g in (g_u, g_v) if g is not None]


def _define_spectral(
    name: str, values_index: int, arbitrary: Formula
) -> Callable[[Formula], Formula]:
    """Return a decorator that registers `formula(gs, ys, x, check)` for `eig`, `eigh` or `svd`.

    An arbitrary vector has an infinite derivative. In `(u * s) @ vh`, the vector's cotangent can be
    0 merely because its singular value is 0, and the formula would then silently lose a finite
    term. So the gradient is made NaN if both an arbitrary vector and its value are selected.

    Args:
        name: The op's name.
        values_index: Which output holds the eigenvalues or singular values.
        arbitrary: A function of the values and a matrix of vectors, which returns a row that says
            which of the vectors are arbitrary.
    """

    def rule(formula: Formula, gs: cotangents.Cotangents, ys: Tensors, x: Tensor) -> Tensor:
        plain = [None if g is None else unmasked(g) for g in gs]
        factors = list(ys)
        values, g_values = ys[values_index], gs[values_index]
        selected = g_values.mask if isinstance(g_values, Masked) else None
        g_vectors = _vector_cotangents(gs)
        if x.size and may_be_differentiated(x):
            # A second derivative must find the same values selected as the first derivative does.
            # So the selected values are multiplied in as ones, and the values of arbitrary vectors
            # are hidden from the second derivative everywhere else.
            if g_values is not None:
                linked = unmasked(g_values) * (values * 0 + 1)
                plain[values_index] = unmasked(cotangents.flagged(linked, selected))
            for g in g_vectors:
                hidden = arbitrary(values, unmasked(g))[..., 0, :]
                constant = stop_gradient_op(values)
                factors[values_index] = where(hidden, constant, factors[values_index])
        gradient: Tensor = formula(plain, factors, x)
        if x.size and g_values is not None:
            for g in g_vectors:
                is_used = True if selected is None else _row(broadcast_to(selected, values.shape))
                gradient += _nan_if_selected(g, arbitrary(values, unmasked(g)) & is_used)
        return gradient

    def register(formula: Formula) -> Formula:
        def masked_rule(
            check: bool, gs: cotangents.Cotangents, ys: Tensors, xs: Tensors, *_: object, **__: bool
        ) -> list[Cotangent]:
            # If every cotangent is left out as a whole, as by an untaken branch, so is the result.
            flag = cotangents.flag_of_sum([flag_of(g) for g in gs if g is not None])
            gradient = rule(functools.partial(formula, check=check), gs, ys, *xs)
            return [cotangents.flagged(gradient, flag)]

        _define_both(name, masked_rule, masks=True)
        return formula

    return register


def _to_reduced(name: str, g: Tensor, basis: Tensor, k: int, check: bool) -> tuple[Tensor, Tensor]:
    """Return the cotangent of the first `k` columns of `basis`, and those columns.

    Any further columns stay orthogonal to the first `k`, so their cotangent is folded in.
    """
    if basis.shape[-1] == k:
        return g, basis
    first, g_rest = basis[..., :k], g[..., k:]
    if g_rest.shape[-1] > 1:
        problem = f"{name}: a square factor has more columns than the reduced one"
        g_rest = _refuse_arbitrary(g_rest, to_tensor(True), check, problem)
    return g[..., :k] - basis[..., k:] @ (adjoint(g_rest) @ first), first


def _halved_diagonal(x: Tensor) -> Tensor:
    return x * (1 - eye(x.shape[-1], dtype=x.dtype) * 0.5)


def _cholesky(g: Tensor, lower: Tensor, x: Tensor) -> Tensor:
    upper = adjoint(lower)
    left = solve_triangular_op(upper, _halved_diagonal(tril(upper @ conj(g))), lower=False)
    return solve_triangular_op(upper, adjoint(left), lower=False).mT


@_define_spectral("eigh", values_index=0, arbitrary=lambda values, v: _repeated(values))
def _eigh(gs: PlainCotangents, ys: Tensors, x: Tensor, check: bool) -> Tensor:
    values, v = ys
    g_values, g_v = _conjugated(gs, ys)
    left = v * _row(g_values)
    if gs[1] is not None and v.size:
        g_v = _refuse_arbitrary(g_v, _repeated(values), check, "eigh: an eigenvalue is repeated")
        left = left + v @ (_reciprocal(_gaps(values), values) * (adjoint(v) @ g_v))
    return conj(left) @ v.mT


def _is_diagonalizable(x: Tensor, values: Tensor, v: Tensor, inverse: Tensor) -> Tensor:
    """Return for each matrix whether the eigenvectors `v` of repeated eigenvalues are independent.

    `inverse` is `inv(v)`. Rounding splits a defective eigenvalue into several, but by no more than
    rounding could move each of them, so eigenvalues that close count as repeated.
    """
    moves = reductions.sum(abs(inverse).mT * (abs(x) @ abs(v)), -2, keepdims=True) * _ROUNDING
    gaps = abs(_gaps(values))
    unresolved = (gaps <= maximum(moves, moves.mT)) | _vanishes(gaps, values)
    repeated = reductions.sum(unresolved, -2) > 1
    independent = reductions.max(abs(inverse), -1) < _DEFECTIVE
    return _for_each_matrix(independent | ~repeated)


@_define_spectral("eig", values_index=0, arbitrary=lambda values, v: _repeated(values))
def _eig(gs: PlainCotangents, ys: Tensors, x: Tensor, check: bool) -> Tensor:
    values, v = ys
    g_values, g_v = _conjugated(gs, ys)
    if not x.size:
        return zeros_like(x)
    inverse = left_divide(v, identity_like(v))
    problem = "eig: a matrix is defective, or within rounding of it, so no derivative is provided"
    inverse = _only_if(_is_diagonalizable(x, values, v, inverse), inverse, check, problem)
    inner = identity_like(v) * _row(g_values)
    if gs[1] is not None:
        g_v = _refuse_arbitrary(g_v, _repeated(values), check, "eig: an eigenvalue is repeated")
        g_v = g_v - v * reductions.sum(real(conj(v) * g_v), -2, keepdims=True)  # lengths stay 1
        inner = inner + conj(_reciprocal(_gaps(values), values)) * (adjoint(v) @ g_v)
    return inverse.mT @ conj(inner) @ v.mT


def _zero_is_arbitrary(s: Tensor, vectors: Tensor) -> bool:
    """Return whether a singular value of 0 makes its vector arbitrary, even if it is not repeated.

    It does unless the vectors are real and form a square matrix, which leaves only the sign free.
    """
    return vectors.shape[-2] > s.shape[-1] or vectors.dtype in dtypes.COMPLEX


def _arbitrary_singular(s: Tensor, vectors: Tensor) -> Tensor:
    """Return a row that says which of the singular vectors are arbitrary."""
    if _zero_is_arbitrary(s, vectors):
        return _repeated(s) | _vanishes(_row(s), s)
    return _repeated(s)


def _refuse_arbitrary_singular(g: Tensor, s: Tensor, check: bool) -> Tensor:
    """Apply `_refuse_arbitrary` to the cotangent of singular vectors, for each cause in turn."""
    if _zero_is_arbitrary(s, g):
        g = _refuse_arbitrary(g, _vanishes(_row(s), s), check, "svd: a singular value is 0")
    return _refuse_arbitrary(g, _repeated(s), check, "svd: a singular value is repeated")


@_define_spectral("svd", values_index=1, arbitrary=_arbitrary_singular)
def _svd(gs: PlainCotangents, ys: Tensors, x: Tensor, check: bool) -> Tensor:
    u, s, vh = ys
    g_u, g_s, g_vh = _conjugated(gs, ys)
    k = s.shape[-1]
    uses_vectors = gs[0] is not None or gs[2] is not None
    if not uses_vectors or not s.size:
        return conj((u[..., :k] * _row(g_s)) @ vh[..., :k, :])
    g_u, u = _to_reduced("svd", g_u, u, k, check)
    g_v, v = _to_reduced("svd", adjoint(g_vh), adjoint(vh), k, check)
    g_u, g_v = _refuse_arbitrary_singular(g_u, s, check), _refuse_arbitrary_singular(g_v, s, check)

    # U and V rotate within their spans. The rotation that they share is divided by the gaps between
    # the singular values, and the difference between their rotations by the sums.
    within_u, within_v = adjoint(u) @ g_u, adjoint(v) @ g_v
    turn_u, turn_v = within_u - adjoint(within_u), within_v - adjoint(within_v)
    together = _reciprocal(_gaps(s), s) * (turn_u + turn_v)
    apart = _reciprocal(_row(s) + _row(s).mT, s) * (turn_u - turn_v)
    gradient = (u @ ((together + apart) * 0.5) + u * _row(g_s)) @ adjoint(v)

    # If the matrix is not square, the vectors of its longer side can also leave their span.
    if u.shape[-2] > k:
        gradient += ((g_u - u @ within_u) * _reciprocal(_row(s), s)) @ adjoint(v)
    if v.shape[-2] > k:
        gradient += u @ adjoint((g_v - v @ within_v) * _reciprocal(_row(s), s))
    return conj(gradient)


def _qr(
    check: bool, gs: PlainCotangents, ys: Tensors, xs: Tensors, wanted: Sequence[bool], full: bool
) -> list[Tensor]:
    (x,), (q, r) = xs, ys
    g_q, g_r = _conjugated(gs, ys)
    k = min(x.shape[-2:])
    if k == 0:
        return [zeros_like(x)]
    g_q, q = _to_reduced("qr", g_q, q, k, check)
    r = r[..., :k, :k]
    g_r, g_rest = g_r[..., :k, :k], g_r[..., :k, k:]
    # The columns past the first k do not change Q. Their part of R is `adjoint(q) @ x[..., k:]`.
    g_q = g_q + x[..., k:] @ adjoint(g_rest)
    inner = _halved_diagonal(triu(g_r @ adjoint(r) - adjoint(q) @ g_q))
    dependent = abs(diagonal(r)) <= reductions.max(abs(r), -2) * _ROUNDING
    problem = "qr: the leading columns of a matrix are dependent, so its factors have no derivative"
    r = _only_if(_for_each_matrix(~dependent), r, check, problem)
    gradient = solve_triangular_op(r, adjoint(g_q + q @ (inner + adjoint(inner))), lower=False)
    return [concat([gradient.mT, conj(q @ g_rest)], -1)]


def _pinv(g: Tensor, inverse: Tensor, x: Tensor, rtol: Tensor) -> Tensor:
    """Return the cotangent of `x`, given its pseudoinverse `inverse`. The rank is held constant."""
    inverse_h = adjoint(inverse)
    left, right = g.mT @ (inverse @ inverse_h), (inverse_h @ inverse) @ g.mT
    # These terms come from outside the spans of the columns and of the rows, which turn with `x`.
    outside = (left - x @ (inverse @ left)) + (right - (right @ inverse) @ x)
    return conj(outside - inverse_h @ conj(g) @ inverse_h)


_define_both("qr", _qr)
define("cholesky", _cholesky)
define("pinv", _pinv)
# This op marks the entries of a cotangent that belong to arbitrary vectors. When forward mode
# transposes the rules above, this formula makes the tangents of those vectors NaN.
define("undefined_slope", lambda g, y, x, mask: where(mask, np.nan, g))
