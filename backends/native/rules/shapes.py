"""Rules for the ops that rearrange elements. They store only to join many or tiny arrays."""

import math
from collections.abc import Sequence

from unified_api.backends.native.ir.lazy_arrays import LazyArray
from unified_api.backends.native.ir.pieces import joined
from unified_api.backends.native.schedule.scheduler import OpSite, Scheduler, any_dtype_rules
from unified_api.core import Ints

# An array of more parts than this is stored, since each edge adds a mask to every user.
_MAX_LAZY_PARTS = 4
# So is an array of fewer elements than this, which has hardly a vector that is clear of the edges.
MIN_PIECEWISE_SIZE = 32

any_dtype_rules.update(
    reshape=lambda s, site, x, shape: s.reshape(x, shape),
    permute_dims=lambda s, site, x, axes: x.permuted(axes),
    broadcast_to=lambda s, site, x, shape: s.broadcast(x, shape),
    slice=lambda s, site, x, window: x.sliced(window),
    unstack=lambda s, site, x: [x.sliced((i,)) for i in range(x.shape[0])],
)


def concatenate(s: Scheduler, parts: Sequence[LazyArray], axis: int, shape: Ints) -> LazyArray:
    """Store arrays of one dtype side by side along an axis, in a new row-major array of `shape`."""
    result = s.block.allocate(shape, parts[0].dtype)
    start = 0
    for part in parts:
        s.block.store(result.narrowed(axis, start, part.shape[axis]), part, disjoint=True)
        start += part.shape[axis]
    return result


def _join(s: Scheduler, parts: Sequence[LazyArray], axis: int, shape: Ints) -> LazyArray:
    """Return arrays side by side along an axis, as a piecewise array if they are few."""
    parts = [part for part in parts if part.size]
    if len(parts) <= _MAX_LAZY_PARTS and math.prod(shape) >= MIN_PIECEWISE_SIZE:
        return joined(parts, axis, shape)
    return concatenate(s, parts, axis, shape)


@any_dtype_rules
def concat(s: Scheduler, site: OpSite, *parts: LazyArray, axis: int) -> LazyArray:
    return _join(s, parts, axis, site.output.dims)


@any_dtype_rules
def stack(s: Scheduler, site: OpSite, *parts: LazyArray) -> LazyArray:
    rows = [s.reshape(part, (1, *part.shape)) for part in parts]
    return _join(s, rows, 0, site.output.dims)
