"""Plans a loop nest: its order of loops, vectors, unrolling, tasks, and where reductions are kept.

A reduction whose terms are spread over tasks or vector lanes may write *partial totals*, which a
second nest, the *final stage*, then combines. A *task* is a range of one loop that a thread runs.
The tasks depend only on the nest, so results do not depend on the number of threads.
"""

import functools
import math
from typing import NamedTuple

from unified_api.backends.native.ir.lazy_arrays import dense_strides
from unified_api.backends.native.ir.loop_nests import (
    NO_AXIS,
    SUM_CHUNK,
    Access,
    IndexFormula,
    LoopNest,
    ScheduledNest,
    Store,
)
from unified_api.backends.native.ir.operations import CYCLES
from unified_api.backends.native.ir.rounding import floor_power_of_two
from unified_api.backends.native.ir.target import MAX_TASKS, MIN_TASK_CYCLES
from unified_api.backends.native.schedule.cost_model import (
    cheapest_loop_order,
    trip_counts,
    vector_lanes,
)
from unified_api.backends.native.schedule.interiors import find_interior
from unified_api.backends.native.schedule.run_time_bounds import find_bounds
from unified_api.core import DType, Ints, dtypes

# With more values than this, a nest is not unrolled and calls its math functions, even if hot.
_MAX_EXPANDED_VALUES = 128

# Unrolling. The limits are on the cycles of one iteration.
_MAX_CYCLES_TO_UNROLL_BY_4 = 6  # a reduction this cheap mostly waits for its own running total
_MAX_CYCLES_TO_UNROLL_BY_2 = 100  # a longer body keeps the processor busy as it is
_INDIRECT_LOAD_CYCLES = 20  # such a load takes several instructions for each lane
# With more iterations than this, a last one that is partly repeated or masked wastes little.
_MIN_UNEVEN_TRIPS = 8

# Narrower vectors end a loop of at most this many iterations, if together they are this cheap.
_MAX_TRIPS_WITH_TAIL = 16
_MAX_TAIL_CYCLES = 64

# Rows that are a multiple of this many bytes apart share a few sets of the first cache.
_CROWDED_STRIDE = 1024
_STRIP_WIDTH = 8  # as many cache lines as one such set holds
_MIN_STRIPS = 4

# Tasks.
# A nest that is worth fewer tasks takes a few microseconds, and so does waking another core and
# moving half of the data to it.
_MIN_TASKS = 4
_ENOUGH_TASKS = 8  # an outer axis that gives this many is preferred to an inner axis with more
_MIN_OUTER_TRIPS = 2  # the fewest iterations of the parallel loop in a task
_MIN_INNERMOST_TRIPS = 32  # the same for the innermost loop, so that tasks share few cache lines
# A task that writes partial totals needs enough terms in each to repay combining them.
_MIN_TERMS_PER_TASK = 128
_MIN_TERMS_WHILE_FEW_TASKS = 16  # a lower bar, until there are `_ENOUGH_TASKS`

# A sum with more terms than this in one accumulator is added in chunks, with extra precision.
_MAX_PLAIN_SUM_TERMS = 2 * SUM_CHUNK


class PartialTotals(NamedTuple):
    """An array that a nest leaves for its final stage to reduce along the first and last axes."""

    shape: Ints  # tasks, the axes of the result, and lanes
    dtype: DType
    store: Store  # the original store, whose target now has strides for `shape`


class NestPlan(NamedTuple):
    """A scheduled nest. The buffers for its `partials` follow the original nest's operands."""

    scheduled: ScheduledNest
    partials: list[PartialTotals]
    cycles: int


