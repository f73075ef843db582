"""PyTorch's kernels for linear systems, determinants and factorizations.

They follow the method of `shared/linalg.py`, in double precision. The rare steps for a badly scaled
or nearly singular matrix reuse the NumPy code there. An array's leading axes are a stack.
"""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor, linalg

from unified_api.backends.shared import equilibration, singularity
from unified_api.backends.shared.equilibration import Scales
from unified_api.backends.shared.linalg import is_singular
from unified_api.backends.torch.arrays import from_numpy, to_numpy
from unified_api.backends.torch.registry import kernel
from unified_api.core import Kernel

_WIDER = {torch.float32: torch.float64, torch.complex64: torch.complex128}
_NARROWER = {wide: narrow for narrow, wide in _WIDER.items()}


def _in_double(function: Kernel) -> Kernel:
    """Make a kernel that runs `function` in double precision, and rounds its results back.

    `function` always returns a sequence. If that has one tensor, the kernel returns the tensor.
    """

    @functools.wraps(function)
    def run(*tensors: Tensor, **attrs: Any) -> Any:
        wide = _WIDER.get(tensors[0].dtype)
        if wide is None:
            outputs = function(*tensors, **attrs)
        else:
            outputs = function(*[x.to(wide) for x in tensors], **attrs)
            outputs = [y.to(_NARROWER.get(y.dtype, y.dtype)) for y in outputs]
        return outputs if len(outputs) > 1 else outputs[0]

    return run


def _nan_unless(ok: Tensor, y: Tensor) -> Tensor:
    """Return `y` with NaN throughout the result of each matrix for which `ok` is false."""
    return torch.where(ok.reshape(ok.shape + (1,) * (y.ndim - ok.ndim)), y, torch.nan)


def _has_nan(a: Tensor) -> Tensor:
    return a.isnan().any((-2, -1))


@functools.lru_cache(maxsize=64)
def _probe_weights(size: int, device: Any) -> Tensor:
    return from_numpy(singularity.probe_weights(size), device)


def _is_doubtful(magnitudes: Tensor, largest: Tensor) -> Tensor:
    """Return for each matrix whether it may need scaling, as a diagonal entry is small or NaN.

    `magnitudes` is `abs(a)`, and `largest` is the maximum of each matrix in it.
    """
    return ~(magnitudes.diagonal(0, -2, -1).amin(-1) * equilibration.SMALL_RATIO >= largest)


def _find_scales(magnitudes: Tensor) -> Scales | None:
    """Return row and column scales for a stack of `abs(a)`, or `None` if no matrix needs any."""
    with np.errstate(all="ignore"):
        scales = equilibration.find_scales(to_numpy(magnitudes))
    if scales is None:
        return None
    return Scales(*[from_numpy(x, magnitudes.device) for x in scales])


