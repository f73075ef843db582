"""The linear algebra kernels that call LAPACK through a NumPy-like module, `xp`.

NumPy always calls LAPACK in double precision, so every backend does. Otherwise backends would
differ by the condition number times float32's rounding, and on which matrices are singular.

The factorizations serve both NumPy and JAX. `solve`, `slogdet` and `cofactors` branch on values, so
they serve only NumPy, and the other backends have their own versions of the same method: scale the
matrix if it needs that (`equilibration.py`), eliminate with partial pivoting, and test whether the
matrix was singular (`singularity.py`). Leading axes are a stack of matrices.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from unified_api.backends.shared import equilibration, singularity
from unified_api.backends.shared.registry import shared
from unified_api.core import Array, dtypes

ArrayFunction = Callable[..., Any]

_SINGLE_PRECISION = {"f": np.float32, "c": np.complex64, "b": np.bool}  # by the dtype's kind


def in_double(function: ArrayFunction) -> ArrayFunction:
    """Wrap `function(xp, *arrays)` to run in double precision, and round its results back."""

    @functools.wraps(function)
    def run(xp: Any, *arrays: Array, **attrs: Any) -> Any:
        if dtypes.real_dtype(arrays[0].dtype) == dtypes.float64:
            return function(xp, *arrays, **attrs)
        wide = [x.astype(np.promote_types(x.dtype, np.float64)) for x in arrays]
        result = function(xp, *wide, **attrs)
        return _map_outputs(lambda y: y.astype(_SINGLE_PRECISION[y.dtype.kind]), result)

    return run


def _map_outputs(function: ArrayFunction, result: Any) -> Any:
    """Apply `function` to a kernel's result, which is one array or a tuple of arrays."""
    return tuple(map(function, result)) if isinstance(result, tuple) else function(result)


def _nan_unless_finite(function: ArrayFunction) -> ArrayFunction:
    """Wrap a factorization so that a matrix that holds NaN or infinity gives NaN throughout.

    LAPACK may fail on such values, ignore them or never return, so it gets an identity instead.
    """

    @functools.wraps(function)
    def run(xp: Any, x: Array, **attrs: Any) -> Any:
        finite = xp.isfinite(x).all((-2, -1))

        def where_finite(y: Array, otherwise: Any) -> Array:
            mask = finite.reshape(finite.shape + (1,) * (y.ndim - finite.ndim))
            return xp.where(mask, y, otherwise)

        result = function(xp, where_finite(x, xp.eye(*x.shape[-2:])), **attrs)
        return _map_outputs(lambda y: where_finite(y, xp.nan), result)

    return run


def propagate_nan(xp: Any, a: Array, x: Array) -> Array:
    """Return the solutions `x`, with NaN for each matrix in `a` that holds a NaN.

    OpenBLAS does not divide by a pivot that is NaN, and so leaves wrong, finite numbers.
    """
    return xp.where(xp.isnan(a).any((-2, -1), keepdims=True), xp.nan, x)


def _has_large_diagonals(magnitudes: Array, largest: Array) -> bool:
    """Return whether every matrix passes `equilibration.has_large_diagonal`."""
    if magnitudes.ndim > 2:
        return bool(equilibration.has_large_diagonal(magnitudes, largest).all())
    # Small systems are solved in loops, and Python finds a short list's minimum sooner than NumPy.
    return bool(min(magnitudes.diagonal().tolist()) * equilibration.SMALL_RATIO >= largest)


def _eliminate(a: Array, b: Array) -> tuple[Array, Array]:
    """Return the solutions by partial pivoting, and which matrices have no zero pivot.

    A matrix with a zero pivot gives NaN.
    """
    try:
        return np.linalg.solve(a, b), np.ones(a.shape[:-2], bool)
    except np.linalg.LinAlgError:  # NumPy does not say which matrix failed
        invertible = np.linalg.slogdet(a).sign != 0
    mask = invertible[..., None, None]
    x = np.linalg.solve(np.where(mask, a, np.eye(a.shape[-1])), b)
    return np.where(mask, x, np.nan), invertible


