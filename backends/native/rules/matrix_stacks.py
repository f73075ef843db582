"""Prepares stacks of matrices for the routines of `ir/factorizations.py`, and calls the routines.

A *stack* is an array of the shape `(count, rows, columns)`. The routines work in double precision,
as NumPy's kernels do. An array that they overwrite is *padded*: each row is contiguous, and has
room for a multiple of `BLOCK` entries.
"""

import math
from collections.abc import Collection, Sequence

import numpy as np

from unified_api.backends.native.ir.factorizations import (
    BLOCK,
    FactorizationRoutine,
    StackLayout,
    StackShares,
)
from unified_api.backends.native.ir.lazy_arrays import LazyArray, cast, constant_view
from unified_api.backends.native.ir.rounding import ceil_div, round_up
from unified_api.backends.native.ir.steps import CallStep, address_of
from unified_api.backends.native.rules.complex_numbers import complex_parts, interleaved
from unified_api.backends.native.schedule.scheduler import OpSite, Scheduler
from unified_api.backends.native.schedule.tiling import CACHE_CONFLICT_STRIDE
from unified_api.core import DType, Ints, dtypes


def as_stack(s: Scheduler, x: LazyArray) -> LazyArray:
    """Return matrices with exactly one leading axis."""
    return s.reshape(x, (math.prod(x.shape[:-2]), *x.shape[-2:]))


def double_dtype(x: LazyArray) -> DType:
    return dtypes.promote_types(x.dtype, dtypes.float64)


def converted(s: Scheduler, x: LazyArray, dtype: DType) -> LazyArray:
    """Return a real or complex array in another precision."""
    if x.dtype == dtype or x.dtype not in dtypes.COMPLEX:
        return cast(x, dtype)
    real, imag = (cast(part, dtypes.real_dtype(dtype)) for part in complex_parts(s.realize(x)))
    return interleaved(s, real, imag)


def as_double_view(s: Scheduler, x: LazyArray) -> LazyArray:
    return s.as_view(converted(s, x, double_dtype(x)))


def as_outputs(s: Scheduler, site: OpSite, *results: LazyArray) -> list[LazyArray]:
    """Give results the shapes and the precision of the node's outputs."""
    pairs = zip(results, site.output_specs, strict=True)
    return [s.reshape(converted(s, x, spec.dtype), spec.dims) for x, spec in pairs]


def store_in_double(s: Scheduler, target: LazyArray, x: LazyArray) -> None:
    """Store a real or complex array of either precision to a new view of doubles."""
    if x.dtype == target.dtype or x.dtype not in dtypes.COMPLEX:
        s.block.store(target, cast(x, target.dtype))
        return
    for target_part, part in zip(complex_parts(target), complex_parts(s.realize(x))):
        s.block.store(target_part, cast(part, target_part.dtype), disjoint=True)


def new_padded(s: Scheduler, shape: Ints, dtype: DType) -> LazyArray:
    """Return a padded stack that nothing has written yet."""
    count, rows, columns = shape
    width = round_up(columns, BLOCK)
    if width * dtype.itemsize % CACHE_CONFLICT_STRIDE == 0:
        width += 2 * BLOCK
    return s.block.allocate((count, rows, width), dtype).narrowed(2, 0, columns)


def padded_copy(s: Scheduler, x: LazyArray) -> LazyArray:
    """Return a padded copy of a stack, in double precision."""
    copy = new_padded(s, x.shape, double_dtype(x))
    store_in_double(s, copy, x)
    return copy


def new_flags(s: Scheduler, count: int) -> LazyArray:
    """Return a stack that has one boolean for each matrix."""
    return s.block.allocate((count, 1, 1), dtypes.bool)


def call_on_stacks(
    s: Scheduler,
    routine: FactorizationRoutine,
    arrays: Sequence[LazyArray],
    *,
    label: str,
    cycles: int,
    tasks: int,
    writes: Collection[LazyArray],
    scratch: Collection[LazyArray] = (),
    function: int = 0,
    items_per_matrix: int = 1,
    columns_per_item: int = 0,
) -> None:
    """Add a call of a routine on some views of stacks.

    The routine stores to the arrays in `writes`. Each of the arrays in `scratch` has a matrix for
    each thread. A stack of a single matrix serves every item. `function` is the address of a
    function of BLAS or LAPACK. The last two parameters are those of `StackShares`.
    """
    items = max(x.shape[0] for x in writes) * items_per_matrix
    items_per_task = ceil_div(items, tasks)
    words = list(StackShares(items, items_per_task, items_per_matrix, columns_per_item))
    for x in arrays:
        _, rows, columns = x.shape
        outer_stride, row_stride, column_stride = x.strides
        words += StackLayout(
            rows=rows,
            columns=columns,
            matrix_stride=0 if x in scratch else outer_stride,
            thread_stride=outer_stride if x in scratch else 0,
            row_stride=row_stride,
            column_stride=column_stride,
        )
    table = constant_view(np.array(words, np.int64))
    step = CallStep(
        reads=[x.buffer for x in arrays],
        writes=[x.buffer for x in (*writes, *scratch)],
        routine=routine,
        operands=[address_of(table), (None, function), *map(address_of, arrays)],
        label=label,
        cycles=cycles,
        tasks=ceil_div(items, items_per_task),
    )
    s.block.append(step)


def label_of(name: str, x: LazyArray) -> str:
    """Return what `ua.debug.fusion_report` calls a routine that works on the stack `x`."""
    shape = x.shape if x.shape[0] > 1 else x.shape[1:]
    return f"{name} {'x'.join(map(str, shape))}"
