"""Making tensors of a given dtype: `asarray`, `astype` and promotion."""

from typing import Any

import numpy as np

from unified_api.core import dtypes
from unified_api.core.context import current, misfit
from unified_api.core.dtypes import DType
from unified_api.core.op import Op
from unified_api.core.spec import make_spec
from unified_api.core.tensor import Operand, Tensor
from unified_api.errors import ArgumentError, DTypeError, Error
from unified_api.ops.conversion import (
    common_dtype,
    holds_tensors,
    is_jax_array,
    scalar_type,
    to_numpy,
    to_tensor,
)
from unified_api.ops.devices import to_device

astype_op = Op("astype", lambda x, dtype: x.with_dtype(dtype), elementwise=True)

# A traced Python integer must fit the dtype that it takes on, just as an untraced one must.
check_fits_op = Op("check_fits", lambda x, dtype: (), multiple=True, error=misfit)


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
        tensor = astype(tensor, tensor.dtype if dtype is None else dtype, copy=bool(copy))
    else:
        array = to_numpy(obj, dtype)
        if copy is not False or current().tracing:
            tensor = current().constant(array.copy() if copy else array)
        else:  # a backend may copy what it is handed, so this stays on the host until it is used
            tensor = Tensor(array.view(), make_spec(array.shape, array.dtype))
        if copy is False and array is not obj and not _is_view(array, obj):
            raise ArgumentError(f"asarray: this {type(obj).__name__} cannot be used without a copy")
    if device is None:
        return tensor
    moved = to_device(tensor, device)
    if copy is False and moved.device != tensor.device:
        raise ArgumentError(f"asarray: going from device {tensor.device} to {device} needs a copy")
    return moved


def _is_view(array: np.ndarray, obj: Any) -> bool:
    return not array.size or np.may_share_memory(array, obj)


def astype(x: Any, dtype: Any, /, *, copy: bool = True, device: Any = None) -> Tensor:
    """`x` converted to another dtype.

    A float becomes an integer by rounding toward 0 and stopping at the dtype's limits. NaN gives 0.
    """
    tensor, dtype = to_tensor(x), dtypes.as_dtype(dtype)
    if tensor.dtype in dtypes.COMPLEX and dtype in dtypes.REAL:
        raise DTypeError(f"astype: {tensor.dtype} to {dtype} drops the imaginary part; use real")
    tensor = astype_op(tensor, dtype=dtype) if copy or dtype is not tensor.dtype else tensor
    return tensor if device is None else to_device(tensor, device)


def cast(x: Any, dtype: DType) -> Tensor:
    """An operand in the given dtype: a tensor, or a Python number that promotes to it."""
    if type(x) is not Tensor:
        if type(x) in dtypes.DEFAULTS:
            return current().scalar(x, dtype)
        if scalar_type(x) is int and dtype in dtypes.INTEGRAL and dtype is not dtypes.int64:
            check_fits_op.apply(to_tensor(x), dtype=dtype)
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
