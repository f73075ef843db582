"""Times the tracing and compiling of a `scan` with its gradient, for 10 steps and for 10,000.

The longer loop should take at most twice as long, and the exit status is 1 if it takes more.
"""

import argparse
import statistics
import sys
import time

import numpy as np

import unified_api as ua
from unified_api.core.backend import compiled

LENGTHS = (10, 10_000)
WIDTH = 8
TARGET = 2.0


def measure(backend: str, length: int) -> tuple[float, float, float]:
    """Return the CPU seconds to trace, to compile and to run a loop of this length."""

    def loss(w, xs):
        def step(h, x):
            h = ua.tanh(w @ h + x)
            return h, ua.sum(h * h)

        _, norms = ua.scan(step, ua.zeros(WIDTH), xs)
        return ua.mean(norms)

    rng = np.random.default_rng(0)
    w = rng.normal(size=(WIDTH, WIDTH)) / WIDTH
    xs = rng.normal(size=(length, WIDTH))
    with ua.ImmediateContext(backend):
        start = time.process_time()
        graph = ua.function(ua.value_and_grad(loss)).trace(w, xs)
        tracing = time.process_time() - start
        if backend == "numpy":
            # NumPy's run is far longer than its compiling, so the difference between two calls
            # would be noise.
            start = time.process_time()
            compiled(graph._program, ua.ImmediateContext(backend).backend)
            compiling = time.process_time() - start
            return tracing, compiling, _time_call(graph, w, xs)
        first = _time_call(graph, w, xs)  # which includes the compiling
        second = _time_call(graph, w, xs)
        return tracing, first - second, second


def _time_call(graph: ua.Graph, *arguments: np.ndarray) -> float:
    start = time.process_time()
    _, gradient = graph(*arguments)
    np.asarray(gradient)  # waits for the result
    return time.process_time() - start


def _preparation(times: tuple[float, float, float]) -> float:
    """Return the seconds that one result of `measure` spent before the run."""
    tracing, compiling, _ = times
    return tracing + compiling


def main() -> int:
    """Print the table, and return the exit status."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=7)
    repeats = parser.parse_args().repeats
    missed = False
    print(f"{'backend':8}{'steps':>7}{'trace ms':>10}{'compile ms':>12}{'run ms':>9}{'ratio':>7}")
    for backend in ("numpy", "jax"):
        measure(backend, 2)  # loads the backend
        rounds = [[measure(backend, length) for length in LENGTHS] for _ in range(repeats)]
        ratio = statistics.median(
            _preparation(long) / _preparation(short) for short, long in rounds
        )
        for length, (trace, compile, run) in zip(LENGTHS, 1e3 * np.median(rounds, axis=0)):
            shown = f"{ratio:7.2f}" if length == LENGTHS[-1] else ""
            print(f"{backend:8}{length:7}{trace:10.1f}{compile:12.1f}{run:9.1f}{shown}")
        missed |= ratio > TARGET
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
