"""Rules for the running totals, `prod`, `argmax` and `argmin`, which fold the lines of an array.

A *line* is the elements along one axis, and to *fold* it is to combine them from first to last.
Floats are added and multiplied in just that order, so they round and overflow as in NumPy.
"""

import functools
import itertools
import math

from unified_api.backends.native.ir.lazy_arrays import LazyArray, cast, literal, pointwise
from unified_api.backends.native.ir.line_routines import MAX_BLOCK_LINES, Fold, FoldOperands, Walk
from unified_api.backends.native.ir.rounding import ceil_div, floor_power_of_two, round_up
from unified_api.backends.native.ir.target import task_count, thread_count, vector_bytes
from unified_api.backends.native.rules.lines import LineOrder, call_routine
from unified_api.backends.native.rules.reductions import reduce_axes
from unified_api.backends.native.rules.shapes import concatenate
from unified_api.backends.native.schedule.scheduler import (
    OpSite,
    Scheduler,
    any_dtype_rules,
    arithmetic_rules,
)
from unified_api.core import DType, Ints, dtypes

_SEARCHES = ("argmax", "argmin")
# A short fold is unrolled into expressions, which fuse with other ops and can be inlined in a loop.
_MAX_UNROLLED_LENGTH = 8
_MAX_UNROLLED_NODES = 128  # in the whole expression, to bound the compile time
# Up to this many elements, being fused and inlined matters more than the number of passes.
_SMALL_ARRAY = 64
_MAX_FLOAT32_SUM_LENGTH = 1024  # a longer running sum would drift, so it is kept in float64

_CHAINS = 4  # this many independent totals hide the latency of an addition or a comparison
_MIN_UNROLLED_VECTORS = 4  # on an axis; with fewer, the shifted last vector would repeat too much
_MIN_BLOCK_LINES = 4  # fewer neighbouring lines are quicker to keep in registers
_MIN_SHARED_BLOCK_LINES = 64  # threads would share most of the cache lines of narrower blocks
_MIN_VECTOR_WALK_LENGTH = 16  # on a shorter line, merging the lanes would be most of the work
_STEP_CYCLES = 3  # to combine one vector of elements with its totals


