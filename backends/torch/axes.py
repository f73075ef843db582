"""PyTorch's kernels that work along axes: reductions, sorting, products and Fourier transforms."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from unified_api.backends.torch.arrays import from_numpy, to_numpy
from unified_api.backends.torch.registry import kernel, planner
from unified_api.core import Ints, Kernel, TensorSpec, dtypes


def _plan_reduction(
    reduce: Callable[..., Tensor], _: TensorSpec, axes: Ints, keepdims: bool
) -> Kernel:
    """Return a kernel that applies `reduce` along `axes`, or copies if there are no axes."""
    # PyTorch would take an empty tuple to mean all axes.
    return (lambda x: reduce(x, axes, keepdims)) if axes else torch.clone


def _sum(x: Tensor, axes: Ints, keepdims: bool) -> Tensor:
    return x.sum(axes, keepdims, dtype=x.dtype)


def _arg_reduce(find: Callable[..., Tensor], x: Tensor, axes: Ints, keepdims: bool) -> Tensor:
    """Run `argmax` or `argmin` over `axes`, which are either one axis or all of them."""
    axis = axes[0] if len(axes) == 1 else None
    return find(_orderable(x), axis, keepdims)


def _orderable(x: Tensor) -> Tensor:
    """View booleans as integers, since PyTorch does not order booleans in every op."""
    return x.view(torch.uint8) if x.dtype is torch.bool else x


_REDUCTIONS = {
    "sum": _sum,
    "max": torch.amax,
    "min": torch.amin,
    "any": torch.any,
    "all": torch.all,
}
planner.update({name: partial(_plan_reduction, reduce) for name, reduce in _REDUCTIONS.items()})
kernel.update(
    argmax=partial(_arg_reduce, torch.argmax),
    argmin=partial(_arg_reduce, torch.argmin),
    cumulative_sum=lambda x, axis: x.cumsum(axis, dtype=x.dtype),
    argsort=lambda x, axis: _orderable(x).argsort(dim=axis, stable=True),
)


def _fourier_transform(name: str, x: Tensor, n: int, axis: int, norm: str) -> Tensor:
    if x.isnan().any():  # which results a NaN reaches depends on the algorithm, so use NumPy's
        return from_numpy(getattr(np.fft, name)(to_numpy(x), n, axis, norm), x.device)
    return getattr(torch.fft, name)(x, n, axis, norm)


kernel.update(
    {name: partial(_fourier_transform, name) for name in ("fft", "ifft", "rfft", "irfft")}
)


@planner
def softmax(x: TensorSpec, axes: Ints) -> Kernel | None:
    return partial(torch.softmax, dim=axes[0]) if len(axes) == 1 else None


@planner
def matmul(a: TensorSpec, b: TensorSpec, flip_a: bool, flip_b: bool) -> Kernel:
    """Plan a matrix product. `flip_a` and `flip_b` say which factors to transpose first."""
    product: Kernel = torch.mm if a.rank == b.rank == 2 else torch.matmul
    if a.dtype in dtypes.HALF:  # PyTorch may round the partial sums to half precision
        product = lambda x, y: torch.matmul(x.float(), y.float()).to(x.dtype)
    if flip_a or flip_b:
        return lambda x, y: product(x.mT if flip_a else x, y.mT if flip_b else y)
    return product