def is_singular(a: Array, largest: Array, right: Array) -> Array:
    """Return for each NumPy matrix whether it is within rounding of a singular matrix.

    `largest` is each matrix's largest magnitude, and `right` is a suspected null vector. The test
    needs a solve with the transpose, which is factored anew since NumPy keeps no factors. If that
    meets a pivot of exactly 0, the matrix is singular too.
    """
    left, invertible = _eliminate(a.mT, singularity.transposed_probe(largest, right))
    return ~invertible | singularity.is_singular(a, largest, left, right)


def _eliminate_and_check(
    a: Array, b: Array, magnitudes: Array, largest: Array
) -> tuple[Array, Array]:
    """Do as `_eliminate` does, but count a matrix as singular if it fails `singularity`'s tests.

    The tests look at the solution for an extra right side, the probe. `magnitudes` is `abs(a)`, and
    `largest` is the maximum of each matrix in it.
    """
    size = a.shape[-1]
    probe = singularity.probe_weights(size) * largest[..., None, None]
    solutions, invertible = _eliminate(a, np.concatenate([b, probe], -1))
    x, probed = solutions[..., :-1], solutions[..., -1:]
    peak = abs(probed).max((-2, -1))
    suspicious = peak > singularity.SUSPICIOUS_SIZE
    if suspicious.any():
        right = probed / peak[..., None, None]
        invertible &= ~(suspicious & is_singular(a, largest, right))
    if size > singularity.MAX_ROWS_WITHOUT_GROWTH:
        invertible &= ~singularity.has_lost_digits(a, magnitudes, probe, probed)
    return np.where(invertible[..., None, None], x, np.nan), invertible


def _solve_carefully(a: Array, b: Array, strict: bool) -> tuple[Array, Array]:
    """Run `solve` on matrices that may be badly scaled, or may hold NaN."""
    scales = equilibration.find_scales(abs(a))
    if scales is not None:
        a, b = scales.apply(a), b * scales.rows[..., None]
    if strict:
        magnitudes = abs(a)
        x, invertible = _eliminate_and_check(a, b, magnitudes, magnitudes.max((-2, -1)))
    else:
        x, invertible = _eliminate(a, b)
    if scales is not None:
        if strict:
            x = equilibration.refined(np, x, _eliminate(a, b - a @ x)[0])
        x = x * scales.columns[..., None]
    return propagate_nan(np, a, x), invertible


@shared
@in_double
def solve(xp: Any, a: Array, b: Array, strict: bool) -> tuple[Array, Array]:
    """Return the solutions of `a @ x = b`, and whether each matrix is invertible.

    A matrix with a zero pivot gives NaN. If `strict`, so does one that is singular within rounding.
    """
    if not a.size:
        return b.copy(), np.ones(a.shape[:-2], bool)
    magnitudes = abs(a)
    largest = magnitudes.max((-2, -1))
    if a.ndim == 2 and not _has_large_diagonals(magnitudes, largest):
        return _solve_carefully(a, b, strict)
    x, invertible = _eliminate_and_check(a, b, magnitudes, largest) if strict else _eliminate(a, b)
    if a.ndim > 2:
        # A large stack usually has a few matrices that may need scaling. Only those are redone.
        doubtful = ~equilibration.has_large_diagonal(magnitudes, largest)
        if doubtful.any():
            x[doubtful], invertible[doubtful] = _solve_carefully(a[doubtful], b[doubtful], strict)
    return x, invertible


@shared
@in_double
def slogdet(xp: Any, x: Array) -> tuple[Array, Array]:
    magnitudes, scales = abs(x), None
    if x.size and not _has_large_diagonals(magnitudes, magnitudes.max((-2, -1))):
        scales = equilibration.find_scales(magnitudes)
    if scales is None:
        sign, logarithm = np.linalg.slogdet(x)
    else:
        sign, logarithm = np.linalg.slogdet(scales.apply(x))
        logarithm = logarithm - scales.log_determinant(np)
    return np.where(np.isnan(logarithm), np.nan, sign), logarithm


