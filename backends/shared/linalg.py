"""Kernels that call LAPACK.

NumPy always calls it in double precision. So every backend does, or they would differ by the
condition number times float32's rounding, and on which matrices are singular.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from unified_api.backends.shared.registry import shared
from unified_api.core import Array, dtypes

Function = Callable[..., Any]

CANCELLED = 16 * np.finfo(np.float64).eps
# Partial pivoting can lose a row's digits to a row that is larger. Up to this ratio that is little.
_BALANCED = 4096.0
# Partial pivoting can also double the entries at each step. Up to this many rows that is little.
_FEW_ROWS = 24
_LOST = 1e-8  # a relative residual that only such growth leaves


def in_double(function: Function) -> Function:
    """Run `function(xp, *arrays)` in double precision, and round its results back."""

    @functools.wraps(function)
    def run(xp: Any, *arrays: Array, **attrs: Any) -> Any:
        if dtypes.real_dtype(arrays[0].dtype) == dtypes.float64:
            return function(xp, *arrays, **attrs)
        wide = [x.astype(np.promote_types(x.dtype, np.float64)) for x in arrays]
        single = {"f": np.float32, "c": np.complex64, "b": np.bool}
        return _map(lambda y: y.astype(single[y.dtype.kind]), function(xp, *wide, **attrs))

    return run


def _map(function: Function, result: Any) -> Any:
    return tuple(map(function, result)) if isinstance(result, tuple) else function(result)


def _nan_unless_finite(function: Function) -> Function:
    """Keep NaN and infinity from LAPACK, which may fail on them, ignore them or never return."""

    @functools.wraps(function)
    def run(xp: Any, x: Array, **attrs: Any) -> Any:
        finite = xp.isfinite(x).all((-2, -1))

        def keep(y: Array, otherwise: Any) -> Array:
            mask = finite.reshape(finite.shape + (1,) * (y.ndim - finite.ndim))
            return xp.where(mask, y, otherwise)

        result = function(xp, keep(x, xp.eye(*x.shape[-2:])), **attrs)
        return _map(lambda y: keep(y, xp.nan), result)

    return run


def is_balanced(sizes: Array) -> Array:
    """For each matrix, whether the sizes of its rows are alike. With a NaN they are not."""
    return sizes.max(-1) <= sizes.min(-1) * _BALANCED


def all_balanced(sizes: Array, to_numpy: Function = np.asarray) -> bool:
    if sizes.ndim > 1:
        return 0 in sizes.shape or bool(is_balanced(to_numpy(sizes)).all())
    each = sizes.tolist()  # on which Python is faster
    return not each or (max(each) <= min(each) * _BALANCED and not math.isnan(sum(each)))


def column_orders(a: np.ndarray) -> np.ndarray:
    """For each matrix, an order of its columns in which partial pivoting swamps no row.

    That is their own order, or else the one in which pivoted QR takes them. Each pivot is then
    about the largest in its row as well as its column, so the scales of neither do any harm.
    """
    from scipy import linalg  # slow to import

    n = a.shape[-1]
    stack = a.reshape(-1, n, n)
    sizes, orders = abs(stack).sum(-1), np.tile(np.arange(n), (len(stack), 1))
    factor, pivoted_qr = linalg.get_lapack_funcs(("getrf", "geqp3"), (stack,))
    for index in np.flatnonzero(~is_balanced(sizes) & np.isfinite(sizes).all(-1)):
        matrix, size = stack[index], sizes[index]
        lu, swaps, _ = factor(matrix)
        rows = list(range(n))
        for i, j in enumerate(swaps):
            rows[i], rows[j] = rows[j], rows[i]
        upper = abs(np.triu(lu)).sum(-1)
        if not (abs(np.tril(lu, -1)) @ upper <= size[rows] * _BALANCED).all():
            orders[index] = pivoted_qr(matrix[np.argsort(-size)])[1] - 1
    return orders.reshape(a.shape[:-1])


def reordered(xp: Any, a: Array, orders: Array) -> Array:
    return xp.take_along_axis(a, orders[..., None, :], -1)


def parity(xp: Any, orders: Array) -> Array:
    """The sign of each permutation."""
    inversions = xp.triu(orders[..., None] > orders[..., None, :]).sum((-2, -1))
    return 1 - 2 * (inversions % 2)


def _eliminate(xp: Any, a: Array, b: Array, sizes: Array = None) -> tuple[Array, Array]:
    """The solutions, and which matrices have no zero pivot. The others give NaN."""
    if all_balanced(abs(a).sum(-1) if sizes is None else sizes):
        return _by_partial_pivoting(xp, a, b)
    orders = column_orders(a)
    x, invertible = _by_partial_pivoting(xp, reordered(xp, a, orders), b)
    x = xp.take_along_axis(x, xp.argsort(orders)[..., None], -2)
    return unless_nan(xp, a, x), invertible


def _by_partial_pivoting(xp: Any, a: Array, b: Array) -> tuple[Array, Array]:
    try:
        return xp.linalg.solve(a, b), xp.ones(a.shape[:-2], bool)
    except np.linalg.LinAlgError:
        invertible = xp.linalg.slogdet(a).sign != 0
    mask = invertible[..., None, None]
    x = xp.linalg.solve(xp.where(mask, a, xp.eye(a.shape[-1])), b)
    return xp.where(mask, x, xp.nan), invertible


def unless_nan(xp: Any, a: Array, x: Array) -> Array:
    """OpenBLAS does not divide by a pivot that is NaN, and so leaves wrong, finite numbers."""
    return xp.where(xp.isnan(a).any((-2, -1), keepdims=True), xp.nan, x)


@functools.lru_cache(maxsize=64)
def probe_weights(size: int) -> np.ndarray:
    """Numbers with no pattern that a matrix is likely to share."""
    return np.sin(np.arange(1.0, size + 1) ** 2)


def solve_unless_singular(xp: Any, a: Array, b: Array, eliminate: Function) -> tuple[Array, Array]:
    """Rounding hides most zero pivots, so a system with an arbitrary right side is solved too.

    If every row of `a @ z` cancels to within rounding, then changing the last digits of `a` makes
    `z` a null vector. So no matrix is refused for the scale of its rows or columns.
    """
    sizes = abs(a)
    rows = sizes.sum(-1)
    probe = (rows * probe_weights(a.shape[-1]))[..., None]
    x, invertible = eliminate(xp, a, xp.concatenate([b, probe], -1), rows)
    if a.shape[-1]:
        invertible &= ~(abs(probe) < sizes @ abs(x[..., -1:]) * CANCELLED).all((-2, -1))
    if may_grow(a):
        invertible &= ~has_grown(a, sizes, x[..., -1:], probe)
    return xp.where(invertible[..., None, None], x[..., :-1], xp.nan), invertible


def may_grow(a: Array) -> bool:
    return bool(a.shape[-1] > _FEW_ROWS)


def has_grown(a: Array, sizes: Array, z: Array, probe: Array) -> Array:
    """Whether elimination lost its digits, as the residual of the probe's solution `z` shows."""
    return abs(a @ z - probe).sum((-2, -1)) > (sizes @ abs(z)).sum((-2, -1)) * _LOST


