"""Wraps PyTorch's tensors as the arrays that the core expects, and converts them to and from NumPy.

The core copies a result that shares memory with a user's array or with a constant, and learns of
such sharing from NumPy's chain of `base` attributes. So everything here keeps that chain intact.
"""

import types
from collections.abc import Mapping, Sequence
from typing import Any, final

import numpy as np
import torch

from unified_api.core import Array, DType, dtypes
from unified_api.errors import DTypeError

CPU: Any = "cpu"  # in place of a `torch.device`, which is slow to make and to compare
TORCH_DTYPES = {dtype: getattr(torch, dtype.name) for dtype in dtypes.ALL}
_OUR_DTYPES = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}


@final
class TorchArray:
    """A PyTorch tensor that we never write to, with NumPy's `shape`, `dtype` and `base`.

    Attributes:
        tensor: The tensor, which does not require grad.
        base: The array whose memory the tensor views, or `None` if the memory is its own.
        device: `CPU`, or the tensor's `torch.device`.
        storage_address: Where the tensor's storage starts. A view has the same address.
    """

    __slots__ = ("base", "device", "storage_address", "tensor")

    def __init__(self, tensor: torch.Tensor, base: Array = None) -> None:
        self.tensor = tensor
        self.base = base
        self.device = CPU if tensor.is_cpu else tensor.device
        self.storage_address = tensor.untyped_storage().data_ptr()

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape)

    @property
    def dtype(self) -> DType:
        return dtype_of(self.tensor)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(_writable_view(to_numpy(self.tensor), base=self), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self.tensor.__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self.tensor.__dlpack_device__()


def wrap_result(
    tensor: torch.Tensor, inputs: Sequence[TorchArray], constants: Mapping[int, Array]
) -> TorchArray:
    """Wrap a kernel's result, and set its `base` if it is a view of an input or a constant.

    `constants` maps storage addresses to the program's constant arrays.
    """
    result = TorchArray(tensor)
    result.base = constants.get(result.storage_address)
    for x in inputs:
        if x.storage_address == result.storage_address:
            result.base = x if x.base is None else x.base
    return result


def dtype_of(tensor: torch.Tensor) -> DType:
    """Return a tensor's dtype as one of ours, or raise `DTypeError` if we have no such dtype."""
    if tensor.dtype not in _OUR_DTYPES:
        raise DTypeError(f"{tensor.dtype} is not a supported dtype; convert the tensor with .to()")
    return _OUR_DTYPES[tensor.dtype]


def detached_and_resolved(tensor: torch.Tensor) -> torch.Tensor:
    """Return a user's tensor detached from autograd, with any lazy conjugation or negation done."""
    if tensor.layout is not torch.strided:
        raise DTypeError(f"a tensor of layout {tensor.layout} must be made dense, with .to_dense()")
    return tensor.detach().resolve_conj().resolve_neg()


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """Return a tensor as a NumPy array, which shares its memory if it is on the CPU."""
    array: np.ndarray
    if tensor.dtype is torch.bfloat16:  # PyTorch cannot convert this dtype, so its bits cross
        array = tensor.view(torch.int16).numpy(force=True).view(dtypes.bfloat16)
    else:
        array = tensor.numpy(force=True)
    return array


def from_numpy(source: Array, device: Any = CPU) -> torch.Tensor:
    """Return an array as a tensor. On the CPU they share memory, if PyTorch allows its layout."""
    array = np.asarray(source)
    if array.dtype == dtypes.bfloat16:
        return from_numpy(array.view(np.int16), device).view(torch.bfloat16)
    if not array.flags.aligned or any(step < 0 or step % array.itemsize for step in array.strides):
        array = array.copy()
    elif not array.flags.writeable:  # PyTorch would warn, although we never write to it
        array = _writable_view(array, base=array)
    tensor = torch.from_numpy(array)
    return tensor if device == CPU else tensor.to(device)


def _writable_view(array: np.ndarray, base: Array) -> np.ndarray:
    """Return a writable view of an array, whose chain of `base` attributes leads to `base`."""
    interface = array.__array_interface__
    address, _ = interface["data"]
    interface["data"] = (address, False)  # the flag means "read-only"
    # NumPy makes this object the view's base, and the object keeps the memory alive.
    link = types.SimpleNamespace(__array_interface__=interface, base=base, memory=array)
    return np.asarray(link).view(array.dtype)
