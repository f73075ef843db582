"""Kernels written once over a NumPy-like module `xp`. A backend overrides those that differ."""

from unified_api.backends.kernels import bits, elementwise, structural
from unified_api.backends.kernels.table import find_kernel

__all__ = ["bits", "elementwise", "find_kernel", "structural"]
