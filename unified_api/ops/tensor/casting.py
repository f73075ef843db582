"""Making tensors of a given dtype, on a given device."""

from typing import Any

import numpy as np

from unified_api.core import (
    Data,
    Device,
    DTypeLike,
    Operand,
    Tensor,
    current,
    dtypes,
    make_spec,
    with_own_memory,
)
from unified_api.core.backend import owner
from unified_api.core.trees import leaves
from unified_api.errors import ArgumentError
from unified_api.ops.tensor.conversion import (
    astype_op,
    borrow,
    cast,
    holds_tensors,
    scalar_type,
    to_numpy,
    to_tensor,
)
from unified_api.ops.tensor.devices import to_device


def asarray(
    obj: Data, /, *, dtype: DTypeLike = None, device: Device = None, copy: bool | None = None
) -> Tensor:
    """A tensor of an array, a number or nested lists. It shares an array's memory if it can.

    >>> ua.asarray([[1, 2], [3, 4]], dtype=ua.float32)
    Tensor([[1., 2.],
            [3., 4.]], dtype=float32)
    """
    dtype = None if dtype is None else dtypes.as_dtype(dtype)
    if isinstance(obj, Operand) or owner(obj) or holds_tensors(obj):
        tensor = to_tensor(obj)
        dtype = tensor.dtype if dtype is None else dtype
        if copy is False and dtype is not tensor.dtype:
            raise ArgumentError(f"asarray: going from {tensor.dtype} to {dtype} needs a copy")
        for number in leaves(obj) if dtype in dtypes.INTEGRAL else ():
            if scalar_type(number) is int:  # which must fit, whether it is traced or not
                cast(number, dtype)
        tensor = astype_op(tensor, dtype=dtype) if copy or dtype is not tensor.dtype else tensor
    else:
        array = to_numpy(obj, dtype)
        shares = array is obj or array.base is not None
        if copy is False and not current().tracing:
            # A backend may copy what it is handed, so this stays on the host until it is used.
            tensor = Tensor(array.view(), make_spec(array.shape, array.dtype), borrowed=True)
        elif shares and not copy:
            tensor = borrow(array, obj)
        else:
            tensor = current().constant(array.copy() if copy else array)
        if copy is False and array is not obj and not _is_view(array, obj):
            raise ArgumentError(f"asarray: this {type(obj).__name__} cannot be used without a copy")
    if device is None or device == tensor.device:
        return tensor
    moved = to_device(tensor, device)
    if copy is False and moved.device != tensor.device:
        raise ArgumentError(f"asarray: going from device {tensor.device} to {device} needs a copy")
    return moved


def _is_view(array: np.ndarray, obj: Any) -> bool:
    return not array.size or np.may_share_memory(array, obj)


def astype(x: Data, dtype: DTypeLike, /, *, copy: bool = True, device: Device = None) -> Tensor:
    """`x` converted to another dtype.

    A float becomes an integer by rounding toward 0 and stopping at the dtype's limits. NaN gives 0.
    """
    tensor, dtype = to_tensor(x), dtypes.as_dtype(dtype)
    tensor = astype_op(tensor, dtype=dtype) if copy or dtype is not tensor.dtype else tensor
    return with_own_memory(tensor) if device is None else to_device(tensor, device)
