"""The native rules for solving and factoring small matrices. Larger matrices are left to NumPy.

Each rule copies its operands into a float64 work array, and calls a routine of
`codegen/emit_factorization.py`, which works in place.

A *routine* is one function of machine code, which a step of a compiled program calls.
"""

import math
from typing import NamedTuple

from unified_api.backends.native.ir.lazy_arrays import LazyArray, cast, constant, pointwise
from unified_api.backends.native.ir.routines import MAX_RIGHT_SIDES, Builtin
from unified_api.backends.native.ir.steps import CallStep, address_of
from unified_api.backends.native.ir.target import MAX_TASKS, MIN_TASK_CYCLES
from unified_api.backends.native.rules.reductions import reduce_axes
from unified_api.backends.native.rules.shapes import concatenate
from unified_api.backends.native.schedule.scheduler import OpSite, Scheduler, arithmetic_rules
from unified_api.backends.shared.singularity import MAX_ROWS_WITHOUT_GROWTH, probe_weights
from unified_api.core import dtypes

_PIVOT_CYCLES = 20  # the estimated cost of dividing by a pivot


class _Factored(NamedTuple):
    """The results of `Builtin.ELIMINATE` or `Builtin.CHOLESKY`, for each matrix of a stack.

    Attributes:
        work: The LU factors with the solutions beside them, or the lower Cholesky factor.
        status: After elimination, the sign of the row swaps, or 0 for a singular matrix. After
            Cholesky, 0 for a positive definite matrix, and otherwise NaN.
        exponent: After elimination, the power of 2 by which scaling multiplied the determinant.
    """

    work: LazyArray
    status: LazyArray
    exponent: LazyArray


def _is_small(a: LazyArray, right_sides: int = 0) -> bool:
    """Return whether a stack of matrices is small enough for the routines, and is not empty."""
    return a.size > 0 and a.shape[-1] <= MAX_ROWS_WITHOUT_GROWTH and right_sides <= MAX_RIGHT_SIDES


def _call_routine(
    s: Scheduler, routine: Builtin, *parts: LazyArray, probe_columns: int = 0
) -> _Factored:
    """Schedule a routine on stacks of matrices that are put side by side.

    `probe_columns` is 1 if the last part is the extra right side that `solve` adds, and else 0.
    """
    *batch, rows, _ = parts[0].shape
    columns = sum(x.shape[-1] for x in parts)
    doubles = [cast(x, dtypes.float64) for x in parts]
    work = concatenate(s, doubles, axis=len(batch) + 1, shape=(*batch, rows, columns))
    summaries = s.block.allocate((*batch, 2), dtypes.float64)
    count = math.prod(batch)
    cycles = count * (rows * rows * columns + _PIVOT_CYCLES * rows)
    tasks = max(1, min(count, cycles // MIN_TASK_CYCLES, MAX_TASKS))
    sizes = [(None, n) for n in (count, tasks, rows, columns, probe_columns)]
    step = CallStep(
        reads=[work.buffer],
        writes=[work.buffer, summaries.buffer],
        routine=routine,
        operands=[address_of(work), address_of(summaries), *sizes],
        label=f"{routine} {'x'.join(map(str, work.shape))}",
        cycles=cycles,
        tasks=tasks,
    )
    s.block.append(step)
    whole_stack = tuple((0, n, 1) for n in batch)
    status, exponent = (summaries.sliced((*whole_stack, i)) for i in range(2))
    return _Factored(work, status, exponent)


def _diagonal(x: LazyArray) -> LazyArray:
    return x.reindexed(x.shape[:-1], lambda old: (0, (*old[:-2], old[-2] + old[-1])))


def _reduce_last_axis(s: Scheduler, combine: str, x: LazyArray) -> LazyArray:
    return reduce_axes(s, combine, x, (len(x.shape) - 1,), x.shape[:-1])


def _compare(name: str, a: LazyArray, b: LazyArray | float) -> LazyArray:
    return pointwise(name, a, b, dtype=dtypes.bool)


@arithmetic_rules
def solve(
    s: Scheduler, site: OpSite, a: LazyArray, b: LazyArray, strict: bool
) -> list[LazyArray] | None:
    """Return the solutions, which are NaN for a singular matrix, and whether each is invertible.

    Rounding hides most zero pivots. So if `strict`, an arbitrary right side, the probe, is solved
    too, and the routine judges from its solution whether the matrix is singular.
    """
    if not _is_small(a, b.shape[-1]):
        return None
    size = a.shape[-1]
    probes = [constant(probe_weights(size)).broadcast((*a.shape[:-1], 1))] if strict else []
    work, sign, _ = _call_routine(s, Builtin.ELIMINATE, a, b, *probes, probe_columns=len(probes))
    x = work.narrowed(len(a.shape) - 1, size, b.shape[-1])
    return [cast(x, b.dtype), _compare("not_equal", sign, 0)]


@arithmetic_rules
def solve_triangular(
    s: Scheduler, site: OpSite, a: LazyArray, b: LazyArray, lower: bool
) -> list[LazyArray] | None:
    return s.decompose(site, a, b, lower=lower) if _is_small(a, b.shape[-1]) else None


@arithmetic_rules
def slogdet(s: Scheduler, site: OpSite, a: LazyArray) -> list[LazyArray] | None:
    """Return the sign and the log magnitude of the determinant, from the pivots."""
    if not _is_small(a):
        return None
    work, swap_sign, exponent = _call_routine(s, Builtin.ELIMINATE, a)
    pivots = _diagonal(work)
    singular = _compare("equal", swap_sign, 0)
    logarithm = _reduce_last_axis(s, "add", pointwise("log", pointwise("abs", pivots)))
    logarithm = pointwise("subtract", logarithm, pointwise("multiply", exponent, math.log(2)))
    logarithm = s.realize(pointwise("where", singular, -math.inf, logarithm))
    pivot_sign = _reduce_last_axis(s, "multiply", pointwise("copysign", 1, pivots))
    sign = pointwise("where", singular, 0, pointwise("multiply", swap_sign, pivot_sign))
    is_number = _compare("equal", logarithm, logarithm)
    sign = pointwise("where", is_number, sign, math.nan)
    return [cast(sign, a.dtype), cast(logarithm, a.dtype)]


@arithmetic_rules
def cholesky(s: Scheduler, site: OpSite, a: LazyArray) -> LazyArray | None:
    if not _is_small(a):
        return None
    factor, status, _ = _call_routine(s, Builtin.CHOLESKY, a)
    # The status is 0 or NaN, so adding it to every entry marks the matrices that failed.
    for_each_entry = status.with_trailing_axes(a.shape[-2:])
    return cast(pointwise("add", factor, for_each_entry), a.dtype)
