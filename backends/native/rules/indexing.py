"""Rules for gathers, scatters, and updates of a slice.

An update is lowered as a copy of the whole array, and then a store into the copy. If nothing uses
the original afterwards, the copy is later removed, and the update runs in place.

An index that is linear, such as `arange(n)`, becomes a stride. So does a *window*, such as
`start + arange(n)`, whenever a test at run time shows that it lies within its axis.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from unified_api.backends.native.ir.indices import LinearIndex, as_linear, dynamic_axes
from unified_api.backends.native.ir.lazy_arrays import (
    Expr,
    LazyArray,
    cast,
    extent,
    literal,
    pointwise,
)
from unified_api.backends.native.ir.pieces import overlaid, piecewise
from unified_api.backends.native.rules.shapes import MIN_PIECEWISE_SIZE
from unified_api.backends.native.schedule.scheduler import (
    OpSite,
    Scheduler,
    any_dtype_rules,
    arithmetic_rules,
)
from unified_api.backends.shared.accumulation import scatter_add_dtype
from unified_api.core import Ints, dtypes
from unified_api.ops.indexing.subscripts import Window

# A scatter runs on one thread, so updates that cost more cycles than these are stored beforehand.
# The limit is higher for whole rows than for single elements, since rows can still use vectors.
_MAX_FUSED_ROW_CYCLES = 12
_MAX_FUSED_ELEMENT_CYCLES = 2
_MIN_WINDOW = 5  # a shorter window is read entry by entry as quickly as it can be tested


@any_dtype_rules
def set_slice(
    s: Scheduler, site: OpSite, x: LazyArray, part: LazyArray, window: Window
) -> LazyArray:
    """Return a copy of `x` with `part` in the slice that `window` describes."""
    is_mostly_replaced = 2 * part.size > x.size
    if part.size and x.size >= MIN_PIECEWISE_SIZE and (x.is_literal or is_mostly_replaced):
        lazy = _lazily_replaced(s, x, part, window)
        if lazy:
            return lazy
    part = _read_before_update(s, x, part)
    result = s.mutable_copy(x)
    s.block.store(result.sliced(window), part)
    return result


def _lazily_replaced(
    s: Scheduler, x: LazyArray, part: LazyArray, window: Window
) -> LazyArray | None:
    """Return `set_slice` as a piecewise array, or `None` if the window's steps forbid that."""
    ranges = [(entry, 1, 1) if isinstance(entry, int) else entry for entry in window]
    ranges += [(0, n, 1) for n in x.shape[len(window) :]]
    part = s.reshape(part, tuple([count for _, count, _ in ranges]))
    # The part lies in a box, which it fills unless some step skips entries.
    corner = [min(start, start + (count - 1) * step) for start, count, step in ranges]
    box = tuple([(count - 1) * abs(step) + 1 for _, count, step in ranges])
    within_box = tuple([(start - low, n, step) for (start, n, step), low in zip(ranges, corner)])
    if box == part.shape:
        return overlaid(x, part.sliced(within_box), corner)  # which flips the reversed axes
    if not x.is_literal or 2 * math.prod(box) > x.size:
        return None
    filled = s.block.materialize(LazyArray(box, x.expr), any_layout=False)
    s.block.store(filled.sliced(within_box), part)
    return overlaid(x, filled, corner)


@any_dtype_rules
def unslice(s: Scheduler, site: OpSite, part: LazyArray, window: Window, shape: Ints) -> LazyArray:
    """Lower the transpose of a slice, which places `part` in an array of zeros."""
    return set_slice(s, site, literal(0, part.dtype, shape), part, window)


def _read_before_update(s: Scheduler, x: LazyArray, operand: LazyArray) -> LazyArray:
    """Store an operand of an update now if it reads `x`, so that `x` can then be overwritten."""
    reads_x = x.is_view and any(load.buffer is x.buffer for load in operand.expr.loads())
    return s.block.materialize(operand) if reads_x else operand


class _Indexed(NamedTuple):
    """The loads that give `view[indices]`.

    Attributes:
        general: A load that is right for any indices.
        strided: If some index is a window, a faster load, which is right only where `fits`.
        fits: Whether every window lies within its axis, with no negative entry.
    """

    general: LazyArray
    strided: LazyArray | None = None
    fits: LazyArray | None = None


