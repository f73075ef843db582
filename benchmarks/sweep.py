"""Looks for cliffs, by timing native kernels for each unit of work across a range of sizes.

The sizes are each power of two, its two neighbours, and the size halfway to the next power. A jump
between consecutive sizes is flagged. Some jumps are the hardware's, as where an array outgrows a
cache, and some are the algorithm's, as for a Fourier transform of a prime length.
"""

import argparse
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from benchmarks.contenders import our_call, result_of
from benchmarks.steady import assert_same_array, median_of_turn, print_table

TURN_SECONDS = 0.005
# Sizes that differ by one should cost the same. Between others, only a rise counts, and a larger
# one, since the overhead of a call fades and the caches fill.
NEIGHBOUR_JUMP = 1.5
DISTANT_JUMP = 2.0
ROWS_TIMES_WIDTH = 2**17  # the elements of an array of which only the width varies


class Sweep(NamedTuple):
    """A kernel, and the sizes `n` at which to time it."""

    model: Callable  # from `xp` and an array to the result
    shape: Callable  # from `n` to the shape of that array
    powers: range  # of two
    work_per_element: Callable = lambda n: 1


def _vector(n):
    return (n,)


def _square(n):
    return (n, n)


def _rows(n):
    return (ROWS_TIMES_WIDTH // n, n)


def _looped(step, length):
    """Return a model that applies `step(xp, y)` this many times."""
    return lambda xp, x: xp.scan(lambda y, _: (step(xp, y), None), x, length=length)[0]


def _diffuse(xp, u):
    return u / 5 + sum(xp.roll(u, shift, axis=axis) for shift in (1, -1) for axis in (0, 1)) / 5


def _stencil_gradient(xp, u):
    return xp.grad(lambda u: xp.sum(_looped(_diffuse, 10)(xp, u) ** 2))(u)


def _pairwise_forces(xp, x):
    def energy(x):
        gaps = x[:, None] - x
        return xp.sum(1 / xp.sqrt(xp.sum(gaps * gaps, axis=-1) + 1))

    return xp.grad(energy)(x)


def _normalized_rows(xp, x):
    return xp.vmap(lambda row: row / xp.sqrt(xp.sum(row * row)))(x)


def _column_updates(xp, table):
    def step(table, i):
        return table.at[:, i + 1].add(table[:, i] / 2), None

    return xp.scan(step, table, xp.arange(table.shape[1] - 1))[0]


def _solve(xp, a):
    n = a.shape[0]
    return xp.linalg.solve(a + n * xp.eye(n, dtype=a.dtype), a[0])


SWEEPS = {
    "elementwise": Sweep(lambda xp, x: xp.tanh(x) * x + 1, _vector, range(8, 21, 2)),
    "carry": Sweep(_looped(lambda xp, y: y * y / 4 + 0.5, 200), _vector, range(2, 15)),
    "stencil": Sweep(_looped(_diffuse, 10), _square, range(4, 10)),
    "stencil_gradient": Sweep(_stencil_gradient, _square, range(4, 10)),
    "transpose": Sweep(lambda xp, x: x + x.T, _square, range(5, 11)),
    "row_sums": Sweep(lambda xp, x: xp.sum(x, axis=1), _rows, range(1, 11)),
    "column_sums": Sweep(lambda xp, x: xp.sum(x, axis=0), _rows, range(1, 11)),
    "mapped_rows": Sweep(_normalized_rows, _rows, range(1, 8)),
    "pairwise": Sweep(_pairwise_forces, lambda n: (200, n), range(1, 7)),
    "column_updates": Sweep(_column_updates, lambda n: (32, n), range(6, 13)),
    "running_sum": Sweep(lambda xp, x: xp.cumulative_sum(x, axis=1), _rows, range(1, 11)),
    "sort": Sweep(lambda xp, x: xp.sort(x), _rows, range(2, 13), math.log2),
    "fourier": Sweep(lambda xp, x: xp.fft.rfft(x), _rows, range(3, 12), math.log2),
    "matmul": Sweep(lambda xp, x: x @ x, _square, range(3, 10), lambda n: n),
    "solve": Sweep(_solve, _square, range(3, 9), lambda n: n),
}


def sizes_around(powers):
    sizes = {n for k in powers for n in (2**k - 1, 2**k, 2**k + 1, 3 * 2 ** (k - 1))}
    return sorted(sizes - {1})


def nanoseconds_per_unit(sweep, sizes, dtype, rounds):
    """Return each size's least time over the rounds, for one unit of work."""
    steps = {}
    for n in sizes:
        x = np.random.default_rng(0).uniform(size=sweep.shape(n)).astype(dtype)
        steps[n] = our_call(sweep.model, [x])
        expected = result_of(*our_call(sweep.model, [x], "numpy"))
        assert_same_array(result_of(*steps[n]), expected, f"size {n}")
    least = dict.fromkeys(sizes, math.inf)
    for _ in range(rounds):
        for n, (step, context) in steps.items():
            with context:
                least[n] = min(least[n], median_of_turn(step, TURN_SECONDS))
    work = {n: math.prod(sweep.shape(n)) * sweep.work_per_element(n) for n in sizes}
    return {n: 1e9 * least[n] / work[n] for n in sizes}


def jumps(costs):
    """Yield a description of each jump between consecutive sizes. `costs` is keyed by size."""
    for smaller, larger in itertools.pairwise(costs):
        ratio = costs[larger] / costs[smaller]
        # Among tiny sizes, one more element rightly spreads the overhead by a large factor.
        is_drop = ratio < 1 / NEIGHBOUR_JUMP * smaller / larger
        if larger == smaller + 1:
            is_jump = ratio > NEIGHBOUR_JUMP or is_drop
        else:
            is_jump = ratio > DISTANT_JUMP
        if is_jump:
            yield f"{smaller} to {larger}: ×{ratio:.2f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(SWEEPS), default=list(SWEEPS))
    parser.add_argument("--sizes", nargs="+", type=int, help="in place of each kernel's own")
    parser.add_argument("--dtype", choices=["float64", "float32"], default="float64")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    rows = {}
    for name in options.only:
        sweep = SWEEPS[name]
        sizes = sorted(options.sizes or sizes_around(sweep.powers))
        costs = nanoseconds_per_unit(sweep, sizes, options.dtype, options.rounds)
        figures = ", ".join(f"{n}: {cost:.3g}" for n, cost in costs.items())
        print(f"{name}, ns for a unit of work at each size\n  {figures}", flush=True)
        rows[name] = {"jumps": "; ".join(jumps(costs)) or "none"}
    print_table("kernel", ["jumps"], rows)


if __name__ == "__main__":
    main()
