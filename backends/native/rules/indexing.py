"""Rules for gathers, scatters, and updates of a slice.

An update is lowered as a copy of the whole array, and then a store into the copy. If nothing uses
the original afterwards, the copy is later removed, and the update runs in place.
"""

import functools
from collections.abc import Sequence

from unified_api.backends.native.ir.lazy_arrays import Expr, LazyArray, cast, literal, pointwise
from unified_api.backends.native.schedule.scheduler import (
    OpSite,
    Scheduler,
    any_dtype_rules,
    arithmetic_rules,
)
from unified_api.backends.shared.accumulation import scatter_add_dtype
from unified_api.core import Ints, dtypes
from unified_api.ops.indexing.subscripts import Window

# A gather is stored at once if its source is this many times larger. Left lazy, it would keep the
# source alive, and so could force a later update of the source to copy all of it.
_SMALL_GATHER_RATIO = 8
# A scatter runs on one thread, so updates that cost more cycles than these are stored beforehand.
# The limit is higher for whole rows than for single elements, since rows can still use vectors.
_MAX_FUSED_ROW_CYCLES = 12
_MAX_FUSED_ELEMENT_CYCLES = 2


@any_dtype_rules
def set_slice(
    s: Scheduler, site: OpSite, x: LazyArray, part: LazyArray, window: Window
) -> LazyArray:
    """Return a copy of `x` with `part` in the slice that `window` describes."""
    part = _read_before_update(s, x, part)
    result = s.block.mutable_copy(x)
    s.block.store(result.sliced(window), part)
    return result


@any_dtype_rules
def unslice(s: Scheduler, site: OpSite, part: LazyArray, window: Window, shape: Ints) -> LazyArray:
    """Lower the transpose of a slice, which places `part` in an array of zeros."""
    return set_slice(s, site, literal(0, part.dtype, shape), part, window)


def _read_before_update(s: Scheduler, x: LazyArray, operand: LazyArray) -> LazyArray:
    """Store an operand of an update now if it reads `x`, so that `x` can then be overwritten."""
    reads_x = x.is_view and any(load.buffer is x.buffer for load in operand.expr.loads())
    return s.block.materialize(operand) if reads_x else operand


def _indirect_load(
    s: Scheduler, view: LazyArray, indices: Sequence[LazyArray], shape: Ints
) -> LazyArray:
    """Return `view[indices]`, whose shape is `shape`. The indices apply to the first axes.

    Each index is clamped to its axis, so that no input can make native code leave the buffer.
    """
    row_shape = view.shape[len(indices) :]
    index_shape = shape[: len(shape) - len(row_shape)]
    offsets = []
    for index, size, stride in zip(indices, view.shape, view.strides):
        index = s.broadcast(index, index_shape).with_trailing_axes(row_shape)
        offsets.append(pointwise("multiply", pointwise("clamp", index, size), stride))
    offset = functools.reduce(functools.partial(pointwise, "add"), offsets)
    load = Expr(
        "load",
        view.dtype,
        [offset.expr],
        buffer=view.buffer,
        offset=view.expr.offset,
        strides=(0,) * len(index_shape) + view.strides[len(indices) :],
    )
    return LazyArray(shape, load)


@any_dtype_rules
def gather(s: Scheduler, site: OpSite, x: LazyArray, *indices: LazyArray) -> LazyArray:
    if x.is_literal:
        return LazyArray(site.output.dims, x.expr)
    result = _indirect_load(s, s.realize(x), indices, site.output.dims)
    is_small = result.size * _SMALL_GATHER_RATIO <= x.size
    return s.block.materialize(result) if is_small else result


def _scatter(
    combine: str,
    s: Scheduler,
    site: OpSite,
    x: LazyArray,
    updates: LazyArray,
    *indices: LazyArray,
) -> LazyArray:
    """Merge `updates` into `x[indices]` with the operation `combine`, or overwrite if it is ""."""
    if not updates.size:
        return x
    updates = _read_before_update(s, x, updates)
    safe_indices = [_read_before_update(s, x, index) for index in indices]
    scatters_rows = len(indices) < len(x.shape)
    max_cycles = _MAX_FUSED_ROW_CYCLES if scatters_rows else _MAX_FUSED_ELEMENT_CYCLES
    if updates.expr.cycles > max_cycles:
        updates = s.realize(updates)
    if combine == "add" and x.dtype is dtypes.bool:
        combine = "maximum"  # NumPy adds booleans with "or"
    result = s.block.mutable_copy(x)
    s.block.store(_indirect_load(s, result, safe_indices, updates.shape), updates, combine)
    return result


def _scatter_add(
    s: Scheduler, site: OpSite, x: LazyArray, updates: LazyArray, *indices: LazyArray
) -> LazyArray:
    """Add `updates` into `x[indices]`, in a wider dtype if there are very many indices."""
    dtype = scatter_add_dtype(x.dtype, updates.shape, len(x.shape) - len(indices))
    return cast(_scatter("add", s, site, cast(x, dtype), cast(updates, dtype), *indices), x.dtype)


any_dtype_rules["scatter_set"] = functools.partial(_scatter, "")
arithmetic_rules.update(
    scatter_add=_scatter_add,
    scatter_multiply=functools.partial(_scatter, "multiply"),
    scatter_max=functools.partial(_scatter, "maximum"),
    scatter_min=functools.partial(_scatter, "minimum"),
)
