"""Elementwise kernels that the libraries do not have under the op's own name."""

from typing import Any

from unified_api.backends.kernels.table import kernel
from unified_api.dtypes import DType
from unified_api.tensor import Array


@kernel
def astype(xp: Any, x: Array, dtype: DType) -> Array:
    return x.astype(dtype)


@kernel
def divide_no_nan(xp: Any, a: Array, b: Array) -> Array:
    return xp.where(b == 0, xp.zeros((), a.dtype), a / b)


@kernel
def relu(xp: Any, x: Array) -> Array:
    return xp.maximum(x, xp.zeros((), x.dtype))
