"""Python numbers as the operands of ops."""

import math
from collections.abc import Hashable

import numpy as np

from unified_api.core.dtypes import HALF, DType
from unified_api.errors import ArgumentError


def scalar_key(value: complex, dtype: DType) -> Hashable:
    """Return a cache key for a number. Unlike `==`, it tells 0.0 from -0.0."""
    if type(value) is complex:
        return repr(value), dtype
    return (value, dtype) if value else (value, dtype, math.copysign(1.0, value.real))


def scalar_array(value: complex, dtype: DType) -> np.ndarray:
    """Return a number as a 0-d array. If it overflows a float dtype, it becomes infinite."""
    try:
        with np.errstate(over="ignore"):
            return np.array(float(value.real) if dtype in HALF else value, dtype)
    except OverflowError:
        raise out_of_range_error(value, dtype) from None


def out_of_range_error(number: complex, dtype: DType) -> Exception:
    """Return the error for a Python integer that is outside a dtype's range."""
    return ArgumentError(f"{number} does not fit in {dtype}; use a wider dtype")
