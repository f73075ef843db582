"""The native backend's rule for matrix products, where `a` is m by k and `b` is k by n.

A large product calls the *tiled routine*, machine code that computes one register-sized tile of the
result at a time. That routine needs *views*: arrays that are in memory, and not lazy expressions. A
small or thin product becomes a broadcast multiplication and a sum, which fuse with nearby ops.
"""

import functools
import math

from unified_api.backends.native.ir.lazy_arrays import LazyArray, constant_view, pointwise
from unified_api.backends.native.ir.rounding import round_to_odd_cache_lines, round_up
from unified_api.backends.native.ir.routines import MAX_PASS_DEPTH
from unified_api.backends.native.ir.steps import CallStep, address_of
from unified_api.backends.native.ir.target import thread_count, vector_bytes
from unified_api.backends.native.rules.reductions import reduce_axes
from unified_api.backends.native.schedule.scheduler import OpSite, Scheduler, arithmetic_rules
from unified_api.backends.native.schedule.tiling import (
    CACHE_CONFLICT_STRIDE,
    MatmulOperands,
    plan_matmul,
)
from unified_api.core import Ints, dtypes

# The fewest multiplications, in one matrix of a batch, that repay the tiled routine's setup.
_MIN_TILED_WORK = 1024
# A product is thin if m or n is below `_THIN`. Most of each tile is then wasted, so tiling pays
# only if k exceeds `_THIN` and there are at least `_MIN_THIN_TILED_WORK` multiplications.
_THIN = 4
_MIN_THIN_TILED_WORK = 1 << 17

# An untiled product of this many multiplications copies an operand that has no contiguous axis, if
# it reads each element this many times.
_MIN_DENSE_COPY_WORK = 1 << 10
_MIN_DENSE_COPY_READS = 8

# A long, untiled product adds its terms in groups, before they join the running totals. Those may
# be in memory or in a wider type, and each addition to them waits for the last.
_GROUP_SIZE = 4
_MIN_GROUPED_DEPTH = 256
_MIN_GROUPED_WORK = 1 << 16

# Threads normally share a product by dividing its result. If the result has too few elements for
# that and k is large, the product is split along k instead.
_MAX_SPLIT_K_RESULT = 1 << 13
_MIN_SPLIT_K_DEPTH = 8 * MAX_PASS_DEPTH
_MAX_SPLIT_K_PARTS = 16


@arithmetic_rules
def matmul(
    s: Scheduler, site: OpSite, a: LazyArray, b: LazyArray, flip_a: bool, flip_b: bool
) -> LazyArray:
    """Lower `a @ b`. `flip_a` and `flip_b` say to transpose that operand first."""
    shape = site.output.dims
    *batch, m, n = shape
    k = a.shape[-2 if flip_a else -1]
    # If one `b` serves the whole batch, the matrices of `a` are just more rows.
    rows = m * math.prod(batch) if math.prod(b.shape[:-2]) == 1 else m
    is_tiled = a.dtype in dtypes.FLOATING and _repays_tiling(rows, k, n)
    if is_tiled:
        a, b = s.as_view(a), s.as_view(b)
    else:  # an operand that is smaller than the work has each element read several times
        work = math.prod(shape) * k
        a, b = (s.realize(x) if x.size < work else x for x in (a, b))
        if work >= _MIN_DENSE_COPY_WORK:
            a, b = (_dense_if_reread(s, x, work) for x in (a, b))
    a = a.transposed() if flip_a else a
    b = b.transposed() if flip_b else b
    if not is_tiled:
        return _multiply_and_sum(s, a, b, shape)

    a = a.broadcast((*batch, m, k))
    b = b.broadcast((*batch, k, n))
    # Drop the last batch axes of `b` along which it only repeats. In `a` they count as rows.
    kept = len(batch)
    while kept and not b.strides[kept - 1]:
        kept -= 1
    b = b.permuted((*range(kept), len(batch), len(batch) + 1))
    return tiled_product(s, a, b, summed_axes=1, label="matmul")


def _repays_tiling(m: int, k: int, n: int) -> bool:
    """Return whether the tiled routine should beat a broadcast multiplication and a sum."""
    if min(m, k, n) <= 1:
        return False
    if max(k, n) <= _THIN:  # the whole row is unrolled, and vectors run down the rows
        return False
    if min(m, n) >= _THIN:
        return m * k * n >= _MIN_TILED_WORK
    return k > _THIN and m * k * n >= _MIN_THIN_TILED_WORK


def _dense_if_reread(s: Scheduler, x: LazyArray, work: int) -> LazyArray:
    """Return `x`, or a dense copy if it is a view with gaps that is read many times.

    The parts of a complex array are such views, and the four products of parts share the copies.
    """
    has_gaps = x.is_view and any(x.strides) and x.dtype.itemsize not in map(abs, x.strides)
    if not has_gaps or x.size * _MIN_DENSE_COPY_READS > work:
        return x
    key = _dense_if_reread, x.buffer, x.dtype, x.expr.offset, x.shape, x.strides
    if key not in s.reusable:
        s.reusable[key] = s.block.materialize(x)
    copy: LazyArray = s.reusable[key]
    return copy


