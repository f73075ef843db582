"""Sharing memory with other array libraries through DLPack."""

from typing import Any

import numpy as np

from unified_api.core import Array, Device, Operand, Placeholder, Tensor, dtypes
from unified_api.core.backend import backend_class, entry_points, owner
from unified_api.errors import ArgumentTypeError, ExchangeError
from unified_api.ops import escapes
from unified_api.ops.casting import asarray

_CPU = 1  # DLPack's code for host memory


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
    copy: bool | None = None,
) -> Any:
    """A DLPack capsule of the values, which the consumer must not write to."""
    data = _data(x)
    escapes.refuse_if_recorded(x, "DLPack export")
    if max_version is not None and max_version[0] < 1:
        max_version = None  # capsules before 1.0 carry no version
    if isinstance(data, np.ndarray | np.generic):
        data = _exportable(np.asarray(data), max_version is not None, copy)
        copy = copy or None
    return data.__dlpack__(stream=stream, max_version=max_version, dl_device=dl_device, copy=copy)


def _exportable(array: np.ndarray, versioned: bool, copy: bool | None) -> Any:
    """Our views may be reversed, broadcast or read-only, which not every consumer can take."""
    if array.dtype == dtypes.bfloat16:
        if copy is False:
            raise ExchangeError("DLPack export: NumPy's bfloat16 needs a copy; leave `copy` unset")
        return _on_a_backend(array, True)
    if versioned:
        forward = all(stride > 0 or n < 2 for stride, n in zip(array.strides, array.shape))
        view = array.view() if forward or copy is False else array.copy()
        view.flags.writeable = False
        return view
    if array.flags.writeable and (array.flags.forc or copy is False):
        return array
    if copy is False:
        raise ExchangeError("DLPack export: before version 1.0, read-only memory needs a copy")
    return array.copy()


def export_device(x: Operand, /) -> tuple[int, int]:
    """DLPack's codes for the kind and the number of the device."""
    data = _data(x)
    return (_CPU, 0) if isinstance(data, np.generic) else data.__dlpack_device__()


def _data(x: Operand) -> Any:
    data = x._tensor()._data
    if isinstance(data, Placeholder):
        data.refuse("DLPack export")
    return data
