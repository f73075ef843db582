"""Kernels written once over a NumPy-like module `xp`. A backend overrides those that differ."""

from unified_api.backends.shared import kernels, linalg  # noqa: F401
