"""The Array API standard's ways to find our namespace from a tensor, and to ask what it has."""

import sys
from types import ModuleType
from typing import Any, final

import numpy as np

from unified_api.core import Device, DType, DTypeLike, current, current_backend, dtypes
from unified_api.core.spec import MAX_RANK
from unified_api.errors import ArgumentError
from unified_api.ops.tensor.devices import backend_on
from unified_api.ops.tensor.dtype_info import isdtype

API_VERSION = "2025.12"

_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", API_VERSION)


def array_namespace(x: object, /, *, api_version: str | None = None) -> ModuleType:
    """Return the `unified_api` module, after checking that it supports the `api_version` given."""
    if api_version is not None and api_version not in _VERSIONS:
        raise ArgumentError(f"api_version must be one of {_VERSIONS}, got {api_version!r}")
    return sys.modules["unified_api"]


@final
class NamespaceInfo:
    """The Array API standard's inspection API. Its answers are for the current context.

    Example:
        >>> ua.__array_namespace_info__().default_dtypes()["real floating"]
        dtype('float64')
    """

    def capabilities(self) -> dict[str, Any]:
        """Return which of the standard's optional features are available.

        Returns:
            A dict with "max dimensions", "boolean indexing" and "data-dependent shapes". The last
            two are false under a trace, where shapes cannot depend on values.
        """
        is_eager = not current().tracing
        return {
            "boolean indexing": is_eager,
            "data-dependent shapes": is_eager,
            "max dimensions": MAX_RANK,
        }

    def default_device(self) -> Any:
        """Return the device that new tensors go to."""
        return getattr(current_backend().place(np.zeros((), np.float32)), "device", None)

    def devices(self) -> tuple[Any, ...]:
        """Return the current backend's devices."""
        return current_backend().devices()

    def default_dtypes(self, *, device: Device = None) -> dict[str, DType]:
        """Return the default dtype of each kind, which is the same on every device.

        Args:
            device: A device, which is only checked.

        Returns:
            A dict with the keys "real floating", "complex floating", "integral" and "indexing".

        Raises:
            BackendError: If no installed backend has that device.
        """
        _check_device(device)
        return {
            "real floating": dtypes.float64,
            "complex floating": dtypes.complex128,
            "integral": dtypes.int64,
            "indexing": dtypes.int64,
        }

    def dtypes(
        self, *, device: Device = None, kind: DTypeLike | tuple[DTypeLike, ...] | None = None
    ) -> dict[str, DType]:
        """Return the standard's dtypes by name. The standard has neither float16 nor bfloat16.

        Args:
            device: A device, which is only checked.
            kind: The kind or kinds to list, as `isdtype` takes them. By default, all.

        Raises:
            BackendError: If no installed backend has that device.
        """
        _check_device(device)
        standard = [dtype for dtype in dtypes.SHORT_NAMES if dtype not in dtypes.HALF]
        return {dtype.name: dtype for dtype in standard if kind is None or isdtype(dtype, kind)}


def _check_device(device: Any) -> None:
    if device is not None:
        backend_on(device)
