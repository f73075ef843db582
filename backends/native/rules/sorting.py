"""Rules for `sort`, `argsort`, `top_k` and `searchsorted`.

They call the routines of `codegen/emit_sorting.py`, which need each *line*, the elements along the
sorted axis, to be contiguous. Threads share the lines, and one line is sorted by one thread.
"""

import numpy as np

from unified_api.backends.native.ir.lazy_arrays import LazyArray, constant_view, literal
from unified_api.backends.native.ir.line_routines import (
    MAX_RANKED_LENGTH,
    NETWORK_VECTORS,
    Sort,
    SortMethod,
    SortOperands,
    TableSearch,
    TableSearchOperands,
    TopK,
    TopKOperands,
)
from unified_api.backends.native.ir.rounding import ceil_div, floor_power_of_two
from unified_api.backends.native.ir.target import task_count, thread_count, vector_bytes
from unified_api.backends.native.rules.lines import LineOrder, call_routine, with_contiguous_axis
from unified_api.backends.native.schedule.scheduler import OpSite, Scheduler, arithmetic_rules
from unified_api.core import DType, dtypes

# A radix sort takes a pass for each byte of the dtype, so counting ranks wins for longer on wide
# dtypes. Ranks are counted up to this many elements for each byte.
_RANKED_LENGTH_PER_BYTE = 32
_RANK_LANES = 16  # a few registers, so that the loop's own cost does not show
_FEW_RANK_LANES = 8  # for lines that are no longer than this
_MAX_PARTITION_LANES = 8  # the table of permutations doubles with each lane
_MIN_QUICKSORT_ITEMSIZE = 4  # a radix sort of narrower values takes at most two passes
_SORT_CYCLES_PER_BYTE = 5

# `top_k` sorts its candidates once it has `_CAPACITY_FACTOR * k + _MIN_CAPACITY` of them.
_CAPACITY_FACTOR = 2
_MIN_CAPACITY = 8
_EXPECTED_SORTS = 4  # of the candidates of one line, for the estimate of cycles

_SEARCH_LANES = 16  # this many searches hide the latency of each other's loads
# Fewer queries than this go through the op's definition, which fuses and can be inlined in a loop.
_MIN_ROUTINE_QUERIES = 8
_SEARCH_STEP_CYCLES = 2


