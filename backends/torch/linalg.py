"""PyTorch's solvers and factorizations, under the rules of `shared/linalg.py`."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor, linalg

from unified_api.backends.shared import linalg as shared
from unified_api.backends.shared.linalg import CANCELLED, probe_weights
from unified_api.backends.torch.arrays import from_numpy, to_numpy
from unified_api.backends.torch.registry import kernel
from unified_api.core import Kernel

_WIDER = {torch.float32: torch.float64, torch.complex64: torch.complex128}
_NARROWER = {wide: narrow for narrow, wide in _WIDER.items()}


def _in_double(function: Kernel) -> Kernel:
    """From a function that gives a tuple, the kernel. An op with one output gives that alone."""

    @functools.wraps(function)
    def run(*tensors: Tensor, **attrs: Any) -> Any:
        if wide := _WIDER.get(tensors[0].dtype):
            ys = function(*[x.to(wide) for x in tensors], **attrs)
            ys = [y.to(_NARROWER.get(y.dtype, y.dtype)) for y in ys]
        else:
            ys = function(*tensors, **attrs)
        return ys if len(ys) > 1 else ys[0]

    return run


def _nan_unless(ok: Tensor, y: Tensor) -> Tensor:
    return torch.where(ok.reshape(ok.shape + (1,) * (y.ndim - ok.ndim)), y, torch.nan)


@functools.lru_cache(maxsize=64)
def _weights(size: int, device: Any) -> Tensor:
    return from_numpy(probe_weights(size), device)


def _column_orders(a: Tensor, rows: Tensor) -> Tensor | None:
    """Those of NumPy's kernels, given the sizes of the rows. `None` if the rows are balanced."""
    if shared.all_balanced(rows, to_numpy):
        return None
    with np.errstate(all="ignore"):
        return from_numpy(shared.column_orders(to_numpy(a)), a.device)


@kernel
@_in_double
def solve(a: Tensor, b: Tensor, strict: bool) -> tuple[Tensor, Tensor]:
    sizes = a.abs()
    rows = sizes.sum(-1)
    if strict:
        probe = (rows * _weights(a.shape[-1], a.device)).unsqueeze(-1)
        b = torch.cat([b, probe], -1)
    if (orders := _column_orders(a, rows)) is None:
        x, zero_pivot = linalg.solve_ex(a, b)
    else:
        x, zero_pivot = linalg.solve_ex(a.take_along_dim(orders[..., None, :], -1), b)
        x = x.take_along_dim(orders.argsort()[..., None], -2)
    invertible = zero_pivot.logical_not()
    if strict:
        x, z = x.split_with_sizes((x.shape[-1] - 1, 1), -1)
        invertible &= ~(probe.abs() < sizes @ z.abs() * CANCELLED).all((-2, -1))
        if shared.may_grow(a):
            invertible &= ~shared.has_grown(a, sizes, z, probe)
    if orders is None and a.ndim == 2 and invertible:
        return x, invertible  # in half the ops, which is what counts in a loop
    return _nan_unless(invertible & ~a.isnan().any((-2, -1)), x), invertible


def _slogdet(x: Tensor) -> Any:
    """Unless a matrix is stored by columns, PyTorch factors its transpose, with other pivots."""
    return linalg.slogdet(x.mT.contiguous().mT)


@kernel
@_in_double
def slogdet(x: Tensor) -> tuple[Tensor, Tensor]:
    if (orders := _column_orders(x, x.abs().sum(-1))) is None:
        sign, logarithm = _slogdet(x)
    else:
        sign, logarithm = _slogdet(x.take_along_dim(orders[..., None, :], -1))
        sign = sign * shared.parity(torch, orders)
    known = ~(logarithm.isnan() | x.isnan().any((-2, -1)))
    return _nan_unless(known, sign), _nan_unless(known, logarithm)


@kernel
@_in_double
def solve_triangular(a: Tensor, b: Tensor, lower: bool) -> tuple[Tensor]:
    known = a.diagonal(0, -2, -1).all(-1) & ~(a.tril() if lower else a.triu()).isnan().any((-2, -1))
    return (_nan_unless(known, linalg.solve_triangular(a, b, upper=not lower)),)


def _factorize(function: Kernel, x: Tensor, **attrs: Any) -> list[Tensor]:
    finite = x.isfinite().all((-2, -1))
    x = torch.where(finite[..., None, None], x, torch.eye(*x.shape[-2:], device=x.device).to(x))
    return [_nan_unless(finite, y) for y in function(x, **attrs)]


def _cholesky(x: Tensor) -> list[Tensor]:
    lower, failure = linalg.cholesky_ex(x)
    return [_nan_unless(failure == 0, lower)]


def _qr(x: Tensor, full: bool) -> tuple[Tensor, Tensor]:
    q, r = linalg.qr(x, "complete" if full else "reduced")
    negative = (r.real < 0).tril().triu().any(-1, keepdim=True)
    return torch.where(negative.mT, -q, q), torch.where(negative, -r, r).triu()


_FACTORIZATIONS: dict[str, Kernel] = {
    "cholesky": _cholesky,
    "eigh": linalg.eigh,
    "qr": _qr,
    "svd": lambda x, full: linalg.svd(x, full),
}
kernel.update({n: _in_double(functools.partial(_factorize, f)) for n, f in _FACTORIZATIONS.items()})