@functools.lru_cache(maxsize=1024)
def plan_nest(nest: LoopNest, vector_bytes: int, is_hot: bool, is_final_stage: bool) -> NestPlan:
    """Choose how a nest runs.

    It gets longer code only if `is_hot`, which means that it runs enough to repay the compile time.
    A final stage is a single task.
    """
    if any(store.indirect_offset is not None for store in nest.stores):
        return _plan_scatter(nest, vector_bytes, is_hot)
    expands = is_hot and len(nest.instructions) < _MAX_EXPANDED_VALUES
    nest = _with_merged_axes(nest)
    cycles, order, vector_axis, lanes = cheapest_loop_order(nest, vector_bytes, is_final_stage)
    nest = nest.with_axes(order, tuple([nest.dims[axis] for axis in order]))
    vector_axis = order.index(vector_axis) if lanes > 1 else NO_AXIS
    if is_hot and _crowds_cache(nest, lanes):
        nest = _in_strips(nest)
        vector_axis += 1 if vector_axis >= nest.rank - 3 else 0
    elif expands:
        lanes *= _unroll_factor(nest, vector_axis, lanes)
    trips = trip_counts(nest.dims, vector_axis, lanes)
    wanted_tasks = 1 if is_final_stage else min(cycles // MIN_TASK_CYCLES, MAX_TASKS)
    if wanted_tasks < _MIN_TASKS:
        wanted_tasks = 1
    tasks, parallel_axis = _choose_tasks(nest, trips, wanted_tasks)
    scheduled = ScheduledNest(
        nest, vector_axis, lanes, tasks=tasks, parallel_axis=parallel_axis, is_hot=expands
    )
    partials: list[PartialTotals] = []
    stores = tuple([_plan_store(store, scheduled, trips, partials) for store in nest.stores])
    nest = nest._replace(stores=stores, operand_count=nest.operand_count + len(partials))
    return NestPlan(_with_shortcuts(scheduled._replace(nest=nest), is_hot), partials, cycles)


def _with_shortcuts(scheduled: ScheduledNest, is_hot: bool) -> ScheduledNest:
    """Let a hot nest's innermost loop skip needless iterations, and needless masks."""
    if not (is_hot and scheduled.nest.dims):
        return scheduled
    scheduled = scheduled._replace(bounds=find_bounds(scheduled))
    scheduled = scheduled._replace(tail=_choose_tail(scheduled))
    return scheduled._replace(interior=find_interior(scheduled))


def _choose_tail(scheduled: ScheduledNest) -> Ints:
    """Return the lanes of the narrower vectors to end the innermost loop with, if any.

    Otherwise the last vector overlaps the one before it. That needs less code, but a processor
    cannot forward two overlapping stores to a load, and so stalls if the result is read soon.
    """
    nest, lanes = scheduled.nest, scheduled.lanes
    innermost = nest.rank - 1
    if scheduled.vector_axis != innermost or scheduled.parallel_axis == innermost:
        return ()
    size = nest.dims[innermost]
    is_read_soon = size <= _MAX_TRIPS_WITH_TAIL * lanes or nest.in_place
    if scheduled.bounds or not is_read_soon:
        return ()
    remainder = size % lanes
    tail = [1 << bit for bit in reversed(range(remainder.bit_length())) if remainder >> bit & 1]
    cycles = sum([CYCLES[x.op] for x in nest.instructions])
    return tuple(tail) if len(tail) == 1 or len(tail) * cycles <= _MAX_TAIL_CYCLES else ()


def _plan_scatter(nest: LoopNest, vector_bytes: int, is_hot: bool) -> NestPlan:
    """Plan a scatter, which keeps its order and runs on one thread, since indices may repeat."""
    (store,) = nest.stores
    assert store.indirect_offset is not None
    rank = len(nest.dims)
    # The last axis can be vectorized only if its elements are sure to go to different addresses.
    is_offset_invariant = nest.depths()[store.indirect_offset] < rank
    lanes = 1
    if is_offset_invariant and store.target.strides[-1]:
        lanes = vector_lanes(nest, rank - 1, vector_bytes)
    store = store._replace(depth=rank, reads_target=bool(store.combine))
    vector_axis = rank - 1 if lanes > 1 else NO_AXIS
    scheduled = ScheduledNest(nest._replace(stores=(store,)), vector_axis, lanes, is_hot=is_hot)
    cycles = math.prod(nest.dims) * len(nest.instructions)
    return NestPlan(_with_shortcuts(scheduled, is_hot), partials=[], cycles=cycles)


def _with_merged_axes(nest: LoopNest) -> LoopNest:
    """Sort the axes by decreasing stride, and merge neighbours that every access treats as one."""
    full_size = {access.strides for access, _ in nest.accesses() if all(access.strides)}
    total_stride = lambda axis: sum([abs(strides[axis]) for strides in full_size])
    all_strides = nest.all_strides()
    axes: list[int] = []
    dims: list[int] = []
    for axis in sorted(range(len(nest.dims)), key=total_stride, reverse=True):
        n = nest.dims[axis]
        merges = bool(axes) and all(x[axes[-1]] == x[axis] * n for x in all_strides)
        if axes and not merges and (flattened := _with_flat_ranges(nest, axes[-1], axis)):
            nest = flattened
            all_strides = nest.all_strides()
            merges = True
        if merges:
            axes[-1] = axis
            dims[-1] *= n
        else:
            axes.append(axis)
            dims.append(n)
    return nest.with_axes(tuple(axes), tuple(dims))


def _with_flat_ranges(nest: LoopNest, outer: int, inner: int) -> LoopNest | None:
    """Restate each test for a range of rows as a test for a range of elements.

    The rows are along the `outer` axis. Return `None` unless the two axes can then be merged.
    """
    n = nest.dims[inner]
    instructions = list(nest.instructions)
    for number, instruction in enumerate(instructions):
        rows = instruction.data
        if instruction.op != "in_range" or not isinstance(rows, IndexFormula):
            continue
        if rows.strides[outer] == 1 and not rows.strides[inner]:
            strides = [1 if axis == inner else n * step for axis, step in enumerate(rows.strides)]
            elements = IndexFormula(n * rows.offset, tuple(strides), n * rows.limit)
            instructions[number] = instruction._replace(data=elements)
    flattened = nest._replace(instructions=tuple(instructions))
    merges = all(strides[outer] == strides[inner] * n for strides in flattened.all_strides())
    return flattened if merges else None


def _crowds_cache(nest: LoopNest, lanes: int) -> bool:
    """Return whether a nest transposes an array whose rows fall into the same few cache sets.

    Each cache line would then be evicted before the next outer iteration came back to it.
    """
    if nest.rank < 2 or any(store.reduces for store in nest.stores):
        return False
    size = nest.dims[-1]
    if size % _STRIP_WIDTH or size <= _MIN_STRIPS * _STRIP_WIDTH or lanes > _STRIP_WIDTH:
        return False
    for access, dtype in nest.accesses():
        *_, outer, inner = access.strides
        if inner and inner % _CROWDED_STRIDE == 0 and abs(outer) == dtype.itemsize:
            return True
    return False


def _in_strips(nest: LoopNest) -> LoopNest:
    """Cut the innermost loop into strips, and move the loop over those out by one level."""
    *others, outer, inner = range(nest.rank)
    *other_sizes, rows, size = nest.dims
    dims = (*other_sizes, size // _STRIP_WIDTH, rows, _STRIP_WIDTH)
    steps = (*[1] * len(others), _STRIP_WIDTH, 1, 1)
    return nest.with_axes((*others, inner, outer, inner), dims, steps)


def _unroll_factor(nest: LoopNest, vector_axis: int, lanes: int) -> int:
    """Return how many vectors to compute at a time, to hide the latency of dependent operations."""
    if vector_axis == NO_AXIS:
        return 1
    if any(x.strides[vector_axis] not in (0, dtype.itemsize) for x, dtype in nest.accesses()):
        return 1
    cycles = 0
    masks = nest.axis_masks()
    for instruction in nest.instructions:
        cycles += CYCLES[instruction.op]
        offset = instruction.indirect_offset
        if offset is not None and masks[offset] >> vector_axis & 1:
            cycles += _INDIRECT_LOAD_CYCLES
    if cycles > _MAX_CYCLES_TO_UNROLL_BY_2:
        return 1
    reduces = any(store.reduces for store in nest.stores)
    factors = (4, 2) if reduces and cycles <= _MAX_CYCLES_TO_UNROLL_BY_4 else (2,)
    size = nest.dims[vector_axis]
    has_edges = any(x.op == "in_range" for x in nest.instructions)
    for factor in factors:
        width = factor * lanes
        if (size % width == 0 and not has_edges) or size > _MIN_UNEVEN_TRIPS * width:
            return factor
    return 1


def _choose_tasks(nest: LoopNest, trips: list[int], wanted: int) -> tuple[int, int]:
    """Return the number of tasks, and the axis that they divide.

    `trips` has the iterations of each loop, and `wanted` is the most tasks that the work repays.
    The axis is the outermost that gives enough tasks, or else the axis that gives the most.
    """
    best_tasks, best_axis = 1, NO_AXIS
    for axis, count in enumerate(trips):
        if best_tasks >= _ENOUGH_TASKS or wanted <= 1:
            break
        is_innermost = axis == len(trips) - 1
        tasks = min(wanted, count // (_MIN_INNERMOST_TRIPS if is_innermost else _MIN_OUTER_TRIPS))
        for store in nest.stores:
            if not store.target.strides[axis]:
                terms = _terms_per_total(nest.dims, store)
                first_tasks = min(terms // _MIN_TERMS_WHILE_FEW_TASKS, _ENOUGH_TASKS)
                tasks = min(tasks, max(terms // _MIN_TERMS_PER_TASK, first_tasks))
        if tasks >= 2 * best_tasks:
            best_tasks, best_axis = floor_power_of_two(tasks), axis
    return best_tasks, best_axis


def _terms_per_total(sizes: Ints | list[int], store: Store) -> int:
    """Return the product of the sizes of the axes that a store reduces."""
    return math.prod([n for n, stride in zip(sizes, store.target.strides) if not stride])


def _plan_store(
    store: Store, scheduled: ScheduledNest, trips: list[int], partials: list[PartialTotals]
) -> Store:
    """Fill in where and how a store happens. If it needs partial totals, add them to `partials`."""
    dims = scheduled.nest.dims
    if not store.reduces:
        return store._replace(depth=len(dims))
    strides = store.target.strides
    vector_axis = scheduled.vector_axis
    depth = store.target.depth
    per_task = scheduled.tasks > 1 and not strides[scheduled.parallel_axis]
    per_lane = 0 <= vector_axis < depth and not strides[vector_axis]
    task_count = scheduled.tasks if per_task else 1
    lane_count = scheduled.lanes if per_lane else 1

    is_float_sum = store.combine == "add" and store.accumulator_dtype.kind == "f"
    terms = _terms_per_total(trips, store) // task_count
    is_long_sum = is_float_sum and terms > _MAX_PLAIN_SUM_TERMS
    dtype = dtypes.float64 if is_long_sum else store.accumulator_dtype
    reads_target = not all(strides[:depth])
    planned = store._replace(
        depth=depth, accumulator_dtype=dtype, reads_target=reads_target, is_long_sum=is_long_sum
    )
    # A total that waits in memory between its terms must keep the accumulator's precision there.
    needs_wider_memory = reads_target and dtype != store.dtype
    if not (per_task or per_lane or needs_wider_memory):
        return planned

    kept_axes = [axis for axis, stride in enumerate(strides) if stride]
    kept_axes.sort(key=lambda axis: axis == vector_axis)  # last, so that vectors are contiguous
    shape = (task_count, *[dims[axis] for axis in kept_axes], lane_count)
    task_stride, *kept_strides, _ = dense_strides(shape, dtype.itemsize)
    stride_of = dict(zip(kept_axes, kept_strides))
    partial_target = Access(
        operand=scheduled.nest.operand_count + len(partials),
        offset=0,
        strides=tuple([stride_of.get(axis, 0) for axis in range(len(dims))]),
    )
    final_target = store.target._replace(strides=(0, *[strides[axis] for axis in kept_axes], 0))
    partials.append(PartialTotals(shape, dtype, store._replace(target=final_target)))
    return planned._replace(
        target=partial_target, dtype=dtype, task_stride=task_stride, per_lane=per_lane
    )
