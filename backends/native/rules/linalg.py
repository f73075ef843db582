"""The native rules for solving and factoring small matrices. Larger matrices are left to NumPy.

Each rule copies its operands into a float64 work array, and calls a routine of
`codegen/emit_factorization.py`, which works in place.
"""

import math
from typing import Any, NamedTuple

from unified_api.backends.native.ir.lazy_arrays import Array, apply, cast, constant
from unified_api.backends.native.ir.routines import MAX_RIGHT_SIDES, Builtin
from unified_api.backends.native.ir.steps import Call, place
from unified_api.backends.native.rules.elements import reduced
from unified_api.backends.native.schedule.loop_planning import MOST_TASKS, TASK_CYCLES
from unified_api.backends.native.schedule.scheduler import Scheduler, Site, rules
from unified_api.backends.shared.singularity import MAX_ROWS_WITHOUT_GROWTH, probe_weights
from unified_api.core import dtypes


class _Factored(NamedTuple):
    """The results of a routine, whose own docstring says what each of them holds."""

    work: Array
    status: Array  # the first number of each matrix's summary
    exponent: Array  # the second number


def _is_small(a: Array, right_sides: int = 0) -> bool:
    """Return whether the routines take these matrices. They also refuse an empty stack."""
    return a.size > 0 and a.shape[-1] <= MAX_ROWS_WITHOUT_GROWTH and right_sides <= MAX_RIGHT_SIDES


def _call_routine(s: Scheduler, routine: Builtin, *parts: Array, probes: int = 0) -> _Factored:
    """Schedule a routine on stacks of matrices that are put side by side.

    `probes` is 1 if the last part is the probe of a checked solve, and otherwise 0.
    """
    *batch, rows, _ = parts[0].shape
    columns = sum(x.shape[-1] for x in parts)
    work = s.block.new((*batch, rows, columns), dtypes.float64)
    start = 0
    for x in parts:
        target = work.part(len(batch) + 1, start, x.shape[-1])
        s.block.put(target, cast(x, dtypes.float64), apart=True)
        start += x.shape[-1]
    summaries = s.block.new((*batch, 2), dtypes.float64)
    count = math.prod(batch)
    cycles = count * (rows * rows * columns + 20 * rows)  # a division takes about 20
    tasks = max(1, min(count, cycles // TASK_CYCLES, MOST_TASKS))
    sizes = [(None, n) for n in (count, tasks, rows, columns, probes)]
    operands = [place(work), place(summaries), *sizes]
    label = f"{routine} {'x'.join(map(str, work.shape))}"
    reads, writes = [work.buffer], [work.buffer, summaries.buffer]
    s.block.append(Call(reads, writes, routine, operands, label, cycles, tasks))
    whole_stack = tuple((0, n, 1) for n in batch)
    status, exponent = (summaries.sliced((*whole_stack, i)) for i in range(2))
    return _Factored(work, status, exponent)


def _diagonal(x: Array) -> Array:
    return x.moved(x.shape[:-1], lambda old: (0, (*old[:-2], old[-2] + old[-1])))


def _reduce_last_axis(s: Scheduler, combine: str, x: Array) -> Array:
    return reduced(s, combine, x, (len(x.shape) - 1,), x.shape[:-1])


def _compare(name: str, a: Array, b: Array | float) -> Array:
    return apply(name, a, b, dtype=dtypes.bool)


@rules
def solve(s: Scheduler, site: Site, a: Array, b: Array, strict: bool) -> list[Array] | None:
    if not _is_small(a, b.shape[-1]):
        return None
    size = a.shape[-1]
    probes = [constant(probe_weights(size)).broadcast((*a.shape[:-1], 1))] if strict else []
    work, sign, _ = _call_routine(s, Builtin.ELIMINATE, a, b, *probes, probes=len(probes))
    x = work.part(len(a.shape) - 1, size, b.shape[-1])
    return [cast(x, b.dtype), _compare("not_equal", sign, 0)]


@rules
def solve_triangular(s: Scheduler, site: Site, a: Array, b: Array, lower: bool) -> Any:
    return s.expand(site, a, b, lower=lower) if _is_small(a, b.shape[-1]) else None


@rules
def slogdet(s: Scheduler, site: Site, a: Array) -> list[Array] | None:
    if not _is_small(a):
        return None
    work, swap_sign, exponent = _call_routine(s, Builtin.ELIMINATE, a)
    pivots = _diagonal(work)
    singular = _compare("equal", swap_sign, 0)
    logarithm = _reduce_last_axis(s, "add", apply("log", apply("abs", pivots)))
    logarithm = apply("subtract", logarithm, apply("multiply", exponent, math.log(2)))
    logarithm = s.settled(apply("where", singular, -math.inf, logarithm))
    pivot_sign = _reduce_last_axis(s, "multiply", apply("copysign", 1, pivots))
    sign = apply("where", singular, 0, apply("multiply", swap_sign, pivot_sign))
    sign = apply("where", _compare("equal", logarithm, logarithm), sign, math.nan)
    return [cast(sign, a.dtype), cast(logarithm, a.dtype)]


@rules
def cholesky(s: Scheduler, site: Site, a: Array) -> Array | None:
    if not _is_small(a):
        return None
    factor, status, _ = _call_routine(s, Builtin.CHOLESKY, a)
    # The status is 0 or NaN, so adding it to every entry marks the matrices that failed.
    for_each_entry = status.moved(a.shape, lambda old: (0, (*old, 0, 0)))
    return cast(apply("add", factor, for_each_entry), a.dtype)
