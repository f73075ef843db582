"""PyTorch's tensors as the core expects a backend's arrays, and their way to and from NumPy."""

import types
from collections.abc import Mapping, Sequence
from typing import Any, final

import numpy as np
import torch

from unified_api.core import Array, DType, dtypes
from unified_api.errors import DTypeError

CPU: Any = "cpu"  # in place of a `torch.device`, which is slow to make and to compare
TORCH_DTYPES = {dtype: getattr(torch, dtype.name) for dtype in dtypes.ALL}
_DTYPES = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}


@final
class TorchArray:
    """A tensor that nothing writes to. As in NumPy, `base` is whose memory it views, if any."""

    __slots__ = ("base", "device", "start", "tensor")

    def __init__(self, tensor: torch.Tensor, base: Array = None) -> None:
        self.tensor, self.base = tensor, base
        self.device = CPU if tensor.is_cpu else tensor.device
        self.start = tensor.untyped_storage().data_ptr()

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape)

    @property
    def dtype(self) -> DType:
        return dtype_of(self.tensor)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(_relabelled(to_numpy(self.tensor), self), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self.tensor.__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self.tensor.__dlpack_device__()


def result(
    tensor: torch.Tensor, inputs: Sequence[TorchArray], constants: Mapping[int, Array]
) -> TorchArray:
    """What a kernel gave, which may be a view of one of its inputs or constants."""
    held = TorchArray(tensor)
    held.base = constants.get(held.start)
    for x in inputs:
        if x.start == held.start:
            held.base = x if x.base is None else x.base
    return held


def dtype_of(tensor: torch.Tensor) -> DType:
    if tensor.dtype not in _DTYPES:
        raise DTypeError(f"{tensor.dtype} is not a supported dtype; convert the tensor with .to()")
    return _DTYPES[tensor.dtype]


def plain(tensor: torch.Tensor) -> torch.Tensor:
    """A user's tensor without its history, and with no sign that is still to be applied."""
    if tensor.layout is not torch.strided:
        raise DTypeError(f"a tensor of layout {tensor.layout} must be made dense, with .to_dense()")
    return tensor.detach().resolve_conj().resolve_neg()


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    array: np.ndarray
    if tensor.dtype is torch.bfloat16:
        array = tensor.view(torch.int16).numpy(force=True).view(dtypes.bfloat16)
    else:
        array = tensor.numpy(force=True)
    return array


def from_numpy(source: Array, device: Any = CPU) -> torch.Tensor:
    """On the CPU it shares the memory, unless that is reversed or not aligned."""
    array = np.asarray(source)
    if array.dtype == dtypes.bfloat16:
        return from_numpy(array.view(np.int16), device).view(torch.bfloat16)
    if not array.flags.aligned or any(step < 0 or step % array.itemsize for step in array.strides):
        array = array.copy()
    elif not array.flags.writeable:  # of which PyTorch warns
        array = _relabelled(array, array)
    tensor = torch.from_numpy(array)
    return tensor if device == CPU else tensor.to(device)


def _relabelled(array: np.ndarray, base: Array) -> np.ndarray:
    """A writable view whose chain of bases leads to `base`."""
    interface = array.__array_interface__
    interface |= {"data": (interface["data"][0], False)}
    link = types.SimpleNamespace(__array_interface__=interface, base=base, memory=array)
    return np.asarray(link).view(array.dtype)