def _multiply_and_sum(s: Scheduler, a: LazyArray, b: LazyArray, shape: Ints) -> LazyArray:
    """Return `sum(a[..., :, :, None] * b[..., None, :, :], axis=-2)`, whose shape is `shape`."""
    *batch, m, n = shape
    k = a.shape[-1]
    a = a.with_trailing_axes((1,)).broadcast((*batch, m, k, n))
    b = b.reindexed((*b.shape[:-2], 1, k, n), lambda old: (0, (*old[:-2], 0, *old[-2:])))
    terms = pointwise("multiply", a, b.broadcast(a.shape))
    axis = len(batch) + 1
    # Where the depth is contiguous, vectors run along it and their totals stay in registers.
    is_dot = all(load.strides[axis] == a.dtype.itemsize for load in terms.expr.loads())
    if is_dot or k < _MIN_GROUPED_DEPTH or terms.size < _MIN_GROUPED_WORK:
        return reduce_axes(s, "add", terms, (axis,), shape)
    length = k // _GROUP_SIZE
    parts = [terms.narrowed(axis, i * length, length) for i in range(_GROUP_SIZE)]
    groups = functools.reduce(functools.partial(pointwise, "add"), parts)
    total = reduce_axes(s, "add", groups, (axis,), shape)
    if not k % _GROUP_SIZE:
        return total
    leftovers = terms.narrowed(axis, _GROUP_SIZE * length, k % _GROUP_SIZE)
    return pointwise("add", total, reduce_axes(s, "add", leftovers, (axis,), shape))


def tiled_product(
    s: Scheduler, a: LazyArray, b: LazyArray, summed_axes: int, label: str
) -> LazyArray:
    """Add a call of the tiled routine on two views, and return the product.

    `b` has the shape `(*batch, k, n)`. `a` has the same batch axes, then any number of axes of
    rows, and then `summed_axes` axes whose sizes multiply to k. `label` names the call in
    `ua.debug.fusion_report`.
    """
    *batch, k, n = b.shape
    first_row_axis = len(batch)
    first_summed_axis = len(a.shape) - summed_axes
    m = math.prod(a.shape[first_row_axis:first_summed_axis])
    if not batch and m * n <= _MAX_SPLIT_K_RESULT and k >= _MIN_SPLIT_K_DEPTH:
        return _split_k_product(s, a, b, summed_axes, label)
    b = _repacked_if_invariant(s, b)

    a_axes = tuple(zip(a.shape, a.strides))
    *b_batch_strides, b_row_stride, b_column_stride = b.strides
    operands = MatmulOperands(
        dtype=a.dtype,
        a_batch=a_axes[:first_row_axis],
        a_rows=a_axes[first_row_axis:first_summed_axis],
        a_columns=a_axes[first_summed_axis:],
        b_batch=tuple(zip(batch, b_batch_strides)),
        b_row_stride=b_row_stride,
        b_column_stride=b_column_stride,
        n=n,
    )
    plan = plan_matmul(operands, vector_bytes(), thread_count())
    padded_n = round_up(n, plan.routine.tile.width)  # the routine stores whole tiles
    result = s.block.allocate((*a.shape[:first_summed_axis], padded_n), a.dtype)
    scratch = s.block.allocate((plan.scratch_per_thread * thread_count(),), dtypes.uint8)
    step = CallStep(
        reads=[a.buffer, b.buffer],
        writes=[result.buffer, scratch.buffer],
        routine=plan.routine,
        operands=[address_of(x) for x in (a, b, result, scratch, constant_view(plan.table))],
        label=f"{label} {'x'.join(map(str, (*batch, m, k, n)))}",
        cycles=plan.cycles,
        tasks=plan.tasks,
    )
    s.block.append(step)
    return result.narrowed(first_summed_axis, 0, n)


def _split_k_product(
    s: Scheduler, a: LazyArray, b: LazyArray, summed_axes: int, label: str
) -> LazyArray:
    """Cut the first summed axis into parts, multiply them as a batch, and add up the products.

    If the axis has no suitable divisor, what is left over is one more product.
    """
    k, n = b.shape
    axis = len(a.shape) - summed_axes
    size = a.shape[axis]
    most_parts = min(_MAX_SPLIT_K_PARTS, size, k // MAX_PASS_DEPTH)
    divisors = [d for d in range(most_parts, most_parts // 2, -1) if size % d == 0]
    parts = divisors[0] if divisors else most_parts
    length = size // parts
    used = parts * length
    used_depth = k // size * used

    split_shape = (*a.shape[:axis], parts, length, *a.shape[axis + 1 :])
    a_parts = s.reshape(a.narrowed(axis, 0, used), split_shape)
    a_parts = a_parts.permuted((axis, *range(axis), *range(axis + 1, len(a_parts.shape))))
    b_parts = s.reshape(b.narrowed(0, 0, used_depth), (parts, used_depth // parts, n))
    products = tiled_product(s, a_parts, b_parts, summed_axes, label)
    total = reduce_axes(s, "add", products, (0,), products.shape[1:])
    if used == size:
        return total
    a_rest, b_rest = a.narrowed(axis, used, size - used), b.narrowed(0, used_depth, k - used_depth)
    return pointwise("add", total, tiled_product(s, a_rest, b_rest, summed_axes, label))


def _repacked_if_invariant(s: Scheduler, b: LazyArray) -> LazyArray:
    """Return `b`, or a copy of it that the tiled routine can read faster.

    The copy is made once, before the enclosing loop, and only if `b` is the same in every iteration
    and has rows that are not contiguous or that compete for the same cache sets.
    """
    itemsize = b.dtype.itemsize
    is_expanded = b.size * itemsize > b.buffer.size
    if not s.outer or b.buffer not in s.invariant_buffers or is_expanded:
        return b
    *_, row_stride, column_stride = b.strides
    if column_stride == itemsize and row_stride % CACHE_CONFLICT_STRIDE:
        return b
    *leading, n = b.shape
    padded = s.outer.block.allocate((*leading, round_to_odd_cache_lines(n, itemsize)), b.dtype)
    copy = padded.narrowed(len(leading), 0, n)
    s.outer.block.store(copy, b)
    return copy
