"""Solving and factoring small matrices without leaving native code. NumPy takes the large ones."""

import functools
import math
from typing import Any

from unified_api.backends.native.ir.lazy_arrays import Array, apply, cast, constant
from unified_api.backends.native.ir.routines import Builtin
from unified_api.backends.native.ir.steps import Call, place
from unified_api.backends.native.rules.elements import reduced
from unified_api.backends.native.schedule.loop_planning import MOST_TASKS, TASK_CYCLES
from unified_api.backends.native.schedule.scheduler import Scheduler, Site, rules
from unified_api.backends.shared.linalg import CANCELLED, probe_weights
from unified_api.core import Ints, dtypes

_MOST_ROWS, _MOST_COLUMNS = 24, 64
_holds = functools.partial(apply, dtype=dtypes.bool)


def _fits(a: Array, columns: int = 0) -> bool:
    return 0 < a.shape[-1] <= _MOST_ROWS and columns <= _MOST_COLUMNS and a.size > 0


def _factored(s: Scheduler, routine: Builtin, *parts: Array) -> tuple[Array, Array]:
    """What a routine makes of matrices that are put side by side, and its scalar for each."""
    *batch, rows, _ = parts[0].shape
    columns = sum(x.shape[-1] for x in parts)
    work, start = s.block.new((*batch, rows, columns), dtypes.float64), 0
    for x in parts:
        target = work.part(len(batch) + 1, start, x.shape[-1])
        s.block.put(target, cast(x, dtypes.float64), apart=True)
        start += x.shape[-1]
    scalars, count = s.block.new(tuple(batch), dtypes.float64), math.prod(batch)
    cycles = count * (rows * rows * columns + 20 * rows)
    tasks = max(1, min(count, cycles // TASK_CYCLES, MOST_TASKS))
    operands = [place(work), place(scalars), *[(None, n) for n in (count, tasks, rows, columns)]]
    label = f"{routine} {'x'.join(map(str, work.shape))}"
    reads, writes = [work.buffer], [work.buffer, scalars.buffer]
    s.block.append(Call(reads, writes, routine, operands, label, cycles, tasks))
    return work, scalars


def _diagonal(x: Array) -> Array:
    return x.moved(x.shape[:-1], lambda old: (0, (*old[:-2], old[-2] + old[-1])))


def _along_rows(s: Scheduler, combine: str, x: Array) -> Array:
    return reduced(s, combine, x, (len(x.shape) - 1,), x.shape[:-1])


def _spread(s: Scheduler, x: Array, shape: Ints) -> Array:
    """With more axes at the end."""
    added = (0,) * (len(shape) - len(x.shape))
    return s.settled(x).moved(shape, lambda old: (0, old + added))


@rules
def solve(s: Scheduler, site: Site, a: Array, b: Array, strict: bool) -> list[Array] | None:
    """As `solve_unless_singular`."""
    if not _fits(a, b.shape[-1]):
        return None
    n, last = a.shape[-1], len(a.shape) - 1
    a = s.settled(cast(a, dtypes.float64))
    sizes, probes = apply("abs", a), []
    if strict:
        weights = constant(probe_weights(n)).broadcast(a.shape[:-1])
        probe = s.settled(apply("multiply", _along_rows(s, "add", sizes), weights))
        probes.append(_spread(s, probe, (*probe.shape, 1)))
    work, _ = _factored(s, Builtin.ELIMINATE, a, b, *probes)
    fine = _along_rows(s, "minimum", _holds("not_equal", _diagonal(work), 0))
    if strict:
        null = apply("abs", work.part(last, work.shape[-1] - 1, 1)).transposed().broadcast(a.shape)
        bound = apply("multiply", _along_rows(s, "add", apply("multiply", sizes, null)), CANCELLED)
        cancelled = _along_rows(s, "minimum", _holds("less", apply("abs", probe), bound))
        fine = apply("bitwise_and", fine, apply("bitwise_invert", cancelled))
    fine = s.settled(fine)
    x = apply("where", _spread(s, fine, b.shape), work.part(last, n, b.shape[-1]), math.nan)
    return [cast(x, b.dtype), fine]


@rules
def solve_triangular(s: Scheduler, site: Site, a: Array, b: Array, lower: bool) -> Any:
    return s.expand(site, a, b, lower=lower) if _fits(a, b.shape[-1]) else None


@rules
def slogdet(s: Scheduler, site: Site, a: Array) -> list[Array] | None:
    if not _fits(a):
        return None
    work, parity = _factored(s, Builtin.ELIMINATE, a)
    pivots = _diagonal(work)
    singular = s.settled(_along_rows(s, "maximum", _holds("equal", pivots, 0)))
    logarithm = _along_rows(s, "add", apply("log", apply("abs", pivots)))
    logarithm = s.settled(apply("where", singular, -math.inf, logarithm))
    sign = apply("multiply", parity, _along_rows(s, "multiply", apply("copysign", 1, pivots)))
    sign = apply("where", singular, 0, sign)
    sign = apply("where", _holds("equal", logarithm, logarithm), sign, math.nan)
    return [cast(sign, a.dtype), cast(logarithm, a.dtype)]


@rules
def cholesky(s: Scheduler, site: Site, a: Array) -> Array | None:
    if not _fits(a):
        return None
    factor, status = _factored(s, Builtin.CHOLESKY, a)
    return cast(apply("add", factor, _spread(s, status, a.shape)), a.dtype)