def _eliminate(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Return the solutions by partial pivoting, and which matrices have no zero pivot."""
    x, zero_pivot = linalg.solve_ex(a, b)
    return x, zero_pivot.logical_not()


def _eliminate_and_check(
    a: Tensor, b: Tensor, magnitudes: Tensor, largest: Tensor
) -> tuple[Tensor, Tensor]:
    """Do as `_eliminate` does, but count a matrix as singular if it fails `singularity`'s tests.

    The tests look at the solution for an extra right side, the probe.
    """
    size = a.shape[-1]
    probe = _probe_weights(size, a.device) * (largest[..., None, None] if a.ndim > 2 else largest)
    solutions, invertible = _eliminate(a, torch.cat([b, probe], -1))
    x, probed = solutions.split_with_sizes((b.shape[-1], 1), -1)
    peak = probed.abs().amax((-2, -1))
    suspicious = peak > singularity.SUSPICIOUS_SIZE
    if suspicious.any():
        right = probed / peak[..., None, None]
        with np.errstate(all="ignore"):
            singular = is_singular(*map(to_numpy, (a, largest, right)))
        invertible &= ~(suspicious & from_numpy(np.asarray(singular), a.device))
    if size > singularity.MAX_ROWS_WITHOUT_GROWTH:
        invertible &= ~singularity.has_lost_digits(a, magnitudes, probe, probed)
    return x, invertible


def _solve_carefully(a: Tensor, b: Tensor, strict: bool) -> tuple[Tensor, Tensor]:
    """Run `solve` on matrices that may be badly scaled, or may hold NaN."""
    scales = _find_scales(a.abs())
    if scales is not None:
        a, b = scales.apply(a), b * scales.rows[..., None]
    if strict:
        magnitudes = a.abs()
        x, invertible = _eliminate_and_check(a, b, magnitudes, magnitudes.amax((-2, -1)))
    else:
        x, invertible = _eliminate(a, b)
    if scales is not None:
        if strict:
            x = equilibration.refined(torch, x, _eliminate(a, b - a @ x)[0])
        x = x * scales.columns[..., None]
    return _nan_unless(invertible & ~_has_nan(a), x), invertible


@kernel
@_in_double
def solve(a: Tensor, b: Tensor, strict: bool) -> tuple[Tensor, Tensor]:
    """Return the solutions of `a @ x = b`, and whether each matrix is invertible.

    A matrix with a zero pivot gives NaN. If `strict`, so does one that is singular within rounding.
    """
    if not a.numel():
        return _eliminate(a, b)
    magnitudes = a.abs()
    is_single = a.ndim == 2
    largest = magnitudes.max() if is_single else magnitudes.amax((-2, -1))
    if is_single:
        # Small systems are solved in loops, and Python compares a few numbers sooner than PyTorch.
        smallest = min(magnitudes.diagonal().tolist())
        if not smallest * equilibration.SMALL_RATIO >= largest.item():
            return _solve_carefully(a, b, strict)
    x, invertible = _eliminate_and_check(a, b, magnitudes, largest) if strict else _eliminate(a, b)
    if is_single:
        return (x if invertible else _nan_unless(invertible, x)), invertible
    x = _nan_unless(invertible, x)
    # A large stack usually has a few doubtful matrices. Only those are solved again.
    doubtful = _is_doubtful(magnitudes, largest)
    if doubtful.any():
        x[doubtful], invertible[doubtful] = _solve_carefully(a[doubtful], b[doubtful], strict)
    return x, invertible


@kernel
@_in_double
def slogdet(x: Tensor) -> tuple[Tensor, Tensor]:
    magnitudes, scales = x.abs(), None
    if x.numel() and _is_doubtful(magnitudes, magnitudes.amax((-2, -1))).any():
        scales = _find_scales(magnitudes)
    scaled = x if scales is None else scales.apply(x)
    # Unless a matrix is stored by columns, PyTorch factors its transpose, which has other pivots.
    sign, logarithm = linalg.slogdet(scaled.mT.contiguous().mT)
    if scales is not None:
        logarithm = logarithm - scales.log_determinant(torch)
    known = ~(logarithm.isnan() | _has_nan(x))
    return _nan_unless(known, sign), _nan_unless(known, logarithm)


@kernel
@_in_double
def solve_triangular(a: Tensor, b: Tensor, lower: bool) -> tuple[Tensor]:
    triangle = a.tril() if lower else a.triu()
    known = a.diagonal(0, -2, -1).all(-1) & ~_has_nan(triangle)
    return (_nan_unless(known, linalg.solve_triangular(a, b, upper=not lower)),)


def _factorize(function: Kernel, x: Tensor, **attrs: Any) -> list[Tensor]:
    """Run a factorization, with NaN throughout for a matrix that holds NaN or infinity.

    LAPACK may fail on such values, ignore them or never return, so it gets an identity instead.
    """
    finite = x.isfinite().all((-2, -1))
    identity = torch.eye(*x.shape[-2:], device=x.device).to(x)
    x = torch.where(finite[..., None, None], x, identity)
    return [_nan_unless(finite, y) for y in function(x, **attrs)]


def _cholesky(x: Tensor) -> list[Tensor]:
    """Return the lower factors, with NaN throughout for a matrix that is not positive definite."""
    lower, failure = linalg.cholesky_ex(x)
    return [_nan_unless(failure == 0, lower)]


def _qr(x: Tensor, full: bool) -> tuple[Tensor, Tensor]:
    """Return `Q` and `R`, with signs such that the diagonal of `R` is not negative."""
    q, r = linalg.qr(x, "complete" if full else "reduced")
    negative_on_diagonal = (r.real < 0).tril().triu()
    negative_rows = negative_on_diagonal.any(-1, keepdim=True)
    return torch.where(negative_rows.mT, -q, q), torch.where(negative_rows, -r, r).triu()


_FACTORIZATIONS: dict[str, Kernel] = {
    "cholesky": _cholesky,
    "eigh": linalg.eigh,
    "qr": _qr,
    "svd": lambda x, full: linalg.svd(x, full),
}
for _name, _function in _FACTORIZATIONS.items():
    kernel[_name] = _in_double(functools.partial(_factorize, _function))