def _indexed(s: Scheduler, view: LazyArray, indices: Sequence[LazyArray], shape: Ints) -> _Indexed:
    """Return the loads of `view[indices]`, whose shape is `shape`. The indices apply to first axes.

    No input can make these loads leave the buffer, since each index is clamped or tested.
    """
    row_shape = view.shape[len(indices) :]
    index_shape = shape[: len(shape) - len(row_shape)]
    row_strides = (0,) * len(index_shape) + view.strides[len(indices) :]
    # The addresses of the two loads, in bytes. Each index adds a term to both.
    general = LinearIndex(None, view.expr.offset, row_strides)
    strided = general
    tests = []
    for index, size, stride in zip(indices, view.shape, view.strides):
        entries = index.broadcast(index_shape).with_trailing_axes(row_shape)
        linear = as_linear(entries)
        if linear and _is_surely_in_bounds(linear, shape, size):
            address = linear._replace(offset=linear.offset % size).times(stride)
            general = general.plus(address)
            strided = strided.plus(address)
            continue
        if not linear:  # stores a costly index, which the broadcast would compute many times
            entries = s.broadcast(index, index_shape).with_trailing_axes(row_shape)
        clamped = LinearIndex(pointwise("clamp", entries, size), 0, (0,) * len(shape))
        general = general.plus(clamped.times(stride))
        window = _as_window(linear, shape, size) if linear else None
        if window:
            tests.append(window.fits)
        strided = strided.plus((window.entries if window else clamped).times(stride))

    def load(address: LinearIndex) -> LazyArray:
        offsets = [_computed_once(s, address.dynamic).expr] if address.dynamic else []
        _, offset, strides = address
        expr = Expr("load", view.dtype, offsets, buffer=view.buffer, offset=offset, strides=strides)
        return LazyArray(shape, expr)

    if not tests:
        return _Indexed(load(general))
    fits = functools.reduce(functools.partial(pointwise, "bitwise_and"), tests)
    return _Indexed(load(general), load(strided), _computed_once(s, fits))


def _is_surely_in_bounds(index: LinearIndex, shape: Ints, size: int) -> bool:
    """Return whether constant indices are all within an axis, and all count from the same end."""
    low, high = extent(shape, index.offset, index.strides)
    return not index.dynamic and (0 <= low <= high < size or -size <= low <= high < 0)


class _TestedWindow(NamedTuple):
    """A window of indices, which may be used without clamping only where `fits` is true."""

    entries: LinearIndex
    fits: LazyArray


def _as_window(index: LinearIndex, shape: Ints, size: int) -> _TestedWindow | None:
    """Return a window into an axis of `size` entries, or `None` if testing it would not pay."""
    low, high = extent(shape, index.offset, index.strides)
    length = high - low + 1
    if not index.dynamic or not _MIN_WINDOW <= length <= size:
        return None
    start = pointwise("add", index.dynamic, low)
    # A negative start becomes a huge unsigned one, so one comparison tests both ends.
    fits = pointwise("less_equal", cast(start, dtypes.uint64), size - length, dtype=dtypes.bool)
    return _TestedWindow(LinearIndex(start, index.offset - low, index.strides), fits)


def _computed_once(s: Scheduler, x: LazyArray) -> LazyArray:
    """Store an array as one number if it is the same everywhere, to keep expressions small."""
    if x.size == 1 or dynamic_axes(x):
        return x
    return s.realize(x.permuted(())).broadcast(x.shape)


@any_dtype_rules
def gather(s: Scheduler, site: OpSite, x: LazyArray, *indices: LazyArray) -> LazyArray:
    if x.is_literal:
        return LazyArray(site.output.dims, x.expr)
    general, strided, fits = _indexed(s, s.realize(x), indices, site.output.dims)
    if strided and fits:
        return piecewise(pointwise("likely", fits), strided, general)
    return general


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
    indices_with_rows = [index for index in safe_indices if index.shape and index.shape[-1] > 1]
    scatters_rows = len(indices) < len(x.shape) or any(map(as_linear, indices_with_rows))
    max_cycles = _MAX_FUSED_ROW_CYCLES if scatters_rows else _MAX_FUSED_ELEMENT_CYCLES
    if updates.expr.cycles > max_cycles:
        updates = s.realize(updates)
    if combine == "add" and x.dtype is dtypes.bool:
        combine = "maximum"  # NumPy adds booleans with "or"
    result = s.mutable_copy(x)
    general, strided, fits = _indexed(s, result, safe_indices, updates.shape)

    def scatter(target: LazyArray, scheduler: Scheduler) -> None:
        scheduler.block.store(_as_indirect(target), updates, combine)

    if strided and fits and not dynamic_axes(fits):
        if_fits = functools.partial(scatter, strided)
        otherwise = functools.partial(scatter, general)
        s.add_branch(fits.permuted(()), if_fits, otherwise, writes=[result])
    else:
        scatter(general, s)
    return result


def _as_indirect(target: LazyArray) -> LazyArray:
    """Make a load indirect, so that a store to it runs in order, as addresses may repeat."""
    load = target.expr
    offsets = load.arguments or [literal(0, dtypes.int64).expr]
    indirect = Expr(
        "load", load.dtype, offsets, buffer=load.buffer, offset=load.offset, strides=load.strides
    )
    return LazyArray(target.shape, indirect)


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


@any_dtype_rules
def check_index(
    s: Scheduler, site: OpSite, index: LazyArray, size: int, lowest: int, name: str
) -> list[LazyArray] | None:
    """Lower the check of some indices. Of a linear index, only the two ends need to be tested."""
    linear = as_linear(index) if index.size else None
    if linear:
        low, high = extent(index.shape, linear.offset, linear.strides)
        if not linear.dynamic and lowest <= low and high < size:
            return []
        ends = [
            (0, 2, n - 1) if step else (0, n, 1) for n, step in zip(index.shape, linear.strides)
        ]
        index = index.sliced(tuple(ends))
        site = site._replace(input_specs=[site.input_specs[0].with_shape(index.shape)])
    return s.decompose(site, index, size=size, lowest=lowest, name=name)