def _sort_routine(dtype: DType, length: int, with_indices: bool) -> Sort:
    """Choose the routine for lines of at most `length` elements."""
    lanes = min(vector_bytes() // dtype.itemsize, _MAX_PARTITION_LANES)
    fills_half_a_network = 2 * length >= NETWORK_VECTORS * lanes
    if fills_half_a_network and dtype.itemsize >= _MIN_QUICKSORT_ITEMSIZE and not with_indices:
        return Sort(dtype, with_indices, SortMethod.QUICKSORT, lanes)
    if length > min(_RANKED_LENGTH_PER_BYTE * dtype.itemsize, MAX_RANKED_LENGTH):
        return Sort(dtype, with_indices, SortMethod.RADIX, lanes=1)
    lanes = _FEW_RANK_LANES if length <= _FEW_RANK_LANES else _RANK_LANES
    return Sort(dtype, with_indices, SortMethod.RANKS, lanes)


def _partition_table(lanes: int, itemsize: int) -> np.ndarray:
    """Return, for each mask, the order of a vector's 32-bit words that puts the set lanes last."""
    is_set = np.arange(1 << lanes)[:, None] >> np.arange(lanes) & 1
    return np.argsort(is_set.repeat(itemsize // 4, axis=1), stable=True).astype(np.int32)


def _sorted(s: Scheduler, x: LazyArray, axis: int, with_indices: bool) -> LazyArray:
    """Return `x` sorted along an axis, or `with_indices` the positions that sort it."""
    order = LineOrder.in_memory(x, axis).with_axis_last()
    values = s.mutable_copy(order.merged(s, x))
    lines, length, _ = values.shape
    cycles = x.size * x.dtype.itemsize * _SORT_CYCLES_PER_BYTE
    tasks = task_count(lines, cycles, limit=thread_count())  # each task has its own scratch memory
    routine = _sort_routine(x.dtype, length, with_indices)
    spare_length = length
    permutations = values  # a placeholder, which the routine ignores
    if routine.method is SortMethod.QUICKSORT:
        spare_length = 2 * (length + NETWORK_VECTORS * routine.lanes)
        permutations = constant_view(_partition_table(routine.lanes, x.dtype.itemsize))
    spare_values = s.block.allocate((tasks, spare_length), x.dtype)
    indices, spare_indices = values, spare_values  # placeholders too
    if with_indices:
        indices = s.block.allocate(values.shape, dtypes.int64)
        spare_indices = s.block.allocate((tasks, length), dtypes.int64)
    operands = SortOperands(
        values=values,
        indices=indices,
        spare_values=spare_values,
        spare_indices=spare_indices,
        permutations=permutations,
        tasks=tasks,
        lines=lines,
        length=length,
        spare_length=spare_length,
    )
    call_routine(
        s,
        routine,
        operands,
        writes=[values, indices, spare_values, spare_indices],
        label=f"{'argsort' if with_indices else 'sort'}: {lines} lines of {length}",
        cycles=cycles,
        tasks=tasks,
    )
    return order.restored(s, indices if with_indices else values)


@arithmetic_rules
def sort(s: Scheduler, site: OpSite, x: LazyArray, axis: int) -> LazyArray:
    if x.shape[axis] == 1:
        return x
    return _sorted(s, x, axis, with_indices=False)


@arithmetic_rules
def argsort(s: Scheduler, site: OpSite, x: LazyArray, axis: int) -> LazyArray:
    if x.shape[axis] == 1:
        return literal(0, dtypes.int64, x.shape)
    return _sorted(s, x, axis, with_indices=True)


@arithmetic_rules
def top_k(
    s: Scheduler, site: OpSite, x: LazyArray, k: int, axis: int
) -> LazyArray | list[LazyArray] | None:
    if k == 1:  # the definition is then an `argmax`
        return s.decompose(site, x, k=k, axis=axis)
    order = LineOrder.in_memory(x, axis).with_axis_last()
    source = with_contiguous_axis(s, order.merged(s, x), axis=1)
    lines, length, _ = source.shape
    itemsize = source.dtype.itemsize
    lanes = min(vector_bytes() // itemsize, floor_power_of_two(length))
    capacity = min(_CAPACITY_FACTOR * k + _MIN_CAPACITY, length)
    key_dtype = dtypes.as_dtype(f"int{8 * itemsize}")
    candidate_sort = _sort_routine(key_dtype, min(capacity + lanes, length), with_indices=True)

    sorted_elements = min(_EXPECTED_SORTS * capacity, length)
    cycles = lines * (length + sorted_elements * itemsize * _SORT_CYCLES_PER_BYTE)
    tasks = task_count(lines, cycles, limit=thread_count())
    scratch_shape = (tasks, 2, capacity + lanes)
    operands = TopKOperands(
        source=source,
        target=s.block.allocate((lines, k, 1), dtypes.int64),
        keys=s.block.allocate(scratch_shape, key_dtype),
        indices=s.block.allocate(scratch_shape, dtypes.int64),
        tasks=tasks,
        lines=lines,
        length=length,
        line_stride=source.strides[0],
        k=k,
        capacity=capacity,
    )
    call_routine(
        s,
        TopK(source.dtype, lanes, candidate_sort),
        operands,
        writes=[operands.target, operands.keys, operands.indices],
        label=f"top {k}: {lines} lines of {length}",
        cycles=cycles,
        tasks=tasks,
    )
    return order.restored(s, operands.target)


@arithmetic_rules
def searchsorted(
    s: Scheduler, site: OpSite, table: LazyArray, x: LazyArray, side: str
) -> LazyArray | list[LazyArray] | None:
    if table.size <= 1 or x.size < _MIN_ROUTINE_QUERIES:
        return s.decompose(site, table, x, side=side)
    lanes = min(_SEARCH_LANES, floor_power_of_two(x.size))
    cycles = x.size * table.size.bit_length() * _SEARCH_STEP_CYCLES
    tasks = task_count(ceil_div(x.size, lanes), cycles)
    operands = TableSearchOperands(
        table=with_contiguous_axis(s, table, axis=0),
        queries=with_contiguous_axis(s, s.reshape(x, (x.size,)), axis=0),
        target=s.block.allocate(x.shape, dtypes.int64),
        tasks=tasks,
        table_length=table.size,
        query_count=x.size,
    )
    call_routine(
        s,
        TableSearch(table.dtype, side, lanes),
        operands,
        writes=[operands.target],
        label=f"searchsorted: {x.size} in {table.size}",
        cycles=cycles,
        tasks=tasks,
    )
    result: LazyArray = operands.target
    return result
