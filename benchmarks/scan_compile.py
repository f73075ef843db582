"""Time to trace and compile a `scan` with its gradient, for 10 steps and for 10,000.

The target is a ratio of at most 2. Run with `python -m benchmarks.scan_compile`.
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
    """CPU seconds to trace, to compile and to run. To compile is a first call less a second."""

    def loss(w, xs):
        def step(h, x):
            h = ua.tanh(w @ h + x)
            return h, ua.sum(h * h)

        return ua.mean(ua.scan(step, ua.zeros(WIDTH), xs)[1])

    numbers = np.random.default_rng(0)
    w, xs = numbers.normal(size=(WIDTH, WIDTH)) / WIDTH, numbers.normal(size=(length, WIDTH))
    with ua.ImmediateContext(backend):
        start = time.process_time()
        graph = ua.function(ua.value_and_grad(loss)).trace(w, xs)
        tracing = time.process_time() - start
        if backend == "numpy":  # its run would drown the compilation, so that is timed directly
            start = time.process_time()
            compiled(graph._program, ua.ImmediateContext(backend).backend)
            compiling = time.process_time() - start
            return tracing, compiling, _call(graph, w, xs)
        first, second = _call(graph, w, xs), _call(graph, w, xs)
        return tracing, first - second, second


def _call(graph: ua.Graph, *arguments: np.ndarray) -> float:
    start = time.process_time()
    np.asarray(graph(*arguments)[1])
    return time.process_time() - start


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=7)
    repeats, missed = parser.parse_args().repeats, False
    print(f"{'backend':8}{'steps':>7}{'trace ms':>10}{'compile ms':>12}{'run ms':>9}{'ratio':>7}")
    for backend in ("numpy", "jax"):
        measure(backend, 2)  # loads the backend
        rounds = [[measure(backend, length) for length in LENGTHS] for _ in range(repeats)]
        ratio = statistics.median(sum(long[:2]) / sum(short[:2]) for short, long in rounds)
        for length, (trace, compile, run) in zip(LENGTHS, 1e3 * np.median(rounds, axis=0)):
            shown = f"{ratio:7.2f}" if length == LENGTHS[-1] else ""
            print(f"{backend:8}{length:7}{trace:10.1f}{compile:12.1f}{run:9.1f}{shown}")
        missed |= ratio > TARGET
    return missed


if __name__ == "__main__":
    sys.exit(main())
