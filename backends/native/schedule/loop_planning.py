"""Choosing a kernel's loops: their order, the one that is vectorized, and how threads share them.

The tasks depend on the kernel alone, so no result depends on the number of threads.
"""

import collections
import functools
import math
from typing import NamedTuple

from unified_api.backends.native.ir.lazy_arrays import dense, footprint
from unified_api.backends.native.ir.loop_nests import (
    SHORT_RUN,
    Access,
    Kernel,
    Loops,
    Store,
    cycles,
)
from unified_api.core import DType, Ints, dtypes

TASK_CYCLES = 16_000  # less is done sooner than handed to another core
MOST_TASKS = 32
_TRIED_AXES = 6  # only the last so many are tried as the innermost loop, and for vectors
# The cycles for a step of more than so many bytes through an array of more than so many.
_JUMPS = (1024, 1 << 21, 10), (64, 1 << 15, 2), (64, 0, 0.25)


class Partial(NamedTuple):
    """Totals that a kernel leaves to be combined along their first and last axes, and sent on."""

    shape: Ints
    dtype: DType
    store: Store  # as it was, but with strides for this shape


class Plan(NamedTuple):
    """The buffer of each partial is one more operand."""

    loops: Loops
    partials: list[Partial]
    cycles: int


@functools.lru_cache(maxsize=1024)
def plan(kernel: Kernel, vector_bytes: int, is_hot: bool, last: bool) -> Plan:
    """The `last` stage of a reduction leaves no partial totals."""
    if any(store.shift is not None for store in kernel.stores):
        return _in_order(kernel, vector_bytes)
    kernel = _merged(kernel)
    cost, order, vector, lanes = best_order(kernel, vector_bytes, last)
    kernel = kernel.along(order, tuple([kernel.dims[axis] for axis in order]))
    vector = order.index(vector) if lanes > 1 else -1
    lanes *= _unrolling(kernel, vector, lanes) if is_hot else 1
    steps = [-(-n // lanes) if axis == vector else n for axis, n in enumerate(kernel.dims)]
    tasks, split = _tasks(kernel, steps, 1 if last else cost // TASK_CYCLES)
    loops, partials = Loops(kernel, vector, lanes, tasks, split, is_hot), list[Partial]()
    stores = tuple([_placed(store, loops, steps, partials) for store in kernel.stores])
    kernel = kernel._replace(stores=stores, operands=kernel.operands + len(partials))
    return Plan(loops._replace(kernel=kernel), partials, cost)


def _in_order(kernel: Kernel, vector_bytes: int) -> Plan:
    """A scatter may come back to a place, so it keeps its order and stays on one thread."""
    (store,), last = kernel.stores, len(kernel.dims) - 1
    assert store.shift is not None
    steady = last >= 0 and store.target.strides[last] and not kernel.axes()[store.shift] >> last
    lanes = _lanes(kernel, last, vector_bytes) if steady else 1
    store = store._replace(level=last + 1, updates=bool(store.combine))
    loops = Loops(kernel._replace(stores=(store,)), last if lanes > 1 else -1, lanes)
    return Plan(loops, [], math.prod(kernel.dims) * len(kernel.instructions))


def _merged(kernel: Kernel) -> Kernel:
    """With its axes in the order of memory, and one axis for those that run on into each other."""
    rank, strides = len(kernel.dims), {access.strides for access, _ in kernel.accesses()}
    full = [x for x in strides if all(x)]
    order = sorted(range(rank), key=lambda axis: -sum([abs(x[axis]) for x in full]))
    axes, dims = list[int](), list[int]()
    for axis in order:
        n = kernel.dims[axis]
        if axes and all(x[axes[-1]] == x[axis] * n for x in strides):
            axes[-1], dims[-1] = axis, dims[-1] * n
        else:
            axes.append(axis)
            dims.append(n)
    return kernel.along(tuple(axes), tuple(dims))


def _lanes(kernel: Kernel, axis: int, vector_bytes: int) -> int:
    sizes = [x.dtype.itemsize for x in kernel.instructions]
    floats = [x.dtype.itemsize for x in kernel.instructions if x.dtype.kind == "f"]
    most = 1 if max(sizes) > 8 else vector_bytes // max(floats or sizes)
    return min(most, 1 << kernel.dims[axis].bit_length() - 1)


def best_order(kernel: Kernel, vector_bytes: int, last: bool = False) -> tuple[int, Ints, int, int]:
    """The cycles, the order of the axes, the one to vectorize, and its lanes."""
    dims, varying = kernel.dims, kernel.axes()
    work: collections.Counter[int] = collections.Counter()
    loads: collections.Counter[tuple[int, Ints, int, bool]] = collections.Counter()
    for (op, dtype, arguments, data), axes in zip(kernel.instructions, varying):
        work[axes] += cycles(op)
        if isinstance(data, Access):
            loads[axes, data.strides, dtype.itemsize, bool(arguments)] += 1
    stores = collections.Counter((x.target.strides, x.dtype.itemsize) for x in kernel.stores)

    def cost(order: Ints, vector: int, lanes: int) -> int:
        steps = [-(-n // lanes) if axis == vector else n for axis, n in enumerate(dims)]

        @functools.cache
        def runs(axes: int) -> tuple[int, int]:
            """How often what varies along these axes is done, and in which loop."""
            depth = max([i + 1 for i, axis in enumerate(order) if axes >> axis & 1], default=0)
            return math.prod([steps[axis] for axis in order[:depth]]), order[depth - 1]

        def moving(axes: int, strides: Ints, item: int, scattered: bool) -> int:
            count, inner = runs(axes)
            apart = axes >> vector & 1 and (scattered or strides[vector] not in (0, item))
            size, step = footprint(dims, strides) * item, abs(strides[inner])
            jumps = next((n for far, large, n in _JUMPS if step > far and size > large), 0)
            return int(count * (lanes * bool(apart) + jumps))

        total = sum([runs(axes)[0] * n for axes, n in work.items()])
        total += sum([moving(*load) * n for load, n in loads.items()])
        for (strides, item), n in stores.items():
            axes = Access(0, 0, strides).axes
            count, inner = runs(axes)
            outside = order[: order.index(inner) + 1] if axes else ()
            comes_back = not all(strides[axis] for axis in outside)
            across = 0 if strides[vector] else 1 if vector in outside else 2 * lanes.bit_length()
            total += n * count * (1 + 2 * comes_back + across)
            total += n * moving(axes, strides, item, False)
            total += n * (runs(-1)[0] * 2 * (not all(strides)) + (comes_back and last) * 2**60)
            if vector in outside and not strides[vector]:  # the lanes are combined later
                total += n * footprint(dims, strides) * 3 * lanes
        return total + runs(-1)[0] + runs(-1)[0] // steps[order[-1]]

    everything = range(len(dims))
    tried = everything[::-1][:_TRIED_AXES]
    orders = [(*(i for i in everything if i != inner), inner) for inner in tried]
    orders.append(tuple(sorted(everything, key=lambda i: not all(x[i] for x, _ in stores))))
    choices = []
    for vector in tried:
        lanes = _lanes(kernel, vector, vector_bytes)
        for order in dict.fromkeys(orders):
            choices.append((cost(order, vector, lanes), order, vector, lanes))
    return min(choices, key=lambda choice: choice[0], default=(work.total(), (), -1, 1))


def _unrolling(kernel: Kernel, vector: int, lanes: int) -> int:
    """Several vectors at a time hide the latency of a running total, and of a long formula."""
    if vector < 0:
        return 1
    if any(x.strides[vector] not in (0, dtype.itemsize) for x, dtype in kernel.accesses()):
        return 1
    work = sum(
        [cycles(x.op) + 20 * (x.op == "load") * len(x.arguments) for x in kernel.instructions]
    )
    is_sum = work <= 6 and any(store.reduces for store in kernel.stores)
    n = kernel.dims[vector]
    factors = (4, 2) if is_sum else (2,) if work <= 100 else ()
    return next((k for k in factors if n % (k * lanes) == 0 or n > 8 * k * lanes), 1)


def _tasks(kernel: Kernel, steps: list[int], wanted: int) -> tuple[int, int]:
    """How many tasks, and their axis: the outermost that is long enough, or else the longest."""
    wanted, choices = min(wanted, MOST_TASKS), [(1, -1)]
    for axis, count in enumerate(steps if wanted > 1 else ()):
        most = count // (32 if axis == len(steps) - 1 else 2)
        for strides in (x.target.strides for x in kernel.stores if not x.target.strides[axis]):
            terms = math.prod([n for n, x in zip(kernel.dims, strides) if not x])
            # Each task has totals of its own, so it needs enough terms to repay them.
            most = min(most, max(terms // 128, min(terms // 16, 8)))
        if most > 1:
            choices.append((1 << min(wanted, most).bit_length() - 1, axis))
    return max(choices, key=lambda choice: min(choice[0], 8))


def _placed(store: Store, loops: Loops, steps: list[int], partials: list[Partial]) -> Store:
    dims, strides, vector = loops.kernel.dims, store.target.strides, loops.vector
    if not store.reduces:
        return store._replace(level=len(dims))
    level = store.target.axes.bit_length()
    split = loops.tasks > 1 and not strides[loops.split]
    terms = math.prod([n for n, x in zip(steps, strides) if not x]) // (loops.tasks if split else 1)
    long = store.combine == "add" and store.running.kind == "f" and terms > 2 * SHORT_RUN
    running = dtypes.float64 if long else store.running
    updates = not all(strides[:level])
    placed = store._replace(level=level, running=running, updates=updates, long=long)
    by_lane = 0 <= vector < level and not strides[vector]
    if not (split or by_lane or (updates and running != store.dtype)):
        return placed
    kept = sorted((axis for axis, x in enumerate(strides) if x), key=lambda axis: axis == vector)
    shape = (
        loops.tasks if split else 1,
        *[dims[axis] for axis in kept],
        loops.lanes if by_lane else 1,
    )
    by_task, *inner, _ = dense(shape, running.itemsize)
    final = store.target._replace(strides=(0, *[strides[axis] for axis in kept], 0))
    moves = dict(zip(kept, inner))
    operand = loops.kernel.operands + len(partials)
    target = Access(operand, 0, tuple([moves.get(i, 0) for i in range(len(dims))]))
    partials.append(Partial(shape, running, store._replace(target=final)))
    return placed._replace(target=target, dtype=running, by_task=by_task, by_lane=by_lane)