@shared
@in_double
def solve(xp: Any, a: Array, b: Array, strict: bool) -> tuple[Array, Array]:
    return solve_unless_singular(xp, a, b, _eliminate) if strict else _eliminate(xp, a, b)


@shared
@in_double
def slogdet(xp: Any, x: Array) -> tuple[Array, Array]:
    if all_balanced(abs(x).sum(-1)):
        sign, logarithm = xp.linalg.slogdet(x)
    else:
        orders = column_orders(x)
        sign, logarithm = xp.linalg.slogdet(reordered(xp, x, orders))
        sign = sign * parity(xp, orders)
    return xp.where(xp.isnan(logarithm), xp.nan, sign), logarithm


def cofactors_by_inverse(
    xp: Any, x: Array, eliminate: Function, slogdet: Function
) -> tuple[Array, Array]:
    """`det(x) * inv(x).mT`, and for each matrix whether that worked.

    Near a singular matrix both factors are inaccurate, but their errors cancel, as they come from
    the same pivots.
    """
    sign, logarithm = slogdet(xp, x)
    determinant = (sign * xp.exp(logarithm))[..., None, None]
    inverse, _ = eliminate(xp, x, xp.broadcast_to(xp.eye(x.shape[-1], dtype=x.dtype), x.shape))
    result = determinant * inverse.mT
    worked = xp.isfinite(result) & (abs(determinant) >= np.finfo(np.float64).tiny)
    return result, worked.all((-2, -1), keepdims=True)


@_nan_unless_finite
def cofactors_by_svd(xp: Any, x: Array) -> Array:
    u, s, vh = xp.linalg.svd(x)
    terms = (s == 0).astype(int), xp.log(xp.where(s == 0, 1, s))  # zeros are counted apart
    zeros, logarithm = (each.sum(-1, keepdims=True) - each for each in terms)
    others = xp.where(zeros, 0, xp.exp(logarithm))  # each product of all but one
    return xp.linalg.slogdet(u @ vh)[0][..., None, None] * ((u * others[..., None, :]) @ vh).conj()


@shared
@in_double
def cofactors(xp: Any, x: Array) -> Array:
    result, worked = cofactors_by_inverse(xp, x, _eliminate, slogdet)
    return result if worked.all() else xp.where(worked, result, cofactors_by_svd(xp, x))


def _cholesky(xp: Any, x: Array) -> Array:
    """A matrix that is not positive definite gives NaN throughout, and spoils no other."""
    try:
        lower = xp.linalg.cholesky(x)
    except np.linalg.LinAlgError:  # NumPy does not say for which
        return xp.stack([_cholesky(xp, each) for each in x]) if x.ndim > 2 else x * xp.nan
    return lower if xp is np else xp.where(xp.isnan(lower[..., -1:, -1:]), xp.nan, lower)


def _eig(xp: Any, x: Array) -> tuple[Array, Array]:
    values, vectors = (y.astype(np.complex128) for y in xp.linalg.eig(x))
    order = xp.argsort(values, -1, stable=True)
    vectors = xp.take_along_axis(vectors, order[..., None, :], -1)
    return xp.take_along_axis(values, order, -1), vectors


def _qr(xp: Any, x: Array, full: bool) -> tuple[Array, Array]:
    q, r = xp.linalg.qr(x, "complete" if full else "reduced")
    negative = (xp.eye(*r.shape[-2:], dtype=bool) & (r.real < 0)).any(-1, keepdims=True)
    return xp.where(negative.mT, -q, q), xp.triu(xp.where(negative, -r, r))


_FACTORIZATIONS: dict[str, Function] = {
    "cholesky": _cholesky,
    "eig": _eig,
    "eigh": lambda xp, x: tuple(xp.linalg.eigh(x)),
    "eigvals": lambda xp, x: xp.sort(xp.linalg.eigvals(x).astype(np.complex128), -1),
    "eigvalsh": lambda xp, x: xp.linalg.eigvalsh(x),
    "qr": _qr,
    "svd": lambda xp, x, full: tuple(xp.linalg.svd(x, full_matrices=full)),
    "svdvals": lambda xp, x: xp.linalg.svd(x, full_matrices=False, compute_uv=False),
}
shared.update({name: in_double(_nan_unless_finite(f)) for name, f in _FACTORIZATIONS.items()})
