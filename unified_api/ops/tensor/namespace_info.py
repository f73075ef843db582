"""What code written for the Array API standard can ask about this namespace."""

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
    """The `unified_api` module."""
    if api_version is not None and api_version not in _VERSIONS:
        raise ArgumentError(f"api_version must be one of {_VERSIONS}, got {api_version!r}")
    return sys.modules["unified_api"]


@final
class NamespaceInfo:
    """The standard's inspection API. Its answers are for the current context.

    >>> ua.__array_namespace_info__().default_dtypes()["real floating"]
    dtype('float64')
    """

    def capabilities(self) -> dict[str, Any]:
        """Shapes may depend on values, except under a trace."""
        immediate = not current().tracing
        return {
            "boolean indexing": immediate,
            "data-dependent shapes": immediate,
            "max dimensions": MAX_RANK,
        }

    def default_device(self) -> Any:
        """Where new tensors go."""
        return getattr(current_backend().place(np.zeros((), np.float32)), "device", None)

    def devices(self) -> tuple[Any, ...]:
        """The current backend's devices."""
        return current_backend().devices()

    def default_dtypes(self, *, device: Device = None) -> dict[str, DType]:
        """The dtypes of Python numbers and of indices, which are the same on every device."""
        _check(device)
        return {
            "real floating": dtypes.float64,
            "complex floating": dtypes.complex128,
            "integral": dtypes.int64,
            "indexing": dtypes.int64,
        }

    def dtypes(
        self, *, device: Device = None, kind: DTypeLike | tuple[DTypeLike, ...] | None = None
    ) -> dict[str, DType]:
        """The standard's dtypes, or those of a kind. It leaves out float16 and bfloat16."""
        _check(device)
        standard = [dtype for dtype in dtypes.SHORT_NAMES if dtype not in dtypes.HALF]
        return {dtype.name: dtype for dtype in standard if kind is None or isdtype(dtype, kind)}


def _check(device: Any) -> None:
    if device is not None:
        backend_on(device)
