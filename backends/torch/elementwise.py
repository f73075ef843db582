"""PyTorch's elementwise kernels.

Most are PyTorch's own functions. Where one of those is slow, or is wrong at an edge such as NaN or
overflow, the kernel is composed here. A composite that is not registered runs as its definition.
"""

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

# The kernels that take `out`, which may be one of their inputs.
_UFUNCS_BY_NAME = {
    **{name: getattr(torch, name) for name in _SAME_NAMES.split()},
    **{name: getattr(torch.special, name) for name in ("ndtri", "i0e", "i1e")},
    "subtract": torch.sub,
    "multiply": torch.mul,
    "divide": torch.div,
    "negative": torch.neg,
    "equal": torch.eq,
    "not_equal": torch.ne,
    "less": torch.lt,
    "less_equal": torch.le,
    "greater": torch.gt,
    "greater_equal": torch.ge,
    "bitwise_invert": torch.bitwise_not,
    "conj": torch.conj_physical,
    "fractional_pow": torch.pow,
    "relu": partial(torch.clamp, min=0),
}
UFUNCS = frozenset(_UFUNCS_BY_NAME.values())

kernel.update(
    _UFUNCS_BY_NAME,
    isnan=torch.isnan,
    sign=lambda x: torch.where(x.isnan(), x, torch.sign(x)),
    gammaln=lambda x: torch.where(x == -math.inf, x, torch.lgamma(x)),
    real=torch.real,
    imag=lambda x: x.imag if x.is_complex() else torch.zeros_like(x),
    ndtr=lambda x: (torch.erfc(_at_least_float32(x) * -math.sqrt(0.5)) * 0.5).to(x.dtype),
)

# The elementwise ops that run on PyTorch for complex numbers. The others run on NumPy, since
# PyTorch departs from C99 at branch cuts, infinities and NaN.
COMPLEX_KERNELS = frozenset(
    "add subtract multiply negative conj real imag equal not_equal isnan where astype".split()  # noqa: SIM905
)

# `remainder` first reduces by the divisor times these powers of the dtype's largest number.
_REDUCTION_POWERS = (1.4, 0.7)


def _at_least_float32(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _plan_on_real_parts(name: str, x: TensorSpec, *_: TensorSpec) -> Kernel | None:
    """Plan a complex sum, difference or negation as the same op on pairs of real numbers.

    PyTorch would multiply a term by `1 + 0j`, which turns an infinity into NaN.
    """
    if x.dtype not in dtypes.COMPLEX:
        return None

    def run(*operands: Tensor) -> Tensor:
        pairs = kernel[name](*map(torch.view_as_real, operands))
        return torch.view_as_complex(pairs.contiguous())

    return run


planner.update(
    {name: partial(_plan_on_real_parts, name) for name in ("add", "subtract", "negative")}
)
# PyTorch's `sinh` and `cosh` overflow early, so real inputs run the definitions. These entries keep
# lowering from expanding the ops, so that complex inputs can go to NumPy's own functions.
planner.update(sinh=lambda x: None, cosh=lambda x: None)


@planner
def astype(x: TensorSpec, dtype: DType) -> Kernel:
    """Plan a conversion. From floats to integers, NaN gives 0 and other values saturate."""
    target = TORCH_DTYPES[dtype]
    if x.dtype not in dtypes.FLOATING or dtype not in dtypes.INTEGRAL:
        return lambda x: x.to(target, copy=True)
    low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)

    def saturate(x: Tensor) -> Tensor:
        x = _at_least_float32(x)
        is_too_high = x >= float(high + 1)  # a power of 2, so it is exact where `high` may not be
        return x.nan_to_num(0).clamp(min=float(low)).to(target).masked_fill(is_too_high, high)

    return saturate


@planner
def where(mask: TensorSpec, x: TensorSpec, other: TensorSpec) -> Kernel | None:
    """Plan `where(mask, x, 0)`, which gradients often have, as a product of the mask and x's bits.

    On a CPU, PyTorch's own `where` is not vectorized.
    """
    is_large_float = x.large and x.dtype in dtypes.FLOATING
    if not is_large_float or mask.shape != x.shape or other.rank:
        return None
    bits = getattr(torch, f"int{8 * x.dtype.itemsize}")

    def run(mask: Tensor, x: Tensor, other: Tensor) -> Tensor:
        if not x.is_cpu or other.view(bits):  # only +0.0 has no bit set
            return torch.where(mask, x, other)
        return mask.view(torch.uint8).to(bits).mul_(x.view(bits)).view(x.dtype)

    return run


@kernel
def floor_divide(a: Tensor, b: Tensor) -> Tensor:
    """Return `a // b`. An integer divided by 0 gives 0, as in NumPy."""
    if not a.is_floating_point():
        divisor, is_safe = _safe_divisor(b)
        return torch.where(is_safe, a // divisor, a * b)  # `a * b` is the result for 0 and for -1
    x, y = _at_least_float32(a), _at_least_float32(b)
    # With an infinity, the Array API standard asks for the plain quotient.
    return torch.where(x.isinf() | y.isinf(), x / y, x // y).to(a.dtype)


@kernel
def remainder(a: Tensor, b: Tensor) -> Tensor:
    """Return `a % b`, which has the sign of `b`. An integer modulo 0 gives 0, as in NumPy."""
    if not a.is_floating_point():
        divisor, _ = _safe_divisor(b)
        return a % divisor
    # The vectorized `fmod` gives NaN where the quotient overflows. Reducing `x` by the divisor
    # times a large power of 2 keeps each quotient in range, and does not change the remainder.
    x, y = _at_least_float32(a), _at_least_float32(b)
    for power in _REDUCTION_POWERS:
        # The factor is applied as two square roots, since it may itself be out of range.
        root = 2.0 ** int(power * math.log2(torch.finfo(x.dtype).max) / 2)
        x = torch.where(x.isinf() | (y == 0), x, torch.fmod(x, y * root * root))
    return torch.copysign(x % y, y).to(a.dtype)


def _safe_divisor(b: Tensor) -> tuple[Tensor, Tensor]:
    """Return integer divisors with 1 in place of 0 and -1, and a mask of the other divisors.

    A processor may trap on a division by either of the two.
    """
    is_safe = (b > 0) | (b < -1) if b.is_signed() else b > 0
    return torch.where(is_safe, b, 1), is_safe


@kernel
def chain_product(seed: Tensor, derivative: Tensor, x: Tensor, forward: bool) -> Tensor:
    """Return the chain rule's `seed * derivative`, where `seed` is a tangent or a cotangent.

    Where both the derivative and the operand `x` that it comes from are infinite, the result is 0
    for a cotangent of 0 and, with `forward`, for any finite tangent.
    """
    if x.is_cpu and x.shape == derivative.shape:
        total = x.sum() if x.ndim else x  # the quickest way to see that `x` has no infinity
        if math.isfinite(total.item()):
            return seed * derivative
    vanishes = seed.isfinite() if forward else seed == 0
    return torch.where(vanishes & x.isinf() & derivative.isinf(), 0, seed * derivative)


@planner
def tanh_backward(g: TensorSpec, x: TensorSpec, y: TensorSpec) -> Kernel | None:
    """Plan the gradient of `y = tanh(x)`, which is `g / cosh(x) ** 2` for the cotangent `g`."""

    def run(g: Tensor, x: Tensor, y: Tensor) -> Tensor:
        cosh = torch.cosh(x)
        return (g / cosh).div_(cosh)

    return run if x.dtype not in dtypes.HALF and x.shape == y.shape else None
