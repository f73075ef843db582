"""Times single ops beside PyTorch's, and prints each as a ratio. The target for each is 3.

`python -m benchmarks.ops [word]` runs the cases whose name has that word.
"""

import contextlib
import itertools
import math
import statistics
import sys
import time
import timeit

import jax
import numpy as np
import torch

import unified_api as ua

ROUNDS = 7
SLICE = 0.02  # seconds that a contender runs for in each round
RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


# A case is its name, our function, PyTorch's, their arrays, and whether ours may be compiled.
def indexing():
    for shape, count in ((10, 10), 4), ((2000, 256), 1024):
        arrays = normal(*shape), RNG.integers(0, 10 if count < 10 else 256, count)
        for key in "3", "2:5", ":, 1", "3, 4", "None", "rows", "rows, rows", ":, rows", ":8, rows":
            read = eval(f"lambda x, rows: x[{key}]")
            yield f"index {shape} x[{key}]", read, read, arrays, False
    for key in "i", "i, 3", "i : i + 2":  # more keys than any cache holds
        read = eval(f"lambda x: [x[{key}] for i in range(20_000)][-1]")
        yield f"index x[{key}] for each of 20,000", read, read, [normal(20_002, 8)], False


def top_k():
    sizes = {(1000,): 10, (1_000_000,): 100, (32, 50_257): 50, (256, 1000): 5, (4096, 8): 2}
    for shape, k in (sizes | {(4096, 64): 8, (64, 4096): 1024}).items():
        ours, theirs = lambda x, k=k: ua.top_k(x, k)[0], lambda x, k=k: torch.topk(x, k)[0]
        yield f"top_k {shape} k={k}", ours, theirs, [normal(*shape)], True


def max_pool():
    shapes = (64, 28, 28, 32), (8, 112, 112, 64), (128, 32, 32, 3)
    for shape, window in itertools.product(shapes, [(2, 2, 0), (3, 2, 1), (3, 1, 1)]):

        def ours(x, g, window=window):
            return ua.vjp(lambda x: ua.nn.max_pool(x, *window), x)[1](g)[0]

        def theirs(x, g, window=window):  # channels last in memory, where PyTorch is fastest
            x = x.detach().requires_grad_()
            y = torch.nn.functional.max_pool2d(x.permute(0, 3, 1, 2), *window)
            return torch.autograd.grad(y, x, g.permute(0, 3, 1, 2))[0]

        x = RNG.permutation(math.prod(shape)).reshape(shape).astype(np.float32)  # with no ties
        g = abs(normal(*ua.nn.max_pool(x, *window).shape))
        yield f"max_pool gradient {shape} {window}", ours, theirs, [x, g], True


def contenders(ours, theirs, arrays, compiles):
    """For each, its context and a call that waits for its result."""
    bound = lambda f, xs: lambda: f(*xs)
    found = {"torch": (contextlib.nullcontext(), bound(theirs, [*map(torch.tensor, arrays)]))}
    tensors = [ua.asarray(x, copy=True) for x in arrays]
    found["numpy-eager"] = ua.ImmediateContext("numpy"), bound(ours, tensors)
    if compiles:
        found["numpy-traced"] = ua.ImmediateContext("numpy"), bound(ua.function(ours), tensors)
        run, placed = ua.function(ours), [ua.asarray(jax.device_put(x)) for x in arrays]
        found["jax-traced"] = ua.ImmediateContext("jax"), lambda: np.asarray(run(*placed))
    return found


def measure(calls):
    """The wall and CPU seconds of each contender: medians over interleaved rounds."""
    counts, rounds, expected = {}, {name: [] for name in calls}, np.asarray(calls["torch"][1]())
    for name, (context, call) in calls.items():
        with context:
            np.testing.assert_allclose(np.asarray(call()), expected, rtol=1e-6, err_msg=name)
            counts[name] = max(int(SLICE / min(timeit.repeat(call, number=1, repeat=3))), 1)
    for _ in range(ROUNDS):
        for name, (context, call) in calls.items():
            with context:
                start = time.process_time()
                wall = timeit.timeit(call, number=counts[name])
                rounds[name].append((wall, time.process_time() - start))
    return {n: [statistics.median(t) / counts[n] for t in zip(*rounds[n])] for n in calls}


def main(word=""):
    print("case: PyTorch's time; then for each mode, the ratio of wall times (and of CPU times)")
    for name, *case in itertools.chain(indexing(), top_k(), max_pool()):
        if word in name:
            times = measure(contenders(*case))
            wall, cpu = times.pop("torch")
            ratios = [f"{mode} {w / wall:.2f} ({c / cpu:.2f})" for mode, (w, c) in times.items()]
            print(f"{name}: {wall * 1e6:.1f} µs; {', '.join(ratios)}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
