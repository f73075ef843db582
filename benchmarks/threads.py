"""Times native code on two threads over its time on one, at sizes around the point where it splits.

A process fixes its number of threads at its first compile. So two processes take turns, and each
is idle while the other is timed. Both call from the same core, since on a shared machine one core
can be much slower than another for seconds on end.
"""

import argparse
import functools
import math
import os
import statistics
import time

import numpy as np

from benchmarks import fresh
from benchmarks.contenders import our_call, result_of
from benchmarks.steady import assert_same_array, format_ratio, median_of_turn, print_table

TARGET = 1.1
SIZES = (1000, 3000, 10_000, 30_000, 100_000, 300_000, 1_000_000)
TURN_SECONDS = 0.04
PAUSE = 0.02  # seconds for the other process's worker to stop spinning
STEPS = 20  # of each loop


def ode(xp, y):
    """Take Runge-Kutta steps of the Lorenz 96 system, whose neighbouring entries are coupled."""
    h = 0.01

    def derivative(y):
        return (xp.roll(y, -1) - xp.roll(y, 2)) * xp.roll(y, 1) - y + 8

    def step(y, _):
        k1 = derivative(y)
        k2 = derivative(y + h / 2 * k1)
        k3 = derivative(y + h / 2 * k2)
        k4 = derivative(y + h * k3)
        return y + h / 6 * (k1 + 2 * k2 + 2 * k3 + k4), None

    return xp.scan(step, y, length=STEPS)[0]


def ode_with_norm(xp, y):
    """Take Euler steps whose size depends on a norm, so that threads must meet at each step."""

    def step(y, _):
        derivative = y * (1 - y)
        return y + derivative / (10 + xp.sqrt(xp.mean(derivative**2))), None

    return xp.scan(step, y, length=STEPS)[0]


def elementwise(xp, y):
    """Take one Euler step with no loop around it, so that each call must wake the worker."""
    return y + 0.01 * y * (1 - y)


def stencil(xp, y):
    """Take steps of the heat equation on a square."""

    def step(u, _):
        around = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
        return u.at[1:-1, 1:-1].set(around / 4), None

    return xp.scan(step, _square(y), length=STEPS)[0]


def sum_of_squares(xp, y):
    return xp.sum(y * y)


def row_maxima(xp, y):
    return xp.max(_square(y), axis=1)


def column_sums(xp, y):
    return xp.sum(_square(y), axis=0)


def _square(y):
    """Return as many of the entries as fill a square."""
    side = math.isqrt(y.shape[0])
    return y[: side * side].reshape(side, side)


_MODELS = (ode, ode_with_norm, elementwise, stencil, sum_of_squares, row_maxima, column_sums)
MODELS = {model.__name__: model for model in _MODELS}


@functools.lru_cache(maxsize=1)
def _step(name, size):
    return our_call(MODELS[name], [np.random.default_rng(0).uniform(size=size)])


def result(name, size):
    return result_of(*_step(name, size))


def seconds(name, size):
    step, context = _step(name, size)
    time.sleep(PAUSE)
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})  # this moves only the calling thread
    try:
        with context:
            return median_of_turn(step, TURN_SECONDS)
    finally:
        os.sched_setaffinity(0, cores)


def two_over_one(processes, name, size, rounds):
    """Return the second process's time over the first's, after checking that they agree."""

    def in_each(function):
        return [process.submit(function, name, size).result() for process in processes]

    expected, actual = in_each(result)
    assert_same_array(actual, expected, f"{name} of {size}")
    pairs = [in_each(seconds) for _ in range(rounds)]
    return statistics.median([two / one for one, two in pairs])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--sizes", nargs="+", type=int, default=SIZES, help="numbers of elements")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    rows = {}
    with (
        fresh.new_process(OMP_NUM_THREADS="1") as one,
        fresh.new_process(OMP_NUM_THREADS="2") as two,
    ):
        for name in options.only:
            print(f"{name} ...", flush=True)
            rows[name] = {}
            for size in options.sizes:
                ratio = two_over_one([one, two], name, size, options.rounds)
                rows[name][f"{size:,}"] = format_ratio(ratio, TARGET)
    print_table("two threads / one (target)", list(rows[name]), rows)


if __name__ == "__main__":
    main()
