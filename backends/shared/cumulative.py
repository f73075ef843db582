"""Kernels that keep a running sum or product."""

from typing import Any

from unified_api.backends.shared.table import kernel
from unified_api.core.tensor import Array


@kernel
def prod(xp: Any, x: Array, axes: tuple[int, ...], keepdims: bool) -> Array:
    return xp.prod(x, axes, dtype=x.dtype, keepdims=keepdims)


@kernel
def cumulative_sum(xp: Any, x: Array, axis: int) -> Array:
    return xp.cumsum(x, axis, dtype=x.dtype)


@kernel
def cumulative_prod(xp: Any, x: Array, axis: int) -> Array:
    return xp.cumprod(x, axis, dtype=x.dtype)
