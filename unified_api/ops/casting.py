"""Making tensors of a given dtype: `asarray`, `astype` and promotion."""

from typing import Any

import numpy as np

from unified_api import dtypes
from unified_api.context import current
from unified_api.convert import (
    common_dtype,
    holds_tensors,
    is_jax_array,
    scalar_type,
    to_numpy,
    to_tensor,
)
from unified_api.dtypes import DType
from unified_api.errors import ArgumentError, DTypeError, Error
from unified_api.op import Op
from unified_api.tensor import Operand, Tensor

astype_op = Op("astype", lambda x, dtype: x.with_dtype(dtype), elementwise=True)


def asarray(obj: Any, /, *, dtype: Any = None, device: Any = None, copy: Any = None) -> Tensor:
    """A tensor of an array, a number or nested lists. It shares an array's memory if it can.

    >>> ua.asarray([[1, 2], [3, 4]], dtype=ua.float32)
    Tensor([[1., 2.],
            [3., 4.]], dtype=float32)
    """
    dtype = None if dtype is None else dtypes.as_dtype(dtype)
    if isinstance(obj, Operand) or is_jax_array(obj) or holds_tensors(obj):
        tensor = to_tensor(obj)
        if copy is False and dtype is not None and dtype is not tensor.dtype:
            raise ArgumentError(f"asarray: going from {tensor.dtype} to {dtype} needs a copy")
        return astype(tensor, tensor.dtype if dtype is None else dtype, copy=bool(copy))
    array = to_numpy(obj, dtype)
    if copy is False and array.size and not np.may_share_memory(array, obj):
        raise ArgumentError(f"asarray: this {type(obj).__name__} cannot be used without a copy")
    return current().constant(array.copy() if copy else array)


def astype(x: Any, dtype: Any, /, *, copy: bool = True, device: Any = None) -> Tensor:
    """`x` converted to another dtype."""
    tensor, dtype = to_tensor(x), dtypes.as_dtype(dtype)
    if tensor.dtype in dtypes.COMPLEX and dtype in dtypes.REAL:
        raise DTypeError(f"astype: {tensor.dtype} to {dtype} drops the imaginary part; use real")
    return astype_op(tensor, dtype=dtype) if copy or dtype is not tensor.dtype else tensor


def cast(x: Any, dtype: DType) -> Tensor:
    """An operand in the given dtype: a tensor, or a Python number that promotes to it."""
    if type(x) is not Tensor:
        if type(x) in dtypes.DEFAULTS:
            try:
                return current().scalar(x, dtype)
            except OverflowError:
                raise ArgumentError(f"{x} does not fit in {dtype}; use a wider dtype") from None
        x = to_tensor(x)
    tensor: Tensor = x
    return tensor if tensor.spec.dtype is dtype else astype_op(tensor, dtype=dtype)


def promote(name: str, *operands: Any, inexact: bool = False) -> tuple[Tensor, ...]:
    """The operands as tensors of their common dtype. A dtype among them has a say but no result.

    With `inexact`, integers and booleans become float64.
    """
    try:
        found = [x if scalar_type(x) or isinstance(x, np.dtype) else to_tensor(x) for x in operands]
        dtype = common_dtype(found)
        if inexact and dtype not in dtypes.INEXACT:
            dtype = dtypes.float64
        return tuple([cast(x, dtype) for x in found if not isinstance(x, np.dtype)])
    except Error as error:
        error.args = (f"{name}: {error}",)
        raise