def cofactors_by_inverse(
    xp: Any, x: Array, solve: ArrayFunction, slogdet: ArrayFunction
) -> tuple[Array, Array]:
    """Return `det(x) * inv(x).mT` by a backend's two kernels, and for which matrices that worked.

    Near a singular matrix both factors are inaccurate, but their errors cancel, since they come
    from the same pivots.
    """
    sign, logarithm = slogdet(xp, x)
    determinant = (sign * xp.exp(logarithm))[..., None, None]
    identity = xp.broadcast_to(xp.eye(x.shape[-1], dtype=x.dtype), x.shape)
    inverse, _ = solve(xp, x, identity, strict=False)
    result = determinant * inverse.mT
    worked = xp.isfinite(result) & (abs(determinant) >= np.finfo(np.float64).tiny)
    return result, worked.all((-2, -1), keepdims=True)


@_nan_unless_finite
def cofactors_by_svd(xp: Any, x: Array) -> Array:
    """Return the cofactors by a method that is slower, but works at singular matrices too."""
    u, s, vh = xp.linalg.svd(x)

    def sum_of_others(terms: Array) -> Array:
        return terms.sum(-1, keepdims=True) - terms

    # The cofactors of `diag(s)` are the products of all the values but one. They are summed as
    # logarithms, which cannot overflow, and the zeros are counted separately.
    other_zeros = sum_of_others((s == 0).astype(int))
    logarithms = sum_of_others(xp.log(xp.where(s == 0, 1, s)))
    products = xp.where(other_zeros, 0, xp.exp(logarithms))
    phase = xp.linalg.slogdet(u @ vh).sign[..., None, None]
    return phase * ((u * products[..., None, :]) @ vh).conj()


@shared
@in_double
def cofactors(xp: Any, x: Array) -> Array:
    """Return the matrices of cofactors: from the inverse where that works, and else by an SVD."""
    result, worked = cofactors_by_inverse(xp, x, solve, slogdet)
    return result if worked.all() else xp.where(worked, result, cofactors_by_svd(xp, x))


def _cholesky(xp: Any, x: Array) -> Array:
    """Return the lower factors, with NaN throughout for a matrix that is not positive definite."""
    try:
        lower = xp.linalg.cholesky(x)
    except np.linalg.LinAlgError:  # NumPy does not say which matrix failed
        return xp.stack([_cholesky(xp, each) for each in x]) if x.ndim > 2 else x * xp.nan
    if xp is np:
        return lower
    return xp.where(xp.isnan(lower[..., -1:, -1:]), xp.nan, lower)  # JAX fills one triangle


def _eig(xp: Any, x: Array) -> tuple[Array, Array]:
    """Return the eigenvalues in sorted order and their vectors, both always complex."""
    values, vectors = (y.astype(np.complex128) for y in xp.linalg.eig(x))
    order = xp.argsort(values, -1, stable=True)
    vectors = xp.take_along_axis(vectors, order[..., None, :], -1)
    return xp.take_along_axis(values, order, -1), vectors


def _qr(xp: Any, x: Array, full: bool) -> tuple[Array, Array]:
    """Return `Q` and `R`, with signs such that the diagonal of `R` is not negative."""
    q, r = xp.linalg.qr(x, "complete" if full else "reduced")
    on_diagonal = xp.eye(*r.shape[-2:], dtype=bool)
    negative_rows = (on_diagonal & (r.real < 0)).any(-1, keepdims=True)
    return xp.where(negative_rows.mT, -q, q), xp.triu(xp.where(negative_rows, -r, r))


_FACTORIZATIONS: dict[str, ArrayFunction] = {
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
