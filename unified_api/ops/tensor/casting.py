"""`asarray` and `astype`, the public functions that make a tensor of a given dtype and device."""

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
    """Convert an array, a number or nested lists to a tensor.

    The tensor shares an array's memory if it can, so it shows later changes to that array. Tapes,
    variables and the results of ops do not, since they keep copies.

    Args:
        obj: A tensor, a variable, any library's array, a Python number, or nested lists of these.
        dtype: The dtype of the result. By default an array keeps its own, and Python numbers
            become bool, int64, float64 or complex128.
        device: The device to put the result on. See `Tensor.to_device`.
        copy: `True` to copy always, `False` to raise if a copy is needed, or `None` to copy only
            when that is needed.

    Returns:
        A tensor with the values of `obj`.

    Raises:
        DTypeError: If `obj` does not hold numbers, or if `dtype` would drop an imaginary part.
        ShapeError: If nested lists are ragged.
        ArgumentError: If a Python integer does not fit the dtype, or if `copy` is false and a copy
            is needed.

    Example:
        >>> ua.asarray([[1, 2], [3, 4]], dtype=ua.float32)
        Tensor([[1., 2.],
                [3., 4.]], dtype=float32)
    """
    dtype = None if dtype is None else dtypes.as_dtype(dtype)
    if isinstance(obj, Operand) or owner(obj) or holds_tensors(obj):
        tensor = _from_tensors(obj, dtype, copy)
    else:
        tensor = _from_host_data(obj, dtype, copy)
    if device is None or device == tensor.device:
        return tensor
    moved = to_device(tensor, device)
    if copy is False and moved.device != tensor.device:
        raise ArgumentError(f"asarray: going from device {tensor.device} to {device} needs a copy")
    return moved


def _from_tensors(obj: Any, dtype: dtypes.DType | None, copy: bool | None) -> Tensor:
    """Do `asarray` for a tensor, a variable, a backend's own array, or lists that hold tensors."""
    tensor = to_tensor(obj)
    if dtype is None:
        dtype = tensor.dtype
    if copy is False and dtype is not tensor.dtype:
        raise ArgumentError(f"asarray: going from {tensor.dtype} to {dtype} needs a copy")
    if dtype in dtypes.INTEGRAL:
        for leaf in leaves(obj):
            if scalar_type(leaf) is int:
                cast(leaf, dtype)  # checks that a Python integer fits, even if it is traced
    if copy or dtype is not tensor.dtype:
        return astype_op(tensor, dtype=dtype)
    return tensor


def _from_host_data(obj: Any, dtype: dtypes.DType | None, copy: bool | None) -> Tensor:
    """Do `asarray` for anything else, which NumPy converts."""
    array = to_numpy(obj, dtype)
    may_share_memory = array is obj or array.base is not None
    if copy is False and not current().tracing:
        # A backend may copy what it is handed, so this stays on the host until it is used.
        tensor = Tensor(array.view(), make_spec(array.shape, array.dtype), borrowed=True)
    elif may_share_memory and not copy:
        tensor = borrow(array, obj)
    else:
        tensor = current().constant(array.copy() if copy else array)
    if copy is False and array is not obj and not _is_view(array, obj):
        raise ArgumentError(f"asarray: this {type(obj).__name__} cannot be used without a copy")
    return tensor


def _is_view(array: np.ndarray, obj: Any) -> bool:
    """Return whether the array that was made from `obj` shares its memory."""
    return not array.size or np.may_share_memory(array, obj)


def astype(x: Data, dtype: DTypeLike, /, *, copy: bool = True, device: Device = None) -> Tensor:
    """Convert a tensor to another dtype.

    A float becomes an integer by rounding toward 0. Unlike in NumPy, a float that is out of range
    gives the dtype's nearest limit, and NaN gives 0.

    Args:
        x: The tensor to convert.
        dtype: The dtype of the result.
        copy: If false, `x` itself may be returned when it has that dtype already.
        device: The device to put the result on. By default, it stays where it is.

    Returns:
        A tensor of that dtype, with the shape of `x`.

    Raises:
        DTypeError: If the conversion would drop an imaginary part. Use `real` for that.
    """
    tensor = to_tensor(x)
    dtype = dtypes.as_dtype(dtype)
    if copy or dtype is not tensor.dtype:
        tensor = astype_op(tensor, dtype=dtype)
    return with_own_memory(tensor) if device is None else to_device(tensor, device)
