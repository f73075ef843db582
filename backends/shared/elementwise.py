"""Elementwise kernels that the libraries do not have under the op's own name."""

from typing import Any

from unified_api.backends.shared.table import kernel
from unified_api.core import dtypes
from unified_api.core.dtypes import DType
from unified_api.core.tensor import Array


@kernel
def astype(xp: Any, x: Array, dtype: DType) -> Array:
    return x.astype(dtype)


@kernel
def divide_no_nan(xp: Any, a: Array, b: Array) -> Array:
    return xp.where(b == 0, xp.zeros((), a.dtype), a / b)


@kernel
def relu(xp: Any, x: Array) -> Array:
    return xp.maximum(x, xp.zeros((), x.dtype))


@kernel
def check_fits(xp: Any, x: Array, dtype: DType) -> tuple[Array, Array]:
    return (x.astype(dtype).astype(x.dtype) != x) | ((x < 0) & (dtype in dtypes.UNSIGNED)), x


@kernel
def floor_divide(xp: Any, a: Array, b: Array) -> Array:
    if a.dtype in dtypes.INTEGRAL:
        return xp.where(b == 0, 0, a // b)
    # With an infinity the standard wants the plain quotient, where the libraries follow Python.
    x, y = _widened(a), _widened(b)
    exact = xp.isinf(x) | xp.isinf(y) | (y == 0)
    return xp.where(exact, x / y, xp.copysign(x // y, x / y)).astype(a.dtype)


@kernel
def round_(xp: Any, x: Array) -> Array:
    return x if x.dtype in dtypes.INTEGRAL else xp.rint(x)


@kernel
def fractional_pow(xp: Any, a: Array, b: Array) -> Array:
    return xp.pow(a, b)


@kernel
def integer_pow(xp: Any, x: Array, exponent: int) -> Array:
    if exponent == 0:
        return xp.ones_like(x)
    power = base = _widened(x)
    for bit in f"{abs(exponent):b}"[1:]:
        power = power * power * base if bit == "1" else power * power
    return (power if exponent > 0 else 1 / power).astype(x.dtype, copy=False)


@kernel
def tanh_backward(xp: Any, g: Array, x: Array, y: Array) -> Array:
    x = _widened(x)
    decay = xp.exp(-2 * (xp.where(x.real < 0, -x, x) if x.dtype in dtypes.COMPLEX else abs(x)))
    return (g * (4 * decay / xp.square(1 + decay))).astype(g.dtype, copy=False)


def _widened(x: Array) -> Array:
    return x.astype(dtypes.float32) if x.dtype in dtypes.HALF else x
