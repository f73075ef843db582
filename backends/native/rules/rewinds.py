"""The rule for the buffers in which a `while_loop` saves values for its backward pass.

`shared/passes/rewinds.py` makes those buffers. Saving and loading lower to scatters and gathers.
"""

from unified_api.backends.native.ir.lazy_arrays import LazyArray
from unified_api.backends.native.schedule.scheduler import OpSite, Scheduler, any_dtype_rules
from unified_api.core import TensorSpec


@any_dtype_rules
def new_buffer(s: Scheduler, site: OpSite, spec: TensorSpec, label: int) -> list[LazyArray]:
    """Reserve memory and leave it uncleared, so that a page costs nothing until it is written."""
    return [s.block.allocate(spec.dims, spec.dtype)]
