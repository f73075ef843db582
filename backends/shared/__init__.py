"""Kernels written once over a NumPy-like module `xp`. A backend overrides those that differ."""

from unified_api.backends.shared import (
    activations,
    bits,
    cumulative,
    elementwise,
    fourier,
    linalg,
    numerics,
    structural,
)
from unified_api.backends.shared.table import find_kernel

__all__ = [
    "activations",
    "bits",
    "cumulative",
    "elementwise",
    "find_kernel",
    "fourier",
    "linalg",
    "numerics",
    "structural",
]
