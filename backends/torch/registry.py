"""The tables in which the other modules of the PyTorch backend register their kernels.

A planner, `function(*specs, **attrs)`, returns a kernel that suits an op's input specs and
attributes. If the op has no planner, or the planner returns `None`, the op's entry in `kernel` runs
as `function(*tensors, **attrs)`. An op with neither runs as its definition.
"""

from unified_api.backends.shared.registry import OpTable

planner = OpTable()
kernel = OpTable()
