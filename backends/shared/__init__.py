"""What several backends use: kernels over a NumPy-like module `xp`, and a compiler to Python."""

from unified_api.backends.shared import kernels, linalg  # noqa: F401
