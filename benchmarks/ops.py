"""Times single ops beside PyTorch's, and prints each as a ratio. The target is a ratio of 3.

`python -m benchmarks.ops [word]` runs the cases whose name has that word.
"""

import contextlib
import itertools
import math
import statistics
import sys
import time
import timeit
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
import torch

import unified_api as ua

ROUNDS = 7
TURN_SECONDS = 0.02  # how long PyTorch or a mode runs in each round
RNG = np.random.default_rng(0)


class Case(NamedTuple):
    """One computation, written for us and for PyTorch. Both functions take `arrays`."""

    name: str
    ours: Callable
    theirs: Callable
    arrays: list[np.ndarray]
    also_traced: bool  # whether the traced modes are timed, as well as numpy-eager


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


def indexing():
    """Yield eager reads with each kind of key."""
    keys = ["3", "2:5", ":, 1", "3, 4", "None", "rows", "rows, rows", ":, rows", ":8, rows"]
    for shape, count in [((10, 10), 4), ((2000, 256), 1024)]:
        arrays = [normal(*shape), RNG.integers(0, min(shape), count)]
        for key in keys:
            read = eval(f"lambda x, rows: x[{key}]")
            yield Case(f"index {shape} x[{key}]", read, read, arrays, also_traced=False)
    for key in "i", "i, 3", "i : i + 2":  # these loops make more keys than any cache holds
        read = eval(f"lambda x: [x[{key}] for i in range(20_000)][-1]")
        name = f"index x[{key}] for each of 20,000"
        yield Case(name, read, read, [normal(20_002, 8)], also_traced=False)


def top_k():
    """Yield searches in rows from very long to very short."""
    k_by_shape = {
        (1000,): 10,
        (1_000_000,): 100,
        (32, 50_257): 50,
        (256, 1000): 5,
        (4096, 8): 2,
        (4096, 64): 8,
        (64, 4096): 1024,
    }
    for shape, k in k_by_shape.items():
        ours = lambda x, k=k: ua.top_k(x, k)[0]
        theirs = lambda x, k=k: torch.topk(x, k)[0]
        yield Case(f"top_k {shape} k={k}", ours, theirs, [normal(*shape)], also_traced=True)


def max_pool():
    """Yield the gradients of max pooling, for several images and windows."""
    shapes = [(64, 28, 28, 32), (8, 112, 112, 64), (128, 32, 32, 3)]
    windows = [(2, 2, 0), (3, 2, 1), (3, 1, 1)]  # size, stride and padding
    for shape, window in itertools.product(shapes, windows):

        def ours(x, g, window=window):
            _, backward = ua.vjp(lambda x: ua.nn.max_pool(x, *window), x)
            return backward(g)[0]

        def theirs(x, g, window=window):  # channels last in memory, where PyTorch is fastest
            x = x.detach().requires_grad_()
            y = torch.nn.functional.max_pool2d(x.permute(0, 3, 1, 2), *window)
            return torch.autograd.grad(y, x, g.permute(0, 3, 1, 2))[0]

        # A permutation has no ties, at which the two libraries' gradients differ.
        x = RNG.permutation(math.prod(shape)).reshape(shape).astype(np.float32)
        g = abs(normal(*ua.nn.max_pool(x, *window).shape))
        yield Case(f"max_pool gradient {shape} {window}", ours, theirs, [x, g], also_traced=True)


def contenders(case):
    """Return `(call, context)` for PyTorch and for each mode. A call waits for its result."""

    def bind(f, arguments):
        return lambda: f(*arguments)

    torch_tensors = [torch.tensor(x) for x in case.arrays]
    tensors = [ua.asarray(x, copy=True) for x in case.arrays]
    calls = {
        "torch": (bind(case.theirs, torch_tensors), contextlib.nullcontext()),
        "numpy-eager": (bind(case.ours, tensors), ua.ImmediateContext("numpy")),
    }
    if case.also_traced:
        on_numpy = ua.function(case.ours)
        calls["numpy-traced"] = (bind(on_numpy, tensors), ua.ImmediateContext("numpy"))
        on_jax = ua.function(case.ours)
        jax_tensors = [ua.asarray(jax.device_put(x)) for x in case.arrays]
        calls["jax-traced"] = (lambda: np.asarray(on_jax(*jax_tensors)), ua.ImmediateContext("jax"))
    return calls


def measure(calls):
    """Return each contender's wall and CPU seconds per call, after checking that they agree.

    The contenders take turns, and each time is the median over the rounds.
    """
    torch_call, _ = calls["torch"]
    expected = np.asarray(torch_call())
    calls_per_turn = {}
    for name, (call, context) in calls.items():
        with context:
            np.testing.assert_allclose(np.asarray(call()), expected, rtol=1e-6, err_msg=name)
            fastest = min(timeit.repeat(call, number=1, repeat=3))
        calls_per_turn[name] = max(int(TURN_SECONDS / fastest), 1)
    turns = {name: [] for name in calls}
    for _ in range(ROUNDS):
        for name, (call, context) in calls.items():
            count = calls_per_turn[name]
            with context:
                start = time.process_time()
                wall = timeit.timeit(call, number=count)
                cpu = time.process_time() - start
            turns[name].append((wall / count, cpu / count))
    return {name: [statistics.median(times) for times in zip(*turns[name])] for name in calls}


def main(word=""):
    print("case: PyTorch's time; then for each mode, the ratio of wall times (and of CPU times)")
    for case in itertools.chain(indexing(), top_k(), max_pool()):
        if word not in case.name:
            continue
        times = measure(contenders(case))
        torch_wall, torch_cpu = times.pop("torch")
        ratios = [
            f"{mode} {wall / torch_wall:.2f} ({cpu / torch_cpu:.2f})"
            for mode, (wall, cpu) in times.items()
        ]
        print(f"{case.name}: {torch_wall * 1e6:.1f} µs; {', '.join(ratios)}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
