"""The tables in which the other modules of the PyTorch backend register their kernels.

A planner, `function(*specs, **attrs)`, chooses a kernel for one signature of an op. If the op has
no planner, or the planner returns `None`, its `function(*tensors, **attrs)` in `kernel` runs.
"""

from unified_api.backends.shared.registry import OpTable

planner = OpTable()
kernel = OpTable()
