"""Kernels of the Fourier transforms, which both libraries have under the ops' names."""

from typing import Any

from unified_api.backends.shared.table import KERNELS
from unified_api.core.tensor import Array


def _transform(name: str) -> None:
    def transform(xp: Any, x: Array, n: int, axis: int, norm: str) -> Array:
        return getattr(xp.fft, name)(x, n, axis, norm)

    KERNELS[name] = transform


for _name in ("fft", "ifft", "rfft", "irfft"):
    _transform(_name)
