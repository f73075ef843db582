"""Elementwise kernels for the cases in which NumPy's own function is slow, or wrong at an edge.

Each *planner* takes an op's input specs, and returns a special kernel if they need one. For other
specs it returns `None`, and the op then runs as a shared kernel, as NumPy's function, or as its
definition.
"""

import contextvars
import math
from typing import Any

import numpy as np

from unified_api.backends.numpy.kernels import planner, takes_out
from unified_api.core import Array, DType, Kernel, TensorSpec, dtypes
from unified_api.core.spec import broadcasts_to

# A context in which NumPy raises `FloatingPointError` for `0 * inf`.
_raise_on_invalid = contextvars.Context()
_raise_on_invalid.run(np.seterr, all="ignore", invalid="raise")


@planner
def chain_product(
    seed: TensorSpec, derivative: TensorSpec, x: TensorSpec, forward: bool
) -> Kernel | None:
    """Plan the chain rule's `seed * derivative`, where `seed` is a tangent or a cotangent.

    Where both the derivative and the operand `x` that it comes from are infinite, the result is 0
    for a cotangent of 0 and, with `forward`, for any finite tangent. That is rare, so each kernel
    takes the plain product unless it detects an infinity.
    """
    if not broadcasts_to(x.dims, derivative.dims) or seed.dtype in dtypes.HALF:
        return None

    def with_infinities(seed: Array, derivative: Array, x: Array, out: Array) -> Array:
        vanishes = np.isfinite(seed) if forward else seed == 0
        is_zero = vanishes & np.isinf(x) & np.isinf(derivative)  # before `out` overwrites an input
        product = np.multiply(seed, derivative, out=out)
        np.copyto(product, 0, where=is_zero)
        return product

    def on_scalars(seed: Array, derivative: Array, x: Array) -> Array:
        if math.isinf(x):
            return with_infinities(seed, derivative, x, np.empty((), derivative.dtype))
        return seed * derivative

    def search_first(seed: Array, derivative: Array, x: Array, out: Array = None) -> Array:
        if np.count_nonzero(np.isinf(x)):
            return with_infinities(seed, derivative, x, out)
        return np.multiply(seed, derivative, out)

    def multiply_first(seed: Array, derivative: Array, x: Array, out: Array = None) -> Array:
        if out is not None:  # it may be an input's memory, which would rule out a second try
            return search_first(seed, derivative, x, out)
        try:  # the processor flags `0 * inf`, so finding one takes no extra pass
            return _raise_on_invalid.copy().run(np.multiply, seed, derivative)
        except FloatingPointError:
            return with_infinities(seed, derivative, x, out=None)

    if not seed.rank and not derivative.rank:
        return on_scalars
    return takes_out(search_first if forward else multiply_first)


@planner
def astype(x: TensorSpec, dtype: DType) -> Kernel | None:
    """Convert floats to integers as XLA does: NaN gives 0, and a value out of range saturates.

    C leaves both cases undefined, so NumPy's own results differ between processors.
    """
    if x.dtype is dtypes.float64 and dtype is dtypes.bfloat16:
        return _round_to_bfloat16
    if x.dtype not in dtypes.FLOATING or dtype not in dtypes.INTEGRAL or not x.size:
        return None
    limits = np.iinfo(dtype)
    lowest = float(limits.min)
    too_high = float(limits.max + 1)  # a power of 2, so it is exact where `limits.max` may not be

    def saturate(array: Array) -> Array:
        array = array.astype(np.float32) if x.dtype in dtypes.HALF else array
        if lowest <= array.min() and array.max() < too_high:
            return array.astype(dtype)
        result = np.where((lowest < array) & (array < too_high), array, 0).astype(dtype)
        result[array <= lowest] = limits.min
        result[array >= too_high] = limits.max
        return result

    return saturate


def _round_to_bfloat16(x: Array) -> Array:
    """Round float64 once. `ml_dtypes` rounds to float32 first, which may land on a tie.

    So an inexact float32 is replaced by the neighbour of `x` whose last bit is 1, which is no tie.
    """
    nearest = x.astype(np.float32)
    truncated = nearest.view(np.uint32) - (abs(nearest) > abs(x))
    return (truncated | (nearest != x)).view(np.float32).astype(dtypes.bfloat16)


@planner
def expm1(x: TensorSpec) -> Kernel | None:
    """Give complex zeros, infinities and NaN the standard's results, which follow from `exp`."""
    if x.dtype not in dtypes.COMPLEX:
        return None
    return lambda z: np.where(np.isfinite(z) & (z != 0), np.expm1(z), np.exp(z) - 1)


@planner
def log1p(x: TensorSpec) -> Kernel | None:
    """Keep the digits of a small complex input, which NumPy loses by adding 1 first."""

    def run(z: Array) -> Array:
        y = np.asarray(np.log1p(z))
        log_magnitude = 0.5 * np.log1p(z.real * (2 + z.real) + z.imag**2)
        np.copyto(y.real, log_magnitude, where=abs(z) < 0.5)
        return y

    return run if x.dtype in dtypes.COMPLEX else None


@planner
def floor_divide(a: TensorSpec, b: TensorSpec) -> Kernel | None:
    """Skip the shared kernel for integers, since NumPy already gives 0 for a division by 0."""
    return np.floor_divide if a.dtype in dtypes.INTEGRAL else None


@planner
def nextafter(a: TensorSpec, b: TensorSpec) -> Kernel | None:
    """Make `nextafter(0.0, -0.0)` give its second input. NumPy's float16 loop gives the first."""
    if a.dtype is not dtypes.float16:
        return None
    return lambda x, y: np.where(x == y, y, np.nextafter(x, y))


@planner
def pow_(a: TensorSpec, b: TensorSpec) -> Kernel | None:
    if a.dtype in dtypes.SIGNED:
        # A separate check raises our error for a negative exponent, so NumPy must not raise.
        return lambda x, y: np.power(x, np.maximum(y, 0))
    return _real_power if a.dtype in (dtypes.float32, dtypes.float64) else None


@planner
def fractional_pow(a: TensorSpec, b: TensorSpec) -> Kernel | None:
    """Plan it as `pow`, from which this op differs only in its derivative."""
    return pow_(a, b) or np.power


@takes_out
def _real_power(x: Array, y: Array, out: Any = None) -> Array:
    """Return `x ** y`. An exponent of 0.5 uses `sqrt` for speed, but keeps a power's edge cases."""
    if y.ndim:  # NumPy switches to `sqrt` by itself along an axis where the exponent is broadcast
        is_half = y == 0.5
        base = np.where(is_half, _sqrt_operand(x), x) if is_half.any() else x
        return np.power(base, y, out=out)
    if y == 0.5:
        return np.sqrt(_sqrt_operand(x), out=out)
    if y == -0.5:
        return np.reciprocal(np.sqrt(_sqrt_operand(x)), out=out)
    return np.power(x, y, out=out)


def _sqrt_operand(x: Array) -> Array:
    """Return `x` without the signs of -0.0 and -inf, which a power ignores and `sqrt` does not."""
    if not x.size or x.min() > 0:
        return x
    return np.where((x == 0) | (x == -np.inf), abs(x), x)


@planner
def sign(x: TensorSpec) -> Kernel | None:
    """Compute half precision in float32, since the loop for bfloat16 keeps the sign of -0.0."""
    if x.dtype not in dtypes.HALF:
        return None
    return lambda array: np.sign(array.astype(np.float32))