def _fold(s: Scheduler, combine: str, x: LazyArray, axis: int, keeps_all: bool) -> LazyArray:
    """Fold lines of at least two elements. Unless `keeps_all`, the result's `axis` has size 1."""
    order = LineOrder.in_memory(x, axis)
    source = s.as_view(order.merged(s, x))
    outer, length, inner = source.shape
    dtype = dtypes.int64 if combine in _SEARCHES else x.dtype
    result = s.block.allocate((outer, length if keeps_all else 1, inner), dtype)
    target = result

    routine = _fold_routine(combine, source, keeps_all)
    if routine.walk is not Walk.BLOCKS and outer > inner:  # the lanes go along the longer axis
        source, target = source.permuted((2, 1, 0)), target.permuted((2, 1, 0))
    outer, length, lines = source.shape
    block_lines = 1 if routine.walk is Walk.VECTORS else routine.lanes
    if routine.walk is Walk.BLOCKS:
        blocks_for_threads = min(ceil_div(thread_count(), outer), lines // _MIN_SHARED_BLOCK_LINES)
        blocks = max(ceil_div(lines, MAX_BLOCK_LINES), blocks_for_threads)
        block_lines = round_up(ceil_div(lines, blocks), routine.lanes)

    elements_per_step = min(routine.lanes, vector_bytes() // x.dtype.itemsize)
    cycles = x.size * _STEP_CYCLES // elements_per_step
    tasks = task_count(outer * ceil_div(lines, block_lines), cycles)
    operands = FoldOperands(
        source=source,
        target=target,
        tasks=tasks,
        outer=outer,
        length=length,
        lines=lines,
        block_lines=block_lines,
        source_outer_stride=source.strides[0],
        source_step=source.strides[1],
        source_line_stride=source.strides[2],
        target_outer_stride=target.strides[0],
        target_step=target.strides[1],
        target_line_stride=target.strides[2],
    )
    label = f"fold {combine}: {outer * lines} lines of {length}"
    call_routine(s, routine, operands, writes=[result], label=label, cycles=cycles, tasks=tasks)
    return order.restored(s, result)


def _fold_routine(combine: str, source: LazyArray, keeps_all: bool) -> Fold:
    """Choose the routine for a view of the shape `(outer, length, inner)`."""
    outer, length, inner = source.shape
    _, step, inner_stride = source.strides
    dtype = source.dtype
    state_dtype = _state_dtype(combine, dtype, length)
    register_lanes = vector_bytes() // max(dtype.itemsize, state_dtype.itemsize)
    # Complex parts are loaded lane by lane, so more lanes would only make the code longer.
    max_lanes = register_lanes if dtype in dtypes.COMPLEX else _CHAINS * register_lanes
    if inner >= _MIN_BLOCK_LINES and inner_stride == dtype.itemsize:
        wanted_lanes = max(register_lanes, inner // _MIN_UNROLLED_VECTORS)
        walk, lanes = Walk.BLOCKS, min(max_lanes, wanted_lanes, inner)
    elif combine in _SEARCHES and step == dtype.itemsize and length >= _MIN_VECTOR_WALK_LENGTH:
        walk, lanes = Walk.VECTORS, min(max_lanes, length // _MIN_UNROLLED_VECTORS)
    else:
        walk, lanes = Walk.CHAINS, min(_CHAINS, max(outer, inner))
    return Fold(combine, dtype, state_dtype, keeps_all, walk, floor_power_of_two(lanes))


def _state_dtype(combine: str, dtype: DType, length: int) -> DType:
    """Return the real dtype of the running total, or the dtype of the index, for one line."""
    if combine in _SEARCHES:  # a narrow index lets more lanes share a register
        is_narrow = dtype.itemsize <= 4 and length < 2**31
        return dtypes.int32 if is_narrow else dtypes.int64
    part_dtype = dtypes.real_dtype(dtype) if dtype in dtypes.COMPLEX else dtype
    is_long_sum = combine == "add" and length > _MAX_FLOAT32_SUM_LENGTH
    return dtypes.float64 if is_long_sum and part_dtype is dtypes.float32 else part_dtype


def _can_unroll(x: LazyArray, axis: int) -> bool:
    return x.dtype not in dtypes.COMPLEX and x.shape[axis] <= _MAX_UNROLLED_LENGTH


def _unrolled_totals(s: Scheduler, combine: str, x: LazyArray, axis: int) -> list[LazyArray]:
    """Return an expression for each running total, with size 1 on the axis."""
    length = x.shape[axis]
    if length * x.expr.node_count > _MAX_UNROLLED_NODES:
        x = s.realize(x)
    elements = [x.narrowed(axis, i, 1) for i in range(length)]
    return list(itertools.accumulate(elements, functools.partial(pointwise, combine)))


def _running_total(combine: str, s: Scheduler, site: OpSite, x: LazyArray, axis: int) -> LazyArray:
    """Lower `cumulative_sum` or `cumulative_prod`, whose operation is `combine`."""
    if x.shape[axis] == 1:
        return x
    if x.dtype in dtypes.HALF:
        return cast(_running_total(combine, s, site, cast(x, dtypes.float32), axis), x.dtype)
    if x.size <= _SMALL_ARRAY and _can_unroll(x, axis):
        return concatenate(s, _unrolled_totals(s, combine, x, axis), axis, x.shape)
    return _fold(s, combine, x, axis, keeps_all=True)


def _with_axes_merged(s: Scheduler, x: LazyArray, axes: Ints) -> tuple[LazyArray, int]:
    """Return `x` with the `axes` flattened into one axis, and the position of that axis."""
    position = min(axes, default=0)
    kept = [i for i in range(len(x.shape)) if i not in axes]
    shape = [x.shape[i] for i in kept]
    shape.insert(position, math.prod([x.shape[i] for i in axes]))
    together = x.permuted((*kept[:position], *axes, *kept[position:]))
    return s.reshape(together, tuple(shape)), position


@arithmetic_rules
def prod(s: Scheduler, site: OpSite, x: LazyArray, axes: Ints, keepdims: bool) -> LazyArray:
    shape = site.output.dims
    if not x.size:
        return literal(1, x.dtype, shape)
    if x.dtype in dtypes.INTEGRAL:  # integers give the same product in any order
        return reduce_axes(s, "multiply", x, axes, shape)
    x, axis = _with_axes_merged(s, x, axes)
    if _can_unroll(x, axis):
        return s.reshape(_unrolled_totals(s, "multiply", x, axis)[-1], shape)
    return s.reshape(_fold(s, "multiply", x, axis, keeps_all=False), shape)


def _extreme_index(
    name: str, s: Scheduler, site: OpSite, x: LazyArray, axes: Ints, keepdims: bool
) -> LazyArray | list[LazyArray] | None:
    """Lower `argmax` or `argmin`, which give the first position of the extreme, or of a NaN."""
    if x.size == site.output.size:
        return literal(0, dtypes.int64, site.output.dims)
    if x.size <= _SMALL_ARRAY:
        return s.decompose(site, x, axes=axes, keepdims=keepdims)
    x, axis = _with_axes_merged(s, x, axes)
    return s.reshape(_fold(s, name, x, axis, keeps_all=False), site.output.dims)


any_dtype_rules.update(
    cumulative_sum=functools.partial(_running_total, "add"),
    cumulative_prod=functools.partial(_running_total, "multiply"),
)
arithmetic_rules.update({name: functools.partial(_extreme_index, name) for name in _SEARCHES})
