"""The dtypes, which are NumPy's own, and the rules that promote them."""

import builtins
import itertools
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from unified_api.errors import DTypeError

DType: TypeAlias = np.dtype[Any]

bool: DType = np.dtype("bool")
int8: DType = np.dtype("int8")
int16: DType = np.dtype("int16")
int32: DType = np.dtype("int32")
int64: DType = np.dtype("int64")
uint8: DType = np.dtype("uint8")
uint16: DType = np.dtype("uint16")
uint32: DType = np.dtype("uint32")
uint64: DType = np.dtype("uint64")
bfloat16: DType = np.dtype(ml_dtypes.bfloat16)
float16: DType = np.dtype("float16")
float32: DType = np.dtype("float32")
float64: DType = np.dtype("float64")
complex64: DType = np.dtype("complex64")
complex128: DType = np.dtype("complex128")

SHORT_NAMES = {  # as printed graphs show them
    bool: "bool",
    **{dtype: f"i{8 * dtype.itemsize}" for dtype in (int8, int16, int32, int64)},
    **{dtype: f"u{8 * dtype.itemsize}" for dtype in (uint8, uint16, uint32, uint64)},
    bfloat16: "bf16",
    **{dtype: f"f{8 * dtype.itemsize}" for dtype in (float16, float32, float64)},
    **{dtype: f"c{8 * dtype.itemsize}" for dtype in (complex64, complex128)},
}

BOOLEAN = frozenset({bool})
SIGNED = frozenset({int8, int16, int32, int64})
UNSIGNED = frozenset({uint8, uint16, uint32, uint64})
HALF = frozenset({bfloat16, float16})
FLOATING = HALF | {float32, float64}
COMPLEX = frozenset({complex64, complex128})
INTEGRAL = SIGNED | UNSIGNED
BITS = BOOLEAN | INTEGRAL  # what the bitwise ops take
INEXACT = FLOATING | COMPLEX
WIDE = INEXACT - HALF  # what LAPACK and the Fourier transforms compute in
DOUBLE = frozenset({int64, uint64, float64, complex128})  # what JAX narrows when x64 is off
REAL = INTEGRAL | FLOATING
ORDERED = BOOLEAN | REAL
NUMERIC = INTEGRAL | INEXACT
ALL = BOOLEAN | NUMERIC

# The dtype of a Python number when there is no tensor beside it to decide.
DEFAULTS: dict[type, DType] = {builtins.bool: bool, int: int64, float: float64, complex: complex128}

_CANONICAL = {dtype: dtype for dtype in ALL}
_KINDS = (BOOLEAN, INTEGRAL, FLOATING, COMPLEX)  # from the lowest to the highest
_KIND_RANKS = {dtype: rank for rank, kind in enumerate(_KINDS) for dtype in kind}


def as_dtype(dtype: Any) -> DType:
    """Return the canonical object for a dtype or its name, so that `is` can compare dtypes."""
    try:
        if dtype is not None:
            found = np.dtype(dtype)
            return _CANONICAL[found if found.isnative else found.newbyteorder("=")]
    except (TypeError, ValueError, KeyError):
        pass
    names = ", ".join(map(str, SHORT_NAMES))
    raise DTypeError(f"{dtype!r} is not a supported dtype; use one of {names}")


def promote_types(a: DType, b: DType) -> DType:
    """Return the dtype that two tensors promote to.

    Within a kind this is the Array API's rule. A boolean or an integer takes the other dtype if
    that is of a higher kind, as in PyTorch, so int64 and float32 give float32.
    """
    promoted = _PROMOTIONS[a, b]
    if promoted is None:
        raise DTypeError(f"no integer dtype holds both {a} and {b}; convert one with astype")
    return promoted


def promote_scalar(dtype: DType, scalar_type: type) -> DType:
    """Return the dtype that results when a tensor is combined with a Python number.

    The number matters only if it is of a higher kind: bool, integer, float and complex, in order.
    """
    default = DEFAULTS[scalar_type]
    if default is complex128 and dtype in FLOATING:
        return promote_types(dtype, complex64)
    return default if _KIND_RANKS[default] > _KIND_RANKS[dtype] else dtype


def real_dtype(dtype: DType) -> DType:
    """Return the dtype of a number's real part."""
    return {complex64: float32, complex128: float64}.get(dtype, dtype)


def _promote(a: DType, b: DType) -> DType | None:
    """Return the promoted dtype, or `None` for two integer dtypes that no integer dtype holds."""
    low, high = sorted((a, b), key=_KIND_RANKS.__getitem__)
    if a is b or (low in BITS and _KIND_RANKS[low] < _KIND_RANKS[high]):
        return high
    promoted = as_dtype(np.promote_types(*(float32 if x in HALF else x for x in (a, b))))
    return promoted if _KIND_RANKS[promoted] == _KIND_RANKS[high] else None


_PROMOTIONS = {(a, b): _promote(a, b) for a, b in itertools.product(ALL, ALL)}
