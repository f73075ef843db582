"""NumPy's elementwise kernels, where its own function is slow or is wrong at an edge."""

import contextvars
import math
from typing import Any

import numpy as np

from unified_api.backends.numpy.kernels import fills, planner
from unified_api.core import Array, DType, Kernel, TensorSpec, dtypes
from unified_api.core.spec import broadcasts_to

_strict = contextvars.Context()  # in which 0 * inf raises
_strict.run(np.seterr, all="ignore", invalid="raise")


@planner
def chain_product(
    step: TensorSpec, slope: TensorSpec, x: TensorSpec, forward: bool
) -> Kernel | None:
    """The plain product, unless there is a sign of an infinity."""
    if not broadcasts_to(x.dims, slope.dims) or step.dtype in dtypes.HALF:
        return None

    def of_scalars(step: Array, slope: Array, x: Array) -> Array:
        return mended(step, slope, x, np.empty((), slope.dtype)) if math.isinf(x) else step * slope

    def mended(step: Array, slope: Array, x: Array, out: Array) -> Array:
        vanishes = np.isfinite(step) if forward else step == 0
        is_zero = vanishes & np.isinf(x) & np.isinf(slope)  # before `out` overwrites an input
        product = np.multiply(step, slope, out=out)
        np.copyto(product, 0, where=is_zero)
        return product

    def by_looking(step: Array, slope: Array, x: Array, out: Array = None) -> Array:
        if np.count_nonzero(np.isinf(x)):
            return mended(step, slope, x, out)
        return np.multiply(step, slope, out)

    def of_cotangents(step: Array, slope: Array, x: Array, out: Array = None) -> Array:
        if out is not None:  # which may be an input's memory, so there is no second try
            return by_looking(step, slope, x, out)
        try:  # the processor flags 0 * inf, so it takes no pass to find
            return _strict.copy().run(np.multiply, step, slope, out)
        except FloatingPointError:
            return mended(step, slope, x, out)

    if not step.rank and not slope.rank:
        return of_scalars
    return fills(by_looking if forward else of_cotangents)


@planner
def astype(x: TensorSpec, dtype: DType) -> Kernel | None:
    if x.dtype not in dtypes.FLOATING or dtype not in dtypes.INTEGRAL or not x.size:
        return None
    limits = np.iinfo(dtype)
    low, beyond = float(limits.min), float(limits.max + 1)  # exact, which `limits.max` is not

    def saturate(array: Array) -> Array:
        """Like XLA. C leaves the result open for NaN and out of range, and processors differ."""
        array = array.astype(np.float32) if x.dtype in dtypes.HALF else array
        if low <= array.min() and array.max() < beyond:
            return array.astype(dtype)
        result = np.where((low < array) & (array < beyond), array, 0).astype(dtype)
        result[array <= low], result[array >= beyond] = limits.min, limits.max
        return result

    return saturate


@planner
def expm1(x: TensorSpec) -> Kernel | None:
    if x.dtype not in dtypes.COMPLEX:
        return None
    # The standard's special cases are those of `exp`, and NumPy's `expm1` has none.
    return lambda z: np.where(np.isfinite(z) & (z != 0), np.expm1(z), np.exp(z) - 1)


@planner
def log1p(x: TensorSpec) -> Kernel | None:
    def run(z: Array) -> Array:  # NumPy's own adds 1 first, and so loses a small real part
        y, small = np.asarray(np.log1p(z)), 0.5 * np.log1p(z.real * (2 + z.real) + z.imag**2)
        np.copyto(y.real, small, where=abs(z) < 0.5)
        return y

    return run if x.dtype in dtypes.COMPLEX else None


@planner
def floor_divide(a: TensorSpec, b: TensorSpec) -> Kernel | None:
    return np.floor_divide if a.dtype in dtypes.INTEGRAL else None


@planner
def nextafter(a: TensorSpec, b: TensorSpec) -> Kernel | None:
    if a.dtype is not dtypes.float16:
        return None
    return lambda x, y: np.where(x == y, y, np.nextafter(x, y))  # NumPy keeps the zero of `x`


@planner
def pow_(a: TensorSpec, b: TensorSpec) -> Kernel | None:
    if a.dtype in dtypes.SIGNED:  # the op's function has raised already if an exponent is negative
        return lambda x, y: np.power(x, np.maximum(y, 0))
    return _real_power if a.dtype in (dtypes.float32, dtypes.float64) else None


@planner
def fractional_pow(a: TensorSpec, b: TensorSpec) -> Kernel | None:
    return pow_(a, b) or np.power


@fills
def _real_power(x: Array, y: Array, out: Any = None) -> Array:
    if y.ndim:  # where the exponent is broadcast, NumPy takes square roots by itself
        halves = y == 0.5
        return np.power(np.where(halves, _for_root(x), x) if halves.any() else x, y, out=out)
    if y == 0.5:
        return np.sqrt(_for_root(x), out=out)
    if y == -0.5:
        return np.reciprocal(np.sqrt(_for_root(x)), out=out)
    return np.power(x, y, out=out)


def _for_root(x: Array) -> Array:
    """`x` without the signs of -0.0 and -inf, which a power ignores and `sqrt` does not."""
    return x if not x.size or x.min() > 0 else np.where((x == 0) | (x == -np.inf), abs(x), x)


@planner
def sign(x: TensorSpec) -> Kernel | None:
    return (lambda array: np.sign(array.astype(np.float32))) if x.dtype in dtypes.HALF else None
