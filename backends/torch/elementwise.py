"""PyTorch's elementwise kernels. What it has not, or gets wrong at an edge, is composed."""

import math
from functools import partial

import numpy as np
import torch
from torch import Tensor

from unified_api.backends.torch.arrays import TORCH_DTYPES
from unified_api.backends.torch.registry import kernel, planner
from unified_api.core import DType, Kernel, TensorSpec, dtypes

_SAME_NAMES = """abs acos acosh add asin asinh atan atan2 atanh bitwise_and bitwise_or bitwise_xor
    bitwise_left_shift bitwise_right_shift ceil copysign cos erf erfc erfinv exp expm1 floor
    hypot log log10 log1p log2 logaddexp logical_and logical_not logical_or logical_xor maximum
    minimum nextafter pow reciprocal round sigmoid signbit sin sqrt tan tanh trunc where"""
_OTHER_NAMES = {
    **{"subtract": "sub", "multiply": "mul", "divide": "div", "negative": "neg"},
    **{"equal": "eq", "not_equal": "ne", "less": "lt", "less_equal": "le"},
    **{"greater": "gt", "greater_equal": "ge", "bitwise_invert": "bitwise_not"},
    **{"conj": "conj_physical", "fractional_pow": "pow"},
}
kernel.update({name: getattr(torch, name) for name in _SAME_NAMES.split()})
kernel.update({ours: getattr(torch, theirs) for ours, theirs in _OTHER_NAMES.items()})
kernel.update({name: getattr(torch.special, name) for name in ("ndtri", "i0e", "i1e")})
kernel.update(relu=partial(torch.clamp, min=0))
UFUNCS = frozenset(kernel.values())  # which take `out`

kernel.update(
    isnan=torch.isnan,
    sign=lambda x: torch.where(x.isnan(), x, torch.sign(x)),
    gammaln=lambda x: torch.where(x == -math.inf, x, torch.lgamma(x)),
    real=torch.real,
    imag=lambda x: x.imag if x.is_complex() else torch.zeros_like(x),
    ndtr=lambda x: (torch.erfc(_widened(x) * -math.sqrt(0.5)) * 0.5).to(x.dtype),
)

# On complex numbers PyTorch's other functions depart from C99 at cuts, infinities and NaN.
COMPLEX_KERNELS = frozenset(
    "add subtract multiply negative conj real imag equal not_equal isnan where astype".split()  # noqa: SIM905
)


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _by_parts(name: str, x: TensorSpec, *_: TensorSpec) -> Kernel | None:
    """PyTorch multiplies a term by 1 + 0j, which makes a NaN of an infinity."""
    if x.dtype not in dtypes.COMPLEX:
        return None
    return lambda *zs: torch.view_as_complex(
        kernel[name](*map(torch.view_as_real, zs)).contiguous()
    )


# These overflow early in PyTorch, so real ones are composed. Complex ones go to NumPy whole.
planner.update(sinh=lambda x: None, cosh=lambda x: None)
planner.update({name: partial(_by_parts, name) for name in ("add", "subtract", "negative")})


@planner
def astype(x: TensorSpec, dtype: DType) -> Kernel:
    target = TORCH_DTYPES[dtype]
    if x.dtype not in dtypes.FLOATING or dtype not in dtypes.INTEGRAL:
        return lambda x: x.to(target, copy=True)
    low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)

    def saturate(x: Tensor) -> Tensor:
        beyond = (x := _widened(x)) >= float(high + 1)  # exact, which `high` is not
        return x.nan_to_num(0).clamp(min=float(low)).to(target).masked_fill(beyond, high)

    return saturate


@planner
def where(mask: TensorSpec, x: TensorSpec, other: TensorSpec) -> Kernel | None:
    """On a CPU PyTorch's own is not vectorized. To mask a gradient, we multiply its bits."""
    if not (x.large and x.dtype in dtypes.FLOATING and mask.shape == x.shape and not other.rank):
        return None
    bits = getattr(torch, f"int{8 * x.dtype.itemsize}")

    def run(mask: Tensor, x: Tensor, other: Tensor) -> Tensor:
        if not x.is_cpu or other.view(bits):
            return torch.where(mask, x, other)
        return mask.view(torch.uint8).to(bits).mul_(x.view(bits)).view(x.dtype)

    return run


@kernel
def floor_divide(a: Tensor, b: Tensor) -> Tensor:
    if not a.is_floating_point():
        divisor, is_safe = _divisor(b)
        return torch.where(is_safe, a // divisor, a * b)
    x, y = _widened(a), _widened(b)
    return torch.where(x.isinf() | y.isinf(), x / y, x // y).to(a.dtype)


@kernel
def remainder(a: Tensor, b: Tensor) -> Tensor:
    if not a.is_floating_point():
        return a % _divisor(b)[0]
    # The vectorized `fmod` gives NaN where the quotient overflows, so that is made small first.
    x, y = _widened(a), _widened(b)
    for share in (1.4, 0.7):
        half = 2.0 ** int(share * math.log2(torch.finfo(x.dtype).max) / 2)
        x = torch.where(x.isinf() | (y == 0), x, torch.fmod(x, y * half * half))
    return torch.copysign(x % y, y).to(a.dtype)


def _divisor(b: Tensor) -> tuple[Tensor, Tensor]:
    """Integers with 1 in place of 0 and -1, on which a processor may trap, and where they stand."""
    is_safe = (b > 0) | (b < -1) if b.is_signed() else b > 0
    return torch.where(is_safe, b, 1), is_safe


@kernel
def chain_product(step: Tensor, slope: Tensor, x: Tensor, forward: bool) -> Tensor:
    """On a CPU, a sum is the quickest way to see that `x` has no infinity."""
    if x.is_cpu and x.shape == slope.shape and math.isfinite((x.sum() if x.ndim else x).item()):
        return step * slope
    vanishes = step.isfinite() if forward else step == 0
    return torch.where(vanishes & x.isinf() & slope.isinf(), 0, step * slope)


@planner
def tanh_backward(g: TensorSpec, x: TensorSpec, y: TensorSpec) -> Kernel | None:
    def run(g: Tensor, x: Tensor, y: Tensor) -> Tensor:
        cosh = torch.cosh(x)
        return (g / cosh).div_(cosh)

    return run if x.dtype not in dtypes.HALF and x.shape == y.shape else None
