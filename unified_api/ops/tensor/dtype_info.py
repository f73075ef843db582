"""Questions about dtypes: their limits, their kinds and how they combine."""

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
    """The limits of a floating dtype, as Python numbers."""

    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType


class IntegerInfo(NamedTuple):
    """The limits of an integer dtype, as Python numbers."""

    bits: int
    max: int
    min: int
    dtype: DType


def finfo(type: DTypeLike | ArrayLike, /) -> FloatInfo:
    """The limits of a floating dtype or tensor; for a complex one, those of its parts.

    >>> ua.finfo(ua.float16).max
    65504.0
    """
    dtype = dtypes.real_dtype(_dtype_of(type))
    if dtype not in dtypes.FLOATING:
        raise DTypeError(f"finfo: {dtype} is not a floating dtype; use iinfo for integers")
    info = ml_dtypes.finfo(dtype)
    limits = float(info.eps), float(info.max), float(info.min), float(info.smallest_normal)
    return FloatInfo(info.bits, *limits, dtype)


def iinfo(type: DTypeLike | ArrayLike, /) -> IntegerInfo:
    """The limits of an integer dtype or tensor."""
    dtype = _dtype_of(type)
    if dtype not in dtypes.INTEGRAL:
        raise DTypeError(f"iinfo: {dtype} is not an integer dtype; use finfo for floats")
    info = np.iinfo(dtype)
    return IntegerInfo(info.bits, info.max, info.min, dtype)


def isdtype(dtype: DTypeLike, kind: DTypeLike | tuple[DTypeLike, ...]) -> bool:
    """Whether a dtype is of a kind, which is a dtype, a name or a tuple of these.

    >>> ua.isdtype(ua.bfloat16, ("integral", "real floating"))
    True
    """
    dtype = dtypes.as_dtype(dtype)
    if isinstance(kind, tuple):
        return True in [isdtype(dtype, one) for one in kind]
    if not isinstance(kind, str):
        return dtype is dtypes.as_dtype(kind)
    if kind not in KINDS:
        raise ArgumentError(f"isdtype: there is no kind {kind!r}; use one of {list(KINDS)}")
    return dtype in KINDS[kind]


def result_type(*arrays_and_dtypes: DTypeLike | Data) -> DType:
    """The dtype that these tensors, dtypes and Python numbers are promoted to.

    >>> ua.result_type(ua.int64, ua.float32, 1.0)
    dtype('float32')
    """
    if not arrays_and_dtypes:
        raise ArgumentError("result_type: at least one tensor or dtype is needed")
    return common_dtype([x if scalar_type(x) else _dtype_of(x) for x in arrays_and_dtypes])


def can_cast(from_: DTypeLike | ArrayLike, to: DTypeLike, /) -> bool:
    """Whether a dtype or tensor promotes to the dtype `to`, and that is wide enough for it."""
    source, target = _dtype_of(from_), dtypes.as_dtype(to)
    try:
        return dtypes.promote_types(source, target) is target and np.can_cast(source, target)
    except DTypeError:
        return False


def _dtype_of(x: Any) -> DType:
    return dtypes.as_dtype(x.dtype if isinstance(x, Operand) or is_array(x) else x)
