"""Sharing memory with other array libraries through DLPack."""

import sys
from typing import Any

import numpy as np

from unified_api.core import Array, Device, Operand, Placeholder, Tensor, dtypes
from unified_api.core.backend import backend_class, entry_points, owner
from unified_api.core.memory import read_only_array, shared_array
from unified_api.errors import ArgumentTypeError, ExchangeError
from unified_api.ops.tensor import extraction
from unified_api.ops.tensor.casting import asarray

_CPU = 1  # DLPack's code for host memory


class _NotPassed:
    """Stands for DLPack's default of `None`, so that a `None` that was passed can be told apart."""

    def __repr__(self) -> str:
        return "None"


_NOT_PASSED: Any = _NotPassed()


def from_dlpack(x: Any, /, *, device: Device = None, copy: bool | None = None) -> Tensor:
    """A tensor that shares the memory of another library's array, such as a `torch.Tensor`.

    >>> array = np.arange(3.0)
    >>> np.shares_memory(np.from_dlpack(ua.from_dlpack(array)), array)
    True
    """
    if isinstance(x, Operand) or owner(x):
        return asarray(x, device=device, copy=copy)
    if not hasattr(x, "__dlpack__"):
        raise ArgumentTypeError(f"from_dlpack: {type(x).__name__} has no __dlpack__; use asarray")
    # NumPy can take neither an accelerator's memory nor bfloat16.
    if x.__dlpack_device__()[0] != _CPU or "bfloat16" in str(getattr(x, "dtype", "")):
        array = x if isinstance(x, np.ndarray) else _on_a_backend(x, copy)
    else:
        array = np.from_dlpack(x)
    return asarray(array, device=device, copy=copy if device is not None else bool(copy))


def _on_a_backend(x: Any, copy: bool | None) -> Array:
    """What NumPy cannot exchange, as an array of the first backend that can."""
    for name in entry_points():
        if (array := backend_class(name)._from_dlpack(x, copy)) is not None:
            return array
    raise ExchangeError(f"DLPack: no installed backend can take this {type(x).__name__}")


def export(
    x: Operand,
    /,
    *,
    stream: Any = None,
    max_version: tuple[int, int] | None = None,
    dl_device: tuple[int, int] | None = None,
    copy: bool | None = _NOT_PASSED,
) -> Any:
    """A DLPack capsule of the values. Unless `copy` is false, only NumPy and JAX share memory.

    Other consumers ignore DLPack's read-only flag, as PyTorch does, so they get a copy.
    """
    tensor = _computed(x)
    extraction.refuse_if_recorded(x, "DLPack export")
    if max_version is not None and max_version[0] < 1:
        max_version = None  # capsules before 1.0 carry no version
    # DLPack does not name the consumer. NumPy passes `copy=None`, which PyTorch leaves out.
    to_numpy = copy is None and stream is None and max_version is not None and dl_device is None
    to_jax = sys._getframe(1).f_globals.get("__name__", "").startswith("jax.")
    if copy is False:
        data = _shared(shared_array(tensor), max_version is not None)
    elif copy is not True and to_numpy and _is_plain(tensor):
        data = read_only_array(x)
    elif copy is not True and to_jax and hasattr(tensor._data, "sharding"):
        data = tensor._data
    else:
        data = _copy(tensor._data)
    copy = False if copy is False else None  # a move to another device may still need one
    return data.__dlpack__(stream=stream, max_version=max_version, dl_device=dl_device, copy=copy)


def _is_plain(x: Tensor) -> bool:
    """Whether NumPy can export it where it lies."""
    return x.dtype is not dtypes.bfloat16 and x.__dlpack_device__()[0] == _CPU


def _shared(data: Array, versioned: bool) -> Array:
    if not isinstance(data, np.ndarray):
        return data
    if data.dtype == dtypes.bfloat16:
        raise ExchangeError("DLPack export: NumPy's bfloat16 needs a copy; leave `copy` unset")
    if any(stride < 0 and n > 1 for stride, n in zip(data.strides, data.shape)):  # PyTorch aborts
        raise ExchangeError("DLPack export: a reversed view needs a copy; leave `copy` unset")
    if not versioned and not data.flags.writeable:
        raise ExchangeError("DLPack export: before version 1.0, read-only memory needs a copy")
    view = data.view()
    view.flags.writeable = not versioned
    return view


def _copy(data: Array) -> Array:
    """A dense copy on the same device, which the consumer may write to."""
    if backend := owner(data):
        return backend._copy(data)
    array = np.array(data, order="C")
    return _on_a_backend(array, True) if array.dtype == dtypes.bfloat16 else array


def export_device(x: Operand, /) -> tuple[int, int]:
    """DLPack's codes for the kind and the number of the device."""
    data = _computed(x)._data
    return (_CPU, 0) if isinstance(data, np.generic) else data.__dlpack_device__()


def _computed(x: Operand) -> Tensor:
    tensor = x._tensor()
    if isinstance(tensor._data, Placeholder):
        tensor._data.refuse("DLPack export")
    return tensor
