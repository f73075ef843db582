"""Exchanging arrays with other libraries through DLPack, the standard for sharing their memory.

Arrays come in without a copy. They go out as a copy unless the consumer is known to leave them
unchanged, or the user passes `copy=False`.
"""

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
    """The default of `copy`, which lets `export` tell whether the consumer passed `copy=None`."""

    def __repr__(self) -> str:
        return "None"


_NOT_PASSED: Any = _NotPassed()


def from_dlpack(x: Any, /, *, device: Device = None, copy: bool | None = None) -> Tensor:
    """Return a tensor that shares the memory of another library's array, such as a `torch.Tensor`.

    Args:
        x: An array that has a `__dlpack__` method.
        device: The device to put the result on. By default, it stays where `x` is.
        copy: `True` to copy always. By default the memory is shared unless `device` needs a move,
            and with `False` such a move raises.

    Raises:
        ArgumentTypeError: If `x` has no `__dlpack__` method. Use `asarray` for such a value.
        ArgumentError: If `copy` is false and a copy is needed.
        ExchangeError: If no installed backend can take the array's device or dtype.

    Example:
        >>> array = np.arange(3.0)
        >>> np.shares_memory(np.from_dlpack(ua.from_dlpack(array)), array)
        True
    """
    if isinstance(x, Operand) or owner(x):
        return asarray(x, device=device, copy=copy)
    if not hasattr(x, "__dlpack__"):
        raise ArgumentTypeError(f"from_dlpack: {type(x).__name__} has no __dlpack__; use asarray")
    device_kind, _ = x.__dlpack_device__()
    # NumPy can take neither an accelerator's memory nor bfloat16.
    if device_kind != _CPU or "bfloat16" in str(getattr(x, "dtype", "")):
        array = x if isinstance(x, np.ndarray) else _on_a_backend(x, copy)
    else:
        array = np.from_dlpack(x)
    if device is None:
        copy = bool(copy)  # with `None`, the current backend could copy the array to its own memory
    return asarray(array, device=device, copy=copy)


def _on_a_backend(x: Any, copy: bool | None) -> Array:
    """Import `x`, which NumPy's DLPack cannot handle, into the first backend that can take it."""
    for name in entry_points():
        array = backend_class(name)._from_dlpack(x, copy)
        if array is not None:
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
    """Return a DLPack capsule of the values. This is `Tensor.__dlpack__`.

    Unless `copy` is false, only NumPy and JAX may share the tensor's memory. Other consumers get a
    copy, since they may ignore DLPack's read-only flag, as PyTorch does.
    """
    tensor = _with_values(x)
    extraction.refuse_if_recorded(x, "DLPack export")
    if max_version is not None and max_version[0] < 1:
        max_version = None  # capsules before 1.0 carry no version
    # DLPack does not name the consumer. NumPy passes `copy=None`, which PyTorch leaves out.
    is_for_numpy = copy is None and stream is None and max_version is not None and dl_device is None
    is_for_jax = sys._getframe(1).f_globals.get("__name__", "").startswith("jax.")
    if copy is False:
        data = _shareable(shared_array(tensor), max_version is not None)
    elif copy is not True and is_for_numpy and _numpy_can_export(tensor):
        data = read_only_array(x)
    elif copy is not True and is_for_jax and hasattr(tensor._data, "sharding"):  # JAX's own array
        data = tensor._data
    else:
        data = _writable_copy(tensor._data)
    copy = False if copy is False else None  # a move to another device may still need a copy
    return data.__dlpack__(stream=stream, max_version=max_version, dl_device=dl_device, copy=copy)


def _numpy_can_export(x: Tensor) -> bool:
    """Return whether NumPy can export the tensor's memory as it is."""
    device_kind, _ = x.__dlpack_device__()
    return x.dtype is not dtypes.bfloat16 and device_kind == _CPU


def _shareable(data: Array, has_read_only_flag: bool) -> Array:
    """Return the array in a form that DLPack can share, or raise if it needs a copy.

    `has_read_only_flag` says whether the consumer's version of DLPack, 1.0 or later, has that flag.
    """
    if not isinstance(data, np.ndarray):
        return data
    if data.dtype == dtypes.bfloat16:
        raise ExchangeError("DLPack export: NumPy's bfloat16 needs a copy; leave `copy` unset")
    is_reversed = any(stride < 0 and n > 1 for stride, n in zip(data.strides, data.shape))
    if is_reversed:  # PyTorch would abort the process
        raise ExchangeError("DLPack export: a reversed view needs a copy; leave `copy` unset")
    if not has_read_only_flag and not data.flags.writeable:
        raise ExchangeError("DLPack export: before version 1.0, read-only memory needs a copy")
    view = data.view()
    view.flags.writeable = not has_read_only_flag
    return view


def _writable_copy(data: Array) -> Array:
    """Return a dense copy on the same device, which the consumer may write to."""
    if backend := owner(data):
        return backend._copy(data)
    array = np.array(data, order="C")
    return _on_a_backend(array, True) if array.dtype == dtypes.bfloat16 else array


def export_device(x: Operand, /) -> tuple[int, int]:
    """Return DLPack's codes for the kind and the number of the tensor's device."""
    data = _with_values(x)._data
    return (_CPU, 0) if isinstance(data, np.generic) else data.__dlpack_device__()


def _with_values(x: Operand) -> Tensor:
    """Return `x` as a plain tensor, or raise if it is traced and so has no values."""
    tensor = x._tensor()
    if isinstance(tensor._data, Placeholder):
        tensor._data.refuse("DLPack export")
    return tensor
