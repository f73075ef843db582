"""The code that several backends use.

`kernels.py` and `linalg.py` hold kernels that are written once, over any NumPy-like module, and
`registry.py` finds them. `compiler.py` and `source.py` compile a program to Python, for NumPy and
PyTorch. `passes/` holds optimizations that any compiler may apply.
"""

# Importing these registers their kernels.
from unified_api.backends.shared import kernels, linalg  # noqa: F401
