"""The Array API standard's functions about dtypes: their limits, kinds and promotion."""

from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from unified_api.core import DType, Operand, dtypes
from unified_api.core.types import ArrayLike, Data, DTypeLike
from unified_api.errors import ArgumentError, DTypeError
from unified_api.ops.tensor.conversion import common_dtype, is_array, scalar_type

KINDS = {
    "bool": dtypes.BOOLEAN,
    "signed integer": dtypes.SIGNED,
    "unsigned integer": dtypes.UNSIGNED,
    "integral": dtypes.INTEGRAL,
    "real floating": dtypes.FLOATING,
    "complex floating": dtypes.COMPLEX,
    "numeric": dtypes.NUMERIC,
}


class FloatInfo(NamedTuple):
    """The limits of a floating dtype, as Python numbers. `finfo` returns this.

    Attributes:
        bits: The number of bits in a value.
        eps: The gap between 1 and the next larger value.
        max: The largest finite value.
        min: The most negative finite value.
        smallest_normal: The smallest positive value that has full precision.
        dtype: The real dtype that these limits describe.
    """

    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType


class IntegerInfo(NamedTuple):
    """The limits of an integer dtype, as Python numbers. `iinfo` returns this.

    Attributes:
        bits: The number of bits in a value.
        max: The largest value.
        min: The smallest value.
        dtype: The dtype that these limits describe.
    """

    bits: int
    max: int
    min: int
    dtype: DType


def finfo(type: DTypeLike | ArrayLike, /) -> FloatInfo:
    """Return the limits of a floating dtype.

    Args:
        type: A floating or complex dtype, or a tensor that has such a dtype. For a complex dtype,
            the limits are those of its real and imaginary parts.

    Returns:
        A named tuple of `bits`, `eps`, `max`, `min`, `smallest_normal` and `dtype`. Unlike NumPy's,
        its limits are Python numbers.

    Raises:
        DTypeError: If the dtype is an integer or bool.

    Example:
        >>> ua.finfo(ua.float16).max
        65504.0
    """
    dtype = dtypes.real_dtype(_dtype_of(type))
    if dtype not in dtypes.FLOATING:
        raise DTypeError(f"finfo: {dtype} is not a floating dtype; use iinfo for integers")
    info = ml_dtypes.finfo(dtype)
    return FloatInfo(
        bits=info.bits,
        eps=float(info.eps),
        max=float(info.max),
        min=float(info.min),
        smallest_normal=float(info.smallest_normal),
        dtype=dtype,
    )


def iinfo(type: DTypeLike | ArrayLike, /) -> IntegerInfo:
    """Return the limits of an integer dtype.

    Args:
        type: An integer dtype, or a tensor that has such a dtype.

    Returns:
        A named tuple of `bits`, `max`, `min` and `dtype`.

    Raises:
        DTypeError: If the dtype is not an integer.
    """
    dtype = _dtype_of(type)
    if dtype not in dtypes.INTEGRAL:
        raise DTypeError(f"iinfo: {dtype} is not an integer dtype; use finfo for floats")
    info = np.iinfo(dtype)
    return IntegerInfo(bits=info.bits, max=info.max, min=info.min, dtype=dtype)


def isdtype(dtype: DTypeLike, kind: DTypeLike | tuple[DTypeLike, ...]) -> bool:
    """Return whether a dtype is of a given kind.

    Args:
        dtype: The dtype to test.
        kind: A dtype, or one of the names "bool", "signed integer", "unsigned integer", "integral",
            "real floating", "complex floating" and "numeric". A tuple means any of its entries.

    Raises:
        ArgumentError: If `kind` is a string that is not one of those names.

    Example:
        >>> ua.isdtype(ua.bfloat16, ("integral", "real floating"))
        True
    """
    dtype = dtypes.as_dtype(dtype)
    if isinstance(kind, tuple):
        matches = [isdtype(dtype, entry) for entry in kind]  # a list, so that each entry is checked
        return any(matches)
    if not isinstance(kind, str):
        return dtype is dtypes.as_dtype(kind)
    if kind not in KINDS:
        raise ArgumentError(f"isdtype: there is no kind {kind!r}; use one of {list(KINDS)}")
    return dtype in KINDS[kind]


def result_type(*arrays_and_dtypes: DTypeLike | Data) -> DType:
    """Return the dtype that an op would promote these operands to.

    Unlike in NumPy, an integer dtype never widens a floating dtype.

    Args:
        *arrays_and_dtypes: Tensors, arrays, dtypes and Python numbers. A Python number adapts to
            the other operands' dtype unless it is of a wider kind, as a float is beside integers.

    Raises:
        ArgumentError: If there is no operand.
        DTypeError: If the dtypes have no common dtype.

    Example:
        >>> ua.result_type(ua.int64, ua.float32, 1.0)
        dtype('float32')
    """
    if not arrays_and_dtypes:
        raise ArgumentError("result_type: at least one tensor or dtype is needed")
    return common_dtype([x if scalar_type(x) else _dtype_of(x) for x in arrays_and_dtypes])


def can_cast(from_: DTypeLike | ArrayLike, to: DTypeLike, /) -> bool:
    """Return whether one dtype promotes to another, and NumPy counts that cast as safe.

    Args:
        from_: The dtype to convert from, or a tensor that has it.
        to: The dtype to convert to.
    """
    source = _dtype_of(from_)
    target = dtypes.as_dtype(to)
    try:
        return dtypes.promote_types(source, target) is target and np.can_cast(source, target)
    except DTypeError:
        return False


def _dtype_of(x: Any) -> DType:
    return dtypes.as_dtype(x.dtype if isinstance(x, Operand) or is_array(x) else x)
